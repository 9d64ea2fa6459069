"""Turns sizes that differ from row to row into capacities, so that padding never changes a result.

It runs after differentiation. The padding may hold anything, NaN included. Each primitive that would mix it into real
values reads its input through a mask instead.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass, replace
from functools import cache, reduce
from typing import Any

import numpy as np

from minidl.graph import primitives as p
from minidl.graph.blob import Blob, apply, as_blob, made_by, ordered
from minidl.graph.scans import current
from minidl.graph.shapes import ROWS, Shape, capacities, describe
from minidl.graph.sizes import Condition, Extent, Size, Symbol, VariableSizeError, capacity, greater, sizes_in
from minidl.graph.step import Step


def symbols(blobs: Iterable[Blob]) -> set[Symbol]:
    """A program needs an int32 feed of shape `(rows,)` for each, beside those of `Step.feeds`."""
    found = ((*blob.shape, getattr(blob.primitive, "size", 1), *getattr(blob.primitive, "start", ())) for blob in blobs)
    return {symbol for sizes in found for _, size in sizes_in(sizes) for symbol in size.symbols}


def conditions(results: Iterable[Blob]) -> list[Condition]:
    """What a row's sizes must meet for these forward blobs to exist. Raises if they cannot honour sizes at all."""
    found: dict[tuple[Size, float, float], Condition] = {}
    for blob in ordered(results):
        if why := _why_not(blob):
            raise VariableSizeError(f"The layer {blob.origin.layer!r} {why}, and their sizes differ.")
        for size, least, most, why in _needs(blob):
            if isinstance(size, Size) and not least <= size.bounds[0] <= size.bounds[1] <= most:
                found.setdefault((size, least, most), Condition(size, least, most, blob.origin.layer, why))
    return list(found.values())


def _why_not(blob: Blob) -> str | None:
    if blob.has_rows or isinstance(blob.primitive, p.Recurrence):
        return None
    if symbols([blob]):
        return f"makes one {describe(blob.shape)} for all rows"
    for_all_rows = isinstance(blob.primitive, p.Carry) or any(x.has_rows for x in blob.inputs)
    if for_all_rows and blob.scan and isinstance(blob.scan.length, Size):
        return "carries or sums a value for all rows in a scan"
    return None


def _needs(blob: Blob) -> Iterator[tuple[Any, float, float, str]]:
    for _, size in sizes_in(blob.shape):
        yield size, 1, math.inf, "it is too short"
        yield size, -math.inf, size.capacity, "it needs more room than the longest row"
    if isinstance(blob.primitive, p.Reshape):
        before, after = blob.inputs[0].shape, blob.shape
        for old, new in _paired_sizes(before, after) or [(math.prod(before), math.prod(after))]:
            yield old - new, 0, 0, "two blobs that must match would differ in size"


def _paired_sizes(before: Shape, after: Shape) -> list[tuple[Any, Any]] | None:
    """The sizes before and after a reshape, if it neither merges nor splits any axis that varies."""
    old, new = (
        {(math.prod(capacities(shape[:axis])), size.capacity): size for axis, size in sizes_in(shape)}
        for shape in (before, after)
    )
    return [(old[place], new[place]) for place in old] if old.keys() == new.keys() else None


def padded(step: Step) -> Step:
    """The optimized step with an `Extent` for each `Size`. Its outputs' padding holds anything."""
    blobs = step.blobs()
    if not symbols(blobs):
        return step
    padding = _Padding()
    for blob in blobs:
        with made_by(blob.origin):
            padding.new[blob] = padding.lowered(blob)
    return Step(*({name: padding.new[blob] for name, blob in each.items()} for each in (step.outputs, step.updates)))


