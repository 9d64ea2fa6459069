"""The sampler's windows of rows, read from the files as training comes to them."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from minidl.data import selection
from minidl.data.dataset import Dataset
from minidl.data.extras.digests import Digests
from minidl.data.ragged import Arrays
from minidl.data.sampler import Sampler
from minidl.data.threads import Task


@dataclass
class Window:
    """Rows `members` of the source, used in `order` from position `start` on.

    `held` has the tops read from files. If it has only some members, `slots` gives the place of each in it, or -1.
    """

    number: int
    start: int
    members: np.ndarray
    order: np.ndarray
    held: Arrays
    slots: np.ndarray | None = None

    @property
    def stop(self) -> int:
        return self.start + len(self.order)


class Windows:
    """While one is in use, another thread reads the next. `is_mine` says which positions this process will ask for.

    Training on `threads` threads would stall whenever inflating took a core from one of them. So compressed files are
    read when they are due, on all those cores. With 0 or 1, they are read ahead too.
    """

    def __init__(
        self,
        dataset: Dataset,
        sampler: Sampler,
        digests: Digests | None,
        threads: int,
        is_mine: Callable[[np.ndarray], np.ndarray] | None,
    ) -> None:
        self.sampler, self.stop = sampler, threading.Event()
        self._digests, self._is_mine, self._rows = digests, is_mine, sampler.arranged(dataset.selected)
        self._columns = {
            top: column
            for top, column in dataset.columns.items()
            if sampler.fits_in_memory and column.in_memory() is None and top not in dataset.cut
        }
        self._cores, self._cores_ahead = threads, threads and max(1, threads // 4)
        self._reads_ahead = sampler.windows_per_epoch > 1 and (
            threads < 2 or not any(column.is_compressed for column in self._columns.values())
        )
        self._current: Window | None = None
        self._next: Task[Window] | None = None
        self._spare: list[Arrays] = []  # the memory of windows that are done with: fresh pages cost more than rows
        self._rooms = 0

    def at(self, position: int) -> Window:
        """One thread at a time may ask, and only for later and later positions."""
        while self._current is None or position >= self._current.stop:
            self._current = self._following(position)
        window = self._current
        if self._reads_ahead and self._next is None and (self._spare or self._rooms < 2):
            self._next = Task(partial(self._load, window.stop), self._cores_ahead)
        return window

    def close(self) -> None:
        self.stop.set()
        if self._next is not None:
            self._next.wait()
        self._current = self._next = None
        self._spare.clear()

    def _following(self, position: int) -> Window:
        """The window at `position`, or one on the way to it."""
        last, self._current, upcoming, self._next = self._current, None, self._next, None
        if last and self.sampler.windows_per_epoch == 1:
            epoch, size = position // len(last.order), len(last.order)
            return Window(epoch, epoch * size, last.members, self.sampler.order(epoch, size), last.held)
        if last and self._digests and self._digests.lacks(self.sampler.blocks(last.number + 1)):
            position = last.stop  # other processes may train on a window in which this one has no batch
        del last  # so that its memory is used again
        return (upcoming or Task(partial(self._load, position), self._cores, here=True)).result()

    def _load(self, position: int) -> Window:
        sampler, (number, start) = self.sampler, self.sampler.locate(position)
        blocks = sampler.blocks(number)
        members = wanted = selection.pick(self._rows, sampler.members(blocks))
        window = Window(number, start, members, sampler.order(number, len(members)), {})
        digests = self._digests if self._digests and self._digests.lacks(blocks) else None
        if self._is_mine and self._columns and sampler.windows_per_epoch > 1 and not digests:
            mine = np.sort(window.order[self._is_mine(np.arange(start, window.stop))])
            wanted, window.slots = members[mine], np.full(len(members), -1)
            window.slots[mine] = np.arange(len(mine))
        if self._spare:
            room = self._spare.pop()
        else:
            room = {top: column.empty(sampler.window_rows, compact=True) for top, column in self._columns.items()}
            self._rooms += 1
        weakref.finalize(window, self._spare.append, room)
        for top, column in self._columns.items():
            window.held[top] = column.take(wanted, room[top][: len(wanted)], self.stop)
        if digests:
            digests.add(blocks, window.held, self.stop)
        return window
