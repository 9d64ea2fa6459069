"""Recognises what a function of blobs has built, by building it again on unknowns and comparing the two graphs."""

from collections.abc import Callable
from typing import Any

from minidl.graph.blob import Blob
from minidl.graph.passes import simplified
from minidl.graph.primitives import Feed
from minidl.graph.shapes import Shape
from minidl.graph.step import Step


def arguments(blob: Blob, function: Callable[..., Blob], *shapes: Shape, is_simplified: bool = True) -> list[Blob]:
    """Blobs of these `shapes` of which `blob` is the `function`, or nothing if there are none."""
    unknowns = [Blob(Feed(shape, str(number))) for number, shape in enumerate(shapes)]
    step = Step({"y": function(*unknowns)})
    pending, found = [((simplified(step) if is_simplified else step).outputs["y"], blob)], dict[Blob, Blob]()
    while pending:
        wanted, actual = pending.pop()
        if wanted in found:
            fits = found[wanted] is actual
        elif fits := (wanted.shape, wanted.dtype) == (actual.shape, actual.dtype) and (
            wanted in unknowns or _kind(wanted) == _kind(actual)
        ):
            found[wanted] = actual
            pending.extend(zip(wanted.inputs, actual.inputs, strict=False))
        if not fits:
            return []
    return [found[x] for x in unknowns] if found.keys() >= set(unknowns) else []


def _kind(blob: Blob) -> Any:
    """What it does to its inputs, in whichever scan and with whichever gradient."""
    return type(blob.primitive), len(blob.inputs), vars(blob.primitive) | {"scan": None, "rule": None}
