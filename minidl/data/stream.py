"""Training batches, prepared ahead by a thread. It works on many batches per NumPy call, so it seldom has the GIL."""

import math
import queue
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from minidl.data import selection
from minidl.data.column import gather
from minidl.data.sampler import WINDOW_VALUES, Sampler
from minidl.errors import ConfigError, DataError

if TYPE_CHECKING:
    from minidl.data.dataset import Arrays, Dataset

BUNDLE_VALUES = 2**21
BUNDLE_STEPS = 256
BUNDLES = 3  # one in use, one ready, one being filled
LARGE_ROW_VALUES = 2**16  # rows this large are read when they are due, with no window in memory


@dataclass
class Bundle:
    """Batches in a row, as (steps, rows, ...), and how many rows each of them skipped."""

    arrays: "Arrays"
    skipped: np.ndarray


class Stream:
    """An endless sequence of batches, to be used in a `with` block or closed.

    `iteration` is that of the next batch. `skipped` counts the bad rows replaced in the batches handed out so far,
    and `first_skipped` says what was wrong with the first.
    """

    def __init__(self, dataset: "Dataset", sampler: Sampler, iteration: int, part: slice) -> None:
        self.iteration, self.skipped = iteration, 0
        self._stop = threading.Event()
        self._batches = Batches(dataset, sampler, part, self._stop)
        self._ready: queue.SimpleQueue[Bundle | BaseException] = queue.SimpleQueue()
        self._room = threading.Semaphore(BUNDLES - 1)
        self._current: Bundle | BaseException = Bundle({}, np.zeros(0))
        self._used = 0
        self._thread = threading.Thread(target=self._produce, args=[iteration], name="minidl-batches", daemon=True)
        self._thread.start()

    @property
    def first_skipped(self) -> str | None:
        return self._batches.first_skipped if self.skipped else None

    def take(self, most: int) -> tuple[int, "Arrays"]:
        """The next 1 to `most` batches: their count, and C-contiguous float32 `(steps, rows, ...)` by top.

        The arrays are valid until the next call. A bad row raises only when its batch would be the first.
        """
        if isinstance(self._current, Bundle) and self._used == len(self._current.skipped):
            self._room.release()
            self._current, self._used = self._ready.get(), 0
        if isinstance(self._current, BaseException):
            raise self._current
        steps = min(most, len(self._current.skipped) - self._used)
        these = slice(self._used, self._used + steps)
        self._used += steps
        self.iteration += steps
        self.skipped += int(self._current.skipped[these].sum())
        return steps, {top: array[these] for top, array in self._current.arrays.items()}

    def close(self) -> None:
        self._stop.set()
        self._room.release()
        self._thread.join()
        self._current, self._ready = ConfigError("This stream of batches is closed."), queue.SimpleQueue()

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
                self._ready.put(bundle)
                iteration, made = iteration + steps, made + 1
                steps = min(2 * steps, most)  # start small, so that the first step need not wait
        except BaseException as error:
            self._ready.put(error)
        finally:
            batches.close()


@dataclass
class Window:
    """Rows `members` of the source, used in `order` from position `start` on. `held` has the tops read from files."""

    number: int
    start: int
    members: np.ndarray
    order: np.ndarray
    held: "Arrays"

    @property
    def stop(self) -> int:
        return self.start + len(self.order)


