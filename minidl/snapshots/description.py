"""Layers, methods and their arguments as JSON, and back. Files are written from it and runs are compared by it."""

import importlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, Field, fields, is_dataclass
from enum import Enum
from typing import Any

import numpy as np

from minidl.errors import SnapshotError
from minidl.snapshots.file import digest

Json = Any

_LOADED_LATE = "minidl.models", "minidl.interop.imported.layer", "minidl.interop.caffe"  # not by `import minidl`


def describe(value: Any, arrays: dict[str, np.ndarray]) -> Json:
    """Arrays go into `arrays` under a digest of their contents, so equal descriptions mean equal values."""
    if isinstance(value, np.generic):
        value = value.item()
    match value:
        case Enum():
            return {"opaque": str(value)}
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case bytes():
            return {"bytes": value.hex()}
        case np.ndarray() if value.dtype.kind in "biuf":
            key = digest({"": value})[:16]
            arrays[key] = value
            return {"array": key, "shape": list(value.shape)}
        case np.ndarray():
            return describe(value.tolist(), arrays)
        case Sequence():
            return [describe(each, arrays) for each in value]
        case Mapping():
            return {"mapping": [describe(pair, arrays) for pair in value.items()]}
        case _ if is_dataclass(value) and not isinstance(value, type):
            given = {each: describe(getattr(value, each.name), arrays) for each in fields(value) if _is_stored(each)}
            return {
                "class": type(value).__name__,
                "module": _module(type(value)),
                "arguments": {each.name: found for each, found in given.items()},
                "defaults": [each.name for each, found in given.items() if _is_default(each, found)],
            }
    return {"opaque": getattr(value, "__name__", type(value).__name__)}


def _is_stored(field: Field) -> bool:
    """An imported model's starting weights are not: a file has its parameters."""
    return field.init and not field.metadata.get("start")


def _is_default(field: Field, found: Json) -> bool:
    return field.default is not MISSING and describe(field.default, {}) == found


def _module(kind: type) -> str:
    """minidl's own classes may move between its files."""
    return "minidl" if kind.__module__.partition(".")[0] == "minidl" else kind.__module__


def without_initializers(node: Json) -> Json:
    """Starting weights are compared themselves, however they were obtained."""
    if isinstance(node, list):
        return [without_initializers(each) for each in node]
    if not (isinstance(node, dict) and "arguments" in node):
        return node
    dropped = ("init",) if (node["class"], node["module"]) == ("PReLU", "minidl") else ("weight_init", "bias_init")
    kept = {name: without_initializers(each) for name, each in node["arguments"].items() if name not in dropped}
    return node | {"arguments": kept}


def has_own_code(description: Json) -> bool:
    """Whether it names a class or function that is not minidl's, and so does not say all that is computed."""
    if isinstance(description, dict):
        own = "opaque" in description or ("class" in description and description.get("module", "minidl") != "minidl")
        return own or has_own_code(list(description.get("arguments", description).values()))
    return isinstance(description, list) and any(map(has_own_code, description))


def rebuild(description: Json, arrays: Mapping[str, np.ndarray], bases: Sequence[type]) -> Any:
    """The value described. Classes are found among the subclasses of `bases` that exist, or are minidl's own."""

    def built(node: Json) -> Any:
        match node:
            case list():
                return tuple(map(built, node))
            case {"float": text}:
                return float(text)
            case {"bytes": text}:
                return bytes.fromhex(text)
            case {"array": key}:
                return arrays[key]
            case {"mapping": pairs}:
                return dict(built(pairs))
            case {"class": name, "module": module, "arguments": arguments}:
                return _find(name, module, bases)(**{key: built(each) for key, each in arguments.items()})
            case {"opaque": name}:
                raise SnapshotError(
                    f"one of its layers has the argument {name!r}, which is code, and a file holds none. "
                    "Build the net in your program and call net.load_weights(path)."
                )
            case dict():
                raise ValueError(f"its description has an entry with the unknown keys {list(node)[:5]}")
        return node

    return built(description)


def _find(name: str, module: str, bases: Sequence[type]) -> type:
    def matches() -> list[type]:
        named = (kind for base in bases for kind in _family(base) if kind.__name__ == name)
        return [kind for kind in named if (_module(kind) == "minidl") == (module == "minidl")]

    for package in _LOADED_LATE:
        if module == "minidl" and not matches():
            importlib.import_module(package)
    if named := matches():  # a class may have moved out of its script; a notebook may have defined it several times
        return ([kind for kind in named if _module(kind) == module] or named)[-1]
    if module == "minidl":
        raise SnapshotError(f"it uses {name!r}, which this version of minidl lacks. To read it, upgrade minidl.")
    raise SnapshotError(
        f"it uses the class {name!r} from {module!r}, and this program has defined no layer, neuron or initializer "
        "of that name. Loading runs no code from a file: define or import the class first."
    )


def _family(base: type[object]) -> Iterator[type]:
    yield base
    for kind in base.__subclasses__():
        yield from _family(kind)


def as_typed(node: Json) -> str:
    """A description as the user would have typed it, cut short if it is long."""
    match node:
        case list():
            text = f"({', '.join(map(as_typed, node[:20]))}{',' if len(node) == 1 else ''})"
        case {"array": key, "shape": shape}:
            text = f"an array of shape {as_typed(shape)} with digest {key[:8]}"
        case {"class": name, "arguments": arguments, "defaults": defaults}:
            given = (f"{key}={as_typed(each)}" for key, each in arguments.items() if key not in defaults)
            text = f"{name}({', '.join(given)})"
        case {"mapping": pairs}:
            text = "{" + ", ".join(f"{as_typed(key)}: {as_typed(each)}" for key, each in pairs) + "}"
        case {"float": text} | {"opaque": text}:
            pass
        case _:
            text = repr(node)
    return text if len(text) <= 200 else text[:200] + "…"


def differences(there: Json, here: Json, path: str = "") -> Iterator[str]:
    """A phrase for each argument that differs, such as `kernel (2,) there, (3,) here`."""
    match there, here:
        case {"class": old, "arguments": before}, {"class": new, "arguments": now} if old == new:
            for key in before | now:
                # An argument that a later version of the class gained changes nothing while it has its default.
                if key in before or key not in here["defaults"]:
                    yield from differences(before.get(key), now.get(key), f"{path}.{key}".lstrip("."))
        case {"mapping": before}, {"mapping": now} if sorted(before, key=repr) == sorted(now, key=repr):
            pass
        case list(), list() if len(there) == len(here):
            if any(any(differences(*pair)) for pair in zip(there, here, strict=True)):
                yield f"{path} {as_typed(there)} there, {as_typed(here)} here".lstrip()
        case _ if there != here:
            yield f"{path} {as_typed(there)} there, {as_typed(here)} here".lstrip()
