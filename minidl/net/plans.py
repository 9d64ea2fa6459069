"""Which program runs which rows: one for their exact shapes, or one of a few with room for any size."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any, Generic, TypeVar

import numpy as np

from minidl.data import Chunk, Dataset, Labels, ragged
from minidl.data.ragged import Shapes
from minidl.errors import DataError, ShapeError, TooShort
from minidl.graph import Shape, Step
from minidl.graph.shapes import capacities, row_size
from minidl.graph.sizes import VariableSizeError, varying
from minidl.net.cache import Cache, ProgramCache
from minidl.net.parameters import Parameters, Weights
from minidl.net.phases import Phase
from minidl.net.runner import Runner
from minidl.wiring import Graph

EXACT_CALLS = 32  # after so many, a size gets a program of its own; sooner if they compute
EXACT_VALUES = 2**31  # so many values, which takes about as long as compiling
SPARE_ROOM = 2**24  # values in a row's blobs, from which the room to spare costs too much memory
RECENT_SIZES = 8  # whose calls are counted


class Plan(Runner):
    """A runner with the graph that it comes from, and what that expects of the data."""

    def __init__(
        self, graph: Graph, step: Step, labels: Mapping[str, Labels], parameters: Parameters, programs: ProgramCache
    ) -> None:
        super().__init__(step, parameters.compile, programs, graph.conditions)
        self.graph, self.labels = graph, labels
        self.token_counts = {name: n for name, n in graph.computed_labels.items() if name not in graph.scores}
        self.centres = [name for name in self.variables if name in parameters.centres]

    def wastes_memory(self, shapes: Shapes) -> bool:
        """Whether it has too much room for rows of these shapes."""
        used = min(
            (row_size(shapes[top]) / prod(room) for top, room in self._shapes.items() if top in shapes), default=1
        )
        return self.row_values * (1 - used) >= SPARE_ROOM


P = TypeVar("P", bound=Plan)


class Plans(Generic[P]):
    """`make` gives the plan for some `Phase.changes`.

    Noise depends on a program's capacities. So for `sampling`, earlier calls have no say in the choice.
    """

    def __init__(
        self, phase: Phase, make: Callable[[dict[str, Shape]], P], predicting: bool = False, sampling: bool = False
    ) -> None:
        self.phase, self._make, self.predicting, self._sampling = phase, make, predicting, sampling
        self._plans: Cache[frozenset, P] = Cache()
        self._inputs: Cache[frozenset, list[str]] = Cache()  # by the inner blobs that are given
        self._rooms: Cache[frozenset, tuple[Shapes, P | None]] = Cache()  # what serves each set of capacities
        self._families: Cache[frozenset, tuple[Shapes, set[tuple[str, int]]]] = Cache()  # see `for_equal_rows`
        self._work: dict[frozenset, int] = {}  # done on each of the recent sizes, the latest last

    def of(self, shapes: Shapes) -> P:
        changes = self.phase.changes(shapes)
        return self._plans.get_or_make(frozenset(changes.items()), lambda: self._make(changes))

    def inputs(self, data: Any) -> list[str]:
        """The blobs that must be read from what the caller gave."""
        inner = self.phase.inner_blobs(data)
        return self._inputs.get_or_make(frozenset(inner), lambda: self.phase.inputs(self.of(inner).step))

    def with_room(self, shapes: Shapes) -> P | None:
        """For shapes with sizes that vary, if the layers honour them."""

        def make() -> tuple[Shapes, P | None]:
            kept = [each for each in self._rooms.copy().values() if each[1] and _serves(each[0], shapes)]
            if kept and not self._sampling:
                return min(kept, key=lambda each: _values(each[0]))
            with suppress(Exception):  # users' code may fail in any way; at the exact size, the error will show
                return shapes, self.of(shapes)
            return shapes, None

        return self._rooms.get_or_make(frozenset(shapes.items()), make)[1]

    def for_equal_rows(self, shapes: Shapes, rows: int) -> tuple[P, dict[str, int]]:
        """A plan, and the sizes to feed it.

        The built size, the first other one and any that keeps coming are exact. For the rest, the axes in which sizes
        have differed from that first one are free.
        """
        key = frozenset((changes := self.phase.changes(shapes)).items())
        if not changes or key in self._plans or self._sampling:
            return self.of(shapes), {}
        shapes = {top: changes.get(top) or self.phase.row_shape(top) for top in shapes}
        family = frozenset((top, len(shape)) for top, shape in shapes.items())
        first, known = self._families.get(family, (shapes, set()))
        free = known | {(top, k) for top, shape in shapes.items() for k, n in enumerate(shape) if n != first[top][k]}
        room, sizes = _freed(shapes, free)
        plan = self.with_room(room) if free else None
        if plan and not any(each.fails(sizes) for each in plan.conditions):
            known |= free
            work = self._work.pop(key, 0) + max(rows * plan.row_values, EXACT_VALUES // EXACT_CALLS)
            self._work = dict([*self._work.copy().items(), (key, work)][-RECENT_SIZES:])
            if work < EXACT_VALUES and not plan.wastes_memory(shapes):
                return plan, sizes
        plan = self.of(shapes)
        self._families.get_or_make(family, lambda: (shapes, set()))
        return plan, {}


def _serves(room: Shapes, shapes: Shapes) -> bool:
    """Whether `room` has the same free axes, and is large enough but on average no more than twice that in each."""
    if ragged.resized(room, ragged.name_of) != ragged.resized(shapes, ragged.name_of):
        return False
    fits = all(np.greater_equal(capacities(room[top]), capacities(shape)).all() for top, shape in shapes.items())
    return fits and _values(room) <= _values(shapes) << max(len(ragged.free_axes(shape)) for shape in shapes.values())


def _values(shapes: Shapes) -> int:
    return sum(map(row_size, shapes.values()))


def _freed(shapes: Shapes, free: set[tuple[str, int]]) -> tuple[Shapes, dict[str, Any]]:
    """With a symbol on each free axis, and the symbols' values. Tops share one where their last axes are alike."""
    names: dict[tuple[int, int], str] = {}

    def size(top: str, axis: int, n: int) -> int:
        if (top, axis) not in free:
            return n
        return varying(names.setdefault((axis - len(shapes[top]), n), f"{top}:size{axis + 1}"), n)

    freed = {top: tuple(size(top, *each) for each in enumerate(shape)) for top, shape in shapes.items()}
    return ragged.roomy(freed), {name: n for (_, n), name in names.items()}


