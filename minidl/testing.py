"""Check a layer of your own as minidl checks its layers."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import product

import numpy as np

from minidl.arguments import checked
from minidl.backends import Backend, Reference, choose
from minidl.errors import BackendError, ShapeError
from minidl.graph import Blob, Shape, Step, gradients, ops, padding
from minidl.graph.primitives import Feed
from minidl.graph.shapes import capacities, with_rows
from minidl.graph.sizes import Size, sizes_in, varying
from minidl.layers import Layer, Metric
from minidl.layers.block import changed
from minidl.layers.data import DataLayer
from minidl.wiring import Graph, arrange, named, wire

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

    If the first input has spatial axes, all this is done again on rows of different sizes with NaN in the padding, and
    outside training each row must get what it would alone. A layer that nets refuse on such rows passes.
    """
    chosen = [choose(each) for each in backends or ()]
    if backends is None:
        chosen.append(choose("cpu"))
        with contextlib.suppress(BackendError):
            chosen.append(choose("gpu"))
    for mixed, training in product((False, True), (True, False)):
        try:
            trial = Trial(layer, inputs, training, seed, mixed)
        except ShapeError:
            if mixed:
                continue
            raise
        if mixed and not trial.sizes:
            break
        expected = trial.run(Reference())
        if mixed and not training:
            trial.check_rows(expected, tolerance)
        trial.check_gradients(expected, tolerance)
        for backend in chosen:
            for name, found in trial.run(backend).items():
                trial.compare(f"{name} on {backend}", found, "on the reference backend", expected[name], tolerance)
    return chosen


