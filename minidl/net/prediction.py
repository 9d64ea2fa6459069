"""`predict` and `classify`: which layers they run, and the way from the caller's rows to the results."""

import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from minidl.arguments import require, whole
from minidl.data import Chunk, Dataset, as_dataset, ragged
from minidl.data.ragged import Shapes
from minidl.errors import ConfigError, DataError, did_you_mean
from minidl.graph import Shape, Step, hashing
from minidl.graph.primitives import Uniform
from minidl.graph.shapes import with_rows
from minidl.interop.imported.layer import ImportedModel
from minidl.layers.class_losses import ClassLoss
from minidl.layers.scores import Loss, Metric, Score
from minidl.net.cache import Cache, ProgramCache
from minidl.net.classes import expected_labels
from minidl.net.classifying import Heads
from minidl.net.parameters import Parameters, Weights
from minidl.net.phases import Phase
from minidl.net.plans import Pass, Plan, Plans
from minidl.net.runner import Draw, first_nan_row, has_nan
from minidl.net.shortcut import Shortcut
from minidl.net.tiling.tiles import OVERLAP, Tiles, Tiling, whole_rows
from minidl.system import enough_memory
from minidl.wiring import Graph, needed_for

Names = tuple[str, ...]  # of blobs or losses
Results = dict[Any, Any]  # each an array, or a list of rows whose sizes may differ
Piece = tuple[np.ndarray, Results]  # the places of some rows, and their results
Finish = Callable[[Results, np.ndarray, bool], Results]  # of predictions, their rows' places, and whether tiles are on


