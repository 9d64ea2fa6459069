"""Runs a plan: each step is one CUDA graph, and the host fills one bank of batches while the device reads the other."""

import itertools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minidl.backends.base import Exchange, Program
from minidl.backends.gpu.device import Crowded, Device, Node
from minidl.backends.gpu.kernels import Launch
from minidl.backends.gpu.plan import Pause, Plan, aligned, waits
from minidl.backends.gpu.values import CLOCK
from minidl.graph import Shape, memory
from minidl.graph.primitives import size_of, with_rows

SPREAD_UP_TO = 2**31  # bytes. Above this, buffers take turns in one arena, and kernels fill the device one at a time.
BANK_BYTES, BANK_STEPS = 2**23, 8
_ROW_COUNTS_KEPT = 4


class _Parcel:
    """What goes to or from the device for one step, packed for one copy."""

    def __init__(self, shapes: Mapping[Hashable, Shape], rows: int) -> None:
        self.shapes = {key: with_rows(shape, rows) for key, shape in shapes.items()}
        ends = [0, *itertools.accumulate(aligned(4 * size_of(shape, rows)) for shape in shapes.values())]
        self.starts, self.size = dict(zip(shapes, ends, strict=False)), ends[-1]

    def view(self, host: np.ndarray, steps: int, key: Hashable) -> np.ndarray:
        """`key` in each of the first `steps` parcels in `host`, flat."""
        parcels = host[: steps * self.size].reshape(steps, self.size)[:, self.starts[key] :]
        return parcels[:, : 4 * size_of(self.shapes[key], 0)].view(np.float32)


@dataclass
class _Bank:
    """Room for a few steps' parcels, up and down, on both sides, with a stream for the copies."""

    stream: Any
    host_up: np.ndarray
    host_down: np.ndarray
    up: Any
    down: Any


@dataclass
class _Layout:
    """For one number of rows. A graph holds its addresses, so each place in each bank has its own."""

    rows: int
    up: _Parcel
    down: _Parcel
    graphs: dict[tuple[int, int], list[Any]] = field(default_factory=dict)


