"""What the labels ask for: a class, several yes or no, or numbers; for each row, or for each position in it."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from minidl.data import ragged
from minidl.data.storage.column import Column
from minidl.data.tables.features import FEW
from minidl.errors import ConfigError, DataError
from minidl.files.arrays import column_blocks
from minidl.text import brief

MOST_CLASSES = 10_000

Kind = Literal["classes", "labels", "values"]


@dataclass(frozen=True)
class Target:
    kind: Kind
    names: Sequence[Any]  # of the net's outputs
    masks: bool
    one_hot: bool = False  # classes are stored as a 1 among 0s
    has_gaps: bool = False
    means: Any = None  # of each output's labels in training: for a class, its share

    def truth(self, labels: np.ndarray) -> np.ndarray:
        """Some rows' labels, with each class as its number."""
        if self.kind != "classes":
            return labels
        if self.one_hot:
            return labels.argmax(axis=1)
        codes = np.searchsorted(np.array(self.names, labels.dtype), labels)
        return codes if self.masks else codes.ravel()

    def mean_of(self, column: Column, rows: np.ndarray) -> np.ndarray:
        total, count = np.zeros(len(self.names)), np.zeros(len(self.names))
        for labels in map(self.truth, label_blocks(column, rows, self.masks)):
            if self.kind == "classes":
                total, count = total + np.bincount(labels.ravel(), minlength=len(total)), count + labels.size
            else:
                labels = labels.reshape(len(labels), len(total), -1)
                total, count = total + np.nansum(labels, (0, 2), float), count + (labels == labels).sum((0, 2))
        return total / np.maximum(count, 1)


def label_blocks(column: Column, rows: np.ndarray, masks: bool) -> Iterator[np.ndarray]:
    """All at once, or masks one by one."""
    for some in rows[:, None] if masks else [rows]:
        labels = column.take(some)
        yield labels["row"][0][None] if labels.dtype == ragged.RAGGED else labels


def labelled_rows(column: Column, masks: bool) -> np.ndarray:
    if masks:
        return np.arange(len(column))
    found = [(each == each) & (each != "") & np.not_equal(each, np.array(None)) for each in column_blocks(column)]
    return np.flatnonzero(np.concatenate(found).reshape(len(column), -1).any(axis=1))


def target_of(column: Column, rows: np.ndarray, rank: int, masks: bool, task: str | None) -> Target:
    """`task` is "classification", "regression" or None. Masks have `rank` spatial axes."""
    shape = column.shape[: len(column.shape) - rank] if masks else column.shape
    width, counts, has_gaps, one_hot = math.prod(shape), Counter[Any](), False, True
    for labels in label_blocks(column, rows, masks):
        has_gaps = has_gaps or bool((labels != labels).any())
        one_hot = one_hot and width > 1 and labels.dtype != object and bool((labels.sum(axis=1) == 1).all())
        if len(counts) <= MOST_CLASSES:
            counts.update(
                dict(zip(*(each.tolist() for each in np.unique_counts(labels[labels == labels])), strict=True))
            )
    values, place = sorted(counts), column.parts[0].name
    names: Sequence[Any] = column.names if column.names and len(column.names) == width else range(width)
    if len(values) < 2:
        raise DataError(
            f"All labels of {place} are {brief(values[0] if values else None)}, so there is nothing to learn."
        )
    is_text = not isinstance(values[0], int | float)
    if is_text and (task == "regression" or width > 1):
        raise ConfigError(
            f"The labels of {place} are words such as {brief(values[0])}. Those are classes, one to a row."
        )

    if width > 1 and values == [0, 1] and not has_gaps and task != "regression":
        return Target("classes" if one_hot else "labels", names, masks, one_hot)
    if width > 1 and task == "classification":
        raise ConfigError(f"With several labels in a row, those of {place} must all be 0 or 1 to be classes.")
    if (
        width > 1
        or task == "regression"
        or not (is_text or task or _are_classes(values, counts.total(), masks, names[0]))
    ):
        return Target("values", names, masks, has_gaps=has_gaps)
    if len(values) > min(MOST_CLASSES, max(FEW, 0.8 * counts.total())):
        raise DataError(
            f"{place} has {len(values):,} different labels in {len(rows):,} rows, such as {brief(values[:3])[1:-1]}. "
            "Those are no classes: give another --label, or make them plain numbers."
        )
    return Target("classes", [int(each) if not is_text and each % 1 == 0 else each for each in values], masks)


def _are_classes(values: list[float], count: int, masks: bool, name: object) -> bool:
    """Few whole numbers that repeat; or class numbers with none left out, unless they have a name such as age."""
    if len(values) == 2 or any(each % 1 for each in values):
        return len(values) == 2
    is_plain = re.fullmatch(r"(?i)0|y|labels?|class|target|column \d+ of \d+", str(name))
    is_numbering = bool(is_plain) and values[0] in (0, 1) and values[-1] - values[0] < len(values)
    return 2 * len(values) <= count and (len(values) <= (256 if masks else FEW) or is_numbering)
