"""Passes over a file's graph, before it becomes a layer."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

import numpy as np

from minidl.interop.imported.onnx_arithmetic import NARROW
from minidl.interop.imported.onnx_file import File, Graph, Node
from minidl.interop.imported.records import OFFSET
from minidl.text import escaped

TYPES = {"float16", "float32", "float64", "bool", "int32", "int64", *NARROW}

_OUR_CHECK = re.compile(r"(.*)/(?:cannot take this size: |(?=a token is not from))(.*)")
_OVERFLOWING = {"Abs", "Add", "CastLike", "CumSum", "Einsum", "MatMul", "Mul", "Neg", "Pow", "ScatterElements", "Sub"}
_WIDENING = {"ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Shape", "Size"}
_KEEPING_GAPS = {"Add", "Cast", "Div", "Mul", "Reshape", "Squeeze", "Sub", "Transpose", "Unsqueeze"}


def simplify(graph: Graph, file: File, same: dict[str, str]) -> None:
    """Drops each `Identity`, and makes arrays of the nodes that only copy or fill one: those may be weights."""
    nodes, makers = [], {}
    for node in graph.nodes:
        node.inputs = [same.get(name, name) for name in node.inputs]
        for body in node.bodies:
            simplify(body, file, same)
        source, result = [*node.inputs, ""][0], [*node.outputs, ""][0]
        stored = file.arrays.get(source) if source not in file.constants and not node.problem else None
        if node.operator == "Identity" and stored is not None and graph is file.graph:
            file.arrays[result] = stored
        elif node.operator == "Identity" and source and result and not node.problem:
            same[result] = source
        elif node.operator == "ConstantOfShape" and (filled := _filled(stored, node)) is not None:
            file.arrays[result] = filled
        else:
            makers[result] = node
            nodes.append(_requirement(node, makers))
    graph.nodes, graph.outputs = nodes, [same.get(name, name) for name in graph.outputs]


def _filled(shape: np.ndarray | None, node: Node) -> np.ndarray | None:
    with suppress(ValueError, TypeError):
        if shape is not None:
            return np.broadcast_to(node.attributes.get("value", np.zeros(1, np.float32)).reshape(()), shape.tolist())
    return None


def _requirement(node: Node, makers: dict[str, Node]) -> Node:
    """ONNX has no assertion, so minidl's exports index out of range. Here that would give 0, and check nothing."""
    if check := _OUR_CHECK.fullmatch(node.where):
        with suppress(LookupError, ValueError):
            short, long = (makers[name] for name in makers[makers[node.inputs[1]].inputs[0]].inputs)
            inputs = [node.inputs[0], *short.inputs, long.inputs[0]]
            return Node("Require", 1, inputs, node.outputs, {"why": escaped(check[2])}, check[1])
    return node


def unstride(file: File) -> None:
    """PyTorch writes `as_strided` as picks from the whole batch, flattened. This makes them picks within each row."""
    makers = {name: node for node in file.graph.nodes for name in node.outputs if not node.problem}

    def made(name: str, operator: str) -> list[str]:
        return makers[name].inputs if name in makers and makers[name].operator == operator else []

    def rewritten(node: Node) -> list[Node]:
        (x, flat), index, offsets = made(node.inputs[0], "Reshape"), node.inputs[1], np.zeros((), np.int64)
        while terms := made(index, "Add"):
            index, offsets = terms[0], offsets + file.arrays[terms[1]]
        starts, axes = made(index, "Unsqueeze")
        numbers, size = made(starts, "Mul")
        first, rows, step = made(numbers, "Range")
        found = [file.arrays[name].tolist() for name in (flat, axes, first, step)]
        is_plain = found == [[-1], list(range(1, offsets.ndim)), 0, 1] and offsets.shape[:1] == (1,)
        if not (is_plain and 0 <= offsets.min() <= offsets.max() < file.arrays[size].item()):
            return [node]
        names = [f"{node.outputs[0]} {part}" for part in ("one", "size", "offsets", "rows", "shape", "by row")]
        one, width, picks, count, shape, by_row = names
        file.arrays |= {one: np.array([1]), width: file.arrays[size].reshape(1), picks: offsets[0]}
        reshape = makers[node.inputs[0]]
        return [
            replace(reshape, inputs=[rows, one], outputs=[count]),
            Node("Concat", 13, [count, width], [shape], {"axis": 0}, node.where),
            replace(reshape, inputs=[x, shape], outputs=[by_row]),
            replace(node, inputs=[by_row, picks], attributes={"axis": 1}),
        ]

    nodes = []
    for node in file.graph.nodes:
        parts = [node]
        with suppress(LookupError, ValueError, TypeError):  # not that pattern
            parts = rewritten(node) if node.operator == "Gather" and not node.problem else parts
        nodes += parts
    file.graph.nodes = nodes


