"""The table that `net.summary()` gives."""

from collections import Counter
from collections.abc import Sequence
from math import prod

from minidl.graph import ordered
from minidl.graph.primitives import multiply_adds
from minidl.graph.shapes import describe, row_size
from minidl.layers.base import Layer
from minidl.layers.block import BlockEnd
from minidl.layers.scores import Score
from minidl.text import table
from minidl.wiring import Graph
from minidl.wiring.folding import folded, kind_of, shown_names

VALUE_BYTES = 4


def summary(layers: Sequence[Layer], graph: Graph, batch_size: int, depth: int) -> str:
    shown = shown_names(layers, depth)
    learnt, work, values = Counter[str](), Counter[str](), Counter[str]()
    for parameter in graph.parameters.values():
        values[name := shown[parameter.layers[0]]] += prod(parameter.shape)
        learnt[name] += prod(parameter.shape) * (parameter.kind == "learnt")
    for blob in ordered(graph.blobs.values()):
        work[shown.get(blob.origin.layer, "")] += multiply_adds(blob.primitive, rows=1) * blob.repeats
    for layer in (each for each in layers if not isinstance(each, Score | BlockEnd)):
        values[shown[layer.name]] += batch_size * sum(row_size(graph.blobs[top].shape) for top in layer.tops)

    rows = []
    for layer in folded(layers, depth):
        name, tops = layer.name, () if isinstance(layer, Score) else layer.tops
        output = ", ".join(describe(graph.blobs[top].shape) for top in tops)
        rows.append([name, kind_of(layer), output, _count(learnt[name]), _count(work[name]), _bytes(values[name])])
    heading = ["layer", "type", "output shape", "parameters", "work", "memory"]
    total = ["total", "", "", f"{learnt.total():,}", f"{work.total():,}", _bytes(values.total())]
    key = f"Work is multiply-adds for one row. Memory is parameters, and outputs for a batch of {batch_size:,}."
    return f"{table([heading, *rows, total], '<<<>>>')}\n{key}"


def _count(count: int) -> str:
    return f"{count:,}" if count else ""


def _bytes(values: int) -> str:
    size = VALUE_BYTES * values
    for unit, bytes_in_it in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= bytes_in_it:
            return f"{size / bytes_in_it:,.1f} {unit}"
    return f"{size} B" if size else ""
