"""Training batches, prepared ahead by threads. They work on many batches per NumPy call, so seldom have the GIL."""

import itertools
import queue
import threading
from collections import deque
from collections.abc import Generator
from typing import Any, Protocol, Self

import numpy as np

from minidl.data.batches import Batches, Bundle
from minidl.data.ragged import Arrays, Shapes
from minidl.data.threads import Task
from minidl.data.windows import Window, Windows
from minidl.errors import BackendError, ConfigError

THREADS_PER_WORKER = 4  # of those that train
DEALT_STEPS = 4

Made = list[Bundle | BaseException]  # an error comes last


class Peers(Protocol):
    """The processes that split each batch."""

    rank: int
    count: int

    def part(self, rows: int, rank: int | None = None) -> slice: ...

    def all_to_all(self, values: list[Any]) -> list[Any]: ...


class Stream:
    """An endless sequence of the `part` of each batch, to be used in a `with` block or closed.

    `iteration` is that of the next batch. `skipped` counts the bad rows replaced in the batches handed out so far,
    and `first_skipped` says what was wrong with one. `numbers` are the source's rows in those last taken.
    `threads` is as in `Windows`.

    Batches that must be made whole are dealt out to the `peers`, a few at a time, and each sends the others their
    parts. So no row is read or transformed twice. All must then make the same calls.
    """

    def __init__(self, batches: Batches, iteration: int, part: slice, threads: int, peers: Peers | None) -> None:
        self.iteration = self._first = iteration
        self.skipped, self.first_skipped, self.numbers = 0, "", np.zeros((0, 0), np.int64)
        self._batches, self._part = batches, part
        self._peers = peers if peers and peers.count > 1 and batches.are_whole else None
        self._steps = min(batches.most_steps, DEALT_STEPS) if self._peers else batches.most_steps
        is_all = len(batches.rows) == batches.dataset.batch_size and not self._peers
        self._windows = Windows(
            batches.dataset, batches.sampler, batches.digests, threads, None if is_all else self._is_mine
        )
        self._workers = max(1, threads // THREADS_PER_WORKER * batches.dataset.is_thread_safe)
        self._room = threading.Semaphore(self._workers + 1)
        self._made: queue.SimpleQueue[Task[Made] | BaseException] = queue.SimpleQueue()
        self._bundles, self._used = deque[Bundle | BaseException](), 0
        self._tasks, self._has_begun = self._all_tasks(), False
        self._producer: Task[None] | None = None

    def ready(self) -> int:
        """Wait for the next batch, and say how many can be taken. A bad row raises only when its batch is the next."""
        return len(self._bundle()) - self._used

    @property
    def shapes(self) -> Shapes:
        """Those of the rows of the batches that are `ready`."""
        return self._bundle().shapes

    def take(self, count: int) -> Arrays:
        """`count` of the batches that are `ready`, as C-contiguous `(count, rows, ...)` by top and size feed.

        The arrays are valid until the next call of either.
        """
        bundle = self._bundle()
        these = slice(self._used, self._used + count)
        assert these.stop <= len(bundle)
        self._used += count
        self.iteration, self.numbers = self.iteration + count, bundle.numbers[these]
        if bundle.fault and (skipped := int(bundle.replaced[these].sum())):
            self.skipped, self.first_skipped = self.skipped + skipped, self.first_skipped or bundle.fault
        return {top: array[these] for top, array in bundle.arrays.items()}

    def close(self) -> None:
        self._halt()
        self._bundles = deque([ConfigError("This stream of batches is closed.")])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _bundle(self) -> Bundle:
        if self._bundles and isinstance(first := self._bundles[0], Bundle) and self._used == len(first):
            self._bundles.popleft()
            self._used = 0
        if not self._bundles:
            made = self._next()
            self._bundles.extend(self._exchanged(made, self._peers) if self._peers else made)
        if isinstance(first := self._bundles[0], BaseException):
            raise first
        return first

    def _next(self) -> Made:
        """The first batch is made right here, so that a single iteration starts no thread."""
        if not self._has_begun:
            self._has_begun = True
            return next(self._tasks).result()
        if self._producer is None:
            self._producer = Task(self._produce)
        else:
            self._room.release()
        task = self._made.get()
        return task.result() if isinstance(task, Task) else [task]

    def _halt(self) -> None:
        self._windows.stop.set()
        self._room.release()
        if self._producer is not None:
            self._producer.wait()
        self._tasks.close()
        self._windows.close()
        while not self._made.empty():
            if isinstance(task := self._made.get(), Task):
                task.wait()

    def _exchanged(self, made: Made, peers: Peers) -> Made:
        """This process's part of what all have made."""
        parts = [peers.part(self._batches.dataset.batch_size, rank) for rank in range(peers.count)]
        sent = [[each.part(part) if isinstance(each, Bundle) else None for each in made] for part in parts]
        received: Made = []
        for rank, bundles in enumerate(peers.all_to_all(sent)):
            received += [each for each in bundles if each is not None]
            if bundles[-1] is None:
                return [*received, *(made[-1:] if rank == peers.rank else self._failure(received))]
        return received

    def _failure(self, before: Made) -> Made:
        """Make the batch at which another process failed, to meet its error here too, and tell the digests of it."""
        iteration = self.iteration + sum(len(each) for each in before if isinstance(each, Bundle))
        self._halt()
        self._windows.stop.clear()
        made = self._task(iteration, 1, self._batches.buffers(), self._part).result()
        return [*made, BackendError(f"Another rank could not read batch {iteration}.")]

    def _is_mine(self, positions: np.ndarray) -> np.ndarray:
        iterations, rows = np.divmod(positions, self._batches.dataset.batch_size)
        if self._peers:
            return (iterations - self._first) // self._steps % self._peers.count == self._peers.rank
        return np.isin(rows, self._batches.rows)

    def _produce(self) -> None:
        try:
            while self._room.acquire() and not self._windows.stop.is_set():
                self._made.put(next(self._tasks))
        except BaseException as error:
            self._made.put(error)

    def _all_tasks(self) -> Generator[Task[Made], None, None]:
        rank, ranks = (self._peers.rank, self._peers.count) if self._peers else (0, 1)
        steps = self._steps if self._peers else 1  # start small, so that the first step need not wait
        iteration = self._first + rank * steps
        part = self._part if self._batches.are_whole and not self._peers else slice(None)
        # One is in use, one is ready, and each worker fills one.
        for buffers in itertools.cycle(self._batches.buffers() for _ in range(self._workers + 2)):
            yield self._task(iteration, steps, buffers, part)
            iteration, steps = iteration + ranks * steps, min(2 * steps, self._steps)

    def _task(self, iteration: int, steps: int, buffers: Arrays, part: slice) -> Task[Made]:
        """Find the windows of these batches, and have the batches made."""
        size, windows, failure = self._batches.dataset.batch_size, list[Window](), list[BaseException]()
        try:
            while (position := windows[-1].stop if windows else iteration * size) < (iteration + steps) * size:
                windows.append(self._windows.at(position))
        except Exception as error:  # the batches before a window that cannot be read are good
            steps, failure = position // size - iteration, [error]
            self._windows.stop.set()

        def make() -> Made:
            made: Made = []
            try:
                for bundle in self._batches.make(windows, iteration, steps, buffers) if steps else ():
                    made.append(bundle if part == slice(None) else bundle.part(part))
            except BaseException as error:
                failure[:] = [error]
            windows.clear()  # which frees their memory for the next
            return [*made, *failure]

        return Task(make, here=self._workers == 1 or self._producer is None)
