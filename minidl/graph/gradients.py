"""Reverse-mode differentiation: one rule for each primitive, itself written in primitives."""

import math
from collections.abc import Callable, Sequence

from minidl.graph import ops, primitives as p
from minidl.graph.blob import Blob, Origin, made_by, ordered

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
    "maximum": lambda g, y, a, b: [g * _share(a, b), g * _share(b, a)],
    "where": lambda g, y, condition, a, b: [None, ops.where(condition, g, 0), ops.where(condition, 0, g)],
}


def gradients(loss: Blob, of: Sequence[Blob]) -> list[Blob | None]:
    """The gradient of the sum of `loss` for each blob in `of`; None for one that does not reach it."""
    order = ordered([loss])
    wanted = set(of)
    for blob in order:
        if not wanted.isdisjoint(blob.inputs):
            wanted.add(blob)

    found = {loss: ops.full(loss.shape, 1)}
    for blob in reversed(order):
        if blob not in found or wanted.isdisjoint(blob.inputs):
            continue
        with made_by(Origin(blob.origin.layer, "backward")):
            for x, gradient in zip(blob.inputs, _rule(blob, found[blob]), strict=True):
                if gradient is not None and x in wanted:
                    gradient = _fitted(gradient, x)
                    found[x] = found[x] + gradient if x in found else gradient
    return [found.get(blob) for blob in of]


def _rule(y: Blob, g: Blob) -> Sequence[Blob | None]:
    x, other = y.inputs[0], y.inputs[-1]
    match primitive := y.primitive:
        case p.Map(function) if function in _MAP_RULES:
            return _MAP_RULES[function](g, y, *y.inputs)
        case p.Map() | p.Winner():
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
        case p.Shift(_, start, step):
            return [Blob(p.Shift(x.shape, tuple(-a * b for a, b in zip(start, step, strict=True)), step), g)]
        case p.Gather(axis):
            return [_scatter(g, other, x, axis), None]
        case p.Convolve():
            return [_product(p.ConvolveBack, primitive, g, other), _product(p.ConvolveWeight, primitive, x, g)]
        case p.ConvolveBack():
            return [_product(p.Convolve, primitive, g, other), _product(p.ConvolveWeight, primitive, g, x)]
        case p.ConvolveWeight():
            return [_product(p.ConvolveBack, primitive, other, g), _product(p.Convolve, primitive, x, g)]
        case p.Pool("sum", window):
            return [ops.spread(g, window)]
        case p.Pool("max", window):
            return [Blob(p.Unpool(window), g, Blob(p.Winner(window), x, y))]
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


def _share(mine: Blob, other: Blob) -> Blob:
    return (mine > other) + 0.5 * ops.equal(mine, other)


def _product(kind: type[p.Convolution], like: p.Convolution, a: Blob, b: Blob) -> Blob:
    return Blob(kind(**vars(like)), a, b)


def _scatter(g: Blob, index: Blob, x: Blob, axis: int) -> Blob:
    """Each position adds up the gradients that picked it, which needs no atomics and has a fixed order."""
    axes = range(x.ndim)
    picks_last = [*(None if each == axis else each for each in axes), axis]
    picked = ops.equal(ops.rearrange(index, picks_last), ops.rearrange(ops.positions(x, axis), [*axes, None]))
    return ops.sum(ops.where(picked, ops.rearrange(g, picks_last), 0), -1)
