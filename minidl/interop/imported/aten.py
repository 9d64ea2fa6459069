"""PyTorch's operations, by their names in `torch.export`. Nothing here imports PyTorch.

Each function takes all the positional arguments of its schema. A name without an overload stands for all the others.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from math import prod
from typing import Any, NoReturn

import numpy as np

from minidl.errors import ShapeError
from minidl.graph import Blob, Window, ops, sizes
from minidl.graph.shapes import ceil_div
from minidl.interop.imported import arithmetic, networks, structure, windows
from minidl.interop.imported.arithmetic import along, clip, linear, matmul, neuron, norm, reduce, smallest, where
from minidl.interop.imported.context import CONTEXT
from minidl.interop.imported.structure import concatenate, expand, full, move_axis, select, sliced, stack, unsqueeze
from minidl.interop.imported.tensor import BATCH, Stored, Tensor, Unsupported, divided, each, tensor
from minidl.layers import neurons

Ints = Sequence[int]


def cast(x: Any, dtype: str | None = None) -> Tensor:
    if dtype not in (None, "float", "int", "bool"):
        raise Unsupported(f"minidl has no {dtype}.")
    return tensor(x) if dtype is None else arithmetic.cast(x, dtype)  # type: ignore[arg-type]


def mapped(function: Callable[..., Blob]) -> Callable[..., Tensor]:
    """A function of blobs and numbers as one of tensors, with the same signature."""
    return functools.wraps(function)(lambda *operands: each(function, *operands))


def require(size: Any, least: float, most: float, why: str) -> None:
    """PyTorch traced one path through the model's code, and only sizes that take the same path are right."""
    if isinstance(size, sizes.Size):
        CONTEXT.get().scope.require_size(size, why, least, most)
    elif not least <= size <= most:
        raise ShapeError(f"{why}. Import the model with an example of this size.")


def update(state: Stored, value: Tensor) -> None:
    if value.has_rows:
        raise Unsupported("it keeps values of rows in a buffer.")
    scope, _ = CONTEXT.get().scope, state.blob
    current = scope.state(state.name, state.shape)
    scope.update(current, ops.reshape(cast(value, "float").plain(), current.shape))


# Element by element


