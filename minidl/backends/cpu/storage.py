"""Gives each stored blob its place in memory, which is allocated once."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minidl.backends.base import Copy
from minidl.backends.cpu.bands import temporaries
from minidl.backends.cpu.formats import Layouts
from minidl.backends.cpu.jobs import Job
from minidl.backends.cpu.layout import Layout
from minidl.backends.cpu.partition import Partition
from minidl.backends.cpu.processor import CACHE_LINE
from minidl.graph import Blob, primitives as p
from minidl.graph.fusion import Fused
from minidl.graph.memory import Lifetime, place, too_large
from minidl.graph.shapes import ceil_div
from minidl.system import available_memory

_BYTES = 4


class Address(NamedTuple):
    """In bytes: the fields of `tables.BUFFER`."""

    array: int = 0
    start: int = 0
    row: int = 0
    thread: int = 0
    step: int = 0
    step_row: int = 0


@dataclass(frozen=True)
class Stored:
    """The values of a blob without rows, as they lie in memory."""

    layout: Layout
    memory: np.ndarray

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = np.empty(self.layout.shape, dtype or np.float32)
        for stored, public in self.layout.pieces(self.memory, values):
            _copy(public, stored)
        return values

    def is_finite(self) -> bool:
        if np.isfinite(self.memory).all():  # the quick way, though spare lanes may hold anything
            return True
        pieces = self.layout.pieces(self.memory, np.broadcast_to(0, self.layout.shape))
        return all(np.isfinite(stored).all() for stored, _ in pieces)


class Storage:
    """`stages` are those of a step. Blobs that are written before them, or never, keep their room for good."""

    def __init__(
        self, fused: Fused, stages: list[list[Job]], layouts: Layouts, partition: Partition, reuse: bool = True
    ) -> None:
        self._layouts = layouts
        blobs = dict.fromkeys(blob for kernel in fused.kernels for blob in kernel.reads + kernel.writes)
        self.feeds = {x.primitive.name: x for x in blobs if isinstance(x.primitive, p.Feed)}
        self.variables = {x.primitive.name: x for x in blobs if isinstance(x.primitive, p.Variable)} | fused.updates
        self._bases = {blob: 1 + number for number, blob in enumerate([*self.feeds.values(), *fused.outputs.values()])}
        self._owner = {x: self.variables[x.primitive.name] for x in blobs if isinstance(x.primitive, p.Variable)}

        self._scratch: dict[Blob, int] = {}
        self._scratch_size = 0
        first: dict[Blob, int] = {}
        last: dict[Blob, int] = defaultdict(int)
        for number, jobs in enumerate(stages):
            for job in jobs:
                chunks = {blob: life._replace(size=_room(life.size * job.chunk)) for blob, life in job.scratch.items()}
                for at, kernel in enumerate(job.kernels):
                    chunks |= {x: Lifetime(_room(layouts.of(x).size), at, at) for x in temporaries(kernel)}
                offsets, size = place(chunks, reuse)
                self._scratch |= offsets
                self._scratch_size = max(self._scratch_size, size)
                for kernel in job.kernels:
                    first |= dict.fromkeys(kernel.writes, number)
                    last |= dict.fromkeys(kernel.reads + kernel.writes, number)

        kept = set(self.variables.values())
        sizes = {
            blob: layouts.of(blob).size * (partition.rows if blob.has_rows else layouts.of(blob).copies)
            for blob in blobs
            if blob not in self._bases and blob not in self._scratch and self._owner.get(blob, blob) is blob
        }
        lifetimes: dict[Hashable, Lifetime] = {
            "scratch": Lifetime(self._scratch_size * partition.threads, -1, len(stages))
        }
        for blob, size in sizes.items():
            passing = blob in first and blob not in kept
            lifetimes[blob] = Lifetime(_room(size), *((first[blob], last[blob]) if passing else (-1, len(stages))))
        # Variables have a block of their own, so that a program that borrows them does not keep the rest alive.
        lasting, lasting_size = place({blob: lifetimes.pop(blob) for blob in sizes if blob in kept}, reuse)
        self._offsets, size = place(lifetimes, reuse)

        if (needed := _BYTES * (size + lasting_size)) > (available := available_memory()):
            sizes |= {blob: layouts.of(blob).size * partition.threads for blob in self._scratch}
            raise too_large(needed, available, {blob: _BYTES * size for blob, size in sizes.items()}, "memory")
        self.memory, variables = allocate(size), allocate(lasting_size)
        self._regions = {blob: variables[start:][: sizes[blob]] for blob, start in lasting.items()}
        distance = (variables.ctypes.data - self.memory.ctypes.data) // _BYTES
        self._offsets |= {blob: distance + start for blob, start in lasting.items()}
        self._spans = {blob: (self._offsets[blob], self._offsets[blob] + _room(size)) for blob, size in sizes.items()}
        for blob in self.variables.values():
            self.write(blob, np.broadcast_to(np.float32(0), blob.shape))
        for blob in blobs:
            if isinstance(blob.primitive, p.Table):
                self.write(blob, blob.primitive.values.view(np.float32))

    def address(self, blob: Blob) -> Address:
        layout = self._layouts.of(blob)
        size = _BYTES * layout.size
        row = size * blob.has_rows
        if blob in self._bases:
            return Address(self._bases[blob], row=row, step=size - row, step_row=row)
        if blob in self._scratch:
            start = self._offsets["scratch"] + self._scratch[blob]
            return Address(start=_BYTES * start, thread=_BYTES * self._scratch_size)
        return Address(start=_BYTES * self._offsets[self.owner(blob)], row=row)

    def owner(self, blob: Blob) -> Blob:
        """The blob whose memory this one lies in: for a variable, its update."""
        return self._owner.get(blob, blob)

    def span(self, blob: Blob) -> tuple[int, int]:
        """Where the blob starts and ends in the memory that threads share. It is empty if the blob lies elsewhere."""
        return self._spans.get(blob, (0, 0))

    def region(self, blob: Blob) -> np.ndarray:
        """The memory of a blob without rows."""
        if blob not in self._regions:
            self._regions[blob] = self.memory[self._offsets[blob] :][: self._layouts.of(blob).size]
        return self._regions[blob]

    def write(self, blob: Blob, values: np.ndarray | Copy) -> None:
        layout = self._layouts.of(blob)
        if isinstance(values, Stored) and values.layout == layout:
            self.region(blob)[:] = values.memory
            return
        for stored, public in layout.pieces(self.region(blob), np.asarray(values).reshape(blob.shape)):
            _copy(stored, public)

    def stored(self, blob: Blob) -> Stored:
        """A view, which changes as the program runs."""
        return Stored(self._layouts.of(blob), self.region(blob))


def allocate(size: int) -> np.ndarray:
    """Memory that starts on a cache line. What it holds does not matter."""
    memory = np.empty(size + CACHE_LINE, np.float32)
    return memory[-memory.ctypes.data // _BYTES % CACHE_LINE :][:size]


def _copy(target: np.ndarray, source: np.ndarray) -> None:
    """By way of an array with axis 0 last. Turning all of a weight's axes at once misses the cache at every value."""
    if source.ndim > 2:
        source = np.moveaxis(np.ascontiguousarray(np.moveaxis(source, 0, -1)), -1, 0)
    target[...] = source


def _room(size: int) -> int:
    """Whole cache lines, and one more for vectors that are read past the end."""
    return (ceil_div(size, CACHE_LINE) + 1) * CACHE_LINE
