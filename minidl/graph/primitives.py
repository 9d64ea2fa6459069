"""The few operations that every layer, gradient and update is made of, each with its shape rule.

All values are float32. Truth is 1 or 0, and an index is a whole number, exact up to 2²⁴.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Literal

import numpy as np

from minidl.errors import ShapeError
from minidl.graph.window import Geometry, Window

Shape = tuple[int, ...]

ROWS = -1
"""The size of axis 0 in a blob with one entry for each row of the batch, however many there are."""


def describe(shape: Shape) -> str:
    """A shape as users read it: `(rows, 20, 24)`."""
    return str(tuple(shape)).replace(f"({ROWS},", "(rows,")


def row_size(shape: Shape) -> int:
    """The number of values in one row, or in all if there are no rows."""
    return abs(prod(shape))


def size_of(shape: Shape, rows: int) -> int:
    """The number of values in a batch of `rows` rows."""
    return row_size(shape) * (rows if ROWS in shape else 1)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def with_rows(shape: Shape, rows: int) -> Shape:
    """The shape of a batch of `rows` rows."""
    return tuple(rows if size == ROWS else size for size in shape)


@dataclass(frozen=True)
class Primitive(Geometry):
    def result(self, *shapes: Shape) -> Shape:
        """The shape of the result, given those of the inputs."""
        raise NotImplementedError


@dataclass(frozen=True)
class Source(Primitive):
    """A primitive without inputs."""

    shape: Shape

    def result(self, *shapes: Shape) -> Shape:
        return self.shape


@dataclass(frozen=True)
class Feed(Source):
    """Given anew at each step: a batch, or a number such as the learning rate."""

    name: str


@dataclass(frozen=True)
class Variable(Source):
    """Kept from step to step: a parameter, or the state of a layer or a method."""

    name: str


@dataclass(frozen=True)
class Constant(Source):
    """The same number everywhere."""

    value: float


@dataclass(frozen=True)
class Table(Source):
    """A fixed array, held as float32 bytes so that equal tables compare equal."""

    content: bytes

    @property
    def values(self) -> np.ndarray:
        return np.frombuffer(self.content, np.float32).reshape(self.shape)


@dataclass(frozen=True)
class Uniform(Source):
    """Random numbers in [0, 1) that depend on `key`, iteration, row and element alone: see `hashing`."""

    key: int


@dataclass(frozen=True)
class Map(Primitive):
    """One function of each element. The inputs are scalars, or have the result's rank and are broadcast.

    One input: copy, relu, abs, floor, sqrt, exp, log, tanh, erf, cos. Two: add, subtract, multiply, divide,
    maximum, less, less_equal, equal. Three: where. NaN passes through relu and maximum.
    """

    function: str

    def result(self, *shapes: Shape) -> Shape:
        return broadcast_shape(shapes)


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    sizes = [set(axis) - {1} for axis in zip(*filter(None, shapes), strict=True)]
    if any(len(axis) > 1 for axis in sizes):
        raise ShapeError(f"the shapes {' and '.join(map(describe, shapes))} do not fit element by element.")
    return tuple(axis.pop() if axis else 1 for axis in sizes)


@dataclass(frozen=True)
class Reduce(Primitive):
    """The sum or maximum over `axes`, which stay with size 1."""

    mode: Literal["sum", "max"]
    axes: tuple[int, ...]

    def result(self, *shapes: Shape) -> Shape:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(shapes[0]))


@dataclass(frozen=True)
class View(Primitive):
    """The values of one input at other indices, with no arithmetic."""

    shape: Shape

    def result(self, *shapes: Shape) -> Shape:
        if ROWS in self.shape[1:] or (ROWS in shapes[0] and not self.keeps_rows(shapes[0])):
            raise ShapeError(f"{describe(shapes[0])} cannot become {describe(self.shape)}: rows stay whole and first.")
        if any(size < 1 and size != ROWS for size in self.shape):
            raise ShapeError(f"{describe(shapes[0])} cannot become {describe(self.shape)}: each size is at least 1.")
        return self.shape

    def keeps_rows(self, before: Shape) -> bool:
        return ROWS in self.shape


@dataclass(frozen=True)
class Rearrange(View):
    """Axis `i` of the result is the input's `axes[i]`, or repeats the input where that is None.

    Axes of the input that are left out have size 1.
    """

    axes: tuple[int | None, ...]

    def keeps_rows(self, before: Shape) -> bool:
        return self.axes[:1] == (0,)


@dataclass(frozen=True)
class Reshape(View):
    """The same values in C order."""

    def result(self, *shapes: Shape) -> Shape:
        if prod(shapes[0]) != prod(self.shape):
            raise ShapeError(f"{describe(shapes[0])} cannot be reshaped to {describe(self.shape)}: the sizes differ.")
        return super().result(*shapes)

    def groups(self, before: Shape) -> list[tuple[list[int], list[int]]]:
        """The shortest runs of axes, before and after, that hold the same values. Rows and axes of 1 are in none."""
        old, new = ([axis for axis, size in enumerate(shape) if size > 1] for shape in (before, self.shape))
        groups = []
        while old:
            ours, theirs = [old.pop(0)], [new.pop(0)]
            while difference := prod(before[axis] for axis in ours) - prod(self.shape[axis] for axis in theirs):
                if difference < 0:
                    ours.append(old.pop(0))
                else:
                    theirs.append(new.pop(0))
            groups.append((ours, theirs))
        return groups


@dataclass(frozen=True)
class Shift(View):
    """`result[i] = x[start + i * step]` on each axis, with steps of ±1, and 0 outside `x`: slice, pad, mirror."""

    start: tuple[int, ...]
    step: tuple[int, ...]

    def result(self, *shapes: Shape) -> Shape:
        if not len(shapes[0]) == len(self.shape) == len(self.start):
            raise ShapeError(f"a box in {describe(shapes[0])} needs a start and a size for each axis.")
        return super().result(*shapes)

    def keeps_rows(self, before: Shape) -> bool:
        return (self.shape[0], self.start[0], self.step[0]) == (ROWS, 0, 1)


@dataclass(frozen=True)
class Gather(Primitive):
    """`(x, index)`: the element of `x` at `index` along `axis`, or 0 if there is none. Other axes broadcast."""

    axis: int

    def result(self, *shapes: Shape) -> Shape:
        x, index = shapes
        if len(index) != len(x):
            raise ShapeError(f"gather cannot pick from {describe(x)} by an index of more axes, {describe(index)}.")
        if x[self.axis] == ROWS:
            raise ShapeError("gather cannot pick among rows: only a sum or a maximum mixes them.")
        return broadcast_shape([(*x[: self.axis], 1, *x[self.axis + 1 :]), index])


@dataclass(frozen=True)
class Convolution(Primitive):
    """The three products of input `x`, weight `w` and output `y`; each is the gradient of the other two.

    `x` is `(rows, channels, *size)`, `w` is `(filters, channels / groups, *kernel)` and `y` is
    `(rows, filters, *out)`. In an inner product, which is `flat`, `y` is `(rows, filters)`.
    """

    window: Window
    channels: int
    filters: int
    groups: int = 1
    flat: bool = False

    @property
    def x_shape(self) -> Shape:
        return (ROWS, self.channels, *self.window.size)

    @property
    def w_shape(self) -> Shape:
        return (self.filters, self.channels // self.groups, *self.window.kernel)

    @property
    def y_shape(self) -> Shape:
        return (ROWS, self.filters, *(() if self.flat else self.window.out))

    @property
    def multiplications(self) -> int:
        """For one row."""
        return prod(self.w_shape) * prod(self.window.out)

    def _checked(self, found: Sequence[Shape], expected: Sequence[Shape], result: Shape) -> Shape:
        if self.channels % self.groups or self.filters % self.groups:
            raise ShapeError(f"{self.groups} groups do not divide {self.channels} channels and {self.filters} filters.")
        if list(found) != list(expected):
            raise ShapeError(
                f"the convolution needs {' and '.join(map(describe, expected))}, "
                f"and got {' and '.join(map(describe, found))}."
            )
        return result


@dataclass(frozen=True)
class Convolve(Convolution):
    """`(x, w)` gives `y`."""

    def result(self, *shapes: Shape) -> Shape:
        return self._checked(shapes, [self.x_shape, self.w_shape], self.y_shape)


@dataclass(frozen=True)
class ConvolveBack(Convolution):
    """`(y, w)` gives `x`: the input's gradient, and a deconvolution."""

    def result(self, *shapes: Shape) -> Shape:
        return self._checked(shapes, [self.y_shape, self.w_shape], self.x_shape)


