"""Calls each layer's `forward`, and gathers what they make."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import NamedTuple

from minidl.data import Labels
from minidl.errors import BackendError, ConfigError, MinidlError, ShapeError, WiringError
from minidl.graph import ROWS, Blob, Origin, Shape, made_by, ops
from minidl.graph.primitives import Feed, describe, row_size
from minidl.layers.base import ChannelAxis, Layer
from minidl.layers.data import DataLayer
from minidl.layers.scope import Ledger, Parameter, Scope
from minidl.layers.scores import Loss, Metric, Score

MOST_RAW_LAYERS = 100  # that a search for the channel axis looks ahead
MOST_ROW_VALUES = 2**31


class Scoring(NamedTuple):
    """A loss or metric, with the blobs whose values it tallies."""

    layer: Score
    terms: tuple[Blob, ...]


@dataclass
class Graph(Ledger):
    """One phase of a net. Its feeds are named after the data layer's tops, and its variables after the parameters."""

    blobs: dict[str, Blob] = field(default_factory=dict)
    losses: dict[str, Blob] = field(default_factory=dict)  # each times its weight
    scores: dict[str, Scoring] = field(default_factory=dict)
    details: list[Scoring] = field(default_factory=list)  # what the report shows besides the scores
    labels: dict[str, Labels] = field(default_factory=dict)  # what the layers expect of the data's tops
    label_sources: dict[str, str] = field(default_factory=dict)  # for a blob, the top of the data that it rearranges
    frozen: Collection[str] = ()
    loss: Blob | None = None

    @property
    def learnt(self) -> list[Parameter]:
        """The parameters for the solver to update. Freezing one of the layers that share a parameter freezes it."""
        learnt = (each for each in self.parameters.values() if each.kind == "learnt")
        return [each for each in learnt if not any(layer in self.frozen for layer in each.layers)]


def wire(
    layers: Sequence[Layer],
    shapes: Mapping[str, Shape],
    seed: int = 0,
    *,
    training: bool = False,
    frozen: Collection[str] = (),
    batch_size: int | None = None,
    only: Sequence[Layer] | None = None,
    at_top: Callable[[str, Blob], Blob] | None = None,
    parameters: Mapping[str, Parameter] | None = None,
) -> Graph:
    """The graph of arranged `layers`, given the shape of one row of each of the data's tops.

    With `only`, it has just those layers and is for predicting: losses do not read their targets.
    `at_top(name, blob)` may replace a top. `parameters` has those of the layers left out, which others may be tied to.
    """
    wiring = _Wiring(layers, Graph(seed, batch_size, frozen=frozen, outside=parameters or {}), training, only is not None)
    wiring.at_top = at_top or wiring.at_top
    for layer in layers if only is None else only:
        with made_by(Origin(layer.name)), _blaming(layer, wiring.graph.blobs):
            if isinstance(layer, DataLayer):
                wiring.add_data(layer, shapes)
            else:
                wiring.add(layer)
    if wiring.graph.losses:
        wiring.graph.loss = reduce(Blob.__add__, wiring.graph.losses.values())
    return wiring.graph


@contextmanager
def _blaming(layer: Layer, blobs: Mapping[str, Blob]) -> Iterator[None]:
    try:
        yield
    except MinidlError as error:
        inputs = " and ".join(f"{name!r} {describe(blobs[name].shape)}" for name in layer.bottoms if name in blobs)
        error.args = (f"{layer}, reading {inputs}: {error}" if inputs else f"{layer}: {error}",)
        raise


