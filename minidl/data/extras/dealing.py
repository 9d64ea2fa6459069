"""Under MPI, batches that must be made whole are dealt out to the ranks, so no row is read or transformed twice."""

import itertools
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from minidl.data.batches import Batches, Bundle, Made
from minidl.data.stream import Stream
from minidl.errors import BackendError

DEALT_STEPS = 4


class Peers(Protocol):
    """The processes that split each batch."""

    rank: int
    count: int

    def part(self, rows: int, rank: int | None = None) -> slice: ...

    def all_to_all(self, values: list[Any]) -> list[Any]: ...


class DealtStream(Stream):
    """The `peers` take turns to make a few batches, and each sends the others their parts. All make the same calls."""

    def __init__(self, batches: Batches, iteration: int, threads: int, peers: Peers) -> None:
        self._peers, self._first, self._steps = peers, iteration, min(batches.most_steps, DEALT_STEPS)
        self._parts = [peers.part(batches.dataset.batch_size, rank) for rank in range(peers.count)]
        super().__init__(batches, iteration, slice(None), threads, self._is_mine)

    def _is_mine(self, positions: np.ndarray) -> np.ndarray:
        turns = (positions // self._batches.dataset.batch_size - self._first) // self._steps
        return turns % self._peers.count == self._peers.rank

    def _runs(self) -> Iterator[tuple[int, int]]:
        turns = itertools.count(self._peers.rank, self._peers.count)
        return ((self._first + turn * self._steps, self._steps) for turn in turns)

    def _next(self) -> Made:
        """This process's part of what all have made. None stands for an error, which may not survive pickling."""
        made = super()._next()
        sent = [[each.part(part) if isinstance(each, Bundle) else None for each in made] for part in self._parts]
        received: list[Bundle] = []
        for rank, bundles in enumerate(self._peers.all_to_all(sent)):
            received += [each for each in bundles if each is not None]
            if bundles[-1] is None:
                failed = self.iteration + sum(map(len, received))
                return [*received, *(made[-1:] if rank == self._peers.rank else self._failure(failed))]
        return [*received]

    def _failure(self, iteration: int) -> Made:
        """Make the batch at which another process failed, to meet its error here too, and tell the digests of it."""
        self._halt()
        self._windows.stop.clear()
        made = self._task(iteration, 1, self._batches.buffers(), self._parts[self._peers.rank]).result()
        return [*made, BackendError(f"Another rank could not read batch {iteration}.")]
