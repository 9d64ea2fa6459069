"""`evaluate`: adds up the test phase's losses and metrics over a dataset."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from minidl.data import Dataset, as_dataset
from minidl.data.reading import column_names
from minidl.errors import ConfigError, DataError
from minidl.graph import Shape, Step
from minidl.layers.metrics import AUC, Accuracy, Confusion, Detailed, Fit, SecondPass
from minidl.layers.scores import Loss
from minidl.net.cache import Cache, ProgramCache
from minidl.net.classes import classes_of, expected_labels
from minidl.net.parameters import Parameters, Weights
from minidl.net.phases import Phase
from minidl.net.report import Baseline, Breakdown, Report
from minidl.net.runner import Arrays, Runner
from minidl.wiring import Graph

KEPT_VALUES = 2**24  # for a second pass. Beyond that, the net runs again.

AllGather = Callable[[Any], Sequence[Any]]  # gives each process what all of them gave it, by rank
Tally = tuple[Any, list[str]]  # a layer or a `SecondPass`, and the outputs that it reads


class Evaluator:
    def __init__(self, test: Phase, parameters: Parameters, programs: ProgramCache) -> None:
        self._test, self._parameters, self._programs = test, parameters, programs
        self._plans: Cache[frozenset[tuple[str, Shape]], _Plan] = Cache()

    def evaluate(self, data: Any, rank: int, ranks: int, all_gather: AllGather, nan_scores: bool) -> Report:
        test = self._test
        if not test.graph.scores:
            raise ConfigError("The test phase has no loss or metric to evaluate. Add one, such as md.Accuracy.")
        inputs = test.inputs(self._plan(test.inner_blobs(data)).runner.step)
        dataset = test.data if data is None else as_dataset(data, inputs, self._test.all_readings, scoring=True)
        if dataset is None:
            raise ConfigError(
                'The net has no test data. Call evaluate(data), or build it with a data layer that has phase="test".'
            )
        plan = self._plan({top: dataset.shapes[top] for top in inputs})
        if data is not None:
            dataset = dataset.with_labels(expected_labels(plan.graph, test.classes))
        weights = self._parameters.snapshot()
        dataset = dataset.only(inputs).shifted(weights.offsets_among(plan.runner.variables))
        run = _Evaluation(plan, dataset, weights, rank, ranks, all_gather)
        report = self._report(plan, run.values(nan_scores), Report({}, dataset.name, run.rows, run.skipped))
        if run.met_nan:
            report.scores.update({name: np.nan for name, score in report.items() if np.ndim(score) == 0})
        return report

    def _plan(self, shapes: Mapping[str, Shape]) -> "_Plan":
        test, changes = self._test, self._test.changes(shapes)
        return self._plans.get_or_make(
            frozenset(changes.items()),
            lambda: _Plan(
                test.rewired(test.layers, changes) if changes else test.graph, self._parameters, self._programs
            ),
        )

    def _report(self, plan: "_Plan", values: Sequence[Any], report: Report) -> Report:
        for index, ((layer, _), value) in enumerate(zip(plan.tallies, values, strict=True)):
            is_score, label = index < len(plan.graph.scores), layer.bottoms[-1]
            label = plan.graph.label_sources.get(label, label)
            part = report.breakdowns.get(label, Breakdown())
            if is_score:
                report.scores[layer.name] = float(value) if isinstance(value, Detailed) else value
            elif isinstance(layer, Confusion):
                part.confusion = value
                classes = value.ndim == 2 and label in plan.graph.labels and classes_of(label, self._test.classes)
                part.names = classes or self._columns(label, value.shape[0])
            if isinstance(value, Detailed):
                if value.rmse is not None:
                    report.fits[layer.name] = value.rmse, float(value)
                if value.baseline is not None and isinstance(layer, Accuracy):
                    part.baselines.append(Baseline(layer.name, value.baseline, layer.top_k))
                if value.each is not None and (is_score or not part.scores):
                    part.scores[layer.name if is_score else "R²"] = value.each
                    part.names = part.names or self._columns(label, len(value.each))
            if part.names or part.baselines:
                report.breakdowns[label] = part
        return report

    def _columns(self, top: str, count: int) -> Sequence[Any]:
        names = column_names(self._test.all_readings).get(top, ())
        return names if len(names) == count else range(count)


class _Plan:
    """The step that gives all that a graph's scores tally, and the details that the report shows beside them."""

    def __init__(self, graph: Graph, parameters: Parameters, programs: ProgramCache) -> None:
        self.graph = graph
        # Each label blob gets one confusion matrix: that of its last scorer, so a metric's before a loss's.
        confusions = {each.layer.bottoms[-1]: each for each in graph.details if isinstance(each.layer, Confusion)}
        fits = [each for each in graph.details if isinstance(each.layer, Fit)]
        scorings = [*graph.scores.values(), *confusions.values(), *fits]
        # A metric's own terms may hold NaN on purpose, for its `tally` to leave out.
        checked = [graph.blobs[layer.bottoms[0]] for layer, _ in scorings]
        checked += [term for layer, terms in scorings if isinstance(layer, Loss) for term in terms]
        outputs = dict.fromkeys([*checked, *(term for _, terms in scorings for term in terms)])
        names = {blob: str(index) for index, blob in enumerate(outputs)}
        self.checked = [names[blob] for blob in dict.fromkeys(checked)]
        self.tallies: list[Tally] = [(layer, [names[term] for term in terms]) for layer, terms in scorings]
        self.runner = Runner(Step({name: blob for blob, name in names.items()}), parameters.compile, programs)


