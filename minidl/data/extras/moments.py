"""The mean and variance of values that come a chunk at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Moments:
    """A count, mean and sum of squared deviations. They add without the cancellation of plain sums of squares."""

    count: Any  # for each mean, if there was NaN
    mean: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, axes: tuple[int, ...] = (0,)) -> "Moments":
        """Over `axes`. The other axes are flattened into one. NaN is left out."""
        if (gaps := np.isnan(values)).any():
            count = np.sum(~gaps, axes, keepdims=True)
            first = np.nan_to_num(np.fmax.reduce(values, axes, keepdims=True))
            deviations = np.subtract(values, first, dtype=float)
            mean = np.nansum(deviations, axes, keepdims=True) / np.maximum(count, 1)
            return cls(count.ravel(), (first + mean).ravel(), np.nansum((deviations - mean) ** 2, axes).ravel())
        first = values[tuple(slice(1) if axis in axes else slice(None) for axis in range(values.ndim))]
        deviations = np.subtract(values, first, dtype=float)  # so a constant has a deviation of exactly 0
        mean = deviations.mean(axes, keepdims=True)
        deviations -= mean
        squares = np.square(deviations, out=deviations).sum(axes)
        return cls(values.size // mean.size, (first + mean).ravel(), squares.ravel())

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(self.squares / np.maximum(self.count, 1))

    def __add__(self, other: "Moments") -> "Moments":
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / np.maximum(count, 1)
        return Moments(count, self.mean + gap * share, self.squares + other.squares + gap**2 * (self.count * share))
