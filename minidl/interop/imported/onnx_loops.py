"""ONNX's recurrent layers and control flow. Every loop becomes one `ops.scan`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any, Literal

import numpy as np

from minidl.errors import ShapeError
from minidl.graph import Blob, ops
from minidl.interop.imported import faults, networks, structure
from minidl.interop.imported.arithmetic import along, linear, where
from minidl.interop.imported.context import CONTEXT
from minidl.interop.imported.onnx_arithmetic import ACTIVATIONS
from minidl.interop.imported.onnx_values import known, once, scalar
from minidl.interop.imported.records import Operation, names_in
from minidl.interop.imported.replay import replay
from minidl.interop.imported.tensor import Tensor, Unsupported, each, spelled, tensor

Step = Callable[[list[Tensor], list[Tensor]], Sequence[Any]]
"""From the carries and the sequences' present entries to the next carries, followed by the outputs."""

Body = Mapping[str, Any]
"""`operations` from `inputs` to `outputs`. They also read `captured`, whose values end the inputs of the operator."""

_MOST_COUNTING = 50_000  # operations run at wiring, to find how often a loop goes round
_USUAL = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_GATES = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2], "RNN": [0]}  # where ONNX has each of PyTorch's


def _packed(x: Any) -> Blob:
    """With the rows first, and the other axes in their order."""
    x = tensor(x).with_rows()
    return (x if x.rows_axis is None else structure.move_axis(x, x.rows_axis, 0)).plain()


def _unpacked(blob: Blob, like: Tensor) -> Tensor:
    axes = [(axis,) for axis in range(1, blob.ndim)]
    if like.rows_axis is not None:
        axes.insert(like.rows_axis, (0,))
    return Tensor(blob, axes, like.kind)


def _scan(step: Step, carries: Sequence[Any], sequences: Sequence[Tensor], reverse: bool = False) -> list[Tensor]:
    """The last carries and the stacked outputs. Time is the last axis."""
    firsts, outputs = list(map(tensor, carries)), []
    for x in sequences:
        x.within_rows([-1])
    before = len(watched := CONTEXT.get().magnitudes)

    def body(state: Sequence[Blob], now: Sequence[Blob]) -> tuple[list[Blob], list[Blob]]:
        found = list(map(tensor, step(list(map(_unpacked, state, firsts)), list(map(_unpacked, now, sequences)))))
        if [y.shape for y in found[: len(firsts)]] != [x.shape for x in firsts]:
            raise Unsupported("a value that it carries changes its shape.")
        outputs.extend(found[len(firsts) :])
        inside = [_packed(Tensor(x)) for x in watched[before:]]  # they leave the loop as more outputs
        del watched[before:]
        return list(map(_packed, found[: len(firsts)])), [*map(_packed, outputs), *inside]

    lasts, stacks = ops.scan(body, list(map(_packed, firsts)), list(map(_packed, sequences)), reverse=reverse)
    for magnitudes in stacks[len(outputs) :]:
        faults.watch(magnitudes)
    return list(map(_unpacked, [*lasts, *stacks], firsts + outputs))


def _with_batch(x: Any, axis: int, batch: Any) -> Tensor:
    """A first state, with the rows on `axis` even if the file spells out their number."""
    x = tensor(x) if batch == x.shape[axis] else once(tensor(x), axis)
    return structure.expand(x, [batch, *[1] * (x.ndim - axis - 1)])


