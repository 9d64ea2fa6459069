"""The ONNX file around the nodes: its inputs, outputs, constants and versions."""

import json
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from minidl.arguments import whole
from minidl.data.labels import Integers
from minidl.errors import ConfigError, import_extra
from minidl.graph import ROWS, Blob, Step, primitives as p
from minidl.graph.padding import symbols
from minidl.graph.passes import simplified
from minidl.graph.scans import Loop, with_loops
from minidl.graph.sizes import Condition, Size, varying
from minidl.interop.export.names import Names
from minidl.interop.export.onnx_graph import TYPES, Body, Graph, Input, Node
from minidl.interop.export.onnx_patterns import fused
from minidl.interop.export.onnx_primitives import translated
from minidl.interop.export.onnx_recurrent import recurrent
from minidl.layers.dot_product import unblocked

OPSET = 18  # the default. Runtimes refuse an opset newer than they are, and this has all the operators in use.
OLDEST_OPSET = 11
_MOST_BYTES = 2**31 - 2**24  # protobuf's limit on a file, less room for the nodes

_FAR = 2**16 * 3**4 * 5**2 * 7  # about a billion, and a multiple of any likely product of strides

Arrays = Mapping[str, np.ndarray]


def free_size(name: str, built: int) -> Any:
    """The size of a free axis. It has no limit in sight, so nothing that holds only up to a capacity gets decided.

    Its capacity leaves the same remainders as the size that the net was `built` for, so what fitted there fits here.
    """
    return varying(name, built + _FAR)


def onnx_bytes(
    step: Step,
    order: Iterable[str],
    classes: Any,
    offsets: Arrays,
    variables: Arrays,
    conditions: Iterable[Condition] = (),
    tokens: Mapping[str, int] | None = None,
    columns: Mapping[str, Any] | None = None,
    opset: int | None = None,
) -> bytes:
    """`order` is that of the inputs. One with an offset is float64, and is rounded only after that is subtracted.

    The model checks the `conditions`, and that each input in `tokens` has only values from 0 to below that number.
    """
    onnx = import_extra("onnx", "onnx")
    opset = OPSET if opset is None else whole(None, "opset", opset, OLDEST_OPSET, onnx.defs.onnx_opset_version())
    feeds = {blob.primitive.name: blob for blob in step.blobs() if isinstance(blob.primitive, p.Feed)}
    inputs, step = {name: feeds[name] for name in order if name in feeds}, simplified(step.rewritten(unblocked))
    if not inputs:
        raise ConfigError(f"{list(step.outputs)} does not depend on the data, so there is nothing to export.")
    outputs = _outputs(step, inputs)
    graph = Graph(inputs, outputs, variables, opset)
    known = symbols(inputs.values())
    zero = _checked_sizes(graph, [each for each in conditions if each.size.symbols <= known])
    for blob in step.blobs():
        if isinstance(blob.primitive, p.Feed):
            graph.layer = x = name = blob.primitive.name
            if name in offsets:
                x = graph.cast(graph.node("Sub", x, np.asarray(offsets[name], np.float64)), "float32")
            checks = [zero] if zero else []
            if count := (tokens or {}).get(name):
                least = 1 - count if isinstance(count, Integers) else 0
                why = "an integer is too large" if least else f"a token is not from 0 to {count - 1}"
                checks.append(_checked(graph, why, x, graph.integer(least), graph.integer(count - 1)))
            for check in checks:
                x = graph.node("Add", x, graph.cast(check, blob.dtype))
            graph.values[blob] = x
    _translate(graph, with_loops(step.blobs()))
    graph.nodes += [Node("Identity", [graph.name(blob)], [name], {}) for name, blob in outputs.items()]
    main, used = Body(graph.size_nodes + graph.nodes, inputs, outputs).pruned()
    arrays = {name: array for name, array in graph.arrays.items() if name in used}
    if (size := sum(array.nbytes for array in arrays.values())) > _MOST_BYTES:
        raise ConfigError(f"The parameters take {size / 2**30:.1f} GiB, and an ONNX file holds 2. Export to .npz.")

    dimensions = {ROWS: "rows"} | {varying(*symbol): symbol.name for symbol in known}

    def declared(name: str, blob: Blob) -> Any:
        sizes = [dimensions.get(size, None if isinstance(size, Size) else size) for size in blob.shape]
        return onnx.helper.make_tensor_value_info(name, TYPES["float64" if name in offsets else blob.dtype], sizes)

    def encoded(body: Body, constants: Arrays) -> Any:
        nodes = []
        for node in body.nodes:
            attributes = {key: encoded(x, {}) if isinstance(x, Body) else x for key, x in node.attributes.items()}
            nodes.append(onnx.helper.make_node(node.operator, node.inputs, node.outputs, node.outputs[0], **attributes))
        ends = ([declared(*each) for each in blobs.items()] for blobs in (body.inputs, body.outputs))
        tensors = [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()]
        return onnx.helper.make_graph(nodes, "minidl", *ends, tensors)

    model = onnx.helper.make_model_gen_version(  # with the oldest IR version that has the opset
        encoded(main, arrays), opset_imports=[onnx.helper.make_opsetid("", opset)], producer_name="minidl"
    )
    notes = {"classes": classes, "columns": {name: x for name, x in (columns or {}).items() if name in inputs} or None}
    onnx.helper.set_model_props(model, {key: json.dumps(x, default=str) for key, x in notes.items() if x is not None})
    return model.SerializeToString()


