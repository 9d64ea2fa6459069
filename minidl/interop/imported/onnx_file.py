"""An ONNX file as plain Python. This is the only part of the reader that needs the `onnx` package."""

import itertools
import math
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from minidl.data.storage.kinds import ONNX, kind_of
from minidl.errors import ConfigError, import_extra
from minidl.text import brief, escaped, shortened, shown

OPSETS = range(9, 30)  # those whose definitions the operators were checked against
MOST_BYTES = 2**31  # of the file, which is protobuf's limit, and of all its arrays
MOST_NODES = 50_000  # with each call of a function written out
_MOST_DEPTH = 32  # of functions and bodies within each other


class Declared(NamedTuple):
    """An input. A free axis has its name or None as its size."""

    name: str
    dtype: str | None  # NumPy's name; None for a sequence, a map or text
    shape: tuple[int | str | None, ...] | None


@dataclass
class Node:
    """`attributes` has those that the file leaves to their defaults too. `problem` says why it cannot be imported."""

    operator: str
    version: int  # the opset in which this form of the operator first appeared
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    where: str
    problem: str = ""

    @property
    def bodies(self) -> list["Graph"]:
        return [each for each in self.attributes.values() if isinstance(each, Graph)]


@dataclass
class Graph:
    nodes: list[Node]
    inputs: list[str]
    outputs: list[str]

    def walk(self) -> Iterator[Node]:
        """The nodes, each after those of its bodies."""
        for node in self.nodes:
            for body in node.bodies:
                yield from body.walk()
            yield node


@dataclass
class File:
    """No two values share a name, even in different bodies. `arrays` has the initializers and the `constants`."""

    graph: Graph
    inputs: list[Declared]
    arrays: dict[str, np.ndarray]
    constants: set[str]
    properties: dict[str, str]  # if minidl wrote the file
    paths: set[Path]  # all that was read


def read(path: Path) -> File:
    onnx, protobuf = import_extra("onnx", "onnx"), import_extra("google.protobuf.message", "onnx")
    try:
        if not stat.S_ISREG((status := path.stat()).st_mode):
            raise ConfigError(f"{shown(path)} is not a file. Give the model's .onnx file.")
        if status.st_size >= MOST_BYTES:
            raise ConfigError(f"{shown(path)} has {status.st_size:,} bytes, and an ONNX file holds less than 2 GiB.")
        if (kind := kind_of(path)) not in (ONNX, None):
            raise ConfigError(f"{shown(path)} is {kind}, not an ONNX model.")
        return _Reader(onnx, path, onnx.ModelProto.FromString(path.read_bytes())).file()
    except OSError as error:
        raise ConfigError(f"cannot read {shown(error.filename or path)}: {error.strerror}.") from error
    except (protobuf.DecodeError, ValueError, TypeError, KeyError) as error:
        why = shortened(escaped(str(error)), 300).rstrip(".")
        raise ConfigError(f"{shown(path)} is damaged, or is not an ONNX model: {why}.") from error


@dataclass
class _Scope:
    """What the names in a graph or a function's body stand for."""

    opsets: Mapping[str, int]
    names: dict[str, str] = field(default_factory=lambda: {"": ""})
    attributes: Mapping[str, Any] = field(default_factory=dict)  # of the call of a function
    depth: int = 0


