"""Reverse-mode differentiation: one rule for each primitive, itself written in primitives."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from minidl.graph import contractions, ops, primitives as p
from minidl.graph.blob import Blob, Origin, made_by, ordered
from minidl.graph.passes import pooled_first
from minidl.graph.scans import Loop, current, with_loops

# Each rule takes the result's gradient, the result and the inputs. Functions that are not here are flat.
_MAP_RULES: dict[str, Callable[..., Sequence[Blob | None]]] = {
    "copy": lambda g, y, x: [g],
    "relu": lambda g, y, x: [ops.where(y > 0, g, 0)],
    "abs": lambda g, y, x: [g * ((x > 0) - (x < 0))],
    "sqrt": lambda g, y, x: [g * 0.5 / y],
    "exp": lambda g, y, x: [g * y],
    "log": lambda g, y, x: [g / x],
    "tanh": lambda g, y, x: [g * (1 - y * y)],
    "erf": lambda g, y, x: [g * ops.exp(-x * x) * (2 / math.sqrt(math.pi))],
    "cos": lambda g, y, x: [g * ops.cos(x + math.pi / 2)],
    "add": lambda g, y, a, b: [g, g],
    "subtract": lambda g, y, a, b: [g, -g],
    "multiply": lambda g, y, a, b: [g * b, g * a],
    "divide": lambda g, y, a, b: [g / b, -g * y / b],
    "maximum": lambda g, y, a, b: [g * _wins(a, b), g * _wins(b, a)],
    "where": lambda g, y, condition, a, b: [None, ops.where(condition, g, 0), ops.where(condition, 0, g)],
}


Contribution = tuple[Blob, Blob]
"""A blob, and one term of its gradient."""


def gradients(loss: Blob, of: Sequence[Blob]) -> list[Blob | None]:
    """The gradient of the sum of `loss` for each blob in `of`; None for one that does not reach it."""
    items = with_loops(ordered([loss]))
    backward = _Backward(set(of))
    for item in items:
        backward.mark(item)
    backward.add(loss, ops.full(loss.shape, 1))
    for item in reversed(items):
        for x, gradient in backward.through_loop(item) if isinstance(item, Loop) else backward.through(item):
            backward.add(x, gradient)
    return [backward.found.get(blob) for blob in of]


class _Backward:
    """`found` has the gradients so far, for the blobs that depend on those `asked` for."""

    def __init__(self, asked: set[Blob]) -> None:
        self.found: dict[Blob, Blob] = {}
        self._asked, self._wanted = asked, set(asked)

    def mark(self, item: Blob | Loop) -> None:
        if isinstance(item, Blob):
            if item.dtype == "float32" and not self._wanted.isdisjoint(item.inputs):
                self._wanted.add(item)
            return
        for _ in range(len(item.carries) + 1):  # each round may reach one more carry
            for blob in item.body:
                self.mark(blob)
            self._wanted.update(carry for carry, following in item.carries.items() if following in self._wanted)
        self._wanted.update(blob for blob in item.exits if blob.inputs[0] in self._wanted)

    def add(self, x: Blob, gradient: Blob) -> None:
        with made_by(Origin(gradient.origin.layer, "backward")):
            self.found[x] = self.found[x] + gradient if x in self.found else gradient

    def through(self, blob: Blob) -> Iterator[Contribution]:
        """The terms that a blob gives to its inputs."""
        if blob not in self.found or self._wanted.isdisjoint(blob.inputs):
            return
        # The gradient follows the graph as the passes will leave it, so that it needs no blob that they drop.
        equal, gradient = pooled_first(blob, keep=self._asked), self.found[blob]
        for each in equal:
            self.mark(each)
        for each in reversed(equal):
            with made_by(Origin(each.origin.layer, "backward")):
                pairs = zip(each.inputs, _rule(each, gradient), strict=True)
                terms = [(x, _fitted(term, x)) for x, term in pairs if term is not None and x in self._wanted]
            for x, term in terms:
                if x in equal:
                    gradient = term
                else:
                    yield x, term

    def through_loop(self, loop: Loop) -> list[Contribution]:
        """A scan the other way, which carries the carries' gradients."""
        exits = {blob: self.found[blob] for blob in loop.exits if blob in self.found and blob.inputs[0] in self._wanted}
        if not exits:
            return []
        with made_by(Origin(loop.recurrence.origin.layer, "backward")):
            scan = replace(loop.scan, reverse=not loop.scan.reverse)
            carried = [carry for carry in loop.carries if carry in self._wanted]
            lasts = {carry: ops.full(carry.shape, 0) for carry in carried}
            for blob in (blob for blob in exits if isinstance(blob.primitive, p.Final)):
                lasts[blob.inputs[0]] += exits[blob]
            carries = [Blob(p.Carry(scan, number), last) for number, last in enumerate(lasts.values())]
            seeds = [(loop.carries[carry], g) for carry, g in zip(carried, carries, strict=True)]
            seeds += [(y.inputs[0], current(g, scan)) for y, g in exits.items() if isinstance(y.primitive, p.Stack)]
            outer = self._through_body(loop, seeds)

            entries = [x for x in loop.body if isinstance(x.primitive, p.Current) and x in self.found]
            following = [self.found[x] if x in self.found else ops.full(x.shape, 0) for x in carried]
            results = [*following, *(self.found[x] for x in entries), *(term for _, term in outer)]
            moved = _moved_into(scan, results, loop)
            recurrence = Blob(p.Recurrence(scan), *carries, *(moved[x] for x in following))
            return [
                *((x.inputs[0], Blob(p.Final(scan), g, recurrence)) for x, g in zip(carried, carries, strict=True)),
                *((x.inputs[0], Blob(p.Stack(scan), moved[self.found[x]], recurrence)) for x in entries),
                *((x, ops.sum(Blob(p.Stack(scan), moved[term], recurrence), -1)) for x, term in outer),
            ]

    def _through_body(self, loop: Loop, seeds: list[Contribution]) -> list[Contribution]:
        """Finds the gradients within one step, and gives the terms for the blobs outside."""
        inner = (blob for blob in reversed(loop.body) if not isinstance(blob.primitive, p.Carry | p.Current))
        outer = []
        for x, term in itertools.chain(seeds, itertools.chain.from_iterable(map(self.through, inner))):
            if x.scan:
                self.add(x, term)
            elif x in self._wanted:
                outer.append((x, term))
        return outer


