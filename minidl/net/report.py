"""What `evaluate` returns: which figures it needs beside the scores, and how it shows them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from minidl.data.labels import Integers
from minidl.errors import UnknownKey, did_you_mean
from minidl.layers.metrics import Accuracy, Confusion, Detailed, Dice, Fit, ratio
from minidl.net.classes import Classes, classes_of
from minidl.net.summary import writable
from minidl.text import brief, printable, table
from minidl.wiring.graph import Graph, Scoring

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
    overlaps: dict[str, np.ndarray] = field(default_factory=dict)  # the Dice and IoU of a segmentation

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

    @property
    def kind(self) -> str:
        return "target" if self.confusion is None else "label" if self.confusion.ndim == 3 else "class"

    def lines(self, suffix: str) -> list[str]:
        kind = self.kind
        rates = {} if kind == "target" else self.rates
        if kind == "class":
            rates = {name: rates[name] for name in ["precision"] * bool(self.overlaps) + ["recall"]}
        columns = [(name, each, ".4f") for name, each in self.overlaps.items()]
        columns += [("count", self.counts[1], ",")] if rates else []
        columns += [(name, each, ".1%") for name, each in rates.items()]
        columns += [(name, each, ".4f") for name, each in self.scores.items()]
        by, values = [*self.overlaps.items(), *reversed(rates.items()), *self.scores.items()][0]
        shown = np.sort(np.argsort(values, kind="stable")[:MOST_LINES])
        rows = [[str(self.names[k]), *(_cell(each[k], form) for _, each, form in columns)] for k in shown]
        if kind == "label" or self.overlaps:  # a mean of the classes' rates would count the background
            averaged = (".4f", ".1%") if kind == "label" else (".4f",)
            rows.append(
                ["mean", *(_cell(Detailed.mean(each), form) if form in averaged else "" for _, each, form in columns)]
            )
        heading = [kind + suffix, *(name for name, _, _ in columns)]
        lines = [table([heading, *rows], "<" + ">" * len(columns), indent=2)]
        if len(shown) < len(values):
            lines.append(f"  Those are the {len(shown)} lowest in {printable(by)}, of {len(values):,}.")
        return lines

    def guesses(self) -> list[str]:
        """The baseline of each accuracy. Without one, that of the plain accuracy, but not for a segmentation."""
        if self.confusion is None or (self.overlaps and not self.baselines):
            return []
        counts = self.confusion.sum(-1)
        plain = Baseline("accuracy", counts.max(-1).sum() / counts.sum())
        lines = []
        for metric, score, guesses in self.baselines or [plain]:
            if self.kind == "label":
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
        """For each metric that is a mean over classes, labels or targets: their scores, NaN where left out."""
        parts = ((part.overlaps | part.scores).items() for part in self.breakdowns.values())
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
        from minidl.pictures import plot_confusion

        return plot_confusion({label: part.confusion for label, part in self._classified.items()}, self.classes)

    def __repr__(self) -> str:
        skipped = f" ({self.skipped:,} bad rows skipped)" if self.skipped else ""
        scores = [[name, self._shown(name, value)] for name, value in self.scores.items() if np.ndim(value) == 0]
        before, after = [f"{self.rows:,} rows of {printable(self.data)}{skipped}"], [table(scores, "<<", indent=2)]
        for label, part in self.breakdowns.items():
            if part.scores if part.confusion is None else part.confusion.sum():
                (before if part.overlaps else after).extend(part.lines(f" of {label}" * (len(self.breakdowns) > 1)))
                after += part.guesses()
        return writable("\n".join(filter(None, before + after)))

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


def _cell(value: float, form: str) -> str:
    return "-" if np.isnan(value) else format(value, form)


def tallied(graph: Graph) -> list[Scoring]:
    """The graph's scores, and then what the report shows beside them."""
    # Each label blob gets one confusion matrix: that of its last scorer, so a metric's before a loss's.
    confusions = {_label(graph, each): each for each in graph.details if isinstance(each.layer, Confusion)}
    found = [*graph.scores.values(), *confusions.values()]
    has_dice = {_label(graph, each) for each in found if type(each.layer) is Dice}
    reads_tokens = not all(isinstance(count, Integers) for count in graph.tokens.values())
    for label, (layer, terms) in confusions.items():
        is_segmentation = any(size != 1 for size in terms[0].shape[2:]) and not reads_tokens
        if is_segmentation and label not in has_dice and isinstance(layer, Confusion):
            binary: Any = {} if layer.threshold is None else {"multilabel": True, "threshold": layer.threshold}
            found.append(Scoring(Dice(name="Dice", bottoms=layer.bottoms, **binary), terms))
    return found + [each for each in graph.details if isinstance(each.layer, Fit)]


def filled(
    report: Report, graph: Graph, values: Sequence[Any], classes: Classes, columns: Mapping[str, Sequence[str]]
) -> Report:
    """`values` has the result of each of `tallied(graph)`."""

    def names(top: str, count: int) -> Sequence[Any]:
        return columns[top] if len(columns.get(top, ())) == count else range(count)

    for index, (scoring, value) in enumerate(zip(tallied(graph), values, strict=True)):
        layer, label, is_score = scoring.layer, _label(graph, scoring), index < len(graph.scores)
        part = report.breakdowns.get(label, Breakdown())
        if is_score:
            report.scores[layer.name] = float(value) if isinstance(value, Detailed) else value
        elif isinstance(layer, Confusion):
            named = value.ndim == 2 and label in graph.labels and classes_of(label, classes)
            part.confusion, part.names = value, named or names(label, value.shape[0])
        if isinstance(value, Detailed):
            if value.rmse is not None:
                report.fits[layer.name] = value.rmse, float(value)
            if value.baseline is not None and isinstance(layer, Accuracy):
                part.baselines.append(Baseline(layer.name, value.baseline, layer.top_k))
            if value.each is not None:
                part.names = part.names or names(label, len(value.each))
                if isinstance(layer, Dice):
                    own = {layer.name: value.each}
                    part.overlaps = own | part.overlaps if type(layer) is Dice else part.overlaps | own
                elif is_score or not part.scores:
                    part.scores[layer.name if is_score else "R²"] = value.each
        if part.names or part.baselines:
            report.breakdowns[label] = part
    return report


def _label(graph: Graph, scoring: Scoring) -> str:
    """The top of the data that it scores against, or else the blob."""
    return graph.label_sources.get(scoring.layer.bottoms[-1], scoring.layer.bottoms[-1])
