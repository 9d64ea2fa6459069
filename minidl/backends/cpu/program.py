"""A step, taken through the passes and turned into tables of tasks for the team."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from minidl.backends.base import Exchange, Program
from minidl.backends.cpu import team
from minidl.backends.cpu.compiler import Library
from minidl.backends.cpu.lowering import Lowering
from minidl.backends.cpu.processor import default_threads, host
from minidl.backends.cpu.routines import Routine
from minidl.backends.cpu.schedule import Job, schedule, split_off_preparation, work
from minidl.backends.cpu.sharing import Sharing
from minidl.backends.cpu.storage import Address, Storage
from minidl.backends.cpu.styles import Layouts
from minidl.graph import Blob, Step, primitives as p
from minidl.graph.fusion import fuse
from minidl.graph.rewrites import shared, simplified

# In multiply-adds, of which a core does about 100,000 in a microsecond.
_WORTH_A_TASK = 300_000
_WORTH_THREADS = 3_000_000


class Segment(NamedTuple):
    """Tasks that run without a pause, and the blobs to exchange with other processes after them."""

    plan: team.Plan
    shares: list[Blob]


class CPUProgram(Program):
    def __init__(
        self, step: Step, rows: int, exchange: Exchange | None, threads: int | None, without: frozenset[str]
    ) -> None:
        self._exchange = exchange
        variables = step.variables()
        step, processor = shared(step) if exchange else simplified(step), host()
        sharing = Sharing(rows, threads or default_threads() if _work(step, rows) >= _WORTH_THREADS else 1)
        self._sharing = sharing

        lowered = Lowering(step, processor, sharing, "winograd" not in without)
        fused = fuse(lowered.step, "fusion" not in without, lowered.copies)
        layouts = Layouts(fused, lowered.needs, processor, sharing.blocks)
        preparation, stages = (
            schedule(part, layouts, sharing, "chains" not in without) for part in split_off_preparation(fused)
        )
        self._storage = Storage(fused, stages, layouts, sharing, "reuse" not in without)
        self._outputs = fused.outputs
        unread = variables.keys() - self._storage.variables.keys()  # simplified away
        self._unread = {name: np.zeros(variables[name], np.float32) for name in unread}

        updates = set(fused.updates.values())
        self._routines = {
            kernel: Routine(kernel, layouts, processor, job.chunk, updates)
            for jobs in preparation + stages
            for job in jobs
            for kernel in job.kernels
        }
        self._library = Library(self._routines.values(), processor)
        self._list_calls()
        self._preparation, self._segments = self._list_tasks(preparation), self._list_tasks(stages)
        self._prepared = False
        self._times = 0
        self._base = self._storage.memory.ctypes.data

    def write(self, name: str, value: np.ndarray) -> None:
        if name in self._unread:
            self._unread[name][...] = np.reshape(value, self._unread[name].shape)
            return
        blob = self._storage.variables[name]
        self._storage.write(blob, np.reshape(value, blob.shape))
        self._prepared = False

    def read(self, name: str) -> np.ndarray:
        return self._unread[name].copy() if name in self._unread else self._storage.read(self._storage.variables[name])

    def run(
        self, feeds: Mapping[str, np.ndarray], steps: int, rows: int, iteration: int = 0, first_row: int = 0
    ) -> dict[str, np.ndarray]:
        inputs = [np.ascontiguousarray(feeds[name], np.float32) for name in self._storage.feeds]
        # Kernels check no bounds.
        for array, blob in zip(inputs, self._storage.feeds.values(), strict=True):
            if array.size < steps * p.size_of(blob.shape, rows):
                raise ValueError(f"{array.shape} is too small for {steps} steps of {rows} rows of {blob}")
        if rows > self._sharing.rows:
            raise ValueError(f"{rows} rows, in a program for {self._sharing.rows}")
        outputs = {
            name: np.empty((steps, *p.with_rows(blob.shape, rows)), np.float32) for name, blob in self._outputs.items()
        }
        arrays = [*inputs, *outputs.values()]
        if not self._prepared:
            self._preparation[0].plan.run(self._bases(arrays), 0, 1, rows, iteration, first_row)
            self._prepared = True
        if not self._exchange:
            self._segments[0].plan.run(self._bases(arrays), self._times, steps, rows, iteration, first_row)
            return outputs
        for step in range(steps):
            bases = self._bases([array[step:] for array in arrays])
            for plan, shares in self._segments:
                plan.run(bases, self._times, 1, rows, iteration + step, first_row)
                for blob in shares:
                    assert isinstance(blob.primitive, p.Share)
                    self._exchange(self._storage.region(blob), blob.primitive.mode)
        return outputs

    def profile(self, feeds: Mapping[str, np.ndarray], steps: int, rows: int) -> list[tuple[Blob, float]]:
        nanoseconds = np.zeros(len(self._calls), np.int64)
        self._times = nanoseconds.ctypes.data
        try:
            self.run(feeds, steps, rows)
        finally:
            self._times = 0
        seconds = nanoseconds / (1e9 * steps * self._sharing.threads)
        return [(kernel.results[0], time) for kernel, time in zip(self._routines, seconds.tolist(), strict=True)]

    def _bases(self, arrays: list[np.ndarray]) -> list[int]:
        return [self._base, *[array.ctypes.data for array in arrays]]

    def _list_calls(self) -> None:
        calls: list[tuple[int, int, int]] = []
        buffers: list[Address] = []
        for routine in self._routines.values():
            calls.append((self._library.addresses[routine.name], len(buffers), len(buffers) + len(routine.blobs)))
            for blob in routine.blobs:
                address = self._storage.address(blob)
                buffers.append(address if blob in routine.kernel.writes else address._replace(block=0))
        self._calls, self._buffers = np.array(calls, team.CALL), np.array(buffers, team.BUFFER)
        self._call_number = {kernel: number for number, kernel in enumerate(self._routines)}

    def _list_tasks(self, stages: list[list[Job]]) -> list[Segment]:
        def planned(tasks: list[tuple[int, ...]]) -> team.Plan:
            return team.Plan(np.array(tasks, team.TASK), self._calls, self._buffers, self._sharing.threads)

        segments, tasks = [], list[tuple[int, ...]]()
        for jobs in stages:
            after = len(tasks)
            tasks += [(after, *task) for job in jobs for task in self._tasks_of(job)]
            firsts = (job.kernels[0].results[0] for job in jobs)
            if shares := [blob for blob in firsts if isinstance(blob.primitive, p.Share)]:
                segments.append(Segment(planned(tasks), shares))
                tasks = []
        return [*segments, Segment(planned(tasks), [])]

    def _tasks_of(self, job: Job) -> list[tuple[int, ...]]:
        first, sharing = self._call_number[job.kernels[0]], self._sharing
        starts = range(0, sharing.rows, job.block)
        parts = max(self._routines[kernel].parts for kernel in job.kernels)
        worthwhile = min(sharing.tasks, work(job.kernels[0], sharing.rows) // _WORTH_A_TASK)
        pieces = 1 if job.is_chain else max(1, min(parts, -(-worthwhile // len(starts))))
        cuts = [parts * piece // pieces for piece in range(pieces + 1)]
        return [
            (first, first + len(job.kernels), row, job.block, job.chunk, cuts[piece], cuts[piece + 1], block)
            for piece in range(pieces)
            for block, row in enumerate(starts)
        ]


def _work(step: Step, rows: int) -> int:
    """Roughly, in multiply-adds."""
    total = 0
    for blob in step.blobs():
        total += 8 * p.size_of(blob.shape, rows)
        if isinstance(blob.primitive, p.Convolution):
            total += rows * blob.primitive.multiplications
    return total
