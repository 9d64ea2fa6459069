"""Winograd's transforms, for one tile of vectors."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import reduce
from typing import NamedTuple

import numpy as np

from minidl.backends.cpu.buffers import Buffer, Site, inside
from minidl.backends.cpu.code import Accumulator, Code, Vector
from minidl.backends.cpu.primitives import Along, Transform
from minidl.graph import Shape, Window
from minidl.graph.access import under_tap
from minidl.graph.index import replaced

# An output's rounding error is about 2⁻²³ of its tile's products. Below these shares of them, it is mostly error in
# one lane, or has lost too many digits in all.
_LOST_IN_ONE, _LOST_IN_ALL = 2**-20, 2**-8


def transform_tile(
    inputs: list[Buffer], shape: Shape, transform: Transform, sites: list[Site]
) -> Iterator[tuple[Site, Vector]]:
    """The values at `sites`, which are a tile. `shape` is that of the first input."""
    code, corner = inputs[0].code, sites[0]
    at = {
        tuple((site.position[a.axis] - corner.position[a.axis]).constant for a in transform.axes): site
        for site in sites
    }
    lengths = [1 + last for last in max(at)]
    for *first, last in itertools.product(*map(_phases, transform.axes, lengths)):
        loaded: list[Vector] = []
        columns = [_lines(inputs[0], shape, first, site, loaded) for site in _columns(code, last, shape, corner)]
        scale = reduce(Vector.__add__, (each.apply("fabs") for each in loaded)) if transform.direct else None
        for place, line in zip(
            itertools.product(*(each.rows for each in first)), zip(*columns, strict=True), strict=True
        ):
            here, values = [at[(*place, row)] for row in last.rows], last.applied(line)
            if transform.direct and scale:
                totals = [Accumulator(code, value) for value in values]
                with code.when(_is_inaccurate(code, values, scale, corner.width)):
                    _convolve(inputs[1], inputs[2], transform.direct, here, totals)
                values = [total.get() for total in totals]
            yield from zip(here, values, strict=True)


class _Phase(NamedTuple):
    """Some rows of a matrix, and the columns that they alone read. One phase at a time fits in the registers."""

    along: Along
    rows: list[int]
    columns: list[int]

    def applied(self, line: Sequence[Vector]) -> list[Vector]:
        matrix = ([self.along.matrix[row][column] for column in self.columns] for row in self.rows)
        return [_weighted_sum(line[0].code, factors, line) for factors in matrix]


def _phases(along: Along, length: int) -> Iterator[_Phase]:
    used = np.array(along.matrix[:length]) != 0
    linked = np.linalg.matrix_power(used @ used.T, length)
    for rows in np.unique(linked, axis=0):
        yield _Phase(along, np.flatnonzero(rows).tolist(), np.flatnonzero(used[rows].any(0)).tolist())


def _lines(x: Buffer, shape: Shape, phases: Sequence[_Phase], site: Site, loaded: list[Vector]) -> list[Vector]:
    """A tile after the transforms along some axes, at one place along the later ones. Notes what it has `loaded`."""
    if not phases:
        loaded.append(x.load_or(site, 0))
        return loaded[-1:]
    columns = [_lines(x, shape, phases[:-1], each, loaded) for each in _columns(x.code, phases[-1], shape, site)]
    return [value for line in zip(*columns, strict=True) for value in phases[-1].applied(line)]


def _columns(code: Code, phase: _Phase, shape: Shape, corner: Site) -> Iterator[Site]:
    """What the tile at `corner` reads along one axis."""
    along = phase.along
    tile, _ = code.divide(corner.position[along.axis], len(along.matrix))
    reach, size = (along.size + along.trim - 1) // len(along.matrix) * along.step, shape[along.axis]
    for first in (column - along.pad for column in phase.columns):
        index = tile * along.step + first
        guards = [] if 0 <= first < size and 0 <= first + reach < size else [(index, size)]
        yield corner.at(replaced(corner.position, along.axis, index), *guards)


def _weighted_sum(code: Code, factors: Sequence[float], values: Sequence[Vector]) -> Vector:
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
    groups = x.layout.shape[1] // (channels := weight.layout.shape[1])
    first_channels = code.by_lane(filters).operate("udiv", weight.layout.shape[0] // groups) * channels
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
        with code.loop(channels) as channel:
            factor = weight.load(sites[0].at((filters, channel, *tap)))
            for position, total in zip(nearest, sums, strict=True):
                site = sites[0].at((row, channel, *position))
                value = x.load(site) if groups == 1 else x.load_along(site, 1, first_channels)
                total.set(value.multiply_add(factor, total.get()))
        for (position, guards), total, more in zip(taps, totals, sums, strict=True):
            total.set(code.select(inside(code, Site(position, guards=guards)), more.get(), total.get()))
