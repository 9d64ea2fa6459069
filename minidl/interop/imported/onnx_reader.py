"""From an ONNX file to the layer that replays it."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minidl.arguments import PathLike, as_path, listed, require
from minidl.errors import ConfigError, MinidlError, did_you_mean
from minidl.graph import ROWS, Blob, primitives
from minidl.interop.imported import onnx_roles
from minidl.interop.imported.layer import Array, ImportedModel, Input, Operation
from minidl.interop.imported.onnx_arithmetic import NARROW, kind_of
from minidl.interop.imported.onnx_file import MOST_BYTES, Declared, File, Graph, Node, read
from minidl.interop.imported.onnx_operators import check_choices
from minidl.interop.imported.replay import forward, function_of, refusal
from minidl.interop.imported.tensor import Unsupported
from minidl.layers import data
from minidl.layers.base import Layer
from minidl.layers.scope import Registry, Scope
from minidl.text import brief, escaped, shortened, shown

Problem = tuple[Operation, MinidlError]

_OUR_CHECK = re.compile(r"(.*)/(?:cannot take this size: |(?=a token is not from))(.*)")
_TYPES = {"float16", "float32", "float64", "bool", "int32", "int64", *NARROW}
_TRIAL_SIZES = (64, 224, 32, 256, 16, 384, 8, 512, 4, 2, 1)  # for free axes, until one fits
_SEVERAL_OUTPUTS = {"GRU", "If", "LSTM", "LayerNormalization", "Loop", "RNN", "Scan", "Split"}
_OVERFLOWING = {"Abs", "Add", "CastLike", "CumSum", "Einsum", "MatMul", "Mul", "Neg", "Pow", "ScatterElements", "Sub"}
_WIDENING = {"ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Shape", "Size"}


class Loaded(NamedTuple):
    """What a net that predicts is made of."""

    layers: list[Layer]
    classes: Any
    paths: set[Path]


def layer(path: Path, output: str | Sequence[str] | None, **naming: Any) -> ImportedModel:
    model = _imported(path, read(path), naming["name"], output)[0]
    return replace(model, **{key: names for key, names in naming.items() if names})


def load(given: PathLike) -> Loaded:
    """An `Input` for each of the model's, and the model. A free axis gets a size that fits."""
    file = read(path := as_path(given))
    outputs = list(file.graph.outputs)
    names = {*file.graph.inputs, *outputs}
    model, shapes = _imported(path, file, "model" if "model" not in names else max(names, key=len) + "_", None)
    if shapes is None:
        raise ConfigError(
            f"{shown(path)} has free axes, and takes none of the usual sizes. Give its shapes: "
            "md.Net([md.Input(shape=…), md.from_onnx(path)])."
        )
    inputs = [data.Input(name=each.name, shape=shape) for each, shape in zip(model.inputs, shapes, strict=True)]
    bottoms, classes = [each.name for each in inputs], None
    tops = [name + "_" * (name in bottoms) for name in outputs]
    with suppress(KeyError, ValueError, RecursionError):  # minidl's exports keep them so
        classes = json.loads(file.properties["classes"])
    return Loaded([*inputs, replace(model, bottoms=bottoms, tops=tops)], classes, file.paths)


def _imported(path: Path, file: File, name: str, output: Any) -> tuple[ImportedModel, list[list[int]] | None]:
    """With shapes for a row of each input, if any were found to fit."""
    if output is not None:
        _cut(file, listed(output))
    tops = [f"{name}_{each}" for each in file.graph.outputs] if len(file.graph.outputs) > 1 else []
    _simplify(file.graph, file, {})
    used = _prune(file.graph)
    file.arrays = {name: array for name, array in file.arrays.items() if name in used}
    declared = [each for each in file.inputs if output is None or each.name in used]
    batch = _batch(path, declared)
    _mark_types(file)
    kinds = onnx_roles.kinds(file)
    if sum(4 * x.size for x in file.arrays.values()) > MOST_BYTES:
        raise ConfigError(f"{shown(path)} is too large to import: its arrays take more than 2 GiB.")
    _unrepeat(file, batch)
    problems: list[Problem] = []
    operations = _operations(file.graph, problems)
    model = ImportedModel(
        name=name,
        bottoms=[each.name for each in declared] if len(declared) > 1 else [],
        tops=tops,
        inputs=[
            Input(x.name, kind_of(str(x.dtype)), [n if isinstance(n, int) else None for n in (x.shape or ())[1:]])
            for x in declared
        ],
        outputs=file.graph.outputs,
        operations=operations,
        arrays=[Array(name, kind, file.arrays[name].shape) for name, kind in kinds.items()],
        constants=[(name, array) for name, array in file.arrays.items() if name not in kinds],
        batch=batch,
        start={name: file.arrays[name].astype(np.float32, copy=False) for name in kinds},
    )
    refused = {id(operation) for operation, _ in problems}
    trial = replace(
        model,
        operations=[each._replace(name="", attributes={}) if id(each) in refused else each for each in operations],
    )
    shapes, found = _try(trial)
    if problems := problems + [each for each in found if each[0].name]:
        raise refusal(shown(path), problems)
    return model, shapes


