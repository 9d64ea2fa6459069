"""Winograd's minimal filtering, F(m, k): `m` outputs of `k` taps from `m + k - 1` products.

It is nested along up to two axes of a convolution, and the others slide as usual, so one path serves every rank. A long
kernel is cut into short ones, and a strided one into its phases. The rounding error stays within 1e-5 of the output's
scale. An output far below that scale is computed again directly: see `transforms`.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from math import inf, prod
from typing import NamedTuple

import numpy as np

from minidl.backends.cpu.primitives import Along, Transform
from minidl.backends.cpu.processor import PRIVATE_CACHE, Processor
from minidl.graph import Blob, Window, primitives as p
from minidl.graph.index import ZERO, Index, Nest, replaced
from minidl.graph.shapes import ceil_div
from minidl.graph.sizes import in_tiles

# Where the polynomials are evaluated, besides infinity, by the number of products. These gave the least error.
_POINTS = {
    4: (0, 1, -1),
    5: (0, 1, -1, 0.5),
    6: (0, 0.75, -0.75, 1.5, -1.5),
    7: (0, 1, -1, 0.5, -0.5, 2),
    8: (0, 1, -1, 2, -2, 0.5, -0.5),
}
_OUTPUTS_FOR_TAPS = {2: (3, 4, 5), 3: (2, 3, 4, 6), 4: (3, 4), 5: (2, 4), 6: (3,), 7: (2,)}
_PIECE = 4  # taps of a long kernel. It equals the outputs of a tile, so that the pieces share the input's tiles.
_LARGE_WEIGHT = 2**22  # values, once transformed
_MOST_POINTS = 36  # of a nested tile: more would cost too many digits

# In multiply-adds of vectors: transforming a vector of a row along one or two axes, and one of a weight, which
# training also transforms back; fetching one of a weight that does not stay in the cache.
_OF_A_ROW, _OF_A_WEIGHT, _FETCHING = {1: 10, 2: 12}, 30, 8


class Filter(NamedTuple):
    """F(outputs, taps) along a spatial axis, for each phase of its `stride`."""

    axis: int
    outputs: int
    taps: int
    stride: int

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1


@dataclass(frozen=True)
class Winograd:
    """Of a convolution's input "x", weight "w" and output "y".

    If `mirrored`, tiles cover the input and not the output: the input's gradient is then a convolution of "y" with the
    reversed weight, whose tiles do not overlap. That takes more tiles if the output is the smaller.
    """

    window: Window
    filters: tuple[Filter, ...]
    mirrored: bool = False

    def tiles(self, each: Filter, times: int = 1) -> int:
        if not self.mirrored:
            return in_tiles(self.window.out[each.axis], each.outputs, times)
        size, trim = self.window.size[each.axis], self.window.pad[each.axis] % each.stride
        return in_tiles(size + trim if trim else size, each.outputs * each.stride, times)

    def pieces(self, each: Filter) -> int:
        return ceil_div(self.window.kernel[each.axis], each.taps * each.stride)

    @property
    def is_cut(self) -> bool:
        return any(self.pieces(each) > 1 for each in self.filters)

    def for_gradient(self, role: str, channels: int, in_bands: bool) -> "Winograd":
        """Where it can, the weight's gradient shares the transform of "y" with the input's."""
        mirrored = replace(self, mirrored=True)
        is_nested, is_split = len(self.filters) > 1, self.is_cut or any(each.stride > 1 for each in self.filters)
        if role == "x":
            return mirrored if is_nested or in_bands or is_split else self
        no_larger = all(mirrored.tiles(each) <= self.tiles(each) for each in self.filters)
        return mirrored if is_nested and no_larger and channels >= 4 and not (in_bands or is_split) else self

    def to(self, role: str) -> Transform:
        return Transform(tuple(self._to(role, each) for each in self.filters))

    def back(self, role: str) -> Transform:
        """The transpose of `to`."""
        return Transform(tuple(self._back(role, each) for each in self.filters))

    def contraction(self, plain: p.Contraction) -> p.Contraction:
        """After the transforms, each point "p" of a tile meets the same point of the weight and no other."""
        assert plain.convolution is not None
        roles, nest = plain.convolution.roles, plain.nest
        for each in self.filters:
            o, t, point, phase = (f"{letter}{each.axis}" for letter in "otph")
            instead = {
                o: [(point, each.points), (o, self.tiles(each))],
                t: [(t, self.pieces(each)), (phase, each.stride)],
            }
            piece = Index.of(t) if self.pieces(each) > 1 else ZERO
            tiles = {"x": Index.of(o) + piece, "w": piece, "y": Index.of(o)}
            tile = {role: tiles[self._part(role)] for role in roles}
            tile |= {role: tile[role] * each.stride + Index.of(phase) for role in "xw"}
            positions = (
                replaced(position, 2 + each.axis, tile[role] * each.points + Index.of(point))
                for role, position in zip(roles, [nest.a, nest.b, nest.out], strict=True)
            )
            nest = Nest(tuple(new for loop in nest.loops for new in instead.get(loop[0], [loop])), *positions)
        return replace(plain, shape=self.to(roles[2]).result(plain.shape), nest=nest)

    def _part(self, role: str) -> str:
        """The part that a role plays in F(m, k)."""
        return {"x": "y", "y": "x"}.get(role, role) if self.mirrored else role

    def _matrix(self, role: str, each: Filter) -> np.ndarray:
        """Phases alternate in what it reads, and follow one another in what it gives."""
        matrix = _matrices(each)[self._part(role)][:, :: -1 if self.mirrored and role == "w" else 1]
        return np.vstack([np.kron(matrix, phase) for phase in np.eye(1 if role == "y" else each.stride)])

    def _to(self, role: str, each: Filter) -> Along:
        matrix, pad, more = self._matrix(role, each), self.window.pad[each.axis], self.pieces(each) - 1
        taps = ceil_div(self.window.kernel[each.axis], each.stride)
        if role == "w":
            step, pad = (-each.taps, each.taps - taps) if self.mirrored else (each.taps, 0)
            return _along(each, (1 + more) * len(matrix), matrix, step * each.stride, pad * each.stride)
        size, step = self.tiles(each, len(matrix)), each.outputs * (each.stride if role == "x" else 1)
        if self._part(role) == "y":
            return _along(each, size, matrix, step)
        pad = taps - 1 - pad // each.stride if self.mirrored else pad
        return _along(each, size + more * len(matrix) if more else size, matrix, step, pad)

    def _back(self, role: str, each: Filter) -> Along:
        matrix, window, (axis, outputs, _, stride) = self._matrix(role, each).T, self.window, each
        size, points = {"x": window.size, "w": window.kernel, "y": window.out}[role][axis], matrix.shape[1]
        if self._part(role) != "x":
            return _along(each, size, matrix, points, trim=window.pad[axis] % stride * (role == "x"))
        # Input tiles overlap, so each tile of the result also gathers from the tiles before it.
        reach = ceil_div(points, outputs)
        matrix = np.hstack(np.split(np.pad(matrix, [(0, reach * outputs - points), (0, 0)]), reach)[::-1])
        return _along(each, size, matrix, points, (reach - 1) * points, window.pad[axis])


def _along(each: Filter, size: int, matrix: np.ndarray, step: int, pad: int = 0, trim: int = 0) -> Along:
    return Along(2 + each.axis, size, tuple(map(tuple, matrix.tolist())), step, pad, trim)


@cache
def _matrices(each: Filter) -> dict[str, np.ndarray]:
    """Lagrange's polynomials, and the powers of the points."""
    points = np.array(_POINTS[each.points], float)
    others = [np.delete(points, at) for at in range(len(points))]

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    x = np.vstack([*(np.append(np.poly(roots)[::-1], 0) for roots in others), np.poly(points)[::-1]])
    scale = [*(np.prod(point - roots) for point, roots in zip(points, others, strict=True)), 1]
    return {"x": x, "w": powers(each.taps) / np.array(scale)[:, None], "y": powers(each.outputs)}


