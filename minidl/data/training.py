"""A dataset as one run trains on it: streams of batches, and what tells whether it is still the same data."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from minidl.data import ragged, selection
from minidl.data.batches import Batches
from minidl.data.dataset import Dataset
from minidl.data.extras import format_1, precision
from minidl.data.extras.dealing import DealtStream, Peers
from minidl.data.extras.digests import Digests
from minidl.data.extras.foreground import Foreground
from minidl.data.ragged import Arrays
from minidl.data.sampler import STRATA, Sampler
from minidl.data.storage import holes
from minidl.data.stream import Stream
from minidl.errors import DataError
from minidl.graph.shapes import Shape, row_size
from minidl.system import default_threads

SAMPLE_ROWS = 64
SAMPLE_VALUES = 2**22
SMALL_ROW = 2**16  # values; a patch of a larger one is as quick from a plain file as from memory


class TrainingData:
    """It reads the files as they were at the last `refresh`; a later change is a `DataError`.

    With `digest`, streams digest the rows of large files as they read them, so that `fingerprint` need not.
    """

    def __init__(self, dataset: Dataset, digest: bool = True) -> None:
        self.dataset = self._fed = dataset.current().precise()  # the second has the offsets
        self._digest, self._digests = digest, Digests(self.dataset, self._sampler(0))
        self._foreground = self._centres()
        self._unsampled: set[int] = set()  # the rows of the sample that are or were bad
        self._checked = False

    def refresh(self, offsets: Mapping[str, np.ndarray], tops: Iterable[str]) -> None:
        """Take up changed files, and refuse what no net should train on. `tops` are those that the net is fed."""
        before, self.dataset = self.dataset, self.dataset.changed().current()
        same = self.dataset.columns == before.columns
        if not (same and all(part.identity for column in before.columns.values() for part in column.stored)):
            self._digests, self._foreground = Digests(self.dataset, self._digests.sampler), self._centres()
        self._checked &= same and offsets.keys() == self._fed.offsets.keys()
        self._fed = (self._fed if self._checked else self.dataset).shifted(offsets)
        if not (self._checked or self.dataset.format_1):
            if not self.dataset.rows_given:
                holes.refuse_blank_ends(self.dataset.columns)
            for top in tops:
                if top in self.dataset.shapes:
                    self._refuse_imprecise(top, is_centred=top in offsets)
        self._checked = True

    def stream(
        self,
        seed: int,
        iteration: int = 0,
        part: slice | None = None,
        values: int = 2**19,
        usual: ragged.Shapes | None = None,
        threads: int | None = 1,
        peers: Peers | None = None,
    ) -> Stream:
        """Batches from `iteration` on; with `part`, only that slice of the rows of each. Close it.

        They are prepared about `values` values at a time. Those that fit the shapes `usual` are padded only to them.
        Training computes on `threads` of this machine's cores: 0 for a GPU, None for all.
        With `peers`, `part` is this one's.
        """
        self._hold()
        if self._foreground:
            self._foreground.read_files()
        digests, part, usual = self._digests if self._digest else None, part or slice(None), usual or self._fed.shapes
        batches = Batches(
            self._fed.changed(centres=self._foreground), self._sampler(seed), digests, part, values, usual
        )
        threads = self._cores if threads is None else threads
        if peers and peers.count > 1 and batches.are_whole:
            return DealtStream(batches, iteration, threads, peers)
        return Stream(batches, iteration, part, threads)

    def usual_shapes(self) -> dict[str, Shape] | None:
        """Shapes that nearly all batches fit, if a few rows are too large for the others to be padded to them."""
        shapes, rare, usual = self.dataset.shapes, 1 / (4 * self.dataset.batch_size), {}
        for top, table in self.dataset.stored_sizes().items():
            for axis, size in enumerate(np.quantile(table, 1 - rare, axis=0, method="lower")):
                usual[ragged.symbol_name(top, axis)] = 2 ** math.ceil(math.log2(max(64, size)))
        found = ragged.with_capacities(shapes, lambda n: min(n.capacity, usual.get(ragged.name_of(n), n.capacity)))
        return found if 4 * sum(map(row_size, found.values())) <= sum(map(row_size, shapes.values())) else None

    def sample(self, seed: int = 0) -> Arrays:
        """Up to 64 fixed good rows after `transform`, for comparisons within rounding. No offset is subtracted."""
        dataset, numbers = self.dataset.changed(skip_bad_rows=True), self._sample_rows()
        numbers = numbers[~np.isin(numbers, self._unsampled_rows())][
            : dataset.batch_size if dataset.transform else None
        ]
        prepared = list(dataset.changed(selected=numbers).in_order(seed))
        if spoilt := set(numbers.tolist()).difference(*(good.tolist() for _, good in prepared)):
            self._unsampled |= spoilt
            return self.sample(seed)
        found = [dataset.zeros(0)]
        found += [ragged.padded(dataset.encoded(arrays, good), dataset.shapes) for arrays, good in prepared]
        return {name: np.concatenate([each[name] for each in found]) for name in found[0]}

    def fingerprint(self, hurry: bool = False) -> dict[str, Any]:
        """JSON for `differences`, with no path and no row. In a `hurry`, nothing more is read from large files.

        It describes the rows before `transform`; compare `sample()` for what that does.
        """
        if not hurry:
            with contextlib.suppress(DataError):  # a run that ends since its files have changed is saved all the same
                self._unsampled_rows()
        record = {"values": self._digests.record(hurry), "unsampled": sorted(self._unsampled)}
        return self._outline() | record | {"format 1": self.dataset.format_1}

    def differences(self, stored: Mapping[str, Any]) -> list[str]:
        """How the data differs from that of a `fingerprint`, in whatever is not its paths, times, types or storage."""
        is_old = "values" not in stored
        ours = self._outline() | (format_1.digests(self.dataset, self._sample_rows(), stored) if is_old else {})
        keys = [key for key in {**stored, **ours} if is_old or key in ours or key.startswith(("shape of", "patch"))]
        found = [
            f"{key} {_shown(stored.get(key))} there, {_shown(ours.get(key))} here"
            for key in keys
            if stored.get(key) != ours.get(key)
        ]
        if found or is_old:
            return found
        self._hold()
        if not (found := self._digests.differences(stored["values"])):
            self._unsampled |= set(stored["unsampled"])
        return found

    @cached_property
    def _cores(self) -> int:
        return default_threads()

    def _centres(self) -> Foreground | None:
        data = self.dataset
        return data.patches.centres(data.columns, data.selected, data.labels, data.name) if data.patches else None

    def _sampler(self, seed: int) -> Sampler:
        return Sampler(len(self.dataset), self.dataset.row_values, seed, self.dataset.shuffle)

    def _hold(self) -> None:
        """Hold small files in memory, and unpack chunks that are more than half as tall as what is read at once."""
        dataset, sampler = self.dataset, self._digests.sampler
        at_once = sampler.block_rows * (1 if dataset.shuffle else STRATA) * max(1, dataset.source_rows // len(dataset))
        for top, column in dict.fromkeys([*dataset.columns.items(), *self._fed.columns.items()]):
            is_cheap = top in dataset.cut and all(part.is_direct for part in column.parts) and not column.is_compressed
            if not is_cheap or column.size < SMALL_ROW:
                column.keep()
            if not is_cheap and (top in dataset.cut or sampler.windows_per_epoch > 1):
                column.unpack(tallest=1 if top in dataset.cut else max(1, at_once // 2))

    def _sample_rows(self) -> np.ndarray:
        self._hold()  # or each row could cost a tall band of chunks
        columns = self.dataset.columns.values()
        count = min(SAMPLE_ROWS, max(2, SAMPLE_VALUES // sum(math.prod(each.shape) for each in columns)))
        return selection.spread(self.dataset.selected, count)

    def _unsampled_rows(self) -> list[int]:
        """A row stays out of the sample once it has been bad, so that correcting it changes nothing."""
        numbers = self._sample_rows()
        if (bad := self.dataset.bad_rows(self.dataset.read(numbers), numbers)) is not None:
            self._unsampled |= set(numbers[bad].tolist())
        return sorted(self._unsampled)

    def _refuse_imprecise(self, top: str, is_centred: bool) -> None:
        dataset, column = self.dataset, self.dataset.columns[top]
        if not (dataset.transform or top in (*dataset.labels, *dataset.cut)):
            precision.refuse_lost_digits(column, dataset.selected)
        if not is_centred and (sample := dataset.spread_of(top)) is not None:
            precision.refuse_lost_spread(column, sample, top)

    def _outline(self) -> dict[str, Any]:
        dataset = self.dataset
        shapes = {f"shape of {top}": c.outline if c.size > 1 else [] for top, c in dataset.columns.items()}
        patches = (
            {"patch": list(dataset.patches.size), "foreground": dataset.patches.foreground} if dataset.patches else {}
        )
        return {"row count": len(dataset), "rows": selection.describe(dataset.selected)} | shapes | patches


def _shown(value: Any) -> str:
    return repr(tuple(value) if isinstance(value, list) else value)