def _cut(file: File, names: list[Any]) -> None:
    values = [name for node in file.graph.nodes for name in node.outputs if name]
    require("from_onnx", "output", names, names and all(isinstance(x, str) for x in names), "the name of a value")
    for name in set(names).difference(values):
        raise ConfigError(f"The model computes no value named {brief(name)}. {did_you_mean(name, values)}")
    file.graph.outputs = list(dict.fromkeys(names))


def _simplify(graph: Graph, file: File, same: dict[str, str]) -> None:
    """Drops each `Identity`, and makes arrays of the nodes that only copy or fill one: those may be weights."""
    nodes, makers = [], {}
    for node in graph.nodes:
        node.inputs = [same.get(name, name) for name in node.inputs]
        for body in node.bodies:
            _simplify(body, file, same)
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
            return Node("Require", 1, inputs, node.outputs, {"why": _text(check[2])}, check[1])
    return node


def _prune(graph: Graph) -> set[str]:
    """Drops what the outputs do not need, and gives the names of what they do."""
    used, nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        node.outputs = [name if name in used else "" for name in node.outputs]
        if any(node.outputs):
            used.update(filter(None, node.inputs), *map(_prune, node.bodies))
            nodes.append(node)
    graph.nodes = nodes[::-1]
    return used


def _batch(path: Path, inputs: list[Declared]) -> int | None:
    """The number of rows, if the file fixes it."""
    for name, dtype, shape in inputs:
        why = None
        if dtype not in _TYPES:
            why = f"holds {dtype if dtype not in (None, 'object') else 'no array of numbers'}"
        elif not shape:
            why = "has no axis for the rows" if shape is not None else "does not say how many axes it has"
        elif len(shape) > 32 or math.prod(size for size in shape[1:] if isinstance(size, int)) >= 2**31:
            why = f"is too large: {brief(shape)}"
        if why:
            raise ConfigError(f"{shown(path)} cannot be imported: its input {brief(name)} {why}.")
    firsts = {each.shape[0] for each in inputs if each.shape and isinstance(each.shape[0], int)}
    if len(firsts) > 1 or not inputs:
        found = ", ".join(f"{brief(each.name)} is {each.shape}" for each in inputs[:8]) or "it has none"
        raise ConfigError(f"{shown(path)} cannot be imported: each input must have the rows first, and {found}.")
    return next(iter(firsts), None)  # type: ignore[return-value]


def _mark_types(file: File) -> None:
    """Refuses what needs another type than float32 or int32, such as a sum that wraps around in 8 bits."""
    types = {name: x.dtype.name for name, x in file.arrays.items()} | {x.name: str(x.dtype) for x in file.inputs}
    for node in file.graph.walk():
        if node.operator == "CastLike" and not node.problem and node.inputs[1] in types:
            node.operator, node.attributes["to"] = "Cast", types[node.inputs.pop()]
            node.where += " (CastLike)"
        given = [types[name] for name in node.inputs[: 1 if "Gather" in node.operator else None] if name in types]
        summing = node.operator in _OVERFLOWING or node.operator.startswith(("ReduceS", "ReduceP", "ReduceL"))
        allowed = _TYPES - set(NARROW if summing else ["float64"] if node.operator == "Log1p" else [])
        if refused := [each for each in given if each not in allowed]:
            node.problem = node.problem or f"it is not supported on {refused[0].replace('object', 'text')}."
        given = [node.attributes.get("to")] if node.operator == "Cast" else [] if node.operator in _WIDENING else given
        types |= {name: each for name in node.outputs for each in given if name and each in (*NARROW, "float64")}


