"""Chooses a memory format for each blob, so that few kernels have to read or write with a stride."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from minidl.backends.cpu.bands import temporaries
from minidl.backends.cpu.layout import Border, Layout, MemoryFormat, c_order, channels_last
from minidl.backends.cpu.primitives import Product, Total, Transform
from minidl.backends.cpu.processor import CACHE_LINE, Processor
from minidl.graph import ROWS, Blob, Shape, ordered, primitives as p
from minidl.graph.access import reshaped_axes
from minidl.graph.fusion import Fused, ScanKernel

_KEEP_AXES = p.Map | p.Argmax | p.Slice | p.Gather | p.Pool | p.Unpool | p.Carry | p.Final


class Formats:
    """What the formats in `needs` imply so far for the blobs that are computed from those."""

    def __init__(self, needs: Mapping[Blob, MemoryFormat]) -> None:
        self._needs = needs
        self._found: dict[Blob, MemoryFormat | None] = {}

    def inferred(self, blob: Blob) -> MemoryFormat | None:
        for each in ordered([blob], lambda x: () if x in self._found else x.inputs):
            given = c_order(each.ndim) if isinstance(each.primitive, p.Feed) and each.ndim > 2 else None
            self._found[each] = (
                self._needs.get(each) or self._found.get(each) or given or _from_inputs(each, self._found)
            )
        return self._found[blob]


class Layouts:
    """Products say what they need. Other blobs follow their inputs, or else their readers, or else C order."""

    def __init__(self, fused: Fused, needs: Mapping[Blob, MemoryFormat], processor: Processor) -> None:
        self._lanes = processor.lanes
        self._formats: dict[Blob, MemoryFormat | None] = dict(needs)
        self._borders: dict[Blob, Border] = {}
        self._layouts: dict[Blob, Layout] = {}
        self._shapes = {x: shape for each in fused.kernels for x, shape in temporaries(each).items()}
        self._outputs = set(fused.outputs.values())
        formats, blobs = self._formats, ordered([*fused.outputs.values(), *fused.updates.values()])
        self._tiles = _in_tiles(blobs)
        self.partial = {blob.inputs[0]: blob.primitive for blob in blobs if isinstance(blob.primitive, Total)}
        for blob in blobs:
            formats[blob] = formats.get(blob) or _from_inputs(blob, formats)
            if isinstance(blob.primitive, Product):
                a = blob.inputs[0]
                self._borders[a] = border_for(blob.primitive, a.shape, self._borders.get(a, ()))
        for blob in reversed(blobs):
            for x in blob.inputs:
                formats[x] = formats[x] or _from_reader(x, blob, formats[blob])
        for blob in blobs:
            formats[blob] = formats[blob] or _from_inputs(blob, formats)

        # An update goes into the memory of its variable or carry.
        variables = [blob for blob in blobs if isinstance(blob.primitive, p.Variable)]
        updates = {x: fused.updates[name] for x in variables if (name := vars(x.primitive)["name"]) in fused.updates}
        for kernel in fused.kernels:
            updates |= kernel.carries if isinstance(kernel, ScanKernel) else {}
        for blob, update in updates.items():
            formats[blob] = formats[update] = formats[blob] or formats.get(update) or formats.get(update.inputs[0])

    def format(self, blob: Blob) -> MemoryFormat:
        return self._formats.get(blob) or c_order(blob.ndim)

    def is_external(self, blob: Blob) -> bool:
        """Whether the blob lies in the caller's arrays, in C order."""
        return blob in self._outputs or isinstance(blob.primitive, p.Feed)

    def of(self, blob: Blob) -> Layout:
        if blob not in self._layouts:
            self._layouts[blob] = self._layout(blob)
        return self._layouts[blob]

    def _layout(self, blob: Blob) -> Layout:
        order, padded, panel = c_order(blob.ndim) if self.is_external(blob) else self.format(blob)
        border = self._borders.get(blob, ())
        if not any(map(any, border)):
            border = ()
        padded = padded and blob.shape[order[-1]] > self._lanes // 2 and not (border and any(border[order[-1]]))
        copies = self.partial[blob].copies if blob in self.partial else 1
        shape, align = self._shapes.get(blob, blob.shape), self._lanes if padded else 1
        layout = Layout(shape, order, align, panel if padded else 0, border, copies)
        tile = self._tiles.get(blob)
        if tile and padded and not border and layout.strides[tile[0]] * tile[1] % (8 * CACHE_LINE) == 0:
            return replace(layout, tile=tile)
        return layout


