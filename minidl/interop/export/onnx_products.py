"""Contractions and pooling as ONNX's matrix products and its operators on windows."""

from typing import Any

import numpy as np

from minidl.graph import ROWS, Blob, Window, primitives as p
from minidl.interop.export.onnx_graph import Graph


def product(graph: Graph, blob: Blob, *bias: str) -> str:
    """Any contraction but the gradient of a convolution's weight. `bias` has one value for each channel."""
    assert isinstance(blob.primitive, p.Contraction)
    if not (kind := blob.primitive.convolution):
        return _matrix_product(graph, blob, *bias)
    window, by_role = kind.window, dict(zip(kind.roles, blob.inputs, strict=False))
    if "y" in by_role:
        return _transposed(graph, by_role["y"], by_role["w"], window, kind.groups, *bias)
    options = _geometry(window) | {"pads": window.pad + window.pad_after, "group": kind.groups}
    return _first_windows(graph, graph.node("Conv", by_role["x"], by_role["w"], *bias, **options), kind.filters, window)


def _matrix_product(graph: Graph, blob: Blob, *bias: str) -> str:
    """`Gemm` or `MatMul`, which more runtimes have and run quickly than `Einsum`. With `bias`, `blob` has two axes."""
    assert isinstance(blob.primitive, p.Contraction)
    nest, sizes = blob.primitive.nest, blob.primitive.nest.sizes
    a_axes, b_axes, out_axes = (
        [[name for name, _ in index.terms if sizes[name] != 1] for index in position]
        for position in (nest.a, nest.b, nest.out)
    )
    in_a, in_b, in_out = ([name for axis in axes for name in axis] for axes in (a_axes, b_axes, out_axes))
    a, b = blob.inputs
    if next((name in in_b for name in in_out if (name in in_a) != (name in in_b)), False):  # saves a transpose
        (a, a_axes, in_a), (b, b_axes, in_b) = (b, b_axes, in_b), (a, a_axes, in_a)
    batch = [[name] for name in in_out if name in in_a and name in in_b]
    m, n = (
        [name for name in in_out if name in own and name not in other] for own, other in [(in_a, in_b), (in_b, in_a)]
    )
    k = [name for name in in_a if name in in_b and name not in in_out]

    def operand(x: Blob, axes: list[list[str]], wanted: list[list[str]]) -> str:
        """Loops that nothing else has are summed first."""
        alone = [at for at, axis in enumerate(axes) if axis and not any(axis[0] in each for each in wanted)]
        left = [[] if at in alone else axis for at, axis in enumerate(axes)]
        return graph.regrouped(graph.node("ReduceSum", x, alone) if alone else x, left, wanted, sizes)

    if batch or len(m) > 1:
        rows = [*batch, m] if batch else [[name] for name in m]
        y = graph.node("MatMul", operand(a, a_axes, [*rows, k]), operand(b, b_axes, [*batch, k, n]))
    else:
        rows, is_transposed = [m], in_b == n + k
        matrices = operand(a, a_axes, [m, k]), operand(b, b_axes, [n, k] if is_transposed else [k, n])
        taken, bias = (bias, ()) if out_axes == [m, n] else ((), bias)
        y = graph.node("Gemm", *matrices, *taken, transB=int(is_transposed))
    computed = [[name for name in axis if name in in_a + in_b] for axis in out_axes]  # a gradient may repeat
    y = graph.regrouped(y, [*rows, n], computed, sizes)
    y = y if computed == out_axes else graph.expanded(y, blob.shape)
    return graph.node("Add", y, *bias) if bias else y


def _geometry(window: Window) -> dict[str, Any]:
    return {"kernel_shape": window.kernel, "strides": window.stride, "dilations": window.dilation}


def _first_windows(graph: Graph, y: str, channels: int, window: Window) -> str:
    """ONNX takes every window that fits, and a layer may have asked for fewer."""
    axes = zip(window.size, window.pad, window.pad_after, window.kernel, window.stride, window.dilation, strict=True)
    fitting = [(n + before + after - (k - 1) * d - 1) // s + 1 for n, before, after, k, s, d in axes]
    return graph.cropped(y, (ROWS, channels, *fitting), (ROWS, channels, *window.out))


def _transposed(graph: Graph, y: Blob, weight: Blob | np.ndarray, window: Window, groups: int, *bias: str) -> str:
    axes = zip(window.out, window.kernel, window.stride, window.dilation, window.pad, window.pad_after, strict=True)
    reached = [(out - 1) * s + (k - 1) * d + 1 - before - after for out, k, s, d, before, after in axes]
    options = _geometry(window) | {"pads": window.pad + window.pad_after, "group": groups}
    if tuple(reached) == window.size:
        return graph.node("ConvTranspose", y, weight, *bias, **options)
    # Beyond the last window the result is the bias alone.
    channels, x = weight.shape[1] * groups, graph.node("ConvTranspose", y, weight, **options)
    x = graph.cropped(x, (ROWS, channels, *reached), (ROWS, channels, *window.size))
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


def spread(graph: Graph, y: Blob, window: Window) -> str:
    tiled = tuple(out * k for out, k in zip(window.out, window.kernel, strict=True))
    if window.kernel == window.stride and window.size == tiled and not any(window.pad):
        factors = np.array([1, 1, *window.kernel], np.float32)
        return graph.node("Resize", y, "", factors, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    return _transposed(graph, y, np.ones((y.shape[1], 1, *window.kernel), np.float32), window, y.shape[1])
