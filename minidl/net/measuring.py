"""Statistics of the training data, such as those of `Standardize`."""

from functools import partial

import numpy as np

from minidl.backends import Reference
from minidl.errors import ConfigError
from minidl.graph import Step
from minidl.graph.primitives import multiply_adds
from minidl.layers.metrics import Moments
from minidl.net.parameters import Parameters
from minidl.net.phases import Phase
from minidl.net.runner import Runner


def measure(name: str, parameters: Parameters, train: Phase, test: Phase) -> dict[str, np.ndarray]:
    """The statistic `name`, and the others of the same blob, in one pass over the training rows."""
    graph = train.wire(training=False) if name in train.graph.measurements else test.graph
    _, blob, axes = wanted = graph.measurements[name]
    step = Step({"values": blob})
    if train.data is None or any(train.shapes.get(top) != shape[1:] for top, shape in step.feeds().items()):
        raise ConfigError(
            f"{name!r} is measured on the training data, and the net has none that fits. Add a training data layer, "
            f"call net.load_weights(path), or assign net.parameters[{name!r}]."
        )
    # Light work is quicker done in NumPy than compiled, and gives the same figures whatever the net's backend.
    backend = None if any(multiply_adds(each.primitive, 1) for each in step.blobs()) else Reference()
    runner = Runner(step, partial(parameters.compile, backend=backend))
    chunks = (Moments.of(y["values"], (0, *axes)) for _, y in runner.over(train.data.only(step.feeds()), train.seed))
    moments = sum(chunks, next(chunks))
    deviation = np.sqrt(moments.squares / moments.count)
    found = {"mean": moments.mean, "deviation": np.where(deviation > np.finfo(np.float32).tiny, deviation, 1)}
    alike = {each: other for each, other in graph.measurements.items() if other[1:] == wanted[1:]}
    return {each: found[other.statistic] for each, other in alike.items()}
