"""Rematerialization: the backward pass computes a normalised blob again, and does not keep it.

A normalisation's gradient needs its input anyway. Keeping the result too, and what neurons make of it, would double or
triple the memory, and reading those back takes longer than the arithmetic.
"""

from typing import Final

from minidl.graph import primitives as p
from minidl.graph.blob import Blob, made_by
from minidl.graph.shapes import row_size
from minidl.graph.step import Step

RECOMPUTE: Final = "recompute"
"""The `part` in the origin of a blob that should be computed as late as it can be."""

_MOST_OPERATIONS = 32
_CENTRING = (p.Map("add"), p.Map("subtract"))


def recomputed(step: Step) -> Step:
    blobs = step.blobs()
    early: set[Blob] = set()  # what the forward pass alone determines
    operations: dict[Blob, frozenset[Blob]] = {}  # of element-wise work that reads no more values than it gives
    for blob in blobs:
        is_simple = isinstance(blob.primitive, p.Source | p.Map | p.View | p.Argmax)
        if blob.origin.part == "forward" or (is_simple and early.issuperset(blob.inputs)):
            early.add(blob)
            if blob.has_rows and not blob.scan and isinstance(blob.primitive, p.Map | p.Slice):
                found = frozenset([blob]).union(*(operations.get(x, ()) for x in _large_inputs(blob)))
                if len(found) <= _MOST_OPERATIONS and _size(_leaves(found)) <= row_size(blob.shape):
                    operations[blob] = found

    # Of what the backward pass needs, `x - mean` shows a normalisation. Its `x` is kept, and all from it is done again.
    needed = dict.fromkeys(x for blob in blobs if blob not in early for x in blob.inputs if x in operations)
    is_centred = (x for x in needed if all(each.primitive in _CENTRING for each in operations[x]))
    centred = [x for x in is_centred if any(each.primitive == _CENTRING[1] for each in operations[x])]
    kept = set().union(*(_leaves(operations[x]) for x in centred))
    again = set().union(*(operations[x] for x in needed if not kept.isdisjoint(_leaves(operations[x]))))

    new: dict[Blob, Blob] = {}
    later: dict[Blob, Blob] = {}
    for blob in blobs:
        inputs = tuple(later[x] if blob not in early and x in later else new[x] for x in blob.inputs)
        with made_by(blob.origin):
            new[blob] = blob if inputs == blob.inputs else Blob(blob.primitive, *inputs)
        if blob in again:
            with made_by(blob.origin._replace(part=RECOMPUTE)):
                later[blob] = Blob(blob.primitive, *(later.get(x, new[x]) for x in blob.inputs))
    return Step(*({name: new[blob] for name, blob in each.items()} for each in (step.outputs, step.updates)))


def _large_inputs(blob: Blob) -> list[Blob]:
    return [x for x in blob.inputs if x.has_rows and (x.shape == blob.shape or isinstance(blob.primitive, p.Slice))]


def _leaves(operations: frozenset[Blob]) -> set[Blob]:
    return {x for blob in operations for x in _large_inputs(blob)} - operations


def _size(blobs: set[Blob]) -> int:
    return sum(row_size(blob.shape) for blob in blobs)
