"""ONNX nodes and constants as plain Python, and the small steps that several primitives are made of."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.backends import Reference
from minidl.graph import ROWS, Blob, Shape, Step, ordered, primitives as p
from minidl.interop.export.names import Names

Input = Blob | str | float | Sequence[int] | np.ndarray
"""A blob; the name of a value; a float32 number or array; or a list of int64."""

FLOAT, INT64, DOUBLE = 1, 7, 11  # ONNX's numbers for these types


class Node(NamedTuple):
    operator: str
    inputs: list[str]
    output: str
    attributes: dict[str, Any]


class Graph:
    """`values` names each blob translated so far. The `fixed` ones depend on no data and become constants."""

    def __init__(self, inputs: list[str], outputs: Iterable[str], parameters: Mapping[str, np.ndarray]) -> None:
        self.values: dict[Blob, str] = {}
        self.fixed: set[Blob] = set()
        self.layer = ""  # new nodes are named after it
        self._first_input, self._parameters = inputs[0], parameters
        self._names = Names([*inputs, *outputs])
        self._nodes: list[Node] = []
        self._arrays: dict[str, np.ndarray] = {}
        self._stored: dict[tuple[Blob, Shape], str] = {}

    def node(self, operator: str, *inputs: Input, **attributes: Any) -> str:
        node = Node(operator, list(map(self.name, inputs)), self._names.new(f"{self.layer}/{operator}"), attributes)
        self._nodes.append(node)
        return node.output

    def output(self, name: str, blob: Blob) -> None:
        self._nodes.append(Node("Identity", [self.name(blob)], name, {}))

    def needed_for(self, outputs: Iterable[str]) -> tuple[list[Node], dict[str, np.ndarray]]:
        """The nodes and constants, without those that a larger operator has taken the place of."""
        wanted, nodes = set(outputs), []
        for node in reversed(self._nodes):
            if node.output in wanted:
                wanted.update(node.inputs)
                nodes.append(node)
        return nodes[::-1], {name: array for name, array in self._arrays.items() if name in wanted}

    def name(self, value: Input) -> str:
        if isinstance(value, Blob):
            return self.reshaped(value, value.shape)
        if isinstance(value, str):
            return value
        return self.constant(np.asarray(value, np.int64 if isinstance(value, Sequence) else np.float32))

    def constant(self, array: np.ndarray, name: str = "") -> str:
        name = self._names.new(name or f"{self.layer}/constant")
        self._arrays[name] = array
        return name

    def is_fixed(self, blob: Blob) -> bool:
        return blob in self.fixed

    def array(self, blob: Blob) -> np.ndarray:
        """The values of a fixed blob."""
        if isinstance(blob.primitive, p.Variable):
            return np.asarray(self._parameters[blob.primitive.name], np.float32).reshape(blob.shape)
        step = Step({"value": blob})
        program = Reference().compile(step, 1)
        for name in step.variables():
            program.write(name, self._parameters[name])
        return np.asarray(program.run({}, 1, 1)["value"][0], np.float32)

    def reshaped(self, blob: Blob, shape: Shape) -> str:
        if not self.is_fixed(blob):
            return self.values[blob] if shape == blob.shape else self.node("Reshape", blob, shape)
        if (blob, shape) not in self._stored:
            sources = [each.primitive for each in ordered([blob]) if not each.inputs]
            name = sources[0].name if len(sources) == 1 and isinstance(sources[0], p.Variable) else ""
            self._stored[blob, shape] = self.constant(self.array(blob).reshape(shape), name)
        return self._stored[blob, shape]

    def expanded(self, x: Input, shape: Shape) -> str:
        if ROWS not in shape:
            return self.node("Expand", x, shape)
        rows = self.node("Shape", self._first_input, end=1)
        return self.node("Expand", x, self.node("Concat", rows, shape[1:], axis=0) if shape[1:] else rows)

    def box(self, x: Input, have: Shape, start: Sequence[int], shape: Shape) -> str:
        """As `ops.crop`, for a value of the shape `have`."""
        cuts, before, after = [], [], []
        for axis, (n, first, size) in enumerate(zip(have, start, shape, strict=True)):
            low, high = (0, n) if n == ROWS else (max(first, 0), min(first + size, n))
            if n != ROWS and low >= high:
                return self.expanded(0.0, shape)
            if (low, high) != (0, n):
                cuts.append((low, high, axis))
            before.append(low - first)
            after.append(first + size - high)
        if cuts:
            x = self.node("Slice", x, *zip(*cuts, strict=True))
        return self.padded(x, before, after, 0.0) if any(before + after) else self.name(x)

    def padded(self, x: Input, before: Sequence[int], after: Sequence[int], fill: float) -> str:
        # Unless the axes are named, ONNX Runtime 1.20 merges this into a pooling after it, and gets another result.
        return self.node("Pad", x, [*before, *after], fill, range(len(before)))
