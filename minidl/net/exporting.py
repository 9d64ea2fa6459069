"""`export`: the step that predicts, for the row shapes that are asked for, with the weights that it reads."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from minidl.arguments import listed, require
from minidl.data import ragged
from minidl.data.storage import kinds
from minidl.errors import ConfigError, import_extra
from minidl.graph import Step
from minidl.graph.shapes import Shape, capacities
from minidl.interop.export import FORMATS
from minidl.interop.export.onnx_model import free_size, onnx_bytes
from minidl.interop.export.weights import mat_bytes, matlab_name, npz_bytes
from minidl.net.core import NetCore
from minidl.net.phases import checked_shapes
from minidl.snapshots import file


def export(
    core: NetCore, path: Path, top: str | None, shapes: Any, force: bool, opset: int | None, output_name: Any
) -> None:
    if (suffix := path.suffix.lower()) not in FORMATS:
        raise ConfigError(
            f"cannot export to {path}: its name must end in {', '.join(FORMATS)}. "
            "For a file that md.load reads, use net.save."
        )
    if suffix != ".onnx" and (opset is not None or output_name is not None):
        raise ConfigError(f"opset and output_name are for .onnx, and {suffix} holds only parameters. Leave them out.")
    file.refuse_replacing(path, core.files, force, partial(_is_export, core.parameters), "an export of such a net")
    built = core.test.shapes
    given = _with_free_axes(shapes, built)
    if suffix == ".onnx":
        given = ragged.resized(built, lambda size: free_size(ragged.name_of(size), size.capacity)) | given
    graph, step = core.predictor.wired(top, given)
    weights, used = core.parameters.snapshot(), step.variables()
    if suffix == ".onnx":
        offsets, compiled = weights.offsets_among(used), {name: weights.compiled(name) for name in used}
        notes = graph.conditions, graph.tokens, core.columns
        content = onnx_bytes(_renamed(step, output_name), built, core.classes, offsets, compiled, *notes, opset=opset)
    else:
        content = npz_bytes(weights) if suffix == ".npz" else mat_bytes(weights)
    file.write_whole(path, content)


def _renamed(step: Step, given: Any) -> Step:
    if given is None:
        return step
    own, inputs = list(step.outputs), list(step.feeds())
    is_dict = isinstance(given, Mapping) and given.keys() <= set(own)
    names = [given.get(name, name) for name in own] if is_dict else listed(given) * (not isinstance(given, Mapping))
    valid = all(isinstance(name, str) and name and name not in inputs for name in names)
    expected = f"a name for each of the outputs {own}, unlike each other and the inputs {inputs}"
    require(None, "output_name", given, valid and len(set(names)) == len(names) == len(own), expected)
    return Step(dict(zip(names, step.outputs.values(), strict=True)))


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
