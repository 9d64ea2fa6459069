"""The scans of recurrent layers as ONNX's `LSTM`, `GRU` and `RNN`, which runtimes run several times as fast."""

from functools import partial
from typing import Any

import numpy as np

from minidl.graph import Blob, primitives as p
from minidl.graph.patterns import arguments
from minidl.graph.scans import Loop
from minidl.interop.export.onnx_graph import Graph, Node
from minidl.layers.recurrent import Cell, recur

_CELLS: dict[Cell, tuple[str, list[int], dict[str, Any]]] = {  # with our gates in ONNX's order
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "tanh": ("RNN", [0], {"activations": ["Tanh"]}),
    "relu": ("RNN", [0], {"activations": ["Relu"]}),
}


def recurrent(graph: Graph, loop: Loop) -> bool:
    """Translates the loop if it is what `recur` makes, with fixed weights."""
    carries = list(loop.carries)
    if not carries or carries[0].ndim != 2 or not carries[0].has_rows:
        return False
    if any(isinstance(y.primitive, p.Stack) and y.inputs[0] is not loop.carries[carries[0]] for y in loop.exits):
        return False
    width, last = carries[0].shape[1], Blob(p.Final(loop.scan), carries[0], loop.recurrence)
    for x in _inputs(loop):
        for cell, (_, gates, _) in _CELLS.items():
            size, states = len(gates) * width, [carries[0].shape] * (1 + (cell == "lstm"))
            for biases in range(3 if cell == "gru" else 2):  # `recur` adds up those of the other cells
                shapes = [(size, x.shape[1]), (size, width), *[(size,)] * biases]
                found = arguments(last, partial(_last, cell, len(states)), x.shape, *states, *shapes)
                if found and all(map(graph.is_fixed, weights := found[-len(shapes) :])):
                    _translate(graph, loop, cell, x, list(map(graph.array, weights)))
                    return True
    return False


def _inputs(loop: Loop) -> list[Blob]:
    """What may be the layer's input: it lies a product and a bias before the loop."""
    driven = [blob.inputs[0] for blob in loop.body if isinstance(blob.primitive, p.Current)]
    products = [y for each in driven for y in (each, *each.inputs) if isinstance(y.primitive, p.Contraction)]
    return [x for y in products for x in y.inputs if x.has_rows and x.shape[2:] == (loop.scan.length,)]


def _last(cell: Cell, states: int, x: Blob, *others: Blob) -> Blob:
    return recur(cell, x, *others[states:], start=others[:states])[1][0]


def _translate(graph: Graph, loop: Loop, cell: Cell, x: Blob, weights: list[np.ndarray]) -> None:
    operator, gates, attributes = _CELLS[cell]
    size, width = weights[1].shape
    order = np.arange(size).reshape(-1, width)[gates].ravel()
    w, r, *biases = (each[None, order] for each in [*weights, *np.zeros((2, size), np.float32)][:4])
    firsts = [
        "" if first.primitive == p.Constant(first.shape, 0) else graph.node("Unsqueeze", first, [0])
        for first in (carry.inputs[0] for carry in loop.carries)
    ]
    inputs = [graph.node("Transpose", x, perm=[2, 0, 1]), w, r, np.concatenate(biases, 1), "", *firsts]
    sequence, *lasts = outputs = [graph.new_name(operator) for _ in range(1 + len(firsts))]
    attributes = attributes | {"hidden_size": width, "direction": "reverse" if loop.scan.reverse else "forward"}
    graph.nodes.append(Node(operator, list(map(graph.name, inputs)), outputs, attributes))
    for blob in loop.exits:
        if isinstance(blob.primitive, p.Stack):
            graph.values[blob] = graph.node("Transpose", graph.node("Squeeze", sequence, [1]), perm=[1, 2, 0])
        else:
            graph.values[blob] = graph.node("Squeeze", lasts[list(loop.carries).index(blob.inputs[0])], [0])
