"""`predict` and `classify`: which layers they run, and the way from the caller's rows to the results."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from minidl.arguments import require
from minidl.data import Dataset, Labels, as_dataset
from minidl.errors import ConfigError, ShapeError, did_you_mean
from minidl.graph import Shape, Step
from minidl.layers import Softmax
from minidl.layers.scores import Loss, Metric, Score
from minidl.net.cache import Cache, ProgramCache
from minidl.net.classes import classes_of, expected_labels, label_array
from minidl.net.parameters import Parameters
from minidl.net.phases import Phase, checked_shapes
from minidl.net.runner import Arrays, Runner
from minidl.system import enough_memory
from minidl.wiring import needed_for

Names = tuple[str, ...]  # of blobs or losses


@dataclass(frozen=True)
class _Plan:
    """How to compute some results from rows of certain shapes."""

    runner: Runner
    inputs: list[str]
    labels: dict[str, Labels]  # the inputs that are class labels
    centres: list[str]  # the means that may have to be subtracted before rows are rounded to float32


class Predictor:
    def __init__(self, train: Phase, test: Phase, parameters: Parameters, programs: ProgramCache) -> None:
        self._test, self._parameters, self._programs = test, parameters, programs
        self._labels = expected_labels(train.graph, test.classes) | expected_labels(test.graph, test.classes)
        self._label_sources = train.graph.label_sources | test.graph.label_sources
        self._plans: Cache[tuple[Names, frozenset[tuple[str, Shape]]], _Plan] = Cache()
        self._array_plans: Cache[tuple[Names, Shape], _Plan] = Cache()  # for one plain array, by its row shape
        self._class_arrays: Cache[str | None, np.ndarray] = Cache()  # by label blob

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
        self._default = tuple(test.graph.losses or self._losses or last.tops[:1])
        if self._losses:
            self._classifiers = tuple(k for k in self._default if type(self._losses[k]).classify is not Loss.classify)
        else:
            y = test.graph.blobs[last.tops[0]]
            over_classes = isinstance(last, Softmax) and last.axis % y.ndim == 1 and y.shape[1] > 1
            self._classifiers = self._default if over_classes else ()

    def predict(self, x: Any, top: str | None) -> Any:
        names = self._names(top)
        results = self._of_plain_array(x, names) or _joined(*self._chunks(x, names))
        return results if len(names) > 1 else results[names[0]]

    def classify(self, x: Any) -> Any:
        names = self._classifiers if self._losses else self._default
        if not names:
            raise ConfigError(f"classify needs a loss for classes, and the net has {[*self._default]}. Use predict.")
        if results := self._of_plain_array(x, names):
            results = self._classes(results, names)
        else:  # the scores of all rows may be far larger than their classes
            rows, chunks = self._chunks(x, names)
            results = _joined(rows, (self._classes(chunk, names) for chunk in chunks))
        return results if len(names) > 1 else results[names[0]]

    def in_chunks(self, x: Any, top: str | None = None) -> tuple[int, Iterator[tuple[Arrays, Arrays]]]:
        """The number of rows, and for each chunk of them the predictions and a classifier's classes, by name."""
        rows, chunks = self._chunks(x, self._names(top))
        return rows, ((chunk, self._classes(chunk, self._classifiers if top is None else ())) for chunk in chunks)

    def files_of(self, x: Any, top: str | None = None) -> list[Path]:
        """Those that `predict(x, top)` reads."""
        return as_dataset(
            x, self._plan(self._names(top), self._test.inner_blobs(x)).inputs, self._test.all_readings
        ).files

    def step(self, top: str | None = None, shapes: Mapping[str, Shape] | None = None) -> Step:
        """The step that `predict` runs, by default on rows of the shapes that the net was built for."""
        return self._plan(self._names(top), checked_shapes(shapes, self._test.shapes)).runner.step

    def _names(self, top: str | None) -> Names:
        if top is None:
            return self._default
        require(None, "top", top, isinstance(top, str), "the name of one blob or loss")
        if top not in self._tops:
            raise ConfigError(f"top={top!r} is no blob or loss of the test phase. {did_you_mean(top, self._tops)}")
        return (top,)

    def _of_plain_array(self, x: Any, names: Names) -> Arrays | None:
        """The fast path, which makes no dataset. It gives None for whatever needs one, as any error does."""
        if type(x) is not np.ndarray or not x.ndim or not (plan := self._array_plans.get((names, x.shape[1:]))):
            return None
        if not 0 < len(x) <= plan.runner.chunk_rows or x.dtype.kind not in "biuf":
            return None
        weights = self._parameters.snapshot()
        if plan.centres and weights.offsets_among(plan.centres):
            return None
        if x.dtype != np.float32 or not x.flags.c_contiguous:
            with np.errstate(over="ignore"):
                x = x.astype(np.float32, order="C")
        if np.count_nonzero(np.isfinite(x)) < x.size:  # twice as fast as all() on a small array
            return None
        results = plan.runner.run({plan.inputs[0]: x}, len(x), weights)
        for y in results.values():
            if np.count_nonzero(np.isnan(y)):
                return None
        return results

    def _chunks(self, x: Any, names: Names) -> tuple[int, Iterator[Arrays]]:
        """The number of rows, and their results a chunk at a time."""
        inputs = self._plan(names, self._test.inner_blobs(x)).inputs
        given: dict[str, Any] = {top: x.get(top) if isinstance(x, Mapping) else x for top in inputs}
        if all(map(_is_empty, given.values())):
            shapes = {top: np.shape(each)[1:] or self._test.row_shape(top) for top, each in given.items()}
            outputs = self._plan(names, shapes).runner.step.outputs
            return 0, iter([{name: np.zeros((0, *y.shape[1:]), np.float32) for name, y in outputs.items()}])
        dataset = as_dataset(x, inputs, self._test.all_readings)
        plan = self._plan(names, dataset.shapes)
        if type(x) is np.ndarray and not plan.labels:
            self._array_plans.get_or_make((names, x.shape[1:]), lambda: plan)
        return len(dataset), self._results(plan.runner, dataset.with_labels(plan.labels))

    def _results(self, runner: Runner, dataset: Dataset) -> Iterator[Arrays]:
        weights = self._parameters.snapshot()
        dataset = dataset.shifted(weights.offsets_among(runner.variables))
        for chunk, results in runner.over(dataset, self._test.seed, weights):
            runner.refuse_nan(results, chunk, weights)
            yield results

    def _plan(self, names: Names, shapes: Mapping[str, Shape]) -> _Plan:
        test, changes = self._test, self._test.changes(shapes)

        def make() -> _Plan:
            tops = [self._tops[name] for name in names]
            graph = test.graph
            if changes or not graph.blobs.keys() >= set(tops):
                graph = test.rewired(self._layers, changes, needed_for(tops, self._layers, predicting=True))
            step = Step({name: graph.blobs[top] for name, top in zip(names, tops, strict=True)})
            inputs = test.inputs(step) or list(test.shapes)[:1]  # a constant result still needs the number of rows
            labels = {
                top: replace(each, positions=changes[top][each.soft :]) if top in changes else each
                for top, each in self._labels.items()
                if top in inputs
            }
            runner = Runner(step, self._parameters.compile, self._programs)
            return _Plan(
                runner, inputs, labels, [name for name in runner.variables if name in self._parameters.centres]
            )

        return self._plans.get_or_make((names, frozenset(changes.items())), make)

    def _classes(self, results: Arrays, names: Names) -> Arrays:
        return {name: self._classes_from(name, results[name]) for name in names}

    def _classes_from(self, name: str, y: np.ndarray) -> Any:
        if loss := self._losses.get(name):
            indices, label = loss.classify(y), self._label_sources.get(loss.bottoms[-1])
            classes = classes_of(label, self._test.classes) if label else None
        elif y.ndim < 2 or y.shape[1] < 2:
            raise ShapeError(f"classify needs a score for each class, and the last blob has the shape {y.shape}.")
        else:
            indices, label, classes = y.argmax(1), None, classes_of(None, self._test.classes)
            if classes and len(classes) != y.shape[1]:
                raise ConfigError(f"classes names {len(classes)} classes, but the last blob has {y.shape[1]} scores.")
        return self._class_arrays.get_or_make(label, lambda: label_array(classes))[indices] if classes else indices


@enough_memory()
def _joined(rows: int, chunks: Iterable[Arrays]) -> Arrays:
    results, start = {}, 0
    for chunk in chunks:
        for name, y in chunk.items():
            if name not in results:
                results[name] = np.empty((rows, *y.shape[1:]), y.dtype)
            results[name][start : start + len(y)] = y
        start += len(y)
    return results


def _is_empty(rows: Any) -> bool:
    return not rows if isinstance(rows, list) else isinstance(rows, np.ndarray) and rows.shape[:1] == (0,)
