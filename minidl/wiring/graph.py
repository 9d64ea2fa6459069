"""Calls each layer's `forward`, and gathers what they make."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import NamedTuple

from minidl.data import Labels
from minidl.errors import BackendError, ConfigError, MinidlError, ShapeError, WiringError
from minidl.graph import ROWS, Blob, Origin, Shape, made_by, ops, padding
from minidl.graph.primitives import Feed
from minidl.graph.shapes import describe, row_size
from minidl.graph.sizes import VariableSizeError
from minidl.layers.base import Layer
from minidl.layers.data import DataLayer
from minidl.layers.scope import Parameter, Registry, Scope
from minidl.layers.scores import Loss, Metric, Score, weighted
from minidl.text import shortened
from minidl.wiring.channels import ChannelPass
from minidl.wiring.labels import (
    Classes,
    as_stored,
    forward_encoded,
    layers_on_labels,
    merged,
    needs_encoding,
    passed_on,
)
from minidl.wiring.moves import check_targets_move

MOST_ROW_VALUES = 2**31
_ONE_SIZE = "To give all rows one size, put md.GlobalPooling(), md.Crop(size=…) or md.Resize(size=…) before that layer."


class Scoring(NamedTuple):
    """A loss or metric, with the blobs whose values it tallies."""

    layer: Score
    terms: tuple[Blob, ...]


@dataclass
class Graph(Registry):
    """One phase of a net. Its feeds are named after the data layer's tops, and its variables after the parameters."""

    blobs: dict[str, Blob] = field(default_factory=dict)
    losses: dict[str, Blob] = field(default_factory=dict)  # each times its weight
    scores: dict[str, Scoring] = field(default_factory=dict)
    details: list[Scoring] = field(default_factory=list)  # what the report shows besides the scores
    labels: dict[str, Labels] = field(default_factory=dict)  # what the layers expect of the data's tops
    label_sources: dict[str, str] = field(default_factory=dict)  # for a blob, the top of the data whose values it has
    row_weights: set[str] = field(default_factory=set)  # the data's tops that weigh a loss
    loss: Blob | None = None

    @property
    def learnt(self) -> list[Parameter]:
        """The parameters for the solver to update. Freezing one of the layers that share a parameter freezes it."""
        learnt = (each for each in self.parameters.values() if each.kind == "learnt")
        return [each for each in learnt if not any(name in self.frozen for name in (each.name, *each.layers))]


def wire(
    layers: Sequence[Layer],
    shapes: Mapping[str, Shape],
    seed: int = 0,
    *,
    training: bool = False,
    sampling: bool = False,
    frozen: Collection[str] = (),
    batch_size: int | None = None,
    classes: Classes = None,
    only: Sequence[Layer] | None = None,
    at_top: Callable[[str, Blob], Blob] | None = None,
    parameters: Mapping[str, Parameter] | None = None,
    will_run: bool = True,
) -> Graph:
    """The graph of arranged `layers`, given the shape of one row of each of the data's tops.

    With `sampling`, dropout and noise are on outside training.
    With `only`, it has just those layers and is for predicting: losses do not read their targets.
    `at_top(name, blob)` may replace a top. `parameters` has those of the layers left out, which others may be tied to.
    Shapes may hold sizes that vary. Then a layer that cannot honour them raises `VariableSizeError`.
    A graph that only goes to a file, with `will_run=False`, may have rows of any size.
    """
    channels = ChannelPass(layers, is_built=bool(parameters))

    def wired(on_labels: Mapping[str, Labels], tokens: dict[str, int]) -> "_Wiring":
        graph = Graph(seed, batch_size, frozen=frozen, tokens=tokens, outside=parameters or {})
        wiring = _Wiring(graph, channels, on_labels, training, sampling, only is not None, at_top)
        for layer in layers if only is None else only:
            with made_by(Origin(layer.name)), _blaming(layer, graph.blobs):
                if isinstance(layer, DataLayer):
                    wiring.add_data(layer, shapes)
                elif _is_idle(layer):
                    with suppress(VariableSizeError):  # the test phase can compile it for each size
                        wiring.add(layer)
                else:
                    wiring.add(layer)
                if will_run:
                    _refuse_huge_rows(graph.blobs[top].shape for top in layer.tops if top in graph.blobs)
        graph.loss = reduce(Blob.__add__, graph.losses.values()) if graph.losses else None
        return wiring

    first = wired({}, {})
    on_labels = layers_on_labels(layers, first.read_as_labels, classes) if first.graph.computed_labels else {}
    graph = (wired(on_labels, first.graph.tokens) if on_labels or first.graph.tokens else first).graph
    if training and only is None:
        check_targets_move(layers, graph.blobs, {blob for blob, _ in first.read_as_labels})
    if padding.symbols(graph.blobs.values()):
        scorings = (each for each in [*graph.scores.values(), *graph.details] if not _is_idle(each.layer))
        terms = (term for scoring in scorings for term in scoring.terms)
        try:
            graph.conditions += padding.conditions([*graph.blobs.values(), *terms, *graph.updates.values()])
        except VariableSizeError as error:
            raise VariableSizeError(f"{error} {_ONE_SIZE}") from None
    return graph