class _Evaluation:
    """One call of `evaluate`. Each of `ranks` processes takes its part of each chunk."""

    def __init__(
        self, plan: _Plan, dataset: Dataset, weights: Weights, rank: int, ranks: int, all_gather: AllGather
    ) -> None:
        self._plan, self._dataset, self._weights = plan, dataset, weights
        self._rank, self._ranks, self._all_gather = rank, ranks, all_gather
        self._kept: list[Arrays] | None = []
        self.rows, self.skipped, self.met_nan = 0, 0, False

    def values(self, allow_nan: bool) -> list[Any]:
        """The result of each of the plan's tallies."""
        tallies = self._plan.tallies
        values = self._results(tallies, self._first_pass(allow_nan))
        again = {k: (value, tallies[k][1]) for k, value in enumerate(values) if isinstance(value, SecondPass)}
        if again:
            chunks = self._outputs(allow_nan) if self._kept is None else self._kept
            for index, value in zip(again, self._results(list(again.values()), chunks), strict=True):
                values[index] = value
        return values

    def _first_pass(self, allow_nan: bool) -> Iterator[Arrays]:
        wanted = {name for layer, names in self._plan.tallies if isinstance(layer, AUC) for name in names}
        room = KEPT_VALUES
        for outputs in self._outputs(allow_nan):
            room -= sum(outputs[name].size for name in wanted)
            if room < 0:
                self._kept = None
            elif self._kept is not None:
                self._kept.append({name: outputs[name] for name in wanted})
            yield outputs

    def _outputs(self, allow_nan: bool) -> Iterator[Arrays]:
        runner, self.rows, self.skipped = self._plan.runner, 0, 0
        for chunk in self._dataset.chunks(runner.chunk_rows, self._plan.graph.seed):
            self.rows, self.skipped = self.rows + chunk.rows, self.skipped + chunk.skipped
            start, stop = (chunk.rows * rank // self._ranks for rank in (self._rank, self._rank + 1))
            if start < stop:
                arrays = {top: x[start:stop] for top, x in chunk.arrays.items()}
                yield (outputs := runner.run(arrays, stop - start, self._weights))
                # After the tallies, which know when the NaN stands for a label that is out of range.
                checked = {name: outputs[name] for name in self._plan.checked}
                if allow_nan:
                    self.met_nan |= any(np.isnan(y).any() for y in checked.values())
                else:
                    runner.refuse_nan(checked, chunk, self._weights, start)

    def _results(self, tallies: Sequence[Tally], chunks: Iterable[Arrays]) -> list[Any]:
        totals: Any = []
        try:
            for outputs in chunks:
                totals = _added(totals, [each.tally(*(outputs[name] for name in names)) for each, names in tallies])
        except DataError as error:  # the other processes must raise it too, or they would wait for this one
            totals = error
        gathered, met_nan = zip(*self._all_gather((totals, self.met_nan)), strict=True)
        self.met_nan = any(met_nan)
        if errors := [each for each in gathered if isinstance(each, DataError)]:
            raise errors[0]
        return [each.result(*total) for (each, _), total in zip(tallies, reduce(_added, gathered), strict=True)]


def _added(totals: list[Any], more: list[Any]) -> list[Any]:
    """Each has the sums of every tally, or is empty if it has seen no row."""
    if not (totals and more):
        return totals or more
    return [list(map(operator.iadd, *pair)) for pair in zip(totals, more, strict=True)]
