"""Which of a file's arrays are parameters. ONNX does not say, so it follows from how each is used."""

import re
from collections import defaultdict
from enum import IntEnum
from typing import Literal

import numpy as np

from minidl.interop.imported.onnx_file import File, Node


class Role(IntEnum):
    UNREACHED = 0  # by any gradient
    FIXED = 1  # such as a mean that is subtracted, a mask, or a first state
    OPERAND = 2  # such as a term or a factor: learnt, unless it is one number
    WEIGHT = 3


_WEIGHTS = {"Gather": [0], "MatMul": [0, 1], "PRelu": [1], "Gemm": [0, 1, 2], "LSTM": [1, 2, 3, 7]}
_WEIGHTS |= {name: [1, 2, 3] for name in ("GRU", "RNN")}
_WEIGHTS |= {name: [1, 2] for name in ("Conv", "ConvTranspose", "BatchNormalization", "GroupNormalization")}
_WEIGHTS |= {name: [1, 2] for name in ("InstanceNormalization", "LayerNormalization", "RMSNormalization")}
_MOVING = {"Cast", "CastLike", "Expand", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose"}
_MOVING |= {"Unsqueeze", "Pad"}
_FIRST_ONLY = _MOVING | {"Clip", "Dropout", "Pow", "Resize", "Upsample"}
_FIXING = {"Attention", "Div", "GRU", "LSTM", "Max", "Min", "RNN", "Scan", "ScatterElements", "Sub", "Where"}
_STEPWISE = {"ArgMax", "ArgMin", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_STEPWISE |= {"OneHot", "Range", "Round", "Shape", "Sign", "Size"}
_OUR_CONSTANT = re.compile(r".*/(constant|deviation)(_\d+)?(@.*)?")  # in minidl's own exports
_FILLER = re.compile(r"val_\d+(@.*)?")  # what PyTorch's exporter may have made up, for an input that ONNX requires


def _role(node: Node, slot: int, of_result: Role) -> Role:
    name = node.operator
    if not of_result or name in _STEPWISE or (name in _FIRST_ONLY and slot):
        return Role.UNREACHED
    if name == "Cast" and "float" not in str(node.attributes.get("to")):
        return Role.UNREACHED
    if name == "Loop":  # what it hands on unchanged may be a weight
        kept = any(body.inputs[slot : slot + 1] == body.outputs[slot - 1 : slot] for body in node.bodies)
        return Role.OPERAND if kept else Role.FIXED
    if slot in _WEIGHTS.get(name, ()) or (name == "Concat" and of_result == Role.WEIGHT):
        return Role.WEIGHT
    return of_result if name in _MOVING else Role.FIXED if name in _FIXING else Role.OPERAND


def kinds(file: File) -> dict[str, Literal["learnt", "state"]]:
    """The other arrays are constants. This also gives each use of an array of equal values its own copy.

    Exporters store equal arrays once, so that a new net's ones would be its scales and its variances at once.
    """
    nodes, arrays = list(file.graph.walk()), file.arrays
    initializers = {name for name, x in arrays.items() if x.dtype.kind == "f" and name not in file.constants}
    usable = initializers or {name for name, x in arrays.items() if x.dtype.kind == "f"}
    usable = {
        name for name in usable if arrays[name].ndim and arrays[name].size and np.isfinite(_ends(arrays[name])).all()
    }
    uniform = {name for name in usable if len(set(_ends(arrays[name]))) == 1}
    seen = set()
    taken = {*arrays, *file.graph.inputs, *(name for node in nodes for name in node.outputs)}
    for number, node in enumerate(nodes):
        for slot, name in enumerate(node.inputs):
            if name in uniform and name in seen and (copy := f"{name}@{number}.{slot}") not in taken:
                node.inputs[slot], arrays[copy] = copy, arrays[name]
                usable.add(copy)
                uniform.add(copy)
            seen.add(name)

    ends = [name for graph in (file.graph, *(b for node in nodes for b in node.bodies)) for name in graph.outputs]
    roles = defaultdict(lambda: Role.UNREACHED, {name: Role.OPERAND for name in ends if name not in arrays})
    products = {name for node in nodes if node.operator in ("MatMul", "Conv") for name in node.outputs}
    for node in reversed(nodes):
        for slot, name in enumerate(node.inputs):
            role = _role(node, slot, max((roles[each] for each in node.outputs if each), default=Role.UNREACHED))
            filler = (
                name in uniform
                and _FILLER.fullmatch(name)
                and node.operator in ("InstanceNormalization", "LayerNormalization", "LSTM", "GRU", "RNN")
            )
            if filler or (_OUR_CONSTANT.fullmatch(name) and (role < Role.WEIGHT or name in uniform)):
                role = min(role, Role.FIXED)
            elif role and node.operator == "Add" and name in usable and not products.isdisjoint(node.inputs):
                role = Role.WEIGHT  # a bias
            roles[name] = max(roles[name], role)

    states = {name for node in nodes if node.operator == "BatchNormalization" for name in node.inputs[3:]}
    return {
        name: "state" if name in states else "learnt"
        for name in arrays
        if name in usable
        and (name in states or roles[name] >= (Role.WEIGHT if arrays[name].size == 1 else Role.OPERAND))
    }


def _ends(array: np.ndarray) -> list[float]:
    one = array[tuple(slice(None if stride else 1) for stride in array.strides)]  # a filled array is not gone through
    return [float(one.min()), float(one.max())]
