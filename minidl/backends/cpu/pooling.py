"""Pooling and its gradient, for one vector of the result."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import reduce

from minidl.backends.cpu.buffers import Buffer, Site, inside
from minidl.backends.cpu.code import Accumulator, Code, Vector
from minidl.graph import Window
from minidl.graph.access import Covering, under_tap
from minidl.graph.index import Index, Position, offset

_UNROLL_UP_TO = 32


def pool(x: Buffer, mode: str, window: Window, site: Site) -> Vector:
    join, neutral = (_sum, 0) if mode == "sum" else (_largest, -math.inf)
    return _fold(x.code, window.kernel, lambda tap: x.load_or(_under(tap, window, site), neutral), join, neutral)


def argmax(x: Buffer, best: Vector, window: Window, site: Site) -> Vector:
    code = x.code

    def term(tap: Position) -> Vector:
        source = _under(tap, window, site)
        wins = code.both(inside(code, source), x.load(source).compare("oeq", best))
        return code.select(wins, _number(code, tap, window), math.inf)

    def least(values: Sequence[Vector]) -> Vector:
        return _pairwise(values, lambda a, b: code.select(a.compare("olt", b), a, b))

    first = _fold(code, window.kernel, term, least, math.inf)
    return code.select(first.compare("olt", math.inf), first, 0)


def unpool(inputs: list[Buffer], window: Window, site: Site) -> Vector:
    """Gathers from each window that covers the site."""
    code = inputs[0].code
    covering = Covering(window, site.position, code.divide)

    def term(back: Position) -> Vector:
        (position, guards), tap = covering.nth(back)
        source = site.at(position, *guards)
        y, *winners = (each.load(source) for each in inputs)
        masks = [each.compare("oeq", _number(code, tap, window)) for each in winners]
        return code.select(reduce(code.both, masks, inside(code, source)), y, 0)

    return _fold(code, covering.counts, term, _sum, 0)


def _under(tap: Position, window: Window, site: Site) -> Site:
    position, guards = under_tap(window, site.position, tap)
    return site.at(position, *guards)


def _number(code: Code, tap: Position, window: Window) -> Vector:
    number = offset(tap, window.kernel)
    return code.by_lane(number).floats("sitofp") if number.terms else code.number(number.constant)


def _fold(
    code: Code,
    counts: Sequence[int],
    term: Callable[[Position], Vector],
    join: Callable[[Sequence[Vector]], Vector],
    neutral: float,
) -> Vector:
    """Joins a term for each index below `counts`. The inner axes are written out, as far as code stays short."""
    looped = next(axis for axis in range(len(counts) + 1) if math.prod(counts[axis:]) <= _UNROLL_UP_TO)
    total = Accumulator(code, neutral)
    with ExitStack() as loops:
        outer = [loops.enter_context(code.loop(count)) for count in counts[:looped]]
        terms = [term((*outer, *map(Index, inner))) for inner in itertools.product(*map(range, counts[looped:]))]
        total.set(join([*terms, total.get()] if looped or not terms else terms))
    return total.get()


def _pairwise(values: Sequence[Vector], join: Callable[[Vector, Vector], Vector]) -> Vector:
    """A tree rather than a chain, so that the processor need not wait for each join in turn."""
    half = len(values) // 2
    return join(_pairwise(values[:half], join), _pairwise(values[half:], join)) if half else values[0]


def _sum(values: Sequence[Vector]) -> Vector:
    return _pairwise(values, Vector.__add__)


def _largest(values: Sequence[Vector]) -> Vector:
    """The processor's own maximum can drop a NaN, so those are looked for separately, two values at a time."""
    code = values[0].code
    largest = _pairwise(values, lambda a, b: code.select(a.compare("ogt", b), a, b))
    pairs = zip(values[::2], [*values[1::2], values[-1]], strict=False)
    return code.select(reduce(code.both, (a.compare("ord", b) for a, b in pairs)), largest, math.nan)
