"""`predict` and `classify`: which layers they run, and the way from the caller's rows to the results."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from minidl.arguments import require
from minidl.data import as_dataset, ragged
from minidl.data.ragged import Arrays
from minidl.errors import ConfigError, ShapeError, did_you_mean
from minidl.graph import Shape, Step
from minidl.graph.shapes import with_rows
from minidl.interop.imported.layer import ImportedModel
from minidl.layers import Softmax
from minidl.layers.scores import Loss, Metric, Score
from minidl.net.cache import Cache, ProgramCache
from minidl.net.classes import classes_of, expected_labels, label_array
from minidl.net.parameters import Parameters, Weights
from minidl.net.phases import Phase
from minidl.net.plans import Pass, Plan, Plans
from minidl.system import enough_memory
from minidl.wiring import Graph, needed_for

Names = tuple[str, ...]  # of blobs or losses
Results = dict[str, Any]  # each an array, or a list of rows whose sizes may differ
Piece = tuple[np.ndarray, Results]  # the places of some rows, and their results


class Predictor:
    def __init__(self, train: Phase, test: Phase, parameters: Parameters, programs: ProgramCache) -> None:
        self._test, self._parameters, self._programs = test, parameters, programs
        self._labels = expected_labels(train.graph, test.classes) | expected_labels(test.graph, test.classes)
        self._label_sources = train.graph.label_sources | test.graph.label_sources
        self._plans: Cache[Names, Plans[Plan]] = Cache()
        self._array_plans: Cache[tuple[Names, Shape], tuple[Plan, str]] = Cache()  # for one plain array, by row shape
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
        is_imported = isinstance(last, ImportedModel)  # whose outputs all count
        self._default = tuple(test.graph.losses or self._losses or last.tops[: None if is_imported else 1])
        if self._losses:
            self._classifiers = tuple(k for k in self._default if type(self._losses[k]).classify is not Loss.classify)
        else:
            y = test.graph.blobs[last.tops[0]]
            over_classes = isinstance(last, Softmax) and last.axis % y.ndim == 1 and y.shape[1] > 1
            over_classes |= is_imported and y.shape[1:2] == (len(test.classes or ()),)
            self._classifiers = self._default[:1] if over_classes else ()

    def predict(self, x: Any, top: str | None, sizes: Any = None) -> Any:
        names = self._names(top)
        results = (sizes is None and self._of_plain_array(x, names)) or _joined(*self._pieces(x, names, sizes))
        return results if len(names) > 1 else results[names[0]]

    def classify(self, x: Any, sizes: Any = None) -> Any:
        names = self._classifiers if self._losses else self._default
        if not names:
            raise ConfigError(f"classify needs a loss for classes, and the net has {[*self._default]}. Use predict.")
        if results := sizes is None and self._of_plain_array(x, names):
            results = self._classes(results, names)
        else:  # the scores of all rows may be far larger than their classes
            rows, pieces = self._pieces(x, names, sizes)
            results = _joined(rows, ((places, self._classes(each, names)) for places, each in pieces))
        return results if len(names) > 1 else results[names[0]]

    def in_chunks(self, x: Any, top: str | None = None) -> tuple[int, Iterator[tuple[np.ndarray, Results, Results]]]:
        """The number of rows; and for some of them at a time, their places, predictions and a classifier's classes."""
        rows, pieces = self._pieces(x, self._names(top), None)
        names = self._classifiers if top is None else ()
        return rows, ((places, each, self._classes(each, names)) for places, each in pieces)

    def files_of(self, x: Any, top: str | None = None) -> list[Path]:
        """Those that `predict(x, top)` reads."""
        return as_dataset(x, self._inputs(x, self._names(top)), self._test.all_readings).files

    def wired(self, top: str | None, shapes: Mapping[str, Shape]) -> tuple[Graph, Step]:
        """What `predict` computes on rows of these shapes, however large."""
        return self._wired(self._names(top), self._test.changes(shapes), will_run=False)

    def _names(self, top: str | None) -> Names:
        if top is None:
            return self._default
        require(None, "top", top, isinstance(top, str), "the name of one blob or loss")
        if top not in self._tops:
            raise ConfigError(f"top={top!r} is no blob or loss of the test phase. {did_you_mean(top, self._tops)}")
        return (top,)

    def _of_plain_array(self, x: Any, names: Names) -> Arrays | None:
        """The fast path, which makes no dataset. It gives None for whatever needs one, as any error does."""
        if type(x) is not np.ndarray or not x.ndim or not (found := self._array_plans.get((names, x.shape[1:]))):
            return None
        (plan, top), given = found, x
        if not 0 < len(x) <= plan.chunk_rows or x.dtype.kind not in "biuf":
            return None
        weights = self._parameters.snapshot()
        if plan.centres and weights.offsets_among(plan.centres):
            return None
        if x.dtype != np.float32 or not x.flags.c_contiguous:
            with np.errstate(over="ignore"):
                x = x.astype(np.float32, order="C")
        if np.count_nonzero(np.isfinite(x)) < x.size:  # twice as fast as all() on a small array
            return None
        if top in plan.graph.tokens:
            if x.min() < 0 or x.max() >= plan.graph.tokens[top]:
                return None
            if not np.array_equal(given, x := x.astype(np.int32)):
                return None
        results = plan.run({top: x}, len(x), weights)
        for y in results.values():
            if np.count_nonzero(np.isnan(y)):
                return None
        return results

    def _inputs(self, x: Any, names: Names) -> list[str]:
        """A constant result still needs the number of rows."""
        test = self._test
        return test.inputs(self._plans_of(names).of(test.inner_blobs(x)).step) or list(test.shapes)[:1]

    def _pieces(self, x: Any, names: Names, sizes: Any) -> tuple[int, Iterator[Piece]]:
        """The number of rows, and their results for some rows at a time."""
        inputs, plans = self._inputs(x, names), self._plans_of(names)
        given: dict[str, Any] = {top: x.get(top) if isinstance(x, Mapping) else x for top in inputs}
        if all(map(_is_empty, given.values())):
            outputs = plans.of({top: np.shape(each)[1:] or self._test.row_shape(top) for top, each in given.items()})
            empty = {name: np.zeros(with_rows(y.shape, 0), np.float32) for name, y in outputs.step.outputs.items()}
            return 0, iter([(np.arange(0), empty)])
        dataset, weights = as_dataset(x, inputs, self._test.all_readings, sizes=sizes), self._parameters.snapshot()
        chunks = Pass(plans, dataset, weights)
        if type(x) is np.ndarray and not (chunks.plan.labels or chunks.varies or chunks.sizes):
            self._array_plans.get_or_make((names, x.shape[1:]), lambda: (chunks.plan, inputs[0]))
        return len(dataset), _results(chunks, weights, alone=len(dataset) == 1)

    def _plans_of(self, names: Names) -> Plans[Plan]:
        make = partial(Predictor._plan, weakref.proxy(self), names)  # no cycle, so a dropped net is freed at once
        return self._plans.get_or_make(names, lambda: Plans(self._test, make, predicting=True))

    def _plan(self, names: Names, changes: Mapping[str, Shape]) -> Plan:
        graph, step = self._wired(names, changes)
        labels = {
            top: replace(each, positions=changes[top][each.soft :]) if top in changes else each
            for top, each in self._labels.items()
            if top in step.feeds()
        }
        return Plan(graph, step, labels, self._parameters, self._programs)

    def _wired(self, names: Names, changes: Mapping[str, Shape], will_run: bool = True) -> tuple[Graph, Step]:
        graph, tops = self._test.graph, [self._tops[name] for name in names]
        if changes or graph.conditions or not graph.blobs.keys() >= set(tops):
            only = needed_for(tops, self._layers, predicting=True)
            graph = self._test.rewired(self._layers, changes, only, will_run=will_run)
        return graph, Step({name: graph.blobs[top] for name, top in zip(names, tops, strict=True)})

    def _classes(self, results: Results, names: Names) -> Results:
        found = {name: self._classes_from(name, np.asarray(results[name])) for name in names}
        return {name: list(each) if isinstance(results[name], list) else each for name, each in found.items()}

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


