"""The three products of a convolution, in any rank, as one kind of matrix product over lists of axes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import gcd, prod
from typing import NamedTuple

from minidl.backends.gpu.code import Index, Position, Scope, all_of, bounds, offset
from minidl.backends.gpu.values import tap_position
from minidl.graph import ROWS, Shape, Window, primitives as p
from minidl.graph.primitives import ceil_div

Axes = dict[str, int]
Digits = Mapping[str, Index]


class Access(NamedTuple):
    position: Position
    shape: Shape


def taps_reaching(window: Window) -> Shape:
    """The most taps that lie on one input position, along each axis. A stride skips the others."""
    axes = zip(window.kernel, window.stride, window.dilation, strict=True)
    return tuple(ceil_div(kernel, stride // gcd(stride, dilation)) for kernel, stride, dilation in axes)


def reaching(
    scope: Scope, window: Window, coarse: Sequence[Index], phase: Sequence[Index], nth: Sequence[Index]
) -> tuple[Position, Position]:
    """The output and the tap that are the `nth` to lie on the input `coarse * stride + phase`.

    Where there are fewer, one of them is out of bounds.
    """
    outs, taps = [], []
    for axis, (stride, dilation, pad) in enumerate(zip(window.stride, window.dilation, window.pad, strict=True)):
        common, kernel = gcd(stride, dilation), window.kernel[axis]
        period, first, shift = stride // common, Index(), Index() + pad
        if stride > 1:
            # The first tap solves tap * dilation = phase + pad, modulo the stride.
            target, inverse = phase[axis] + pad % stride, pow(int(dilation // common), -1, int(period))
            name = scope.let("I", f"{target} % {common} ? {kernel} : {target} / {common} * {inverse} % {period}")
            first = Index.named(name, period if common == 1 else max(period, kernel + 1))
            moved = phase[axis] + pad + first * -dilation
            shift = Index(((scope.let("I", f"{moved} / {stride}"), 1),), 0, moved.low // stride, moved.high // stride)
        outs.append(coarse[axis] + shift + nth[axis] * -(dilation // common))
        taps.append(first + nth[axis] * period)
    return tuple(outs), tuple(taps)


@dataclass(frozen=True)
class Product:
    """For each `batch`, `result[m, n]` is the sum over `k` of `a[m, k] * b[n, k]`.

    The axes: r row, g group, c channel, f filter, and for each spatial axis o output and t tap. The input's gradient
    has q and s, for the input `q * stride + s`, and there t counts only the taps that reach that input.
    """

    primitive: p.Convolution
    batch: Axes
    m: Axes
    n: Axes
    k: Axes
    operands: tuple[int, int] = (0, 1)  # which inputs a and b are

    @classmethod
    def of(cls, primitive: p.Convolution) -> "Product":
        window = primitive.window
        if window == Window.covering(window.size):  # an inner product, whose input is one long axis
            primitive = replace(primitive, window=Window.covering(()), channels=primitive.channels * prod(window.size))
            window = primitive.window

        def spatial(letter: str, sizes: Sequence[int]) -> Axes:
            return {f"{letter}{axis}": size for axis, size in enumerate(sizes)}

        groups, rows = {"g": primitive.groups}, {"r": ROWS}
        channels, filters = {"c": primitive.w_shape[1]}, {"f": primitive.filters // primitive.groups}
        outputs, inputs = rows | spatial("o", window.out), channels | spatial("t", window.kernel)
        if isinstance(primitive, p.ConvolveWeight):
            return cls(primitive, groups, inputs, filters, outputs)
        if isinstance(primitive, p.Convolve):
            product, positions = cls(primitive, groups, outputs, filters, inputs), prod(window.out)
        else:
            coarse = rows | spatial("q", list(map(ceil_div, window.size, window.stride)))
            batch, terms = groups | spatial("s", window.stride), filters | spatial("t", taps_reaching(window))
            product, positions = cls(primitive, batch, coarse, channels, terms), prod(window.size)
        # Stores run along m, so it must hold the result's last axis.
        return product if positions > 1 else replace(product, m=product.n, n=product.m, operands=(1, 0))

    def accesses(self, scope: Scope, digits: Digits) -> tuple[Access, Access, Access]:
        """Where a, b and the result lie. Axes that `digits` leaves out are at 0."""
        window, groups = self.primitive.window, self.primitive.groups
        r, g, c, f = (digits.get(letter, Index()) for letter in "rgcf")
        o, t, q, s = (tuple(digits.get(f"{letter}{a}", Index()) for a in range(window.rank)) for letter in "otqs")
        if isinstance(self.primitive, p.ConvolveBack):
            o, t = reaching(scope, window, q, s, t)
            i = tuple(coarse * stride + phase for coarse, stride, phase in zip(q, window.stride, s, strict=True))
        else:
            i = tap_position(window, o, t)
        channels, filters = self.primitive.channels // groups, self.primitive.filters // groups
        x = Access((r, g, c, *i), (ROWS, groups, channels, *window.size))
        w = Access((g, f, c, *t), (groups, filters, channels, *window.kernel))
        y = Access((r, g, f, *o), (ROWS, groups, filters, *window.out))
        *inputs, result = {p.Convolve: (x, w, y), p.ConvolveBack: (y, w, x), p.ConvolveWeight: (x, y, w)}[
            type(self.primitive)
        ]
        return inputs[self.operands[0]], inputs[self.operands[1]], result

    def runs_along_k(self, side: int) -> bool:
        """Whether the neighbours in memory of a (side 0) or b (side 1) are terms of the same sum."""
        own = (self.m, self.n)[side]
        access = self.accesses(Scope(), _named(own | self.k))[side]
        strides = {name: abs(stride) for name, stride in offset(*access).terms}
        along, across = (min((strides[a] for a in axes if a in strides), default=1 << 62) for axes in (self.k, own))
        if isinstance(self.primitive, p.ConvolveWeight):
            return along <= across or prod(self.primitive.window.out) >= 8
        return along < across and (self.operands[side] == 1 or "r" in self.n)

    def term(self, scope: Scope, pointers: Sequence[str]) -> str:
        """Term `r` of the result's element `at`, for products too thin for tiles."""
        outer = self.batch | self.m | self.n
        position, shape = self.accesses(Scope(), _named(outer))[2]
        digits = _digits(scope, "r", self.k)
        for index, found in zip(position, scope.position("at", shape), strict=True):
            for name, unit in index.terms:
                digits[name] = scope.digit(found, unit, outer[name], is_first=name[0] != "s")
        loads = [
            scope.let("float", f"{all_of(bounds(*access))} ? {pointer}[{offset(*access)}] : 0.0f")
            for access, pointer in zip(self.accesses(scope, digits), pointers, strict=False)
        ]
        return " * ".join(loads)

    def finder(self, side: int, pointer: str, box: Shape) -> str:
        """The lambda that finds an element of a or b. Each step covers a `box` of the axes in k.

        So `k` means the same taps in every step, and most of an address and of its bounds is worked out once.
        """
        scope = Scope()
        digits = _digits(scope, "batch", self.batch) | _digits(scope, "column", (self.m, self.n)[side])
        counts = tuple(
            size if size == ROWS else ceil_div(size, b) for size, b in zip(self.k.values(), box, strict=True)
        )
        corner, inner = scope.position("step", counts), scope.position("k", box)
        tests = []
        for axis, (name, size) in enumerate(self.k.items()):
            index = corner[axis] * box[axis] + inner[axis]
            tests += [f"{index} < rows"] if size == ROWS and box[axis] > 1 else bounds([index], (size,))
            digits[name] = replace(index, high=max(size - 1, 0))
        access = self.accesses(scope, digits)[side]
        element = f"Element{{{pointer} + {offset(*access)}, (bool)({all_of(tests + bounds(*access))})}}"
        return scope.function("I batch, I column, I step, int k", element)

    def steps_code(self, box: Shape) -> str:
        axes = zip(self.k.values(), box, strict=True)
        return " * ".join(
            f"(((I)rows + {b - 1}) / {b})" if size == ROWS else str(ceil_div(size, b)) for size, b in axes
        )

    def locator(self) -> str:
        """The lambda that finds an element of the result."""
        scope = Scope()
        digits = _digits(scope, "batch", self.batch) | _digits(scope, "m", self.m) | _digits(scope, "n", self.n)
        result = self.accesses(scope, digits)[2]
        return scope.function("I batch, I m, I n", f"{all_of(bounds(*result))} ? (I){offset(*result)} : -1")


def _named(axes: Axes) -> dict[str, Index]:
    return {name: Index.named(name, size) for name, size in axes.items()}


def _digits(scope: Scope, number: str, axes: Axes) -> dict[str, Index]:
    return dict(zip(axes, scope.position(number, tuple(axes.values())), strict=True))
