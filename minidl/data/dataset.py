"""A dataset: the selected rows of some columns, and the one way in which they become what a net is fed.

That way is `prepare` (transform, then find the bad rows) and `encoded`. Training and the passes in order differ only
in which rows they ask for, and in what they do with a bad one.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from minidl.data import checks, precision, ragged, selection
from minidl.data.checks import Bad
from minidl.data.column import READ_VALUES, Column
from minidl.data.labels import MOST_VALUES, UNKNOWN, Labels, Where, as_tokens, count_values, first_true
from minidl.data.parts import TEXT
from minidl.data.ragged import RAGGED, Arrays
from minidl.data.reading import Reading, column_names, is_format_1
from minidl.data.sampler import WINDOW_ROWS, WINDOW_VALUES
from minidl.data.transform import CheckedTransform, Transform
from minidl.errors import DataError, did_you_mean
from minidl.graph.shapes import Shape, capacities, ceil_div, row_size
from minidl.graph.sizes import Condition, Size, sizes_in, varying

TRIAL_ROWS = 16
KEPT_LABEL_BYTES = 2**25


@dataclass(frozen=True)
class Chunk:
    """Good rows as a program for rows of `shapes` is fed them, and how many bad ones were left out among them.

    `places` are their indices among all the good rows of the dataset.
    """

    arrays: Arrays
    shapes: dict[str, Shape]
    places: np.ndarray
    numbers: np.ndarray
    column: Column
    skipped: int = 0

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
        self.missing: Collection[str] = ()  # see `expecting`
        self.tokens: Mapping[str, int] = {}
        self.conditions: Sequence[Condition] = ()
        self.format_1 = False  # for a run that began then: rows are checked before the transform, and little else is
        self.transform = None
        self._unencoded_shapes = {top: column.shape for top, column in columns.items()}
        numbers = selection.spelled_out(self.selected) if any(each.free for each in columns.values()) else None
        sizes = {top: column.sizes[numbers] for top, column in columns.items() if column.sizes is not None}
        self._unencoded_shapes |= ragged.shapes_of(sizes, {top: columns[top].free for top in sizes})
        for column in columns.values():
            checks.refuse_unwritten(column, self.selected)
        if transform is not None:
            self.columns = self.precise().columns
            trial = np.resize(selection.spread(self.selected, TRIAL_ROWS), batch_size)  # it may count on that size
            if sizes:  # the longest rows more than once, for a transform that draws a length
                table = np.hstack(list(sizes.values()))
                filled = np.where(table.all(axis=1, keepdims=True), table, table.max(axis=0))
                ends = selection.pick(self.selected, np.unique([table.argmax(axis=0), filled.argmin(axis=0)]))
                trial = np.concatenate([np.resize(ends, 8 * len(ends)), trial])
                trial = trial[np.all([self.columns[top].sizes[trial].all(axis=1) for top in sizes], axis=0)]
            batches = np.resize(trial, (ceil_div(len(trial), batch_size), batch_size))
            self.transform = CheckedTransform(transform, name, list(map(self.read, batches)), self._unencoded_shapes)
            self._unencoded_shapes = self.transform.shapes

    def __len__(self) -> int:
        return len(self.selected)

    @property
    def shapes(self) -> dict[str, Shape]:
        return {top: self.labels[top].shape if top in self.labels else s for top, s in self._unencoded_shapes.items()}

    @property
    def row_values(self) -> int:
        """The values in one stored row, over all tops."""
        return sum(column.size for column in self.columns.values())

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
        """With float64 for those tops where, by a sample, float32 is too coarse for whole numbers or a column."""
        columns = dict(self.columns)
        for top in () if self.format_1 else columns.keys() - self.labels.keys():
            if (wide := columns[top].widened()) is not columns[top]:
                sample = ragged.stacked(wide.take(precision.sample_rows(self.selected, wide.size)), wide.free)
                if sample.size and (
                    (abs(sample) >= 2**24).any() or precision.worst_column(sample)[0] > precision.COARSE
                ):
                    columns[top] = wide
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
        if check and result.conditions and not (self.transform or self.skip_bad_rows):
            numbers = selection.spelled_out(self.selected)
            sizes = {top: column.sizes[numbers] for top, column in self.columns.items() if column.sizes is not None}
            if bad := result._unfit(sizes, numbers):
                raise bad.error()
        return result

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
        arrays, bad = self._transformed(raw, numbers, seed, iteration)
        if bad is None and self.conditions:
            bad = self._unfit(self._sizes(arrays), numbers)
        return arrays, bad

    def _transformed(self, raw: Arrays, numbers: np.ndarray, seed: int, iteration: int) -> tuple[Arrays, Bad | None]:
        before = self._bad_as_stored(raw)
        stored = None if before is None else checks.described(self.columns, raw, numbers, before, self.missing)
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
            return arrays, None
        if stored and (both := after & stored.mask).any():  # these first: a transform may spread NaN to other rows
            return arrays, checks.described(self.columns, raw, numbers, both, self.missing)
        top = checks.first_fault(arrays, after, self.missing)
        made = "NaN or infinity" if ragged.flat(arrays[top][after][:1]).size else "an empty row"
        place = self.columns[top].where(numbers[after][0])
        return arrays, Bad(after, f"{self.transform.name} made {made} out of {place}, in batch {iteration}")

    def _bad_as_stored(self, raw: Arrays) -> np.ndarray | None:
        doubtful = {top: x for top, x in raw.items() if self.columns[top].free or not self.columns[top].is_whole}
        return checks.bad_rows(doubtful, self.missing)

    def _sizes(self, arrays: Arrays) -> Arrays:
        return {top: ragged.sizes_of(arrays[top]) for top in self._unencoded_shapes if self._free(top)}

    def _unfit(self, sizes: Arrays, numbers: np.ndarray, conditions: Sequence[Condition] = ()) -> Bad | None:
        """The rows whose `sizes` the net cannot take."""
        axes = [(top, *each) for top, shape in self._unencoded_shapes.items() for each in sizes_in(shape)]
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
            f"{self._where(first, numbers)(index)} has the shape {tuple(sizes[first][index].tolist())}{beside}, "
            f"which the layer {failed.layer!r} cannot take: {failed.why.rstrip('.')}",
        )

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
        for top in self._unencoded_shapes:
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
        tops = {top: np.zeros((*leading, *capacities(shape)), self._feed_type(top)) for top, shape in shapes.items()}
        sizes = (size for shape in shapes.values() for _, size in sizes_in(shape))
        return tops | {ragged.name_of(size): np.zeros(leading, np.int32) for size in sizes}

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

    def chunks(self, runner_for: Any, seed: int = 0, exact: bool = False) -> Iterator[Chunk]:
        """Each row once. No chunk is empty, and rows of one size come in order.

        `runner_for(shapes)` gives what will run such rows, with its `chunk_rows` and `conditions`; or it is just the
        number of rows. Rows of different sizes are grouped by capacity, or with `exact` by size.
        """
        dataset, shapes = self.current(), self.shapes
        if isinstance(rows := runner_for, int):
            runner_for = lambda _: SimpleNamespace(chunk_rows=rows, conditions=())  # noqa: E731
        if ragged.varies(shapes) and not exact:  # first, since a net may not even exist at a short row's capacity
            dataset = dataset.expecting(conditions=runner_for(ragged.roomy(shapes)).conditions)
        column = dataset.columns[next(iter(shapes))]
        done, skipped, held = 0, 0, None  # a chunk is held back so that the last one can count the bad rows after it
        for prepared, numbers, bad_rows in dataset.in_order(seed, full=False):
            skipped += bad_rows + len(numbers)
            arrays = dataset.encoded(prepared, numbers) if len(numbers) else {}
            for these, room in dataset._grouped(prepared, numbers, runner_for, exact) if len(numbers) else ():
                if held is not None:
                    yield held
                piece = {top: values[these] for top, values in arrays.items()}
                if exact:
                    piece = {top: np.stack(x["row"].tolist()) if x.dtype == RAGGED else x for top, x in piece.items()}
                held = Chunk(
                    ragged.padded(piece, room), room, done + np.arange(len(numbers))[these], numbers[these], column
                )
                skipped -= held.rows
            done += len(numbers)
        if held is None:
            raise DataError(
                f"All {len(self):,} rows of {self.name} are bad: each has a missing or infinite value, or a size "
                "that the net cannot take."
            )
        yield replace(held, skipped=skipped)

    def _grouped(
        self, arrays: Arrays, numbers: np.ndarray, runner_for: Any, exact: bool
    ) -> Iterator[tuple[Any, dict[str, Shape]]]:
        """An index of the rows of each chunk, and the shapes at which they run."""
        if not ragged.varies(shapes := self.shapes):
            height = runner_for(shapes).chunk_rows
            yield from ((slice(start, start + height), shapes) for start in range(0, len(numbers), height))
            return
        feeds, sizes = ragged.size_feeds(arrays, self._unencoded_shapes), self._sizes(arrays)
        order = ragged.longest_first(arrays, self._unencoded_shapes)
        table = np.stack(list(feeds.values()), axis=1)[order]
        groups = defaultdict(list)
        for index, key in zip(order, (table if exact else ragged.room_for(table, shapes)).tolist(), strict=True):
            groups[tuple(key)].append(index)
        for key, members in groups.items():
            new = {name: size if exact else varying(name, size) for name, size in zip(feeds, key, strict=True)}
            these, room = np.array(members), ragged.resized(shapes, lambda size: new[ragged.name_of(size)])  # noqa: B023
            try:
                runner = runner_for(room)
                bad = self._unfit({top: each[these] for top, each in sizes.items()}, numbers[these], runner.conditions)
            except DataError as error:
                place = self._where(next(iter(sizes)), numbers)(these[0])
                bad = Bad(np.ones(len(these), bool), f"{place}: {str(error).rstrip('.')}")
            if bad and not self.skip_bad_rows:
                raise bad.error()
            these = these[~bad.mask] if bad else these
            if len(these):
                yield from ((piece, room) for piece in selection.pieces(these, runner.chunk_rows))

    def spread_of(self, top: str) -> np.ndarray | None:
        """Prepared rows from a few places, if they may have more digits than float32 has. For `precision`."""
        dataset = self.only([top])
        if self.format_1 or top in self.labels or top in self.tokens or not self.columns[top].exceeds_float32:
            return None
        if self.transform is None:
            dataset = dataset.changed(columns={top: self.columns[top].widened()})
        dataset = dataset.changed(selected=precision.sample_rows(self.selected, dataset.row_values), skip_bad_rows=True)
        found = [
            ragged.stacked(arrays[top], self._free(top))
            for arrays, numbers, _ in dataset.current().in_order()
            if len(numbers)
        ]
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

    def _free(self, top: str) -> tuple[int, ...]:
        return ragged.free_axes(self._unencoded_shapes[top])

    def _feed_type(self, top: str) -> type:
        return np.int32 if top in self.tokens else np.float32

    def _positions(self, top: str, values: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, Where]:
        """Rows of one shape: these, or if they differ in size, one for each of their positions."""
        if free := self._free(top):
            ends, where = np.cumsum(ragged.sizes_of(values)[:, free].prod(axis=1)), self._where(top, numbers)
            return ragged.stacked(values, free), lambda index: where(int(np.searchsorted(ends, index, side="right")))
        return values, self._where(top, numbers)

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
                yield self._positions(top, arrays[top], numbers)

    def _check_labels(self, top: str, labels: Labels) -> tuple[Labels, np.ndarray]:
        counts, stored = np.zeros(labels.n_classes), self._shape_of(top)
        if self._free(top):  # the scores may have other symbols or capacities
            labels = replace(labels, positions=stored[labels.soft and stored[0] == labels.n_classes :])
        as_shares = labels.holds_shares(stored, self.columns[top].parts[0].name)
        for values, where in self._scan(top):
            if as_shares:
                shares = _by_position(labels).shares(values, where)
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


def _by_position(labels: Labels) -> Labels:
    """For `stacked` rows."""
    if not ragged.free_axes(labels.positions):
        return labels
    return replace(labels, positions=tuple(1 if isinstance(size, Size) else size for size in labels.positions))


def _for_labels(column: Column, labels: Labels) -> Column:
    """So that different labels stay different, and only those that are missing count as missing."""
    if column.is_decoded:
        column = column.converted(kept_fill=labels.ignore)
    if column.dtype == TEXT and "" not in (labels.ignore, *(labels.classes or ())):
        column = column.converted(blank_is_missing=True)
    return column.widened() if labels.need_precision else column