def _results(chunks: Pass[Plan], weights: Weights, alone: bool) -> Iterator[Piece]:
    """The rows of one piece have one shape."""

    def is_list(name: str, y: np.ndarray) -> bool:
        largest = chunks.plan.step.outputs[name].shape
        if chunks.is_exact:
            return y.ndim > 2 or y.shape[1:] != largest[1:]
        return chunks.varies and bool(ragged.free_axes(largest))

    for plan, chunk in chunks:
        for index, results in plan.by_size(plan.run(chunk.arrays, chunk.rows, weights, alone), chunk.arrays):
            plan.refuse_nan(results, chunk, index, weights)
            yield chunk.places[index], {name: list(y) if is_list(name, y) else y for name, y in results.items()}


@enough_memory()
def _joined(rows: int, pieces: Iterable[Piece]) -> Results:
    results: Results = {}
    for places, piece in pieces:
        for name, y in piece.items():
            if name not in results:
                results[name] = [None] * rows if isinstance(y, list) else np.empty((rows, *y.shape[1:]), y.dtype)
            if isinstance(y, list) and not isinstance(results[name], list):
                results[name] = list(results[name])
            if isinstance(results[name], list):
                for place, row in zip(places.tolist(), y, strict=True):
                    results[name][place] = row
            else:
                results[name][places] = y
    return results


def _is_empty(rows: Any) -> bool:
    return not rows if isinstance(rows, list) else isinstance(rows, np.ndarray) and rows.shape[:1] == (0,)
