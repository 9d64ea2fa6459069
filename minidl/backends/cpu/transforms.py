"""Winograd's transforms, for one tile of vectors."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import reduce

from minidl.backends.cpu.buffers import Buffer, Site, inside
from minidl.backends.cpu.code import Accumulator, Code, Vector
from minidl.backends.cpu.primitives import Along, Transform
from minidl.graph import Shape, Window
from minidl.graph.access import under_tap
from minidl.graph.index import replaced

# An output's rounding error is about 2⁻²³ of its tile's products. Below these shares of them, it is mostly error in
# one lane, or has lost too many digits in all.
_LOST_IN_ONE, _LOST_IN_ALL = 2**-20, 2**-8


def transform_tile(inputs: list[Buffer], shape: Shape, transform: Transform, sites: list[Site]) -> Iterator[Vector]:
    """The values at `sites`, which are a tile in C order. `shape` is that of the first input."""
    code, corner, (*first, last) = inputs[0].code, sites[0], transform.axes
    loaded: list[Vector] = []

    def lines(axes: Sequence[Along], site: Site) -> list[Vector]:
        """The tile's values after the transforms along `axes`, at one place along the later axes."""
        if not axes:
            loaded.append(inputs[0].load_or(site, 0))
            return loaded[-1:]
        columns = [lines(axes[:-1], each) for each in _columns(code, axes[-1], shape, site)]
        return [value for line in zip(*columns, strict=True) for value in transformed(axes[-1], line)]

    def transformed(along: Along, line: Sequence[Vector]) -> list[Vector]:
        length = len({site.position[along.axis] for site in sites})
        return [_weighted_sum(code, row, line) for row in along.matrix[:length]]

    columns = [lines(first, site) for site in _columns(code, last, shape, corner)]
    scale = reduce(Vector.__add__, (each.apply("fabs") for each in loaded)) if transform.direct else code.number(0)
    for number, line in enumerate(zip(*columns, strict=True)):
        values = transformed(last, line)
        if transform.direct:
            totals = [Accumulator(code, value) for value in values]
            with code.when(_is_inaccurate(code, values, scale, corner.width)):
                _convolve(inputs[1], inputs[2], transform.direct, sites[number * len(values) :][: len(values)], totals)
            values = [total.get() for total in totals]
        yield from values


def _columns(code: Code, along: Along, shape: Shape, corner: Site) -> Iterator[Site]:
    """What the tile at `corner` reads along one axis."""
    tile, _ = code.divide(corner.position[along.axis], len(along.matrix))
    reach, size = (along.size + along.trim - 1) // len(along.matrix) * along.step, shape[along.axis]
    for first in range(-along.pad, len(along.matrix[0]) - along.pad):
        index = tile * along.step + first
        guards = [] if 0 <= first < size and 0 <= first + reach < size else [(index, size)]
        yield corner.at(replaced(corner.position, along.axis, index), *guards)


def _weighted_sum(code: Code, factors: tuple[float, ...], values: Sequence[Vector]) -> Vector:
    """Winograd's points come in pairs ±p. Grouped like this, the rows of a matrix share half of their work."""
    terms = [(column, factor, values[column]) for column, factor in enumerate(factors) if factor]
    halves: tuple[list[tuple[float, Vector]], ...] = [], []
    while terms:
        (column, factor, value), *terms = terms
        if column % 2 and terms and terms[0][0] == column + 1 and abs(terms[0][1]) == abs(factor):
            (_, other_factor, other), *terms = terms
            value = value + other if other_factor == factor else value - other
        halves[column % 2].append((factor, value))

    result = None
    for half in filter(None, halves):
        scale, total = half[-1]
        for factor, value in half[:-1]:
            total = value.multiply_add(factor / scale, total)
        result = total * scale if result is None else total.multiply_add(scale, result)
    return result or code.number(0)


def _is_inaccurate(code: Code, outputs: list[Vector], scale: Vector, width: int) -> str:
    """Whether an output is tiny beside the `scale` of the products that it is the difference of, or that is not finite.

    Each product mixes all the inputs of its tile. So where a window sees only zeros, or lies next to a huge value, its
    output would be the neighbours' rounding error. That would open a ReLU that should be shut.
    """
    least = reduce(lambda a, b: code.select(a.compare("olt", b), a, b), (each.apply("fabs") for each in outputs))
    in_one = code.any(least.compare("ult", scale * _LOST_IN_ONE), width)
    in_some, not_in_all = (code.any(least.compare(sign, scale * _LOST_IN_ALL), width) for sign in ("olt", "ogt"))
    return code.value(f"or i1 {in_one}, " + code.value(f"icmp ugt i1 {in_some}, {not_in_all}"))


def _convolve(x: Buffer, weight: Buffer, window: Window, sites: list[Site], totals: list[Accumulator]) -> None:
    code, (row, filters, *_) = x.code, sites[0].position
    for total in totals:
        total.set(0)
    with ExitStack() as loops:
        tap = tuple(loops.enter_context(code.loop(size)) for size in window.kernel)
        # Taps in the padding read the nearest value, and are dropped after the loop over channels.
        taps = [under_tap(window, site.position, tap) for site in sites]
        nearest = [
            tuple(code.least(code.greatest(at, 0), n - 1) for at, n in zip(each.position[2:], window.size, strict=True))
            for each in taps
        ]
        sums = [Accumulator(code, total.get()) for total in totals]
        with code.loop(x.layout.shape[1]) as channel:
            factor = weight.load(sites[0].at((filters, channel, *tap)))
            for position, total in zip(nearest, sums, strict=True):
                total.set(x.load(Site((row, channel, *position))).multiply_add(factor, total.get()))
        for (position, guards), total, more in zip(taps, totals, sums, strict=True):
            total.set(code.select(inside(code, Site(position, guards=guards)), more.get(), total.get()))
