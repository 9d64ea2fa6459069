"""Grad-CAM: which layer's maps it weighs, and how the small result is laid over the input."""

import operator
from collections.abc import Sequence
from functools import partial
from itertools import dropwhile
from math import prod
from typing import Any

import numpy as np

from minidl.errors import ConfigError, did_you_mean
from minidl.graph import Blob, Shape, gradients, ops, ordered, primitives as p
from minidl.graph.shapes import describe
from minidl.graph.sizes import Size
from minidl.interop.imported.parts import Parts
from minidl.layers import Layer
from minidl.net.axes import Frame, convolutions, first_learning, frame_of
from minidl.wiring import Graph


def heat_map(total: Blob, name: str | None, layers: Sequence[Layer], graph: Graph, parts: Parts) -> tuple[Blob, Frame]:
    """For the sum of `total`, at the size of the layer `name`; and where it lies on the input."""
    maps = _maps(name, total, layers, graph, parts)
    (slope,), space = gradients(total, [maps]), range(2, maps.ndim)
    if slope is None or (frame := frame_of(maps, len(space), layers, graph)) is None:
        raise ConfigError(f'The maps {describe(maps.shape)} do not fit the input. Use method="integrated".')
    return ops.relu(ops.sum(ops.mean(slope, space, keepdims=True) * maps, 1)), frame


def _maps(name: str | None, score: Blob, layers: Sequence[Layer], graph: Graph, parts: Parts) -> Blob:
    """The blob of the layer `name`, or else the last with spatial axes."""
    used = set(ordered([score]))
    windows = [*convolutions(score), *(blob for blob in used if isinstance(blob.primitive, p.Pool))]
    grids = {blob.shape[2:] for blob in windows}  # in an imported model, other tensors may have any order of axes
    spatial: dict[str, Blob] = {}
    named = None
    for layer in dropwhile(partial(operator.is_not, first_learning(layers, graph)), layers):
        inside = [(part, part.blob) for part in parts.get(layer.name, ()) if part.blob is not None]
        offered = [(each.name, x, each.is_named(name or "")) for each, x in inside if x.shape[2:] in grids]
        if not inside:
            offered = [(top, graph.blobs[top], name in (top, layer.name)) for top in layer.tops[::-1]]
        for own, blob, is_named in offered:
            if blob in used and prod(blob.shape[2:]) != 1:
                spatial[own] = last = blob
                named = blob if is_named else named
    if not spatial:
        raise ConfigError('Grad-CAM needs a layer with spatial axes, and the net has none. Use method="integrated".')
    if name is not None and named is None:
        hint = did_you_mean(name, spatial)
        raise ConfigError(f"layer={name!r} is no layer with spatial axes that the score depends on. {hint}")
    return last if named is None else named


def enlarged(heat: np.ndarray, frame: Frame, shape: Shape, value_of: Any) -> np.ndarray:
    """One row's map, interpolated linearly onto the input's positions, and 0 on those that the net cuts off."""

    def number(size: Any) -> int:
        return size.evaluate(value_of) if isinstance(size, Size) else size

    sizes = [number(size) for size in frame.blob.shape]
    heat = heat.mean(tuple(at for at, axis in enumerate(frame.axes) if axis is None))
    own = {axis: crops for axis, crops in zip(frame.axes, frame.crops, strict=True) if axis is not None}
    for at, (axis, crops) in enumerate(own.items()):
        places, count = (np.arange(sizes[axis]) + 0.5) / sizes[axis], heat.shape[at]  # as shares of the size
        for start, kept, size in (map(number, crop) for crop in reversed(crops)):
            places = (places * size - start) / kept
        source = np.clip(places * count - 0.5, 0, count - 1)
        low, lines = source.astype(int), np.moveaxis(heat, at, -1)
        a, b = lines[..., low], lines[..., np.ceil(source).astype(int)]
        lines = a + (b - a) * (source - low).astype(np.float32)
        heat = np.moveaxis(lines * ((places > 0) & (places < 1)), -1, at)
    heat = heat.transpose(np.argsort(list(own)))
    heat = heat.reshape([size if axis in frame.axes else 1 for axis, size in enumerate(sizes)][1:])
    if not isinstance(frame.blob.primitive, p.Feed):
        if prod(sizes[1:]) != prod(shape):
            raise ConfigError('The input changes its axes before the first layer that learns. Use method="integrated".')
        heat = np.tile(heat, np.floor_divide(sizes[1:], heat.shape))
    return heat.reshape(shape) if heat.size == prod(shape) else heat
