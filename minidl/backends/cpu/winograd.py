"""Winograd's minimal filtering along one axis of a convolution: `m` outputs of `k` taps from `m + k - 1` products.

The other axes slide as usual. That saves about as much as nesting the method would, while the transforms stay
cheap, the rounding error stays near 1e-6 of the output's scale, and one path serves every rank.
"""

from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from minidl.backends.cpu.primitives import Transform
from minidl.backends.cpu.processor import Processor
from minidl.graph import Window, primitives as p

# Where the polynomials are evaluated, besides infinity, by the number of products. These gave the least error.
_POINTS = {4: (0, 1, -1), 6: (0, 0.75, -0.75, 1.5, -1.5), 8: (0, 1, -1, 2, -2, 0.5, -0.5)}
_POINTS_FOR_TAPS = {3: (4, 6), 4: (6,), 5: (6, 8), 6: (8,), 7: (8,)}


@dataclass(frozen=True)
class Winograd:
    """`to_*` transform an input, weight or output; `from_*` are their transposes, which lead back."""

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
        return -(-self.window.out[self.axis] // self.outputs)

    def to_x(self) -> Transform:
        return self._along(self.tiles * self.points, self._matrices[0], self.outputs, pad=self.window.pad[self.axis])

    def to_w(self) -> Transform:
        return self._along(self.points, self._matrices[1], self.taps)

    def to_y(self) -> Transform:
        return self._along(self.tiles * self.points, self._matrices[2], self.outputs)

    def from_x(self) -> Transform:
        # Input tiles overlap, so each stretch of the result also gathers from the tiles before it.
        reach = -(-self.points // self.outputs)
        back = np.pad(self._matrices[0].T, [(0, reach * self.outputs - self.points), (0, 0)])
        matrix = np.hstack(np.split(back, reach)[::-1])
        size, trim = self.window.size[self.axis], self.window.pad[self.axis]
        return self._along(size, matrix, self.points, pad=(reach - 1) * self.points, trim=trim)

    def from_w(self) -> Transform:
        return self._along(self.taps, self._matrices[1].T, self.points)

    def from_y(self) -> Transform:
        return self._along(self.window.out[self.axis], self._matrices[2].T, self.points)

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


def choose(convolution: p.Convolution, processor: Processor, uses: float) -> Winograd | None:
    """The cheapest way, if it clearly beats the plain one. The weight is transformed once for `uses` rows."""
    window = convolution.window
    if convolution.groups > 1 or convolution.flat:
        return None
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
