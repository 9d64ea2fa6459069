"""From an ONNX file to the layer that replays it."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minidl.arguments import PathLike, as_path, listed, require
from minidl.errors import ConfigError, MinidlError, did_you_mean
from minidl.graph import ROWS, Blob, primitives
from minidl.interop.imported import onnx_graph, onnx_roles
from minidl.interop.imported.layer import Array, ImportedModel, Input, Operation
from minidl.interop.imported.onnx_arithmetic import kind_of
from minidl.interop.imported.onnx_file import MOST_BYTES, Declared, File, Graph, Node, read
from minidl.interop.imported.onnx_operators import check_choices
from minidl.interop.imported.replay import forward, function_of, refusal
from minidl.interop.imported.tensor import Unsupported
from minidl.layers import data
from minidl.layers.base import Layer
from minidl.layers.saved import SavedData
from minidl.layers.scope import Registry, Scope
from minidl.text import brief, escaped, shortened, shown

Problem = tuple[Operation, MinidlError]

_TRIAL_SIZES = (64, 224, 32, 256, 16, 384, 8, 512, 4, 2, 1)  # for free axes, until one fits
_SEVERAL_OUTPUTS = {"GRU", "If", "LSTM", "LayerNormalization", "Loop", "RNN", "Scan", "Split"}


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
    outputs, names = list(file.graph.outputs), {*file.graph.inputs, *file.graph.outputs}
    model, shapes = _imported(path, file, "model" if "model" not in names else max(names, key=len) + "_", None)
    if shapes is None:
        raise ConfigError(
            f"{shown(path)} has free axes, and takes none of the usual sizes. Give its shapes: "
            "md.Net([md.Input(shape=…), md.from_onnx(path)])."
        )
    layers: list[Layer] = [
        _source(x.name, shape, _property(file, "columns")) for x, shape in zip(model.inputs, shapes, strict=True)
    ]
    bottoms = [each.name for each in model.inputs]
    layers.append(replace(model, bottoms=bottoms, tops=[name + "_" * (name in file.graph.inputs) for name in outputs]))
    return Loaded(layers, _property(file, "classes"), file.paths)


def _property(file: File, name: str) -> Any:
    """What minidl's exports keep as JSON."""
    with suppress(KeyError, ValueError, RecursionError):
        return json.loads(file.properties[name])
    return None


def _source(name: str, shape: list[int], columns: Any) -> Layer:
    if isinstance(columns, dict) and isinstance(columns.get(name), list):
        return SavedData(name=name, shapes=(tuple(shape),), columns={name: tuple(columns[name])})
    return data.Input(name=name, shape=shape)


def _imported(path: Path, file: File, name: str, output: Any) -> tuple[ImportedModel, list[list[int]] | None]:
    """With shapes for a row of each input, if any were found to fit."""
    if output is not None:
        _cut(file, listed(output))
    tops = [f"{name}/{each}" for each in file.graph.outputs] if len(file.graph.outputs) > 1 else []
    onnx_graph.simplify(file.graph, file, {})
    onnx_graph.unstride(file)
    used = onnx_graph.prune(file.graph)
    file.arrays = {name: array for name, array in file.arrays.items() if name in used}
    declared = [each for each in file.inputs if output is None or each.name in used]
    batch = _batch(path, declared)
    onnx_graph.mark_types(file)
    offsets = onnx_graph.split_offsets(file)
    kinds: dict[str, Any] = onnx_roles.kinds(file) | dict.fromkeys(offsets, "state")
    if sum(4 * x.size for x in file.arrays.values()) > MOST_BYTES:
        raise ConfigError(f"{shown(path)} is too large to import: its arrays take more than 2 GiB.")
    onnx_graph.unrepeat(file, batch)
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
        fills_missing=[n for n, each in enumerate(declared) if onnx_graph.fills_gaps(file.graph, each.name)],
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


def _batch(path: Path, inputs: list[Declared]) -> int | None:
    """The number of rows, if the file fixes it."""
    for name, dtype, shape in inputs:
        why = None
        if dtype not in onnx_graph.TYPES:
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


def _operations(graph: Graph, problems: list[Problem], in_loop: bool = False) -> list[Operation]:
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
            captured = sorted({name for body in bodies.values() for name in onnx_graph.free(body)})
            inputs.append(captured)
            for key, body in bodies.items():
                ends = {"inputs": body.inputs, "captured": captured, "outputs": body.outputs}
                attributes[key] = ends | {"operations": _operations(body, problems, in_loop or operator != "If")}
        operations.append(Operation(f"onnx.{_text(operator)}", inputs, node.outputs, attributes, _text(node.where)))
        try:
            _check(node, operations[-1], in_loop)
        except Unsupported as error:
            problems.append((operations[-1], error))
    return operations


def _check(node: Node, operation: Operation, in_loop: bool) -> None:
    """What needs no shapes, and so is found even after another operation has failed."""
    if node.problem:
        raise Unsupported(node.problem)
    check_choices(function_of(operation), operation.attributes)
    if any(node.outputs[1:]) and node.operator not in _SEVERAL_OUTPUTS:
        raise Unsupported("only its first output is supported.")
    if in_loop and node.operator in ("BatchNormalization", "Dropout"):
        raise Unsupported("it could not be trained inside a loop.")


def _text(name: str) -> str:
    return shortened(escaped(name), 120)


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
