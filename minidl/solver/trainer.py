"""Runs the compiled step over the batches, and keeps the net's weights finite."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from minidl.backends.base import Program
from minidl.data import Stream
from minidl.errors import DivergenceError
from minidl.graph import Step
from minidl.net.parameters import TrainingProgram, Weights
from minidl.snapshots.file import is_finite
from minidl.solver.averaging import AVERAGE
from minidl.solver.divergence import explain
from minidl.solver.experiment import Experiment
from minidl.solver.ranks import Ranks
from minidl.solver.schedules import Schedule
from minidl.solver.state import State
from minidl.solver.step import TrainingStep

CALL_SECONDS = 0.05
CHECK_SECONDS = 1.0
CHECK_FRACTION = 0.005  # of the time, at most, goes to checkpoints
LONG_SOLVE = 100  # iterations, beside which a checkpoint costs little
FEW_VALUES = 2**18  # in the weights and the method's state, of which a checkpoint takes about 0.3 ms
ARRAY_VALUES = 2**12  # that take as long to copy and check as an array of one


class Trainer:
    """Advances the net's weights, and the history and the method's part of `state`. Nothing else writes those.

    Updates are in place. So now and then it takes a checkpoint: a finite copy of the weights and the method's state,
    to which it can go back, and from which it can replay up to a bad step.
    """

    def __init__(
        self, experiment: Experiment, state: State, schedule: Callable[[State], Schedule], ranks: Ranks
    ) -> None:
        self.state, self.ranks = state, ranks
        self.schedule, self._schedule_of = schedule(state), schedule  # it may depend on the validations
        self.experiment, self._parameters = experiment, experiment.core.parameters
        names = (name + end for name in experiment.recipe.graph.parameters for end in ("", AVERAGE))
        since = {name: state.since.get(name, state.iteration) for name in names}
        self._step = step = TrainingStep(experiment.usual[1], since)
        state.since = {name: since[name] for name in step.counted}
        state.method = {
            name: each.reshape(step.state[name]) for name, each in state.method.items() if name in step.state
        }
        self._part = ranks.part(experiment.dataset.batch_size)
        self._rows = self._part.stop - self._part.start
        self._exchange = ranks.all_reduce if ranks.count > 1 else None
        self._bound = TrainingProgram(self._parameters, step.step, self._rows, self._exchange)
        for name, value in state.method.items():
            self._bound.program.write(name, value)
        self._checked_iteration, self._checked_weights = state.iteration, self._parameters.snapshot()
        self._check_at = time.perf_counter() + CHECK_SECONDS
        self._stream: Stream | None = None
        self._skipped, self._first_skipped = 0, ""
        self._per_call = 1
        self._mid_iteration = False
        self._thread: int | None = None  # that is running it
        self._overflow: DivergenceError | None = None  # met by a callback, which may have caught it
        self._ended_at = state.iteration - LONG_SOLVE  # the last `solve`. The first one compiles, so it counts as long.
        is_large = sum(prod(shape) + ARRAY_VALUES for shape in step.step.variables().values()) > FEW_VALUES
        self._defers = is_large and ranks.count == 1

    @contextmanager
    def running(self) -> Iterator[None]:
        self._thread, self._overflow = threading.get_ident(), None
        try:
            yield
        finally:
            self._thread = None
            self._close_stream()
            if self._mid_iteration:
                self._roll_back()

    def run(self, until: int) -> None:
        """Train for about 50 ms, and not past iteration `until`."""
        if self._overflow:
            raise self._overflow
        # A replay must not cross the point at which someone assigned weights.
        due = time.perf_counter() > self._check_at or not self._bound.is_current()
        plans = self.ranks.all_gather((self._per_call, due))
        if any(due for _, due in plans):
            self.checkpoint()
        per_call, start = plans[0][0], time.perf_counter()
        count = min(per_call, until - self.state.iteration)
        if not self._advance(count):
            raise self._diverged(self.state.iteration + 1)
        self._per_call = max(1, min(2 * per_call, int(CALL_SECONDS * count / (time.perf_counter() - start + 1e-9))))

    def checkpoint(self) -> None:
        """Bring `state.method` up to date, or raise a `DivergenceError` if it or a weight is not finite."""
        showed_average = bool(self._bound.shown)
        self.show_last()
        try:
            if self._checked_iteration == self.state.iteration:  # since then, only assignments, which are finite
                self._checked_weights = self._parameters.snapshot()
            elif not self._keep_if_finite():
                raise self._diverged(self.state.iteration)
        finally:
            if showed_average:
                self.show_average()

    def pause(self) -> None:
        """Before a validation, and after a short `solve`.

        A checkpoint of a large net takes as long as an iteration. So there, the check waits until the weights are read.
        """
        if not (self._defers and self._bound.is_current()):
            self.checkpoint()

    def end(self) -> None:
        """Of a `solve`."""
        if self._overflow:
            raise self._overflow
        ended_at, self._ended_at = self._ended_at, self.state.iteration
        if self._ended_at - ended_at < LONG_SOLVE:
            self.pause()
        else:
            self.checkpoint()

    def weights(self) -> Weights:
        """The net's, for use before it runs again."""
        return self._bound.lend() if self._thread == threading.get_ident() else self._parameters.snapshot()

    def show_average(self) -> None:
        """Let the net hold the average, if there is one. It stays in the program until it is read."""
        if averages := self._averages():
            if not self._bound.is_current():  # which `begin` is about to hide
                self._check_at = 0
            self._bound.begin()
            self._bound.commit(self._on_overflow, averages)

    def show_last(self) -> list[str]:
        """Undo `show_average`. Returns the parameters that were assigned in place of their average."""
        return self._bound.stop_showing(self._on_overflow) if self._bound.shown else []

    def restart_average(self, names: Iterable[str]) -> None:
        """From the present values of these parameters, which someone has assigned."""
        if assigned := self._averages().keys() & names:
            self.checkpoint()
        for name in assigned:
            value = self._parameters[name].reshape(self._step.state[name + AVERAGE])
            self._bound.program.write(name + AVERAGE, value)
            self.state.method[name + AVERAGE] = value

    def add_validation(self, scores: Mapping[str, float], on_interval: bool) -> None:
        self.state.history.add_validation(scores, on_interval)
        self.schedule = self._schedule_of(self.state)

    def recover(self) -> None:
        """After an error within an iteration, get back to the end of the one before, or else to the checkpoint."""
        if self._mid_iteration:
            last, history = self.state.iteration, self.state.history
            self._roll_back()
            with suppress(Exception), self.ranks.together():
                self._advance(last - self.state.iteration)
            if self._mid_iteration:
                self._roll_back()
            self.state.history = history.until(self.state.iteration)  # with the validations that were not replayed

    def skipped_rows(self) -> str:
        """A sentence on the bad rows passed over since the last call, if there were any."""
        counts, firsts = zip(*self.ranks.all_gather((self._skipped, self._first_skipped)), strict=True)
        self._skipped, self._first_skipped = 0, ""
        if not any(counts):
            return ""
        example = next(filter(None, firsts))
        return f"Training skipped {sum(counts):,} bad rows, counted each time they were due. For one, {example}."

    def _averages(self) -> dict[str, str]:
        """The variable of each parameter's average, once that has begun."""
        begun = (name for name, since in self.state.since.items() if since < self.state.iteration)
        return {name.removesuffix(AVERAGE): name for name in begun if name.endswith(AVERAGE)}

    def _on_overflow(self) -> None:
        """Raise at whoever asks for the weights. Another thread, or one rank of several, gets earlier ones instead."""
        if self.ranks.count == 1 and self._thread in (None, threading.get_ident()):
            try:
                self.checkpoint()
            except DivergenceError as error:
                self._overflow = error
                raise

    def _advance(self, iterations: int) -> bool:
        """Whether every loss was finite. If not, the history stops before the first that was not."""
        parts, history = self._step.accumulate, self.state.history
        step, unfinished = self.state.iteration * parts, np.zeros(0)
        end = step + iterations * parts
        if self._stream is None:
            self._stream = self.experiment.stream(step, self.ranks)
        try:
            self._bound.begin()
            while step < end:
                count = min(end - step, *self.ranks.all_gather(self._stream.ready()))
                run = self._run_long if self.experiment.is_long(self._stream) else self._bound.program.run
                feeds = self._stream.take(count) | self._step.tables(self.schedule, step, count)
                self._mid_iteration = True
                with self.ranks.aborting():
                    found = run(feeds, count, self._rows, step, self._part.start)["loss"]
                step += count
                found, unfinished = np.split(np.append(unfinished, found), [len(unfinished) + count - step % parts])
                with np.errstate(all="ignore"):
                    losses = found.reshape(-1, parts).mean(axis=1)
                if not is_finite(losses):
                    history.add_losses(losses[: next(i for i, loss in enumerate(losses) if not is_finite(loss))])
                    return False
                history.add_losses(losses)
                self._mid_iteration = len(unfinished) > 0
        finally:
            if not self._mid_iteration:
                self._bound.commit(self._on_overflow)
        return True

    @cached_property
    def _long(self) -> tuple[Step, Program]:
        step = TrainingStep(self.experiment.recipe, self.state.since).step
        return step, self._parameters.backend.compile(step, self._rows, self._exchange)

    def _run_long(self, *arguments: Any) -> dict[str, np.ndarray]:
        """The rare batch with a very long row has a program of its own, which borrows the variables."""
        (step, long), usual = self._long, self._bound.program
        for name in step.variables():
            long.write(name, usual.copy(name))
        outputs = long.run(*arguments)
        for name in step.updates:
            usual.write(name, long.copy(name))
        return outputs

    def _close_stream(self) -> None:
        if self._stream is not None:
            self._skipped += self._stream.skipped
            self._first_skipped = self._first_skipped or self._stream.first_skipped or ""
            self._stream.close()
            self._stream = None

    def _keep_if_finite(self) -> bool:
        start, method = time.perf_counter(), {name: self._bound.program.copy(name) for name in self._step.state}
        finite = self._bound.hand_over() and all(map(is_finite, method.values()))
        now = time.perf_counter()
        self._check_at = now + max(CHECK_SECONDS, (now - start) / CHECK_FRACTION)
        if finite := all(self.ranks.all_gather(finite)):
            self._checked_iteration, self._checked_weights = self.state.iteration, self._parameters.snapshot()
            self.state.method = method
        return finite

    def _roll_back(self) -> None:
        self._close_stream()
        self._bound.roll_back(self._checked_weights)
        for name, shape in (self._step.state | self._step.sums).items():
            self._bound.program.write(name, self.state.method.get(name, np.zeros(shape)))
        self.state.history = self.state.history.until(self._checked_iteration)
        self._mid_iteration = False

    def _diverged(self, bad: int) -> DivergenceError:
        """Something is not finite after `bad` iterations. Go back to just before the first of which that is so."""
        state, history, back = self.state, self.state.history, 1
        self._roll_back()
        while bad > state.iteration + 1:
            guess = max(bad - back, (state.iteration + bad) // 2)  # it is seldom far back
            if not (self._advance(guess - state.iteration) and self._keep_if_finite()):
                bad, back = min(guess, state.iteration + 1), 2 * back
                self._roll_back()
        self._close_stream()
        state.history = history.until(state.iteration)  # with the validations that were not replayed
        return explain(self.experiment, self.schedule, state)
