"""An image that is flipped while its mask is not would train without complaint, and learn the wrong thing."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from minidl.errors import WiringError
from minidl.graph import Blob, Shape
from minidl.graph.shapes import row_size
from minidl.layers.augmentation import RandomMove
from minidl.layers.base import Layer
from minidl.layers.block import BlockEnd
from minidl.layers.borders import Crop
from minidl.layers.resizing import Resize
from minidl.layers.scores import Loss, Metric


class _Past(NamedTuple):
    """What a blob comes from: tops of the data, the shapes on its way, and random moves."""

    tops: set[str]
    shapes: set[Shape]
    moves: set[Layer]


def check_targets_move(layers: Sequence[Layer], blobs: Mapping[str, Blob], labels: Collection[str]) -> None:
    """Of the blobs that a loss compares at each position, all or none must have been through each random move.

    It is an error only for `labels` that the move could have taken along. Else it may be by design, as in denoising.
    """
    pasts = _pasts(layers, blobs)
    for loss in (layer for layer in layers if isinstance(layer, Loss)):
        scores, target, rank = loss.bottoms[0], loss.bottoms[-1], blobs[loss.bottoms[0]].ndim - 2
        for moved, left in [(scores, target), (target, scores), *((scores, each) for each in loss.consults)]:
            if row_size(blobs[left].shape) == 1 or all(size == 1 for size in blobs[scores].shape[2:]):
                continue
            for move in sorted(pasts[moved].moves - pasts[left].moves, key=str):
                x = blobs[move.bottoms[0]]
                fits = x.ndim - rank in (1, 2) and any(each[-rank:] == x.shape[-rank:] for each in pasts[left].shapes)
                message = (
                    f"{move} moves {moved!r} at random, but not {left!r}, so they no longer line up in {loss}. Give "
                    f"{move.name!r} the input and the target as bottoms, and have the layers after it read its tops."
                )
                if fits and target in labels and pasts[target].tops != pasts[scores].tops:
                    raise WiringError(message)
                if fits or (target in labels and x.ndim == rank + 2):
                    warnings.warn(message, stacklevel=2)


def _pasts(layers: Sequence[Layer], blobs: Mapping[str, Blob]) -> dict[str, _Past]:
    pasts: dict[str, _Past] = {}
    for layer in (each for each in layers if not isinstance(each, Metric)):
        for index, top in enumerate(layer.tops):
            own = _Past(
                set() if layer.bottoms else {top}, {blobs[top].shape}, {layer} if _moves(layer, blobs) else set()
            )
            is_paired = isinstance(layer, RandomMove | Crop | Resize | BlockEnd)
            before = [pasts[name] for name in (layer.bottoms[index : index + 1] if is_paired else layer.bottoms)]
            pasts[top] = _Past(*map(set.union, own, *before))
    return pasts


def _moves(layer: Layer, blobs: Mapping[str, Blob]) -> bool:
    if isinstance(layer, Crop):
        is_cut = blobs[layer.tops[0]].shape != blobs[layer.bottoms[0]].shape
        return layer.mirror or (is_cut and layer.like is None and layer.offset is None)
    return isinstance(layer, RandomMove)
