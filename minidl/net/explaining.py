"""`explain`: what a row's score owes to each of its values. Rows go through a block at a time, as in `predict`."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from minidl.arguments import one_of, require, whole
from minidl.data import Chunk, as_dataset, ragged, selection
from minidl.data.ragged import Arrays
from minidl.errors import ConfigError
from minidl.graph import Blob, Shape, Step, gradients, ops, primitives as p
from minidl.graph.shapes import capacities
from minidl.interop.imported.arithmetic import log_softmax_of
from minidl.interop.imported.parts import recording
from minidl.net.axes import Frame, fed_blobs
from minidl.net.classes import classes_of
from minidl.net.core import NetCore
from minidl.net.gradcam import enlarged, heat_map
from minidl.net.parameters import Weights
from minidl.net.plans import Pass, Plan, Plans
from minidl.net.prediction import joined
from minidl.net.runner import Runner
from minidl.net.tiling.tiles import Tiles, Tiling, whole_rows
from minidl.system import enough_memory
from minidl.text import brief
from minidl.wiring import needed_for, own_node
from minidl.wiring.implied import unsquashed

_CHOSEN = "explain:chosen"  # a feed in the shape of the scores: what each counts in the sum that is explained


class Explained(NamedTuple):
    """Some rows, each as an array of its own, by input."""

    places: np.ndarray
    inputs: dict[str, list[np.ndarray]]
    owed: dict[str, list[np.ndarray]]
    chosen: np.ndarray  # the weight of each score


@enough_memory()
def explain(core: NetCore, run: "Explanation", x: Any) -> Any:
    def gathered(piece: Explained) -> tuple[np.ndarray, dict[str, Any]]:
        varies = {name: ragged.free_axes(run.dataset.shapes[name]) for name in piece.owed}
        return piece.places, {name: rows if varies[name] else np.stack(rows) for name, rows in piece.owed.items()}

    found = joined(len(run.dataset), map(gathered, run))
    for name, owed in found.items():
        found[name] = _as_given(owed, x[name] if isinstance(x, Mapping) else x, core.columns.get(name, ()))
    return found if len(found) > 1 else next(iter(found.values()))


def _as_given(owed: Any, given: Any, names: Sequence[str]) -> Any:
    """The net takes a data frame's columns by name. The result has them as the frame does, with 0 for those unused."""
    theirs = {str(name): at for at, name in enumerate(getattr(given, "columns", ()))}
    if not names or not theirs.keys() >= set(names):
        return owed
    placed = np.zeros((len(owed), len(given.columns)), owed.dtype)
    placed[:, [theirs[name] for name in names]] = owed.reshape(len(owed), -1)
    return placed


