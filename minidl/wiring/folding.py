"""Arranged layers as people see them: with blocks folded below some depth."""

from collections.abc import Sequence

from minidl.layers.base import Layer
from minidl.layers.block import BlockEnd, changed
from minidl.layers.saved import type_name
from minidl.layers.scores import Loss


def shown_names(layers: Sequence[Layer], depth: int) -> dict[str, str]:
    """For each layer, its own name or that of the folded block around it."""
    return {layer.name: (*layer.within[depth:], layer.name)[0] for layer in layers}


def folded(layers: Sequence[Layer], depth: int) -> list[Layer]:
    """A folded block is its `BlockEnd`, reading what its parts read from outside. An open one has no end."""
    names, ends = shown_names(layers, depth), {layer.name: layer for layer in layers}
    shown, reads = [], {name: list[str]() for name in names.values()}
    stands_for: dict[str, str] = {}  # for each blob that is not shown, one that is
    for layer in layers:
        name = names[layer.name]
        weights = layer.consults if isinstance(layer, Loss) else ()
        bottoms = [stands_for.get(bottom, bottom) for bottom in (*layer.bottoms, *weights)]
        reads[name] += [bottom for bottom in bottoms if bottom not in ends[name].tops]
        if name != layer.name:
            stands_for |= dict.fromkeys(layer.tops, ends[name].tops[0])
        elif isinstance(layer, BlockEnd) and len(layer.within) < depth:
            stands_for |= zip(layer.tops, bottoms, strict=True)
        else:
            shown.append(changed(layer, bottoms=tuple(reads[name])))
    return shown


def kind_of(layer: Layer) -> str:
    return layer.kind if isinstance(layer, BlockEnd) else type_name(layer)
