"""Moves work out of a scan, where it is done for all times at once.

Only the recurrence itself must go step by step. A product of the inputs goes before the loop, and a weight's gradient
after it, as one contraction. Element-wise work on rows stays, since it joins the body's kernels for free.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from minidl.graph import primitives as p
from minidl.graph.blob import Blob, made_by, ordered
from minidl.graph.index import ZERO, Index, Nest
from minidl.graph.scans import current
from minidl.graph.step import Step
from minidl.graph.window import Window


def hoisted(step: Step) -> Step:
    if not any(blob.scan and blob.scan.hoist for blob in step.blobs()):
        return step
    return _after_loops(_before_loops(step))


def _is_worth_moving(blob: Blob) -> bool:
    """Work without rows would keep threads from taking rows through the loop on their own."""
    is_product = isinstance(blob.primitive, p.Contraction | p.ScatterAdd)
    return is_product or not (blob.has_rows or isinstance(blob.primitive, p.View))


def _before_loops(step: Step) -> Step:
    sequences: dict[Blob, Blob] = {}  # for each blob of a body that depends on no carry

    def rule(blob: Blob) -> Blob:
        if not (blob.scan and blob.scan.hoist) or isinstance(blob.primitive, p.Carry | p.Recurrence):
            return blob
        if isinstance(blob.primitive, p.Current):
            sequences[blob] = blob.inputs[0]
        elif all(x in sequences for x in blob.inputs if x.scan):
            sequence = _at_all_times(blob, sequences.__getitem__)
            blob = current(sequence, blob.scan) if _is_worth_moving(blob) else blob
            sequences[blob] = sequence
        return blob

    return step.rewritten(rule)


def _after_loops(step: Step) -> Step:
    moved: dict[Blob, Blob] = {}  # the sequence of each blob that no carry needs, if it leaves the loop
    totals: dict[Blob, Blob] = {}  # for such a sequence, its sum over time, if that can be had without it

    @cache
    def recurrent(recurrence: Blob) -> set[Blob]:
        return set(ordered([recurrence], lambda x: x.inputs if x.scan else ()))

    def stacked(value: Blob, recurrence: Blob) -> Blob:
        def sequence(x: Blob) -> Blob:
            if isinstance(x.primitive, p.Current):
                return x.inputs[0]
            assert recurrence.scan is not None
            return moved[x] if x in moved else Blob(p.Stack(recurrence.scan), x, recurrence)

        def may_move(x: Blob) -> bool:
            stays = x in recurrent(recurrence) or isinstance(x.primitive, p.Current)
            return x.scan is not None and not stays and x not in moved

        for blob in filter(may_move, ordered([value], lambda x: x.inputs if may_move(x) else ())):
            if _is_worth_moving(blob) or any(x in moved for x in blob.inputs):
                with made_by(blob.origin):
                    moved[blob] = _at_all_times(blob, sequence)
                    if (total := _summed_over_time(moved[blob], totals)) is not None:
                        totals[moved[blob]] = total
        return sequence(value)

    def rule(blob: Blob) -> Blob:
        match blob.primitive, blob.inputs:
            case p.Stack(scan), (value, recurrence) if scan.hoist:
                return stacked(value, recurrence)
            case p.Reduce("sum", axes), (x,) if x in totals and axes == (x.ndim - 1,):
                return totals[x]
        return blob

    return step.rewritten(rule)


def _at_all_times(blob: Blob, sequence: Callable[[Blob], Blob]) -> Blob:
    """The sequence of a blob of a body, from those of its inputs."""
    assert blob.scan is not None
    length, primitive = blob.scan.length, blob.primitive
    shape = (*blob.shape, length)
    if isinstance(primitive, p.Contraction):
        time, nest = f"time{len(primitive.nest.loops)}", primitive.nest
        a, b = ((*at, Index.of(time)) if x.scan else at for at, x in zip([nest.a, nest.b], blob.inputs, strict=True))
        loops = sorted([(time, length), *nest.loops], key=lambda loop: loop[0] not in ("g", "r"))
        product = replace(primitive, shape=shape, nest=Nest(tuple(loops), a, b, (*nest.out, Index.of(time))))
        return Blob(product, *(sequence(x) if x.scan else x for x in blob.inputs))

    inputs = [sequence(x) if x.scan else x[..., None] if x.shape else x for x in blob.inputs]
    match primitive:
        case p.Map():
            inputs = [x[(None,) * (len(shape) - 1)] if x.ndim == 1 else x for x in inputs]
        case p.Rearrange(_, axes):
            primitive = p.Rearrange(shape, (*axes, inputs[0].ndim - 1))
        case p.Slice(_, start, step):
            primitive = p.Slice(shape, (*start, 0), (*step, 1))
        case p.Reshape():
            primitive = p.Reshape(shape)
        case p.Gather() | p.ScatterAdd():
            inputs[-1] = _repeated(inputs[-1], length)
            if isinstance(primitive, p.ScatterAdd):
                inputs[0], primitive = _repeated(inputs[0], length), replace(primitive, shape=shape)
        case p.Pool() | p.Argmax() | p.Unpool():
            added = zip(vars(primitive.window).values(), [length, length, 1, 1, 0, 1], strict=True)
            primitive = replace(primitive, window=Window(*((*sizes, last) for sizes, last in added)))
            inputs = [_repeated(x, length) for x in inputs]
    return Blob(primitive, *inputs)


def _repeated(x: Blob, length: int) -> Blob:
    return x if x.shape[-1] == length else Blob(p.Rearrange((*x.shape[:-1], length), (*range(x.ndim - 1), None)), x)


def _summed_over_time(sequence: Blob, totals: dict[Blob, Blob]) -> Blob | None:
    shape, inputs = (*sequence.shape[:-1], 1), sequence.inputs
    match primitive := sequence.primitive:
        case p.Contraction(_, nest):
            return Blob(replace(primitive, shape=shape, nest=replace(nest, out=(*nest.out[:-1], ZERO))), *inputs)
        case p.ScatterAdd():
            return Blob(replace(primitive, shape=shape), *inputs)
        case p.Reduce("sum", axes):
            return Blob(p.Reduce("sum", (*axes, len(shape) - 1)), *inputs)
        case p.View() if inputs[0] in totals:
            return Blob(replace(primitive, shape=shape), totals[inputs[0]])
    return None
