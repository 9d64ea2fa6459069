"""One `solve`: iterations, and between them validations, callbacks and snapshots."""

import os
import time
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from minidl.errors import DivergenceError
from minidl.solver.callbacks import SolverView
from minidl.solver.epochs import Interval, next_due
from minidl.solver.progress import Progress
from minidl.solver.saving import SOARING, SOARING_AT_END, Saver, is_sound
from minidl.solver.signals import insists
from minidl.solver.trainer import Trainer

SNAPSHOT_SECONDS = 180.0


class Loop:
    """`saver` is None where there is no folder to write to, and on every rank but the first."""

    def __init__(self, solver: SolverView, trainer: Trainer, saver: Saver | None, total: int) -> None:
        self._solver, self._trainer, self._saver, self._total = solver, trainer, saver, total
        self._state, self._ranks, self._process = trainer.state, trainer.ranks, os.getpid()
        self._progress = Progress(self._state.iteration, total, solver.progress and solver.rank == 0)
        self._snapshot_at = time.monotonic() + SNAPSHOT_SECONDS
        self._per_epoch = trainer.experiment.iterations_per_epoch
        self._unpruned = False

    def train(self, signals: list[int]) -> bool:
        """Whether it got to the end before one of `signals` arrived."""
        with self._trainer.running():
            try:
                with self._ranks.together(), self._progress:
                    finished = self._iterate(signals)
                    self._trainer.end()
            except BaseException as error:
                if self._can_wait(error):
                    self._save_after(error)
                raise
            self._save_last(SOARING_AT_END, hurry=not finished)
        if self._saver and not finished:
            self._solver.say(f"Interrupted. Iteration {self._state.iteration} is saved in {self._solver.snapshots}.")
        if skipped := self._trainer.skipped_rows():
            self._solver.say(skipped)
        return finished

    def _iterate(self, signals: list[int]) -> bool:
        solver, state = self._solver, self._state
        intervals = [solver.validate_every, solver.snapshot_every, *(each.every for each in solver.callbacks)]
        if not len(state.history.validation_iterations) or self._is_due(solver.validate_every):
            self._validate()
        while state.iteration < self._total and self._goes_on(signals):
            stops = (next_due(each, state.iteration, self._per_epoch) for each in intervals if each)
            self._trainer.run(min([self._total, *stops]))
            if self._saver and self._unpruned:  # only now is the loss at the newest snapshot's weights known
                self._saver.prune(solver.keep, state.history)
                self._unpruned = False
            due = [partial(each.on_interval, solver) for each in solver.callbacks if self._is_due(each.every)]
            self._call_all([self._show, *[self._validate] * self._is_due(solver.validate_every), *due])
            late = self._ranks.all_gather(time.monotonic() > self._snapshot_at)[0]
            saves = self._is_due(solver.snapshot_every) if solver.snapshot_every else late
            if saves and state.iteration < self._total:
                self._snapshot()
        if finished := state.iteration == self._total or solver.stopped:
            self._validate()
        return finished

    def _goes_on(self, signals: list[int]) -> bool:
        """A stop or a signal on one rank counts for all."""
        stops, caught = zip(*self._ranks.all_gather((self._solver.stopped, signals[:1])), strict=True)
        if any(stops):
            self._solver.stop(f"rank {stops.index(True)} asked for it")
        signals.extend(number for each in caught for number in each)
        return not any(stops) and not any(caught)

    def _is_due(self, interval: Interval | None) -> bool:
        now = self._state.iteration
        return interval is not None and next_due(interval, now - 1, self._per_epoch) == now

    def _show(self) -> None:
        self._progress.show(self._state.history, self._trainer.schedule, last=self._state.iteration == self._total)

    def _validate(self) -> None:
        solver, state = self._solver, self._state
        if not solver.validate_every or state.iteration in state.history.validation_iterations[-1:]:
            return
        self._trainer.pause()
        if test_data := self._trainer.experiment.test_data:
            test_data.refuse_change()  # or the scores of one run would come from different rows
        self._trainer.show_average()
        try:
            report = solver.evaluate()
            scores = {name: float(score) for name, score in report.items() if np.ndim(score) == 0}
            if not np.isfinite(list(scores.values())).all():
                self._trainer.checkpoint()  # the weights may be the cause
            self._trainer.add_validation(scores, on_interval=self._is_due(solver.validate_every))
            calls = (partial(each.on_validation, solver, report) for each in solver.callbacks)
            self._call_all([partial(self._progress.validated, state.iteration, scores), *calls])
        finally:
            self._trainer.show_last()

    def _call_all(self, calls: Iterable[Callable[[], None]]) -> None:
        """If one fails, the others still run: this iteration will be saved, and a resumed run does not repeat it."""
        errors = []
        for call in calls:
            try:
                with self._ranks.together():
                    call()
            except BaseException as error:
                if isinstance(error, DivergenceError) or not self._can_wait(error):
                    raise
                errors.append(error)
        if errors:
            raise errors[0]

    def _can_wait(self, error: BaseException) -> bool:
        """Not at a second Ctrl-C, nor in a child that a callback forked and that now exits through here."""
        return not insists(error) and os.getpid() == self._process

    def _snapshot(self, hurry: bool = False) -> None:
        solver = self._solver
        if solver.snapshots:
            self._trainer.checkpoint()
            with self._ranks.together():
                if self._saver:
                    options = {name: getattr(solver, name) for name in ("keep", "snapshot_every", "validate_every")}
                    self._saver.write(self._state, options, hurry)
            self._snapshot_at, self._unpruned = time.monotonic() + SNAPSHOT_SECONDS, True

    def _save_last(self, soaring: float, hurry: bool) -> None:
        self._snapshot(hurry)
        with self._ranks.together():
            if self._saver:
                self._saver.prune(self._solver.keep, self._state.history, soaring)

    def _save_after(self, error: BaseException) -> None:
        """Weights on their way to infinity are not saved: they would only stand in the way of the next attempt."""
        state, diverged = self._state, isinstance(error, DivergenceError)
        try:
            self._trainer.recover()
            if is_sound(state.history) if diverged else state.iteration:
                self._save_last(SOARING, hurry=False)
                if self._saver:
                    error.add_note(f"Iteration {state.iteration} is saved in {self._solver.snapshots}.")
        except Exception as second:
            if str(second) != str(error):
                error.add_note(f"The last iteration could not be saved: {second}")
        if diverged:
            way_on = self._saver and self._saver.way_on(state.history)
            error.args = (f"{error} {way_on or 'There is no good snapshot to go back to.'}",)
