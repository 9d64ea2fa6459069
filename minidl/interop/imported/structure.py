"""Operations that move values without arithmetic. Shapes may hold `BATCH` and other `Size`s."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from minidl.errors import ShapeError
from minidl.graph import ROWS, ops
from minidl.graph.blob import promoted
from minidl.graph.sizes import Size, capacity
from minidl.interop.imported.context import CONTEXT
from minidl.interop.imported.tensor import (
    BATCH,
    Kind,
    Tensor,
    Unsupported,
    aligned,
    divided,
    factored,
    has_batch,
    spelled,
    tensor,
)
from minidl.layers.spatial import padded


def reshape(x: Any, shape: Sequence[Any]) -> Tensor:
    """One size may be -1. Where the model spells out its batch, the rows go where that many would lie."""
    x, shape, batch = tensor(x), list(shape), CONTEXT.get().batch
    total, spelled_out = prod(x.shape), bool(batch) and x.rows_axis is not None and not any(map(has_batch, shape))
    total = divided(total, BATCH) * batch if spelled_out else total
    if -1 in shape:
        known = -prod(shape)
        if (rest := divided(total, known)) is None and (isinstance(known, Size) or not isinstance(total, Size)):
            raise ShapeError(f"{spelled(x.shape)} cannot be reshaped to {spelled(tuple(shape))}.")
        shape[shape.index(-1)] = total // known if rest is None else rest
    if spelled_out:
        factors = [size for axis in range(x.ndim) for size in x.factors(axis)]
        before = capacity(prod(factors[: factors.index(BATCH)]))
        at = next((axis for axis in range(len(shape)) if capacity(prod(shape[: axis + 1])) > before), None)
        if at is not None and (per_row := divided(shape[at], batch)) is not None:
            shape[at] = per_row * BATCH
    return x.reshaped(shape)


def flatten(x: Tensor, first: int, last: int) -> Tensor:
    first, last = (x := x.with_rank(1)).axis(first), x.axis(last) + 1
    return x.reshaped([*x.shape[:first], prod(x.shape[first:last]), *x.shape[last:]])


def unsqueeze(x: Tensor, axis: int) -> Tensor:
    axis = x.with_rank(x.ndim + 1).axis(axis)
    return Tensor(x.blob, [*x.axes[:axis], (), *x.axes[axis:]], x.kind)


def squeeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.reshaped([size for axis, size in enumerate(x.shape) if axis not in map(x.axis, axes)])


def move_axis(x: Tensor, source: int, target: int) -> Tensor:
    order = list(range(x.ndim))
    order.insert(x.axis(target), order.pop(x.axis(source)))
    return x.transposed(order)


def depth_to_space(x: Any, block: int, channels_first: bool = True) -> Tensor:
    """The channels' index has the block's two axes last, or else first."""
    *batch, channels, height, width = x.shape
    kept = channels // block**2
    y = tensor(x).reshaped([*batch, *([kept, block, block] if channels_first else [block, block, kept]), height, width])
    order = [-5, -2, -4, -1, -3] if channels_first else [-3, -2, -5, -1, -4]
    return y.transposed([*range(len(batch)), *order]).reshaped([*batch, kept, height * block, width * block])


def space_to_depth(x: Any, block: int, channels_first: bool = True) -> Tensor:
    *batch, channels, height, width = x.shape
    y = tensor(x).reshaped([*batch, channels, height // block, block, width // block, block])
    y = y.transposed([*range(len(batch)), *([-5, -3, -1] if channels_first else [-3, -1, -5]), -4, -2])
    return y.reshaped([*batch, channels * block**2, height // block, width // block])


def full(shape: Sequence[Any], value: Any, kind: Kind | None = None) -> Tensor:
    x = tensor(value if kind is None else {"float": float, "int": int, "bool": bool}[kind](value))
    return expand(x, shape)


def expand(x: Any, shape: Sequence[Any]) -> Tensor:
    """As NumPy broadcasts: a 1 in `shape` keeps that axis as it is."""
    x = tensor(x).with_rank(len(shape))
    for axis, size in enumerate(shape, start=x.ndim - len(shape)):
        if size in (1, x.shape[axis]):
            continue
        if x.shape[axis] != 1 or (has_batch(size) and (x.rows_axis is not None or divided(size, BATCH) is None)):
            raise ShapeError(f"{spelled(x.shape)} cannot be broadcast to {spelled(tuple(shape))}.")
        x, at = (x.with_rows() if isinstance(size, Size) else x).single(axis)
        count = divided(size, BATCH) if has_batch(size) else size
        blob = ops.broadcast(x.blob, (*x.blob.shape[:at], count, *x.blob.shape[at + 1 :]))
        x = Tensor(blob, [*x.axes[:axis], (0, at) if has_batch(size) else (at,), *x.axes[axis + 1 :]], x.kind)
    return x


def repeat(x: Tensor, axis: int, times: Any, each_value: bool = False) -> Tensor:
    """The whole axis `times` over, or else each value."""
    axis = x.axis(axis)
    y = unsqueeze(x, axis + each_value)
    return flatten(expand(y, [times if n == axis + each_value else 1 for n in range(y.ndim)]), axis, axis + 1)


def arange(count: Any) -> Tensor:
    """0, 1, 2, … as integers."""
    if not isinstance(count, Size):
        return tensor(np.arange(count))
    tensor(count)  # refuses the number of rows
    shape: Any = (ROWS, count)
    return Tensor(ops.to_int(ops.positions(ops.full(shape, 0), 1)), [(1,)])


def sliced(x: Tensor, axis: int, start: Any = None, stop: Any = None, step: int = 1) -> Tensor:
    """As Python slices."""
    size = x.shape[x.axis(axis)]
    if step > 0:
        stop = None if stop == size or (not isinstance(stop, Size | None) and stop >= 2**31 - 1) else stop
    if start in (None, 0) and stop is None and step == 1:
        return x
    if not isinstance(start, Size) and not isinstance(stop, Size):
        x, at = x.single(axis)
        return x.like(x.blob[(slice(None),) * at + (slice(start, stop, step),)])
    if step != 1 or has_batch(start) or has_batch(stop):
        raise Unsupported("a slice whose ends differ from row to row needs a step of 1, and cannot count rows.")
    start, stop = 0 if start is None else start, size if stop is None else stop
    start, stop = (end + size if capacity(end) < 0 else end for end in (start, stop))
    if capacity(start) < 0 or capacity(stop) > capacity(size):
        raise ShapeError(f"it takes up to {capacity(stop)} positions from axis {axis} of {spelled(x.shape)}.")
    why = f"it is longer than the model's {size} positions"
    CONTEXT.get().scope.require_size(size - stop, why, least=0)
    return _cropped(x.with_rows(), axis, start, stop - start)


def _cropped(x: Tensor, axis: int, start: Any, count: Any) -> Tensor:
    x, at = x.single(axis)
    shape = (*x.blob.shape[:at], count, *x.blob.shape[at + 1 :])
    return x.like(ops.crop(x.blob, [start if each == at else 0 for each in range(len(shape))], shape))


def select(x: Tensor, axis: int, index: Any) -> Tensor:
    """One position along `axis`, which is dropped."""
    if isinstance(index, Size):
        return squeeze(sliced(x, axis, index, index + 1), [axis])
    x, at = x.single(axis)
    axes = [[each - (each > at) for each in group] for group in x.axes if group != (at,)]
    return Tensor(x.blob[(slice(None),) * at + (int(index),)], axes, x.kind)


def split(x: Tensor, axis: int, counts: Sequence[Any]) -> list[Tensor]:
    return [sliced(x, axis, sum(counts[:n]), sum(counts[: n + 1])) for n in range(len(counts))]


def flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.like(ops.flip(x.blob, x.within_rows(axes)))


def concatenate(operands: Sequence[Any], axis: int) -> Tensor:
    tensors = [tensor(x) for x in operands if 0 not in getattr(x, "shape", ())]
    rank, axis = tensors[0].ndim, tensors[0].axis(axis)
    if any(x.ndim != rank or x.shape[axis] == 0 for x in tensors):
        raise ShapeError(f"{' and '.join(spelled(x.shape) for x in tensors)} cannot be joined.")
    rows = any(x.has_rows for x in tensors)
    tensors = [(x.with_rows() if rows else x).single(axis)[0] for x in tensors]
    lead = max(range(len(tensors)), key=lambda n: capacity(tensors[n].shape[axis]))
    order = [lead, *(n for n in range(len(tensors)) if n != lead)]
    found = factored([tensors[n] for n in order], [[(n,) if a == axis else a for a in range(rank)] for n in order])
    keys = [key for key in found.keys[0] if key is not None]
    labels = [(lead,) if each == axis else each for each in range(rank)]
    keys += [key for label in labels for key in found.parts[label] if key not in keys]
    at, blobs = keys.index(found.parts[(lead,)][0]), {}
    for n, blob, own in zip(order, found.blobs, found.keys, strict=True):
        wanted = [*keys[:at], *found.parts[(n,)], *keys[at + 1 :]]
        blobs[n] = ops.rearrange(blob, [own.index(key) if key in own else None for key in wanted])
    joined = ops.concatenate(promoted(*(blobs[n] for n in sorted(blobs))), at)
    return found.result(joined, keys, labels, "bool" if all(x.kind == "bool" for x in tensors) else None)


def stack(operands: Sequence[Any], axis: int) -> Tensor:
    return concatenate([unsqueeze(tensor(x), axis) for x in operands], axis)


def take(x: Any, index: Any, axis: int) -> Tensor:
    """As `numpy.take`. An index that is computed gives 0 where it is out of range."""
    x, axis = tensor(x), tensor(x).axis(axis)
    if not isinstance(index, Tensor) and np.ndim(index) == 0:
        return select(x, axis, index)
    known, index = isinstance(index, np.ndarray) and index.dtype != object and index, tensor(index)
    x, at = x.single(axis)
    if not index.has_rows:
        blob = x.blob[(slice(None),) * at + (index.blob if known is False else known,)]
        axes = [[each + (index.blob.ndim - 1) * (each > at) for each in group] for group in x.axes]
        return Tensor(
            blob, [*axes[:axis], *([at + n for n in group] for group in index.axes), *axes[axis + 1 :]], x.kind
        )
    if not x.has_rows:
        # What is looked up becomes the blob's channels.
        blob, rank = move_axis(x, axis, 0).plain()[index.blob], index.blob.ndim
        blob = ops.rearrange(blob, [0, *range(rank, blob.ndim), *range(1, rank)])
        own, theirs = [[n] for n in range(1, x.ndim)], [[n and n + x.ndim - 1 for n in group] for group in index.axes]
        return Tensor(blob, [*own[:axis], *theirs, *own[axis:]], x.kind)
    spread = x.reshaped([*x.shape[:axis], *[1] * index.ndim, *x.shape[axis:]])
    return _picked(spread, index.reshaped([*index.shape, *[1] * (x.ndim - axis)]), axis + index.ndim)


def gather(x: Any, index: Any, axis: int) -> Tensor:
    """As PyTorch's `gather`: the result has the shape of `index`."""
    x, index, axis = tensor(x), tensor(index), tensor(x).axis(axis)
    for other, size in enumerate(index.shape):
        x = x if other == axis else sliced(x, other, 0, size)
    return _picked(unsqueeze(x, axis + 1), unsqueeze(index, axis), axis)


