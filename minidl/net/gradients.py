"""The gradients of a net's loss, for users to look at."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from minidl.arguments import listed
from minidl.data import as_dataset
from minidl.errors import ConfigError, did_you_mean
from minidl.graph import Blob, Step, gradients, ops
from minidl.layers.scores import Loss
from minidl.net.classes import expected_labels
from minidl.net.core import NetCore
from minidl.system import enough_memory
from minidl.text import brief
from minidl.wiring import needed_for


@enough_memory()
def loss_gradients(core: NetCore, data: Any, of: str | Iterable[str] | None, training: bool) -> dict[str, np.ndarray]:
    phase = core.train if training or not core.test.graph.losses else core.test
    if not phase.graph.losses:
        raise ConfigError("The net has no loss to take the gradient of. Add one, such as md.SquareLoss.")
    losses = {top: layer for layer in phase.layers if isinstance(layer, Loss) for top in layer.tops}
    layers, inner = needed_for(losses, phase.layers), phase.inner_blobs(data)
    graph = phase.rewired(layers, inner) if inner else phase.graph
    dataset = as_dataset(data, phase.inputs(Step(graph.losses)), core.readings)
    graph = phase.rewired(layers, phase.changes(dataset.shapes), training=training, at_top=_own_node)
    assert graph.loss is not None

    blobs = graph.blobs | {each.name: each.blob for each in graph.learnt}
    names = listed(of)
    if of is None:
        names = [*(each.name for each in graph.learnt), *(top for top in dataset.shapes if top not in graph.labels)]
    for name in names:
        if not isinstance(name, str) or name not in blobs:
            raise ConfigError(
                f"{brief(name)} is no learnt parameter or blob that the loss uses. {did_you_mean(name, blobs)}"
            )
        if name in losses and not any(name in layer.bottoms for layer in layers):
            raise ConfigError(
                f"{name!r} is what {losses[name]} predicts, and the loss is not computed from that. "
                f"Ask for its input, {losses[name].bottoms[0]!r}."
            )
    found = zip(names, gradients(graph.loss, [blobs[name] for name in names]), strict=True)
    step = Step({name: ops.full(blobs[name].shape, 0) if g is None else g for name, g in found})

    rows, weights = len(dataset), core.parameters.snapshot()
    dataset = dataset.shifted(weights.offsets_among(step.variables()))
    chunks = list(dataset.with_labels(expected_labels(graph, core.classes)).chunks(rows, phase.seed))
    batch = {
        top: np.concatenate([chunk.arrays[top] for chunk in chunks]).reshape(1, rows, *shape[1:])
        for top, shape in step.feeds().items()
    }
    shapes = {top: (rows, *shape) for top, shape in dataset.shapes.items()}
    shapes |= {name: each.shape for name, each in graph.parameters.items()}
    outputs = core.parameters.compile(step, rows).run(batch, 1, rows, weights=weights)
    return {name: g[0].reshape(shapes.get(name, g.shape[1:])) for name, g in outputs.items()}


def _own_node(blob: Blob) -> Blob:
    """The same values, in a node that no later layer can look through, and that no other name shares."""
    return ops.with_gradient(blob, [blob], lambda gradient: [gradient])
