"""The inside of a `Net`: what the solver, the importers and the commands build on."""

import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from minidl.arguments import listed
from minidl.backends import Backend
from minidl.data import Dataset
from minidl.errors import ConfigError, did_you_mean
from minidl.layers import Layer, SoftmaxLoss
from minidl.layers.data import DataLayer
from minidl.layers.scores import Loss, Metric
from minidl.net.inference import Inference
from minidl.net.measuring import measure
from minidl.net.parameters import Parameters
from minidl.net.phases import Phase, checked_classes, doubts, refuse_idle_layers, refuse_other_parameters
from minidl.net.report import Report
from minidl.net.scoring import Share
from minidl.snapshots import Model
from minidl.wiring import Graph, arrange, needed_for


class NetCore:
    """Both phases, wired and checked, with the parameters that they share."""

    def __init__(self, layers: Sequence[Layer], backend: Backend, seed: int, classes: Any) -> None:
        self.layers, self.seed = layers, seed
        arranged = arrange(layers, "train"), arrange(layers, "test")
        opened: dict[int, Dataset] = {}
        self.train = train = Phase("train", arranged[0], opened, seed)
        self.test = test = Phase("test", arranged[1], opened, seed)
        refuse_other_parameters(train.graph, test.graph, "the training data", "the test data")
        refuse_idle_layers(train.graph)
        self.classes = checked_classes(classes, [train.graph, test.graph])
        train.check_labels(self.classes)
        test.check_labels(self.classes)
        for doubt in doubts(train, test):
            warnings.warn(doubt, stacklevel=3)

        known = train.graph.parameters | {
            name: each for name, each in test.graph.parameters.items() if name not in train.graph.parameters
        }
        self.parameters = Parameters(known, backend, partial(measure, train=train, test=test))
        self.predictor = Inference(train, test, self.classes, self.parameters.compile)

    @property
    def training_layers(self) -> list[Layer]:
        """The layers that affect training, in running order, with their bottoms filled in."""
        layers = [layer for layer in self.train.layers if not isinstance(layer, Metric)]
        losses = [top for layer in layers if isinstance(layer, Loss) for top in layer.tops]
        return needed_for(losses, layers) if losses else layers

    @property
    def class_shares(self) -> set[str]:
        """The parameters behind "balanced" class weights, which must follow the net's own training labels."""
        balanced = (
            each for each in self.train.layers if isinstance(each, SoftmaxLoss) and each.class_weights == "balanced"
        )
        return {f"{layer.name}/share" for layer in balanced} if self.train.data else set()

    def training_graph(self, freeze: str | Iterable[str] = ()) -> Graph:
        batch_size = self.train.data.batch_size if self.train.data else None
        return self.train.wire(frozen=self.named_layers(freeze, "freeze"), batch_size=batch_size)

    def evaluate(self, data: Any = None, rank: int = 0, ranks: int = 1, all_gather: Any = lambda x: [x]) -> Report:
        return self.predictor.evaluate(data, Share(rank, ranks, all_gather))

    def higher_is_better(self, name: str) -> bool:
        scores = self.test.graph.scores
        if name not in scores:
            raise ConfigError(f"The test phase has no loss or metric {name!r}. {did_you_mean(name, scores)}")
        return scores[name].layer.higher_is_better

    def as_model(self) -> Model:
        layers = [
            (self.test if layer.phase == "test" else self.train).saved(layer) if isinstance(layer, DataLayer) else layer
            for layer in self.layers
        ]
        return Model(layers, self.seed, self.classes, dict(self.parameters))

    def named_layers(self, given: str | Iterable[str], argument: str) -> set[str]:
        """The layers that `freeze` or `skip` names. Some may have no parameters, but not all."""
        names = listed(given)
        known = [layer.name for layer in self.layers]
        for name in names:
            if name not in known:
                raise ConfigError(
                    f"{argument} names {name!r}, which is no layer of the net. {did_you_mean(name, known)}"
                )
        parameters = self.train.graph.parameters if argument == "freeze" else self.parameters.known
        owners = dict.fromkeys(layer for each in parameters.values() for layer in each.layers)
        if names and owners.keys().isdisjoint(names):
            inside = [owner for owner in owners if owner.startswith(tuple(names))]
            fix = f"Did you mean {argument}={inside[:20]}?" if inside else did_you_mean(names[0], owners)
            raise ConfigError(
                f"{argument}={names[:20]} would {argument} nothing: it names no layer that has parameters to "
                f"{argument}. A name stands for one layer, not for the layers before it. {fix}"
            )
        return set(names)
