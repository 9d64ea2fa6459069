"""Estimators for scikit-learn. What they are not told, they choose as `minidl fit` does."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self

import numpy as np

from minidl.backends import Backend
from minidl.choices import Task, choose
from minidl.data.tables.encoding import encode
from minidl.data.tables.features import choose_inputs, may_be_id
from minidl.errors import import_extra
from minidl.graph import Blob, ops
from minidl.layers import Layer, MemoryData, Scope
from minidl.net import Net, core_of
from minidl.solver import Method, Solver

import_extra("sklearn", "sklearn")

import pandas  # noqa: E402
from scipy.special import expit, softmax  # noqa: E402
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets, is_multilabel  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["Classifier", "Regressor"]

_NUMBERS: dict[str, Any] = {"allow_nd": True, "ensure_all_finite": "allow-nan"}
_MUTE = 1e30  # a deviation that makes a column count for nothing


class _Estimator(BaseEstimator):
    """What scikit-learn's own estimators refuse in `X`, `y` and `sample_weight` is a `ValueError` here too."""

    def __init__(
        self,
        layers: Sequence[Layer] | None = None,
        method: Method | None = None,
        epochs: float | None = None,
        batch_size: int | None = None,
        random_state: Any = None,
        backend: Backend | str | None = None,
    ) -> None:
        self.layers, self.method, self.epochs, self.batch_size = layers, method, epochs, batch_size
        self.random_state, self.backend = random_state, backend

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new net. A row of weight 0 is left out."""
        self.__dict__.pop("net_", None)  # it would not go with the new columns and classes, should training fail
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        x = self._rows(X, reset=True)
        labels, targets, classes = self._targets(y)
        weights = _weights(np.ones(len(labels)) if sample_weight is None else sample_weight)
        check_consistent_length(x, labels, weights)
        rows = None if weights.all() else np.flatnonzero(weights)

        task = Task(rows=int(np.count_nonzero(weights)), missing=True, **_form(x), **targets)
        chosen = choose(task, None, self.layers, self.method, self.epochs, self.batch_size)
        data = MemoryData(data=[x, labels], rows=rows, **chosen.data)
        net = Net([data, *chosen.layers], self.backend, _seed(self.random_state))
        model = Net(core_of(net).saved_layers, net.backend, net.seed, classes)  # it holds no rows
        if np.ptp(weights[weights > 0]):
            data = replace(data, data=[x, labels, weights], tops=["data", "label", "weight"])
            net = Net([data, *_weighted(chosen.layers)], net.backend, net.seed)
        self.history_ = Solver(net, chosen.method, progress=False).solve(epochs=chosen.epochs)
        self.method_, self.epochs_, self.batch_size_ = chosen.method, chosen.epochs, chosen.data["batch_size"]
        model.parameters.update(net.parameters)
        if len(task.shape) == 1 and not task.varies:
            _mute_constant_columns(model, np.asarray(x)[slice(None) if rows is None else rows])
        self._scores, self.net_ = chosen.scores, model
        return self

    def _targets(self, y: Any) -> tuple[np.ndarray, dict[str, Any], list[Any] | None]:
        """The labels for the net, what a `Task` says of them, and the net's `classes`."""
        raise NotImplementedError

    def _rows(self, X: Any, reset: bool) -> Any:
        if getattr(X, "ndim", 0) == 1 and X.dtype == object and all(map(np.ndim, X)):  # such as a Series of signals
            X = list(X)
        if reset:
            self._varies, self._inputs = _differ_in_size(X), None
        if self._varies or _differ_in_size(X):
            for name in ("n_features_in_", "feature_names_in_") if reset else ():
                self.__dict__.pop(name, None)
            return [check_array(row, ensure_2d=False, ensure_min_samples=0, **_NUMBERS) for row in X]
        is_frame = isinstance(X, pandas.DataFrame)
        if reset and is_frame and any(each.kind not in "biuf" for each in X.dtypes):
            numbers = (str(name) for name, dtype in X.dtypes.items() if dtype.kind in "iuf")
            self._inputs, notes = choose_inputs(X, keep=[name for name in numbers if not may_be_id(name)])
            if not self._inputs:
                raise ValueError(f"X has no column to learn from. {' '.join(notes)}")
            for note in notes:
                warnings.warn(note, stacklevel=3)
        if self._inputs:
            validate_data(self, X, reset=reset, skip_check_array=True)
            columns = getattr(self, "feature_names_in_", None)
            return encode(X if is_frame else pandas.DataFrame(X, columns=columns), self._inputs)
        x = validate_data(self, X, reset=reset, **_NUMBERS)
        if reset and hasattr(self, "feature_names_in_"):  # for the net to remember
            return pandas.DataFrame(x, columns=self.feature_names_in_, copy=False)
        return x

    def _outputs(self, X: Any, scores: bool = False) -> np.ndarray:
        check_is_fitted(self)
        return self.net_.predict(self._rows(X, reset=False), self._scores if scores else None).astype(float)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "net_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.three_d_array = True
        return tags