def with_sizes(chunk: Chunk, sizes: Mapping[str, int]) -> Chunk:
    """With a feed for each symbol, which is the same in all rows."""
    feeds = {name: np.full(chunk.rows, n, np.int32) for name, n in sizes.items()}
    return replace(chunk, arrays=chunk.arrays | feeds) if feeds else chunk


class Pass(Generic[P]):
    """One dataset on its way through some plans. `plan` is that of its largest rows."""

    def __init__(self, plans: Plans[P], dataset: Dataset, weights: Weights, is_checked: bool = False) -> None:
        self._plans, self.varies, self.sizes = plans, ragged.varies(dataset.shapes), dict[str, int]()
        roomy = plans.with_room(ragged.roomy(dataset.shapes)) if self.varies else None
        roomy = None if roomy and roomy.wastes_memory(dataset.shapes) else roomy
        self.is_exact = self.varies and not roomy  # so each size is compiled for
        try:
            if self.varies:
                self.plan = roomy or plans.of({top: capacities(shape) for top, shape in dataset.shapes.items()})
            else:
                self.plan, self.sizes = plans.for_equal_rows(dataset.shapes, len(dataset))
        except TooShort as error:
            raise TooShort(f"No row of {dataset.name} fits, from row 0 on. {error}") from None
        if not is_checked:
            dataset = plans.phase.prepared(dataset, self.plan.graph, self.plan.labels, plans.predicting)
        self._dataset = weights.shifted(dataset, self.plan.centres)

    def __iter__(self) -> Iterator[tuple[P, Chunk]]:
        return map(self.fed, self.chunks())

    def chunks(self) -> Iterator[Chunk]:
        return self._dataset.chunks(self._plan_for, self._plans.phase.seed, self.is_exact)

    def fed(self, chunk: Chunk) -> tuple[P, Chunk]:
        """The plan for a chunk, and the chunk with all that this must be fed."""
        return self._plan_for(chunk.shapes), with_sizes(chunk, self.sizes)

    def _plan_for(self, shapes: Shapes) -> P:
        if not self.is_exact:
            return (self.varies and self._plans.with_room(shapes)) or self.plan
        try:
            return self._plans.of(shapes)
        except VariableSizeError:
            raise
        except ShapeError as error:  # which the dataset blames on the row
            raise DataError(str(error)) from None
