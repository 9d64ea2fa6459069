"""What `evaluate` returns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from minidl.errors import UnknownKey, did_you_mean
from minidl.layers.metrics import ratio
from minidl.pictures import plot_confusion
from minidl.text import brief, printable, table

MOST_LINES = 30  # of a table by class, label or target


class Baseline(NamedTuple):
    """What always guessing the `guesses` commonest classes would score in a metric."""

    metric: str
    score: float
    guesses: int = 1


@dataclass
class Breakdown:
    """The figures for each class, label or target of one blob that scores are compared with."""

    names: Sequence[Any] = ()
    confusion: Any = None
    scores: dict[str, np.ndarray] = field(default_factory=dict)
    baselines: list[Baseline] = field(default_factory=list)

    @property
    def counts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """How often each class or label is rightly predicted, occurs, and is predicted."""
        matrix = self.confusion
        if matrix.ndim == 3:
            return matrix[:, 1, 1], matrix[:, 1].sum(1), matrix[:, :, 1].sum(1)
        return matrix.diagonal(), matrix.sum(1), matrix.sum(0)

    @property
    def rates(self) -> dict[str, np.ndarray]:
        right, true, predicted = self.counts
        return {
            "precision": ratio(right, predicted),
            "recall": ratio(right, true),
            "F1": ratio(2 * right, true + predicted),
        }

    def lines(self, suffix: str) -> list[str]:
        kind = "target" if self.confusion is None else "label" if self.confusion.ndim == 3 else "class"
        rates = {} if kind == "target" else self.rates if kind == "label" else {"recall": self.rates["recall"]}
        columns = [("count", self.counts[1], ",")] if rates else []
        columns += [(name, each, ".1%") for name, each in rates.items()]
        columns += [(name, each, ".4f") for name, each in self.scores.items()]
        by, values = [*rates.items()][-1] if rates else next(iter(self.scores.items()))
        shown = np.sort(np.argsort(values, kind="stable")[:MOST_LINES])
        rows = [
            [str(self.names[k]), *("-" if np.isnan(each[k]) else format(each[k], form) for _, each, form in columns)]
            for k in shown
        ]
        lines = [table([[kind + suffix, *(name for name, _, _ in columns)], *rows], "<" + ">" * len(columns), indent=2)]
        if len(shown) < len(values):
            lines.append(f"  Those are the {len(shown)} lowest in {printable(by)}, of {len(values):,}.")
        return lines + self._guesses(kind) if rates else lines

    def _guesses(self, kind: str) -> list[str]:
        counts = self.confusion.sum(-1)
        plain = Baseline("accuracy", counts.max(-1).sum() / counts.sum())
        lines = []
        for metric, score, guesses in self.baselines or [plain]:
            if kind == "label":
                guess = "each label's commoner answer"
            elif guesses > 1:
                guess = f"the {guesses} commonest classes"
            else:
                guess = f"the commonest class, {brief(self.names[int(counts.argmax())])},"
            lines.append(f"  Always guessing {guess} would score {score:.4f} ({score:.1%}) in {printable(metric)}.")
        return lines


@dataclass(frozen=True, eq=False, repr=False)
class Report(Mapping[str, Any]):
    """The value of each loss (before its `weight`) and metric, by layer name.

    `confusion[true, predicted]`, `precision`, `recall` and `f1` follow the order of `classes`, with NaN for 0 / 0. With
    several labels in a row, they have an entry for each label: `confusion[label, true, predicted]`. If the net scores
    several label blobs, each is a dict by label blob, and if it scores none, None.
    """

    scores: dict[str, Any]
    data: str
    rows: int
    skipped: int = 0
    breakdowns: dict[str, Breakdown] = field(default_factory=dict)  # by label blob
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
    def each(self) -> dict[str, np.ndarray]:
        """For each `AUC` or `R2` that is a mean, by layer name: the score of each class, label or target."""
        parts = (part.scores.items() for part in self.breakdowns.values())
        return {name: each for scores in parts for name, each in scores if name in self.scores}

    @property
    def classes(self) -> dict[str, Sequence[Any]]:
        return {label: part.names for label, part in self._classified.items()}

    @property
    def confusion(self) -> Any:
        return _one_or_all({label: part.confusion for label, part in self._classified.items()})

    @property
    def precision(self) -> Any:
        return self._rate("precision")

    @property
    def recall(self) -> Any:
        return self._rate("recall")

    @property
    def f1(self) -> Any:
        return self._rate("F1")

    def plot(self) -> Any:
        """The confusion matrix, as a matplotlib figure."""
        return plot_confusion({label: part.confusion for label, part in self._classified.items()}, self.classes)

    def __repr__(self) -> str:
        skipped = f" ({self.skipped:,} bad rows skipped)" if self.skipped else ""
        scores = [[name, self._shown(name, value)] for name, value in self.scores.items() if np.ndim(value) == 0]
        lines = [f"{self.rows:,} rows of {printable(self.data)}{skipped}", table(scores, "<<", indent=2)]
        for label, part in self.breakdowns.items():
            if part.scores if part.confusion is None else part.confusion.sum():
                lines += part.lines(f" of {label}" if len(self.breakdowns) > 1 else "")
        return "\n".join(filter(None, lines))

    @property
    def _classified(self) -> dict[str, Breakdown]:
        return {label: part for label, part in self.breakdowns.items() if part.confusion is not None}

    def _rate(self, name: str) -> Any:
        return _one_or_all({label: part.rates[name] for label, part in self._classified.items()})

    def _shown(self, name: str, value: float) -> str:
        text = f"{value:.4f}" if 0.01 <= abs(value) < 1e4 or value == 0 else f"{value:.4g}"
        return f"{text}  (RMSE {self.fits[name][0]:.4g}, R² {self.fits[name][1]:.4f})" if name in self.fits else text


def _one_or_all(by_label: dict[str, Any]) -> Any:
    return by_label if len(by_label) > 1 else next(iter(by_label.values()), None)
