"""Indexing by a model's own indices. Where PyTorch would raise for one that is out of range, a float becomes NaN."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.interop.imported import structure
from minidl.interop.imported.arithmetic import along, where
from minidl.interop.imported.tensor import Tensor, each, tensor


def index(x: Any, indices: Sequence[Tensor], axis: int) -> Tensor:
    """As NumPy indexes with arrays, on neighbouring axes from `axis` on."""
    x, flat = tensor(x), indices[0]
    sizes = x.shape[(axis := x.axis(axis)) : axis + len(indices)]
    for at, size in zip(indices[1:], sizes[1:], strict=True):
        flat = flat * size + where(each(lambda at: at < 0, at), at + size, at)
    y = structure.take(structure.flatten(x, axis, axis + len(indices) - 1), flat, axis)
    for at, size in zip(indices, sizes, strict=True):
        y = marked(y, at, size, axis + flat.ndim - 1)
    return y


def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return marked(structure.gather(x, indices, axis), indices, x.shape[axis], -1)


def marked(y: Tensor, indices: Tensor, size: Any, last: int) -> Tensor:
    """With NaN where `indices`, whose axes end at axis `last` of `y`, lie outside an axis of that size."""
    if y.kind != "float":
        return y
    inside = each(lambda at, size: (at >= -size) * (at < size), indices, size)
    return where(along(inside, last, y) if indices.ndim else inside, y, np.nan)
