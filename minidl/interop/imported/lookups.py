"""Indexing by a model's own indices. Where PyTorch would raise for one that is out of range, its row is marked."""

from collections.abc import Sequence
from typing import Any

from minidl.graph import ops
from minidl.interop.imported import structure
from minidl.interop.imported.arithmetic import where
from minidl.interop.imported.faults import check_index
from minidl.interop.imported.tensor import Tensor, each, tensor


def index(x: Any, indices: Sequence[Tensor], axis: int) -> Tensor:
    """As NumPy indexes with arrays, on neighbouring axes from `axis` on."""
    x, flat = tensor(x), indices[0]
    sizes = x.shape[(axis := x.axis(axis)) : axis + len(indices)]
    for at, size in zip(indices, sizes, strict=True):
        check_index(at, -size, size)
    for at, size in zip(indices[1:], sizes[1:], strict=True):
        flat = flat * size + where(each(lambda at: at < 0, at), at + size, at)
    return structure.take(structure.flatten(x, axis, axis + len(indices) - 1), flat, axis)


def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    check_index(indices, -x.shape[axis], x.shape[axis])
    return structure.gather(x, indices, axis)


def one_hot(x: Tensor, count: int) -> Tensor:
    check_index(x, 0, count)
    return each(ops.equal, structure.unsqueeze(x, -1), structure.arange(count))