class Batches:
    """Makes any batch. While it draws on one window, a second thread reads the next."""

    def __init__(self, dataset: "Dataset", sampler: Sampler, part: slice, stop: threading.Event) -> None:
        self.dataset, self.sampler, self.part, self.stop = dataset, sampler, part, stop
        self.first_skipped: str | None = None
        in_blocks = sampler.shuffle and sampler.windows_per_epoch > 1
        self.rows = selection.ascending(dataset.selected) if in_blocks else dataset.selected
        self.gathered = np.arange(dataset.batch_size)[part if dataset.transform is None else slice(None)]
        row_values = max(dataset.row_values, sum(math.prod(shape) for shape in dataset.shapes.values()))
        self.most_steps = max(1, min(BUNDLE_STEPS, BUNDLE_VALUES // (max(1, len(self.gathered)) * row_values)))
        fits = len(dataset) * dataset.row_values <= WINDOW_VALUES
        self.held_tops = [
            top
            for top, column in dataset.columns.items()
            if column.in_memory() is None and (fits or column.size < LARGE_ROW_VALUES)
        ]
        self.loader = ThreadPoolExecutor(1, thread_name_prefix="minidl-windows")
        self.window: Window | None = None
        self.next_window: Future[Window] | None = None

    def buffers(self) -> "Arrays":
        return {top: column.empty(self.most_steps * len(self.gathered)) for top, column in self.dataset.columns.items()}

    def close(self) -> None:
        self.loader.shutdown()
        self.window = self.next_window = None

    def make(self, iteration: int, steps: int, buffers: "Arrays") -> Bundle:
        dataset, rows = self.dataset, len(self.gathered)
        positions = ((iteration + np.arange(steps))[:, None] * dataset.batch_size + self.gathered).ravel()
        if not len(positions):
            return Bundle(
                {top: np.zeros((steps, 0, *s), np.float32) for top, s in dataset.shapes.items()}, np.zeros(steps)
            )
        raw = {top: buffer[: len(positions)] for top, buffer in buffers.items()}
        numbers, replaced = np.empty_like(positions), np.zeros(len(positions), bool)
        done = 0
        while done < len(positions):
            window = self._window_at(int(positions[done]))
            these = slice(done, int(np.searchsorted(positions, window.stop)))
            out = {top: values[these] for top, values in raw.items()}
            numbers[these], replaced[these] = self._good_rows(window, positions[these] - window.start, out)
            done = these.stop
        if dataset.transform is None:
            arrays = dataset.encoded(raw, numbers)
            arrays = {top: values.reshape(steps, rows, *values.shape[1:]) for top, values in arrays.items()}
            return Bundle(arrays, replaced.reshape(steps, rows).sum(axis=1))
        kept = len(self.gathered[self.part])
        arrays = {top: np.empty((steps, kept, *shape), np.float32) for top, shape in dataset.shapes.items()}
        for step in range(steps):
            these = slice(step * rows, (step + 1) * rows)
            batch = {top: values[these] for top, values in raw.items()}
            batch = dataset.transformed(batch, numbers[these], self.sampler.seed, iteration + step)
            for top, values in dataset.encoded(batch, numbers[these]).items():
                arrays[top][step] = values[self.part]
        return Bundle(arrays, replaced.reshape(steps, rows)[:, self.part].sum(axis=1))

    def _good_rows(self, window: Window, places: np.ndarray, out: "Arrays") -> tuple[np.ndarray, np.ndarray | bool]:
        """Fill `out` from these places in the window's order. Gives the rows used, and which are replacements."""
        numbers = self._read(window, places, out)
        if (bad := self.dataset.bad_rows(out)) is None:
            return numbers, False
        first = int(bad.argmax())
        if not self.dataset.skip_bad_rows:
            raise self.dataset.bad_row_error(out, first, numbers[first])
        fault = self.dataset.fault(out, first, numbers[first])
        self.first_skipped = self.first_skipped or fault
        good = -1
        for index in np.flatnonzero(bad):
            if good <= places[index]:
                good, number, row = self._next_good(window, int(places[index]), fault)
            numbers[index] = number
            for top, values in out.items():
                values[index] = row[top]
        return numbers, bad

    def _next_good(self, window: Window, place: int, fault: str) -> tuple[int, int, "Arrays"]:
        """The place, number and values of the first good row after `place`, going round at the window's end."""
        size, start, count = len(window.order), place + 1, 1
        while start < place + size:
            raw = {top: column.empty(count) for top, column in self.dataset.columns.items()}
            numbers = self._read(window, np.arange(start, start + count) % size, raw)
            if (bad := self.dataset.bad_rows(raw)) is None or not bad.all():
                index = 0 if bad is None else int(bad.argmin())
                return start + index, numbers[index], {top: values[index] for top, values in raw.items()}
            start, count = start + count, min(2 * count, self.most_steps * len(self.gathered))
        raise DataError(f"{fault}, and all {size:,} rows read with it are bad too. Leave them out with rows=.")

    def _read(self, window: Window, places: np.ndarray, out: "Arrays") -> np.ndarray:
        members = window.order[places]
        numbers = window.members[members]
        for top, column in self.dataset.columns.items():
            if top in window.held:
                gather(window.held[top], members, out[top])
            else:
                column.take(numbers, out[top])
        return numbers

    def _window_at(self, position: int) -> Window:
        last = self.window
        if last is not None and last.start <= position < last.stop:
            return last
        if last is not None and self.sampler.windows_per_epoch == 1:
            epoch, size = position // len(last.order), len(last.order)
            self.window = Window(epoch, epoch * size, last.members, self.sampler.order(epoch, size), last.held)
            return self.window
        upcoming = (
            self.next_window.result() if self.next_window is not None and last and position >= last.stop else None
        )
        if upcoming is not None and position < upcoming.stop:
            self.window = upcoming
        else:
            self.window = self._load(*self.sampler.locate(position), spare={})
        if self.sampler.windows_per_epoch > 1:
            spare = last.held if last else {}
            self.next_window = self.loader.submit(self._load, self.window.number + 1, self.window.stop, spare)
        return self.window

    def _load(self, number: int, start: int, spare: "Arrays") -> Window:
        """Read a window, into the memory of one that is done with if there is one: fresh pages cost more than rows."""
        members = selection.pick(self.rows, self.sampler.members(number))
        held = {}
        for top in self.held_tops:
            column = self.dataset.columns[top]
            room = spare[top].base if top in spare else column.empty(self.sampler.block_rows * 64, compact=True)
            assert room is not None
            held[top] = column.take(members, room[: len(members)], self.stop)
        return Window(number, start, members, self.sampler.order(number, len(members)), held)