def divide(a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor":
        return each(operator.floordiv, a, b)
    return each(truncated if rounding_mode else operator.truediv, a, b)


def truncated(a: Blob, b: Any = 1) -> Blob:
    return ops.where(a * b < 0, -(-a // b), a // b)


def rounded(x: Blob) -> Blob:
    """Halves go to the even side."""
    low = ops.floor(x)
    return low + ops.where(ops.equal(x - low, 0.5), low % 2, x - low > 0.5)


def larger(a: Blob, b: Blob) -> Blob:
    """Equal values share the gradient."""
    return ops.where(ops.equal(a, b), (a + b) * 0.5, ops.maximum(a, b))


def hardtanh(x: Blob, low: float, high: float) -> Blob:
    x = ops.relu(x) if low == 0 else ops.where(x <= low, low, x)
    return ops.where(x >= high, high, x)


def hardsigmoid(x: Blob) -> Blob:
    return hardtanh(x + 3, 0, 6) * (1 / 6)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return neuron(neurons.GELU(), x)
    return each(lambda x: x * (0.5 + 0.5 * ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))), x)


def elu(x: Tensor, alpha: float, scale: float, inner: float) -> Tensor:
    return neuron(neurons.ELU(alpha), x if inner == 1 else networks.prelu(x, inner)) * scale


def softplus(x: Blob, beta: float, threshold: float) -> Blob:
    return ops.where(x * beta > threshold, x, neurons.softplus(x * beta) * (1 / beta))


def rrelu(x: Tensor, lower: float, upper: float, training: bool) -> Tensor:
    slope = networks.random(x) * (upper - lower) + lower if training else (lower + upper) / 2
    return networks.prelu(x, slope)


def log1p(x: Blob) -> Blob:
    return ops.where(abs(x) < 1e-2, x * (1 - x * (0.5 - x * (1 / 3))), ops.log(1 + x))


def expm1(x: Blob) -> Blob:
    return ops.where(abs(x) < 1e-2, x * (1 + x * (0.5 + x * (1 / 6))), ops.exp(x) - 1)


def nan_to_num(x: Blob, nan: float | None, high: float | None, low: float | None) -> Blob:
    most = float(np.finfo(np.float32).max)
    x = ops.where(x > most, most if high is None else high, ops.where(x < -most, -most if low is None else low, x))
    return ops.where(ops.equal(x, x), x, nan or 0.0)


def truth(function: Callable[..., Blob]) -> Callable[..., Tensor]:
    def logical(*operands: Any) -> Tensor:
        if any(tensor(x).kind != "bool" for x in operands):
            raise Unsupported("it works on the bits of integers.")
        return each(function, *map(tensor, operands), kind="bool")

    return logical


# Reductions


def reduction(function: Callable[..., Blob]) -> Callable[..., Tensor]:
    def reduced(x: Tensor, axes: Any = None, keepdim: bool = False, *, dtype: str | None = None) -> Tensor:
        return reduce(function, cast(x, dtype), None if axes == [] else axes, keepdim)

    return reduced


def extreme(x: Tensor, axis: int, keepdim: bool, sign: int) -> list[Tensor]:
    """With its index. Of equal values, the first gets the gradient."""
    index = arithmetic.argmax(x * sign, axis, keepdims=True)
    chosen = each(ops.equal, along(structure.arange(x.shape[axis]), axis, x), index)
    value = reduce(ops.max if sign > 0 else smallest, each(ops.stop_gradient, x), axis, keepdims=True)
    value = each(
        lambda value, picked: ops.with_gradient(value, [picked], lambda g: [g]),
        value,
        reduce(ops.sum, where(chosen, x, 0.0), axis, keepdims=True),
    )
    return [y if keepdim else structure.squeeze(y, [axis]) for y in (value, index)]


def variance(x: Tensor, axes: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    def of_blob(x: Blob, axes: Ints, keepdims: bool) -> Blob:
        squares = ops.sum((x - ops.mean(x, axes, keepdims)) ** 2, axes, keepdims)
        return squares / (ops.count(x, axes) - (1 if correction is None else correction))

    return reduce(of_blob, x, axes or None, keepdim)


def with_variance(name: str, result: Callable[[Tensor, Tensor], Any]) -> dict[str, Callable[..., Any]]:
    """The overloads of a function of the variance and the mean."""

    def corrected(x: Tensor, axes: Any, *, correction: float | None = None, keepdim: bool = False) -> Any:
        found = variance(x, axes, correction=correction, keepdim=keepdim)
        return result(found, reduce(ops.mean, x, axes or None, keepdim))

    return {
        f"{name}.correction": corrected,
        f"{name}.dim": lambda x, axes, unbiased, keepdim: corrected(x, axes, correction=unbiased, keepdim=keepdim),
        f"{name}.default": lambda x, unbiased: corrected(x, None, correction=unbiased),
    }


def other_axes(x: Tensor, axis: int) -> list[int]:
    return [other for other in range(x.ndim) if other != x.axis(axis)]


def renorm(x: Tensor, order: float, axis: int, most: float) -> Tensor:
    size = norm(x, order, other_axes(x, axis), keepdims=True)
    return x * each(lambda size: ops.where(size > most, most / (size + 1e-7), 1.0), size)


def cosine_similarity(a: Tensor, b: Tensor, axis: int, eps: float) -> Tensor:
    a, b = (expand(x, y.shape) for x, y in [(a, b), (b, a)])
    return reduce(ops.sum, prod(x / clip(norm(x, 2, axis, keepdims=True), eps) for x in (a, b)), axis)


# Shapes


class RowNumbers:
    """`arange(len(x))`, which can only be the first index in `x[rows, …]`."""

    def __getattr__(self, name: str) -> NoReturn:
        raise Unsupported("it computes with the numbers of rows, so a row's result would depend on its batch.")


def arange(start: Any, stop: Any, step: Any = 1, *, dtype: str | None = None) -> Any:
    if (start, stop, step) == (0, BATCH, 1):
        return RowNumbers()
    count = ceil_div(stop - start, step) if isinstance(step, int) else math.ceil((stop - start) / step)
    return cast(structure.arange(count) * step + start, dtype)


def index(x: Tensor, indices: Sequence[Any]) -> Tensor:
    axes = [axis for axis, each in enumerate(indices) if each is not None]
    if isinstance(indices[0], RowNumbers) and len(indices) == 2 and indices[1].shape == x.shape[:1] == (BATCH,):
        return select(structure.gather(x, expand(along(indices[1], 0, x), (BATCH, 1, *x.shape[2:])), 1), 1, 0)
    if any(indices[axis].kind != "int" for axis in axes) or axes != list(range(axes[0], axes[-1] + 1)):
        raise Unsupported("its indices must be integers, on neighbouring axes.")
    flat = indices[axes[0]]
    for axis in axes[1:]:
        flat = flat * x.shape[axis] + each(operator.mod, indices[axis], x.shape[axis])
    return structure.take(structure.flatten(x, axes[0], axes[-1]), flat, axes[0])


def index_put(x: Tensor, indices: Sequence[Any], value: Tensor, accumulate: bool) -> Tensor:
    *before, mask = indices
    if accumulate or any(before) or mask.kind != "bool" or value.ndim:
        raise Unsupported("only `x[mask] = number` is supported.")
    return where(along(mask, len(before) + mask.ndim - 1, x), value, x)


def slice_scatter(x: Tensor, value: Tensor, axis: int, start: Any, stop: Any, step: int) -> Tensor:
    value, size = expand(value, sliced(x, axis, start, stop, step).shape), x.shape[axis]
    if value.shape[axis] == size:
        return value
    start = 0 if start is None else sizes.greater(size + start, 0) if sizes.capacity(start) < 0 else start

    def placed(y: Tensor) -> Tensor:
        axis_ = y.axis(axis - x.ndim if axis >= 0 else axis)
        y = structure.flatten(structure.pad(unsqueeze(y, axis_ + 1), axis_ + 1, 0, step - 1), axis_, axis_ + 1)
        return structure.pad(y, axis_, start, size - start - y.shape[axis_])

    return where(placed(along(full([value.shape[axis]], 1.0), axis, x)), placed(value), x)


def select_scatter(x: Tensor, value: Tensor, axis: int, at: Any) -> Tensor:
    return slice_scatter(x, unsqueeze(value, axis), axis, at, None if at == -1 else at + 1, 1)


def split(x: Tensor, size: Any, axis: int) -> list[Tensor]:
    if not isinstance(size, list):
        whole, rest = x.shape[axis] // size, x.shape[axis] % size
        size = [size] * whole + [rest] * (rest != 0)
    return structure.split(x, axis, size)


def chunk(x: Tensor, count: int, axis: int) -> list[Tensor]:
    x.within_rows([axis])
    return split(x, ceil_div(x.shape[axis], count), axis)


def transpose(x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return x.transposed(order)


def squeeze(x: Tensor, axes: Any = None) -> Tensor:
    """The rows stay, even if there is only one."""
    listed = range(x.ndim) if axes is None else np.atleast_1d(axes).tolist()
    for size in (x.shape[axis] for axis in listed if x.axis(axis) != x.rows_axis and x.shape[axis] != 1):
        require(size, 2, math.inf, "a size of 1 would be squeezed away")
    return structure.squeeze(x, [axis for axis in listed if x.shape[axis] == 1])


def unflatten(x: Tensor, axis: int, shape: Sequence[Any]) -> Tensor:
    return structure.reshape(x, [*x.shape[: x.axis(axis)], *shape, *x.shape[x.axis(axis) + 1 :]])


def repeat(x: Tensor, times: Sequence[Any]) -> Tensor:
    x = x.with_rank(len(times))
    for axis, count in enumerate(times, start=x.ndim - len(times)):
        x = x if count == 1 else structure.repeat(x, axis, count)
    return x


def roll(x: Tensor, shifts: Ints, axes: Ints) -> Tensor:
    if not axes:
        return roll(x.reshaped([prod(x.shape)]), shifts, [0]).reshaped(x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        if shift := shift % int(x.shape[axis]):
            x = concatenate([sliced(x, axis, -shift), sliced(x, axis, 0, -shift)], axis)
    return x


def unfold(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    starts = structure.arange((x.shape[axis] - size) // step + 1) * step
    return move_axis(structure.take(x, unsqueeze(starts, 1) + np.arange(size), axis), x.axis(axis) + 1, -1)


def triangle(x: Tensor, diagonal: int, keep: Callable[[Blob, int], Blob]) -> Tensor:
    offset = structure.arange(x.shape[-1]) - unsqueeze(structure.arange(x.shape[-2]), 1)
    return where(each(keep, offset, diagonal), x, cast(0, x.kind))


def pad(x: Tensor, widths: Sequence[Any], mode: str, value: float | None) -> Tensor:
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    for number in range(len(widths) // 2):
        x = structure.pad(x, x.ndim - 1 - number, widths[2 * number], widths[2 * number + 1], mode, value or 0.0)
    return x


def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    y = x.reshaped([*batch, channels // factor**2, factor, factor, height, width])
    y = y.transposed([*range(len(batch) + 1), -2, -4, -1, -3])
    return y.reshaped([*batch, channels // factor**2, height * factor, width * factor])


def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    y = x.reshaped([*batch, channels, height // factor, factor, width // factor, factor])
    y = y.transposed([*range(len(batch) + 1), -3, -1, -4, -2])
    return y.reshaped([*batch, channels * factor**2, height // factor, width // factor])


def filled(shape: Sequence[Any], value: Any, dtype: str | None = None) -> Tensor:
    return expand(cast(value, dtype), shape)


def with_fill(name: str, value: float) -> dict[str, Callable[..., Tensor]]:
    return {
        name: lambda shape, *, dtype=None: filled(shape, value, dtype),
        f"{name}_like": lambda x, *, dtype=None: filled(x.shape, value, dtype or x.kind),
        f"new_{name}": lambda x, shape, *, dtype=None: filled(shape, value, dtype or x.kind),
    }


# Windows


def per_axis(rank: int, *given: Ints) -> list[list[int]]:
    return [list(sizes) * (rank if len(sizes) == 1 else 1) for sizes in given]


def window_of(x: Tensor, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil: bool) -> Window:
    kernel, stride, padding, dilation = per_axis(x.ndim - 2, kernel, stride or kernel, padding, dilation)
    return windows.window_of(x, kernel, stride, padding, padding, dilation, ceil)


def batched(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    """PyTorch takes an input with one axis too few as `(channels, *spatial)`, so pooling treats its rows alike."""

    def on_batch(x: Tensor, *arguments: Any) -> Any:
        if x.ndim == rank + 1:
            return structure.squeeze(function(unsqueeze(x, 1), *arguments), [1])
        return function(x, *arguments)

    return on_batch


def convolve(x: Tensor, weight: Tensor, bias: Any, stride: Ints, padding: Any, dilation: Ints, groups: int) -> Tensor:
    stride, dilation = per_axis(weight.ndim - 2, stride, dilation)
    if isinstance(padding, str):
        total = [d * (k - 1) * (padding == "same") for k, d in zip(weight.shape[2:], dilation, strict=True)]
        before, after = [n // 2 for n in total], [n - n // 2 for n in total]
    else:
        before, after = per_axis(weight.ndim - 2, padding, padding)
    return windows.convolve(x, weight, bias, stride, before, after, dilation, groups)


def deconvolve(
    x: Tensor, weight: Tensor, bias: Any, stride: Ints, padding: Ints, extra: Ints, groups: int, dilation: Ints
) -> Tensor:
    stride, padding, extra, dilation = per_axis(weight.ndim - 2, stride, padding, extra, dilation)
    after = list(map(operator.sub, padding, extra))
    return windows.deconvolve(x, weight, bias, stride, padding, after, dilation, groups)


def max_pool(x: Tensor, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil: bool) -> Tensor:
    if list(kernel) == list(x.shape[2:]) and not any(padding) and isinstance(prod(kernel), sizes.Size):
        return reduce(ops.max, x, range(2, x.ndim), keepdims=True)
    return windows.max_pool(x, window_of(x, kernel, stride, padding, dilation, ceil))


def mean_pool(
    x: Tensor, kernel: Ints, stride: Ints, padding: Ints, ceil: bool, count_padding: bool, divisor: int | None = None
) -> Tensor:
    if list(kernel) == list(x.shape[2:]) and not any(padding) and not divisor:
        return reduce(ops.mean, x, range(2, x.ndim), keepdims=True)
    window = window_of(x, kernel, stride, padding, [1], ceil)
    if divisor:
        return windows.sum_pool(x, window) * (1 / divisor)
    return windows.mean_pool(x, window, window.pad if count_padding else None)


def patches(x: Tensor, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Tensor:
    window = window_of(x, kernel, stride, padding, dilation, ceil=False)
    return structure.flatten(structure.flatten(stack(windows.taps(x, window), 2), 3, 4), 1, 2)


def interpolate(x: Tensor, size: Any, corners: bool, factors: Any, mode: str) -> Tensor:
    if size is None:
        ratios = map(Fraction, factors)
        size = [
            n * ratio.numerator // ratio.denominator if isinstance(n, sizes.Size) else int(n * float(ratio))
            for n, ratio in zip(x.shape[2:], ratios, strict=True)
        ]
    whole = list(map(divided, size, x.shape[2:]))
    if mode != "cubic" and not corners and all(isinstance(n, int) for n in whole) and factors in (None, whole):
        return windows.upsample(x, whole, mode.removesuffix("-exact"))
    for axis, (n, out) in enumerate(zip(x.shape[2:], size, strict=True), start=2):
        if n == out and mode != "cubic":
            continue
        places = cast(structure.arange(out), "float")
        step = tensor(n) / out if factors is None else 1 / factors[axis - 2]
        if corners:
            source = places * (tensor(n - 1) / sizes.greater(out - 1, 1))
        else:
            source = places * step if mode == "nearest" else (places + 0.5) * step - 0.5 * (mode != "nearest-exact")
        x = windows.resample(x, axis, source, mode.removesuffix("-exact"))
    return x


def antialiased(x: Tensor, size: Any, corners: bool, factors: Any, mode: str) -> Tensor:
    """The kernel widens as the image shrinks, and is cut off at the edges."""
    if corners:
        raise Unsupported("antialias with align_corners is not supported.")
    for axis, n in enumerate(map(int, x.shape[2:]), start=2):
        out = int(n * factors[axis - 2] if size is None else size[axis - 2])
        step = 1 / factors[axis - 2] if size is None else n / out
        d = abs(np.arange(n) + 0.5 - step * (np.arange(out)[:, None] + 0.5)) / max(step, 1)
        cubic = np.where(d < 1, (1.5 * d - 2.5) * d * d + 1, (((d - 5) * d + 8) * d - 4) * -0.5 * (d < 2))
        weights = cubic if mode == "cubic" else np.maximum(1 - d, 0)
        x = move_axis(matmul(move_axis(x, axis, -1), (weights / weights.sum(1, keepdims=True)).T), -1, axis)
    return x


# Layers


def batch_norm(
    x: Tensor, scale: Any, bias: Any, mean: Any, var: Any, training: bool, momentum: Any, eps: float, cudnn: bool
) -> Tensor:
    """`momentum` may be the buffer that counts batches, for a plain average of them all."""
    if isinstance(count := momentum, Stored):
        momentum = 1 / (count.blob + 1)
        if not CONTEXT.get().scope.is_frozen(mean.name):
            update(count, count + 1)
    return networks.batch_norm(x, scale, bias, mean, var, eps, 1 - momentum, training and networks.is_training())


def instance_norm(
    x: Tensor, scale: Any, bias: Any, mean: Any, var: Any, own: bool, momentum: float, eps: float, cudnn: bool
) -> Tensor:
    if mean is not None:
        if not (own and networks.is_training()) or CONTEXT.get().scope.is_frozen(mean.name):
            return networks.batch_norm(x, scale, bias, mean, var, eps, 1, training=False)
        axes = list(range(2, x.ndim))
        for state, new in ((mean, reduce(ops.mean, x, axes)), (var, variance(x, axes))):
            update(state, state * (1 - momentum) + Tensor(ops.mean(new.plain(), 0)) * momentum)
    return networks.group_norm(x, x.shape[1], scale, bias, eps)


def rms_norm(x: Tensor, shape: Ints, scale: Any, eps: float | None) -> Tensor:
    squares = reduce(ops.mean, x * x, range(-len(shape), 0), keepdims=True)
    y = x * each(lambda squares: 1 / ops.sqrt(squares + (2**-23 if eps is None else eps)), squares)
    return y if scale is None else y * scale


def alpha_dropout(x: Tensor, ratio: float, training: bool, axes: int | None = None) -> Tensor:
    if not networks.drops(ratio, training):
        return x
    alpha, like = 1.7580993408473766, x if axes is None else along(full(x.shape[:axes], 0.0), axes - 1, x)
    scale = ((1 - ratio) * (1 + ratio * alpha**2)) ** -0.5
    return (where(networks.kept(like, ratio), x, -alpha) + alpha * ratio) * scale


def embedding(table: Tensor, tokens: Tensor, padding: int, by_frequency: bool, sparse: bool) -> Tensor:
    if by_frequency:
        raise Unsupported("scale_grad_by_freq=True is not supported.")
    return networks.embedding(table, tokens, None if padding < 0 else padding)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Any,
    dropout: float,
    causal: bool,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        keys, values = (structure.repeat(x, -3, queries.shape[-3] // x.shape[-3], True) for x in (keys, values))
    return networks.attend(queries, keys, values, mask, causal, scale, dropout)


def recur(
    cell: Any,
    x: Tensor,
    start: Sequence[Tensor],
    weights: Sequence[Tensor],
    biased: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    directions, each_has, finals = 1 + bidirectional, 4 if biased else 2, []
    if len(weights) != layers * directions * each_has:
        raise Unsupported("proj_size is not supported.")
    x = x if batch_first else transpose(x, 0, 1)
    for layer in range(layers):
        x, sequences = networks.dropout(x, dropout * (layer > 0), training), []
        for n in range(layer * directions, (layer + 1) * directions):
            own, first = weights[n * each_has : (n + 1) * each_has], [select(state, 0, n) for state in start]
            sequence, final = networks.recur(cell, x, own, first, reverse=n % directions == 1)
            sequences.append(sequence)
            finals.append(final)
        x = concatenate(sequences, 2)
    return [x if batch_first else transpose(x, 0, 1), *(stack(states, 0) for states in zip(*finals, strict=True))]


def advance(cell: Any, x: Tensor, state: Any, weight_ih: Any, weight_hh: Any, bias_ih: Any, bias_hh: Any) -> Any:
    state = state if cell == "lstm" else [state]
    return networks.advanced(cell, state, linear(x, weight_ih, bias_ih), linear(state[0], weight_hh, bias_hh))


def added_product(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return matmul(a, b) * alpha + (bias * beta if beta else 0)


def bernoulli(x: Tensor, chance: Any = None) -> Tensor:
    return each(operator.lt, networks.random(x), x if chance is None else chance)


def same(x: Any) -> Any:
    return x


SIZES: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "neg", "pow")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_")},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc")},
    "sym_float": lambda size: float(size),
    "sym_int": lambda size: int(size),
    "_sym_sqrt": math.sqrt,
    "sym_max": lambda a, b: max(a, b) if isinstance(a + b, float) else sizes.greater(a, b),
    "sym_min": lambda a, b: min(a, b) if isinstance(a + b, float) else sizes.lesser(a, b),
    "sym_sum": lambda terms: sum(terms),
}

OPERATIONS: dict[str, Callable[..., Any]] = {
    # What the reader adds
    **{f"size.{name}": function for name, function in SIZES.items()},
    "constant": tensor,
    "cast": cast,
    "rows": lambda: BATCH,
    "require": require,
    "update": update,
    "rows_first": lambda x: move_axis(x, x.rows_axis or 0, 0),
    "minidl.recur": recur,
    # Arithmetic
    "add": lambda a, b, alpha=1: a + (b if alpha == 1 else tensor(b) * alpha),
    "sub": lambda a, b, alpha=1: a - (b if alpha == 1 else tensor(b) * alpha),
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": mapped(lambda a, b: a * b),
    **dict.fromkeys(["div", "true_divide"], divide),
    "floor_divide": mapped(lambda a, b: a // b),
    "remainder": mapped(lambda a, b: ops.constant(a) % b),
    "fmod": mapped(lambda a, b: a - truncated(a, b) * b),
    "addcmul": lambda x, a, b, *, value=1: x + a * b * value,
    "lerp": lambda a, b, weight: a + (b - a) * weight,
    "pow": arithmetic.power,
    "neg": mapped(lambda x: -x),
    "abs": mapped(lambda x: abs(x)),
    "sign": mapped(lambda x: (x > 0) - (x < 0)),
    "square": mapped(lambda x: x * x),
    "reciprocal": mapped(lambda x: 1 / x),
    "rsqrt": mapped(lambda x: 1 / ops.sqrt(x)),
    **{name: mapped(getattr(ops, name)) for name in ("sqrt", "exp", "log", "cos", "erf", "floor", "tanh", "sigmoid")},
    "sin": mapped(lambda x: ops.cos(x - math.pi / 2)),
    "log2": mapped(lambda x: ops.log(x) * (1 / math.log(2))),
    "log10": mapped(lambda x: ops.log(x) * (1 / math.log(10))),
    "log1p": mapped(log1p),
    "expm1": mapped(expm1),
    "ceil": mapped(lambda x: -ops.floor(-x)),
    "trunc": mapped(truncated),
    "round": mapped(rounded),
    "nan_to_num": lambda x, *fills: each(lambda x: nan_to_num(x, *fills), x),
    **dict.fromkeys(["maximum", "max.other"], mapped(larger)),
    **dict.fromkeys(["minimum", "min.other"], mapped(lambda a, b: -larger(-a, -b))),
    **dict.fromkeys(["clamp", "clip", "clamp_min"], clip),
    "clamp_max": lambda x, high: clip(x, None, high),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, cast(value, x.kind), x),
    **{name: partial(each, getattr(operator, name), kind="bool") for name in ("lt", "le", "gt", "ge")},
    "eq": partial(each, ops.equal, kind="bool"),
    "ne": partial(each, lambda a, b: 1 - ops.equal(a, b), kind="bool"),
    "isnan": mapped(lambda x: 1 - ops.equal(x, x)),
    "isinf": mapped(lambda x: ops.equal(abs(x), math.inf)),
    "isfinite": mapped(lambda x: abs(x) < math.inf),
    "bitwise_not": truth(lambda x: 1 - x),
    **dict.fromkeys(["bitwise_and", "__and__"], truth(operator.mul)),
    **dict.fromkeys(["bitwise_or", "__or__"], truth(ops.maximum)),
    "logical_not": mapped(lambda x: ops.equal(x, 0)),
    "logical_and": lambda a, b: cast(a, "bool") * cast(b, "bool"),
    "logical_or": lambda a, b: cast(a, "bool") + cast(b, "bool"),
    # Activations
    "relu": mapped(ops.relu),
    "relu6": mapped(lambda x: hardtanh(x, 0, 6)),
    "hardtanh": mapped(hardtanh),
    "hardsigmoid": mapped(hardsigmoid),
    "hardswish": mapped(lambda x: x * hardsigmoid(x)),
    "leaky_relu": lambda x, slope: neuron(neurons.LeakyReLU(slope), x),
    "prelu": lambda x, slope: networks.prelu(x, along(slope, min(1, x.ndim - 1), x)),
    "rrelu": rrelu,
    "elu": elu,
    "selu": lambda x: neuron(neurons.ELU(1.6732632423543772), x) * 1.0507009873554805,
    "celu": lambda x, alpha: where(each(operator.gt, x, 0), x, each(expm1, clip(x, None, 0.0) / alpha) * alpha),
    "gelu": gelu,
    "silu": partial(neuron, neurons.SiLU()),
    "mish": mapped(lambda x: x * ops.tanh(neurons.softplus(x))),
    "softplus": mapped(softplus),
    "log_sigmoid": mapped(lambda x: -neurons.softplus(-x)),
    "threshold": mapped(lambda x, threshold, value: ops.where(x <= threshold, value, x)),
    "hardshrink": mapped(lambda x, limit: ops.where(abs(x) <= limit, 0, x)),
    "softshrink": mapped(lambda x, limit: ops.relu(x - limit) - ops.relu(-x - limit)),
    "glu": lambda x, axis: each(lambda a, b: a * ops.sigmoid(b), *chunk(x, 2, axis)),
    "softmax": lambda x, axis, dtype: arithmetic.softmax(cast(x, dtype), axis),
    "log_softmax": lambda x, axis, dtype: arithmetic.log_softmax(cast(x, dtype), axis),
    # Reductions and products
    "sum": reduction(ops.sum),
    "mean": reduction(ops.mean),
    **dict.fromkeys(["amax", "max.default"], reduction(ops.max)),
    **dict.fromkeys(["amin", "min.default"], reduction(smallest)),
    "any": reduction(lambda x, axes, keepdims: ops.max(abs(x), axes, keepdims)),
    "all": reduction(lambda x, axes, keepdims: smallest(abs(x), axes, keepdims)),
    "logsumexp": reduction(arithmetic.log_sum_exp),
    "max.dim": partial(extreme, sign=1),
    "min.dim": partial(extreme, sign=-1),
    "argmax": lambda x, axis, keepdim: arithmetic.argmax(x, axis, keepdim),
    "argmin": lambda x, axis, keepdim: arithmetic.argmax(x * -1, axis, keepdim),
    **with_variance("var", lambda variance, mean: variance),
    **with_variance("std", lambda variance, mean: each(neurons.safe_sqrt, variance)),
    **with_variance("var_mean", lambda variance, mean: [variance, mean]),
    **with_variance("std_mean", lambda variance, mean: [each(neurons.safe_sqrt, variance), mean]),
    "linalg_vector_norm": lambda x, order, axes, keepdim: norm(x, order, axes or None, keepdim),
    "cumsum": lambda x, axis, *, dtype=None: arithmetic.cumulative_sum(cast(x, dtype), axis),
    "renorm": renorm,
    "_weight_norm": lambda v, g, axis: v * (g / norm(v, 2, None if axis == -1 else other_axes(v, axis), True)),
    "cosine_similarity": cosine_similarity,
    "pairwise_distance": lambda a, b, order, eps, keepdim: norm(a - b + eps, order, -1, keepdim),
    "linear": linear,
    "bilinear": lambda a, b, w, bias: arithmetic.with_bias(arithmetic.einsum("...i,oij,...j->...o", a, w, b), bias, -1),
    **dict.fromkeys(["matmul", "mm", "bmm", "mv", "dot", "vdot"], matmul),
    **dict.fromkeys(["addmm", "baddbmm"], added_product),
    "outer": lambda a, b: unsqueeze(a, 1) * b,
    "einsum": lambda subscripts, operands, *, path=None: arithmetic.einsum(subscripts, *operands),
    # Shapes
    "sym_size": lambda x, axis: x.shape[axis],
    "sym_numel": lambda x: prod(x.shape),
    **dict.fromkeys(["alias", "clone", "contiguous", "lift_fresh_copy"], same),
    "detach": mapped(ops.stop_gradient),
    "copy": lambda x, value: filled(x.shape, value, x.kind),
    **dict.fromkeys(["view.default", "reshape", "_unsafe_view"], structure.reshape),
    **dict.fromkeys(["view_as", "reshape_as"], lambda x, like: structure.reshape(x, like.shape)),
    "flatten": structure.flatten,
    "unflatten": unflatten,
    "squeeze": squeeze,
    "unsqueeze": unsqueeze,
    "permute": Tensor.transposed,
    **dict.fromkeys(["transpose", "swapaxes", "swapdims"], transpose),
    **dict.fromkeys(["t", "numpy_T", "matrix_H"], lambda x: x.transposed(range(x.ndim)[::-1])),
    "mT": lambda x: transpose(x, -2, -1),
    **dict.fromkeys(["movedim.int", "moveaxis.int"], move_axis),
    **dict.fromkeys(["expand", "broadcast_to"], lambda x, shape: expand(x, [1 if n == -1 else n for n in shape])),
    "expand_as": lambda x, like: expand(x, like.shape),
    **dict.fromkeys(["repeat", "tile"], repeat),
    "repeat_interleave.self_int": lambda x, times, axis, *, output_size=None: structure.repeat(x, axis, times, True),
    "slice": sliced,
    "narrow.default": lambda x, axis, start, count: sliced(x, axis, start, None if start == -count else start + count),
    "select": select,
    "slice_scatter": slice_scatter,
    "select_scatter": select_scatter,
    **dict.fromkeys(["split", "split_with_sizes"], split),
    **dict.fromkeys(["chunk", "unsafe_chunk"], chunk),
    "unbind": lambda x, axis: [select(x, axis, at) for at in range(x.shape[axis])],
    **dict.fromkeys(["cat", "concat", "concatenate"], concatenate),
    "stack": stack,
    "flip": structure.flip,
    "roll": roll,
    "unfold": unfold,
    "triu": partial(triangle, keep=operator.ge),
    "tril": partial(triangle, keep=operator.le),
    "index": index,
    "index_put": index_put,
    "index_select": lambda x, axis, indices: structure.take(x, indices.with_rank(1), axis),
    "gather": lambda x, axis, indices, *, sparse_grad=False: structure.gather(x, indices, axis),
    "one_hot": lambda x, count: each(ops.equal, unsqueeze(x, -1), structure.arange(count)),
    "pad": pad,
    "constant_pad_nd": lambda x, widths, value: pad(x, widths, "constant", value),
    "pixel_shuffle": pixel_shuffle,
    "pixel_unshuffle": pixel_unshuffle,
    "channel_shuffle": lambda x, groups: transpose(unflatten(x, 1, [groups, -1]), 1, 2).reshaped(x.shape),
    # New values
    **with_fill("zeros", 0.0),
    **with_fill("ones", 1.0),
    **with_fill("empty", 0.0),
    "full": filled,
    "full_like": lambda x, value, *, dtype=None: filled(x.shape, value, dtype or x.kind),
    "new_full": lambda x, shape, value, *, dtype=None: filled(shape, value, dtype or x.kind),
    "fill": lambda x, value: filled(x.shape, value, x.kind),
    "zero": lambda x: filled(x.shape, 0, x.kind),
    "scalar_tensor": lambda value, *, dtype=None: cast(value, dtype or "float"),
    "arange.default": lambda stop, *, dtype=None: arange(0, stop, dtype=dtype),
    "arange": arange,
    "rand": lambda shape, *, dtype=None: networks.random(filled(shape, 0.0, dtype)),
    "randn": lambda shape, *, dtype=None: networks.random(filled(shape, 0.0, dtype), normal=True),
    "rand_like": lambda x, *, dtype=None: networks.random(cast(x, dtype)),
    "randn_like": lambda x, *, dtype=None: networks.random(cast(x, dtype), normal=True),
    "uniform": lambda x, low, high: networks.random(x) * (high - low) + low,
    "normal.default": lambda x, mean, std: networks.random(x, normal=True) * std + mean,
    "bernoulli": bernoulli,
    # Layers
    **{f"conv{rank}d": convolve for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": deconvolve for rank in (1, 2, 3)},
    **{f"max_pool{rank}d": batched(max_pool, rank) for rank in (1, 2, 3)},
    **{f"avg_pool{rank}d": batched(mean_pool, rank) for rank in (1, 2, 3)},
    **{f"adaptive_avg_pool{rank}d": partial(windows.adaptive_pool, mode="mean") for rank in (1, 2, 3)},
    **{f"adaptive_max_pool{rank}d": partial(windows.adaptive_pool, mode="max") for rank in (1, 2, 3)},
    "im2col": patches,
    **{
        f"{name}{rank}d.vec": lambda x, size, factors, mode=mode: interpolate(x, size, False, factors, mode)
        for name, mode in [("upsample_nearest", "nearest"), ("_upsample_nearest_exact", "nearest-exact")]
        for rank in (1, 2, 3)
    },
    **{f"upsample_{name}d.vec": partial(interpolate, mode="linear") for name in ("linear1", "bilinear2", "trilinear3")},
    "upsample_bicubic2d.vec": partial(interpolate, mode="cubic"),
    **{f"_upsample_bi{mode}2d_aa.vec": partial(antialiased, mode=mode) for mode in ("linear", "cubic")},
    "batch_norm": batch_norm,
    "instance_norm": instance_norm,
    "layer_norm": lambda x, shape, w, b, eps, cudnn: networks.layer_norm(x, range(-len(shape), 0), w, b, eps),
    "group_norm": lambda x, groups, w, b, eps, cudnn: networks.group_norm(x, groups, w, b, eps),
    "rms_norm": rms_norm,
    "dropout": networks.dropout,
    "feature_dropout": partial(networks.dropout, axes=2),
    "alpha_dropout": alpha_dropout,
    "feature_alpha_dropout": partial(alpha_dropout, axes=2),
    "embedding": embedding,
    "scaled_dot_product_attention": attend,
    **{f"{cell}_cell": partial(advance, cell.removeprefix("rnn_")) for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
}
