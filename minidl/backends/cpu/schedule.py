"""Puts kernels into stages, and those of a stage into jobs. Blobs of different stages may share memory."""

from collections import defaultdict

from minidl.backends.cpu.formats import Layouts
from minidl.backends.cpu.jobs import Job, can_chain, chain_jobs, is_small, serial_jobs, single_job, work
from minidl.backends.cpu.partition import Partition
from minidl.graph import Blob, ordered, primitives as p
from minidl.graph.fusion import Fused, Kernel


def schedule(fused: Fused, layouts: Layouts, partition: Partition, chain: bool = True) -> list[list[Job]]:
    """The jobs of each stage."""
    chained = {
        kernel for kernel in fused.kernels if chain and partition.by_rows and can_chain(kernel, layouts, partition)
    }
    small = {kernel for kernel in fused.kernels if chain and kernel not in chained and is_small(kernel, partition)}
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
        jobs = serial_jobs([kernel for kernel in kernels if kernel in small], partition.rows)
        jobs += chain_jobs([kernel for kernel in kernels if kernel in chained], readers, layouts, partition)
        alone = [kernel for kernel in kernels if kernel not in chained and kernel not in small]
        alone.sort(key=lambda kernel: (not kernel.results[0].has_rows, -work(kernel)))
        stages.append(jobs + [single_job(kernel, layouts, partition) for kernel in alone])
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


def _prologue(fused: Fused) -> set[Kernel]:
    """What need not wait for any row to go through the net: laying out weights, or counting the batch's labels.

    It runs before the chain, which it would otherwise cut in two.
    """
    learnt: set[Blob] = set()  # depends on a variable
    late = set(fused.updates.values())  # comes from rows that met a variable, or with an update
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
