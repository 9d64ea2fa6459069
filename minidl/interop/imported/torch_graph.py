"""Turns what `torch.export` traced into a list of operations that change nothing in place."""

import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from pathlib import Path
from traceback import FrameSummary
from typing import Any

import numpy as np
import sympy
import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_flatten, tree_leaves

from minidl.interop.imported.aten import OPERATIONS
from minidl.interop.imported.records import Operation, names_in

KINDS = {torch.float32: "float", torch.float64: "float", torch.int32: "int", torch.int64: "int", torch.bool: "bool"}

# These arguments say where or how values are kept, and change none.
_STORAGE = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "copy", "implicit", "generator"}
_CASTS = {"to", "_to_copy", "type_as"}
_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"}
_SPLITS = {"split", "split_with_sizes", "chunk", "unbind"}
_SWAPS = {"transpose", "swapaxes", "swapdims", "t", "numpy_T", "mT"}  # each undoes itself
_SIZE_FUNCTIONS = {"Add": "add", "Mul": "mul", "FloorDiv": "floordiv", "CleanDiv": "floordiv", "Pow": "pow"}
_SIZE_FUNCTIONS |= {"Mod": "mod", "PythonMod": "mod", "Max": "sym_max", "Min": "sym_min", "PowByNatural": "pow"}
_CHECKS = re.compile(r"conv|convert|calc_conv_nd_return_shape|\w+_shape_check|_verify_\w+_size")
_IN_FLOATS = re.compile(r"(conv(_transpose)?|(adaptive_)?avg_pool)\dd$")  # their sums would round integers
_RANGES = {"==": (0, 0), "<": (-math.inf, -1), "<=": (-math.inf, 0), ">": (1, math.inf), ">=": (0, math.inf)}


def kind_of(dtype: torch.dtype) -> Any:
    return KINDS.get(dtype, str(dtype))


@dataclass(frozen=True)
class RowsTimes:
    """An argument that is this multiple of the number of rows."""

    factor: int


def mark_rows(ours: fx.GraphModule, longer: fx.GraphModule, rows: int) -> bool:
    """`len(x)` leaves plain numbers in a trace. A trace of one row more shows which. False if they differ otherwise."""
    nodes = [[node for part in each.modules() for node in part.graph.nodes] for each in (ours, longer)]
    if [node.target for node in nodes[0]] != [node.target for node in nodes[1]]:
        return False
    for node, other in zip(*nodes, strict=True):
        (given, structure), (theirs, their_structure) = tree_flatten(node.args), tree_flatten(other.args)
        if structure != their_structure or str(node.kwargs) != str(other.kwargs):
            return False
        for at, (a, b) in enumerate(zip(given, theirs, strict=True)):
            if str(a) != str(b):
                if not isinstance(a, int) or a != (b - a) * rows:
                    return False
                given[at] = RowsTimes(b - a)
        node.args = structure.unflatten(given)
    return True


