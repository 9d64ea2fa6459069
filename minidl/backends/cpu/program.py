"""A step, taken through the passes and turned into tables of tasks for the team."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from minidl.backends.base import Copy, Exchange, Program
from minidl.backends.cpu import team
from minidl.backends.cpu.compiler import Library
from minidl.backends.cpu.formats import Layouts
from minidl.backends.cpu.lowering import Lowering
from minidl.backends.cpu.partition import Partition
from minidl.backends.cpu.processor import host
from minidl.backends.cpu.routines import Routine
from minidl.backends.cpu.schedule import VALUE_COST, Job, schedule, split_off_preparation, work
from minidl.backends.cpu.storage import Address, Storage
from minidl.graph import Blob, Step, primitives as p
from minidl.graph.fusion import fuse
from minidl.graph.passes import data_parallel, optimized
from minidl.graph.shapes import ceil_div, size_of, with_rows
from minidl.system import default_threads

# In multiply-adds, of which a core does about 100,000 in a microsecond.
_WORTH_A_TASK = 300_000
_WORTH_THREADS = 3_000_000


class Segment(NamedTuple):
    """Tasks that run without a pause, and the blobs to exchange with other processes after them."""

    plan: team.Plan
    exchanged: list[Blob]


class CPUProgram(Program):
    def __init__(
        self, step: Step, rows: int, exchange: Exchange | None, threads: int | None, without: frozenset[str]
    ) -> None:
        self._exchange = exchange
        variables = step.variables()
        step, processor = data_parallel(step) if exchange else optimized(step), host()
        partition = Partition(rows, threads or default_threads() if _work(step, rows) >= _WORTH_THREADS else 1)
        self._partition = partition

        lowered = Lowering(step, processor, partition, "winograd" not in without)
        fused = fuse(lowered.step, "fusion" not in without, lowered.copies)
        layouts = Layouts(fused, lowered.needs, processor, partition.blocks)
        preparation, stages = (
            schedule(part, layouts, partition, "chains" not in without) for part in split_off_preparation(fused)
        )
        self._storage = Storage(fused, stages, layouts, partition, "reuse" not in without)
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
        self._last_call = -1, -1
        self._times = 0
        self._base = self._storage.memory.ctypes.data

    def write(self, name: str, value: np.ndarray | Copy) -> None:
        if name in self._unread:
            self._unread[name][...] = np.asarray(value).reshape(self._unread[name].shape)
            return
        self._storage.write(self._storage.variables[name], value)
        self._prepared = False

    def read(self, name: str) -> np.ndarray:
        if name in self._unread:
            return self._unread[name].copy()
        return np.asarray(self._storage.stored(self._storage.variables[name]))

    def copy(self, name: str) -> np.ndarray | Copy:
        if name in self._unread:
            return self.read(name)
        stored = self._storage.stored(self._storage.variables[name])
        return replace(stored, memory=stored.memory.copy())

    def run(
        self, feeds: Mapping[str, np.ndarray], steps: int, rows: int, iteration: int = 0, first_row: int = 0
    ) -> dict[str, np.ndarray]:
        if (steps, rows) != self._last_call:
            self._measure_call(steps, rows)
        inputs = [np.ascontiguousarray(feeds[name], dtype) for name, dtype, _ in self._feed_sizes]
        for array, (name, _, size) in zip(inputs, self._feed_sizes, strict=True):
            if array.size < size:  # kernels check no bounds
                raise ValueError(f"{array.shape} is too small for {steps} steps of {rows} rows of {name!r}")
        outputs = {name: np.empty(shape, dtype) for name, dtype, shape in self._output_shapes}
        arrays = [*inputs, *outputs.values()]
        if not self._prepared:
            self._preparation[0].plan.run(self._bases(arrays), 0, 1, rows, iteration, first_row)
            self._prepared = True
        if not self._exchange:
            self._segments[0].plan.run(self._bases(arrays), self._times, steps, rows, iteration, first_row)
            return outputs
        for step in range(steps):
            bases = self._bases([array[step:] for array in arrays])
            for plan, exchanged in self._segments:
                plan.run(bases, self._times, 1, rows, iteration + step, first_row)
                for blob in exchanged:
                    assert isinstance(blob.primitive, p.AllReduce)
                    self._exchange(self._storage.region(blob).view(blob.dtype), blob.primitive.mode)
        return outputs

    def profile(self, feeds: Mapping[str, np.ndarray], steps: int, rows: int) -> list[tuple[Blob, float]]:
        nanoseconds = np.zeros(len(self._calls), np.int64)
        self._times = nanoseconds.ctypes.data
        try:
            self.run(feeds, steps, rows)
        finally:
            self._times = 0
        seconds = nanoseconds / (1e9 * steps * self._partition.threads)
        return [(kernel.results[0], time) for kernel, time in zip(self._routines, seconds.tolist(), strict=True)]

    def _measure_call(self, steps: int, rows: int) -> None:
        """Kept for the next call, since on one row this takes as long as a small net."""
        if rows > self._partition.rows:
            raise ValueError(f"{rows} rows, in a program for {self._partition.rows}")
        feeds, outputs = self._storage.feeds.items(), self._outputs.items()
        self._feed_sizes = [(name, np.dtype(x.dtype), steps * size_of(x.shape, rows)) for name, x in feeds]
        self._output_shapes = [(name, np.dtype(y.dtype), (steps, *with_rows(y.shape, rows))) for name, y in outputs]
        self._last_call = steps, rows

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
            return team.Plan(np.array(tasks, team.TASK), self._calls, self._buffers, self._partition.threads)

        segments, tasks = [], list[tuple[int, ...]]()
        for jobs in stages:
            after = len(tasks)
            tasks += [(after, *task) for job in jobs for task in self._tasks_of(job)]
            firsts = (job.kernels[0].results[0] for job in jobs)
            if exchanged := [blob for blob in firsts if isinstance(blob.primitive, p.AllReduce)]:
                segments.append(Segment(planned(tasks), exchanged))
                tasks = []
        return [*segments, Segment(planned(tasks), [])]

    def _tasks_of(self, job: Job) -> list[tuple[int, ...]]:
        first, partition = self._call_number[job.kernels[0]], self._partition
        starts = range(0, partition.rows, job.block)
        parts = max(self._routines[kernel].parts for kernel in job.kernels)
        worthwhile = min(partition.tasks, work(job.kernels[0], partition.rows) // _WORTH_A_TASK)
        pieces = 1 if job.is_chain else max(1, min(parts, ceil_div(worthwhile, len(starts))))
        cuts = [parts * piece // pieces for piece in range(pieces + 1)]
        return [
            (first, first + len(job.kernels), row, job.block, job.chunk, cuts[piece], cuts[piece + 1], block)
            for piece in range(pieces)
            for block, row in enumerate(starts)
        ]


def _work(step: Step, rows: int) -> int:
    """Roughly, in multiply-adds."""
    return sum(
        (VALUE_COST * size_of(blob.shape, rows) + p.multiply_adds(blob.primitive, rows)) * blob.repeats
        for blob in step.blobs()
    )
