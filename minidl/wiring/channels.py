"""Raw data does not say where its channels are. This pass finds out, so that layers can count on axis 1.

A blob is raw until a layer such as a convolution fixes its channels. A window that reads raw data as one channel gets
a `Channels` layer in front, and a shape that could be read in two ways is refused.
"""

from collections import defaultdict
from collections.abc import Sequence
from math import prod
from typing import Literal

from minidl.errors import ShapeError
from minidl.graph import ROWS, Blob, Shape
from minidl.graph.shapes import describe
from minidl.graph.sizes import Size
from minidl.layers.attention import Attention, Embedding, Positions
from minidl.layers.base import Layer
from minidl.layers.borders import Crop, Pad
from minidl.layers.convolution import Convolution
from minidl.layers.data import DataLayer
from minidl.layers.pooling import ChannelPooling, Pooling, Upsample
from minidl.layers.preprocessing import Channels
from minidl.layers.recurrent import Recurrent
from minidl.layers.resizing import Resize
from minidl.layers.scope import channels_first
from minidl.layers.scores import Score
from minidl.layers.spatial import MAX_RANK, Sliding, per_axis
from minidl.layers.structure import Permute, Reduction, Reshape

Axis = int | Literal["unknown"] | None  # None: all of a row is one channel

_SPATIAL_ARGUMENTS = {Sliding: "kernel", Crop: "size", Resize: "size", Pad: "pad", Upsample: "factor"}
_ON_SEQUENCES = Recurrent | Attention | Positions


class ChannelPass:
    """For a net that `is_built`, its weights settle where the channels are, however short the rows at hand."""

    def __init__(self, layers: Sequence[Layer], is_built: bool) -> None:
        self._is_built = is_built
        self._raw: set[str] = set()
        self._readers: dict[str, list[Layer]] = defaultdict(list)
        self._found: dict[tuple[Layer, Shape | None], Axis] = {}  # the axis in a layer's top, if it has that shape
        for layer in layers:
            for bottom in layer.bottoms:
                self._readers[bottom].append(layer)
            if isinstance(layer, DataLayer) or (self._reads_raw(layer) and not _fixes_channels(layer)):
                self._raw.update(layer.tops)

    def inserted(self, layer: Layer, shape: Shape) -> Channels | None:
        """What must come between the layer and its first bottom, which has this shape."""
        if isinstance(layer, ChannelPooling):
            return None
        raw = self._reads_raw(layer)
        adds_axis = isinstance(layer, Sliding) and _reads_one_channel(layer, shape) and (raw or len(shape) == 2)
        if raw and not self._is_built:
            _refuse_guesses(layer, (ROWS, 1, *shape[1:]) if adds_axis else shape)
        return Channels(name=layer.name, axis=None) if adds_axis else None

    def axis(self, layer: Layer, x: Blob) -> int | None:
        """For a layer such as `Standardize`: the axis of `x` that the next convolution will take for the channels."""
        pending = [(layer, x.shape)] if self._reads_raw(layer) else []
        while pending:  # not recursive, since any number of layers may follow
            maker, shape = pending[-1]
            steps = [(reader, _shape_after(reader, shape)) for top in maker.tops for reader in self._readers[top]]
            if unseen := [(reader, after) for reader, after in steps if after and (reader, after) not in self._found]:
                pending += unseen
            else:
                axes = (_axis_before(step[0], shape, self._found.get(step, "unknown")) for step in steps)
                self._found[pending.pop()] = next((axis for axis in axes if axis != "unknown"), "unknown")
        axis = self._found.get((layer, x.shape), "unknown") if self._reads_raw(layer) else "unknown"
        axis = channels_first(x) if axis == "unknown" else axis
        return None if axis and isinstance(x.shape[axis], Size) else axis  # the window then says what is wrong

    def _reads_raw(self, layer: Layer) -> bool:
        return bool(layer.bottoms) and self._raw.issuperset(layer.bottoms)


def _fixes_channels(layer: Layer) -> bool:
    names_axes = isinstance(layer, Reshape) and layer.span is not None
    return names_axes or layer.fixes_channels or isinstance(layer, Channels | Embedding | _ON_SEQUENCES)


def _reads_one_channel(layer: Sliding, shape: Shape) -> bool:
    return len(shape) == 1 + (layer.rank or 1)


def _shape_after(layer: Layer, shape: Shape) -> Shape | None:
    """The shape with which the search goes on, or None where it ends. Most layers leave each axis in its place."""
    match layer:
        case _ if _fixes_channels(layer):
            return None
        case Score() | Reduction(keepdims=False):
            return None
        case Pooling() if _reads_one_channel(layer, shape):
            return (ROWS, 1, *shape[1:])
        case Reshape():
            return layer.reshaped(shape)
        case Permute(axes=axes):
            return tuple(shape[axis] for axis in axes) if len(axes) == len(shape) else None
    return shape


def _axis_before(layer: Layer, shape: Shape, after: Axis) -> Axis:
    """The channel axis of the layer's bottom, given that of its top."""
    match layer, after:
        case Channels(axis=axis), _:
            return None if axis is None else axis % len(shape)
        case Convolution() as window, _:
            return None if _reads_one_channel(window, shape) else 1
        case Pooling() as window, int() | None if _reads_one_channel(window, shape):
            return None
        case Permute(axes=axes), int(axis):
            return axes[axis]
        case Reshape() as reshape, int(axis):
            new = reshape.reshaped(shape)
            same = (k for k in range(1, len(shape)) if (prod(shape[:k]), shape[k]) == (prod(new[:axis]), new[axis]))
            return next(same, None)
    return after


def _refuse_guesses(layer: Layer, shape: Shape) -> None:
    rank = len(shape) - 2
    argument = next((argument for kind, argument in _SPATIAL_ARGUMENTS.items() if isinstance(layer, kind)), "")
    size = getattr(layer, argument, None)
    if isinstance(size, int) and not getattr(layer, "rank", None) and 0 < rank < MAX_RANK and shape[1] != 1:
        raise ShapeError(
            f"{argument}={size} does not say how many axes of {describe(shape)} are spatial. Write "
            f"{argument}={(size,) * rank} for {shape[1]} channels, or {argument}={(size,) * (rank + 1)} for one."
        )
    slides = isinstance(layer, Sliding) and 0 < rank == (layer.rank or rank) <= MAX_RANK
    resizes = isinstance(layer, Resize) and isinstance(size, tuple) and len(size) == rank
    reads_channels = slides or resizes or (isinstance(layer, _ON_SEQUENCES) and rank == 1)
    if reads_channels and _seem_last(layer, shape[1], shape[-1]):
        raise ShapeError(
            f"{describe(shape)} looks as if its {shape[-1]} channels come last, and would be read as {shape[1]} "
            "channels. If they do, put md.Channels(axis=-1) before this layer; if not, md.Channels(axis=1)."
        )
    if isinstance(layer, Sliding) and slides and layer.is_width_first(shape[2:]):
        raise layer.misfit(shape[2:])


def _seem_last(layer: Layer, channels: int, last: int) -> bool:
    if isinstance(channels, Size) or isinstance(last, Size):  # the number of channels cannot vary
        return not isinstance(last, Size)
    if isinstance(layer, Sliding | Resize):
        return (
            channels > 4 and channels >= 4 * last and (isinstance(layer, Resize) or per_axis(layer.kernel, 1)[-1] > 1)
        )
    return isinstance(layer, Recurrent) and channels > 32 and channels >= 10 * last  # short, wide sequences are common
