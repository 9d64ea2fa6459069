"""ONNX's convolution, pooling, resizing, normalisation and attention."""

from collections.abc import Callable
from functools import reduce
from math import prod
from typing import Any, Literal, get_args

import numpy as np

from minidl.errors import ShapeError
from minidl.graph import Window, ops
from minidl.graph.sizes import Size, capacity, greater
from minidl.interop.imported import arithmetic, networks, structure, windows
from minidl.interop.imported.arithmetic import where
from minidl.interop.imported.context import CONTEXT
from minidl.interop.imported.functions import ceil
from minidl.interop.imported.onnx_values import is_small, listed, scalar
from minidl.interop.imported.tensor import Tensor, Unsupported, divided, each, has_batch, spelled, tensor
from minidl.layers.neurons import safe_sqrt
from minidl.text import brief

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Stash = Literal[1, 11]  # float32 or float64, for sums
_MOST_TAPS = 1024  # where each is an operation of its own


def _geometry(rank: int, pads: Any, strides: Any, dilations: Any) -> tuple[list[int], ...]:
    pads, ones = listed(pads, "pads", [0] * 2 * rank), [1] * rank
    found = listed(strides, "strides", ones), pads[:rank], pads[rank:], listed(dilations, "dilations", ones)
    if {len(each) for each in found} != {rank} or min(pads, default=0) < 0 or min(found[0] + found[3], default=0) < 1:
        raise ShapeError(f"its pads, strides and dilations do not fit {rank} axes.")
    return found


