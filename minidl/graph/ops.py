"""The functions that layers, neurons, losses and methods are written with. Their gradients follow."""

import builtins
import itertools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import reduce
from math import prod
from numbers import Integral
from typing import Any, Literal

import numpy as np

from minidl.errors import ConfigError, ShapeError
from minidl.graph import contractions, primitives, scans
from minidl.graph.blob import (
    Blob,
    Operand,
    apply,
    as_blob,
    length,
    to_float as to_float,
    to_int as to_int,
    with_rank,
    with_same_sizes,
)
from minidl.graph.shapes import ROWS, Shape, broadcast_shape, describe
from minidl.graph.sizes import Size, capacity
from minidl.graph.subscripts import parse_einsum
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
    if isinstance(x.shape[axis], Size):
        shape = tuple(size if each in (0, axis) else 1 for each, size in enumerate(x.shape))
        return to_float(Blob(primitives.Iota(shape, axis, dtype="int32")))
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


def sigmoid(x: Blob) -> Blob:
    small = exp(-abs(x))  # never overflows
    y = where(x > 0, 1, small) / (1 + small)
    return with_gradient(y, [x], lambda g: [g * y * (1 - y)])


def erf(x: Operand) -> Blob:
    return apply("erf", x)


def cos(x: Operand) -> Blob:
    return apply("cos", x)


