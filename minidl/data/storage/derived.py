"""Parts whose rows are computed from those of another: decoded, picked by name, or cut to their true sizes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from minidl.data import ragged
from minidl.data.storage.netcdf import Coding
from minidl.data.storage.parts import TEXT, Box, Part, Read, assign, extent, whole


class DerivedPart(Part):
    """`derive(values, start)` gives the rows, from those of `source`; and a box of them, from the same box."""

    whole_axes = 0  # the first axes of a row, along which `derive` moves values, and so needs them all

    def __init__(
        self, source: Part, shape: tuple[int, ...], dtype: np.dtype, derive: Callable[[np.ndarray, int], np.ndarray]
    ) -> None:
        super().__init__(source.name, shape, dtype)
        self.source, self._derive, self.chunks = source, derive, (source.chunk_rows,)
        self.is_direct, self.is_compressed = source.is_direct, source.is_compressed
        self.sizes = None if source.padded else source.sizes

    @contextmanager
    def reader(self) -> Iterator[Read]:
        def read(start: int, out: np.ndarray, box: Box = ()) -> None:
            if not box:
                read_source(start, values := self.source.empty(len(out)))
                values = self._derive(values, start)
            else:
                wide = whole(self.source.shape[1:])[: self.whole_axes] + box[self.whole_axes :]
                stored = self.source.dtype if self.source.dtype.kind in "biuf" else TEXT
                read_source(start, values := np.empty((1, *extent(wide)), stored), wide)
                values = self._derive(values, start)
                if axes := self.whole_axes:
                    values = values.reshape(self.shape[1:][:axes] + extent(box[axes:]))[box[:axes]]
            assign(out, values if values.dtype == ragged.RAGGED else values.reshape(out.shape))

        with self.source.reader() as read_source:
            yield read


def decoded(source: Part, codings: Sequence[Coding | None]) -> Part:
    """With one coding for all rows, or one for each if they have their own sizes."""

    def decode(values: np.ndarray, start: int) -> np.ndarray:
        if source.sizes is None or len(codings) < source.shape[0]:
            return codings[0].decode(values) if codings[0] else values
        pairs = zip(ragged.rows_of(values), codings[start : start + len(values)], strict=True)
        return ragged.of(coding.decode(row) if coding else row for row, coding in pairs)

    dtype = np.result_type(*{coding.dtype if coding else source.dtype for coding in codings})
    return DerivedPart(source, source.shape, dtype, decode)


def picked(source: Part, count: int, places: list[int]) -> Part:
    """Only these of its `count` named entries, in this order."""
    rows, *row = source.shape
    if len(places) != count:
        row = [len(places), *row[1:]] if count == row[0] else [len(places)]
    part = DerivedPart(source, (rows, *row), source.dtype, lambda x, _: x.reshape(len(x), count, -1)[:, places])
    part.whole_axes = 1 if count == source.shape[1] else len(source.shape) - 1
    return part


class CutPart(DerivedPart):
    """The rows of `source` without their padding, which goes no further than this."""

    def __init__(self, source: Part, sizes: np.ndarray) -> None:
        super().__init__(source, source.shape, source.dtype, lambda x, start: ragged.copied(self._cut(x, start)))
        self.true_sizes = sizes

    def in_memory(self) -> np.ndarray | None:
        return self._views

    @cached_property
    def _views(self) -> np.ndarray | None:
        return None if (array := self.source.in_memory()) is None else self._cut(array, 0)

    def _cut(self, values: np.ndarray, start: int) -> np.ndarray:
        sizes = self.true_sizes[start : start + len(values)].tolist()
        return ragged.of(row[*map(slice, size)] for row, size in zip(ragged.rows_of(values), sizes, strict=True))