class Explanation:
    """One call of `explain`, on the first `most_rows` rows or on all."""

    def __init__(
        self,
        core: NetCore,
        x: Any,
        method: str,
        target: Any,
        layer: str | None,
        top: str | None,
        sizes: Any,
        steps: int,
        tile: Any,
        overlap: Any,
        most_rows: int | None = None,
    ) -> None:
        one_of(None, "method", method, "gradient", "integrated", "gradcam")
        require(None, "layer", layer, layer is None or method == "gradcam", 'None unless method="gradcam"')
        require(None, "layer", layer, isinstance(layer, str | None), "the name of a layer")
        self.method, self._steps = method, whole(None, "steps", steps, most=1000)
        test, predictor = core.test, core.predictor
        name, *others = predictor.names(top)
        losses = predictor.losses  # several may read the same scores, as in a segmentation
        if any(each not in losses or losses[each].bottoms[0] != losses[name].bottoms[0] for each in others):
            raise ConfigError(f"The net predicts {[name, *others]}. Say which to explain, as in top={name!r}.")
        question = name, method == "gradcam", layer
        make = partial(_Plan, weakref.proxy(core), *question)  # no cycle keeps a dropped net
        plans: Plans[_Plan] = core.explanation_plans.get_or_make(question, lambda: Plans(test, make, predicting=True))
        inputs = test.inputs(plans.of(test.inner_blobs(x)).scores.step)
        dataset, weights = as_dataset(x, inputs, core.readings, sizes=sizes), core.parameters.snapshot()
        rows = len(dataset)
        if most_rows and rows > most_rows:
            dataset = dataset.changed(selected=selection.pick(dataset.selected, np.arange(most_rows)))
        self.dataset, self._weights = dataset, weights
        if (tiling := Tiling.of(tile, overlap, test, dataset.shapes)) and tiling.cuts(dataset.shapes):
            tiles = predictor.tiles((name,), tiling, dataset.shapes, weights)
            self.plan = plans.of(tiles.tile_shapes)
            dataset = test.prepared(dataset, self.plan.graph, self.plan.labels, predicting=True, tiled=True)
            chunks = whole_rows(weights.shifted(dataset, self.plan.centres), test.seed)
            self._pieces: Iterator[Explained] = map(partial(self._in_tiles, plans, tiles, name), chunks)
        else:
            passed = Pass(plans, dataset, weights)
            self.plan, self._pieces = passed.plan, starmap(self._whole, passed)
        self.classes = _classes(core, name, self.plan.score.shape[1])
        self._targets = None if target is None else self._indices(target, rows)

    def _indices(self, target: Any, rows: int) -> np.ndarray:
        given, count = np.asarray(target), capacities(self.plan.score.shape)[1]
        require(
            None, "target", target, given.shape in ((), (rows,)), f"one class or output, or one for each of {rows} rows"
        )
        index = {value: at for at, value in enumerate(self.classes or range(count))}
        if self.classes and isinstance(self.classes[0], str):
            index |= {at: at + (count == 1) for at in range(count)}
        for value in (each for each in set(given.ravel().tolist()) if each not in index):
            known = f"one of {brief(self.classes)}" if self.classes else f"a number from 0 to {count - 1}"
            lone = " The net has one score, which speaks for yes: leave out target." * (count == 1)
            raise ConfigError(f"target={brief(value)} is no class or output. It must be {known}.{lone}")
        return np.broadcast_to([index[each] for each in given.ravel().tolist()], rows)

    def __iter__(self) -> Iterator[Explained]:
        return self._pieces

    def _whole(self, plan: "_Plan", chunk: Chunk) -> Explained:
        chosen = self._chosen(self._scores(plan, chunk), chunk.places)
        return Explained(chunk.places, self._inputs(plan, chunk), self._owed(plan, chunk, chosen), chosen)

    def _in_tiles(self, plans: "Plans[_Plan]", tiles: Tiles, name: str, rows: Chunk) -> Explained:
        """The blended score is a weighted sum of the tiles' scores, and so is what it owes."""
        scores = np.zeros((rows.rows, *(tiles.result_shapes(rows.shapes)[name] or (1,))), np.float32)
        for tile in tiles.each(rows, name):
            scores[:, *tile.result] += tile.share * self._scores(plans.of(tile.rows.shapes), tile.rows)
        chosen, owed = self._chosen(scores, rows.places), {}
        for tile in tiles.each(rows, name):
            counted = chosen[:, *tile.result] * tile.share
            for top, y in self._owed(plans.of(tile.rows.shapes), tile.rows, counted).items():
                if top not in owed:  # Grad-CAM has fewer channels than the input
                    sizes = zip(tile.boxes[top], rows.shapes[top], y[0].shape, strict=True)
                    owed[top] = np.zeros((rows.rows, *(own if box.stop is None else n for box, n, own in sizes)), "f4")
                owed[top][:, *tile.boxes[top]] += y
        return Explained(rows.places, self._inputs(self.plan, rows), {top: list(y) for top, y in owed.items()}, chosen)

    def _scores(self, plan: "_Plan", chunk: Chunk) -> np.ndarray:
        found = plan.scores.run(chunk.arrays, chunk.rows, self._weights, len(self.dataset) == 1)
        _refuse_nan(plan.scores, found, chunk, self._weights)
        return found["scores"]

    def _inputs(self, plan: "_Plan", chunk: Chunk) -> dict[str, list[np.ndarray]]:
        offsets = self._weights.offsets_among(plan.centres)
        raw = {top: chunk.arrays[top] + offsets.get(top, 0) for top in plan.explained}
        return {top: ragged.cut(x, chunk.shapes[top], chunk.arrays) for top, x in raw.items()}

    def _owed(self, plan: "_Plan", chunk: Chunk, chosen: np.ndarray) -> dict[str, list[np.ndarray]]:
        run = partial(plan.run, rows=chunk.rows, weights=self._weights, alone=len(self.dataset) == 1)
        chunk = replace(chunk, arrays=chunk.arrays | {_CHOSEN: chosen})
        if self.method == "integrated":
            offsets = dict.fromkeys(plan.explained, 0) | self._weights.offsets_among(plan.centres)
            results = dict.fromkeys(plan.explained, np.zeros(()))
            for place, share in zip(*np.polynomial.legendre.leggauss(self._steps), strict=True):
                way = {top: (chunk.arrays[top] + offsets[top]) * float(place + 1) / 2 - offsets[top] for top in results}
                found = run(chunk.arrays | {top: x.astype(np.float32) for top, x in way.items()})
                results = {top: results[top] + g * share / 2 for top, g in found.items()}
        else:
            results = run(chunk.arrays)
        _refuse_nan(plan, results, chunk, self._weights)
        owed = {}
        for top, inputs in self._inputs(plan, chunk).items():
            pairs = zip(ragged.cut(results[top], plan.step.outputs[top].shape[1:], chunk.arrays), inputs, strict=True)
            owed[top] = [self._finished(plan, *pair, chunk.arrays, row) for row, pair in enumerate(pairs)]
        return owed

    def _chosen(self, scores: np.ndarray, places: np.ndarray) -> np.ndarray:
        """By default, each position counts with the class that is predicted there."""
        count, more_axes = scores.shape[1], [1] * (scores.ndim - 2)
        index = (
            scores.argmax(1, keepdims=True)
            if self._targets is None
            else self._targets[places].reshape(-1, 1, *more_axes)
        )
        if count == 1 and self.classes and self._targets is not None:  # a lone score speaks against the first class
            return np.full(scores.shape, 2 * index - 1, np.float32)
        return np.full(scores.shape, index == np.arange(count).reshape(-1, *more_axes), np.float32)

    def _finished(self, plan: "_Plan", y: np.ndarray, x: np.ndarray, feeds: Arrays, row: int) -> np.ndarray:
        if plan.frame is not None:
            return enlarged(y, plan.frame, x.shape, lambda symbol: int(feeds[symbol.name][row]))
        y = y.reshape(x.shape)
        return (y * np.nan_to_num(x)).astype(np.float32) if self.method == "integrated" else y


