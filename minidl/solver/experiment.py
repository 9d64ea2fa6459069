"""What makes two runs the same experiment, and how a snapshot's record of one differs from the present one."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from minidl.backends import CPU
from minidl.data import Dataset, Stream, TrainingData, began_in_format_1
from minidl.data.ragged import Shapes
from minidl.errors import ConfigError, SnapshotError
from minidl.graph import Step
from minidl.layers.data import DataLayer
from minidl.net.core import NetCore
from minidl.snapshots import file, probes
from minidl.snapshots.description import Json, as_typed, describe, differences, without_initializers
from minidl.snapshots.probes import ROUNDING, Probes
from minidl.solver.behaviour import TRANSFORM, behaviour
from minidl.solver.ranks import Ranks
from minidl.solver.schedules import Schedule, as_schedule
from minidl.solver.state import Snapshot
from minidl.solver.step import Recipe
from minidl.text import table

_MOST_LISTED = 40

Difference = tuple[str, str]  # where, and what


class Experiment:
    """A net, its training data and a recipe. Throughout, `there` is a record that `stored` once gave.

    `recorded` says that it will be saved, so that rows are worth digesting as training reads them.
    """

    def __init__(self, core: NetCore, recipe: Recipe, recorded: bool) -> None:
        if core.train.data is None:
            raise ConfigError(
                "This net has no training data. Give it md.HDF5Data or md.MemoryData; to train a loaded model, "
                "build a net with such a layer and call net.load_weights(path)."
            )
        if recipe.graph.loss is None:
            raise ConfigError("This net has no loss in its training phase. Add one, such as md.SoftmaxLoss.")
        self.core, self.recipe, self._recorded = core, recipe, recorded
        self.data = TrainingData(self.dataset, recorded)
        self.test_data: Dataset | None = None  # as it was when the present `solve` began
        self._fingerprint: Json = None  # of the data that the run has trained on
        self._layers = [layer for layer in core.training_layers if not isinstance(layer, DataLayer)]
        names = {layer.name for layer in self._layers}
        parameters = [each for each in recipe.graph.parameters.values() if not names.isdisjoint(each.layers)]
        self._shapes = {each.name: each.shape for each in parameters}
        self.figures = [each.name for each in parameters if each.kind == "measured"]
        self._behaviour: Probes | None = None

    @property
    def dataset(self) -> Dataset:
        assert self.core.train.data is not None
        return self.core.train.data

    @property
    def iterations_per_epoch(self) -> Fraction:
        return Fraction(len(self.dataset), self.dataset.batch_size * self.recipe.accumulate)

    @property
    def schedule(self) -> Schedule:
        return as_schedule(self.recipe.method, self.recipe.method.lr).in_iterations(self.iterations_per_epoch)

    @cached_property
    def usual(self) -> tuple[Shapes | None, Recipe]:
        """Where a few rows are far longer than the rest: shapes that most batches fit, and the recipe for those."""
        recipe = self.recipe
        if shapes := self.data.usual_shapes():
            with suppress(Exception):  # then all batches run at the full size
                graph = self.core.training_graph(recipe.freeze, recipe.train_only, recipe.lr_mult, shapes)
                if {each[1:] for each in graph.conditions} <= {each[1:] for each in recipe.graph.conditions}:
                    return shapes, replace(recipe, graph=graph)
        return None, recipe

    def stream(self, step: int, ranks: Ranks | None = None) -> Stream:
        """Whole batches, or this process's part of each."""
        backend, part = self.core.parameters.backend, ranks.part(self.dataset.batch_size) if ranks else None
        threads = backend.threads if isinstance(backend, CPU) else 0
        return self.data.stream(self.core.seed, step, part, backend.values_per_call, self.usual[0], threads, ranks)

    def is_long(self, stream: Stream) -> bool:
        """Whether the batches that are ready do not fit the usual shapes."""
        return self.usual[0] not in (None, stream.shapes)

    @cached_property
    def _feeds(self) -> Shapes:
        graph = self.recipe.graph
        assert graph.loss is not None
        return Step({"loss": graph.loss}, graph.updates).feeds()

    def begin(self, has_trained: bool) -> None:
        """Before each `solve`, since the data may have changed."""
        self.test_data = self.core.test.data and self.core.test.data.current()
        self.data.refresh(self.core.parameters.offsets_among(self.recipe.graph.parameters), self._feeds)
        if self._recorded and has_trained and self._fingerprint and (found := self.data.differences(self._fingerprint)):
            raise SnapshotError(
                f"The training data has changed since this run was saved: {'; '.join(found)}. To start afresh, choose "
                "another snapshots folder. To continue on it, make a Solver whose resume_from is the present folder."
            )
        if self._recorded:  # now, since whatever ends the run may keep the data from being read
            self.stored(hurry=True)

    def read_data_as(self, snapshot: Snapshot) -> None:
        """As that run did: in its order of columns, and undecoded if it began in format 1."""
        with file.understood(snapshot.path):
            is_old = began_in_format_1(snapshot.experiment["data"])
        if not is_old:
            self.core.read_as(snapshot.readings)
        elif not self.dataset.format_1:
            self.core.read_as(None)
        self.data, self._fingerprint, self._behaviour = TrainingData(self.dataset, self._recorded), None, None

    def digest(self, values: Mapping[str, np.ndarray]) -> int:
        """The same for the same weights on any backend. Figures measured on the data are left out: they round."""
        names = (name for name in self._shapes if name in values and name not in self.figures)
        return int(file.digest({name: np.asarray(values[name], np.float32) for name in names})[:15], 16)

    def record(self, hurry: bool = False) -> Json:
        """All that can be compared exactly, but for the starting weights."""
        return self._declared | {"data": self.data.fingerprint(hurry)}

    def stored(self, hurry: bool) -> Json:
        """The record, and what users' code computes."""
        if self._behaviour is None:
            self._behaviour = self._behave(self.core.parameters.snapshot())
        record = self.record(hurry)
        self._fingerprint = record["data"]
        return record | {"behaviour": self._behaviour, "probes": self._probes}

    def layer_differences(self, there: Json) -> list[Difference]:
        old, new = (
            {str(layer["arguments"]["name"]): without_initializers(layer) for layer in each["layers"]}
            for each in (there, self._declared)
        )
        found = []
        for name in old | new:
            if name not in old or name not in new:
                found.append((name, f"a {(old | new)[name]['class']} layer {'there' if name in old else 'here'} only"))
            else:
                found += [(name, each) for each in differences(old[name], new[name])]
        for name, shape in self._declared["shapes"].items():
            if there["shapes"].get(name, shape) != shape:
                found.append((name, f"shape {as_typed(there['shapes'][name])} there, {as_typed(shape)} here"))
            elif name not in there["shapes"] and name.rpartition("/")[0] in old:
                found.append((name, "a parameter here only"))
        return found

    def recorded_differences(self, there: Json) -> list[Difference]:
        settings = dict(self._declared["settings"])
        both = [(each["freeze"], each.get("train_only")) for each in (there["settings"], settings)]
        if self.core.names.held_still(*both[0]) == self.core.names.held_still(*both[1]):
            del settings["freeze"], settings["train_only"]
        return [
            *self.layer_differences(there),
            *((name, each) for name in settings for each in differences(there["settings"].get(name), settings[name])),
            *(("training data", each) for each in self.data.differences(there["data"])),
        ]

    def differences(self, snapshot: Snapshot) -> list[Difference]:
        """In all but the weights. Users' code is run only if nothing else differs."""
        there = snapshot.experiment
        with file.understood(snapshot.path):
            is_same_net = not self.layer_differences(there)
        if is_same_net:
            self.read_data_as(snapshot)
        with file.understood(snapshot.path):
            if found := self.recorded_differences(there):
                return found
            if misfits := self.misfits(snapshot):
                raise ValueError(f"it lacks {misfits[0]!r}, or has it in another shape")
        self._fingerprint = there["data"]
        # Layers by themselves come first, since on the sample a change shows in all the layers after it too.
        alone, self._behaviour = self._probes, self._behave(snapshot.values)
        with file.understood(snapshot.path):
            # Format 1 fed labels as stored if they reached the loss through pooling, and took only a sample of them.
            raw = {TRANSFORM.format(top) for top in self.dataset.labels if f"sample of {top}" in there["data"]}
            names = [*probes.changed(there["probes"], alone)]
            names = names or [each for each in probes.changed(there["behaviour"], self._behaviour) if each not in raw]
        hint = "; it must take its random numbers from `rng`"
        return [(name, "computes something else here" + hint * name.startswith("the transform")) for name in names]

    def figure_differences(self, snapshot: Snapshot) -> list[Difference]:
        """Figures that were loaded or assigned, there or here, are starting weights like any others."""
        state, here = snapshot.state, self.core.parameters
        if state.changed_at or (not state.figures_given and here.assigned.isdisjoint(self.figures)):
            return []  # a continuation keeps the figures of the data that it began on
        return [
            ("starting weights", f"{name} differs: it was loaded from elsewhere, or measured on other rows")
            for name, old in snapshot.values.items()
            if name in self.figures and not np.allclose(old, here[name], ROUNDING, ROUNDING * abs(old).max() + 1e-6)
        ]

    def misfits(self, snapshot: Snapshot) -> list[str]:
        saved = {name: value.shape for name, value in snapshot.values.items()}
        return [name for name, shape in self._shapes.items() if saved.get(name) != shape]

    @cached_property
    def _declared(self) -> Json:
        recipe, layers = self.recipe, [without_initializers(describe(layer, {})) for layer in self._layers]
        for layer in layers:
            del layer["arguments"]["phase"]
        settings = {
            "seed": self.core.seed,
            "classes": self.core.classes,
            "method": recipe.method,
            "clip_norm": recipe.clip_norm,
            "freeze": sorted(recipe.freeze),
            "train_only": recipe.train_only and sorted(recipe.train_only),
            "lr_mult": recipe.lr_mult,
            "accumulate": recipe.accumulate,
            "average": recipe.average,
            "batch_size": self.dataset.batch_size,
            "shuffle": bool(self.dataset.shuffle),
        }
        return {
            "layers": layers,
            "shapes": {name: list(shape) for name, shape in self._shapes.items()},
            "settings": {name: describe(value, {}) for name, value in settings.items()},
        }

    @cached_property
    def _probes(self) -> Probes:
        return probes.of_layers(self._layers, self.recipe.graph, backward=True)

    def _behave(self, values: Mapping[str, np.ndarray]) -> Probes:
        sample = self.data.sample(self.core.seed)
        return behaviour(self.recipe, self.schedule, self._layers, sample, self.dataset.row_values, values)


def as_lines(found: list[Difference]) -> str:
    more = [("and", f"{len(found) - _MOST_LISTED} more")] * (len(found) > _MOST_LISTED)
    return table([*found[:_MOST_LISTED], *more], "<<", indent=2)