def recurrent(
    kind: str,
    x: Any,
    w: Any,
    r: Any,
    b: Any = None,
    lengths: Any = None,
    h: Any = None,
    c: Any = None,
    peepholes: Any = None,
    *,
    direction: Literal["forward", "reverse", "bidirectional"],
    hidden_size: int | None = None,
    activations: Sequence[str] = (),
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 1,
    input_forget: Literal[0] = 0,
) -> list[Tensor]:
    x = tensor(x) if layout else tensor(x).transposed([1, 0, 2])
    ways, width, count = 1 + (direction == "bidirectional"), r.shape[-1], len(_USUAL[kind])
    size, names = len(_GATES[kind]) * width, list(activations or _USUAL[kind] * ways)
    if (w.shape, r.shape, hidden_size or width) != ((ways, size, x.shape[2]), (ways, size, width), width):
        raise ShapeError(f"its weights {spelled(w.shape)} and {spelled(r.shape)} do not fit {spelled(x.shape)}.")
    if unknown := set(names) - {"Sigmoid", "Tanh", "Relu", "Softsign", "Softplus"}:
        raise Unsupported(f"the activations {sorted(unknown)} are not supported.")
    zeros = np.zeros((1, 1, 1), np.float32)
    given = [_with_batch(zeros if v is None else v, 1 - layout, x.shape[0]) for v in [h, c][: 1 + (kind == "LSTM")]]
    results = []
    for way in range(ways):
        w_, r_, b_, p_ = (None if v is None else structure.select(tensor(v), 0, way) for v in (w, r, b, peepholes))
        biases = [None, None] if b_ is None else structure.split(b_, 0, [size, size])
        gates = (None if v is None else structure.split(v, 0, [width] * (size // width)) for v in (w_, r_, *biases))
        weights = [each and structure.concatenate([each[gate] for gate in _GATES[kind]], 0) for each in gates]
        start = [structure.expand(structure.select(v, layout, way % v.shape[layout]), [width]) for v in given]
        own, reverse = names[way * count : (way + 1) * count], way == 1 or direction == "reverse"
        if linear_before_reset and lengths is None and p_ is None and own in (_USUAL[kind], ["Relu"]):
            cell: Any = (own[0] if kind == "RNN" else kind).lower()
            sequence, state = networks.recur(cell, x, weights, start, reverse)
        else:
            step = partial(_cell, kind, [ACTIVATIONS[name] for name in own], weights, p_, bool(linear_before_reset))
            sequence, state = _recur(step, linear(x, weights[0], weights[2]), start, lengths, reverse)
        results.append([sequence, *state])
    y, *lasts = (structure.stack(each, 1 + (not at)) for at, each in enumerate(zip(*results, strict=True)))
    return [y, *lasts] if layout else [y.transposed([1, 2, 0, 3]), *(last.transposed([1, 0, 2]) for last in lasts)]


def _recur(cell: Step, driven: Tensor, start: list[Tensor], lengths: Any, reverse: bool) -> tuple[Tensor, list[Tensor]]:
    """For the forms that PyTorch lacks. Past its length, a row keeps its state and gives 0."""
    batch, times = driven.shape[:2]
    limit = times if lengths is None else along(_with_batch(lengths, 0, batch), 0, driven)
    active = each(Blob.__lt__, structure.arange(times).with_rank(3), limit)

    def step(state: list[Tensor], now: list[Tensor]) -> list[Tensor]:
        following = cell(state, now[:1])
        return [*map(partial(where, now[1]), following, state), where(now[1], following[0], 0.0)]

    *state, sequence = _scan(step, start, [driven.transposed([0, 2, 1]), active], reverse)
    return sequence.transposed([0, 2, 1]), state


def _cell(
    kind: str, neurons: Any, weights: Any, peepholes: Any, reset_after: bool, state: list[Tensor], now: list[Tensor]
) -> list[Tensor]:
    """Gates are in PyTorch's order."""
    h, gates = state[0], partial(structure.split, axis=1, counts=[state[0].shape[1]] * len(_GATES[kind]))
    recurring = linear(h, weights[1], weights[3])
    if kind == "RNN":
        return [neurons[0](now[0] + recurring)]
    if kind == "GRU":
        x, by_h = gates(now[0]), gates(recurring)
        reset, update = (neurons[0](x[n] + by_h[n]) for n in range(2))
        new = neurons[1](x[2] + (reset * by_h[2] if reset_after else gates(linear(reset * h, *weights[1::2]))[2]))
        return [new + update * (h - new)]
    write, keep, new, show = gates(now[0] + recurring)
    to_write, to_show, to_keep = [0.0] * 3 if peepholes is None else structure.split(peepholes, 0, [h.shape[1]] * 3)
    c = neurons[0](keep + state[1] * to_keep) * state[1] + neurons[0](write + state[1] * to_write) * neurons[1](new)
    return [neurons[0](show + c * to_show) * neurons[2](c), c]


def _run(body: Body, *values: Any) -> list[Any]:
    named = dict(zip([*body["inputs"], *body["captured"]], values, strict=True))
    replay(body["operations"], named)
    return [named[name] for name in body["outputs"]]


def if_(condition: Any, captured: list[Any], *, then_branch: Body, else_branch: Body) -> list[Any]:
    return _run(then_branch if scalar(condition, "condition") else else_branch, *captured)


def scan(
    *operands: Any,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    *given, captured = operands
    carries, sequences = given[:-num_scan_inputs], given[-num_scan_inputs:]
    reverse = bool(scan_input_directions and scan_input_directions[0])

    def turned(x: Tensor, backward: int) -> Tensor:
        return x if bool(backward) == reverse else structure.flip(x, [-1])

    sequences = list(map(structure.move_axis, map(tensor, sequences), scan_input_axes or repeat(0), repeat(-1)))
    sequences = list(map(turned, sequences, scan_input_directions or repeat(0)))
    results = _scan(lambda state, now: _run(body, *state, *now, *captured), carries, sequences, reverse)
    stacks = map(turned, results[len(carries) :], scan_output_directions or repeat(0))
    return [*results[: len(carries)], *map(structure.move_axis, stacks, repeat(-1), scan_output_axes or repeat(0))]


def loop(most: Any, condition: Any, *operands: Any, body: Body) -> list[Any]:
    """What depends on no data, such as counters, runs at wiring. That must decide when the loop ends."""
    *firsts, captured = operands
    number, going, *names = body["inputs"]
    following = dict(zip([going, *names], body["outputs"], strict=False))
    values = dict(zip([*body["captured"], *names], [*captured, *firsts], strict=True))
    operations = list(map(Operation._make, body["operations"]))
    data = _from_data(operations, following, {name for name in values if isinstance(values[name], Tensor)})
    if condition is not None and following[going] in data:
        raise Unsupported("when it ends must not depend on the data or the weights.")
    values[going] = np.array(True) if condition is None else known(condition, "condition")
    counting = [each for each in operations if data.isdisjoint(each.outputs)]
    limit = np.inf if most is None else int(scalar(most, "count"))
    steps: list[dict[str, Any]] = []
    while len(steps) < limit and (condition is None or values[going]):
        if len(steps) * (len(counting) + 1) > _MOST_COUNTING:
            raise Unsupported(f"it goes round more than {len(steps) - 1:,} times.")
        steps.append(values | {number: np.array(len(steps))})
        replay(counting, steps[-1])
        values |= {name: steps[-1][new] for name, new in following.items() if name not in data}
    if not steps:
        raise Unsupported("it never goes round.")

    carried = [name for name in names if name in data and following[name] != name]
    results = [*(following[name] for name in carried), *body["outputs"][len(following) :]]
    found = _scan_steps(steps, [each for each in operations if not data.isdisjoint(each.outputs)], carried, results)
    values |= dict(zip(carried, found, strict=False))
    return [values[name] for name in names] + [structure.move_axis(y, -1, 0) for y in found[len(carried) :]]


def _scan_steps(
    steps: list[dict[str, Any]], operations: list[Operation], carried: list[str], results: list[str]
) -> list[Tensor]:
    """The rest of a loop's body. `steps` has all that is known in each step; what changes becomes a sequence."""
    given = {name: x for name, x in steps[0].items() if name not in carried}
    still = {name: x for name, x in given.items() if all(_same(step[name], x) for step in steps)}
    sequences, inside = {"": structure.arange(len(steps))}, []

    def over_time(name: str) -> np.ndarray:
        return np.stack([known(step[name], "counter") for step in steps], -1)

    for operation in operations:
        source, index = [*operation.inputs, "", ""][:2]
        if operation.name == "onnx.Gather" and source in still and index in given and index not in still:
            # Taken out of the loop, or each step's gradient would be as large as the whole sequence.
            x, axis, places = tensor(still[source]), operation.attributes["axis"], over_time(index)
            whole = places.shape == (x.shape[axis],) and (places == np.arange(len(steps))).all()
            picked = x if whole else structure.take(x, places, axis)
            sequences[operation.outputs[0]] = structure.move_axis(picked, x.axis(axis) + places.ndim - 1, -1)
        else:
            inside.append(operation)
    read = {name for operation in inside for name in names_in(operation.inputs)} | set(results)
    sequences |= {name: tensor(over_time(name)) for name in given if name in read and name not in still}
    body = {"inputs": [*carried, *sequences], "captured": list(still), "operations": inside, "outputs": results}
    firsts = [steps[0][name] for name in carried]
    return _scan(lambda state, now: _run(body, *state, *now, *still.values()), firsts, list(sequences.values()))


def _same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.array_equal(a, b))


def _from_data(operations: list[Operation], following: dict[str, str], data: set[str]) -> set[str]:
    """`data`, and the names of all that depends on it, in this step or a later one."""
    while True:
        before = len(data)
        for operation in operations:
            if not data.isdisjoint(names_in(operation.inputs)):
                data.update(filter(None, operation.outputs))
        data.update([name for name, new in following.items() if new in data])
        if len(data) == before:
            return data


OPERATIONS = {"If": if_, "Loop": loop, "Scan": scan} | {kind: partial(recurrent, kind) for kind in _USUAL}
