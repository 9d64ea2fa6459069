"""`export`: the step that predicts, for the row shapes that are asked for, with the weights that it reads."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from minidl.data import kinds, ragged
from minidl.errors import import_extra
from minidl.graph.shapes import Shape, capacities
from minidl.interop.export import encoder, free_size
from minidl.interop.export.weights import matlab_name
from minidl.net.core import NetCore
from minidl.net.phases import checked_shapes
from minidl.snapshots import file


def export(core: NetCore, path: Path, top: str | None, shapes: Mapping[str, Any] | None, force: bool) -> None:
    encode, built = encoder(path), core.test.shapes
    file.refuse_replacing(path, core.files, force, partial(_is_export, core.parameters), "an export of such a net")
    given = _with_free_axes(shapes, built)
    if path.suffix.lower() == ".onnx":
        given = ragged.resized(built, lambda size: free_size(ragged.name_of(size), size.capacity)) | given
    graph, step = core.predictor.wired(top, given)
    weights, used = core.parameters.snapshot(), step.variables()
    offsets, compiled = weights.offsets_among(used), {name: weights.compiled(name) for name in used}
    content = encode(
        step, built, weights, core.classes, offsets, compiled, graph.conditions, graph.tokens, core.columns
    )
    file.write_whole(path, content)


def _is_export(parameters: Iterable[str], path: Path) -> bool:
    """Any ONNX model; or arrays whose names all end as those of the parameters do."""
    suffix = path.suffix.lower()
    if suffix == ".onnx":
        return file.kind_of(path) == kinds.ONNX
    ends = tuple(name[name.rindex("/") :] for name in parameters)
    with suppress(Exception), path.open("rb") as stream:  # a file that cannot be read is no export
        if suffix == ".npz":
            return all(name.endswith(ends) for name in np.load(stream))
        ends = tuple(matlab_name(f"x{end}")[1:] for end in ends)
        return all(name.endswith(ends) for name, *_ in import_extra("scipy.io", "mat").whosmat(stream))
    return False


def _with_free_axes(shapes: Any, built: Mapping[str, Shape]) -> dict[str, Shape]:
    pairs = shapes.items() if isinstance(shapes, Mapping) else ()
    listed = {top: shape for top, shape in pairs if isinstance(shape, list | tuple)}
    filled = {top: [1 if n is None else n for n in shape] for top, shape in listed.items()}
    found = checked_shapes({**shapes, **filled} if filled else shapes, built)
    for top, shape in listed.items():
        usual = (*found[top], *capacities(built[top]))[-len(shape) :]
        free = {k: free_size(f"{top}:size{k + 1}", usual[k]) for k, n in enumerate(shape) if n is None}
        found[top] = tuple(free.get(k, n) for k, n in enumerate(found[top]))
    return found
