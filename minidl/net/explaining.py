"""`explain`: what a row's score owes to each of its values. Rows go through a block at a time, as in `predict`."""

import operator
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import dropwhile
from math import prod
from typing import Any, NamedTuple

import numpy as np

from minidl.arguments import one_of, require, whole
from minidl.data import Chunk, as_dataset, ragged, selection
from minidl.data.ragged import Arrays
from minidl.errors import ConfigError, did_you_mean
from minidl.graph import Blob, Shape, Step, gradients, ops, ordered, primitives as p
from minidl.graph.patterns import arguments
from minidl.graph.shapes import capacities, describe
from minidl.graph.sizes import Size
from minidl.interop.imported.arithmetic import log_softmax_of
from minidl.interop.imported.parts import Parts, recording
from minidl.layers import Layer
from minidl.net.axes import Frame, convolutions, fed_blobs, first_learning, frame_of
from minidl.net.classes import classes_of
from minidl.net.core import NetCore
from minidl.net.gradients import own_node
from minidl.net.parameters import Weights
from minidl.net.plans import Pass, Plan, Plans
from minidl.net.prediction import _joined
from minidl.net.runner import Runner
from minidl.system import enough_memory
from minidl.text import brief
from minidl.wiring import Graph, needed_for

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

    found = _joined(len(run.dataset), map(gathered, run))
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
        most_rows: int | None = None,
    ) -> None:
        one_of(None, "method", method, "gradient", "integrated", "gradcam")
        require(None, "layer", layer, layer is None or method == "gradcam", 'None unless method="gradcam"')
        require(None, "layer", layer, isinstance(layer, str | None), "the name of a layer")
        self.method, self._steps = method, whole(None, "steps", steps, most=1000)
        test, predictor = core.test, core.predictor
        name, *others = predictor._names(top)
        losses = predictor._losses  # several may read the same scores, as in a segmentation
        if any(each not in losses or losses[each].bottoms[0] != losses[name].bottoms[0] for each in others):
            raise ConfigError(f"The net predicts {[name, *others]}. Say which to explain, as in top={name!r}.")
        question = _Question(weakref.proxy(core), name, method == "gradcam", layer)  # no cycle keeps a dropped net
        key: Any = name, question.is_gradcam, layer
        plans: Any = predictor._plans.get_or_make(key, lambda: Plans(test, question.plan, predicting=True))
        inputs = test.inputs(plans.of(test.inner_blobs(x)).scores.step)
        dataset, self._weights = as_dataset(x, inputs, core.readings, sizes=sizes), core.parameters.snapshot()
        self.dataset = dataset
        if most_rows and len(dataset) > most_rows:
            self.dataset = dataset.changed(selected=selection.pick(dataset.selected, np.arange(most_rows)))
        self._chunks = Pass(plans, self.dataset, self._weights)
        self.plan: _Plan = self._chunks.plan
        self.classes = question.classes(self.plan.score.shape[1])
        self._targets = None if target is None else self._indices(target, len(dataset))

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
        weights = self._weights
        for plan, chunk in self._chunks:
            run = partial(plan.run, rows=chunk.rows, weights=weights, alone=len(self.dataset) == 1)
            scores = plan.scores.run(chunk.arrays, chunk.rows, weights, len(self.dataset) == 1)
            _refuse_nan(plan.scores, scores, chunk, weights)
            chosen, offsets = self._chosen(scores["scores"], chunk.places), weights.offsets_among(plan.centres)
            chunk = replace(chunk, arrays=chunk.arrays | {_CHOSEN: chosen})
            raw = {top: chunk.arrays[top] + offsets.get(top, 0) for top in plan.explained}
            if self.method == "integrated":
                results = dict.fromkeys(raw, np.zeros(()))
                for place, share in zip(*np.polynomial.legendre.leggauss(self._steps), strict=True):
                    way = {top: (x * float(place + 1) / 2 - offsets.get(top, 0)).astype("f4") for top, x in raw.items()}
                    results = {top: results[top] + g * share / 2 for top, g in run(chunk.arrays | way).items()}
            else:
                results = run(chunk.arrays)
            _refuse_nan(plan, results, chunk, weights)
            inputs = {top: ragged.cut(x, chunk.shapes[top], chunk.arrays) for top, x in raw.items()}
            owed = {}
            for top, y in results.items():
                pairs = zip(ragged.cut(y, plan.step.outputs[top].shape[1:], chunk.arrays), inputs[top], strict=True)
                owed[top] = [self._finished(plan, *pair, chunk.arrays, row) for row, pair in enumerate(pairs)]
            yield Explained(chunk.places, inputs, owed, chosen)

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
            return _enlarged(y, plan.frame, x.shape, lambda symbol: int(feeds[symbol.name][row]))
        y = y.reshape(x.shape)
        return (y * np.nan_to_num(x)).astype(np.float32) if self.method == "integrated" else y


