"""One phase of a net: its layers, its data, and its graph for rows of any size."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import reduce
from math import prod
from typing import Any

from minidl.arguments import require
from minidl.data import Dataset, Labels, Reading, ragged, selection
from minidl.data.extras.patches import cut_axes, patched
from minidl.data.reading import column_names, is_format_1, size_names
from minidl.errors import ConfigError, ShapeError, WiringError, did_you_mean
from minidl.graph import ROWS, Blob, Shape, Step
from minidl.graph.primitives import Feed
from minidl.graph.shapes import capacities, describe, row_size
from minidl.graph.sizes import VariableSizeError
from minidl.layers import Crop, InnerProduct, Layer, Resize
from minidl.layers.data import BatchedData, DataLayer, Input
from minidl.layers.preprocessing import tops_with_channels_last, tops_with_missing
from minidl.layers.saved import SavedData
from minidl.layers.scores import Score, same_rows
from minidl.layers.spatial import Sliding
from minidl.net.classes import Classes, expected_labels
from minidl.wiring import Graph, wire


class Phase:
    """`data` is None unless the phase has rows of its own. Its named columns are matched to those of `first`.

    With a `patch`, the test phase's `shapes` and graph are those of a tile, while its `data` has whole rows.
    """

    def __init__(
        self, name: str, layers: list[Layer], seed: int, classes: Classes, first: "Phase | None" = None
    ) -> None:
        self.name, self.layers, self.seed, self.classes = name, layers, seed, classes
        self._first = first
        self.data: Dataset | None = None
        self.shapes: dict[str, Shape] = {}
        self.readings: dict[str, Reading] = {}  # by data layer
        self._sources = [layer for layer in layers if isinstance(layer, DataLayer)]
        self._datasets: dict[str, Dataset] = {}  # by data layer
        self.channels_last = tops_with_channels_last(layers)
        patches = [getattr(source, "patch", None) for source in self._sources]
        self.patch: Shape | None = next(filter(None, patches), first.patch if first else None)
        for source in self._sources:
            if isinstance(source, BatchedData):
                if first is None:
                    dataset = source.training_dataset(self.channels_last)
                elif any(source is each for each in first._sources) and not (source.patch and source.phase is None):
                    dataset = first._datasets[source.name]
                else:
                    dataset = source.dataset(like=first.all_readings)
                self._datasets[source.name], self.readings[source.name] = dataset, dataset.reading
                self.shapes |= dataset.shapes
            elif isinstance(source, SavedData):
                self.shapes |= source.row_shapes
                self.readings[source.name] = source.reading
            elif isinstance(source, Input):
                self.shapes[source.tops[0]] = tuple(source.shape)
        if any(source.name in self._datasets and source.phase in (name, None) for source in self._sources):
            self.data = self._joined()
        self._patched_axes = cut_axes(self.shapes, self.patch, self.channels_last) if self.patch else {}
        self.shapes = self._as_wired(self.shapes)
        try:
            self.graph = self.wire()
        except Exception:
            if not ragged.varies(self.shapes) or (name == "train" and self.data):
                raise
            self.shapes = {top: capacities(shape) for top, shape in self.shapes.items()}  # each size will be compiled
            self.graph = self.wire()

    @property
    def patched_tops(self) -> Collection[str]:
        return self._patched_axes.keys()

    def _as_wired(self, shapes: dict[str, Shape]) -> dict[str, Shape]:
        """For testing, cut to the patch; or to less, if all the training rows are smaller than that."""
        if not (self._first and self.patch):
            return shapes
        sizes, first = self.patch, self._first
        if first.patch == self.patch:
            for top, axes in list(first._patched_axes.items())[:1]:
                sizes = tuple(min(n, capacities(first.shapes[top])[k]) for n, k in zip(sizes, axes, strict=True))
        return shapes | patched({top: shapes[top] for top in self.patched_tops}, sizes, self.channels_last)

    def _joined(self) -> Dataset:
        """Several data layers are read as one, so that their rows stay together when shuffled."""
        sources, datasets = self._sources, list(self._datasets.values())
        reason = "one has no rows" if len(datasets) < len(sources) else _why_apart(datasets)
        if len(sources) > 1 and reason:
            raise WiringError(
                f"The {self.name} phase has the data layers {', '.join(map(str, sources))}, whose rows would not stay "
                f'together: {reason}. Use one with several tops; or, if one is the test data, give it phase="test".'
            )
        return reduce(Dataset.joined, datasets)

    def wire(self, **options: Any) -> Graph:
        usual: dict[str, Any] = {"layers": self.layers, "shapes": self.shapes, "training": self.name == "train"}
        usual["parameters"] = self._first and self._first.graph.parameters
        return wire(seed=self.seed, classes=self.classes, **usual | options)

    @property
    def all_readings(self) -> list[Reading]:
        """With those of the training phase first."""
        return [*(self._first.readings.values() if self._first else ()), *self.readings.values()]

    def check_data(self) -> None:
        if self.data is not None:
            conditions = self.graph.conditions if self.name == "train" else ()  # tests are checked at their capacities
            data = self.data.expecting(tops_with_missing(self.layers), self.graph.tokens, conditions, check=True)
            labels, tiled = expected_labels(self.graph, self.classes), bool(self._first and self.patch)
            self.data = self.prepared(data, self.graph, labels, tiled=tiled)
            if changed := {top: s for top, s in self.data.shapes.items() if s != data.shapes[top]}:
                self.shapes = self._as_wired(self.shapes | (self.data.shapes if tiled else changed))
                self.graph = self.wire()

    def prepared(
        self, data: Dataset, graph: Graph, labels: Mapping[str, Labels], predicting: bool = False, tiled: bool = False
    ) -> Dataset:
        """`data` as `graph` must be fed it, whole or `tiled`, with its labels checked."""

        def fitted(top: str, each: Labels) -> Labels:
            shape = data.shapes[top]
            if not (tiled or ragged.free_axes(shape) or ragged.free_axes(each.positions)):
                return each
            return replace(each, positions=shape[each.soft :])  # the graph has other capacities, or an exact size

        data = data.expecting(tops_with_missing(self.layers, predicting), graph.tokens)
        for top in graph.row_weights & data.shapes.keys():
            data.check_weights(top)
        return data.with_labels({top: fitted(top, each) for top, each in labels.items() if top in data.shapes})

    def read_as(self, readings: Sequence[Reading] | None) -> None:
        """Read data as the net did that had these `readings`; or with None, as a run of format 1 did."""

        def changed(dataset: Dataset) -> Dataset:
            return dataset.as_format_1() if readings is None else dataset.read_as(readings)

        self.data, self.readings = self.data and changed(self.data), dict(self.readings)
        self._datasets = {name: changed(dataset) for name, dataset in self._datasets.items()}
        for source in self._sources:
            if source.name in self._datasets:
                self.readings[source.name] = self._datasets[source.name].reading
            elif readings:
                own = self.readings.get(source.name, Reading())
                names = {
                    top: names
                    for top, names in column_names(readings).items()
                    if top in source.tops and len(names) in (*self.shapes[top][:1], prod(self.shapes[top]))
                }
                decode = None if is_format_1(readings) else own.decode
                self.readings[source.name] = replace(own, columns={**own.columns, **names}, decode=decode)

    def saved(self, source: DataLayer) -> DataLayer:
        reading = self.readings.get(source.name)
        return source if reading is None else SavedData.of(source, self.shapes, reading)

    def row_shape(self, blob: str) -> Shape:
        return self.shapes[blob] if blob in self.shapes else self.graph.blobs[blob].shape[1:]

    def inner_blobs(self, data: Any) -> dict[str, Shape]:
        """The blobs that a caller's dict gives in place of the layers that make them, with their usual row shapes."""
        if not isinstance(data, Mapping):
            return {}
        names = [name for name in data if name in self.graph.blobs]
        for key in data.keys() - names:
            self._refuse_mistyped(key)
        inner = {name: self.row_shape(name) for name in names if name not in self.shapes}
        for name in inner:
            if (source := self.graph.label_sources.get(name)) in self.graph.labels:
                raise ConfigError(f"{name!r} holds class labels, which are checked as {source!r}. Give that instead.")
        return inner

    def _refuse_mistyped(self, key: Any) -> None:
        """A dict may hold more than blobs, but a mistyped inner blob would be computed in place of the given one."""
        if key in size_names(self.all_readings).values() or (self._first and key in self._first.graph.blobs):
            return
        inner = {name.casefold(): name for name in self.graph.blobs if name not in self.shapes}
        near = get_close_matches(str(key).casefold(), [*inner, *map(str.casefold, self.shapes)], 1, 0.75)
        if near and near[0] in inner:
            raise ConfigError(
                f"The given {key!r} is no blob of the net. Did you mean {inner[near[0]]!r}? If not, leave it out."
            )

    def changes(self, given: Mapping[str, Shape]) -> dict[str, Shape]:
        """Of the row shapes `given`, those that need another graph: inner blobs, and inputs of other sizes."""
        shapes = {top: self.row_shape(top) if same_rows(s, self.row_shape(top)) else s for top, s in given.items()}
        return {top: shape for top, shape in shapes.items() if shape != self.shapes.get(top)}

    def inputs(self, step: Step) -> list[str]:
        """The blobs that a step must be given, with the data's tops first and in their own order."""
        feeds = step.feeds()
        return [name for name in dict.fromkeys([*self.shapes, *self.graph.blobs]) if name in feeds]

    def rewired(
        self,
        layers: Sequence[Layer],
        changes: Mapping[str, Shape],
        only: Sequence[Layer] | None = None,
        training: bool = False,
        at_top: Callable[[Blob], Blob] = lambda blob: blob,
        will_run: bool = True,
        sampling: bool = False,
    ) -> Graph:
        """The graph of `layers` with these `changes`. `only` is as in `wire`."""

        def bound(name: str, blob: Blob) -> Blob:
            return Blob(Feed((ROWS, *changes[name]), name)) if name in changes else at_top(blob)

        resized = {top: shape for top, shape in changes.items() if shape != self.row_shape(top)}
        try:
            _refuse_inner_products(layers if only is None else only, set(resized), self.graph)
            shapes = {**self.shapes, **changes}
            graph = self.wire(
                layers=layers,
                shapes=shapes,
                only=only,
                training=training,
                at_top=bound,
                parameters=self.graph.parameters,
                will_run=will_run,
                sampling=sampling,
            )
            refuse_other_parameters(self.graph, graph, "the net", "these rows")
        except ShapeError as error:
            if not resized:
                raise
            raise type(error)(" ".join([*(self._misfit(*each) for each in resized.items()), str(error)])) from None
        return graph

    def _misfit(self, top: str, given: Shape) -> str:
        built = self.row_shape(top)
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


