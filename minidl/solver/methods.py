"""How a gradient changes a parameter. Each method is an element-wise expression, so it runs on every backend."""

from collections.abc import Callable, Sized
from dataclasses import KW_ONLY, dataclass, field
from urllib.parse import quote

import numpy as np

from minidl.arguments import Checked, number
from minidl.errors import ConfigError
from minidl.graph import Blob, ops
from minidl.graph.primitives import Variable
from minidl.layers.fields import DropRatio as BelowOne, NonNegative, check_fields
from minidl.solver.schedules import AboveZero, Schedule, as_schedule

Table = Callable[[np.ndarray], np.ndarray]


@dataclass
class MethodScope:
    """What a method has at hand while it updates one parameter."""

    parameter: Variable
    lr: Blob  # this iteration's rate, times the parameter's multiplier
    weight_decay: float  # the method's, times the parameter's multiplier, which is 0 for a bias
    by_count: Callable[[str, Table], Blob]
    """`by_count(name, f)` is `f(n)` in the parameter's n-th update, from 1. NumPy computes it, for an array of n."""
    states: dict[str, Blob] = field(default_factory=dict)
    updates: dict[str, Blob] = field(default_factory=dict)

    def setting(self, value: float) -> Blob:
        """`value`, fed to the kernels and not compiled into them, so that a search over it compiles only once."""
        return self.by_count(f"setting {value!r}", lambda n: np.full(n.shape, value, float))

    def state(self, name: str) -> Blob:
        """An array shaped as the parameter that starts at zero, is kept between iterations, and is resumed."""
        name = f"{self.parameter.name}:{quote(name)}"
        return self.states.setdefault(name, Blob(Variable(self.parameter.shape, name)))

    def update(self, state: Blob, value: Blob) -> Blob:
        """Give `state` this value for the next iteration. Returns `value`."""
        assert isinstance(state.primitive, Variable), "scope.update needs a blob from scope.state"
        self.updates[state.primitive.name] = ops.broadcast(value, state.shape)
        return value

    def average(self, name: str, value: Blob, kept: float) -> Blob:
        """The moving average of `value`, this iteration's included."""
        state = self.state(name)
        return self.update(state, kept * state + (1 - kept) * value)


@dataclass(frozen=True)
class Method(Checked):
    """The base of the methods. One of your own is a frozen dataclass with the method `step`.

    `lr` is a number or one of `md.schedules`. `weight_decay` (L2) and `l1` add `weight_decay·w + l1·sign(w)` to
    the gradient of weights, and not to that of biases or normalisation parameters.
    """

    lr: Schedule | float
    _: KW_ONLY
    weight_decay: NonNegative = 0
    l1: NonNegative = 0

    def __post_init__(self) -> None:
        as_schedule(self, self.lr)
        check_fields(self)
        self.check()

    def check(self) -> None:
        """Refuse arguments that cannot be right."""

    def decayed(self, scope: MethodScope, w: Blob, g: Blob) -> Blob:
        """The gradient that `step` gets."""
        return g + scope.setting(scope.weight_decay) * w if scope.weight_decay else g

    def step(self, scope: MethodScope, w: Blob, g: Blob) -> Blob:
        """The parameter's next value, given its present one and its gradient."""
        raise ConfigError(f"{type(self).__name__} needs a method step(self, scope, w, g).")


@dataclass(frozen=True, init=False)
class SGD(Method):
    """`v = momentum·v − lr·g`, then `w += v`, as in Caffe."""

    momentum: BelowOne = 0

    def __init__(self, lr: Schedule | float, momentum: float = 0, weight_decay: float = 0, *, l1: float = 0) -> None:
        self.settle("momentum", momentum)
        super().__init__(lr, weight_decay=weight_decay, l1=l1)

    def step(self, scope: MethodScope, w: Blob, g: Blob) -> Blob:
        return w + self._velocity(scope, g)

    def _velocity(self, scope: MethodScope, g: Blob) -> Blob:
        if not self.momentum:
            return -scope.lr * g
        velocity = scope.state("velocity")
        return scope.update(velocity, scope.setting(self.momentum) * velocity - scope.lr * g)