@contextmanager
def _blaming(layer: Layer, blobs: Mapping[str, Blob]) -> Iterator[None]:
    try:
        try:
            yield
        except TypeError as error:  # as from np.sqrt(size), which gives a size no chance to refuse
            if re.search(r"\bSize\b", str(error)):
                raise VariableSizeError("it needs the size of an axis as one number, and that varies.") from error
            raise
    except MinidlError as error:
        inputs = " and ".join(f"{name!r} {describe(blobs[name].shape)}" for name in layer.bottoms if name in blobs)
        fix = f" {_ONE_SIZE}" if isinstance(error, VariableSizeError) else ""
        error.args = (f"{layer}{f', reading {shortened(inputs, 300)}' if inputs else ''}: {error}{fix}",)
        raise


@dataclass
class _Wiring:
    graph: Graph
    channels: ChannelPass
    on_labels: Mapping[str, Labels]  # from `layers_on_labels`
    training: bool
    sampling: bool
    predicting: bool
    at_top: Callable[[str, Blob], Blob] | None
    read_as_labels: list[tuple[str, Labels]] = field(default_factory=list)
    _predictions: dict[tuple[str, ...], Blob] = field(default_factory=dict)  # by the bottoms of their loss
    _named: set[Blob] = field(default_factory=set)

    def add_data(self, layer: DataLayer, shapes: Mapping[str, Shape]) -> None:
        for top in layer.tops:
            feed = Feed((ROWS, *shapes[top]), top, dtype="int32" if top in self.graph.tokens else "float32")
            self._bind(top, ops.to_float(Blob(feed)))
            self.graph.label_sources[top] = top

    def add(self, layer: Layer) -> None:
        scope, sources = self._scope(layer), self.graph.label_sources
        tops = self._add_score(layer, scope) if isinstance(layer, Score) else self._forward(layer, scope)
        if scope.labels is not None:
            self._note_labels(layer, scope.labels)
        if isinstance(layer, Metric):
            return
        if len(tops) != len(layer.tops):
            raise WiringError(f"it gives {len(tops)} blobs, but has tops={list(layer.tops)}. Name one top for each.")
        for name, top in zip(layer.tops, tops, strict=True):
            self._bind(name, self.at_top(name, top) if self.at_top else top)
        if layer.name in self.on_labels or not needs_encoding(layer):
            sources |= {top: sources[bottom] for bottom, top in passed_on(layer, sources)}

    def _bind(self, name: str, blob: Blob) -> None:
        """A second name for a blob gets a node of its own, since its gradient comes from its own readers alone."""
        self.graph.blobs[name] = own_node(blob) if blob in self._named else blob
        self._named.add(self.graph.blobs[name])

    def _scope(self, layer: Layer) -> Scope:
        blobs, sources = self.graph.blobs, self.graph.label_sources
        return Scope(
            layer,
            self.graph,
            training=self.training,
            sampling=self.sampling,
            frozen=layer.name in self.graph.frozen,
            channel_axis=partial(self.channels.axis, layer),
            labels_checked=bool(layer.bottoms) and layer.bottoms[-1] in sources,
            sources={blobs[name]: sources[name] for name in layer.bottoms if name in sources},
            consulted=[] if isinstance(layer, Loss) else [blobs[name].shape for name in layer.consults],
        )

    def _forward(self, layer: Layer, scope: Scope) -> tuple[Blob, ...]:
        bottoms = [self.graph.blobs[name] for name in layer.bottoms]
        if bottoms and (channels := self.channels.inserted(layer, bottoms[0].shape)):
            bottoms[0] = channels.forward(scope, bottoms[0])
        if layer.name in self.on_labels:
            return _blobs(forward_encoded(layer, scope, bottoms, self.on_labels[layer.name]))
        return _blobs(layer.forward(scope, *bottoms))

    def _add_score(self, layer: Score, scope: Scope) -> tuple[Blob, ...]:
        graph = self.graph
        tops: tuple[Blob, ...] = ()
        if not self.predicting:
            graph.scores[layer.name] = self._scoring(layer, scope)
        if isinstance(layer, Loss):
            tops = _blobs(layer.predict(scope, *(graph.blobs[name] for name in layer.bottoms[:-1] or layer.bottoms)))
            self._predictions.setdefault(tuple(layer.bottoms), tops[0])
            if not self.predicting:
                graph.losses[layer.name] = _mean(*graph.scores[layer.name].terms) * layer.weight
        if not self.predicting and (detail := layer.detail(graph.blobs[layer.bottoms[0]].shape)):
            graph.details.append(self._scoring(detail, self._scope(detail)))
        return tops

    def _scoring(self, layer: Score, scope: Scope) -> Scoring:
        bottoms = [self.graph.blobs[name] for name in layer.bottoms]
        if isinstance(layer, Metric) and layer.reads_prediction:
            bottoms[0] = self._predictions.get(tuple(layer.bottoms), bottoms[0])
        terms = _blobs(layer.forward(scope, *bottoms))
        if isinstance(layer, Loss) and layer.row_weights:
            if (type(layer).tally, type(layer).result) != (Loss.tally, Loss.result):
                raise ConfigError(
                    "row weights make its score a weighted mean, so it cannot have its own tally or result."
                )
            terms = weighted(scope, terms, self.graph.blobs[layer.row_weights])
            if top := self.graph.label_sources.get(layer.row_weights):
                self.graph.row_weights.add(top)
        return Scoring(layer, terms)

    def _note_labels(self, layer: Layer, wanted: Labels) -> None:
        graph, blob = self.graph, layer.bottoms[-1]
        self.read_as_labels.append((blob, wanted))
        if (top := graph.label_sources.get(blob)) is None:
            graph.computed_labels |= {} if wanted.soft else {layer.name: wanted.n_classes}
        elif top in graph.tokens and wanted.ignore is not None:
            raise ConfigError(f"ignore_label would also change the tokens in {top!r}. Give the labels their own top.")
        elif stored := as_stored(wanted, graph.blobs[top].shape, is_direct=top == blob):
            graph.labels[top] = merged(graph.labels.get(top, stored), stored, top)