def _sides(totals: list[Any], auto_pad: AutoPad) -> tuple[list[Any], list[Any]]:
    less, more = [n // 2 for n in totals], [n - n // 2 for n in totals]
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def _padding(x: Any, kernel: Any, auto_pad: AutoPad, pads: Any, strides: Any, dilations: Any) -> tuple[list[int], ...]:
    """The strides, the padding before and after, and the dilations."""
    strides, before, after, dilations = _geometry(len(kernel), pads, strides, dilations)
    if auto_pad not in get_args(AutoPad) or (auto_pad != "NOTSET" and any(before + after)):
        raise Unsupported(f"auto_pad={brief(auto_pad)} is not supported with the pads {before + after}.")
    if auto_pad.startswith("SAME"):
        axes = zip(x.shape[2:], kernel, strides, dilations, strict=True)
        before, after = _sides([max((k - 1) * d - int((n - 1) % s), 0) for n, k, s, d in axes], auto_pad)
    return strides, before, after, dilations


def _check_weight(w: Any, kernel_shape: Any, inputs: int, channels: Any, filters: int, group: int) -> None:
    if listed(kernel_shape, "kernel", w.shape[2:]) != list(w.shape[2:]):
        raise ShapeError(f"its weight is {spelled(w.shape)}, and its kernel_shape {kernel_shape}.")
    if group < 1 or inputs != channels or filters % group:
        raise ShapeError(f"its weight {spelled(w.shape)} in {group} groups does not fit {channels} channels.")


def conv(
    x: Any,
    w: Any,
    b: Any = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
    dilations: Any = None,
) -> Tensor:
    _check_weight(w, kernel_shape, w.shape[1] * group, x.shape[1], w.shape[0], group)
    strides, before, after, dilations = _padding(x, w.shape[2:], auto_pad, pads, strides, dilations)
    return windows.convolve(tensor(x), w, b, strides, before, after, dilations, group)


def conv_transpose(
    x: Any,
    w: Any,
    b: Any = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
    dilations: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
) -> Tensor:
    _check_weight(w, kernel_shape, w.shape[0], x.shape[1], w.shape[0], group)
    strides, before, after, dilations = _geometry(w.ndim - 2, pads, strides, dilations)
    extra = listed(output_padding, "output_padding", [0] * len(strides))
    if output_shape is not None or auto_pad.startswith("SAME"):
        axes = list(zip(x.shape[2:], w.shape[2:], strides, dilations, extra, strict=True))
        wanted = listed(output_shape, "output_shape", [n * s for n, _, s, _, _ in axes])[-len(axes) :]
        whole = [(n - 1) * s + (k - 1) * d + 1 + more for n, k, s, d, more in axes]
        totals = [n - size for n, size in zip(whole, wanted, strict=True)]
        if min(totals) < (0 if auto_pad.startswith("SAME") else -1):  # runtimes differ on where the rest goes
            raise Unsupported(f"its output is to be {tuple(wanted)}, and its kernel reaches only {tuple(whole)}.")
        before, after = _sides(totals, auto_pad)
    after = [last - more for last, more in zip(after, extra, strict=True)]
    return windows.deconvolve(tensor(x), w, b, strides, before, after, dilations, group)


def _window(
    x: Any,
    *,
    kernel_shape: Any,
    auto_pad: AutoPad,
    pads: Any = None,
    strides: Any = None,
    dilations: Any = None,
    ceil_mode: int = 0,
) -> tuple[Window, list[int]]:
    """With the padding after each axis."""
    strides, before, after, dilations = _padding(x, kernel_shape, auto_pad, pads, strides, dilations)
    if ceil_mode and auto_pad == "VALID":
        raise Unsupported("runtimes differ on ceil_mode with auto_pad='VALID'.")
    window = windows.window_of(tensor(x), kernel_shape, strides, before, after, dilations, bool(ceil_mode))
    taps = max(k * (1 if isinstance(n, Size) else n) for k, n in zip(kernel_shape, window.out, strict=True))
    if taps > 2**26 or (max(dilations) > 1 and prod(kernel_shape) > _MOST_TAPS):
        raise Unsupported(f"its kernel {tuple(kernel_shape)} is too large.")
    return window, after


def max_pool(x: Any, *, storage_order: int, **geometry: Any) -> Tensor:
    """`storage_order` concerns only the indices, which are refused."""
    return arithmetic.cast(windows.max_pool(tensor(x), _window(x, **geometry)[0]), tensor(x).kind)


def average_pool(x: Any, *, count_include_pad: int, **geometry: Any) -> Tensor:
    window, after = _window(x, **geometry)
    if count_include_pad and geometry.get("ceil_mode") and max(window.dilation) > 1:
        raise Unsupported("runtimes differ on count_include_pad with both ceil_mode and dilations.")
    return windows.mean_pool(tensor(x), window, after if count_include_pad else None)


def lp_pool(x: Any, *, p: Literal[1, 2, 3, 4], **geometry: Any) -> Tensor:
    total = windows.sum_pool(each(lambda x: abs(x) ** p, x), _window(x, **geometry)[0])
    return each(safe_sqrt, total) if p == 2 else arithmetic.power(total, 1 / p)


def resize(
    x: Any,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    mode: Literal["nearest", "linear", "cubic"],
    coordinate_transformation_mode: Literal[
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_half_pixel_for_nn",
    ],
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"],
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Any = None,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
) -> Tensor:
    """`roi` and `extrapolation_value` concern only the cropping transformation, which is refused."""
    x, how = tensor(x), coordinate_transformation_mode
    targets = _targets(x, listed(axes, "axes", range(x.ndim)), scales, sizes, keep_aspect_ratio_policy)
    factors = [targets.get(axis, (1, 1))[1] for axis in range(x.ndim)]
    repeats = (mode, how, nearest_mode) == ("nearest", "asymmetric", "floor") and all(f % 1 == 0 for f in factors)
    if repeats and factors[:2] == [1, 1] and 3 <= x.ndim <= 5:
        return windows.upsample(x, list(map(int, factors[2:])), "nearest")
    for axis, (size, scale) in targets.items():
        source = _source(x.shape[axis], size, scale, how)
        if mode == "nearest":
            down, up = source - 0.5 * ("round" in nearest_mode), source + 0.5 * ("round" in nearest_mode)
            rounds_up = nearest_mode in ("ceil", "round_prefer_floor")
            x = windows.resample(x, axis, each(ceil, down) if rounds_up else up, mode)
        elif exclude_outside or (antialias and scale < 1):
            shrink = min(scale, 1) if antialias else 1
            x = windows.filtered(x, axis, source, shrink, mode, cubic_coeff_a, bool(exclude_outside))
        else:
            x = windows.resample(x, axis, source, mode, cubic_coeff_a)
    return x


def _targets(x: Tensor, axes: list[int], scales: Any, sizes: Any, policy: str) -> dict[int, tuple[Any, float]]:
    """The new size and the scale of each axis that changes."""
    old, scales, sizes = [x.shape[x.axis(axis)] for axis in axes], listed(scales, "scales"), listed(sizes, "sizes")
    if bool(scales) == bool(sizes):
        raise ShapeError("it needs either scales or sizes.")
    if scales:  # runtimes multiply in float32
        pairs = zip(old, scales, strict=True)
        sizes = [n * int(f) if f % 1 == 0 else int(np.float32(int(n)) * np.float32(f)) for n, f in pairs]
    else:
        batch = CONTEXT.get().batch
        sizes = [n if has_batch(n) and size == batch else size for n, size in zip(old, sizes, strict=True)]
        x.within_rows([axis for axis, n, size in zip(axes, old, sizes, strict=True) if n != size])
        scales = [float(divided(size, n) or int(size) / int(n)) for n, size in zip(old, sizes, strict=True)]
        if policy != "stretch":
            scales = [(min if policy == "not_larger" else max)(scales)] * len(old)
            sizes = [int(scales[0] * int(n) + 0.5) for n in old]
    found = {x.axis(axis): (size, f) for axis, size, f in zip(axes, sizes, scales, strict=True) if f != 1}
    x.within_rows(list(found))
    if not all(capacity(size) > 0 and (isinstance(size, Size) or is_small([size])) for size, _ in found.values()):
        raise ShapeError(f"{spelled(x.shape)} cannot be resized to {spelled(tuple(sizes))}.")
    return found


def _source(old: Any, new: Any, scale: float, how: str) -> Any:
    """Where each new position lies among the old ones."""
    varies = isinstance(new, Size)
    at = arithmetic.cast(structure.arange(new), "float") if varies else np.arange(new, dtype=float)
    if how == "align_corners":
        return at * (tensor(old - 1) if varies else old - 1) / greater(new - 1, 1)
    if how == "pytorch_half_pixel" and new == 1:
        return at * 0
    if how in ("asymmetric", "tf_half_pixel_for_nn"):
        return (at + 0.5 * (how != "asymmetric")) / scale
    offset = (old - new / scale) / 2 if how == "half_pixel_symmetric" and not varies else 0
    return (at + 0.5) / scale + (offset - 0.5)


def upsample(x: Any, scales: Any, *, mode: Literal["nearest", "linear"]) -> Tensor:
    """Also the Resize of opset 10, whose nearest value lies before in a growing axis and after in a shrinking one."""
    for growing in (True, False):
        factors = [f if (f > 1) == growing else 1.0 for f in listed(scales, "scales")]
        options: Any = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor" if growing else "ceil"}
        x = resize(x, None, factors, mode=mode, **options) if set(factors) != {1} else x
    return x


def batch_norm(
    x: Any, scale: Any, b: Any, mean: Any, variance: Any, *, epsilon: float, momentum: float, training_mode: int = 0
) -> Tensor:
    """The net's phase takes the place of `training_mode`."""
    if {each.shape for each in (scale, b, mean, variance)} != {x.shape[1:2]}:
        raise ShapeError(f"it needs one scale, bias, mean and variance for each channel of {spelled(x.shape)}.")
    return networks.batch_norm(tensor(x), scale, b, mean, variance, epsilon, momentum, networks.is_training())


def dropout(x: Any, ratio: Any = 0.5, training_mode: Any = None, *, seed: int | None = None) -> Tensor:
    """The net's phase takes the place of `training_mode`."""
    if not 0 <= (ratio := 0.5 if ratio is None else scalar(ratio, "ratio")) < 1:
        raise ShapeError(f"its ratio is {ratio}.")
    if seed is not None and ratio and training_mode is not None and scalar(training_mode, "training_mode"):
        raise Unsupported("it draws with a seed of its own, and minidl's draws follow the net's seed.")
    return networks.dropout(tensor(x), ratio, networks.is_training())


def layer_norm(x: Any, scale: Any, b: Any = None, *, axis: int, epsilon: float, stash_type: Stash) -> list[Tensor]:
    """With the mean and the inverse of the deviation."""
    x, axes = tensor(x), range(tensor(x).axis(axis), x.ndim)
    mean = arithmetic.reduce(ops.mean, x, axes, keepdims=True)
    return [networks.layer_norm(x, axes, scale, b, epsilon), mean, networks.inverse_root(x - mean, axes, epsilon)]


def rms_norm(x: Any, scale: Any, *, axis: int, epsilon: float, stash_type: Stash) -> Tensor:
    return tensor(x) * networks.inverse_root(tensor(x), range(tensor(x).axis(axis), x.ndim), epsilon) * scale


def group_norm(x: Any, scale: Any, bias: Any, *, num_groups: int, epsilon: float, stash_type: Stash = 1) -> Tensor:
    """In opset 18, `scale` and `bias` have one value for each group."""
    scale, bias = (structure.repeat(tensor(v), 0, x.shape[1] // v.shape[0], each_value=True) for v in (scale, bias))
    return networks.group_norm(tensor(x), num_groups, scale, bias, epsilon)


def lp_norm(x: Any, *, axis: int, p: Literal[1, 2]) -> Tensor:
    return each(lambda x, n: x / ops.where(n > 0, n, 1), x, arithmetic.norm(tensor(x), p, axis, keepdims=True))


def lrn(x: Any, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    if not 1 <= size <= _MOST_TAPS:
        raise ShapeError(f"its size is {size}.")
    shifts = range(-((size - 1) // 2), size // 2 + 1)
    total = reduce(Tensor.__add__, (structure.pad(tensor(x) * x, 1, -shift, shift) for shift in shifts))
    return each(lambda total: ops.exp(ops.log(bias + total * (alpha / size)) * -beta), total) * x


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    *cache: Any,
    is_causal: int,
    softcap: Literal[0],
    qk_matmul_output_mode: int,
    scale: float | None = None,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    softmax_precision: Stash = 1,
    left_window_size: Literal[-1] = -1,
    right_window_size: Literal[-1] = -1,
) -> Tensor:
    """`qk_matmul_output_mode` concerns only a later output, which is refused."""
    if cache:
        raise Unsupported("a cache of past keys and values is not supported.")

    def by_head(x: Tensor, heads: Any) -> Tensor:
        return x if x.ndim == 4 else x.reshaped([*x.shape[:2], heads, x.shape[2] // heads]).transposed([0, 2, 1, 3])

    queries = by_head(tensor(q), q_num_heads)
    keys, values = (by_head(tensor(x), kv_num_heads) for x in (k, v))
    keys, values = (structure.repeat(x, 1, queries.shape[1] // x.shape[1], each_value=True) for x in (keys, values))
    if mask is not None:
        mask = where(mask, 0.0, -np.inf) if tensor(mask).kind == "bool" else tensor(mask)
        mask = structure.pad(mask, mask.ndim - 1, 0, keys.shape[2] - mask.shape[-1], value=-np.inf)
    y = networks.attend(queries, keys, values, mask, bool(is_causal), scale)
    return y if q.ndim == 4 else structure.flatten(y.transposed([0, 2, 1, 3]), 2, 3)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "Attention": attention,
    "AveragePool": average_pool,
    "BatchNormalization": batch_norm,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "Dropout": dropout,
    "GlobalAveragePool": lambda x: arithmetic.reduce(ops.mean, x, range(2, x.ndim), keepdims=True),
    "GlobalLpPool": lambda x, *, p: arithmetic.norm(tensor(x), p, range(2, x.ndim), keepdims=True),
    "GlobalMaxPool": lambda x: arithmetic.reduce(ops.max, x, range(2, x.ndim), keepdims=True),
    "GroupNormalization": group_norm,
    "InstanceNormalization": lambda x, scale, b, *, epsilon: networks.group_norm(
        tensor(x), x.shape[1], scale, b, epsilon
    ),
    "LRN": lrn,
    "LayerNormalization": layer_norm,
    "LpNormalization": lp_norm,
    "LpPool": lp_pool,
    "MaxPool": max_pool,
    "RMSNormalization": rms_norm,
    "Resize": resize,
    "Upsample": upsample,
}
