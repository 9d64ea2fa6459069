"""What `plot_batch` and `plot_explanation` draw: the rows, with their channels first, and what lies over them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.data import ragged
from minidl.data.training import TrainingData
from minidl.errors import ConfigError, did_you_mean, import_extra
from minidl.graph import Blob, Step
from minidl.graph.padding import symbols
from minidl.graph.shapes import row_size, with_rows
from minidl.layers import Layer
from minidl.layers.data import DataLayer
from minidl.layers.scores import Loss, same_rows
from minidl.net.axes import convolutions, first_learning, frame_of
from minidl.net.classes import classes_of
from minidl.net.core import NetCore
from minidl.net.explaining import Explanation
from minidl.pictures import rows as drawing
from minidl.pictures.plots import plain
from minidl.pictures.rows import Row
from minidl.wiring import Graph
from minidl.wiring.folding import folded, shown_names

_METHODS = {"gradient": "The gradient", "integrated": "Integrated gradients", "gradcam": "Grad-CAM"}
_MOST_COLUMNS = 64  # of a row with one axis and no names that is drawn as a table


def plot_explanation(core: NetCore, run: Explanation) -> Any:
    plan, found = run.plan, {}
    top, title = plan.explained[0], _METHODS[run.method]
    axes = _spatial_axes(plan.score, plan.layers, plan.graph, top)
    for piece in run:
        for place, x, owed, chosen in zip(piece.places, piece.inputs[top], piece.owed[top], piece.chosen, strict=True):
            found[place] = Row(f"row {place}: {_what(chosen, run.classes)}", x, owed)
    rows = [found[place] for place in sorted(found)]
    names, shape = core.columns.get(top, ()), rows[0].values.shape
    if axes is None and len(shape) < 2 and plan.frame is None and not ragged.varies(run.dataset.shapes):
        count = rows[0].values.size
        if len(names) == count or count <= _MOST_COLUMNS:
            return drawing.plot_columns(rows, title, names or [f"column {k}" for k in range(count)])
    return drawing.plot_explanation([Row(row.title, *_channels_first(axes, *row[1:])) for row in rows], title)


def _what(chosen: np.ndarray, classes: Sequence[Any] | None) -> str:
    weights = chosen.reshape(len(chosen), -1)
    if np.count_nonzero(weights.any(1)) > 1:
        return "predicted classes"
    index = int(weights.any(1).argmax())
    if classes:
        return f"class {plain(classes[index if len(chosen) > 1 else int(weights.max() > 0)])}"
    return f"score {index}" if len(chosen) > 1 else "the score"


def plot_batch(core: NetCore, iteration: int, most_rows: int, top: str | None) -> Any:
    import_extra("matplotlib", "plots")
    train, graph = core.train, core.train.graph
    if train.data is None:
        raise ConfigError("The net has no training data to draw. Give it md.HDF5Data or md.MemoryData.")
    top = _seen(train.layers, graph) if top is None else top
    if not isinstance(top, str) or top not in graph.blobs:
        raise ConfigError(f"top={top!r} is no blob of the training phase. {did_you_mean(top, graph.blobs)}")
    axes = _spatial_axes(list(graph.blobs.values())[-1] if graph.loss is None else graph.loss, train.layers, graph, top)
    targets = [layer.bottoms[-1] for layer in train.layers if isinstance(layer, Loss)]
    labels = [name for name in targets if graph.label_sources.get(name) in graph.labels]
    labels.sort(key=lambda name: -row_size(graph.blobs[name].shape))  # masks first
    blobs = {name: graph.blobs[name] for name in [top, *labels[:1]]}
    values, rows = _batch(core, blobs, iteration), []
    masks: Sequence[Any] = ()
    for number, x in enumerate(values[top][:most_rows]):
        (x,), over, title = _channels_first(axes, x), None, f"row {number}"
        if labels:
            source = graph.label_sources[labels[0]]
            expected, label = graph.labels[source], values[labels[0]][number]
            names = classes_of(source, core.classes) or range(expected.n_classes)
            if label.shape[-(x.ndim - 1) :] == x.shape[1:]:
                over, masks = _mask(label.reshape(-1, *x.shape[1:]), expected.soft, names)
            elif expected.soft and label.ndim == 1:
                title = f"class {plain(names[label.argmax()])}"
            elif label.size == 1:
                title = f"class {plain(names[int(label.item())])}" if label.item() >= 0 else "ignored"
        rows.append(Row(title, x, over))
    return drawing.plot_batch(rows, f"{plain(top)} at iteration {iteration:,}", masks)


def _seen(layers: Sequence[Layer], graph: Graph) -> str:
    """What the first layer or block that learns is given."""
    if (first := first_learning(layers, graph)) is None:
        return next(layer for layer in layers if isinstance(layer, DataLayer)).tops[0]
    name = shown_names(layers, 0)[first.name]
    return next(layer for layer in folded(layers, 0) if layer.name == name).bottoms[0]


def _batch(core: NetCore, blobs: dict[str, Blob], iteration: int) -> dict[str, list[np.ndarray]]:
    """The rows of these blobs, with the very draws that training makes at that iteration."""
    assert core.train.data is not None
    step, weights, rows = Step(blobs), core.parameters.snapshot(), core.train.data.batch_size
    data = TrainingData(core.train.data, digest=False)
    data.refresh(weights.offsets_among(step.variables()), ())
    with data.stream(core.seed, iteration) as stream:
        batch = {name: x.copy() for name, x in stream.take(1).items()}
    feeds = {name: batch[name].reshape(1, *with_rows(shape, rows)) for name, shape in step.feeds().items()}
    feeds |= {name: batch[name] for name, _ in symbols(step.blobs())}
    outputs = core.parameters.compile(step, rows).run(feeds, 1, rows, iteration, weights=weights)
    sizes = {name: x[0] for name, x in batch.items()}
    return {name: ragged.cut(y[0], blobs[name].shape[1:], sizes) for name, y in outputs.items()}


def _mask(label: np.ndarray, is_one_hot: bool, classes: Sequence[Any]) -> tuple[np.ndarray, Sequence[Any]]:
    """As `drawing.plot_batch` takes them. Of masks that overlap, the last shows."""
    if len(label) == 1 or is_one_hot:
        return label.argmax(0)[None] if is_one_hot else label, [f"class {name}" for name in classes[1:]]
    numbers = np.arange(1, len(label) + 1).reshape(-1, *[1] * (label.ndim - 1))
    return (numbers * (label > 0)).max(0, keepdims=True), [f"mask {k}" for k in range(len(label))]


def _spatial_axes(result: Blob, layers: Sequence[Layer], graph: Graph, top: str) -> list[int] | None:
    """Those of a row of the blob `top`, counted from its end, if a convolution shows them."""
    first = next(iter(convolutions(result)), None)
    frame = None if first is None else frame_of(result, first.ndim - 2, layers, graph, until=graph.blobs[top])
    if frame is None or not same_rows(frame.blob.shape, graph.blobs[top].shape):
        return None
    return [axis - frame.blob.ndim for axis in frame.axes if axis is not None] or None


def _channels_first(axes: list[int] | None, x: np.ndarray, *others: Any) -> list[np.ndarray]:
    """Each as `(channels, *spatial)`. With no `axes`, a short first or last axis is taken for the channels."""
    if axes is None or len(axes) > x.ndim:
        x, others = np.atleast_1d(x), tuple(map(np.atleast_1d, others))
        has_channels = x.ndim > 3 or (x.ndim > 1 and x.shape[0] <= (12 if x.ndim == 2 else 4))
        is_last = x.ndim == 3 and not has_channels and x.shape[-1] <= 4
        axes = [-3, -2] if is_last else list(range(-min(3, x.ndim - has_channels), 0))
    moved = [np.moveaxis(each, axes, range(-len(axes), 0)) for each in (x, *others)]
    return [each.reshape(-1, *each.shape[-len(axes) :]) for each in moved]
