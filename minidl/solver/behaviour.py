"""What users' transforms, layers, methods and schedules compute on a sample of the real rows."""

from collections.abc import Mapping, Sequence

import numpy as np

from minidl.backends.reference import ReferenceProgram
from minidl.graph import Blob, Step, ops
from minidl.graph.hashing import key_of
from minidl.graph.primitives import Variable
from minidl.layers.base import Layer
from minidl.layers.initializers import Draws
from minidl.layers.scope import Parameter
from minidl.snapshots.description import describe, has_own_code
from minidl.snapshots.probes import PROBED_VALUES, Probes, has_code, real_values, sketch
from minidl.solver.methods import Method
from minidl.solver.schedules import Schedule
from minidl.solver.step import Recipe, TrainingStep
from minidl.wiring import Graph

Arrays = Mapping[str, np.ndarray]

TRANSFORM = "the transform (of {!r})"


def behaviour(
    recipe: Recipe, schedule: Schedule, layers: Sequence[Layer], sample: Arrays, row_values: int, figures: Arrays
) -> Probes:
    """`sample` has been transformed. Of `figures`, only the measured parameters are read."""
    found = {TRANSFORM.format(top): sketch(rows) for top, rows in sample.items()}
    graph, own = recipe.graph, list(filter(has_code, layers))
    tops = {f"layer {layer.name!r} (top {top!r})": graph.blobs[top] for layer in own for top in layer.tops}
    tops |= {f"layer {each.name!r} (its loss)": graph.losses[each.name] for each in own if each.name in graph.losses}
    if tops and (available := len(next(iter(sample.values())))):
        step = Step(tops)
        program = ReferenceProgram(step)
        for name in step.variables():
            parameter = graph.parameters[name]
            program.write(name, figures[name] if parameter.kind == "measured" else _stand_in(parameter))
        rows = min(available, max(2, PROBED_VALUES // row_values))
        picked = np.arange(rows) * available // rows
        feeds = {top: each[picked] for top, each in sample.items()}
        results = program.run({top: each[None] for top, each in feeds.items()}, 1, rows)
        found |= {name: sketch(real_values(y[0], tops[name], feeds)) for name, y in results.items()}
    if has_own_code(describe(recipe.method, {})):
        found |= _method_behaviour(recipe.method, schedule)
    return found


def _stand_in(parameter: Parameter) -> np.ndarray:
    """Weights that are the same whenever the run is compared, and in which no zero hides a change."""
    if parameter.kind == "state" and parameter.start is not None:
        return parameter.start()
    draws = Draws(key_of(parameter.name)).uniform(parameter.shape)
    return (2 * draws - 1) * np.sqrt(3 * len(draws) / draws.size) if draws.ndim > 1 else 0.25 + draws / 2


def _method_behaviour(method: Method, schedule: Schedule) -> Probes:
    w = Blob(Variable((4, 4), "w"))
    parameter = Parameter("w", w, w.shape, "learnt", ["w"], decay_mult=1)
    bowl = Graph(parameters={"w": parameter}, loss=ops.sum(w * w))
    step, start = TrainingStep(Recipe(bowl, method), {}), Draws(0).normal(w.shape)
    program = ReferenceProgram(step.step)
    program.write("w", start)
    program.run(step.tables(schedule, 0, 4), 4, 1)
    rates = schedule(np.append(0, np.geomspace(1, 10**6, 60).round()))
    return {"the method": sketch(program.read("w") - start), "the schedule": sketch(rates)}
