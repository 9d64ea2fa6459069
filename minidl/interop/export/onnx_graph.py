"""ONNX nodes and constants as plain Python, and the small steps that several primitives are made of."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

import numpy as np

from minidl.backends import Reference
from minidl.graph import ROWS, Blob, Shape, Step, ordered, primitives as p
from minidl.graph.shapes import ceil_div
from minidl.interop.export.names import Names

Input = Blob | str | float | Sequence[int] | np.ndarray
"""A blob; the name of a value; a float32 number; a list of int64; or an array of any type."""

Axes = Sequence[Sequence[Hashable]]
"""For each axis of a value, the labels that run along it, in C order. An axis of size 1 has none."""

TYPES = {"float32": 1, "int32": 6, "int64": 7, "float64": 11}  # ONNX's numbers for them


class Node(NamedTuple):
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


class Body(NamedTuple):
    """The nodes of a model or of a loop, with a blob of the shape and type of each input and output."""

    nodes: list[Node]
    inputs: dict[str, Blob]
    outputs: dict[str, Blob]

    def pruned(self) -> tuple["Body", set[str]]:
        """Without the nodes that a larger operator has taken the place of; and the values that the others use."""
        used, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if not used.isdisjoint(node.outputs):
                used.update(node.inputs)
                if "body" in node.attributes:
                    node.attributes["body"], inside = node.attributes["body"].pruned()
                    used |= inside
                nodes.append(node)
        return self._replace(nodes=nodes[::-1]), used


class Graph:
    """`values` names each blob translated so far. The `fixed` ones depend on no data and become constants."""

    def __init__(self, inputs: list[str], outputs: Iterable[str], parameters: Mapping[str, np.ndarray]) -> None:
        self.values: dict[Blob, str] = {}
        self.fixed: set[Blob] = set()
        self.layer = ""  # new nodes are named after it
        self.nodes: list[Node] = []
        self.arrays: dict[str, np.ndarray] = {}
        self._first_input, self._parameters = inputs[0], parameters
        self._names = Names([*inputs, *outputs])
        self._stored: dict[tuple[Blob, Shape], str] = {}

    def new_name(self, kind: str) -> str:
        return self._names.new(f"{self.layer}/{kind}")

    def node(self, operator: str, *inputs: Input, **attributes: Any) -> str:
        self.nodes.append(Node(operator, list(map(self.name, inputs)), [self.new_name(operator)], attributes))
        return self.nodes[-1].outputs[0]

    def cast(self, x: Input, dtype: str) -> str:
        return self.node("Cast", x, to=TYPES[dtype])

    @contextmanager
    def subgraph(self) -> Iterator[list[Node]]:
        """Gives the list to which nodes go meanwhile."""
        outer, self.nodes = self.nodes, []
        yield self.nodes
        self.nodes = outer

    def name(self, value: Input) -> str:
        if isinstance(value, Blob):
            return self.reshaped(value, value.shape)
        if isinstance(value, str):
            return value
        if not isinstance(value, np.ndarray):
            value = np.array(value, np.int64 if isinstance(value, Sequence) else np.float32)
        return self._constant(value)

    def _constant(self, array: np.ndarray, name: str = "") -> str:
        name = self._names.new(name) if name else self.new_name("constant")
        self.arrays[name] = array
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
        return np.asarray(program.run({}, 1, 1)["value"][0], blob.dtype)

    def reshaped(self, blob: Blob, shape: Shape) -> str:
        if not self.is_fixed(blob):
            return self.values[blob] if shape == blob.shape else self.node("Reshape", blob, shape)
        if (blob, shape) not in self._stored:
            sources = [each.primitive for each in ordered([blob]) if not each.inputs]
            name = sources[0].name if len(sources) == 1 and isinstance(sources[0], p.Variable) else ""
            self._stored[blob, shape] = self._constant(self.array(blob).reshape(shape), name)
        return self._stored[blob, shape]

    def regrouped(self, x: Blob | str, have: Axes, wanted: Axes, sizes: Mapping[Any, int]) -> str:
        """`x` with its labels on other axes. `sizes` has each label's."""

        def reshaped(x: Blob | str, have: Axes, wanted: Axes) -> str:
            before, after = (tuple(max(ROWS, prod(map(sizes.__getitem__, a))) for a in axes) for axes in (have, wanted))
            if isinstance(x, Blob):
                return self.reshaped(x, after)
            return x if before == after else self.node("Reshape", x, after)

        old, new = ([label for axis in axes for label in axis] for axes in (have, wanted))
        if old != new:
            x = reshaped(x, have, [[label] for label in old])
            x, have = self.node("Transpose", x, perm=list(map(old.index, new))), [[label] for label in new]
        return reshaped(x, have, wanted)

    def sizes(self, shape: Shape) -> Input:
        """`shape`, with the number of rows that the model is run on."""
        if ROWS not in shape:
            return shape
        rows = self.node("Shape", self._first_input, end=1)
        return self.node("Concat", rows, shape[1:], axis=0) if shape[1:] else rows

    def expanded(self, x: Input, shape: Shape) -> str:
        return self.node("Expand", x, self.sizes(shape))

    def sliced(self, x: Input, have: Shape, view: p.Slice, dtype: str = "float32") -> str:
        """For a value of the shape `have`."""
        cuts, before, after, zero = [], [], [], np.zeros((), dtype)
        for axis, (n, first, by, size) in enumerate(zip(have, view.start, view.step, view.shape, strict=True)):
            low, high = 0, size  # the part of the result that is not padding
            if n != ROWS:
                near, far = (0, n - 1)[:: 1 if by > 0 else -1]
                low, high = max(0, ceil_div(near - first, by)), min(size, (far - first) // by + 1)
                if low >= high:
                    return self.expanded(zero, view.shape)
                if high - low != n or by != 1:
                    end = first + high * by
                    cuts.append((first + low * by, end if end >= 0 else -n - 1, axis, by))  # -1 would be the last
            before.append(low)
            after.append(size - high)
        if cuts:
            x = self.node("Slice", x, *zip(*cuts, strict=True))
        return self.padded(x, before, after, zero) if any(before + after) else self.name(x)

    def cropped(self, x: Input, have: Shape, shape: Shape) -> str:
        """Cut or padded at the end of each axis."""
        return self.sliced(x, have, p.Slice(shape, (0,) * len(shape), (1,) * len(shape)))

    def padded(self, x: Input, before: Sequence[int], after: Sequence[int], fill: Input) -> str:
        # Unless the axes are named, ONNX Runtime 1.20 merges this into a pooling after it, and gets another result.
        return self.node("Pad", x, [*before, *after], fill, range(len(before)))
