"""Where each element of a result reads its inputs, as affine indices. The tuned backends only print these."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from math import gcd, prod
from typing import NamedTuple

from minidl.graph import primitives as p
from minidl.graph.index import ZERO, Index, Nest, Position, offset
from minidl.graph.shapes import ROWS, Shape
from minidl.graph.sizes import in_tiles
from minidl.graph.window import Window

Guard = tuple[Index, int]
"""Holds if the index lies from 0 to below the size."""

_PHASES_WRITTEN_OUT = 4  # each mix of phases is more code, so those of a longer stride are a loop


class Access(NamedTuple):
    """A position, which is padding unless all `guards` hold. Those that cannot fail are left out."""

    position: Position
    guards: tuple[Guard, ...] = ()


def broadcast(position: Position, shape: Shape) -> Position:
    """The position in an input of `shape` that goes with `position` in the result of a map."""
    return tuple(ZERO if size == 1 else index for size, index in zip(shape, position, strict=False))


def viewed(view: p.View, source: Shape, position: Position, time: Index) -> Access:
    """For any view but a `Reshape`, whose input has the shape `source`. `time` is that of the scan around it."""
    match view:
        case p.Rearrange(_, axes):
            return Access(tuple(position[axes.index(axis)] if axis in axes else ZERO for axis in range(len(source))))
        case p.Slice(shape, start, step):
            moved = tuple(index * by + first for index, first, by in zip(position, start, step, strict=True))
            ranges = zip(moved, source, start, step, shape, strict=True)
            guards = [
                (index, size)
                for index, size, first, by, count in ranges
                if size != ROWS and not (0 <= first < size and 0 <= first + by * (count - 1) < size)
            ]
            return Access(moved, tuple(guards))
    return Access((*position, time))


def reshaped_axes(before: Shape, after: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes, before and after, that hold the same values. Rows and axes of 1 are in none."""
    old, new = ([axis for axis, size in enumerate(shape) if size > 1] for shape in (before, after))
    groups = []
    while old:
        ours, theirs = [old.pop(0)], [new.pop(0)]
        while difference := prod(before[axis] for axis in ours) - prod(after[axis] for axis in theirs):
            if difference < 0:
                ours.append(old.pop(0))
            else:
                theirs.append(new.pop(0))
        groups.append((ours, theirs))
    return groups


def reshaped(before: Shape, after: Shape, position: Position) -> list[tuple[list[int], Index]]:
    """Runs of the input's axes, each with the element's number in C order over that run."""
    runs = [
        (old, offset([position[axis] for axis in new], tuple(after[axis] for axis in new)))
        for old, new in reshaped_axes(before, after)
    ]
    return [([0], position[0]), *runs] if ROWS in after else runs


def under_tap(window: Window, position: Position, tap: Position) -> Access:
    """What `tap` of the window at the output `position` sees."""
    spatial = window.inputs(position[2:], tap)
    guards = []
    for axis, (index, size) in enumerate(zip(spatial, window.size, strict=True)):
        least, greatest = (0, window.kernel[axis] - 1) if tap[axis].terms else (tap[axis].constant,) * 2
        reach, pad = (window.out[axis] - 1) * window.stride[axis], window.pad[axis]
        if least * window.dilation[axis] < pad or reach + greatest * window.dilation[axis] - pad >= size:
            guards.append((index, size))
    return Access((*position[:2], *spatial), tuple(guards))


class Covering:
    """The pooling windows that may cover an input `position`: the last one to start, and those before it.

    `counts` has their number along each axis. `divide` gives the quotient and remainder of an index.
    """

    def __init__(self, window: Window, position: Position, divide: Callable[[Index, int], tuple[Index, Index]]) -> None:
        self._window, self._leading = window, position[:2]
        self._lasts = [divide(i + pad, by) for i, pad, by in zip(position[2:], window.pad, window.stride, strict=True)]
        self.counts = tuple(
            len(range(0 if phase.terms else phase.constant, kernel, stride))
            for (_, phase), kernel, stride in zip(self._lasts, window.kernel, window.stride, strict=True)
        )

    def nth(self, back: Sequence[Index]) -> tuple[Access, Position]:
        """The output that lies `back` before the last, and its tap on the input."""
        window, out, tap, guards = self._window, [], [], []
        for axis, (last, phase) in enumerate(self._lasts):
            out.append(last - back[axis])
            tap.append(phase + back[axis] * window.stride[axis])
            lowest, highest = ((window.pad[axis] + end) // window.stride[axis] for end in (0, window.size[axis] - 1))
            if back[axis].terms or lowest < back[axis].constant or highest - back[axis].constant >= window.out[axis]:
                guards.append((out[-1], window.out[axis]))
            if phase.terms:
                guards.append((tap[-1], window.kernel[axis]))
        return Access((*self._leading, *out), tuple(guards)), tuple(tap)


def output_nests(product: p.Contraction) -> list[Nest]:
    """Nests that between them reach each element of the result once, so that each element gathers its own terms.

    Only the gradient of a convolution's input needs this. It then reads `y` out of bounds, and may sum no taps.
    """
    nests = [product.nest]
    if product.convolution:
        for axis in range(product.convolution.window.rank):
            if all(product.nest.out[2 + axis].factor(f"{letter}{axis}") for letter in "ot"):
                nests = [each for nest in nests for each in _phases(nest, product.convolution.window, axis)]
    return nests


def _phases(nest: Nest, window: Window, axis: int) -> Iterator[Nest]:
    """Loops over inputs, at `o * stride + q`. Those a stride apart meet the same taps, and no other tap is visited."""
    stride, dilation, pad = window.stride[axis], window.dilation[axis], window.pad[axis]
    (o, t, q), common = (f"{letter}{axis}" for letter in "otq"), gcd(stride, dilation)

    def form(phase: int) -> tuple[int, int, int, int]:
        """How many inputs and taps it has, its last tap less the phase, and the output that this tap meets first."""
        taps = [tap for tap in range(window.kernel[axis]) if (phase + pad - tap * dilation) % stride == 0]
        last = taps[-1] if taps else phase
        inputs = len(range(phase, window.size[axis], stride))
        return inputs, len(taps), last - phase, (phase + pad - last * dilation) // stride

    at = list(nest.sizes).index(o)
    for (inputs, taps, ahead, first), run in itertools.groupby(range(min(stride, window.size[axis])), form):
        alike = list(run)
        for phases in [alike] if stride > _PHASES_WRITTEN_OUT else [[phase] for phase in alike]:
            phase = Index.of(q) + phases[0]
            values = {
                o: Index.of(o) + Index.of(t) * (dilation // common) + first,
                t: Index.of(t) * -(stride // common) + phase + ahead,
            }
            moved = nest.at(
                values,
                dict([*nest.loops[:at], (q, len(phases)), *nest.loops[at:]])
                | {o: in_tiles(window.size[axis], stride, value=inputs), t: taps},
            )
            out = (*nest.out[: 2 + axis], Index.of(o) * stride + phase, *nest.out[3 + axis :])
            yield Nest(moved.loops, moved.a, moved.b, out)
