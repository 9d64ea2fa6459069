"""Check a layer of your own as minidl checks its layers."""

import contextlib
import copy
from collections.abc import Sequence
from functools import reduce

import numpy as np

from minidl.arguments import checked
from minidl.backends import Backend, Reference, choose
from minidl.errors import BackendError
from minidl.graph import Blob, Shape, Step, gradients, ops
from minidl.graph.primitives import Feed
from minidl.layers import Layer, Metric
from minidl.layers.saved import SavedData
from minidl.wiring import arrange, wire

Arrays = dict[str, np.ndarray]


@checked
def check_layer(
    layer: Layer,
    *inputs: Shape | np.ndarray,
    backends: Sequence[Backend | str] | None = None,
    tolerance: float = 1e-4,
    seed: int = 0,
) -> list[Backend]:
    """Raise an AssertionError unless the layer's gradients and backends are right, in training and outside it.

    Give for each bottom an array, or a shape (rows first) to fill with normal noise. Give labels as integer arrays.
    Gradients on `reference` are compared with finite differences. Then values, gradients and running state on
    `backends` are compared with `reference`, to `tolerance` times each array's largest value. The default is `cpu`,
    and `gpu` if it can run here. It returns the backends that were compared.
    """
    chosen = [choose(each) for each in backends or ()]
    if backends is None:
        chosen.append(choose("cpu"))
        with contextlib.suppress(BackendError):
            chosen.append(choose("gpu"))
    for training in (True, False):
        trial = Trial(layer, inputs, training, seed)
        expected = trial.run(Reference())
        trial.check_gradients(expected, tolerance)
        for backend in chosen:
            for name, found in trial.run(backend).items():
                trial.compare(f"{name} on {backend}", found, "on the reference backend", expected[name], tolerance)
    return chosen


class Trial:
    """One layer with values for its bottoms and parameters, and a random weight for each value of its tops."""

    def __init__(self, layer: Layer, inputs: Sequence[Shape | np.ndarray], training: bool, seed: int = 0) -> None:
        self._random = np.random.default_rng(seed)
        self._title = f"{layer}, {'in' if training else 'outside'} training"
        layer = copy.copy(layer)
        layer.settle("phase", None)
        layer.settle("bottoms", layer.bottoms or tuple(f"input{index}" for index in range(len(inputs))))
        names = [*layer.bottoms, *layer.consults]
        if len(names) != len(inputs):
            raise AssertionError(f"{layer} reads {names}, so it needs {len(names)} inputs, not {len(inputs)}.")
        given = {
            name: x if isinstance(x, np.ndarray) else self._noise(x) for name, x in zip(names, inputs, strict=True)
        }
        shapes = {name: x.shape[1:] for name, x in given.items()} or {"nothing": ()}
        data = SavedData(name=f"{layer.name} data", tops=tuple(shapes), shapes=tuple(shapes.values()))
        graph = wire(arrange([data, layer], "train"), shapes, seed, training=training)

        self.rows = len(next(iter(given.values()))) if given else 3
        self.feeds = {name: x.astype(np.float32) for name, x in given.items()}
        for name, labels in graph.labels.items():
            self.feeds[name] = labels.encode(given[name], "row {}".format).reshape(given[name].shape)
        self.parameters = {}
        for name, each in graph.parameters.items():  # moved off 0 and 1, which would hide mistakes
            start = each.start() if each.start else np.ones(each.shape, np.float32)
            self.parameters[name] = start + np.float32(0.1) * abs(self._noise(each.shape))

        if isinstance(layer, Metric):
            tops = {f"term {index}": term for index, term in enumerate(graph.scores[layer.name].terms)}
        else:
            tops = {top: graph.blobs[top] for top in layer.tops}
        self.weights = {name: self._noise((self.rows, *top.shape[1:])) for name, top in tops.items()}
        terms = [ops.sum(top * Blob(Feed(top.shape, f"weight of {name}"))) for name, top in tops.items()]
        self._total = reduce(Blob.__add__, [*terms, *graph.losses.values()])
        varied = {
            name: graph.blobs[name] for name in given if given[name].dtype.kind == "f" and name not in graph.labels
        }
        varied |= {each.name: each.blob for each in graph.learnt}
        self.varied = list(varied)
        found = zip(varied.items(), gradients(self._total, list(varied.values())), strict=True)
        self._step = Step(
            tops
            | ({} if graph.loss is None else {"the loss": graph.loss})
            | {f"the gradient of {name}": ops.full(x.shape, 0) if g is None else g for (name, x), g in found}
            | {f"the new {name}": value for name, value in graph.updates.items()}
        )

    def run(self, backend: Backend) -> Arrays:
        """The tops, `the loss`, `the gradient of <name>` and `the new <state>`."""
        return self._run(backend, self._step, self.feeds | self.parameters)

    def check_gradients(self, results: Arrays, tolerance: float, step: float = 1e-6) -> None:
        values = self.feeds | self.parameters

        def total(name: str, change: np.ndarray) -> np.ndarray:
            return self._run(Reference(), Step({"total": self._total}), values | {name: values[name] + change})["total"]

        for name in self.varied:
            directions = [self._noise(values[name].shape).astype(float) for _ in range(3)]
            slopes = np.array([np.vdot(results[f"the gradient of {name}"], direction) for direction in directions])
            rises = np.array([total(name, step * each) - total(name, -step * each) for each in directions])
            self.compare(f"the gradient of {name}", slopes, "by finite differences", rises / (2 * step), tolerance)

    def compare(self, what: str, found: np.ndarray, source: str, expected: np.ndarray, tolerance: float) -> None:
        gaps = np.abs(found - expected)
        if not (gaps <= tolerance * max(np.abs(expected).max(), 0.1)).all():
            worst = np.unravel_index(np.argmax(gaps), gaps.shape)
            raise AssertionError(f"{self._title}: {what} has {found[worst]:.7g}, but {expected[worst]:.7g} {source}.")

    def _run(self, backend: Backend, step: Step, values: Arrays) -> Arrays:
        program = backend.compile(step, self.rows)
        for name, shape in step.variables().items():
            program.write(name, values[name].reshape(shape))
        feeds = values | {f"weight of {name}": weight for name, weight in self.weights.items()}
        outputs = program.run({name: feeds[name][None] for name in step.feeds()}, 1, self.rows)
        return {name: output[0] for name, output in outputs.items()}

    def _noise(self, shape: Shape) -> np.ndarray:
        return self._random.standard_normal(shape, np.float32)