@dataclass
class Translation:
    """The operations of one trace. Values have names, which start with `%` unless they are the module's own."""

    prefix: str  # keeps the constants of two traces apart
    operations: list[Operation] = field(default_factory=list)
    constants: dict[str, torch.Tensor] = field(default_factory=dict)  # by the name that operations read
    examples: dict[str, Any] = field(default_factory=dict)  # PyTorch's stand-in for each value
    names: dict[fx.Node, Any] = field(default_factory=dict)
    # A view shares the memory of its base. When either is written to, the other is made again.
    bases: dict[fx.Node, fx.Node] = field(default_factory=dict)
    seen: dict[fx.Node, Any] = field(default_factory=dict)  # the base's name when the view was made
    where: str = "the model"
    rows: set[sympy.Expr] = field(default_factory=set)  # the symbols for the number of rows
    fixes_rows: bool = False  # the trace holds for the example's number alone

    def add(self, name: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """The name of the result, or a list of names."""
        names = [f"%{len(self.operations)}" + f".{number}" * (outputs > 1) for number in range(outputs)]
        self.operations.append(Operation(f"aten.{name}", inputs, tuple(names), attributes, self.where))
        return names[0] if outputs == 1 else names

    def constant(self, value: torch.Tensor) -> str:
        name = self.add("constant", f"{self.prefix}%{len(self.operations)}")
        self.constants[name] = value
        return name

    def read(self, given: Any) -> Any:
        """An argument, as `Operation.inputs` has it."""
        if isinstance(given, fx.Node):
            if given in self.bases and self.seen[given] != self.read(self.bases[given]):
                self.seen[given] = self.read(self.bases[given])
                self.names[given] = self.seen[given] if _written(given) else self.call(given)
            return self.names[given]
        if isinstance(given, list | tuple):
            return tuple(map(self.read, given))
        if isinstance(given, RowsTimes):
            return self.add("size.mul", self.add("rows"), given.factor)
        given = kind_of(given) if isinstance(given, torch.dtype) else given
        return given if isinstance(given, int | float | None) else {"text": str(given)}

    def run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        """Adds the operations of a graph, and gives the names of its results."""
        given = iter(inputs)
        for node in module.graph.nodes:
            if node.op == "placeholder":
                self.names[node] = next(given)
            elif node.op == "call_function":
                self.where = _place(node)
                self.names[node] = self.call(node)
                source = node.args[0] if node.args else None
                if (target := _written(node)) is not None:
                    self.write(target, self.names[node])
                if (base := target or (source if _shares(node, source) else None)) is not None:
                    self.bases[node], self.seen[node] = base, self.read(base)
        return self.read(module.graph.output_node().args[0])

    def call(self, node: fx.Node) -> Any:
        target, example = node.target, node.meta.get("val")
        if target is operator.getitem:
            return self.read(node.args[0])[node.args[1]]
        several = isinstance(example, list | tuple)
        if isinstance(target, torch._ops.HigherOrderOperator):
            return self.region(node, len(example) if several else 1)
        if not isinstance(target, torch._ops.OpOverload):
            return self.add(f"size.{target.__name__}", *self.read(node.args))
        if example is None:  # an assertion, which the operations make for themselves
            return None
        name, (inputs, options) = _name(node), _arguments(node)
        if name in _CASTS:
            name, inputs, options = "cast", [inputs[0], example.dtype], {}
        elif (folded := self.folded(node)) is not None:
            return list(map(self.constant, folded)) if several else self.constant(folded)
        exact = f"{name}.{'default' if _written(node) and name == 'normal' else target._overloadname}"
        attributes = {key: kind_of(v) if isinstance(v, torch.dtype) else v for key, v in options.items()}
        if not all(isinstance(value, int | float | str | list) for value in attributes.values()):
            name, attributes = f"{name} with a computed {' or '.join(attributes)}", {}
        if _IN_FLOATS.match(name) and not example.is_floating_point():
            name = f"{name} of integers"
        count = len(example) if several else 1
        found = self.add(exact if exact in OPERATIONS else name, *self.read(inputs), outputs=count, **attributes)
        found = found if count != 1 else [found]
        for number, value in enumerate(example if several else [example]):
            self.examples[found[number]] = value
            if isinstance(value, torch.Tensor) and not value.is_floating_point() and name != "arange":
                found[number] = self.add(
                    "cast", found[number], {"text": "bool" if value.dtype == torch.bool else "int"}
                )
        return found if several else found[0]

    def folded(self, node: fx.Node) -> Any:
        """What depends on nothing but constants, such as a mask or a table of sines, is left to PyTorch."""
        target: Any = node.target
        if torch.Tag.nondeterministic_seeded in target.tags or target.namespace != "aten":
            return None
        if any(isinstance(x, RowsTimes) for x in tree_leaves(node.args)):
            return None
        if not all(isinstance(each := self.read(x), str) and each in self.constants for x in node.all_input_nodes):
            return None
        given = fx.map_arg((node.args, node.kwargs), lambda x: self.constants[self.read(x)].clone())
        result = target(*given[0], **given[1])
        return result if isinstance(result, torch.Tensor | list | tuple) else None

    def region(self, node: fx.Node, outputs: int) -> list[str]:
        """The body of `with torch.no_grad()`, or of an autocast that is off."""
        name = node.target.__name__
        if name == "wrap_with_set_grad_enabled" or (name == "wrap_with_autocast" and not node.args[2]):
            at = 1 if name == "wrap_with_set_grad_enabled" else 4
            body, arguments = getattr(node.graph.owning_module, node.args[at].target), node.args[at + 1 :]
            stopped = at == 1 and not node.args[0]
            given = [self.read(x) for x in arguments]
            results = self.run(body, given)
            for outer, inner, before in zip(arguments, body.graph.find_nodes(op="placeholder"), given, strict=True):
                if self.names[inner] != before:
                    self.write(outer, self.add("detach", self.names[inner]) if stopped else self.names[inner])
            return [self.add("detach", y) if stopped else y for y in results]
        found = self.add(name, outputs=outputs)
        return found if outputs != 1 else [found]

    def write(self, node: fx.Node, value: str) -> None:
        """`node` now holds `value`, and so does that part of its base."""
        if (base := self.bases.get(node)) is not None:
            name, whole = _name(node), self.read(base)
            rest: Any = self.read(_arguments(node)[0][1:]) if name != "getitem" else ()
            if name in ("slice", "select"):
                part = self.add(f"{name}_scatter", whole, value, *rest)
            elif name in _RESHAPES and not _written(node):
                part = self.add("reshape_as", value, whole)
            elif name in _SWAPS or name == "permute":
                back = (tuple(np.argsort(np.mod(rest[0], len(rest[0]))).tolist()),) if name == "permute" else rest
                part = self.add(name, value, *back)
            elif _written(node) or name in _CASTS or name in ("alias", "contiguous") or name.endswith("dropout"):
                part = value
            else:
                part = self.add(f"a write in place to the result of {name}")
            self.write(base, part)
            self.seen[node] = self.read(base)
        self.names[node] = value

    def require(self, inputs: Mapping[str, torch.Tensor]) -> bool:
        """Adds the conditions under which the trace holds. False if only the example's own sizes are sure to."""
        axes = [(name, axis, size) for name, x in inputs.items() for axis, size in enumerate(x.shape)]
        nodes = [(name, axis, size.node) for name, axis, size in axes if isinstance(size, torch.SymInt)]
        self.rows = {node.expr for _, axis, node in nodes if axis == 0 and node.expr.is_Symbol}
        self.fixes_rows, sure = not self.rows, True
        known: dict[sympy.Expr, str] = {}
        for name, axis, node in nodes:
            size = self.add("sym_size", name, axis)
            sure &= node.expr.is_Symbol or node.expr.is_Integer
            if known.setdefault(node.expr, size) != size and axis and node.expr.is_Symbol:
                self.holds(
                    self.add("size.sub", size, known[node.expr]),
                    "==",
                    f"axis {axis} of {name} is no longer like another",
                )
        longer = {node.expr: node.hint + (axis == 0) for _, axis, node in nodes if node.expr.is_Symbol}
        for condition, where in _guards(nodes[0][2].shape_env) if nodes else ():
            place = f"{Path(where.filename).name}, line {where.lineno}"
            if condition.free_symbols & self.rows:
                if isinstance(condition, sympy.Eq) and condition.xreplace(longer) is sympy.false:
                    self.fixes_rows, sure = True, sure and condition.free_symbols <= self.rows
                elif not Path(where.filename).is_relative_to(Path(torch.__file__).parent):
                    self.add(f"a branch on the number of rows ({place})", outputs=0)
            elif condition.free_symbols:
                try:
                    gap = self.size(condition.lhs - condition.rhs, known)
                    self.holds(gap, condition.rel_op, f"this one would take another path in {place}")
                except (AttributeError, KeyError):
                    sure = False
        return sure

    def size(self, term: sympy.Expr, known: Mapping[sympy.Expr, str]) -> Any:
        if term.is_Integer or not term.args:
            return int(term) if term.is_Integer else known[term]
        name = f"size.{_SIZE_FUNCTIONS[type(term).__name__]}"
        return reduce(partial(self.add, name), [self.size(each, known) for each in term.args])

    def holds(self, gap: str, relation: str, otherwise: str) -> None:
        """Requires that `gap` stands in this relation to 0."""
        if relation == "!=":
            gap, relation = self.add("size.sym_max", gap, self.add("size.neg", gap)), ">"
        why = f"the model was traced for sizes like its example's, and {otherwise}"
        self.add("require", gap, *_RANGES[relation], {"text": why}, outputs=0)

    def separate_projections(self) -> None:
        """Queries, keys and values each get their own product. Joining their gradients would take a pass of its own."""
        makers = {each.outputs[0]: each for each in self.operations if each.outputs}
        for at, operation in enumerate(self.operations):
            if operation.name == "aten.select" and operation.inputs[1] == 0 and isinstance(operation.inputs[2], int):
                chain, maker = list[Operation](), operation
                while len(chain) < 5 and (source := next(names_in(maker.inputs[:1]), "")) in makers:
                    maker = makers[source]
                    chain += [maker] * (maker.name != "aten.contiguous")
                match [(each.name, *each.inputs[1:]) for each in chain]:  # as in torch's _in_projection_packed
                    case [
                        ("aten.squeeze", -2),
                        ("aten.transpose", 0, -2),
                        ("aten.unsqueeze", 0),
                        ("aten.unflatten", -1, (int(count), _)),
                        ("aten.linear", *_),
                    ]:
                        inputs = (*chain[-1].inputs, operation.inputs[2], count)
                        self.operations[at] = operation._replace(name="aten.minidl.projection", inputs=inputs)

    def needed(self, outputs: Sequence[str]) -> list[Operation]:
        """The operations that these values depend on, and those that have no result but an effect."""
        wanted, kept = set(outputs), []
        for operation in reversed(self.operations):
            if not operation.outputs or wanted.intersection(operation.outputs):
                wanted.update(names_in(operation.inputs))
                outputs = tuple(name if name in wanted else "" for name in operation.outputs)
                kept.append(operation._replace(outputs=outputs))
        return kept[::-1]


def _guards(shapes: Any) -> Iterator[tuple[sympy.Basic, FrameSummary]]:
    """What the traced code asked about sizes, and where. Checks that a window fits are left to the operations."""
    for guard in shapes.guards:
        if not _CHECKS.fullmatch((where := guard.sloc.framework_loc).name):
            for condition in sympy.And.make_args(guard.expr):
                # An operation itself asks whether an axis is not 1 only to choose strides.
                if not (isinstance(condition, sympy.Ne) and Path(where.filename).name == "_ops.py"):
                    yield shapes.replace(condition), where


def _name(node: fx.Node) -> str:
    """Without the overload, and without the mark of working in place."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return getattr(node.target, "__name__", "")
    name = node.target._schema.name.removeprefix("aten::").replace("::", ".")
    return name.replace("__i", "__") if name.endswith("__") else name.removesuffix("_")


def _arguments(node: fx.Node) -> tuple[list[Any], dict[str, Any]]:
    """Every positional argument of the schema, and the keyword arguments that were given and matter."""
    inputs, options = [], {}
    for number, argument in enumerate(node.target._schema.arguments):
        if argument.name in _STORAGE or argument.is_out:
            continue
        if not argument.kwarg_only:
            inputs.append(
                node.args[number] if number < len(node.args) else node.kwargs.get(argument.name, argument.default_value)
            )
        elif node.kwargs.get(argument.name) is not None:
            options[argument.name] = node.kwargs[argument.name]
    return inputs, options


def _written(node: fx.Node) -> Any:
    """The argument that the operation writes to, if any."""
    arguments = node.target._schema.arguments if isinstance(node.target, torch._ops.OpOverload) else []
    for number, argument in enumerate(arguments):
        if argument.alias_info and argument.alias_info.is_write:
            return node.kwargs[argument.name] if argument.kwarg_only else node.args[number]
    return None


def _shares(node: fx.Node, source: Any) -> bool:
    def memory(node: fx.Node) -> set[StorageWeakRef]:
        values = value if isinstance(value := node.meta.get("val"), list | tuple) else [value]
        return {StorageWeakRef(x.untyped_storage()) for x in values if isinstance(x, torch.Tensor)}

    if _name(node) == "lift_fresh_copy" or (_name(node) == "getitem" and _name(source) not in _SPLITS):
        return False
    return isinstance(source, fx.Node) and not memory(node).isdisjoint(memory(source))


def _place(node: fx.Node) -> str:
    path, kind = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", ""))
    path, kind = path.removeprefix("model").removeprefix("."), str(kind).rpartition(".")[2]
    return f"{path} ({kind})" if path else f"{kind or 'the model'}.forward"