class GPUProgram(Program):
    def __init__(self, device: Device, plan: Plan, exchange: Exchange | None = None) -> None:
        self._device, self.plan, self._exchange = device, plan, exchange
        self._layouts: dict[int, _Layout] = {}
        device.patiently(self._claim)
        for blob, values in plan.tables.items():
            self._put(blob, values)

    def _claim(self) -> None:
        """Take all the memory that the program will use, or none."""
        device, plan, layout = self._device, self.plan, self._layout(self.plan.rows)
        self._bank_steps = max(1, min(BANK_STEPS, BANK_BYTES // (layout.up.size + layout.down.size)))
        up, down = self._bank_steps * layout.up.size, self._bank_steps * max(layout.down.size, 1)
        fixed = sum(map(aligned, plan.lasting.values())) + 2 * (up + down)
        free, total = device.free_and_total_bytes()
        apart = {key: lifetime.size for key, lifetime in plan.passing.items()}
        self._is_spread = sum(apart.values()) <= min(SPREAD_UP_TO, (free - fixed) // 2)
        offsets, arena = ({}, 0) if self._is_spread else plan.arena()
        if fixed + arena > free:
            error = memory.too_large(fixed + arena, free, plan.bytes_by_blob, f"memory on GPU {device.number}")
            raise error if fixed + arena > total else Crowded(str(error))

        self._functions = device.compile(plan.source, {launch.name for launch in plan.launches})
        sizes = plan.lasting | (apart if self._is_spread else {"arena": arena})
        owned = {key: device.allocate(size) for key, size in sizes.items()}
        self._banks = [
            _Bank(device.stream(), device.pinned(up), device.pinned(down), device.allocate(up), device.allocate(down))
            for _ in range(2)
        ]
        self._owned, self._stream = owned, device.stream()
        self._addresses = {key: each.ptr for key, each in owned.items()}
        self._addresses |= {key: owned["arena"].ptr + start for key, start in offsets.items()}
        for key, size in plan.lasting.items():
            device.zero(self._addresses[key], size, self._stream)

    def write(self, name: str, value: np.ndarray) -> None:
        self._put(("variable", name), np.reshape(value, self.plan.variables[name]))

    def read(self, name: str) -> np.ndarray:
        return self._get(("variable", name), self.plan.variables[name])

    def _put(self, key: Hashable, value: np.ndarray) -> None:
        value = np.ascontiguousarray(value, np.float32)
        with self._device.active():
            self._device.upload(self._addresses[key], value, self._stream)
            self._stream.synchronize()

    def _get(self, key: Hashable, shape: Shape) -> np.ndarray:
        value = np.empty(shape, np.float32)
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
        outputs = {name: np.empty((steps, *layout.down.shapes[blob]), np.float32) for name, blob in names.items()}
        chunks = [range(start, min(start + self._bank_steps, steps)) for start in range(0, steps, self._bank_steps)]
        with self._device.active():
            for number in range(len(chunks) + 2):
                bank = self._banks[number % 2]
                bank.stream.synchronize()  # meanwhile the device has the other bank's steps to run
                if number >= 2:
                    done = chunks[number - 2]
                    for name, blob in names.items():
                        values = layout.down.view(bank.host_down, len(done), blob)
                        outputs[name][done.start : done.stop] = values.reshape(len(done), *layout.down.shapes[blob])
                if number < len(chunks):
                    chunk = chunks[number]
                    clock = layout.up.view(bank.host_up, len(chunk), CLOCK).view(np.uint32)
                    clock[:] = [((iteration + step) % 2**32, first_row) for step in chunk]
                    for name in self.plan.feeds:
                        place = layout.up.view(bank.host_up, len(chunk), ("feed", name))
                        place[:] = np.reshape(feeds[name][chunk.start : chunk.stop], place.shape)
                    self._start(layout, number % 2, len(chunk))
        return outputs

    def _start(self, layout: _Layout, side: int, steps: int) -> None:
        """Queue a filled bank: up on its own stream, the steps on the main one, and down on its own again."""
        device, bank = self._device, self._banks[side]
        device.upload(bank.up.ptr, bank.host_up[: steps * layout.up.size], bank.stream)
        self._stream.wait_event(device.mark(bank.stream))
        for step in range(steps):
            if (side, step) not in layout.graphs:
                layout.graphs[side, step] = self._capture(layout, bank, step)
            for part in layout.graphs[side, step]:
                if not isinstance(part, Pause):
                    part.launch(self._stream)
                elif self._exchange:
                    own, combined = part.buffers
                    value = self._get(own, own.shape)
                    self._exchange(value, part.mode)
                    self._put(combined, value)
        bank.stream.wait_event(device.mark(self._stream))
        device.download(bank.host_down[: steps * layout.down.size], bank.down.ptr, bank.stream)

    def _layout(self, rows: int) -> _Layout:
        if rows not in self._layouts:
            if len(self._layouts) == _ROW_COUNTS_KEPT:
                del self._layouts[min(self._layouts)]
            up: dict[Hashable, Shape] = {("feed", name): shape for name, shape in self.plan.feeds.items()}
            down: dict[Hashable, Shape] = {blob: blob.shape for blob in self.plan.outputs.values()}
            self._layouts[rows] = _Layout(rows, _Parcel(up | {CLOCK: (2,)}, rows), _Parcel(down, rows))
        return self._layouts[rows]

    def _capture(self, layout: _Layout, bank: _Bank, step: int) -> list[Any]:
        """One step as graphs, with the pauses between them."""
        addresses = dict(self._addresses)
        for parcel, room in ((layout.up, bank.up), (layout.down, bank.down)):
            addresses |= {key: room.ptr + step * parcel.size + start for key, start in parcel.starts.items()}

        def node(launch: Launch, after: set[int]) -> Node:
            function, pointers = self._functions[launch.name], [addresses[buffer] for buffer in launch.buffers]
            grid = launch.grid(layout.rows)
            return Node(function, grid, launch.threads, launch.shared_bytes, pointers, layout.rows, after)

        parts: list[Any] = []
        for is_pause, group in itertools.groupby(self.plan.actions, lambda action: isinstance(action, Pause)):
            actions: list[Any] = list(group)
            if is_pause:
                parts += actions
            else:
                after = waits(actions) if self._is_spread else [{n - 1} - {-1} for n in range(len(actions))]
                parts.append(self._device.capture(list(map(node, actions, after))))
        return parts