def _unrepeat(file: File, batch: int | None) -> None:
    """An exporter may have stored a class token once for each row of its example."""
    users: dict[str, set[tuple[str, Any]]] = {}
    for node in file.graph.walk():
        for name in node.inputs:
            users.setdefault(name, set()).add((node.operator, node.attributes.get("axis") == 1))
    for name, x in file.arrays.items():
        if users.get(name) == {("Concat", True)} and x.ndim > 2 and len(x) == batch and (x == x[0]).all():
            file.arrays[name] = x[:1]


def _operations(graph: Graph, problems: list[Problem], in_body: bool = False) -> list[Operation]:
    operations = []
    for node in graph.nodes:
        operator, inputs, attributes = node.operator, list[Any](node.inputs), dict(node.attributes)
        while inputs[-1:] == [""] and operator != "Loop":
            inputs.pop()
        if operator in ("Softmax", "LogSoftmax", "Hardmax") and node.version < 13:
            attributes["flatten"] = True
        elif operator == "Resize" and node.version == 10:
            operator = "Upsample"
        elif operator == "Split":
            attributes["num_outputs"] = len(node.outputs)
        if bodies := {key: body for key, body in attributes.items() if isinstance(body, Graph)}:
            captured = sorted({name for body in bodies.values() for name in _free(body)})
            inputs.append(captured)
            for key, body in bodies.items():
                ends = {"inputs": body.inputs, "captured": captured, "outputs": body.outputs}
                attributes[key] = ends | {"operations": _operations(body, problems, in_body or operator != "If")}
        operations.append(Operation(f"onnx.{_text(operator)}", inputs, node.outputs, attributes, _text(node.where)))
        try:
            check_choices(function_of(operations[-1]) if not node.problem else _refuse(node.problem), attributes)
            if any(node.outputs[1:]) and operator not in _SEVERAL_OUTPUTS:
                _refuse("only its first output is supported.")
            if in_body and operator in ("BatchNormalization", "Dropout"):
                _refuse("it could not be trained inside a loop.")
        except Unsupported as error:
            problems.append((operations[-1], error))
    return operations


def _refuse(why: str) -> Any:
    raise Unsupported(why)


def _text(name: str) -> str:
    return shortened(escaped(name), 120)


def _free(body: Graph) -> set[str]:
    """What it reads from outside."""
    nodes = list(body.walk())
    graphs = [body, *(inner for node in nodes for inner in node.bodies)]
    read_ = {name for each in nodes for name in each.inputs} | {name for each in graphs for name in each.outputs}
    made = {name for each in nodes for name in each.outputs} | {name for each in graphs for name in each.inputs}
    return read_ - made - {""}


def _trial_shapes(inputs: Sequence[Input]) -> Iterator[list[list[int]]]:
    """In an image, a free axis may be that of the channels."""
    for size in _TRIAL_SIZES:
        for channels in (size, 3, 1):
            yield [
                [n or (channels if not at and len(x.shape) > 1 else size) for at, n in enumerate(x.shape)]
                for x in inputs
            ]


def _try(model: ImportedModel) -> tuple[list[list[int]] | None, list[Problem]]:
    """Wires the model. Where sizes are guesses, a misfit says nothing about the model."""
    tried: dict[str, list[Problem]] = {}
    is_free = any(None in each.shape for each in model.inputs)
    for shapes in _trial_shapes(model.inputs):
        if str(shapes) not in tried:
            found = tried[str(shapes)] = []
            feeds = [Blob(primitives.Feed((ROWS, *shape), str(n))) for n, shape in enumerate(shapes)]
            try:
                forward(model, Scope(model, Registry()), feeds, lambda *problem, to=found: to.append(problem))  # type: ignore[misc]
            except MinidlError as error:
                last = (each for each in reversed(model.operations) if set(each.outputs) & set(model.outputs))
                found.append((next(last, Operation("onnx.Identity", [], [], {}, "its output")), error))
            if not is_free or all(isinstance(error, Unsupported) for _, error in found):
                return shapes, found
    return None, max(
        ([each for each in found if isinstance(each[1], Unsupported)] for found in tried.values()), key=len
    )
