"""Why training produced NaN or infinity: the bad iteration is run again on `reference`, rounded to float32."""

from collections.abc import Callable
from functools import partial

import numpy as np

from minidl.backends.reference import ReferenceProgram
from minidl.data import Dataset
from minidl.data.ragged import Arrays
from minidl.errors import DivergenceError
from minidl.graph import Blob, Step, ordered
from minidl.graph.padding import symbols
from minidl.graph.passes import optimized
from minidl.graph.primitives import Constant, Map
from minidl.graph.shapes import with_rows
from minidl.layers import OneHot
from minidl.layers.scores import Score
from minidl.snapshots.file import is_finite
from minidl.snapshots.probes import real_values
from minidl.solver.experiment import Experiment
from minidl.solver.schedules import Schedule
from minidl.solver.state import State
from minidl.solver.step import TrainingStep

_UNSCALED = 5.0  # the root mean square from which inputs or targets are called unscaled
_PARTS = {"forward": "forward pass", "backward": "backward pass (its gradient)", "update": "update"}
_UNDEFINED = {
    "log": "takes the logarithm of a value that is not above 0",
    "sqrt": "takes the square root of a negative value",
    "divide": "divides by zero",
}

Values = dict[Blob, np.ndarray]
RowOf = Callable[[Blob, int], str]  # names the row of the data that one of a blob's real values, in C order, is from


def explain(experiment: Experiment, schedule: Schedule, state: State) -> DivergenceError:
    """The error for the iteration that follows `state`, on the net's present weights."""
    history, iteration = state.history, state.iteration
    step, culprit, values, row_of = _replay(experiment, schedule, state)
    layer, part = culprit.origin
    place = f"the {_PARTS[part]} of layer {layer!r}" if layer else "the total of the losses or gradients"
    lines = [f"training diverged at iteration {iteration}: NaN or infinity first appeared in {place}."]
    if inputs := _inputs(layer, values):
        lines.append(f"  its input      {_range(inputs[0])}")
    if iteration:
        lines.append(f"  recent losses  {', '.join(f'{loss:.4g}' for loss in history.loss[-6:])}")
    lines.append(f"  learning rate  {schedule(iteration):.4g}")
    lines.append(f"Likely cause: {_cause(experiment, step, culprit, values, row_of)}")
    lines.append("The net keeps the weights that it had before that iteration.")
    return DivergenceError("\n".join(lines), iteration, layer or step.first_layer)


def _replay(experiment: Experiment, schedule: Schedule, state: State) -> tuple[TrainingStep, Blob, Values, RowOf]:
    weights, parts = experiment.core.parameters.snapshot(), experiment.recipe.accumulate
    variables = {name: weights.compiled(name) for name in experiment.recipe.graph.parameters} | state.method
    with experiment.stream(state.iteration * parts) as stream, np.errstate(all="ignore"):
        for number in range(state.iteration * parts, (state.iteration + 1) * parts):
            stream.ready()
            step = TrainingStep(experiment.recipe if experiment.is_long(stream) else experiment.usual[1], state.since)
            feeds = {name: x[0] for name, x in (stream.take(1) | step.tables(schedule, number, 1)).items()}
            values = _traced(step.step, variables, feeds, experiment.dataset.batch_size, number)
            row_of = partial(_row_of, experiment.dataset, stream.numbers[0], feeds)
            if culprit := _first_to_blame(step.step, values):
                return step, culprit[0], values, row_of
            variables |= {name: values[blob] for name, blob in step.step.updates.items()}
    # The backend overflowed within a sum, or by a rounding, where the reference did not.
    largest = max(values, key=lambda blob: np.abs(np.nan_to_num(values[blob], posinf=0, neginf=0)).max())
    return step, largest, values, row_of


def _row_of(dataset: Dataset, numbers: np.ndarray, feeds: Arrays, blob: Blob, index: int) -> str:
    spread = np.broadcast_to(numbers.reshape(-1, *[1] * (blob.ndim - 1)), with_rows(blob.shape, len(numbers)))
    return dataset.where(next(iter(dataset.columns)), real_values(spread, blob, feeds).ravel())(index)


