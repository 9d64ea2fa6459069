"""Making training batches: rows gathered in the sampler's order, checked, transformed and encoded."""

import math
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from minidl.data import checks, selection
from minidl.data.column import Arrays, gather
from minidl.data.sampler import STRATA, WINDOW_VALUES, Sampler
from minidl.errors import DataError

if TYPE_CHECKING:
    from minidl.data.dataset import Dataset

BUNDLE_STEPS = 256
HELD_VALUES = WINDOW_VALUES * 5 // 4  # only very large rows make a larger window: those are read when they are due


@dataclass
class Bundle:
    """Batches in a row, as (steps, rows, ...), and how many rows each of them skipped."""

    arrays: Arrays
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
    """Makes any batch. While it draws on one window, a second thread reads the next."""

    def __init__(self, dataset: "Dataset", sampler: Sampler, part: slice, bundle_values: int) -> None:
        self.dataset, self.sampler, self.part, self.stop = dataset, sampler, part, threading.Event()
        self.first_skipped: str | None = None
        in_blocks = sampler.shuffle and sampler.windows_per_epoch > 1
        self.rows = selection.ascending(dataset.selected) if in_blocks else dataset.selected
        self.gathered = np.arange(dataset.batch_size)[part if dataset.transform is None else slice(None)]
        row_values = max(dataset.row_values, sum(math.prod(shape) for shape in dataset.shapes.values()))
        self.most_steps = max(1, min(BUNDLE_STEPS, bundle_values // (max(1, len(self.gathered)) * row_values)))
        self.window_rows = min(len(dataset), sampler.block_rows * STRATA)
        fits = self.window_rows * dataset.row_values <= HELD_VALUES
        self.held_tops = [top for top, column in dataset.columns.items() if fits and column.in_memory() is None]
        self.loader = ThreadPoolExecutor(1, thread_name_prefix="minidl-windows")
        self.window: Window | None = None
        self.next_window: Future[Window] | None = None

    def buffers(self) -> Arrays:
        return {top: column.empty(self.most_steps * len(self.gathered)) for top, column in self.dataset.columns.items()}

    def close(self) -> None:
        self.loader.shutdown()
        self.window = self.next_window = None

    def make(self, iteration: int, steps: int, buffers: Arrays) -> Bundle:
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
            batch = dataset.transform(batch, numbers[these], self.sampler.seed, iteration + step)
            for top, values in dataset.encoded(batch, numbers[these]).items():
                arrays[top][step] = values[self.part]
        return Bundle(arrays, replaced.reshape(steps, rows)[:, self.part].sum(axis=1))

    def _good_rows(self, window: Window, places: np.ndarray, out: Arrays) -> tuple[np.ndarray, np.ndarray | bool]:
        """Fill `out` from these places in the window's order. Gives the rows used, and which are replacements."""
        numbers = self._read(window, places, out)
        if (bad := checks.bad_rows(self.dataset.columns, out)) is None:
            return numbers, False
        fault = checks.first_fault(self.dataset.columns, out, numbers, bad)
        if not self.dataset.skip_bad_rows:
            raise checks.bad_row_error(fault)
        self.first_skipped = self.first_skipped or fault
        good = -1
        for index in np.flatnonzero(bad):
            if good <= places[index]:
                good, number, row = self._next_good(window, int(places[index]), fault)
            numbers[index] = number
            for top, values in out.items():
                values[index] = row[top]
        return numbers, bad

    def _next_good(self, window: Window, place: int, fault: str) -> tuple[int, int, Arrays]:
        """The place, number and values of the first good row after `place`, going round at the window's end."""
        size, start, count = len(window.order), place + 1, 1
        while start < place + size:
            raw = {top: column.empty(count) for top, column in self.dataset.columns.items()}
            numbers = self._read(window, np.arange(start, start + count) % size, raw)
            if (bad := checks.bad_rows(self.dataset.columns, raw)) is None or not bad.all():
                index = 0 if bad is None else int(bad.argmin())
                return start + index, numbers[index], {top: values[index] for top, values in raw.items()}
            start, count = start + count, min(2 * count, self.most_steps * len(self.gathered))
        raise DataError(f"{fault}, and all {size:,} rows read with it are bad too. Leave them out with rows=.")

    def _read(self, window: Window, places: np.ndarray, out: Arrays) -> np.ndarray:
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

    def _load(self, number: int, start: int, spare: Arrays) -> Window:
        """Read a window, into the memory of one that is done with if there is one: fresh pages cost more than rows."""
        members = selection.pick(self.rows, self.sampler.members(number))
        held = {}
        for top in self.held_tops:
            column = self.dataset.columns[top]
            room = spare[top].base if top in spare else column.empty(self.window_rows, compact=True)
            assert room is not None
            held[top] = column.take(members, room[: len(members)], self.stop)
        return Window(number, start, members, self.sampler.order(number, len(members)), held)
