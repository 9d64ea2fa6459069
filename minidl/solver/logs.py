"""Callbacks that copy the history to a CSV file or to TensorBoard."""

import csv
import io
import math
import os
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from minidl.arguments import PathLike, as_path
from minidl.atomic import free_name, replacing
from minidl.errors import ConfigError, import_extra
from minidl.solver.callbacks import Callback, SolverView

Row = tuple[int, dict[str, float]]  # an iteration, and its values by name
Entry = tuple[int, str, float]  # one of those values, rounded to float32


class _Log(Callback):
    """The history is the record, and a log only a view of it.

    A solver writes its log anew when it first starts, so nothing is logged twice, and later appends to it. What it
    finds there of another run is moved aside.
    """

    every: int

    def __init__(self, path: PathLike, every: int = 100) -> None:
        self.path, self.every = as_path(path).absolute(), every
        self.require_whole("every")
        self._last: Row = (0, {})  # as far as it is written
        self._left: tuple[Any, Any] = None, None  # the run's memory and the files' stamps, after the last `solve`

    def on_start(self, solver: SolverView) -> None:
        if solver.rank == 0:
            with self._writing():
                memory, stamps = self._left
                if memory is not solver.memory(self) or stamps != self._stamps() or self._last[0] > solver.iteration:
                    self._keep_other_run(solver)
                    self._last = 0, {}
                    self._begin(solver)
                # It stays open, so that this run keeps writing to its own file if another moves that aside.
                self._file = self._files()[-1].open("r+b", buffering=0)
                self._file.seek(0, os.SEEK_END)
                self._left = solver.memory(self), None
            self.on_interval(solver)

    def on_interval(self, solver: SolverView) -> None:
        if solver.rank == 0:
            with self._writing():
                self._append(solver, [row for row in self._rows(solver, self._last[0]) if row != self._last])

    def on_validation(self, solver: SolverView, report: Mapping[str, Any]) -> None:
        self.on_interval(solver)

    def on_end(self, solver: SolverView) -> None:
        if solver.rank == 0:
            with self._writing(), vars(self).pop("_file") as file:
                self._left = self._left[0], [_stamp(os.fstat(file.fileno()))]

    @abstractmethod
    def _files(self) -> list[Path]:
        """Those that exist."""

    @abstractmethod
    def _read(self, content: bytes) -> Iterator[Row]: ...

    @abstractmethod
    def _move_aside(self) -> Path: ...

    @abstractmethod
    def _begin(self, solver: SolverView) -> None:
        """Replace the files by one with no rows."""

    @abstractmethod
    def _append(self, solver: SolverView, rows: list[Row]) -> None:
        """The first row may be `_last` with more values."""

    def _rows(self, solver: SolverView, since: int = 0) -> Iterator[Row]:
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

    def _keep_other_run(self, solver: SolverView) -> None:
        """Nothing logged may be lost, but for what this very run logged after its last snapshot and will repeat."""
        own = _entries(self._rows(solver))
        try:
            found = _entries(row for path in self._files() for row in self._read(path.read_bytes()))
        except (ValueError, csv.Error):  # someone has edited it
            found = {(0, "", 0)}
        resumes = solver.resume_from is None and any(at for at, _, _ in own)
        if not (found <= own or (resumes and own == {each for each in found if each[0] <= solver.iteration})):
            solver.say(f"{self.path} held another run's log, which is now {self._move_aside()}.")

    def _stamps(self) -> list[tuple[int, ...]]:
        return [_stamp(path.stat()) for path in self._files()]

    def _write(self, content: bytes) -> None:
        while content:  # only the write after a short one reports a full disk
            content = content[self._file.write(content) :]

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._left = None, None
            raise ConfigError(
                f"{type(self).__name__} cannot write {self.path}: {error.strerror or error}. Make room, or choose a "
                "path that can be written. The history has all that was to be logged."
            ) from error


