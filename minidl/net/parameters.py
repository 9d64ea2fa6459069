"""The one owner of a net's weights, and programs that run on them.

A value never changes: assigning or training replaces it. So a snapshot of all the weights costs nothing, and any
thread can use one while training goes on. What training makes stays in its program until someone asks for it, and
leaves it only if it is finite.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, MutableMapping, ValuesView
from math import prod
from types import MappingProxyType
from typing import Any

import numpy as np

from minidl.backends import Backend, Reference
from minidl.backends.base import Copy, Exchange, Program
from minidl.data import Dataset
from minidl.errors import ConfigError, ShapeError, UnknownKey, did_you_mean
from minidl.graph import Shape, Step
from minidl.graph.memory import too_large
from minidl.layers.scope import Parameter
from minidl.snapshots.file import is_finite
from minidl.system import at_fork, available_memory

STARTING_BYTES = 32  # for each value of a parameter, while its random start is drawn
FAR_MEAN = 2**13  # in deviations: float32 is coarse for values around a mean that is further from 0

_serials = itertools.count()
_frozen = weakref.WeakValueDictionary[int, np.ndarray]()  # by id: any net's arrays, which can be shared as they are
_lock = threading.RLock()  # held while values are replaced; no program runs meanwhile, but to undo an overflow


def _renew_lock() -> None:
    """Another thread of the parent may have held it."""
    global _lock
    _lock = threading.RLock()


at_fork(after_in_child=_renew_lock)


class _Value:
    """An array, a program's copy of one, or both. A starting value is neither until it is first needed."""

    def __init__(
        self, array: np.ndarray | None = None, copy: np.ndarray | Copy | None = None, is_offset: bool = False
    ) -> None:
        self.array, self.copy, self.serial = array, copy, next(_serials)
        self.is_offset = is_offset  # a float64 mean, which is subtracted as the data is read: programs get zeros


