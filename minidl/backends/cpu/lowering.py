"""Rewrites a step into the primitives that have kernels here, and notes the memory formats that those need."""

import math
from dataclasses import replace
from typing import Literal

from minidl.backends.cpu import winograd
from minidl.backends.cpu.bands import Band, choose_bands
from minidl.backends.cpu.formats import Formats, border_for, fastest_axis
from minidl.backends.cpu.lanes import LaneChooser
from minidl.backends.cpu.layout import MemoryFormat, c_order, channels_last
from minidl.backends.cpu.partition import MOST_GROUPS, ROWS_FOR_A_WEIGHT, Partition
from minidl.backends.cpu.primitives import Product, Total, Transform
from minidl.backends.cpu.processor import PRIVATE_CACHE, Processor
from minidl.graph import ROWS, Blob, Step, made_by, ops, primitives as p
from minidl.graph.access import output_nests
from minidl.graph.index import Index, Nest, Position, variables_in
from minidl.graph.recomputing import RECOMPUTE
from minidl.graph.shapes import ceil_div, row_size

_LONG_SUM = 48  # terms; in a shorter sum, fetching and storing the total takes as long as the arithmetic
_TERMS_IN_A_GROUP = 256  # for a partial sum to cost little
_ENOUGH_PARTS = 32  # whatever the threads, since slicing a sum changes its bits
_WORTH_PACKING = 200  # the least side of a matrix that is worth copying into panels