def _refuse_inner_products(layers: Sequence[Layer], resized: set[str], built: Graph) -> None:
    """Even where a stride or a `Flatten` hides that the size has changed."""
    for layer in layers:
        if resized.isdisjoint(layer.bottoms) or isinstance(layer, Crop | Resize | Score):
            continue
        if isinstance(layer, InnerProduct):
            raise VariableSizeError(f"{layer} fits that size alone. For any size, put md.GlobalPooling() before it.")
        x, y = (built.blobs[names[0]].shape for names in (layer.bottoms, layer.tops))
        may_flatten = not type(layer).__module__.startswith("minidl.") and row_size(x) == row_size(y)
        if isinstance(layer, Sliding) or layer.keeps_values or may_flatten or (x == y and len(x) > 2):
            resized.update(layer.tops)


def refuse_other_parameters(first: Graph, second: Graph, first_name: str, second_name: str) -> None:
    for name, theirs in second.parameters.items():
        ours = first.parameters.get(name, theirs)
        if ours.shape != theirs.shape or not same_rows(ours.blob.shape, theirs.blob.shape):
            a, b = (each.shape if ours.shape != theirs.shape else each.blob.shape for each in (ours, theirs))
            raise VariableSizeError(
                f"The layer {theirs.layers[0]!r} needs {name!r} in the shape {a} for {first_name}, but {b} for "
                f"{second_name}. Both need rows of the same shape."
            )


def checked_shapes(shapes: Any, inputs: Collection[str]) -> dict[str, Shape]:
    """The row shapes that a caller gives to some of the `inputs`, as tuples."""
    require(None, "shapes", shapes, isinstance(shapes, Mapping | None), 'a dict by input: {"data": (3, 224, 224)}')
    for name in shapes or ():
        if name not in inputs:
            raise ConfigError(f"shapes names {name!r}, which is no input of the net. {did_you_mean(name, inputs)}")
    return {name: tuple(Input(name=name, shape=shape).shape) for name, shape in (shapes or {}).items()}
