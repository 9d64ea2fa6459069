"""A run's snapshots: which one a solver starts from, what goes into the next, and which stay."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from minidl.errors import SnapshotError
from minidl.net import Net
from minidl.snapshots import file
from minidl.snapshots.file import Contents, grouped
from minidl.snapshots.folder import Folder, read_snapshot
from minidl.solver import experiment
from minidl.solver.divergence import in_range
from minidl.solver.history import History
from minidl.solver.step import Recipe

_MOST_LISTED = 40
_SOARED = 1000  # an early loss this many times the very first is no measure for later ones


@dataclass
class State:
    """All that a solver needs, beside the net's weights, to go on as if it had never stopped."""

    history: History = field(default_factory=History)
    method: dict[str, np.ndarray] = field(default_factory=dict)
    since: dict[str, int] = field(default_factory=dict)  # when the method began to update each parameter
    memories: dict[str, dict[str, Any]] = field(default_factory=dict)  # of the callbacks
    changed_at: int = 0  # when `resume_from` last changed the experiment


class Snapshot:
    """A file that has been read."""

    def __init__(self, path: Path, contents: Contents) -> None:
        self.path, self.values = path, contents.under("parameters")
        with file.understood(path):
            solver = contents.header["solver"]
            self.experiment, self.continues = contents.header["experiment"], dict(solver["continues"])
            self.lineage = [int(key) for key in contents.arrays["lineage"]]
            self.key = self.lineage[-1]
            self.state = State(
                History(contents.under("history")),
                contents.under("method"),
                {name: int(iteration) for name, iteration in solver["since"].items()},
                {name: contents.under(f"callbacks/{number}") for number, name in enumerate(solver["callbacks"])},
                int(solver["changed_at"]),
            )
            self.iteration = len(self.state.history.loss)
            if not all(map(in_range, [*self.values.values(), *self.state.method.values()])):
                raise ValueError("it holds NaN or infinity")
            if any(each.size != self.values[name.rpartition(":")[0]].size for name, each in self.state.method.items()):
                raise ValueError("its method's state does not fit its parameters")
            if self.state.history.loss.ndim != 1 or not all(
                0 <= n <= self.iteration for n in self.state.since.values()
            ):
                raise ValueError("its history does not fit its solver's state")

    def same_point(self, other: "Snapshot") -> bool:
        return (self.key, self.iteration) == (other.key, other.iteration)


