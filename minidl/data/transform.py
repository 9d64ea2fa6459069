"""Calling a user's `transform` on a batch, and checking the form of what comes back."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from minidl.data import ragged
from minidl.data.checks import missing
from minidl.data.ragged import RAGGED, Arrays
from minidl.data.storage.parts import TEXT, ListPart, cast
from minidl.errors import ConfigError, DataError
from minidl.graph.hashing import key_of
from minidl.graph.shapes import ROWS, Shape, describe
from minidl.system import at_fork
from minidl.text import brief

Transform = Callable[[dict[str, Any], np.random.Generator], Mapping[str, Any] | None]

_COMPARISONS = {np.greater, np.greater_equal, np.less, np.less_equal, np.equal, np.not_equal}

# A user's function may reuse a buffer, and digests, snapshots and validation call it beside the stream.
_one_call = threading.RLock()
at_fork(after_in_child=lambda: globals().update(_one_call=threading.RLock()))


class CheckedTransform:
    """Some `trials` on rows of the shapes `stored` tell the `shapes` that `function` gives, and the tops it `changes`.

    It gets rows of different sizes as a list. If it changes their sizes, there is room for twice the longest seen.
    """

    def __init__(self, function: Transform, name: str, trials: Sequence[Arrays], stored: Mapping[str, Shape]) -> None:
        self.function, self.name = function, f"The transform of {name}"
        given = [{top: _without_gaps(values) for top, values in trial.items()} for trial in trials]
        results = [
            self._call({top: ragged.copied(x) for top, x in trial.items()}, 0, n) for n, trial in enumerate(given)
        ]
        self.changes, sizes, free = set(), {}, {}
        for top, shape in stored.items():
            before, after = (np.concatenate([ragged.sizes_of(each[top]) for each in side]) for side in (given, results))
            keeps_sizes = np.array_equal(before, after)
            free[top] = ragged.free_axes(shape) if keeps_sizes else ragged.differing_axes(after)
            sizes[top] = np.vstack([after, after.max(axis=0)])
            sizes[top][-1, list(free[top])] *= 1 if keeps_sizes else 2
            pairs = ((ragged.flat(a[top]), ragged.flat(b[top])) for a, b in zip(given, results, strict=True))
            if not (keeps_sizes and all(np.array_equal(a.ravel(), b.ravel()) for a, b in pairs)):
                self.changes.add(top)
        self.shapes = ragged.shapes_of(sizes, free)

    def __call__(self, raw: Arrays, seed: int, iteration: int) -> Arrays:
        """The transformed batch. `raw` may be changed on the way, but for rows of different sizes."""
        given = {top: ragged.copied(values) if values.dtype == RAGGED else values for top, values in raw.items()}
        result = self._call(given, seed, iteration)
        for top, values in result.items():
            shape, free = self.shapes[top], ragged.free_axes(self.shapes[top])
            for found in {row.shape for row in values["row"]} if values.dtype == RAGGED else [values.shape[1:]]:
                if len(found) != len(shape) or any(
                    n != shape[axis] for axis, n in enumerate(found) if axis not in free
                ):
                    raise DataError(
                        f"{self.name} gave {top!r} rows of shape {found} in batch {iteration}, but "
                        f"{describe((ROWS, *shape)) if free else shape} before. All batches need the same shape."
                    )
            if bool(free) != (values.dtype == RAGGED):
                result[top] = ragged.of(values) if free else np.stack(values["row"].tolist())
        return result

    def compares_nan(self, raw: Arrays, seed: int, iteration: int, allowed: Collection[str]) -> bool:
        """Whether it compares a NaN, as `x > 0` does, and never looks for one. Tops that are `allowed` NaN may."""
        seen: set[np.ufunc] = set()

        def watched(values: np.ndarray) -> np.ndarray:
            if values.dtype == RAGGED:
                return ragged.of(map(watched, values["row"]))
            return _Watched.of(values.copy(), seen)

        with suppress(Exception), np.errstate(all="ignore"):
            self._call(
                {top: ragged.copied(x) if top in allowed else watched(x) for top, x in raw.items()}, seed, iteration
            )
        return bool(seen & _COMPARISONS) and not seen & {np.isnan, np.isfinite}

    def _call(self, raw: Arrays, seed: int, iteration: int) -> Arrays:
        given = {top: values["row"].tolist() if values.dtype == RAGGED else values for top, values in raw.items()}
        batch, rng = dict(given), np.random.default_rng([key_of(int(seed), "transform"), iteration])
        with _one_call:
            returned = batch if (returned := self.function(batch, rng)) is None else returned
            if not isinstance(returned, Mapping) or not returned.keys() <= raw.keys():
                is_dict = isinstance(returned, Mapping)
                found = f"the keys {brief(list(returned))}" if is_dict else type(returned).__name__
                raise ConfigError(f"{self.name} must return a dict with the keys {list(raw)}, not {found}.")
            result = {**given, **batch, **returned}
            return {top: self._as_rows(top, result[top], values) for top, values in raw.items()}

    def _as_rows(self, top: str, result: Any, raw: np.ndarray) -> np.ndarray:
        """They share no memory with an array that the function may write to again."""
        given = raw["row"][0].dtype if raw.dtype == RAGGED else raw.dtype
        if isinstance(result, list | tuple) and len(result) == len(raw) and len(set(map(np.shape, result))) > 1:
            part = ListPart(f"{self.name}, in {top!r}", [np.array(row) for row in result])
            return ragged.of(cast(row, _dtype(part.dtype, given, False)) for row in part.array["row"])
        values = np.asarray(result)
        if values.shape[:1] != raw.shape[:1] or values.dtype.kind == "c":
            raise DataError(
                f"{self.name} gave {top!r} as {values.dtype} of shape {values.shape}. "
                f"It must keep the batch's {len(raw)} rows, as real numbers."
            )
        rows = cast(values, _dtype(values.dtype, given, values.size == len(values)))
        return rows.copy() if rows is values and rows is not raw else rows


class _Watched(np.ndarray):
    """It notes in `seen` each ufunc that meets a NaN in it, or in what is computed from it."""

    seen: set[np.ufunc]

    @classmethod
    def of(cls, values: Any, seen: set[np.ufunc]) -> Any:
        if isinstance(values, np.ndarray):
            values = values.view(cls)
            values.seen = seen
        return values

    def __array_finalize__(self, source: Any) -> None:
        self.seen = getattr(source, "seen", set())

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        def plain(values: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(np.asarray(each) if isinstance(each, _Watched) else each for each in values)

        if self.dtype.kind == "f" and np.isnan(np.asarray(self)).any():
            self.seen.add(np.isnan if ufunc in (np.equal, np.not_equal) and np.ndim(inputs[1]) else ufunc)  # x != x
        options |= {"out": plain(options["out"])} if "out" in options else {}
        options |= {"where": np.asarray(options["where"])} if "where" in options else {}
        return self.of(getattr(ufunc, method)(*plain(inputs), **options), self.seen)


def _without_gaps(values: np.ndarray) -> np.ndarray:
    if values.dtype == RAGGED:
        return ragged.of(_without_gaps(row.copy()) for row in values["row"])
    values[missing(values)] = "" if values.dtype == TEXT else 0
    return values


def _dtype(found: np.dtype, given: np.dtype, one_per_row: bool) -> np.dtype:
    """As a column would have them. What came in with more digits than float32 has may go out with them."""
    if found.kind not in "biuf":
        return TEXT
    if found.kind != "f" and one_per_row:
        return np.dtype(np.uint64 if found == np.uint64 else np.int64)
    return np.dtype(np.float32 if given == np.float32 or np.can_cast(found, np.float32) else np.float64)
