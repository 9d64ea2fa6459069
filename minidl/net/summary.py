"""The table that `net.summary()` gives."""

from collections import Counter
from collections.abc import Sequence
from math import prod

from minidl.graph import ordered
from minidl.graph.primitives import multiply_adds
from minidl.graph.shapes import describe, row_size
from minidl.layers.base import Layer
from minidl.layers.saved import type_name
from minidl.layers.scores import Score
from minidl.text import table
from minidl.wiring import Graph

VALUE_BYTES = 4


def summary(layers: Sequence[Layer], graph: Graph, batch_size: int) -> str:
    learnt: Counter[str] = Counter()
    kept: Counter[str] = Counter()
    for parameter in graph.parameters.values():
        (learnt if parameter.kind == "learnt" else kept)[parameter.layers[0]] += prod(parameter.shape)
    work: Counter[str] = Counter()
    for blob in ordered(graph.blobs.values()):
        work[blob.origin.layer] += multiply_adds(blob.primitive, rows=1) * blob.repeats

    rows, memory = [], 0
    for layer in layers:
        name = layer.name
        shapes = [] if isinstance(layer, Score) else [graph.blobs[top].shape for top in layer.tops]
        size = VALUE_BYTES * (batch_size * sum(map(row_size, shapes)) + learnt[name] + kept[name])
        memory += size
        output = ", ".join(map(describe, shapes))
        rows.append([name, type_name(layer), output, _count(learnt[name]), _count(work[name]), _bytes(size)])
    heading = ["layer", "type", "output shape", "parameters", "work", "memory"]
    total = ["total", "", "", f"{learnt.total():,}", f"{work.total():,}", _bytes(memory)]
    key = f"Work is multiply-adds for one row. Memory is parameters, and outputs for a batch of {batch_size:,}."
    return f"{table([heading, *rows, total], '<<<>>>')}\n{key}"


def _count(count: int) -> str:
    return f"{count:,}" if count else ""


def _bytes(size: int) -> str:
    for unit, bytes_in_it in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= bytes_in_it:
            return f"{size / bytes_in_it:,.1f} {unit}"
    return f"{size} B" if size else ""
