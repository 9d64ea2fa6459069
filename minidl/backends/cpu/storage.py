"""Gives each stored blob its place in one block of memory, allocated once."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from minidl.backends.cpu.processor import CACHE_LINE, available_memory
from minidl.backends.cpu.schedule import Job
from minidl.backends.cpu.sharing import Sharing
from minidl.backends.cpu.styles import Layouts
from minidl.graph import Blob, primitives as p
from minidl.graph.fusion import Fused
from minidl.graph.memory import Lifetime, place, too_large

_BYTES = 4


class Address(NamedTuple):
    """In bytes: the fields of `team.BUFFER`. Base 0 is the storage, and the others are the caller's arrays."""

    base: int = 0
    start: int = 0
    row: int = 0
    thread: int = 0
    block: int = 0
    step: int = 0
    step_row: int = 0


class Storage:
    """`stages` are those of a step. Blobs that are written before them, or never, keep their room for good."""

    def __init__(
        self, fused: Fused, stages: list[list[Job]], layouts: Layouts, sharing: Sharing, reuse: bool = True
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
                offsets, size = place(chunks, reuse)
                self._scratch |= offsets
                self._scratch_size = max(self._scratch_size, size)
                for kernel in job.kernels:
                    first |= dict.fromkeys(kernel.writes, number)
                    last |= dict.fromkeys(kernel.reads + kernel.writes, number)

        kept = set(self.variables.values())
        sizes = {
            blob: layouts.of(blob).size * (sharing.rows if blob.has_rows else layouts.of(blob).copies)
            for blob in blobs
            if blob not in self._bases and blob not in self._scratch and self._owner.get(blob, blob) is blob
        }
        lifetimes: dict[Hashable, Lifetime] = {
            "scratch": Lifetime(self._scratch_size * sharing.threads, -1, len(stages))
        }
        for blob, size in sizes.items():
            passing = blob in first and blob not in kept
            lifetimes[blob] = Lifetime(_room(size), *((first[blob], last[blob]) if passing else (-1, len(stages))))
        self._offsets, size = place(lifetimes, reuse)

        if _BYTES * size > (available := available_memory()):
            sizes |= {blob: layouts.of(blob).size * sharing.threads for blob in self._scratch}
            raise too_large(_BYTES * size, available, {blob: _BYTES * size for blob, size in sizes.items()}, "memory")
        self.memory = allocate(size)
        for blob in self.variables.values():
            self.write(blob, np.zeros((), np.float32))
        for blob in blobs:
            if isinstance(blob.primitive, p.Table):
                self.write(blob, blob.primitive.values)

    def address(self, blob: Blob) -> Address:
        layout = self._layouts.of(blob)
        size = _BYTES * layout.size
        row = size * blob.has_rows
        if blob in self._bases:
            return Address(self._bases[blob], row=row, step=size - row, step_row=row)
        if blob in self._scratch:
            start = self._offsets["scratch"] + self._scratch[blob]
            return Address(start=_BYTES * start, thread=_BYTES * self._scratch_size)
        start = self._offsets[self._owner.get(blob, blob)]
        return Address(start=_BYTES * start, row=row, block=size * (layout.copies > 1))

    def region(self, blob: Blob) -> np.ndarray:
        """The memory of a blob without rows."""
        return self.memory[self._offsets[blob] :][: self._layouts.of(blob).size]

    def write(self, blob: Blob, values: np.ndarray) -> None:
        for stored, public in self._pieces(blob, np.broadcast_to(values, blob.shape)):
            _copy(stored, public)

    def read(self, blob: Blob) -> np.ndarray:
        values = np.empty(blob.shape, np.float32)
        for stored, public in self._pieces(blob, values):
            _copy(public, stored)
        return values

    def _pieces(self, blob: Blob, values: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        return self._layouts.of(blob).pieces(self.region(blob), values)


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
    return (-(-size // CACHE_LINE) + 1) * CACHE_LINE
