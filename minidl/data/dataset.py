"""The rows that a data layer gives: checked, transformed and with their labels encoded."""

import copy
import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.data import selection
from minidl.data.column import READ_VALUES, TALLEST_READ_VALUES, Column
from minidl.data.labels import MOST_VALUES, UNKNOWN, Labels, Where, count_values, first_true
from minidl.data.parts import TEXT, assign
from minidl.data.sampler import WINDOW_ROWS, Sampler, ceil_div
from minidl.data.stream import Stream
from minidl.errors import ConfigError, DataError, did_you_mean
from minidl.graph.hashing import key_of

if TYPE_CHECKING:
    from minidl.data.sources import Reading

Arrays = dict[str, np.ndarray]
Transform = Callable[[Arrays, np.random.Generator], Mapping[str, Any] | None]

SAMPLE_ROWS = 64
SAMPLE_VALUES = 2**22
KEPT_LABEL_BYTES = 2**25


@dataclass(frozen=True)
class Chunk:
    """`rows` good rows as C-contiguous float32 arrays by top, and how many bad ones were left out among them."""

    arrays: Arrays
    rows: int
    skipped: int


class Dataset:
    """`len()` rows of each top in `shapes`, which gives the shape of one row as the net gets it.

    `name` is for reports. A dataset holds no open file and no thread; only its `stream` must be closed.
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
        self.batch_size, self.shuffle = batch_size, shuffle
        self.transform, self.skip_bad_rows = transform, skip_bad_rows
        self.source_rows = len(next(iter(columns.values())))
        self.selected = selection.select(rows, self.source_rows, name)
        self.row_values = sum(column.size for column in columns.values())
        self.labels: dict[str, Labels] = {}
        self.class_counts: dict[str, np.ndarray] = {}
        self._refuse_unwritten_rows()
        self._raw_shapes = {top: column.shape for top, column in columns.items()}
        self._changed_by_transform: set[str] = set()
        if transform is not None:
            self._try_transform()

    def __len__(self) -> int:
        return len(self.selected)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {top: self.labels[top].shape if top in self.labels else raw for top, raw in self._raw_shapes.items()}

    def only(self, tops: Iterable[str]) -> "Dataset":
        """The same rows with fewer tops. The others are neither read nor checked, unless `transform` needs them."""
        tops, result = list(tops), copy.copy(self)
        for top in tops:
            if top not in self._raw_shapes:
                raise DataError(f"{self.name} has no top {top!r}. {did_you_mean(top, self._raw_shapes)}")
        result._raw_shapes = {top: self._raw_shapes[top] for top in tops}
        if self.transform is None:
            result.columns = {top: self.columns[top] for top in tops}
        return result

    def strict(self) -> "Dataset":
        """The same rows, where a bad one is always an error."""
        result = copy.copy(self)
        result.skip_bad_rows = False
        return result

    def with_labels(self, labels: Mapping[str, Labels]) -> "Dataset":
        """Check every label of these tops, and give a dataset that hands them out encoded.

        In the result, `shapes[top]` is the encoded shape, `labels[top].soft` says whether that holds shares, and
        `class_counts[top]` has the rows (or positions, or summed shares) of each class.
        """
        result = copy.copy(self)
        result.labels, result.class_counts = dict(self.labels), dict(self.class_counts)
        for top, expected in labels.items():
            result.labels[top], result.class_counts[top] = self._check_labels(top, expected)
        return result

    def label_counts(self, top: str) -> dict[Any, int]:
        """How often each value of a top occurs, as stored, in ascending order. It stops at 100,000 values."""
        counts: Counter[Any] = Counter()
        for values, _ in self._scan(top):
            counts += count_values(values if values.dtype == TEXT else values[~np.isnan(values)])
            if len(counts) >= MOST_VALUES:
                break
        return dict(sorted(counts.items()))

    def chunks(self, rows: int, seed: int = 0) -> Iterator[Chunk]:
        """Each row once, in order, at most `rows` at a time. No chunk is empty."""
        skipped, held = 0, None  # a chunk is held back so that the last one can count the bad rows after it
        for numbers, raw, bad_rows in self._in_order(self.columns, seed, self.transform is not None):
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

    def stream(self, seed: int, iteration: int = 0, part: slice | None = None) -> Stream:
        """Training batches from `iteration` on; with `part`, only that slice of the rows of each. Close it."""
        return Stream(self, self._ready_for_sampling(seed), iteration, part or slice(None))

    def sample(self, seed: int = 0) -> Arrays:
        """Up to 64 fixed good rows as the net gets them, so after `transform`: for comparisons within rounding."""
        numbers = self._sample_rows()
        raw, numbers = self._good(self._read(self.columns, numbers), numbers)
        if not len(numbers):
            return {top: np.zeros((0, *shape), np.float32) for top, shape in self.shapes.items()}
        if self.transform is not None:
            raw = self._transformed_as_one_batch(raw, numbers, seed)
        return self.encoded(raw, numbers)

    def fingerprint(self) -> dict[str, Any]:
        """What makes this the same training data, as JSON values, whatever its paths, times, types and storage.

        It describes the rows before `transform`; compare `sample()` for what that does.
        """
        sample = self._read(self.columns, self._sample_rows())
        result: dict[str, Any] = {"row count": len(self), "rows": selection.describe(self.selected)}
        for index, (top, column) in enumerate(self.columns.items()):
            result[f"shape of {top}"] = list(column.shape) if column.size > 1 else []
            if top in self.labels or (index and column.size == 1):
                column.keep(KEPT_LABEL_BYTES)
                result[f"values of {top}"] = _digest(column.take(numbers) for numbers in self._slabs([column]))
            else:
                result[f"sample of {top}"] = _digest([sample[top]])
        return result

    def shared_rows(self, other: "Dataset") -> int:
        """How many rows of `other` are also rows of this dataset, read from the same file or array."""
        mine = dict(self._rows_by_origin())
        return sum(
            int(np.isin(selection.spelled_out(rows), selection.spelled_out(mine[origin])).sum())
            for origin, rows in other._rows_by_origin()
            if origin in mine
        )

    # The steps from stored rows to what the net gets; `Stream` takes them too. `numbers` are rows of the source.

    def bad_rows(self, raw: Arrays) -> np.ndarray | None:
        """A mask of the rows that hold NaN or infinity, or None if there is none."""
        masks = [
            ~finite.reshape(len(finite), -1).all(axis=1)
            for top, values in raw.items()
            if self.columns[top].compact_dtype.kind == "f" and not (finite := np.isfinite(values)).all()
        ]
        return np.any(masks, axis=0) if masks else None

    def fault(self, raw: Arrays, index: int, number: int) -> str:
        """What is wrong with a bad row."""
        top, row = next(
            (top, values[index])
            for top, values in raw.items()
            if values.dtype.kind == "f" and not np.isfinite(values[index]).all()
        )
        place = tuple(np.argwhere(~np.isfinite(row))[0].tolist())
        found = "NaN" if np.isnan(row[place]) else "infinity, or a value too large for float32,"
        return f"{self.columns[top].where(number)} holds {found}{f' at index {place}' if place else ''}".rstrip(",")

    def bad_row_error(self, raw: Arrays, index: int, number: int) -> DataError:
        skip = ' In training and testing, on_bad_row="skip" passes over such rows.'
        return DataError(f"{self.fault(raw, index, number)}. Mend the row or leave it out with rows=.{skip}")

    def transformed(self, raw: Arrays, numbers: np.ndarray, seed: int, iteration: int) -> Arrays:
        """One batch after `transform`, which may change `raw`."""
        result = self._call_transform(raw, seed, iteration)
        for top, shape in self._raw_shapes.items():
            if result[top].shape[1:] != shape:
                raise DataError(
                    f"The transform of {self.name} gave {top!r} rows of shape {result[top].shape[1:]} in batch "
                    f"{iteration}, but {shape} before. All batches need the same shape."
                )
            if result[top].dtype.kind == "f" and (row := first_true(~np.isfinite(result[top]))) is not None:
                place = self.columns[top].where(numbers[row])
                raise DataError(f"The transform made NaN or infinity out of {place}, in batch {iteration}.")
        return result

    def encoded(self, raw: Arrays, numbers: np.ndarray) -> Arrays:
        """The tops as float32, with labels encoded."""
        result = {}
        for top in self._raw_shapes:
            values, where = raw[top], self._where(top, numbers)
            if top in self.labels:
                values = self.labels[top].encode(values, where)
            elif values.dtype == TEXT:
                raise DataError(f"{where(0)} holds the text {values.flat[0]!r}. Only class labels can be text.")
            result[top] = np.ascontiguousarray(values, np.float32)
        return result

    def _where(self, top: str, numbers: np.ndarray) -> Where:
        after = " (after the transform)" if top in self._changed_by_transform else ""
        return lambda index: self.columns[top].where(numbers[index]) + after

    def _call_transform(self, raw: Arrays, seed: int, iteration: int) -> Arrays:
        assert self.transform is not None
        batch, rows = dict(raw), len(next(iter(raw.values())))
        returned = self.transform(batch, np.random.default_rng([key_of(int(seed), "transform"), iteration]))
        returned = batch if returned is None else returned
        if not isinstance(returned, Mapping) or not returned.keys() <= raw.keys():
            found = f"the keys {list(returned)}" if isinstance(returned, Mapping) else type(returned).__name__
            raise ConfigError(
                f"The transform of {self.name} must return a dict with the keys {list(raw)}, not {found}."
            )
        result = {}
        for top, value in (batch | dict(returned)).items():
            values = np.asarray(value)
            if values.shape[:1] != (rows,):
                raise DataError(f"The transform of {self.name} gave {top!r} the shape {values.shape}, not {rows} rows.")
            whole = values.dtype.kind in "biu" and values.size == rows
            dtype = np.int64 if whole else np.float32 if values.dtype.kind in "biuf" else TEXT
            result[top] = values
            if values.dtype != dtype:
                result[top] = np.empty(values.shape, dtype)
                assign(result[top], values)
        return result

    def _transformed_as_one_batch(self, raw: Arrays, numbers: np.ndarray, seed: int) -> Arrays:
        """A transform may count on `batch_size` rows, so give it just that many."""
        places = np.arange(self.batch_size) % len(numbers)
        batch = self.transformed({top: values[places] for top, values in raw.items()}, numbers[places], seed, 0)
        return {top: values[: len(numbers)] for top, values in batch.items()}

    def _try_transform(self) -> None:
        """Learn the shapes that the transform gives, and which tops it changes."""
        numbers = selection.pick(self.selected, np.arange(self.batch_size) % len(self))
        raw = self._read(self.columns, numbers)
        raw = {top: np.nan_to_num(values, posinf=0, neginf=0) for top, values in raw.items()}
        result = self._call_transform({top: values.copy() for top, values in raw.items()}, 0, 0)
        self._raw_shapes = {top: result[top].shape[1:] for top in raw}
        self._changed_by_transform = {top for top in raw if not np.array_equal(raw[top], result[top])}

    def _read(self, tops: Iterable[str], numbers: np.ndarray) -> Arrays:
        return {top: self.columns[top].take(numbers) for top in tops}

    def _good(self, raw: Arrays, numbers: np.ndarray) -> tuple[Arrays, np.ndarray]:
        bad = self.bad_rows(raw)
        return (raw, numbers) if bad is None else ({top: values[~bad] for top, values in raw.items()}, numbers[~bad])

    def _slabs(self, columns: list[Column], multiple: int = 1) -> Iterator[np.ndarray]:
        """The selected rows, in stretches that are cheap to read."""
        values = sum(column.size for column in columns)
        for column in columns:
            column.refresh()
        chunk_rows = max(
            column.chunk_rows if column.in_memory() is None and column.size > 1 else 1 for column in columns
        )
        height = chunk_rows * max(1, min(READ_VALUES // values, WINDOW_ROWS) // chunk_rows)
        height = multiple * ceil_div(max(1, min(height, TALLEST_READ_VALUES // 2 // values)), multiple)
        for start in range(0, len(self), height):
            yield selection.spelled_out(self.selected[start : start + height])

    def _in_order(self, tops: Iterable[str], seed: int, transform: bool) -> Iterator[tuple[np.ndarray, Arrays, int]]:
        """The numbers and values of the good rows, a stretch at a time, with the count of bad ones."""
        tops, iteration = list(tops), 0
        for slab in self._slabs([self.columns[top] for top in tops], self.batch_size if transform else 1):
            stored = self._read(tops, slab)
            height = self.batch_size if transform else len(slab)
            for start in range(0, len(slab), height):
                numbers = asked = slab[start : start + height]
                raw = {top: values[start : start + height] for top, values in stored.items()}
                if self.skip_bad_rows:
                    raw, numbers = self._good(raw, numbers)
                elif (bad := self.bad_rows(raw)) is not None:
                    raise self.bad_row_error(raw, int(bad.argmax()), numbers[bad.argmax()])
                if transform and len(numbers):
                    raw = self.transformed(raw, numbers, seed, iteration)
                iteration += 1
                yield numbers, raw, len(asked) - len(numbers)

    def _scan(self, top: str) -> Iterator[tuple[np.ndarray, Where]]:
        """All values of one top. Only if the transform changes it need the other tops be read."""
        self.columns[top].keep(KEPT_LABEL_BYTES)
        changed = top in self._changed_by_transform
        for numbers, raw, _ in self._in_order(self.columns if changed else [top], 0, changed):
            if len(numbers):
                yield raw[top], self._where(top, numbers)

    def _check_labels(self, top: str, labels: Labels) -> tuple[Labels, np.ndarray]:
        counts = np.zeros(labels.n_classes)
        as_shares = labels.holds_shares(self.only([top])._raw_shapes[top], self.columns[top].parts[0].name)
        for values, where in self._scan(top):
            if as_shares:
                shares = labels.shares(values, where)
                labels = replace(labels, soft=labels.soft or bool(((shares != 0) & (shares != 1)).any()))
                counts += shares.reshape(len(shares), labels.n_classes, -1).sum(axis=(0, 2), dtype=np.float64)
                continue
            indices = labels.indices(values)
            if (row := first_true(indices == UNKNOWN)) is not None:
                lenient = copy.copy(self)
                lenient.skip_bad_rows = True
                raise labels.unknown(values[row : row + 1], where(row), lenient.label_counts(top))
            counts += np.bincount(indices[indices >= 0].astype(np.intp), minlength=labels.n_classes)
        return labels, counts

    def _ready_for_sampling(self, seed: int) -> Sampler:
        sampler = Sampler(len(self), self.row_values, seed, self.shuffle)
        spacing = self.source_rows / min(len(self), self.source_rows)
        for column in self.columns.values():
            column.keep()
            if sampler.windows_per_epoch > 1:
                blocks_at_once = 1 if self.shuffle else 64
                column.unpack(tallest=max(1, math.floor(sampler.block_rows * blocks_at_once * spacing / 2)))
        return sampler

    def _sample_rows(self) -> np.ndarray:
        self._ready_for_sampling(seed=0)  # or each row of the sample could cost a tall band of chunks
        count = min(len(self), SAMPLE_ROWS, max(2, SAMPLE_VALUES // self.row_values))
        return selection.pick(self.selected, np.arange(count) * (len(self) - 1) // max(1, count - 1))

    def _rows_by_origin(self) -> Iterator[tuple[object, selection.Rows]]:
        column, rows = next(iter(self.columns.values())), selection.ascending(self.selected)
        for part, start in zip(column.parts, column.starts.tolist(), strict=False):
            yield part.origin or part, selection.between(rows, start, start + part.shape[0])

    def _refuse_unwritten_rows(self) -> None:
        rows = selection.ascending(self.selected)
        for column in self.columns.values():
            for part, start in zip(column.parts, column.starts.tolist(), strict=False):
                for gap in part.unwritten():
                    if len(selection.between(rows, start + gap.start, start + gap.stop)):
                        at_end = start + gap.stop == len(column) and start + gap.start
                        example = f", such as rows=slice(0, {start + gap.start})" if at_end else ""
                        raise DataError(
                            f"{part.name}: rows {gap.start} to {gap.stop - 1} were never written, or not in full; "
                            f"HDF5 would make up values for them. Write them, or leave them out with rows={example}."
                        )


def _digest(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for values in arrays:
        if values.dtype == TEXT:
            digest.update("".join(f"{text}\0" for text in values.flat).encode(errors="replace"))
        else:  # one form for each value: NaN has many, and zero has two
            digest.update(np.where(np.isnan(values), np.nan, values + 0).astype("<f4").tobytes())
    return digest.hexdigest()[:16]
