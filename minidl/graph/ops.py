"""The functions that layers, neurons, losses and methods are written with. Their gradients follow."""

import builtins
from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import Literal

import numpy as np

from minidl.errors import ShapeError
from minidl.graph import primitives
from minidl.graph.blob import Blob, Operand, apply, as_blob, made_by, with_rank
from minidl.graph.primitives import ROWS, Map, Shape, describe
from minidl.graph.window import Window

Axes = int | Sequence[int] | None

_JOINED_AT_ONCE = 16  # each element of a concatenation looks at every piece


def full(shape: Shape, value: float) -> Blob:
    return Blob(primitives.Constant(tuple(shape), float(value)))


def constant(values: Operand) -> Blob:
    """A number or an array as a blob."""
    return as_blob(values)


def positions(x: Blob, axis: int) -> Blob:
    """0, 1, 2, … along `axis` of `x`, shaped to broadcast against `x`."""
    (axis,) = _axes(x, axis)
    return as_blob(np.arange(x.shape[axis]).reshape([-1 if each == axis else 1 for each in range(x.ndim)]))


def relu(x: Operand) -> Blob:
    return apply("relu", x)


def floor(x: Operand) -> Blob:
    return apply("floor", x)


def sqrt(x: Operand) -> Blob:
    return apply("sqrt", x)


def exp(x: Operand) -> Blob:
    return apply("exp", x)


def log(x: Operand) -> Blob:
    return apply("log", x)


def tanh(x: Operand) -> Blob:
    return apply("tanh", x)


def erf(x: Operand) -> Blob:
    return apply("erf", x)


def cos(x: Operand) -> Blob:
    return apply("cos", x)