class _Reader:
    def __init__(self, onnx: Any, path: Path, model: Any) -> None:
        self._onnx, self._path, self._model = onnx, path, model
        self._functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        self._arrays: dict[str, np.ndarray] = {}
        self._constants: set[str] = set()
        self._taken, self._paths = {""}, {path}
        self._bytes, self._nodes, self._copies = 0, 0, itertools.count(2)

    def file(self) -> File:
        model, opsets = self._model, _opsets(self._model.opset_import)
        if not model.graph.output or "" not in opsets:
            raise ValueError("it has no outputs" if opsets else "it names no opset")
        if opsets[""] > (known := self._onnx.defs.onnx_opset_version()):
            raise ConfigError(
                f"{shown(self._path)} has opset {opsets['']}, and this onnx package knows {known}. Upgrade it."
            )
        graph = self._graph(model.graph, _Scope(opsets))
        inputs = [self._declared(each) for each in model.graph.input if each.name in graph.inputs]
        properties = {each.key: each.value for each in model.metadata_props if model.producer_name == "minidl"}
        return File(graph, inputs, self._arrays, self._constants, properties, self._paths)

    def _declared(self, value: Any) -> Declared:
        tensor = value.type.tensor_type
        sizes = tuple(each.dim_value if each.dim_value > 0 else each.dim_param or None for each in tensor.shape.dim)
        dtype = self._dtype(tensor.elem_type) if tensor.elem_type else None
        return Declared(value.name, dtype, sizes if tensor.HasField("shape") else None)

    def _dtype(self, number: int) -> str:
        return np.dtype(self._onnx.helper.tensor_dtype_to_np_dtype(number)).name

    def _define(self, name: str, scope: _Scope) -> str:
        if not isinstance(name, str):
            raise ValueError(f"the name {brief(name)} is not text")
        unique = name
        while name and unique in self._taken:
            unique = f"{name}_{next(self._copies)}"
        self._taken.add(unique)
        scope.names[name] = unique
        return unique

    def _used(self, names: Iterable[str], scope: _Scope) -> list[str]:
        if missing := [name for name in names if name not in scope.names]:
            raise ValueError(f"{brief(missing[0])} is used before anything gives it")
        return [scope.names[name] for name in names]

    def _graph(self, graph: Any, scope: _Scope) -> Graph:
        if graph.sparse_initializer:
            raise ConfigError(f"{shown(self._path)} has sparse weights, which cannot be imported.")
        stored = {each.name for each in graph.initializer}  # old files list these among the inputs too
        inputs = [self._define(each.name, scope) for each in graph.input if each.name not in stored]
        for each in graph.initializer:
            self._arrays[self._define(each.name, scope)] = self._array(each)
        nodes = [node for each in graph.node for node in self._node(each, scope)]
        outputs = self._used([each.name for each in graph.output], scope)
        if "" in inputs + outputs:
            raise ValueError("an input or output has no name")
        return Graph(nodes, inputs, outputs)

    def _node(self, node: Any, scope: _Scope) -> Iterator[Node]:
        self._nodes += 1
        if self._nodes > MOST_NODES or scope.depth > _MOST_DEPTH:
            limit = f"{MOST_NODES:,} nodes" if self._nodes > MOST_NODES else f"{_MOST_DEPTH} levels of functions"
            raise ConfigError(f"{shown(self._path)} is too large to import: it has more than {limit}.")
        inputs = self._used(node.input, scope)
        given = {each.name: each for each in node.attribute if not each.ref_attr_name}
        given |= {
            a.name: scope.attributes[a.ref_attr_name] for a in node.attribute if a.ref_attr_name in scope.attributes
        }
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            yield from self._call(function, node, inputs, given, scope)
            return
        operator = str(node.op_type) if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        version, problem = 0, ""
        if form := _form(self._onnx, operator, scope.opsets[""]):
            version, problem, given = form.version, form.misfit(inputs, given), form.defaults | given
        attributes = {name: self._attribute(each, scope) for name, each in given.items()}
        if operator == "Cast" and not problem:
            attributes["to"] = self._dtype(attributes["to"])
        outputs = [self._define(name, scope) for name in node.output]
        if operator == "Constant" and not problem and "sparse_value" not in attributes:
            ((name, value),), (output,) = attributes.items(), outputs
            self._arrays[output] = np.asarray(value, np.float32 if "float" in name else None)
            self._constants.add(output)
        else:
            where = str(node.name or next(iter(node.output), ""))
            yield Node(operator, version, inputs, outputs, attributes, where, problem)

    def _call(
        self, function: Any, node: Any, inputs: list[str], given: dict[str, Any], scope: _Scope
    ) -> Iterator[Node]:
        """The body of one of the model's own functions, in place of the call."""
        names = dict(zip(["", *function.input], itertools.chain([""], inputs, itertools.repeat("")), strict=False))
        attributes = {each.name: each for each in function.attribute_proto} | given
        inner = _Scope({**scope.opsets, **_opsets(function.opset_import)}, names, attributes, scope.depth + 1)
        for each in function.node:
            yield from self._node(each, inner)
        for name, result in zip(node.output, self._used(function.output, inner), strict=False):
            yield Node("Identity", 1, [result], [self._define(name, scope)], {}, str(node.name))

    def _attribute(self, attribute: Any, scope: _Scope) -> Any:
        match value := self._onnx.helper.get_attribute_value(attribute):
            case self._onnx.TensorProto():
                return self._array(value)
            case self._onnx.GraphProto():
                return self._graph(value, _Scope(scope.opsets, dict(scope.names), scope.attributes, scope.depth + 1))
            case bytes():
                return value.decode(errors="replace")
            case [bytes(), *_]:
                return [each.decode(errors="replace") for each in value]
        return value

    def _array(self, tensor: Any) -> np.ndarray:
        dtype = np.dtype(self._dtype(tensor.data_type))
        if len(tensor.dims) > 32 or min(tensor.dims, default=0) < 0:
            raise ValueError(f"{brief(tensor.name)} has the shape {brief(list(tensor.dims))}")
        count = math.prod(tensor.dims)
        self._bytes += count * max(dtype.itemsize, 4)
        if self._bytes > MOST_BYTES:
            raise ConfigError(f"{shown(self._path)} is too large to import: its arrays take more than 2 GiB.")
        if tensor.data_location == tensor.EXTERNAL:
            entries = {each.key: each.value for each in tensor.external_data}
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", count * dtype.itemsize))
            if not (0 <= offset < 2**62 and 0 <= length <= count * dtype.itemsize):
                raise ValueError(f"{brief(tensor.name)} cannot lie in {length} bytes from byte {offset}")
            with self._beside(entries.get("location", "")).open("rb") as file:
                file.seek(offset)
                content = file.read(length)
            tensor = self._onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=content)
        return self._onnx.numpy_helper.to_array(tensor)

    def _beside(self, location: str) -> Path:
        """A file of weights. In Hugging Face's cache, it and the model are both links into one other folder."""
        path = Path(os.path.realpath(self._path.parent / location))  # `resolve` would raise on a loop of links
        folders = self._path.parent.resolve(), self._path.resolve().parent
        written = PureWindowsPath(location)  # which knows both kinds of slash
        if written.anchor or ".." in written.parts or not any(map(path.is_relative_to, folders)):
            raise ConfigError(
                f"{shown(self._path)} takes weights from {brief(location)}, which leads out of its folder. "
                "Weights are read only from the model's own folder."
            )
        if not path.is_file():
            raise ConfigError(f"{shown(self._path)} needs its weights in {brief(location)}. Put that file beside it.")
        if path.stat().st_nlink > self._path.stat().st_nlink:
            raise ConfigError(f"{shown(path)} is a hard link, which may lead out of the folder. Put a copy there.")
        self._paths.add(path)
        return path