def _outputs(step: Step, inputs: Collection[str]) -> dict[str, Blob]:
    """An output keeps its name unless an input has it."""
    names = Names([*inputs, *step.outputs])
    return {names.new(name) if name in inputs else name: blob for name, blob in step.outputs.items()}


def _checked_sizes(graph: Graph, conditions: Iterable[Condition]) -> str:
    """The last of a chain of checks, if any. Adding it to the inputs makes them all run first."""
    zero = ""
    for size, least, most, layer, why in conditions:
        if math.isfinite(least) or most < size.capacity:
            graph.layer, (low, high) = layer, ([int(np.clip(end, -(2**62), 2**62))] for end in (least, most))
            zero = _checked(graph, f"cannot take this size: {why}", [size], low, high, zero)
    return zero


def _checked(graph: Graph, why: str, x: Input, least: Input, most: Input, zero: str = "") -> str:
    """0 for each value in the range. ONNX has no assertion, so any other makes a node named `why` index too far."""
    fails = graph.node("Or", graph.node("Less", x, least), graph.node("Less", most, x))
    inputs, name = [zero or graph.name([0]), graph.cast(fails, "int64")], graph.new_name(why)
    graph.nodes.append(Node("Gather", inputs, [name], {}))
    return name


def _translate(graph: Graph, items: Iterable[Blob | Loop]) -> None:
    for item in items:
        if isinstance(item, Loop):
            graph.layer = item.recurrence.origin.layer
            if not recurrent(graph, item):
                _translate_loop(graph, item)
        elif item not in graph.values:
            graph.layer = item.origin.layer
            varies = item.has_rows or symbols([item]) or isinstance(item.primitive, p.Uniform)
            if varies or not all(map(graph.is_fixed, item.inputs)):
                graph.values[item] = fused(graph, item) or translated(graph, item)
            else:
                graph.fixed.add(item)


def _translate_loop(graph: Graph, loop: Loop) -> None:
    carries = loop.carries
    entries = [blob for blob in loop.body if isinstance(blob.primitive, p.Current)]
    stacks = [blob for blob in loop.exits if isinstance(blob.primitive, p.Stack)]
    sources = [graph.name(blob.inputs[0]) for blob in (*carries, *entries)]
    if not entries:  # ONNX takes the length from a sequence
        entries.append(Blob(p.Constant((), 0.0)))
        sources.append(graph.expanded(0.0, (loop.scan.length,)))
    graph.values |= {blob: graph.new_name("step") for blob in (*carries, *entries)}
    inputs = {graph.values[blob]: blob for blob in (*carries, *entries)}
    with graph.adding_to([]) as nodes:
        _translate(graph, loop.body)
        outputs = {graph.node("Identity", x): x for x in (*carries.values(), *(blob.inputs[0] for blob in stacks))}

    results = {blob: graph.new_name("Scan") for blob in (*carries, *stacks)}
    attributes: dict[str, Any] = {"body": Body(nodes, inputs, outputs), "num_scan_inputs": len(entries)}
    for side, axes in (("input", [x.ndim for x in entries]), ("output", [x.ndim - 1 for x in stacks])):
        if axes:
            attributes |= {f"scan_{side}_axes": axes, f"scan_{side}_directions": [int(loop.scan.reverse)] * len(axes)}
    graph.nodes.append(Node("Scan", sources, list(results.values()), attributes))
    graph.values |= {blob: results[blob if blob in stacks else blob.inputs[0]] for blob in loop.exits}
