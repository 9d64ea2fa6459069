"""Code of your own that runs during training, and `KeepBest`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from minidl.arguments import Checked
from minidl.errors import ConfigError, SnapshotError
from minidl.layers.fields import Count, NonNegative, check_fields
from minidl.net import Net
from minidl.solver.averaging import substituted
from minidl.solver.epochs import Interval, checked_interval
from minidl.solver.history import History
from minidl.solver.schedules import Schedule

_BEST = "best/"


class SolverView(Protocol):
    """What callbacks and the loop use of an `md.Solver`, which documents each member."""

    net: Net
    snapshots: Path | None
    resume_from: Path | None
    snapshot_every: Interval | None
    validate_every: Interval | None
    callbacks: tuple["Callback", ...]
    keep: int
    progress: bool
    rank: int
    stopped: bool

    @property
    def iteration(self) -> int: ...
    @property
    def history(self) -> History: ...
    @property
    def schedule(self) -> Schedule: ...
    @property
    def changed_at(self) -> int: ...
    @property
    def best_until(self) -> int: ...
    @property
    def memories(self) -> Mapping[str, Mapping[str, Any]]: ...
    def trained(self, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]: ...
    def memory(self, callback: "Callback") -> dict[str, Any]: ...
    def stop(self, reason: str) -> None: ...
    def say(self, message: str) -> None: ...
    def evaluate(self) -> Mapping[str, Any]: ...
    def higher_is_better(self, metric: str, asked_by: object) -> bool: ...
    def save_best(self, values: dict[str, np.ndarray]) -> None: ...


class Callback(Checked):
    """Override the methods that you need. What must survive a resume goes into `solver.memory(self)`."""

    every: Interval | None = None
    """How often `on_interval` is called: a number of iterations, `"epoch"`, or a text such as `"5 epochs"`."""

    @property
    def key(self) -> str:
        """The name under which snapshots hold its memory."""
        return type(self).__name__

    def check(self, solver: SolverView) -> None:
        """When the solver is made: raise a `ConfigError` if the callback cannot work with it."""

    def on_resume(self, solver: SolverView) -> None:
        """After a snapshot has been loaded."""

    def on_start(self, solver: SolverView) -> None:
        """At the start of each `solve`."""

    def on_validation(self, solver: SolverView, report: Mapping[str, Any]) -> None:
        """After each validation, which is in `solver.history` by then."""

    def on_interval(self, solver: SolverView) -> None:
        """After each `every` iterations: after the validation and before the snapshot, if those are due too."""

    def on_end(self, solver: SolverView) -> None:
        """However `solve` ends, after its last snapshot."""

    def weights_to_leave(self, solver: SolverView) -> dict[str, Any]:
        """Parameters that the net is to hold between one `solve` and the next, in place of the last iteration's."""
        return {}


class Every(Callback):
    """Calls `function(solver)` after each `iterations` iterations, or each `"epoch"` or `"5 epochs"`."""

    def __init__(self, iterations: Interval, function: Callable[[Any], object]) -> None:
        self.every, self.function = checked_interval(self, "iterations", iterations), function
        self.require("function", callable(function), "a function that takes the solver")

    def on_interval(self, solver: SolverView) -> None:
        self.function(solver)


@dataclass(frozen=True)
class KeepBest(Callback):
    """Keeps the weights with the best validation `metric` in `best.h5`, and leaves them in the net at the end.

    With `patience`, training stops once that many validations in a row have not beaten the best before them by
    more than `min_delta`. The metric itself knows whether more or less is better.
    """

    metric: str
    patience: Count | None = None
    min_delta: NonNegative = 0

    def __post_init__(self) -> None:
        self.require("metric", isinstance(self.metric, str), "the name of a loss or metric layer")
        check_fields(self)

    @property
    def key(self) -> str:
        return f"KeepBest {self.metric}"

    def check(self, solver: SolverView) -> None:
        solver.higher_is_better(self.metric, asked_by=self)
        if sum(isinstance(each, KeepBest) for each in solver.callbacks) > 1:
            raise ConfigError("A solver takes one KeepBest: there is one best.h5, and one net to leave it in.")

    def on_resume(self, solver: SolverView) -> None:
        """The test data may have changed, and a new score can only be held against one on the same rows."""
        memory = solver.memory(self)
        if not memory:  # the best by another metric is in best.h5, and must be beaten like any other
            for earlier in (each for key, each in solver.memories.items() if key.startswith("KeepBest ") and each):
                memory.update(earlier, gain=-math.inf)
        best, unwatched = self.weights_to_leave(solver), solver.best_until < solver.iteration
        if any(np.ndim(memory.get(name, 0)) for name in ("gain", "since", "baseline")) or (
            best and "gain" not in memory
        ):
            raise SnapshotError(f"The snapshot's record of {self} is damaged. Resume without that callback.")
        afresh = unwatched or solver.changed_at == solver.iteration
        if best:
            with substituted(solver.net.parameters, best):
                gain = self._gain(solver, solver.evaluate())
            if not math.isclose(gain, memory["gain"], rel_tol=1e-5) and math.isfinite(gain):
                memory["gain"], afresh = gain, True
        if unwatched:  # the run has gone on without KeepBest
            self._keep_if_best(solver, solver.evaluate())
        if afresh and "gain" in memory:  # patience starts again
            memory.update(since=solver.iteration + 1, baseline=memory["gain"])

    def on_start(self, solver: SolverView) -> None:
        """A run that was killed may have left a best.h5 from after its last snapshot."""
        solver.save_best(self.weights_to_leave(solver))
        self._stop_if_stalled(solver)

    def on_validation(self, solver: SolverView, report: Mapping[str, Any]) -> None:
        if self._keep_if_best(solver, report):
            solver.save_best(self.weights_to_leave(solver))
        self._stop_if_stalled(solver)

    def weights_to_leave(self, solver: SolverView) -> dict[str, Any]:
        saved = solver.memory(self).items()
        return solver.trained({name.removeprefix(_BEST): each for name, each in saved if name.startswith(_BEST)})

    def _gain(self, solver: SolverView, report: Mapping[str, Any]) -> float:
        """The score, with the sign that makes more better."""
        return float(report[self.metric]) * (1 if solver.higher_is_better(self.metric, asked_by=self) else -1)

    def _keep_if_best(self, solver: SolverView, report: Mapping[str, Any]) -> bool:
        memory, gain = solver.memory(self), self._gain(solver, report)
        if is_best := bool(gain > memory.get("gain", -math.inf)):
            memory.update({_BEST + name: each for name, each in solver.trained(solver.net.parameters).items()})
            memory.update(gain=gain, iteration=solver.iteration)
        return is_best

    def _stop_if_stalled(self, solver: SolverView) -> None:
        if self.patience is None:
            return
        memory, higher = solver.memory(self), solver.higher_is_better(self.metric, asked_by=self)
        since, baseline = memory.get("since", solver.changed_at), memory.get("baseline", -math.inf)
        _, stalled = solver.history.stalls(self.metric, higher, since, self.min_delta, baseline)
        if len(stalled) and stalled[-1] >= self.patience:
            solver.stop(f"{self.metric} has not improved in {stalled[-1]} validations")
