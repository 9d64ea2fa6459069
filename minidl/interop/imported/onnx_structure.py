"""ONNX's operators that move values. On known arrays they use NumPy, and so fold a model's shape arithmetic."""

from math import prod
from typing import Any, Literal

import numpy as np

from minidl.errors import ShapeError
from minidl.graph import Blob, ops
from minidl.graph.shapes import ceil_div
from minidl.graph.sizes import Size, capacity, greater, lesser
from minidl.interop.imported import faults, lookups, networks, structure
from minidl.interop.imported.arithmetic import along, cast, triangle, where
from minidl.interop.imported.context import CONTEXT
from minidl.interop.imported.onnx_values import beside_rows, fixed, is_small, known, listed, once, scalar
from minidl.interop.imported.tensor import BATCH, Tensor, Unsupported, aligned, each, has_batch, spelled, tensor


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"a value with {rank} axes has no axis {axis}.")
    return axis % rank


def shape(x: Any, *, start: int = 0, end: int | None = None) -> np.ndarray:
    return fixed(x.shape[start:end])


def reshape(x: Any, shape: Any, *, allowzero: int = 0) -> Any:
    sizes = [x.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(listed(shape, "shape"))]
    if sizes.count(-1) > 1 or min(map(capacity, sizes), default=0) < -1:
        raise ShapeError(f"{spelled(x.shape)} cannot be reshaped to {spelled(tuple(sizes))}.")
    if isinstance(x, Tensor) and 0 in sizes:
        raise Unsupported("it gives an empty array.")
    return structure.reshape(x, sizes) if isinstance(x, Tensor) else x.reshape(sizes)


def _reshaped(x: Any, sizes: Any) -> Any:
    return x.reshaped(sizes) if isinstance(x, Tensor) else x.reshape(sizes)


def flatten(x: Any, *, axis: int) -> Any:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return _reshaped(x, [prod(x.shape[:axis]), prod(x.shape[axis:])])


def squeeze(x: Any, axes: Any = None) -> Any:
    for size in x.shape if axes is None else ():
        if isinstance(size, Size) and not has_batch(size):
            CONTEXT.get().scope.require_size(size, "the model would drop an axis of size 1", least=2)
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = [axis_of(axis, x.ndim) for axis in listed(axes, "axes", ones)]
    return _reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def unsqueeze(x: Any, axes: Any) -> Any:
    axes, sizes = listed(axes, "axes"), list(x.shape)
    for axis in sorted(axis_of(axis, x.ndim + len(axes)) for axis in axes):
        sizes.insert(axis, 1)
    return _reshaped(x, sizes)


def transpose(x: Any, *, perm: Any = None) -> Any:
    perm = listed(perm, "perm", range(x.ndim)[::-1])
    return x.transposed(perm) if isinstance(x, Tensor) else x.transpose(perm)


def concat(*operands: Any, axis: int) -> Any:
    if all(isinstance(x, np.ndarray) for x in operands) and is_small([sum(x.size for x in operands)]):
        return fixed(np.concatenate(operands, axis))
    tensors = beside_rows([x for x in operands if 0 not in x.shape])
    if lead := next((x for x in tensors if x.rows_axis not in (None, x.axis(axis))), None):
        rows = [size if has_batch(size) else 1 for size in lead.shape]
        tensors = [structure.expand(x, rows) for x in tensors]
    return structure.concatenate(tensors, axis)


def split(x: Any, split: Any = None, *, axis: int, num_outputs: int) -> list[Any]:
    size = x.shape[axis_of(axis, x.ndim)]
    if not (counts := listed(split, "split")):
        counts = [ceil_div(size, num_outputs)] * (num_outputs - 1)
        counts.append(size - sum(counts))
    if sum(counts) != size or min(map(capacity, counts)) < 0:
        raise ShapeError(f"axis {axis} of {spelled(x.shape)} cannot be split into {counts}.")
    return [_sliced(x, axis, sum(counts[:n]), sum(counts[: n + 1]), 1) for n in range(len(counts))]