class CSVLog(_Log):
    """Keeps a CSV file with the mean loss of each `every` iterations, the rate, and each validation's scores."""

    def check(self, solver: SolverView) -> None:
        with self._writing():
            if self.path.exists() and not (self.path.is_file() and _is_log(self.path)):
                raise ConfigError(f"{self.path} exists and is not a log of minidl's. Give CSVLog another path.")

    def _files(self) -> list[Path]:
        return [self.path] * self.path.exists()

    def _read(self, content: bytes) -> Iterator[Row]:
        lines = content[: content.rfind(b"\n") + 1].decode(errors="replace")  # a kill may have cut the last one
        header, *rows = [*csv.reader(io.StringIO(lines, newline=""))] or [[]]
        for at, *cells in rows:
            yield int(at), {name: float(cell) for name, cell in zip(header[1:], cells, strict=True) if cell}

    def _move_aside(self) -> Path:
        path = self.path.resolve()
        return path.rename(free_name(path, "{stem}.{number}{suffix}"))

    def _begin(self, solver: SolverView) -> None:
        self.check(solver)
        self._names = ["loss", "rate", *(f"validation/{name}" for name in solver.history.validation)]
        with replacing(self.path, ConfigError) as partial:
            partial.write_bytes(self._header())
        self._last_bytes = 0

    def _append(self, solver: SolverView, rows: list[Row]) -> None:
        names = ["loss", "rate", *(f"validation/{name}" for name in solver.history.validation)]
        if names != self._names:  # the first validation has brought new columns
            self._names, rows = names, list(self._rows(solver))
            self._file.seek(0)
            self._write(self._header())
        elif rows and rows[0][0] == self._last[0]:
            self._file.seek(-self._last_bytes, os.SEEK_END)
        if rows:
            lines = [_line([at, *(values.get(name, "") for name in names)]) for at, values in rows]
            self._write(b"".join(lines))
            self._file.truncate()
            self._last, self._last_bytes = rows[-1], len(lines[-1])

    def _header(self) -> bytes:
        return _line(["iteration", *self._names])


class TensorBoard(_Log):
    """Logs what `CSVLog` does to the folder `path`, for `tensorboard --logdir`. It touches only its own files."""

    def check(self, solver: SolverView) -> None:
        import_extra("tensorboardX", "tensorboard")

    def _files(self) -> list[Path]:
        return sorted(self.path.glob("events.out.tfevents.*.minidl"))

    def _read(self, content: bytes) -> Iterator[Row]:
        from tensorboardX.proto.event_pb2 import Event

        start = 0  # a record is its length, a checksum of 4 bytes, the event and another checksum
        while (end := start + 16 + int.from_bytes(content[start : start + 8], "little")) <= len(content):
            event, start = Event.FromString(content[start + 12 : end - 4]), end
            yield event.step, {value.tag: value.simple_value for value in event.summary.value}

    def _move_aside(self) -> Path:
        (folder := free_name(self.path / "earlier", "{name}.{number}")).mkdir()
        for path in self._files():
            path.rename(folder / path.name)
        return folder

    def _begin(self, solver: SolverView) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        for old in self._files():
            old.unlink()
        # A TensorBoard that is running reads a new name from the start, and an old one from where it left off.
        (self.path / f"events.out.tfevents.{time.time_ns()}.minidl").write_bytes(_record(file_version="brain.Event:2"))

    def _append(self, solver: SolverView, rows: list[Row]) -> None:
        for at, values in rows:
            logged = self._last[1] if at == self._last[0] else {}
            new = [{"tag": name, "simple_value": value} for name, value in values.items() if name not in logged]
            self._write(_record(step=at, summary={"value": new}))
            self._last = at, values


def _record(**fields: Any) -> bytes:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    event = Event(wall_time=time.time(), **fields).SerializeToString()
    parts = len(event).to_bytes(8, "little"), event
    return b"".join(part + int(masked_crc32c(part)).to_bytes(4, "little") for part in parts)


def _line(cells: Iterable[object]) -> bytes:
    csv.writer(text := io.StringIO()).writerow(cells)
    return text.getvalue().encode(errors="replace")


def _entries(rows: Iterable[Row]) -> set[Entry]:
    with np.errstate(over="ignore"):
        return {(at, name, float(np.float32(value))) for at, values in rows for name, value in values.items()}


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _is_log(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(19) in (b"", b"iteration,loss,rate")
