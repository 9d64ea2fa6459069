"""The mean and variance of values that come a chunk at a time."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Moments:
    """A count, mean and sum of squared deviations. They add without the cancellation of plain sums of squares."""

    count: int
    mean: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, axes: tuple[int, ...] = (0,)) -> "Moments":
        """Over `axes`. The other axes are flattened into one."""
        first = values[tuple(slice(1) if axis in axes else slice(None) for axis in range(values.ndim))]
        deviations = np.subtract(values, first, dtype=float)  # so a constant has a deviation of exactly 0
        mean = deviations.mean(axes, keepdims=True)
        deviations -= mean
        squares = np.square(deviations, out=deviations).sum(axes)
        return cls(values.size // mean.size, (first + mean).ravel(), squares.ravel())

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(self.squares / self.count)

    def __add__(self, other: "Moments") -> "Moments":
        count, gap = self.count + other.count, other.mean - self.mean
        squares = self.squares + other.squares + gap**2 * (self.count * other.count / count)
        return Moments(count, self.mean + gap * (other.count / count), squares)
