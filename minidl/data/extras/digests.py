"""Digests of all training rows, by the sampler's blocks, so that a snapshot can tell whether any row has changed.

They are of the values, however those are stored. Bad rows are left out and listed: they touch no weight, so
correcting one makes no other experiment.
"""

import base64
import contextlib
import itertools
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from functools import cached_property
from typing import Any

import numpy as np

from minidl.data import checks, ragged, selection
from minidl.data.dataset import Dataset
from minidl.data.ragged import Arrays
from minidl.data.sampler import STRATA, Sampler
from minidl.data.storage.column import READ_VALUES, TASK_VALUES
from minidl.data.storage.parts import TEXT, assign, cast, rows_within
from minidl.data.threads import in_parallel
from minidl.errors import DataError

WHOLE_BYTES = 2**32  # of more than this, only the rows that training has read are digested


class Digests:
    """`values` has a digest for each block and top, or 0 if the block is yet to be read. `bad` has masks by block."""

    def __init__(self, dataset: Dataset, sampler: Sampler) -> None:
        self.dataset, self.sampler, self.rows = dataset, sampler, sampler.arranged(dataset.selected)
        self.values = np.zeros((len(sampler.edges) - 1, len(dataset.columns)), "<u8")
        self.bad: dict[int, str] = {}
        self._spoilt: list[int] = []
        self._lock = threading.RLock()  # a stream's threads add to all three

    @property
    def in_memory(self) -> bool:
        return all(column.in_memory() is not None for column in self.dataset.columns.values())

    def lacks(self, blocks: Sequence[int]) -> bool:
        """Whether training should `add` some of these as it reads them."""
        return not self.in_memory and not self.values[blocks].all()

    def add(self, blocks: Sequence[int], held: Arrays, stop: threading.Event | None = None) -> None:
        """Digest those of the blocks that are new. `held` has all their rows, of the tops that were read already."""

        def add(place: tuple[int, slice]) -> None:
            rows = self._read(*place, held, stop)
            with self._lock if self.dataset.transform else contextlib.nullcontext():  # see `leave_out`
                self._add(place[0], *rows)

        columns, places = self.dataset.columns.values(), self._places(blocks, self.values[blocks].min(axis=1) == 0)
        is_worth_it = self.sampler.block_rows * sum(column.size for column in columns) >= TASK_VALUES // 4
        in_parallel(add, places, most=8 * (is_worth_it and self.dataset.is_thread_safe and not self.dataset.transform))

    def leave_out(self, blocks: Sequence[int], numbers: np.ndarray) -> None:
        """Count these rows of these blocks as bad. Only training finds the rows that a transform makes NaN of."""
        self._spoilt += numbers.tolist()
        has_one = [np.isin(selection.pick(self.rows, self.sampler.members([each])), numbers).any() for each in blocks]
        for block, these in self._places(blocks, np.array(has_one)):
            with self._lock:
                self._add(block, *self._read(block, these, {}))

    def record(self, hurry: bool) -> dict[str, Any]:
        """As JSON. Unless the files are huge, or there is no time, the blocks that training has not read are added."""
        columns = self.dataset.columns.values()
        size = len(self.dataset) * sum(column.size * column.compact_dtype.itemsize for column in columns)
        if self.in_memory or (size <= WHOLE_BYTES and not hurry):
            for blocks in self._groups(self.values.min(axis=1) == 0):
                with contextlib.suppress(DataError):  # what cannot be read has touched no weight
                    self.add(blocks, self._inflated(blocks))
        with self._lock:
            values, bad = _packed(self.values), {str(block): mask for block, mask in self.bad.items()}
        return {"digests": values, "bad rows": bad, "files": None if self.in_memory else self._identity}

    def differences(self, stored: Mapping[str, Any]) -> list[str]:
        """Compare the blocks that a `record` of as many rows and tops knows. Unchanged files are not read."""
        theirs = _unpacked(stored["digests"], "<u8").reshape(self.values.shape)
        their_bad = {int(block): mask for block, mask in stored["bad rows"].items()}
        known = theirs.min(axis=1) > 0
        if not self.in_memory and stored["files"] is not None and stored["files"] == self._identity:
            self.bad |= their_bad
            self.values[known] = theirs[known]
            return []
        as_ours = [self.bad.get(block) == their_bad.get(block) for block in range(len(known))]
        unsure = known & ~((self.values == theirs).all(axis=1) & as_ours)
        for blocks in self._groups(unsure):
            held = self._inflated(blocks)
            for block, these in self._places(blocks, unsure[blocks]):
                numbers, raw = self._read(block, these, held)
                ours = self._add(block, numbers, raw)
                if self.bad.get(block) != (mask := their_bad.get(block)):
                    ours = _digests(raw, None if mask is None else _unpacked(mask, "?"))
                if changed := [top for top, a, b in zip(raw, ours, theirs[block].tolist(), strict=True) if a != b]:
                    where = self.dataset.columns[changed[0]].where(numbers[0])
                    return [
                        f"values of {' and '.join(changed)} differ, first within {len(numbers):,} rows from {where}"
                    ]
        return []

    def _add(self, block: int, numbers: np.ndarray, raw: Arrays) -> list[int]:
        dataset = self.dataset
        if dataset.cut:  # a row with a gap has good patches too, so it is left out only where it stops training
            gaps = np.any([raw[top] == 0 for top in dataset.cut], axis=0)
            rest = None if dataset.transform else checks.bad_rows(raw, dataset.missing)
            bad = rest if not gaps.any() else gaps if rest is None else gaps | rest
        else:
            bad = dataset.bad_rows(raw, numbers)
        if self._spoilt and (spoilt := np.isin(numbers, self._spoilt)).any():
            bad = spoilt if bad is None else spoilt | bad
        found = _digests(raw, bad)
        with self._lock:
            self.values[block] = np.array(found, np.uint64)
            self.bad |= {} if bad is None else {block: _packed(bad)}
        return found

    def _places(self, blocks: Sequence[int], wanted: np.ndarray) -> list[tuple[int, slice]]:
        """Each wanted block, and where its rows lie among those of all `blocks`."""
        ends = np.cumsum(np.diff(self.sampler.edges)[blocks]).tolist()
        return list(itertools.compress(zip(blocks, map(slice, [0, *ends], ends), strict=True), wanted))

    def _read(
        self, block: int, these: slice, held: Arrays, stop: threading.Event | None = None
    ) -> tuple[np.ndarray, Arrays]:
        """The numbers and values of a block's rows. Of a top that is cut to patches, each row is just a digest."""
        rows = self.rows[slice(*self.sampler.edges[block : block + 2].tolist())]
        numbers, raw = selection.spelled_out(rows), {}
        if stop is not None and stop.is_set():
            raise CancelledError
        for top, column in self.dataset.columns.items():
            if top in self.dataset.cut:
                raw[top] = np.array([self._row_digest(top, row, stop) for row in numbers.tolist()], np.int64)
            else:
                values = held[top][these] if top in held else column.view(rows)
                raw[top] = values if column.free else values.astype(column.dtype, order="C", copy=False)
        return numbers, raw

    def _row_digest(self, top: str, row: int, stop: threading.Event | None) -> int:
        """0 for a row that would stop training."""
        import xxhash

        dataset, column = self.dataset, self.dataset.columns[top]
        assert dataset.patches is not None
        axes, may_stop = dataset.patches.axes[top], not (dataset.skip_bad_rows or dataset.transform or column.is_whole)
        digest = xxhash.xxh3_64(column.sizes_of(np.array([row])).data)
        for slab in column.slabs(row, axes):
            if stop is not None and stop.is_set():
                raise CancelledError
            if may_stop and checks.missing(slab, top in dataset.missing).any():
                return 0
            values = np.ascontiguousarray(cast(np.moveaxis(slab, axes, range(len(axes))), column.dtype))
            digest.update(
                "".join(f"{text}\0" for text in values.flat).encode() if values.dtype == TEXT else values.data
            )
        return digest.intdigest() >> 1 or 1

    def _groups(self, wanted: np.ndarray) -> Iterator[list[int]]:
        """The wanted blocks, some neighbours at a time, so that no compressed chunk is inflated for each of them."""
        size = STRATA if self.sampler.fits_in_memory else 1
        return (blocks.tolist() for blocks in selection.pieces(np.flatnonzero(wanted), size))

    def _inflated(self, blocks: list[int]) -> Arrays:
        """The rows of the tops that are stored in chunks."""
        chunked = {
            top: c for top, c in self.dataset.columns.items() if c.chunk_rows > 1 and top not in self.dataset.cut
        }
        if not chunked:
            return {}
        numbers = selection.pick(self.rows, self.sampler.members(blocks))
        return {top: column.take(numbers, column.empty(len(numbers), compact=True)) for top, column in chunked.items()}

    @cached_property
    def _identity(self) -> str | None:
        """Equal only for the same unchanged files, read in the same way, beside the same arrays."""
        found: list[object] = [self.dataset.transform is None, *sorted(self.dataset.missing)]
        for column in self.dataset.columns.values():
            found += [column.conversion, column.names, *([] if column.sizes is None else [_hash(column.sizes)])]
            if all(part.identity for part in column.stored):
                found += [(part.identity, part.reverse) for part in column.stored]
            elif column.in_memory() is not None:  # such as the labels of a memory map
                pieces = selection.pieces(self.rows, rows_within(READ_VALUES, column.size))
                found += [_digest(column.take(numbers)) for numbers in pieces]
            else:
                return None
        return f"{_hash(repr(found).encode()):016x}"


