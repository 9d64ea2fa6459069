"""Where the spatial axes of a net's input are. Raw data does not say, so it follows from how the layers read it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from minidl.graph import Blob, ordered, primitives as p
from minidl.graph.shapes import capacities
from minidl.interop.imported.layer import ImportedModel
from minidl.layers import Crop, Layer
from minidl.wiring import Graph


class Frame(NamedTuple):
    """The spatial axes that a net works on, as `axes` of `blob`: an input, or what that was last reshaped to."""

    blob: Blob
    axes: list[Any]  # None for one that the net has added
    crops: list[list[tuple[Any, Any, Any]]]  # for each axis, from the last cut to the first: start, kept and whole size


def convolutions(result: Blob) -> list[Blob]:
    """Those that it depends on, in running order."""
    return [blob for blob in ordered([result]) if getattr(blob.primitive, "convolution", None) and not blob.scan]


def first_learning(layers: Sequence[Layer], graph: Graph) -> Layer | None:
    learning = {name for each in graph.parameters.values() if each.kind == "learnt" for name in each.layers}
    return next((layer for layer in layers if layer.name in learning), None)


def frame_of(result: Blob, rank: int, layers: Sequence[Layer], graph: Graph, until: Blob | None = None) -> Frame | None:
    """Follows the last `rank` axes that the first learning layer reads back to the input, or to `until`."""
    first = first_learning(layers, graph)
    if isinstance(first, ImportedModel):
        x = next((each.inputs[0] for each in convolutions(result)), None)
    else:
        x = result if first is None else graph.blobs[first.bottoms[0]]
    if x is None or x.ndim <= rank:
        return None
    fed, cutting = fed_blobs(x), {layer.name for layer in layers if isinstance(layer, Crop)}
    axes: Any = list(range(x.ndim - rank, x.ndim))
    crops: list[list[Any]] = [[] for _ in axes]
    while x is not until and (source := next((each for each in x.inputs if each in fed), None)) is not None:
        if isinstance(x.primitive, p.Rearrange):
            axes = [None if axis is None else x.primitive.axes[axis] for axis in axes]
        elif source.ndim != x.ndim or (
            isinstance(x.primitive, p.Reshape) and capacities(source.shape) != capacities(x.shape)
        ):
            orders = (
                getattr(each.primitive, "axes", ()) for each in ordered([x]) if isinstance(each.primitive, p.View)
            )
            if any((kept := [axis for axis in order if axis is not None]) != sorted(kept) for order in orders):
                return None  # its values are not in the input's order
            break
        elif isinstance(x.primitive, p.Slice) and x.origin.layer in cutting:
            for cuts, axis in zip(crops, axes, strict=True):
                cuts += [] if axis is None else [(x.primitive.start[axis], x.shape[axis], source.shape[axis])]
        x = source
    return Frame(x, axes, crops)


def fed_blobs(result: Blob) -> dict[Blob, str]:
    """Of the blobs that it depends on, those that follow from an input, each with the name of its first."""
    fed: dict[Blob, str] = {}
    for blob in ordered([result]):
        if isinstance(blob.primitive, p.Feed):
            fed[blob] = blob.primitive.name
        elif names := [fed[each] for each in blob.inputs if each in fed]:
            fed[blob] = names[0]
    return fed
