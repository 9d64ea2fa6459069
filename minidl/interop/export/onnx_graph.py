"""ONNX nodes and constants as plain Python, and the small steps that several primitives are made of."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np

from minidl.backends import Reference
from minidl.graph import ROWS, Blob, Shape, Step, ordered, primitives as p
from minidl.graph.sizes import Atom, Positive, Quotient, Size, Symbol, capacity, greater, varying
from minidl.interop.export.names import Names

Input = Blob | str | float | Sequence[int | Size | str] | np.ndarray
"""A blob; the name of a value; a float32 number; a list of int64 or sizes; or an array of any type."""

Axes = Sequence[Sequence[Hashable]]
"""For each axis of a value, the labels that run along it, in C order. An axis of size 1 has none."""

TYPES = {"float32": 1, "int32": 6, "int64": 7, "float64": 11}  # ONNX's numbers for them
_AXES_AS_INPUT = {"ReduceMax": 18, "ReduceSum": 13, "Squeeze": 13, "Unsqueeze": 13}  # from that opset on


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

    def __init__(
        self, inputs: Mapping[str, Blob], outputs: Iterable[str], parameters: Mapping[str, np.ndarray], opset: int
    ) -> None:
        self.opset = opset
        self.values: dict[Blob, str] = {}
        self.fixed: set[Blob] = set()
        self.layer = ""  # new nodes are named after it
        self.nodes: list[Node] = []
        self.arrays: dict[str, np.ndarray] = {}
        self.size_nodes: list[Node] = []  # these come before all others, so that every loop's body sees them
        self._inputs, self._parameters = inputs, parameters
        self._sizes: dict[Size | Atom | int, str] = {}
        self._names = Names([*inputs, *outputs])
        self._stored: dict[tuple[Blob, Shape], str] = {}

    def new_name(self, kind: str) -> str:
        return self._names.new(f"{self.layer}/{kind}")

    def node(self, operator: str, *inputs: Input, **attributes: Any) -> str:
        """Takes each operator in its form of opset 18, and writes the older one where that is asked for."""
        if self.opset < _AXES_AS_INPUT.get(operator, 0) and len(inputs) == 2:
            attributes, inputs = {"axes": list(inputs[1])}, inputs[:1]  # type: ignore[arg-type]
        elif operator == "Resize" and self.opset < 13:
            inputs = (inputs[0], np.zeros(0, np.float32), inputs[2])
        elif operator == "LessOrEqual" and self.opset < 12:
            return self.node("Or", self.node("Less", *inputs), self.node("Equal", *inputs))
        self.nodes.append(Node(operator, list(map(self.name, inputs)), [self.new_name(operator)], attributes))
        return self.nodes[-1].outputs[0]

    def larger(self, a: Input, b: Input) -> str:
        """Of two integers."""
        return self.node("Max", a, b) if self.opset >= 12 else self.node("Where", self.node("Less", a, b), b, a)

    def cast(self, x: Input, dtype: str) -> str:
        return self.node("Cast", x, to=TYPES[dtype])

    @contextmanager
    def adding_to(self, nodes: list[Node]) -> Iterator[list[Node]]:
        outer, self.nodes = self.nodes, nodes
        yield nodes
        self.nodes = outer

    def name(self, value: Input) -> str:
        if isinstance(value, Blob):
            return self.reshaped(value, value.shape)
        if isinstance(value, str):
            return value
        if not isinstance(value, Sequence):
            return self._constant(value if isinstance(value, np.ndarray) else np.array(value, np.float32))
        if not any(isinstance(each, Size | str) for each in value):
            return self._constant(np.array(value, np.int64))
        entries = [self.size(x) if isinstance(x, Size) else x if isinstance(x, str) else [x] for x in value]
        return self.node("Concat", *entries, axis=0) if len(entries) > 1 else self.name(entries[0])

    def size(self, size: Size | Atom | int) -> str:
        """A formula, or `ROWS`, as one int64 in a vector. All rows of an ONNX input have the same sizes."""
        if size not in self._sizes:
            with self.adding_to(self.size_nodes):
                self._sizes[size] = self.name(self._computed(size))
        return self._sizes[size]

    def integer(self, size: Size | int) -> Input:
        """As an int32 scalar."""
        return self.cast(self.node("Squeeze", [size]), "int32") if isinstance(size, Size) else np.array(size, np.int32)

    def _computed(self, size: Size | Atom | int) -> Input:
        match size:
            case Size(terms):
                products = [[*map(self.size, atoms), *[self.name([n])] * (n != 1 or not atoms)] for atoms, n in terms]
                return reduce(partial(self.node, "Add"), [reduce(partial(self.node, "Mul"), x) for x in products])
            case Quotient(dividend, divisor):
                x = self.size(dividend)
                if dividend.bounds[0] < 0:  # Div rounds toward 0
                    x = self.node("Sub", x, self.node("Mod", x, [divisor]))
                return self.node("Div", x, [divisor])
            case Positive(of):
                return self.larger(self.size(of), [0])
        wanted = varying(*size) if isinstance(size, Symbol) else size
        name, axis = next((name, x.shape.index(wanted)) for name, x in self._inputs.items() if wanted in x.shape)
        if self.opset < 15:
            return self.node("Gather", self.node("Shape", name), [axis])
        return self.node("Shape", name, start=axis, end=axis + 1)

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
            return self.reshape(self.values[blob], blob.shape, shape)
        if (blob, shape) not in self._stored:
            sources = [each.primitive for each in ordered([blob]) if not each.inputs]
            name = sources[0].name if len(sources) == 1 and isinstance(sources[0], p.Variable) else ""
            self._stored[blob, shape] = self._constant(self.array(blob).reshape(shape), name)
        return self._stored[blob, shape]

    def reshape(self, x: str, before: Shape, after: Shape) -> str:
        """The shape is a constant where that can be: 0 keeps an axis, and -1 stands for the size that is left."""
        if before == after:
            return x
        sizes: list[Any] = list(after)
        if len(free := [axis for axis, size in enumerate(after) if isinstance(size, Size) or size < 0]) > 1:
            sizes = [
                0 if axis in free and before[axis : axis + 1] == (size,) else size for axis, size in enumerate(after)
            ]
        if left := [axis for axis in free if sizes[axis] != 0]:
            sizes[min(left, key=lambda axis: capacity(sizes[axis]))] = -1  # rows, if any
        return self.node("Reshape", x, sizes)

    def regrouped(self, x: Blob | str, have: Axes, wanted: Axes, sizes: Mapping[Any, int]) -> str:
        """`x` with its labels on other axes. `sizes` has each label's."""

        def reshaped(x: Blob | str, have: Axes, wanted: Axes) -> str:
            before, after = (tuple(prod(map(sizes.__getitem__, axis)) for axis in axes) for axes in (have, wanted))
            return self.reshaped(x, after) if isinstance(x, Blob) else self.reshape(x, before, after)

        old, new = ([label for axis in axes for label in axis] for axes in (have, wanted))
        if old != new:
            x = reshaped(x, have, [[label] for label in old])
            x, have = self.node("Transpose", x, perm=list(map(old.index, new))), [[label] for label in new]
        return reshaped(x, have, wanted)

    def expanded(self, x: Input, shape: Shape) -> str:
        if isinstance(x, Blob) and x.shape == shape:
            return self.name(x)
        return self.node("Expand", x, [self.size(ROWS) if size == ROWS else size for size in shape])

    def sliced(self, x: Input, have: Shape, view: p.Slice, fill: np.number) -> str:
        """For a value of the shape `have`: padded until it holds the view, which is then cut out."""
        cuts, before, after = [], [], []
        for axis, (n, first, by, size) in enumerate(zip(have, view.start, view.step, view.shape, strict=True)):
            low, high = (first, first + (size - 1) * by)[:: 1 if by > 0 else -1]
            before.append(greater(-low, 0))
            after.append(greater(high + 1 - n, 0))
            if (whole := before[-1] + n + after[-1]) != size or by != 1:
                # Backward, the end counts from the axis's end, so that it can lie before the first element.
                end = before[-1] + (high + 1 if by > 0 else low - 1 - whole)
                cuts.append((before[-1] + first, end, axis, by))
        if set(before + after) != {0}:
            # ONNX Runtime 1.20 merges this into a pooling after it, and gets another result, unless the axes are named
            # or the fill has a bit set, as -0 does.
            rest = [np.asarray(fill), range(len(have))] if self.opset >= 18 else [np.asarray(fill or -fill)]
            x = self.node("Pad", x, [*before, *after], *rest)
        return self.node("Slice", x, *zip(*cuts, strict=True)) if cuts else self.name(x)