class Run:
    def __init__(self, net: Net, recipe: Recipe, folder: Path | None, say: Callable[[str], None]) -> None:
        self.folder = None if folder is None else Folder(folder)
        self._net, self._recipe, self._say = net, recipe, say
        self._experiment = experiment.record(net, recipe)
        # The key of the starting weights, then that of each snapshot so far: these are "the folder's own".
        self._lineage: list[int] = []
        self._continues: dict[str, Any] = {}  # the snapshot that `resume_from` named
        self._listing: list[tuple[int, Path]] | None = None  # the folder, as this run last left it
        self._saved: tuple[int, int] | None = None  # the iterations and validations in its newest snapshot

    def find(self, resume_from: Path | None) -> Snapshot | None:
        """The snapshot to go on from. Nothing is written."""
        if self._listing is None:
            self._lineage = [experiment.weights_key(self._net, self._recipe, self._net.parameters)]
        listing = self._list()
        found = newest = self._newest(self.folder)
        if resume_from is not None:
            found = self._continuation(resume_from, newest)
        elif newest is not None:
            self._refuse(newest, self._differences(newest) or self._other_start(newest.lineage))
            if not newest.state.changed_at:  # a continuation keeps the figures of the data that it began on
                self._refuse(newest, list(experiment.measured_differences(self._net, self._recipe, newest.values)))
        if found is not None:
            self._lineage, self._continues = found.lineage, found.continues
        self._listing, self._saved = listing, None if newest is None else _extent(newest.state.history)
        return found

    def begin(self) -> None:
        """A fresh run starts from the present weights, which the user may have set since `find`."""
        if self._saved is None and not self._continues:
            self._lineage = [experiment.weights_key(self._net, self._recipe, self._net.parameters)]

    def locked(self) -> AbstractContextManager[None]:
        assert self.folder is not None
        return self.folder.locked()

    def has_saved(self, history: History) -> bool:
        return self._saved == _extent(history)

    def is_as_left(self) -> bool:
        """Whether no other run has written to the folder meanwhile."""
        return self._list() == self._listing

    def write(self, state: State, options: dict[str, int | None]) -> None:
        """`options` are for `minidl train`, which continues the run without its script."""
        assert self.folder is not None
        model = self._net.as_model()
        if (key := experiment.weights_key(self._net, self._recipe, model.values)) != self._lineage[-1]:
            self._lineage.append(key)
        contents = self._marked(model.contents())
        contents.header["solver"] = {
            "iteration": len(state.history.loss),
            "since": state.since,
            "callbacks": list(state.memories),
            "changed_at": state.changed_at,
            "continues": self._continues,
            "options": options,
        }
        arrays = {**contents.arrays, "lineage": np.array(self._lineage, np.int64)}
        arrays |= grouped("history", state.history.arrays()) | grouped("method", state.method)
        for number, memory in enumerate(state.memories.values()):
            arrays |= grouped(f"callbacks/{number}", {name: np.asarray(value) for name, value in memory.items()})
        self.folder.write(len(state.history.loss), Contents(contents.header, arrays))
        self._listing, self._saved = self._list(), _extent(state.history)

    def write_best(self, values: dict[str, np.ndarray]) -> None:
        assert self.folder is not None
        contents = self._marked(self._net.as_model().contents())
        contents = Contents(contents.header, {**contents.arrays, **grouped("parameters", values)})
        if not file.holds(self.folder.best, contents):
            file.write(self.folder.best, contents)

    def check_best(self) -> None:
        """A best.h5 with no snapshot beside it may be all that is left of another experiment."""
        if self.folder is not None and self.folder.best.exists() and not self._list():
            there = file.read(self.folder.best).header.get("experiment")
            with file.understood(self.folder.best):
                if (
                    there is None
                    or experiment.all_differences(there, self._experiment)
                    or self._other_start([there["start"]])
                ):
                    raise SnapshotError(
                        f"{self.folder.best} comes from another experiment, and KeepBest would replace it. "
                        "Move it away, or choose another snapshots folder."
                    )

    def prune(self, keep: int, history: History, soaring: float) -> None:
        """Snapshots whose loss is over `soaring` times the first do not push out the good ones."""
        assert self.folder is not None
        self.folder.prune(keep, spare=self._sound(history, soaring)[:keep])
        self._listing = self._list()

    def last_good(self, history: History, soaring: float) -> Path | None:
        return next(iter(self._sound(history, soaring)), None)

    def newest_path(self) -> Path | None:
        return next((path for _, path in self._list()), None)

    def _sound(self, history: History, soaring: float) -> list[Path]:
        loss = history.loss
        first = np.abs(loss[:5])
        ceiling = soaring * first[first <= _SOARED * first[:1]].max(initial=0)
        listed = [(iteration, path) for iteration, path in self._list() if iteration <= len(loss)]
        return [path for n, path in listed if n == 0 or loss[min(n, len(loss) - 1)] <= ceiling]

    def _list(self) -> list[tuple[int, Path]]:
        return [] if self.folder is None else self.folder.snapshots()

    def _newest(self, folder: Folder | None) -> Snapshot | None:
        found = None if folder is None else folder.newest(self._say)
        return None if found is None else Snapshot(*found)

    def _marked(self, contents: Contents) -> Contents:
        if "behaviour" not in self._experiment:
            self._experiment["behaviour"] = experiment.behaviour(self._net, self._recipe, self._net.parameters)
        return Contents(
            contents.header | {"experiment": self._experiment | {"start": self._lineage[0]}}, contents.arrays
        )

    def _continuation(self, resume_from: Path, newest: Snapshot | None) -> Snapshot:
        named = newest is not None and newest.continues.get("name") == resume_from.name
        if newest is not None and named and not resume_from.exists():  # it has since been pruned or removed
            self._refuse(newest, self._differences(newest))
            return newest
        source = self._source(resume_from)
        with file.understood(source.path):
            self._refuse(source, list(experiment.layer_differences(source.experiment, self._experiment)))
        if newest is not None and not newest.same_point(source):
            # A folder may have gained snapshots since it was continued.
            if newest.continues.get("key") not in (source.lineage if resume_from.is_dir() else [source.key]):
                raise SnapshotError(
                    f"{newest.path} is in the way: that folder holds a run that does not continue from {source.path}. "
                    "To go back to an older snapshot or branch off, choose another snapshots folder. "
                    "To go on from the newest, leave out resume_from, or name that folder in it."
                )
            self._refuse(newest, self._differences(newest))
            return newest
        if self._differences(source):
            source.state.changed_at = source.iteration
            if source.experiment["settings"]["method"]["class"] != self._experiment["settings"]["method"]["class"]:
                source.state.method, source.state.since = {}, {}
        if newest is None or not resume_from.is_dir():
            source.continues = {"name": resume_from.name, "key": source.key}
        return source

    def _source(self, path: Path) -> Snapshot:
        if not path.is_dir():
            return Snapshot(path, read_snapshot(path))
        if (source := self._newest(Folder(path))) is None:
            raise SnapshotError(f"resume_from: {path} holds no snapshot iter_<n>.h5. Check the path.")
        return source

    def _differences(self, snapshot: Snapshot) -> list[experiment.Difference]:
        with file.understood(snapshot.path):
            if found := experiment.all_differences(snapshot.experiment, self._experiment):
                return found
            if misfits := self._misfits(snapshot):
                raise ValueError(f"it lacks {misfits[0]!r}, or has it in another shape")
        self._experiment["behaviour"] = here = experiment.behaviour(self._net, self._recipe, snapshot.values)
        with file.understood(snapshot.path):
            return list(experiment.behaviour_differences(snapshot.experiment["behaviour"], here))

    def _other_start(self, lineage: list[int]) -> list[experiment.Difference]:
        assert self.folder is not None
        if self._lineage[0] in lineage:
            return []
        best = file.read(self.folder.best).under("parameters") if self.folder.best.exists() else {}
        if experiment.weights_key(self._net, self._recipe, best) == self._lineage[0]:
            return []
        return [("starting weights", "are neither those that the run there started from, nor any that it saved")]

    def _refuse(self, snapshot: Snapshot, differences: list[experiment.Difference]) -> None:
        if not differences:
            return
        width = max(len(where) for where, _ in differences)
        lines = [f"  {where:{width}}  {what}" for where, what in differences[:_MOST_LISTED]]
        lines += [f"  and {len(differences) - _MOST_LISTED} more"] * (len(differences) > _MOST_LISTED)
        path, kind = str(snapshot.path), "experiment"
        way_out = f"To continue from it with these changes on purpose, give the Solver resume_from={path!r}."
        if any(experiment.layer_differences(snapshot.experiment, self._experiment)):
            skip, kind = _layers_of(self._recipe, self._misfits(snapshot)), "net"
            call = f"net.load_weights({path!r}, skip={skip})" if skip else f"net.load_weights({path!r})"
            way_out = f"To keep the weights that still fit, call {call} and choose another folder."
        head = f"{path} comes from a different {kind}."
        raise SnapshotError("\n".join([head, *lines, "To start afresh, choose another snapshots folder.", way_out]))

    def _misfits(self, snapshot: Snapshot) -> list[str]:
        saved = {name: value.shape for name, value in snapshot.values.items()}
        return [name for name, shape in self._experiment["shapes"].items() if saved.get(name) != tuple(shape)]


def _layers_of(recipe: Recipe, parameters: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(recipe.graph.parameters[name].layers[0] for name in parameters))


def _extent(history: History) -> tuple[int, int]:
    return len(history.loss), len(history.validation_iterations)