def _digests(raw: Arrays, bad: np.ndarray | None) -> list[int]:
    return [_digest(values if bad is None else values[~bad]) or 1 for values in raw.values()]


def _digest(values: np.ndarray) -> int:
    """Of the values as float32, and of what that drops, if they came with more digits."""
    if values.dtype == ragged.RAGGED:
        return _hash(ragged.sizes_of(values), seed=_digest(ragged.flat(values)))
    if values.dtype == TEXT:
        return _hash(repr(values.ravel().tolist()).encode(errors="backslashreplace"))
    if values.dtype == np.float32:
        return _hash(values)
    assign(rounded := np.empty(values.shape, np.float32), values)
    with np.errstate(invalid="ignore"):
        rest = values - rounded.astype(values.dtype)
    if not rest.any():
        return _hash(rounded)
    rest = np.nan_to_num(rest.view(np.int64) if rest.dtype == np.uint64 else rest).astype(float)
    return _hash(rest, seed=_hash(rounded)) if rest.any() else _hash(rounded)


def _hash(data: Any, seed: int = 0) -> int:
    import xxhash

    return xxhash.xxh3_64_intdigest(data, seed)


def _packed(array: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(array.tobytes())).decode()


def _unpacked(text: str, dtype: str) -> np.ndarray:
    try:
        return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype)
    except zlib.error as error:
        raise ValueError("its digests of the training data cannot be read") from error
