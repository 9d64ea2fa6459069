"""Each primitive in ONNX's operators. Any layer is made of these, so any layer can be exported."""

from math import prod
from typing import Any

import numpy as np

from minidl.errors import ConfigError
from minidl.graph import ROWS, Blob, Shape, Window, primitives as p
from minidl.interop.export.onnx_graph import FLOAT, INT64, Graph, Input

_FUNCTIONS = {"copy": "Identity", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "maximum": "Max"}
_COMPARISONS = {"less": "Less", "less_equal": "LessOrEqual", "equal": "Equal"}
_BEFORE_THE_START = -(2**62)  # where a slice that runs backwards ends


def translated(graph: Graph, blob: Blob) -> str:
    match blob.primitive, blob.inputs:
        case p.Constant(shape, value), _:
            return graph.expanded(float(value), shape)
        case p.Map("where"), (condition, a, b):
            return graph.node("Where", graph.node("Equal", condition, 0.0), b, a)
        case p.Map(function), inputs if function in _COMPARISONS:
            return graph.node("Cast", graph.node(_COMPARISONS[function], *inputs), to=FLOAT)
        case p.Map(function), inputs:
            return graph.node(_FUNCTIONS.get(function, function.capitalize()), *inputs)
        case p.Reduce(mode, axes), (x,):
            return graph.node(f"Reduce{mode.capitalize()}", x, axes)
        case p.Reshape(shape), (x,):
            return graph.reshaped(x, shape)
        case p.Rearrange(shape, axes), (x,):
            return _rearranged(graph, x, shape, axes)
        case p.Slice() as shift, (x,):
            return _shifted(graph, x, shift)
        case p.Gather(axis), (x, index):
            return _gathered(graph, x, index, axis, blob.shape)
        case p.Convolve() | p.ConvolveBack(), _:
            return product(graph, blob)
        case p.Pool("max", window), (x,):
            return pooled(graph, x, window, "MaxPool")
        case p.Pool("sum", window), (x,):
            return graph.node("Mul", pooled(graph, x, window, "AveragePool"), float(prod(window.kernel)))
        case p.Unpool(window), (y,):
            return _spread(graph, y, window)
    what = "draws random numbers" if isinstance(blob.primitive, p.Uniform) else "takes a gradient"
    raise ConfigError(
        f"The layer {blob.origin.layer!r} {what} while it predicts, which an ONNX model cannot repeat. "
        "Do that only under `if scope.training`, or export a blob before it with top=."
    )


def _rearranged(graph: Graph, x: Blob, shape: Shape, axes: tuple[int | None, ...]) -> str:
    kept = [axis for axis in axes if axis is not None]
    order = kept + [axis for axis in range(x.ndim) if axis not in kept]
    unrepeated = tuple(1 if axis is None else x.shape[axis] for axis in axes)
    if kept == sorted(kept):
        y = graph.reshaped(x, unrepeated)
    else:
        y = graph.node("Transpose", x, perm=order)
        if order != list(axes):
            y = graph.node("Reshape", y, unrepeated)
    return y if unrepeated == shape else graph.expanded(y, shape)


def _shifted(graph: Graph, x: Blob, shift: p.Slice) -> str:
    y: Input = x
    if axes := [axis for axis, step in enumerate(shift.step) if step < 0]:
        y = graph.node("Slice", x, [-1] * len(axes), [_BEFORE_THE_START] * len(axes), axes, [-1] * len(axes))
    start = [x.shape[axis] - 1 - first if axis in axes else first for axis, first in enumerate(shift.start)]
    return graph.box(y, x.shape, start, shift.shape)


def _gathered(graph: Graph, x: Blob, index: Blob, axis: int, shape: Shape) -> str:
    size = float(x.shape[axis])
    inside = graph.node("And", graph.node("GreaterOrEqual", index, 0.0), graph.node("Less", index, size))
    safe = graph.node("Cast", graph.node("Where", inside, index, 0.0), to=INT64)
    whole = graph.expanded(x, (*shape[:axis], x.shape[axis], *shape[axis + 1 :]))
    return graph.node("Where", inside, graph.node("GatherElements", whole, graph.expanded(safe, shape), axis=axis), 0.0)


