"""A dataset: the selected rows of some columns, the other ways to read them, and the passes over all of them."""

import copy
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from minidl.data import checks, ragged, selection
from minidl.data.chunks import Chunk, in_chunks
from minidl.data.extras import precision
from minidl.data.extras.patches import Patches
from minidl.data.labels import MOST_VALUES, UNKNOWN, Labels, Where, as_tokens, count_values, first_true
from minidl.data.pipeline import Pipeline
from minidl.data.reading import Reading, column_names, is_format_1
from minidl.data.storage import holes
from minidl.data.storage.column import Column
from minidl.data.storage.parts import TEXT
from minidl.data.transform import CheckedTransform, Transform
from minidl.errors import ConfigError, DataError, did_you_mean
from minidl.graph.shapes import ceil_div, row_size
from minidl.graph.sizes import Condition

TRIAL_ROWS = 16
KEPT_LABEL_BYTES = 2**25


class Dataset(Pipeline):
    """What a data layer opens. `class_counts` has the rows (or positions, or summed shares) of each class, by top."""

    def __init__(
        self,
        columns: Mapping[str, Column],
        name: str,
        reading: Reading,
        *,
        batch_size: int = 64,
        shuffle: bool = True,
        rows: Any = None,
        transform: Transform | None = None,
        skip_bad_rows: bool = False,
        patches: Patches | None = None,
        lists: Sequence[Path] = (),
    ) -> None:
        super().__init__(columns, name, batch_size, rows, skip_bad_rows)
        self._reading, self.shuffle, self.rows_given = reading, shuffle, rows is not None
        self._lists = lists
        self.class_counts: dict[str, np.ndarray] = {}
        for column in columns.values():
            holes.refuse_unwritten(column, self.selected)
        if patches is not None:
            vars(self).update(vars(self._in_patches(patches)))
        if transform is not None:
            self.columns = self.precise().columns
            self.transform = CheckedTransform(transform, name, list(map(self.read, self._trials())), self.shapes)
            self.prepared_shapes = self.transform.shapes

    @property
    def reading(self) -> Reading:
        names = {top: each.names for top, each in self.columns.items() if each.names}
        shapes = self.transform.shapes if self.transform else {}
        reshaped = {
            top: names.pop(top)
            for top in [*names]
            if top in shapes and row_size(shapes[top]) != row_size(self.raw_shapes[top])
        }
        return replace(self._reading, columns=names, reshaped=reshaped)

    @property
    def files(self) -> list[Path]:
        """All that rows are read from, with list files, the sources of virtual datasets and external storage."""
        stored = (file for each in self.columns.values() for part in each.stored for file in part.files)
        return list(dict.fromkeys([*stored, *self._lists]))

    def shared_rows(self, other: "Dataset") -> int:
        """How many rows of `other` are also rows of this dataset, read from the same file or array."""
        mine = dict(self._rows_by_origin())
        return sum(selection.overlap(rows, mine[origin]) for origin, rows in other._rows_by_origin() if origin in mine)

    def refuse_change(self) -> None:
        """Raise if the files have changed since `current` gave this dataset."""
        for part in (part for column in self.columns.values() for part in column.stored):
            part.refuse_change()

    # The same rows, read in another way.

    def changed(self, **attributes: Any) -> "Dataset":
        result = copy.copy(self)
        vars(result).update(attributes)
        return result

    def only(self, tops: Iterable[str]) -> "Dataset":
        """With fewer tops. The others are neither read nor checked, unless `transform` needs them."""
        columns = {top: self._column(top) for top in tops}
        shapes = {top: self.prepared_shapes[top] for top in columns}
        return self.changed(prepared_shapes=shapes, columns=self.columns if self.transform else columns)

    def joined(self, other: "Dataset") -> "Dataset":
        """The tops of both, row by row. The caller has checked that they take the same rows in the same way."""
        both = self.changed(
            name=" and ".join(dict.fromkeys([self.name, other.name])),
            columns=self.columns | other.columns,
            prepared_shapes=self.prepared_shapes | other.prepared_shapes,
            raw_shapes=self.raw_shapes | other.raw_shapes,
        )
        if not (patches := self.patches or other.patches):
            return both
        both = both.whole()._in_patches(patches)
        settings = {(each.size, each.foreground) for each in (self.patches, other.patches) if each}
        if len(settings) > 1 or both.cut != {*self.cut, *other.cut}:
            raise ConfigError(f"{both.name} are read as one, so give both the same patch and foreground.")
        return both

    def whole(self) -> "Dataset":
        """The rows as they are stored: not cut to patches, and not transformed."""
        result = self.changed(transform=None, patches=None, conditions=() if self.patches else self.conditions)
        result.raw_shapes = result.stored_shapes() if self.patches else self.raw_shapes
        result.prepared_shapes = {top: result.raw_shapes[top] for top in self.prepared_shapes}
        return result

    def current(self) -> "Dataset":
        """For the files as they are now. Reading it raises once they change."""
        self.columns = {top: column.current() for top, column in self.columns.items()}
        return self.changed()

    def precise(self) -> "Dataset":
        """With float64 for those tops where, by a sample, float32 is too coarse for whole numbers or a column."""
        columns = dict(self.columns)
        for top in () if self.format_1 else columns.keys() - self.labels.keys():
            if (wide := columns[top].widened()) is not columns[top]:
                alone = self.changed(columns={top: wide})
                rows = alone.read(precision.sample_rows(self.selected, alone.row_values))[top]
                sample = ragged.stacked(rows, ragged.free_axes(self.raw_shapes[top]))
                columns[top] = wide if precision.needs_float64(sample) else columns[top]
        return self.changed(columns=columns)

    def shifted(self, offsets: Mapping[str, np.ndarray], deviations: Mapping[str, np.ndarray] = {}) -> "Dataset":
        """With an offset subtracted from each of these tops, before it is rounded to float32.

        Given the training data's `deviations`, it refuses values that have been rounded too far already.
        """
        if not offsets:
            return self
        for top in () if self.transform else deviations.keys() & self.columns.keys():
            for part in self.columns[top].parts:
                if part.dtype.kind == "f" and part.dtype.itemsize < 8:
                    precision.refuse_rounded(part.name, offsets[top].ravel(), deviations[top].ravel())
        columns = {top: column.widened() if top in offsets else column for top, column in self.columns.items()}
        return self.changed(columns=columns, offsets=dict(offsets))

    def read_as(self, readings: Sequence[Reading]) -> "Dataset":
        """For weights from a net with these readings: the same columns in their order, and raw values if it had."""
        columns = dict(self.columns)
        for top, names in column_names(readings).items():
            if top in columns and sorted(names) == sorted(columns[top].names or ()):
                columns[top] = columns[top].converted(names=names)
        result = self.changed(columns=columns)
        if is_format_1(readings) and any(column.is_decoded for column in columns.values()):
            result = result._undecoded()
        return result.with_labels(self.labels)

    def as_format_1(self) -> "Dataset":
        """As a run that began in format 1 has always read them."""
        columns = {top: column.converted(wide=False) for top, column in self.columns.items()}
        return self.changed(columns=columns, format_1=True)._undecoded().with_labels(self.labels)

    def expecting(
        self,
        missing: Iterable[str] = (),
        tokens: Mapping[str, int] | None = None,
        conditions: Iterable[Condition] = (),
        check: bool = False,
    ) -> "Dataset":
        """For a net that lets NaN into the tops `missing`, reads tops as so many `tokens`, and has `conditions`.

        Each adds to what is expected already. With `check`, all sizes and tokens are checked now, not when due.
        """
        tokens = {top: count for top, count in (tokens or {}).items() if top in self.columns}
        result = self.changed(
            missing={*self.missing, *missing} & self.columns.keys(),
            tokens={**self.tokens, **tokens},
            conditions=list(dict.fromkeys([*self.conditions, *conditions])),
            columns=self.columns | {top: self.columns[top].widened() for top in tokens},
        )
        for top in tokens if check else ():
            for values, where in result._scan(top):
                as_tokens(values, tokens[top], where)
        is_due = check and result.conditions and not (self.transform or self.skip_bad_rows)
        if is_due and (bad := result.unfit(self.stored_sizes(), selection.spelled_out(self.selected))):
            raise bad.error()
        return result

    def with_labels(self, labels: Mapping[str, Labels]) -> "Dataset":
        """Check every label of these tops, and give a dataset that hands them out encoded.

        In the result, `shapes[top]` is the encoded shape, and `labels[top].soft` says whether that holds shares.
        """
        columns = self.columns | {top: _for_labels(self._column(top), each) for top, each in labels.items()}
        result = self.changed(columns=columns, labels=dict(self.labels), class_counts=dict(self.class_counts))
        for top, expected in labels.items():
            result.labels[top], result.class_counts[top] = result._check_labels(top, expected)
        return result

    # Passes over the rows.

    def chunks(self, runner_for: Any, seed: int = 0, exact: bool = False) -> Iterator[Chunk]:
        """Each row once. No chunk is empty, and rows of one size come in order.

        `runner_for(shapes)` gives what will run such rows, with its `chunk_rows` and `conditions`; or it is just the
        number of rows. Rows of different sizes are grouped by capacity, or with `exact` by size.
        """
        dataset = self.current()
        if isinstance(rows := runner_for, int):
            runner_for = lambda _: SimpleNamespace(chunk_rows=rows, conditions=())  # noqa: E731
        if ragged.varies(self.shapes) and not exact:  # first, since a net may not exist at a short row's capacity
            dataset = dataset.expecting(conditions=runner_for(ragged.roomy(self.shapes)).conditions)
        return in_chunks(dataset, runner_for, seed, exact)

    def spread_of(self, top: str) -> np.ndarray | None:
        """Prepared rows from a few places, if they may have more digits than float32 has. For `precision`."""
        dataset = self.only([top])
        if self.format_1 or top in self.labels or top in self.tokens or not self.columns[top].exceeds_float32:
            return None
        if self.transform is None:
            dataset = dataset.changed(columns={top: self.columns[top].widened()})
        dataset = dataset.changed(selected=precision.sample_rows(self.selected, dataset.row_values), skip_bad_rows=True)
        found = [ragged.stacked(arrays[top], self._free(top)) for arrays, _ in dataset.current().in_order()]
        return np.concatenate(found) if found and found[0].dtype != TEXT else None

    def check_weights(self, top: str) -> None:
        """For a top that holds a loss's row weights."""
        any_counts = False
        for values, where in self._scan(top):
            if values.dtype == TEXT:
                raise checks.text_error(self.columns[top], values[:1].ravel(), where(0))
            if (row := first_true(values < 0)) is not None:
                raise DataError(
                    f"{where(row)} holds the weight {values[row].min():g}, but a weight must be at least 0."
                )
            any_counts |= bool(values.any())
        if not any_counts:
            raise DataError(f"All weights in {top!r} of {self.name} are 0, so no row would count.")

    def label_counts(self, top: str) -> dict[Any, int]:
        """How often each value of a top occurs, unencoded, in ascending order. It stops at 100,000 values."""
        counts: Counter[Any] = Counter()
        columns = self.columns | {top: self._column(top).widened()}
        for values, _ in self.changed(columns=columns, skip_bad_rows=True)._scan(top):
            counts += count_values(values)
            if len(counts) >= MOST_VALUES:
                break
        return dict(sorted(counts.items()))

    def _in_patches(self, patches: Patches) -> "Dataset":
        result = self.changed(patches=patches.fitted(self.columns, self.selected, self.stored_shapes(), self.name))
        result.prepared_shapes = result.raw_shapes = result.stored_shapes()
        return result

    def _undecoded(self) -> "Dataset":
        columns = {top: column.converted(decode=False) for top, column in self.columns.items()}
        return self.changed(columns=columns, _reading=replace(self._reading, decode=None))

    def _column(self, top: str) -> Column:
        if top not in self.prepared_shapes:
            raise DataError(f"{self.name} has no top {top!r}. {did_you_mean(top, self.prepared_shapes)}")
        return self.columns[top]

    def _scan(self, top: str, by_class: bool = False) -> Iterator[tuple[np.ndarray, Where]]:
        """All values of one top. Only if the transform changes it, or might fill it in, need the others be read.

        Large rows come in slabs, in which `by_class` keeps the first axis whole that is longer than 1.
        """
        dataset = self.current().changed(shard=(0, 1))
        (column := dataset.columns[top]).keep(KEPT_LABEL_BYTES)
        alone = dataset.whole().only([top])
        first = next((axis + 1 for axis, size in enumerate(column.shape) if size > 1), 0) * by_class

        def pieces(data: Dataset) -> Iterator[tuple[np.ndarray, Where]]:
            if column.is_large and not data.transform:
                slabs = data.in_slabs(top, range(first, len(column.shape)))
                return ((values, data.where(top, numbers)) for values, numbers in slabs)
            return (data._positions(top, arrays[top], numbers) for arrays, numbers in data.in_order())

        def has_gaps() -> bool:
            try:
                deque(pieces(alone.changed(skip_bad_rows=False)), maxlen=0)
            except DataError:
                return True
            return False

        return pieces(dataset if self.transform and (self._is_transformed(top) or has_gaps()) else alone)

    def _check_labels(self, top: str, labels: Labels) -> tuple[Labels, np.ndarray]:
        counts, stored = np.zeros(labels.n_classes), self.prepared_shapes[top]
        if self._free(top):  # the scores may have other symbols or capacities
            labels = replace(labels, positions=stored[labels.soft and stored[0] == labels.n_classes :])
        as_shares = labels.holds_shares(stored, self.columns[top].parts[0].name)
        for values, where in self._scan(top, as_shares):
            if as_shares:
                shares = replace(labels, positions=(values[0].size // labels.n_classes,)).shares(values, where)
                labels = replace(labels, soft=labels.soft or bool(((shares != 0) & (shares != 1)).any()))
                counts += shares.sum(axis=(0, 2), dtype=np.float64)
            elif (found := labels.count(values)) is not None:
                counts += found
            else:
                row = first_true(labels.indices(values) == UNKNOWN) or 0
                raise labels.unknown(values[row : row + 1], where(row), self.label_counts(top))
        return labels, counts

    def _rows_by_origin(self) -> Iterator[tuple[object, selection.Rows]]:
        rows = selection.ascending(self.selected)
        for part, start, stop in next(iter(self.columns.values())).extents():
            yield part.origin, selection.between(rows, start, stop, part.origin_row - start)

    def _trials(self) -> np.ndarray:
        """Full batches of row numbers, since a transform may count on that size."""
        trial = np.resize(selection.spread(self.selected, TRIAL_ROWS), self.batch_size)
        if sizes := self.stored_sizes():  # the extremes more than once, for a transform that draws a length
            table = np.hstack(list(sizes.values()))
            filled = np.where(table.all(axis=1, keepdims=True), table, table.max(axis=0))
            ends = selection.pick(self.selected, np.unique([table.argmax(axis=0), filled.argmin(axis=0)]))
            empty = selection.pick(self.selected, np.flatnonzero(~table.all(axis=1)))
            trial = np.concatenate([np.tile(ends, 8), trial[~np.isin(trial, empty)]])
        return np.resize(trial, (ceil_div(len(trial), self.batch_size), self.batch_size))


def _for_labels(column: Column, labels: Labels) -> Column:
    """So that different labels stay different, and only those that are missing count as missing."""
    if column.is_decoded:
        column = column.converted(kept_fill=labels.ignore)
    if column.dtype == TEXT and "" not in (labels.ignore, *(labels.classes or ())):
        column = column.converted(blank_is_missing=True)
    return column.widened() if labels.need_precision else column
