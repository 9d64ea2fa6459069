"""Scores that are reported and not trained on. Each is exact over the whole test set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.errors import DataError, ShapeError
from minidl.graph import Blob, Shape
from minidl.graph.shapes import describe
from minidl.layers.counting import ClassPairs, Errors, column_starts, in_slabs, log_odds, rank_keys
from minidl.layers.fields import Count, Integer, Number
from minidl.layers.scope import Scope
from minidl.layers.scores import Metric, binary_labels, class_labels, matched


class Detailed(float):
    """A score, with what the report shows beside it."""

    each: np.ndarray | None = None  # of each class, label or target
    baseline: float | None = None  # of always guessing the commonest
    rmse: float | None = None

    def having(self, **details: Any) -> "Detailed":
        vars(self).update(details)
        return self

    @classmethod
    def mean(cls, each: np.ndarray) -> "Detailed":
        """Leaves out NaN, which stands for a score that is not defined."""
        return cls(np.nan if np.isnan(each).all() else np.nanmean(each)).having(each=each if len(each) > 1 else None)


def ratio(part: Any, whole: Any) -> np.ndarray:
    """NaN where `whole` is 0."""
    return part / np.where(whole > 0, whole, np.nan)


def _by_channel(x: np.ndarray) -> np.ndarray:
    """`(cases, channels)`, where a case is a row, or one of its positions."""
    return x[:, None] if x.ndim == 1 else np.moveaxis(x, 1, -1).reshape(-1, x.shape[1])


@dataclass(frozen=True, kw_only=True)
class ClassMetric(Metric):
    """A metric of `bottoms=[scores, label]`. It leaves out `ignore_label`, and what a loss on that label ignores."""

    ignore_label: Integer | None = None

    def one_score_each(self, scores: Shape) -> bool:
        """Whether each score stands for a yes or no of its own, and not for one class among several."""
        return False

    def forward(self, scope: Scope, scores: Blob, label: Blob) -> tuple[Blob, Blob]:
        read = binary_labels if self.one_score_each(scores.shape) else class_labels
        return scores, read(scope, scores, label, self.ignore_label)

    def all_cases(self, scores: np.ndarray, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`(cases, K)` scores, and the class of each case; or with one score each, its 1 or 0. Ignored ones are -1."""
        binary, scores, label = self.one_score_each(scores.shape), _by_channel(scores), _by_channel(label)
        if np.isnan(label).any():
            last = 1 if binary else scores.shape[1] - 1
            raise DataError(f"{self}: the blob {self.bottoms[1]!r} holds labels outside 0 … {last}.")
        if not binary:
            label = label[:, 0] if label.shape[1] == 1 else np.where(label.any(1), label.argmax(1), -1)
        return scores, label.astype(np.intp)

    def cases(self, *values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `all_cases`, without those whose class is ignored."""
        scores, label = self.all_cases(*values)
        return (scores, label) if label.ndim == 2 else (scores[label >= 0], label[label >= 0])

    def binary_counts(self, values: Sequence[np.ndarray], threshold: float) -> np.ndarray:
        """Counts by `[label, true, predicted]`."""
        scores, label = self.cases(*values)
        cells = 4 * np.arange(scores.shape[1]) + 2 * label + (scores > np.float64(threshold))
        return np.bincount(cells[label >= 0], minlength=4 * scores.shape[1]).reshape(-1, 2, 2)


@dataclass(frozen=True, kw_only=True)
class Accuracy(ClassMetric):
    """The share of rows, or positions, whose class is among the `top_k` highest scores.

    With `balanced=True` it is the mean recall of the classes that occur. Of equal scores the first wins.
    """

    top_k: Count = 1
    balanced: bool = False

    @in_slabs
    def tally(self, *values: np.ndarray) -> Sequence[Any]:
        scores, label = self.cases(*values)
        own, count = np.take_along_axis(scores, label[:, None], 1), scores.shape[1]
        beaten = np.where(np.arange(count) < label[:, None], scores < own, scores <= own)
        right = beaten.sum(1) > max(0, count - self.top_k)
        return np.bincount(label[right], minlength=count), np.bincount(label, minlength=count)

    def result(self, *totals: Any) -> float:
        right, seen = np.atleast_2d(*totals)  # by label and class
        commonest = np.argsort(-seen)[:, : self.top_k]
        guessed = np.zeros_like(seen)
        np.put_along_axis(guessed, commonest, np.take_along_axis(seen, commonest, 1), 1)
        return Detailed(self._share(right, seen)).having(baseline=self._share(guessed, seen))

    def _share(self, right: np.ndarray, seen: np.ndarray) -> float:
        if self.balanced:
            return float(Detailed.mean(ratio(np.nansum(ratio(right, seen), 1), np.count_nonzero(seen, 1))))
        return float(ratio(right.sum(), seen.sum()))

    def detail(self, scores: Shape) -> Metric:
        threshold = getattr(self, "threshold", None)
        return Confusion(name=self.name, bottoms=self.bottoms, ignore_label=self.ignore_label, threshold=threshold)


@dataclass(frozen=True, kw_only=True)
class BinaryAccuracy(Accuracy):
    """The share of scores that are above `threshold` just where their label is 1.

    Where the scores have been through a sigmoid or softmax, a `threshold` of 0 stands for 0.5.
    With several labels in a row, `balanced=True` gives the mean of each label's balanced accuracy.
    """

    threshold: Number = 0.0

    def check(self) -> None:
        self.require_one_of("top_k", 1)

    def one_score_each(self, scores: Shape) -> bool:
        return True

    @in_slabs
    def tally(self, *values: np.ndarray) -> Sequence[Any]:
        counts = self.binary_counts(values, self.threshold)
        return counts.diagonal(axis1=1, axis2=2).copy(), counts.sum(2)


@dataclass(frozen=True, kw_only=True)
class Confusion(ClassMetric):
    """The matrix of counts `[true class, predicted class]`. Above 4,096 classes it is sparse.

    With `threshold`, each score is a yes or no of its own, and several labels in a row give `[label, true, predicted]`.
    """

    threshold: Number | None = None

    def one_score_each(self, scores: Shape) -> bool:
        return self.threshold is not None or scores[1:2] in ((), (1,))

    @in_slabs
    def tally(self, *values: np.ndarray) -> Sequence[Any]:
        if self.one_score_each(values[0].shape):
            return [self.binary_counts(values, self.threshold or 0)]
        scores, label = self.cases(*values)
        return [ClassPairs(scores.shape[1], label, scores.argmax(1))]

    def result(self, *totals: Any) -> Any:
        (counts,) = totals
        if isinstance(counts, ClassPairs):
            return counts.matrix()
        return counts if len(counts) > 1 else counts[0]

    def detail(self, scores: Shape) -> Metric:
        return self


@dataclass(frozen=True, kw_only=True)
class PerLabel(ClassMetric):
    """A metric that takes classes, or several labels in a row. The net tells it which, where its other layers show."""

    multilabel: bool = False

    def one_score_each(self, scores: Shape) -> bool:
        return self.multilabel or scores[1:2] in ((), (1,))


@dataclass(frozen=True, kw_only=True)
class Dice(PerLabel):
    """Twice the overlap of the predicted and the true mask, over the sum of their sizes. The report has each class.

    As in MONAI, each row is scored by itself, and a class gets the mean of the rows whose true mask has it. The result
    is the mean of those classes, without the first unless `background=True`. With one channel, or `multilabel=True` for
    masks that overlap, each channel is a mask, predicted where its score is above `threshold`, and all count.
    As in `AUC`, a binary loss on the same labels implies that. `threshold` is as in `BinaryAccuracy`.
    """

    background: bool = False
    threshold: Number = 0.0

    def forward(self, scope: Scope, scores: Blob, label: Blob) -> tuple[Blob, Blob]:
        if scores.ndim < 3:
            raise ShapeError(f"it needs scores of shape (rows, classes, *spatial), not {describe(scores.shape)}.")
        return super().forward(scope, scores, label)

    def overlap(self, shared: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return ratio(2 * shared, sizes)

    def tally(self, *values: np.ndarray) -> Sequence[Any]:
        shared, true, predicted = self._sizes(*values)
        if not (self.background or self.one_score_each(values[0].shape)):
            true[:, 0] = 0
        return np.where(true > 0, self.overlap(shared, true + predicted), 0).sum(0), np.count_nonzero(true, 0)

    @in_slabs
    def _sizes(self, *values: np.ndarray) -> Sequence[np.ndarray]:
        """By row and class: the sizes of the overlap, the true mask and the predicted one."""
        (rows, count), (scores, label) = values[0].shape[:2], self.all_cases(*values)
        if label.ndim == 2:
            true, predicted = label == 1, (scores > np.float64(self.threshold)) & (label >= 0)
            return [each.reshape(rows, -1, count).sum(1) for each in (true & predicted, true, predicted)]
        first = count * np.arange(rows).repeat(len(label) // rows)
        true, predicted = (first + label)[label >= 0], (first + scores.argmax(1))[label >= 0]
        cells = true[true == predicted], true, predicted
        return [np.bincount(each, minlength=rows * count).reshape(rows, count) for each in cells]

    def result(self, *totals: Any) -> float:
        each = ratio(*totals)
        return Detailed.mean(each if len(each) > 1 else np.r_[np.nan, each])  # one channel stands for two classes

    def detail(self, scores: Shape) -> Metric:
        threshold = self.threshold if self.one_score_each(scores) else None
        return Confusion(name=self.name, bottoms=self.bottoms, ignore_label=self.ignore_label, threshold=threshold)


@dataclass(frozen=True, kw_only=True)
class IoU(Dice):
    """The overlap of the predicted and the true mask, over their union. All else is as in `Dice`."""

    def overlap(self, shared: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return ratio(shared, sizes - shared)


@dataclass(frozen=True, kw_only=True)
class AUC(PerLabel):
    """The area under the ROC curve, with ties counted as half.

    It takes one score for two classes, or one for each class. Then it ranks by the softmax's log-odds, and with more
    than two classes it is the mean of each class that occurs against the rest. With `multilabel=True`, which a binary
    loss or `BinaryAccuracy` on the same labels implies, it is the mean of the labels that have both ones and zeros.
    Given the top of a `Softmax` or of a loss, it reads the scores that those probabilities come from.
    """

    def ranked(self, *values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What to rank by, with a column for each ROC curve, and whether each is positive (1) or negative (0)."""
        scores, label = self.cases(*values)
        if label.ndim == 2:
            return scores, label
        if scores.shape[1] == 2:
            return log_odds(scores)[:, 1:], label[:, None]
        return log_odds(scores), label[:, None] == np.arange(scores.shape[1])

    @in_slabs
    def tally(self, *values: np.ndarray) -> Sequence[Any]:
        ranked, truth = self.ranked(*values)
        return [rank_keys(ranked, truth == 1)], (truth == 0).sum(0)

    def result(self, *totals: Any) -> "SecondPass":
        return SecondPass(self, np.sort(np.concatenate(totals[0])), totals[1])


class SecondPass:
    """Counts the positives that outrank each negative. To keep the negatives would take rows × classes values."""

    def __init__(self, layer: AUC, positives: np.ndarray, negative_counts: np.ndarray) -> None:
        self._layer, self._positives = layer, positives
        self._starts = column_starts(positives, len(negative_counts))
        self._pairs = np.diff(self._starts) * negative_counts.astype(float)

    @in_slabs
    def tally(self, *values: np.ndarray) -> Sequence[Any]:
        ranked, truth = self._layer.ranked(*values)
        negatives, columns = rank_keys(ranked, (truth == 0) & (self._pairs > 0)), len(self._pairs)
        column = np.arange(columns).repeat(np.diff(column_starts(negatives, columns)))
        below = (self._positives.searchsorted(negatives, "left") + self._positives.searchsorted(negatives, "right")) / 2
        return [np.bincount(column, self._starts[column + 1] - below, columns).astype(float)]

    def result(self, *totals: Any) -> float:
        return Detailed.mean(ratio(totals[0], self._pairs))


@dataclass(frozen=True, kw_only=True)
class RMSE(Metric):
    """The root of the mean squared difference of `bottoms=[prediction, target]`, over all values.

    Beside a loss with the same bottoms it scores what that loss predicts, so it is in the target's own units.
    With `skip_missing=True` a target that is NaN is left out.
    """

    skip_missing: bool = False

    higher_is_better = False
    reads_prediction = True

    def forward(self, scope: Scope, prediction: Blob, target: Blob) -> tuple[Blob, Blob]:
        return prediction, matched(target, prediction, scope)

    def tally(self, *values: np.ndarray) -> Sequence[Any]:
        return [Errors.of(values[0], values[1], self.skip_missing)]

    def result(self, *totals: Any) -> Any:
        return float(np.sqrt(ratio(totals[0].squares.sum(), totals[0].counts.sum())))


@dataclass(frozen=True, kw_only=True)
class R2(RMSE):
    """1 minus the squared error over that of predicting the mean. Its bottoms are as in `RMSE`.

    With several targets, along axis 1, it is the mean of each one's score. As in scikit-learn, a constant target scores
    1 if it is predicted exactly, and else 0. Each position has a mean of its own, unless rows differ in size.
    """

    higher_is_better = True

    def result(self, *totals: Any) -> Any:
        (total,) = totals
        errors, squares = total.squares.sum(1), total.target.squares.reshape(total.squares.shape).sum(1)
        each = np.where(squares > 0, 1 - ratio(errors, squares), errors == 0)
        return Detailed.mean(np.where((total.counts.max(1) > 1) & ~np.isnan(errors), each, np.nan))


@dataclass(frozen=True, kw_only=True)
class Fit(R2):
    """R² with the RMSE, which the report shows beside a regression loss."""

    def result(self, *totals: Any) -> Any:
        return super().result(*totals).having(rmse=RMSE.result(self, *totals))
