"""Training batches, prepared ahead by a thread. It works on many batches per NumPy call, so it seldom has the GIL."""

import queue
import threading
from typing import Self

import numpy as np

from minidl.data.batches import Batches, Bundle, starting_thread
from minidl.data.ragged import Arrays, Shapes
from minidl.errors import ConfigError

BUNDLES = 3  # one in use, one ready, one being filled


class Stream:
    """An endless sequence of batches, to be used in a `with` block or closed.

    `iteration` is that of the next batch. `skipped` counts the bad rows replaced in the batches handed out so far,
    and `first_skipped` says what was wrong with the first.
    """

    def __init__(self, batches: Batches, iteration: int) -> None:
        self.iteration, self.skipped = iteration, 0
        self._batches, self._stop = batches, batches.stop
        self._made: queue.SimpleQueue[Bundle | BaseException] = queue.SimpleQueue()
        self._room = threading.Semaphore(BUNDLES - 1)
        self._current: Bundle | BaseException = Bundle({}, {}, np.zeros(0))
        self._used = 0
        self._thread = threading.Thread(target=self._produce, args=[iteration], name="minidl-batches", daemon=True)
        with starting_thread():
            self._thread.start()

    @property
    def first_skipped(self) -> str | None:
        return self._batches.first_skipped if self.skipped else None

    def ready(self) -> int:
        """Wait for the next batch, and say how many can be taken. A bad row raises only when its batch is the next."""
        if isinstance(self._current, Bundle) and self._used == len(self._current.skipped):
            self._room.release()
            self._current, self._used = self._made.get(), 0
        if isinstance(self._current, BaseException):
            raise self._current
        return len(self._current.skipped) - self._used

    @property
    def shapes(self) -> Shapes:
        """Those of the rows of the batches that are `ready`."""
        self.ready()
        return self._current.shapes  # type: ignore[union-attr]

    def take(self, count: int) -> Arrays:
        """`count` of the batches that are `ready`, as C-contiguous `(count, rows, ...)` by top and size feed.

        The arrays are valid until the next call of either.
        """
        ready = self.ready()
        assert count <= ready and isinstance(self._current, Bundle)
        these = slice(self._used, self._used + count)
        self._used += count
        self.iteration += count
        self.skipped += int(self._current.skipped[these].sum())
        return {top: array[these] for top, array in self._current.arrays.items()}

    def close(self) -> None:
        self._stop.set()
        self._room.release()
        self._thread.join()
        self._current, self._made = ConfigError("This stream of batches is closed."), queue.SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _produce(self, iteration: int) -> None:
        batches = self._batches
        try:
            buffers = [batches.buffers() for _ in range(BUNDLES)]
            steps, most, made = 1, batches.most_steps, 0
            while self._room.acquire() and not self._stop.is_set():
                try:
                    bundle = batches.make(iteration, steps, buffers[made % BUNDLES])
                except Exception:
                    if steps == 1:
                        raise
                    steps = most = 1  # go on singly, to hand out every good batch before the error
                    self._room.release()
                    continue
                self._made.put(bundle)
                iteration, made = iteration + len(bundle.skipped), made + 1
                steps = min(2 * steps, most)  # start small, so that the first step need not wait
        except BaseException as error:
            self._made.put(error)
        finally:
            batches.close()
