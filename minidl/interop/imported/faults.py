"""Rows for which a model has no right result: an index is out of range, or an integer made from floats is too large.

A compiled program cannot raise. So all outputs of such a row become NaN, or the least int32, which `predict` reports.
Marking only the value itself would not do, since a comparison or an argmax forgets NaN.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from minidl.graph import Blob, ops
from minidl.graph.primitives import LEAST_INTEGER
from minidl.interop.imported.context import CONTEXT
from minidl.interop.imported.tensor import Tensor, each


def watch(magnitudes: Blob) -> None:
    """A row is marked if any of these reaches the bound on the model's integers."""
    CONTEXT.get().magnitudes.append(ops.max(magnitudes, range(magnitudes.has_rows, magnitudes.ndim)))


def check_index(indices: Tensor, start: object, stop: object) -> None:
    watch(each(lambda at, start, stop: ops.where((at >= start) * (at < stop), 0.0, np.inf), indices, start, stop).blob)


def to_int(x: Blob) -> Blob:
    """Infinity and NaN pass, as they do in PyTorch: models convert the logarithm of 0, and then discard it."""
    size = abs(ops.stop_gradient(x))
    watch(ops.where(size < np.inf, size, 0))
    CONTEXT.get().casts.append(y := ops.to_int(x))
    return y


def marked(tops: list[Blob], magnitudes: Sequence[Blob], bound: int) -> list[Blob]:
    if not magnitudes:
        return tops
    fits = reduce(ops.maximum, magnitudes) < bound
    return [_nan_unless(fits, y) for y in tops]


def _nan_unless(fits: Blob, y: Blob) -> Blob:
    fits = ops.reshape(fits, (*fits.shape, *[1] * (y.ndim - fits.ndim)))
    return ops.where(fits, y, LEAST_INTEGER if y.dtype == "int32" else np.nan)
