"""Which loop of a matrix product the vectors run along."""

import math
from typing import NamedTuple

from minidl.backends.cpu.formats import Formats, fastest_axis
from minidl.backends.cpu.processor import Processor
from minidl.graph import Blob
from minidl.graph.index import Nest, Position, variables_in
from minidl.graph.shapes import size_of

_WORTH_TRANSPOSING = 512  # uses of each value of a weight in one step
# Multiply-adds that take as long as transposing one value, and as its readers take to fetch it with a stride.
_TRANSPOSING, _STRIDED = 16, 256


class Lanes(NamedTuple):
    """The result's lanes run along `loop`, and so over input `side`. With `dot`, both inputs' run along that sum."""

    side: int
    loop: str
    dot: str | None = None


class LaneChooser:
    """A weight and its gradient lie as the first product that reads the weight wants."""

    def __init__(self, processor: Processor, rows: int, formats: Formats) -> None:
        self._processor, self._rows, self._formats = processor, rows, formats
        self._usual: dict[frozenset[tuple[str, int]], str] = {}  # by the loops over a weight

    def choose(self, blob: Blob, nest: Nest) -> Lanes | None:
        """None if the product uses each value of one input only once, so that tiles would gain nothing."""
        positions = nest.a, nest.b
        own = [variables_in(positions[side]) - variables_in(positions[1 - side]) - set(nest.summed) for side in (0, 1)]
        if not (nest.summed and all(own)):
            return None
        choices = [Lanes(side, loop) for side in (1, 0) for loop in sorted(own[side] - {"r"})]
        side = next((side for side in (1, 0) if not blob.inputs[side].has_rows), None)
        if side is None and blob.has_rows:
            return min(choices, key=lambda lanes: self._cost(blob, nest, lanes))

        weight = nest.out if side is None else positions[side]
        loops = frozenset(loop for loop in nest.loops if loop[0] in variables_in(weight))
        usual = self._usual.get(loops, "")
        # Transposing a weight that is used little would cost as much as the product. So the input's gradient reads it
        # as it lies, if that makes long enough vectors.
        is_long = list(nest.summed) == [usual] and nest.summed[usual] >= 4 * self._processor.lanes
        if is_long and self._uses(nest, weight) * blob.repeats < _WORTH_TRANSPOSING:
            choices = [lanes._replace(dot=usual) for lanes in choices if lanes.side == side]
        choices = [lanes for lanes in choices if lanes.loop == usual] or choices
        best = min(choices, key=lambda lanes: self._cost(blob, nest, lanes))
        self._usual.setdefault(loops, best.loop)
        return best

    def _cost(self, blob: Blob, nest: Nest, lanes: Lanes) -> float:
        """Of one multiply-add."""
        x, position, size = blob.inputs[lanes.side], (nest.a, nest.b)[lanes.side], nest.sizes[lanes.loop]
        cost, terms = self._processor.vectors(size) * self._processor.lanes / size, abs(math.prod(nest.summed.values()))
        found = self._formats.inferred(x)
        if found and not position[fastest_axis(x, found)].factor(lanes.loop):
            cost += _TRANSPOSING / self._uses(nest, position)
        # Readers expect the lanes on a weight's outputs if there is a weight, and else on the last axis.
        if x.has_rows and not blob.inputs[1 - lanes.side].has_rows:
            cost += _STRIDED / 4 / terms
        if not nest.out[-1 if x.has_rows else min(1, len(nest.out) - 1)].factor(lanes.loop):
            cost += _STRIDED / terms
        return cost

    def _uses(self, nest: Nest, position: Position) -> int:
        """Of each value of the input at `position`."""
        return size_of(tuple(size for name, size in nest.loops if name not in variables_in(position)), self._rows)
