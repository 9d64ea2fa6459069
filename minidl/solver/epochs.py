"""Epochs as a unit. One need not be a whole number of iterations, so it ends with the first that completes it."""

import itertools
import math
import re
from fractions import Fraction

from minidl.arguments import is_whole, require

Interval = int | str  # iterations, or a text such as "epoch" or "5 epochs"

_EPOCHS = re.compile(r"(?:([1-9][0-9]{0,8}) )?epochs?")


def iterations_of(epochs: float, per_epoch: Fraction) -> Fraction:
    """By the decimal as typed: 0.1 in binary is a little more, and would round up to another iteration."""
    return Fraction(str(epochs)) * per_epoch


def iterations_in(epochs: float, per_epoch: Fraction) -> int:
    return math.ceil(iterations_of(epochs, per_epoch))


def epochs_in(iterations: int, per_epoch: Fraction) -> float:
    """The shortest decimal for which `iterations_in` gives those."""
    decimals = (math.floor(iterations / per_epoch * 10**digits) / 10**digits for digits in itertools.count())
    return next(each for each in decimals if iterations_in(each, per_epoch) == iterations)


def checked_interval(owner: object, name: str, every: Interval) -> Interval:
    valid = _EPOCHS.fullmatch(every) if isinstance(every, str) else is_whole(every)
    require(owner, name, every, valid, 'a whole number of at least 1, "epoch", or a text such as "5 epochs"')
    return every if isinstance(every, str) else int(every)


def next_due(every: Interval, iteration: int, per_epoch: Fraction) -> int:
    """The first iteration after `iteration` at which an interval ends."""
    match = _EPOCHS.fullmatch(every) if isinstance(every, str) else None
    length = int(match[1] or 1) * per_epoch if match else int(every)
    return math.ceil((iteration // length + 1) * length)
