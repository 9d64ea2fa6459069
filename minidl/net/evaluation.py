"""`evaluate`: adds up the test phase's losses and metrics over a dataset."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from minidl.data import Chunk, Dataset, as_dataset
from minidl.data.reading import column_names
from minidl.errors import ConfigError, DataError, MinidlError, ShapeError
from minidl.graph import Blob, Shape, Step
from minidl.graph.shapes import capacities
from minidl.layers import Layer
from minidl.layers.data import DataLayer
from minidl.layers.metrics import AUC, SecondPass
from minidl.layers.scores import Loss, Score, row_sum
from minidl.net.cache import ProgramCache
from minidl.net.classes import expected_labels
from minidl.net.parameters import Parameters, Weights
from minidl.net.phases import Phase
from minidl.net.plans import Pass, Plan, Plans, with_sizes
from minidl.net.prediction import Predictor
from minidl.net.report import Report, filled, tallied
from minidl.net.runner import Runner, has_nan
from minidl.net.tiling.slabs import Slabs
from minidl.net.tiling.tiles import OVERLAP, Tiles, Tiling, whole_rows
from minidl.system import enough_memory

KEPT_VALUES = 2**24  # for a second pass. Beyond that, the net runs again.

AllGather = Callable[[Any], Sequence[Any]]  # gives each process what all of them gave it, by rank
Terms = list[list[np.ndarray]]  # for each tally


class Evaluator:
    def __init__(self, test: Phase, predictor: Predictor, parameters: Parameters, programs: ProgramCache) -> None:
        self._test, self._predictor, self._parameters = test, predictor, parameters
        self._plan = partial(_Plan, test, parameters, programs)
        self._plans = Plans(test, partial(self._plan, test.layers))

    @enough_memory()
    def evaluate(
        self,
        data: Any = None,
        sizes: Any = None,
        tile: Any = None,
        overlap: Any = OVERLAP,
        weights: Weights | None = None,
        shard: tuple[int, int] = (0, 1),
        all_gather: AllGather = lambda x: [x],
        nan_scores: bool = False,
    ) -> Report:
        """With a `shard`, a rank and their number, each process scores its part of the rows, and all get the report.

        With `nan_scores`, a row whose result is NaN is no error, and makes every score NaN.
        """
        test, weights = self._test, self._parameters.snapshot() if weights is None else weights
        if not test.graph.scores:
            raise ConfigError("The test phase has no loss or metric to evaluate. Add one, such as md.Accuracy.")
        if data is None and sizes is not None:
            raise ConfigError("sizes= is for the rows that evaluate is given. Give those too, or leave it out.")
        inputs = self._plans.inputs(data)
        dataset = test.data if data is None else as_dataset(data, inputs, test.all_readings, scoring=True, sizes=sizes)
        if dataset is None:
            raise ConfigError(
                'The net has no test data. Call evaluate(data), or build it with a data layer that has phase="test".'
            )
        dataset, is_checked = dataset.only(inputs).changed(shard=shard), data is None
        chunks: Pass[_Plan] | _TiledPass
        if (tiling := Tiling.of(tile, overlap, test, dataset.shapes)) and tiling.cuts(dataset.shapes) and self._blended:
            tiles = self._predictor.tiles(self._blended, tiling, dataset.shapes, weights, allow_nan=nan_scores)
            chunks = _TiledPass(self._after_blending, tiles, dataset, weights, is_checked)
        else:
            chunks = Pass(self._plans, dataset, weights, is_checked)
        run = _Evaluation(chunks, weights, all_gather)
        values, columns = run.values(nan_scores), column_names(test.all_readings)
        report = Report({}, dataset.name, run.rows, len(dataset) - run.rows)
        report = filled(report, chunks.plan.graph, values, test.classes, columns)
        if run.met_nan:
            report.scores.update({name: np.nan for name, score in report.items() if np.ndim(score) == 0})
        return report

    @cached_property
    def _blended(self) -> tuple[str, ...]:
        """The blobs that come from tiles: what is scored, and any target that the net learns too."""
        graph, layers = self._test.graph, self._test.layers
        learnt = {each.name for each in graph.learnt}
        predictions = {top for layer in layers if isinstance(layer, Loss) for top in layer.tops}
        read = (each for layer in layers if isinstance(layer, Score) for each in enumerate(layer.bottoms))
        return tuple(
            {
                name: None
                for place, name in read
                if name not in predictions
                and name not in self._test.shapes
                and (place == 0 or not learnt.isdisjoint(Step({name: graph.blobs[name]}).variables()))
            }
        )

    @cached_property
    def _after_blending(self) -> "Plans[_Plan]":
        """For the losses and metrics, and the layers that make their targets, which all run on whole rows."""
        wanted, layers = set[str](), list[Layer]()
        for layer in reversed(self._test.layers):
            if isinstance(layer, Score) or not wanted.isdisjoint(layer.tops):
                wanted |= {*layer.bottoms, *layer.consults} - {*self._blended}
                layers.append(layer)
        layers = [DataLayer(tops=self._blended), *reversed(layers)]
        return Plans(self._test, partial(self._plan, layers, in_slabs=True))


class _Plan(Plan):
    """The step that gives all that a graph's scores tally, and the details that the report shows beside them.

    Blended rows may be very large, and so go `in_slabs` where they can.
    """

    def __init__(
        self,
        test: Phase,
        parameters: Parameters,
        programs: ProgramCache,
        layers: Sequence[Layer],
        changes: Mapping[str, Shape],
        in_slabs: bool = False,
    ) -> None:
        graph = test.rewired(layers, changes) if changes else test.graph
        scorings = [(layer, self._terms(layer, terms)) for layer, terms in tallied(graph)]
        # A metric's own terms may hold NaN on purpose, for its `tally` to leave out.
        checked = [graph.blobs[layer.bottoms[0]] for layer, _ in scorings]
        checked += [term for layer, terms in scorings if isinstance(layer, Loss) for term in terms]
        outputs = dict.fromkeys([*checked, *(term for _, terms in scorings for term in terms)])
        names = {blob: str(index) for index, blob in enumerate(outputs)}
        self.checked = [names[blob] for blob in dict.fromkeys(checked)]
        self.tallies = [(layer, [names[term] for term in terms]) for layer, terms in scorings]
        step = Step({name: blob for blob, name in names.items()})
        super().__init__(graph, step, expected_labels(graph, test.classes), parameters, programs)
        self.slabs, plan_for = None, partial(_Plan, test, parameters, programs, layers)
        if in_slabs and not self._sizes:
            with suppress(MinidlError):  # then it runs in one piece
                runner = partial(Runner, compile=parameters.compile, programs=programs)
                self.slabs = Slabs(step, self._shapes, lambda shapes: plan_for(shapes).step, runner)

    def _terms(self, layer: Score, terms: tuple[Blob, ...]) -> tuple[Blob, ...]:
        """A weighted mean needs only the sums of each row, and no value for each position."""
        is_mean = isinstance(layer, Loss) and type(layer).tally is Score.tally and len(terms) == 2
        return tuple(row_sum(y) if y.ndim > 2 else y for y in terms) if is_mean else terms


class _TiledPass:
    """As a `Pass`, whose `plans` are fed the blended results of whole rows."""

    def __init__(self, plans: Plans[_Plan], tiles: Tiles, dataset: Dataset, weights: Weights, is_checked: bool) -> None:
        self._plans, self._tiles, test = plans, tiles, plans.phase
        blended = tiles.result_shapes()
        feeds = plans.inputs(blended)
        self._targets = [top for top in dataset.shapes if top in feeds and top not in blended]
        self.plan = plans.of(blended | {top: capacities(dataset.shapes[top]) for top in self._targets})
        if not is_checked:
            dataset = test.prepared(
                dataset.expecting(tokens=tiles.plan.graph.tokens), self.plan.graph, self.plan.labels
            )
        self._dataset = weights.shifted(dataset, [*tiles.plan.centres, *self.plan.centres])

    def chunks(self) -> Iterator[Chunk]:
        return whole_rows(self._dataset, self._plans.phase.seed)

    def fed(self, chunk: Chunk) -> tuple[_Plan, Chunk]:
        arrays = {top: chunk.arrays[top] for top in self._targets} | self._tiles.run(chunk, lambda name, y: {name: y})
        plan, sizes = self._plans.for_equal_rows({top: x.shape[1:] for top, x in arrays.items()}, chunk.rows)
        return plan, with_sizes(replace(chunk, arrays=arrays), sizes)


class _Evaluation:
    """One call of `evaluate`. Each process reads and scores its shard of the rows."""

    def __init__(self, chunks: Pass[_Plan] | _TiledPass, weights: Weights, all_gather: AllGather) -> None:
        self._chunks, self._plan, self._weights = chunks, chunks.plan, weights
        self._all_gather = all_gather
        self._kept: list[Terms] | None = []
        self.rows, self._own_rows, self.met_nan = 0, 0, False

    def values(self, allow_nan: bool) -> list[Any]:
        """The result of each of the plan's tallies."""
        layers = dict(enumerate(layer for layer, _ in self._plan.tallies))
        values = self._results(layers, self._first_pass(allow_nan))
        if again := {index: value for index, value in values.items() if isinstance(value, SecondPass)}:
            values |= self._results(again, self._outputs(allow_nan) if self._kept is None else self._kept)
        return list(values.values())

    def _first_pass(self, allow_nan: bool) -> Iterator[Terms]:
        room = KEPT_VALUES
        for terms in self._outputs(allow_nan):
            wanted = [each * isinstance(layer, AUC) for each, (layer, _) in zip(terms, self._plan.tallies, strict=True)]
            room -= sum(y.size for each in wanted for y in each)
            if room < 0:
                self._kept = None
            elif self._kept is not None and any(wanted):
                self._kept.append(wanted)
            yield terms

    def _outputs(self, allow_nan: bool) -> Iterator[Terms]:
        """Each item has the outputs of some rows of one size, as each tally takes them."""
        for chunk in self._chunks.chunks():
            self._own_rows += chunk.rows
            yield from self._of_chunk(*self._chunks.fed(chunk), allow_nan)

    def _of_chunk(self, plan: _Plan, chunk: Chunk, allow_nan: bool) -> Iterator[Terms]:
        run = plan.slabs.run if plan.slabs else partial(plan.run, alone=False)
        found = run(chunk.arrays, chunk.rows, self._weights)
        for index, outputs in plan.by_size(found, chunk.arrays):
            terms = [[outputs[name] for name in names] for _, names in plan.tallies]
            yield terms
            terms.clear()  # so that a large row is gone before the next is made
            # After the tallies, which know when the NaN stands for a label that is out of range.
            checked = {name: outputs[name] for name in plan.checked}
            if allow_nan:
                self.met_nan |= any(map(has_nan, checked.values()))
            else:
                plan.refuse_nan(checked, chunk, index, self._weights)

    def _results(self, tallies: Mapping[int, Any], chunks: Iterable[Terms]) -> dict[int, Any]:
        """Each tally is a layer or a `SecondPass`."""

        def added(totals: list[Any], more: list[Any]) -> list[Any]:  # either is empty if it has seen no row
            return list(map(_added, tallies.values(), totals, more)) if totals and more else totals or more

        totals: Any = []
        try:
            for terms in chunks:
                totals = added(totals, [each.tally(*terms[index]) for index, each in tallies.items()])
        except MinidlError as error:  # the other processes must raise it too, or they would wait for this one
            totals = error
        gathered, met_nan, rows = zip(*self._all_gather((totals, self.met_nan, self._own_rows)), strict=True)
        self.met_nan, self.rows = any(met_nan), self.rows or sum(rows)
        if errors := [each for each in gathered if isinstance(each, MinidlError)]:
            raise errors[0]
        if not self.rows:
            raise DataError("All the test rows are bad: each has a missing or infinite value, or an unfit size.")
        return {k: tallies[k].result(*total) for k, total in zip(tallies, reduce(added, gathered), strict=True)}


def _added(layer: Any, totals: Sequence[Any], more: Sequence[Any]) -> list[Any]:
    if any(isinstance(a, np.ndarray) and a.shape != np.shape(b) for a, b in zip(totals, more, strict=True)):
        raise ShapeError(
            f"{layer} keeps a total for each entry along an axis whose size differs from row to row. If that is axis "
            "1, give its bottoms an axis of channels before it, with md.Reshape(shape=(1, -1))."
        )
    return list(map(operator.iadd, totals, more))