class Predictor:
    def __init__(self, train: Phase, test: Phase, parameters: Parameters, programs: ProgramCache) -> None:
        self._test, self._parameters, self.programs = test, parameters, programs
        self.labels = expected_labels(train.graph, test.classes) | expected_labels(test.graph, test.classes)
        self._plans: Cache[tuple[Names, bool], Plans[Plan]] = Cache()  # also by whether they sample
        self._shortcuts: Cache[tuple[Names, Shape], Shortcut] = Cache()  # by row shape
        self._probes: Cache[tuple[Names, frozenset], Shapes] = Cache()

        # A loss that only trains still says what the net predicts.
        taken = {name for layer in test.layers for name in (layer.name, *layer.tops)}
        borrowed = [
            layer
            for layer in train.layers
            if isinstance(layer, Loss)
            and taken.isdisjoint([layer.name, *layer.tops])
            and test.graph.blobs.keys() >= set(layer.bottoms[:-1] or layer.bottoms)
        ]
        self.layers = [*test.layers, *borrowed]
        self.losses = {layer.name: layer for layer in self.layers if isinstance(layer, Loss)}
        self.tops = {name: loss.tops[0] for name, loss in self.losses.items()} | {
            top: top for layer in self.layers if not isinstance(layer, Metric) for top in layer.tops
        }
        # Caffe may overwrite an input. The input keeps its name for feeding, and as a top it means the last value.
        self.tops |= {top: f"{top}:last" for top in test.shapes if f"{top}:last" in self.tops}
        last = [layer for layer in test.layers if not isinstance(layer, Score)][-1]
        is_imported = isinstance(last, ImportedModel)  # whose outputs all count
        self.default = tuple(test.graph.losses or self.losses or last.tops[: None if is_imported else 1])
        self.heads = Heads(train, test, self.losses, self.default, last)

    def predict(self, x: Any, top: str | None, sizes: Any = None, tile: Any = None, overlap: Any = OVERLAP) -> Any:
        names = self.default if top is None else self.names(top)
        results = self._quickly(x, names, sizes, tile, overlap) or joined(*self._pieces(x, names, sizes, tile, overlap))
        return results if len(names) > 1 else results[names[0]]

    @enough_memory()
    def sample(self, x: Any, top: str | None, sizes: Any, tile: Any, overlap: Any, samples: Any, seed: Any) -> Any:
        """As `predict`, with an axis of draws in front."""
        names, samples, seed = self.names(top), whole(None, "samples", samples), whole(None, "seed", seed, -np.inf)
        step = self._plans_of(names, sampling=True).of(self._test.inner_blobs(x)).step
        if not any(isinstance(blob.primitive, Uniform) for blob in step.blobs()):
            warnings.warn(
                'All the samples are the same: no dropout or noise leads to the result, unless it has phase="train".',
                stacklevel=5,
            )
        weights = self._parameters.snapshot()

        def drawn(number: int) -> Piece:
            draw = Draw(hashing.key_of(seed, number) >> 2)  # leaves room for the blocks of rows, which count on from it
            found = joined(*self._pieces(x, names, sizes, tile, overlap, draw=draw, weights=weights))
            return np.array([number]), {name: [y] if isinstance(y, list) else y[None] for name, y in found.items()}

        results = joined(samples, map(drawn, range(samples)))
        return results if len(names) > 1 else results[names[0]]

    def classify(self, x: Any, top: str | None, sizes: Any = None, tile: Any = None, overlap: Any = OVERLAP) -> Any:
        names = self.heads.named(None if top is None else self.names(top)[0])
        if results := self._quickly(x, names, sizes, tile, overlap):
            results = self.heads.classes(results, np.arange(len(x)), self._test.patch is not None)
        else:  # the scores of all rows may be far larger than their classes
            results = joined(*self._pieces(x, names, sizes, tile, overlap, self.heads.classes))
        return self.heads.answer(results, top)

    def in_chunks(
        self, x: Any, top: str | None = None, tile: Any = None, overlap: Any = OVERLAP, scores: bool = True
    ) -> tuple[int, Iterator[tuple[np.ndarray, Results, Results]]]:
        """The number of rows; and for some of them at a time, their places, predictions and a classifier's classes.

        Without `scores`, a classifier gives its classes alone.
        """
        heads = self.heads.default if top is None else ()
        names = self.names(top) if scores or not heads else heads

        def finish(found: Results, places: np.ndarray, tiled: bool) -> Results:
            classes = self.heads.classes({name: y for name, y in found.items() if name in heads}, places, tiled)
            return (found if scores or not heads else {}) | {("class", name): y for name, y in classes.items()}

        rows, pieces = self._pieces(x, names, None, tile, overlap, finish)
        return rows, (
            (places, {name: each[name] for name in names if name in each}, {k: each["class", k] for k in heads})
            for places, each in pieces
        )

    def tiles(
        self, names: Names, tiling: Tiling, shapes: Shapes, weights: Weights, draw: Draw | None = None, **options: bool
    ) -> Tiles:
        """For the blobs `names`, from those of `shapes` that they need."""
        plans = self._plans_of(names, draw is not None)
        feeds = plans.inputs(shapes)
        tiling = replace(tiling, axes={top: axes for top, axes in tiling.axes.items() if top in feeds} or tiling.axes)
        needed = {top: shape for top, shape in shapes.items() if top in feeds or top in tiling.axes}
        return Tiles(plans, partial(self._probe, names), tiling, needed, weights, draw, **options)

    def files_of(self, x: Any, top: str | None = None) -> list[Path]:
        """Those that `predict(x, top)` reads."""
        return as_dataset(x, self._inputs(x, self.names(top)), self._test.all_readings).files

    def wired(self, top: str | None, shapes: Mapping[str, Shape]) -> tuple[Graph, Step]:
        """What `predict` computes on rows of these shapes, however large."""
        return self._wired(self.names(top), self._test.changes(shapes), will_run=False)

    def names(self, top: str | None) -> Names:
        if top is None:
            return self.default
        require(None, "top", top, isinstance(top, str), "the name of one blob or loss")
        if top not in self.tops:
            raise ConfigError(f"top={top!r} is no blob or loss of the test phase. {did_you_mean(top, self.tops)}")
        return (top,)

    def _quickly(self, x: Any, names: Names, sizes: Any, tile: Any, overlap: Any) -> Results | None:
        """For a plain array like one that has gone the long way before."""
        is_plain = type(x) is np.ndarray and sizes is None and tile is None and overlap is OVERLAP and x.ndim
        return shortcut.run(x) if is_plain and (shortcut := self._shortcuts.get((names, x.shape[1:]))) else None

    def _inputs(self, x: Any, names: Names) -> list[str]:
        """A constant result still needs the number of rows."""
        return self._plans_of(names).inputs(x) or list(self._test.shapes)[:1]

    def _pieces(
        self,
        x: Any,
        names: Names,
        sizes: Any,
        tile: Any,
        overlap: Any,
        finish: Finish = lambda found, places, tiled: found,
        draw: Draw | None = None,
        weights: Weights | None = None,
    ) -> tuple[int, Iterator[Piece]]:
        """The number of rows, and what `finish` makes of their predictions, for some rows at a time."""
        inputs, plans, test = self._inputs(x, names), self._plans_of(names, draw is not None), self._test
        given: dict[str, Any] = {top: x.get(top) if isinstance(x, Mapping) else x for top in inputs}
        if all(map(_is_empty, given.values())):
            outputs = plans.of({top: np.shape(each)[1:] or test.row_shape(top) for top, each in given.items()})
            empty = {name: np.zeros(with_rows(y.shape, 0), np.float32) for name, y in outputs.step.outputs.items()}
            is_tiled = tile is not False and bool(tile is not None or test.patch)
            return 0, iter([(np.arange(0), finish(empty, np.arange(0), is_tiled))])
        dataset = as_dataset(x, inputs, test.all_readings, sizes=sizes)
        tiling = Tiling.of(tile, overlap, test, dataset.shapes)
        weights = self._parameters.snapshot() if weights is None else weights
        if tiling and tiling.cuts(dataset.shapes):
            return len(dataset), self._tiled(dataset, names, tiling, finish, weights, draw)
        chunks = Pass(plans, dataset, weights)
        is_plain = type(x) is np.ndarray and tile is None and draw is None and bool(plans.inputs(x))
        if is_plain and not (chunks.plan.labels or chunks.varies or chunks.sizes):
            make = partial(Shortcut, chunks.plan, inputs[0], self._parameters)
            self._shortcuts.get_or_make((names, x.shape[1:]), make)
        pieces = _results(chunks, weights, len(dataset) == 1, draw)
        return len(dataset), ((places, finish(found, places, tiling is not None)) for places, found in pieces)

    def _tiled(
        self, dataset: Dataset, names: Names, tiling: Tiling, finish: Finish, weights: Weights, draw: Draw | None
    ) -> Iterator[Piece]:
        """Scores are blended before they become probabilities, as in `evaluate`."""
        losses = {name: loss for name in names if (loss := self._class_loss(name))}
        sources = {name: losses[name].bottoms[0] if name in losses else name for name in names}
        tiles = self.tiles(tuple(dict.fromkeys(sources.values())), tiling, dataset.shapes, weights, draw)
        dataset = self._test.prepared(dataset, tiles.plan.graph, tiles.plan.labels, predicting=True, tiled=True)
        varies = ragged.varies(dataset.shapes)

        def finished(rows: Chunk, source: str, y: np.ndarray) -> Results:
            found = {k: _probabilities(losses[k], y) if k in losses else y for k in names if sources[k] == source}
            for name, each in found.items():
                if has_nan(each):
                    row = first_nan_row(each)
                    raise DataError(f"{rows.where(row)} is finite, but {name!r} is NaN: {source!r} holds infinity.")
            return finish(found, rows.places, True)

        for rows in whole_rows(weights.shifted(dataset, tiles.plan.centres), self._test.seed):
            results = tiles.run(rows, partial(finished, rows))
            yield rows.places, {key: list(y) if varies and key in tiles.spatial else y for key, y in results.items()}

    def _class_loss(self, name: str) -> ClassLoss | None:
        """The loss that predicts `name`, if it does so by a softmax or sigmoid."""
        loss = next((each for each in self.losses.values() if each.tops[0] == self.tops[name]), None)
        return loss if isinstance(loss, ClassLoss) and type(loss).predict is ClassLoss.predict else None

    def _probe(self, names: Names, shapes: Shapes) -> Shapes | None:
        def wired() -> Shapes:
            with suppress(Exception):  # the net may fit one size alone, and users' code may fail in any way
                step = self._wired(names, self._test.changes(shapes), will_run=False)[1]
                return {name: y.shape[1:] for name, y in step.outputs.items()}
            return {}

        return self._probes.get_or_make((names, frozenset(shapes.items())), wired) or None

    def _plans_of(self, names: Names, sampling: bool = False) -> Plans[Plan]:
        make = partial(Predictor._plan, weakref.proxy(self), names, sampling)  # no cycle, so a dropped net is freed
        return self._plans.get_or_make((names, sampling), lambda: Plans(self._test, make, True, sampling))

    def _plan(self, names: Names, sampling: bool, changes: Mapping[str, Shape]) -> Plan:
        graph, step = self._wired(names, changes, sampling=sampling)
        labels = {
            top: replace(each, positions=changes[top][each.soft :]) if top in changes else each
            for top, each in self.labels.items()
            if top in step.feeds()
        }
        return Plan(graph, step, labels, self._parameters, self.programs)

    def _wired(
        self, names: Names, changes: Mapping[str, Shape], will_run: bool = True, sampling: bool = False
    ) -> tuple[Graph, Step]:
        graph, tops = self._test.graph, [self.tops[name] for name in names]
        if changes or sampling or graph.conditions or not graph.blobs.keys() >= set(tops):
            only = needed_for(tops, self.layers, predicting=True)
            graph = self._test.rewired(self.layers, changes, only, will_run=will_run, sampling=sampling)
        return graph, Step({name: graph.blobs[top] for name, top in zip(names, tops, strict=True)})


