"""A kernel together with all that shapes its machine code."""

import hashlib
from collections.abc import Collection

from minidl.backends.cpu.buffers import Buffer
from minidl.backends.cpu.code import Code
from minidl.backends.cpu.elements import Elements
from minidl.backends.cpu.index import Index
from minidl.backends.cpu.primitives import Product
from minidl.backends.cpu.processor import Processor
from minidl.backends.cpu.products import Products
from minidl.backends.cpu.styles import Layouts
from minidl.backends.cpu.sweeps import Sweep
from minidl.graph import Blob, primitives as p
from minidl.graph.fusion import Kernel


class Routine:
    """`name` is a digest of the arithmetic and the layouts, so equal kernels of any net share their code.

    The code takes the buffers of `blobs`, and its work on a row is cut into `parts`. It is tuned for `rows` rows
    in a call, and works for any number.
    """

    def __init__(
        self, kernel: Kernel, layouts: Layouts, processor: Processor, rows: int, updates: Collection[Blob]
    ) -> None:
        self.kernel = kernel
        self.blobs = [*kernel.reads, *kernel.writes]
        self._processor = processor
        self._layouts = [(layouts.of(blob), layouts.is_external(blob)) for blob in self.blobs]
        first = kernel.results[0]
        self._loops: Products | Sweep
        if isinstance(first.primitive, Product):
            partial, in_place = first in layouts.partial, kernel.writes[0] in updates
            self._loops = Products(first, processor, rows, partial, in_place)
        else:
            self._loops = Sweep(kernel, layouts, processor, rows)
        self.parts = self._loops.parts
        description = processor, self._layouts, self._loops.describe(), self._arithmetic()
        self.name = "kernel_" + hashlib.sha256(repr(description).encode()).hexdigest()[:32]

    def source(self) -> str:
        """In LLVM's language."""
        code = Code(self._processor, len(self.blobs))
        buffers = {
            blob: Buffer(code, base, *layout)
            for blob, base, layout in zip(self.blobs, code.buffers, self._layouts, strict=True)
        }
        with code.when(code.test(Index.of("%first_part"), "eq", 0)):
            for blob in self.kernel.writes:
                buffers[blob].clear_border()
        self._loops.write(Elements(code, self.kernel, buffers))
        return code.function(self.name)

    def _arithmetic(self) -> object:
        numbers = {blob: number for number, blob in enumerate(self.kernel.reads)}
        steps: list[object] = [isinstance(blob.primitive, p.Variable) for blob in numbers]

        def visit(blob: Blob) -> int:
            if blob not in numbers:
                steps.append((blob.primitive, [visit(x) for x in blob.inputs]))
                numbers[blob] = len(numbers)
            return numbers[blob]

        results = [visit(blob) for blob in self.kernel.results]
        return steps, results, [numbers[blob] for blob in self.kernel.writes]
