"""What float32 loses of values that vary little beside their size, such as Unix times."""

import numpy as np

from minidl.data import selection
from minidl.data.labels import squeezed
from minidl.data.storage.column import Column
from minidl.errors import DataError

COARSE = 1e-3  # from this rounding error on, as a share of the deviation, values are read as float64
WIPED = 0.1  # and from this one on, they are refused unless they are centred first
TIMES = 2**20  # in any unit, times lie higher than this
SAMPLE_VALUES = 2**20


def noise(mean: np.ndarray) -> np.ndarray:
    """Less deviation than this comes from rounding in float64. Small values may be differences of large ones."""
    return abs(mean) * np.where(abs(mean) < TIMES, 1e-9, 1e-14)


def sample_rows(rows: selection.Rows, row_values: int) -> np.ndarray:
    """Runs of rows from a few places, since sorted times vary little within one."""
    return selection.spread(rows, 8, min(32, max(1, SAMPLE_VALUES // (8 * row_values))))


def rounding(values: np.ndarray, axes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Over `axes`: the error of rounding to float32 as a share of the deviation, the mean, and the deviation."""
    with np.errstate(all="ignore"):
        values = values.astype(float)
        rounded = values.astype(np.float32)
        count = (finite := np.isfinite(rounded)).sum(axes)
        first = np.max(values, axes, where=finite, initial=-np.inf, keepdims=True)  # sums from it do not cancel
        mean = first + np.sum(values - first, axes, where=finite, keepdims=True) / count.reshape(first.shape)
        deviation, error = (np.sqrt(np.sum((values - x) ** 2, axes, where=finite) / count) for x in (mean, rounded))
        mean, deviation = mean.ravel(), deviation.ravel()
        # Without an offset only underflow loses anything, as in the tails of a pulse.
        has_offset = (deviation > noise(mean)) & (deviation < 1e-3 * abs(mean))
        share = np.where(has_offset, error.ravel() / deviation, 0)
    # A curve that flattens out, such as a sigmoid, has positions at the same level that do vary. Nothing is lost there.
    levels = np.sort(mean[has_offset & (share <= COARSE)])
    above, below = (np.searchsorted(levels, mean + side * 1e-3 * abs(mean)) for side in (1, -1))
    is_curve = (above > below) & (len(mean) >= 16) & (abs(mean) < TIMES)
    return np.where(is_curve, 0, share), mean, deviation


def worst_column(values: np.ndarray) -> tuple[float, int, float, float]:
    """The largest `rounding` of a column, or of a channel on the first or last axis: share, index, mean, deviation."""
    values = values.reshape(len(values), *squeezed(values.shape[1:]) or [1])
    found = []
    for kept in {1, values.ndim - 1}:
        share, mean, deviation = rounding(values, tuple(axis for axis in range(values.ndim) if axis != kept))
        index = int(share.argmax())
        found.append((float(share[index]), index, float(mean[index]), float(deviation[index])))
    return max(found)


def needs_float64(values: np.ndarray) -> bool:
    return bool(values.size) and bool((abs(values) >= 2**24).any() or worst_column(values)[0] > COARSE)


def refuse_lost_digits(column: Column, rows: selection.Rows) -> None:
    """Times in nanoseconds may vary too little even for float64."""
    if column.is_whole and column.exceeds_float32 and not column.free:
        numbers = sample_rows(rows, column.size)
        sample = column.take(numbers, np.empty((len(numbers), *column.shape), np.int64))
        if ((span := np.ptp(sample, axis=0)) > 0)[span < 10 * noise(sample[0] * 1.0)].any():
            raise DataError(
                f"{column.stored[0].name} has whole numbers that vary too little beside their size even for "
                "float64, so that would be lost. Subtract an offset from them."
            )


def refuse_lost_spread(column: Column, sample: np.ndarray, top: str) -> None:
    share, index, mean, deviation = worst_column(sample)
    if share > WIPED:
        named = column.names and column.shape == sample.shape[1:] == (len(column.names),)
        which = f"column {column.names[index]!r}" if column.names and named else f"column {index}"
        raise DataError(
            f"{column.stored[0].name}: {which} lies near {mean:.15g} and varies by only {deviation:.3g}. The net "
            f"computes in float32, whose steps there are {abs(np.spacing(np.float32(mean))):.3g}, so that would be "
            f"lost. Subtract an offset from it; or, for an input, let md.Standardize alone read {top!r}. "
            "If the variation means nothing, store the values as float32."
        )


def refuse_rounded(name: str, mean: np.ndarray, deviation: np.ndarray) -> None:
    """For values in float32, where the training data had more digits, with this mean and deviation in each column."""
    steps = abs(np.spacing(mean.astype(np.float32)))
    is_constant = (deviation == 1) & (mean == mean.astype(np.float32))
    if (lost := (steps > np.sqrt(12) * WIPED * deviation) & ~is_constant).any():
        index = int(lost.argmax())
        raise DataError(
            f"{name} is float32, but in training its column {index} lay near {mean[index]:.15g} and varied by only "
            f"{deviation[index]:.3g}. float32 has steps of {steps[index]:.3g} there, so those digits are lost. Give "
            "the original values, as float64 or integers."
        )


def subtract(values: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """In float64. `offset` varies along a row's first axis or its last, and the rows may differ in axes of length 1."""
    row = squeezed(values.shape[1:]) or (1,)
    aligned = offset.reshape(-1, *[1] * (len(row) - 1)) if offset.ndim and len(offset) > 1 else offset.ravel()
    return np.subtract(values.reshape(len(values), *row), aligned, dtype=float).reshape(values.shape)