def _opsets(imports: Iterable[Any]) -> dict[str, int]:
    return {"" if each.domain == "ai.onnx" else each.domain: each.version for each in imports}


class _Form:
    """An operator as one opset defines it."""

    def __init__(self, schema: Any, is_old: bool) -> None:
        attributes = schema.attributes
        self.version, self._is_old = schema.since_version, is_old
        self.defaults = {name: each.default_value for name, each in attributes.items() if each.default_value.name}
        self._types = {name: int(each.type) for name, each in attributes.items()}
        self._required = {name for name, each in attributes.items() if each.required}
        self._counts = range(schema.min_input, schema.max_input + 1)
        self._optional = {at for at, each in enumerate(schema.inputs) if each.option.name == "Optional"}

    def misfit(self, inputs: list[str], attributes: Mapping[str, Any]) -> str:
        """Why a node with these cannot be read, if it cannot."""
        if self._is_old:
            return f"its form is older than opset {OPSETS[0]}. Convert the model with onnx.version_converter."
        if self.version > OPSETS[-1]:
            return f"its form of opset {self.version} is newer than minidl. Export the model with opset {OPSETS[-1]}."
        if len(inputs) not in self._counts or not all(name or at in self._optional for at, name in enumerate(inputs)):
            return f"ONNX does not define it for the inputs {brief(inputs)}."
        if unknown := [name for name, each in attributes.items() if each.type != self._types.get(name)]:
            return f"ONNX defines no such attribute {brief(unknown[0])} for it."
        return f"it lacks the attribute {min(missing)!r}." if (missing := self._required - attributes.keys()) else ""


@lru_cache(1024)
def _form(onnx: Any, operator: str, opset: int) -> _Form | None:
    if not 0 < opset < 2**31 or not onnx.defs.has(operator, opset):
        return None
    schema = onnx.defs.get_schema(operator, opset)
    return _Form(schema, schema.since_version < onnx.defs.get_schema(operator, max(opset, OPSETS[0])).since_version)
