"""Layers that join, split and rearrange blobs, and simple functions of them. Axis 0 is always the rows."""

import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from math import prod
from typing import Literal

import numpy as np

from minidl.errors import ShapeError, TooShort
from minidl.graph import ROWS, Blob, Shape, ops
from minidl.graph.shapes import describe
from minidl.graph.sizes import Size, VariableSizeError, capacity
from minidl.layers.base import Layer
from minidl.layers.fields import Count, Integer, Integers, Number
from minidl.layers.neurons import WithNeuron
from minidl.layers.scope import Scope
from minidl.layers.scores import class_indices, one_hot
from minidl.layers.spatial import along, per_axis, with_sizes

_OPERATIONS: dict[str, Callable[[Blob, Blob], Blob]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "max": ops.maximum,
}


def within_row(axis: int, x: Blob) -> int:
    if not 0 < abs(axis) < x.ndim:
        raise ShapeError(f"{describe(x.shape)} has no axis {axis} within its rows.")
    return axis % x.ndim


@dataclass(frozen=True, kw_only=True)
class AlongAxis(Layer):
    """A layer that works along `axis`, counted as in NumPy. It cannot be axis 0, the rows."""

    axis: Integer = 1

    def check(self) -> None:
        self.require("axis", self.axis, "another axis than 0, which is the rows")


@dataclass(frozen=True, kw_only=True)
class ElementWise(WithNeuron):
    """Combines two or more bottoms from left to right, each times its number in `coefficients` if those are given.

    The shapes must be equal, unless `broadcast=True` lets axes of size 1 repeat.
    """

    operation: Literal["add", "subtract", "multiply", "divide", "max"] = "add"
    coefficients: tuple[float, ...] | None = None
    broadcast: bool = False

    def check(self) -> None:
        super().check()
        if self.coefficients is not None:
            self.require_numbers("coefficients")
            self.require("coefficients", np.shape(self.coefficients) == (len(self.bottoms),), "one for each bottom")
            self.settle("coefficients", tuple(map(float, self.coefficients)))

    def forward(self, scope: Scope, first: Blob, second: Blob, *others: Blob) -> Blob:
        blobs = [with_sizes(scope, x, first.shape) for x in (first, second, *others)]
        if len({x.ndim if self.broadcast else x.shape for x in blobs}) > 1:
            shapes = " and ".join(dict.fromkeys(describe(x.shape) for x in blobs))
            raise ShapeError(f"its bottoms must have the same {'rank' if self.broadcast else 'shape'}, not {shapes}.")
        if self.coefficients:
            blobs = [x * coefficient for x, coefficient in zip(blobs, self.coefficients, strict=True)]
        return self.activate(scope, reduce(_OPERATIONS[self.operation], blobs))


@dataclass(frozen=True, kw_only=True)
class Concat(AlongAxis):
    """Joins its bottoms along `axis`. A bottom with one value in each row counts as one column."""

    def forward(self, scope: Scope, *bottoms: Blob) -> Blob:
        blobs = [ops.reshape(x, (ROWS, 1)) if x.ndim == 1 else x for x in bottoms]
        axis = within_row(self.axis, blobs[0])
        return ops.concatenate([with_sizes(scope, x, blobs[0].shape, apart=axis) for x in blobs], axis)


