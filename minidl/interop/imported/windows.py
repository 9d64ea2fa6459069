"""Convolution, pooling and resampling of `(batch, channels, *spatial)`. Geometry has one number for each axis."""

import functools
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from minidl.errors import ShapeError
from minidl.graph import Blob, Window, ops
from minidl.graph.sizes import Size, capacity, lesser
from minidl.interop.imported.arithmetic import along, cast, clip, reduce, where, with_bias
from minidl.interop.imported.structure import arange, pad, sliced, take
from minidl.interop.imported.tensor import Tensor, Unsupported, by_rows, divided, each, spelled, tensor
from minidl.layers import Upsample
from minidl.layers.spatial import MAX_RANK

Ints = Sequence[int]


def window_of(
    x: Tensor, kernel: Ints, stride: Ints, before: Ints, after: Ints, dilation: Ints, ceil: bool = False
) -> Window:
    """With `ceil`, a last window may hang over the end, unless it starts in the padding."""
    _check(x, kernel, stride, before, after, dilation)
    outs = []
    for n, k, s, first, last, d in zip(x.shape[2:], kernel, stride, before, after, dilation, strict=True):
        room = first + last - (k - 1) * d - 1
        outs.append((n + (lesser(room + s - 1, max(first - 1, room)) if ceil else room)) // s + 1)
    if min(map(capacity, outs)) < 1:
        raise ShapeError(f"the kernel {tuple(kernel)} does not fit in {spelled(x.shape)}. Use a larger input.")
    return Window(x.shape[2:], tuple(outs), tuple(kernel), tuple(stride), tuple(before), tuple(dilation))


def _check(x: Tensor, kernel: Ints, stride: Ints, before: Ints, after: Ints, dilation: Ints) -> None:
    if not 1 <= len(kernel) <= MAX_RANK or {x.ndim - 2, *map(len, (stride, before, after, dilation))} != {len(kernel)}:
        raise Unsupported(f"it needs a batch, channels and 1 to 3 axes like its kernel, not {spelled(x.shape)}.")
    if any(isinstance(size, Size) for size in (*kernel, *before)):
        raise Unsupported("its kernel or padding would differ from row to row.")
    if min(*kernel, *stride, *dilation) < 1:
        raise ShapeError("its kernel, stride and dilation must be at least 1.")


def _weight(weight: Any) -> Blob:
    if (weight := tensor(weight)).has_rows:
        raise Unsupported("its weight differs from row to row.")
    return weight.plain()


def convolve(
    x: Tensor, weight: Any, bias: Any, stride: Ints, before: Ints, after: Ints, dilation: Ints, groups: int = 1
) -> Tensor:
    window = window_of(x, weight.shape[2:], stride, before, after, dilation)
    return with_bias(by_rows(lambda x: ops.convolve(x, _weight(weight), window, groups), x), bias)


def deconvolve(
    x: Tensor, weight: Any, bias: Any, stride: Ints, before: Ints, after: Ints, dilation: Ints, groups: int = 1
) -> Tensor:
    """`before` and `after` are cut from the result. So output padding makes `after` less, or negative."""
    _check(x, kernel := weight.shape[2:], stride, before, after, dilation)
    axes = zip(x.shape[2:], kernel, stride, before, after, dilation, strict=True)
    size = tuple((n - 1) * s + (k - 1) * d + 1 - first - last for n, k, s, first, last, d in axes)
    if min(map(capacity, size)) < 1:
        raise ShapeError(f"its padding leaves nothing of {spelled(x.shape)}.")
    window = Window(size, x.shape[2:], kernel, tuple(stride), tuple(before), tuple(dilation))
    return with_bias(by_rows(lambda x: ops.deconvolve(x, _weight(weight), window, groups), x), bias)


def max_pool(x: Tensor, window: Window) -> Tensor:
    if set(window.dilation) == {1}:
        return by_rows(lambda x: ops.max_pool(x, window), x)
    return functools.reduce(lambda a, b: where(each(Blob.__gt__, b, a), b, a), taps(x, window, -np.inf))


def sum_pool(x: Tensor, window: Window) -> Tensor:
    if set(window.dilation) == {1}:
        return by_rows(lambda x: ops.sum_pool(x, window), x)
    return functools.reduce(Tensor.__add__, taps(x, window))


def taps(x: Tensor, window: Window, fill: float = 0.0) -> list[Tensor]:
    """For each position in the kernel, the value there in every window."""
    found = [x]
    for axis in range(window.rank):
        size, out, k, s, before, d = (each[axis] for each in vars(window).values())
        reach = (out - 1) * s + 1
        padded = [pad(y, axis + 2, before, reach + (k - 1) * d - before - size, value=fill) for y in found]
        found = [sliced(pad(y, axis + 2, -t * d, (t + 1 - k) * d), axis + 2, step=s) for y in padded for t in range(k)]
    return found


def mean_pool(x: Tensor, window: Window, after: Ints | None = None) -> Tensor:
    """Padding counts if `after` gives its width at the end. What hangs over that never counts."""
    total, counts = sum_pool(x, window), []
    for axis in range(window.rank):
        size, out, k, s, before, d = (each[axis] for each in vars(window).values())
        low, high = (0, size) if after is None else (-before, size + after[axis])
        if isinstance(size, Size):
            places = [along(arange(out), axis + 2, x) * s + (t * d - before) for t in range(k)]
            counts.append(sum(each(lambda at, high, low=low: (at >= low) * (at < high), at, high) for at in places))
        else:
            places = np.add.outer(np.arange(out) * s, np.arange(k) * d - before)
            count = ((places >= low) & (places < high)).sum(1).reshape(-1, *[1] * (window.rank - axis - 1))
            counts.append(k if (count == k).all() else count)
    return total * (1 / prod(counts))


def adaptive_pool(x: Tensor, size: Sequence[Any], mode: str) -> Tensor:
    """The `"mean"` or `"max"` of cells that give the last axes this size, as PyTorch lays them."""
    axes, function = range(x.ndim - len(size), x.ndim), ops.mean if mode == "mean" else ops.max
    if whole := [axis for axis, out in zip(axes, size, strict=True) if out == 1]:
        x = reduce(function, x, whole, keepdims=True)
    kernel = [divided(x.shape[axis], out) for axis, out in zip(axes, size, strict=True)]
    if axes.start == 2 and all(isinstance(k, int) for k in kernel) and set(kernel) != {1}:
        window = window_of(x, kernel, kernel, [0] * len(size), [0] * len(size), [1] * len(size))
        return mean_pool(x, window) if mode == "mean" else max_pool(x, window)
    for axis, out in zip(axes, size, strict=True):
        if (n := x.shape[axis]) != out:
            starts, stops = np.arange(out) * int(n) // out, -(-np.arange(1, out + 1) * n // out)
            places = starts[:, None] + np.arange((stops - starts).max())
            cells, inside = take(x, np.minimum(places, n - 1), axis), places < stops[:, None]
            if mode == "mean":
                x = reduce(ops.sum, cells * along(inside / inside.sum(1)[:, None], axis + 1, cells), axis + 1)
            else:
                x = reduce(ops.max, where(along(inside, axis + 1, cells), cells, -np.inf), axis + 1)
    return x


def upsample(x: Tensor, factor: Ints, mode: str) -> Tensor:
    """By whole factors, as the layer `Upsample` does."""
    layer = Upsample(name="upsample", factor=tuple(factor), mode=mode)  # type: ignore[arg-type]
    return by_rows(lambda x: layer.forward(None, x), x)  # type: ignore[arg-type]


def resample(x: Tensor, axis: int, source: Any, mode: str, cubic: float = -0.75) -> Tensor:
    """The values at the coordinates `source`, an array or a tensor with one axis. Beyond an end lies the last value.

    `"nearest"` rounds them down; the others are `"linear"` and `"cubic"`, whose kernel has the coefficient `cubic`.
    """
    source = cast(source, "float")
    first = each(ops.floor, source)
    offsets = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}[mode]
    terms = []
    for offset in offsets:
        y = take(x, clip(cast(first, "int") + offset, 0, x.shape[axis] - 1), axis)
        if mode != "nearest":
            distance = each(abs, source - first - offset)
            y = y * along(1 - distance if mode == "linear" else each(_cubic, distance, cubic), axis, y)
        terms.append(y)
    return functools.reduce(Tensor.__add__, terms)


def filtered(x: Tensor, axis: int, source: Any, shrink: float, mode: str, a: float, inside_only: bool) -> Tensor:
    """As `resample`, with a kernel that is `1 / shrink` times as wide, and whose weights add up to 1."""
    size, reach = int(x.shape[axis]), int(np.ceil((1 if mode == "linear" else 2) / shrink))
    if len(source) * reach > 2**20:
        raise Unsupported(f"its filter for {spelled(x.shape)} is too large.")
    places = np.floor(source).astype(int)[:, None] + np.arange(1 - reach, reach + 1)
    d = abs(places - source[:, None]) * shrink
    cubic = _cubic(d, a, np.where) * (d < 2)
    weights = np.maximum(1 - d, 0) if mode == "linear" else cubic
    weights = weights * ((places >= 0) & (places < size)) if inside_only else weights
    taps = take(x, places.clip(0, size - 1), axis)
    return reduce(ops.sum, taps * along(weights / weights.sum(1, keepdims=True), axis + 1, taps), axis + 1)


def _cubic(d: Any, a: float, where: Callable[..., Any] = ops.where) -> Any:
    return where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a)
