"""Learning rates by iteration, counted from 0. None reads `max_iter`, so a longer run begins as a shorter one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Annotated, Any, ClassVar

import numpy as np

from minidl.arguments import Checked, is_number, number, require, whole
from minidl.errors import ConfigError
from minidl.layers.fields import Count, NonNegative, Rule, check_fields
from minidl.solver.epochs import iterations_in, iterations_of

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

    def in_iterations(self, per_epoch: Fraction) -> "Schedule":
        """The same schedule without epochs, given the iterations in one."""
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
class _Timed(Schedule):
    """`epochs` may stand in place of the argument that `_counts` iterations."""

    epochs: Any = field(default=None, kw_only=True)

    _counts: ClassVar[str] = "iterations"

    def __post_init__(self) -> None:
        check_fields(self)
        if (getattr(self, self._counts) is None) == (self.epochs is None):
            raise ConfigError(f"{type(self).__name__} needs either {self._counts} or epochs.")
        self._check_times()

    def _check_times(self) -> None:
        if self.epochs is not None:
            self.require_number("epochs", above=0)

    def in_iterations(self, per_epoch: Fraction) -> Schedule:
        if self.epochs is None:
            return self
        counts: dict[str, Any] = {self._counts: self._iterations(per_epoch)}
        return replace(self, epochs=None, **counts)

    def _iterations(self, per_epoch: Fraction) -> Any:
        return iterations_in(self.epochs, per_epoch)

    @property
    def _time(self) -> Any:
        if self.epochs is not None:
            raise ConfigError(f"{self} counts epochs, and only a solver knows how long one is. Ask solver.schedule.")
        return getattr(self, self._counts)


@dataclass(frozen=True)
class Fixed(Schedule):
    """`lr`, always."""

    lr: NonNegative

    def rates(self, t: np.ndarray) -> np.ndarray:
        return np.full(t.shape, self.lr)


@dataclass(frozen=True)
class Step(_Timed):
    """`lr`, multiplied by `gamma` after each `step_size` iterations, or each `epochs`."""

    lr: AboveZero
    gamma: AboveZero
    step_size: Count | None = None

    _counts = "step_size"

    def rates(self, t: np.ndarray) -> np.ndarray:
        return self.lr * self.gamma ** (t * self._time.denominator // self._time.numerator)

    def in_iterations(self, per_epoch: Fraction) -> Schedule:
        schedule = super().in_iterations(per_epoch)
        if self.epochs is not None:  # not rounded, or the steps would drift away from the epochs
            schedule.settle("step_size", iterations_of(self.epochs, per_epoch))
        return schedule


@dataclass(frozen=True)
class MultiStep(_Timed):
    """`lr`, multiplied by `gamma` at each of the iterations `steps`, or after each of the `epochs`."""

    lr: AboveZero
    gamma: AboveZero
    steps: Sequence[int] | None = None

    _counts = "steps"

    def _check_times(self) -> None:
        name, unit, check = ("steps", "iterations", whole) if self.epochs is None else ("epochs", "epochs", number)
        self.require(name, np.ndim(getattr(self, name)) == 1, f"a list of {unit}")
        self.settle(name, tuple(sorted(check(self, name, each, 0) for each in getattr(self, name))))

    def _iterations(self, per_epoch: Fraction) -> Any:
        return [iterations_in(each, per_epoch) for each in self.epochs]

    def rates(self, t: np.ndarray) -> np.ndarray:
        return self.lr * self.gamma ** np.searchsorted(self._time, t, side="right")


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
class _Descent(_Timed):
    lr: AboveZero
    iterations: Count | None = None
    final: NonNegative = 0

    def rates(self, t: np.ndarray) -> np.ndarray:
        return self.final + (self.lr - self.final) * self._left(np.minimum(t / self._time, 1))

    def _left(self, done: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    @property
    def end(self) -> int | None:
        return None if self.final else self._time


@dataclass(frozen=True)
class Polynomial(_Descent):
    """From `lr` to `final` as `(1 − t / iterations) ^ power`; then `final`. It takes `epochs` too."""

    power: AboveZero = 1

    def _left(self, done: np.ndarray) -> np.ndarray:
        return (1 - done) ** self.power


@dataclass(frozen=True)
class Cosine(_Descent):
    """From `lr` to `final` along half a cosine wave of `iterations` or `epochs`; then `final`."""

    def _left(self, done: np.ndarray) -> np.ndarray:
        return (1 + np.cos(np.pi * done)) / 2


@dataclass(frozen=True)
class WarmUp(_Timed):
    """`lr`, a number or a schedule, times `(t + 1) / iterations` until that reaches 1. It takes `epochs` too."""

    lr: Schedule | float
    iterations: Count | None = None

    def __post_init__(self) -> None:
        as_schedule(self, self.lr)
        super().__post_init__()

    def rates(self, t: np.ndarray) -> np.ndarray:
        return as_schedule(self, self.lr)(t) * np.minimum((t + 1) / self._time, 1)

    @property
    def end(self) -> int | None:
        return as_schedule(self, self.lr).end

    def given(self, stalls: Stalls, start: int = 0) -> Schedule:
        return replace(self, lr=as_schedule(self, self.lr).given(stalls, start))

    def in_iterations(self, per_epoch: Fraction) -> Schedule:
        return _Timed.in_iterations(replace(self, lr=as_schedule(self, self.lr).in_iterations(per_epoch)), per_epoch)


@dataclass(frozen=True)
class Staged(_Timed):
    """`{first iteration: number or schedule}`, beginning at 0. Each schedule counts from the start of its stage.

    `epochs` is such a dict by the number of epochs before each stage.
    """

    stages: dict[int, Any] | None = None

    _counts = "stages"

    def _check_times(self) -> None:
        name, unit, check = ("stages", "iteration", whole) if self.epochs is None else ("epochs", "epoch", number)
        valid = isinstance(given := getattr(self, name), dict) and 0 in given
        self.require(name, valid, f"a dict by first {unit}, such as {{0: 0.1, 50: 0.01}}")
        stages = {check(self, name, first, 0): as_schedule(self, lr) for first, lr in given.items()}
        self.settle(name, dict(sorted(stages.items())))

    def in_iterations(self, per_epoch: Fraction) -> Schedule:
        stages = self.stages or {iterations_in(at, per_epoch): each for at, each in self.epochs.items()}
        return Staged({first: stage.in_iterations(per_epoch) for first, stage in stages.items()})

    def rates(self, t: np.ndarray) -> np.ndarray:
        rates = np.zeros(t.shape)
        for first, stage in self._time.items():
            rates[t >= first] = stage(t[t >= first] - first)
        return rates

    @property
    def end(self) -> int | None:
        first, last = max(self._time.items())
        end = 0 if last == Fixed(0) else last.end
        return None if end is None else first + end

    def given(self, stalls: Stalls, start: int = 0) -> Schedule:
        return Staged({first: stage.given(stalls, start + first) for first, stage in self._time.items()})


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
