"""Code of your own that runs during training, and `KeepBest`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.errors import ConfigError, SnapshotError
from minidl.solver.arguments import at_least_zero, require, whole

if TYPE_CHECKING:
    from minidl.solver.solver import Solver

_BEST = "best/"


class Callback:
    """Override the methods that you need. What must survive a resume goes into `solver.memory(self)`."""

    every: int | None = None
    """`on_interval` is called when the number of iterations done is a multiple of this."""

    @property
    def key(self) -> str:
        """The name under which snapshots hold its memory."""
        return type(self).__name__

    def check(self, solver: "Solver") -> None:
        """When the solver is made: raise a `ConfigError` if the callback cannot work with it."""

    def on_resume(self, solver: "Solver") -> None:
        """After a snapshot has been loaded."""

    def on_start(self, solver: "Solver") -> None:
        """At the start of each `solve`."""

    def on_validation(self, solver: "Solver", report: Mapping[str, Any]) -> None:
        """After each validation, which is in `solver.history` by then."""

    def on_interval(self, solver: "Solver") -> None:
        """After each `every` iterations: after the validation and before the snapshot, if those are due too."""

    def on_end(self, solver: "Solver") -> None:
        """However `solve` ends, after its last snapshot."""

    def weights_to_leave(self, solver: "Solver") -> dict[str, Any]:
        """Parameters that the net is to hold between one `solve` and the next, in place of the last iteration's."""
        return {}


class Every(Callback):
    """Calls `function(solver)` after each `iterations` iterations."""

    def __init__(self, iterations: int, function: Callable[["Solver"], object]) -> None:
        require(self, "function", function, callable(function), "a function that takes the solver")
        self.every, self.function = whole(self, "iterations", iterations), function

    def on_interval(self, solver: "Solver") -> None:
        self.function(solver)


@dataclass(frozen=True)
class KeepBest(Callback):
    """Keeps the weights with the best validation `metric` in `best.h5`, and leaves them in the net at the end.

    With `patience`, training stops once that many validations in a row have not beaten the best before them by
    more than `min_delta`. The metric itself knows whether more or less is better.
    """

    metric: str
    patience: int | None = None
    min_delta: float = 0

    def __post_init__(self) -> None:
        require(self, "metric", self.metric, isinstance(self.metric, str), "the name of a loss or metric layer")
        at_least_zero(self, "min_delta")
        if self.patience is not None:
            whole(self, "patience", self.patience)

    @property
    def key(self) -> str:
        return f"KeepBest {self.metric}"

    def check(self, solver: "Solver") -> None:
        solver.higher_is_better(self.metric, asked_by=self)
        if sum(isinstance(each, KeepBest) for each in solver.callbacks) > 1:
            raise ConfigError("A solver takes one KeepBest: there is one best.h5, and one net to leave it in.")

    def on_resume(self, solver: "Solver") -> None:
        """The test data may have changed, and a new score can only be held against one on the same rows."""
        memory, parameters = solver.memory(self), solver.net.parameters
        best = self.weights_to_leave(solver)
        if any(np.ndim(memory.get(name, 0)) for name in ("gain", "record", "stalled")) or (
            best and "gain" not in memory
        ):
            raise SnapshotError(f"The snapshot's record of {self} is damaged. Resume without that callback.")
        if best:
            last = {name: parameters[name] for name in best}
            parameters.update(best)
            try:
                gain = self._gain(solver, solver.evaluate())
            finally:
                parameters.update(last)
            if not math.isclose(gain, memory["gain"], rel_tol=1e-5) and math.isfinite(gain):
                memory["gain"] = memory["record"] = gain
            if solver.changed_at == solver.iteration:  # new settings get their own chance
                memory["stalled"] = 0

    def on_start(self, solver: "Solver") -> None:
        solver.save_best(
            self.weights_to_leave(solver)
        )  # a run that was killed may have got further than its last snapshot
        self._stop_if_stalled(solver)

    def on_validation(self, solver: "Solver", report: Mapping[str, Any]) -> None:
        memory, gain = solver.memory(self), self._gain(solver, report)
        if gain > memory.get("gain", -math.inf):
            memory.update({_BEST + name: solver.net.parameters[name] for name in solver.parameter_names})
            memory.update(gain=gain, iteration=solver.iteration)
            solver.save_best(self.weights_to_leave(solver))
        # A validation at the end of a `solve` does not count, or stopping would depend on where the run paused.
        if solver.validate_every and solver.iteration % solver.validate_every == 0:
            record = memory.get("record", -math.inf)
            memory["stalled"] = 0 if gain > record + self.min_delta else memory.get("stalled", 0) + 1
            if gain > record + self.min_delta:
                memory["record"] = gain
            self._stop_if_stalled(solver)

    def _gain(self, solver: "Solver", report: Mapping[str, Any]) -> float:
        """The score, with the sign that makes more better."""
        return float(report[self.metric]) * (1 if solver.higher_is_better(self.metric, asked_by=self) else -1)

    def weights_to_leave(self, solver: "Solver") -> dict[str, Any]:
        saved = solver.memory(self).items()
        return solver.fitting({name.removeprefix(_BEST): each for name, each in saved if name.startswith(_BEST)})

    def _stop_if_stalled(self, solver: "Solver") -> None:
        memory = solver.memory(self)
        if self.patience is not None and memory.get("stalled", 0) >= self.patience:
            solver.stop(f"{self.metric} has not improved in {memory['stalled']} validations")
