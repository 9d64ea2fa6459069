"""PyTorch's operations that move values, or make new ones."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NoReturn

import numpy as np

from minidl.errors import ShapeError
from minidl.graph import ops, sizes
from minidl.graph.shapes import ceil_div
from minidl.interop.imported import arithmetic, lookups, networks, structure
from minidl.interop.imported.arithmetic import along, where
from minidl.interop.imported.aten_arithmetic import Ints, cast, mapped
from minidl.interop.imported.context import CONTEXT
from minidl.interop.imported.structure import concatenate, expand, full, move_axis, select, sliced, stack, unsqueeze
from minidl.interop.imported.tensor import BATCH, Tensor, Unsupported, each


def require(size: Any, least: float, most: float, why: str) -> None:
    """PyTorch traced one path through the model's code, and only sizes that take the same path are right."""
    if isinstance(size, sizes.Size):
        CONTEXT.get().scope.require_size(size, why, least, most)
    elif not least <= size <= most:
        raise ShapeError(f"{why}. Import the model with an example of this size.")


class RowNumbers:
    """`arange(len(x))`, which can only be the first index in `x[rows, …]`."""

    def __getattr__(self, name: str) -> NoReturn:
        raise Unsupported("it computes with the numbers of rows, so a row's result would depend on its batch.")


def arange(start: Any, stop: Any, step: Any = 1, *, dtype: str | None = None) -> Any:
    if (start, stop, step) == (0, BATCH, 1):
        return RowNumbers()
    count = ceil_div(stop - start, step) if isinstance(step, int) else math.ceil((stop - start) / step)
    return cast(structure.arange(count) * step + start, dtype)


def index(x: Tensor, indices: Sequence[Any]) -> Tensor:
    axes = [axis for axis, each in enumerate(indices) if each is not None]
    if isinstance(indices[0], RowNumbers) and len(indices) == 2 and indices[1].shape == x.shape[:1] == (BATCH,):
        return select(lookups.gather(x, expand(along(indices[1], 0, x), (BATCH, 1, *x.shape[2:])), 1), 1, 0)
    if any(indices[axis].kind != "int" for axis in axes) or axes != list(range(axes[0], axes[-1] + 1)):
        raise Unsupported("its indices must be integers, on neighbouring axes.")
    return lookups.index(x, [indices[axis] for axis in axes], axes[0])


def index_put(x: Tensor, indices: Sequence[Any], value: Tensor, accumulate: bool) -> Tensor:
    *before, mask = indices
    if accumulate or any(before) or mask.kind != "bool" or value.ndim:
        raise Unsupported("only `x[mask] = number` is supported.")
    return where(along(mask, len(before) + mask.ndim - 1, x), value, x)


def slice_scatter(x: Tensor, value: Tensor, axis: int, start: Any, stop: Any, step: int) -> Tensor:
    value, size = expand(value, sliced(x, axis, start, stop, step).shape), x.shape[axis]
    if value.shape[axis] == size:
        return value
    start = 0 if start is None else sizes.greater(size + start, 0) if sizes.capacity(start) < 0 else start

    def placed(y: Tensor) -> Tensor:
        axis_ = y.axis(axis - x.ndim if axis >= 0 else axis)
        y = structure.flatten(structure.pad(unsqueeze(y, axis_ + 1), axis_ + 1, 0, step - 1), axis_, axis_ + 1)
        return structure.pad(y, axis_, start, size - start - y.shape[axis_])

    return where(placed(along(full([value.shape[axis]], 1.0), axis, x)), placed(value), x)


def select_scatter(x: Tensor, value: Tensor, axis: int, at: Any) -> Tensor:
    return slice_scatter(x, unsqueeze(value, axis), axis, at, None if at == -1 else at + 1, 1)


def split(x: Tensor, size: Any, axis: int) -> list[Tensor]:
    if not isinstance(size, list):
        whole, rest = x.shape[axis] // size, x.shape[axis] % size
        size = [size] * whole + [rest] * (rest != 0)
    return structure.split(x, axis, size)


def chunk(x: Tensor, count: int, axis: int) -> list[Tensor]:
    x.within_rows([axis])
    return split(x, ceil_div(x.shape[axis], count), axis)


