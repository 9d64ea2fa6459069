"""Contractions and pooling as ONNX's matrix products and its operators on windows."""

from typing import Any

import numpy as np

from minidl.graph import ROWS, Blob, Shape, Window, primitives as p
from minidl.graph.sizes import capacity, sizes_in
from minidl.interop.export.onnx_graph import Graph


def product(graph: Graph, blob: Blob, *bias: str) -> str:
    """Any contraction but the gradient of a convolution's weight. `bias` has one value for each channel."""
    assert isinstance(blob.primitive, p.Contraction)
    if not (kind := blob.primitive.convolution):
        return _matrix_product(graph, blob, *bias)
    window, by_role = kind.window, dict(zip(kind.roles, blob.inputs, strict=False))
    if "y" in by_role:
        return _transposed(graph, by_role["y"], by_role["w"], window, kind.groups, *bias)
    x, options = _windowed(graph, by_role["x"], window, 0.0)
    return graph.node("Conv", x, by_role["w"], *bias, **options, dilations=window.dilation, group=kind.groups)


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


def _reach(window: Window) -> Shape:
    """From the first tap of the first window to the last of the last."""
    axes = zip(window.out, window.stride, window.kernel, window.dilation, strict=True)
    return tuple((out - 1) * s + (k - 1) * d + 1 for out, s, k, d in axes)


def _box(channels: int, start: Shape, size: Shape) -> p.Slice:
    return p.Slice((ROWS, channels, *size), (0, 0, *start), (1,) * (2 + len(size)))


def _windowed(graph: Graph, x: Blob, window: Window, fill: float, pools: bool = False) -> tuple[str, dict[str, Any]]:
    """The input and attributes of an operator that takes every window that fits.

    Its own padding serves if one amount gives the right number of windows at every size. Otherwise the input is padded
    and cut beforehand.
    """
    options, pads, reach = {"kernel_shape": window.kernel, "strides": window.stride}, [], _reach(window)
    for n, before, reached, stride in zip(window.size, window.pad, reach, window.stride, strict=True):
        least = capacity(reached - before - n)
        fitting = (
            after for after in range(max(least, 0), least + stride) if (before + n + after - reached) // stride == 0
        )
        pads.append(next(fitting, -1))
    pads = [*window.pad, *pads]
    limits = window.kernel * 2 if pools else [np.inf] * len(pads)  # runtimes refuse more
    if all(0 <= pad < limit for pad, limit in zip(pads, limits, strict=True)):
        return graph.name(x), options | {"pads": pads}
    return graph.sliced(
        x, x.shape, _box(x.shape[1], tuple(-pad for pad in window.pad), reach), np.float32(fill)
    ), options


def _transposed(graph: Graph, y: Blob, weight: Blob | np.ndarray, window: Window, groups: int, *bias: str) -> str:
    options = {"kernel_shape": window.kernel, "strides": window.stride, "dilations": window.dilation, "group": groups}
    channels, reach = weight.shape[1] * groups, _reach(window)
    pads = [*window.pad, *(end - pad - n for end, pad, n in zip(reach, window.pad, window.size, strict=True))]
    if not any(sizes_in(pads)) and min(pads) >= 0:
        return graph.node("ConvTranspose", y, weight, *bias, **options, pads=pads)
    # Beyond the last window the result is the bias alone.
    x = graph.node("ConvTranspose", y, weight, **options)
    x = graph.sliced(x, (ROWS, channels, *reach), _box(channels, window.pad, window.size), np.float32(0))
    return graph.node("Add", x, graph.node("Reshape", *bias, [channels] + [1] * window.rank)) if bias else x


def pooled(graph: Graph, x: Blob, window: Window, operator: str) -> str:
    """`MaxPool`, or an `AveragePool` that always divides by the whole kernel."""
    y, options = _windowed(graph, x, window, -np.inf if operator == "MaxPool" else 0.0, pools=True)
    return graph.node(operator, y, **options, **({"count_include_pad": 1} if operator == "AveragePool" else {}))


def spread(graph: Graph, y: Blob, window: Window) -> str:
    tiled = tuple(out * k for out, k in zip(window.out, window.kernel, strict=True))
    if window.kernel == window.stride and window.size == tiled and set(window.pad) == {0}:
        factors = np.array([1, 1, *window.kernel], np.float32)
        return graph.node("Resize", y, "", factors, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    return _transposed(graph, y, np.ones((y.shape[1], 1, *window.kernel), np.float32), window, y.shape[1])