def _picked(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """Along `axis`, where `index` has size 1, and which is dropped. The other axes broadcast."""
    size = x.shape[axis]
    x, index = aligned(x.single(axis)[0], index)
    (at,) = x.axes[axis]
    blob = ops.gather(x.blob, ops.where(index.blob < 0, index.blob + size, index.blob), at)
    return squeeze(x.like(blob), [axis])


def pad(x: Tensor, axis: int, before: Any, after: Any, mode: str = "constant", value: float = 0.0) -> Tensor:
    """`mode` is `"constant"`, `"edge"`, `"reflect"` or `"wrap"`, as in `numpy.pad`. A negative width cuts."""
    if before == 0 and after == 0:
        return x
    size = x.shape[axis]
    if mode == "constant":
        x = x.with_rows() if isinstance(before + after, Size) else x
        y = _cropped(x, axis, -before, before + size + after)
        if not value:
            return y
        inside = _cropped(full([size, *[1] * (x.ndim - x.axis(axis) - 1)], 1.0), 0, -before, y.shape[axis])
        y, inside = aligned(y, inside)
        return y.like(ops.where(inside.blob, y.blob, value if x.kind == "float" else int(value)))
    if min(before, after) < 0:
        y = pad(x, axis, max(before, 0), max(after, 0), mode)
        return pad(y, axis, min(before, 0), min(after, 0))
    if mode == "wrap":
        if max(before, after) > capacity(size):
            raise ShapeError(f"axis {axis} of {spelled(x.shape)} is too short to wrap {max(before, after)} values.")
        start, end = [sliced(x, axis, -before)] if before else [], [sliced(x, axis, 0, after)] if after else []
        return concatenate([*start, x, *end], axis)
    if mode not in ("edge", "reflect"):
        raise Unsupported(f"the padding mode {mode!r} is not supported.")
    x, at = x.single(axis)
    return x.like(padded(CONTEXT.get().scope, x.blob, at, before, after, mode))
