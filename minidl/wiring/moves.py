"""An image that is flipped while its mask is not would train without complaint, and learn the wrong thing."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from minidl.errors import WiringError
from minidl.graph import Blob
from minidl.layers.augmentation import RandomMove
from minidl.layers.base import Layer
from minidl.layers.borders import Crop
from minidl.layers.scores import Loss


def check_targets_move(layers: Sequence[Layer], blobs: Mapping[str, Blob], labels: Collection[str]) -> None:
    """Refuses `labels` for each position that missed a random move of their scores. Others may, by design."""
    moves: dict[str, dict[str, Layer]] = defaultdict(dict)  # for each blob, the moves before it by name
    for layer in layers:
        before = {name: move for bottom in layer.bottoms for name, move in moves[bottom].items()}
        moves.update(dict.fromkeys(layer.tops, before | {layer.name: layer} if _moves(layer, blobs) else before))
        if not isinstance(layer, Loss) or blobs[layer.bottoms[0]].ndim < 3:
            continue
        target = layer.bottoms[-1]
        for name, move in moves[layer.bottoms[0]].items():
            moved = blobs[move.tops[0]].shape
            size = moved[min(2, len(moved) - 1) :]
            if name not in moves[target] and blobs[target].shape[-len(size) :] == size:
                message = (
                    f"{move} moves the input of {layer} at random, but not its target {target!r}, so they no longer "
                    f"line up. Give {name!r} the target as one more bottom, with a top of its own for the loss to read."
                )
                if target in labels:
                    raise WiringError(message)
                warnings.warn(message, stacklevel=2)


def _moves(layer: Layer, blobs: Mapping[str, Blob]) -> bool:
    if isinstance(layer, Crop):
        is_cut = blobs[layer.tops[0]].shape != blobs[layer.bottoms[0]].shape
        return layer.mirror or (is_cut and layer.like is None and layer.offset is None)
    return isinstance(layer, RandomMove)
