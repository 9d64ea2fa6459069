"""Options of losses and metrics that the rest of the net implies: several labels in a row, and probabilities."""

from collections.abc import Collection, Sequence

from minidl.layers.base import Layer
from minidl.layers.block import Block, BlockEnd, changed, named
from minidl.layers.class_losses import BinaryCrossEntropyLoss, ClassLoss, DiceLoss, SoftmaxLoss
from minidl.layers.metrics import BinaryAccuracy, Confusion, PerLabel
from minidl.layers.neurons import Activation, Sigmoid
from minidl.layers.structure import Identity, Softmax
from minidl.wiring.graph import Graph


def settled(arranged: Sequence[Layer], both_phases: Sequence[Layer]) -> list[Layer]:
    """With `multilabel` where a binary loss reads the same labels, and with metrics that allow for probabilities."""

    def labels(*kinds: type[Layer]) -> set[str]:
        return {layer.bottoms[-1] for layer in both_phases if isinstance(layer, kinds)}

    overlapping = {layer.bottoms[-1] for layer in both_phases if isinstance(layer, DiceLoss) and layer.multilabel}
    binary = (labels(BinaryCrossEntropyLoss, BinaryAccuracy) | overlapping) - labels(SoftmaxLoss)
    found, made = [], makers(arranged)
    for layer in arranged:
        if isinstance(layer, PerLabel | DiceLoss) and layer.bottoms[-1] in binary:
            layer = changed(layer, multilabel=True)
        # A threshold other than 0 is meant for the blob as it is.
        if isinstance(layer, PerLabel | BinaryAccuracy | Confusion) and not getattr(layer, "threshold", 0):
            maker = made[layer.bottoms[0]]
            if _only_squashes(maker) and not isinstance(layer, BinaryAccuracy):
                layer = changed(layer, bottoms=(maker.bottoms[0], *layer.bottoms[1:]))
            elif (_only_squashes(maker) or ends_in_sigmoid(maker)) and getattr(layer, "threshold", None) == 0:
                layer = changed(layer, threshold=0.5)
        found.append(layer)
    return found


def makers(arranged: Sequence[Layer]) -> dict[str, Layer]:
    """For each blob, the layer that computes it, which is not the end of a block or an `Identity`."""
    found: dict[str, Layer] = {}
    for layer in arranged:
        for index, top in enumerate(layer.tops):
            found[top] = found[layer.bottoms[index]] if type(layer) in (BlockEnd, Identity) else layer
    return found


def ends_in_sigmoid(layer: Layer) -> bool:
    return isinstance(getattr(layer, "neuron", None), Sigmoid)


def _only_squashes(layer: Layer) -> bool:
    """Whether its top is the softmax or sigmoid of its first bottom."""
    if type(layer) is Softmax:
        return layer.axis == 1
    is_sigmoid = type(layer) is Activation and ends_in_sigmoid(layer)
    return is_sigmoid or type(layer) in (SoftmaxLoss, BinaryCrossEntropyLoss, DiceLoss)


def may_overlap(arranged: Sequence[Layer], graph: Graph) -> set[str]:
    """The name of each `DiceLoss` whose masks have a channel for each score, and are read by no other softmax."""
    losses = [(each, graph.label_sources.get(each.bottoms[-1])) for each in arranged if isinstance(each, ClassLoss)]
    exclusive = {top for loss, top in losses if not isinstance(loss, DiceLoss)}
    return {loss.name for loss, top in losses if top in graph.labels.keys() - exclusive and graph.labels[top].soft}


def with_multilabel(layers: Sequence[Layer], names: Collection[str], prefix: str = "") -> list[Layer]:
    """As given to the net, with `multilabel` set on the losses of these full names, so that it is saved."""
    found = named(layers)
    for index, layer in enumerate(found):
        name = prefix + layer.name
        if isinstance(layer, DiceLoss) and name in names:
            found[index] = changed(layer, multilabel=True)
        elif isinstance(layer, Block) and any(each.startswith(f"{name}/") for each in names):
            found[index] = changed(layer.saved(), layers=tuple(with_multilabel(layer.parts(), names, f"{name}/")))
    return found
