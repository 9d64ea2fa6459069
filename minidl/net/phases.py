"""One phase of a net with its data, and the checks that need both."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from minidl.data import Dataset, Labels, Reading, selection
from minidl.errors import ConfigError, ShapeError, WiringError, did_you_mean
from minidl.graph import ROWS, Shape, gradients
from minidl.graph.primitives import describe
from minidl.layers import BinaryCrossEntropyLoss, Crop, GlobalPooling, InnerProduct, Layer, Softmax, SoftmaxLoss
from minidl.layers.data import BatchedData, DataLayer, Input
from minidl.layers.neurons import Sigmoid
from minidl.layers.saved import SavedData
from minidl.layers.scores import same_rows
from minidl.wiring import Graph, wire

Classes = list[Any] | dict[str, list[Any]] | None


class Phase:
    """`data` is None unless the phase has rows of its own. `opened` has each data layer's dataset, by layer."""

    def __init__(self, name: str, layers: list[Layer], opened: dict[int, Dataset], seed: int) -> None:
        self.name, self.layers, self.seed = name, layers, seed
        self.data: Dataset | None = None
        self.shapes: dict[str, Shape] = {}
        self.readings: dict[str, Reading] = {}  # by data layer
        sources = [layer for layer in layers if isinstance(layer, DataLayer)]
        for source in sources:
            if isinstance(source, BatchedData):
                if id(source) not in opened:
                    opened[id(source)] = source.dataset()
                self.shapes |= opened[id(source)].shapes
                if reading := opened[id(source)].reading:
                    self.readings[source.name] = reading
            elif isinstance(source, SavedData):
                self.shapes |= zip(source.tops, source.shapes, strict=True)
                if source.datasets is not None:
                    self.readings[source.name] = Reading(source.datasets, source.matlab)
            elif isinstance(source, Input):
                self.shapes[source.tops[0]] = tuple(source.shape)
        if any(id(source) in opened and source.phase in (name, None) for source in sources):
            self.data = self._joined(sources, opened)
        self.graph = self.wire()

    def _joined(self, sources: list[DataLayer], opened: dict[int, Dataset]) -> Dataset:
        """Several data layers are read as one, so that their rows stay together when shuffled."""
        datasets = [opened[id(source)] for source in sources if id(source) in opened]
        reason = "one has no rows" if len(datasets) < len(sources) else _why_apart(datasets)
        if len(sources) > 1 and reason:
            raise WiringError(
                f"The {self.name} phase has the data layers {', '.join(map(str, sources))}, whose rows would not stay "
                f'together: {reason}. Use one with several tops; or, if one is the test data, give it phase="test".'
            )
        return reduce(Dataset.joined, datasets)

    def wire(self, **options: Any) -> Graph:
        return wire(self.layers, self.shapes, self.seed, **{"training": self.name == "train", **options})

    def check_labels(self, classes: Classes) -> None:
        if self.data is not None:
            self.data = self.data.with_labels(expected_labels(self.graph, classes))
            if self.data.shapes != self.shapes:
                self.shapes = self.data.shapes
                self.graph = self.wire()

    def saved(self, source: DataLayer) -> DataLayer:
        if not isinstance(source, BatchedData):
            return source
        how = self.readings.get(source.name)
        reading = {"datasets": dict(how.datasets), "matlab": how.matlab} if how else {}
        shapes = tuple(self.shapes[top] for top in source.tops)
        return SavedData(name=source.name, tops=source.tops, phase=source.phase, shapes=shapes, **reading)  # type: ignore[arg-type]

    def rewired(
        self,
        layers: Sequence[Layer],
        given: Mapping[str, Shape],
        only: Sequence[Layer] | None = None,
        training: bool = False,
    ) -> Graph:
        """The graph for rows that may have other spatial sizes than the net was built for."""
        other = {top: shape for top, shape in given.items() if not same_rows(shape, self.shapes[top])}
        try:
            _refuse_inner_products(layers if only is None else only, set(other))
            graph = wire(layers, self.shapes | other, self.seed, only=only, training=training)
            refuse_other_parameters(self.graph, graph, "the net", "these rows")
        except ShapeError as error:
            if not other:
                raise
            raise ShapeError(" ".join([*(self._misfit(top, other[top]) for top in other), str(error)])) from None
        return graph

    def _misfit(self, top: str, given: Shape) -> str:
        built = self.shapes[top]
        message = (
            f"{top!r} was given as {describe((ROWS, *given))}, and the net was built for {describe((ROWS, *built))}."
        )
        if len(given) < len(built) and same_rows(given, built[1:]):
            return f"{message} If this is a single row, give x[None]."
        return message


def _why_apart(datasets: Sequence[Dataset]) -> str | None:
    settings: dict[str, list[Any]] = {
        "row count": [each.source_rows for each in datasets],
        "rows": [selection.describe(each.selected) for each in datasets],
        "batch_size": [each.batch_size for each in datasets],
        "shuffle": [each.shuffle for each in datasets],
        "on_bad_row": ["skip" if each.skip_bad_rows else "raise" for each in datasets],
    }
    for name, values in settings.items():
        if any(value != values[0] for value in values):
            return f"they differ in {name} ({' against '.join(map(str, values))})"
    return "one has a transform" if any(each.transform for each in datasets) else None