def choose(blob: Blob, processor: Processor, rows: int, training: bool) -> Winograd | None:
    """The cheapest way for batches of `rows` rows, if it clearly beats the plain one."""
    assert isinstance(blob.primitive, p.Contraction) and blob.primitive.convolution
    convolution, window = blob.primitive.convolution, blob.primitive.convolution.window
    in_a_scan = any(x.ndim != 2 + window.rank for x in (blob, *blob.inputs))
    if convolution.filters == convolution.groups or in_a_scan:
        return None
    if blob.origin.part == "forward" and convolution.roles != "xwy":
        return None  # what a layer gives must be checked for lost digits, which only a convolution's output is
    terms, filters = convolution.channels, processor.vectors(convolution.filters // convolution.groups)

    def cost(way: Winograd) -> float:
        """In multiply-adds of vectors, for one row."""
        points, phases = prod(each.points for each in way.filters), prod(each.stride for each in way.filters)
        taps, positions = prod(window.kernel), prod(window.out)
        for each in way.filters:
            taps = taps // window.kernel[each.axis] * way.pieces(each) * each.stride
            positions = positions // window.out[each.axis] * way.tiles(each)
        weights = points * taps * terms * filters
        is_far = weights * processor.lanes > PRIVATE_CACHE
        of_weights = weights * (_OF_A_WEIGHT * (training and points > 1) + _FETCHING * is_far) / rows
        if not way.filters:
            return 0.85 * positions * weights + of_weights
        inputs = 0 if along_positions(way, convolution.channels) else phases * processor.vectors(convolution.channels)
        transformed = points * (inputs + filters * convolution.groups)
        if weights > max(_LARGE_WEIGHT // processor.lanes, rows * positions * transformed):
            return inf  # it would take much memory for little gain
        # Either a large weight is fetched again for each row, or the transformed rows leave the cache.
        spilled = is_far * _FETCHING * min(weights, 2 * positions * transformed)
        return positions * (weights + _OF_A_ROW[len(way.filters)] * transformed) + of_weights + spilled / 2

    choices = [list(_filters(window, axis)) for axis in range(window.rank)]
    nested = (way for n in range(3) for axes in itertools.combinations(choices, n) for way in itertools.product(*axes))
    best = min((Winograd(window, way) for way in nested if prod(each.points for each in way) <= _MOST_POINTS), key=cost)
    return best if best.filters else None


def _filters(window: Window, axis: int) -> Iterator[Filter]:
    stride = window.stride[axis]
    if window.dilation[axis] == 1 and stride <= (4 if window.rank == 1 else 2):  # each mix of phases is more code
        taps = ceil_div(window.kernel[axis], stride)
        yield from (Filter(axis, outputs, taps, stride) for outputs in _OUTPUTS_FOR_TAPS.get(taps, ()))
        if taps > 6:
            yield Filter(axis, _PIECE, _PIECE, stride)


def along_positions(way: Winograd, channels: int) -> bool:
    """Whether the lanes of the input's transform run along the last axis. It then costs next to nothing."""
    return channels < 4 and way.filters[-1].axis < way.window.rank - 1