def _in_tiles(blobs: list[Blob]) -> dict[Blob, tuple[int, int]]:
    """The rows that pass straight between a transform and products, with their last transformed axis and its points."""
    tiles = {}
    for blob in blobs:
        if isinstance(blob.primitive, Transform) and blob.has_rows:
            last, x = blob.primitive.axes[-1], blob.inputs[0]
            if last.step < len(last.matrix):
                tiles[blob] = last.axis, len(last.matrix)
            elif isinstance(x.primitive, Product):
                tiles[x] = last.axis, last.step
    for blob in blobs:
        for x in blob.inputs:
            if x in tiles and not isinstance(blob.primitive, Transform if type(x.primitive) is Product else Product):
                del tiles[x]
    return tiles


def fastest_axis(blob: Blob, found: MemoryFormat) -> int:
    """The axis along which neighbours in memory lie."""
    return next((axis for axis in reversed(found.order) if blob.shape[axis] > 1), 0)


def _from_inputs(blob: Blob, formats: Mapping[Blob, MemoryFormat | None]) -> MemoryFormat | None:
    first = formats[blob.inputs[0]] if blob.inputs else None
    match blob.primitive:
        case p.Map() | p.Argmax():
            alike = [formats[x] for x in blob.inputs if x.shape == blob.shape]
            repeated = [formats[x] for x in blob.inputs if x.has_rows]
            return next(filter(None, alike + repeated), None)
        case Total() | Transform() | p.Carry() | p.Final():
            return first
        case p.Stack():
            return _time_major(blob, first or c_order(blob.ndim - 1))
        case p.Current() if first and first.order[-1] != blob.ndim:
            return _ordered(blob, [axis for axis in first.order if axis < blob.ndim], first.padded)
        case p.Pool() | p.Unpool() if not first and blob.shape[1] >= 4:
            return channels_last(blob.ndim)
        case p.AllReduce() if first:
            return MemoryFormat(first.order)  # the same for every process, whatever its processor
        case p.Rearrange(_, axes) if first:
            return _ordered(blob, [axes.index(axis) for axis in first.order if axis in axes], first.padded)
        case p.Reshape() if first:
            return _reshaped(blob, blob.inputs[0].shape, first)
        case p.Reduce() | p.Pool() | p.Unpool() | p.Slice() | p.Gather() | p.ScatterAdd() if first:
            return _ordered(blob, first.order, first.padded)
    return None


def _from_reader(x: Blob, reader: Blob, theirs: MemoryFormat | None) -> MemoryFormat | None:
    if isinstance(x.primitive, p.Feed | p.AllReduce):
        return None
    if isinstance(reader.primitive, p.Current):
        return _time_major(x, theirs or c_order(reader.ndim))
    if theirs and isinstance(reader.primitive, p.Rearrange):
        axes = (reader.primitive.axes[axis] for axis in theirs.order)
        return _ordered(x, [axis for axis in axes if axis is not None], theirs.padded)
    if theirs and isinstance(reader.primitive, p.Reshape) and x.has_rows:
        return _reshaped(x, reader.shape, theirs)
    if theirs and isinstance(reader.primitive, _KEEP_AXES) and x.ndim == reader.ndim:
        return theirs if x.shape == reader.shape else _ordered(x, theirs.order, theirs.padded)
    return None


def _time_major(sequence: Blob, entry: MemoryFormat) -> MemoryFormat:
    """Each time's entry lies together."""
    return _ordered(sequence, entry.order, entry.padded)


def _ordered(blob: Blob, fastest: Sequence[int], padded: bool) -> MemoryFormat:
    """Rows come first, then the axes that `fastest` leaves out."""
    order = [*(axis for axis in range(blob.ndim) if axis not in fastest), *fastest]
    return MemoryFormat(tuple(sorted(order, key=lambda axis: blob.shape[axis] != ROWS)), padded and bool(order))


def _reshaped(blob: Blob, shape: Shape, before: MemoryFormat) -> MemoryFormat | None:
    """The order in memory that its values have in `shape`, if the axes that merge lie next to each other."""
    groups = sorted(reshaped_axes(shape, blob.shape), key=lambda group: before.order.index(group[0][0]))
    merging = [axis for old, _ in groups for axis in old]
    if merging != [axis for axis in before.order if axis in merging]:
        return None
    return _ordered(blob, [axis for _, new in groups for axis in new], before.padded)


def border_for(product: Product, shape: Shape, at_least: Border = ()) -> Border:
    """How far the product reads before and after each axis of its first input, which has `shape`."""
    border = [list(margins) for margins in at_least or [(0, 0)] * len(shape)]
    for nest in product.nests:
        for axis, index in enumerate(nest.a):
            if shape[axis] != ROWS and all(nest.sizes.values()):
                low, high = index.span(nest.sizes)
                border[axis] = [max(border[axis][0], -low), max(border[axis][1], high + 1 - shape[axis])]
    return tuple((before, after) for before, after in border)