def transpose(x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return x.transposed(order)


def squeeze(x: Tensor, axes: Any = None) -> Tensor:
    """The rows stay, even if there is only one."""
    listed = range(x.ndim) if axes is None else np.atleast_1d(axes).tolist()
    for size in (x.shape[axis] for axis in listed if x.axis(axis) != x.rows_axis and x.shape[axis] != 1):
        require(size, 2, math.inf, "a size of 1 would be squeezed away")
    return structure.squeeze(x, [axis for axis in listed if x.shape[axis] == 1])


def unflatten(x: Tensor, axis: int, shape: Sequence[Any]) -> Tensor:
    return structure.reshape(x, [*x.shape[: x.axis(axis)], *shape, *x.shape[x.axis(axis) + 1 :]])


def repeat(x: Tensor, times: Sequence[Any]) -> Tensor:
    x = x.with_rank(len(times))
    for axis, count in enumerate(times, start=x.ndim - len(times)):
        x = x if count == 1 else structure.repeat(x, axis, count)
    return x


def roll(x: Tensor, shifts: Ints, axes: Ints) -> Tensor:
    if not axes:
        return roll(x.reshaped([prod(x.shape)]), shifts, [0]).reshaped(x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        if shift := shift % int(x.shape[axis]):
            x = concatenate([sliced(x, axis, -shift), sliced(x, axis, 0, -shift)], axis)
    return x


def unfold(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    starts = structure.arange((x.shape[axis] - size) // step + 1) * step
    return move_axis(structure.take(x, unsqueeze(starts, 1) + np.arange(size), axis), x.axis(axis) + 1, -1)


def pad(x: Tensor, widths: Sequence[Any], mode: str, value: float | None) -> Tensor:
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    for number in range(len(widths) // 2):
        x = structure.pad(x, x.ndim - 1 - number, widths[2 * number], widths[2 * number + 1], mode, value or 0.0)
    return x


def filled(shape: Sequence[Any], value: Any, dtype: str | None = None) -> Tensor:
    return expand(cast(value, dtype), shape)


def with_fill(name: str, value: float) -> dict[str, Callable[..., Tensor]]:
    return {
        name: lambda shape, *, dtype=None: filled(shape, value, dtype),
        f"{name}_like": lambda x, *, dtype=None: filled(x.shape, value, dtype or x.kind),
        f"new_{name}": lambda x, shape, *, dtype=None: filled(shape, value, dtype or x.kind),
    }


def bernoulli(x: Tensor, chance: Any = None) -> Tensor:
    return each(operator.lt, networks.random(x), x if chance is None else chance)


def same(x: Any) -> Any:
    return x


OPERATIONS: dict[str, Callable[..., Any]] = {
    # Shapes
    "sym_size": lambda x, axis: x.shape[axis],
    "sym_numel": lambda x: prod(x.shape),
    **dict.fromkeys(["alias", "clone", "contiguous", "lift_fresh_copy"], same),
    "detach": mapped(ops.stop_gradient),
    "copy": lambda x, value: filled(x.shape, value, x.kind),
    **dict.fromkeys(["view.default", "reshape", "_unsafe_view"], structure.reshape),
    **dict.fromkeys(["view_as", "reshape_as"], lambda x, like: structure.reshape(x, like.shape)),
    "flatten": structure.flatten,
    "unflatten": unflatten,
    "squeeze": squeeze,
    "unsqueeze": unsqueeze,
    "permute": Tensor.transposed,
    **dict.fromkeys(["transpose", "swapaxes", "swapdims"], transpose),
    **dict.fromkeys(["t", "numpy_T", "matrix_H"], lambda x: x.transposed(range(x.ndim)[::-1])),
    "mT": lambda x: transpose(x, -2, -1),
    **dict.fromkeys(["movedim.int", "moveaxis.int"], move_axis),
    **dict.fromkeys(["expand", "broadcast_to"], lambda x, shape: expand(x, [1 if n == -1 else n for n in shape])),
    "expand_as": lambda x, like: expand(x, like.shape),
    **dict.fromkeys(["repeat", "tile"], repeat),
    "repeat_interleave.self_int": lambda x, times, axis, *, output_size=None: structure.repeat(x, axis, times, True),
    "slice": sliced,
    "narrow.default": lambda x, axis, start, count: sliced(x, axis, start, None if start == -count else start + count),
    "select": select,
    "slice_scatter": slice_scatter,
    "select_scatter": select_scatter,
    **dict.fromkeys(["split", "split_with_sizes"], split),
    **dict.fromkeys(["chunk", "unsafe_chunk"], chunk),
    "unbind": lambda x, axis: [select(x, axis, at) for at in range(x.shape[axis])],
    **dict.fromkeys(["cat", "concat", "concatenate"], concatenate),
    "stack": stack,
    "flip": structure.flip,
    "roll": roll,
    "unfold": unfold,
    "triu": partial(arithmetic.triangle, upper=True),
    "tril": partial(arithmetic.triangle, upper=False),
    "index": index,
    "index_put": index_put,
    "index_select": lambda x, axis, indices: lookups.index(x, [indices.with_rank(1)], axis),
    "gather": lambda x, axis, indices, *, sparse_grad=False: lookups.gather(x, indices, axis),
    "one_hot": lookups.one_hot,
    "pad": pad,
    "constant_pad_nd": lambda x, widths, value: pad(x, widths, "constant", value),
    "pixel_shuffle": structure.depth_to_space,
    "pixel_unshuffle": structure.space_to_depth,
    "channel_shuffle": lambda x, groups: transpose(unflatten(x, 1, [groups, -1]), 1, 2).reshaped(x.shape),
    # New values
    **with_fill("zeros", 0.0),
    **with_fill("ones", 1.0),
    **with_fill("empty", 0.0),
    "full": filled,
    "full_like": lambda x, value, *, dtype=None: filled(x.shape, value, dtype or x.kind),
    "new_full": lambda x, shape, value, *, dtype=None: filled(shape, value, dtype or x.kind),
    "fill": lambda x, value: filled(x.shape, value, x.kind),
    "zero": lambda x: filled(x.shape, 0, x.kind),
    "scalar_tensor": lambda value, *, dtype=None: cast(value, dtype or "float"),
    "arange.default": lambda stop, *, dtype=None: arange(0, stop, dtype=dtype),
    "arange": arange,
    "rand": lambda shape, *, dtype=None: networks.random(filled(shape, 0.0, dtype)),
    "randn": lambda shape, *, dtype=None: networks.random(filled(shape, 0.0, dtype), normal=True),
    "rand_like": lambda x, *, dtype=None: networks.random(cast(x, dtype)),
    "randn_like": lambda x, *, dtype=None: networks.random(cast(x, dtype), normal=True),
    "uniform": lambda x, low, high: networks.random(x) * (high - low) + low,
    "normal.default": lambda x, mean, std: networks.random(x, normal=True) * std + mean,
    "bernoulli": bernoulli,
}
