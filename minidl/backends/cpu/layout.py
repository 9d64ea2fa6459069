"""How each stored blob lies in memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from minidl.backends.cpu.primitives import Product, Total, Transform
from minidl.backends.cpu.processor import CACHE_LINE, Processor
from minidl.graph import ROWS, Blob, Shape, ordered, primitives as p
from minidl.graph.fusion import Fused

Border = tuple[tuple[int, int], ...]


class Style(NamedTuple):
    """The axes from slowest to fastest. The fastest may be `padded` to whole vectors, and cut into panels."""

    order: tuple[int, ...]
    padded: bool = False
    panel: int = 0


def c_order(rank: int) -> Style:
    return Style(tuple(range(rank)))


def channels_last(rank: int) -> Style:
    return Style((0, *range(2, rank), 1), padded=True)


@dataclass(frozen=True)
class Layout:
    """A style made concrete. Each panel holds all the other axes, for `panel` indices of the fastest.

    The spare lanes of a padded axis hold rubbish. A `border` before and after each axis holds zeros, and whoever
    writes the blob writes them. A partial sum has several `copies`, one after another.
    """

    shape: Shape
    order: tuple[int, ...]
    align: int = 1
    panel: int = 0
    border: Border = ()
    copies: int = 1

    def margins(self, axis: int) -> tuple[int, int]:
        return self.border[axis] if self.border else (0, 0)

    def extent(self, axis: int) -> int:
        size = abs(self.shape[axis]) + sum(self.margins(axis))
        return size if axis != self.order[-1] else self.panel or -(-size // self.align) * self.align

    @cached_property
    def strides(self) -> dict[int | None, int]:
        """By axis; under None, from one panel to the next."""
        strides: dict[int | None, int] = {}
        stride = 1
        for axis in reversed(self.order):
            if self.shape[axis] == ROWS and self.align > 1 and stride % (16 * CACHE_LINE) == 0:
                stride += CACHE_LINE  # or all rows would compete for the same few sets of the cache
            strides[axis] = stride
            stride *= self.extent(axis)
        return strides | {None: stride}

    @property
    def size(self) -> int:
        """Of one row, or of one copy."""
        return self.strides[None] * (-(-self.shape[self.order[-1]] // self.panel) if self.panel else 1)

    @property
    def origin(self) -> int:
        return sum(self.margins(axis)[0] * self.strides[axis] for axis in self.order)

    def pieces(self, memory: np.ndarray, values: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Matching views of a blob without rows in `memory` and of `values` in the public layout."""
        strides = [self.strides[axis] * memory.itemsize for axis in range(values.ndim)]
        cuts = [values]
        if self.panel:
            axis = self.order[-1]
            cuts = np.split(values, range(self.panel, self.shape[axis], self.panel), axis)
        starts = (self.origin + number * self.strides[None] for number in range(len(cuts)))
        return [
            (np.ndarray(cut.shape, memory.dtype, memory, start * memory.itemsize, strides), cut)
            for start, cut in zip(starts, cuts, strict=True)
        ]


class Layouts:
    """A style for every blob, from what products need and otherwise from its inputs; and the stored ones' layouts."""

    def __init__(self, fused: Fused, needs: Mapping[Blob, Style], processor: Processor, copies: int) -> None:
        self._lanes = processor.lanes
        self._copies = copies
        self._styles: dict[Blob, Style | None] = {}
        self._borders: dict[Blob, Border] = {}
        self._outputs = set(fused.outputs.values())
        self.partial: set[Blob] = set()
        blobs = ordered([*fused.outputs.values(), *fused.updates.values()])
        for blob in blobs:
            self._styles[blob] = needs.get(blob) or self._inherited(blob)
            if isinstance(blob.primitive, Product):
                a = blob.inputs[0]
                self._borders[a] = border_for(blob.primitive, a.shape, self._borders.get(a, ()))
            elif isinstance(blob.primitive, Total):
                self.partial.add(blob.inputs[0])
        # An update goes into its variable's memory. So a method's state comes to lie as its gradient does.
        for blob in blobs:
            if isinstance(blob.primitive, p.Variable) and blob.primitive.name in fused.updates:
                update = fused.updates[blob.primitive.name]
                self._styles[blob] = self._styles[update] = self._styles[blob] or self._styles[update]

    def style(self, blob: Blob) -> Style:
        return self._styles[blob] or c_order(blob.ndim)

    def is_external(self, blob: Blob) -> bool:
        """Whether the blob lies in the caller's arrays, in C order."""
        return blob in self._outputs or isinstance(blob.primitive, p.Feed)

    def of(self, blob: Blob) -> Layout:
        order, padded, panel = c_order(blob.ndim) if self.is_external(blob) else self.style(blob)
        border = self._borders.get(blob, ())
        if not any(map(any, border)):
            border = ()
        padded = padded and blob.shape[order[-1]] > self._lanes // 2 and not (border and any(border[order[-1]]))
        copies = self._copies if blob in self.partial else 1
        return Layout(blob.shape, order, self._lanes if padded else 1, panel if padded else 0, border, copies)

    def _inherited(self, blob: Blob) -> Style | None:
        """None is no preference, which comes to C order."""
        first = self._styles[blob.inputs[0]] if blob.inputs else None
        match blob.primitive:
            case p.Map() | p.Winner():
                alike = (self._styles[x] for x in blob.inputs if x.shape == blob.shape)
                return next(filter(None, alike), None)
            case Total() | Transform():
                return first
            case p.Pool() | p.Unpool() if not first and blob.shape[1] >= 4:
                return channels_last(blob.ndim)
            case p.Share() if first:
                return Style(first.order)  # the same for every process, whatever its processor
            case p.Rearrange(_, axes) if first:
                moved = [axes.index(axis) for axis in first.order if axis in axes]
                order = [axis for axis in range(blob.ndim) if axis not in moved] + moved
                return Style(
                    tuple(sorted(order, key=lambda axis: blob.shape[axis] != ROWS)), first.padded and bool(order)
                )
            case p.Reduce() | p.Pool() | p.Unpool() | p.Shift() | p.Gather() if first:
                return Style(tuple(sorted(first.order, key=lambda axis: blob.shape[axis] != ROWS)), first.padded)
        return None


def border_for(product: Product, shape: Shape, at_least: Border = ()) -> Border:
    """How far the product reads before and after each axis of its first input, which has `shape`."""
    border = [list(margins) for margins in at_least or [(0, 0)] * len(shape)]
    for nest in product.nests:
        sizes = dict(nest.sizes)
        for axis, index in enumerate(nest.a):
            if shape[axis] != ROWS and all(sizes.values()):
                low, high = index.span(sizes)
                border[axis] = [max(border[axis][0], -low), max(border[axis][1], high + 1 - shape[axis])]
    return tuple((before, after) for before, after in border)
