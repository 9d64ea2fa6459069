"""Writes a run's snapshots and its best weights, and decides which snapshots stay."""

import operator
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from minidl.errors import SnapshotError
from minidl.snapshots import file
from minidl.snapshots.file import Contents, DamagedError, grouped
from minidl.snapshots.folder import Folder
from minidl.solver.averaging import averages
from minidl.solver.experiment import Experiment
from minidl.solver.history import History
from minidl.solver.resuming import is_best
from minidl.solver.state import State
from minidl.text import say

# A loss this many times the first one may be on its way to infinity; after an orderly end, that is less likely.
SOARING, SOARING_AT_END = 10.0, 1000.0
_FIRST = 5  # iterations, whose losses are the measure for later ones
_SOARED = 1000  # an early loss this many times the very first is no such measure


class Saver:
    """Only rank 0 has one."""

    def __init__(self, folder: Folder, experiment: Experiment) -> None:
        self.folder, self._experiment = folder, experiment
        self._listing: list[tuple[int, Path]] | None = None  # the folder, as this run last left it
        self._saved: tuple[int, int] | None = None  # the iterations and validations in its newest snapshot
        self._best: Mapping[str, np.ndarray] = {}  # as last written to best.h5
        self._keeps_best = False

    def is_as_left(self) -> bool:
        """Whether no other run has written to the folder meanwhile."""
        return self.folder.snapshots() == self._listing

    def resumed(self, listing: list[tuple[int, Path]], state: State) -> None:
        """The run goes on with `state`, and the folder held `listing` just before that was chosen."""
        self._listing, self._best = listing, {}
        self._saved = _extent(state.history) if state.iteration in dict(listing) else None

    def begin(self, state: State, keeps_best: bool) -> None:
        """Before each `solve`. A fresh run starts from the present weights, whenever they were set."""
        parameters, best = self._experiment.core.parameters, self.folder.best
        if not (state.iteration or state.continues or self._saved):
            state.lineage = [self._experiment.digest(parameters)]
            state.figures_given = not parameters.assigned.isdisjoint(self._experiment.figures)
        if keeps_best and not self._best:
            self._check_best(state)
        elif not keeps_best and state.best_until == state.iteration and best.exists():
            say(f"Without KeepBest, {best} stays as it is. md.load of its folder will prefer later snapshots.")
        self._keeps_best = keeps_best

    def write(self, state: State, options: dict[str, Any], hurry: bool = False) -> None:
        if self._saved == _extent(state.history):
            return
        model, method = self._model(state, hurry), {name: np.asarray(each) for name, each in state.method.items()}
        shown = model.under("parameters") | averages(method, self._experiment.core.parameters)
        if (digest := self._experiment.digest(shown)) != state.lineage[-1]:
            state.lineage.append(digest)
        if self._keeps_best:
            state.best_until = state.iteration
        self.folder.write(state.iteration, replace(state, method=method).added_to(model, options))
        self._listing, self._saved = self.folder.snapshots(), _extent(state.history)

    def write_best(self, state: State, values: Mapping[str, np.ndarray]) -> None:
        is_saved = self._best and all(map(operator.is_, values.values(), self._best.values()))
        if values and not (is_saved and self.folder.best.exists()):
            model = self._model(state, hurry=True)
            model = Contents(model.header, {**model.arrays, **grouped("parameters", values)})
            if self._best or not file.holds(self.folder.best, model):  # a resumed run may have written it
                file.write(self.folder.best, model, self.folder.reads)
        self._best = values

    def prune(self, keep: int, history: History, soaring: float = SOARING) -> None:
        """Snapshots whose loss is over `soaring` times the first do not push out the good ones."""
        self.folder.prune(keep, spare=self._good(history, soaring)[:keep])
        self._listing = self.folder.snapshots()

    def way_on(self, history: History) -> str:
        """What to do after training has diverged."""
        if good := self._good(history, SOARING):
            return (
                f"The last good snapshot is {good[0]}. To go on from it with other settings, give it to the Solver "
                "as resume_from, with another snapshots folder."
            )
        for _, newest in self.folder.snapshots():
            return f"The last snapshot, {newest}, is finite, but the loss had soared by then. Start in another folder."
        return ""

    def _good(self, history: History, soaring: float) -> list[Path]:
        loss, ceiling = history.loss, _ceiling(history, soaring)
        listed = [(iteration, path) for iteration, path in self.folder.snapshots() if iteration <= len(loss)]
        return [path for n, path in listed if n == 0 or loss[min(n, len(loss) - 1)] <= ceiling]

    def _model(self, state: State, hurry: bool) -> Contents:
        model = self._experiment.core.as_model().contents()
        record = self._experiment.stored(hurry) | {"start": state.lineage[0]}
        return Contents(model.header | {"experiment": record}, model.arrays)

    def _check_best(self, state: State) -> None:
        """It may be all that is left of another experiment."""
        best, has_snapshots = self.folder.best, bool(self.folder.snapshots())
        if not best.exists():
            return
        try:
            there = file.read(best).header.get("experiment", {})
        except DamagedError:
            if has_snapshots:  # they hold the best weights too
                return
            raise
        with file.understood(best):
            is_same = there and (has_snapshots or not self._experiment.recorded_differences(there))
            if is_same and (
                there["start"] in state.lineage or is_best(self.folder, self._experiment, state.lineage[0])
            ):
                return
        raise SnapshotError(
            f"{best} comes from another experiment, and KeepBest would replace it. "
            "Move it away, or choose another snapshots folder."
        )


def is_sound(history: History) -> bool:
    """Whether a run had got under way, and its loss had not begun to soar."""
    return len(history.loss) > _FIRST and history.loss[-1] <= _ceiling(history, SOARING)


def _ceiling(history: History, soaring: float) -> float:
    first = np.abs(history.loss[:_FIRST])
    return soaring * first[first <= _SOARED * first[:1]].max(initial=0)


def _extent(history: History) -> tuple[int, int]:
    return len(history.loss), len(history.validation_iterations)