def _refuse_inner_products(layers: Sequence[Layer], resized: set[str]) -> None:
    for layer in layers:
        if not resized.isdisjoint(layer.bottoms) and not isinstance(layer, GlobalPooling | Crop):
            if isinstance(layer, InnerProduct):
                raise ShapeError(f"{layer} fits that size alone.")
            resized.update(layer.tops)


def refuse_other_parameters(first: Graph, second: Graph, first_name: str, second_name: str) -> None:
    for name, theirs in second.parameters.items():
        ours = first.parameters.get(name, theirs)
        if ours.shape != theirs.shape or not same_rows(ours.blob.shape, theirs.blob.shape):
            a, b = (each.shape if ours.shape != theirs.shape else each.blob.shape for each in (ours, theirs))
            raise ShapeError(
                f"The layer {theirs.layers[0]!r} needs {name!r} in the shape {a} for {first_name}, but {b} for "
                f"{second_name}. Both need rows of the same shape."
            )


def refuse_idle_layers(graph: Graph) -> None:
    learnt = [parameter for parameter in graph.learnt if parameter.lr_mult]
    if graph.loss is None:
        return
    found = gradients(graph.loss, [parameter.blob for parameter in learnt])
    if idle := dict.fromkeys(repr(each.layers[0]) for each, g in zip(learnt, found, strict=True) if g is None):
        raise WiringError(
            f"The parameters of {', '.join(idle)} reach no loss, so they would never learn. Check the bottoms of "
            f"{', '.join(map(repr, graph.losses))} and of the layers before, or remove what is not used."
        )


def doubts(train: Phase, test: Phase) -> Iterator[str]:
    """What runs without complaint, and is most likely a mistake."""
    if train.data and test.data and (shared := train.data.shared_rows(test.data)):
        yield (
            f"{shared:,} of the {len(test.data):,} test rows in {test.data.name} are training rows too, so the "
            "scores will flatter the net. Split the rows with rows=, or test on other data."
        )
    if test.data and test.data.transform and (first := next(iter(test.shapes))) in test.data.transform.changes:
        yield (
            f"The transform of the test data changes {first!r}, but predict, saved models and exports do not apply it. "
            "Prepare rows with layers such as md.Rescale, md.Standardize or md.Crop, or transform their input yourself."
        )
    if not (train.data and train.graph.losses):
        return
    unknown = (each for each in test.graph.learnt if each.lr_mult and each.name not in train.graph.parameters)
    for name in dict.fromkeys(each.layers[0] for each in unknown):
        yield f"The layer {name!r} is in the test phase only, so it never learns. Leave out phase, or give a param_key."
    makers = {top: layer for layer in train.layers for top in layer.tops}
    for loss in (layer for layer in train.layers if type(layer) in (SoftmaxLoss, BinaryCrossEntropyLoss)):
        maker, softmax = makers[loss.bottoms[0]], isinstance(loss, SoftmaxLoss)
        if isinstance(maker, Softmax) if softmax else isinstance(getattr(maker, "neuron", None), Sigmoid):
            function = "softmax" if softmax else "sigmoid"
            yield f"{loss} applies a {function} itself, after that of {maker}. Give it the scores without one."


def checked_shapes(shapes: Any, inputs: Collection[str]) -> dict[str, Shape]:
    """The row shapes that a caller gives to some of the `inputs`, as tuples."""
    if not isinstance(shapes, Mapping | None):
        raise ConfigError(f'shapes={shapes!r} must be a dict by input, such as {{"data": (3, 224, 224)}}.')
    for name in shapes or ():
        if name not in inputs:
            raise ConfigError(f"shapes names {name!r}, which is no input of the net. {did_you_mean(name, inputs)}")
    return {name: tuple(Input(name=name, shape=shape).shape) for name, shape in (shapes or {}).items()}


def checked_classes(classes: Any, graphs: Sequence[Graph]) -> Classes:
    """`classes` as plain lists."""
    labels = {top: expected for graph in graphs for top, expected in graph.labels.items()}
    if classes is None:
        return None
    if isinstance(classes, Mapping):
        for top in classes:
            if top not in labels:
                raise ConfigError(f"classes has the key {top!r}, which is no label blob. {did_you_mean(top, labels)}")
        return {top: _class_list(each, labels[top]) for top, each in classes.items()}
    if len(labels) > 1:
        example = ", ".join(f"{top!r}: […]" for top in labels)
        raise ConfigError(f"The net has several label blobs, so classes must be a dict: classes={{{example}}}.")
    if not labels and any(graph.scores for graph in graphs):
        raise ConfigError("classes is given, but no loss or metric reads class labels from the data. Leave it out.")
    return _class_list(classes, next(iter(labels.values()), None))


def _class_list(classes: Any, expected: Labels | None) -> list[Any]:
    listed = list(classes) if isinstance(classes, list | tuple | range) or np.ndim(classes) == 1 else None
    if not listed or not all(isinstance(each, str | bytes | int | float | np.generic) for each in listed):
        raise ConfigError(f"classes={classes!r} must list the label of each class in order, such as [-1, 1].")
    return list(replace(expected or Labels(len(listed)), classes=listed).classes or ())


def classes_of(top: str | None, classes: Classes) -> list[Any] | None:
    return classes.get(top or "") if isinstance(classes, dict) else classes


def expected_labels(graph: Graph, classes: Classes) -> dict[str, Labels]:
    return {top: replace(labels, classes=classes_of(top, classes)) for top, labels in graph.labels.items()}
