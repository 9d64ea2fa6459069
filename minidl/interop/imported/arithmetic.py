"""Element-wise functions, reductions and products. For any other function of blobs there is `tensor.each`."""

import string
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from math import prod
from typing import Any, Literal

import numpy as np

from minidl.errors import ShapeError
from minidl.graph import ROWS, Blob, ops
from minidl.graph.sizes import capacity
from minidl.graph.subscripts import parse_einsum
from minidl.interop.imported import faults
from minidl.interop.imported.functions import tanh_gelu
from minidl.interop.imported.structure import arange, pad, squeeze, unsqueeze
from minidl.interop.imported.tensor import Kind, Stored, Tensor, Unsupported, each, factored, spelled, tensor
from minidl.layers.neurons import GELU, Neuron, safe_sqrt

Axes = int | Sequence[int] | None


def cast(x: Any, kind: Kind) -> Tensor:
    if (x := tensor(x)).kind == kind:
        return x
    if (x.kind, kind) == ("float", "int") and (x.has_rows or x.blob.inputs):
        return each(faults.to_int, x)
    return each({"float": ops.to_float, "int": ops.to_int, "bool": lambda x: 1 - ops.equal(x, 0)}[kind], x, kind=kind)


def neuron(function: Neuron, x: Any) -> Tensor:
    """One of minidl's own neurons that has no parameters."""
    return each(lambda x: function.forward(None, ops.to_float(x)), x)  # type: ignore[arg-type]


