"""Runs the losses of a very large row a slab at a time, so that no blob of its size is needed but the inputs.

A loss mostly works on each position alone, adds up over them, and then goes on with the sums. Those can be added up
over slabs. The step for a slab shows, beside that for the whole row, which blobs have positions.
"""

from collections.abc import Callable, Mapping
from itertools import pairwise
from math import prod

import numpy as np

from minidl.data.ragged import Arrays, Shapes
from minidl.errors import ShapeError
from minidl.graph import Blob, Step, primitives as p
from minidl.layers.scores import same_rows
from minidl.net.parameters import Weights
from minidl.net.runner import Runner

SLAB_VALUES = 2**21  # in the largest input


class Slabs:
    """`step_for` gives the step for inputs of any row shapes, and `whole` is that for `shapes`.

    It raises a `ShapeError` if the rows are small, or the step cannot be split.
    """

    def __init__(
        self, whole: Step, shapes: Shapes, step_for: Callable[[Shapes], Step], runner: Callable[[Step], Runner]
    ) -> None:
        largest = max(shapes.values(), key=prod)
        space, height = largest[1:], max(2, SLAB_VALUES * prod(largest[1:2]) // prod(largest))
        if not space or space[0] < 2 * height:
            raise ShapeError("the rows are small")
        self._shapes, self._edges = shapes, [*range(0, space[0] - height + 1, height), space[0]]
        self._axes = {top: len(s) - len(space) for top, s in shapes.items() if s[-len(space) :] == space}
        self._runners: dict[int, Runner] = {}
        for n in set(np.diff(self._edges).tolist()):
            slab = step_for(
                {**shapes} | {top: (*shapes[top][:axis], n, *space[1:]) for top, axis in self._axes.items()}
            )
            sums = _sums(whole, slab)
            if sums:
                self._runners[n] = runner(Step({f":sum{index}": each for index, each in enumerate(sums.values())}))
        fed = {blob: Blob(p.Feed(blob.shape, f":sum{index}")) for index, blob in enumerate(sums)}
        self._views = {name: (top, y) for name, y in whole.outputs.items() if (top := _feed_of(y))}
        rest = Step({name: y for name, y in whole.outputs.items() if name not in self._views})
        self._rest = runner(rest.rewritten(lambda blob: fed.get(blob, blob))) if rest.outputs else None

    def run(self, arrays: Mapping[str, np.ndarray], rows: int, weights: Weights | None) -> Arrays:
        """The outputs of the whole step. Those that are just its inputs are views."""
        arrays = {top: arrays[top].reshape(rows, *shape) for top, shape in self._shapes.items()}
        outputs = {
            name: np.asarray(arrays[top], y.dtype).reshape(rows, *y.shape[1:]) for name, (top, y) in self._views.items()
        }
        for y in outputs.values():
            y.flags.writeable = False  # it may be the caller's own array
        sums: dict[str, np.ndarray] = {}
        for start, stop in pairwise(self._edges if self._runners else ()):
            slab = {top: arrays[top][:, *[slice(None)] * axis, start:stop] for top, axis in self._axes.items()}
            for name, y in self._runners[stop - start].run(arrays | slab, rows, weights).items():
                sums[name] = sums.get(name, 0) + y.astype(np.float64)
        return outputs | (self._rest.run(arrays | sums, rows, weights) if self._rest else {})


def _sums(whole: Step, slab: Step) -> dict[Blob, Blob]:
    """Each sum over positions in `whole`, with its part in `slab`."""
    # The blobs with positions, and those that a slab alone would get wrong.
    cut, of_whole, sums = set[Blob](), set[Blob](), dict[Blob, Blob]()
    blobs = whole.blobs(), slab.blobs()
    for ours, theirs in zip(*blobs, strict=False):
        is_cut, reads_cut = ours.shape != theirs.shape, not cut.isdisjoint(ours.inputs)
        is_sum = isinstance(ours.primitive, p.Reduce) and ours.primitive.mode == "sum"
        if (is_cut or reads_cut) and not (
            len(blobs[0]) == len(blobs[1])
            and type(ours.primitive) is type(theirs.primitive)
            and of_whole.isdisjoint(ours.inputs)
            and (_is_positionwise(ours, theirs) if is_cut else is_sum)
        ):
            raise ShapeError("its positions depend on each other")
        if is_cut:
            cut.add(ours)
        elif reads_cut or not of_whole.isdisjoint(ours.inputs) or ours.primitive != theirs.primitive:
            of_whole.add(ours)
            sums |= {ours: theirs} if reads_cut else {}
    if any(y in cut and not _feed_of(y) for y in whole.outputs.values()):
        raise ShapeError("it gives a value for each position")
    return sums


def _is_positionwise(ours: Blob, theirs: Blob) -> bool:
    if sum(a != b for a, b in zip(ours.shape, theirs.shape, strict=False)) > 1:
        return False
    match ours.primitive, theirs.primitive:
        case p.Constant(value=a), p.Constant(value=b):
            return a == b
        case p.Reshape(), _:
            return same_rows(ours.shape, ours.inputs[0].shape)
    return isinstance(ours.primitive, p.Feed | p.Map | p.Reduce | p.Rearrange | p.Override)


def _only_adds_axes(blob: Blob) -> bool:
    if not isinstance(blob.primitive, p.Rearrange):
        return False
    axes = [axis for axis in blob.primitive.axes if axis is not None]
    return axes == sorted(axes) and same_rows(blob.shape, blob.inputs[0].shape)


def _feed_of(blob: Blob) -> str | None:
    """The name of the feed whose values it has, in the same order."""
    while isinstance(blob.primitive, p.Reshape | p.Override) or _only_adds_axes(blob):
        blob = blob.inputs[0]
    return blob.primitive.name if isinstance(blob.primitive, p.Feed) else None
