"""Parameters by name, from minidl's own files or from other programs' arrays."""

import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minidl.arguments import PathLike, as_path, require
from minidl.data import Reading
from minidl.data.storage import kinds
from minidl.errors import SnapshotError, import_extra
from minidl.snapshots import file, model
from minidl.snapshots.description import rebuild

_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U8": "u1"}


class Stored(NamedTuple):
    """Arrays by name; and from minidl's own files, how their net read its data and what its classes were."""

    values: dict[str, Any]
    readings: Sequence[Reading] = ()
    classes: Any = None


def read(source: PathLike | Mapping[str, Any], needed: Collection[str]) -> Stored:
    """Arrays that are not `needed` may hold anything."""
    if isinstance(source, Mapping):
        require(None, "the weights' names", list(source), all(isinstance(name, str) for name in source), "strings")
        return Stored(dict(source))
    path = as_path(source)
    kind = file.kind_of(path) if path.is_file() else None
    if kind == kinds.SAFETENSORS:
        return Stored(_safetensors(path))
    if kind == kinds.ZIP:
        with file.understood(path, zipfile.BadZipFile, zlib.error), path.open("rb") as stream:
            return Stored(dict(np.load(stream, allow_pickle=False)))
    path, contents = model.read(path)
    with file.understood(path):
        classes = rebuild(contents.header["net"]["classes"], contents.under("arguments"), [])
    return Stored(model.values(path, contents, needed), model.readings(path, contents), classes)


def _safetensors(path: Path) -> dict[str, np.ndarray]:
    library = import_extra("safetensors", "safetensors")
    with file.understood(path, library.SafetensorError):
        tensors = library.deserialize(path.read_bytes())
    arrays = {}
    for name, tensor in tensors:
        if (kind := tensor["dtype"]) == "BF16":  # which NumPy lacks: it is the upper half of a float32
            flat = (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
        elif kind in _TYPES or kind == "BOOL":
            flat = np.frombuffer(tensor["data"], _TYPES.get(kind, bool))
        else:
            raise SnapshotError(f"{path} holds {name!r} as {kind}, which minidl does not read. Save it as float32.")
        arrays[name] = flat.reshape(tensor["shape"])
    return arrays
