"""What a layer's `forward` can ask of the net that it is in."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from minidl.data import Labels
from minidl.errors import ConfigError, DataError, ShapeError, WiringError, did_you_mean
from minidl.graph import Blob, Shape, hashing, ops
from minidl.graph.primitives import Uniform, Variable
from minidl.graph.shapes import describe
from minidl.graph.sizes import Condition, Size, VariableSizeError
from minidl.layers.base import Layer
from minidl.layers.initializers import Start, initial_values


@dataclass(frozen=True)
class Parameter:
    """An array that the net keeps: learnt by the solver, updated by its layer, or measured once on the data."""

    name: str
    blob: Blob  # a Variable of that name, whose shape may split the last axis of `shape`
    shape: Shape  # as users and files see it
    kind: Literal["learnt", "state", "measured"]
    layers: list[str]  # those that use it
    start: Callable[[], np.ndarray] | None = None
    lr_mult: float = 1
    decay_mult: float = 0  # of the method's weight decay
    l1: float = 0  # the gradient gains l1 * sign(w) + l2 * w
    l2: float = 0
    max_norm: float | None = None  # of each slice along axis 0


class Measurement(NamedTuple):
    """The mean or deviation of `of` over all the training rows and `axes`."""

    statistic: Literal["mean", "deviation"]
    of: Blob
    axes: tuple[int, ...]


@dataclass
class Registry:
    """The parameters, state updates and statistics that the layers of one graph have asked for."""

    seed: int = 0
    batch_size: int | None = None  # known only in the graph that the solver trains
    frozen: Collection[str] = ()  # names of layers and of parameters
    parameters: dict[str, Parameter] = field(default_factory=dict)
    updates: dict[str, Blob] = field(default_factory=dict)
    measurements: dict[str, Measurement] = field(default_factory=dict)
    conditions: list[Condition] = field(default_factory=list)  # on the sizes of each row, where those differ
    tokens: dict[str, int] = field(default_factory=dict)  # the data's tops that hold whole numbers from 0 to below this
    computed_labels: dict[str, int] = field(default_factory=dict)  # by layer, the classes or tokens that nothing checks
    outside: Mapping[str, Parameter] = field(default_factory=dict)  # of the net's layers that this graph leaves out


def channels_first(x: Blob) -> int | None:
    """The channel axis, or None where all of a row is one channel."""
    return 1 if x.ndim > 1 and not isinstance(x.shape[1], Size) else None


@dataclass
class Scope:
    """A layer's access to parameters, running state, random numbers and statistics of the training data."""

    layer: Layer
    registry: Registry
    training: bool = False
    sampling: bool = False  # `predict` was asked for random draws
    frozen: bool = False  # the solver holds this layer still
    channel_axis: Callable[[Blob], int | None] = channels_first  # in raw data, where the next convolution reads them
    labels_checked: bool = False  # the last bottom comes from a data layer, which refuses labels out of range
    labels: Labels | None = None  # set by a layer whose last bottom holds class labels
    sources: Mapping[Blob, str] = field(default_factory=dict)  # for a bottom, the top of the data whose values it has
    consulted: Sequence[Shape] = ()  # of the blobs in `layer.consults`
    _draws: int = 0
    _states: dict[Blob, str] = field(default_factory=dict)

    @property
    def noisy(self) -> bool:
        """Whether dropout and noise are on."""
        return self.training or self.sampling

    def parameter(
        self,
        name: str,
        shape: Sequence[int],
        init: Start = 0.0,
        *,
        key: str | None = None,
        public_shape: Shape | None = None,
        lr_mult: float = 1,
        decay_mult: float = 0,
        l1: float = 0,
        l2: float = 0,
        max_norm: float | None = None,
    ) -> Blob:
        """The learnt array `<layer>/<name>`. Layers that give the same `key` share `<key>/<name>` instead.

        `init` is a number, an array or one of `minidl.initializers`. Give weights `decay_mult=1`, so that the
        method's weight decay applies to them.
        """
        new = self._new(name, shape, "learnt", init, key, public_shape)
        new = replace(new, lr_mult=lr_mult, decay_mult=decay_mult, l1=l1, l2=l2, max_norm=max_norm)
        if self.registry.batch_size and new.name in self.registry.parameters:
            _refuse_other_options(self.registry.parameters[new.name], new)
        return self._register(new)

    def borrow(self, name: str) -> Blob:
        """A parameter that an earlier layer made, by its full name or by that within an enclosing block."""
        known = self.registry.parameters.keys() | self.registry.outside
        name = next((full for block in self.layer.within[::-1] if (full := f"{block}/{name}") in known), name)
        if not (found := self.registry.parameters.get(name) or self.registry.outside.get(name)):
            raise WiringError(f"no layer before it has {name!r}. {did_you_mean(name, self.registry.parameters)}")
        return self._register(found if name in self.registry.parameters else replace(found, layers=[]))

    def state(self, name: str, shape: Sequence[int], init: Start = 0.0, *, key: str | None = None) -> Blob:
        """An array that is saved with the net and changed by `update`, not by the solver."""
        new = self._new(name, shape, "state", init, key)
        state = self.registry.updates.get(new.name, self._register(new))  # layers that share it update it in turn
        self._states[state] = new.name
        return state

    def update(self, state: Blob, value: Blob) -> None:
        """Give `state` this value after each training step, unless the layer is frozen."""
        if state not in self._states or value.shape != state.shape:
            raise ShapeError(f"scope.update needs a blob from scope.state and one of its shape, not {state}, {value}.")
        if self.training and not self.frozen and self._states[state] not in self.registry.frozen:
            self.registry.updates[self._states[state]] = value

    def is_frozen(self, name: str) -> bool:
        """Whether the solver holds this layer still, or its parameter or state `name`."""
        return self.frozen or f"{self.layer.name}/{name}" in self.registry.frozen

    def measure(self, name: str, statistic: Literal["mean", "deviation"], x: Blob, keep: Sequence[int] = (1,)) -> Blob:
        """The mean or deviation of `x` over the training rows and every axis but those in `keep`.

        It is measured once and saved with the net, and is shaped to broadcast against `x`. Where `x` is
        constant, the deviation is 1. Asking for the same name again gives the same figures.
        """
        keep = sorted(axis % x.ndim for axis in keep)
        measured = self._new(name, [x.shape[axis] for axis in keep] or [1], "measured", None)
        axes = tuple(axis for axis in range(1, x.ndim) if axis not in keep)
        self.registry.measurements.setdefault(measured.name, Measurement(statistic, x, axes))
        return ops.reshape(self._register(measured), [size if axis in keep else 1 for axis, size in enumerate(x.shape)])

    def require_size(self, size: Any, why: str, least: float = -math.inf, most: float = math.inf) -> None:
        """A row whose `size`, such as `x.shape[2]`, is not from `least` to `most` is a `DataError` that says `why`."""
        if isinstance(size, Size):
            self.registry.conditions.append(Condition(size, least, most, self.layer.name, why))
        elif not least <= size <= most:
            raise DataError(f"{why}.")

    def expect_tokens(self, bottom: Blob, n_token: int) -> bool:
        """Have the data layer refuse all but whole numbers from 0 to `n_token` - 1. False if the net computes them."""
        if n_token > 2**24:
            raise ConfigError(f"it has {n_token:,} tokens, and blobs tell at most {2**24:,} apart.")
        if top := self.sources.get(bottom):
            self.registry.tokens[top] = min(n_token, self.registry.tokens.get(top, n_token))
        else:
            self.registry.computed_labels[self.layer.name] = n_token
        return top is not None

    def known_shape(self, name: str) -> Shape | None:
        """The shape that this layer's parameter has already, if the net was built on other rows."""
        known = self.registry.outside.get(f"{self.layer.name}/{name}")
        return None if known is None else known.shape

    def uniform(self, shape: Sequence[int]) -> Blob:
        """Random numbers in [0, 1), new at each call and iteration, and the same on every backend."""
        self._draws += 1
        return Blob(Uniform(tuple(shape), hashing.key_of(self.registry.seed, self.layer.name, self._draws)))

    def normal(self, shape: Sequence[int]) -> Blob:
        """As `uniform`, with mean 0 and deviation 1."""
        return ops.sqrt(-2 * ops.log(1 - self.uniform(shape))) * ops.cos(2 * np.pi * self.uniform(shape))

    def _new(
        self,
        name: str,
        shape: Sequence[int],
        kind: Literal["learnt", "state", "measured"],
        init: Start | None,
        key: str | None = None,
        public_shape: Shape | None = None,
    ) -> Parameter:
        if any(isinstance(size, Size) for size in shape):
            raise VariableSizeError(f"its {name} would have the shape {describe(tuple(shape))}, which must be fixed.")
        name, shape, seed = f"{key or self.layer.name}/{name}", tuple(map(int, shape)), self.registry.seed
        if any(size < 1 for size in shape):
            raise ShapeError(f"{name!r} cannot have the shape {shape}: leave out the rows, as in x.shape[1:].")
        public = shape if public_shape is None else public_shape
        if isinstance(init, np.ndarray) and init.shape != public:
            raise ShapeError(f"{name!r} has the shape {public}, and the array to start it from has {init.shape}.")
        start = None if init is None else lambda: initial_values(init, public, hashing.key_of(seed, name))
        return Parameter(name, Blob(Variable(shape or (1,), name)), public, kind, [], start)

    def _register(self, new: Parameter) -> Blob:
        first = self.registry.parameters.setdefault(new.name, new)
        if first.shape != new.shape:
            raise ShapeError(
                f"it needs {new.name!r} in the shape {new.shape}, and shares it with {first.layers[0]!r}, "
                f"where it has {first.shape}."
            )
        if first.layers[-1:] != [self.layer.name]:
            first.layers.append(self.layer.name)
        return ops.reshape(first.blob, new.blob.shape)


def _refuse_other_options(first: Parameter, later: Parameter) -> None:
    """The first layer to use a parameter sets its options, so those of a later one would be ignored."""
    decays = (1,) if later.name.endswith("/weight") else (0, 1)  # the default is 0 here, and 1 in Caffe
    defaults = {"lr_mult": (1,), "decay_mult": decays, "l1": (0,), "l2": (0,), "max_norm": (None,)}
    for option, usual in defaults.items():
        if getattr(later, option) not in (getattr(first, option), *usual):
            raise ConfigError(
                f"it gives {later.name!r} the {option} {getattr(later, option)}, and shares it with "
                f"{first.layers[0]!r}, where that is {getattr(first, option)}. Set the option on {first.layers[0]!r}."
            )
