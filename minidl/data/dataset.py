"""A dataset: the selected rows of some columns, and the one way in which they become what a net is fed.

That way is `prepare` (transform, then find the bad rows) and `encoded`. Training and the passes in order differ only
in which rows they ask for, and in what they do with a bad one.
"""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from minidl.data import checks, precision, selection
from minidl.data.checks import Bad
from minidl.data.column import READ_VALUES, Arrays, Column
from minidl.data.labels import MOST_VALUES, UNKNOWN, Labels, Where, count_values, first_true
from minidl.data.parts import TEXT
from minidl.data.reading import Reading, column_names, is_format_1
from minidl.data.sampler import WINDOW_ROWS, WINDOW_VALUES
from minidl.data.transform import CheckedTransform, Transform
from minidl.errors import DataError, did_you_mean
from minidl.graph.shapes import ceil_div

TRIAL_ROWS = 16
KEPT_LABEL_BYTES = 2**25


@dataclass(frozen=True)
class Chunk:
    """Good rows as C-contiguous float32 arrays by top, and how many bad ones were left out among them."""

    arrays: Arrays
    skipped: int
    numbers: np.ndarray
    column: Column

    @property
    def rows(self) -> int:
        return len(self.numbers)

    def where(self, index: int) -> str:
        """One of these rows, as a message names it."""
        return self.column.where(self.numbers[index])