class Weights(Mapping[str, np.ndarray]):
    """All the parameters as they were at one moment, which is never within an iteration.

    Those in `lent` are still in the program `lender`, under the names that they map to. See `TrainingProgram.lend`.
    """

    lender: Program
    lent: Mapping[str, str] = MappingProxyType({})

    def __init__(self, owner: "Parameters", version: int, values: Mapping[str, _Value]) -> None:
        self._owner, self.version, self._values = owner, version, values

    def __getitem__(self, name: str) -> np.ndarray:
        shape = self._owner._find(name).shape
        if name in self.lent:
            return _read_only(self.lender.read(self.lent[name]), shape)
        value = self._values[name]
        if value.array is None and value.copy is None:
            self._owner._make_start(name, self._values)
        elif value.array is None:
            value.array = _read_only(np.asarray(value.copy), shape)
        return value.array  # type: ignore[return-value]

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def offsets_among(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """What must be subtracted from the data's tops before they are rounded to float32. Mostly nothing."""
        centres = self._owner.centres
        means = {name: self[name] for name in names if name in centres}
        return {centres[k][0]: mean.reshape(centres[k][1]) for k, mean in means.items() if self._values[k].is_offset}

    def shifted(self, dataset: Dataset, names: Iterable[str]) -> Dataset:
        """`dataset` less the offsets among `names`. Values that float32 has already rounded too far are refused."""
        centres = self._owner.centres
        if not (offsets := self.offsets_among(names)):
            return dataset
        spreads = {top: k.removesuffix("mean") + "deviation" for k, (top, _) in centres.items() if top in offsets}
        return dataset.shifted(offsets, {top: self[name] for top, name in spreads.items() if name in self})

    def compiled(self, name: str) -> np.ndarray:
        """The value that a program gets."""
        array = self[name]
        return np.zeros(array.shape, np.float32) if self._values[name].is_offset else array


class Parameters(MutableMapping[str, np.ndarray]):
    """Read-only arrays by names such as `"conv1/weight"`. Assigning to a name sets that parameter.

    A copy or a pickle of it is a plain dict of the arrays. `centres` has the means that the data path can subtract,
    each with its top and its shape within a row.
    """

    def __init__(
        self,
        known: Mapping[str, Parameter],
        backend: Backend,
        measure: Callable[[str, "Parameters"], dict[str, Any]],
        centres: Mapping[str, tuple[str, Shape]] = {},
    ) -> None:
        self.known, self.backend, self._measure, self.centres = known, backend, measure, centres
        self.assigned: frozenset[str] = frozenset()  # the names that have been given a value
        self._dtype = np.float64 if isinstance(backend, Reference) else np.float32
        self._present = next(_serials), {name: _Value() for name in known}  # a version, and its values
        self._newer: TrainingProgram | None = None  # has newer values, and is between two iterations
        self._asked = False  # since training last began a run of iterations

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: parameter.shape for name, parameter in self.known.items()}

    def snapshot(self) -> Weights:
        """The present weights. While another thread trains, those of a recent iteration: it never waits for that."""
        self._asked = True
        if self._newer is not None:
            self._fetch()
        return Weights(self, *self._present)

    def offsets_among(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """As in `Weights`. Training changes no offset, so this copies nothing out of its program."""
        return Weights(self, *self._present).offsets_among(names)

    def compile(self, step: Step, rows: int, backend: Backend | None = None) -> "BoundProgram":
        return BoundProgram(self, step, rows, backend)

    def update(self, other: Any = (), /, **more: Any) -> None:
        """Set all of these parameters at once, or none if one does not fit."""
        given = dict(other.snapshot() if isinstance(other, Parameters) else other, **more)
        values = {name: _Value(self._checked(name, value)) for name, value in given.items()}
        for name in given.keys() & self.centres.keys():
            if (offset := self._as_offset(name, given)) is not None:
                values[name] = _Value(offset, is_offset=True)
        self._replace(values)
        self.assigned |= values.keys()

    def restore(self, weights: Weights, names: Iterable[str]) -> None:
        """Give the parameters `names` the values that they had in an earlier snapshot."""
        self._fetch()
        self._replace({name: weights._values[name] for name in names})

    def __getitem__(self, name: str) -> np.ndarray:
        return self.snapshot()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def __delitem__(self, name: str) -> None:
        raise ConfigError(f"{name!r} cannot be removed: the net's layers need it.")

    def __contains__(self, name: object) -> bool:
        return name in self.known

    def __iter__(self) -> Iterator[str]:
        return iter(self.known)

    def __len__(self) -> int:
        return len(self.known)

    def items(self) -> ItemsView[str, np.ndarray]:
        return self.snapshot().items()

    def values(self) -> ValuesView[np.ndarray]:
        return self.snapshot().values()

    def __repr__(self) -> str:
        return f"Parameters({self.shapes})"

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.snapshot()),)

    def _find(self, name: str) -> Parameter:
        if name not in self.known:
            raise UnknownKey(f"The net has no parameter {name!r}. {did_you_mean(name, self.known)}")
        return self.known[name]

    def _checked(self, name: str, value: Any) -> np.ndarray:
        shape = self._find(name).shape
        if id(value) in _frozen and (value.shape, value.dtype) == (shape, self._dtype):
            return value
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise ConfigError(f"{name!r} needs an array of real numbers: {error}") from None
        if array.dtype.kind not in "biuf":
            raise ConfigError(f"{name!r} needs an array of real numbers, not of {array.dtype}.")
        if array.shape != shape:
            fix = " Transpose it." if array.shape[::-1] == shape else ""
            raise ShapeError(f"{name!r} has the shape {shape}, and was given an array of shape {array.shape}.{fix}")
        if np.ma.is_masked(value) or not is_finite(array):
            raise ConfigError(f"{name!r} was given NaN, a masked value or one beyond float32. Nothing was assigned.")
        return _read_only(np.array(array, self._dtype, order="C"), shape)

    def _as_offset(self, name: str, given: Mapping[str, Any]) -> np.ndarray | None:
        """The mean `name`, if it is given in float64 and needs that."""
        if not name.endswith("/mean"):  # an imported model's offset
            return _read_only(np.array(given[name], np.float64), self.known[name].shape)
        other = name.removesuffix("mean") + "deviation"
        mean, deviation = np.array(given[name]), given.get(other, self._present[1][other].array)
        far = abs(mean) > (2**24 if deviation is None else FAR_MEAN * np.asarray(deviation))
        return _read_only(mean, self.known[name].shape) if mean.dtype == np.float64 and far.any() else None

    def _replace(self, values: dict[str, _Value]) -> None:
        with _lock:
            if values:
                self._present = next(_serials), self._present[1] | values

    def _fetch(self) -> None:
        with _lock:
            if (newer := self._newer) is not None and not newer.hand_over():
                newer.on_overflow()

    def _make_start(self, name: str, values: Mapping[str, _Value]) -> None:
        """Measuring one statistic gives others too. Of two threads that both come here, the first to finish counts."""
        unmade = {each: value for each, value in values.items() if value.array is None and value.copy is None}
        if (drawing := STARTING_BYTES * prod(self.known[name].shape)) >= 2**26:
            sizes = {self.known[each].blob: prod(self.known[each].shape) * self._dtype().itemsize for each in unmade}
            if (needed := sum(sizes.values()) + drawing) > (available := available_memory()):
                raise too_large(needed, available, sizes, "memory")
        start = self.known[name].start
        made = {name: start()} if start else self._measure(name, self)
        for each in [each for each in made if each in unmade and unmade[each].array is None]:
            if each in self.centres and (offset := self._as_offset(each, made)) is not None:
                unmade[each].is_offset, unmade[each].array = True, offset
            else:
                unmade[each].array = _read_only(np.asarray(made[each], self._dtype, "C"), self.known[each].shape)


