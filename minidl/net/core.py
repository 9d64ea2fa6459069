"""The inside of a `Net`: what the solver, the importers and the commands build on."""

import operator
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from minidl.backends import Backend
from minidl.data import Reading
from minidl.data.ragged import Shapes
from minidl.data.reading import column_names, is_format_1
from minidl.errors import ConfigError, DataError, did_you_mean
from minidl.layers import BinaryCrossEntropyLoss, Confusion, Layer, SoftmaxLoss
from minidl.layers.block import Block
from minidl.layers.data import DataLayer
from minidl.layers.scores import Loss, Metric
from minidl.net.cache import Cache, ProgramCache
from minidl.net.checks import doubts, refuse_idle_layers
from minidl.net.classes import as_classes, check_classes
from minidl.net.evaluation import Evaluator
from minidl.net.measuring import centres, measure
from minidl.net.naming import Names
from minidl.net.parameters import Parameters
from minidl.net.phases import Phase, refuse_other_parameters
from minidl.net.prediction import Predictor
from minidl.snapshots import Model
from minidl.snapshots.probes import Probes, has_code, of_layers
from minidl.wiring import Graph, arrange, implied, needed_for


class NetCore:
    """Both phases, wired and checked, with the parameters that they share."""

    def __init__(self, layers: Sequence[Layer], backend: Backend, seed: int, classes: Any) -> None:
        self.seed, self.classes = seed, as_classes(classes)
        self.layers, train, test = _checked_phases(layers, seed, self.classes)
        self.train, self.test = train, test
        for doubt in doubts(train, test):
            warnings.warn(doubt, stacklevel=4)

        known = train.graph.parameters | {
            name: each for name, each in test.graph.parameters.items() if name not in train.graph.parameters
        }
        self.parameters = Parameters(known, backend, partial(measure, train=train, test=test), centres(train, test))
        self.adopted: tuple[Sequence[Reading] | None, ...] = ()  # what `read_as` was given, for a copy of the net
        self.model_files: Collection[Path] = ()  # of another program, from which the net was loaded
        programs = ProgramCache()
        self.predictor = Predictor(train, test, self.parameters, programs)
        self.explanation_plans: Cache[Any, Any] = Cache()
        self.evaluator = Evaluator(test, self.predictor, self.parameters, programs)

    @property
    def readings(self) -> list[Reading]:
        return self.test.all_readings

    @property
    def batch_size(self) -> int:
        data = self.train.data or self.test.data
        return data.batch_size if data else 1

    @property
    def files(self) -> list[Path]:
        """Those that the net reads, which no writer may replace."""
        datasets = filter(None, (self.train.data, self.test.data))
        return [*self.model_files, *(file for data in datasets for file in data.files)]

    @property
    def columns(self) -> dict[str, tuple[str, ...]]:
        """The names of each top's columns, where they have names."""
        return column_names(self.readings)

    def read_as(self, readings: Sequence[Reading] | None) -> None:
        """Read data as the net did whose weights this one takes: in its order of columns, and raw if it was.

        None is for a run that began in format 1.
        """
        if readings is None or is_format_1(readings) or not column_names(readings).items() <= self.columns.items():
            self.adopted += (readings,)
            self.train.read_as(readings)
            self.test.read_as(readings)

    @contextmanager
    def reading_kept_on_error(self, *others: object) -> Iterator[None]:
        """An error inside undoes `read_as`, and whatever was assigned to the attributes of `others`."""
        before = [(each, dict(vars(each))) for each in (self, self.train, self.test, *others)]
        try:
            yield
        except BaseException:
            for each, attributes in before:
                vars(each).update(attributes)
            raise

    @property
    def training_layers(self) -> list[Layer]:
        """The layers that affect training, in running order, with their bottoms filled in."""
        layers = [layer for layer in self.train.layers if not isinstance(layer, Metric)]
        losses = [top for layer in layers if isinstance(layer, Loss) for top in layer.tops]
        return needed_for(losses, layers) if losses else layers

    @property
    def class_shares(self) -> set[str]:
        """The parameters behind "balanced" class weights, which must follow the net's own training labels."""
        losses = {each.name for each in self.train.layers if isinstance(each, SoftmaxLoss | BinaryCrossEntropyLoss)}
        measured = self.train.graph.measurements if self.train.data else ()
        return {name for name in measured if name.rpartition("/")[0] in losses}

    @cached_property
    def names(self) -> Names:
        return Names([*self.train.layers, *self.test.layers], self.parameters.known)

    def named_layers(self, given: Any, argument: str) -> set[str]:
        """For Caffe's weights, which are taken or left by the layer."""
        found = self.names.found(given, argument)
        for name in sorted(found & self.parameters.keys()):
            if found.isdisjoint(self.parameters.known[name].layers):
                raise ConfigError(f"{argument} names the parameter {name!r}, and takes only whole layers here.")
        return found - self.parameters.keys()

    def training_graph(
        self, freeze: Sequence[str], train_only: Sequence[str] | None, lr_mult: Any, shapes: Shapes | None = None
    ) -> Graph:
        names = Names([*self.train.layers, *self.test.layers], self.train.graph.parameters)
        batch_size = self.train.data.batch_size if self.train.data else None
        other = {"shapes": shapes, "parameters": self.train.graph.parameters} if shapes else {}
        graph = self.train.wire(frozen=names.frozen(freeze, train_only), batch_size=batch_size, **other)
        for name, factor in names.multipliers({} if lr_mult is None else lr_mult).items():
            graph.parameters[name] = replace(graph.parameters[name], lr_mult=graph.parameters[name].lr_mult * factor)
        return graph

    def higher_is_better(self, name: str) -> bool:
        scores = self.test.graph.scores
        if name not in scores:
            raise ConfigError(f"The test phase has no loss or metric {name!r}. {did_you_mean(name, scores)}")
        if isinstance(scores[name].layer, Confusion):
            raise ConfigError(f"{name!r} is a matrix, which cannot be ranked. Use md.Accuracy or a loss.")
        return scores[name].layer.higher_is_better

    @cached_property
    def probes(self) -> Probes:
        """Numbers that change when the code of a user's layer does."""
        train, test = self.train, self.test
        shared = {layer.name for layer in test.layers if layer.phase is None}
        train_only = [layer for layer in train.layers if layer.name not in shared and has_code(layer)]
        found = of_layers(train_only, train.wire(training=False)) if train_only else {}
        return found | of_layers(test.layers, test.graph)

    @property
    def saved_layers(self) -> list[Layer]:
        """Without rows or paths."""
        layers = [
            (self.test if layer.phase == "test" else self.train).saved(layer) if isinstance(layer, DataLayer) else layer
            for layer in self.layers
        ]
        return [layer.saved() if isinstance(layer, Block) else layer for layer in layers]

    def as_model(self, values: Mapping[str, Any] | None = None) -> Model:
        """With the net's parameters, unless given other `values`."""
        values = self.parameters.snapshot() if values is None else values
        return Model(self.saved_layers, self.seed, self.classes, dict(values), self.probes)


def _checked_phases(layers: Sequence[Layer], seed: int, classes: Any) -> tuple[Sequence[Layer], Phase, Phase]:
    """With the layers, in which a `DiceLoss` has learnt from the data whether its masks overlap."""
    arranged = [arrange(layers, "train"), arrange(layers, "test")]
    arranged = [implied.settled(each, [*arranged[0], *arranged[1]]) for each in arranged]
    train = Phase("train", arranged[0], seed, classes)
    test = Phase("test", arranged[1], seed, classes, train)
    if (thresholded := implied.with_thresholds(test.layers, test.graph)) != test.layers:
        test.layers = thresholded
        test.graph = test.wire()
    refuse_other_parameters(train.graph, test.graph, "the training data", "the test data")
    refuse_idle_layers(train.graph)
    check_classes(classes, [train.graph, test.graph])
    try:
        train.check_data()
        test.check_data()
        return layers, train, test
    except DataError:
        overlapping = implied.with_multilabel(layers, implied.may_overlap(train.layers, train.graph))
        if all(map(operator.is_, overlapping, layers)):
            raise
    return _checked_phases(overlapping, seed, classes)
