"""The bases of losses and metrics, and how they read their targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar, Literal

import numpy as np

from minidl.data import IGNORED, Labels
from minidl.errors import ConfigError, ShapeError
from minidl.graph import ROWS, Blob, Shape, ops
from minidl.graph.shapes import capacities, describe
from minidl.graph.sizes import Size, sizes_in
from minidl.layers.base import Layer
from minidl.layers.fields import Number
from minidl.layers.scope import Scope
from minidl.layers.spatial import per_row, with_sizes


@dataclass(frozen=True, kw_only=True)
class Score(Layer):
    """A layer that `evaluate` reports. The result is exact over all rows, however they are batched.

    `forward` gives one or more blobs with rows. `tally` turns their values for some rows into things that add up,
    and `result` turns the totals into the score.
    """

    higher_is_better: ClassVar[bool] = False

    def tally(self, *values: np.ndarray) -> Sequence[Any]:
        """What some rows add to the totals, given an array for each blob of `forward`. By default a sum and a count.

        The rows are of one size, without padding. It returns a sequence of things that `+` joins: numbers, arrays of
        one shape, or lists. The totals must not depend on how the rows are grouped into calls.
        """
        return values[0].sum(dtype=float), values[1].sum(dtype=float) if len(values) > 1 else values[0].size

    def result(self, *totals: Any) -> Any:
        """The score, given the total of each thing that `tally` returns, over all rows and MPI ranks."""
        total, weight = totals
        return float(total / weight) if weight else 0.0

    def detail(self, scores: Shape) -> "Metric | None":
        """A metric of the same bottoms that the report shows beside this score."""
        return None


@dataclass(frozen=True, kw_only=True)
class Loss(Score):
    """A score that training lowers. The solver minimises the sum of the losses, each times its `weight`.

    `evaluate` reports each loss before its `weight`. A loss's top is what it predicts. `forward` gives the loss of
    each row or position, of which the mean is taken; for a weighted mean, it gives weighted losses and their weights.

    One more bottom, as in `bottoms=["scores", "label", "importance"]`, holds a weight of at least 0 for each row. The
    score is then the weighted mean. So is the loss of each batch, as in PyTorch and scikit-learn: a batch needs several
    rows, and should be large enough to hold a usual share of the heavy ones. `SoftmaxLoss`, and a loss with
    `reduction="mean"`, also take a weight for each position. `row_weights` names that blob too, for a loss of your own
    whose number of bottoms is open.
    """

    weight: Number = 1.0
    row_weights: str | None = None

    blob_arguments = ("row_weights",)

    def predict(self, scope: Scope, *inputs: Blob) -> Blob:
        """What `net.predict` returns, from all the bottoms but the last, which is the target."""
        return inputs[0]

    def classify(self, predictions: np.ndarray) -> np.ndarray | None:
        """The index of the class for each row or position; None if this loss has no classes."""
        return None


@dataclass(frozen=True, kw_only=True)
class SummedLoss(Loss):
    """A loss with several values in a row. `reduction="sum"` adds them up within each row, and averages over rows.

    `"mean"` averages over all the values that count, as PyTorch does, so that the loss does not grow with the row.
    """

    reduction: Literal["sum", "mean"] = "sum"

    def reduced(self, losses: Blob, counts: Blob | float = 1) -> Any:
        """`counts` is 0 for each value that is left out, and else 1."""
        losses = losses * counts
        return row_sum(losses) if self.reduction == "sum" else (losses, ops.broadcast(counts, losses.shape))


@dataclass(frozen=True, kw_only=True)
class Metric(Score):
    """A score that is only reported. Unless it has its own `tally` and `result`, it is the mean of `forward`."""

    higher_is_better = True

    reads_prediction: ClassVar[bool] = False
    """Whether, beside a loss with the same bottoms, it scores what that loss predicts."""

    is_idle: ClassVar[bool] = False
    """Set in the training phase, which wires a metric to check it and never runs it."""


def same_rows(a: Shape, b: Shape) -> bool:
    """Whether the shapes differ in axes of size 1 alone, like `(rows,)` and `(rows, 1)`."""
    return [size for size in a if size != 1] == [size for size in b if size != 1]


def matched(target: Blob, prediction: Blob, scope: Scope) -> Blob:
    """`target` in the shape of `prediction`. Nothing is broadcast: a mismatch is an error."""
    if (fitted := _fitted(scope, target, prediction.shape)) is None:
        raise ShapeError(
            f"the prediction is {describe(prediction.shape)} and the target is {describe(target.shape)}, but they "
            "must match. Change the layer that predicts, or reshape one of them with md.Reshape or md.Flatten."
            + _pooling_hint(prediction)
        )
    return fitted


def _fitted(scope: Scope, target: Blob, shape: Shape) -> Blob | None:
    """`target` in `shape`, if they differ only in axes of size 1 and in the formulas for sizes that vary."""
    varying: dict[int, Any] = dict(sizes_in(shape))
    # An axis that varies in `shape` may happen to be as long in every target, as after a stride.
    for fixed in product((False, True), repeat=len(varying)):
        own = (size for size in target.shape if isinstance(size, Size))
        sizes = {
            axis: n.capacity if fix else next(own, n) for (axis, n), fix in zip(varying.items(), fixed, strict=True)
        }
        if same_rows(target.shape, theirs := tuple(sizes.get(axis, size) for axis, size in enumerate(shape))):
            fix = " (if the targets are padded, name their top in `sizes` too)" * any(fixed)
            return with_sizes(scope, ops.reshape(target, theirs), shape, fix=fix)
    return None


def _pooling_hint(scores: Blob) -> str:
    return " For one target a row, put md.GlobalPooling() before the scores." * any(sizes_in(scores.shape))


def row_sum(x: Blob) -> Blob:
    return ops.sum(x, range(1, x.ndim))


def weighted(scope: Scope, terms: Sequence[Blob], weights: Blob) -> tuple[Blob, Blob]:
    """What a loss's `forward` gave, with a weight for each row or for each of its values."""
    losses, counts = terms if len(terms) > 1 else (terms[0], ops.full(terms[0].shape, 1))
    if same_rows(weights.shape, (ROWS,)):
        if scope.registry.batch_size == 1:
            raise ConfigError("a row is weighed against the others in its batch, and has none. Raise batch_size.")
        return losses * per_row(weights, losses), counts * per_row(weights, counts)
    for shape in (losses.shape, (ROWS, 1, *losses.shape[2:])) if counts.shape == losses.shape else ():
        if (fitted := _fitted(scope, weights, shape)) is not None:
            return losses * fitted, counts * fitted
    fix = ' For a weight at each position, give it reduction="mean".' * (getattr(scope.layer, "reduction", "") == "sum")
    raise ShapeError(f"its last bottom must hold one weight for each row, and is {describe(weights.shape)}.{fix}")


