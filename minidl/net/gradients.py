"""The gradients of a net's loss, for users to look at."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from minidl.backends import Program
from minidl.data import Reading, as_dataset
from minidl.errors import ConfigError, did_you_mean
from minidl.graph import Step, gradients, ops
from minidl.layers.scores import Loss
from minidl.net.phases import Classes, Phase, expected_labels
from minidl.wiring import needed_for


def loss_gradients(
    phase: Phase,
    data: Any,
    of: str | Iterable[str] | None,
    training: bool,
    classes: Classes,
    readings: Sequence[Reading],
    compile: Callable[[Step, int], Program],
) -> dict[str, np.ndarray]:
    if phase.graph.loss is None:
        raise ConfigError("The net has no loss to take the gradient of. Add one, such as md.SquareLoss.")
    feeds = Step({"loss": phase.graph.loss}).feeds()
    dataset = as_dataset(data, [top for top in phase.shapes if top in feeds], readings)
    layers = needed_for([top for layer in phase.layers if isinstance(layer, Loss) for top in layer.tops], phase.layers)
    graph = phase.rewired(layers, dataset.shapes, training=training)
    assert graph.loss is not None

    blobs = graph.blobs | {each.name: each.blob for each in graph.learnt}
    if of is None:
        of = [*(each.name for each in graph.learnt), *(top for top in dataset.shapes if top not in graph.labels)]
    names = [of] if isinstance(of, str) else list(of)
    for name in names:
        if name not in blobs:
            raise ConfigError(
                f"{name!r} is no learnt parameter or blob that the loss uses. {did_you_mean(name, blobs)}"
            )
    found = zip(names, gradients(graph.loss, [blobs[name] for name in names]), strict=True)
    step = Step({name: ops.full(blobs[name].shape, 0) if g is None else g for name, g in found})

    chunks, rows = (
        list(dataset.with_labels(expected_labels(graph, classes)).chunks(len(dataset), phase.seed)),
        len(dataset),
    )
    batch = {
        top: np.concatenate([chunk.arrays[top] for chunk in chunks]).reshape(1, rows, *shape[1:])
        for top, shape in step.feeds().items()
    }
    shapes = {top: (rows, *shape) for top, shape in dataset.shapes.items()}
    shapes |= {name: each.shape for name, each in graph.parameters.items()}
    outputs = compile(step, rows).run(batch, 1, rows)
    return {name: g[0].reshape(shapes.get(name, g.shape[1:])) for name, g in outputs.items()}
