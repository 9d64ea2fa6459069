"""The `rows=` of a data layer: which rows of the whole source it uses, and in what order."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from minidl.errors import ConfigError, DataError

Rows = range | np.ndarray


def select(rows: Any, total: int, name: str) -> Rows:
    """Check a slice, indices or a mask. Evenly spaced rows become a range, however they were given."""
    chosen = range(total) if rows is None else _chosen(rows, total, name)
    if not len(chosen):
        cause = f"rows= picks none of its {total:,}" if total else "there is nothing to train or test on"
        raise DataError(f"{name} gives no rows: {cause}.")
    step = int(chosen[1] - chosen[0]) if len(chosen) > 1 else 1
    if isinstance(chosen, range) or (step and (np.diff(chosen) == step).all()):
        return range(int(chosen[0]), int(chosen[-1]) + step, step)
    return chosen


def _chosen(rows: Any, total: int, name: str) -> Rows:
    expected = "rows= must be a slice, a list of row numbers or a mask of booleans"
    try:
        if isinstance(rows, slice):
            return range(total)[rows]
        array = np.asarray(rows)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name}: {expected} ({error}).") from None
    if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        raise ConfigError(f"{name}: {expected}, not {array.dtype} of shape {array.shape}.")
    if array.dtype == bool:
        if len(array) != total:
            raise ConfigError(f"{name} has {total:,} rows, but the mask in rows= has {len(array):,} entries.")
        return np.flatnonzero(array)
    if len(outside := array[(array < -total) | (array >= total)]):
        raise ConfigError(f"{name} has {total:,} rows, counted from 0, but rows= asks for row {outside[0]}.")
    if len(array) == total > 2 and array.min() == 0 and array.max() == 1:
        raise ConfigError(f"{name}: rows= holds a 0 or 1 for each row. If it is a mask, give rows.astype(bool).")
    return array.astype(np.int64) % max(total, 1)


def pick(rows: Rows, places: np.ndarray) -> np.ndarray:
    """`rows[places]`, without spelling out a range."""
    return rows.start + places * rows.step if isinstance(rows, range) else rows[places]


def ascending(rows: Rows) -> Rows:
    if isinstance(rows, range):
        return rows if rows.step > 0 else rows[::-1]
    return np.sort(rows)


def between(rows: Rows, start: int, stop: int, shift: int = 0) -> Rows:
    """Those of the ascending `rows` that lie in [start, stop), with `shift` added."""
    if isinstance(rows, range):
        first, last = (len(range(rows.start, edge, rows.step)) for edge in (start, stop))
        inside = rows[first:last]
        return range(inside.start + shift, inside.stop + shift, inside.step)
    return rows[np.searchsorted(rows, start) : np.searchsorted(rows, stop)] + shift


def spelled_out(rows: Rows) -> np.ndarray:
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows


def pieces(rows: Rows, size: int) -> Iterator[np.ndarray]:
    """The rows spelled out, `size` at a time, so that memory does not grow with them."""
    return (spelled_out(rows[start : start + size]) for start in range(0, len(rows), size))


def spread(rows: Rows, runs: int, length: int = 1) -> np.ndarray:
    """Up to `runs` runs of neighbouring rows, evenly spaced from the first row to the last."""
    length, runs = min(length, len(rows)), min(runs, len(rows))
    starts = np.arange(runs) * (len(rows) - length) // max(1, runs - 1)
    return pick(rows, np.unique(starts[:, None] + np.arange(length)))


def overlap(rows: Rows, others: Rows) -> int:
    """How many of `rows` are among `others`."""
    if isinstance(others, range) and others.step == 1:
        return len(between(ascending(rows), others.start, others.stop))
    others, count = ascending(others), 0
    for piece in pieces(ascending(rows), 2**20):
        count += int(np.isin(piece, spelled_out(between(others, piece[0], piece[-1] + 1))).sum())
    return count


def describe(rows: Rows) -> str:
    """Short text that differs for any two selections."""
    if isinstance(rows, range):
        return f"{rows[0]} to {rows[-1]}" + (f" in steps of {rows.step}" if rows.step != 1 else "")
    digest = hashlib.sha256(rows.astype("<i8").tobytes()).hexdigest()[:16]
    return f"{', '.join(map(str, rows[:3]))}, … (digest {digest})"
