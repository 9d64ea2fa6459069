"""Statistics of the training data, such as those of `Standardize`."""

from collections.abc import Iterator
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np

from minidl.backends import Reference
from minidl.data import Dataset, ragged, selection
from minidl.data.extras import precision
from minidl.data.extras.moments import Moments
from minidl.errors import ConfigError, ShapeError
from minidl.graph import Shape, Step
from minidl.graph.primitives import multiply_adds
from minidl.interop.imported.layer import ImportedModel
from minidl.interop.imported.records import OFFSET
from minidl.layers import Channels, FillMissing, Layer, Rescale, Standardize
from minidl.layers.data import DataLayer
from minidl.net.parameters import FAR_MEAN, Parameters
from minidl.net.phases import Phase
from minidl.net.runner import Runner
from minidl.wiring import needed_for

LEAST_PATCHES = 256


def centres(train: Phase, test: Phase) -> dict[str, tuple[str, Shape]]:
    """The means that can be subtracted from a top as it is read, since nothing but their own layer reads it."""
    found = {}
    for phase in (test, train):
        for layer in (each for each in phase.layers if type(each) is Standardize):
            top, name = layer.bottoms[0], f"{layer.name}/mean"
            readers = {each.name for each in (*train.layers, *test.layers) if top in each.bottoms}
            if top in phase.shapes and readers == {layer.name}:
                axes = phase.graph.measurements[name].axes
                found[name] = top, tuple(1 if axis in axes else n for axis, n in enumerate(phase.shapes[top], 1))
        for model in (each for each in phase.layers if isinstance(each, ImportedModel)):
            for top, own in zip(model.bottoms, model.inputs, strict=True):
                if (name := f"{model.name}/{own.name}{OFFSET}") in phase.graph.parameters:
                    readers = {each.name for each in (*train.layers, *test.layers) if top in each.bottoms}
                    if top not in phase.shapes or readers != {model.name}:
                        raise ConfigError(
                            f"{model} needs {top!r} in float64, so from a data layer and for itself alone."
                        )
                    found[name] = top, phase.graph.parameters[name].shape[1:]
    return found


def measure(name: str, parameters: Parameters, train: Phase, test: Phase) -> dict[str, np.ndarray]:
    """The statistic `name`, and the others of the same blob, in one pass over the training rows."""
    phase = train if name in train.graph.measurements else test
    graph = phase.wire(training=False)
    _, blob, axes = wanted = graph.measurements[name]
    alike = {each: other.statistic for each, other in graph.measurements.items() if other[1:] == wanted[1:]}
    step = Step({"values": blob})
    outlines = {top: ragged.outline(shape) for top, shape in train.shapes.items()}
    if train.data is None or any(outlines.get(top) != ragged.outline(s[1:]) for top, s in step.feeds().items()):
        raise ConfigError(
            f"{name!r} is measured on the training data, and the net has none that fits. Add a training data layer, "
            f"call net.load_weights(path), or assign net.parameters[{name!r}]."
        )
    data, origin = train.data.only(step.feeds()), None
    offsets = parameters.snapshot().offsets_among(step.variables())
    centre = next((parameters.centres[each] for each in alike if each in parameters.centres), None)
    if centre and (sample := data.spread_of(centre[0])) is not None:
        error, mean, deviation = precision.rounding(sample, (0, *axes))
        coarse, unseen = error > precision.COARSE, deviation <= precision.noise(mean)  # other rows may vary
        if (coarse | unseen).any():  # so measure from the sample's mean
            mean = np.nan_to_num(mean)
            origin, offsets = mean, {centre[0]: mean.reshape(centre[1])}

    # Light work is quicker done in NumPy than compiled, and gives the same figures whatever the net's backend.
    backend = None if any(multiply_adds(each.primitive, 1) for each in step.blobs()) else Reference()
    compile, offset_data = partial(parameters.compile, backend=backend), data.shifted(offsets)
    moments = reduce(Moments.__add__, (Moments.of(y, (0, *axes)) for y in _values(name, phase, offset_data, compile)))
    mean = moments.mean if origin is None else origin + moments.mean
    varies = moments.deviation > np.maximum(np.finfo(np.float32).tiny, precision.noise(mean))
    deviation = np.where(varies, moments.deviation, 1)
    if origin is not None:
        is_rounded = (abs(mean) >= 2**24) | (origin != origin.astype(np.float32))
        coarse |= unseen & varies & is_rounded & (2**-25 * abs(mean) > precision.COARSE * deviation)
    if centre and (origin is None or not coarse.any()) and (abs(mean) > FAR_MEAN * deviation).any():
        mean = mean.astype(np.float32)  # as the data is, so it does not count as an offset
    return {each: mean if statistic == "mean" else deviation for each, statistic in alike.items()}


def _values(name: str, phase: Phase, data: Dataset, compile: Any) -> Iterator[np.ndarray]:
    """Those that `name` is a statistic of, without padding.

    With patches, that is all of each row if the layers before it work on each position alone. Otherwise, and if a
    transform or skipping decides which values count, it is many patches.
    """
    only = _by_position(name, phase, data)

    @lru_cache(maxsize=32)
    def runner_of(shapes: frozenset[tuple[str, Shape]]) -> Runner:
        graph = phase.wire(training=False, shapes=phase.shapes | dict(shapes), only=only)
        return Runner(Step({"values": graph.measurements[name].of}), compile)

    if only:
        (top,), patches, data = data.shapes, data.patches, data.whole().current()
        if patches and data.columns[top].is_large:
            for slab, numbers in data.in_slabs(top, patches.axes[top]):
                runner = runner_of(frozenset([(top, slab.shape[1:])]))
                x = data.changed(prepared_shapes={top: slab.shape[1:]}).encoded({top: slab}, numbers)
                yield x[top] if len(runner.step.blobs()) == 1 else runner.run(x, 1)["values"]
            return
    elif data.cut:
        data = data.changed(selected=np.resize(selection.spelled_out(data.selected), max(len(data), LEAST_PATCHES)))
    for chunk in data.chunks(lambda shapes: runner_of(frozenset(shapes.items())), phase.seed):
        runner = runner_of(frozenset(chunk.shapes.items()))
        yield from (y["values"] for _, y in runner.by_size(runner.run(chunk.arrays, chunk.rows), chunk.arrays))


def _by_position(name: str, phase: Phase, data: Dataset) -> list[Layer] | None:
    """The layers up to that of `name`, if they can take any box of whole rows in place of patches."""
    if len(data.shapes) > 1 or not data.cut or data.transform or data.skip_bad_rows:
        return None
    graph = phase.wire(training=False)
    (owner,) = (layer for layer in phase.layers if layer.name == name.rpartition("/")[0])
    layers, whole = needed_for(owner.tops, phase.layers), data.whole().shapes
    for layer in layers[:-1]:
        is_idle = isinstance(layer, DataLayer) or graph.blobs[layer.tops[0]] is graph.blobs[layer.bottoms[0]]
        if not (is_idle or type(layer) in (Rescale, FillMissing, Standardize, Channels)):
            return None
    try:  # a figure or a scale for each position fits only patches
        other = phase.wire(training=False, shapes=phase.shapes | whole, only=layers)
    except ShapeError:
        return None
    return layers if all(each.shape == graph.parameters[k].shape for k, each in other.parameters.items()) else None
