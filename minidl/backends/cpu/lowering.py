"""Rewrites a step into the primitives that have kernels here, and notes the layouts that those need."""

import math

from minidl.backends.cpu import nests, winograd
from minidl.backends.cpu.layout import Style, c_order, channels_last
from minidl.backends.cpu.primitives import Nest, Product, Total, Transform
from minidl.backends.cpu.processor import Processor
from minidl.backends.cpu.sharing import ROWS_FOR_A_WEIGHT, Sharing
from minidl.backends.cpu.styles import border_for
from minidl.graph import Blob, Shape, Step, made_by, ops, primitives as p

_LONG_SUM = 48  # terms; in a shorter sum, fetching and storing the total takes as long as the arithmetic


class Lowering:
    """`step` is the result. `needs` holds the styles that blobs must have, and `copies` the blobs made to get one."""

    def __init__(self, step: Step, processor: Processor, sharing: Sharing, shortcuts: bool = True) -> None:
        self._processor = processor
        self._sharing = sharing
        self._shortcuts = shortcuts
        self._training = bool(step.updates)
        self._made: dict[tuple[object, Blob], Blob] = {}
        self.needs: dict[Blob, Style] = {}
        self.copies: set[Blob] = set()
        step = step.rewritten(self._lower)
        # Gathering a result into C order is many times faster than scattering it there.
        outputs = {name: self._copy(y, c_order(y.ndim)) if y.ndim > 2 else y for name, y in step.outputs.items()}
        self.step = Step(outputs, step.updates)

    def _lower(self, blob: Blob) -> Blob:
        match blob.primitive, blob.inputs:
            case p.Convolution() as convolution, (a, b):
                uses = self._sharing.rows if self._training else math.inf
                way = winograd.choose(convolution, self._processor, uses) if self._shortcuts else None
                if way:
                    return self._winograd(convolution, way, a, b)
                if isinstance(convolution, p.Convolve) and convolution.flat:
                    return self._inner_product(convolution, a, b)
                return self._product(convolution, blob.shape, nests.nests(convolution), a, b)
            case p.Reduce(mode, axes), (x,) if x.has_rows and not blob.has_rows and len(axes) > 1:
                return Blob(Total(mode), blob)
        return blob

    def _inner_product(self, convolution: p.Convolve, x: Blob, weight: Blob) -> Blob:
        """Few rows and outputs make too few tasks, so then threads share the sum too."""
        (nest,), sharing = nests.nests(convolution), self._sharing
        panels = -(-convolution.filters // self._processor.panel(convolution.filters))
        wanted = sharing.tasks // (panels * -(-sharing.rows // ROWS_FOR_A_WEIGHT))
        most = min(wanted, math.prod(x.shape[1:]) // (4 * _LONG_SUM))
        summed = [(name, size) for name, size in nest.sizes if name not in "grn"]
        choices = [(count, name) for name, size in summed for count in range(3, most + 1) if size % count == 0]
        if not choices:
            return self._product(convolution, convolution.y_shape, (nest,), x, weight)
        slices, variable = max(choices)
        loops = (nests.in_slices(nest, variable, slices),)
        return ops.sum(self._product(convolution, (*convolution.y_shape, slices), loops, x, weight), 2)

    def _winograd(self, convolution: p.Convolution, way: winograd.Winograd, a: Blob, b: Blob) -> Blob:
        if isinstance(convolution, p.Convolve):
            a, b, back = self._once(way.to_x(), a), self._once(way.to_w(), b), way.from_y()
            shape = way.to_y().result(convolution.y_shape)
        elif isinstance(convolution, p.ConvolveBack):
            a, b, back = self._once(way.to_y(), a), self._once(way.to_w(), b), way.from_x()
            shape = way.to_x().result(convolution.x_shape)
        else:
            # Transforming the input again costs less than keeping the larger, transformed one since the forward pass.
            a, b, back = Blob(way.to_x(), a, b), self._once(way.to_y(), b), way.from_w()
            shape = way.to_w().result(convolution.w_shape)
        loops = nests.nests(convolution, (way.axis, nests.pointwise(way.axis, way.tiles, way.points)))
        return Blob(back, self._product(convolution, shape, loops, a, b))

    def _product(self, convolution: p.Convolution, shape: Shape, loops: tuple[Nest, ...], a: Blob, b: Blob) -> Blob:
        back, depthwise = isinstance(convolution, p.ConvolveBack), nests.is_depthwise(convolution)
        # An inner product's weight is too large to transpose at each step, so its gradient reads it as it lies.
        dot = back and convolution.flat and convolution.filters >= 4 * self._processor.lanes
        product = Product(shape, loops, dot)
        if depthwise or dot:
            a = self._as(a, channels_last(a.ndim))
        elif not a.inputs and any(map(any, border_for(product, a.shape))):
            a = self._once(p.Map("copy"), a)

        if isinstance(convolution, p.ConvolveWeight):
            result = Blob(product, a, self._as(b, channels_last(b.ndim)))
            self.needs[result] = self._weight_style(convolution, lanes_on=0)
            terms = math.prod(size for name, size in loops[0].sizes if name[0] == "o") * self._sharing.block
            return Blob(Total("sum"), result) if terms >= _LONG_SUM and not convolution.flat else result
        style = self._weight_style(convolution, lanes_on=int(back and not depthwise and not dot))
        result = Blob(product, a, self._as(b, style))
        self.needs[result] = channels_last(result.ndim)
        return result

    def _weight_style(self, convolution: p.Convolution, lanes_on: int) -> Style:
        shape = convolution.w_shape
        panel = self._processor.panel(shape[lanes_on]) if convolution.groups == 1 or lanes_on else 0
        return Style((*range(2, len(shape)), 1 - lanes_on, lanes_on), padded=True, panel=panel)

    def _as(self, blob: Blob, style: Style) -> Blob:
        """The blob, or a copy of it if it must lie otherwise."""
        if not isinstance(blob.primitive, p.Feed | p.Share) and self.needs.setdefault(blob, style) == style:
            return blob
        return self._copy(blob, style)

    def _copy(self, blob: Blob, style: Style) -> Blob:
        with made_by(blob.origin):
            copy = self._made.setdefault((style, blob), Blob(p.Map("copy"), blob))
        self.needs[copy] = style
        self.copies.add(copy)
        return copy

    def _once(self, primitive: Transform | p.Map, x: Blob) -> Blob:
        return self._made.setdefault((primitive, x), Blob(primitive, x))