def maximum(a: Operand, b: Operand) -> Blob:
    return apply("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Blob:
    return -maximum(-a, -b)


def equal(a: Operand, b: Operand) -> Blob:
    return apply("equal", a, b)


def where(condition: Operand, a: Operand, b: Operand) -> Blob:
    """`a` where `condition` is not 0, else `b`."""
    return apply("where", condition, a, b)


def sum(x: Blob, axes: Axes = None, keepdims: bool = False) -> Blob:
    return _reduce("sum", x, axes, keepdims)


def max(x: Blob, axes: Axes = None, keepdims: bool = False) -> Blob:
    return _reduce("max", x, axes, keepdims)


def mean(x: Blob, axes: Axes = None, keepdims: bool = False) -> Blob:
    return sum(x, axes, keepdims) * (1 / count(x, axes))


def count(x: Blob, axes: Axes = None) -> Blob | float:
    """How many values a sum over `axes` adds up: a blob if that depends on the number of rows."""
    size = prod(x.shape[axis] for axis in _axes(x, axes))
    return size if size > 0 else sum(full((ROWS,), -size))


def _reduce(mode: Literal["sum", "max"], x: Blob, axes: Axes, keepdims: bool) -> Blob:
    axes = _axes(x, axes)
    if longer := tuple(axis for axis in axes if x.shape[axis] != 1):
        x = Blob(primitives.Reduce(mode, longer), x)
    return x if keepdims else rearrange(x, [axis for axis in range(x.ndim) if axis not in axes])


def _axes(x: Blob, axes: Axes) -> tuple[int, ...]:
    listed = range(x.ndim) if axes is None else [int(axis) for axis in np.atleast_1d(axes)]
    if any(not -x.ndim <= axis < x.ndim for axis in listed):
        raise ShapeError(f"a blob of shape {describe(x.shape)} has no axis {axes}.")
    return tuple(sorted({axis % x.ndim for axis in listed}))


def rearrange(x: Blob, axes: Sequence[int | None]) -> Blob:
    """Permute the axes. None adds an axis of size 1, and an axis of size 1 may be left out."""
    if list(axes) == list(range(x.ndim)):
        return x
    used = [axis for axis in axes if axis is not None]
    if sorted(used) != [axis for axis, size in enumerate(x.shape) if size != 1 or axis in used]:
        raise ShapeError(f"{tuple(axes)} does not name each axis of {describe(x.shape)} once.")
    return Blob(primitives.Rearrange(tuple(1 if axis is None else x.shape[axis] for axis in axes), tuple(axes)), x)


def broadcast(x: Operand, shape: Shape) -> Blob:
    x, shape = as_blob(x), tuple(shape)
    if x.ndim > len(shape) or any(size not in (1, new) for size, new in zip(x.shape[::-1], shape[::-1], strict=False)):
        raise ShapeError(f"{describe(x.shape)} cannot be broadcast to {describe(shape)}: only axes of size 1 repeat.")
    if (x := with_rank(x, len(shape))).shape == shape:
        return x
    axes = tuple(axis if size == shape[axis] else None for axis, size in enumerate(x.shape))
    return Blob(primitives.Rearrange(shape, axes), x)


def reshape(x: Blob, shape: Sequence[int]) -> Blob:
    """The same values in C order. A blob with rows keeps them first: `reshape(x, (ROWS, 4, 5))`."""
    if [size for size in x.shape if size != 1] == [size for size in shape if size != 1]:
        longer = (axis for axis, size in enumerate(x.shape) if size != 1)
        return x if x.shape == tuple(shape) else rearrange(x, [None if size == 1 else next(longer) for size in shape])
    return Blob(primitives.Reshape(tuple(shape)), x)


def per_channel(values: Blob, like: Blob) -> Blob:
    """`(channels,)` shaped to broadcast along axis 1 of `like`."""
    return rearrange(values, [None, 0, *[None] * (like.ndim - 2)])


def crop(x: Blob, start: Sequence[int], shape: Sequence[int]) -> Blob:
    """The box of `shape` whose corner is at `start`. What lies outside `x` is 0, so this pads too."""
    if tuple(shape) == x.shape and not any(start):
        return x
    return Blob(primitives.Shift(tuple(shape), tuple(start), (1,) * x.ndim), x)


def flip(x: Blob, axes: Axes) -> Blob:
    step = tuple(-1 if axis in _axes(x, axes) else 1 for axis in range(x.ndim))
    start = tuple(size - 1 if direction < 0 else 0 for size, direction in zip(x.shape, step, strict=True))
    return Blob(primitives.Shift(x.shape, start, step), x)


def concatenate(blobs: Sequence[Blob], axis: int) -> Blob:
    (axis,) = _axes(blobs[0], axis)
    before, after = blobs[0].shape[:axis], blobs[0].shape[axis + 1 :]
    if any(x.ndim != blobs[0].ndim or (x.shape[:axis], x.shape[axis + 1 :]) != (before, after) for x in blobs):
        shapes = " and ".join(describe(x.shape) for x in blobs)
        raise ShapeError(f"{shapes} cannot be joined along axis {axis}: their other axes differ.")
    while len(blobs) > _JOINED_AT_ONCE:
        blobs = [concatenate(blobs[at : at + _JOINED_AT_ONCE], axis) for at in range(0, len(blobs), _JOINED_AT_ONCE)]
    shape = (*before, builtins.sum(x.shape[axis] for x in blobs), *after)
    start, padded = [0] * len(shape), []
    for x in blobs:
        padded.append(crop(x, start, shape))
        start[axis] -= x.shape[axis]
    return reduce(Blob.__add__, padded)


def gather(x: Blob, index: Blob, axis: int) -> Blob:
    """As `numpy.take_along_axis`, with 0 for an index that is out of range."""
    return Blob(primitives.Gather(_axes(x, axis)[0]), x, with_rank(index, x.ndim))


def convolve(x: Blob, weight: Blob, window: Window, groups: int = 1) -> Blob:
    """`weight` is `(filters, channels / groups, *kernel)`."""
    return Blob(primitives.Convolve(window, x.shape[1], weight.shape[0], groups), x, weight)


def deconvolve(x: Blob, weight: Blob, window: Window, groups: int = 1) -> Blob:
    """The transpose of `convolve`, from `window.out` to `window.size`, with the same weight."""
    return Blob(primitives.ConvolveBack(window, weight.shape[1] * groups, x.shape[1], groups), x, weight)


def inner_product(x: Blob, weight: Blob) -> Blob:
    """`(rows, *inputs)` and `(outputs, *inputs)` give `(rows, outputs)`."""
    return Blob(primitives.Convolve(Window.covering(x.shape[2:]), x.shape[1], weight.shape[0], flat=True), x, weight)


def inner_product_back(x: Blob, weight: Blob) -> Blob:
    """The transpose of `inner_product`: `(rows, outputs)` and `(outputs, *inputs)` give `(rows, *inputs)`."""
    window = Window.covering(weight.shape[2:])
    return Blob(primitives.ConvolveBack(window, weight.shape[1], x.shape[1], flat=True), x, weight)


def sum_pool(x: Blob, window: Window) -> Blob:
    return Blob(primitives.Pool("sum", window), x)


def spread(x: Blob, window: Window) -> Blob:
    """The transpose of `sum_pool`: each value is added to every tap of its window."""
    return Blob(primitives.Unpool(window), x)


def max_pool(x: Blob, window: Window) -> Blob:
    # A ReLU and a bias keep the order within a window, so they can wait until fewer values are left.
    postponed = []
    while x.primitive == Map("relu") or (x.primitive == Map("add") and _adds_bias(x)):
        postponed.append(x)
        x = x.inputs[0]
    pooled = Blob(primitives.Pool("max", window), x)
    for blob in reversed(postponed):
        with made_by(blob.origin):
            pooled = Blob(blob.primitive, pooled, *blob.inputs[1:])
    return pooled


def _adds_bias(total: Blob) -> bool:
    x, bias = total.inputs
    return x.shape == total.shape and prod(bias.shape[2:]) == 1


def stop_gradient(x: Blob) -> Blob:
    return with_gradient(x, [], lambda gradient: [])


def with_gradient(value: Blob, inputs: Sequence[Blob], rule: Callable[[Blob], Sequence[Blob | None]]) -> Blob:
    """`value`, with a gradient of your own: `rule(gradient of value)` gives one for each of `inputs`."""
    return Blob(primitives.Override(rule), value, *inputs)
