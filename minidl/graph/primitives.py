"""The few operations that every layer, gradient and update is made of, each with its shape rule.

Values are float32, or int32 where they must be exact. Truth is a float32 1 or 0.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, Literal

import numpy as np

from minidl.errors import ShapeError
from minidl.graph.index import Nest
from minidl.graph.shapes import ROWS, Shape, broadcast_shape, capacities, describe
from minidl.graph.sizes import Size
from minidl.graph.window import Geometry, Window

DType = Literal["float32", "int32"]

COMPARISONS = ("less", "less_equal", "equal")
INTEGER_FUNCTIONS = ("copy", "relu", "abs", "add", "subtract", "multiply", "floor_divide", "maximum", "where", "mask")
LEAST_INTEGER = -(2**31)


@dataclass(frozen=True)
class Primitive(Geometry):
    def result(self, *shapes: Shape) -> Shape:
        """The shape of the result, given those of the inputs."""
        return shapes[0]

    def result_type(self, *dtypes: DType) -> DType:
        return dtypes[0] if dtypes else "float32"


@dataclass(frozen=True)
class Source(Primitive):
    """A primitive without inputs. A `Feed`, `Constant` or `Table` may be int32."""

    shape: Shape
    dtype: DType = field(default="float32", kw_only=True)

    def result(self, *shapes: Shape) -> Shape:
        return self.shape

    def result_type(self, *dtypes: DType) -> DType:
        return self.dtype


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
    """A fixed array, held as bytes so that equal tables compare equal."""

    content: bytes

    @property
    def values(self) -> np.ndarray:
        return np.frombuffer(self.content, self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Uniform(Source):
    """Random numbers in [0, 1) that depend on `key`, iteration, row and element alone: see `hashing`."""

    key: int


@dataclass(frozen=True)
class Length(Source):
    """Each row's true `size`, as int32 of shape `(rows,)`. Backends never see it."""

    size: Size


@dataclass(frozen=True)
class Iota(Source):
    """0, 1, 2, … as int32 along `axis`, whose size varies. Backends never see it."""

    axis: int


@dataclass(frozen=True)
class Map(Primitive):
    """One function of each element. The inputs are scalars, or have the result's rank and are broadcast.

    One input: copy, relu, abs, floor, sqrt, exp, log, tanh, erf, cos, to_int, to_float. Two: add, subtract, multiply,
    divide, floor_divide, maximum, less, less_equal, equal. Three: where, and mask, which is a where that
    fills the padding of rows with a constant. NaN passes through relu and maximum.

    Inputs have one type, but for the condition of `where`, which is float32. Comparisons and `INTEGER_FUNCTIONS` take
    int32, which wraps around. floor_divide takes nothing else, and gives 0 for a divisor of 0. to_int rounds toward 0,
    and gives `LEAST_INTEGER` for NaN and for what int32 cannot hold.
    """

    function: str

    def result(self, *shapes: Shape) -> Shape:
        return broadcast_shape(shapes)

    def result_type(self, *dtypes: DType) -> DType:
        if self.function in INTEGER_FUNCTIONS:
            return dtypes[-1]
        return "int32" if self.function == "to_int" else "float32"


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
        if any(size < 1 and size != ROWS for size in capacities(self.shape)):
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
    """The same values in C order. If sizes vary, only rows for which both shapes hold as many can be given."""

    def result(self, *shapes: Shape) -> Shape:
        before, after = prod(shapes[0]), prod(self.shape)
        if type(before) is not type(after) or prod(capacities(shapes[0])) != prod(capacities(self.shape)):
            raise ShapeError(f"{describe(shapes[0])} cannot be reshaped to {describe(self.shape)}: the sizes differ.")
        return super().result(*shapes)


@dataclass(frozen=True)
class Slice(View):
    """`result[i] = x[start + i * step]` on each axis, and 0 outside `x`. So it also pads and mirrors."""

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
    """`(x, index)`: the element of `x` at the int32 `index` along `axis`, or 0 if there is none.

    The other axes broadcast.
    """

    axis: int

    def result(self, *shapes: Shape) -> Shape:
        x, index = shapes
        if len(index) != len(x):
            raise ShapeError(f"an index of more axes, {describe(index)}, cannot point into {describe(x)}.")
        if x[self.axis] == ROWS:
            raise ShapeError("an index cannot pick among rows: only a sum or a maximum mixes them.")
        return broadcast_shape([(*x[: self.axis], 1, *x[self.axis + 1 :]), index])


