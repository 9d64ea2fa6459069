"""Puts kernels into jobs, and decides how many rows each takes at a time.

Kernels that treat each row on its own are chained: one task runs them all on a few rows while those are in the
cache, and blobs that only the chain reads never leave the thread's scratch memory. Kernels that are too small to
split are chained too, into one task, since handing a result to another thread would take longer than they do.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod

from minidl.backends.cpu.formats import Layouts
from minidl.backends.cpu.partition import ROWS_FOR_A_WEIGHT, WORTH_A_TASK, Partition
from minidl.backends.cpu.primitives import Product, Total
from minidl.backends.cpu.processor import PRIVATE_CACHE
from minidl.graph import Blob, primitives as p
from minidl.graph.fusion import Kernel, ScanKernel
from minidl.graph.memory import Lifetime, place
from minidl.graph.shapes import ceil_div, size_of
from minidl.graph.sizes import Extent

VALUE_COST = 8  # multiply-adds that take as long as reading or writing one value
_CALL_COST = 5000  # likewise, of calling a kernel
_ROWS_IN_A_TILE, _ROWS_IN_A_SCAN = 6, 32  # enough to fill a tile; few enough for the carries to stay in cache


@dataclass
class Job:
    """Kernels that run one after another on each `block` of rows, `chunk` rows at a time."""

    kernels: list[Kernel]
    block: int
    chunk: int
    is_chain: bool = False
    by_weight: bool = False  # whether a thread should keep to a part of the weights, and not to some rows
    scratch: dict[Blob, Lifetime] = field(default_factory=dict)


def work(kernel: Kernel, rows: int = 1) -> int:
    """Roughly, in multiply-adds."""
    if isinstance(kernel, ScanKernel):
        return kernel.scan.length * sum(work(each, rows) for each in kernel.body)
    traffic = sum(VALUE_COST * size_of(blob.shape, rows) for blob in kernel.reads + kernel.writes)
    primitive = kernel.results[0].primitive
    if isinstance(primitive, Total):
        return traffic * primitive.copies
    return traffic + (primitive.multiply_adds(rows) if isinstance(primitive, Product) else 0)


def is_small(kernel: Kernel, partition: Partition) -> bool:
    return work(kernel, partition.rows) < 2 * WORTH_A_TASK and not isinstance(kernel.results[0].primitive, p.AllReduce)


def can_chain(kernel: Kernel, layouts: Layouts, partition: Partition) -> bool:
    first = kernel.results[0]
    if isinstance(kernel, ScanKernel):
        return kernel.by_rows and all(
            can_chain(each, layouts, partition) or partition.block >= _ROWS_IN_A_TILE for each in kernel.body
        )
    if (uses := _weight_uses(kernel)) is None:
        if total := layouts.partial.get(first):  # no two tasks may add to one group's sum
            return partition.block % total.group == 0 or partition.block == partition.rows
        return first.has_rows
    return prod(first.inputs[1].shape) <= PRIVATE_CACHE // 4 or uses * partition.block >= ROWS_FOR_A_WEIGHT // 4


def serial_jobs(kernels: list[Kernel], rows: int) -> list[Job]:
    """Small kernels in tasks of a worthwhile size. Those that depend on each other stay together, in order."""
    tasks: dict[Blob, list[Kernel]] = {}
    for kernel in kernels:
        joined, *others = {id(tasks[x]): tasks[x] for x in kernel.reads if x in tasks}.values() or [[]]
        added = [*itertools.chain(*others), kernel]
        joined += added
        tasks |= {blob: joined for each in added for blob in each.writes}
    jobs, load = list[Job](), math.inf
    for task in {id(task): task for task in tasks.values()}.values():
        if load > 2 * WORTH_A_TASK:
            jobs, load = [*jobs, Job([], rows, rows, is_chain=True)], 0
        jobs[-1].kernels += task
        load += sum(work(kernel, rows) + _CALL_COST for kernel in task)
    return jobs


def single_job(kernel: Kernel, layouts: Layouts, partition: Partition) -> Job:
    first = kernel.results[0]
    if first in layouts.partial:
        block = math.lcm(layouts.partial[first].group, partition.block) if partition.threads > 1 else partition.rows
    elif isinstance(kernel, ScanKernel) and kernel.by_rows:
        rounds = ceil_div(partition.rows, partition.threads * _ROWS_IN_A_SCAN)
        if isinstance(kernel.scan.length, Extent):  # each block stops at its own longest row
            rounds = max(rounds, min(4, partition.rows // (partition.threads * _ROWS_IN_A_TILE)))
        block = ceil_div(partition.rows, partition.threads * rounds)
    elif (uses := _weight_uses(kernel)) is not None:
        block = min(partition.rows, max(partition.block, round(ROWS_FOR_A_WEIGHT / max(uses, 1))))
        block = ceil_div(partition.rows, partition.rows // block)
        return Job([kernel], block, block, by_weight=prod(first.inputs[1].shape) > size_of(first.shape, block))
    else:
        block = partition.block if first.has_rows else partition.rows
    return Job([kernel], block, block)


def chain_jobs(
    kernels: list[Kernel], readers: dict[Blob, set[Kernel]], layouts: Layouts, partition: Partition
) -> list[Job]:
    pieces = _cut(kernels, readers, layouts, partition.block) if kernels else []
    return [_chain(*piece, readers, layouts, partition) for piece in pieces]


def _cut(
    kernels: list[Kernel], readers: dict[Blob, set[Kernel]], layouts: Layouts, block: int
) -> Iterator[tuple[list[Kernel], int]]:
    """Pieces of a chain whose products agree on a chunk, with the least chunk. Cuts go where little data is live."""
    position = {kernel: number for number, kernel in enumerate(kernels)}
    changes = [0] * (len(kernels) + 1)
    for number, kernel in enumerate(kernels):
        for blob in kernel.writes:
            changes[number + 1] += (size := layouts.of(blob).size * blob.has_rows)
            changes[max([number, *(position.get(each, 0) for each in readers[blob])]) + 1] -= size
    in_use = list(itertools.accumulate(changes))
    start, last, fewest, most = 0, 0, 1, block
    for number, kernel in enumerate(kernels):
        if chunks := _chunks(kernel, layouts):
            low, high = min(chunks[0], block), chunks[-1]
            if low > most or high < fewest:
                cut = min(range(last + 1, number + 1), key=in_use.__getitem__)
                yield kernels[start:cut], fewest
                start, fewest, most = cut, 1, block
            last, fewest, most = number, max(fewest, low), min(most, high)
    yield kernels[start:], fewest


def _chain(
    kernels: list[Kernel], fewest_rows: int, readers: dict[Blob, set[Kernel]], layouts: Layouts, partition: Partition
) -> Job:
    position = {kernel: number for number, kernel in enumerate(kernels)}
    scratch = {
        blob: Lifetime(
            layouts.of(blob).size, position[kernel], max(position[each] for each in [kernel, *readers[blob]])
        )
        for kernel in kernels
        for blob in kernel.writes
        if blob.has_rows and not layouts.is_external(blob) and readers[blob] <= position.keys()
    }
    widest = max(_row_size(kernel, layouts) for kernel in kernels)
    fitting = max(1, PRIVATE_CACHE // max(widest, place(scratch)[1], 1))
    chunks = ceil_div(partition.block, fitting)
    chunks = max(1, min(chunks, partition.block // fewest_rows))
    return Job(kernels, partition.block, ceil_div(partition.block, chunks), is_chain=True, scratch=scratch)


def _chunks(kernel: Kernel, layouts: Layouts) -> range | None:
    """Good numbers of rows for a product: enough to make up for fetching a weight, and few enough for the cache."""
    if isinstance(kernel, ScanKernel):
        return range(_ROWS_IN_A_TILE, _ROWS_IN_A_SCAN + 1) if any(map(_weight_uses, kernel.body)) else None
    first = kernel.results[0]
    if not isinstance(first.primitive, Product):
        return None
    weight = next((prod(x.shape) for x in (first, first.inputs[1]) if not x.has_rows), 0)
    row = max(1, _row_size(kernel, layouts))
    most = max(1, 2 * PRIVATE_CACHE // row)
    uses = max(1, first.primitive.multiply_adds(1) // max(1, weight))
    fewest = ceil_div(2 * ROWS_FOR_A_WEIGHT, uses) if weight > PRIVATE_CACHE // 4 else 1
    if fewest > most:  # one of them has to leave the cache
        fewest = most = most if weight < 4 * row * most else fewest
    return range(fewest, most + 1)


def _weight_uses(kernel: Kernel) -> float | None:
    """How often a product uses each value of its weight for one row; None for a kernel that is no such product."""
    first = kernel.results[0]
    if not (first.has_rows and isinstance(first.primitive, Product)) or first.inputs[1].has_rows:
        return None
    return first.primitive.multiply_adds(1) / prod(first.inputs[1].shape)


def _row_size(kernel: Kernel, layouts: Layouts) -> int:
    return sum(layouts.of(x).size for x in kernel.reads + kernel.writes if x.has_rows)
