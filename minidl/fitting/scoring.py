"""The report on held-out rows: each score beside its interval, and beside what guessing would give."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from minidl.fitting.intervals import Estimate, auc, error_interval, hit_rate, ratio, share_interval
from minidl.fitting.targets import Target
from minidl.net.report import MOST_LINES
from minidl.text import brief, table

Pair = tuple[np.ndarray, np.ndarray]  # what is predicted for some rows, and what is true


class Score(NamedTuple):
    value: float
    low: float  # of the 95% interval
    high: float
    baseline: float


@dataclass(frozen=True, repr=False)
class HeldOutReport:
    """`scores` is by name, and is empty if no rows could be held out."""

    rows: int
    groups: int | None
    scores: dict[str, Score] = field(default_factory=dict)
    remarks: Sequence[str] = ()

    def __repr__(self) -> str:
        if not self.scores:
            return "\n".join(self.remarks)
        lines = [
            [name, _shown(value), f"{_shown(low)} to {_shown(high)}", _shown(baseline)]
            for name, (value, low, high, baseline) in self.scores.items()
        ]
        groups = f" of {self.groups:,} groups" if self.groups else ""
        title = f"Scores on {self.rows:,} held-out rows{groups}, which took no part in training:"
        return "\n".join([title, table([["", "score", "95% interval", "baseline"], *lines], "<>>>", 2), *self.remarks])


def scores_of(target: Target, pairs: Iterable[Pair], groups: np.ndarray) -> tuple[dict[str, Score], list[str]]:
    """The scores, and sentences to go with them. The first score says whether the net beats the baseline."""
    if target.kind == "values":
        scores, guess = dict(_errors(target, pairs, groups)), "the mean of the training labels"
    elif target.kind == "labels" or target.masks:
        scores = dict(_overlaps(target, pairs, groups))
        guess = "every class everywhere" if target.masks else "each label's commoner answer in training"
    else:
        [(shares, true)] = pairs
        scores = dict(_hits(target, shares, true, groups))
        guess = f"{brief(target.names[int(target.means.argmax())])}, the commonest class in training"
    remarks, (name, lead) = [f"The baseline always guesses {guess}."], next(iter(scores.items()))
    if target.kind == "classes" and not target.masks:  # guessing scores well in accuracy, if one class is rare
        name, lead = "balanced accuracy", scores["balanced accuracy"]
    if not (lead.high < lead.baseline if target.kind == "values" else lead.low > lead.baseline):
        remarks.append(f"By its {name}, these rows do not show that the model is better than that.")
    if len(target.names) > MOST_LINES:
        remarks.append(f"Of {len(target.names):,} outputs, at most {MOST_LINES} are listed.")
    return scores, remarks


def _hits(target: Target, shares: np.ndarray, true: np.ndarray, groups: np.ndarray) -> Iterator[tuple[str, Score]]:
    hits, guess, present = shares.argmax(axis=1) == true, target.means.argmax(), np.unique(true)
    yield "accuracy", _share(hit_rate(hits, 0 * true), groups, (true == guess).mean())
    yield "balanced accuracy", _share(hit_rate(hits, true), groups, (guess in present) / len(present))
    if len(present) == shares.shape[1] == 2:
        with np.errstate(divide="ignore"):  # the odds still differ where the larger share has been rounded to 1
            yield "AUC", _share(auc(shares[:, 1].astype(float) / shares[:, 0], true == 1), groups, 0.5)
    recalls = np.bincount(true, hits)[present] / np.bincount(true)[present]
    for k in np.sort(present[np.argsort(recalls, kind="stable")[:MOST_LINES]]):
        yield f"recall of {target.names[k]}", _share(hit_rate(hits, (true == k) - 1), groups, k == guess)


def _overlaps(target: Target, pairs: Iterable[Pair], groups: np.ndarray) -> Iterator[tuple[str, Score]]:
    """Dice is the mean over the rows whose mask has the class, as in `md.Dice`. F1 is the same ratio, of all rows."""
    count, first = len(target.names), int(target.kind == "classes")

    def sizes(predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
        if target.kind == "classes":
            cells = true[true == predicted.reshape(true.shape)], true.ravel(), predicted.ravel()
            found = [np.bincount(each, minlength=count)[None] for each in cells]
        else:
            predicted, true = (each.reshape(len(each), count, -1) > 0.5 for each in (predicted, true))
            found = [each.sum(axis=2) for each in (true & predicted, true, predicted)]
        return np.stack(np.broadcast_arrays(*found, true[0].size // (1 if first else count)))[:, :, first:]

    shared, true, predicted, positions = np.concatenate([sizes(*pair) for pair in pairs], axis=1)
    guessed = positions * (target.masks or target.means > 0.5)

    def overlap(shared: np.ndarray, predicted: np.ndarray, k: Any) -> Estimate:
        top, bottom = 2 * shared[:, k], (true + predicted)[:, k]
        return ratio(top / np.maximum(bottom, 1), true[:, k] > 0) if target.masks else ratio(top, bottom)

    name, parts = "Dice" if target.masks else "F1", {"": slice(None)}
    parts |= {f" of {each}": slice(k, k + 1) for k, each in enumerate(target.names[first:][:MOST_LINES])}
    for suffix, k in [*parts.items()][: 1 if len(parts) == 2 else None]:
        baseline = overlap(np.minimum(true, guessed), guessed, k).value
        yield name + suffix, _share(overlap(shared, predicted, k), groups, baseline)


def _errors(target: Target, pairs: Iterable[Pair], groups: np.ndarray) -> Iterator[tuple[str, Score]]:
    def sums(predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
        """By row and target. The baseline's error is the label less the training mean."""
        predicted, true = (each.reshape(len(each), len(target.names), -1).astype(float) for each in (predicted, true))
        error, miss = predicted - true, true - target.means[:, None]
        return np.nansum([error**2, abs(error), miss**2, abs(miss), miss, ~np.isnan(true)], axis=3)

    totals = np.concatenate([sums(*pair) for pair in pairs], axis=1)
    for k, name in enumerate(target.names[:MOST_LINES]):
        squares, sizes, missed_squares, missed_sizes, misses, counts = totals[:, :, k]
        mean, suffix = ratio(misses, counts).value, f" of {name}" * (len(target.names) > 1)
        spread = missed_squares - 2 * mean * misses + counts * mean**2
        mean_square, low, high, baseline = _error(squares, missed_squares, counts, groups)
        yield "RMSE" + suffix, Score(*map(math.sqrt, (mean_square, low, high, baseline)))
        yield "mean absolute error" + suffix, _error(sizes, missed_sizes, counts, groups)
        unexplained, low, high, baseline = _error(squares, missed_squares, spread, groups)
        yield "R²" + suffix, Score(1 - unexplained, 1 - high, 1 - low, 1 - baseline)


def _share(score: Estimate, groups: np.ndarray, baseline: float) -> Score:
    return Score(*map(float, (score.value, *share_interval(score, groups), baseline)))


def _error(errors: np.ndarray, misses: np.ndarray, per: np.ndarray, groups: np.ndarray) -> Score:
    score = ratio(errors, per)
    return Score(*map(float, (score.value, *error_interval(score, groups), ratio(misses, per).value)))


def _shown(value: float) -> str:
    if math.isnan(value):
        return "-"
    return (
        f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3f}" if abs(value) >= 0.01 or not value else f"{value:.2g}"
    )
