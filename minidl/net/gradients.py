"""The gradients of a net's loss, for users to look at."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from minidl.arguments import listed
from minidl.data import as_dataset, ragged
from minidl.errors import ConfigError, did_you_mean
from minidl.graph import Step, gradients, ops
from minidl.graph.shapes import capacities, with_rows
from minidl.layers.scores import Loss
from minidl.net.classes import expected_labels
from minidl.net.core import NetCore
from minidl.system import enough_memory
from minidl.text import brief
from minidl.wiring import needed_for, own_node


@enough_memory()
def loss_gradients(
    core: NetCore, data: Any, of: str | Iterable[str] | None, training: bool, sizes: Any
) -> dict[str, Any]:
    phase = core.train if training or not core.test.graph.losses else core.test
    if not phase.graph.losses:
        raise ConfigError("The net has no loss to take the gradient of. Add one, such as md.SquareLoss.")
    losses = {top: layer for layer in phase.layers if isinstance(layer, Loss) for top in layer.tops}
    layers, inner = needed_for(losses, phase.layers), phase.inner_blobs(data)
    graph = phase.rewired(layers, inner) if inner else phase.graph
    dataset = as_dataset(data, phase.inputs(Step(graph.losses)), core.readings, sizes=sizes)
    graph = phase.rewired(layers, phase.changes(dataset.shapes), training=training, at_top=own_node)
    assert graph.loss is not None

    blobs = graph.blobs | {each.name: each.blob for each in graph.learnt}
    names = listed(of)
    if of is None:
        whole = graph.labels.keys() | graph.tokens
        names = [*(each.name for each in graph.learnt), *(top for top in dataset.shapes if top not in whole)]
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
    dataset = phase.prepared(dataset, graph, expected_labels(graph, core.classes))
    dataset = dataset.expecting(conditions=graph.conditions).shifted(weights.offsets_among(step.variables()))
    batch: dict[str, np.ndarray] = {}
    for chunk in dataset.chunks(rows, phase.seed):
        for name, x in chunk.arrays.items():
            shape = capacities(dataset.shapes.get(name, ()))
            room = batch.setdefault(name, np.zeros((rows, *shape), x.dtype))
            box: Any = [slice(min(pair)) for pair in zip(shape, x.shape[1:], strict=True)]
            room[chunk.places, *box] = x[:, *box]
    feeds = {name: x[None] for name, x in batch.items()}
    feeds |= {top: batch[top].reshape(1, *with_rows(shape, rows)) for top, shape in step.feeds().items()}
    outputs = core.parameters.compile(step, rows).run(feeds, 1, rows, weights=weights)
    if phase is core.test and any(np.isnan(g).any() for g in outputs.values()):
        core.evaluator.evaluate(data, sizes=sizes)  # which names the row and the layer, if the loss itself is NaN

    def as_given(name: str, g: np.ndarray) -> Any:
        if ragged.free_axes(shape := blobs[name].shape):
            return ragged.cut(g, shape[1:], batch)
        if name in dataset.shapes:
            return g.reshape(rows, *dataset.shapes[name])
        return g.reshape(graph.parameters[name].shape) if name in graph.parameters else g

    return {name: as_given(name, g[0]) for name, g in outputs.items()}
