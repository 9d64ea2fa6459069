"""Passes that turn a step into an equal one."""

import operator
from collections.abc import Collection
from math import prod

from minidl.errors import ConfigError
from minidl.graph import primitives as p
from minidl.graph.blob import Blob, made_by, to_float
from minidl.graph.hoisting import hoisted
from minidl.graph.padding import padded
from minidl.graph.step import Step

_FOLDED = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}


def optimized(step: Step) -> Step:
    """What the tuned backends start from."""
    step = simplified(step)
    moved = hoisted(step)
    return padded(step if moved is step else simplified(moved))


def simplified(step: Step) -> Step:
    """The step without overrides, arithmetic that changes nothing, or the same work done twice."""
    known: dict[tuple[p.Primitive, tuple[Blob, ...]], Blob] = {}

    def simplify(blob: Blob) -> Blob:
        blob = _simpler(blob)
        return known.setdefault((blob.primitive, blob.inputs), blob)

    # Overrides go first, so that inputs which only they read are dropped.
    step = Step(step.outputs, {name: to_float(value) for name, value in step.updates.items()})
    step = step.rewritten(lambda x: x.inputs[0] if isinstance(x.primitive, p.Override) else pooled_first(x)[-1])
    return step.rewritten(simplify)


def _simpler(blob: Blob) -> Blob:
    match blob.primitive, [each.primitive for each in blob.inputs]:
        case p.Rearrange() | p.Reshape(), [p.Constant(_, value)]:
            return Blob(p.Constant(blob.shape, value, dtype=blob.dtype))
        case p.Rearrange(shape, outer), [p.Rearrange(_, inner)]:
            x, axes = blob.inputs[0].inputs[0], tuple(None if axis is None else inner[axis] for axis in outer)
            if shape == x.shape and all(size == 1 or axes[axis] == axis for axis, size in enumerate(shape)):
                return x
            return Blob(p.Rearrange(shape, axes), x)
        case p.Map(function), [p.Constant(_, a), p.Constant(_, b)] if function in _FOLDED and blob.dtype == "float32":
            return Blob(p.Constant(blob.shape, _FOLDED[function](a, b)))
        case (p.Map("multiply" | "divide"), [_, p.Constant(_, 1)]) | (p.Map("add" | "subtract"), [_, p.Constant(_, 0)]):
            kept = blob.inputs[0]
        case (p.Map("multiply"), [p.Constant(_, 1), _]) | (p.Map("add"), [p.Constant(_, 0), _]):
            kept = blob.inputs[1]
        case _:
            return blob
    return kept if kept.shape == blob.shape else blob


def pooled_first(blob: Blob, keep: Collection[Blob] = ()) -> list[Blob]:
    """Blobs of which the last equals `blob`, which is max pooling of a ReLU or a bias, and pools before those.

    They keep the order within a window, so they can wait until fewer values are left. The blobs in `keep` stay on the
    way to the result, so that their gradients are whole. Any other blob is given as it is.
    """
    if not (isinstance(blob.primitive, p.Pool) and blob.primitive.mode == "max"):
        return [blob]
    postponed, (x,) = [], blob.inputs
    while x not in keep and (x.primitive == p.Map("relu") or (x.primitive == p.Map("add") and _adds_bias(x))):
        postponed.append(x)
        x = x.inputs[0]
    with made_by(blob.origin):
        blobs = [Blob(blob.primitive, x) if postponed else blob]
    for each in reversed(postponed):
        with made_by(each.origin):
            blobs.append(Blob(each.primitive, blobs[-1], *each.inputs[1:]))
    return blobs


def _adds_bias(total: Blob) -> bool:
    x, bias = total.inputs
    return x.shape == total.shape and prod(bias.shape[2:]) == 1


def data_parallel(step: Step) -> Step:
    """The optimized step for one of several processes: each reduction over rows goes on to one over processes."""
    last: list[Blob] = []

    def all_reduce(blob: Blob) -> Blob:
        reduces = isinstance(blob.primitive, p.Reduce | p.Contraction | p.ScatterAdd)
        if not reduces or blob.has_rows or not any(x.has_rows for x in blob.inputs):
            return blob
        if blob.scan:
            raise ConfigError(
                f"The layer {blob.origin.layer!r} mixes rows in each step of a scan, so its rows cannot be split among "
                "processes. Give each carry an axis of rows and reduce over rows outside the scan, or use one process."
            )
        last[:] = [Blob(p.AllReduce(getattr(blob.primitive, "mode", "sum")), blob, *last)]
        return last[0]

    return optimized(step).rewritten(all_reduce)
