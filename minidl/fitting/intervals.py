"""Scores with 95% intervals that hold when rows come in groups.

Each score is a mean, or is linearized as one, so each row has an influence on it. The variance is that of the groups'
summed influences, as in a cluster-robust standard error.
"""

import math
from typing import NamedTuple

import numpy as np

Z = 1.959964


class Estimate(NamedTuple):
    value: float
    influence: np.ndarray  # of each row
    counted: np.ndarray  # a mask of the rows that the score depends on
    trials: float = math.inf  # for a share of hits: how many independent trials it is worth at most


def ratio(top: np.ndarray, bottom: np.ndarray) -> Estimate:
    """`Σtop / Σbottom` over the rows. With a column for each class, the mean over the classes that occur."""
    top, bottom = (each.reshape(len(each), -1).astype(float) for each in np.broadcast_arrays(top, bottom))
    if not (occurs := bottom.sum(axis=0) > 0).any():
        return Estimate(math.nan, np.zeros(len(top)), np.zeros(len(top), bool))
    top, bottom = top[:, occurs], bottom[:, occurs]
    values = top.sum(axis=0) / bottom.sum(axis=0)
    return Estimate(values.mean(), ((top - values * bottom) / bottom.sum(axis=0)).mean(axis=1), bottom.sum(axis=1) > 0)


def hit_rate(hits: np.ndarray, classes: np.ndarray) -> Estimate:
    """The mean over `classes` of the share of hits in each. A row of class -1 does not count."""
    counted = classes >= 0
    _, codes, counts = np.unique(classes[counted], return_inverse=True, return_counts=True)
    rates, influence = np.bincount(codes, hits[counted]) / counts, np.zeros(len(hits))
    influence[counted] = (hits[counted] - rates[codes]) / counts[codes] / len(counts)
    return Estimate(rates.mean(), influence, counted, len(counts) ** 2 / (1 / counts).sum())


def auc(scores: np.ndarray, is_positive: np.ndarray) -> Estimate:
    """By DeLong's placements: the share of the other class that each row is rightly ranked against."""
    placements = np.zeros(len(scores))
    for own, sign in ((is_positive, 1), (~is_positive, -1)):
        others, values = np.sort(sign * scores[~own]), sign * scores[own]
        placements[own] = (others.searchsorted(values) + others.searchsorted(values, "right")) / 2 / len(others)
    rate = hit_rate(placements, is_positive.astype(int))
    return rate._replace(influence=2 * rate.influence)


def share_interval(score: Estimate, groups: np.ndarray) -> tuple[float, float]:
    """Wilson's, at the number of independent trials that would give the same variance, as Korn and Graubard do."""
    share, (variance, count) = score.value, _variance(score, groups)
    if count == score.counted.sum() and math.isfinite(score.trials):  # independent rows
        variance, quantile = float((score.influence**2).sum()), Z
    else:
        quantile = t_quantile(count - 1)
    if variance > 1e-20:
        trials = min(score.trials, share * (1 - share) / variance)
    else:  # all groups agree, which shows nothing of the rows within them
        trials, quantile = min(score.trials, count), Z
    if not trials:
        return math.nan, math.nan
    pull = quantile**2 / trials
    middle, half = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return max(0, (middle - half) / (1 + pull)), min(1, (middle + half) / (1 + pull))


def error_interval(score: Estimate, groups: np.ndarray) -> tuple[float, float]:
    """For a positive score, on a scale of logarithms."""
    variance, count = _variance(score, groups)
    factor = math.exp(min(50, t_quantile(count - 1) * math.sqrt(variance) / score.value)) if score.value > 0 else 1
    return (score.value / factor, score.value * factor) if variance or count > 1 else (math.nan, math.nan)


def t_quantile(freedom: int) -> float:
    """Student's, at 97.5%. From 4 degrees of freedom on, Fisher's series is within 0.3%."""
    return (
        (12.706, 4.303, 3.182)[max(1, freedom) - 1]
        if freedom < 4
        else Z + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3
    )


def _variance(score: Estimate, groups: np.ndarray) -> tuple[float, int]:
    """And the number of groups that it rests on, which is less if they differ in size, as Kish counts them.

    A group pulls the score toward itself, so its influence is scaled up as leaving it out would show.
    """
    shares = np.bincount(groups, score.counted) / max(1, score.counted.sum())
    influences = np.bincount(groups, score.influence) / np.where(shares < 1, 1 - shares, 1)
    return float((influences**2).sum()), round(1 / (shares**2).sum()) if shares.any() else 0
