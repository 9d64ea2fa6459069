"""Keeps a model's integer inputs exact. Models compute in int64 and minidl in int32, so the data's range is limited."""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from minidl.data.labels import Integers
from minidl.graph import Blob, ordered, primitives as p
from minidl.graph.scans import Loop, with_loops
from minidl.graph.shapes import row_size
from minidl.graph.sizes import capacity
from minidl.interop.imported.tensor import CLIPPED, Unsupported
from minidl.layers.scope import Scope

_MOST_TERMS = 2**16  # in a sum or a loop. An axis of any size would otherwise leave no range at all.
_FOLLOWED_STEPS = 32  # of a loop. What doubles overflows within them, and other growth is taken to go on evenly.
_ARITHMETIC = [p.Map(name) for name in ("add", "subtract", "multiply", "floor_divide", "to_float")]
_ADVICE = "minidl's integers have 32 bits. Compute that part outside the model, or in floats if it may be rounded."

Carried = Mapping[Blob, tuple[Blob, int]]  # for each carry of a loop: its next value, and the number of steps


def exact(x: Blob, scope: Scope) -> Blob:
    """A bottom as int32, if the data layer gives it so."""
    if x.primitive != p.Map("to_float") or x not in scope.sources:
        return x
    scope.sources = {**scope.sources, x.inputs[0]: scope.sources[x]}
    return x.inputs[0]


def check_constants(results: Sequence[Blob]) -> None:
    """Refuses arithmetic on a constant that int32 cannot hold. It may be compared, or mark what is left out."""
    clipped: set[Blob] = set()
    for blob in ordered(results):
        if not blob.inputs:
            if blob.dtype == "int32" and _sizes(blob).max() >= CLIPPED:
                clipped.add(blob)
        elif isinstance(blob.primitive, p.View | p.Gather) or _is_negation(blob):
            if blob.inputs[0] in clipped:
                clipped.add(blob)
        elif blob.primitive in _ARITHMETIC and not clipped.isdisjoint(blob.inputs):
            raise Unsupported(f"it computes with an integer constant of {CLIPPED:,} or more, but {_ADVICE}")


def _is_negation(blob: Blob) -> bool:
    return blob.primitive == p.Map("multiply") and getattr(blob.inputs[1].primitive, "value", None) == -1


def limit(scope: Scope, bottoms: Sequence[Blob], casts: Sequence[Blob], results: Sequence[Blob]) -> int:
    """Has the data layer refuse values of these `bottoms` that are not whole, or too large for exact results.

    Gives the bound that `casts`, the integers made from floats, must stay below.
    """
    if not bottoms and not casts:
        return CLIPPED
    blobs = ordered(results)
    rounded = set(ordered(blob for blob in blobs if blob.primitive == p.Map("to_int")))  # floats on the way to integers
    carried = {
        carry: (following, capacity(loop.scan.length))
        for loop in with_loops(blobs)
        if isinstance(loop, Loop)
        for carry, following in loop.carries.items()
        if carry.dtype == "int32"
    }
    whole: dict[Blob, None] = {}
    for blob in blobs:
        is_moved = isinstance(blob.primitive, p.View | p.ScatterAdd) and blob.inputs[0] in whole
        if blob.dtype == "int32" or (blob in rounded and (blob.primitive == p.Map("to_float") or is_moved)):
            whole[blob] = None

    def widest(free: Sequence[Blob], others: Sequence[Blob] = (), their_bound: int = 0) -> int:
        for bound in (min(2**bits, CLIPPED) for bits in range(31, 0, -1)):
            if _fits(list(whole), carried, dict.fromkeys(others, their_bound - 1) | dict.fromkeys(free, bound - 1)):
                return bound
        raise Unsupported(f"its arithmetic could overflow even for inputs of 1, since {_ADVICE}")

    bound = cast_bound = widest([*bottoms, *casts])
    if bottoms and casts:  # each kind takes the room that the other leaves
        bound = widest(bottoms, casts, cast_bound)
        cast_bound = widest(casts, bottoms, bound)
    for x in (each for each in bottoms if each in scope.sources):
        top, tokens = scope.sources[x], scope.registry.tokens
        own = bound if isinstance(x.primitive, p.Feed) else min(bound, 2**24)  # else it has been through float32
        kind = type(tokens.get(top, Integers()))
        tokens[top] = kind(min(own, tokens.get(top, own)))
    return cast_bound


def _fits(blobs: Sequence[Blob], carried: Carried, largest: Mapping[Blob, float]) -> bool:
    """Whether all that follows from inputs of at most these sizes stays exact."""
    known = dict(largest)
    for done in range(_FOLLOWED_STEPS + 1):
        if (bounds := _bounds(blobs, known)) is None:
            return False
        grown = {}
        for carry, (following, length) in carried.items():
            left = min(_MOST_TERMS, length) - done
            if left > 0 and (growth := bounds.get(following, 0) - bounds.get(carry, 0)) > 0:
                grown[carry] = bounds.get(carry, 0) + growth * (left if done == _FOLLOWED_STEPS - 1 else 1)
        if not grown:
            break
        known |= grown
    return True


def _bounds(blobs: Sequence[Blob], known: Mapping[Blob, float]) -> dict[Blob, float] | None:
    """On the size of all that follows from the `known` ones, or None if one is too large to be exact."""
    bounds = dict(known)
    for blob in blobs:
        if blob in bounds or not any(x in bounds for x in blob.inputs):
            continue
        given = [bounds[x] if x in bounds else _sizes(x).max() for x in blob.inputs]
        match blob.primitive:
            case p.Map("add" | "subtract"):
                bounds[blob] = sum(given)
            case p.Map("multiply"):
                bounds[blob] = prod(given)
            case p.Map("floor_divide"):
                bounds[blob] = given[0] / max(1, _sizes(blob.inputs[1]).min()) + 1
            case p.Reduce("sum"):
                bounds[blob] = given[0] * min(_MOST_TERMS, row_size(blob.inputs[0].shape) // row_size(blob.shape))
            case p.ScatterAdd(axis=axis):
                bounds[blob] = given[0] * min(_MOST_TERMS, capacity(blob.inputs[0].shape[axis]))
            case p.Gather():
                bounds[blob] = given[0]
            case _:
                bounds[blob] = max(given)
        if bounds[blob] >= (2**31 if blob.dtype == "int32" else 2**24):
            return None
    return bounds


def _sizes(x: Blob) -> np.ndarray:
    """The absolute values of a constant. All else that is no input, such as a position, counts as small."""
    while isinstance(x.primitive, p.View):
        x = x.inputs[0]
    return np.abs(np.array(getattr(x.primitive, "values", getattr(x.primitive, "value", 1)), float))
