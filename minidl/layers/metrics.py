"""Scores that are reported and not trained on. Each is exact over the whole test set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.data.moments import Moments
from minidl.errors import DataError
from minidl.graph import Blob, Shape
from minidl.layers.scope import Scope
from minidl.layers.scores import Metric, binary_labels, class_labels, matched


@dataclass(frozen=True, kw_only=True)
class ClassMetric(Metric):
    """A metric of `bottoms=[scores, label]`. It leaves out `ignore_label`, and what a loss on that label ignores."""

    ignore_label: int | None = None

    def check(self) -> None:
        if self.ignore_label is not None:
            self.require_whole("ignore_label", least=-np.inf)

    def one_score_each(self, scores: Shape) -> bool:
        """Whether each score stands for a yes or no of its own, and not for one class among several."""
        return False

    def forward(self, scope: Scope, scores: Blob, label: Blob) -> tuple[Blob, Blob]:
        read = binary_labels if self.one_score_each(scores.shape) else class_labels
        return scores, read(scope, scores, label, self.ignore_label)

    def cases(self, scores: np.ndarray, label: np.ndarray, threshold: float = 0) -> tuple[np.ndarray, np.ndarray]:
        """`(cases, K)` scores and the class of each case. A lone score competes with `threshold`."""
        if self.one_score_each(scores.shape):
            scores, label = np.stack([np.full(scores.size, threshold), scores.ravel()], axis=1), label.ravel()
        else:
            label = (label if label.shape[1] == 1 else np.where(label.any(1), label.argmax(1), -1)).ravel()
            scores = np.moveaxis(scores, 1, -1).reshape(label.size, -1)
        if np.isnan(label).any():
            raise DataError(f"{self}: the blob {self.bottoms[1]!r} holds labels outside 0 … {scores.shape[1] - 1}.")
        kept = label >= 0
        return scores[kept], label[kept].astype(np.intp)


@dataclass(frozen=True, kw_only=True)
class Accuracy(ClassMetric):
    """The share of rows, or positions, whose class is among the `top_k` highest scores.

    With `balanced=True` it is the mean recall of the classes that occur. Of equal scores the first wins.
    """

    top_k: int = 1
    balanced: bool = False

    def check(self) -> None:
        super().check()
        self.require_whole("top_k")
        self.require_one_of("balanced", True, False)

    def tally(self, *values: np.ndarray) -> Sequence[Any]:
        scores, label = self.cases(values[0], values[1], getattr(self, "threshold", 0))
        own, count = np.take_along_axis(scores, label[:, None], 1), scores.shape[1]
        beaten = np.where(np.arange(count) < label[:, None], scores < own, scores <= own)  # NaN beats nothing
        right = beaten.sum(1) > max(0, count - self.top_k)
        return np.bincount(label[right], minlength=count), np.bincount(label, minlength=count)

    def result(self, *totals: Any) -> float:
        right, seen = totals
        if not seen.any():
            return np.nan
        return float(np.mean(right[seen > 0] / seen[seen > 0]) if self.balanced else right.sum() / seen.sum())

    def detail(self, scores: Shape) -> Metric:
        threshold = getattr(self, "threshold", None)
        return Confusion(name=self.name, bottoms=self.bottoms, ignore_label=self.ignore_label, threshold=threshold)


@dataclass(frozen=True, kw_only=True)
class BinaryAccuracy(Accuracy):
    """The share of scores that are above `threshold` just where their label is 1. For probabilities, give 0.5."""

    threshold: float = 0.0

    def check(self) -> None:
        super().check()
        self.require_number("threshold")
        self.require_one_of("top_k", 1)

    def one_score_each(self, scores: Shape) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class Confusion(ClassMetric):
    """The matrix of counts `[true class, predicted class]`. With `threshold`, each score is a yes or no of its own."""

    threshold: float | None = None

    def check(self) -> None:
        super().check()
        if self.threshold is not None:
            self.require_number("threshold")

    def one_score_each(self, scores: Shape) -> bool:
        return self.threshold is not None or scores[1:2] in ((), (1,))

    def tally(self, *values: np.ndarray) -> Sequence[Any]:
        scores, label = self.cases(values[0], values[1], self.threshold or 0)
        return [_Counts(scores.shape[1], label, scores.argmax(1))]

    def result(self, *totals: Any) -> np.ndarray:
        return totals[0].matrix()

    def detail(self, scores: Shape) -> Metric:
        return self


class _Counts:
    """Pairs of classes that add into one matrix, which is too large to make anew for every few rows."""

    def __init__(self, count: int, true: np.ndarray, predicted: np.ndarray) -> None:
        self.count, self.pairs = count, true * count + predicted
        self.totals: np.ndarray | None = None

    def matrix(self) -> np.ndarray:
        if self.totals is None:
            self.totals = np.bincount(self.pairs, minlength=self.count**2)
        return self.totals.reshape(self.count, self.count)

    def __iadd__(self, other: "_Counts") -> "_Counts":
        if other.totals is None:
            np.add.at(self.matrix().ravel(), other.pairs, 1)
        else:
            self.totals = self.matrix().ravel() + other.totals
        return self


@dataclass(frozen=True, kw_only=True)
class AUC(ClassMetric):
    """The area under the ROC curve, with ties counted as half.

    It takes one score for two classes, or one for each class. Then it ranks by the softmax, and with more than two
    classes it is the mean of each class that occurs against the rest. It keeps every score until the end.
    """

    def one_score_each(self, scores: Shape) -> bool:
        return scores[1:2] in ((), (1,))

    def tally(self, *values: np.ndarray) -> Sequence[Any]:
        return [[part] for part in self.cases(values[0], values[1])]

    def result(self, *totals: Any) -> float:
        scores, label = np.concatenate(totals[0], dtype=float), np.concatenate(totals[1])
        present = np.unique(label)
        if len(present) < 2 or np.isnan(scores).any():
            return np.nan
        if scores.shape[1] == 2:
            return _area(scores[:, 1] - scores[:, 0], label == 1)
        scores -= np.logaddexp.reduce(scores, axis=1, keepdims=True)
        return float(np.mean([_area(scores[:, each], label == each) for each in present]))


def _area(scores: np.ndarray, positive: np.ndarray) -> float:
    negatives, positives = np.sort(scores[~positive]), scores[positive]
    below, not_above = negatives.searchsorted(positives, "left"), negatives.searchsorted(positives, "right")
    return float((below + not_above).mean() / 2 / len(negatives))


@dataclass(frozen=True, kw_only=True)
class RMSE(Metric):
    """The root of the mean squared difference of `bottoms=[prediction, target]`, over all values.

    Beside a loss with the same bottoms it scores what that loss predicts, so it is in the target's own units.
    """

    higher_is_better = False
    reads_prediction = True

    def forward(self, scope: Scope, prediction: Blob, target: Blob) -> tuple[Blob, Blob]:
        return prediction, matched(target, prediction)

    def tally(self, *values: np.ndarray) -> Sequence[Any]:
        prediction, target = (np.asarray(each, float).reshape(len(each), -1) for each in values)
        return ((prediction - target) ** 2).sum(), Moments.of(target)

    def result(self, *totals: Any) -> Any:
        error, target = totals
        return float(np.sqrt(error / target.count / target.mean.size))


@dataclass(frozen=True, kw_only=True)
class R2(RMSE):
    """1 minus the squared error over that of predicting each target's mean. Its bottoms are as in `RMSE`."""

    higher_is_better = True

    def result(self, *totals: Any) -> Any:
        error, target = totals
        return float(1 - error / target.squares.sum()) if target.squares.any() else np.nan


@dataclass(frozen=True, kw_only=True)
class Fit(RMSE):
    """RMSE and R² together, for the report."""

    def result(self, *totals: Any) -> tuple[float, float]:
        return RMSE(name=self.name).result(*totals), R2(name=self.name).result(*totals)
