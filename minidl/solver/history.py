"""What a run has measured so far."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from minidl.pictures import plot_history
from minidl.snapshots.file import Contents, grouped

_NOT_FINITE = np.array([0, np.nan, np.inf, -np.inf])  # by the code that a snapshot holds in their place


class Series:
    """An array that grows at its end in amortised constant time."""

    def __init__(self, values: np.ndarray) -> None:
        self._room, self._length = values, len(values)

    @property
    def values(self) -> np.ndarray:
        view = self._room[: self._length]
        view.flags.writeable = False
        return view

    def extend(self, values: np.ndarray | list) -> None:
        end = self._length + len(values)
        if end > len(self._room) or not self._room.flags.writeable:  # or else it is a view of another
            self._room = np.resize(self._room, 2 * end)
        self._room[self._length : end] = values
        self._length = end


class History:
    """`loss` has each iteration's loss, without weight decay, from the first iteration of the run on.

    `validation` has an array for each loss and metric of the test phase, which goes with
    `validation_iterations`. It holds NaN where a metric was not yet, or no longer, in the net.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray] | None = None) -> None:
        saved = Contents({}, arrays or {})
        self._loss = Series(np.array(saved.arrays.get("loss", ()), float))
        self._iterations = Series(np.array(saved.arrays.get("validation_iterations", ()), np.int64))
        self._on_interval = Series(np.array(saved.arrays.get("on_interval", ()), bool))
        gaps = saved.under("not_finite")
        self._validation = {
            name: Series(scores + _NOT_FINITE[gaps.get(name, 0)]) for name, scores in saved.under("validation").items()
        }
        shapes = {each.values.shape for each in (self._iterations, self._on_interval, *self._validation.values())}
        if len(shapes) > 1 or self._iterations.values.ndim != 1:
            raise ValueError("the validations of its history are not lists of one length")

    @property
    def loss(self) -> np.ndarray:
        return self._loss.values

    @property
    def validation(self) -> dict[str, np.ndarray]:
        return {name: series.values for name, series in sorted(self._validation.items())}

    @property
    def validation_iterations(self) -> np.ndarray:
        return self._iterations.values

    def plot(self, loss: str = "loss") -> Any:
        """A matplotlib figure. The validation score named `loss` is drawn with the training loss."""
        return plot_history(self.loss, self.validation_iterations, self.validation, loss)

    def add_losses(self, losses: np.ndarray) -> None:
        self._loss.extend(losses)

    def add_validation(self, scores: Mapping[str, float], on_interval: bool) -> None:
        """`on_interval` is false for one that took place only because a `solve` ended there."""
        for name in scores:
            if name not in self._validation:
                self._validation[name] = Series(np.full(len(self.validation_iterations), np.nan))
        for name, series in self._validation.items():
            series.extend([scores.get(name, np.nan)])
        self._iterations.extend([len(self.loss)])
        self._on_interval.extend([on_interval])

    def stalls(
        self, metric: str, higher_is_better: bool, start: int = 0, min_delta: float = 0, best: float = -np.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """The iterations of the validations from `start` on, and how many in a row had by then set no record.

        Only those on the interval count, so the answer does not depend on where a run was stopped. `best` is the
        record before `start`, with the sign that makes more better.
        """
        scores = self.validation.get(metric, np.full(len(self.validation_iterations), np.nan))
        counted = self._on_interval.values & (self.validation_iterations >= start) & ~np.isnan(scores)
        gains = scores[counted] * (1 if higher_is_better else -1)
        record = np.maximum.accumulate(np.append(best, gains))[:-1]
        number = np.arange(len(gains))
        last_record = np.maximum.accumulate(np.where(gains > record + min_delta, number, -1))
        return self.validation_iterations[counted], number - last_record

    def arrays(self) -> dict[str, np.ndarray]:
        """All that `History(arrays)` needs, as finite numbers."""
        scores = self.validation
        gaps = {name: np.isnan(each) + 2 * np.isinf(each) + np.isneginf(each) for name, each in scores.items()}
        return {
            "loss": self.loss,
            "validation_iterations": self.validation_iterations,
            "on_interval": self._on_interval.values.astype(np.uint8),
            **grouped("validation", {name: np.where(gaps[name], 0, each) for name, each in scores.items()}),
            **grouped("not_finite", {name: each.astype(np.uint8) for name, each in gaps.items() if each.any()}),
        }

    def until(self, iteration: int) -> "History":
        """The history as it stood at `iteration`. It shares this one's memory until either grows."""
        past, validations = History(), np.searchsorted(self.validation_iterations, iteration, side="right")
        past._loss = Series(self.loss[:iteration])
        past._iterations = Series(self.validation_iterations[:validations])
        past._on_interval = Series(self._on_interval.values[:validations])
        past._validation = {name: Series(values[:validations]) for name, values in self.validation.items()}
        return past

    def __repr__(self) -> str:
        return f"<History of {len(self.loss):,} iterations and {len(self.validation_iterations):,} validations>"
