"""Training batches: the dataset's rows in the sampler's order, with a good row in place of each that is skipped."""

import itertools
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from minidl.data import ragged, selection
from minidl.data.column import gather
from minidl.data.dataset import Dataset
from minidl.data.digests import Digests
from minidl.data.ragged import Arrays
from minidl.data.sampler import Sampler
from minidl.errors import BackendError, DataError
from minidl.graph.shapes import row_size

BUNDLE_STEPS = 256
MOST_ATTEMPTS = 100  # at a batch, since a transform may spoil whatever rows it gets


@dataclass
class Bundle:
    """Batches in a row, as (steps, rows, ...), for rows of `shapes`, and how many rows each of them skipped."""

    arrays: Arrays
    shapes: ragged.Shapes
    skipped: np.ndarray


@dataclass
class Window:
    """Rows `members` of the source, used in `order` from position `start` on. `held` has the tops read from files."""

    number: int
    start: int
    members: np.ndarray
    order: np.ndarray
    held: Arrays

    @property
    def stop(self) -> int:
        return self.start + len(self.order)


class Batches:
    """Makes the `part` of any batch. While it draws on one window, a second thread reads the next.

    A batch whose rows all fit the `usual` shapes is padded only to those.
    """

    def __init__(
        self,
        dataset: Dataset,
        sampler: Sampler,
        digests: Digests | None,
        part: slice,
        bundle_values: int,
        usual: ragged.Shapes,
    ) -> None:
        self.dataset, self.sampler, self.digests, self.stop = dataset, sampler, digests, threading.Event()
        self.first_skipped: str | None = None
        self.usual = usual
        self.rows = sampler.arranged(dataset.selected)
        # Whole batches are transformed and sorted, so that each row meets the same random numbers whatever the part.
        self.varies = ragged.varies(dataset.shapes)
        gathered, self.kept = (slice(None), part) if dataset.transform or self.varies else (part, slice(None))
        self.gathered = np.arange(dataset.batch_size)[gathered]
        row_values = max(dataset.row_values, sum(map(row_size, usual.values())))
        self.most_steps = max(1, min(BUNDLE_STEPS, bundle_values // (max(1, len(self.gathered)) * row_values)))
        self.held_tops = [
            top for top, column in dataset.columns.items() if sampler.fits_in_memory and column.in_memory() is None
        ]
        self.loader = ThreadPoolExecutor(1, thread_name_prefix="minidl-windows")
        self.window: Window | None = None
        self.next_window: Future[Window] | None = None

    def buffers(self) -> Arrays:
        return {top: column.empty(self.most_steps * len(self.gathered)) for top, column in self.dataset.columns.items()}

    def close(self) -> None:
        self.loader.shutdown()
        self.window = self.next_window = None

    def make(self, iteration: int, steps: int, buffers: Arrays) -> Bundle:
        """At most `steps` batches."""
        dataset, rows = self.dataset, len(self.gathered)
        if not rows:
            return Bundle(dataset.zeros(steps, 0), self.usual, np.zeros(steps))
        positions = (iteration + np.arange(steps))[:, None] * dataset.batch_size + self.gathered
        if not (dataset.transform or self.varies):  # so all batches can be made at once
            arrays, replaced = self._good_rows(positions.ravel(), buffers, iteration)
            arrays = {top: values.reshape(steps, rows, *values.shape[1:]) for top, values in arrays.items()}
            return Bundle(arrays, self.usual, replaced.reshape(steps, rows).sum(axis=1))
        kept, skipped = len(self.gathered[self.kept]), []
        for step in range(steps):
            batch, replaced = self._good_rows(positions[step], buffers, iteration + step)
            is_usual = self.usual == dataset.shapes or ragged.fit(batch, self.usual)
            if step and not is_usual:  # it gets a bundle of its own
                break
            if not step:
                shapes = self.usual if is_usual else dataset.shapes
                arrays = dataset.zeros(steps if is_usual else 1, kept, shapes=shapes)
            these = ragged.longest_first(batch, shapes)[self.kept] if self.varies else self.kept
            skipped.append(replaced[these].sum())
            if kept:
                room = {name: values[step] for name, values in arrays.items()}
                ragged.padded({top: values[these] for top, values in batch.items()}, shapes, room)
            if not is_usual:
                break
        return Bundle(arrays, shapes, np.array(skipped))

    def _good_rows(self, positions: np.ndarray, buffers: Arrays, iteration: int) -> tuple[Arrays, np.ndarray]:
        """The encoded rows at these ascending positions, and which of them stand in for a bad one."""
        raw = {top: buffer[: len(positions)] for top, buffer in buffers.items()}
        numbers, places = np.empty_like(positions), np.empty_like(positions)
        spans, done = [], 0
        while done < len(positions):
            window = self._window_at(int(positions[done]))
            these = slice(done, int(np.searchsorted(positions, window.stop)))
            places[these] = positions[these] - window.start
            numbers[these] = self._read(window, places[these], {top: values[these] for top, values in raw.items()})
            spans.append((window, these))
            done = these.stop
        replaced = np.zeros(len(positions), bool)
        for attempt in itertools.count():
            arrays, bad = self.dataset.prepare(raw, numbers, self.sampler.seed, iteration)
            if bad is None:
                break
            if not self.dataset.skip_bad_rows or attempt == MOST_ATTEMPTS:
                if self.digests and self.dataset.transform and not attempt:
                    for window, these in spans:
                        if window.number < self.sampler.windows_per_epoch:  # later, they may have been trained on
                            self.digests.leave_out(self.sampler.blocks(window.number), numbers[these][bad.mask[these]])
                raise bad.error()
            self.first_skipped, replaced = self.first_skipped or bad.fault, replaced | bad.mask
            for window, these in spans:
                passed = range(0)  # places known to be bad, up to a good one
                for index in these.start + np.flatnonzero(bad.mask[these]):
                    if (place := int(places[index])) not in passed:
                        good, number, row = self._next_good(window, place, iteration, bad.fault)
                        passed = range(place, good)
                    places[index], numbers[index] = good, number
                    for top, values in raw.items():
                        values[index] = row[top]
        return self.dataset.encoded(arrays, numbers), replaced

    def _next_good(self, window: Window, place: int, iteration: int, fault: str) -> tuple[int, int, Arrays]:
        """The place, number and values of the first good row after `place`, going round at the window's end."""
        dataset, size, start = self.dataset, len(window.order), place + 1
        count, most = (dataset.batch_size,) * 2 if dataset.transform else (1, self.most_steps * len(self.gathered))
        while start < place + size:
            raw = {top: column.empty(count) for top, column in dataset.columns.items()}
            numbers = self._read(window, np.arange(start, start + count) % size, raw)
            bad = dataset.prepare(raw, numbers, self.sampler.seed, iteration)[1]
            if bad is None or not bad.mask.all():
                index = 0 if bad is None else int(bad.mask.argmin())
                return start + index, numbers[index], {top: values[index] for top, values in raw.items()}
            start, count = start + count, min(2 * count, most)
        raise DataError(f"{fault}, and all {size:,} rows read with it are bad too. Leave them out with rows=.")

    def _read(self, window: Window, places: np.ndarray, out: Arrays) -> np.ndarray:
        members = window.order[places]
        numbers = window.members[members]
        is_held = self.window is not None and window.held is self.window.held  # an earlier one's memory is in use again
        for top, column in self.dataset.columns.items():
            if is_held and top in window.held:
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
            with starting_thread():
                self.next_window = self.loader.submit(self._load, self.window.number + 1, self.window.stop, spare)
        return self.window

    def _load(self, number: int, start: int, spare: Arrays) -> Window:
        """Read a window, into the memory of one that is done with if there is one: fresh pages cost more than rows."""
        blocks = self.sampler.blocks(number)
        members = selection.pick(self.rows, self.sampler.members(blocks))
        held = {}
        for top in self.held_tops:
            column = self.dataset.columns[top]
            room = spare[top].base if top in spare else column.empty(self.sampler.window_rows, compact=True)
            assert room is not None
            held[top] = column.take(members, room[: len(members)], self.stop)
        if self.digests and not self.digests.in_memory:
            self.digests.add(blocks, held, self.stop)
        return Window(number, start, members, self.sampler.order(number, len(members)), held)


@contextmanager
def starting_thread() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise BackendError(
            f"The thread that reads the data cannot start ({error}). Raise the limit on memory or threads: see ulimit."
        ) from error
