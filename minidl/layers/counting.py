"""The counting behind the metrics, in memory that follows the rows however many classes there are."""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from minidl.data.extras.moments import Moments

MOST_DENSE_CLASSES = 4096
SLAB_VALUES = 2**21
_LARGEST = float(np.finfo(np.float32).max)


def in_slabs(count: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    """For a method that counts over positions. On a whole scan, its temporary arrays would dwarf the scores."""

    def total(self: Any, scores: np.ndarray, label: np.ndarray) -> Sequence[Any]:
        if scores.ndim < 3 or scores.size <= SLAB_VALUES:
            return count(self, scores, label)
        axis = 2 + int(np.argmax(scores.shape[2:]))
        pieces = min(scores.shape[axis], scores.size // SLAB_VALUES + 1)
        counts = map(count, [self] * pieces, np.array_split(scores, pieces, axis), np.array_split(label, pieces, axis))
        return reduce(lambda a, b: list(map(operator.iadd, a, b)), counts)

    return total


class ClassPairs:
    """How often each pair of a true and a predicted class occurs. Those of several chunks add up."""

    def __init__(self, n_classes: int, true: np.ndarray, predicted: np.ndarray) -> None:
        pairs, counts = np.unique(true * n_classes + predicted, return_counts=True)
        self.n_classes, self.counts = n_classes, Counter(dict(zip(pairs.tolist(), counts.tolist(), strict=True)))

    def __iadd__(self, other: "ClassPairs") -> "ClassPairs":
        self.counts.update(other.counts)
        return self

    def matrix(self) -> "np.ndarray | SparseMatrix":
        pairs, counts = np.array(sorted(self.counts.items()), np.int64).reshape(-1, 2).T
        matrix = SparseMatrix(self.n_classes, np.column_stack([*np.divmod(pairs, self.n_classes), counts]))
        return matrix if self.n_classes > MOST_DENSE_CLASSES else np.asarray(matrix)


@dataclass(frozen=True, eq=False)
class SparseMatrix:
    """A confusion matrix that is too large to hold whole, unless `np.asarray` asks for that."""

    n_classes: int
    cells: np.ndarray  # a row [true, predicted, count] for each count that is not 0
    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_classes, self.n_classes

    def __getitem__(self, pair: tuple[int, int]) -> int:
        true, predicted = (range(self.n_classes)[index] for index in pair)
        return int(self.cells[(self.cells[:, :2] == (true, predicted)).all(1), 2].sum())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        matrix = np.zeros(self.shape, dtype or np.int64)
        matrix[self.cells[:, 0], self.cells[:, 1]] = self.cells[:, 2]
        return matrix

    def sum(self, axis: int | None = None) -> Any:
        if axis is None:
            return self.cells[:, 2].sum()
        return np.bincount(self.cells[:, 1 - axis % 2], self.cells[:, 2], self.n_classes).astype(np.int64)

    def diagonal(self) -> np.ndarray:
        return SparseMatrix(self.n_classes, self.cells[self.cells[:, 0] == self.cells[:, 1]]).sum(0)


@dataclass(frozen=True)
class Errors:
    """For rows of one `shape`: the summed squared errors, as `(channels, positions)`, and the targets' moments."""

    shape: tuple[int, ...]
    squares: np.ndarray
    target: Moments

    @classmethod
    def of(cls, prediction: np.ndarray, target: np.ndarray, skip_missing: bool) -> "Errors":
        errors = np.subtract(prediction, target, dtype=float)
        if skip_missing:
            errors[np.isnan(target)] = 0
        shape = target.shape[1:] or (1,)
        return cls(shape, (errors**2).sum(0).reshape(shape[0], -1), Moments.of(target))

    @property
    def counts(self) -> np.ndarray:
        return np.broadcast_to(self.target.count, self.squares.size).reshape(self.squares.shape)

    def __add__(self, other: "Errors") -> "Errors":
        if self.shape != other.shape:
            channels = self.shape[0] if self.shape[0] == other.shape[0] else 1
            return self._pooled(channels) + other._pooled(channels)
        return Errors(self.shape, self.squares + other.squares, self.target + other.target)

    def _pooled(self, channels: int) -> "Errors":
        """With the positions of each channel taken as one."""
        parts = self.counts, self.target.mean, self.target.squares, self.squares
        counts, means, spread, squares = (each.reshape(channels, -1) for each in parts)
        first = np.take_along_axis(means, counts.argmax(1)[:, None], 1)  # so a constant keeps a spread of exactly 0
        mean = first + (counts * (means - first)).sum(1, keepdims=True) / np.maximum(counts.sum(1, keepdims=True), 1)
        target = Moments(counts.sum(1), mean.ravel(), (spread + counts * (means - mean) ** 2).sum(1))
        return Errors((channels,), squares.sum(1, keepdims=True), target)


def log_odds(scores: np.ndarray) -> np.ndarray:
    """Each class's log-odds under the softmax of `(cases, classes)` scores. Its probability would round to 1."""
    scores = np.clip(scores, -_LARGEST, _LARGEST).astype(float)
    best = np.arange(len(scores)), scores.argmax(1)
    highest = scores[best]
    scores[best] = -np.inf
    second = scores.max(1)
    powers = np.exp(scores - second[:, None])
    rest = powers.sum(1)  # of all classes but the best
    others = (rest[:, None] - powers) * np.exp(second - highest)[:, None]
    odds = scores - highest[:, None] - np.log1p(others)
    odds[best] = highest - second - np.log(rest)
    return odds


def rank_keys(values: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """A sorted integer for each `chosen` one of `(cases, columns)` values, which orders by column and then by value.

    So one search serves all columns. The column's number takes the place of the lowest bits of a float64.
    """
    case, column = np.nonzero(chosen)
    bits = (values[case, column].astype(float) + 0.0).view(np.uint64)  # adding 0 turns -0 into 0
    ascending = np.where(bits >> 63, ~bits, bits | np.uint64(2**63))
    width = values.shape[1].bit_length()
    return np.sort(column.astype(np.uint64) << (64 - width) | ascending >> width)


def column_starts(keys: np.ndarray, columns: int) -> np.ndarray:
    """Where each column starts in sorted `rank_keys`, and then where the last ends."""
    return keys.searchsorted(np.arange(columns + 1, dtype=np.uint64) << (64 - columns.bit_length()))