def product(graph: Graph, blob: Blob, *bias: str) -> str:
    """A convolution, an inner product, or the transpose of one; `bias` has one value for each channel."""
    kind, (x, weight) = blob.primitive, blob.inputs
    assert isinstance(kind, p.Convolution)
    window, back = kind.window, isinstance(kind, p.ConvolveBack)
    if kind.flat or not window.rank:
        matrix = graph.reshaped(weight, (kind.filters, prod(weight.shape[1:])))
        y = graph.node("Gemm", graph.reshaped(x, (ROWS, p.row_size(x.shape))), matrix, *bias, transB=int(not back))
        return y if blob.ndim == 2 else graph.node("Reshape", y, blob.shape)
    if back:
        return _transposed(graph, x, weight, window, kind.groups, *bias)
    options = _geometry(window) | {"pads": window.pad + window.pad_after, "group": kind.groups}
    return _first_windows(graph, graph.node("Conv", x, weight, *bias, **options), kind.filters, window)


def _geometry(window: Window) -> dict[str, Any]:
    return {"kernel_shape": window.kernel, "strides": window.stride, "dilations": window.dilation}


def _first_windows(graph: Graph, y: str, channels: int, window: Window) -> str:
    """ONNX takes every window that fits, and a layer may have asked for fewer."""
    axes = zip(window.size, window.pad, window.pad_after, window.kernel, window.stride, window.dilation, strict=True)
    fitting = [(n + before + after - (k - 1) * d - 1) // s + 1 for n, before, after, k, s, d in axes]
    return graph.box(y, (ROWS, channels, *fitting), [0] * (window.rank + 2), (ROWS, channels, *window.out))


def _transposed(graph: Graph, y: Blob, weight: Blob | np.ndarray, window: Window, groups: int, *bias: str) -> str:
    axes = zip(window.out, window.kernel, window.stride, window.dilation, window.pad, window.pad_after, strict=True)
    reached = [(out - 1) * s + (k - 1) * d + 1 - before - after for out, k, s, d, before, after in axes]
    options = _geometry(window) | {"pads": window.pad + window.pad_after, "group": groups}
    if tuple(reached) == window.size:
        return graph.node("ConvTranspose", y, weight, *bias, **options)
    # Beyond the last window the result is the bias alone.
    channels, x = weight.shape[1] * groups, graph.node("ConvTranspose", y, weight, **options)
    x = graph.box(x, (ROWS, channels, *reached), [0] * y.ndim, (ROWS, channels, *window.size))
    return graph.node("Add", x, graph.node("Reshape", *bias, [channels] + [1] * window.rank)) if bias else x


def pooled(graph: Graph, x: Blob, window: Window, operator: str) -> str:
    """`MaxPool`, or an `AveragePool` that always divides by the whole kernel."""
    options: dict[str, Any] = {"kernel_shape": window.kernel, "strides": window.stride}
    pads, y = window.pad + window.pad_after, graph.name(x)
    if all(pad < size for pad, size in zip(pads, window.kernel * 2, strict=True)):
        options["pads"] = pads
    else:  # more than runtimes take
        y = graph.padded(y, (0, 0, *window.pad), (0, 0, *window.pad_after), -np.inf if operator == "MaxPool" else 0.0)
    if operator == "AveragePool":
        options["count_include_pad"] = 1
    return _first_windows(graph, graph.node(operator, y, **options), x.shape[1], window)


def _spread(graph: Graph, y: Blob, window: Window) -> str:
    tiled = tuple(out * k for out, k in zip(window.out, window.kernel, strict=True))
    if window.kernel == window.stride and window.size == tiled and not any(window.pad):
        factors = np.array([1, 1, *window.kernel])
        return graph.node("Resize", y, "", factors, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    return _transposed(graph, y, np.ones((y.shape[1], 1, *window.kernel)), window, y.shape[1])
