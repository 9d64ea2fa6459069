"""`export`: the step that predicts, for the row shapes that are asked for, with the weights that it reads."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from minidl.data import ragged
from minidl.graph.shapes import Shape, capacities
from minidl.interop.export import encoder, free_size
from minidl.net.core import NetCore
from minidl.net.phases import checked_shapes
from minidl.snapshots.file import write_whole


def export(core: NetCore, path: Path, top: str | None, shapes: Mapping[str, Any] | None) -> None:
    encode, built = encoder(path), core.test.shapes
    given = _with_free_axes(shapes, built)
    if path.suffix.lower() == ".onnx":
        given = ragged.resized(built, lambda size: free_size(ragged.name_of(size), size.capacity)) | given
    graph, step = core.predictor.wired(top, given)
    weights, used = core.parameters.snapshot(), step.variables()
    offsets, compiled = weights.offsets_among(used), {name: weights.compiled(name) for name in used}
    content = encode(step, built, weights, core.classes, offsets, compiled, graph.conditions)
    write_whole(path, content, reads=core.files)


def _with_free_axes(shapes: Any, built: Mapping[str, Shape]) -> dict[str, Shape]:
    def filled(shape: Any) -> Any:
        return [1 if n is None else n for n in shape] if isinstance(shape, list | tuple) else shape

    def freed(top: str, shape: Shape) -> Shape:
        usual = ((1,) * len(shape) + capacities(built[top]))[-len(shape) :]
        free = (
            [axis for axis, n in enumerate(shapes[top]) if n is None] if filled(shapes[top]) is not shapes[top] else []
        )
        return tuple(free_size(f"{top}:size{k + 1}", usual[k]) if k in free else n for k, n in enumerate(shape))

    plain = {top: filled(shape) for top, shape in shapes.items()} if isinstance(shapes, Mapping) else shapes
    return {top: freed(top, shape) for top, shape in checked_shapes(plain, built).items()}
