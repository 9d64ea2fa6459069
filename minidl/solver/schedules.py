"""Learning rates by iteration, counted from 0. None reads `max_iter`, so a longer run begins as a shorter one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np

from minidl.arguments import Checked, is_number, require, whole
from minidl.errors import ConfigError
from minidl.layers.fields import Count, NonNegative, Rule, check_fields

__all__ = [
    "Cosine",
    "Exponential",
    "Fixed",
    "Inv",
    "MultiStep",
    "Plateau",
    "Polynomial",
    "Schedule",
    "Staged",
    "Step",
    "WarmUp",
]

AboveZero = Annotated[float, Rule(Checked.require_number, above=0)]
Stalls = Callable[..., tuple[np.ndarray, np.ndarray]]  # `History.stalls`, with the metric's direction filled in


@dataclass(frozen=True)
class Schedule(Checked):
    """The base of the schedules. One of your own is a frozen dataclass with the method `rates`."""

    def __post_init__(self) -> None:
        check_fields(self)

    def rates(self, t: np.ndarray) -> np.ndarray:
        """The rate at each of the iterations `t`, which are given as floats."""
        raise ConfigError(f"{type(self).__name__} needs a method rates(self, t).")

    @property
    def end(self) -> int | None:
        """The iteration from which the rate stays at 0, if there is one."""
        return None

    def given(self, stalls: Stalls, start: int = 0) -> "Schedule":
        """The schedule to follow until the next validation. It began at iteration `start` of the run."""
        return self

    def __call__(self, iteration: Any) -> Any:
        """The rate at an iteration, or at each of an array of them."""
        t = np.array(iteration, float, ndmin=1)
        return np.broadcast_to(self.rates(t), t.shape).reshape(np.shape(iteration))[()]


def as_schedule(owner: object, lr: "Schedule | float") -> Schedule:
    if isinstance(lr, Schedule):
        return lr
    require(owner, "lr", lr, is_number(lr) and lr >= 0, "a number, at least 0, or one of md.schedules")
    return Fixed(lr)


@dataclass(frozen=True)
class Fixed(Schedule):
    """`lr`, always."""

    lr: NonNegative

    def rates(self, t: np.ndarray) -> np.ndarray:
        return np.full(t.shape, self.lr)


@dataclass(frozen=True)
class Step(Schedule):
    """`lr · gamma ^ floor(t / step_size)`."""

    lr: AboveZero
    gamma: AboveZero
    step_size: Count

    def rates(self, t: np.ndarray) -> np.ndarray:
        return self.lr * self.gamma ** (t // self.step_size)


@dataclass(frozen=True)
class MultiStep(Schedule):
    """`lr`, multiplied by `gamma` at each of the iterations `steps`."""

    lr: AboveZero
    gamma: AboveZero
    steps: Sequence[int]

    def __post_init__(self) -> None:
        check_fields(self)
        self.require("steps", np.ndim(self.steps) == 1, "a list of iterations")
        self.settle("steps", tuple(sorted(whole(self, "steps", step, 0) for step in self.steps)))

    def rates(self, t: np.ndarray) -> np.ndarray:
        return self.lr * self.gamma ** np.searchsorted(self.steps, t, side="right")


@dataclass(frozen=True)
class Exponential(Schedule):
    """`lr · gamma ^ t`."""

    lr: AboveZero
    gamma: AboveZero

    def rates(self, t: np.ndarray) -> np.ndarray:
        return self.lr * self.gamma**t


@dataclass(frozen=True)
class Inv(Schedule):
    """`lr · (1 + gamma · t) ^ −power`."""

    lr: AboveZero
    gamma: NonNegative
    power: NonNegative

    def rates(self, t: np.ndarray) -> np.ndarray:
        return self.lr * (1 + self.gamma * t) ** -self.power


@dataclass(frozen=True)
class _Descent(Schedule):
    lr: AboveZero
    iterations: Count
    final: NonNegative = 0

    def rates(self, t: np.ndarray) -> np.ndarray:
        return self.final + (self.lr - self.final) * self._left(np.minimum(t / self.iterations, 1))

    def _left(self, done: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    @property
    def end(self) -> int | None:
        return None if self.final else self.iterations


@dataclass(frozen=True)
class Polynomial(_Descent):
    """From `lr` to `final` as `(1 − t / iterations) ^ power`; then `final`."""

    power: AboveZero = 1

    def _left(self, done: np.ndarray) -> np.ndarray:
        return (1 - done) ** self.power


@dataclass(frozen=True)
class Cosine(_Descent):
    """From `lr` to `final` along half a cosine wave of `iterations`; then `final`."""

    def _left(self, done: np.ndarray) -> np.ndarray:
        return (1 + np.cos(np.pi * done)) / 2


@dataclass(frozen=True)
class WarmUp(Schedule):
    """`lr`, a number or a schedule, times `(t + 1) / iterations` until that reaches 1."""

    lr: Schedule | float
    iterations: Count

    def __post_init__(self) -> None:
        as_schedule(self, self.lr)
        check_fields(self)

    def rates(self, t: np.ndarray) -> np.ndarray:
        return as_schedule(self, self.lr)(t) * np.minimum((t + 1) / self.iterations, 1)

    @property
    def end(self) -> int | None:
        return as_schedule(self, self.lr).end

    def given(self, stalls: Stalls, start: int = 0) -> Schedule:
        return replace(self, lr=as_schedule(self, self.lr).given(stalls, start))


@dataclass(frozen=True)
class Staged(Schedule):
    """`{first iteration: number or schedule}`, beginning at 0. Each schedule counts from the start of its stage."""

    stages: dict[int, Any]

    def __post_init__(self) -> None:
        valid = isinstance(self.stages, dict) and 0 in self.stages
        self.require("stages", valid, "a dict by first iteration, such as {0: 0.1, 5000: 0.01}")
        stages = {whole(self, "stages", first, 0): as_schedule(self, lr) for first, lr in self.stages.items()}
        self.settle("stages", dict(sorted(stages.items())))

    def rates(self, t: np.ndarray) -> np.ndarray:
        rates = np.zeros(t.shape)
        for first, stage in self.stages.items():
            rates[t >= first] = stage(t[t >= first] - first)
        return rates

    @property
    def end(self) -> int | None:
        first, last = max(self.stages.items())
        end = 0 if last == Fixed(0) else last.end
        return None if end is None else first + end

    def given(self, stalls: Stalls, start: int = 0) -> Schedule:
        return Staged({first: stage.given(stalls, start + first) for first, stage in self.stages.items()})


@dataclass(frozen=True)
class Plateau(Schedule):
    """`lr`, multiplied by `gamma` each time that `metric` has set no record for `patience` validations.

    A record must beat the best so far by more than `min_delta`. The rate does not fall below `final`.
    """

    lr: AboveZero
    metric: str
    gamma: Annotated[float, Rule(Checked.require_number, above=0, below=1)] = 0.1
    patience: Count = 3
    min_delta: NonNegative = 0
    final: NonNegative = 0

    def rates(self, t: np.ndarray) -> np.ndarray:
        return np.full(t.shape, self.lr)

    def given(self, stalls: Stalls, start: int = 0) -> Schedule:
        iterations, stalled = stalls(self.metric, start=start, min_delta=self.min_delta)
        cuts = iterations[(stalled > 0) & (stalled % self.patience == 0)] - start
        return _Cut(self, cuts)


@dataclass(frozen=True)
class _Cut(Schedule):
    plateau: Plateau
    cuts: np.ndarray

    def rates(self, t: np.ndarray) -> np.ndarray:
        falls = self.plateau.gamma ** np.searchsorted(self.cuts, t, side="right")
        return np.maximum(self.plateau.lr * falls, self.plateau.final)
