"""Callbacks that copy the history to a CSV file or to TensorBoard."""

import csv
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import numpy as np

from minidl.arguments import PathLike, as_path
from minidl.atomic import replacing
from minidl.errors import ConfigError, import_extra
from minidl.solver.callbacks import Callback

if TYPE_CHECKING:
    from minidl.solver.solver import Solver

Row = tuple[int, dict[str, float]]  # an iteration, and its values by name


class _Log(Callback, ABC):
    """The history is the record, and a log only a view of it, written anew when a `solve` starts.

    So whatever a killed run logged after its last snapshot is gone, and nothing is logged twice.
    """

    every: int

    def __init__(self, path: PathLike, every: int = 100) -> None:
        self.path, self.every = as_path(path).absolute(), every

    def on_start(self, solver: "Solver") -> None:
        if solver.rank == 0:
            self._begin(solver)

    def on_interval(self, solver: "Solver") -> None:
        if solver.rank == 0:
            self._catch_up(solver)

    def on_validation(self, solver: "Solver", report: Mapping[str, Any]) -> None:
        self.on_interval(solver)

    @abstractmethod
    def _begin(self, solver: "Solver") -> None: ...

    @abstractmethod
    def _catch_up(self, solver: "Solver") -> None: ...

    def _rows(self, solver: "Solver", since: int = 0) -> Iterator[Row]:
        """Each `every`th iteration and each validation, from the iteration `since` on."""
        history, schedule = solver.history, solver.schedule
        first = int(np.searchsorted(history.validation_iterations, since))
        validated = {at: k for k, at in enumerate(history.validation_iterations[first:].tolist(), first)}
        due = range(self.every * max(1, math.ceil(since / self.every)), len(history.loss) + 1, self.every)
        for at in sorted({*due, *validated}):
            values = {}
            if at in due:
                values["loss"] = history.loss[at - self.every : at].mean()
                if at > solver.changed_at:  # before that, another schedule may have held
                    values["rate"] = schedule(at - 1)
            if at in validated:
                values |= {f"validation/{name}": each[validated[at]] for name, each in history.validation.items()}
            yield at, {name: float(value) for name, value in values.items() if not math.isnan(value)}


class CSVLog(_Log):
    """Keeps a CSV file with the mean loss of each `every` iterations, the rate, and each validation's scores."""

    def check(self, solver: "Solver") -> None:
        if self.path.exists() and not (self.path.is_file() and _is_log(self.path)):
            raise ConfigError(f"{self.path} exists and is not a log of minidl's. Give CSVLog another path.")

    def _begin(self, solver: "Solver") -> None:
        self._names = ["loss", "rate", *(f"validation/{name}" for name in solver.history.validation)]
        with replacing(self.path, ConfigError) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerow(["iteration", *self._names])
            self._write(file, solver, 0)

    def _catch_up(self, solver: "Solver") -> None:
        history = solver.history
        if self._validations < len(history.validation_iterations) and (
            self._next > solver.iteration or len(self._names) < 2 + len(history.validation)
        ):  # more for a row that is written, or a new column
            self._begin(solver)
        with self.path.open("a", encoding="utf-8", newline="") as file:
            self._write(file, solver, self._next)

    def _write(self, file: TextIO, solver: "Solver", since: int) -> None:
        rows = self._rows(solver, since)
        csv.writer(file).writerows([at, *(values.get(name, "") for name in self._names)] for at, values in rows)
        self._next, self._validations = solver.iteration + 1, len(solver.history.validation_iterations)


class TensorBoard(_Log):
    """Logs what `CSVLog` does to the folder `path`, for `tensorboard --logdir`. It replaces only its own files."""

    def check(self, solver: "Solver") -> None:
        import_extra("tensorboardX", "tensorboard")

    def _begin(self, solver: "Solver") -> None:
        from tensorboardX.event_file_writer import EventsWriter

        try:
            self.path.mkdir(parents=True, exist_ok=True)
            for old in self.path.glob("events.out.tfevents.*.minidl"):
                old.unlink()
            # A TensorBoard that is running reads a new name from the start, and an old one from where it left off.
            self._writer = EventsWriter(os.fspath(self.path / "events"), f".{time.time_ns()}.minidl")
        except OSError as error:
            raise ConfigError(f"TensorBoard cannot write to the folder {self.path}: {error.strerror}.") from error
        self._last: Row = (0, {})
        self._catch_up(solver)

    def _catch_up(self, solver: "Solver") -> None:
        from tensorboardX.proto.event_pb2 import Event

        for at, values in self._rows(solver, self._last[0]):
            logged = self._last[1] if at == self._last[0] else {}
            if new := [{"tag": name, "simple_value": value} for name, value in values.items() if name not in logged]:
                self._writer.write_event(Event(wall_time=time.time(), step=at, summary={"value": new}))
            self._last = at, values
        self._writer.flush()

    def on_end(self, solver: "Solver") -> None:
        if solver.rank == 0:
            vars(self).pop("_writer").close()


def _is_log(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(19) in (b"", b"iteration,loss,rate")
