"""Predicting, scoring and measuring: all that runs a net without training it."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.backends import Program
from minidl.data import Dataset, Labels, as_dataset
from minidl.errors import ConfigError, ShapeError, did_you_mean
from minidl.graph import Shape, Step
from minidl.layers import Layer
from minidl.layers.metrics import Confusion, Fit
from minidl.layers.scores import Loss, Metric, Score
from minidl.net.phases import Classes, Phase, classes_of, expected_labels
from minidl.net.report import Report
from minidl.net.runner import Arrays, Runner
from minidl.wiring import Graph, Scoring, needed_for

MOST_PLANS = 16  # each has compiled programs; the oldest gives way

Top = str | None


@dataclass(frozen=True)
class _Prediction:
    """The way to some outputs from rows of certain shapes."""

    runner: Runner
    labels: dict[str, Labels]  # the inputs that are class labels

    def result(self, outputs: Arrays) -> Any:
        return outputs if len(outputs) > 1 else next(iter(outputs.values()))


class Inference:
    def __init__(self, train: Phase, test: Phase, classes: Classes, compile: Callable[[Step, int], Program]) -> None:
        self._test, self._classes, self._compile = test, classes, compile
        self.readings = [phase.reading for phase in (train, test) if phase.reading]
        self._label_sources = train.graph.label_sources | test.graph.label_sources
        self._plans: dict[Any, Any] = {}

        # A loss that only trains still says what the net predicts.
        taken = {name for layer in test.layers for name in (layer.name, *layer.tops)}
        borrowed = [
            layer
            for layer in train.layers
            if isinstance(layer, Loss)
            and taken.isdisjoint([layer.name, *layer.tops])
            and test.graph.blobs.keys() >= set(layer.bottoms[:-1] or layer.bottoms)
        ]
        self._layers = [*test.layers, *borrowed]
        self._losses = {layer.name: layer for layer in self._layers if isinstance(layer, Loss)}
        self._tops = {name: loss.tops[0] for name, loss in self._losses.items()} | {
            top: top for layer in self._layers if not isinstance(layer, Metric) for top in layer.tops
        }
        last = [layer for layer in test.layers if not isinstance(layer, Score)][-1].tops[0]
        self._default = list(test.graph.losses) or list(self._losses) or [last]

    def predict(self, x: Any, top: Top) -> Any:
        if type(x) is np.ndarray and (plan := self._plans.get((top, x.shape[1:]))) and x.ndim:
            outputs = self._in_memory(plan, x)
            if outputs is not None:
                return plan.result(outputs)
        return self._predict(x, self._default if top is None else [top], key=top)

    def _in_memory(self, plan: _Prediction, x: np.ndarray) -> Arrays | None:
        """The short way for one plain array. None if the rows need a dataset's checks or its constant memory."""
        runner = plan.runner
        if plan.labels or not 0 < len(x) <= runner.chunk_rows or x.dtype.kind not in "biuf":
            return None
        if x.dtype != np.float32 or not x.flags.c_contiguous:
            with np.errstate(over="ignore"):
                x = x.astype(np.float32, order="C")
        return runner.run(dict.fromkeys(runner.shapes, x), len(x)) if np.isfinite(x).all() else None

    def _predict(self, x: Any, names: Sequence[str], key: Any) -> Any:
        inputs = self._inputs(names)
        empty = isinstance(x, np.ndarray) and x.shape[:1] == (0,) and len(inputs) == 1
        dataset = None if empty else as_dataset(x, inputs, self.readings)
        shapes = {inputs[0]: x.shape[1:]} if dataset is None else dataset.shapes
        plan = self._planned((key, *shapes.values()), lambda: self._prediction(names, shapes))
        if dataset is None:
            return plan.result(
                {name: np.zeros((0, *y.shape[1:]), np.float32) for name, y in plan.runner.step.outputs.items()}
            )

        results, start = {}, 0
        for chunk, outputs in plan.runner.over(dataset.with_labels(plan.labels), self._test.seed):
            for name, y in outputs.items():
                if name not in results:
                    results[name] = np.empty((len(dataset), *y.shape[1:]), y.dtype)
                results[name][start : start + chunk.rows] = y
            start += chunk.rows
        return plan.result(results)

    def _needed(self, names: Sequence[str]) -> list[Layer]:
        for name in names:
            if not isinstance(name, str) or name not in self._tops:
                raise ConfigError(
                    f"top={name!r} is no blob or loss of the test phase. {did_you_mean(name, self._tops)}"
                )
        return needed_for([self._tops[name] for name in names], self._layers, predicting=True)

    def _inputs(self, names: Sequence[str]) -> list[str]:
        """The data's tops that these outputs are computed from. A layer that cuts a mask too does not need it."""

        def find() -> list[str]:
            feeds = self._step(names, self._test.rewired(self._layers, {}, self._needed(names))).feeds()
            return [top for top in self._test.shapes if top in feeds] or list(self._test.shapes)[:1]

        return self._planned(("inputs", *map(repr, names)), find)

    def _step(self, names: Sequence[str], graph: Graph) -> Step:
        return Step({name: graph.blobs[self._tops[name]] for name in names})

    def _prediction(self, names: Sequence[str], shapes: Mapping[str, Shape]) -> _Prediction:
        graph = self._test.rewired(self._layers, shapes, self._needed(names))
        labels = {top: each for top, each in expected_labels(graph, self._classes).items() if top in shapes}
        return _Prediction(Runner(self._step(names, graph), self._compile), labels)

    def _planned(self, key: Any, make: Callable[[], Any]) -> Any:
        plan = self._plans.get(key) or make()
        others = [item for item in self._plans.items() if item[0] != key]
        self._plans = dict([*others[1 - MOST_PLANS :], (key, plan)])  # a new dict, since other threads may read
        return plan

    def classify(self, x: Any) -> Any:
        if not self._losses:
            scores = self.predict(x, None)
            if scores.ndim < 2 or scores.shape[1] < 2:
                raise ShapeError(
                    f"classify needs a score for each class, and the last blob has the shape {scores.shape}."
                )
            return self._as_labels(scores.argmax(1), None, scores.shape[1])
        names = [name for name in self._default if type(self._losses[name]).classify is not Loss.classify]
        if not names:
            raise ConfigError(f"classify needs a loss for classes, and the net has {self._default}. Use predict.")
        found = self.predict(x, None) if names == self._default else self._predict(x, names, key=tuple(names))
        labels = {}
        for name, predictions in found.items() if len(names) > 1 else [(names[0], found)]:
            loss = self._losses[name]
            labels[name] = self._as_labels(loss.classify(predictions), self._label_sources.get(loss.bottoms[-1]))
        return labels if len(names) > 1 else labels[names[0]]

    def _as_labels(self, indices: Any, top: Top, count: int | None = None) -> np.ndarray:
        classes = classes_of(top, self._classes) if top or count else None
        if classes and count not in (None, len(classes)):
            raise ConfigError(f"classes names {len(classes)} classes, but the last blob has {count} scores.")
        return np.array(classes)[indices] if classes else indices

    def evaluate(self, data: Any) -> Report:
        test = self._test
        if not test.graph.scores:
            raise ConfigError("The test phase has no loss or metric to evaluate. Add one, such as md.Accuracy.")
        if data is None and test.data is None:
            raise ConfigError(
                'The net has no test data. Call evaluate(data), or build it with a data layer that has phase="test".'
            )
        feeds = _step_of(_scorings(test.graph)).feeds()
        inputs = [top for top in test.shapes if top in feeds]
        dataset = test.data if data is None else as_dataset(data, inputs, self.readings, scoring=True)
        assert dataset is not None
        shapes = {top: dataset.shapes[top] for top in inputs}
        graph, runner = self._planned(("scores", "of", *shapes.values()), lambda: self._evaluation(shapes))
        if data is not None:
            dataset = dataset.with_labels(expected_labels(graph, self._classes))
        return self._report(graph, runner, dataset.only(inputs))

    def _evaluation(self, shapes: Mapping[str, Shape]) -> tuple[Graph, Runner]:
        graph = self._test.rewired(self._test.layers, shapes)
        return graph, Runner(_step_of(_scorings(graph)), self._compile)

    def _report(self, graph: Graph, runner: Runner, dataset: Dataset) -> Report:
        scorings, names = _scorings(graph), {blob: name for name, blob in runner.step.outputs.items()}
        totals: list[Sequence[Any]] = []
        rows = skipped = 0
        for chunk, outputs in runner.over(dataset, self._test.seed):
            tallies = [layer.tally(*(outputs[names[term]] for term in terms)) for layer, terms in scorings]
            totals = (
                [list(map(operator.iadd, *pair)) for pair in zip(totals, tallies, strict=True)] if totals else tallies
            )
            rows, skipped = rows + chunk.rows, skipped + chunk.skipped

        values = [layer.result(*total) for (layer, _), total in zip(scorings, totals, strict=True)]
        report = Report(dict(zip(graph.scores, values, strict=False)), dataset.name, rows, skipped)
        for (layer, _), value in list(zip(scorings, values, strict=True))[len(graph.scores) :]:
            if isinstance(layer, Fit):
                report.fits[layer.name] = value
            elif isinstance(layer, Confusion):
                source = graph.label_sources.get(layer.bottoms[-1])
                label = source or layer.bottoms[-1]
                report.confusions[label] = value
                report.classes[label] = (source and classes_of(source, self._classes)) or range(len(value))
        return report


def _scorings(graph: Graph) -> list[Scoring]:
    """The scores, then their details. Each label blob gets one confusion matrix: that of its last scorer."""
    details = {
        (each.layer.bottoms[-1] if isinstance(each.layer, Confusion) else (each.layer.name,)): each
        for each in graph.details
    }
    return [*graph.scores.values(), *details.values()]


def _step_of(scorings: Sequence[Scoring]) -> Step:
    terms = dict.fromkeys(term for scoring in scorings for term in scoring.terms)
    return Step({str(index): term for index, term in enumerate(terms)})
