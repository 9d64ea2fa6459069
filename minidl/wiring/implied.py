"""Options of losses and metrics that the rest of the net implies: several labels in a row, and probabilities."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

from minidl.graph import Blob, ops, primitives as p
from minidl.graph.patterns import arguments
from minidl.layers.base import Layer
from minidl.layers.block import Block, BlockEnd, changed, named
from minidl.layers.class_losses import BinaryCrossEntropyLoss, ClassLoss, DiceLoss, SoftmaxLoss
from minidl.layers.metrics import BinaryAccuracy, Confusion, Dice, PerLabel
from minidl.layers.neurons import Activation, Sigmoid
from minidl.layers.structure import Identity, Softmax
from minidl.wiring.graph import Graph


def settled(arranged: Sequence[Layer], both_phases: Sequence[Layer]) -> list[Layer]:
    """With `multilabel` where a binary loss reads the same labels, and with metrics reading the scores of a softmax."""
    sources: dict[str, str] = {}  # for a blob that only rearranges another, that one
    for layer in both_phases:
        for index, (bottom, top) in enumerate(zip(layer.bottoms, layer.tops, strict=False)):
            sources |= {top: sources.get(bottom, bottom)} if layer.passes_on(index) else {}

    def label(layer: Layer) -> str:
        return sources.get(layer.bottoms[-1], layer.bottoms[-1])

    binary = {label(layer) for layer in both_phases if _is_binary(layer)}
    binary -= {label(layer) for layer in both_phases if isinstance(layer, SoftmaxLoss)}
    found, made = [], makers(arranged)
    for layer in arranged:
        if isinstance(layer, PerLabel | DiceLoss) and label(layer) in binary:
            layer = changed(layer, multilabel=True)
        # A threshold other than 0 is meant for the blob as it is.
        is_traced = isinstance(layer, PerLabel | Confusion) and not getattr(layer, "threshold", 0)
        if is_traced and _only_squashes(maker := made[layer.bottoms[0]]):
            layer = changed(layer, bottoms=(maker.bottoms[0], *layer.bottoms[1:]))
        found.append(layer)
    return found


def with_thresholds(arranged: Sequence[Layer], graph: Graph) -> list[Layer]:
    """All probabilities are above 0, so for those a metric's threshold of 0 stands for 0.5."""

    def needs_half(layer: Layer) -> bool:
        if not isinstance(layer, BinaryAccuracy | Confusion | Dice) or layer.threshold:
            return False
        x = graph.blobs[layer.bottoms[0]]
        return layer.one_score_each(x.shape) and unsquashed(x, ops.softmax) is not x

    return [changed(layer, threshold=0.5) if needs_half(layer) else layer for layer in arranged]


def unsquashed(y: Blob, *along_axis: Callable[..., Blob]) -> Blob:
    """Without a sigmoid or one of those functions at its end, be that a loss's, a neuron or in an imported model."""
    squashes = [partial(function, axis=axis) for function in along_axis for axis in range(1, y.ndim)]
    for squash in [partial(ops.sigmoid), *squashes] if y.dtype == "float32" else ():
        if found := arguments(y, squash, y.shape, is_simplified=False):
            return unsquashed(found[0], *along_axis)
    if isinstance(y.primitive, p.View) or (isinstance(y.primitive, p.Override) and y.inputs[:1] == y.inputs[1:]):
        inner = unsquashed(y.inputs[0], *along_axis)
        return y if inner is y.inputs[0] else Blob(y.primitive, *[inner] * len(y.inputs))
    return y


def _is_binary(layer: Layer) -> bool:
    is_overlap = isinstance(layer, DiceLoss) and layer.multilabel
    return is_overlap or isinstance(layer, BinaryCrossEntropyLoss | BinaryAccuracy)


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
