"""What `evaluate` returns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minidl.errors import UnknownKey, did_you_mean
from minidl.pictures import plot_confusion
from minidl.text import printable, table

MOST_CLASSES_SHOWN = 30


@dataclass(frozen=True, eq=False, repr=False)
class Report(Mapping[str, Any]):
    """The value of each loss (before its `weight`) and metric, by layer name.

    `confusion[true, predicted]` and `recall` follow the order of the classes; a class without rows has the recall
    NaN. If the net scores several label blobs, each is a dict by label blob, and if it scores none, None.
    """

    scores: dict[str, Any]
    data: str
    rows: int
    skipped: int = 0
    confusions: dict[str, np.ndarray] = field(default_factory=dict)  # by label blob
    classes: dict[str, Sequence[Any]] = field(default_factory=dict)
    fits: dict[str, tuple[float, float]] = field(default_factory=dict)  # RMSE and R² by loss

    def __getitem__(self, name: str) -> Any:
        if name not in self.scores:
            raise UnknownKey(f"The report has no score {name!r}. {did_you_mean(name, self.scores)}")
        return self.scores[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.scores)

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def confusion(self) -> Any:
        return _one_or_all(self.confusions)

    @property
    def recall(self) -> Any:
        return _one_or_all({label: _recall(matrix) for label, matrix in self.confusions.items()})

    def plot(self) -> Any:
        """The confusion matrix, as a matplotlib figure."""
        return plot_confusion(self.confusions, self.classes)

    def __repr__(self) -> str:
        skipped = f" ({self.skipped:,} bad rows skipped)" if self.skipped else ""
        scores = [[name, self._shown(name, value)] for name, value in self.scores.items() if np.ndim(value) == 0]
        parts = [f"{self.rows:,} rows of {printable(self.data)}{skipped}", table(scores, "<<", indent=2)]
        parts += [self._by_class(label, matrix) for label, matrix in self.confusions.items() if matrix.any()]
        return "\n".join(filter(None, parts))

    def _shown(self, name: str, value: float) -> str:
        text = f"{value:.4f}" if 0.01 <= abs(value) < 1e4 or value == 0 else f"{value:.4g}"
        return f"{text}  (RMSE {self.fits[name][0]:.4g}, R² {self.fits[name][1]:.4f})" if name in self.fits else text

    def _by_class(self, label: str, matrix: np.ndarray) -> str:
        counts, recall, classes = matrix.sum(1), _recall(matrix), self.classes[label]
        shown = np.sort(np.argsort(recall, kind="stable")[:MOST_CLASSES_SHOWN])
        rows = [[str(classes[k]), f"{counts[k]:,}", f"{recall[k]:.1%}" if counts[k] else "-"] for k in shown]
        heading = "class" if len(self.confusions) == 1 else f"class of {label}"
        lines = [table([[heading, "count", "recall"], *rows], "<>>", indent=2)]
        if len(shown) < len(counts):
            lines.append(f"  Those are the {len(shown)} lowest recalls of {len(counts):,} classes.")
        share = counts.max() / counts.sum()
        commonest = classes[int(counts.argmax())]
        lines.append(f"  Always guessing the commonest class, {commonest!r}, would score {share:.4f} ({share:.1%}).")
        return "\n".join(lines)


def _recall(matrix: np.ndarray) -> np.ndarray:
    counts = matrix.sum(1)
    return matrix.diagonal() / np.where(counts > 0, counts, np.nan)


def _one_or_all(by_label: dict[str, np.ndarray]) -> Any:
    return by_label if len(by_label) > 1 else next(iter(by_label.values()), None)
