"""The rows that a data layer gives: checked, transformed and with their labels encoded."""

import copy
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.data import checks, selection
from minidl.data.batches import Batches
from minidl.data.column import READ_VALUES, Arrays, Column
from minidl.data.labels import MOST_VALUES, UNKNOWN, Labels, Where, count_values, first_true
from minidl.data.parts import TEXT
from minidl.data.sampler import STRATA, WINDOW_ROWS, WINDOW_VALUES, Sampler
from minidl.data.stream import Stream
from minidl.data.transform import CheckedTransform, Transform
from minidl.errors import DataError, did_you_mean
from minidl.graph.primitives import ceil_div

if TYPE_CHECKING:
    from minidl.data.sources import Reading

SAMPLE_ROWS = 64
SAMPLE_VALUES = 2**22
TRIAL_ROWS = 16
KEPT_LABEL_BYTES = 2**25


@dataclass(frozen=True)
class Chunk:
    """`rows` good rows as C-contiguous float32 arrays by top, and how many bad ones were left out among them."""

    arrays: Arrays
    rows: int
    skipped: int


class Dataset:
    """`len()` rows of each top in `shapes`, which gives the shape of one row as the net gets it.

    `name` is for reports. A dataset holds no thread and keeps no data file open; only a `stream` must be closed.
    Throughout, `raw` is rows as stored, by top, and `numbers` are their places in the whole source.
    """

    def __init__(
        self,
        columns: Mapping[str, Column],
        name: str,
        *,
        batch_size: int = 64,
        shuffle: bool = True,
        rows: Any = None,
        transform: Transform | None = None,
        skip_bad_rows: bool = False,
        reading: "Reading | None" = None,
    ) -> None:
        self.columns, self.name, self.reading = dict(columns), name, reading
        self.batch_size, self.shuffle, self.skip_bad_rows = batch_size, shuffle, skip_bad_rows
        self.source_rows = len(next(iter(columns.values())))
        self.selected = selection.select(rows, self.source_rows, name)
        for column in columns.values():
            checks.refuse_unwritten(column, selection.ascending(self.selected))
        self.labels: dict[str, Labels] = {}
        self.class_counts: dict[str, np.ndarray] = {}
        self.transform = None
        self._unencoded_shapes = {top: column.shape for top, column in columns.items()}
        if transform is not None:
            trial = np.resize(self._spread(TRIAL_ROWS), batch_size)  # a transform may count on the batch size
            self.transform = CheckedTransform(transform, name, columns, trial)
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

    def only(self, tops: Iterable[str]) -> "Dataset":
        """The same rows with fewer tops. The others are neither read nor checked, unless `transform` needs them."""
        shapes = {top: self._shape_of(top) for top in tops}
        columns = self.columns if self.transform else {top: self.columns[top] for top in shapes}
        return self._with(_unencoded_shapes=shapes, columns=columns)

    def joined(self, other: "Dataset") -> "Dataset":
        """The tops of both, row by row. The caller has checked that they take the same rows in the same way."""
        return self._with(
            name=" and ".join(dict.fromkeys([self.name, other.name])),
            columns=self.columns | other.columns,
            _unencoded_shapes=self._unencoded_shapes | other._unencoded_shapes,
        )

    def strict(self) -> "Dataset":
        """The same rows, where a bad one is always an error."""
        return self._with(skip_bad_rows=False)

    def with_labels(self, labels: Mapping[str, Labels]) -> "Dataset":
        """Check every label of these tops, and give a dataset that hands them out encoded.

        In the result, `shapes[top]` is the encoded shape, `labels[top].soft` says whether that holds shares, and
        `class_counts[top]` has the rows (or positions, or summed shares) of each class.
        """
        result = self._with(labels=dict(self.labels), class_counts=dict(self.class_counts))
        for top, expected in labels.items():
            result.labels[top], result.class_counts[top] = self._check_labels(top, expected)
        return result

    def label_counts(self, top: str) -> dict[Any, int]:
        """How often each finite value of a top occurs, unencoded, in ascending order. It stops at 100,000 values."""
        counts: Counter[Any] = Counter()
        for values, _ in self._with(skip_bad_rows=True)._scan(top):
            counts += count_values(values)
            if len(counts) >= MOST_VALUES:
                break
        return dict(sorted(counts.items()))

    def chunks(self, rows: int, seed: int = 0) -> Iterator[Chunk]:
        """Each row once, in order, at most `rows` at a time. No chunk is empty."""
        skipped, held = 0, None  # a chunk is held back so that the last one can count the bad rows after it
        for numbers, raw, bad_rows in self._in_order(self.columns, seed, self.transform):
            skipped += bad_rows
            arrays = self.encoded(raw, numbers) if len(numbers) else {}
            for start in range(0, len(numbers), rows):
                if held is not None:
                    yield held
                piece = {top: array[start : start + rows] for top, array in arrays.items()}
                held, skipped = Chunk(piece, min(rows, len(numbers) - start), skipped), 0
        if held is None:
            raise DataError(f"All {len(self):,} rows of {self.name} are bad: each holds NaN or infinity.")
        yield replace(held, skipped=held.skipped + skipped)

    def stream(self, seed: int, iteration: int = 0, part: slice | None = None, values: int = 2**19) -> Stream:
        """Training batches from `iteration` on; with `part`, only that slice of the rows of each. Close it.

        They are prepared about `values` values at a time.
        """
        return Stream(Batches(self, self._ready_for_sampling(seed), part or slice(None), values), iteration)

    def sample(self, seed: int = 0) -> Arrays:
        """Up to 64 fixed good rows as the net gets them, so after `transform`: for comparisons within rounding."""
        numbers = self._sample_rows()
        raw, numbers = self._good(self._read(self.columns, numbers), numbers)
        if not len(numbers):
            return {top: np.zeros((0, *shape), np.float32) for top, shape in self.shapes.items()}
        if self.transform:
            batch = np.arange(self.batch_size) % len(numbers)
            raw = self.transform({top: values[batch] for top, values in raw.items()}, numbers[batch], seed, 0)
            raw = {top: values[: len(numbers)] for top, values in raw.items()}
        return self.encoded(raw, numbers)

    def fingerprint(self) -> dict[str, Any]:
        """What makes this the same training data, as JSON values, whatever its paths, times, types and storage.

        It describes the rows before `transform`; compare `sample()` for what that does.
        """
        numbers = self._sample_rows()
        result: dict[str, Any] = {"row count": len(self), "rows": selection.describe(self.selected)}
        for index, (top, column) in enumerate(self.columns.items()):
            result[f"shape of {top}"] = list(column.shape) if column.size > 1 else []
            if top in self.labels or (index and column.size == 1):
                result[f"values of {top}"] = _digest(map(column.take, self._slabs([column])))
            else:
                result[f"sample of {top}"] = _digest([column.take(numbers)])
        return result

    def shared_rows(self, other: "Dataset") -> int:
        """How many rows of `other` are also rows of this dataset, read from the same file or array."""
        mine = dict(self._rows_by_origin())
        return sum(selection.overlap(rows, mine[origin]) for origin, rows in other._rows_by_origin() if origin in mine)

    def encoded(self, raw: Arrays, numbers: np.ndarray) -> Arrays:
        """Good rows, after any transform, as the net gets them: float32, with labels encoded."""
        result = {}
        for top in self._unencoded_shapes:
            values, where = raw[top], self._where(top, numbers)
            if top in self.labels:
                values = self.labels[top].encode(values, where)
            elif values.dtype == TEXT:
                raise DataError(f"{where(0)} holds the text {values.flat[0]!r}. Only class labels can be text.")
            result[top] = np.ascontiguousarray(values, np.float32)
        return result

    def _with(self, **changes: Any) -> "Dataset":
        result = copy.copy(self)
        vars(result).update(changes)
        return result

    def _shape_of(self, top: str) -> tuple[int, ...]:
        if top not in self._unencoded_shapes:
            raise DataError(f"{self.name} has no top {top!r}. {did_you_mean(top, self._unencoded_shapes)}")
        return self._unencoded_shapes[top]

    def _is_transformed(self, top: str) -> bool:
        return self.transform is not None and top in self.transform.changes

    def _where(self, top: str, numbers: np.ndarray) -> Where:
        after = " (after the transform)" if self._is_transformed(top) else ""
        return lambda index: self.columns[top].where(numbers[index]) + after

    def _read(self, tops: Iterable[str], numbers: np.ndarray) -> Arrays:
        return {top: self.columns[top].take(numbers) for top in tops}

    def _good(self, raw: Arrays, numbers: np.ndarray) -> tuple[Arrays, np.ndarray]:
        bad = checks.bad_rows(self.columns, raw)
        return (raw, numbers) if bad is None else ({top: values[~bad] for top, values in raw.items()}, numbers[~bad])

    def _slabs(self, columns: list[Column], multiple: int = 1) -> Iterator[np.ndarray]:
        """The selected rows, in stretches that are cheap to read."""
        for column in columns:
            column.refresh()
        values, band = sum(column.size for column in columns), max(columns, key=lambda each: each.size).chunk_rows
        height = min(band * max(1, READ_VALUES // values // band), max(1, WINDOW_VALUES // values), WINDOW_ROWS)
        height = multiple * ceil_div(height, multiple)
        for start in range(0, len(self), height):
            yield selection.spelled_out(self.selected[start : start + height])

    def _in_order(
        self, tops: Iterable[str], seed: int, transform: CheckedTransform | None
    ) -> Iterator[tuple[np.ndarray, Arrays, int]]:
        """The numbers and values of the good rows, a stretch at a time, with the count of bad ones."""
        iteration = 0
        for slab in self._slabs([self.columns[top] for top in tops], self.batch_size if transform else 1):
            stored = self._read(tops, slab)
            height = self.batch_size if transform else len(slab)
            for start in range(0, len(slab), height):
                numbers = asked = slab[start : start + height]
                raw = {top: values[start : start + height] for top, values in stored.items()}
                if self.skip_bad_rows:
                    raw, numbers = self._good(raw, numbers)
                elif (bad := checks.bad_rows(self.columns, raw)) is not None:
                    raise checks.bad_row_error(checks.first_fault(self.columns, raw, numbers, bad))
                if transform and len(numbers):
                    raw = transform(raw, numbers, seed, iteration)
                iteration += 1
                yield numbers, raw, len(asked) - len(numbers)

    def _scan(self, top: str) -> Iterator[tuple[np.ndarray, Where]]:
        """All values of one top. Only if the transform changes it need the other tops be read."""
        self._shape_of(top)
        self.columns[top].keep(KEPT_LABEL_BYTES)
        tops, transform = (list(self.columns), self.transform) if self._is_transformed(top) else ([top], None)
        for numbers, raw, _ in self._in_order(tops, 0, transform):
            if len(numbers):
                yield raw[top], self._where(top, numbers)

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

    def _ready_for_sampling(self, seed: int) -> Sampler:
        """Hold small files in memory, and unpack chunks that are more than half as tall as what is read at once."""
        sampler = Sampler(len(self), self.row_values, seed, self.shuffle)
        read_at_once = sampler.block_rows * (1 if self.shuffle else STRATA) * max(1, self.source_rows // len(self))
        for column in self.columns.values():
            column.keep()
            if sampler.windows_per_epoch > 1:
                column.unpack(tallest=max(1, read_at_once // 2))
        return sampler

    def _spread(self, most: int) -> np.ndarray:
        """Up to `most` rows, evenly spaced from the first to the last."""
        count = min(most, len(self))
        return selection.pick(self.selected, np.arange(count) * (len(self) - 1) // max(1, count - 1))

    def _sample_rows(self) -> np.ndarray:
        self._ready_for_sampling(seed=0)  # or each row of the sample could cost a tall band of chunks
        return self._spread(min(SAMPLE_ROWS, max(2, SAMPLE_VALUES // self.row_values)))

    def _rows_by_origin(self) -> Iterator[tuple[object, selection.Rows]]:
        column, rows = next(iter(self.columns.values())), selection.ascending(self.selected)
        for part, start in zip(column.parts, column.starts.tolist(), strict=False):
            yield part.origin, selection.between(rows, start, start + part.shape[0], part.origin_row - start)


def _digest(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for values in arrays:
        if values.dtype == TEXT:
            digest.update("".join(f"{text}\0" for text in values.flat).encode(errors="replace"))
        else:  # one form for each value: NaN has many, and zero has two
            digest.update(np.where(np.isnan(values), np.nan, values + 0).astype("<f4").tobytes())
    return digest.hexdigest()[:16]