def _refuse_nan(runner: Runner, results: Arrays, chunk: Chunk, weights: Weights) -> None:
    for index, real in runner.by_size(results, chunk.arrays):
        runner.refuse_nan(real, chunk, index, weights)


def _classes(core: NetCore, name: str, count: int) -> list[Any] | None:
    """Those that the `count` scores of a blob or loss stand for."""
    loss = core.predictor.losses.get(name)
    label = core.predictor.heads.label(loss) if loss else None
    found = classes_of(label, core.classes) if label or name in core.predictor.default else None
    return found if found and len(found) == max(count, 2) else None


class _Plan(Plan):
    """For a blob or loss. Its step gives, by input, the gradient or Grad-CAM's small map. `scores` runs `score`."""

    def __init__(
        self, core: NetCore, name: str, is_gradcam: bool, layer: str | None, changes: Mapping[str, Shape]
    ) -> None:
        predictor = core.predictor
        self.layers = needed_for([top := predictor.tops[name]], predictor.layers, predicting=True)
        with recording() as parts:
            graph = core.test.rewired(predictor.layers, changes, self.layers, at_top=own_node)
        score = unsquashed(graph.blobs[top], ops.softmax, log_softmax_of)
        self.score = score = ops.to_float(score if score.ndim > 1 else score[:, None])
        total, scores = score * Blob(p.Feed(score.shape, _CHOSEN)), Step({"scores": score})
        self.frame: Frame | None = None
        if is_gradcam:
            heat, self.frame = heat_map(total, layer, self.layers, graph, parts)
            outputs = {fed_blobs(self.frame.blob)[self.frame.blob]: heat}
        else:
            feeds = {name: blob for blob, name in fed_blobs(score).items() if isinstance(blob.primitive, p.Feed)}
            inputs = [name for name in core.test.inputs(scores) if name not in predictor.labels]
            found = zip(inputs, gradients(total, [feeds[name] for name in inputs]), strict=True)
            outputs = {name: g for name, g in found if g is not None and name not in graph.tokens}
        if not outputs:
            raise ConfigError(
                "The score has no gradient for any input, as with tokens. Explain a blob after them, such as an "
                "embedding: net.explain({name: net.predict(x, top=name)})."
            )
        labels = {name: each for name, each in predictor.labels.items() if name in scores.feeds()}
        super().__init__(graph, Step(outputs), labels, core.parameters, predictor.programs)
        self.scores, self.explained = Runner(scores, core.parameters.compile, predictor.programs), list(outputs)
        self.centres = [name for name in self.scores.variables if name in core.parameters.centres]
        self.chunk_rows = min(self.chunk_rows, self.scores.chunk_rows)
