"""A dataset: the selected rows of some columns, the other ways to read them, and the passes over all of them."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from minidl.data import checks, precision, ragged, selection
from minidl.data.chunks import Chunk, in_chunks
from minidl.data.column import Column
from minidl.data.labels import MOST_VALUES, UNKNOWN, Labels, Where, as_tokens, count_values, first_true
from minidl.data.parts import TEXT
from minidl.data.pipeline import Pipeline, by_position
from minidl.data.reading import Reading, column_names, is_format_1
from minidl.data.transform import CheckedTransform, Transform
from minidl.errors import DataError, did_you_mean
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
        lists: Sequence[Path] = (),
    ) -> None:
        super().__init__(columns, name, batch_size, rows, skip_bad_rows)
        self._reading, self.shuffle, self.rows_given = reading, shuffle, rows is not None
        self._lists = lists
        self.class_counts: dict[str, np.ndarray] = {}
        for column in columns.values():
            checks.refuse_unwritten(column, self.selected)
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
            if top in shapes and row_size(shapes[top]) != row_size(self.columns[top].shape)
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
        return self.changed(
            name=" and ".join(dict.fromkeys([self.name, other.name])),
            columns=self.columns | other.columns,
            prepared_shapes=self.prepared_shapes | other.prepared_shapes,
        )

    def current(self) -> "Dataset":
        """For the files as they are now. Reading it raises once they change."""
        self.columns = {top: column.current() for top, column in self.columns.items()}
        return self.changed()

    def precise(self) -> "Dataset":
        """With float64 for those tops where, by a sample, float32 is too coarse for whole numbers or a column."""
        columns = dict(self.columns)
        for top in () if self.format_1 else columns.keys() - self.labels.keys():
            if (wide := columns[top].widened()) is not columns[top]:
                sample = ragged.stacked(wide.take(precision.sample_rows(self.selected, wide.size)), wide.free)
                columns[top] = wide if precision.needs_float64(sample) else columns[top]
        return self.changed(columns=columns)

    def shifted(self, offsets: Mapping[str, np.ndarray]) -> "Dataset":
        """With an offset subtracted from each of these tops, before it is rounded to float32."""
        if not offsets:
            return self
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

    def label_counts(self, top: str) -> dict[Any, int]:
        """How often each value of a top occurs, unencoded, in ascending order. It stops at 100,000 values."""
        counts: Counter[Any] = Counter()
        columns = self.columns | {top: self._column(top).widened()}
        for values, _ in self.changed(columns=columns, skip_bad_rows=True)._scan(top):
            counts += count_values(values)
            if len(counts) >= MOST_VALUES:
                break
        return dict(sorted(counts.items()))

    def _undecoded(self) -> "Dataset":
        columns = {top: column.converted(decode=False) for top, column in self.columns.items()}
        return self.changed(columns=columns, _reading=replace(self._reading, decode=None))

    def _column(self, top: str) -> Column:
        if top not in self.prepared_shapes:
            raise DataError(f"{self.name} has no top {top!r}. {did_you_mean(top, self.prepared_shapes)}")
        return self.columns[top]

    def _scan(self, top: str) -> Iterator[tuple[np.ndarray, Where]]:
        """All values of one top. Only if the transform changes it, or might fill it in, need the others be read."""
        dataset = self.current()
        dataset.columns[top].keep(KEPT_LABEL_BYTES)
        alone = dataset.changed(transform=None).only([top])
        good_rows = (len(numbers) for _, numbers in alone.changed(skip_bad_rows=True).in_order())
        needs_all = self.transform and (self._is_transformed(top) or sum(good_rows) < len(self))
        for arrays, numbers in (dataset if needs_all else alone).in_order():
            yield self._positions(top, arrays[top], numbers)

    def _check_labels(self, top: str, labels: Labels) -> tuple[Labels, np.ndarray]:
        counts, stored = np.zeros(labels.n_classes), self.prepared_shapes[top]
        if self._free(top):  # the scores may have other symbols or capacities
            labels = replace(labels, positions=stored[labels.soft and stored[0] == labels.n_classes :])
        as_shares = labels.holds_shares(stored, self.columns[top].parts[0].name)
        for values, where in self._scan(top):
            if as_shares:
                shares = by_position(labels).shares(values, where)
                labels = replace(labels, soft=labels.soft or bool(((shares != 0) & (shares != 1)).any()))
                counts += shares.reshape(len(shares), labels.n_classes, -1).sum(axis=(0, 2), dtype=np.float64)
                continue
            indices = labels.indices(values)
            if (row := first_true(indices == UNKNOWN)) is not None:
                raise labels.unknown(values[row : row + 1], where(row), self.label_counts(top))
            counts += np.bincount(indices[indices >= 0].astype(np.intp), minlength=labels.n_classes)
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