class Lowering:
    """`step` is the result. `needs` holds the formats that blobs must have, and `copies` the blobs made to get one.

    `bands` has the products that go a band at a time.
    """

    def __init__(self, step: Step, processor: Processor, partition: Partition, use_winograd: bool = True) -> None:
        self._processor, self._partition, self._use_winograd = processor, partition, use_winograd
        self._training = bool(step.updates)
        self._made: dict[tuple[object, Blob], Blob] = {}
        self.needs: dict[Blob, MemoryFormat] = {}
        self.copies: set[Blob] = set()
        self.bands: dict[Blob, tuple[Band, ...]] = {}
        self._formats = Formats(self.needs)
        self._lanes = LaneChooser(processor, partition.rows, self._formats)
        step = step.rewritten(self._lower)
        # Gathering a result into C order is many times faster than scattering it there.
        outputs = {name: self._in_c_order(y) for name, y in step.outputs.items()}
        self.step = Step(outputs, step.updates)

    def _in_c_order(self, y: Blob) -> Blob:
        found = self._formats.inferred(y)
        in_order = found is not None and fastest_axis(y, found) == fastest_axis(y, c_order(y.ndim))
        return y if y.ndim <= 2 or in_order else self._copy(y, c_order(y.ndim))

    def _lower(self, blob: Blob) -> Blob:
        match blob.primitive:
            case p.Contraction(convolution=None):
                return self._matrix_product(blob)
            case p.Contraction():
                return self._convolution(blob)
        return self._by_groups(blob)

    def _convolution(self, blob: Blob) -> Blob:
        product = blob.primitive
        assert isinstance(product, p.Contraction) and product.convolution
        convolution, rows = product.convolution, self._partition.rows
        depthwise = 1 < convolution.groups == convolution.channels == convolution.filters
        lanes = "g" if depthwise else "c" if convolution.roles[2] == "x" else "f"
        way = winograd.choose(blob, self._processor, rows, self._training) if self._use_winograd else None
        if not way:
            return self._product(*_input_first(product, blob.inputs), lanes, in_scan=blob.scan is not None)

        role = convolution.roles[2]
        bands = () if blob.scan else choose_bands(way, convolution, rows)
        if role != "y":
            way = way.for_gradient(role, convolution.channels, bool(bands))
            bands = bands and choose_bands(way, convolution, rows)
        inputs = tuple(
            self._transformed(way, convolution.roles, side, x, bool(bands)) for side, x in enumerate(blob.inputs)
        )
        result = self._product(*_input_first(way.contraction(product), inputs), lanes, None, bool(blob.scan), bands)
        if blob.origin.part != "forward" or role != "y":
            return Blob(way.back(role), result)
        x, weight = blob.inputs
        weight = self._as(weight, self._format(product.nest, product.nest.b, lanes))
        return Blob(replace(way.back(role), direct=convolution.window), result, x, weight)

    def _transformed(self, way: winograd.Winograd, roles: str, side: int, x: Blob, in_bands: bool) -> Blob:
        role = roles[side]
        if role == "y" or (role == "x" and not winograd.along_positions(way, x.shape[1]) and x.shape[1] > 1):
            x = self._as(x, channels_last(x.ndim))
        if role == "w" and way.mirrored:  # transposed while it is small
            x = self._as(x, MemoryFormat((*range(2, x.ndim), 0, 1), True, self._processor.panel(x.shape[1])))
        if in_bands and role != "w":
            return Blob(way.to(role), x)
        if role == "x" and roles[2] == "w":  # transforming it again costs less than keeping the larger blob
            with made_by(x.origin._replace(part=RECOMPUTE)):
                return Blob(way.to(role), x)
        return self._once(way.to(role), x)

    def _matrix_product(self, blob: Blob) -> Blob:
        product, inputs = blob.primitive, blob.inputs
        assert isinstance(product, p.Contraction)
        if (lanes := self._lanes.choose(blob, product.nest)) is None:
            return self._multiplied_and_summed(blob, product.nest)
        if lanes.side == 0:
            product, inputs = _swapped(product), inputs[::-1]
        if blob.has_rows and inputs[1].has_rows:
            inputs = self._packed(product.nest, inputs, lanes.loop)
        if not blob.scan and not lanes.dot and (split := self._split_sum(product, lanes.loop)):
            return ops.sum(self._product(split, inputs, lanes.loop), -1)
        return self._product(product, inputs, lanes.loop, lanes.dot, blob.scan is not None)

    def _packed(self, nest: Nest, inputs: tuple[Blob, ...], lanes: str) -> tuple[Blob, ...]:
        """Large matrices are copied into the order in which tiles read them, as BLIS does."""
        (a, b), sizes = inputs, nest.sizes
        others = [sizes[name] for name in variables_in(nest.a) - variables_in(nest.b) - {"r"}]
        if min(sizes[lanes], math.prod(others), *nest.summed.values()) < _WORTH_PACKING:
            return inputs
        along_sum = self._format(nest, nest.a, list(nest.summed)[-1])._replace(panel=0)
        in_panels = self._format(nest, nest.b, lanes)._replace(panel=self._processor.panel(sizes[lanes]))
        return self._as(a, along_sum), self._copy(b, in_panels)

    def _split_sum(self, product: p.Contraction, lanes: str) -> p.Contraction | None:
        """Few rows and outputs make too few tasks. Then slices of the sum go along one more axis of the result."""
        nest, partition = product.nest, self._partition
        if len(product.shape) != 2 or product.shape[0] != ROWS:
            return None
        panels = ceil_div(nest.sizes[lanes], self._processor.panel(nest.sizes[lanes]))
        wanted = (1 if partition.is_small else _ENOUGH_PARTS) // (panels * ceil_div(partition.rows, ROWS_FOR_A_WEIGHT))
        most = min(wanted, math.prod(nest.summed.values()) // _TERMS_IN_A_GROUP)
        choices = [(n, name) for name, size in nest.summed.items() for n in range(3, most + 1) if size % n == 0]
        if not choices:
            return None
        slices, variable = max(choices)
        length, part = nest.sizes[variable] // slices, Index.of("s")
        nest = nest.at({variable: part * length + Index.of(variable)}, {"s": slices} | nest.sizes | {variable: length})
        return p.Contraction((*product.shape, slices), replace(nest, out=(*nest.out, part)))

    def _product(
        self,
        product: p.Contraction,
        inputs: tuple[Blob, ...],
        lanes: str,
        dot: str | None = None,
        in_scan: bool = False,
        bands: tuple[Band, ...] = (),
    ) -> Blob:
        """With the lanes on the loop `lanes`, which runs over the second input. `dot` names a summed loop for them."""
        nest, (a, b) = product.nest, inputs
        nests = (
            each.at({lanes: Index.of("n")}, {"n" if name == lanes else name: size for name, size in each.loops})
            for each in output_nests(product)
        )
        lowered = Product(product.shape, tuple(nests), dot is not None)
        if (dot or lanes) in variables_in(nest.a):
            a = self._as(a, self._format(nest, nest.a, dot or lanes)._replace(panel=0))
        if not a.inputs and any(map(any, border_for(lowered, a.shape))):
            a = self._once(p.Map("copy"), a)
        result = Blob(lowered, a, self._as(b, self._format(nest, nest.b, dot or lanes)))
        self.needs[result] = self._format(nest, nest.out, lanes)
        if bands and all(isinstance(x.primitive, Transform) for x in result.inputs if x.has_rows):
            self.bands[result] = bands
        terms = -math.prod(nest.summed.values())  # for each row, if rows are summed
        return self._by_partial_sums(result, terms) if terms > 1 and not in_scan else result

    def _by_partial_sums(self, product: Blob, terms: int) -> Blob:
        """A sum for each group of rows can join the chain. That pays if it is smaller than those rows."""
        if bands := self.bands.get(product):  # with few rows, runs of bands are summed apart too
            group, most = self._partition.group(1), math.prod(band.tiles.blocks for band in bands)
            return self._total("sum", product, group, min(most, MOST_GROUPS // ceil_div(self._partition.rows, group)))
        group = self._partition.group(ceil_div(_TERMS_IN_A_GROUP, terms))
        size, row = row_size(product.shape), sum(row_size(x.shape) for x in product.inputs)
        # A sum that is too large for the cache is fetched again for as many rows as fit in it.
        is_fetched_often = size > PRIVATE_CACHE and terms * max(1, 2 * PRIVATE_CACHE // row) < 2 * _LONG_SUM // 3
        pays = terms * group >= _LONG_SUM and size <= group * row and not is_fetched_often
        return self._total("sum", product, group) if pays else product

    def _total(self, mode: Literal["sum", "max"], partial: Blob, group: int, parts: int = 1) -> Blob:
        return Blob(Total(mode, group, ceil_div(self._partition.rows, group) * parts, parts), partial)

    def _by_groups(self, blob: Blob) -> Blob:
        """A reduction over rows and more, as partial results that are then joined. A scan has no barrier for that."""
        if not isinstance(blob.primitive, p.Reduce) or len(blob.primitive.axes) < 2 or blob.has_rows or blob.scan:
            return blob
        return self._total(blob.primitive.mode, blob, self._partition.group(1)) if blob.inputs[0].has_rows else blob

    def _multiplied_and_summed(self, blob: Blob, nest: Nest) -> Blob:
        """A product that uses each value of one input once. Tiles would gain nothing."""
        names = [name for name, _ in sorted(nest.loops, key=lambda loop: loop[1] != ROWS)]

        def in_loop_space(x: Blob, position: Position) -> Blob:
            axes = {name: axis for axis, index in enumerate(position) for name, _ in index.terms}
            return ops.rearrange(x, [axes.get(name) for name in names])

        terms = in_loop_space(blob.inputs[0], nest.a) * in_loop_space(blob.inputs[1], nest.b)
        terms = ops.broadcast(terms, tuple(nest.sizes[name] for name in names))
        total = self._by_groups(ops.sum(terms, [names.index(name) for name in nest.summed], keepdims=True))
        return ops.rearrange(total, [names.index(index.terms[0][0]) if index.terms else None for index in nest.out])

    def _format(self, nest: Nest, position: Position, lanes: str) -> MemoryFormat:
        """Axes in the order of their loops, with that of `lanes` last. A weight is cut into panels along it."""
        depth = {name: number for number, (name, _) in enumerate(nest.loops)} | {"r": -2, lanes: len(nest.loops)}
        order = sorted(range(len(position)), key=lambda at: max((depth[n] for n, _ in position[at].terms), default=-1))
        alone = all(name == lanes or nest.sizes[name] == 1 for name, _ in position[order[-1]].terms)
        panel = self._processor.panel(nest.sizes[lanes]) if alone and "r" not in variables_in(position) else 0
        return MemoryFormat(tuple(order), padded=True, panel=panel)

    def _as(self, blob: Blob, wanted: MemoryFormat) -> Blob:
        """The blob, or a copy of it if it must lie otherwise."""
        found = self._formats.inferred(blob) or wanted
        if fastest_axis(blob, found) != fastest_axis(blob, wanted):
            return self._copy(blob, wanted)
        if isinstance(blob.primitive, p.Feed | p.AllReduce):
            return self._copy(blob, wanted) if wanted.panel else blob
        pinned = self.needs.setdefault(blob, wanted)
        return blob if pinned.panel == wanted.panel or blob.has_rows else self._copy(blob, wanted)

    def _copy(self, blob: Blob, wanted: MemoryFormat) -> Blob:
        with made_by(blob.origin):
            copy = self._made.setdefault((wanted, blob), Blob(p.Map("copy"), blob))
        self.needs[copy] = wanted
        self.copies.add(copy)
        return copy

    def _once(self, primitive: Transform | p.Map, x: Blob) -> Blob:
        return self._made.setdefault((primitive, x), Blob(primitive, x))


def _input_first(product: p.Contraction, inputs: tuple[Blob, ...]) -> tuple[p.Contraction, tuple[Blob, ...]]:
    """A convolution's "x" comes before its "y", and that before its "w"."""
    assert product.convolution
    first, second = ("xyw".index(role) for role in product.convolution.roles[:2])
    return (product, inputs) if first < second else (_swapped(product), inputs[::-1])


def _swapped(product: p.Contraction) -> p.Contraction:
    return replace(product, nest=replace(product.nest, a=product.nest.b, b=product.nest.a))