class Classifier(ClassifierMixin, _Estimator):
    """A net that tells the class of each row, or with a matrix `y` of no and yes each of its labels.

    `X` is a table, an array `(rows, channels, *spatial)`, or a list of rows of different sizes. `layers` is the body:
    the estimator adds the data, standardizing, the last inner product and the loss. `method` is one such as
    `md.Adam()`. Whatever is None is chosen from the shape and the number of the rows.

    `fit` leaves `classes_`, the net in `net_`, its losses in `history_`, and `method_`, `epochs_` and `batch_size_`.
    """

    def predict(self, X: Any) -> np.ndarray:
        """The most likely class of each row; or 0 or 1 for each of several labels."""
        scores = self._outputs(X, scores=True)
        return self.classes_[scores.argmax(1)] if self._no_yes is None else self._no_yes[(scores > 0).astype(int)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """`(rows, classes)` in the order of `classes_`, or `(rows, labels)`."""
        scores = self._outputs(X, scores=True)
        return softmax(scores, 1) if self._no_yes is None else expit(scores)

    def _targets(self, y: Any) -> tuple[np.ndarray, dict[str, Any], list[Any] | None]:
        y = check_array(y, dtype=None, ensure_2d=False, input_name="y", estimator=self)
        check_classification_targets(y)
        self._no_yes = None
        if is_multilabel(y):  # which holds for any two whole numbers, such as -1 and 1
            values = np.unique(y)
            self._no_yes = values if len(values) == 2 else np.array([0, values[0] or 1], y.dtype)
            self.classes_ = np.arange(y.shape[1])
            return y == self._no_yes[1], {"target": "labels", "outputs": y.shape[1]}, None
        self.classes_, indices = np.unique(column_or_1d(y, warn=True), return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y has only one class, {self.classes_.tolist()[0]!r}. A classifier needs two or more.")
        names = self.classes_.tolist() if y.dtype.kind in "iufUO" else None
        return indices, {"target": "classes", "outputs": len(self.classes_)}, names

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class Regressor(RegressorMixin, _Estimator):
    """A net that predicts one or several numbers for each row, in their own units.

    Its arguments and attributes are those of `Classifier`, but for `classes_`.
    """

    def predict(self, X: Any) -> np.ndarray:
        """One number for each row, or `(rows, targets)` if `y` was a matrix."""
        return self._outputs(X).reshape(-1, *self._target_shape)

    def _targets(self, y: Any) -> tuple[np.ndarray, dict[str, Any], list[Any] | None]:
        y = check_array(y, dtype=float, ensure_2d=False, input_name="y", estimator=self)
        self._target_shape, y = y.shape[1:], y.reshape(len(y), -1)
        return y, {"target": "values", "outputs": y.shape[1]}, None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _differ_in_size(X: Any) -> bool:
    return isinstance(X, list | tuple) and len({np.shape(row) for row in X}) > 1


def _form(x: Any) -> dict[str, Any]:
    """What a `Task` says of the rows. An axis that varies cannot hold channels."""
    if not isinstance(x, list):
        return {"shape": x.shape[1:]}
    if len(ranks := {row.ndim for row in x}) > 1:
        raise ValueError(f"The rows of X must all have the same number of axes, and have {sorted(ranks)}.")
    sizes = np.array([row.shape for row in x])
    shape, varies = tuple(np.median(sizes, 0).astype(int).tolist()), np.ptp(sizes, axis=0) > 0
    if varies[0] and not varies[-1]:
        raise ValueError("The rows of X differ in their first axis, which is for channels. Give each as row.T.")
    return {"shape": shape, "rank": len(shape) - (not varies[0]), "varies": True}


def _weights(given: Any) -> np.ndarray:
    weights = check_array(given, dtype=float, ensure_2d=False, ensure_non_negative=True, input_name="sample_weight")
    if weights.ndim != 1 or not weights.any():
        raise ValueError("sample_weight must have one number for each row, and not all of them zero.")
    weights = weights / weights.max()  # or their sum could overflow
    return weights / weights[weights > 0].mean()


@dataclass(frozen=True, kw_only=True)
class _BatchWeight(Layer):
    """The scores, with their gradient times the batch's mean weight.

    A loss is the weighted mean of its batch. Alone, that would let a batch of light rows count as much as one with a
    heavy row, and a rare class would get only a part of the weight that it was given.
    """

    def forward(self, scope: Scope, scores: Blob, weights: Blob) -> Blob:
        return ops.with_gradient(scores, [scores], lambda g: [g * ops.mean(weights)])


def _weighted(chosen: list[Layer]) -> list[Layer]:
    """The layers of the training phase, for data with the top "weight"."""
    *layers, loss = (each for each in chosen if each.phase != "test")
    scaled = _BatchWeight(name="batch_weight", bottoms=[loss.bottoms[0], "weight"])
    return [*layers, scaled, replace(loss, bottoms=[scaled.name, "label", "weight"])]


def _mute_constant_columns(model: Net, table: np.ndarray) -> None:
    """Nothing was learnt for a column that never varied, so another value in a new row would meet random weights."""
    name = "standardized/deviation"
    if name in model.parameters and model.parameters[name].shape == table.shape[1:]:
        varies = np.fmin.reduce(table) < np.fmax.reduce(table)
        model.parameters[name] = np.where(varies, model.parameters[name], _MUTE)


def _seed(random_state: Any) -> int:
    return int(random_state if isinstance(random_state, Integral) else check_random_state(random_state).randint(2**31))