def prune(graph: Graph) -> set[str]:
    """Drops what the outputs do not need, and gives the names of what they do."""
    used, nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        node.outputs = [name if name in used else "" for name in node.outputs]
        if any(node.outputs):
            used.update(filter(None, node.inputs), *map(prune, node.bodies))
            nodes.append(node)
    graph.nodes = nodes[::-1]
    return used


def mark_types(file: File) -> None:
    """Refuses what needs another type than float32 or int32, such as a sum that wraps around in 8 bits."""
    types = {name: x.dtype.name for name, x in file.arrays.items()} | {x.name: str(x.dtype) for x in file.inputs}
    for node in file.graph.walk():
        if node.operator == "CastLike" and not node.problem and node.inputs[1] in types:
            node.operator, node.attributes["to"] = "Cast", types[node.inputs.pop()]
            node.where += " (CastLike)"
        given = [types[name] for name in node.inputs[: 1 if "Gather" in node.operator else None] if name in types]
        summing = node.operator in _OVERFLOWING or node.operator.startswith(("ReduceS", "ReduceP", "ReduceL"))
        allowed = TYPES - set(NARROW if summing else ["float64"] if node.operator == "Log1p" else [])
        if refused := [each for each in given if each not in allowed]:
            node.problem = node.problem or f"it is not supported on {refused[0].replace('object', 'text')}."
        if node.operator == "Cast" or node.operator in _WIDENING:
            given = [str(node.attributes.get("to"))]
        types |= {name: each for name in node.outputs for each in given if name and each in (*NARROW, "float64")}


def unrepeat(file: File, batch: int | None) -> None:
    """An exporter may have stored a class token once for each row of its example."""
    users = _users(file)
    for name, x in file.arrays.items():
        joined = all(node.operator == "Concat" and node.attributes.get("axis") == 1 for node in users[name])
        if joined and x.ndim > 2 and len(x) == batch and (x == x[0]).all():
            file.arrays[name] = x[:1]


def free(body: Graph) -> set[str]:
    """What it reads from outside."""
    nodes = list(body.walk())
    graphs = [body, *(inner for node in nodes for inner in node.bodies)]
    read_ = {name for each in nodes for name in each.inputs} | {name for each in graphs for name in each.outputs}
    made = {name for each in nodes for name in each.outputs} | {name for each in graphs for name in each.inputs}
    return read_ - made - {""}


def _users(file: File) -> dict[str, list[Node]]:
    users = defaultdict(list)
    for node in file.graph.walk():
        for name in node.inputs:
            users[name].append(node)
    return users


def split_offsets(file: File) -> list[str]:
    """Where an offset is subtracted from a float64 input before it is rounded, as from Unix times.

    Its first 24 bits become an array of their own, which the net subtracts as it reads the data. Gives their names.
    """
    users, names = _users(file), []
    for name, _, shape in (each for each in file.inputs if each.dtype == "float64"):
        for node in (each for each in users[name] if each.operator == "Sub" and each.inputs[1] in file.arrays):
            if node.problem or not any(user.operator == "Cast" for y in node.outputs for user in users[y]):
                continue
            offset = file.arrays[node.inputs[1]]
            offset = offset.reshape((1,) * (len(shape or ()) - offset.ndim) + offset.shape)
            if sum(each.operator != "Shape" for each in users[name]) > 1 or offset.shape[0] != 1:
                node.problem = "it needs its input in float64, which minidl has only if nothing else reads that input."
                continue
            coarse, rest, centred = name + OFFSET, f"{name} rest", f"{name} centred"
            file.arrays[coarse] = offset.astype(np.float32)
            file.arrays[rest] = offset - file.arrays[coarse]
            file.graph.nodes.insert(0, replace(node, inputs=[name, coarse], outputs=[centred]))
            node.inputs = [centred, rest]
            names.append(coarse)
    return names


def fills_gaps(graph: Graph, name: str) -> bool:
    """Whether the model tests this input for NaN, and uses it only through a `Where`."""
    gapped, tested = {name}, False
    for node in (node for node in graph.nodes if node.bodies or gapped.intersection(node.inputs)):
        if node.operator == "IsNaN" or (node.operator == "Equal" and len(set(node.inputs)) == 1):
            tested = True
        elif node.operator in _KEEPING_GAPS:
            gapped.update(node.outputs)
        elif node.operator not in ("Where", "Shape") and gapped & {*node.inputs}.union(*map(free, node.bodies)):
            return False
    return tested and gapped.isdisjoint(graph.outputs)
