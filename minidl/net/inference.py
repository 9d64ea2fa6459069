"""Finds what `predict` and `evaluate` must run for the rows given, and keeps it for the next call."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.backends import Program
from minidl.data import Labels, as_dataset
from minidl.errors import ConfigError, ShapeError, did_you_mean
from minidl.graph import Shape, Step
from minidl.layers import Layer, Softmax
from minidl.layers.scores import Loss, Metric, Score
from minidl.net.phases import Classes, Phase, checked_shapes, classes_of, expected_labels
from minidl.net.report import Report
from minidl.net.runner import Arrays, Runner
from minidl.net.scoring import ALONE, Scorer, Share
from minidl.wiring import Graph, needed_for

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
        self.readings = [*train.readings.values(), *test.readings.values()]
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
        # Caffe may overwrite an input. The input keeps its name for feeding, and as a top it means the last value.
        self._tops |= {top: f"{top}:last" for top in test.shapes if f"{top}:last" in self._tops}
        last = [layer for layer in test.layers if not isinstance(layer, Score)][-1]
        self._default = list(test.graph.losses) or list(self._losses) or [last.tops[0]]
        if self._losses:
            self._classifying = [k for k in self._default if type(self._losses[k]).classify is not Loss.classify]
        else:
            y = test.graph.blobs[last.tops[0]]
            over_classes = isinstance(last, Softmax) and last.axis % y.ndim == 1 and y.shape[1] > 1
            self._classifying = self._default if over_classes else []

    def predict(self, x: Any, top: Top) -> Any:
        names = self._names(top)
        if type(x) is np.ndarray and (plan := self._plans.get((top, x.shape[1:]))) and x.ndim:
            outputs = self._in_memory(plan, x)
            if outputs is not None:
                return plan.result(outputs)
        return self._predict(x, names, key=top)

    def in_chunks(self, x: Any, top: Top) -> tuple[int, Iterator[tuple[Arrays, Arrays]]]:
        names = self._names(top)
        dataset = as_dataset(x, self._inputs(names), self.readings)
        plan = self._planned((top, *dataset.shapes.values()), lambda: self._prediction(names, dataset.shapes))
        classifying = self._classifying if top is None else []
        return len(dataset), (
            (outputs, {name: self._classified(name, outputs[name]) for name in classifying})
            for _, outputs in plan.runner.over(dataset.with_labels(plan.labels), self._test.seed)
        )

    def _names(self, top: Top) -> list[str]:
        if top is not None and not isinstance(top, str):
            raise ConfigError(f"top={top!r} must be the name of one blob or loss.")
        return self._default if top is None else [top]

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
        given: dict[str, Any] = {top: x.get(top) if isinstance(x, Mapping) else x for top in inputs}
        if all(map(_is_empty, given.values())):
            dataset, shapes = None, {top: np.shape(each)[1:] or self._test.shapes[top] for top, each in given.items()}
        else:
            dataset = as_dataset(x, inputs, self.readings)
            shapes = dataset.shapes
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

    def prediction_step(self, top: Top = None, shapes: Mapping[str, Shape] | None = None) -> Step:
        """The step that `predict` runs, by default on rows of the shapes that the net was built for."""
        shapes = checked_shapes(shapes, self._test.shapes)
        return self._prediction(self._names(top), shapes).runner.step

    def _needed(self, names: Sequence[str]) -> list[Layer]:
        for name in names:
            if name not in self._tops:
                raise ConfigError(
                    f"top={name!r} is no blob or loss of the test phase. {did_you_mean(name, self._tops)}"
                )
        return needed_for([self._tops[name] for name in names], self._layers, predicting=True)

    def _inputs(self, names: Sequence[str]) -> list[str]:
        """The data's tops that these outputs are computed from. A layer that cuts a mask too does not need it."""

        def find() -> list[str]:
            feeds = self._step(names, self._test.rewired(self._layers, {}, self._needed(names))).feeds()
            return [top for top in self._test.shapes if top in feeds] or list(self._test.shapes)[:1]

        return self._planned(("inputs", *names), find)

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
        names = self._classifying if self._losses else self._default
        if not names:
            raise ConfigError(f"classify needs a loss for classes, and the net has {self._default}. Use predict.")
        found = self.predict(x, None) if names == self._default else self._predict(x, names, key=tuple(names))
        if len(names) == 1:
            return self._classified(names[0], found)
        return {name: self._classified(name, predictions) for name, predictions in found.items()}

    def _classified(self, name: str, y: np.ndarray) -> np.ndarray:
        if loss := self._losses.get(name):
            return self._as_labels(loss.classify(y), self._label_sources.get(loss.bottoms[-1]))
        if y.ndim < 2 or y.shape[1] < 2:
            raise ShapeError(f"classify needs a score for each class, and the last blob has the shape {y.shape}.")
        return self._as_labels(y.argmax(1), None, y.shape[1])

    def _as_labels(self, indices: Any, top: Top, count: int | None = None) -> np.ndarray:
        classes = classes_of(top, self._classes) if top or count else None
        if classes and count not in (None, len(classes)):
            raise ConfigError(f"classes names {len(classes)} classes, but the last blob has {count} scores.")
        return np.array(classes)[indices] if classes else indices

    def evaluate(self, data: Any, share: Share = ALONE) -> Report:
        test = self._test
        if not test.graph.scores:
            raise ConfigError("The test phase has no loss or metric to evaluate. Add one, such as md.Accuracy.")
        if data is None and test.data is None:
            raise ConfigError(
                'The net has no test data. Call evaluate(data), or build it with a data layer that has phase="test".'
            )
        inputs = [top for top in test.shapes if top in self._scorer({}).runner.shapes]
        dataset = test.data if data is None else as_dataset(data, inputs, self.readings, scoring=True)
        assert dataset is not None
        scorer = self._scorer({top: dataset.shapes[top] for top in inputs})
        if data is not None:
            dataset = dataset.with_labels(expected_labels(scorer.graph, self._classes))
        return scorer.report(dataset.only(inputs), self._classes, share)

    def _scorer(self, shapes: Mapping[str, Shape]) -> Scorer:
        test = self._test
        key = ("scores", "of", *{**test.shapes, **shapes}.values())
        return self._planned(key, lambda: Scorer(test.rewired(test.layers, shapes), self._compile))


def _is_empty(rows: Any) -> bool:
    return not rows if isinstance(rows, list) else isinstance(rows, np.ndarray) and rows.shape[:1] == (0,)