def _read_only(array: np.ndarray, shape: Shape) -> np.ndarray:
    array.flags.writeable = False  # before the view is taken, so that the view cannot be made writeable
    view = array.reshape(shape)
    return _frozen.setdefault(id(view), view)


class BoundProgram:
    """A step that runs on the net's weights, and on its backend unless given another. For one thread at a time."""

    _exchange: Exchange | None = None

    def __init__(self, parameters: Parameters, step: Step, rows: int, backend: Backend | None = None) -> None:
        self._parameters, self._step, self._rows, self._other_backend = parameters, step, rows, backend
        self._shapes = {name: shape for name, shape in step.variables().items() if name in parameters}
        self._compile()

    def run(
        self,
        feeds: Mapping[str, np.ndarray],
        steps: int,
        rows: int,
        iteration: int = 0,
        first_row: int = 0,
        weights: Weights | None = None,
    ) -> dict[str, np.ndarray]:
        """As `Program.run`, on `weights` or else the present ones."""
        if self._backend is not self._parameters.backend:  # MPI ranks have divided the machine since
            self._compile()
        if weights is None or weights.version != self._version:
            self._load(self._parameters.snapshot() if weights is None else weights)
        return self.program.run(feeds, steps, rows, iteration, first_row)

    def _compile(self) -> None:
        self._version: int | None = None
        self._serials: dict[str, int] = {}  # of the values that the program was given
        self.program = (self._other_backend or self._parameters.backend).compile(self._step, self._rows, self._exchange)
        self._backend = self._parameters.backend

    def _load(self, weights: Weights) -> None:
        if weights.version == self._version:
            return
        self._version = None  # in case this is interrupted
        lent = {name: at for name, at in weights.lent.items() if name in self._shapes}
        if lent:
            self._serials = {name: serial for name, serial in self._serials.items() if name not in lent}
            self.program.borrow(weights.lender, lent)
        for name, shape in self._shapes.items():
            if name in lent:
                continue
            value = weights._values[name]
            if self._serials.pop(name, None) != value.serial:
                copy = None if self._other_backend else value.copy
                self.program.write(name, weights.compiled(name).reshape(shape) if copy is None else copy)
            self._serials[name] = value.serial
        self._version = weights.version


