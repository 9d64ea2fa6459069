"""What makes two runs the same experiment, as JSON, and how two such records differ."""

from collections.abc import Iterator, Mapping

import numpy as np

from minidl.backends.reference import ReferenceProgram
from minidl.graph import Blob, Step, ops
from minidl.graph.hashing import key_of
from minidl.graph.primitives import Variable
from minidl.layers.base import Layer
from minidl.layers.data import DataLayer
from minidl.layers.initializers import Draws
from minidl.layers.scope import Parameter
from minidl.layers.scores import Loss
from minidl.net import Net
from minidl.snapshots.description import Json, as_typed, describe, differences, has_own_code
from minidl.snapshots.file import digest
from minidl.solver.schedules import as_schedule
from minidl.solver.step import Recipe, TrainingStep, training_data
from minidl.wiring import Graph

_PROBED_VALUES = 2**14  # of data, go through the reference backend
_ROUNDING = 2e-5

Difference = tuple[str, str]  # where, and what


def record(net: Net, recipe: Recipe) -> dict[str, Json]:
    """All that can be compared exactly, but for the starting weights."""
    data = training_data(net)
    layers = [layer for layer in net.training_layers if not isinstance(layer, DataLayer)]
    return {
        "layers": [_described(layer) for layer in layers],
        "shapes": {each.name: list(each.shape) for each in _parameters(net, recipe)},
        "settings": {
            "seed": describe(net.seed, {}),
            "classes": describe(net.classes, {}),
            "method": describe(recipe.method, {}),
            "clip_norm": describe(recipe.clip_norm, {}),
            "freeze": sorted(recipe.freeze),
            "accumulate": recipe.accumulate,
            "batch_size": describe(data.batch_size, {}),
            "shuffle": bool(data.shuffle),
        },
        "data": data.fingerprint(),
    }


def _parameters(net: Net, recipe: Recipe) -> list[Parameter]:
    """Those that affect training."""
    layers = {layer.name for layer in net.training_layers}
    return [each for each in recipe.graph.parameters.values() if not layers.isdisjoint(each.layers)]


def _described(layer: Layer) -> Json:
    """Without its phase and initializers: the starting weights are compared themselves, however they were obtained."""
    description = describe(layer, {})
    arguments = description["arguments"]
    for name in ("phase", "weight_init", "bias_init"):
        arguments.pop(name, None)
    return description


def layer_differences(there: Json, here: Json) -> Iterator[Difference]:
    old, new = ({str(layer["arguments"]["name"]): layer for layer in each["layers"]} for each in (there, here))
    for name in old | new:
        if name not in old or name not in new:
            yield name, f"a {(old | new)[name]['class']} layer {'there' if name in old else 'here'} only"
        else:
            yield from ((name, each) for each in differences(old[name], new[name]))
    for name, shape in here["shapes"].items():
        if there["shapes"].get(name, shape) != shape:
            yield name, f"shape {as_typed(there['shapes'][name])} there, {as_typed(shape)} here"
        elif name not in there["shapes"] and name.rpartition("/")[0] in old:
            yield name, "a parameter here only"


def setting_differences(there: Json, here: Json) -> Iterator[Difference]:
    for name, value in here["settings"].items():
        yield from ((name, each) for each in differences(there["settings"][name], value))
    for name in there["data"] | here["data"]:
        yield from (
            ("training data", each) for each in differences(there["data"].get(name), here["data"].get(name), name)
        )


def all_differences(there: Json, here: Json) -> list[Difference]:
    return [*layer_differences(there, here), *setting_differences(there, here)]


def weights_key(net: Net, recipe: Recipe, values: Mapping[str, np.ndarray]) -> int:
    """The same for the same weights on any backend. Figures measured on the data are left out: they round."""
    names = [each.name for each in _parameters(net, recipe) if each.kind != "measured"]
    return int(digest({name: np.asarray(values[name], np.float32) for name in names if name in values})[:15], 16)


