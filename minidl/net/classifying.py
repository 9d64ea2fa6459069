"""Which results of a net stand for classes, and how they become the labels' own values."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from minidl.errors import ConfigError, DataError, ShapeError
from minidl.interop.imported.layer import ImportedModel
from minidl.layers import Layer, Softmax
from minidl.layers.class_losses import ClassLoss
from minidl.layers.scores import Loss
from minidl.net.cache import Cache
from minidl.net.classes import classes_of, label_array
from minidl.net.phases import Phase


class Heads:
    """`default` names those of the results `predicted` that are known to be over classes. `last` is the last layer."""

    def __init__(
        self, train: Phase, test: Phase, losses: Mapping[str, Loss], predicted: tuple[str, ...], last: Layer
    ) -> None:
        self._classes, self._losses, self._predicted = test.classes, losses, predicted
        self._sources = train.graph.label_sources | test.graph.label_sources
        self._arrays: Cache[tuple[str | None, int], np.ndarray] = Cache()
        self._class_losses = {name: loss for name, loss in losses.items() if type(loss).classify is not Loss.classify}
        self._heads: dict[str, str] = {}  # for each loss, the first that gives the same classes
        heads: dict[Any, str] = {}
        for name, loss in ((name, losses[name]) for name in predicted if name in self._class_losses):
            key: Any = name
            if isinstance(loss, ClassLoss) and type(loss).classify is ClassLoss.classify:
                key = loss.bottoms[0], self.label(loss), loss.one_score_each(test.graph.blobs[loss.bottoms[0]].shape)
            self._heads[name] = heads.setdefault(key, name)
        self.default = tuple(heads.values())
        if not losses:
            y = test.graph.blobs[last.tops[0]]
            over_classes = isinstance(last, Softmax) and last.axis % y.ndim == 1 and y.shape[1] > 1
            over_classes |= isinstance(last, ImportedModel) and y.shape[1:2] == (len(test.classes or ()),)
            self.default = predicted[:1] if over_classes else ()

    def named(self, top: str | None) -> tuple[str, ...]:
        """What `classify` must predict. A loss speaks for its scores, since it knows their classes."""
        if top is None and not self._losses:
            return self._predicted
        if top is None and self.default:
            return self.default
        if top is None or (top in self._losses and top not in self._class_losses):
            found = f"the net has {list(self._predicted)}" if top is None else f"{self._losses[top]} is none"
            raise ConfigError(f"classify needs a loss for classes, and {found}. Use predict.")
        readers = (name for name, loss in self._class_losses.items() if top in (loss.bottoms[0], loss.tops[0]))
        return (top if top in self._losses else next(readers, top),)

    def classes(self, results: Mapping[str, Any], places: np.ndarray, compact: bool) -> dict[str, Any]:
        """From the predictions for the rows at `places`. With `compact`, masks get the smallest integer type."""
        found = {name: self._of(name, np.asarray(y), places, compact) for name, y in results.items()}
        return {name: list(each) if isinstance(results[name], list) else each for name, each in found.items()}

    def answer(self, classes: dict[str, Any], top: str | None) -> Any:
        """What `classify` returns: with several losses for classes, a dict by loss."""
        if top is None and len(self._heads) > 1:
            return {name: classes[head] for name, head in self._heads.items()}
        return next(iter(classes.values()))

    def label(self, loss: Loss) -> str | None:
        return self._sources.get(loss.bottoms[-1])

    def _of(self, name: str, y: np.ndarray, places: np.ndarray, compact: bool) -> Any:
        if loss := self._losses.get(name):
            indices: Any = loss.classify(y)
            classes = classes_of(label, self._classes) if (label := self.label(loss)) else None
        elif y.ndim < 2 or y.shape[1] < 2:
            raise ShapeError(f"classify needs a score for each class, and {name!r} has the shape {y.shape}.")
        else:
            indices, label, classes = y.argmax(1), None, classes_of(None, self._classes)
            if classes and len(classes) != y.shape[1]:
                raise ConfigError(f"classes names {len(classes)} classes, but {name!r} has {y.shape[1]} scores.")
        is_choice = np.ndim(indices) < y.ndim and y.shape[1] > 1  # of one class among the scores
        if is_choice and np.count_nonzero(np.isinf(y)):
            _refuse_infinite_ties(name, y, places)
        compact = compact and y.ndim > 2 and (loss is None or isinstance(loss, ClassLoss))
        if not (classes or compact):
            return indices
        count = compact * (y.shape[1] if is_choice else 2)
        return self._arrays.get_or_make((label, count), lambda: _values(classes or list(range(count)), compact))[
            indices
        ]


def _values(classes: list[Any], compact: bool) -> np.ndarray:
    array = label_array(classes)
    if not compact or array.dtype.kind not in "iu":
        return array
    least, most = int(array.min()), int(array.max())
    return array.astype(np.min_scalar_type(min(least, -most - 1) if least < 0 else most))


def _refuse_infinite_ties(name: str, y: np.ndarray, places: np.ndarray) -> None:
    """Scores that have overflowed say nothing of which was the highest."""
    highest = y.max(1, keepdims=True)
    if (tied := (np.isinf(highest) & (y == highest)).sum(1) > 1).any():
        raise DataError(
            f"Row {places[tied.reshape(len(y), -1).any(1).argmax()]} is finite, but its highest scores in {name!r} are "
            "all infinite, so it has no class. Check the row for huge values."
        )