def _refuse_nan(runner: Runner, results: Arrays, chunk: Chunk, weights: Weights) -> None:
    for index, real in runner.by_size(results, chunk.arrays):
        runner.refuse_nan(real, chunk, index, weights)


class _Plan(Plan):
    """Its step gives, by input, the gradient or Grad-CAM's small map. `scores` gives what is explained."""

    layers: Sequence[Layer]
    score: Blob
    scores: Runner
    explained: list[str]
    frame: Frame | None


@dataclass
class _Question:
    core: NetCore
    name: str  # of a blob or loss
    is_gradcam: bool
    layer: str | None

    def classes(self, count: int) -> list[Any] | None:
        predictor = self.core.predictor
        loss = predictor._losses.get(self.name)
        label = predictor._heads._label(loss) if loss else None
        found = classes_of(label, self.core.classes) if label or self.name in predictor._default else None
        return found if found and len(found) == max(count, 2) else None

    def plan(self, changes: Mapping[str, Shape]) -> _Plan:
        core, predictor = self.core, self.core.predictor
        layers = needed_for([top := predictor._tops[self.name]], predictor._layers, predicting=True)
        with recording() as parts:
            graph = core.test.rewired(predictor._layers, changes, layers, at_top=own_node)
        score = _unsquashed(graph.blobs[top])
        score = ops.to_float(score if score.ndim > 1 else score[:, None])
        total, frame = score * Blob(p.Feed(score.shape, _CHOSEN)), None
        if self.is_gradcam:
            maps = self._maps(score, layers, graph, parts)
            (slope,), space = gradients(total, [maps]), range(2, maps.ndim)
            if slope is None or (frame := frame_of(maps, len(space), layers, graph)) is None:
                raise ConfigError(f'The maps {describe(maps.shape)} do not fit the input. Use method="integrated".')
            heat = ops.relu(ops.sum(ops.mean(slope, space, keepdims=True) * maps, 1))
            outputs = {fed_blobs(frame.blob)[frame.blob]: heat}
        else:
            feeds = {name: blob for blob, name in fed_blobs(score).items() if isinstance(blob.primitive, p.Feed)}
            inputs = [name for name in core.test.inputs(Step({"y": score})) if name not in predictor._labels]
            found = zip(inputs, gradients(total, [feeds[name] for name in inputs]), strict=True)
            outputs = {name: g for name, g in found if g is not None and name not in graph.tokens}
        if not outputs:
            raise ConfigError(
                "The score has no gradient for any input, as with tokens. Explain a blob after them, such as an "
                "embedding: net.explain({name: net.predict(x, top=name)})."
            )
        scores = Step({"scores": score})
        labels = {name: each for name, each in predictor._labels.items() if name in scores.feeds()}
        plan = _Plan(graph, Step(outputs), labels, core.parameters, predictor._programs)
        plan.scores = Runner(scores, core.parameters.compile, predictor._programs)
        plan.centres = [name for name in plan.scores.variables if name in core.parameters.centres]
        plan.chunk_rows = min(plan.chunk_rows, plan.scores.chunk_rows)
        plan.layers, plan.score, plan.explained, plan.frame = layers, score, list(outputs), frame
        return plan

    def _maps(self, score: Blob, layers: Sequence[Layer], graph: Graph, parts: Parts) -> Blob:
        """The blob of the layer that is asked for, or else the last with spatial axes."""
        used = set(ordered([score]))
        windows = [*convolutions(score), *(blob for blob in used if isinstance(blob.primitive, p.Pool))]
        grids = {blob.shape[2:] for blob in windows}  # in an imported model, other tensors may have any order of axes
        spatial: dict[str, Blob] = {}
        named = None
        for layer in dropwhile(partial(operator.is_not, first_learning(layers, graph)), layers):
            inside = [(part, part.blob) for part in parts.get(layer.name, ()) if part.blob is not None]
            offered = [(each.name, x, each.is_named(self.layer or "")) for each, x in inside if x.shape[2:] in grids]
            if not inside:
                offered = [(top, graph.blobs[top], self.layer in (top, layer.name)) for top in layer.tops[::-1]]
            for name, blob, is_named in offered:
                if blob in used and prod(blob.shape[2:]) != 1:
                    spatial[name] = last = blob
                    named = blob if is_named else named
        if not spatial:
            raise ConfigError(
                'Grad-CAM needs a layer with spatial axes, and the net has none. Use method="integrated".'
            )
        if self.layer is not None and named is None:
            hint = did_you_mean(self.layer, spatial)
            raise ConfigError(f"layer={self.layer!r} is no layer with spatial axes that the score depends on. {hint}")
        return last if named is None else named