@np.errstate(all="ignore")
def _probabilities(loss: ClassLoss, scores: np.ndarray) -> np.ndarray:
    """`ClassLoss.predict`, on an array."""
    if loss.one_score_each(scores.shape):
        return 1 / (1 + np.exp(-scores))
    powers = np.exp(scores - scores.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def _results(chunks: Pass[Plan], weights: Weights, alone: bool, draw: Draw | None = None) -> Iterator[Piece]:
    """The rows of one piece have one shape."""

    def is_list(name: str, y: np.ndarray) -> bool:
        largest = chunks.plan.step.outputs[name].shape
        if chunks.is_exact:
            return y.ndim > 2 or y.shape[1:] != largest[1:]
        return chunks.varies and bool(ragged.free_axes(largest))

    for plan, chunk in chunks:
        for index, results in plan.by_size(plan.run(chunk.arrays, chunk.rows, weights, alone, draw), chunk.arrays):
            plan.refuse_nan(results, chunk, index, weights)
            yield chunk.places[index], {name: list(y) if is_list(name, y) else y for name, y in results.items()}


@enough_memory()
def joined(rows: int, pieces: Iterable[Piece]) -> Results:
    results: Results = {}
    for places, piece in pieces:
        if rows == 1:  # which may be large
            results = piece
            continue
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