def gelu(x: Any, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return neuron(GELU(), x) if approximate == "none" else each(tanh_gelu, x)


def where(condition: Any, a: Any, b: Any) -> Tensor:
    kinds = {tensor(a).kind, tensor(b).kind}
    a = a if isinstance(a, float) else tensor(a)  # so that two integers stay integers
    return each(ops.where, condition, a, b, kind="bool" if kinds == {"bool"} else None)


def clip(x: Any, low: Any = None, high: Any = None) -> Tensor:
    """The gradient passes at the bounds too."""
    x = x if low is None else each(lambda x, low: ops.where(x < low, low, x), x, low)
    return tensor(x) if high is None else each(lambda x, high: ops.where(x > high, high, x), x, high)


def triangle(x: Any, diagonal: Any, upper: bool) -> Tensor:
    """With 0 beyond that diagonal of the last two axes."""
    offset = arange(x.shape[-1]) - unsqueeze(arange(x.shape[-2]), 1)
    return where(each(Blob.__ge__ if upper else Blob.__le__, offset, diagonal), x, cast(0, tensor(x).kind))


def power(x: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, int | float):
        return each(lambda x: x**exponent, x)

    if tensor(x).kind != "float" and tensor(exponent).kind != "float":
        raise Unsupported("an integer's exponent must be one fixed number. Make the base a float.")

    def raised(x: Blob, y: Blob) -> Blob:
        size = ops.where(ops.equal(x, 0), ops.where(y > 0, 0.0, np.inf), ops.exp(ops.log(abs(x) + ops.equal(x, 0)) * y))
        sign = ops.where(ops.equal(y, ops.floor(y)), 1 - 2 * (y % 2), np.nan)
        return ops.where(ops.equal(y, 0), 1.0, size * ops.stop_gradient(ops.where(x < 0, sign, 1.0)))

    return each(raised, cast(x, "float"), cast(exponent, "float"))


def reduce(function: Callable[..., Blob], x: Any, axes: Axes, keepdims: bool = False) -> Tensor:
    """`function(blob, axes, keepdims=True)`, such as `ops.sum`, `ops.mean` or `ops.max`. None is all axes."""
    x = tensor(x)
    listed = range(x.ndim) if axes is None else [axes] if isinstance(axes, int) else axes
    y = Tensor(function(x.blob, x.within_rows(listed), keepdims=True), x.axes)
    return y if keepdims else squeeze(y, listed)


def smallest(x: Blob, axes: Sequence[int], keepdims: bool) -> Blob:
    return -ops.max(-x, axes, keepdims)


def log_sum_exp(x: Blob, axes: Sequence[int], keepdims: bool) -> Blob:
    most = ops.stop_gradient(ops.max(x, axes, keepdims))
    most = ops.where(abs(most) < np.inf, most, 0)
    return most + ops.log(ops.sum(ops.exp(x - most), axes, keepdims))


def norm(x: Tensor, order: float, axes: Axes, keepdims: bool = False) -> Tensor:
    if order == np.inf:
        return reduce(ops.max, each(abs, x), axes, keepdims)
    if order <= 0:
        raise Unsupported(f"a norm of order {order} is not supported.")
    total = reduce(ops.sum, each(lambda x: x * x if order == 2 else abs(x) ** order, x), axes, keepdims)
    return each(safe_sqrt, total) if order == 2 else power(total, 1 / order)


def argmax(x: Tensor, axis: int, keepdims: bool = False, last: bool = False) -> Tensor:
    size = x.shape[x.axis(axis)]
    places = arange(size).reshaped([size, *[1] * (x.ndim - x.axis(axis) - 1)])
    best = each(ops.equal, x, reduce(ops.max, x, axis, keepdims=True))
    found = where(best, cast(places, "float"), -1.0 if last else float(capacity(size)))
    return cast(reduce(ops.max if last else smallest, found, axis, keepdims), "int")


def softmax(x: Tensor, axis: int) -> Tensor:
    x, at = x.single(axis)
    return Tensor(ops.softmax(x.blob, at), x.axes)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    x, at = x.single(axis)
    return Tensor(log_softmax_of(x.blob, at), x.axes)


def log_softmax_of(x: Blob, axis: int) -> Blob:
    shifted = x - ops.stop_gradient(ops.max(x, axis, keepdims=True))
    return shifted - ops.log(ops.sum(ops.exp(shifted), axis, keepdims=True))


def cumulative_sum(x: Tensor, axis: int) -> Tensor:
    """In as many passes as the size has bits."""
    x = cast(x, "int") if x.kind == "bool" else x
    for bit in range((capacity(x.shape[axis]) - 1).bit_length()):
        x = x + pad(x, axis, 2**bit, -(2**bit))
    return x


def einsum(subscripts: str, *operands: Any) -> Tensor:
    tensors = list(map(tensor, operands))
    return contract(tensors, *parse_einsum(subscripts, [x.shape for x in tensors]))


def contract(tensors: Sequence[Tensor], labels: Sequence[Sequence[Hashable]], output: Sequence[Hashable]) -> Tensor:
    """An einsum with any labels. In the result's blob, the axes that a weight brings are the channels."""
    if all(x.kind != "float" for x in tensors):
        return _contract_integers(tensors, labels, output)
    order = sorted(range(len(tensors)), key=lambda n: not tensors[n].has_rows)
    found = factored([tensors[n] for n in order], [labels[n] for n in order])
    kept = [key for label in output for key in found.parts[label]]
    if ROWS not in kept and any(x.rows_axis is not None for x in tensors):
        raise Unsupported(f"it sums over the rows of {' and '.join(spelled(x.shape) for x in tensors)}.")
    with_rows = [key for blob, own in zip(found.blobs, found.keys, strict=True) if blob.has_rows for key in own]
    brought = [key for key in kept if key not in with_rows]
    keys = [key for key in dict.fromkeys(with_rows[:1] + brought + with_rows) if key in kept or key == ROWS]
    letters = dict(zip(dict.fromkeys(chain(*found.keys)), string.ascii_letters, strict=False))
    present = [key for key in keys if key in letters]
    spelt = ["".join(letters[key] for key in own) for own in [*found.keys, present]]
    y = ops.einsum(f"{','.join(spelt[:-1])}->{spelt[-1]}", *found.blobs)
    y = ops.rearrange(y, [present.index(key) if key in present else None for key in keys])
    return found.result(y, keys, output)


def _contract_integers(
    tensors: Sequence[Tensor], labels: Sequence[Sequence[Hashable]], output: Sequence[Hashable]
) -> Tensor:
    """As products and a sum, since a contraction is in float32."""
    every = list(dict.fromkeys(chain(output, *labels)))
    factors = []
    for x, given in zip(tensors, labels, strict=True):
        x, own = cast(x, "int"), list(given)
        for axis, label in reversed(list(enumerate(own))):
            if (first := own.index(label)) != axis:
                diagonal = each(ops.equal, *(along(arange(x.shape[at]), at, x) for at in (first, axis)))
                x = reduce(ops.sum, where(diagonal, x, 0), axis)
                del own[axis]
        factors.append(Tensor(x.blob, [x.axes[own.index(label)] if label in own else () for label in every]))
    return reduce(ops.sum, prod(factors[1:], start=factors[0]), range(len(output), len(every)))


def matmul(a: Any, b: Any) -> Tensor:
    """As NumPy's `@`."""
    a, b = tensor(a), tensor(b)
    if not a.ndim or not b.ndim or (a.shape[-1] == 1) != (b.shape[-min(2, b.ndim)] == 1):
        raise ShapeError(f"{spelled(a.shape)} @ {spelled(b.shape)} needs (…, m, k) and (…, k, n).")
    m, n, batch = ["m"] * (a.ndim > 1), ["n"] * (b.ndim > 1), range(2 - max(a.ndim, b.ndim), 0)
    return contract([a, b], [[*range(2 - a.ndim, 0), *m, "k"], [*range(2 - b.ndim, 0), "k", *n]], [*batch, *m, *n])


def linear(x: Tensor, weight: Any, bias: Any = None) -> Tensor:
    """`x @ weight.T + bias`."""
    weight = tensor(weight)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        if weight.ndim == 1:
            return squeeze(linear(x, unsqueeze(weight, 0), bias), [-1])
        raise ShapeError(f"the weight {spelled(weight.shape)} does not fit the last axis of {spelled(x.shape)}.")
    if x.kind == "float" and x.has_rows and 1 < x.blob.ndim <= 5 and x.axes[-1] == tuple(range(1, x.blob.ndim)):
        # As in InnerProduct, the weight takes the shape of the input, which is then never flattened.
        shape = (weight.shape[0], *x.blob.shape[1:])
        matrix = weight.make(shape) if isinstance(weight, Stored) and weight.learnt else None
        if matrix is not None or not weight.has_rows:
            y = ops.inner_product(x.blob, ops.reshape(weight.plain(), shape) if matrix is None else matrix)
            return with_bias(Tensor(y, [*x.axes[:-1], (1,)]), bias, -1)
    x, outer = x.single(-1)[0], range(x.ndim - 1)  # with heads apart, the gradient would be slow
    return with_bias(contract([x, weight], [[*outer, "in"], ["out", "in"]], [*outer, "out"]), bias, -1)


def along(values: Any, axis: int, like: Tensor) -> Tensor:
    """One value for each position along `axis`, shaped to broadcast against `like`."""
    values = tensor(values)
    return Tensor(values.blob, [*values.axes, *[()] * (like.ndim - like.axis(axis) - 1)], values.kind)


def with_bias(y: Tensor, bias: Any, axis: int = 1) -> Tensor:
    return y if bias is None else y + along(bias, axis, y)
