"""The state of training, and how a snapshot holds it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from minidl.errors import ConfigError
from minidl.snapshots import file
from minidl.snapshots.file import Contents, grouped, is_finite
from minidl.snapshots.model import readings
from minidl.solver.averaging import AVERAGE, LAST, exchanged
from minidl.solver.history import History


@dataclass
class State:
    """All that a solver needs, beside the net's weights, to go on as if it had never stopped."""

    history: History = field(default_factory=History)
    method: dict[str, Any] = field(default_factory=dict)  # arrays or a program's copies, as of the last checkpoint
    since: dict[str, int] = field(default_factory=dict)  # when the method began to update each parameter
    memories: dict[str, dict[str, Any]] = field(default_factory=dict)  # of the callbacks
    lineage: list[int] = field(default_factory=list)  # digests of the starting weights, then of each snapshot's
    figures_given: bool = False  # measured parameters, such as Standardize's, were assigned at the start instead
    continues: dict[str, Any] = field(default_factory=dict)  # the snapshot that `resume_from` named
    changed_at: int = 0  # when `resume_from` last changed the experiment
    best_until: int = -1  # the iteration up to which KeepBest has watched the run

    @property
    def iteration(self) -> int:
        return len(self.history.loss)

    def added_to(self, model: Contents, options: dict[str, Any]) -> Contents:
        """A snapshot. `options` are for `minidl train`, which continues the run without its script."""
        plain = ("iteration", "since", "figures_given", "continues", "changed_at", "best_until")
        solver = {name: getattr(self, name) for name in plain} | {"callbacks": list(self.memories), "options": options}
        values, method = exchanged(model.under("parameters"), self.method, AVERAGE, LAST)
        arrays = {**model.arrays, **grouped("parameters", values), "lineage": np.array(self.lineage, np.int64)}
        arrays |= grouped("history", self.history.arrays())
        arrays |= grouped("method", method)
        for number, (callback, memory) in enumerate(self.memories.items()):
            arrays |= grouped(f"callbacks/{number}", {name: _numbers(callback, name, memory[name]) for name in memory})
        return Contents(model.header | {"solver": solver}, arrays)


def _numbers(callback: str, name: str, value: Any) -> np.ndarray:
    try:
        if (array := np.asarray(value)).dtype.kind in "biuf":
            return array
    except ValueError:  # rows of unequal lengths
        pass
    raise ConfigError(f"No snapshot can hold {name!r} in the memory of {callback}: it must be a number or an array.")


class Snapshot:
    """A file that has been read."""

    def __init__(self, path: Path, contents: Contents) -> None:
        self.path, self.readings = path, readings(path, contents)
        with file.understood(path):
            self.values, method = exchanged(contents.under("parameters"), contents.under("method"), LAST, AVERAGE)
            self.experiment, solver = contents.header["experiment"], contents.header["solver"]
            self.state = state = State(
                History(contents.under("history")),
                method,
                {name: int(iteration) for name, iteration in solver["since"].items()},
                {name: contents.under(f"callbacks/{number}") for number, name in enumerate(solver["callbacks"])},
                [int(digest) for digest in contents.arrays["lineage"]],
                bool(solver["figures_given"]),
                dict(solver["continues"]),
                int(solver["changed_at"]),
                int(solver["best_until"]),
            )
            self.digest = state.lineage[-1]
            if not all(isinstance(name, str) for name in state.memories):
                raise ValueError("one of its callbacks has no name")
            if not all(map(is_finite, [*self.values.values(), *state.method.values()])):
                raise ValueError("it holds NaN or infinity")
            if any(each.size != self.values[name.rpartition(":")[0]].size for name, each in state.method.items()):
                raise ValueError("its method's state does not fit its parameters")
            if state.history.loss.ndim != 1 or not all(0 <= n <= state.iteration for n in state.since.values()):
                raise ValueError("its history does not fit its solver's state")
