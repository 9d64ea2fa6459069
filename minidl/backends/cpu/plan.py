"""Jobs as the tables that the threads run: their tasks, and which other jobs each must wait for."""

import itertools
import os
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from minidl.backends.cpu import tables
from minidl.backends.cpu.jobs import Job, work
from minidl.backends.cpu.partition import WORTH_A_TASK, Partition
from minidl.backends.cpu.routines import Routine
from minidl.backends.cpu.storage import Storage
from minidl.graph import Blob
from minidl.graph.fusion import Kernel
from minidl.graph.shapes import ceil_div


class Plan:
    """`calls` has a record for each of `kernels`, and `tasks` a table for each job. `slots` is into `buffers`."""

    def __init__(
        self,
        jobs: Sequence[Job],
        routines: Mapping[Kernel, Routine],
        addresses: Mapping[str, int],
        storage: Storage,
        partition: Partition,
    ) -> None:
        self.jobs = jobs
        self.threads = threads = partition.threads
        self.kernels = [kernel for job in jobs for kernel in job.kernels]
        used = [routines[kernel] for kernel in self.kernels]
        blobs = [blob for routine in used for blob in routine.blobs]
        self.buffers = np.array([storage.address(blob) for blob in blobs], tables.BUFFER)
        self.slots: dict[Blob, list[int]] = defaultdict(list)
        for slot, blob in enumerate(blobs):
            self.slots[storage.owner(blob)].append(slot)
        spans = _spans(self.buffers, [len(routine.blobs) for routine in used])
        calls = [(addresses[routine.name], *span, 0) for routine, span in zip(used, spans, strict=True)]
        self.calls = np.array(calls, tables.CALL)

        # A last job without tasks waits for the whole step.
        self.tasks = [*(_tasks(job, routines, partition) for job in jobs), np.zeros(0, tables.TASK)]
        self.waits = _dependencies(jobs, storage)
        homes = [min(threads, len(tasks)) for tasks in self.tasks]
        self._counters = np.zeros((sum(homes) + len(homes), tables.LINE // 8), np.int64)
        counters = [start for start, _ in _spans(self._counters, [1 + count for count in homes])]
        waits = np.array([(counters[n], len(self.tasks[n])) for each in self.waits for n in each], tables.WAIT)
        rows = zip(
            _spans(waits, list(map(len, self.waits))),
            _spans(self.calls, [*(len(job.kernels) for job in jobs), 0]),
            [(tasks.ctypes.data, len(tasks)) for tasks in self.tasks],
            zip(homes, [*(job.chunk for job in jobs), 1], counters, strict=True),
            strict=True,
        )
        records = np.array([sum(row, ()) for row in rows], tables.JOB)

        most_buffers = max((len(routine.blobs) for routine in used), default=0)
        pointers = np.zeros((threads, most_buffers + tables.LINE // 8), np.int64)
        self.header = np.zeros(1, tables.PLAN)
        fields = threads, pointers.ctypes.data, pointers.strides[0], storage.memory.ctypes.data
        self.header[0] = *_spans(records, [len(records)])[0], *fields, 0, 0, 0, 0, 0
        self.address, self.process = self.header.ctypes.data, os.getpid()
        # What a late worker may read after the plan is gone.
        self.tables = self.header, records, waits, self._counters, pointers

    def reset(self) -> None:
        self._counters[:] = self.header["start"] = self.header["end"] = 0
        self.process = os.getpid()


def _spans(table: np.ndarray, counts: Sequence[int]) -> list[tuple[int, int]]:
    """The addresses between which each run of records lies."""
    edges = (table.ctypes.data + table.strides[0] * np.cumsum([0, *counts])).tolist()
    return list(itertools.pairwise(edges))


def _tasks(job: Job, routines: Mapping[Kernel, Routine], partition: Partition) -> np.ndarray:
    """Neighbours go to the same thread. They share their rows, unless the weights matter more."""
    starts = range(0, partition.rows, job.block)
    parts = max(routines[kernel].parts for kernel in job.kernels)
    worthwhile = min(partition.tasks, work(job.kernels[0], partition.rows) // WORTH_A_TASK)
    pieces = 1 if job.is_chain else max(1, min(parts, ceil_div(worthwhile, len(starts))))
    tasks = [
        (row, row + job.block, parts * piece // pieces, parts * (piece + 1) // pieces, 0)
        for row in starts
        for piece in range(pieces)
    ]
    return np.array(sorted(tasks, key=lambda task: task[2]) if job.by_weight else tasks, tables.TASK)


def _dependencies(jobs: Sequence[Job], storage: Storage) -> list[list[int]]:
    """A job waits for those that write what it reads, and for those that used the memory that it writes."""
    written = {blob: storage.span(blob) for job in jobs for kernel in job.kernels for blob in kernel.writes}
    edges = np.unique([edge for span in written.values() for edge in span])
    users: list[set[int]] = []  # for each blob as it is written, the jobs that touch it
    owners = np.full(len(edges), -1)  # for the memory after each edge, its latest entry in `users`
    users_of: dict[Hashable, set[int]] = defaultdict(set)
    writer: dict[Blob, int] = {}
    found = []
    for number, job in enumerate(jobs):
        waits = set()
        for kernel in job.kernels:
            for blob in kernel.reads:
                waits.add(writer.get(blob, number))
                users_of[storage.owner(blob)].add(number)
            for blob in kernel.writes:
                start, end = np.searchsorted(edges, written[blob])
                waits.update(users_of[blob], *(users[each] for each in set(owners[start:end].tolist()) if each >= 0))
                owners[start:end], writer[blob] = len(users), number
                users_of[blob].add(number)
                users.append(users_of[blob])
        found.append(waits - {number})
    found.append(set(range(len(jobs))).difference(*found))
    # A job need not wait for those that its latest dependency has waited for.
    return [sorted(waits - found[max(waits)]) if waits else [] for waits in found]
