"""What `solve` shows, on standard error: a bar in a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Self

from minidl.solver.history import History
from minidl.solver.schedules import Schedule
from minidl.text import say

_BAR_SECONDS = 0.2
_LINE_SECONDS = 10.0


class Progress:
    def __init__(self, start: int, total: int, shown: bool) -> None:
        self._total, self._shown = total, shown and start < total
        self._at, self._time = start, time.monotonic()  # as last shown
        self._first: tuple[int, float] | None = None  # the pace is measured from here, once compiling is over
        self._bar: Any = None

    def __enter__(self) -> Self:
        if self._shown and sys.stderr.isatty():
            from rich import console, progress  # slow to import

            columns = progress.BarColumn(20), progress.TextColumn("{task.description}", markup=False)
            # It is redrawn between calls of the program: a thread of its own would fight training for the GIL.
            self._bar = progress.Progress(
                *columns, console=console.Console(stderr=True), auto_refresh=False, redirect_stdout=sys.stdout.isatty()
            )
            self._task = self._bar.add_task("starting", total=self._total, completed=self._at)
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def show(self, history: History, schedule: Schedule, last: bool = False) -> None:
        """The loss shown is the mean since the previous time, over at most 100 iterations."""
        iteration, now = len(history.loss), time.monotonic()
        due = last or now > self._time + (_LINE_SECONDS if self._bar is None else _BAR_SECONDS)
        if self._shown and iteration > self._at and (due or self._first is None):
            self._first = self._first or (iteration, now)
            loss = history.loss[max(self._at, iteration - 100) : iteration].mean()
            text = f"iteration {iteration:,}/{self._total:,}  loss {loss:.4g}  rate {schedule(iteration - 1):.3g}"
            if iteration > self._first[0]:
                pace = (now - self._first[1]) / (iteration - self._first[0])
                left = timedelta(seconds=min(round(pace * (self._total - iteration)), 10**12))
                text += f"  {1000 * pace:.3g} ms each" + ("" if last else f"  {left} left")
            self._at, self._time = iteration, now
            if self._bar is None:
                say(text)
            else:
                self._bar.update(self._task, completed=iteration, description=text, refresh=True)

    def validated(self, iteration: int, scores: Mapping[str, float]) -> None:
        if self._shown:
            listed = "  ".join(f"{name} {score:.4g}" for name, score in scores.items())
            say(f"iteration {iteration:,}  validation: {listed}")