def _unsquashed(y: Blob) -> Blob:
    """Without the softmax or sigmoid that it ends in, be that a loss's, a neuron or part of an imported model."""
    squashes: Any = [
        partial(function, axis=axis) for function in (ops.softmax, log_softmax_of) for axis in range(1, y.ndim)
    ]
    for function in [ops.sigmoid, *squashes] if y.dtype == "float32" else ():
        if found := arguments(y, function, y.shape, is_simplified=False):
            return _unsquashed(found[0])
    if isinstance(y.primitive, p.View) or (isinstance(y.primitive, p.Override) and y.inputs[:1] == y.inputs[1:]):
        inner = _unsquashed(y.inputs[0])
        return y if inner is y.inputs[0] else Blob(y.primitive, *[inner] * len(y.inputs))
    return y


def _enlarged(heat: np.ndarray, frame: Frame, shape: Shape, value_of: Any) -> np.ndarray:
    """One row's map, interpolated linearly onto the input's positions, and 0 on those that the net cuts off."""

    def number(size: Any) -> int:
        return size.evaluate(value_of) if isinstance(size, Size) else size

    sizes = [number(size) for size in frame.blob.shape]
    heat = heat.mean(tuple(at for at, axis in enumerate(frame.axes) if axis is None))
    own = {axis: crops for axis, crops in zip(frame.axes, frame.crops, strict=True) if axis is not None}
    for at, (axis, crops) in enumerate(own.items()):
        places, count = (np.arange(sizes[axis]) + 0.5) / sizes[axis], heat.shape[at]  # as shares of the size
        for start, kept, size in (map(number, crop) for crop in reversed(crops)):
            places = (places * size - start) / kept
        source = np.clip(places * count - 0.5, 0, count - 1)
        low, lines = source.astype(int), np.moveaxis(heat, at, -1)
        lines = lines[..., low] + (lines[..., np.ceil(source).astype(int)] - lines[..., low]) * (source - low).astype(
            "f4"
        )
        heat = np.moveaxis(lines * ((places > 0) & (places < 1)), -1, at)
    heat = heat.transpose(np.argsort(list(own)))
    heat = heat.reshape([size if axis in frame.axes else 1 for axis, size in enumerate(sizes)][1:])
    if not isinstance(frame.blob.primitive, p.Feed):
        if prod(sizes[1:]) != prod(shape):
            raise ConfigError('The input changes its axes before the first layer that learns. Use method="integrated".')
        heat = np.tile(heat, np.floor_divide(sizes[1:], heat.shape))
    return heat.reshape(shape) if heat.size == prod(shape) else heat
