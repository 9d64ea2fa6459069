"""Puts kernels into jobs, and those into stages. Blobs of different stages may share memory.

Kernels that treat each row on its own are chained: one task runs them all on a few rows while those are in the
cache, and blobs that only the chain reads never leave the thread's scratch memory. Kernels that are too small to
split are chained too, into one task, since handing a result to another thread would take longer than they do.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod

from minidl.backends.cpu.formats import Layouts
from minidl.backends.cpu.partition import ROWS_FOR_A_WEIGHT, WORTH_A_TASK, Partition
from minidl.backends.cpu.primitives import Product, Total
from minidl.backends.cpu.processor import PRIVATE_CACHE
from minidl.graph import Blob, ordered, primitives as p
from minidl.graph.fusion import Fused, Kernel, ScanKernel
from minidl.graph.memory import Lifetime, place
from minidl.graph.shapes import ceil_div, size_of
from minidl.graph.sizes import Extent

VALUE_COST = 8  # multiply-adds that take as long as reading or writing one value
_CALL_COST = 5000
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


def schedule(fused: Fused, layouts: Layouts, partition: Partition, chain: bool = True) -> list[list[Job]]:
    """The jobs of each stage."""
    chained = {
        kernel for kernel in fused.kernels if chain and partition.by_rows and _chains(kernel, layouts, partition)
    }
    small = {kernel for kernel in fused.kernels if chain and kernel not in chained and _is_small(kernel, partition)}
    members: dict[int, list[Kernel]] = defaultdict(list)
    for kernel, stage in _stage_numbers(fused, chained, small).items():
        members[stage].append(kernel)
    readers: dict[Blob, set[Kernel]] = defaultdict(set)
    for kernel in fused.kernels:
        for blob in kernel.reads:
            readers[blob].add(kernel)

    stages = []
    for _, kernels in sorted(members.items()):
        # What the next stage is likely to need comes first.
        jobs = _serial([kernel for kernel in kernels if kernel in small], partition.rows)
        if links := [kernel for kernel in kernels if kernel in chained]:
            jobs += (
                _chain(*piece, readers, layouts, partition) for piece in _cut(links, readers, layouts, partition.block)
            )
        alone = [kernel for kernel in kernels if kernel not in chained and kernel not in small]
        alone.sort(key=lambda kernel: (not kernel.results[0].has_rows, -work(kernel)))
        stages.append(jobs + [_alone(kernel, layouts, partition) for kernel in alone])
    return stages


def split_off_preparation(fused: Fused) -> tuple[Fused, Fused]:
    """The kernels whose results stay the same from step to step, such as a frozen weight's transform; and the rest."""
    ends = [*fused.outputs.values(), *fused.updates.values()]
    changing = set(ends)
    for blob in ordered(ends):
        updated = isinstance(blob.primitive, p.Variable) and blob.primitive.name in fused.updates
        anew = updated or blob.has_rows or isinstance(blob.primitive, p.Feed | p.Uniform)
        if anew or not changing.isdisjoint(blob.inputs):
            changing.add(blob)
    once, always = [], []
    for kernel in fused.kernels:
        if changing.isdisjoint([*kernel.results, *kernel.reads, *kernel.writes]):
            once.append(kernel)
        else:
            always.append(kernel)
            changing.update(kernel.results, kernel.writes)
    return Fused(once, {}, {}), Fused(always, fused.outputs, fused.updates)


def work(kernel: Kernel, rows: int = 1) -> int:
    """Roughly, in multiply-adds."""
    if isinstance(kernel, ScanKernel):
        return kernel.scan.length * sum(work(each, rows) for each in kernel.body)
    traffic = sum(VALUE_COST * size_of(blob.shape, rows) for blob in kernel.reads + kernel.writes)
    primitive = kernel.results[0].primitive
    if isinstance(primitive, Total):
        return traffic * primitive.copies
    return traffic + (primitive.multiply_adds(rows) if isinstance(primitive, Product) else 0)


def _weight_uses(kernel: Kernel) -> float | None:
    """How often a product uses each value of its weight for one row; None for a kernel that is no such product."""
    first = kernel.results[0]
    if not (first.has_rows and isinstance(first.primitive, Product)) or first.inputs[1].has_rows:
        return None
    return first.primitive.multiply_adds(1) / prod(first.inputs[1].shape)


