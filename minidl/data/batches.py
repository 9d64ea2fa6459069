"""Training batches: the dataset's rows in the sampler's order, with a good row in place of each that is skipped."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from minidl.data import ragged
from minidl.data.dataset import Dataset
from minidl.data.extras.digests import Digests
from minidl.data.ragged import Arrays
from minidl.data.sampler import Sampler
from minidl.data.storage.column import gather
from minidl.data.windows import Window
from minidl.errors import DataError
from minidl.graph.shapes import row_size

BUNDLE_STEPS = 256
MOST_ATTEMPTS = 100  # at a batch, since a transform may spoil whatever rows it gets; and at finding a good patch


@dataclass
class Bundle:
    """Batches in a row, as (steps, rows, ...), for rows of `shapes`.

    `numbers` are the rows' places in the source. `replaced` says which of them stand in for a bad one, and `fault`
    what was wrong with the first.
    """

    arrays: Arrays
    shapes: ragged.Shapes
    numbers: np.ndarray
    replaced: np.ndarray
    fault: str | None = None

    def __len__(self) -> int:
        return len(self.replaced)

    def mapped(self, change: Callable[[np.ndarray], np.ndarray]) -> "Bundle":
        arrays = {name: change(values) for name, values in self.arrays.items()}
        return Bundle(arrays, self.shapes, change(self.numbers), change(self.replaced), self.fault)

    def part(self, rows: slice) -> "Bundle":
        return self.mapped(lambda values: np.ascontiguousarray(values[:, rows]))


Made = list[Bundle | BaseException]  # batches in order. An error comes last.


class Batches:
    """Makes any batch, in any thread. One whose rows all fit the `usual` shapes is padded only to those.

    It makes just the rows in `part`, unless batches `are_whole`: they are transformed or sorted as one, so that each
    row meets the same random numbers whatever the part.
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
        self.dataset, self.sampler, self.digests = dataset, sampler, digests
        self.usual, self.varies = usual, ragged.varies(dataset.shapes)
        self.are_whole = bool(dataset.transform or self.varies)
        self.rows = np.arange(dataset.batch_size)[slice(None) if self.are_whole else part]
        row_values = max(dataset.row_values, sum(map(row_size, usual.values())))
        self.most_steps = max(1, min(BUNDLE_STEPS, bundle_values // (max(1, len(self.rows)) * row_values)))

    def buffers(self) -> Arrays:
        return self.dataset.empty(self.most_steps * len(self.rows))

    def make(self, windows: Sequence[Window], iteration: int, steps: int, buffers: Arrays) -> Made:
        """These batches, whose rows lie in `windows`, up to the first that fails."""
        rows = len(self.rows)
        positions = (iteration + np.arange(steps))[:, None] * self.dataset.batch_size + self.rows
        if not rows:
            return [Bundle(self.dataset.zeros(steps, 0), self.usual, positions, np.zeros((steps, 0), bool))]
        if steps > 1 and not self.are_whole:
            with contextlib.suppress(Exception):  # one at a time then finds the batch at fault
                found = self._good_rows(windows, positions.ravel(), buffers, iteration)
                return [found.mapped(lambda values: values.reshape(steps, rows, *values.shape[1:]))]
        made, failure = [], []
        try:
            for step in range(steps):
                room = {top: buffer[step * rows :] for top, buffer in buffers.items()}
                made.append(self._padded(self._good_rows(windows, positions[step], room, iteration + step)))
        except BaseException as error:
            failure = [error]
        return [*(_stacked(list(run)) for _, run in itertools.groupby(made, lambda each: each.shapes)), *failure]

    def _padded(self, batch: Bundle) -> Bundle:
        if not self.varies:
            return batch
        batch = batch.mapped(operator.itemgetter(ragged.longest_first(batch.arrays, self.dataset.shapes)))
        shapes = self.usual if ragged.fit(batch.arrays, self.usual) else self.dataset.shapes
        return replace(batch, arrays=ragged.padded(batch.arrays, shapes), shapes=shapes)

    def _good_rows(self, windows: Sequence[Window], positions: np.ndarray, buffers: Arrays, iteration: int) -> Bundle:
        """The encoded rows at these ascending positions, as yet with no axis of steps and no padding."""
        raw = {top: buffer[: len(positions)] for top, buffer in buffers.items()}
        numbers, places = np.empty_like(positions), np.empty_like(positions)
        edges = np.searchsorted(positions, [window.start for window in windows] + [windows[-1].stop]).tolist()
        spans = [(window, slice(a, b)) for window, a, b in zip(windows, edges, edges[1:], strict=False) if a < b]
        for window, these in spans:
            places[these] = positions[these] - window.start
            numbers[these] = self._read(window, places[these], {top: values[these] for top, values in raw.items()})
        replaced, fault = np.zeros(len(positions), bool), None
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
            fault, replaced = fault or bad.fault, replaced | bad.mask
            for window, these in spans:
                passed = range(0)  # places known to be bad, up to a good one
                for index in these.start + np.flatnonzero(bad.mask[these]):
                    if (place := int(places[index])) not in passed:
                        good, number, row = self._next_good(window, place, iteration, bad.fault)
                        passed = range(place, good)
                    places[index], numbers[index] = good, number
                    for top, values in raw.items():
                        values[index] = row[top]
        return Bundle(self.dataset.encoded(arrays, numbers), self.usual, numbers, replaced, fault)

    def _next_good(self, window: Window, place: int, iteration: int, fault: str) -> tuple[int, int, Arrays]:
        """The place, number and values of the first good row after `place`, going round at the window's end."""
        dataset, start = self.dataset, place + 1
        size = max(len(window.order), MOST_ATTEMPTS * bool(dataset.cut))  # a row's next patch may be good
        count, most = (dataset.batch_size,) * 2 if dataset.transform else (1, self.most_steps * len(self.rows))
        while start < place + size:
            numbers = self._read(window, np.arange(start, start + count), raw := dataset.empty(count))
            bad = dataset.prepare(raw, numbers, self.sampler.seed, iteration)[1]
            if bad is None or not bad.mask.all():
                index = 0 if bad is None else int(bad.mask.argmin())
                return start + index, numbers[index], {top: values[index] for top, values in raw.items()}
            start, count = start + count, min(2 * count, most)
        raise DataError(f"{fault}, and all {size:,} rows read with it are bad too. Leave them out with rows=.")

    def _read(self, window: Window, places: np.ndarray, out: Arrays) -> np.ndarray:
        members = window.order.take(places, mode="wrap")
        numbers, slots = window.members[members], members if window.slots is None else window.slots[members]
        held = window.held if window.slots is None or slots.min() >= 0 else {}
        for top in held:
            gather(held[top], slots, out[top])
        rest = {top: room for top, room in out.items() if top not in held}
        self.dataset.read(numbers, rest, self.sampler.seed, window.start + places)
        return numbers


def _stacked(batches: list[Bundle]) -> Bundle:
    """With an axis of steps."""
    first, fault = batches[0], next((each.fault for each in batches if each.fault), None)
    if len(batches) == 1:
        return first.mapped(lambda values: values[None])
    arrays = {name: np.array([each.arrays[name] for each in batches]) for name in first.arrays}
    numbers, replaced = np.array([each.numbers for each in batches]), np.array([each.replaced for each in batches])
    return Bundle(arrays, first.shapes, numbers, replaced, fault)
