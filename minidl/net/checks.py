"""Mistakes that show only when a net is seen whole."""

from collections.abc import Iterator

from minidl.errors import WiringError
from minidl.graph import gradients
from minidl.layers import BinaryCrossEntropyLoss, DiceLoss, Softmax, SoftmaxLoss
from minidl.net.phases import Phase
from minidl.wiring import Graph, implied


def refuse_idle_layers(graph: Graph) -> None:
    learnt = [parameter for parameter in graph.learnt if parameter.lr_mult]
    if graph.loss is None:
        return
    found = gradients(graph.loss, [parameter.blob for parameter in learnt])
    if idle := dict.fromkeys(repr(each.layers[0]) for each, g in zip(learnt, found, strict=True) if g is None):
        raise WiringError(
            f"The parameters of {', '.join(idle)} reach no loss, so they would never learn. Check the bottoms of "
            f"{', '.join(map(repr, graph.losses))} and of the layers before, or remove what is not used."
        )


def doubts(train: Phase, test: Phase) -> Iterator[str]:
    """What runs without complaint, and is most likely a mistake."""
    if train.data and test.data and (shared := train.data.shared_rows(test.data)):
        yield (
            f"{shared:,} of the {len(test.data):,} test rows in {test.data.name} are training rows too, so the "
            "scores will flatter the net. Split the rows with rows=, or test on other data."
        )
    if test.data and test.data.transform and (first := next(iter(test.shapes))) in test.data.transform.changes:
        yield (
            f"The transform of the test data changes {first!r}, but predict, saved models and exports do not apply it. "
            "Prepare rows with layers such as md.Rescale, md.Standardize or md.Crop, or transform their input yourself."
        )
    if not (train.data and train.graph.losses):
        return
    unknown = (each for each in test.graph.learnt if each.lr_mult and each.name not in train.graph.parameters)
    for name in dict.fromkeys(each.layers[0] for each in unknown):
        yield f"The layer {name!r} is in the test phase only, so it never learns. Leave out phase, or give a param_key."
    makers = implied.makers(train.layers)
    for loss in (layer for layer in train.layers if type(layer) in (SoftmaxLoss, BinaryCrossEntropyLoss, DiceLoss)):
        maker = makers[loss.bottoms[0]]
        if isinstance(maker, Softmax) and not isinstance(loss, BinaryCrossEntropyLoss):
            yield f"{loss} applies a softmax itself, after that of {maker}. Give it the scores without one."
        if implied.ends_in_sigmoid(maker) and not isinstance(loss, SoftmaxLoss):
            yield f"{loss} applies a sigmoid itself, after that of {maker}. Give it the scores without one."
