"""NumPy's basic indexing, as views."""

from numbers import Integral
from typing import Any

from minidl.errors import ShapeError
from minidl.graph.primitives import Rearrange, Slice, View
from minidl.graph.shapes import ROWS, Shape, ceil_div, describe
from minidl.graph.sizes import Size, VariableSizeError, capacity, greater, lesser


def spelled_out(key: Any, shape: Shape) -> list[Any]:
    """One entry for each axis, and each None, in place of `...` and of the axes left out."""
    entries = list(key) if isinstance(key, tuple) else [key]
    ellipses = [at for at, entry in enumerate(entries) if entry is Ellipsis]
    missing = len(shape) - sum(entry is not None and entry is not Ellipsis for entry in entries)
    if missing < 0 or len(ellipses) > 1:
        raise ShapeError(f"a blob of shape {describe(shape)} takes at most {len(shape)} indices and one `...`.")
    at = ellipses[0] if ellipses else len(entries)
    return [*entries[:at], *[slice(None)] * missing, *entries[at + 1 :]]


def is_basic(entry: Any) -> bool:
    return entry is None or isinstance(entry, slice) or (isinstance(entry, Integral) and not isinstance(entry, bool))


def views(entries: list[Any], shape: Shape) -> list[View]:
    """What takes a blob of `shape` to the part that these basic entries pick."""
    if ROWS in shape and entries[0] != slice(None):
        raise ShapeError(f"rows stay whole and first, so index {describe(shape)} as x[:, …] or x[..., …].")
    picks: list[tuple[int, int, int]] = []  # count, start, step
    axes: list[int | None] = []
    cut = [axis for axis, entry in enumerate(each for each in entries if each is not None) if entry != slice(None)]
    for entry in entries:
        if entry is None or isinstance(entry, slice):
            axes.append(None if entry is None else len(picks))
        if entry is not None:
            picks.append(_picked(entry, shape, len(picks)))
    sizes, start, step = (tuple(pick[each] for pick in picks) for each in range(3))
    found: list[View] = [Slice(sizes, start, step)] if sizes != shape or set(start) - {0} else []
    # One position of an axis that varies was taken with all those beyond it, so that a row too short for it has none.
    single = [axis not in axes or (capacity(size) == 1 and axis in cut) for axis, size in enumerate(sizes)]
    if any(is_single and isinstance(size, Size) for is_single, size in zip(single, sizes, strict=True)):
        sizes = tuple(1 if is_single else size for is_single, size in zip(single, sizes, strict=True))
        found.append(Slice(sizes, (0,) * len(sizes), (1,) * len(sizes)))
    if axes != list(range(len(shape))):
        found.append(Rearrange(tuple(1 if axis is None else sizes[axis] for axis in axes), tuple(axes)))
    return found


def _picked(entry: Any, shape: Shape, axis: int) -> tuple[int, int, int]:
    if shape[axis] == ROWS:
        return ROWS, 0, 1
    if isinstance(shape[axis], Size):
        return _picked_from_varying(entry, shape[axis])
    try:
        picked = range(shape[axis])[entry]
    except (IndexError, TypeError, ValueError):
        picked = range(0)
    if isinstance(picked, int):
        return 1, picked, 1
    if not picked:
        raise ShapeError(f"the index {entry} picks nothing from axis {axis} of {describe(shape)}.")
    return len(picked), picked.start, picked.step if len(picked) > 1 else 1


def _picked_from_varying(entry: Any, size: Any) -> tuple[int, int, int]:
    """Ends are clipped as NumPy clips them, except where that would leave nothing."""

    def counted(end: Any) -> Any:
        return size + end if end < 0 else end

    if not isinstance(entry, slice):
        return (size - entry, entry, 1) if entry >= 0 else (size + entry + 1, size + entry, -1)
    if (step := 1 if entry.step is None else entry.step) > 0:
        start = 0 if entry.start is None else greater(counted(entry.start), 0)
        stop = size if entry.stop is None else lesser(counted(entry.stop), size)
    else:
        start = size - 1 if entry.start is None else lesser(counted(entry.start), size - 1)
        stop = -1 if entry.stop is None else greater(counted(entry.stop), -1)
    count = ceil_div((stop - start) * (1 if step > 0 else -1), abs(step))
    if isinstance(count, Size) and count.capacity < 1:
        raise VariableSizeError(f"the index {entry} picks nothing from the longest row.")
    return count, start, step
