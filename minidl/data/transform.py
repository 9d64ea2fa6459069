"""Calling a user's `transform` on a batch, and checking the form of what comes back."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from minidl.data.checks import missing
from minidl.data.column import Arrays
from minidl.data.parts import TEXT, assign
from minidl.errors import ConfigError, DataError
from minidl.graph.hashing import key_of
from minidl.text import brief

Transform = Callable[[Arrays, np.random.Generator], Mapping[str, Any] | None]


class CheckedTransform:
    """A trial on the batch `trial` tells the `shapes` that `function` gives, and the tops that it `changes`."""

    def __init__(self, function: Transform, name: str, trial: Arrays) -> None:
        self.function, self.name = function, f"The transform of {name}"
        for values in trial.values():
            values[missing(values)] = "" if values.dtype == TEXT else 0
        result = self._call({top: values.copy() for top, values in trial.items()}, seed=0, iteration=0)
        self.shapes = {top: result[top].shape[1:] for top in trial}
        self.changes = {top for top in trial if not np.array_equal(trial[top], result[top])}

    def __call__(self, raw: Arrays, seed: int, iteration: int) -> Arrays:
        """The transformed batch. `raw` may be changed on the way."""
        result = self._call(raw, seed, iteration)
        for top, values in result.items():
            if values.shape[1:] != self.shapes[top]:
                raise DataError(
                    f"{self.name} gave {top!r} rows of shape {values.shape[1:]} in batch {iteration}, but "
                    f"{self.shapes[top]} before. All batches need the same shape."
                )
        return result

    def _call(self, raw: Arrays, seed: int, iteration: int) -> Arrays:
        batch, rows = dict(raw), len(next(iter(raw.values())))
        returned = self.function(batch, np.random.default_rng([key_of(int(seed), "transform"), iteration]))
        returned = batch if returned is None else returned
        if not isinstance(returned, Mapping) or not returned.keys() <= raw.keys():
            found = f"the keys {brief(list(returned))}" if isinstance(returned, Mapping) else type(returned).__name__
            raise ConfigError(f"{self.name} must return a dict with the keys {list(raw)}, not {found}.")
        result = {top: np.asarray(returned[top] if top in returned else batch.get(top, raw[top])) for top in raw}
        for top, values in result.items():
            if values.shape[:1] != (rows,) or values.dtype.kind == "c":
                raise DataError(
                    f"{self.name} gave {top!r} as {values.dtype} of shape {values.shape}. "
                    f"It must keep the batch's {rows} rows, as real numbers."
                )
            if values.dtype != (dtype := _dtype(values, given=raw[top].dtype)) or dtype == TEXT:
                result[top] = np.empty(values.shape, dtype)
                assign(result[top], values)
        return result


def _dtype(values: np.ndarray, given: np.dtype) -> np.dtype:
    """As a column would have them. What came in with more digits than float32 has may go out with them."""
    if values.dtype.kind not in "biuf":
        return TEXT
    if values.dtype.kind != "f" and values.size == len(values):
        return np.dtype(np.uint64 if values.dtype == np.uint64 else np.int64)
    return np.dtype(np.float32 if given == np.float32 or np.can_cast(values.dtype, np.float32) else np.float64)
