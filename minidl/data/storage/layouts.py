"""Reading an HDF5 dataset's bytes from its file without HDF5, whose one lock would let only one core work."""

import array
import itertools
import math
import zlib
from typing import IO, NamedTuple

import h5py
import numpy as np

from minidl import system
from minidl.data.storage.parts import Box, assign
from minidl.data.threads import in_parallel
from minidl.graph.shapes import ceil_div

PAGE_BYTES = 4096  # a gap up to this size is read over, since the system reads whole pages anyway
MOST_SPAN_BYTES = 2**20  # of one read that has gaps
LEAST_CHUNK_BYTES = 2**13  # smaller chunks are left to HDF5, which spends less time on each
SHARED_BYTES = 2**19  # inflating less is not worth a thread


class Contiguous(NamedTuple):
    """An array in C order, from the byte `offset` on."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def read(self, file: IO[bytes], box: Box, out: np.ndarray) -> None:
        strides = [self.dtype.itemsize * math.prod(self.shape[axis + 1 :]) for axis in range(out.ndim)]
        outer, span = out.ndim, self.dtype.itemsize  # each read takes `span` bytes, for the axes from `outer` on
        while outer and (out.shape[outer - 1] == 1 or strides[outer - 1] - span <= PAGE_BYTES):
            outer -= 1
            span += (out.shape[outer] - 1) * strides[outer]
        offsets = [self.offset + sum(each.start * stride for each, stride in zip(box, strides, strict=True))]
        for size, stride in zip(out.shape[:outer], strides, strict=False):
            offsets = [offset + index * stride for offset in offsets for index in range(size)]
        if span * len(offsets) == out.size * self.dtype.itemsize:
            self.read_spans(file, offsets, out)
        elif span > MOST_SPAN_BYTES and out.size:  # as for one row of a transposed matrix, which spans the file
            axis = next(axis for axis in range(outer, out.ndim) if out.shape[axis] > 1)
            start = box[axis].start
            for half in np.array_split(out, 2, axis):
                self.read(file, (*box[:axis], slice(start, start := start + half.shape[axis]), *box[axis + 1 :]), half)
        elif out.size:
            room = np.empty(span, np.uint8)
            values = np.ndarray(out.shape[outer:], self.dtype, room, strides=strides[outer:])
            for index, offset in zip(itertools.product(*map(range, out.shape[:outer])), offsets, strict=True):
                _fill(file, room.data, offset)
                assign(out[index], values)

    def read_spans(self, file: IO[bytes], offsets: list[int], out: np.ndarray) -> None:
        """An equal part of `out` from each offset."""
        stored = out if out.dtype == self.dtype and out.flags.c_contiguous else np.empty(out.shape, self.dtype)
        room, span = stored.reshape(-1).view(np.uint8).data, stored.nbytes // max(1, len(offsets))
        for index, offset in enumerate(offsets):
            _fill(file, room[index * span : (index + 1) * span], offset)
        if stored is not out:
            assign(out, stored)


class Chunked(NamedTuple):
    """Chunks of `shape`. `table` has the offset and the stored size of each, by its place in the grid."""

    table: np.ndarray
    shape: tuple[int, ...]
    dtype: np.dtype
    shuffled: bool
    deflated: bool

    def read(self, file: IO[bytes], box: Box, out: np.ndarray) -> None:
        size = math.prod(self.shape) * self.dtype.itemsize

        def overlaps(wanted: slice, step: int) -> list[tuple[int, slice, slice]]:
            """Along one axis: each chunk's index, and the range that is wanted, within it and within `out`."""
            edges = [wanted.start, *range(wanted.start // step * step + step, wanted.stop, step), wanted.stop]
            return [
                (a // step, slice(a % step, a % step + b - a), slice(a - wanted.start, b - wanted.start))
                for a, b in itertools.pairwise(edges)
            ]

        def read_chunk(along_axes: tuple[tuple[int, slice, slice], ...]) -> None:
            place, inside, target = zip(*along_axes, strict=True)
            offset, stored_size = self.table[place].tolist()
            if not self.deflated:
                return Contiguous(offset, self.shape, self.dtype).read(file, inside, out[target])
            _fill(file, (stored := np.empty(stored_size, np.uint8)).data, offset)
            values = np.frombuffer(zlib.decompress(stored.data, bufsize=size), np.uint8)
            if self.shuffled:  # the first bytes of all values come first
                values = np.stack(list(values.reshape(self.dtype.itemsize, -1)), axis=1)
            return assign(out[target], values.view(self.dtype).reshape(self.shape)[inside])

        chunks = list(itertools.product(*map(overlaps, box, self.shape))) if out.size else []
        in_parallel(read_chunk, chunks, most=len(chunks) * size // SHARED_BYTES)


Layout = Contiguous | Chunked


def layout_of(item: h5py.h5d.DatasetID) -> Layout | None:
    """None if only HDF5 can read it: for another filter than gzip, a type that NumPy lacks, or missing chunks."""
    try:
        shape, dtype = item.shape, item.dtype
    except TypeError:  # such as 24-bit samples
        return None
    if not shape or dtype.kind not in "biuf" or item.get_type() != h5py.h5t.py_create(dtype):
        return None
    if (offset := item.get_offset()) is not None:
        return Contiguous(offset, shape, dtype) if item.get_storage_size() else None
    if (creation := item.get_create_plist()).get_layout() != h5py.h5d.CHUNKED:
        return None
    chunk, filters = creation.get_chunk(), [creation.get_filter(n)[0] for n in range(creation.get_nfilters())]
    size, deflate, shuffle = math.prod(chunk) * dtype.itemsize, h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE
    if filters not in ([], [deflate], [shuffle, deflate]) or size < LEAST_CHUNK_BYTES:
        return None
    if h5py.version.hdf5_version_tuple < (2,) and h5py.h5i.get_file_id(item).get_create_plist().get_userblock():
        return None  # older versions may leave the user block out of a chunk's offset
    grid = tuple(map(ceil_div, shape, chunk))
    if not 0 < math.prod(grid) == item.get_num_chunks():
        return None
    found = array.array("q")  # a large file has millions of chunks
    item.chunk_iter(lambda each: found.extend((*each.chunk_offset, each.byte_offset, each.size, each.filter_mask)))
    *corners, offsets, sizes, skipped_filters = np.reshape(found, (-1, len(shape) + 3)).T
    if skipped_filters.any() or (filters and (sizes == size).any()):  # chunks at the edge may be left unfiltered
        return None
    table = np.zeros((*grid, 2), np.int64)
    table[tuple(map(np.floor_divide, corners, chunk))] = np.stack([offsets, sizes], axis=1)
    return Chunked(table, chunk, dtype, shuffle in filters, deflate in filters)


def _fill(file: IO[bytes], room: memoryview, offset: int) -> None:
    while room:
        if not (count := system.read_at(file, room, offset)):
            raise OSError(f"it has been cut short before byte {offset:,}")
        room, offset = room[count:], offset + count
