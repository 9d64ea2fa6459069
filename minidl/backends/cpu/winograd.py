"""Winograd's minimal filtering along one axis of a convolution: `m` outputs of `k` taps from `m + k - 1` products.

The other axes slide as usual. That saves about as much as nesting the method would, while the transforms stay
cheap, the rounding error stays near 1e-6 of the output's scale, and one path serves every rank. An output far
below that scale is computed again directly: see `transforms`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np

from minidl.backends.cpu.primitives import Transform
from minidl.backends.cpu.processor import Processor
from minidl.graph import Blob, Window, primitives as p
from minidl.graph.index import Index, Nest, replaced
from minidl.graph.shapes import ceil_div
from minidl.graph.sizes import in_tiles

# Where the polynomials are evaluated, besides infinity, by the number of products. These gave the least error.
_POINTS = {4: (0, 1, -1), 6: (0, 0.75, -0.75, 1.5, -1.5), 8: (0, 1, -1, 2, -2, 0.5, -0.5)}
_POINTS_FOR_TAPS = {3: (4, 6), 4: (6,), 5: (6, 8), 6: (8,), 7: (8,)}


@dataclass(frozen=True)
class Winograd:
    window: Window
    axis: int
    points: int

    @property
    def taps(self) -> int:
        return self.window.kernel[self.axis]

    @property
    def outputs(self) -> int:
        """Of one tile."""
        return self.points - self.taps + 1

    @property
    def tiles(self) -> int:
        return in_tiles(self.window.out[self.axis], self.outputs)

    def to(self, role: str) -> Transform:
        """Transforms the input "x", the weight "w" or the output "y"."""
        matrix = self._matrices["xwy".index(role)]
        if role == "w":
            return self._along(self.points, matrix, self.taps)
        size = in_tiles(self.window.out[self.axis], self.outputs, self.points)
        return self._along(size, matrix, self.outputs, self.window.pad[self.axis] * (role == "x"))

    def back(self, role: str) -> Transform:
        """The transpose of `to`."""
        matrix = self._matrices["xwy".index(role)].T
        if role != "x":
            return self._along(self.taps if role == "w" else self.window.out[self.axis], matrix, self.points)
        # Input tiles overlap, so each tile of the result also gathers from the tiles before it.
        reach = ceil_div(self.points, self.outputs)
        matrix = np.hstack(np.split(np.pad(matrix, [(0, reach * self.outputs - self.points), (0, 0)]), reach)[::-1])
        size, trim = self.window.size[self.axis], self.window.pad[self.axis]
        return self._along(size, matrix, self.points, pad=(reach - 1) * self.points, trim=trim)

    def contraction(self, plain: p.Contraction) -> p.Contraction:
        """After the transforms, each point "p" of a tile meets the same point of the weight and no other."""
        assert plain.convolution is not None
        (o, t), point, roles = (f"{letter}{self.axis}" for letter in "ot"), Index.of("p"), plain.convolution.roles
        instead = {o: ("p", self.points), t: (o, self.tiles)}
        positions = (
            replaced(position, 2 + self.axis, point if role == "w" else Index.of(o) * self.points + point)
            for role, position in zip(roles, [plain.nest.a, plain.nest.b, plain.nest.out], strict=True)
        )
        nest = Nest(tuple(instead.get(loop[0], loop) for loop in plain.nest.loops), *positions)
        return replace(plain, shape=self.to(roles[2]).result(plain.shape), nest=nest)

    def _along(self, size: int, matrix: np.ndarray, step: int, pad: int = 0, trim: int = 0) -> Transform:
        return Transform(2 + self.axis, size, tuple(map(tuple, matrix.tolist())), step, pad, trim)

    @cached_property
    def _matrices(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For input, weight and output: Lagrange's polynomials, and the powers of the points."""
        points = np.array(_POINTS[self.points], float)
        others = [np.delete(points, each) for each in range(len(points))]

        def powers(count: int) -> np.ndarray:
            return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

        x = np.vstack([*(np.append(np.poly(roots)[::-1], 0) for roots in others), np.poly(points)[::-1]])
        scale = [*(np.prod(point - roots) for point, roots in zip(points, others, strict=True)), 1]
        return x, powers(self.taps) / np.array(scale)[:, None], powers(self.outputs)


def choose(blob: Blob, processor: Processor, uses: float) -> Winograd | None:
    """The cheapest way, if it clearly beats the plain one. The weight is transformed once for `uses` rows."""
    assert isinstance(blob.primitive, p.Contraction) and blob.primitive.convolution
    convolution, window = blob.primitive.convolution, blob.primitive.convolution.window
    if (
        convolution.groups > 1
        or convolution.filters == 1
        or any(x.ndim != 2 + window.rank for x in (blob, *blob.inputs))
    ):
        return None
    if blob.origin.part == "forward" and convolution.roles != "xwy":
        return None  # what a layer gives must be checked for lost digits, which only a convolution's output is
    channels, filters = processor.vectors(convolution.channels), processor.vectors(convolution.filters)
    if convolution.channels < 4 and window.rank > 1:
        channels = 0  # the lanes run along a spatial axis then, and the input's transform costs next to nothing

    def cost(way: Winograd) -> float:
        """In multiply-adds of vectors, for one row."""
        weights = prod(window.kernel) // way.taps * convolution.channels * filters
        positions = prod(window.out) // window.out[way.axis] * way.tiles
        return way.points * (positions * (weights + 10 * (channels + filters)) + 30 * weights / uses)

    ways = [
        Winograd(window, axis, points)
        for axis in range(window.rank)
        if window.stride[axis] == window.dilation[axis] == 1 and (channels or axis < window.rank - 1)
        for points in _POINTS_FOR_TAPS.get(window.kernel[axis], ())
    ]
    best = min(ways, key=cost, default=None)
    plain = prod(window.out) * prod(window.kernel) * convolution.channels * filters
    return best if best and cost(best) < 0.85 * plain else None