def _traced(step: Step, variables: Arrays, feeds: Arrays, rows: int, number: int) -> Values:
    """The real values of each blob outside scans."""
    blobs = {str(index): blob for index, blob in enumerate(step.blobs()) if not blob.scan}
    traced = optimized(Step(blobs)) if symbols(blobs.values()) else Step(blobs)  # which makes new blobs, with padding
    program, found = ReferenceProgram(traced), {}
    for name in traced.variables().keys() & variables:
        program.write(name, variables[name])
    for blob, value in program.trace(feeds, rows, number):
        if value.flags.writeable and blob.dtype != "int32":  # the others are views of values that are rounded already
            value[...] = value.astype(np.float32)
        found[blob] = value
    return {blob: real_values(found[traced.outputs[name]], blob, feeds) for name, blob in blobs.items()}


def _first_to_blame(step: Step, values: Values) -> list[Blob]:
    """The first blob whose NaN or infinity reached a result, if any did. One that a layer masks is harmless."""
    for results in (step.outputs, step.updates):
        blamed = {blob for blob in results.values() if not is_finite(values[blob])}
        for blob in reversed(values):
            if blob in blamed:
                blamed.update(each for each in _read_by(blob) if not is_finite(values[each]))
        if blamed:
            return [next(blob for blob in values if blob in blamed)]
    return []


def _read_by(blob: Blob) -> list[Blob]:
    """Its inputs; or for the result of a scan, what the loop reads from outside."""
    return [each for each in ordered(blob.inputs, lambda x: x.inputs if x.scan else ()) if not each.scan]


def _inputs(layer: str | None, values: Values) -> list[np.ndarray]:
    own = (blob for blob in values if blob.origin == (layer, "forward"))
    return [values[each] for blob in own for each in _read_by(blob) if each.has_rows and each.origin.layer != layer]


def _range(values: np.ndarray) -> str:
    return f"ranges from {values.min():.4g} to {values.max():.4g}"


def _is_unscaled(values: np.ndarray) -> bool:
    return bool(np.sqrt(np.mean(values**2)) > _UNSCALED)


def _cause(experiment: Experiment, step: TrainingStep, culprit: Blob, values: Values, row_of: RowOf) -> str:
    graph = step.graph
    for layer in experiment.core.training_layers:
        if layer.name == culprit.origin.layer and (classes := graph.computed_labels.get(layer.name)):
            labels = values.get(blob := graph.blobs[layer.bottoms[-1]], np.zeros(0)).ravel()
            valid = np.isin(labels, range(classes)) | (labels == getattr(layer, "ignore_label", None))
            for index in np.flatnonzero(~valid & np.isfinite(labels))[:1].tolist():
                label, found = labels[index], f"for {row_of(blob, index)}, the blob {layer.bottoms[-1]!r} holds"
                if not isinstance(layer, Score | OneHot):
                    return f"{found} {label:g}, but a token must be a whole number from 0 to {classes - 1}."
                return (
                    f"{found} the label {label:g}, but labels must be 0 … {classes - 1}. "
                    "It is computed by the net, so classes= cannot apply to it."
                )
    if isinstance(culprit.primitive, Constant) and np.isnan(culprit.primitive.value):
        for blob in (each for each in values if culprit in each.inputs and each.has_rows):
            for index in np.flatnonzero(np.isnan(values[blob]))[:1].tolist():
                return f"for {row_of(blob, index)}, that layer met an index out of range or a huge integer. Correct it."
    if not culprit.inputs:
        return "a parameter or constant of that layer was not finite to begin with."
    slower = "Lower the learning rate, warm it up with md.schedules.WarmUp, or give the Solver clip_norm=1."
    for data in _inputs(step.first_layer, values)[:1]:
        if _is_unscaled(data):
            return (
                f"unscaled input. The data that reaches {step.first_layer!r} {_range(data)}. Put "
                f'md.Standardize(name="standardized") or md.Rescale before that layer. If that is not enough: {slower}'
            )
    for layer in experiment.core.training_layers:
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