def _chunks(kernel: Kernel, layouts: Layouts) -> range | None:
    """The good numbers of rows in a call of a product: enough to make up for fetching a weight, and few enough to stay
    in the cache."""
    if isinstance(kernel, ScanKernel):
        return range(_ROWS_IN_A_TILE, _ROWS_IN_A_SCAN + 1) if any(map(_weight_uses, kernel.body)) else None
    first = kernel.results[0]
    if not isinstance(first.primitive, Product):
        return None
    weight = next((prod(x.shape) for x in (first, first.inputs[1]) if not x.has_rows), 0)
    row = max(1, _row_size(kernel, layouts))
    most = max(1, 2 * PRIVATE_CACHE // row)
    fewest = (
        ceil_div(2 * ROWS_FOR_A_WEIGHT * weight, first.primitive.multiply_adds(1) or 1)
        if weight > PRIVATE_CACHE // 4
        else 1
    )
    if fewest > most:  # one of them has to leave the cache
        fewest = most = most if weight < 4 * row * most else fewest
    return range(fewest, most + 1)


def _row_size(kernel: Kernel, layouts: Layouts) -> int:
    return sum(layouts.of(x).size for x in kernel.reads + kernel.writes if x.has_rows)


def _is_small(kernel: Kernel, partition: Partition) -> bool:
    return work(kernel, partition.rows) < 2 * WORTH_A_TASK and not isinstance(kernel.results[0].primitive, p.AllReduce)


def _chains(kernel: Kernel, layouts: Layouts, partition: Partition) -> bool:
    first = kernel.results[0]
    if isinstance(kernel, ScanKernel):
        return kernel.by_rows and all(
            _chains(each, layouts, partition) or partition.block >= _ROWS_IN_A_TILE for each in kernel.body
        )
    if (uses := _weight_uses(kernel)) is None:
        total = layouts.partial.get(first)
        return partition.block % total.group == 0 or partition.block == partition.rows if total else first.has_rows
    return prod(first.inputs[1].shape) <= PRIVATE_CACHE // 4 or uses * partition.block >= ROWS_FOR_A_WEIGHT // 4


def _prologue(fused: Fused) -> set[Kernel]:
    """What need not wait for any row to go through the net: laying out weights, or counting the batch's labels.

    It runs before the chain, which it would otherwise cut in two.
    """
    learnt: set[Blob] = set()  # depends on a variable
    late = set(fused.updates.values())  # and on rows; or is made with an update, which must wait for its readers
    for kernel in fused.kernels:
        if any(x in learnt or isinstance(x.primitive, p.Variable) for x in kernel.reads) or late & set(kernel.writes):
            learnt.update(kernel.writes)
            if any(x in late or x.has_rows for x in kernel.reads + kernel.writes):
                late.update(kernel.writes)
    found, needed = set(), set[Blob]()
    for kernel in reversed(fused.kernels):
        if not needed.isdisjoint(kernel.writes):
            found.add(kernel)
            needed.update(kernel.reads)
        elif any(x.has_rows for x in kernel.writes):
            needed.update(x for x in kernel.reads if not x.has_rows and x not in late)
    return found


def _stage_numbers(fused: Fused, chained: set[Kernel], small: set[Kernel]) -> dict[Kernel, int]:
    """Each kernel goes as early as it can, in its inputs' stage if those come from the same chain.

    One that recomputes goes just before the first that needs it, or that overwrites a variable that it reads.
    """
    updated = {blob: name for name, blob in fused.updates.items()}
    maker = {blob: kernel for kernel in fused.kernels for blob in kernel.writes}
    stage: dict[Kernel, int] = {}
    readers: dict[str, list[Kernel]] = defaultdict(list)  # of each variable
    prologue, start = _prologue(fused), 0

    def place(kernel: Kernel, earliest: int) -> None:
        # The kernels that come before it, each with the least distance in stages.
        before = [
            (maker[x], not (small >= {kernel, maker[x]} or (x.has_rows and chained >= {kernel, maker[x]})))
            for x in kernel.reads
            if x in maker
        ]
        before += [(each, True) for x in kernel.writes for each in readers[updated.get(x, "")] if each is not kernel]
        earliest = max([earliest, *(stage[each] + distance for each, distance in before if each in stage)])
        for each, distance in before:
            if each not in stage:
                place(each, max(0, earliest - distance))
        stage[kernel] = max([earliest, *(stage[each] + distance for each, distance in before)])

    for kernel in sorted(fused.kernels, key=lambda kernel: kernel not in prologue):
        if not kernel.is_late:
            place(kernel, start if kernel in chained and kernel not in prologue else 0)
        if kernel in prologue and kernel in stage:
            start = max(start, stage[kernel] + 1)
        for blob in kernel.reads:
            if isinstance(blob.primitive, p.Variable):
                readers[blob.primitive.name].append(kernel)
    return stage


def _serial(kernels: list[Kernel], rows: int) -> list[Job]:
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


def _alone(kernel: Kernel, layouts: Layouts, partition: Partition) -> Job:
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
