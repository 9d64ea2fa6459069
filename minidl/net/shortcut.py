"""The quick way for one plain array, which makes no dataset. On a small net, that would take longer than the net."""

from inspect import unwrap
from math import isfinite, isnan

import numpy as np

from minidl.data.ragged import Arrays
from minidl.net.parameters import Parameters
from minidl.net.plans import Plan
from minidl.net.runner import has_nan

_FLOAT32 = np.dtype(np.float32)
_FEW_VALUES = 2**13  # up to which a sum of squares is the quickest check, and no BLAS starts threads for it
_vdot = unwrap(np.vdot)  # without NumPy's dispatch to other kinds of array, which takes as long as the sum


class Shortcut:
    """For a `plan` whose one input is `top`. Each check that fails gives None, and the long way then says why."""

    def __init__(self, plan: Plan, top: str, parameters: Parameters) -> None:
        self._plan, self._top, self._parameters = plan, top, parameters
        self._tokens = plan.graph.tokens.get(top)
        self._one_step = (1, -1, *plan.step.feeds()[top][1:])
        self._plain_version = -1  # of weights that were found to need no offset subtracted from the data

    def run(self, x: np.ndarray) -> Arrays | None:
        plan, rows, weights = self._plan, len(x), self._parameters.snapshot()
        if not 0 < rows <= plan.chunk_rows:
            return None
        if weights.version != self._plain_version:
            if weights.offsets_among(plan.centres):
                return None
            self._plain_version = weights.version
        fed = x if x.dtype is _FLOAT32 and not self._tokens else self._converted(x)
        if fed is None or not (isfinite(_vdot(fed, fed)) if x.size <= _FEW_VALUES else np.isfinite(fed).all()):
            return None
        if rows > plan.block_rows:
            results = plan.run({self._top: fed}, rows, weights)
            return None if any(map(has_nan, results.values())) else results
        most_rows = 1 if rows == 1 else plan.block_rows
        results = plan.run_steps({self._top: fed.reshape(self._one_step)}, 1, rows, most_rows, weights)
        for name, y in results.items():
            if isnan(_vdot(y, y)) if y.size <= _FEW_VALUES and y.dtype is _FLOAT32 else has_nan(y):
                return None
            results[name] = y[0]
        return results

    def _converted(self, x: np.ndarray) -> np.ndarray | None:
        if x.dtype.kind not in "biuf":
            return None
        if self._tokens:
            if not (x.min() >= 0 and x.max() < self._tokens):
                return None
            tokens = x.astype(np.int32, order="C")
            return tokens if x.dtype.kind != "f" or (tokens == x).all() else None
        with np.errstate(over="ignore"):
            return x.astype(np.float32, order="C")
