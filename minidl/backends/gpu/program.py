"""Runs a plan as CUDA graphs. Batches are double-buffered: the host fills one bank while the device reads the other."""

import itertools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minidl.backends.base import Copy, Exchange, Program
from minidl.backends.gpu.device import Device, DeviceBusy, Node
from minidl.backends.gpu.kernels import Launch
from minidl.backends.gpu.plan import Plan, aligned, dependencies
from minidl.backends.gpu.values import CLOCK
from minidl.graph import Blob, memory, primitives as p
from minidl.graph.shapes import Shape, size_of, with_rows

ARENA_FROM = 2**31  # bytes. From here on, buffers take turns in one arena, and kernels fill the device one at a time.
BANK_BYTES, BANK_STEPS = 2**23, 8
_ROW_COUNTS_KEPT = 4


class _Packing:
    """Where each array that goes to or from the device for one step lies, so that one copy moves all."""

    def __init__(self, shapes: Mapping[Hashable, Shape], rows: int) -> None:
        self.shapes = {key: with_rows(shape, rows) for key, shape in shapes.items()}
        ends = [0, *itertools.accumulate(aligned(4 * size_of(shape, rows)) for shape in shapes.values())]
        self.starts, self.size = dict(zip(shapes, ends, strict=False)), ends[-1]

    def view(self, host: np.ndarray, steps: int, key: Hashable, dtype: str) -> np.ndarray:
        """`key` in each of the first `steps` steps in `host`, flat."""
        packed = host[: steps * self.size].reshape(steps, self.size)[:, self.starts[key] :]
        return packed[:, : 4 * size_of(self.shapes[key], 0)].view(dtype)


@dataclass
class _Bank:
    """Room for a few steps' arrays, up and down, on both sides, with a stream for the copies."""

    stream: Any
    host_up: np.ndarray
    host_down: np.ndarray
    up: Any
    down: Any


@dataclass
class _Layout:
    """For one number of rows. A graph holds its addresses, so each place in each bank has its own."""

    rows: int
    up: _Packing
    down: _Packing
    graphs: dict[tuple[int, int], list[Any]] = field(default_factory=dict)