class _Padding:
    def __init__(self) -> None:
        self.new: dict[Blob, Blob] = {}
        for name in ("_feed", "_length", "_scan", "_inside", "_masked"):  # each is made once
            setattr(self, name, cache(getattr(self, name)))

    def lowered(self, blob: Blob) -> Blob:
        inputs = [self.new[x] for x in blob.inputs]
        match blob.primitive, blob.inputs:
            case p.Length(_, size), _:
                return self._length(size)
            case p.Iota(shape, axis), _:
                return self._view(_positions(shape, axis), shape)
            case p.Slice() as view, (x,):
                return self._sliced(x, view)
            case p.Reshape(shape), (x,) if _paired_sizes(x.shape, shape) is None:
                return self._reshaped(x, shape)
            case p.Recurrence(scan), _ if isinstance(scan.length, Size):
                # Past its end a row keeps its carries, so a backward scan starts at the row's own end.
                active, count = current(self._inside((ROWS, scan.length)), self._scan(scan)), len(inputs) // 2
                inputs[count:] = (
                    apply("where", _per_row(active, carry.ndim), following, carry)
                    for carry, following in zip(inputs[:count], inputs[count:], strict=True)
                )
            case p.Reduce(mode, axes), (x,) if any(axis in axes or 0 in axes for axis, _ in sizes_in(x.shape)):
                inputs[0] = self._masked(x, 0 if mode == "sum" else -math.inf)
            case (p.Pool("max"), (x,)) | (p.Argmax(), (x, _)):
                inputs[0] = self._masked(x, -math.inf)
            case p.Pool() | p.Unpool() | p.ScatterAdd(), (x, *_):
                inputs[0] = self._masked(x, 0)
            case p.Gather(axis), (x, _) if isinstance(x.shape[axis], Size):
                inputs[0] = self._masked(x, 0)
            case p.Contraction(), _:
                inputs = [self._masked(x, 0) for x in blob.inputs]
        return Blob(self._fixed(blob.primitive), *inputs)

    def _fixed(self, value: Any) -> Any:
        """A primitive or a part of one, with extents."""
        if isinstance(value, Size):
            return Extent(value.capacity, self._length(value))
        if isinstance(value, p.Scan):
            return self._scan(value)
        if is_dataclass(value) and not isinstance(value, type):
            return replace(value, **{each.name: self._fixed(getattr(value, each.name)) for each in fields(value)})
        return tuple(map(self._fixed, value)) if isinstance(value, tuple) else value

    def _scan(self, scan: p.Scan) -> p.Scan:
        return replace(scan, length=self._fixed(scan.length))

    def _feed(self, symbol: Symbol) -> Blob:
        return Blob(p.Feed((ROWS,), symbol.name, dtype="int32"))

    def _length(self, size: Size) -> Blob:
        return size.evaluate(self._feed, lambda x: apply("relu", x))

    def _by_row(self, size: Any, rank: int) -> Any:
        return _per_row(self._length(size), rank) if isinstance(size, Size) else size

    def _inside(self, shape: Shape) -> Blob:
        tests = (_positions(shape, axis) < self._by_row(size, len(shape)) for axis, size in sizes_in(shape))
        return reduce(Blob.__mul__, tests)

    def _masked(self, x: Blob, fill: float) -> Blob:
        """Only a scan's gradient has sizes and no rows. That is a sum over masked rows, whose padding is 0 already."""
        if not (x.has_rows and any(sizes_in(x.shape))):
            return self.new[x]
        inside = self._inside(tuple(size if isinstance(size, Size) else 1 for size in x.shape))
        fill = max(fill, p.LEAST_INTEGER) if x.dtype == "int32" else fill
        return Blob(p.Map("mask"), inside, self.new[x], as_blob(fill, x.dtype))

    def _view(self, x: Blob, shape: Shape) -> Blob:
        axes = tuple(axis if size == capacity(shape[axis]) else None for axis, size in enumerate(x.shape))
        return Blob(p.Rearrange(self._fixed(shape), axes), x)

    def _sliced(self, x: Blob, view: p.Slice) -> Blob:
        def may_pass_the_end(axis: int, size: Size) -> bool:
            last = view.start[axis] + max(view.step[axis], 0) * (view.shape[axis] - 1)
            return greater(last + 1, size) != size

        y = self._masked(x, 0) if any(may_pass_the_end(*each) for each in sizes_in(x.shape)) else self.new[x]
        start, step = list(view.start), list(view.step)
        for axis, first in sizes_in(view.start):
            index = _positions(view.shape, axis) * step[axis] + self._by_row(first, x.ndim)
            y, start[axis], step[axis] = Blob(p.Gather(axis), y, index), 0, 1
        return Blob(p.Slice(self._fixed(view.shape), tuple(start), tuple(step)), y)

    def _reshaped(self, x: Blob, shape: Shape) -> Blob:
        """Each element finds its place in the input from the row's true sizes."""
        rank, offset = len(shape), as_blob(0, "int32")
        number = reduce(
            lambda n, axis: n * self._by_row(shape[axis], rank) + _positions(shape, axis), range(1, rank), offset
        )
        for axis in reversed(range(1, x.ndim)):
            size = self._by_row(x.shape[axis], rank)
            offset, number = offset + number % size * math.prod(capacities(x.shape[axis + 1 :])), number // size
        flat = p.Reshape((ROWS, math.prod(capacities(shape[1:]))))
        found = Blob(p.Gather(1), Blob(flat, self.new[x]), Blob(flat, self._view(offset, shape)))
        return Blob(p.Reshape(self._fixed(shape)), found)


def _positions(shape: Shape, axis: int) -> Blob:
    along = np.arange(capacity(shape[axis])).reshape([-1 if each == axis else 1 for each in range(len(shape))])
    return as_blob(along, "int32")


def _per_row(values: Blob, rank: int) -> Blob:
    return values[(..., *[None] * (rank - 1))]
