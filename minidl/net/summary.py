"""The table that `net.summary()` gives."""

import sys
from collections import Counter
from math import prod
from typing import NamedTuple

from minidl.graph import ordered
from minidl.graph.primitives import multiply_adds
from minidl.graph.shapes import describe, row_size
from minidl.interop.imported.parts import recording
from minidl.layers.block import BlockEnd
from minidl.layers.scores import Score
from minidl.net.phases import Phase
from minidl.text import table
from minidl.wiring import Graph
from minidl.wiring.folding import folded, kind_of, shown_names

VALUE_BYTES = 4


class Summary(str):
    """Text that shows as itself in a notebook or at the prompt."""

    def __repr__(self) -> str:
        return str(self)


def writable(text: str) -> str:
    """As `print` can write it. On Windows, output to a file has the system's code page, which may lack these signs."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    for sign, plain in {"²": "2", "×": "x", "≤": "<="}.items():
        text = text.replace(sign, sign if sign.encode(encoding, "ignore") else plain)
    return text


class Outline(NamedTuple):
    """A phase as a table shows it, with blocks and imported models opened to some depth."""

    graph: Graph
    lines: dict[str, tuple[str, str]]  # by name: the type and the shapes of the outputs
    shown: dict[str, str]  # for the origin of a blob, the name of its line
    outputs: dict[str, int]  # by origin: how many values it gives for one row


def outline(phase: Phase, depth: int, training: bool) -> Outline:
    with recording() as parts:
        graph = phase.wire(training=training)
    found = Outline(graph, {}, shown_names(phase.layers, depth), {})
    for layer in folded(phase.layers, depth):
        inside, levels = parts.get(layer.name, []), depth - len(layer.within)
        kinds = {part.name: part.kind for part in inside}
        for part in (each for each in inside if each.blob is not None):
            found.lines.pop(name := part.name_at(levels), None)  # a submodule stands where it ends
            found.lines[name] = kinds.get(name, ""), part.shape
        for part in inside:  # what only prepares weights or sizes counts toward the model
            found.shown[part.name] = name if (name := part.name_at(levels)) in found.lines else layer.name
        tops = () if isinstance(layer, Score) else layer.tops
        found.lines.pop(layer.name, None)
        found.lines[layer.name] = kind_of(layer), ", ".join(describe(graph.blobs[top].shape) for top in tops)
    for layer in (each for each in phase.layers if not isinstance(each, Score | BlockEnd)):
        inside = parts.get(layer.name, [])
        found.shown.update({part.name: found.shown[layer.name] for part in inside if part.name not in found.shown})
        found.outputs.update({part.name: row_size(part.blob.shape) for part in inside if part.blob is not None})
        found.outputs[layer.name] = sum(row_size(graph.blobs[top].shape) for top in layer.tops)
    return found


def summary(phase: Phase, batch_size: int, depth: int) -> Summary:
    graph, lines, shown, outputs = outline(phase, depth, training=False)
    learnt, work, values = Counter[str](), Counter[str](), Counter[str]()
    for parameter in graph.parameters.values():
        values[name := shown[parameter.blob.origin.layer]] += prod(parameter.shape)
        learnt[name] += prod(parameter.shape) * (parameter.kind == "learnt")
    for blob in ordered(graph.blobs.values()):
        work[shown.get(blob.origin.layer, "")] += multiply_adds(blob.primitive, rows=1) * blob.repeats
    for origin, size in outputs.items():
        values[shown[origin]] += batch_size * size

    rows = [
        [name, *line, _count(learnt[name]), _count(work[name]), _bytes(values[name])] for name, line in lines.items()
    ]
    heading = ["layer", "type", "output shape", "parameters", "work", "memory"]
    total = ["total", "", "", f"{learnt.total():,}", f"{work.total():,}", _bytes(values.total())]
    key = f"Work is multiply-adds for one row. Memory is parameters, and outputs for a batch of {batch_size:,}."
    return Summary(writable(f"{table([heading, *rows, total], '<<<>>>')}\n{key}"))


def _count(count: int) -> str:
    return f"{count:,}" if count else ""


def _bytes(values: int) -> str:
    size = VALUE_BYTES * values
    for unit, bytes_in_it in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= bytes_in_it:
            return f"{size / bytes_in_it:,.1f} {unit}"
    return f"{size} B" if size else ""
