"""Each primitive in ONNX's operators. Any layer is made of these, so any layer can be exported."""

from math import prod

import numpy as np

from minidl.errors import ConfigError
from minidl.graph import Blob, Shape, primitives as p
from minidl.interop.export.onnx_graph import Graph
from minidl.interop.export.onnx_products import pooled, product, spread

_FUNCTIONS = {"copy": "Identity", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "maximum": "Max"}
_COMPARISONS = {"less": "Less", "less_equal": "LessOrEqual", "equal": "Equal"}


def translated(graph: Graph, blob: Blob) -> str:
    match blob.primitive, blob.inputs:
        case p.Constant(shape, value), _:
            with np.errstate(over="ignore"):
                return graph.expanded(np.array(value, blob.dtype), shape)
        case p.Length(shape, size), _:
            return graph.expanded(graph.integer(size), shape)
        case p.Iota(shape, axis), _:
            numbers = graph.node("Range", *(graph.integer(each) for each in (0, shape[axis], 1)))
            return graph.expanded(graph.node("Reshape", numbers, [-1] + [1] * (len(shape) - axis - 1)), shape)
        case p.Map(function), inputs:
            return _mapped(graph, function, *inputs)
        case p.Reduce("sum", axes), (x,) if x.dtype == "int32":  # runtimes differ on a sum that overflows
            return graph.cast(graph.node("ReduceSum", graph.cast(x, "int64"), axes), "int32")
        case p.Reduce(mode, axes), (x,):
            return graph.node(f"Reduce{mode.capitalize()}", x, axes)
        case p.Reshape(shape), (x,):
            return graph.reshaped(x, shape)
        case p.Rearrange(shape, axes), (x,):
            have = _labelled(x.shape)
            y = graph.regrouped(x, have, [[] if a is None else have[a] for a in axes], dict(enumerate(x.shape)))
            return y if prod(shape) == prod(x.shape) else graph.expanded(y, shape)
        case p.Slice() as view, (x,):
            return graph.sliced(x, x.shape, view, np.dtype(x.dtype).type(0))
        case p.Gather(axis), (x, index):
            return _gathered(graph, x, index, axis, blob.shape)
        case p.ScatterAdd(axis, shape), (values, index):
            return _scattered(graph, values, index, axis, shape)
        case p.Contraction(convolution=kind), _ if not kind or kind.roles[-1] != "w":
            return product(graph, blob)
        case p.Pool("max", window), (x,):
            return pooled(graph, x, window, "MaxPool")
        case p.Pool("sum", window), (x,):
            return graph.node("Mul", pooled(graph, x, window, "AveragePool"), float(prod(window.kernel)))
        case p.Unpool(window), (y,):
            return spread(graph, y, window)
    what = "draws random numbers" if isinstance(blob.primitive, p.Uniform) else "takes a gradient"
    raise ConfigError(
        f"The layer {blob.origin.layer!r} {what} while it predicts, which an ONNX model cannot repeat. "
        "Do that only under `if scope.training`, or export a blob before it with top=."
    )


def _mapped(graph: Graph, function: str, x: Blob, *others: Blob) -> str:
    match function, others:
        case "where", (a, b) if graph.is_fixed(x):
            return graph.node("Where", np.asarray(graph.array(x) != 0), a, b)
        case "where", (a, b) if operator := _COMPARISONS.get(getattr(x.primitive, "function", "")):
            return graph.node("Where", graph.node(operator, *x.inputs), a, b)
        case "where", (a, b):
            return graph.node("Where", graph.node("Equal", x, 0.0), b, a)
        case "relu" | "maximum", _ if x.dtype == "int32":
            return graph.larger(x, *others or [graph.integer(0)])
        case "to_float", _:
            return graph.cast(x, "float32")
        case "to_int", _:  # ONNX leaves the cast of other numbers undefined
            fits = graph.node("Less", graph.node("Abs", x), 2.0**31)
            return graph.cast(graph.node("Where", fits, x, float(p.LEAST_INTEGER)), "int32")
        case "floor_divide", (by,):  # Div rounds toward 0, and crashes on 0 or an overflow
            is_zero = graph.node("Equal", by, graph.integer(0))
            wide, divisor = (
                graph.cast(each, "int64") for each in (x, graph.node("Where", is_zero, graph.integer(1), by))
            )
            quotient = graph.node("Div", graph.node("Sub", wide, graph.node("Mod", wide, divisor)), divisor)
            return graph.node("Where", is_zero, graph.integer(0), graph.cast(quotient, "int32"))
    if function in _COMPARISONS:
        return graph.cast(graph.node(_COMPARISONS[function], x, *others), "float32")
    return graph.node(_FUNCTIONS.get(function, function.capitalize()), x, *others)


def _labelled(shape: Shape) -> list[list[int]]:
    """`Axes` whose labels are the axes' numbers."""
    return [[axis] * (size != 1) for axis, size in enumerate(shape)]


def _gathered(graph: Graph, x: Blob, index: Blob, axis: int, shape: Shape) -> str:
    safe, inside = _clipped(graph, index, x.shape[axis])
    others = _labelled(x.shape)
    if any(label and size != 1 for label, size in zip(others, index.shape, strict=True) if label != [axis]):
        wide = (*shape[:axis], x.shape[axis], *shape[axis + 1 :])
        picked = graph.node("GatherElements", graph.expanded(x, wide), graph.expanded(safe, shape), axis=axis)
    else:  # a lookup of whole slices, as in an embedding
        labels = _labelled(index.shape)
        have, sizes = [*others[:axis], *labels, *others[axis + 1 :]], dict(enumerate(shape))
        picked = graph.regrouped(graph.node("Gather", x, safe, axis=axis), have, _labelled(shape), sizes)
    return graph.node("Where", inside, picked, np.zeros((), x.dtype))


def _scattered(graph: Graph, values: Blob, index: Blob, axis: int, shape: Shape) -> str:
    if graph.opset < 16:
        raise ConfigError(f"The layer {graph.layer!r} adds values at indices, which needs opset=16 or newer.")
    safe, inside = _clipped(graph, index, shape[axis])
    wide = (*values.shape[:axis], shape[axis], *values.shape[axis + 1 :])
    arrays = graph.expanded(0.0, wide), graph.expanded(safe, values.shape), graph.node("Where", inside, values, 0.0)
    total = graph.node("ScatterElements", *arrays, axis=axis, reduction="add")
    summed = [each for each, size in enumerate(shape) if size != wide[each]]
    return graph.node("ReduceSum", total, summed) if summed else total


def _clipped(graph: Graph, index: Blob, size: int) -> tuple[str, str]:
    """The nearest index that is in range, and whether that is the index itself."""
    first, last = graph.integer(0), graph.integer(size - 1)
    if graph.opset >= 12:
        safe = graph.node("Clip", index, first, last)
    else:
        safe = graph.node("Where", graph.node("Less", last, index), last, graph.larger(index, first))
    return safe, graph.node("Equal", safe, index)