@dataclass(frozen=True, kw_only=True)
class Slice(AlongAxis):
    """Cuts its bottom along `axis` into one piece for each top: at `points`, or else into equal pieces.

    A negative point counts from the end.
    """

    points: Integers | None = None

    def check(self) -> None:
        super().check()
        if self.points is not None:
            points, count = per_axis(self.points, 1), max(0, len(self.tops) - 1)
            rising = 0 not in points and all(a < b or a * b < 0 for a, b in itertools.pairwise(points))
            self.require("points", len(points) == count and rising, f"{count} rising numbers, one fewer than its tops")

    def forward(self, scope: Scope, x: Blob) -> list[Blob]:
        axis, pieces = within_row(self.axis, x), len(self.tops)
        size = x.shape[axis]
        if self.points is not None:
            points = [point if point > 0 else size + point for point in per_axis(self.points, 1)]
        elif isinstance(size, Size) or size % pieces == 0:
            scope.require_size(size % pieces, f"it has no {pieces} equal pieces", most=0)
            points = [size // pieces * piece for piece in range(1, pieces)]
        else:
            raise ShapeError(f"axis {axis} of {describe(x.shape)} has no {pieces} equal pieces. Give `points`.")
        ends = list(itertools.pairwise([0, *points, size]))
        if any(capacity(stop - start) < 1 for start, stop in ends):
            raise TooShort(f"points={self.points} lie beyond axis {axis} of {describe(x.shape)}, or do not rise.")
        return [along(x, axis, start, stop - start) for start, stop in ends]


@dataclass(frozen=True, kw_only=True)
class Reshape(Layer):
    """Gives each row the `shape`, in C order. One size may be -1, for whatever is left.

    With `span=(start, stop)`, only the axes `start:stop` are replaced, and a size of 0 keeps the one in its place.
    """

    shape: Integers
    span: tuple[int, int] | None = None

    keeps_values = True

    def check(self) -> None:
        self.settle("shape", shape := per_axis(self.shape, 1))
        valid = shape.count(-1) < 2 and min(shape, default=0) >= -1 and (self.span is not None or 0 not in shape)
        self.require("shape", valid, "the sizes of one row, with at most one -1")
        if self.span is not None:
            self.require_sizes("span")
            self.require("span", np.shape(self.span) == (2,) and self.span[0] <= self.span[1], "(start, stop)")

    def reshaped(self, shape: Shape) -> Shape:
        (start, stop), wanted = self.span or (1, len(shape)), per_axis(self.shape, 1)
        if stop > len(shape) or 0 in wanted[len(shape) - start :]:
            raise ShapeError(f"{wanted} in place of the axes {start}:{stop} needs more axes than {describe(shape)}.")
        sizes = {axis: size or shape[axis] for axis, size in enumerate(wanted, start)}
        # Sizes that are kept cancel, since one that varies cannot be divided by.
        kept = {axis for axis in range(start, stop) if sizes.get(axis) == shape[axis]}
        total = prod(shape[axis] for axis in range(start, stop) if axis not in kept)
        if isinstance(total, Size) and -1 not in wanted:
            raise VariableSizeError(f"shape={wanted} fits one size alone, as it has no -1.")
        left = total // prod(size for axis, size in sizes.items() if axis not in kept and size != -1)
        left = left if capacity(left) else 1
        return (*shape[:start], *(left if size == -1 else size for size in sizes.values()), *shape[stop:])

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return ops.reshape(x, self.reshaped(x.shape))


@dataclass(frozen=True, kw_only=True)
class Flatten(Reshape):
    """Makes each row one axis, in C order; or with `span=(start, stop)`, the axes `start:stop`."""

    shape: Integers = field(default=-1, init=False, repr=False)


@dataclass(frozen=True, kw_only=True)
class Permute(Layer):
    """Puts the axes in the order `axes`, as `numpy.transpose` does. The first is 0."""

    axes: tuple[int, ...]

    keeps_values = True

    def check(self) -> None:
        self.require_sizes("axes", least=0)
        self.settle("axes", axes := per_axis(self.axes, 1))
        valid = axes[:1] == (0,) and sorted(axes) == list(range(len(axes)))
        self.require("axes", valid, "each axis once, with 0 first, such as (0, 2, 1)")

    def forward(self, scope: Scope, x: Blob) -> Blob:
        if len(self.axes) != x.ndim:
            raise ShapeError(f"axes={self.axes} does not name the {x.ndim} axes of {describe(x.shape)}.")
        return ops.rearrange(x, self.axes)


_REDUCTIONS: dict[str, Callable[..., Blob]] = {
    "sum": ops.sum,
    "mean": ops.mean,
    "max": ops.max,
    "abs_sum": lambda x, *axes: ops.sum(abs(x), *axes),
    "square_sum": lambda x, *axes: ops.sum(x * x, *axes),
}


@dataclass(frozen=True, kw_only=True)
class Reduction(Layer):
    """Reduces each row over `axes`, by default all of them. With `keepdims` they stay, with size 1."""

    operation: Literal["sum", "mean", "max", "abs_sum", "square_sum"] = "sum"
    axes: Integers | None = None
    keepdims: bool = False

    def forward(self, scope: Scope, x: Blob) -> Blob:
        axes = range(1, x.ndim) if self.axes is None else [within_row(axis, x) for axis in per_axis(self.axes, 1)]
        return _REDUCTIONS[self.operation](x, axes, self.keepdims)


@dataclass(frozen=True, kw_only=True)
class Power(Layer):
    """`(x * scale + shift) ** power`."""

    power: Number = 1.0
    scale: Number = 1.0
    shift: Number = 0.0

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return (x * self.scale + self.shift) ** self.power


@dataclass(frozen=True, kw_only=True)
class Identity(Layer):
    """Its bottom, under another name. A blob can feed many layers as it is, so there is no need to split it."""

    keeps_values = True

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return x


@dataclass(frozen=True, kw_only=True)
class Softmax(AlongAxis):
    """`exp(x)` over its sum along `axis`."""

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return ops.softmax(x, within_row(self.axis, x))


@dataclass(frozen=True, kw_only=True)
class Argmax(AlongAxis):
    """The position of the first maximum along `axis`, which is dropped."""

    def forward(self, scope: Scope, x: Blob) -> Blob:
        axis = within_row(self.axis, x)
        last = x.shape[axis] - 1
        largest = ops.max(x, axis, keepdims=True)
        ranks = ops.equal(x, largest) * (last - ops.positions(x, axis))
        # Where no value equals the maximum, that is NaN, and so is the result.
        ranks = ops.where(ops.equal(largest, largest), ops.max(ranks, axis, keepdims=True), largest)
        return ops.stop_gradient(ops.sum(last - ranks, axis))


@dataclass(frozen=True, kw_only=True)
class OneHot(Layer):
    """Labels `(rows, *spatial)` or `(rows, 1, *spatial)` as `(rows, n_class, *spatial)` of zeros and ones."""

    n_class: Count

    fixes_channels = True

    def forward(self, scope: Scope, label: Blob) -> Blob:
        spatial = label.shape[2:] if label.shape[1:2] == (1,) else label.shape[1:]
        classes = np.arange(self.n_class).reshape(-1, *[1] * len(spatial))
        label = class_indices(scope, ops.reshape(label, (ROWS, 1, *spatial)), self.n_class)
        return one_hot(scope, label, classes)