@dataclass(frozen=True, init=False)
class Nesterov(SGD):
    """`v = momentum·v − lr·g`, then `w += momentum·v − lr·g`, as in Caffe."""

    momentum: BelowOne = 0.9

    def __init__(self, lr: Schedule | float, momentum: float = 0.9, weight_decay: float = 0, *, l1: float = 0) -> None:
        super().__init__(lr, momentum, weight_decay, l1=l1)

    def step(self, scope: MethodScope, w: Blob, g: Blob) -> Blob:
        return w + (scope.setting(self.momentum) * self._velocity(scope, g) - scope.lr * g)


@dataclass(frozen=True)
class Adam(Method):
    """`w −= lr·m / (√v + eps)`, where `m` and `v` are the bias-corrected moving averages of `g` and `g²`."""

    lr: Schedule | float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: AboveZero = 1e-8

    def check(self) -> None:
        self.require("betas", isinstance(self.betas, Sized) and len(self.betas) == 2, "two numbers")
        for beta in self.betas:
            number(self, "betas", beta, least=0, below=1)

    def step(self, scope: MethodScope, w: Blob, g: Blob) -> Blob:
        first, second = self.betas
        mean, square = scope.average("mean", g, first), scope.average("square", g * g, second)
        rate = scope.lr * scope.by_count("mean correction", lambda n: 1 / (1 - first**n))
        root = ops.sqrt(square) * scope.by_count("root correction", lambda n: (1 - second**n) ** -0.5)
        return w - rate * mean / (root + self.eps)


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam whose decay stays out of the gradient: `w −= lr·weight_decay·w`."""

    weight_decay: NonNegative = field(default=0.01, kw_only=True)

    def decayed(self, scope: MethodScope, w: Blob, g: Blob) -> Blob:
        return g

    def step(self, scope: MethodScope, w: Blob, g: Blob) -> Blob:
        decayed = w - scope.lr * scope.setting(scope.weight_decay) * w if scope.weight_decay else w
        return super().step(scope, decayed, g)


@dataclass(frozen=True)
class Adagrad(Method):
    """`w −= lr·g / (√s + eps)`, where `s` is the sum of all `g²` so far."""

    lr: Schedule | float = 0.01
    eps: AboveZero = 1e-10

    def step(self, scope: MethodScope, w: Blob, g: Blob) -> Blob:
        total = scope.state("sum")
        return w - scope.lr * g / (ops.sqrt(scope.update(total, total + g * g)) + self.eps)


@dataclass(frozen=True)
class Adadelta(Method):
    """`d = g·√((u + eps) / (v + eps))`, then `w −= lr·d`, where `u` and `v` are moving averages of `d²` and `g²`."""

    lr: Schedule | float = 1.0
    rho: BelowOne = 0.9
    eps: AboveZero = 1e-6

    def step(self, scope: MethodScope, w: Blob, g: Blob) -> Blob:
        square = scope.average("square", g * g, self.rho)
        delta = g * ops.sqrt((scope.state("delta") + self.eps) / (square + self.eps))
        scope.average("delta", delta * delta, self.rho)
        return w - scope.lr * delta


@dataclass(frozen=True)
class RMSProp(Method):
    """`b = momentum·b + g / (√v + eps)`, then `w −= lr·b`, where `v` is the moving average of `g²`."""

    lr: Schedule | float = 0.01
    alpha: BelowOne = 0.99
    eps: AboveZero = 1e-8
    momentum: BelowOne = field(default=0, kw_only=True)

    def step(self, scope: MethodScope, w: Blob, g: Blob) -> Blob:
        direction = g / (ops.sqrt(scope.average("square", g * g, self.alpha)) + self.eps)
        if self.momentum:
            velocity = scope.state("velocity")
            direction = scope.update(velocity, scope.setting(self.momentum) * velocity + direction)
        return w - scope.lr * direction