class Dataset:
    """`len()` rows of each top in `shapes`, which gives the shape of one row as the net gets it.

    `name` is for reports. A dataset holds no thread and keeps no file open.
    Throughout, `raw` is rows as the columns give them, by top, and `numbers` are their places in the whole source.
    """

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
    ) -> None:
        self.columns, self.name, self._reading = dict(columns), name, reading
        self.batch_size, self.shuffle, self.skip_bad_rows = batch_size, shuffle, skip_bad_rows
        self.source_rows = len(next(iter(columns.values())))
        self.selected, self.rows_given = selection.select(rows, self.source_rows, name), rows is not None
        self.labels: dict[str, Labels] = {}
        self.class_counts: dict[str, np.ndarray] = {}
        self.offsets: Arrays = {}
        self.format_1 = False  # for a run that began then: rows are checked before the transform, and little else is
        self.transform = None
        self._unencoded_shapes = {top: column.shape for top, column in columns.items()}
        for column in columns.values():
            checks.refuse_unwritten(column, self.selected)
        if transform is not None:
            self.columns = self.precise().columns
            trial = np.resize(selection.spread(self.selected, TRIAL_ROWS), batch_size)  # it may count on that size
            self.transform = CheckedTransform(transform, name, self.read(trial))
            self._unencoded_shapes = self.transform.shapes

    def __len__(self) -> int:
        return len(self.selected)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {top: self.labels[top].shape if top in self.labels else s for top, s in self._unencoded_shapes.items()}

    @property
    def row_values(self) -> int:
        """The values in one stored row, over all tops."""
        return sum(column.size for column in self.columns.values())

    @property
    def reading(self) -> Reading:
        return replace(self._reading, columns={top: each.names for top, each in self.columns.items() if each.names})

    @property
    def files(self) -> list[Path]:
        """All that rows are read from, the sources of virtual datasets and external storage included."""
        return list({file: None for each in self.columns.values() for part in each.stored for file in part.files})

    def shared_rows(self, other: "Dataset") -> int:
        """How many rows of `other` are also rows of this dataset, read from the same file or array."""
        mine = dict(self._rows_by_origin())
        return sum(selection.overlap(rows, mine[origin]) for origin, rows in other._rows_by_origin() if origin in mine)

    # The same rows, read in another way.

    def changed(self, **attributes: Any) -> "Dataset":
        result = copy.copy(self)
        vars(result).update(attributes)
        return result

    def only(self, tops: Iterable[str]) -> "Dataset":
        """With fewer tops. The others are neither read nor checked, unless `transform` needs them."""
        shapes = {top: self._shape_of(top) for top in tops}
        columns = self.columns if self.transform else {top: self.columns[top] for top in shapes}
        return self.changed(_unencoded_shapes=shapes, columns=columns)

    def joined(self, other: "Dataset") -> "Dataset":
        """The tops of both, row by row. The caller has checked that they take the same rows in the same way."""
        return self.changed(
            name=" and ".join(dict.fromkeys([self.name, other.name])),
            columns=self.columns | other.columns,
            _unencoded_shapes=self._unencoded_shapes | other._unencoded_shapes,
        )

    def current(self) -> "Dataset":
        """For the files as they are now. Reading it raises once they change."""
        self.columns = {top: column.current() for top, column in self.columns.items()}
        return self.changed()

    def refuse_change(self) -> None:
        """Raise if the files have changed since `current` gave this dataset."""
        for part in (part for column in self.columns.values() for part in column.stored):
            part.refuse_change()

    def precise(self) -> "Dataset":
        """With float64 for those tops where, by a sample, float32 is coarse beside a column's spread."""
        columns = dict(self.columns)
        for top in () if self.format_1 else columns.keys() - self.labels.keys():
            if (wide := columns[top].widened()) is not columns[top]:
                sample = wide.take(precision.sample_rows(self.selected, wide.size))
                columns[top] = wide if precision.worst_column(sample)[0] > precision.COARSE else columns[top]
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

    def with_labels(self, labels: Mapping[str, Labels]) -> "Dataset":
        """Check every label of these tops, and give a dataset that hands them out encoded.

        In the result, `shapes[top]` is the encoded shape, `labels[top].soft` says whether that holds shares, and
        `class_counts[top]` has the rows (or positions, or summed shares) of each class.
        """
        columns = self.columns | {top: _for_labels(self._column(top), each) for top, each in labels.items()}
        result = self.changed(columns=columns, labels=dict(self.labels), class_counts=dict(self.class_counts))
        for top, expected in labels.items():
            result.labels[top], result.class_counts[top] = result._check_labels(top, expected)
        return result

    # From stored rows to a net's.

    def read(self, numbers: np.ndarray) -> Arrays:
        return {top: column.take(numbers) for top, column in self.columns.items()}

    def prepare(self, raw: Arrays, numbers: np.ndarray, seed: int, iteration: int) -> tuple[Arrays, Bad | None]:
        """The rows after any transform, and those that are bad then.

        If some are, and are to be skipped, `raw` is left as it was: take them out or replace them, and call again.
        """
        before = checks.bad_rows({top: values for top, values in raw.items() if not self.columns[top].is_whole})
        stored = None if before is None else checks.described(self.columns, raw, numbers, before)
        if self.transform is None or (stored and self.format_1):
            return raw, stored
        given = {top: values.copy() for top, values in raw.items()} if stored or self.skip_bad_rows else raw
        try:
            arrays = self.transform(given, seed, iteration)
        except Exception:
            if stored is None:
                raise
            return raw, stored  # the transform need not cope with missing values
        if (after := checks.bad_rows(arrays)) is None:
            return arrays, None
        if stored and (both := after & stored.mask).any():  # these first: a transform may spread NaN to other rows
            return arrays, checks.described(self.columns, raw, numbers, both)
        top = next(top for top, values in arrays.items() if checks.missing(values[after][:1]).any())
        place = self.columns[top].where(numbers[after][0])
        return arrays, Bad(after, f"{self.transform.name} made NaN or infinity out of {place}, in batch {iteration}")

    def bad_rows(self, raw: Arrays, numbers: np.ndarray) -> np.ndarray | None:
        """A mask of the rows that have a missing value, and still have one after any transform."""
        mask = checks.bad_rows({top: values for top, values in raw.items() if not self.columns[top].is_whole})
        if mask is None or self.transform is None:
            return mask
        for rows in selection.pieces(np.flatnonzero(mask), self.batch_size):
            bad = self._prepare_full({top: values[rows] for top, values in raw.items()}, numbers[rows], 0, 0)[1]
            mask[rows] = bad is not None and bad.mask
        return mask if mask.any() else None

    def encoded(self, arrays: Arrays, numbers: np.ndarray) -> Arrays:
        """Prepared, good rows as the net gets them: float32, with labels encoded and offsets subtracted."""
        result = {}
        for top in self._unencoded_shapes:
            values, where = arrays[top], self._where(top, numbers)
            if top in self.labels:
                values = self.labels[top].encode(values, where)
            elif values.dtype == TEXT:
                raise checks.text_error(self.columns[top], values[:1].ravel(), where(0))
            elif top in self.offsets:
                values = precision.subtract(values, self.offsets[top])
            result[top] = np.ascontiguousarray(values, np.float32)
        return result

    def in_order(self, seed: int = 0, full: bool = True) -> Iterator[tuple[Arrays, np.ndarray, int]]:
        """The prepared, good rows and their numbers, some at a time, with the count of the bad ones left out.

        With `full`, a transform gets only full batches, as in training.
        """
        iteration, prepare = 0, self._prepare_full if full and self.transform else self.prepare
        for slab in selection.pieces(self.selected, self._rows_per_read()):
            stored, height = self.read(slab), self.batch_size if self.transform else len(slab)
            for start in range(0, len(slab), height):
                numbers = asked = slab[start : start + height]
                raw = {top: values[start : start + height] for top, values in stored.items()}
                while len(numbers):
                    arrays, bad = prepare(raw, numbers, seed, iteration)
                    if bad is None:
                        break
                    if not self.skip_bad_rows:
                        raise bad.error()
                    raw, numbers = {top: values[~bad.mask] for top, values in raw.items()}, numbers[~bad.mask]
                yield arrays, numbers, len(asked) - len(numbers)
                iteration += 1

    def chunks(self, rows: int, seed: int = 0) -> Iterator[Chunk]:
        """Each row once, in order, at most `rows` at a time. No chunk is empty."""
        dataset = self.current()
        column = dataset.columns[next(iter(self.shapes))]
        skipped, held = 0, None  # a chunk is held back so that the last one can count the bad rows after it
        for arrays, numbers, bad_rows in dataset.in_order(seed, full=False):
            skipped += bad_rows
            arrays = dataset.encoded(arrays, numbers) if len(numbers) else {}
            for start in range(0, len(numbers), rows):
                if held is not None:
                    yield held
                piece = {top: array[start : start + rows] for top, array in arrays.items()}
                held, skipped = Chunk(piece, skipped, numbers[start : start + rows], column), 0
        if held is None:
            raise DataError(f"All {len(self):,} rows of {self.name} are bad: each has a missing or infinite value.")
        yield replace(held, skipped=held.skipped + skipped)

    def spread_of(self, top: str) -> np.ndarray | None:
        """Prepared rows from a few places, if they may have more digits than float32 has. For `precision`."""
        dataset = self.only([top])
        if self.format_1 or top in self.labels or not self.columns[top].exceeds_float32:
            return None
        if self.transform is None:
            dataset = dataset.changed(columns={top: self.columns[top].widened()})
        dataset = dataset.changed(selected=precision.sample_rows(self.selected, dataset.row_values), skip_bad_rows=True)
        found = [arrays[top] for arrays, numbers, _ in dataset.current().in_order() if len(numbers)]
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

    def _prepare_full(self, raw: Arrays, numbers: np.ndarray, seed: int, iteration: int) -> tuple[Arrays, Bad | None]:
        """As `prepare`, with the rows repeated to fill a batch."""
        count = len(numbers)
        batch = np.arange(self.batch_size) % count
        arrays, bad = self.prepare({top: values[batch] for top, values in raw.items()}, numbers[batch], seed, iteration)
        bad = replace(bad, mask=bad.mask[:count]) if bad and bad.mask[:count].any() else None
        return {top: values[:count] for top, values in arrays.items()}, bad

    def _undecoded(self) -> "Dataset":
        columns = {top: column.converted(decode=False) for top, column in self.columns.items()}
        return self.changed(columns=columns, _reading=replace(self._reading, decode=None))

    def _shape_of(self, top: str) -> tuple[int, ...]:
        if top not in self._unencoded_shapes:
            raise DataError(f"{self.name} has no top {top!r}. {did_you_mean(top, self._unencoded_shapes)}")
        return self._unencoded_shapes[top]

    def _column(self, top: str) -> Column:
        self._shape_of(top)
        return self.columns[top]

    def _is_transformed(self, top: str) -> bool:
        return self.transform is not None and top in self.transform.changes

    def _where(self, top: str, numbers: np.ndarray) -> Where:
        after = " (after the transform)" if self._is_transformed(top) else ""
        return lambda index: self.columns[top].where(numbers[index]) + after

    def _rows_per_read(self) -> int:
        """Whole bands of chunks, and whole batches if a transform gets them."""
        band = max(self.columns.values(), key=lambda each: each.size).chunk_rows
        rows = band * max(1, READ_VALUES // self.row_values // band)
        rows = min(rows, max(1, WINDOW_VALUES // self.row_values), WINDOW_ROWS)
        return self.batch_size * ceil_div(rows, self.batch_size) if self.transform else rows

    def _scan(self, top: str) -> Iterator[tuple[np.ndarray, Where]]:
        """All values of one top. Only if the transform changes it, or might fill it in, need the others be read."""
        dataset = self.current()
        dataset.columns[top].keep(KEPT_LABEL_BYTES)
        alone = dataset.changed(transform=None).only([top])
        if self.transform is None or not (
            self._is_transformed(top) or any(bad for *_, bad in alone.changed(skip_bad_rows=True).in_order())
        ):
            dataset = alone
        for arrays, numbers, _ in dataset.in_order():
            if len(numbers):
                yield arrays[top], self._where(top, numbers)

    def _check_labels(self, top: str, labels: Labels) -> tuple[Labels, np.ndarray]:
        counts = np.zeros(labels.n_classes)
        as_shares = labels.holds_shares(self._shape_of(top), self.columns[top].parts[0].name)
        for values, where in self._scan(top):
            if as_shares:
                shares = labels.shares(values, where)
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


def _for_labels(column: Column, labels: Labels) -> Column:
    """So that different labels stay different, and only those that are missing count as missing."""
    if column.is_decoded:
        column = column.converted(kept_fill=labels.ignore)
    if column.dtype == TEXT and "" not in (labels.ignore, *(labels.classes or ())):
        column = column.converted(blank_is_missing=True)
    return column.widened() if labels.need_precision else column
