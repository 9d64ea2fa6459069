"""A step, taken through the passes and turned into plans for the team."""

import struct
import time
import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from minidl.backends.base import Copy, Exchange, Program
from minidl.backends.cpu import team
from minidl.backends.cpu.bands import banded
from minidl.backends.cpu.compiler import Library
from minidl.backends.cpu.formats import Layouts
from minidl.backends.cpu.jobs import VALUE_COST, Job
from minidl.backends.cpu.lowering import Lowering
from minidl.backends.cpu.partition import WORTH_THREADS, Partition
from minidl.backends.cpu.plan import Plan
from minidl.backends.cpu.processor import host
from minidl.backends.cpu.routines import Routine
from minidl.backends.cpu.schedule import schedule, split_off_preparation
from minidl.backends.cpu.storage import Storage, Stored
from minidl.graph import Blob, Step, primitives as p
from minidl.graph.fusion import fuse
from minidl.graph.passes import data_parallel, optimized
from minidl.graph.recomputing import recomputed
from minidl.graph.shapes import size_of, with_rows
from minidl.system import default_threads


class Loan(NamedTuple):
    """The variables last borrowed, and those of them that lie otherwise in the lender and so are copied each time."""

    lender: Callable[[], Program | None] = lambda: None
    names: Mapping[str, str] = {}
    unalike: Mapping[str, str] = {}


class Segment(NamedTuple):
    """Jobs that run without a pause, and the blobs to exchange with other processes after them."""

    plan: Plan
    exchanged: list[Blob]


