"""What a backend provides. Arrays cross this boundary in the public layout, in C order."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol

import numpy as np

from minidl.errors import BackendError
from minidl.graph import Blob, Step

Exchange = Callable[[np.ndarray, str], None]
"""Replaces a C-contiguous array, in place, with its "sum" or "max" over all processes."""


class Copy(Protocol):
    """A variable's value in its program's own layout. It never changes, and outlives the program."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """In the public layout."""

    def is_finite(self) -> bool: ...


class Program(ABC):
    """A compiled step with its own copy of the step's variables. One thread may use it at a time."""

    @abstractmethod
    def write(self, name: str, value: np.ndarray | Copy) -> None:
        """Set one of `step.variables()`. Each starts at zero."""

    @abstractmethod
    def read(self, name: str) -> np.ndarray:
        """A copy of one of `step.variables()`."""

    def copy(self, name: str) -> np.ndarray | Copy:
        """As `read`, in whatever form is quickest to make and to `write` to another program of this backend."""
        return self.read(name)

    def borrow(self, other: "Program", names: Mapping[str, str]) -> None:
        """Take each of these variables from the one of `other` that it maps to, if possible with no copy.

        They hold until `other` runs again, or they are written.
        """
        for name, theirs in names.items():
            self.write(name, other.copy(theirs))

    @abstractmethod
    def run(
        self, feeds: Mapping[str, np.ndarray], steps: int, rows: int, iteration: int = 0, first_row: int = 0
    ) -> dict[str, np.ndarray]:
        """Run `steps` steps on `rows` rows each, at most as many as the program was compiled for.

        Each feed, and each output, has its blob's type and one more axis in front, for the step. `iteration` is that of
        the first step, and `first_row` is where these rows lie in the whole batch; random numbers depend on both.
        """

    def profile(self, feeds: Mapping[str, np.ndarray], steps: int, rows: int) -> list[tuple[Blob, float]]:
        """Run, and give each kernel's first result with its share of a step, in seconds."""
        raise BackendError('Only the cpu backend can time each layer. Build the net with backend="cpu".')


class Backend(ABC):
    values_per_call: ClassVar[int] = 2**19
    """How much data to hand to `Program.run` at a time. More spreads the cost of a call, and takes more memory."""

    @abstractmethod
    def compile(self, step: Step, rows: int, exchange: Exchange | None = None) -> Program:
        """A program for batches of up to `rows` rows.

        With `exchange`, those rows are one process's part of each batch. Wherever the step reduces over rows, the
        program pauses and calls it; programs of the same step do so in the same order.
        """
