"""ONNX's values that are known at wiring, such as shapes. They are NumPy arrays: of objects, if they hold `Size`s."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from minidl.errors import ShapeError
from minidl.graph import ordered, primitives
from minidl.graph.sizes import Size, VariableSizeError, capacity
from minidl.interop.imported.context import CONTEXT
from minidl.interop.imported.structure import sliced
from minidl.interop.imported.tensor import BATCH, Tensor, Unsupported, divided, has_batch, tensor

MOST_FOLDED = 2**20  # values. A larger result is left to the graph, where it takes no memory yet.
_MOST_SIZES = 256


def fixed(value: Any) -> np.ndarray:
    """A number, a `Size`, or a list or an array of such."""
    if isinstance(value, Size):
        return fixed([value]).reshape(())
    if isinstance(value, list | tuple):
        value = np.fromiter(value, object, len(value))
    if (array := np.asarray(value)).dtype != object:
        return array
    if not (sizes := [each for each in array.flat if isinstance(each, Size)]):
        return np.array(array.tolist(), None if array.size else np.int64)
    if array.size > _MOST_SIZES or any(len(each.terms) > _MOST_SIZES or abs(each.capacity) > 2**96 for each in sizes):
        raise Unsupported("it does more arithmetic on sizes than any shape needs.")
    return array


def known(value: Any, what: str) -> np.ndarray:
    if not isinstance(value, Tensor):
        return fixed(value)
    if any(isinstance(each.primitive, primitives.Length) for each in ordered([value.blob])):
        raise VariableSizeError(f"its {what} would differ from row to row.")
    raise Unsupported(f"its {what} must not depend on the data or the weights.")


def listed(value: Any, what: str, default: Sequence[Any] = ()) -> list[Any]:
    """An input or an attribute with a number for each axis."""
    if value is not None and (array := known(value, what)).size > _MOST_SIZES:
        raise ShapeError(f"it has {array.size:,} values for its {what}.")
    return list(default) if value is None else array.ravel().tolist()


def scalar(value: Any, what: str) -> Any:
    return known(value, what).item()


def folding(on_arrays: Callable[..., Any], on_tensors: Callable[..., Any]) -> Callable[..., Any]:
    """An element-wise function. It is computed at once if its operands are known, and their sizes decide it."""

    def function(*operands: Any) -> Any:
        if all(isinstance(x, np.ndarray) for x in operands):
            on_objects = any(x.dtype == object for x in operands)
            if np.broadcast(*operands).size <= (_MOST_SIZES if on_objects else MOST_FOLDED):
                with suppress(VariableSizeError), np.errstate(all="ignore"):
                    return fixed((np.frompyfunc(on_arrays, len(operands), 1) if on_objects else on_arrays)(*operands))
        return on_tensors(*beside_rows(operands))

    return function


def beside_rows(operands: Sequence[Any]) -> list[Tensor]:
    """Operands that broadcast. If the file spells out its batch, one that repeats for each row is cut to one row."""
    tensors, batch = list(map(tensor, operands)), CONTEXT.get().batch
    lead = next((x for x in tensors if x.rows_axis is not None), None)
    if not batch or lead is None or lead.rows_axis is None:
        return tensors
    axis = lead.rows_axis - lead.ndim
    count = divided(lead.shape[axis], BATCH) * batch
    return [once(x, axis) if x.ndim >= -axis and x.shape[axis] == count else x for x in tensors]


def once(x: Tensor, axis: int) -> Tensor:
    """The first position along `axis` if all are known to be alike, and otherwise `x`."""
    source, at = x.blob.primitive, x.axes[axis]
    if isinstance(source, primitives.Table):
        alike = (source.values == source.values.max(at, keepdims=True)).all()
    else:
        alike = isinstance(source, primitives.Rearrange) and all(source.axes[each] is None for each in at)
    return sliced(x, axis, 0, 1) if alike and not has_batch(x.shape[axis]) else x


def is_small(shape: Sequence[Any]) -> bool:
    """Whether an array of this shape can be made at once."""
    if min(map(capacity, shape), default=0) < 0:
        raise ShapeError(f"it asks for the shape {tuple(shape)}.")
    return not any(isinstance(size, Size) for size in shape) and prod(shape) <= MOST_FOLDED
