"""A kernel together with all that shapes its machine code."""

import hashlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager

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


class Routine:
    """`name` is a digest of the arithmetic and the layouts, so equal kernels of any net share their code.

    The code takes the buffers of `blobs`, and its work on a row is cut into `parts`. It is tuned for `rows` rows
    in a call, and works for any number. A scan is one routine, with its kernels in a loop.
    """

    def __init__(
        self, kernel: Kernel, layouts: Layouts, processor: Processor, rows: int, updates: Collection[Blob]
    ) -> None:
        self.kernel = kernel
        self.blobs = [*kernel.reads, *kernel.writes]
        self._processor = processor
        self._layouts = [(layouts.of(blob), layouts.is_external(blob)) for blob in self.blobs]
        self._total = layouts.partial.get(kernel.results[0])
        self._carries = kernel.carries if isinstance(kernel, ScanKernel) else {}
        self._writers: dict[Kernel, Products | Scatter | Sweep] = {}
        for each in kernel.kernels if isinstance(kernel, ScanKernel) else [kernel]:
            first = each.results[0]
            if isinstance(first.primitive, Product):
                in_place = each.writes[0] in updates or each.writes[0] in self._carries.values()
                self._writers[each] = Products(first, processor, rows, first in layouts.partial, in_place)
            elif isinstance(first.primitive, p.ScatterAdd):
                self._writers[each] = Scatter(first, layouts, processor)
            else:
                self._writers[each] = Sweep(each, layouts, processor, rows)
        self.parts = 1 if isinstance(kernel, ScanKernel) else self._writers[kernel].parts

        numbers = {blob: number for number, blob in enumerate(self.blobs)}
        numbers |= {update: numbers[carry] for carry, update in self._carries.items()}
        work = [
            (writer.describe(), _arithmetic(each), [numbers[blob] for blob in each.reads + each.writes])
            for each, writer in self._writers.items()
        ]
        loop = (kernel.scan, len(kernel.before), len(kernel.body)) if isinstance(kernel, ScanKernel) else None
        self.name = (
            "kernel_"
            + hashlib.sha256(repr((processor, self._layouts, work, loop, self._total)).encode()).hexdigest()[:32]
        )

    def source(self) -> str:
        """In LLVM IR."""
        code, kernel = Code(self._processor, len(self.blobs)), self.kernel
        buffers = {
            blob: Buffer(code, base, *layout)
            for blob, base, layout in zip(self.blobs, code.buffers, self._layouts, strict=True)
        }
        buffers |= {update: buffers[carry] for carry, update in self._carries.items()}
        with code.when(code.test(Index.of("%first_part"), "eq", 0)):
            for blob in kernel.writes:
                buffers[blob].clear_border()

        def write(kernels: list[Kernel], time: Index = ZERO) -> None:
            for each in kernels:
                with code.scope():  # so that no load is used again after a carry has changed
                    self._writers[each].write(Elements(code, each, buffers, time))

        if isinstance(kernel, ScanKernel):
            code.parts = None
            write(kernel.before)
            length = _longest(Elements(code, kernel, buffers), kernel.scan.length)
            with code.loop(length) as step:
                write(kernel.body, length - 1 - step if kernel.scan.reverse else step)
            write(kernel.after)
        elif self._total:
            writer = self._writers[kernel]
            assert not isinstance(writer, Scatter)
            with _by_groups(code, self._total.group, writer.rows_at_a_time) as (row, copy):
                for blob, buffer in buffers.items():
                    buffers[blob] = buffer.shifted(
                        (copy if blob in kernel.writes else row * blob.has_rows) * buffer.layout.size
                    )
                write([kernel])
        else:
            write([kernel])
        return code.module(self.name)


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
