"""Class labels, from the values that people store to the indices that a loss takes."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from minidl.data.storage.parts import TEXT
from minidl.errors import ConfigError, DataError
from minidl.graph.shapes import describe
from minidl.text import brief

IGNORED = -1  # the index that the ignored label gets
UNKNOWN = -2
MOST_VALUES = 100_000  # a scan counts no more distinct values than this
SUM_TOLERANCE = 0.01  # wide enough for shares that were stored as float16 or with two decimals

Where = Callable[[int], str]  # names a row of an array, for a message


@dataclass(frozen=True)
class Labels:
    """What a loss or metric expects of a top, given scores of shape `(rows, n_classes, *positions)`.

    The top may hold one of `classes` (by default 0 … n_classes-1) for each position, with or without axes of
    length 1, or one-hot rows. Both become float32 indices of shape `positions`, with `IGNORED` in place of `ignore`.
    With `soft`, they become shares of shape `(n_classes, *positions)`, all zero where ignored.
    `Dataset.with_labels` sets `soft` itself when it finds shares other than 0 and 1.
    """

    n_classes: int
    positions: tuple[int, ...] = ()
    classes: Sequence[Any] | None = None
    ignore: Any = None
    soft: bool = False
    _sorted: dict[np.dtype, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.classes is None:
            return
        classes = tuple(_plain(each) for each in self.classes)
        object.__setattr__(self, "classes", classes)
        if len(set(classes)) != len(classes) or len({isinstance(each, str) for each in classes}) > 1:
            raise ConfigError(f"classes={_abridged(classes)} must name each class once, all by numbers or all by text.")
        if len(classes) != self.n_classes:
            raise ConfigError(
                f"classes={_abridged(classes)} names {len(classes)} classes, but the net scores {self.n_classes}. "
                "Give the layer before the loss one output for each class."
            )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of an encoded row."""
        return (self.n_classes, *self.positions) if self.soft else self.positions

    @cached_property
    def need_precision(self) -> bool:
        """Whether float32 could merge a class with another, or with a whole number next to it."""
        numbers = np.array([each for each in self.classes or () if not isinstance(each, str)], float)
        return bool(np.any(abs(numbers) >= 2**24)) or len(np.unique(numbers.astype(np.float32))) < len(numbers)

    def holds_shares(self, row_shape: tuple[int, ...], name: str) -> bool:
        """Whether rows of this shape give a share for each class (one-hot or soft), rather than a class."""
        if squeezed(row_shape) == squeezed(self.positions):
            return False
        if squeezed(row_shape) == squeezed((self.n_classes, *self.positions)):
            return True
        raise DataError(
            f"{name} has labels of row shape {describe(row_shape)}, but the scores have "
            f"{describe((self.n_classes, *self.positions))}. Expected the shape {describe(self.positions)}, or the "
            "shape of the scores for one-hot or soft labels."
        )

    def encode(self, values: np.ndarray, where: Where) -> np.ndarray:
        """Rows of stored labels as float32 rows of `shape`."""
        if self.holds_shares(values.shape[1:], where(0)):
            shares = self.shares(values, where)
            if self.soft:
                return shares
            if (row := first_true((shares != 0) & (shares != 1))) is not None:
                raise DataError(f"{where(row)} holds soft labels, but this net was built for one class in each row.")
            return shares.argmax(axis=1).astype(np.float32)
        indices = self.indices(values).reshape(len(values), *self.positions)
        if (row := first_true(indices == UNKNOWN)) is not None:
            raise self.unknown(values[row : row + 1], where(row), count_values(values))
        if self.soft:
            each_class = np.arange(self.n_classes).reshape(-1, *[1] * len(self.positions))
            return (indices[:, None] == each_class).astype(np.float32)
        return indices

    def indices(self, values: np.ndarray) -> np.ndarray:
        """The index of each value's class as float32, or `IGNORED` or `UNKNOWN`."""
        if (values.dtype == TEXT) != isinstance((self.classes or [0])[0], str):
            indices = np.full(values.shape, UNKNOWN, np.float32)
        elif self.classes is None:
            if self.ignore is None and _all_below(values, self.n_classes):
                return values.astype(np.float32, copy=False)
            whole = (values >= 0) & (values < self.n_classes) & (np.floor(values) == values)
            indices = np.where(whole, values.astype(np.float32, copy=False), np.float32(UNKNOWN))
        else:
            if values.dtype == np.float64 and not self.need_precision:
                values = values.astype(np.float32)  # 0.1 + 0.2 is the class 0.3
            known, numbers = self._sorted_classes(values.dtype)
            nearest = np.searchsorted(known, values).clip(max=len(known) - 1)
            indices = np.where(known[nearest] == values, numbers[nearest], UNKNOWN).astype(np.float32)
        if self.ignore is not None:
            indices[values == self.ignore] = IGNORED
        return indices

    def count(self, values: np.ndarray) -> np.ndarray | None:
        """How often each class occurs, or None if some value is of no class. Masks are mostly 0, which is quick."""
        others = self.indices(values[values != 0]).astype(np.intp)
        counts = np.bincount(others - UNKNOWN, minlength=self.n_classes - UNKNOWN)
        if zeros := values.size - len(others):
            counts[int(self.indices(np.zeros(1, values.dtype))[0]) - UNKNOWN] += zeros
        return None if counts[0] else counts[-UNKNOWN:]

    def _sorted_classes(self, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        """The classes that `dtype` can hold, and their indices. NumPy would compare unlike types in float64."""
        if dtype not in self._sorted:
            numbers = dict(zip(self.classes or (), range(self.n_classes), strict=True))
            if dtype.kind in "iu":
                least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
                numbers = {each: n for each, n in numbers.items() if isinstance(each, int) and least <= each <= most}
            known, order = np.unique(np.array(list(numbers) or [0], dtype), return_index=True)
            if len(known) < len(numbers):
                raise DataError(
                    f"classes={_abridged(numbers)} are not distinct as {dtype}, the type of the stored labels. "
                    "Store them as integers or text."
                )
            self._sorted[dtype] = known, np.array(list(numbers.values()) or [UNKNOWN])[order]
        return self._sorted[dtype]

    def shares(self, values: np.ndarray, where: Where) -> np.ndarray:
        """One-hot or soft rows, checked, in the shape of the scores."""
        if values.dtype == TEXT:
            raise DataError(f"{where(0)} holds several pieces of text, where one label is needed.")
        shares = values.reshape(len(values), self.n_classes, *self.positions)
        wrong = ~(np.abs(shares.sum(axis=1) - 1) <= SUM_TOLERANCE) | (shares < 0).any(axis=1)
        if (row := first_true(wrong)) is None:
            return shares
        found = shares[row].reshape(self.n_classes, -1)[:, np.argmax(wrong[row])]
        message = f"{where(row)} holds the labels {_abridged(found)}, but a softmax needs shares that add up to 1."
        if (found == 1).sum() > 1:
            message += (
                " If a row can be of several classes at once, use the binary loss, md.BinaryCrossEntropyLoss, and "
                "md.AUC(multilabel=True). For overlapping masks there are md.DiceLoss(multilabel=True) and "
                "md.Dice(multilabel=True)."
            )
        raise DataError(message)

    def unknown(self, row: np.ndarray, place: str, found: Iterable[Any]) -> DataError:
        """The error for a row with a label of no class, given all the values `found` in the data."""
        label = _plain(row[self.indices(row) == UNKNOWN][0])
        values = sorted(value for value in found if value != self.ignore)
        expected = f"0 … {self.n_classes - 1}" if self.classes is None else f"one of classes={_abridged(self.classes)}"
        message = f"{place} has the label {brief(label)}, but labels must be {expected}. Found {_abridged(values)}."
        fix = f"md.Net(layers, classes={_abridged(values, most=40)})"
        if len(values) <= self.n_classes and self.classes is None:
            rest = "" if len(values) == self.n_classes else f", listing all {self.n_classes} classes in order"
            return DataError(f"{message} If these are your classes, say so: {fix}{rest}.")
        if self.classes is not None and set(values).isdisjoint(self.classes):
            return DataError(f"{message} classes lists the values that the data holds, and gives them no other names.")
        if isinstance(label, float):
            return DataError(f"{message} Correct the row; or, to predict a quantity, use md.SquareLoss.")
        return DataError(
            f"{message} Correct the row; or, if it is a class, give the net a score for each class and list them "
            "all in md.Net(layers, classes=[…])."
        )


class Integers(int):
    """In place of a count of tokens: whole numbers of either sign, whose size is below this."""


def as_tokens(values: np.ndarray, count: int, where: Where) -> np.ndarray:
    if isinstance(count, Integers) and values.dtype != TEXT:
        if (wrong := ~((abs(values.astype(float)) < count) & (values % 1 == 0))).any():
            raise DataError(
                f"{where(first_true(wrong) or 0)} holds {brief(_plain(values[wrong][0]))}, but the model's input is "
                f"of integers, which are exact within ±{count - 1:,}. Give whole numbers, counted from a nearer origin."
            )
        return values.astype(np.int32)
    if values.dtype != TEXT and _all_below(values, count):
        return values.astype(np.int32)
    wrong = values == values if values.dtype == TEXT else ~((values >= 0) & (values < count) & (values % 1 == 0))
    raise DataError(
        f"{where(first_true(wrong) or 0)} holds {brief(_plain(values[wrong][0]))}, but an Embedding with "
        f"n_token={count} takes whole numbers from 0 to {count - 1}. Correct the row, or raise n_token. "
        "If it is padding, give sizes=."
    )


def _all_below(values: np.ndarray, count: int) -> bool:
    """A quick proof that all are whole numbers from 0 on, which matters when each position has a label."""
    if values.dtype.kind in "iu":
        return bool(values.min(initial=0) >= 0 and values.max(initial=0) < count)
    with np.errstate(invalid="ignore"):
        small = values.astype(np.min_scalar_type(count))
    return bool(small.max(initial=0) < count and (small == values).all())


def count_values(values: np.ndarray) -> Counter[Any]:
    distinct, counts = np.unique(values.astype(str) if values.dtype == TEXT else values, return_counts=True)
    return Counter(dict(zip(map(_plain, distinct[:MOST_VALUES]), counts.tolist(), strict=False)))


def first_true(flags: np.ndarray) -> int | None:
    """The first row in which any flag is set."""
    return int(flags.reshape(len(flags), -1).any(axis=1).argmax()) if flags.any() else None


def _abridged(values: Iterable[Any], most: int = 12) -> str:
    shown = [brief(_plain(value)) for value in values]
    return f"[{', '.join(shown if len(shown) <= most else [*shown[: most - 2], '…', shown[-1]])}]"


def _plain(value: Any) -> Any:
    """A label as its owner would write it: 3 for 3.0, 0.1 for float32's nearest to it, text for bytes."""
    if isinstance(value, float | np.floating):
        return int(value) if float(value).is_integer() else float(str(value))
    value = value.item() if isinstance(value, np.generic) else value
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