class Trial:
    """One layer with values for its bottoms and parameters, and a random weight for each value of its tops.

    With `mixed`, the rows differ along the first input's spatial axes, in each input that ends in those.
    """

    def __init__(
        self, layer: Layer, inputs: Sequence[Shape | np.ndarray], training: bool, seed: int = 0, mixed: bool = False
    ) -> None:
        self._random = np.random.default_rng(seed)
        self._title = f"{layer}, {'in' if training else 'outside'} training{', on rows of different sizes' * mixed}"
        bottoms = layer.bottoms or tuple(f"input{index}" for index in range(len(inputs)))
        (layer,) = named([changed(layer, phase=None, bottoms=bottoms)])
        names = [*layer.bottoms, *layer.consults]
        if len(names) != len(inputs):
            raise AssertionError(f"{layer} reads {names}, so it needs {len(names)} inputs, not {len(inputs)}.")
        given = {
            name: x if isinstance(x, np.ndarray) else self._noise(x) for name, x in zip(names, inputs, strict=True)
        }
        shapes = {name: x.shape[1:] for name, x in given.items()} or {"nothing": ()}
        data = DataLayer(name=f"{layer.name} data", tops=tuple(shapes))
        self._wire = partial(
            wire, arrange([data, layer], "test" if isinstance(layer, Metric) else "train"), seed=seed, training=training
        )
        self._graph = graph = self._wire(_varying(shapes) if mixed else shapes)

        self.rows = len(next(iter(given.values()))) if given else 3
        self.sizes = self._drawn_sizes()
        self.feeds = {name: x.astype(np.int32 if name in graph.tokens else np.float32) for name, x in given.items()}
        for name, labels in graph.labels.items():
            labels = replace(labels, positions=capacities(labels.positions))
            self.feeds[name] = labels.encode(given[name], "row {}".format).reshape(given[name].shape)
        self.feeds = {name: self._filled(x, graph.blobs[name].shape, np.nan) for name, x in self.feeds.items()}
        self.parameters = {}
        for name, each in graph.parameters.items():  # moved off 0 and 1, which would hide mistakes
            start = each.start() if each.start else np.ones(each.shape, np.float32)
            self.parameters[name] = start + np.float32(0.1) * abs(self._noise(each.shape))

        self._layer, tops = layer, _results(layer, graph)
        self.weights = {name: self._noise(with_rows(top.shape, self.rows)) for name, top in tops.items()}
        terms = [ops.sum(top * Blob(Feed(top.shape, f"weight of {name}"))) for name, top in tops.items()]
        self._total = reduce(Blob.__add__, [*terms, *graph.losses.values()])
        exact = graph.labels.keys() | graph.tokens
        varied = {name: graph.blobs[name] for name in given if given[name].dtype.kind == "f" and name not in exact}
        varied |= {each.name: each.blob for each in graph.learnt}
        self.varied = list(varied)
        found = zip(varied.items(), gradients(self._total, list(varied.values())), strict=True)
        self._outputs = (
            tops
            | ({} if graph.loss is None else {"the loss": graph.loss})
            | {f"the gradient of {name}": ops.full(x.shape, 0) if g is None else g for (name, x), g in found}
            | {f"the new {name}": value for name, value in graph.updates.items()}
        )

    def run(self, backend: Backend) -> Arrays:
        """The tops, `the loss`, `the gradient of <name>` and `the new <state>`, with 0 in any padding."""
        found = self._run(backend, self._outputs, self.feeds | self.parameters, self.rows)
        return {name: self._filled(y, self._outputs[name].shape, 0) for name, y in found.items()}

    def check_gradients(self, results: Arrays, tolerance: float, step: float = 1e-6) -> None:
        values = self.feeds | self.parameters

        def total(name: str, change: np.ndarray) -> np.ndarray:
            return self._run(Reference(), {"": self._total}, values | {name: values[name] + change}, self.rows)[""]

        for name in self.varied:
            directions = [self._noise(values[name].shape).astype(float) for _ in range(3)]
            slopes = np.array([np.vdot(results[f"the gradient of {name}"], direction) for direction in directions])
            rises = np.array([total(name, step * each) - total(name, -step * each) for each in directions])
            self.compare(f"the gradient of {name}", slopes, "by finite differences", rises / (2 * step), tolerance)

    def check_rows(self, results: Arrays, tolerance: float) -> None:
        """Each row against the layer at that row's fixed size."""
        for row in range(self.rows):
            feeds = {name: x[self._box(self._graph.blobs[name].shape, row)] for name, x in self.feeds.items()}
            graph = self._wire({name: x.shape[1:] for name, x in feeds.items()}, parameters=self._graph.parameters)
            for name, alone in self._run(Reference(), _results(self._layer, graph), feeds | self.parameters, 1).items():
                found = results[name][self._box(self._outputs[name].shape, row)]
                if found.shape != alone.shape:
                    raise AssertionError(
                        f"{self._title}: row {row} of {name} is {found.shape}, but {alone.shape} alone."
                    )
                self.compare(f"row {row} of {name}", found, "alone", alone, tolerance)

    def compare(self, what: str, found: np.ndarray, source: str, expected: np.ndarray, tolerance: float) -> None:
        gaps = np.abs(found - expected)
        if not (gaps <= tolerance * max(np.abs(expected).max(), 0.1)).all():
            worst = np.unravel_index(np.argmax(gaps), gaps.shape)
            raise AssertionError(f"{self._title}: {what} has {found[worst]:.7g}, but {expected[worst]:.7g} {source}.")

    def _drawn_sizes(self) -> Arrays:
        """By symbol. The first row is whole, and so is one for which no other sizes are found that the layer takes."""
        symbols = sorted(padding.symbols(self._graph.blobs.values()))
        sizes = {name: np.full(self.rows, most, np.int32) for name, most in symbols}
        for _ in range(20 * len(symbols)):
            drawn = {name: self._random.integers(1, most + 1, self.rows, np.int32) for name, most in symbols}
            unfit = np.any([np.arange(self.rows) == 0, *(each.fails(drawn) for each in self._graph.conditions)], 0)
            sizes = {name: np.where(unfit, sizes[name], drawn[name]) for name in sizes}
        return sizes

    def _box(self, shape: Shape, row: int) -> tuple[slice, ...]:
        ends = (n.evaluate(lambda each: self.sizes[each.name][row]) if isinstance(n, Size) else n for n in shape[1:])
        return slice(row, row + 1), *map(slice, ends)

    def _filled(self, x: np.ndarray, shape: Shape, fill: float) -> np.ndarray:
        if not any(sizes_in(shape)):
            return x
        filled = np.full_like(x, fill if x.dtype.kind == "f" else -1)
        for box in (self._box(shape, row) for row in range(self.rows)):
            filled[box] = x[box]
        return filled

    def _run(self, backend: Backend, outputs: dict[str, Blob], values: Arrays, rows: int) -> Arrays:
        program = backend.compile(step := Step(outputs), rows)
        for name, shape in step.variables().items():
            program.write(name, values[name].reshape(shape))
        feeds = values | self.sizes | {f"weight of {name}": weight for name, weight in self.weights.items()}
        needed = [*step.feeds(), *(symbol.name for symbol in padding.symbols(step.blobs()))]
        return {name: y[0] for name, y in program.run({name: feeds[name][None] for name in needed}, 1, rows).items()}

    def _noise(self, shape: Shape) -> np.ndarray:
        return self._random.standard_normal(shape, np.float32)


def _varying(shapes: dict[str, Shape]) -> dict[str, Shape]:
    space = next(iter(shapes.values()))[1:]
    sizes = tuple(varying(f"size {axis}", n) if n > 1 else n for axis, n in enumerate(space))
    return {name: x[: -len(space)] + sizes if space and x[-len(space) :] == space else x for name, x in shapes.items()}


def _results(layer: Layer, graph: Graph) -> dict[str, Blob]:
    if isinstance(layer, Metric):
        return {f"term {index}": term for index, term in enumerate(graph.scores[layer.name].terms)}
    return {top: graph.blobs[top] for top in layer.tops}