class CPUProgram(Program):
    def __init__(
        self, step: Step, rows: int, exchange: Exchange | None, threads: int | None, without: frozenset[str]
    ) -> None:
        self._exchange = exchange
        variables = step.variables()
        step, processor = data_parallel(step) if exchange else optimized(step), host()
        is_small = _work(step, rows) < WORTH_THREADS
        partition = self._partition = Partition(rows, 1 if is_small else threads or default_threads(), is_small)

        lowered = Lowering(
            step if "recompute" in without else recomputed(step), processor, partition, "winograd" not in without
        )
        fused = banded(fuse(lowered.step, "fusion" not in without, lowered.copies), lowered.bands)
        layouts = Layouts(fused, lowered.needs, processor)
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
        team.compiled()
        (self._preparation, _), *_ = self._segmented(preparation)
        self._segments = self._segmented(stages)
        self._prepared = False
        self._borrowed: dict[str, np.ndarray] = {}
        self._loan = Loan()
        self._last_call = -1, -1
        self._launch = struct.Struct(f"{4 + len(self._storage.feeds) + len(self._outputs)}q").pack

    def write(self, name: str, value: np.ndarray | Copy) -> None:
        if name in self._unread:
            self._unread[name][...] = np.asarray(value).reshape(self._unread[name].shape)
            return
        if self._borrowed.pop(name, None) is not None:
            self._loan = Loan()
            self._point(name, self._storage.region(self._storage.variables[name]))
        self._storage.write(self._storage.variables[name], value)
        self._prepared = False

    def borrow(self, other: Program, names: Mapping[str, str]) -> None:
        """Where both lay a variable out alike, this program reads the other's memory."""
        lender, lent, unalike = self._loan
        if lender() is not other or lent != names:
            unalike = {name: theirs for name, theirs in names.items() if not self._share(name, other, theirs)}
        for name, theirs in unalike.items():
            self.write(name, other.copy(theirs))
        self._loan, self._prepared = Loan(weakref.ref(other), dict(names), unalike), False

    def _share(self, name: str, other: Program, theirs: str) -> bool:
        if not isinstance(other, CPUProgram) or name in self._unread or theirs in other._unread:
            return False
        if is_alike := (stored := other._stored(theirs)).layout == self._stored(name).layout:
            self._borrowed[name] = stored.memory
            self._point(name, stored.memory)
        return is_alike

    def read(self, name: str) -> np.ndarray:
        return self._unread[name].copy() if name in self._unread else np.asarray(self._stored(name))

    def copy(self, name: str) -> np.ndarray | Copy:
        if name in self._unread:
            return self.read(name)
        stored = self._stored(name)
        return Stored(stored.layout, stored.memory.copy())

    def run(
        self, feeds: Mapping[str, np.ndarray], steps: int, rows: int, iteration: int = 0, first_row: int = 0
    ) -> dict[str, np.ndarray]:
        if (steps, rows) != self._last_call:
            self._measure_call(steps, rows)
        arrays, outputs = [], {}
        for name, dtype, size in self._feed_sizes:
            arrays.append(array := np.ascontiguousarray(feeds[name], dtype))
            if array.size < size:  # kernels check no bounds
                raise ValueError(f"{array.shape} is too small for {steps} steps of {rows} rows of {name!r}")
        for name, dtype, shape in self._output_shapes:
            outputs[name] = array = np.empty(shape, dtype)
            arrays.append(array)
        if not self._prepared:
            team.run(self._preparation, self._launch(1, rows, iteration, first_row, *map(id, arrays)))
            self._prepared = True
        if not self._exchange:
            team.run(self._segments[0].plan, self._launch(steps, rows, iteration, first_row, *map(id, arrays)))
            return outputs
        for step in range(steps):
            remaining = [array[step:] for array in arrays]
            for plan, exchanged in self._segments:
                team.run(plan, self._launch(1, rows, iteration + step, first_row, *map(id, remaining)))
                for blob in exchanged:
                    assert isinstance(blob.primitive, p.AllReduce)
                    self._exchange(self._storage.region(blob).view(blob.dtype), blob.primitive.mode)
        return outputs

    def profile(self, feeds: Mapping[str, np.ndarray], steps: int, rows: int) -> list[tuple[Blob, float]]:
        plans = [plan for plan, _ in self._segments]
        for plan in plans:
            plan.header["timed"], plan.calls["ticks"] = 1, 0
        seconds, ticks = time.perf_counter(), team.ticks()
        try:
            self.run(feeds, steps, rows)
        finally:
            for plan in plans:
                plan.header["timed"] = 0
        share = (time.perf_counter() - seconds) / max(1, team.ticks() - ticks) / steps / self._partition.threads
        calls = (zip(plan.kernels, plan.calls["ticks"].tolist(), strict=True) for plan in plans)
        return [(kernel.results[0], spent * share) for each in calls for kernel, spent in each]

    def _measure_call(self, steps: int, rows: int) -> None:
        """Kept for the next call, since on one row this takes as long as a small net."""
        if rows > self._partition.rows:
            raise ValueError(f"{rows} rows, in a program for {self._partition.rows}")
        feeds, outputs = self._storage.feeds.items(), self._outputs.items()
        self._feed_sizes = [(name, np.dtype(x.dtype), steps * size_of(x.shape, rows)) for name, x in feeds]
        self._output_shapes = [(name, np.dtype(y.dtype), (steps, *with_rows(y.shape, rows))) for name, y in outputs]
        self._last_call = steps, rows

    def _stored(self, name: str) -> Stored:
        stored = self._storage.stored(self._storage.variables[name])
        return Stored(stored.layout, self._borrowed[name]) if name in self._borrowed else stored

    def _point(self, name: str, memory: np.ndarray) -> None:
        start = memory.ctypes.data - self._storage.memory.ctypes.data
        for plan in self._preparation, *(plan for plan, _ in self._segments):
            plan.buffers["start"][plan.slots[self._storage.variables[name]]] = start

    def _segmented(self, stages: list[list[Job]]) -> list[Segment]:
        addresses = {routine.name: self._library.address(routine.name) for routine in self._routines.values()}
        pieces: list[tuple[list[Job], list[Blob]]] = [([], [])]
        for stage in stages:
            jobs, exchanged = pieces[-1]
            jobs += stage
            firsts = (kernel.results[0] for job in stage for kernel in job.kernels)
            exchanged += (blob for blob in firsts if isinstance(blob.primitive, p.AllReduce))
            if exchanged:
                pieces.append(([], []))
        return [
            Segment(Plan(jobs, self._routines, addresses, self._storage, self._partition), exchanged)
            for jobs, exchanged in pieces
        ]


def _work(step: Step, rows: int) -> int:
    """Roughly, in multiply-adds."""
    return sum(
        (VALUE_COST * size_of(blob.shape, rows) + p.multiply_adds(blob.primitive, rows)) * blob.repeats
        for blob in step.blobs()
    )