def class_labels(scope: Scope, scores: Blob, label: Blob, ignored: int | None = None) -> Blob:
    """Labels for `(rows, K, *spatial)` scores: in that shape if one-hot or soft, else `(rows, 1, *spatial)`.

    An ignored label becomes -1.
    """
    if scores.ndim < 2 or scores.shape[1] < 2:
        raise ShapeError(
            f"it needs a score for each of two or more classes, and got {describe(scores.shape)}. The bottoms are "
            "[scores, label], in that order. For two classes, give it two scores, or use md.BinaryCrossEntropyLoss "
            "and md.BinaryAccuracy, which take one."
        )
    count, one_each = scores.shape[1], (ROWS, 1, *scores.shape[2:])
    if (soft := _fitted(scope, label, scores.shape)) is not None:
        space = scores.shape[2:] if any(sizes_in(label.shape)) else capacities(scores.shape[2:])
        scope.labels = Labels(count, space, soft=True)
        return soft
    if (hard := _fitted(scope, label, one_each)) is None:
        raise ShapeError(
            f"scores of shape {describe(scores.shape)} need labels of shape {describe((ROWS, *scores.shape[2:]))}, "
            f"or one-hot {describe(scores.shape)}, and got {describe(label.shape)}. The bottoms are [scores, label], "
            f"with one score for each class.{_pooling_hint(scores)}"
        )
    return class_indices(scope, hard, count, ignored)


def binary_labels(scope: Scope, scores: Blob, label: Blob, ignored: int | None = None) -> Blob:
    """A label of 0 or 1 for each score. An ignored label becomes -1."""
    return class_indices(scope, matched(label, scores, scope), 2, ignored)


def class_indices(scope: Scope, label: Blob, count: int, ignored: int | None = None) -> Blob:
    scope.labels = Labels(count, ignore=ignored)
    if scope.labels_checked:
        return label
    # Labels that the net computes cannot be refused, so one that is no class becomes NaN and spoils the score.
    valid = (label >= 0) * (label < count) * ops.equal(label, ops.floor(label))
    label_or_nan = ops.stop_gradient(label * valid / valid)
    return label_or_nan if ignored is None else ops.where(ops.equal(label, ignored), IGNORED, label_or_nan)


def one_hot(scope: Scope, indices: Blob, classes: Blob | np.ndarray) -> Blob:
    """Of `class_indices`, whose NaN it keeps."""
    matches = ops.equal(indices, classes)
    return matches if scope.labels_checked else matches + (indices - indices)