class GPUProgram(Program):
    def __init__(self, device: Device, plan: Plan, exchange: Exchange | None = None) -> None:
        self._device, self.plan, self._exchange = device, plan, exchange
        self._layouts: dict[int, _Layout] = {}
        device.retrying(self._allocate)
        for blob, values in plan.tables.items():
            self._put(blob, values)

    def _allocate(self) -> None:
        """Take all the memory that the program will use, or none."""
        device, plan, layout = self._device, self.plan, self._layout(self.plan.rows)
        self._bank_steps = max(1, min(BANK_STEPS, BANK_BYTES // (layout.up.size + layout.down.size)))
        up, down = self._bank_steps * layout.up.size, self._bank_steps * max(layout.down.size, 1)
        fixed = sum(map(aligned, plan.persistent.values())) + 2 * (up + down)
        free, total = device.free_and_total_bytes()
        apart = {key: lifetime.size for key, lifetime in plan.temporary.items()}
        self._has_arena = sum(apart.values()) >= min(ARENA_FROM, (free - fixed) // 2)
        offsets, arena = plan.arena() if self._has_arena else ({}, 0)
        if fixed + arena > free:
            error = memory.too_large(fixed + arena, free, plan.bytes_by_blob, f"memory on GPU {device.number}")
            raise error if fixed + arena > total else DeviceBusy(str(error))

        self._functions = device.compile(plan.source, {launch.name for launch in plan.launches})
        sizes = plan.persistent | ({"arena": arena} if self._has_arena else apart)
        owned = {key: device.allocate(size) for key, size in sizes.items()}
        self._banks = [
            _Bank(device.stream(), device.pinned(up), device.pinned(down), device.allocate(up), device.allocate(down))
            for _ in range(2)
        ]
        self._owned, self._stream = owned, device.stream()
        self._addresses = {key: each.ptr for key, each in owned.items()}
        self._addresses |= {key: owned["arena"].ptr + start for key, start in offsets.items()}
        for key, size in plan.persistent.items():
            device.zero(self._addresses[key], size, self._stream)

    def write(self, name: str, value: np.ndarray | Copy) -> None:
        self._put(("variable", name), np.asarray(value, np.float32).reshape(self.plan.variables[name]))

    def read(self, name: str) -> np.ndarray:
        return self._get(("variable", name), self.plan.variables[name], "float32")

    def _put(self, key: Hashable, value: np.ndarray) -> None:
        value = np.ascontiguousarray(value)
        with self._device.active():
            self._device.upload(self._addresses[key], value, self._stream)
            self._stream.synchronize()

    def _get(self, key: Hashable, shape: Shape, dtype: str) -> np.ndarray:
        value = np.empty(shape, dtype)
        with self._device.active():
            self._device.download(value, self._addresses[key], self._stream)
            self._stream.synchronize()
        return value

    def run(
        self, feeds: Mapping[str, np.ndarray], steps: int, rows: int, iteration: int = 0, first_row: int = 0
    ) -> dict[str, np.ndarray]:
        if not 1 <= rows <= self.plan.rows:
            raise ValueError(f"this program takes 1 to {self.plan.rows} rows, not {rows}")
        layout, names = self._layout(rows), self.plan.outputs
        outputs = {name: np.empty((steps, *layout.down.shapes[blob]), blob.dtype) for name, blob in names.items()}
        chunks = [range(start, min(start + self._bank_steps, steps)) for start in range(0, steps, self._bank_steps)]
        with self._device.active():
            for number in range(len(chunks) + 2):
                bank = self._banks[number % 2]
                bank.stream.synchronize()  # meanwhile the device has the other bank's steps to run
                if number >= 2:
                    done = chunks[number - 2]
                    for name, blob in names.items():
                        values = layout.down.view(bank.host_down, len(done), blob, blob.dtype)
                        outputs[name][done.start : done.stop] = values.reshape(len(done), *layout.down.shapes[blob])
                if number < len(chunks):
                    chunk = chunks[number]
                    clock = layout.up.view(bank.host_up, len(chunk), CLOCK, "uint32")
                    clock[:] = [((iteration + step) % 2**32, first_row) for step in chunk]
                    for name, blob in self.plan.feeds.items():
                        place = layout.up.view(bank.host_up, len(chunk), ("feed", name), blob.dtype)
                        place[:] = np.reshape(feeds[name][chunk.start : chunk.stop], place.shape)
                    self._start(layout, number % 2, len(chunk))
        return outputs

    def _start(self, layout: _Layout, side: int, steps: int) -> None:
        """Queue a filled bank: up on its own stream, the steps on the main one, and down on its own again."""
        device, bank = self._device, self._banks[side]
        device.upload(bank.up.ptr, bank.host_up[: steps * layout.up.size], bank.stream)
        self._stream.wait_event(device.record_event(bank.stream))
        for step in range(steps):
            if (side, step) not in layout.graphs:
                layout.graphs[side, step] = self._capture(layout, bank, step)
            for segment, graph in zip(self.plan.segments, layout.graphs[side, step], strict=True):
                for _ in range(segment.repeats if graph else 0):
                    graph.launch(self._stream)
                if segment.all_reduce is not None:
                    self._all_reduce(segment.all_reduce)
        bank.stream.wait_event(device.record_event(self._stream))
        device.download(bank.host_down[: steps * layout.down.size], bank.down.ptr, bank.stream)

    def _all_reduce(self, blob: Blob) -> None:
        assert self._exchange and isinstance(blob.primitive, p.AllReduce)
        value = self._get(blob.inputs[0], blob.shape, blob.dtype)
        self._exchange(value, blob.primitive.mode)
        self._put(blob, value)

    def _layout(self, rows: int) -> _Layout:
        if rows not in self._layouts:
            if len(self._layouts) == _ROW_COUNTS_KEPT:
                del self._layouts[min(self._layouts)]
            up: dict[Hashable, Shape] = {("feed", name): blob.shape for name, blob in self.plan.feeds.items()}
            down: dict[Hashable, Shape] = {blob: blob.shape for blob in self.plan.outputs.values()}
            self._layouts[rows] = _Layout(rows, _Packing(up | {CLOCK: (2,)}, rows), _Packing(down, rows))
        return self._layouts[rows]

    def _capture(self, layout: _Layout, bank: _Bank, step: int) -> list[Any]:
        """A graph for each segment of one step, or None for an empty one."""
        addresses = dict(self._addresses)
        for packing, room in ((layout.up, bank.up), (layout.down, bank.down)):
            addresses |= {key: room.ptr + step * packing.size + start for key, start in packing.starts.items()}

        def node(launch: Launch, after: set[int]) -> Node:
            function, pointers = self._functions[launch.name], [addresses[buffer] for buffer in launch.buffers]
            grid = launch.grid(layout.rows)
            return Node(
                function, grid, launch.threads, launch.shared_bytes, pointers, (layout.rows, launch.step), after
            )

        def graph(launches: list[Launch]) -> Any:
            after = [{n - 1} - {-1} for n in range(len(launches))] if self._has_arena else dependencies(launches)
            return self._device.capture(list(map(node, launches, after)))

        return [graph(segment.launches) if segment.launches else None for segment in self.plan.segments]
