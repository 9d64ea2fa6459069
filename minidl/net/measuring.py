"""Statistics of the training data, such as those of `Standardize`."""

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import numpy as np

from minidl.backends import Reference
from minidl.data import Dataset, precision, ragged
from minidl.data.moments import Moments
from minidl.errors import ConfigError
from minidl.graph import Shape, Step
from minidl.graph.primitives import multiply_adds
from minidl.layers import Standardize
from minidl.net.parameters import FAR_MEAN, Parameters
from minidl.net.phases import Phase
from minidl.net.runner import Runner


def centres(train: Phase, test: Phase) -> dict[str, tuple[str, Shape]]:
    """The means that can be subtracted from a top as it is read, since nothing but their `Standardize` reads it."""
    found = {}
    for phase in (test, train):
        for layer in (each for each in phase.layers if type(each) is Standardize):
            top, name = layer.bottoms[0], f"{layer.name}/mean"
            readers = {each.name for each in (*train.layers, *test.layers) if top in each.bottoms}
            if top in phase.shapes and readers == {layer.name}:
                axes = phase.graph.measurements[name].axes
                found[name] = top, tuple(1 if axis in axes else n for axis, n in enumerate(phase.shapes[top], 1))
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
    """Those that `name` is a statistic of, without padding."""
    runners: dict[tuple[Shape, ...], Runner] = {}

    def runner_for(shapes: dict[str, Shape]) -> Runner:
        if (key := tuple(shapes.values())) not in runners:
            graph = phase.wire(training=False, shapes=phase.shapes | shapes)
            runners[key] = Runner(Step({"values": graph.measurements[name].of}), compile)
        return runners[key]

    for chunk in data.chunks(runner_for, phase.seed):
        runner = runner_for(chunk.shapes)
        yield from (y["values"] for _, y in runner.by_size(runner.run(chunk.arrays, chunk.rows), chunk.arrays))
