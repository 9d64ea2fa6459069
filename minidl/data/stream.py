"""Training batches, prepared ahead by threads. They work on many batches per NumPy call, so seldom have the GIL."""

import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Self

import numpy as np

from minidl.data.batches import Batches, Bundle, Made
from minidl.data.ragged import Arrays, Shapes
from minidl.data.threads import Task
from minidl.data.windows import Window, Windows
from minidl.errors import ConfigError

THREADS_PER_WORKER = 4  # of those that train


class Stream:
    """An endless sequence of the `part` of each batch, to be used in a `with` block or closed.

    `iteration` is that of the next batch. `skipped` counts the bad rows replaced in the batches handed out so far,
    and `first_skipped` says what was wrong with one. `numbers` are the source's rows in those last taken.
    `threads` and `is_mine` are as in `Windows`.
    """

    def __init__(
        self,
        batches: Batches,
        iteration: int,
        part: slice,
        threads: int,
        is_mine: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        self.iteration, dataset = iteration, batches.dataset
        self.skipped, self.first_skipped, self.numbers = 0, "", np.zeros((0, 0), np.int64)
        self._batches, self._part = batches, part if batches.are_whole else slice(None)
        if len(batches.rows) < dataset.batch_size:
            is_mine = lambda positions: np.isin(positions % dataset.batch_size, batches.rows)  # noqa: E731
        self._windows = Windows(dataset, batches.sampler, batches.digests, threads, is_mine)
        in_any_order = dataset.is_thread_safe and not dataset.transform  # which may keep state
        self._workers = max(1, threads // THREADS_PER_WORKER * in_any_order)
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
            self._bundles.extend(self._next())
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

    def _produce(self) -> None:
        try:
            while self._room.acquire() and not self._windows.stop.is_set():
                self._made.put(next(self._tasks))
        except BaseException as error:
            self._made.put(error)

    def _runs(self) -> Iterator[tuple[int, int]]:
        """The first iteration and the length of each run of batches to make. Short at first, so that no step waits."""
        iteration, steps = self.iteration, 1
        while True:
            yield iteration, steps
            iteration, steps = iteration + steps, min(2 * steps, self._batches.most_steps)

    def _all_tasks(self) -> Generator[Task[Made], None, None]:
        # One is in use, one is ready, and each worker fills one.
        rooms = itertools.cycle(self._batches.buffers() for _ in range(self._workers + 2))
        for iteration, steps in self._runs():
            yield self._task(iteration, steps, next(rooms), self._part)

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
            made = self._batches.make(windows, iteration, steps, buffers) if steps else []
            windows.clear()  # which frees their memory for the next
            if part != slice(None):
                made = [each.part(part) if isinstance(each, Bundle) else each for each in made]
            return made if made and not isinstance(made[-1], Bundle) else made + failure

        return Task(make, here=self._workers == 1 or self._producer is None)
