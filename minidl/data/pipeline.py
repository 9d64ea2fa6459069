"""The one way from stored rows to what a net is fed: `prepare` (transform, then find the bad rows) and `encoded`.

Training and the passes in order differ only in which rows they ask for, and in what they do with a bad one.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from minidl.data import checks, ragged, selection
from minidl.data.checks import Bad
from minidl.data.extras import precision
from minidl.data.extras.foreground import Foreground
from minidl.data.extras.patches import Patches
from minidl.data.labels import Labels, Where, as_tokens
from minidl.data.ragged import Arrays
from minidl.data.sampler import WINDOW_ROWS, WINDOW_VALUES
from minidl.data.storage.column import READ_VALUES, Column
from minidl.data.storage.parts import TEXT
from minidl.data.transform import CheckedTransform
from minidl.graph.shapes import Shape, capacities, ceil_div, row_size
from minidl.graph.sizes import Condition, Size, sizes_in


class Pipeline:
    """`len()` rows of each top in `shapes`, which gives the shape of one row as the net gets it.

    `name` is for reports. It holds no thread and keeps no file open.
    Throughout, `raw` is rows as the columns give them, by top, and `numbers` are their places in the whole source.
    With `patches`, a row of the tops that are `cut` is a box of the stored one.
    """

    def __init__(
        self, columns: Mapping[str, Column], name: str, batch_size: int, rows: Any, skip_bad_rows: bool
    ) -> None:
        self.columns, self.name, self.batch_size, self.skip_bad_rows = dict(columns), name, batch_size, skip_bad_rows
        self.source_rows = len(next(iter(columns.values())))
        self.selected = selection.select(rows, self.source_rows, name)
        self.transform: CheckedTransform | None = None
        self.labels: dict[str, Labels] = {}
        self.offsets: Arrays = {}
        self.missing: Collection[str] = ()  # the tops that may hold NaN
        self.tokens: Mapping[str, int] = {}  # by top, how many there are
        self.conditions: Sequence[Condition] = ()
        self.shard = 0, 1  # `in_order` gives only this one of so many runs of the rows
        self.borrows = False  # whether a single row in memory is read as a view, in its stored type
        self.format_1 = False  # for a run that began then: rows are checked before the transform, and little else is
        self.patches: Patches | None = None
        self.centres: Foreground | None = None  # of the patches that lie on a label
        self.prepared_shapes = self.raw_shapes = self.stored_shapes()

    @property
    def cut(self) -> Collection[str]:
        return self.patches.axes.keys() & self.columns.keys() if self.patches else ()

    @property
    def is_thread_safe(self) -> bool:
        return all(part.is_thread_safe for column in self.columns.values() for part in column.stored)

    def stored_shapes(self) -> dict[str, Shape]:
        shapes = {top: column.shape for top, column in self.columns.items()}
        if self.patches:
            shapes |= {top: tuple(self.patches.clipped(top, np.array([shapes[top]]))[0].tolist()) for top in self.cut}
        sizes = self._sizes_of_ragged()
        free = {top: ragged.differing_axes(sizes[top]) if top in self.cut else self.columns[top].free for top in sizes}
        return shapes | ragged.shapes_of(sizes, free)

    def stored_sizes(self) -> Arrays:
        """The shape of each selected row, for the tops whose rows differ."""
        return {top: table for top, table in self._sizes_of_ragged().items() if ragged.free_axes(self.raw_shapes[top])}

    def __len__(self) -> int:
        return len(self.selected)

    @property
    def shapes(self) -> dict[str, Shape]:
        return {top: self.labels[top].shape if top in self.labels else s for top, s in self.prepared_shapes.items()}

    @property
    def row_values(self) -> int:
        """The values in one stored row, over all tops."""
        return sum(row_size(self.raw_shapes[top]) if top in self.cut else c.size for top, c in self.columns.items())

    def empty(self, rows: int, given: Arrays | None = None) -> Arrays:
        """Room for `raw` rows, beside the tops that are `given`."""

        def room(top: str, column: Column) -> np.ndarray:
            if given and top in given:
                return given[top]
            if top not in self.cut or ragged.free_axes(self.raw_shapes[top]):
                return column.empty(rows)
            return np.empty((rows, *self.raw_shapes[top]), column.dtype)

        return {top: room(top, column) for top, column in self.columns.items()}

    def read(self, numbers: np.ndarray, out: Arrays | None = None, seed: int = 0, positions: Any = None) -> Arrays:
        """All tops, or those that `out` has room for. `seed` and `positions` say where patches lie."""
        borrowed = self._borrowed(int(numbers[0])) if self.borrows and len(numbers) == 1 else {}
        out, cut = self.empty(len(numbers), borrowed) if out is None else out, self.cut
        for top in out:
            if top not in cut and top not in borrowed:
                self.columns[top].take(numbers, out[top])
        if self.patches and cut:
            rooms = {top: room for top, room in out.items() if top in cut}
            positions = numbers if positions is None else positions
            self.patches.read(self.columns, numbers, seed, positions, self.centres, rooms)
        return out

    def prepare(self, raw: Arrays, numbers: np.ndarray, seed: int, iteration: int) -> tuple[Arrays, Bad | None]:
        """The rows after any transform, and those that are bad then.

        If some are, and are to be skipped, `raw` is left as it was: take them out or replace them, and call again.
        """
        arrays, bad = self._transformed(raw, numbers, seed, iteration)
        if bad is None and self.conditions:
            bad = self.unfit(self.sizes(arrays), numbers)
        return arrays, bad

    def bad_rows(self, raw: Arrays, numbers: np.ndarray) -> np.ndarray | None:
        """A mask of the rows that have a missing value, and still have one after any transform."""
        mask = self._bad_as_stored(raw)
        if mask is None or self.transform is None:
            return mask
        for rows in selection.pieces(np.flatnonzero(mask), self.batch_size):
            bad = self._prepare_full({top: values[rows] for top, values in raw.items()}, numbers[rows], 0, 0)[1]
            mask[rows] = bad is not None and bad.mask
        return mask if mask.any() else None

    def encoded(self, arrays: Arrays, numbers: np.ndarray) -> Arrays:
        """Prepared, good rows as float32, or int32 for tokens, with labels encoded and offsets subtracted."""
        result = {}
        for top in self.prepared_shapes:
            values, free = arrays[top], self._free(top)
            is_plain = not (top in self.labels or top in self.tokens or top in self.offsets)
            if free and is_plain and values["row"][0].dtype == np.float32:
                result[top] = values
                continue
            values, where = self._positions(top, values, numbers)
            if top in self.labels:
                values = _by_position(self.labels[top]).encode(values, where)
            elif top in self.tokens:
                values = as_tokens(values, self.tokens[top], where)
            elif values.dtype == TEXT:
                raise checks.text_error(self.columns[top], values[:1].ravel(), where(0))
            elif top in self.offsets:
                values = precision.subtract(values, self.offsets[top])
            result[top] = np.ascontiguousarray(values, self._feed_type(top))
            if free:
                sizes = ragged.sizes_of(arrays[top])[:, free]
                result[top] = ragged.unstacked(result[top], ragged.free_axes(self.shapes[top]), sizes)
        return result

    def zeros(self, *leading: int, shapes: ragged.Shapes | None = None) -> Arrays:
        """Room for all that a program is fed, with these axes in front of a row's."""
        shapes = shapes or self.shapes
        tops: Arrays = {
            top: np.zeros((*leading, *capacities(shape)), self._feed_type(top)) for top, shape in shapes.items()
        }
        sizes = (size for shape in shapes.values() for _, size in sizes_in(shape))
        return tops | {ragged.name_of(size): np.zeros(leading, np.int32) for size in sizes}

    def in_order(self, seed: int = 0, full: bool = True) -> Iterator[tuple[Arrays, np.ndarray]]:
        """The prepared, good rows and their numbers, some at a time but never none.

        With `full`, a transform gets only full batches, as in training.
        """
        prepare = self._prepare_full if full and self.transform else self.prepare
        unit = self.batch_size if self.transform else 1
        iteration, stop = (ceil_div(len(self), unit) * (self.shard[0] + end) // self.shard[1] for end in (0, 1))
        rows, most = self.selected[iteration * unit : stop * unit], self._rows_per_read()
        for index, slab in enumerate(selection.pieces(rows, most)):
            stored = self.read(slab, None, seed, index * most + np.arange(len(slab)) if self.cut else None)
            height = self.batch_size if self.transform else len(slab)
            for start in range(0, len(slab), height):
                numbers = slab[start : start + height]
                raw = {top: values[start : start + height] for top, values in stored.items()}
                while len(numbers):
                    arrays, bad = prepare(raw, numbers, seed, iteration)
                    if bad is None:
                        yield arrays, numbers
                        break
                    if not self.skip_bad_rows:
                        raise bad.error()
                    raw, numbers = {top: values[~bad.mask] for top, values in raw.items()}, numbers[~bad.mask]
                iteration += 1

    def in_slabs(self, top: str, axes: Sequence[int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The good `Column.slabs` of whole rows, each as a row, with its number. Memory does not grow with a row."""
        for numbers in selection.pieces(self.selected, 1):
            for slab in self.columns[top].slabs(int(numbers[0]), axes):
                if (bad := self._bad_as_stored({top: slab[None]})) is None:
                    yield slab[None], numbers
                elif not self.skip_bad_rows:
                    raise checks.described(self.columns, {top: slab[None]}, numbers, bad, self.missing, [top]).error()

    def sizes(self, arrays: Arrays) -> Arrays:
        return {top: ragged.sizes_of(arrays[top]) for top in self.prepared_shapes if self._free(top)}

    def unfit(self, sizes: Arrays, numbers: np.ndarray, conditions: Sequence[Condition] = ()) -> Bad | None:
        """The rows whose `sizes` the net cannot take."""
        axes = [(top, *each) for top, shape in self.prepared_shapes.items() for each in sizes_in(shape)]
        feeds = {ragged.name_of(size): sizes[top][:, axis] for top, axis, size in axes}
        names = {each: {symbol.name for symbol in each.size.symbols} for each in conditions or self.conditions}
        fails = {each: each.fails(feeds) for each in names if names[each] <= feeds.keys()}
        if not np.any(mask := np.any(list(fails.values()), axis=0)):
            return None
        index = int(mask.argmax())
        failed = next(each for each in fails if fails[each][index])
        first, *others = dict.fromkeys(top for top, _, size in axes if ragged.name_of(size) in names[failed])
        beside = "".join(f", with {tuple(sizes[top][index].tolist())} in {top!r}" for top in others)
        return Bad(
            mask,
            f"{self.where(first, numbers)(index)} has the shape {tuple(sizes[first][index].tolist())}{beside}, "
            f"which the layer {failed.layer!r} cannot take: {failed.why.rstrip('.')}",
        )

    def where(self, top: str, numbers: np.ndarray) -> Where:
        after = " (after the transform)" if self._is_transformed(top) else ""
        return lambda index: self.columns[top].where(numbers[index]) + after

    def _sizes_of_ragged(self) -> Arrays:
        tables = {top: c.sizes_of(selection.spelled_out(self.selected)) for top, c in self.columns.items() if c.free}
        return {
            top: self.patches.clipped(top, x) if self.patches and top in self.cut else x for top, x in tables.items()
        }

    def _borrowed(self, number: int) -> Arrays:
        arrays = {top: column.in_memory() for top, column in self.columns.items() if column.size > 1}
        return {
            top: array[number : number + 1]
            for top, array in arrays.items()
            if array is not None and array.dtype.kind in "biuf" and not (self.transform or self.cut)
        }

    def _positions(self, top: str, values: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, Where]:
        """Rows of one shape: these, or if they differ in size, one for each of their positions."""
        if free := self._free(top):
            ends, where = np.cumsum(ragged.sizes_of(values)[:, free].prod(axis=1)), self.where(top, numbers)
            return ragged.stacked(values, free), lambda index: where(int(np.searchsorted(ends, index, side="right")))
        return values, self.where(top, numbers)

    def _free(self, top: str) -> tuple[int, ...]:
        return ragged.free_axes(self.prepared_shapes[top])

    def _transformed(self, raw: Arrays, numbers: np.ndarray, seed: int, iteration: int) -> tuple[Arrays, Bad | None]:
        before = self._bad_as_stored(raw)
        described = partial(checks.described, self.columns, raw, numbers, with_nan=self.missing, boxes=self.cut)
        stored = None if before is None else described(before)
        if self.transform is None or (stored and self.format_1):
            return raw, stored
        given = {top: values.copy() for top, values in raw.items()} if stored or self.skip_bad_rows else raw
        try:
            arrays = self.transform(given, seed, iteration)
        except Exception:
            if stored is None:
                raise
            return raw, stored  # the transform need not cope with missing values
        if (after := checks.bad_rows(arrays, self.missing)) is None:
            if stored and self.transform.compares_nan(raw, seed, iteration, self.missing):
                return arrays, replace(stored, advice=checks.COMPARED)
            return arrays, None
        if stored and (both := after & stored.mask).any():  # these first: a transform may spread NaN to other rows
            return arrays, described(both)
        top = checks.first_fault(arrays, after, self.missing)
        made = "NaN or infinity" if ragged.flat(arrays[top][after][:1]).size else "an empty row"
        place = self.columns[top].where(numbers[after][0])
        return arrays, Bad(after, f"{self.transform.name} made {made} out of {place}, in batch {iteration}")

    def _bad_as_stored(self, raw: Arrays) -> np.ndarray | None:
        doubtful = {top: x for top, x in raw.items() if self.columns[top].free or not self.columns[top].is_whole}
        return checks.bad_rows(doubtful, self.missing)

    def _prepare_full(self, raw: Arrays, numbers: np.ndarray, seed: int, iteration: int) -> tuple[Arrays, Bad | None]:
        """As `prepare`, with the rows repeated to fill a batch."""
        count = len(numbers)
        batch = np.arange(self.batch_size) % count
        arrays, bad = self.prepare({top: values[batch] for top, values in raw.items()}, numbers[batch], seed, iteration)
        bad = replace(bad, mask=bad.mask[:count]) if bad and bad.mask[:count].any() else None
        return {top: values[:count] for top, values in arrays.items()}, bad

    def _feed_type(self, top: str) -> type:
        return np.int32 if top in self.tokens else np.float32

    def _is_transformed(self, top: str) -> bool:
        return self.transform is not None and top in self.transform.changes

    def _rows_per_read(self) -> int:
        """Whole bands of chunks, and whole batches if a transform gets them."""
        band = 1 if self.cut else max(self.columns.values(), key=lambda each: each.size).chunk_rows
        rows = band * max(1, READ_VALUES // self.row_values // band)
        rows = min(rows, max(1, WINDOW_VALUES // self.row_values), WINDOW_ROWS)
        return self.batch_size * ceil_div(rows, self.batch_size) if self.transform else rows


def _by_position(labels: Labels) -> Labels:
    """For `stacked` rows."""
    if not ragged.free_axes(labels.positions):
        return labels
    return replace(labels, positions=tuple(1 if isinstance(size, Size) else size for size in labels.positions))