def slice_(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    starts = listed(starts, "starts")
    axes, steps = listed(axes, "axes", range(len(starts))), listed(steps, "steps", [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, listed(ends, "ends"), steps, strict=True):
        x = _sliced(x, axis, start, end, step)
    return x


def _sliced(x: Any, axis: int, start: Any, end: Any, step: int) -> Any:
    size, scope = x.shape[axis := axis_of(axis, x.ndim)], CONTEXT.get().scope

    def clamped(index: Any, low: int, high: Any) -> Any:
        if isinstance(index, Size):  # all rows must count from the same end
            side = {"least": 0} if capacity(index) >= 0 else {"most": -1}
            if not has_batch(index):
                scope.require_size(index, "it is too short for a slice in the model", **side)
        elif abs(index) >= 2**31 - 1 or (has_batch(size) and index == CONTEXT.get().batch):
            return high if index > 0 else low
        return lesser(greater(index + size if capacity(index) < 0 else index, low), high)

    if step > 0:
        start, count = (start := clamped(start, 0, size)), clamped(end, 0, size) - start
    else:
        start, count = (start := clamped(start, 0, size - 1)), start - clamped(end, -1, size - 1)
    if count == size and step == 1:
        return x
    if isinstance(x, np.ndarray) and not isinstance(start, Size) and not isinstance(count, Size):
        return fixed(x.take(range(start, start + (count if step > 0 else -count), step), axis))
    x = tensor(x)
    x.within_rows([axis])
    if capacity(count) <= 0:
        return np.zeros([0] * x.ndim, np.float32)  # only a concatenation has a use for it
    first = start if step > 0 else start - count + 1
    return structure.sliced(structure.pad(x, axis, -first, first + count - size), axis, step=step)


def gather(x: Any, indices: Any, *, axis: int) -> Any:
    size = x.shape[axis := axis_of(axis, x.ndim)]
    if isinstance(indices, Tensor):
        is_table = axis == 0 and not (isinstance(x, Tensor) and x.has_rows)
        return networks.embedding(x, indices) if is_table else lookups.index(x, [indices], axis)
    if indices.dtype != object and isinstance(x, np.ndarray) and is_small([indices.size, x.size // max(size, 1)]):
        return fixed(x.take(indices, axis))
    return structure.take(x, indices if indices.ndim else indices.item(), axis)


def gather_elements(x: Any, indices: Any, *, axis: int) -> Tensor:
    x, indices = beside_rows([x, indices])
    return lookups.gather(x, indices, axis)


def gather_nd(x: Any, indices: Any, *, batch_dims: Literal[0] = 0) -> Tensor:
    return lookups.index(x, [structure.select(tensor(indices), -1, n) for n in range(int(indices.shape[-1]))], 0)


def scatter_elements(
    x: Any, indices: Any, updates: Any, *, axis: int, reduction: Literal["none", "add"] = "none"
) -> Any:
    x, indices, updates = beside_rows([x, indices, updates])
    size = x.shape[axis := x.axis(axis)]
    if any(n != m for at, (n, m) in enumerate(zip(x.shape, indices.shape, strict=True)) if at != axis):
        raise Unsupported(f"its indices {spelled(indices.shape)} do not span the other axes of {spelled(x.shape)}.")
    faults.check_index(indices, -size, size)
    values, indices = aligned(updates.single(axis)[0], indices)
    (at,), index = values.axes[axis], ops.where(indices.blob < 0, indices.blob + size, indices.blob)

    def scattered(blob: Blob) -> Tensor:
        whole = (blob + index).shape
        return Tensor(ops.scatter_add(blob, index, at, (*whole[:at], size, *whole[at + 1 :])), values.axes)

    total = cast(scattered(values.blob), x.kind)
    return x + total if reduction == "add" else where(scattered(ops.full(values.blob.shape, 1)), total, x)


def expand(x: Any, shape: Any) -> Any:
    sizes = listed(shape, "shape")
    if isinstance(x, np.ndarray) and is_small([*sizes, x.size]):
        return fixed(np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(sizes))))
    x = tensor(x).with_rank(len(sizes))
    if (rows := x.rows_axis) is not None and (axis := rows - x.ndim) >= -len(sizes):
        sizes[axis] = BATCH if sizes[axis] == CONTEXT.get().batch else sizes[axis]
    for axis, size in enumerate(sizes, start=x.ndim - len(sizes)):
        x = once(x, axis) if has_batch(size) and CONTEXT.get().batch else x
    return structure.expand(x, sizes)


def constant_of_shape(shape: Any, value: Any = None) -> Any:
    return expand(np.zeros((), np.float32) if value is None else known(value, "value").reshape(()), shape)


def tile(x: Any, repeats: Any) -> Any:
    if len(repeats := listed(repeats, "repeats")) != x.ndim:
        raise ShapeError(f"it has {len(repeats)} repeats for {spelled(x.shape)}.")
    if isinstance(x, np.ndarray) and is_small([*repeats, x.size]):
        return fixed(np.tile(x, repeats))
    for axis, times in enumerate(repeats):
        x = structure.repeat(tensor(x), axis, times)
    return x


def range_(start: Any, limit: Any, delta: Any, *, stash_type: Literal[1, 11] = 1) -> Any:
    first, last, step = (scalar(each, "range") for each in (start, limit, delta))
    count = greater(ceil_div(last - first, step) if step > 0 else ceil_div(first - last, -step), 0)
    if isinstance(count, Size):
        return structure.arange(count) * step + first
    if not is_small([count]):
        raise Unsupported(f"a range of {count:,} values is too long.")
    return (first + np.arange(count) * step).astype(np.float32 if isinstance(step, float) else np.int64)


def pad(
    x: Any,
    pads: Any,
    value: Any = None,
    axes: Any = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"],
) -> Tensor:
    x, pads, axes = tensor(x), listed(pads, "pads"), listed(axes, "axes", range(x.ndim))
    fill = listed(value, "value") or [0]
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if mode != "constant":  # it cuts first
            x, before, after = structure.pad(x, axis, min(before, 0), min(after, 0)), max(before, 0), max(after, 0)
        x = structure.pad(x, x.axis(axis), before, after, mode, *fill)
    return x


def one_hot(indices: Any, depth: Any, values: Any, *, axis: int) -> Tensor:
    indices, depth = structure.unsqueeze(cast(indices, "int"), axis), int(scalar(depth, "depth"))
    places = along(range_(0, depth, 1), axis, indices)
    hit = each(lambda index, place: ops.equal(index, place) + ops.equal(index + depth, place), indices, places)
    return where(hit, *(structure.select(tensor(values), 0, n) for n in (1, 0)))


def _blocks(function: Any) -> Any:
    def moved(x: Any, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
        return function(x, blocksize, channels_first=mode == "CRD")

    return moved


OPERATIONS = {
    "Concat": concat,
    "ConstantOfShape": constant_of_shape,
    "DepthToSpace": _blocks(structure.depth_to_space),
    "Expand": expand,
    "Flatten": flatten,
    "Gather": gather,
    "GatherElements": gather_elements,
    "GatherND": gather_nd,
    "Identity": lambda x: x,
    "OneHot": one_hot,
    "Pad": pad,
    "Range": range_,
    "Reshape": reshape,
    "Scatter": scatter_elements,
    "ScatterElements": scatter_elements,
    "Shape": shape,
    "Size": lambda x: fixed(prod(x.shape)),
    "Slice": slice_,
    "SpaceToDepth": _blocks(structure.space_to_depth),
    "Split": split,
    "Squeeze": squeeze,
    "Tile": tile,
    "Transpose": transpose,
    "Trilu": lambda x, k=None, *, upper: triangle(x, 0 if k is None else k, upper),
    "Unsqueeze": unsqueeze,
}
