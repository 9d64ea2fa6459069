"""PyTorch's convolution, pooling, resizing, normalisation, recurrence and attention."""

import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from math import prod
from typing import Any

import numpy as np

from minidl.graph import Window, ops, sizes
from minidl.interop.imported import networks, structure, windows
from minidl.interop.imported.arithmetic import along, linear, reduce, where
from minidl.interop.imported.aten_arithmetic import Ints, cast, variance
from minidl.interop.imported.aten_structure import chunk, transpose
from minidl.interop.imported.context import CONTEXT
from minidl.interop.imported.structure import concatenate, full, select, stack, unsqueeze
from minidl.interop.imported.tensor import Stored, Tensor, Unsupported, divided, tensor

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
    is_small_image = len(size) == 2 and sizes.capacity(sum(size)) <= 128
    for axis, (n, out) in enumerate(zip(x.shape[2:], size, strict=True), start=2):
        # PyTorch's kernel for small images goes by the sizes where they stay or double, whatever the factor.
        by_size = factors is None or (mode == "nearest" and is_small_image and out in (n, 2 * n))
        if n == out and (mode == "linear" or (by_size and mode != "cubic")):
            continue
        places = cast(structure.arange(out), "float")
        step = tensor(n) / out if by_size else 1 / factors[axis - 2]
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
        source = step * (np.arange(out) + 0.5) - 0.5
        x = windows.filtered(x, axis, source, min(1 / step, 1), mode, -0.5, inside_only=True)
    return x


# Layers


def update(state: Stored, value: Tensor) -> None:
    if value.has_rows:
        raise Unsupported("it keeps values of rows in a buffer.")
    scope, _ = CONTEXT.get().scope, state.blob
    current = scope.state(state.name, state.shape)
    scope.update(current, ops.reshape(cast(value, "float").plain(), current.shape))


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
    y = x * networks.inverse_root(x, range(-len(shape), 0), 2**-23 if eps is None else eps)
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


def projection(x: Tensor, weight: Tensor, bias: Any, part: int, count: int) -> Tensor:
    """One of `count` equal parts of a linear layer's result."""
    return linear(x, chunk(weight, count, 0)[part], None if bias is None else chunk(bias, count, 0)[part])


OPERATIONS: dict[str, Callable[..., Any]] = {
    "minidl.recur": recur,
    "minidl.projection": projection,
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