class TrainingProgram(BoundProgram):
    """Its updates become the net's. Run `program` between `begin` and `commit`, for whole iterations."""

    on_overflow: Callable[[], None]  # called if someone asks for the new weights, and they are not finite

    def __init__(self, parameters: Parameters, step: Step, rows: int, exchange: Exchange | None = None) -> None:
        self._exchange = exchange
        super().__init__(parameters, step, rows)
        self._updated = [name for name in step.updates if name in parameters]
        self.shown: Mapping[str, str] = {}  # the variables that the net gets in place of some weights: their averages

    def is_current(self) -> bool:
        """False if anything but this program has changed the weights since it last began."""
        version, present = self._parameters._present
        is_same = version == self._version or all(present[k].serial == self._serials.get(k) for k in self._shapes)
        return is_same and self._parameters._newer in (None, self)

    def begin(self) -> None:
        """Take in what was assigned meanwhile. From now on, no other thread reads from the program."""
        with _lock:
            self._withdraw()
            weights, self._parameters._asked = self._parameters.snapshot(), False
        self._load(weights)

    def commit(self, on_overflow: Callable[[], None], shown: Mapping[str, str] = {}) -> None:
        """The weights are copied out only when someone asks for them, or has asked while the program ran."""
        self.on_overflow, self.shown, self._parameters._newer = on_overflow, shown, self
        if self._parameters._asked:
            self.hand_over()

    def stop_showing(self, on_overflow: Callable[[], None]) -> list[str]:
        """Give the net the weights themselves again. Those assigned other values meanwhile stay, and are returned."""
        with _lock:
            self._withdraw()
            weights, assigned, self._parameters._asked = self._parameters.snapshot(), [], False
            for name in self.shown.keys() - self._variables().keys():
                if np.array_equal(weights[name].ravel(), self.program.read(self.shown[name]).ravel()):
                    self._serials[name] = weights._values[name].serial
                else:
                    assigned.append(name)
            self.commit(on_overflow)
        return assigned

    def lend(self) -> Weights:
        """As `Parameters.snapshot`, with no copy and no check. They hold only until this program runs again."""
        if self._parameters._newer is not self:
            return self._parameters.snapshot()
        weights = Weights(self._parameters, next(_serials), self._parameters._present[1])
        weights.lender, weights.lent = self.program, self._variables()
        return weights

    def hand_over(self) -> bool:
        """Copy any new weights out to the net. If one is not finite, it copies none and returns False."""
        with _lock:
            if self._parameters._newer is self:
                copies = {name: _Value(copy=self.program.copy(each)) for name, each in self._variables().items()}
                if not all(is_finite(value.copy) for value in copies.values()):
                    return False
                self._parameters._replace(copies)
                self._serials |= {name: value.serial for name, value in copies.items()}
                self._withdraw()
        return True

    def roll_back(self, weights: Weights) -> None:
        """Discard all updates since the snapshot `weights`."""
        with _lock:
            self._withdraw()
            self._version, self._serials, self.shown = None, {}, {}
            self._parameters.restore(weights, self._updated)

    def _variables(self) -> dict[str, str]:
        """Where the net's value of each updated parameter lies, but for those that were assigned in the meantime."""
        present = self._parameters._present[1]
        return {k: self.shown.get(k, k) for k in self._updated if present[k].serial == self._serials.get(k)}

    def _withdraw(self) -> None:
        if self._parameters._newer is self:
            self._parameters._newer = None
            del self.on_overflow  # which holds the trainer, and so this program