@dataclass(frozen=True)
class ConvolveWeight(Convolution):
    """`(x, y)` gives `w`, summed over rows: the weight's gradient."""

    def result(self, *shapes: Shape) -> Shape:
        return self._checked(shapes, [self.x_shape, self.y_shape], self.w_shape)


@dataclass(frozen=True)
class Pool(Primitive):
    """The sum or maximum of each window of `(rows, channels, *size)`, without its padding.

    NaN passes through. Windows for pooling, here and below, have a dilation of 1.
    """

    mode: Literal["sum", "max"]
    window: Window

    def result(self, *shapes: Shape) -> Shape:
        return _pooled(shapes[0], self.window, self.window.size, self.window.out)


@dataclass(frozen=True)
class Winner(Primitive):
    """`(x, pooled)`: the number, in C order, of the first tap whose value is the pooled one; 0 if none is."""

    window: Window

    def result(self, *shapes: Shape) -> Shape:
        return shapes[1]


@dataclass(frozen=True)
class Unpool(Primitive):
    """`(y,)` adds each value to every tap of its window, and `(y, winner)` to the winning tap alone."""

    window: Window

    def result(self, *shapes: Shape) -> Shape:
        return _pooled(shapes[0], self.window, self.window.out, self.window.size)


def _pooled(shape: Shape, window: Window, before: Shape, after: Shape) -> Shape:
    if shape[2:] != before:
        raise ShapeError(f"the window is for positions {describe(before)}, and the blob is {describe(shape)}.")
    if set(window.dilation) - {1}:
        raise ShapeError(f"a window for pooling has a dilation of 1, not {window.dilation}.")
    return (*shape[:2], *after)


@dataclass(frozen=True)
class Share(Primitive):
    """`(x, *earlier)`: the sum or maximum of `x` over all processes, taken after the `earlier` ones."""

    mode: Literal["sum", "max"]

    def result(self, *shapes: Shape) -> Shape:
        return shapes[0]


@dataclass(frozen=True)
class Override(Primitive):
    """`(value, *inputs)` gives `value`, whose gradient goes to `inputs` by `rule`. Backends never see it."""

    rule: Callable[[Any], Sequence[Any]]

    def result(self, *shapes: Shape) -> Shape:
        return shapes[0]


def multiply_adds(primitive: Primitive, rows: int) -> int:
    """The work of a product on `rows` rows, and 0 for any other primitive."""
    return rows * primitive.multiplications if isinstance(primitive, Convolution) else 0
