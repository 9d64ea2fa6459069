"""One `solve`: iterations, and between them validations, callbacks and snapshots."""

import time
from typing import TYPE_CHECKING

import numpy as np

from minidl.errors import DivergenceError
from minidl.solver.progress import Progress
from minidl.solver.run import Run, State
from minidl.solver.trainer import Trainer

if TYPE_CHECKING:
    from minidl.solver.solver import Solver

SNAPSHOT_SECONDS = 180.0
# A loss this many times the first one may be on its way to infinity; after an orderly end, that is less likely.
SOARING, SOARING_AT_END = 10.0, 1000.0


class Loop:
    """`run` is None where there is no folder to write to, and on every rank but the first."""

    def __init__(self, solver: "Solver", trainer: Trainer, run: Run | None, state: State, total: int) -> None:
        self._solver, self._trainer, self._run, self._state, self._total = solver, trainer, run, state, total
        self._progress = Progress(trainer.iteration, total, solver.progress and solver.rank == 0)
        self._snapshot_at = time.monotonic() + SNAPSHOT_SECONDS
        self._unpruned = False

    def train(self, signals: list[int]) -> bool:
        """Whether it got to the end before one of `signals` arrived."""
        try:
            with self._trainer.running():
                try:
                    with self._progress:
                        finished = self._iterate(signals)
                except KeyboardInterrupt:  # raised by the user's own code, unless a second Ctrl-C insists
                    if not signals and self._trainer.ranks.count == 1:
                        self._finish(interrupted=True)
                    raise
                self._finish(interrupted=not finished)
        except DivergenceError as error:
            error.args = (f"{error} {self._way_on()}",)
            raise
        if skipped := self._trainer.skipped_rows():
            self._solver.say(skipped)
        return finished

    def _iterate(self, signals: list[int]) -> bool:
        solver, trainer = self._solver, self._trainer
        intervals = [solver.validate_every, solver.snapshot_every, *(each.every for each in solver.callbacks)]
        if not len(trainer.history.validation_iterations) or self._is_due(solver.validate_every):
            self._validate()
        while trainer.iteration < self._total and self._goes_on(signals):
            trainer.run(min([self._total, *((trainer.iteration // each + 1) * each for each in intervals if each)]))
            if self._run and self._unpruned:  # only now is the loss at the newest snapshot's weights known
                self._run.prune(solver.keep, trainer.history, SOARING)
                self._unpruned = False
            self._progress.show(trainer.history, trainer.schedule, last=trainer.iteration == self._total)
            self._attend()
        if finished := trainer.iteration == self._total or solver.stopped:
            self._validate()
        return finished

    def _goes_on(self, signals: list[int]) -> bool:
        """A stop or a signal on one rank counts for all."""
        stops, caught = zip(*self._trainer.ranks.share((self._solver.stopped, signals[:1])), strict=True)
        self._solver.stopped = any(stops)
        signals.extend(number for each in caught for number in each)
        return not any(stops) and not any(caught)

    def _attend(self) -> None:
        solver = self._solver
        if self._is_due(solver.validate_every):
            self._validate()
        for callback in solver.callbacks:
            if self._is_due(callback.every):
                callback.on_interval(solver)
        late = self._trainer.ranks.first(time.monotonic() > self._snapshot_at)
        due = self._is_due(solver.snapshot_every) if solver.snapshot_every else late
        if due and self._trainer.iteration < self._total:
            self._snapshot()

    def _is_due(self, interval: int | None) -> bool:
        return interval is not None and self._trainer.iteration % interval == 0

    def _validate(self) -> None:
        solver, trainer = self._solver, self._trainer
        if not solver.validate_every or trainer.iteration in trainer.history.validation_iterations[-1:]:
            return
        trainer.checkpoint()
        report = solver.evaluate()
        scores = {name: float(score) for name, score in report.items() if np.ndim(score) == 0}
        trainer.history.add_validation(scores, on_interval=self._is_due(solver.validate_every))
        trainer.schedule = solver.schedule
        self._progress.validated(trainer.iteration, scores)
        for callback in solver.callbacks:
            callback.on_validation(solver, report)

    def _snapshot(self) -> None:
        if self._solver.snapshots:
            checkpoint = self._trainer.checkpoint(fresh=bool(self._solver.callbacks))  # they may have set weights
            self._state.method, self._state.history = checkpoint.state, self._trainer.history
            if self._run and not self._run.has_saved(self._trainer.history):
                options = {name: getattr(self._solver, name) for name in ("keep", "snapshot_every", "validate_every")}
                self._run.write(self._state, options)
                self._unpruned = True
            self._snapshot_at = time.monotonic() + SNAPSHOT_SECONDS

    def _finish(self, interrupted: bool) -> None:
        solver, trainer = self._solver, self._trainer
        trainer.checkpoint()
        self._snapshot()
        if self._run:
            self._run.prune(solver.keep, trainer.history, SOARING_AT_END)
            if interrupted:
                solver.say(f"Interrupted. Iteration {trainer.iteration} is saved in {solver.snapshots}.")

    def _way_on(self) -> str:
        if self._run and (good := self._run.last_good(self._trainer.history, SOARING)):
            return (
                f"The last good snapshot is {good}. To go on from it with other settings, give it to the Solver "
                "as resume_from, with another snapshots folder."
            )
        if self._run and (newest := self._run.newest_path()):
            return f"The last snapshot, {newest}, is finite, but the loss had soared by then. Start in another folder."
        return "There is no good snapshot to go back to."
