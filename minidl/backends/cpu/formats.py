"""Chooses a layout for each blob, so that few kernels have to read or write across the grain."""

from collections.abc import Mapping, Sequence

from minidl.backends.cpu.layout import Border, Layout, Style, c_order, channels_last
from minidl.backends.cpu.primitives import Product, Total, Transform
from minidl.backends.cpu.processor import Processor
from minidl.graph import ROWS, Blob, Shape, ordered, primitives as p
from minidl.graph.fusion import Fused

_KEEP_AXES = p.Map | p.Winner | p.Shift | p.Gather | p.Pool | p.Unpool


class Layouts:
    """Products say what they need. Other blobs follow their inputs, or else their readers, or else C order."""

    def __init__(self, fused: Fused, needs: Mapping[Blob, Style], processor: Processor, copies: int) -> None:
        self._lanes = processor.lanes
        self._copies = copies
        self._styles: dict[Blob, Style | None] = dict(needs)
        self._borders: dict[Blob, Border] = {}
        self._outputs = set(fused.outputs.values())
        blobs = ordered([*fused.outputs.values(), *fused.updates.values()])
        self.partial = {blob.inputs[0] for blob in blobs if isinstance(blob.primitive, Total)}
        for blob in blobs:
            self._styles[blob] = self._styles.get(blob) or self._from_inputs(blob)
            if isinstance(blob.primitive, Product):
                a = blob.inputs[0]
                self._borders[a] = border_for(blob.primitive, a.shape, self._borders.get(a, ()))
        for blob in reversed(blobs):
            for x in blob.inputs:
                self._styles[x] = self._styles[x] or self._from_reader(x, blob)
        for blob in blobs:
            self._styles[blob] = self._styles[blob] or self._from_inputs(blob)
        for blob in blobs:  # an update goes into its variable's memory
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

    def _from_inputs(self, blob: Blob) -> Style | None:
        first = self._styles[blob.inputs[0]] if blob.inputs else None
        match blob.primitive:
            case p.Map() | p.Winner():
                alike = [self._styles[x] for x in blob.inputs if x.shape == blob.shape]
                repeated = [self._styles[x] for x in blob.inputs if x.has_rows]
                return next(filter(None, alike + repeated), None)
            case Total() | Transform():
                return first
            case p.Pool() | p.Unpool() if not first and blob.shape[1] >= 4:
                return channels_last(blob.ndim)
            case p.Share() if first:
                return Style(first.order)  # the same for every process, whatever its processor
            case p.Rearrange(_, axes) if first:
                return _ordered(blob, [axes.index(axis) for axis in first.order if axis in axes], first.padded)
            case p.Reshape() as reshape if first:
                return _reshaped(blob, reshape, first)
            case p.Reduce() | p.Pool() | p.Unpool() | p.Shift() | p.Gather() if first:
                return _ordered(blob, first.order, first.padded)
        return None

    def _from_reader(self, x: Blob, reader: Blob) -> Style | None:
        style = self._styles[reader]
        if not style or isinstance(x.primitive, p.Feed | p.Share):
            return None
        if isinstance(reader.primitive, p.Rearrange):
            axes = (reader.primitive.axes[axis] for axis in style.order)
            return _ordered(x, [axis for axis in axes if axis is not None], style.padded)
        if isinstance(reader.primitive, _KEEP_AXES) and x.ndim == reader.ndim:
            return style if x.shape == reader.shape else _ordered(x, style.order, style.padded)
        return None


def _ordered(blob: Blob, fastest: Sequence[int], padded: bool) -> Style:
    """Rows come first, then the axes that `fastest` leaves out."""
    order = [*(axis for axis in range(blob.ndim) if axis not in fastest), *fastest]
    return Style(tuple(sorted(order, key=lambda axis: blob.shape[axis] != ROWS)), padded and bool(order))


def _reshaped(blob: Blob, reshape: p.Reshape, before: Style) -> Style | None:
    """The same order in memory, if the axes that merge lie next to each other."""
    groups = sorted(reshape.groups(blob.inputs[0].shape), key=lambda group: before.order.index(group[0][0]))
    merging = [axis for old, _ in groups for axis in old]
    if merging != [axis for axis in before.order if axis in merging]:
        return None
    return _ordered(blob, [axis for _, new in groups for axis in new], before.padded)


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
