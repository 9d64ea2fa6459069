"""Estimators for scikit-learn. What they are not told, they choose as `minidl fit` does."""

import warnings
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np

from minidl.backends import Backend
from minidl.choices import Task, choose
from minidl.data.tables.encoding import encode
from minidl.data.tables.features import choose_inputs
from minidl.errors import import_extra
from minidl.layers import Layer, MemoryData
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


class _Estimator(BaseEstimator):
    """Mistakes in `X`, `y` and `sample_weight` are a `ValueError`, as scikit-learn expects."""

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
        data = {"data": x, "label": labels}
        if sample_weight is not None:
            data["weight"] = _weights(sample_weight)
        check_consistent_length(*data.values())
        rows = np.flatnonzero(data["weight"]) if sample_weight is not None else None

        count = len(labels if rows is None else rows)
        task = Task(rows=count, missing=True, weighted=rows is not None, **_form(x), **targets)
        chosen = choose(task, None, self.layers, self.method, self.epochs, self.batch_size)
        layers = [MemoryData(data=data, tops=list(data), rows=rows, **chosen.data), *chosen.layers]
        net = Net(layers, self.backend, _seed(self.random_state))
        self.history_ = Solver(net, chosen.method, progress=False, **chosen.solver).solve(epochs=chosen.epochs)
        self.method_, self.epochs_, self.batch_size_ = chosen.method, chosen.epochs, chosen.data["batch_size"]
        model = Net(core_of(net).saved_layers, net.backend, net.seed, classes)  # it holds no rows
        model.parameters.update(net.parameters)
        self._scores, self.net_ = chosen.scores, model
        return self

    def _targets(self, y: Any) -> tuple[np.ndarray, dict[str, Any], list[Any] | None]:
        """The labels for the net, what a `Task` says of them, and the net's `classes`."""
        raise NotImplementedError

    def _rows(self, X: Any, reset: bool) -> Any:
        if reset:
            self._varies, self._inputs = _differ_in_size(X), None
        if self._varies or _differ_in_size(X):
            for name in ("n_features_in_", "feature_names_in_") if reset else ():
                self.__dict__.pop(name, None)
            return [check_array(row, ensure_2d=False, **_NUMBERS) for row in X]
        is_frame = isinstance(X, pandas.DataFrame)
        if reset and is_frame and any(each.kind not in "biuf" for each in X.dtypes):
            self._inputs, notes = choose_inputs(X)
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
    """A net that tells the class of each row, or with a matrix `y` of zeros and ones each of its labels.

    `X` is a table, an array `(rows, channels, *spatial)`, or a list of rows of different sizes. `layers` is the body:
    the estimator adds the data, standardizing, the last inner product and the loss. `method` is one such as
    `md.Adam()`. Whatever is None is chosen from the shape and the number of the rows.

    `fit` leaves `classes_`, the net in `net_`, its losses in `history_`, and `method_`, `epochs_` and `batch_size_`.
    """

    def predict(self, X: Any) -> np.ndarray:
        """The most likely class of each row; or 0 or 1 for each of several labels."""
        scores = self._outputs(X, scores=True)
        return self.classes_[scores.argmax(1)] if self._label_type is None else (scores > 0).astype(self._label_type)

    def predict_proba(self, X: Any) -> np.ndarray:
        """`(rows, classes)` in the order of `classes_`, or `(rows, labels)`."""
        scores = self._outputs(X, scores=True)
        return softmax(scores, 1) if self._label_type is None else expit(scores)

    def _targets(self, y: Any) -> tuple[np.ndarray, dict[str, Any], list[Any] | None]:
        y = check_array(y, dtype=None, ensure_2d=False, input_name="y", estimator=self)
        check_classification_targets(y)
        self._label_type = y.dtype if is_multilabel(y) else None
        if self._label_type is not None:
            self.classes_ = np.arange(y.shape[1])
            return y, {"target": "labels", "outputs": y.shape[1]}, None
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
    holds_objects = getattr(X, "ndim", 0) == 1 and getattr(X, "dtype", None) == np.dtype(object)
    return (isinstance(X, list | tuple) or holds_objects) and len({np.shape(row) for row in X}) > 1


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
    return weights / weights.max()  # within the range of float32


def _seed(random_state: Any) -> int:
    return int(random_state if isinstance(random_state, Integral) else check_random_state(random_state).randint(2**31))
