"""One step of training as a graph: forward, gradients and updates."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from minidl.graph import Blob, Origin, Shape, Step, gradients, made_by, ops
from minidl.graph.primitives import Feed, Variable
from minidl.layers.scope import Parameter
from minidl.solver.averaging import AVERAGE
from minidl.solver.methods import Method, MethodScope, Table
from minidl.solver.schedules import Schedule
from minidl.wiring import Graph

_RATE, _LAST = "solver:rate", "solver:last"


@dataclass(frozen=True)
class Recipe:
    """How a net is trained. `graph` has taken in `freeze`, `train_only` and `lr_mult`, which are as given."""

    graph: Graph
    method: Method
    clip_norm: float | None = None
    accumulate: int = 1
    freeze: tuple[str, ...] = ()
    train_only: tuple[str, ...] | None = None
    lr_mult: Mapping[str, float] | None = None
    average: float | None = None


class TrainingStep:
    """An iteration is `accumulate` runs of `step`, each on a batch of its own; the last one changes the weights.

    `since` has the iteration at which a parameter or its average was first updated, where that is not 0.
    """

    def __init__(self, recipe: Recipe, since: Mapping[str, int]) -> None:
        self.graph = graph = recipe.graph
        self.accumulate = recipe.accumulate
        self.state: dict[str, Shape] = {}  # the method's variables
        self.sums: dict[str, Shape] = {}  # the gradients being accumulated, which are 0 between iterations
        self._updates = dict(graph.updates)
        self._tables: dict[str, tuple[Table, int]] = {}
        self._rate, self._last = Blob(Feed((), _RATE)), Blob(Feed((), _LAST))
        self._feeds: dict[str, Blob] = {}

        assert graph.loss is not None
        learnt = [parameter for parameter in graph.learnt if parameter.lr_mult]
        found = zip(learnt, gradients(graph.loss, [parameter.blob for parameter in learnt]), strict=True)
        pairs = [(parameter, self._accumulated(parameter, g)) for parameter, g in found if g is not None]
        if recipe.clip_norm is not None:
            pairs = _clipped(pairs, recipe.clip_norm)
        for parameter, g in pairs:
            self._update(parameter, g, recipe.method, since.get(parameter.name, 0))
        self.counted = [parameter.name for parameter, _ in pairs]  # all that `since` applies to
        if recipe.average is not None:
            for parameter in (each for each in graph.parameters.values() if each.name in self._updates):
                self._average(parameter, recipe.average, since.get(parameter.name + AVERAGE, 0))
        self.first_layer = next((each.layers[0] for each in graph.parameters.values() if each.kind == "learnt"), None)
        self.step = Step({"loss": graph.loss}, self._updates)
        self._fed = set(self.step.feeds())

    def tables(self, schedule: Schedule, first: int, steps: int) -> dict[str, np.ndarray]:
        """The numbers that vary, for `steps` steps from step `first` on."""
        iteration, part = np.divmod(np.arange(first, first + steps), self.accumulate)
        tables = {name: table(iteration + (1.0 - since)) for name, (table, since) in self._tables.items()}
        tables |= {_RATE: schedule(iteration), _LAST: (part == self.accumulate - 1).astype(float)}
        return {name: table for name, table in tables.items() if name in self._fed}

    def _accumulated(self, parameter: Parameter, g: Blob) -> Blob:
        if self.accumulate == 1:
            return g
        name = f"{parameter.name}:accumulated"
        self.sums[name] = g.shape
        with made_by(_updating(parameter)):
            mean = Blob(Variable(g.shape, name)) + g * (1 / self.accumulate)
            self._updates[name] = ops.where(self._last, 0, mean)
        return mean

    def _update(self, parameter: Parameter, g: Blob, method: Method, since: int) -> None:
        w = parameter.blob
        assert isinstance(w.primitive, Variable)
        with made_by(_updating(parameter)):
            rate = self._rate if parameter.lr_mult == 1 else self._rate * parameter.lr_mult
            decay = method.weight_decay * parameter.decay_mult
            scope = MethodScope(w.primitive, rate, decay, partial(self._by_count, since))
            if l1 := parameter.l1 + method.l1 * parameter.decay_mult:
                g = g + scope.setting(l1) * ((w > 0) - (w < 0))
            if parameter.l2:
                g = g + scope.setting(parameter.l2) * w
            new = method.step(scope, w, method.decayed(scope, w, g))
            if parameter.max_norm is not None:
                norm = ops.sqrt(ops.sum(new * new, range(1, w.ndim), keepdims=True))
                new = new * (parameter.max_norm / ops.maximum(norm, parameter.max_norm))
            for name, value in {parameter.name: new, **scope.updates}.items():
                if self.accumulate > 1:
                    value = ops.where(self._last, value, w if name == parameter.name else scope.states[name])
                self._updates[name] = value
        self.state |= dict.fromkeys(scope.updates, w.shape)

    def _average(self, parameter: Parameter, kept: float, since: int) -> None:
        """Of running statistics too, which must go with the weights. As in Adam, its start leaves no trace."""
        name, shape = parameter.name + AVERAGE, parameter.blob.shape
        with made_by(_updating(parameter)):
            old = Blob(Variable(shape, name))
            rate = self._by_count(since, "average rate", lambda n: (1 - kept) / (1 - kept**n))
            rate = rate * self._last if self.accumulate > 1 else rate
            self._updates[name] = old + rate * (ops.reshape(self._updates[parameter.name], shape) - old)
        self.state[name] = shape
        self.counted.append(name)

    def _by_count(self, since: int, name: str, table: Table) -> Blob:
        name = f"solver:{name} since {since}"
        self._tables[name] = table, since
        return self._feeds.setdefault(name, Blob(Feed((), name)))


def _clipped(pairs: list[tuple[Parameter, Blob]], limit: float) -> list[tuple[Parameter, Blob]]:
    """All gradients scaled alike, so that their joint norm is at most `limit`."""
    squares = ops.constant(0)
    for parameter, g in pairs:
        with made_by(_updating(parameter)):
            squares = squares + ops.sum(g * g)
    norm = ops.sqrt(squares)
    scale = ops.where(norm <= limit, 1, limit * norm / squares)  # NaN if the sum overflows, where 0 would hide that
    clipped = []
    for parameter, g in pairs:
        with made_by(_updating(parameter)):
            clipped.append((parameter, g * scale))
    return clipped


def _updating(parameter: Parameter) -> Origin:
    return Origin(parameter.layers[0], "update")