def own_node(blob: Blob) -> Blob:
    """The same values, in a node that no later layer can look through, and that no other name shares."""
    return ops.with_gradient(blob, [blob], lambda gradient: [gradient])


def _is_idle(layer: Layer) -> bool:
    return isinstance(layer, Metric) and layer.is_idle


def _blobs(result: object) -> tuple[Blob, ...]:
    blobs = tuple(result) if isinstance(result, list | tuple) else (result,)
    for blob in blobs:
        if not isinstance(blob, Blob):
            raise ConfigError(f"`forward` must return blobs made with minidl.ops, not {type(blob).__name__}.")
        if not blob.has_rows:
            raise ShapeError(f"`forward` must return blobs with rows first, not the shape {blob.shape}.")
    return blobs


def _refuse_huge_rows(shapes: Iterable[Shape]) -> None:
    for shape in shapes:
        if row_size(shape) > MOST_ROW_VALUES:
            raise BackendError(
                f"each row of {describe(shape)} needs {4e-9 * row_size(shape):,.1f} GB, and the limit is "
                f"{MOST_ROW_VALUES:,} values. Use smaller rows or fewer filters, or pool earlier."
            )


def _mean(losses: Blob, weights: Blob | None = None) -> Blob:
    if weights is None:
        return ops.mean(losses)
    total = ops.sum(weights)
    return ops.sum(losses) / ops.where(total > 0, total, 1)