def measured_differences(net: Net, recipe: Recipe, there: Mapping[str, np.ndarray]) -> Iterator[Difference]:
    """Such figures may have been loaded or assigned, and are then starting weights like any others."""
    for name in (each.name for each in _parameters(net, recipe) if each.kind == "measured"):
        if not np.allclose(
            there[name], net.parameters[name], rtol=_ROUNDING, atol=_ROUNDING * abs(there[name]).max() + 1e-6
        ):
            yield "starting weights", f"{name} differs: it was loaded from elsewhere, or measured on other rows"


def behaviour(net: Net, recipe: Recipe, values: Mapping[str, np.ndarray]) -> dict[str, list[float]]:
    """A few numbers for what each piece of the user's own code computes. `values` has the measured figures."""
    sample = training_data(net).sample(net.seed)
    found = {f"the transform (of {top!r})": _sketch(rows) for top, rows in sample.items()}
    own = [each for each in net.training_layers if not isinstance(each, DataLayer) and has_own_code(_described(each))]
    tops = {f"layer {layer.name!r} (top {top!r})": recipe.graph.blobs[top] for layer in own for top in layer.tops}
    tops |= {
        f"layer {each.name!r} (its loss)": recipe.graph.losses[each.name] for each in own if isinstance(each, Loss)
    }
    if tops and (available := len(next(iter(sample.values())))):
        step = Step(tops)
        program = ReferenceProgram(step)
        for name in step.variables():
            parameter = recipe.graph.parameters[name]
            program.write(name, values[name] if parameter.kind == "measured" else _stand_in(parameter))
        rows = min(available, max(2, _PROBED_VALUES // training_data(net).row_values))
        picked = np.arange(rows) * available // rows
        results = program.run({top: each[None, picked] for top, each in sample.items()}, 1, rows)
        found |= {name: _sketch(result) for name, result in results.items()}
    if has_own_code(describe(recipe.method, {})):
        found |= _method_behaviour(recipe)
    return found


def behaviour_differences(there: Json, here: Mapping[str, list[float]]) -> Iterator[Difference]:
    for name in sorted(there.keys() & here.keys()):
        if not np.allclose(there[name], here[name], rtol=0, atol=_ROUNDING * here[name][0]):
            hint = "; it must take its random numbers from `rng`" if name.startswith("the transform") else ""
            yield name, f"computes something else here{hint}"


def _stand_in(parameter: Parameter) -> np.ndarray:
    """Weights that are the same whenever the run is compared, and in which no zero hides a change."""
    if parameter.kind == "state" and parameter.start is not None:
        return parameter.start()
    draws = Draws(key_of(parameter.name)).uniform(parameter.shape)
    return (2 * draws - 1) * np.sqrt(3 * len(draws) / draws.size) if draws.ndim > 1 else 0.25 + draws / 2


def _sketch(values: np.ndarray) -> list[float]:
    """The root mean square and four random projections, from which no row can be recovered."""
    values = np.clip(np.nan_to_num(values.astype(float).ravel()), -1e100, 1e100)
    values = values / np.sqrt(max(1, len(values)))
    projections = (np.sum(values * (2 * Draws(key).uniform(values.shape) - 1)) for key in range(4))
    return [float(np.sqrt(np.sum(values**2))), *map(float, projections)]


def _method_behaviour(recipe: Recipe) -> dict[str, list[float]]:
    w = Blob(Variable((4, 4), "w"))
    parameter = Parameter("w", w, w.shape, "learnt", ("w",), decay_mult=1)
    bowl = Graph(parameters={"w": parameter}, loss=ops.sum(w * w))
    step, start = TrainingStep(Recipe(bowl, recipe.method), {}), Draws(0).normal(w.shape)
    schedule = as_schedule(recipe.method, recipe.method.lr)
    program = ReferenceProgram(step.step)
    program.write("w", start)
    program.run(step.tables(schedule, 0, 4), 4, 1)
    rates = schedule(np.append(0, np.geomspace(1, 10**6, 60).round()))
    return {"the method": _sketch(program.read("w") - start), "the schedule": _sketch(rates)}