def _moved_into(scan: p.Scan, results: list[Blob], forward: Loop) -> dict[Blob, Blob]:
    """Gradient rules use the forward body's values. In the backward `scan`, those come from their stacks."""
    body = set(forward.body)

    def is_saved(x: Blob) -> bool:
        computed_forward = x in body or x.origin.part == "forward"
        return x.scan is forward.scan and computed_forward and not isinstance(x.primitive, p.View)

    def is_leaf(x: Blob) -> bool:
        return x.scan is None or is_saved(x) or isinstance(x.primitive, p.Carry | p.Current)

    moved: dict[Blob, Blob] = {}
    for blob in ordered(results, lambda x: () if is_leaf(x) else x.inputs):
        with made_by(blob.origin):
            if not is_leaf(blob):
                moved[blob] = Blob(blob.primitive, *(moved[x] for x in blob.inputs))
            elif is_saved(blob):
                moved[blob] = current(Blob(p.Stack(forward.scan), blob, forward.recurrence), scan)
            else:
                moved[blob] = current(blob.inputs[0], scan) if blob.scan is forward.scan else blob
    return moved


def _rule(y: Blob, g: Blob) -> Sequence[Blob | None]:
    x, other = y.inputs[0], y.inputs[-1]
    match primitive := y.primitive:
        case p.Map(function) if function in _MAP_RULES:
            return _MAP_RULES[function](g, y, *y.inputs)
        case p.Map() | p.Argmax():
            return [None] * len(y.inputs)
        case p.Reduce("sum"):
            return [g]
        case p.Reduce("max", axes):
            winners = ops.equal(x, y)
            return [winners * (g / ops.sum(winners, axes, keepdims=True))]
        case p.Rearrange(_, axes):
            total = ops.sum(g, [axis for axis, source in enumerate(axes) if source is None], keepdims=True)
            return [ops.rearrange(total, [axes.index(axis) if axis in axes else None for axis in range(x.ndim)])]
        case p.Reshape():
            return [ops.reshape(g, x.shape)]
        case p.Slice(_, start, step):
            signs = [1 if each > 0 else -1 for each in step]
            start = tuple(-first * sign for first, sign in zip(start, signs, strict=True))
            return [Blob(p.Slice(x.shape, start, tuple(signs)), _dilated(g, list(map(abs, step))))]
        case p.Gather(axis):
            return [Blob(p.ScatterAdd(axis, x.shape), g, other), None]
        case p.ScatterAdd(axis):
            return [Blob(p.Gather(axis), g, other), None]
        case p.Contraction():
            first, second = (contractions.transposed(primitive, side, y.inputs[side].shape) for side in (0, 1))
            return [Blob(first, g, other), Blob(second, x, g)]
        case p.Pool("sum", window):
            return [ops.spread(g, window)]
        case p.Pool("max", window):
            return [Blob(p.Unpool(window), g, Blob(p.Argmax(window), x, y))]
        case p.Unpool(window) if len(y.inputs) == 1:
            return [ops.sum_pool(g, window)]
        case p.Override(rule):
            return [None, *rule(g)]
    raise NotImplementedError(f"{y} has no gradient")


def _fitted(gradient: Blob, x: Blob) -> Blob:
    """Sum over the axes along which `x` was broadcast, and repeat along those that were summed."""
    if not x.shape:
        return ops.sum(gradient)
    if gradient.ndim == x.ndim:
        gradient = ops.sum(gradient, [axis for axis, size in enumerate(x.shape) if size == 1], keepdims=True)
    return ops.broadcast(gradient, x.shape)


def _wins(mine: Blob, other: Blob) -> Blob:
    return (mine > other) + 0.5 * ops.equal(mine, other)


def _dilated(x: Blob, steps: list[int]) -> Blob:
    """With `step - 1` zeros after each value, along each axis."""
    for axis, step in enumerate(steps):
        if step > 1:
            before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            x = ops.crop(ops.reshape(x, (*before, size, 1, *after)), [0] * (x.ndim + 1), (*before, size, step, *after))
            x = ops.reshape(x, (*before, size * step, *after))
    return x
