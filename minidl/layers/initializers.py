"""How parameters start. The values follow from the net's seed and the parameter's name alone."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np

from minidl.arguments import Checked
from minidl.graph import Shape, hashing
from minidl.layers.base import Option
from minidl.layers.fields import Rule

__all__ = ["Constant", "Gaussian", "He", "Initializer", "Orthogonal", "Uniform", "Xavier"]

Fan = Literal["in", "out", "mean"]


@dataclass(frozen=True)
class Draws:
    """Random numbers from minidl's own hash, since NumPy's generators may change between versions."""

    key: int

    def uniform(self, shape: Shape, stream: int = 0) -> np.ndarray:
        """In (0, 1)."""
        counter = np.array([stream], np.uint32)
        bits = hashing.uniform_bits(self.key, counter, counter, np.arange(math.prod(shape), dtype=np.uint32))
        return ((bits + 0.5) / 2**hashing.UNIFORM_BITS).reshape(shape)

    def normal(self, shape: Shape) -> np.ndarray:
        return np.sqrt(-2 * np.log(self.uniform(shape))) * np.cos(2 * np.pi * self.uniform(shape, stream=1))


@dataclass(frozen=True)
class Initializer(Option):
    """The base of the initializers. Where one is expected, a number or an array will also do."""

    def values(self, shape: Shape, draws: Draws) -> np.ndarray:
        raise NotImplementedError


@dataclass(frozen=True)
class Constant(Initializer):
    """`value` everywhere."""

    value: float = 0.0

    def values(self, shape: Shape, draws: Draws) -> np.ndarray:
        return np.full(shape, self.value)


@dataclass(frozen=True)
class Uniform(Initializer):
    """Uniform between `low` and `high`."""

    low: float = 0.0
    high: float = 1.0

    def values(self, shape: Shape, draws: Draws) -> np.ndarray:
        return self.low + (self.high - self.low) * draws.uniform(shape)


@dataclass(frozen=True)
class Gaussian(Initializer):
    """Normal. With `sparse`, each value is kept with the chance `sparse / shape[0]` and is otherwise 0, as in Caffe."""

    std: float = 1.0
    mean: float = 0.0
    sparse: int | None = None

    def values(self, shape: Shape, draws: Draws) -> np.ndarray:
        values = self.mean + self.std * draws.normal(shape)
        return values if self.sparse is None else values * (draws.uniform(shape, stream=2) < self.sparse / shape[0])


@dataclass(frozen=True)
class Xavier(Initializer):
    """Uniform in ±√(3 / fan): the default for weights. `fan` is `"in"`, `"out"`, or `"mean"` of the two."""

    fan: Fan = "in"

    def values(self, shape: Shape, draws: Draws) -> np.ndarray:
        return (2 * draws.uniform(shape) - 1) * math.sqrt(3 / _fan(shape, self.fan))


@dataclass(frozen=True)
class He(Initializer):
    """Normal with deviation √(2 / fan), for deep ReLU nets. Caffe calls it `msra`."""

    fan: Fan = "in"

    def values(self, shape: Shape, draws: Draws) -> np.ndarray:
        return draws.normal(shape) * math.sqrt(2 / _fan(shape, self.fan))


@dataclass(frozen=True)
class Orthogonal(Initializer):
    """`gain` times a matrix `(shape[0], the rest)` whose rows, or else columns, are orthonormal."""

    gain: float = 1.0

    def values(self, shape: Shape, draws: Draws) -> np.ndarray:
        matrix = draws.normal(shape).reshape(shape[0], -1)
        wide = matrix.shape[0] < matrix.shape[1]
        q, r = np.linalg.qr(matrix.T if wide else matrix)
        q *= np.sign(np.diag(r))  # makes the factors unique, whichever LAPACK computes them
        return self.gain * (q.T if wide else q).reshape(shape)


def _fan(shape: Shape, fan: Fan) -> float:
    fan_in, fan_out = math.prod(shape[1:]), math.prod(shape[:1] + shape[2:])
    return {"in": fan_in, "out": fan_out, "mean": (fan_in + fan_out) / 2}[fan]


def require_start(owner: Checked, argument: str) -> None:
    init = getattr(owner, argument)
    owner.require(argument, not isinstance(init, str | type), "an object such as md.initializers.He()")
    if not isinstance(init, Initializer):
        owner.require_numbers(argument)


Start = Annotated[Initializer | float | np.ndarray, Rule(require_start)]


def initial_values(init: Start, shape: Shape, key: int) -> np.ndarray:
    """In float32, so that every backend starts from the same numbers."""
    values = init.values(shape, Draws(key)) if isinstance(init, Initializer) else init
    return np.broadcast_to(values, shape).astype(np.float32)
