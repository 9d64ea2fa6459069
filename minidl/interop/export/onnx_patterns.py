"""Groups of primitives for which ONNX has one operator. Runtimes run these faster; the results are the same."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from minidl.graph import Blob, Shape, Step, ops, primitives as p
from minidl.graph.passes import simplified
from minidl.interop.export.onnx_graph import Graph
from minidl.interop.export.onnx_products import pooled, product


def fused(graph: Graph, blob: Blob) -> str | None:
    match blob.primitive, blob.inputs, [each.primitive for each in blob.inputs]:
        case p.Map("add"), (y, bias), [p.Contraction(convolution=kind), _] if _is_bias(graph, bias, y):
            if y.has_rows and (kind or y.ndim == 2):
                return product(graph, y, graph.reshaped(bias, y.shape[1:2]))
        case p.Map("add"), _, [_, p.Slice()]:
            return _concatenation(graph, blob)
        case p.Map("multiply"), (total, scale), [p.Pool("sum", window), _] if graph.is_fixed(scale):
            mean = pooled(graph, total.inputs[0], window, "AveragePool")
            factor = graph.array(scale) * prod(window.kernel)
            same = total.shape == blob.shape and np.allclose(factor, 1, rtol=2e-7, atol=0)
            return mean if same else graph.node("Mul", mean, factor)
        case p.Map("divide"), _, [_, p.Reduce("sum", (axis,))]:
            if x := arguments(blob, partial(ops.softmax, axis=axis), blob.shape):
                return graph.node("Softmax", *x, axis=axis)
        case p.Map("divide"), _, [p.Map("where"), _]:
            if x := arguments(blob, ops.sigmoid, blob.shape):
                return graph.node("Sigmoid", *x)
    return None


def _is_bias(graph: Graph, bias: Blob, y: Blob) -> bool:
    return graph.is_fixed(bias) and y.ndim > 1 and bias.shape == (1, y.shape[1], *[1] * (y.ndim - 2))


def arguments(blob: Blob, function: Callable[..., Blob], *shapes: Shape) -> list[Blob]:
    """Blobs of these `shapes` of which `blob` is the `function`, or nothing if there are none."""
    unknowns = [Blob(p.Feed(shape, str(number))) for number, shape in enumerate(shapes)]
    pattern = simplified(Step({"y": function(*unknowns)})).outputs["y"]
    pending, found = [(pattern, blob)], dict[Blob, Blob]()
    while pending:
        wanted, actual = pending.pop()
        if wanted in found:
            fits = found[wanted] is actual
        elif fits := wanted.shape == actual.shape and (wanted in unknowns or _kind(wanted) == _kind(actual)):
            found[wanted] = actual
            pending.extend(zip(wanted.inputs, actual.inputs, strict=False))
        if not fits:
            return []
    return [found[x] for x in unknowns]


def _kind(blob: Blob) -> Any:
    """What it does to its inputs, in whichever scan."""
    return type(blob.primitive), len(blob.inputs), vars(blob.primitive) | {"scan": None}


def _concatenation(graph: Graph, total: Blob) -> str | None:
    """`ops.concatenate` pads each piece to the whole and adds them up."""
    terms = [total]
    while terms[-1].primitive == p.Map("add") and isinstance(terms[-1].inputs[1].primitive, p.Slice):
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
