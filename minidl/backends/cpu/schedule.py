"""Puts kernels into stages. Within a stage, tasks run in any order on any thread.

Kernels that treat each row on its own are chained: one task runs them all on a few rows while those are in the
cache, and blobs that only the chain reads never leave the thread's scratch memory.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from math import prod

from minidl.backends.cpu.primitives import Product
from minidl.backends.cpu.processor import PRIVATE_CACHE
from minidl.backends.cpu.sharing import ROWS_FOR_A_WEIGHT, Sharing
from minidl.backends.cpu.styles import Layouts
from minidl.graph import Blob, ordered, primitives as p
from minidl.graph.fusion import Fused, Kernel
from minidl.graph.memory import Lifetime, place


@dataclass
class Job:
    """Kernels that run one after another on each `block` of rows, `chunk` rows at a time."""

    kernels: list[Kernel]
    block: int
    chunk: int
    is_chain: bool = False
    scratch: dict[Blob, Lifetime] = field(default_factory=dict)


def schedule(fused: Fused, layouts: Layouts, sharing: Sharing, chain: bool = True) -> list[list[Job]]:
    """The jobs of each stage."""
    chained = {kernel for kernel in fused.kernels if chain and sharing.by_rows and _chains(kernel, layouts, sharing)}
    members: dict[int, list[Kernel]] = defaultdict(list)
    for kernel, stage in _stage_numbers(fused, chained).items():
        members[stage].append(kernel)
    readers: dict[Blob, set[Kernel]] = defaultdict(set)
    for kernel in fused.kernels:
        for blob in kernel.reads:
            readers[blob].add(kernel)

    stages = []
    for _, kernels in sorted(members.items()):
        alone = sorted((kernel for kernel in kernels if kernel not in chained), key=work, reverse=True)
        jobs = [_alone(kernel, layouts, sharing) for kernel in alone]
        if links := [kernel for kernel in kernels if kernel in chained]:
            jobs.insert(0, _chain(links, readers, layouts, sharing))
        stages.append(jobs)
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
        if changing.isdisjoint([*kernel.results, *kernel.reads]):
            once.append(kernel)
        else:
            always.append(kernel)
            changing.update(kernel.results)
    return Fused(once, {}, {}), Fused(always, fused.outputs, fused.updates)


def work(kernel: Kernel, rows: int = 1) -> int:
    """Roughly, in multiply-adds."""
    traffic = sum(8 * p.size_of(blob.shape, rows) for blob in kernel.reads + kernel.writes)
    primitive = kernel.results[0].primitive
    return traffic + (primitive.multiplications * rows if isinstance(primitive, Product) else 0)


def _chains(kernel: Kernel, layouts: Layouts, sharing: Sharing) -> bool:
    first = kernel.results[0]
    if not (first.has_rows and isinstance(first.primitive, Product)):
        return first.has_rows or first in layouts.partial
    weights = prod(first.inputs[1].shape)
    return (
        weights <= PRIVATE_CACHE // 4
        or first.primitive.multiplications * sharing.block >= ROWS_FOR_A_WEIGHT // 4 * weights
    )


def _stage_numbers(fused: Fused, chained: set[Kernel]) -> dict[Kernel, int]:
    """Each kernel goes as early as it can: into its inputs' stage if they are rows from the same chain."""
    updated = {blob: name for name, blob in fused.updates.items()}
    stage: dict[Kernel, int] = {}
    maker: dict[Blob, Kernel] = {}
    free_from: dict[str, int] = defaultdict(int)  # the first stage in which a variable may be overwritten
    for kernel in fused.kernels:
        waits = [
            stage[maker[blob]] + (not (blob.has_rows and kernel in chained and maker[blob] in chained))
            for blob in kernel.reads
            if blob in maker
        ]
        waits += [free_from[updated[blob]] for blob in kernel.writes if blob in updated]
        # Chains start late enough for weights to be laid out first, or that would cut them in two.
        stage[kernel] = max([*waits, 3 * (kernel in chained)])
        maker.update(dict.fromkeys(kernel.writes, kernel))
        for blob in kernel.reads:
            if isinstance(blob.primitive, p.Variable):
                free_from[blob.primitive.name] = max(free_from[blob.primitive.name], stage[kernel] + 1)
    return stage


def _alone(kernel: Kernel, layouts: Layouts, sharing: Sharing) -> Job:
    first = kernel.results[0]
    if first in layouts.partial:
        block = sharing.block
    elif first.has_rows and isinstance(first.primitive, Product):
        reuses = first.primitive.multiplications / prod(first.inputs[1].shape)
        block = min(sharing.rows, max(sharing.block, round(ROWS_FOR_A_WEIGHT / max(reuses, 1))))
        block = -(-sharing.rows // (sharing.rows // block))
    else:
        block = sharing.block if first.has_rows else sharing.rows
    return Job([kernel], block, block)


def _chain(kernels: list[Kernel], readers: dict[Blob, set[Kernel]], layouts: Layouts, sharing: Sharing) -> Job:
    position = {kernel: number for number, kernel in enumerate(kernels)}
    scratch = {
        blob: Lifetime(layouts.of(blob).size, position[kernel], max(position[each] for each in readers[blob]))
        for kernel in kernels
        for blob in kernel.writes
        if blob.has_rows and readers[blob] and readers[blob] <= position.keys()
    }
    widest = max(sum(layouts.of(x).size for x in kernel.reads + kernel.writes if x.has_rows) for kernel in kernels)
    fitting = max(1, PRIVATE_CACHE // max(widest, place(scratch)[1], 1))
    chunks = -(-sharing.block // fitting)
    return Job(kernels, sharing.block, -(-sharing.block // chunks), is_chain=True, scratch=scratch)