def maximum(a: Operand, b: Operand) -> Blob:
    return apply("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Blob:
    return -maximum(-a, -b)


def equal(a: Operand, b: Operand) -> Blob:
    """1 where the values are equal, and else 0."""
    return apply("equal", a, b)


def where(condition: Operand, a: Operand, b: Operand) -> Blob:
    """`a` where `condition` is not 0, else `b`."""
    return apply("where", condition, a, b)


def sum(x: Blob, axes: Axes = None, keepdims: bool = False) -> Blob:
    return _reduce("sum", x, axes, keepdims)


def max(x: Blob, axes: Axes = None, keepdims: bool = False) -> Blob:
    return _reduce("max", x, axes, keepdims)


def mean(x: Blob, axes: Axes = None, keepdims: bool = False) -> Blob:
    number = count(x, axes)
    if isinstance(number, Blob) and number.has_rows and not keepdims:
        number = sum(number, axes)  # drops those axes
    return sum(to_float(x), axes, keepdims) * (1 / number)


def softmax(x: Blob, axis: int = 1) -> Blob:
    powers = exp(x - stop_gradient(max(x, axis, keepdims=True)))
    return powers / sum(powers, axis, keepdims=True)


def count(x: Blob, axes: Axes = None) -> Blob | float:
    """How many values a sum over `axes` adds up: a blob if that depends on the number of rows, or on their sizes."""
    size: Any = prod(x.shape[axis] for axis in _axes(x, axes))
    if isinstance(size, Size):
        return to_float(length(size, x.ndim)) if capacity(size) > 0 else sum(to_float(length(-size)))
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
    """As `numpy.broadcast_to`."""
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
    if tuple(shape) == x.shape and all(first == 0 for first in start):
        return x
    return Blob(primitives.Slice(tuple(shape), tuple(start), (1,) * x.ndim), x)


def flip(x: Blob, axes: Axes) -> Blob:
    step = tuple(-1 if axis in _axes(x, axes) else 1 for axis in range(x.ndim))
    start = tuple(size - 1 if direction < 0 else 0 for size, direction in zip(x.shape, step, strict=True))
    return Blob(primitives.Slice(x.shape, start, step), x)


def concatenate(blobs: Sequence[Blob], axis: int) -> Blob:
    (axis,) = _axes(blobs[0], axis)
    blobs = with_same_sizes(blobs, apart=axis)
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


def gather(x: Blob, index: Operand, axis: int) -> Blob:
    """As `numpy.take_along_axis`, with 0 for an index that is out of range."""
    return Blob(primitives.Gather(_axes(x, axis)[0]), x, _as_index(index, x.ndim))


def scatter_add(values: Blob, index: Operand, axis: int, shape: Shape) -> Blob:
    """The transpose of `gather` from a blob of `shape`: each element adds up the values whose index points at it."""
    (axis,), index = _axes(full(shape, 0), axis), _as_index(index, len(shape))
    picked = broadcast_shape([primitives.Gather(axis).result(shape, index.shape), with_rank(values, len(shape)).shape])
    # Values that share an index, because it repeats along their axis, all go to the same place.
    repeated = tuple(size if each == axis or shape[each] == 1 else 1 for each, size in enumerate(picked))
    index = broadcast(index, broadcast_shape([index.shape, repeated]))
    return Blob(primitives.ScatterAdd(axis, tuple(shape)), broadcast(to_float(values), picked), index)


def _as_index(index: Operand, rank: int) -> Blob:
    is_float = index.dtype == "float32" if isinstance(index, Blob) else np.asarray(index).dtype.kind == "f"
    return with_rank(to_int(floor(index) if is_float else index), rank)


def einsum(subscripts: str, *operands: Operand) -> Blob:
    """As `numpy.einsum`, multiplying from left to right. Rows are axis 0 of the result, unless they are summed."""
    blobs = [to_float(operand) for operand in operands]
    inputs, output = parse_einsum(subscripts, [x.shape for x in blobs])
    x, labels = _contracted_alone(blobs[0], inputs[0], {*output, *itertools.chain(*inputs[1:])})
    for number in range(1, len(blobs)):
        later = {*output, *itertools.chain(*inputs[number + 1 :])}
        y, theirs = _contracted_alone(blobs[number], inputs[number], {*labels, *later})
        sizes = sorted(zip([*labels, *theirs], x.shape + y.shape, strict=True), key=lambda axis: axis[1] != ROWS)
        kept = output if number == len(blobs) - 1 else [label for label in dict(sizes) if label in later]
        x, labels = Blob(contractions.einsum(x.shape, labels, y.shape, theirs, kept), x, y), kept
    return rearrange(x, [labels.index(label) for label in output])


def _contracted_alone(x: Blob, labels: list[str], needed: set[str]) -> tuple[Blob, list[str]]:
    """One operand with the diagonal of each repeated label, and summed over the labels that nothing else has."""
    for axis, label in enumerate(labels):
        if (first := labels.index(label)) != axis:
            if x.shape[first] != x.shape[axis]:
                raise ShapeError(f"the axes of {describe(x.shape)} that are both {label!r} differ in size.")
            x = where(equal(positions(x, first), positions(x, axis)), x, 0)
    summed = [axis for axis, label in enumerate(labels) if label not in needed or labels.index(label) != axis]
    return sum(x, summed), [label for axis, label in enumerate(labels) if axis not in summed]


def convolve(x: Blob, weight: Blob, window: Window, groups: int = 1) -> Blob:
    """`weight` is `(filters, channels / groups, *kernel)`."""
    geometry = primitives.Convolution(window, x.shape[1], weight.shape[0], groups)
    return Blob(contractions.convolution(geometry, x.shape, weight.shape), to_float(x), to_float(weight))


def deconvolve(x: Blob, weight: Blob, window: Window, groups: int = 1) -> Blob:
    """The transpose of `convolve`, from `window.out` to `window.size`, with the same weight."""
    geometry = primitives.Convolution(window, weight.shape[1] * groups, x.shape[1], groups, roles="ywx")
    return Blob(contractions.convolution(geometry, x.shape, weight.shape), to_float(x), to_float(weight))


def inner_product(x: Blob, weight: Blob) -> Blob:
    """`(rows, *inputs)` and `(outputs, *inputs)` give `(rows, outputs)`."""
    return Blob(contractions.inner_product(x.shape, weight.shape), to_float(x), to_float(weight))


def inner_product_back(x: Blob, weight: Blob) -> Blob:
    """The transpose of `inner_product`: `(rows, outputs)` and `(outputs, *inputs)` give `(rows, *inputs)`."""
    shape = (ROWS, *weight.shape[1:])
    product = contractions.inner_product(shape, weight.shape)
    if x.shape != product.shape:
        raise ShapeError(f"a weight {describe(weight.shape)} needs {describe(product.shape)}, not {describe(x.shape)}.")
    return Blob(contractions.transposed(product, 0, shape), to_float(x), to_float(weight))


def sum_pool(x: Blob, window: Window) -> Blob:
    """The sum over each `Window` of `(rows, channels, *spatial)`."""
    return Blob(primitives.Pool("sum", window), to_float(x))


def spread(x: Blob, window: Window) -> Blob:
    """The transpose of `sum_pool`: each value is added to every tap of its window."""
    return Blob(primitives.Unpool(window), to_float(x))


def max_pool(x: Blob, window: Window) -> Blob:
    """The maximum of each `Window` of `(rows, channels, *spatial)`. Padding never wins."""
    return Blob(primitives.Pool("max", window), to_float(x))


def stop_gradient(x: Blob) -> Blob:
    """The same values, through which no gradient flows."""
    return with_gradient(x, [], lambda gradient: [])


def with_gradient(value: Blob, inputs: Sequence[Blob], rule: Callable[[Blob], Sequence[Blob | None]]) -> Blob:
    """`value`, with a gradient of your own: `rule(gradient of value)` gives one for each of `inputs`."""
    return Blob(primitives.Override(rule), value, *inputs)


_in_body: ContextVar[bool] = ContextVar("in_body", default=False)


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    sequences: Any = None,
    *,
    axis: int = -1,
    length: int | None = None,
    reverse: bool = False,
    hoist: bool = True,
) -> tuple[Any, Any]:
    """A loop: `carry, y = step(carry, x)` for each `x` along `axis` of `sequences`, or else `length` times.

    Gives the last carry, and each `y` stacked along `axis`, in the sequences' order even with `reverse`. A carry,
    `x` or `y` is a blob, a tuple of blobs, or None. `step` is called once, so noise that it draws is the same at each
    time: draw it outside, as one more sequence. A scan within a scan is unrolled. Products that need no carry are
    done for all times at once, unless `hoist=False`, which saves their memory.
    """
    timed = [_moved(x, axis, x.ndim - 1) for x in _listed(sequences)]
    if timed and isinstance(times := timed[0].shape[-1], Size):
        timed = [reshape(x, (*x.shape[:-1], times)) if isinstance(x.shape[-1], Size) else x for x in timed]
    lengths = {x.shape[-1] for x in timed} | (set() if length is None else {length})
    steps: Any = lengths.pop() if len(lengths) == 1 else 0
    steps = int(steps) if isinstance(steps, Integral) else steps
    if not isinstance(capacity(steps), Integral) or capacity(steps) < 1:
        given = " and ".join([*(describe(x.shape) for x in _listed(sequences)), f"length={length}"])
        raise ShapeError(f"a scan needs one length of at least 1, from its sequences or `length`, and got {given}.")
    # A weight's gradient must leave a loop whose length varies, since only outside can each row's padding be masked.
    loop = primitives.Scan(steps, reverse, hoist or isinstance(steps, Size))
    ys: Any = None

    def body(carries: list[Blob], xs: list[Blob]) -> tuple[list[Blob], list[Blob]]:
        nonlocal ys
        match step(_like(carry, carries), _like(sequences, xs)):
            case (following, ys):
                found = _listed(following)
            case _:
                raise ConfigError("the step of a scan must return a pair: the next carry, and an output or None.")
        if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in carries]:
            before, after = (", ".join(f"{x.dtype} {describe(x.shape)}" for x in each) for each in (carries, found))
            raise ShapeError(
                f"a scan's carry must keep its shape and type, but {before or None} becomes {after or None}. "
                "Start it as it goes on, for example with ops.full((md.ROWS, 8), 0)."
            )
        return found, _listed(ys)

    trace, token = _unrolled if _in_body.get() else scans.traced, _in_body.set(True)
    try:
        finals, stacks = trace(loop, body, _listed(carry), timed)
    finally:
        _in_body.reset(token)
    return _like(carry, finals), _like(ys, [_moved(y, y.ndim - 1, axis) for y in stacks])


def _unrolled(
    loop: primitives.Scan, body: scans.Body, carries: list[Blob], sequences: list[Blob]
) -> tuple[list[Blob], list[Blob]]:
    steps = {}
    for time in range(loop.length)[:: -1 if loop.reverse else 1]:
        carries, steps[time] = body(carries, [x[..., time] for x in sequences])
    by_output = zip(*(steps[time] for time in range(loop.length)), strict=True)
    return carries, [concatenate([y[..., None] for y in ys], -1) for ys in by_output]


def _listed(given: Any) -> list[Blob]:
    return [] if given is None else list(map(as_blob, given if isinstance(given, tuple | list) else [given]))


def _like(given: Any, blobs: list[Blob]) -> Any:
    return None if given is None else tuple(blobs) if isinstance(given, tuple | list) else blobs[0]


def _moved(x: Blob, source: int, target: int) -> Blob:
    axes = list(range(x.ndim))
    axes.insert(_axes(x, target)[0], axes.pop(_axes(x, source)[0]))
    return rearrange(x, axes)
