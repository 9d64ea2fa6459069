"""The element-wise work of a kernel, written out for one vector at a time."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from minidl.backends.cpu import pooling
from minidl.backends.cpu.buffers import Buffer, Site, inside
from minidl.backends.cpu.code import Code, Vector
from minidl.backends.cpu.functions import FUNCTIONS, constant
from minidl.graph import Blob, access, hashing, primitives as p
from minidl.graph.fusion import Kernel
from minidl.graph.index import ZERO, Index, offset
from minidl.graph.sizes import Extent

Known = dict[tuple[Blob, Site], Vector]


class Elements:
    """`time` is that of the scan in whose body the kernel lies."""

    def __init__(self, code: Code, kernel: Kernel, buffers: Mapping[Blob, Buffer], time: Index = ZERO) -> None:
        self.code = code
        self.kernel = kernel
        self.buffers = buffers
        self._time = time
        self._reads = set(kernel.reads)

    def finish(self, site: Site, first: Vector | None = None) -> None:
        """Compute the kernel's results at a site, given the first one's value there, and store them."""
        known: Known = {(self.kernel.results[0], site): first} if first else {}
        values = {blob: self.value(blob, site, known) for blob in self.kernel.results}
        for blob in self.kernel.writes:  # only now, because an update overwrites what the others read
            self.buffers[blob].store(self.stored_at(blob, site), values[blob])
            if isinstance(blob.primitive, p.Stack):
                self._prefetch_next(blob, self.stored_at(blob, site), blob.primitive.scan)

    def _prefetch_next(self, sequence: Blob, site: Site, scan: p.Scan) -> None:
        """A scan walks along more sequences at once than the processor's own prefetcher follows."""
        following = site.position[-1] + (-1 if scan.reverse else 1)
        self.buffers[sequence].prefetch(site.at((*site.position[:-1], following)))

    def row_end(self, size: Extent, row: Index) -> Index:
        """How many positions of an axis this row needs."""
        true_size = self.buffers[size.sizes].load(Site((row,))).first_integer()
        return self.code.divide(true_size + (size.per - 1), size.per)[0] * size.times

    @contextmanager
    def unless_padding(self, row: Index, starts: Iterable[tuple[Index, int]], sites: list[Site]) -> Iterator[None]:
        """Skips and fills a block that starts past its row's end on some axis. `starts` has the axes' sizes too."""
        code = self.code
        tests = [code.test(at, "slt", self.row_end(size, row)) for at, size in starts if isinstance(size, Extent)]
        if live := code.all(tests):
            with code.when(code.value(f"xor i1 {live}, true")):
                for guarded in sites:
                    with self.if_inside(guarded) as site:
                        for blob in self.kernel.writes:
                            if (fill := padding_fill(blob)) is not None:
                                self.buffers[blob].store(self.stored_at(blob, site), constant(code, fill, blob.dtype))
        with code.when(live):
            yield

    @contextmanager
    def if_inside(self, site: Site) -> Iterator[Site]:
        """Runs only if the site passes its guards, which must not depend on the lane."""
        with self.code.when(self.code.all([self.code.test(index, "ult", size) for index, size in site.guards])):
            yield site._replace(guards=())

    def stored_at(self, result: Blob, site: Site) -> Site:
        return site.at((*site.position, self._time)) if isinstance(result.primitive, p.Stack) else site

    def value(self, blob: Blob, site: Site, known: Known) -> Vector:
        if (blob, site) not in known:
            stored = blob in self._reads
            known[blob, site] = self.buffers[blob].load(site) if stored else self._compute(blob, site, known)
        return known[blob, site]

    def _compute(self, blob: Blob, site: Site, known: Known) -> Vector:
        code, position = self.code, site.position
        match blob.primitive, blob.inputs:
            case p.Constant(_, value), _:
                return constant(code, value, blob.dtype)
            case p.Uniform(shape, key), _:
                row = position[0] + code.first_row if blob.has_rows else ZERO
                element = offset(position[blob.has_rows :], shape[blob.has_rows :])
                counters = map(code.by_lane, [Index.of("%iteration"), row, element])
                return hashing.uniform_bits(key, *counters).floats("sitofp") * 2**-hashing.UNIFORM_BITS
            case p.Map(function), inputs:
                sites = (
                    site if x.shape == blob.shape else site.at(access.broadcast(position, x.shape)) for x in inputs
                )
                values = (self.value(x, at, known) for x, at in zip(inputs, sites, strict=True))
                return FUNCTIONS[inputs[-1].dtype][function](*values)
            case p.Reshape(shape), (x,):
                return self.buffers[x].load_merged(access.reshaped(x.shape, shape, position), site)
            case p.View() as view, (x,):
                moved, guards = access.viewed(view, x.shape, position, self._time)
                source = site.at(moved, *guards)
                found = self.value(x, source, known)
                if isinstance(view, p.Current) and x in self._reads:
                    self._prefetch_next(x, source, view.scan)
                return code.select(inside(code, source), found, 0) if guards else found
            case p.Argmax(window), (x, pooled):
                return pooling.argmax(self.buffers[x], self.value(pooled, site, known), window, site)
            case p.Carry() | p.Final() | p.Stack(), (x, *_):
                return self.value(x, site, known)
        raise NotImplementedError(blob)


def padding_fill(blob: Blob) -> float | None:
    """What a skipped block of a result must hold; None if nothing reads it.

    A window reads a mask's padding. It also reads that of a mask's copy, of its Winograd transform and of their
    product, where the true value is 0. Other maps are read only through a mask.
    """
    while blob.primitive == p.Map("copy"):
        blob = blob.inputs[0]
    if blob.primitive == p.Map("mask"):
        return vars(blob.inputs[2].primitive)["value"]
    return None if isinstance(blob.primitive, p.Map) else 0
