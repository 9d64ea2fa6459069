"""A net's parameters, and programs that stay in step with them."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from math import prod
from typing import Any

import numpy as np

from minidl.backends import Backend, Program, Reference
from minidl.backends.base import Exchange
from minidl.errors import ConfigError, ShapeError, UnknownKey, did_you_mean
from minidl.graph import Shape, Step
from minidl.graph.memory import too_large
from minidl.layers.scope import Parameter

STARTING_BYTES = 32  # for each value of a parameter, while its random start is drawn


class Parameters(MutableMapping[str, np.ndarray]):
    """Read-only arrays by names such as `"conv1/weight"`. Assigning to a name sets that parameter.

    An array never changes: a new value is a new array. Each is made, measured or fetched from a program only when it
    is first read.
    """

    def __init__(
        self, known: Mapping[str, Parameter], backend: Backend, measure: Callable[[str, "Parameters"], dict[str, Any]]
    ) -> None:
        self.known = known
        self.version = 0  # rises with every change
        self._backend, self._measure = backend, measure
        self._dtype = np.float64 if isinstance(backend, Reference) else np.float32
        self._values: dict[str, np.ndarray] = {}
        self._ahead: SyncedProgram | None = None  # holds newer values than these

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: parameter.shape for name, parameter in self.known.items()}

    def compile(
        self, step: Step, rows: int, exchange: Exchange | None = None, backend: Backend | None = None
    ) -> "SyncedProgram":
        return SyncedProgram((backend or self._backend).compile(step, rows, exchange), step, self)

    def __getitem__(self, name: str) -> np.ndarray:
        start = self._find(name).start
        self._catch_up()
        if name not in self._values:
            self._check_room(name)
            for each, value in ({name: start()} if start else self._measure(name, self)).items():
                if each not in self._values:
                    self._store(each, value)
        return self._values[name]

    def __setitem__(self, name: str, value: Any) -> None:
        shape = self._find(name).shape
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise ConfigError(f"{name!r} needs an array of real numbers: {error}") from None
        if array.dtype.kind not in "biuf":
            raise ConfigError(f"{name!r} needs an array of real numbers, not of {array.dtype}.")
        if array.shape != shape:
            fix = " Transpose it." if array.shape[::-1] == shape else ""
            raise ShapeError(f"{name!r} has the shape {shape}, and was given an array of shape {array.shape}.{fix}")
        self._catch_up()
        self._store(name, array)
        self.version += 1

    def __delitem__(self, name: str) -> None:
        raise ConfigError(f"{name!r} cannot be removed: the net's layers need it.")

    def __contains__(self, name: object) -> bool:
        return name in self.known

    def __iter__(self) -> Iterator[str]:
        return iter(self.known)

    def __len__(self) -> int:
        return len(self.known)

    def __repr__(self) -> str:
        return f"Parameters({self.shapes})"

    def _find(self, name: str) -> Parameter:
        if name not in self.known:
            raise UnknownKey(f"The net has no parameter {name!r}. {did_you_mean(name, self.known)}")
        return self.known[name]

    def _check_room(self, name: str) -> None:
        if (drawing := STARTING_BYTES * prod(self.known[name].shape)) < 2**26:
            return
        from minidl.backends.cpu.processor import available_memory  # loads numba

        missing = (each for each in self.known.values() if each.name not in self._values)
        sizes = {each.blob: prod(each.shape) * np.dtype(self._dtype).itemsize for each in missing}
        if (needed := sum(sizes.values()) + drawing) > (available := available_memory()):
            raise too_large(needed, available, sizes, "memory")

    def _store(self, name: str, value: np.ndarray) -> np.ndarray:
        array: np.ndarray = np.array(value, self._dtype, order="C")
        array.flags.writeable = False  # before the view is taken, so that the view cannot be made writeable
        self._values[name] = array.reshape(self.known[name].shape)
        return self._values[name]

    def _catch_up(self) -> None:
        if (program := self._ahead) is not None:
            for name in program.changes:
                program.holds[name] = self._store(name, program.inner.read(name))
            self._ahead = None


class SyncedProgram(Program):
    """A program that runs with the net's present parameters, and whose updates become the net's."""

    def __init__(self, inner: Program, step: Step, parameters: Parameters) -> None:
        self.inner, self._parameters = inner, parameters
        self._shapes = {name: shape for name, shape in step.variables().items() if name in parameters}
        self.changes = [name for name in step.updates if name in parameters]
        self.holds: dict[str, np.ndarray] = {}
        self._version = -1

    def write(self, name: str, value: np.ndarray) -> None:
        if name in self._shapes:
            self._parameters[name] = np.reshape(value, self._parameters.known[name].shape)
        else:
            self.inner.write(name, value)

    def read(self, name: str) -> np.ndarray:
        if self._version != self._parameters.version:
            self._refresh()
        return self.inner.read(name)

    def run(
        self, feeds: Mapping[str, np.ndarray], steps: int, rows: int, iteration: int = 0, first_row: int = 0
    ) -> dict[str, np.ndarray]:
        parameters = self._parameters
        if self._version != parameters.version:
            self._refresh()
        if self.changes:
            self._version = parameters.version = parameters.version + 1
            parameters._ahead = self
        return self.inner.run(feeds, steps, rows, iteration, first_row)

    def _refresh(self) -> None:
        self._parameters._catch_up()
        for name, shape in self._shapes.items():
            if (value := self._parameters[name]) is not self.holds.get(name):
                self.inner.write(name, value.reshape(shape))
                self.holds[name] = value
        self._version = self._parameters.version
