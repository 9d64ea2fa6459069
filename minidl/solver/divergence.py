"""Why training produced NaN or infinity: the bad iteration is run again on `reference`, rounded to float32."""

from collections.abc import Mapping

import numpy as np

from minidl.backends.reference import ReferenceProgram
from minidl.errors import DivergenceError
from minidl.graph import Blob, Step
from minidl.graph.primitives import Map
from minidl.net import Net
from minidl.solver.history import History
from minidl.solver.schedules import Schedule
from minidl.solver.step import TrainingStep, training_data

_LARGEST = float(np.finfo(np.float32).max)
_UNSCALED = 5.0  # the root mean square from which inputs or targets are called unscaled
_PARTS = {"forward": "forward pass", "backward": "backward pass (its gradient)", "update": "update"}
_UNDEFINED = {
    "log": "takes the logarithm of a value that is not above 0",
    "sqrt": "takes the square root of a negative value",
    "divide": "divides by zero",
}

Values = dict[Blob, np.ndarray]


def in_range(values: np.ndarray) -> bool:
    """Finite as float32, so that every backend diverges alike and can load the others' snapshots."""
    return bool(np.min(values, initial=0) >= -_LARGEST and np.max(values, initial=0) <= _LARGEST)


def explain(
    net: Net, step: TrainingStep, schedule: Schedule, history: History, variables: Mapping[str, np.ndarray]
) -> DivergenceError:
    """The error for the iteration that follows `history` and starts from `variables`."""
    iteration = len(history.loss)
    culprit, values = _replay(net, step, schedule, iteration, variables)
    layer, part = culprit.origin
    place = f"the {_PARTS[part]} of layer {layer!r}" if layer else "the total of the losses or gradients"
    lines = [f"training diverged at iteration {iteration}: NaN or infinity first appeared in {place}."]
    if inputs := _inputs(layer, values):
        lines.append(f"  its input      {_range(inputs[0])}")
    if iteration:
        lines.append(f"  recent losses  {', '.join(f'{loss:.4g}' for loss in history.loss[-6:])}")
    lines.append(f"  learning rate  {schedule(iteration):.4g}")
    lines.append(f"Likely cause: {_cause(net, step, culprit, values)}")
    lines.append("The net keeps the weights that it had before that iteration.")
    return DivergenceError("\n".join(lines), iteration, layer or step.first_layer)


def _replay(
    net: Net, step: TrainingStep, schedule: Schedule, iteration: int, variables: Mapping[str, np.ndarray]
) -> tuple[Blob, Values]:
    program, data = ReferenceProgram(step.step), training_data(net)
    for name in step.step.variables().keys() & variables.keys():
        program.write(name, variables[name])
    first = iteration * step.accumulate
    with data.stream(net.seed, first) as stream, np.errstate(all="ignore"):
        for number in range(first, first + step.accumulate):
            feeds = stream.take(1)[1] | step.tables(schedule, number, 1)
            values: Values = {}
            for blob, value in program.trace({name: feed[0] for name, feed in feeds.items()}, data.batch_size, number):
                if value.flags.writeable:  # the others are views of values that are rounded already
                    value[...] = value.astype(np.float32)
                values[blob] = value
            if culprit := _first_to_blame(step.step, values):
                return culprit[0], values
            for name, blob in step.step.updates.items():
                program.write(name, values[blob])
    # The backend overflowed within a sum, or by a rounding, where the reference did not.
    return max(values, key=lambda blob: np.abs(np.nan_to_num(values[blob], posinf=0, neginf=0)).max()), values


def _first_to_blame(step: Step, values: Values) -> list[Blob]:
    """The first blob whose NaN or infinity reached a result, if any did. One that a layer masks is harmless."""
    for results in (step.outputs, step.updates):
        blamed = {blob for blob in results.values() if not in_range(values[blob])}
        for blob in reversed(values):
            if blob in blamed:
                blamed.update(each for each in blob.inputs if not in_range(values[each]))
        if blamed:
            return [next(blob for blob in values if blob in blamed)]
    return []


def _inputs(layer: str | None, values: Values) -> list[np.ndarray]:
    own = (blob for blob in values if blob.origin == (layer, "forward"))
    return [values[each] for blob in own for each in blob.inputs if each.has_rows and each.origin.layer != layer]


def _range(values: np.ndarray) -> str:
    return f"ranges from {values.min():.4g} to {values.max():.4g}"


def _is_unscaled(values: np.ndarray) -> bool:
    return bool(np.sqrt(np.mean(values**2)) > _UNSCALED)


def _cause(net: Net, step: TrainingStep, culprit: Blob, values: Values) -> str:
    if not culprit.inputs:
        return "a parameter or constant of that layer was not finite to begin with."
    slower = "Lower the learning rate, warm it up with md.schedules.WarmUp, or give the Solver clip_norm=1."
    for data in _inputs(step.first_layer, values)[:1]:
        if _is_unscaled(data):
            return (
                f"unscaled input. The data that reaches {step.first_layer!r} {_range(data)}. Put "
                f'md.Standardize(name="standardized") or md.Rescale before that layer. If that is not enough: {slower}'
            )
    for layer in net.training_layers:
        if getattr(layer, "standardize", None) is False:
            for blob, target in values.items():
                if getattr(blob.primitive, "name", None) == layer.bottoms[-1] and _is_unscaled(target):
                    return (
                        f"unscaled targets. {layer.bottoms[-1]!r} {_range(target)}. Give {layer} standardize=True. "
                        f"If that is not enough: {slower}"
                    )
    if isinstance(culprit.primitive, Map) and culprit.primitive.function in _UNDEFINED:
        operand = values[culprit.inputs[-1]]
        if (operand == 0).any() or (culprit.primitive.function != "divide" and (operand < 0).any()):
            return f"it {_UNDEFINED[culprit.primitive.function]}. Keep that value in range. If it has drifted: {slower}"
    return f"the learning rate is too high. {slower}"
