"""Groups of primitives for which ONNX has one operator. Runtimes run these faster; the results are the same."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from minidl.graph import ROWS, Blob, Shape, ops, primitives as p
from minidl.graph.patterns import arguments
from minidl.graph.sizes import Size
from minidl.interop.export.onnx_graph import Graph
from minidl.interop.export.onnx_products import pooled, product
from minidl.layers import Upsample
from minidl.layers.group_norm import group_norm
from minidl.layers.neurons import ELU

_NO_SCOPE: Any = None  # the layers used here have no parameters
_MOST_OFFSET = 100  # in deviations. Runtimes multiply before they subtract a mean, which loses more digits beyond it.


def fused(graph: Graph, blob: Blob) -> str | None:
    if isinstance(blob.primitive, p.Map):
        for pattern in _PATTERNS.get(blob.primitive.function, []):
            if found := pattern(graph, blob):
                return found
    return None


def _biased_product(graph: Graph, blob: Blob) -> str | None:
    y, bias = blob.inputs
    if isinstance(y.primitive, p.Contraction) and y.has_rows and (y.primitive.convolution or y.ndim == 2):
        return product(graph, y, graph.reshaped(bias, y.shape[1:2])) if _is_per_channel(graph, bias, y) else None
    return None


def _is_per_channel(graph: Graph, values: Blob, y: Blob) -> bool:
    return graph.is_fixed(values) and y.ndim > 1 and values.shape == (1, y.shape[1], *[1] * (y.ndim - 2))


def _mean_pooling(graph: Graph, blob: Blob) -> str | None:
    total, scale = blob.inputs
    match total.primitive:
        case p.Pool("sum", window) if graph.is_fixed(scale):
            mean = pooled(graph, total.inputs[0], window, "AveragePool")
            factor = graph.array(scale) * prod(window.kernel)
            same = total.shape == blob.shape and np.allclose(factor, 1, rtol=2e-7, atol=0)
            return mean if same else graph.node("Mul", mean, factor)
        case p.Reduce("sum", axes) if blob.has_rows and axes == tuple(range(2, blob.ndim)):
            if x := arguments(blob, partial(ops.mean, axes=axes, keepdims=True), total.inputs[0].shape):
                return graph.node("GlobalAveragePool", *x)
    return None


def _softmax(graph: Graph, blob: Blob) -> str | None:
    match blob.inputs[1].primitive:
        case p.Reduce("sum", (axis,)) if x := arguments(blob, partial(ops.softmax, axis=axis), blob.shape):
            # Before opset 13, the operator takes all axes from `axis` on as one.
            return graph.node("Softmax", *x, axis=axis) if graph.opset >= 13 or axis == blob.ndim - 1 else None
    return None


def _neuron(function: Callable[[Blob], Blob], operator: str, graph: Graph, blob: Blob) -> str | None:
    return graph.node(operator, *x) if (x := arguments(blob, function, blob.shape)) else None


def _leaky_relu(graph: Graph, blob: Blob) -> str | None:
    match arguments(blob, lambda x, slope: ops.where(x > 0, x, x * slope), blob.shape, ()):
        case [x, slope] if graph.is_fixed(slope):
            return graph.node("LeakyRelu", x, alpha=float(graph.array(slope)))
    return None


def _batch_norm(graph: Graph, blob: Blob) -> str | None:
    """Runtimes fold this operator into a convolution before it."""

    def normalized(x: Blob, eps: Blob, mean: Blob, variance: Blob, *affine: Blob) -> Blob:
        inverse = 1 / ops.sqrt(variance + eps)
        y = (x - mean) * (inverse * affine[0] if affine else inverse)
        return y + affine[1] if affine[1:] else y

    if not (blob.has_rows and _is_per_channel(graph, blob.inputs[1], blob)):
        return None
    if not (found := _norm_arguments(graph, blob, normalized, blob.inputs[1].shape, statistics=2)):
        return None
    (eps,), mean, variance, *affine = (graph.array(each).ravel() for each in found[1:])
    if not (mean**2 < _MOST_OFFSET**2 * (variance + eps)).all():
        return None
    affine += [np.ones_like(mean), np.zeros_like(mean)][len(affine) :]
    return graph.node("BatchNormalization", found[0], *affine, mean, variance, epsilon=float(eps))


def _norm_arguments(graph: Graph, blob: Blob, norm: Callable[..., Blob], shape: Shape, statistics: int) -> list[Blob]:
    """The input, and fixed blobs: eps, then those of `shape`. A bias may be missing, having moved past a pooling."""
    for affine in [2] if _adds(blob) else [1, 0]:
        found = arguments(blob, norm, blob.shape, (), *[shape] * (statistics + affine))
        if found and all(map(graph.is_fixed, found[1:])):
            return found
    return []


def _adds(blob: Blob) -> bool:
    return blob.primitive == p.Map("add")


def _group_norm(graph: Graph, blob: Blob) -> str | None:
    """As an instance norm with one channel for each group. Each group's first value is subtracted, as in the layer."""
    near = [x for a in blob.inputs for b in (a, *a.inputs) for c in (b, *b.inputs) for x in c.inputs]
    if blob.ndim < 3 or not blob.has_rows or isinstance(channels := blob.shape[1], Size):
        return None
    if not any(x.primitive == p.Map("sqrt") and x.shape == (ROWS, channels, *[1] * (blob.ndim - 2)) for x in near):
        return None
    for groups in (n for n in range(1, channels + 1) if channels % n == 0):
        if found := _norm_arguments(graph, blob, lambda x, *rest, n=groups: group_norm(x, n, *rest), (channels,), 0):
            x, eps, *learnt = found
            lines = graph.reshaped(x, shape := (ROWS, groups, prod(x.shape[1:]) // groups))
            lines = graph.node("Sub", lines, graph.node("Slice", lines, [0], [1], [2]))
            plain = np.ones(groups, np.float32), np.zeros(groups, np.float32)
            y = graph.node("InstanceNormalization", lines, *plain, epsilon=float(graph.array(eps)))
            y = graph.reshape(y, shape, x.shape)
            for operator, values in zip(["Mul", "Add"], learnt, strict=False):
                y = graph.node(operator, y, graph.reshaped(values, (channels, *[1] * (x.ndim - 2))))
            return y
    return None


def _linear_upsampling(graph: Graph, blob: Blob) -> str | None:
    x, factor = blob, np.ones(max(0, blob.ndim - 2), int)
    while x.primitive == p.Map("multiply") and (spread := getattr(x.inputs[0].primitive, "convolution", None)):
        if spread.roles != "ywx" or any(factor[np.greater(spread.window.stride, 1)] > 1):
            break
        x, factor = x.inputs[0].inputs[0], factor * spread.window.stride
    layer = Upsample(factor=tuple(factor.tolist()), mode="linear") if any(factor > 1) else None
    if layer and (found := arguments(blob, partial(layer.forward, _NO_SCOPE), x.shape)):
        return graph.node("Resize", *found, "", np.array([1, 1, *factor], np.float32), mode="linear")
    return None


def _concatenation(graph: Graph, total: Blob) -> str | None:
    """`ops.concatenate` pads each piece to the whole and adds them up."""
    terms = [total]
    while _adds(terms[-1]) and isinstance(terms[-1].inputs[1].primitive, p.Slice):
        terms[-1:] = terms[-1].inputs[::-1]
    if not isinstance(terms[-1].primitive, p.Slice):
        return None
    pieces = [term.inputs[0] for term in reversed(terms)]
    axis = next((axis for axis, size in enumerate(pieces[0].shape) if size != total.shape[axis]), 0)
    start = [0] * total.ndim
    for term, piece in zip(reversed(terms), pieces, strict=True):
        across = (*piece.shape[:axis], total.shape[axis], *piece.shape[axis + 1 :])
        if term.primitive != p.Slice(total.shape, tuple(start), (1,) * total.ndim) or across != total.shape:
            return None
        start[axis] -= piece.shape[axis]
    return graph.node("Concat", *pieces, axis=axis) if -start[axis] == total.shape[axis] else None


_PATTERNS: dict[str, list[Callable[[Graph, Blob], str | None]]] = {  # by the function that ends them
    "add": [_biased_product, _concatenation, _batch_norm, _group_norm],
    "multiply": [_linear_upsampling, _mean_pooling, _batch_norm, _group_norm],
    "divide": [_softmax, partial(_neuron, ops.sigmoid, "Sigmoid")],
    "where": [_leaky_relu, partial(_neuron, partial(ELU().forward, _NO_SCOPE), "Elu")],
}
