"""The ONNX file around the nodes: its inputs, outputs, constants and versions."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from minidl.errors import ConfigError, import_extra
from minidl.graph import ROWS, Shape, Step, primitives as p
from minidl.graph.passes import simplified
from minidl.interop.export.names import Names
from minidl.interop.export.onnx_graph import DOUBLE, FLOAT, Graph
from minidl.interop.export.onnx_patterns import fused
from minidl.interop.export.onnx_primitives import translated

OPSET = 18  # runtimes refuse an opset newer than they are, so this is the oldest with the operators in use
_MOST_BYTES = 2**31 - 2**24  # protobuf's limit on a file, less room for the nodes

Arrays = Mapping[str, np.ndarray]


def onnx_bytes(
    step: Step, order: Iterable[str], parameters: Arrays, classes: Any, offsets: Arrays, compiled: Arrays
) -> bytes:
    """`order` is that of the inputs. One that has an offset is float64, and is rounded only after that is subtracted.

    `compiled` has the values that programs get in place of some `parameters`.
    """
    onnx = import_extra("onnx", "onnx")
    step = simplified(step)
    feeds = step.feeds()
    inputs = {name: feeds[name] for name in order if name in feeds}
    if not inputs:
        raise ConfigError(f"{list(step.outputs)} does not depend on the data, so there is nothing to export.")
    outputs = _output_names(step, inputs)
    graph = _graph(step, list(inputs), outputs, {**parameters, **compiled}, offsets)
    nodes, arrays = graph.needed_for(outputs.values())
    if (size := sum(array.nbytes for array in arrays.values())) > _MOST_BYTES:
        raise ConfigError(f"The parameters take {size / 2**30:.1f} GiB, and an ONNX file holds 2. Export to .npz.")

    def declared(name: str, shape: Shape) -> Any:
        sizes = ["rows" if size == ROWS else size for size in shape]
        return onnx.helper.make_tensor_value_info(name, DOUBLE if name in offsets else FLOAT, sizes)

    model = onnx.helper.make_model_gen_version(  # with the oldest IR version that has the opset
        onnx.helper.make_graph(
            [onnx.helper.make_node(n.operator, n.inputs, [n.output], n.output, **n.attributes) for n in nodes],
            "minidl",
            [declared(name, shape) for name, shape in inputs.items()],
            [declared(outputs[name], blob.shape) for name, blob in step.outputs.items()],
            [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()],
        ),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        producer_name="minidl",
    )
    if classes is not None:
        onnx.helper.set_model_props(model, {"classes": json.dumps(classes, default=str)})
    return model.SerializeToString()


def _output_names(step: Step, inputs: Iterable[str]) -> dict[str, str]:
    """An output keeps its name unless an input has it."""
    names = Names([*inputs, *step.outputs])
    return {name: names.new(name) if name in inputs else name for name in step.outputs}


def _graph(step: Step, inputs: list[str], outputs: dict[str, str], parameters: Arrays, offsets: Arrays) -> Graph:
    graph = Graph(inputs, outputs.values(), parameters)
    for blob in step.blobs():
        graph.layer = blob.origin.layer
        if isinstance(blob.primitive, p.Feed):
            graph.values[blob] = name = blob.primitive.name
            if name in offsets:
                offset = graph.constant(np.asarray(offsets[name], np.float64))
                graph.values[blob] = graph.node("Cast", graph.node("Sub", name, offset), to=FLOAT)
        elif blob.has_rows or isinstance(blob.primitive, p.Uniform) or not all(map(graph.is_fixed, blob.inputs)):
            graph.values[blob] = fused(graph, blob) or translated(graph, blob)
        else:
            graph.fixed.add(blob)
    for name, blob in step.outputs.items():
        graph.output(outputs[name], blob)
    return graph
