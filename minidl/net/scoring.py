"""Adds up a graph's losses and metrics over a dataset."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from minidl.backends import Program
from minidl.data import Dataset
from minidl.graph import Step
from minidl.layers.metrics import Confusion, Fit
from minidl.net.phases import Classes, classes_of
from minidl.net.report import Report
from minidl.net.runner import Runner
from minidl.wiring import Graph

Totals = list[Sequence[Any]]  # for each scoring; empty before the first row


class Share(NamedTuple):
    """This process's part of the rows. `gather` gives each process what all of them gave it, by rank."""

    rank: int
    ranks: int
    gather: Callable[[Any], Sequence[Any]]


ALONE = Share(0, 1, lambda totals: [totals])


class Scorer:
    def __init__(self, graph: Graph, compile: Callable[[Step, int], Program]) -> None:
        self.graph = graph
        # Each label blob gets one confusion matrix: that of its last scorer, so a metric's before a loss's.
        confusions = {each.layer.bottoms[-1]: each for each in graph.details if isinstance(each.layer, Confusion)}
        fits = [each for each in graph.details if isinstance(each.layer, Fit)]
        self._scorings = [*graph.scores.values(), *confusions.values(), *fits]
        terms = dict.fromkeys(term for scoring in self._scorings for term in scoring.terms)
        self._names = {term: str(index) for index, term in enumerate(terms)}
        self.runner = Runner(Step({name: term for term, name in self._names.items()}), compile)

    def report(self, dataset: Dataset, classes: Classes, share: Share) -> Report:
        totals: Totals = []
        rows = skipped = 0
        for chunk in dataset.chunks(self.runner.chunk_rows, self.graph.seed):
            start, stop = (chunk.rows * rank // share.ranks for rank in (share.rank, share.rank + 1))
            if start < stop:
                outputs = self.runner.run({top: x[start:stop] for top, x in chunk.arrays.items()}, stop - start)
                tallies = [
                    layer.tally(*(outputs[self._names[term]] for term in terms)) for layer, terms in self._scorings
                ]
                totals = _added(totals, tallies)
            rows, skipped = rows + chunk.rows, skipped + chunk.skipped

        report = Report({}, dataset.name, rows, skipped)
        totals = reduce(_added, share.gather(totals))
        for index, ((layer, _), total) in enumerate(zip(self._scorings, totals, strict=True)):
            value = layer.result(*total)
            if index < len(self.graph.scores):
                report.scores[layer.name] = value
            elif isinstance(layer, Fit):
                report.fits[layer.name] = value
            else:
                source = self.graph.label_sources.get(layer.bottoms[-1])
                label = source or layer.bottoms[-1]
                report.confusions[label] = value
                report.classes[label] = (source and classes_of(source, classes)) or range(len(value))
        return report


def _added(totals: Totals, more: Totals) -> Totals:
    if not (totals and more):
        return totals or more
    return [list(map(operator.iadd, *pair)) for pair in zip(totals, more, strict=True)]
