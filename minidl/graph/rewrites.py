"""Passes that turn a step into an equal one."""

import operator

from minidl.graph import primitives as p
from minidl.graph.blob import Blob
from minidl.graph.step import Step

_FOLDED = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}


def simplified(step: Step) -> Step:
    """The step without overrides, arithmetic that changes nothing, or the same work done twice."""
    known: dict[tuple[p.Primitive, tuple[Blob, ...]], Blob] = {}

    def simplify(blob: Blob) -> Blob:
        blob = _simpler(blob)
        return known.setdefault((blob.primitive, blob.inputs), blob)

    # Overrides go first and alone, so that inputs which only they read are dropped.
    step = step.rewritten(lambda blob: blob.inputs[0] if isinstance(blob.primitive, p.Override) else blob)
    return step.rewritten(simplify)


def _simpler(blob: Blob) -> Blob:
    match blob.primitive, [each.primitive for each in blob.inputs]:
        case p.Rearrange() | p.Reshape(), [p.Constant(_, value)]:
            return Blob(p.Constant(blob.shape, value))
        case p.Rearrange(shape, outer), [p.Rearrange(_, inner)]:
            x, axes = blob.inputs[0].inputs[0], tuple(None if axis is None else inner[axis] for axis in outer)
            if shape == x.shape and all(size == 1 or axes[axis] == axis for axis, size in enumerate(shape)):
                return x
            return Blob(p.Rearrange(shape, axes), x)
        case p.Map(function), [p.Constant(_, a), p.Constant(_, b)] if function in _FOLDED:
            return Blob(p.Constant(blob.shape, _FOLDED[function](a, b)))
        case (p.Map("multiply" | "divide"), [_, p.Constant(_, 1)]) | (p.Map("add" | "subtract"), [_, p.Constant(_, 0)]):
            kept = blob.inputs[0]
        case (p.Map("multiply"), [p.Constant(_, 1), _]) | (p.Map("add"), [p.Constant(_, 0), _]):
            kept = blob.inputs[1]
        case _:
            return blob
    return kept if kept.shape == blob.shape else blob


def shared(step: Step) -> Step:
    """The step for one of several processes: each reduction over rows goes on to one over processes."""
    last: list[Blob] = []

    def share(blob: Blob) -> Blob:
        match blob.primitive:
            case p.Reduce(mode) if blob.inputs[0].has_rows and not blob.has_rows:
                last[:] = [Blob(p.Share(mode), blob, *last)]
            case p.ConvolveWeight():
                last[:] = [Blob(p.Share("sum"), blob, *last)]
            case _:
                return blob
        return last[0]

    return simplified(step).rewritten(share)
