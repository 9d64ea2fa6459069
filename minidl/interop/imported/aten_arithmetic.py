"""PyTorch's element-wise functions, reductions and products."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from minidl.graph import Blob, ops
from minidl.graph.blob import promoted
from minidl.interop.imported import arithmetic, functions, networks, structure
from minidl.interop.imported.arithmetic import along, clip, linear, matmul, neuron, norm, reduce, smallest, where
from minidl.interop.imported.structure import expand, unsqueeze
from minidl.interop.imported.tensor import Tensor, Unsupported, each, tensor
from minidl.layers import neurons

Ints = Sequence[int]


def cast(x: Any, dtype: str | None = None) -> Tensor:
    if dtype not in (None, "float", "int", "bool"):
        raise Unsupported(f"minidl has no {dtype}.")
    return tensor(x) if dtype is None else arithmetic.cast(x, dtype)  # type: ignore[arg-type]


def mapped(function: Callable[..., Blob]) -> Callable[..., Tensor]:
    """A function of blobs and numbers as one of tensors, with the same signature."""
    return functools.wraps(function)(lambda *operands: each(function, *operands))


# Element by element


def divide(a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    def divided(a: Blob, b: Any) -> Blob:
        if rounding_mode == "floor":
            return functions.floor_divmod(a, b)[0]
        if rounding_mode and promoted(a, b)[0].dtype == "int32":
            return functions.truncated_divmod(a, b)[0]
        return functions.truncated(a / b) if rounding_mode else a / b  # unlike "floor", it cuts the rounded quotient

    return each(divided, a if rounding_mode else cast(a, "float"), b)


def larger(a: Blob, b: Blob) -> Blob:
    """Equal values share the gradient."""
    most = ops.maximum(a, b)
    return most if most.dtype == "int32" else ops.where(ops.equal(a, b), (a + b) * 0.5, most)


def hardtanh(x: Blob, low: float, high: float) -> Blob:
    x = ops.relu(x) if low == 0 else ops.where(x <= low, low, x)
    return ops.where(x >= high, high, x)


def hardsigmoid(x: Blob) -> Blob:
    return hardtanh(x + 3, 0, 6) * (1 / 6)


def elu(x: Tensor, alpha: float, scale: float, inner: float) -> Tensor:
    return neuron(neurons.ELU(alpha), x if inner == 1 else networks.prelu(x, inner)) * scale


def softplus(x: Blob, beta: float, threshold: float) -> Blob:
    return ops.where(x * beta > threshold, x, neurons.softplus(x * beta) * (1 / beta))


def rrelu(x: Tensor, lower: float, upper: float, training: bool) -> Tensor:
    slope = networks.random(x) * (upper - lower) + lower if training else (lower + upper) / 2
    return networks.prelu(x, slope)


def nan_to_num(x: Blob, nan: float | None, high: float | None, low: float | None) -> Blob:
    most = float(np.finfo(np.float32).max)
    x = ops.where(x > most, most if high is None else high, ops.where(x < -most, -most if low is None else low, x))
    return ops.where(ops.equal(x, x), x, nan or 0.0)


def truth(function: Callable[..., Blob]) -> Callable[..., Tensor]:
    def logical(*operands: Any) -> Tensor:
        if any(tensor(x).kind != "bool" for x in operands):
            raise Unsupported("it works on the bits of integers.")
        return each(function, *map(tensor, operands), kind="bool")

    return logical


# Reductions


def reduction(function: Callable[..., Blob]) -> Callable[..., Tensor]:
    def reduced(x: Tensor, axes: Any = None, keepdim: bool = False, *, dtype: str | None = None) -> Tensor:
        return reduce(function, cast(x, dtype), None if axes == [] else axes, keepdim)

    return reduced


def extreme(x: Tensor, axis: int, keepdim: bool, sign: int) -> list[Tensor]:
    """With its index. Of equal values, the first gets the gradient."""
    index = arithmetic.argmax(x * sign, axis, keepdims=True)
    chosen = each(ops.equal, along(structure.arange(x.shape[axis]), axis, x), index)
    value = reduce(ops.max if sign > 0 else smallest, each(ops.stop_gradient, x), axis, keepdims=True)
    value = each(
        lambda value, picked: ops.with_gradient(value, [picked], lambda g: [g]),
        value,
        reduce(ops.sum, where(chosen, x, 0.0), axis, keepdims=True),
    )
    return [y if keepdim else structure.squeeze(y, [axis]) for y in (value, index)]


def variance(x: Tensor, axes: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    def of_blob(x: Blob, axes: Ints, keepdims: bool) -> Blob:
        squares = ops.sum((x - ops.mean(x, axes, keepdims)) ** 2, axes, keepdims)
        return squares / (ops.count(x, axes) - (1 if correction is None else correction))

    return reduce(of_blob, x, axes or None, keepdim)


def with_variance(name: str, result: Callable[[Tensor, Tensor], Any]) -> dict[str, Callable[..., Any]]:
    """The overloads of a function of the variance and the mean."""

    def corrected(x: Tensor, axes: Any, *, correction: float | None = None, keepdim: bool = False) -> Any:
        found = variance(x, axes, correction=correction, keepdim=keepdim)
        return result(found, reduce(ops.mean, x, axes or None, keepdim))

    return {
        f"{name}.correction": corrected,
        f"{name}.dim": lambda x, axes, unbiased, keepdim: corrected(x, axes, correction=unbiased, keepdim=keepdim),
        f"{name}.default": lambda x, unbiased: corrected(x, None, correction=unbiased),
    }


def other_axes(x: Tensor, axis: int) -> list[int]:
    return [other for other in range(x.ndim) if other != x.axis(axis)]


def renorm(x: Tensor, order: float, axis: int, most: float) -> Tensor:
    size = norm(x, order, other_axes(x, axis), keepdims=True)
    return x * each(lambda size: ops.where(size > most, most / (size + 1e-7), 1.0), size)


def cosine_similarity(a: Tensor, b: Tensor, axis: int, eps: float) -> Tensor:
    a, b = (expand(x, y.shape) for x, y in [(a, b), (b, a)])
    return reduce(ops.sum, prod(x / clip(norm(x, 2, axis, keepdims=True), eps) for x in (a, b)), axis)


def added_product(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return matmul(a, b) * alpha + (bias * beta if beta else 0)


OPERATIONS: dict[str, Callable[..., Any]] = {
    # Arithmetic
    "add": lambda a, b, alpha=1: a + (b if alpha == 1 else tensor(b) * alpha),
    "sub": lambda a, b, alpha=1: a - (b if alpha == 1 else tensor(b) * alpha),
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": mapped(lambda a, b: a * b),
    **dict.fromkeys(["div", "true_divide"], divide),
    "floor_divide": lambda a, b: divide(a, b, "floor"),
    "remainder": mapped(lambda a, b: functions.floor_divmod(a, b)[1]),
    "fmod": mapped(lambda a, b: functions.truncated_divmod(a, b)[1]),
    "addcmul": lambda x, a, b, *, value=1: x + a * b * value,
    "lerp": lambda a, b, weight: a + (b - a) * weight,
    "pow": arithmetic.power,
    "neg": mapped(lambda x: -x),
    "abs": mapped(lambda x: abs(x)),
    "sign": mapped(lambda x: (x > 0) - (x < 0)),
    "square": mapped(lambda x: x * x),
    "reciprocal": mapped(lambda x: 1 / x),
    "rsqrt": mapped(lambda x: 1 / ops.sqrt(x)),
    **{name: mapped(getattr(ops, name)) for name in ("sqrt", "exp", "log", "cos", "erf", "floor", "tanh", "sigmoid")},
    **{name: mapped(getattr(functions, name)) for name in ("sin", "log1p", "expm1", "ceil", "mish", "celu")},
    "log2": mapped(lambda x: ops.log(x) * (1 / math.log(2))),
    "log10": mapped(lambda x: ops.log(x) * (1 / math.log(10))),
    "trunc": mapped(functions.truncated),
    "round": mapped(functions.rounded),
    "nan_to_num": lambda x, *fills: each(lambda x: nan_to_num(x, *fills), x),
    **dict.fromkeys(["maximum", "max.other"], mapped(larger)),
    **dict.fromkeys(["minimum", "min.other"], mapped(lambda a, b: -larger(-a, -b))),
    **dict.fromkeys(["clamp", "clip", "clamp_min"], clip),
    "clamp_max": lambda x, high: clip(x, None, high),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, cast(value, x.kind), x),
    **{name: partial(each, getattr(operator, name), kind="bool") for name in ("lt", "le", "gt", "ge")},
    "eq": partial(each, ops.equal, kind="bool"),
    "ne": partial(each, lambda a, b: 1 - ops.equal(a, b), kind="bool"),
    "isnan": mapped(functions.is_nan),
    "isinf": mapped(lambda x: ops.equal(abs(x), math.inf)),
    "isfinite": mapped(lambda x: abs(x) < math.inf),
    "bitwise_not": truth(lambda x: 1 - x),
    **dict.fromkeys(["bitwise_and", "__and__"], truth(operator.mul)),
    **dict.fromkeys(["bitwise_or", "__or__"], truth(ops.maximum)),
    "logical_not": mapped(lambda x: ops.equal(x, 0)),
    "logical_and": lambda a, b: cast(a, "bool") * cast(b, "bool"),
    "logical_or": lambda a, b: cast(a, "bool") + cast(b, "bool"),
    # Activations
    "relu": mapped(ops.relu),
    "relu6": mapped(lambda x: hardtanh(x, 0, 6)),
    "hardtanh": mapped(hardtanh),
    "hardsigmoid": mapped(hardsigmoid),
    "hardswish": mapped(lambda x: x * hardsigmoid(x)),
    "leaky_relu": lambda x, slope: neuron(neurons.LeakyReLU(slope), x),
    "prelu": lambda x, slope: networks.prelu(x, along(slope, min(1, x.ndim - 1), x)),
    "rrelu": rrelu,
    "elu": elu,
    "selu": lambda x: neuron(neurons.ELU(1.6732632423543772), x) * 1.0507009873554805,
    "gelu": arithmetic.gelu,
    "silu": partial(neuron, neurons.SiLU()),
    "softplus": mapped(softplus),
    "log_sigmoid": mapped(lambda x: -neurons.softplus(-x)),
    "threshold": mapped(lambda x, threshold, value: ops.where(x <= threshold, value, x)),
    "hardshrink": mapped(lambda x, limit: ops.where(abs(x) <= limit, 0, x)),
    "softshrink": mapped(lambda x, limit: ops.relu(x - limit) - ops.relu(-x - limit)),
    "glu": lambda x, axis: each(lambda a, b: a * ops.sigmoid(b), *structure.split(x, axis, [x.shape[axis] // 2] * 2)),
    "softmax": lambda x, axis, dtype: arithmetic.softmax(cast(x, dtype), axis),
    "log_softmax": lambda x, axis, dtype: arithmetic.log_softmax(cast(x, dtype), axis),
    # Reductions and products
    "sum": reduction(ops.sum),
    "mean": reduction(ops.mean),
    **dict.fromkeys(["amax", "max.default"], reduction(ops.max)),
    **dict.fromkeys(["amin", "min.default"], reduction(smallest)),
    "any": reduction(lambda x, axes, keepdims: ops.max(abs(x), axes, keepdims)),
    "all": reduction(lambda x, axes, keepdims: smallest(abs(x), axes, keepdims)),
    "logsumexp": reduction(arithmetic.log_sum_exp),
    "max.dim": partial(extreme, sign=1),
    "min.dim": partial(extreme, sign=-1),
    "argmax": lambda x, axis, keepdim: arithmetic.argmax(x, axis, keepdim),
    "argmin": lambda x, axis, keepdim: arithmetic.argmax(x * -1, axis, keepdim),
    **with_variance("var", lambda variance, mean: variance),
    **with_variance("std", lambda variance, mean: each(neurons.safe_sqrt, variance)),
    **with_variance("var_mean", lambda variance, mean: [variance, mean]),
    **with_variance("std_mean", lambda variance, mean: [each(neurons.safe_sqrt, variance), mean]),
    "linalg_vector_norm": lambda x, order, axes, keepdim: norm(x, order, axes or None, keepdim),
    "cumsum": lambda x, axis, *, dtype=None: arithmetic.cumulative_sum(cast(x, dtype), axis),
    "renorm": renorm,
    "_weight_norm": lambda v, g, axis: v * (g / norm(v, 2, None if axis == -1 else other_axes(v, axis), True)),
    "cosine_similarity": cosine_similarity,
    "pairwise_distance": lambda a, b, order, eps, keepdim: norm(a - b + eps, order, -1, keepdim),
    "linear": linear,
    "bilinear": lambda a, b, w, bias: arithmetic.with_bias(arithmetic.einsum("...i,oij,...j->...o", a, w, b), bias, -1),
    **dict.fromkeys(["matmul", "mm", "bmm", "mv", "dot", "vdot"], matmul),
    **dict.fromkeys(["addmm", "baddbmm"], added_product),
    "outer": lambda a, b: unsqueeze(a, 1) * b,
    "einsum": lambda subscripts, operands, *, path=None: arithmetic.einsum(subscripts, *operands),
}
