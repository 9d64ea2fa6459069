"""A kernel together with all that shapes its machine code."""

import hashlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from math import prod

from minidl.backends.cpu.bands import Band, BandKernel, temporaries
from minidl.backends.cpu.buffers import Buffer
from minidl.backends.cpu.code import Code
from minidl.backends.cpu.elements import Elements, padding_fill
from minidl.backends.cpu.formats import Layouts
from minidl.backends.cpu.indexing import Scatter
from minidl.backends.cpu.ir import Counter
from minidl.backends.cpu.primitives import Product
from minidl.backends.cpu.processor import Processor
from minidl.backends.cpu.products import Products
from minidl.backends.cpu.sweeps import Sweep
from minidl.graph import Blob, primitives as p
from minidl.graph.fusion import Kernel, ScanKernel, operands
from minidl.graph.index import ZERO, Index
from minidl.graph.sizes import Extent

Writer = Products | Scatter | Sweep


class Routine:
    """`name` is a digest of the arithmetic and the layouts, so equal kernels of any net share their code.

    The code takes the buffers of `blobs`, and its work on a row is cut into `parts`. It is tuned for `rows` rows
    in a call, and works for any number. A scan is one routine, with its kernels in a loop, and so are bands.
    """

    def __init__(
        self, kernel: Kernel, layouts: Layouts, processor: Processor, rows: int, updates: Collection[Blob]
    ) -> None:
        self.kernel, self._layouts, self._processor, self._updates = kernel, layouts, processor, updates
        self.blobs = [*kernel.reads, *kernel.writes, *temporaries(kernel)]
        self._total = layouts.partial.get(kernel.results[0])
        self._carries: dict[Blob, Blob] = {}
        inner, loop = [kernel], None
        if isinstance(kernel, ScanKernel):
            self._carries, inner, loop = (
                kernel.carries,
                kernel.kernels,
                (kernel.scan, len(kernel.before), len(kernel.body)),
            )
        elif isinstance(kernel, BandKernel):
            inner, rows = kernel.body, 1
        self._writers = {each: self._writer(each, rows) for each in inner}
        self._bands = kernel.bands if isinstance(kernel, BandKernel) else ()
        if self._bands:
            self.parts = self._total.parts if self._total else prod(band.tiles.blocks for band in self._bands)
        else:
            self.parts = 1 if loop else self._writers[kernel].parts

        numbers = {blob: number for number, blob in enumerate(self.blobs)}
        numbers |= {update: numbers[carry] for carry, update in self._carries.items()}
        work = [
            (writer.describe(), _arithmetic(each), [numbers[blob] for blob in each.reads + each.writes])
            for each, writer in self._writers.items()
        ]
        stored = [(layouts.of(blob), layouts.is_external(blob)) for blob in self.blobs]
        described = repr((processor, stored, work, loop, self._total, self._bands))
        self.name = "kernel_" + hashlib.sha256(described.encode()).hexdigest()[:32]

    def source(self) -> str:
        """In LLVM IR."""
        code, kernel = Code(self._processor, len(self.blobs)), self.kernel
        buffers = {
            blob: Buffer(code, base, self._layouts.of(blob), self._layouts.is_external(blob))
            for blob, base in zip(self.blobs, code.buffers, strict=True)
        }
        buffers |= {update: buffers[carry] for carry, update in self._carries.items()}
        with code.when(code.test(Index.of("%first_part"), "eq", 0)):
            for blob in kernel.writes:
                buffers[blob].clear_border()

        if isinstance(kernel, ScanKernel):
            self._write_scan(code, kernel, buffers)
        elif isinstance(kernel, BandKernel):
            self._write_bands(code, kernel, buffers)
        elif self._total:
            writer = self._writers[kernel]
            assert not isinstance(writer, Scatter)
            with _by_groups(code, self._total.group, writer.rows_at_a_time) as (row, group):
                writer.write(Elements(code, kernel, self._shifted(buffers, row, group)))
        else:
            self._writers[kernel].write(Elements(code, kernel, buffers))
        return code.module(self.name)

    def _writer(self, kernel: Kernel, rows: int, box: Mapping[Band, tuple[Index, int]] = {}) -> Writer:
        first = kernel.results[0]
        if isinstance(first.primitive, Product):
            in_place = kernel.writes[0] in self._updates or kernel.writes[0] in self._carries.values()
            loops = {band.tiles.variable: block for band, block in box.items()}
            return Products(first, self._processor, rows, first in self._layouts.partial, in_place, loops)
        if isinstance(first.primitive, p.ScatterAdd):
            return Scatter(first, self._layouts, self._processor)
        return Sweep(kernel, self._layouts, self._processor, rows, {band.axis: block for band, block in box.items()})

    def _shifted(self, buffers: Mapping[Blob, Buffer], row: Index, copy: Index) -> dict[Blob, Buffer]:
        """From `row` on, and with that copy of a partial sum."""
        moves = {blob: row for blob in self.kernel.reads + self.kernel.writes if blob.has_rows}
        moves |= {self.kernel.results[0]: copy} if self._total else {}
        return {blob: each.shifted(moves.get(blob, ZERO) * each.layout.size) for blob, each in buffers.items()}

    def _write_scan(self, code: Code, kernel: ScanKernel, buffers: Mapping[Blob, Buffer]) -> None:
        def write(kernels: list[Kernel], time: Index = ZERO) -> None:
            for each in kernels:
                with code.scope():  # so that no load is used again after a carry has changed
                    self._writers[each].write(Elements(code, each, buffers, time))

        code.parts = None
        write(kernel.before)
        length = _longest(Elements(code, kernel, buffers), kernel.scan.length)
        with code.loop(length) as step:
            write(kernel.body, length - 1 - step if kernel.scan.reverse else step)
        write(kernel.after)

    def _write_bands(self, code: Code, kernel: BandKernel, buffers: Mapping[Blob, Buffer]) -> None:
        rows, code.rows = code.rows, Index(1)
        for blob in kernel.temporaries:
            buffers[blob].clear_border()
        code.rows, loops = rows, [band.tiles for band in kernel.bands]
        with (
            _by_groups(code, self._total.group if self._total else 1, 1) as (row, group),
            code.loop(code.least(Index.of("%end_part"), self.parts), Index.of("%first_part")) as part,
        ):
            buffers, earlier = self._shifted(buffers, row, group * self.parts + part), Counter(code, code.earlier)
            count = prod(loop.blocks for loop in loops)
            code.parts = code.divide(part * count, self.parts)[0], code.divide((part + 1) * count, self.parts)[0]
            for blocks in code.nest(loops, len(loops)):
                code.parts, code.earlier = None, earlier.get() if self._total else ZERO
                box = {band: blocks[band.tiles.variable] for band in kernel.bands}
                boxed = dict(buffers)
                for x in kernel.temporaries:
                    boxed[x] = boxed[x].holding({band.axis: at * band.per_tile(x) for band, (at, _) in box.items()})
                for each in kernel.body:
                    with code.scope():
                        self._writer(each, 1, box).write(Elements(code, each, boxed))
                earlier.set(1)


