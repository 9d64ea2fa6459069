"""Calling a user's `transform` on a batch, and checking what comes back."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from minidl.data.column import Arrays, Column
from minidl.data.labels import first_true
from minidl.data.parts import TEXT, assign
from minidl.errors import ConfigError, DataError
from minidl.graph.hashing import key_of

Transform = Callable[[Arrays, np.random.Generator], Mapping[str, Any] | None]


class CheckedTransform:
    """A trial on the rows `trial` tells the `shapes` that `function` gives, and the tops that it `changes`."""

    def __init__(self, function: Transform, name: str, columns: Mapping[str, Column], trial: np.ndarray) -> None:
        self.function, self.columns, self.name = function, columns, f"The transform of {name}"
        raw = {top: np.nan_to_num(column.take(trial), posinf=0, neginf=0) for top, column in columns.items()}
        result = self._call({top: values.copy() for top, values in raw.items()}, seed=0, iteration=0)
        self.shapes = {top: result[top].shape[1:] for top in raw}
        self.changes = {top for top in raw if not np.array_equal(raw[top], result[top])}

    def __call__(self, raw: Arrays, numbers: np.ndarray, seed: int, iteration: int) -> Arrays:
        """The transformed batch. `raw`, the rows `numbers` of the source, may be changed on the way."""
        result = self._call(raw, seed, iteration)
        for top, values in result.items():
            if values.shape[1:] != self.shapes[top]:
                raise DataError(
                    f"{self.name} gave {top!r} rows of shape {values.shape[1:]} in batch {iteration}, but "
                    f"{self.shapes[top]} before. All batches need the same shape."
                )
            if values.dtype.kind == "f" and (row := first_true(~np.isfinite(values))) is not None:
                place = self.columns[top].where(numbers[row])
                raise DataError(f"{self.name} made NaN or infinity out of {place}, in batch {iteration}.")
        return result

    def _call(self, raw: Arrays, seed: int, iteration: int) -> Arrays:
        batch, rows = dict(raw), len(next(iter(raw.values())))
        returned = self.function(batch, np.random.default_rng([key_of(int(seed), "transform"), iteration]))
        returned = batch if returned is None else returned
        if not isinstance(returned, Mapping) or not returned.keys() <= raw.keys():
            found = f"the keys {list(returned)}" if isinstance(returned, Mapping) else type(returned).__name__
            raise ConfigError(f"{self.name} must return a dict with the keys {list(raw)}, not {found}.")
        result = {top: np.asarray(returned[top] if top in returned else batch.get(top, raw[top])) for top in raw}
        for top, values in result.items():
            if values.shape[:1] != (rows,) or values.dtype.kind == "c":
                raise DataError(
                    f"{self.name} gave {top!r} as {values.dtype} of shape {values.shape}. "
                    f"It must keep the batch's {rows} rows, as real numbers."
                )
            whole = values.dtype.kind in "biu" and values.size == rows
            dtype = np.int64 if whole else np.float32 if values.dtype.kind in "biuf" else TEXT
            if values.dtype != dtype:
                result[top] = np.empty(values.shape, dtype)
                assign(result[top], values)
        return result