@dataclass(frozen=True)
class ScatterAdd(Primitive):
    """`(values, index)`: the transpose of a `Gather` from an `x` of `shape`. `values` has that gather's shape.

    Each element of the result adds up the float32 values that point at it, in a fixed order.
    """

    axis: int
    shape: Shape

    def result(self, *shapes: Shape) -> Shape:
        values, index = shapes
        if Gather(self.axis).result(self.shape, index) != values:
            raise ShapeError(
                f"values of shape {describe(values)} with an index of shape {describe(index)} cannot be added along "
                f"axis {self.axis} of {describe(self.shape)}."
            )
        return self.shape


@dataclass(frozen=True)
class Convolution(Geometry):
    """What makes a contraction one of the three products of a convolution, each the gradient of the other two.

    `x` is `(rows, channels, *size)`, `w` is `(filters, channels / groups, *kernel)` and `y` is `(rows, filters, *out)`.
    `roles` says which of them the two inputs and the result are.
    """

    window: Window
    channels: int
    filters: int
    groups: int = 1
    roles: str = "xwy"

    @property
    def shapes(self) -> dict[str, Shape]:
        return {
            "x": (ROWS, self.channels, *self.window.size),
            "w": (self.filters, self.channels // self.groups, *self.window.kernel),
            "y": (ROWS, self.filters, *self.window.out),
        }


@dataclass(frozen=True)
class Contraction(Primitive):
    """`(a, b)`: every product of float32 arrays. Either input may have rows, and the result may sum over them.

    Without a `convolution`, each index is one loop or 0, as in an einsum. With one, the arrays may have one more axis
    at the end than it says: the steps of a scan.
    """

    shape: Shape
    nest: Nest
    convolution: Convolution | None = None

    def result(self, *shapes: Shape) -> Shape:
        return self.shape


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
class Argmax(Primitive):
    """`(x, pooled)`: the number, in C order and as a float32, of the first tap whose value is the pooled one, or 0."""

    window: Window

    def result(self, *shapes: Shape) -> Shape:
        return shapes[1]


@dataclass(frozen=True)
class Unpool(Primitive):
    """`(y,)` adds each value to every tap of its window, and `(y, argmax)` to that tap alone."""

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
class AllReduce(Primitive):
    """`(x, *earlier)`: the sum or maximum of `x` over all processes, taken after the `earlier` ones."""

    mode: Literal["sum", "max"]


@dataclass(frozen=True)
class Override(Primitive):
    """`(value, *inputs)` gives `value`, whose gradient goes to `inputs` by `rule`. Backends never see it."""

    rule: Callable[[Any], Sequence[Any]]


@dataclass(frozen=True, eq=False)
class Scan:
    """A loop over the times 0 to `length` - 1, or the other way. Sequences have time as their last axis.

    Its body is part of the graph: the blobs that depend on a `Carry` or a `Current`, up to a `Final` or a `Stack`.
    So every pass works inside a loop as it does outside, and a gradient can ask for any of the body's values.
    """

    length: int
    reverse: bool = False
    hoist: bool = True  # whether work may leave the loop, to be done for all times at once


@dataclass(frozen=True)
class Carry(Primitive):
    """`(first,)`: `first` in the first step, and then what the `Recurrence` gave it in the step before."""

    scan: Scan
    number: int


@dataclass(frozen=True)
class Current(View):
    """`(sequence,)`: its entry for the present time."""

    scan: Scan


@dataclass(frozen=True)
class Recurrence(Primitive):
    """`(*carries, *their next values)`: closes the loop. It has no value."""

    scan: Scan

    def result(self, *shapes: Shape) -> Shape:
        return ()


@dataclass(frozen=True)
class Final(Primitive):
    """`(carry, recurrence)`: the carry after the last step."""

    scan: Scan


@dataclass(frozen=True)
class Stack(Primitive):
    """`(value, recurrence)`: the sequence of the value at each time."""

    scan: Scan

    def result(self, *shapes: Shape) -> Shape:
        return (*shapes[0], self.scan.length)


def multiply_adds(primitive: Primitive, rows: int) -> int:
    """The work of a product on `rows` rows, and 0 for any other primitive."""
    return primitive.nest.multiply_adds(rows) if isinstance(primitive, Contraction) else 0