@contextmanager
def _by_groups(code: Code, group: int, at_a_time: int) -> Iterator[tuple[Index, Index]]:
    """Loops over the call's rows, a few of one group at a time. Gives the first of those, and the group's number."""
    rows, done = code.rows, Counter(code, 0)
    with code.repeat() as only_while:
        only_while(code.test(row := done.get(), "slt", rows))
        number, code.earlier = code.divide(row + Index.of("%row"), group)
        code.rows = (
            code.least(code.least(rows - row, code.earlier * -1 + group), at_a_time) if at_a_time > 1 else Index(1)
        )
        code.first_row += row
        done.set(row + code.rows)
        yield row, number


def _longest(elements: Elements, length: int) -> Index:
    """How many steps of a scan the rows of this call need."""
    if not isinstance(length, Extent):
        return Index(length)
    code = elements.code
    most = Counter(code, 0)
    with code.loop(code.rows) as row:
        most.set(code.greatest(most.get(), elements.row_end(length, row)))
    return code.least(most.get(), int(length))


def _arithmetic(kernel: Kernel) -> object:
    numbers = {blob: number for number, blob in enumerate(kernel.reads)}
    steps: list[object] = [(isinstance(blob.primitive, p.Variable), blob.dtype) for blob in numbers]

    def visit(blob: Blob) -> int:
        if blob not in numbers:
            steps.append((blob.primitive, [visit(x) for x in operands(blob)]))
            numbers[blob] = len(numbers)
        return numbers[blob]

    results, first = [visit(blob) for blob in kernel.results], kernel.results[0]
    hints = [
        (numbers.get(size.sizes), size.per, size.times) if isinstance(size, Extent) else None
        for blob in (first, *first.inputs, *kernel.writes)
        for size in (*blob.shape, blob.scan and blob.scan.length)
    ]
    return (
        steps,
        results,
        hints,
        [padding_fill(blob) for blob in kernel.writes],
        [numbers[blob] for blob in kernel.writes],
    )
