"""The element-wise work of a kernel, written out for one vector at a time."""

from collections.abc import Mapping, Sequence
from math import prod

from minidl.backends.cpu import pooling
from minidl.backends.cpu.buffers import Buffer, Site, inside
from minidl.backends.cpu.code import Code, Vector
from minidl.backends.cpu.functions import FUNCTIONS
from minidl.backends.cpu.index import ZERO, Index
from minidl.graph import ROWS, Blob, hashing, primitives as p
from minidl.graph.fusion import Kernel

Known = dict[tuple[Blob, Site], Vector]


class Elements:
    def __init__(self, code: Code, kernel: Kernel, buffers: Mapping[Blob, Buffer]) -> None:
        self.code = code
        self.kernel = kernel
        self.buffers = buffers
        self._reads = set(kernel.reads)

    def finish(self, site: Site, anchor: Vector | None = None) -> None:
        """Compute the kernel's results at a site, given its anchor's value there, and store them."""
        known: Known = {(self.kernel.results[0], site): anchor} if anchor else {}
        values = {blob: self.value(blob, site, known) for blob in self.kernel.results}
        for blob in self.kernel.writes:  # only now, because an update overwrites what the others read
            self.buffers[blob].store(site, values[blob])

    def value(self, blob: Blob, site: Site, known: Known) -> Vector:
        if (blob, site) not in known:
            stored = blob in self._reads
            known[blob, site] = self.buffers[blob].load(site) if stored else self._compute(blob, site, known)
        return known[blob, site]

    def _compute(self, blob: Blob, site: Site, known: Known) -> Vector:
        code, position = self.code, site.position
        match blob.primitive, blob.inputs:
            case p.Constant(_, value), _:
                return code.number(value)
            case p.Uniform(shape, key), _:
                row = position[0] + Index.of("%first_row") if blob.has_rows else ZERO
                counters = map(code.by_lane, [Index.of("%iteration"), row, _within_row(position, shape)])
                return hashing.uniform_bits(key, *counters).floats("sitofp") * 2**-hashing.UNIFORM_BITS
            case p.Map(function), inputs:
                return FUNCTIONS[function](*(self.value(x, broadcast(site, x, blob), known) for x in inputs))
            case p.Rearrange(_, axes), (x,):
                moved = tuple(position[axes.index(axis)] if axis in axes else ZERO for axis in range(x.ndim))
                return self.value(x, site.at(moved), known)
            case p.Reshape(shape) as reshape, (x,):
                runs = [
                    (old, _within_row([position[axis] for axis in new], [shape[axis] for axis in new]))
                    for old, new in reshape.groups(x.shape)
                ]
                return self.buffers[x].load_merged([([0], position[0]), *runs] if blob.has_rows else runs, site)
            case p.Shift(shape, start, step), (x,):
                moved = tuple(index * by + first for index, first, by in zip(position, start, step, strict=True))
                guards = [
                    (moved[axis], size)
                    for axis, size in enumerate(x.shape)
                    if size != ROWS
                    and not all(0 <= start[axis] + step[axis] * end < size for end in (0, shape[axis] - 1))
                ]
                source = site.at(moved, *guards)
                return code.select(inside(code, source), self.value(x, source, known), 0)
            case p.Winner(window), (x, pooled):
                return pooling.winner(self.buffers[x], self.value(pooled, site, known), window, site)
        raise NotImplementedError(blob)


def broadcast(site: Site, x: Blob, result: Blob) -> Site:
    """The site in `x` that goes with `site` in `result`."""
    if x.shape == result.shape:
        return site
    return site.at(tuple(ZERO if size == 1 else index for size, index in zip(x.shape, site.position, strict=False)))


def _within_row(position: Sequence[Index], shape: Sequence[int]) -> Index:
    """The element's number in C order."""
    return sum((index * prod(shape[axis + 1 :]) for axis, index in enumerate(position) if shape[axis] != ROWS), ZERO)