class _Wiring:
    def __init__(self, layers: Sequence[Layer], graph: Graph, training: bool, predicting: bool) -> None:
        self.graph, self.training, self.predicting = graph, training, predicting
        self.at_top: Callable[[str, Blob], Blob] = lambda name, blob: blob
        self.raw: set[str] = set()  # the blobs whose channel axis nothing has fixed yet
        self.predictions: dict[tuple[str, ...], Blob] = {}  # by the bottoms of their loss
        self.readers: dict[str, list[Layer]] = defaultdict(list)
        self.channel_axes: dict[tuple[str, Shape], ChannelAxis] = {}
        for layer in layers:
            for bottom in layer.bottoms:
                self.readers[bottom].append(layer)

    def add_data(self, layer: DataLayer, shapes: Mapping[str, Shape]) -> None:
        for top in layer.tops:
            (self.graph.blobs[top],) = _blobs(Blob(Feed((ROWS, *shapes[top]), top)))
            self.graph.label_sources[top] = top
            self.raw.add(top)

    def add(self, layer: Layer) -> None:
        graph, scope = self.graph, self._scope(layer)
        if isinstance(layer, Score):
            tops = self._add_score(layer, scope)
        else:
            tops = _blobs(layer.forward(scope, *(graph.blobs[name] for name in layer.bottoms)))
        self._note_labels(layer, scope)
        if isinstance(layer, Metric):
            return
        if len(tops) != len(layer.tops):
            raise WiringError(f"it gives {len(tops)} blobs, but has tops={list(layer.tops)}. Name one top for each.")
        graph.blobs.update({name: self.at_top(name, top) for name, top in zip(layer.tops, tops, strict=True)})
        if not (scope.channels_known or layer.fixes_channels):
            self.raw.update(layer.tops)
        if layer.keeps_values:
            pairs = zip(layer.bottoms, layer.tops, strict=True)
            graph.label_sources |= {
                top: graph.label_sources[name] for name, top in pairs if name in graph.label_sources
            }

    def _scope(self, layer: Layer) -> Scope:
        return Scope(
            layer,
            self.graph,
            training=self.training,
            frozen=layer.name in self.graph.frozen,
            channels_known=not (layer.bottoms and self.raw.issuperset(layer.bottoms)),
            labels_checked=bool(layer.bottoms) and layer.bottoms[-1] in self.graph.label_sources,
            downstream=partial(self._downstream, layer),
            consulted=[self.graph.blobs[name].shape for name in layer.consults],
        )

    def _downstream(self, layer: Layer, shape: Shape, depth: int = 0) -> ChannelAxis:
        if depth > MOST_RAW_LAYERS:
            raise WiringError(
                f"over {MOST_RAW_LAYERS} layers follow before one fixes the channels. Put md.Channels first."
            )
        if (layer.name, shape) not in self.channel_axes:
            readers = (reader for top in layer.tops for reader in self.readers[top])
            axes = (
                reader.channel_axis(shape, partial(self._downstream, reader, depth=depth + 1)) for reader in readers
            )
            self.channel_axes[layer.name, shape] = next((axis for axis in axes if axis != "unknown"), "unknown")
        return self.channel_axes[layer.name, shape]

    def _add_score(self, layer: Score, scope: Scope) -> tuple[Blob, ...]:
        graph = self.graph
        tops: tuple[Blob, ...] = ()
        if not self.predicting:
            graph.scores[layer.name] = self._scoring(layer, scope)
        if isinstance(layer, Loss):
            tops = _blobs(layer.predict(scope, *(graph.blobs[name] for name in layer.bottoms[:-1] or layer.bottoms)))
            self.predictions.setdefault(tuple(layer.bottoms), tops[0])
            if not self.predicting:
                graph.losses[layer.name] = _mean(*graph.scores[layer.name].terms) * layer.weight
        if not self.predicting and (detail := layer.detail(graph.blobs[layer.bottoms[0]].shape)):
            graph.details.append(self._scoring(detail, self._scope(detail)))
        return tops

    def _scoring(self, layer: Score, scope: Scope) -> Scoring:
        bottoms = [self.graph.blobs[name] for name in layer.bottoms]
        if isinstance(layer, Metric) and layer.reads_prediction:
            bottoms[0] = self.predictions.get(tuple(layer.bottoms), bottoms[0])
        return Scoring(layer, _blobs(layer.forward(scope, *bottoms)))

    def _note_labels(self, layer: Layer, scope: Scope) -> None:
        if scope.labels is None or not scope.labels_checked:
            return
        top, wanted = self.graph.label_sources[layer.bottoms[-1]], scope.labels
        if not wanted.soft:  # the layers in between may cut or reshape the labels
            wanted = replace(wanted, positions=self.graph.blobs[top].shape[1:])
        elif top != layer.bottoms[-1]:
            return
        first = self.graph.labels.setdefault(top, wanted)
        if (first.n_classes, first.soft) != (wanted.n_classes, wanted.soft):
            raise ShapeError(
                f"it reads {top!r} as labels of {wanted.n_classes} classes, and an earlier layer reads them "
                f"{'in another form' if first.n_classes == wanted.n_classes else f'as {first.n_classes} classes'}. "
                "Check its bottoms, and the number of scores."
            )
        if first.ignore is None:
            self.graph.labels[top] = wanted
        elif wanted.ignore not in (None, first.ignore):
            raise ConfigError(f"it has ignore_label={wanted.ignore}, and an earlier layer has {first.ignore}.")


def _blobs(result: object) -> tuple[Blob, ...]:
    blobs = tuple(result) if isinstance(result, list | tuple) else (result,)
    for blob in blobs:
        if not isinstance(blob, Blob):
            raise ConfigError(f"`forward` must return blobs made with minidl.ops, not {type(blob).__name__}.")
        if not blob.has_rows:
            raise ShapeError(f"`forward` must return blobs with rows first, not the shape {blob.shape}.")
        if row_size(blob.shape) > MOST_ROW_VALUES:
            raise BackendError(
                f"each row of {describe(blob.shape)} needs {4e-9 * row_size(blob.shape):,.1f} GB, and the limit is "
                f"{MOST_ROW_VALUES:,} values. Use smaller rows or fewer filters, or pool earlier."
            )
    return blobs


def _mean(losses: Blob, weights: Blob | None = None) -> Blob:
    if weights is None:
        return ops.mean(losses)
    total = ops.sum(weights)
    return ops.sum(losses) / ops.where(total > 0, total, 1)
