"""Functions of each element that both PyTorch and ONNX have, and `ops` lacks."""

import math
from itertools import product
from typing import Any

from minidl.graph import Blob, ops
from minidl.graph.blob import promoted
from minidl.layers import neurons


def ceil(x: Blob) -> Blob:
    return x if x.dtype == "int32" else -ops.floor(-x)


def truncated(x: Blob) -> Blob:
    return x if x.dtype == "int32" else ops.where(x < 0, ceil(x), ops.floor(x))


def rounded(x: Blob) -> Blob:
    """Halves go to the even neighbour."""
    low = ops.floor(x)
    return x if x.dtype == "int32" else low + ops.where(ops.equal(x - low, 0.5), low % 2, x - low > 0.5)


def floor_divmod(a: Any, b: Any) -> tuple[Blob, Blob]:
    """As Python's `divmod`. `1 / 0.1` rounds up to 10, so only the exact remainder shows that the quotient is 9."""
    a, b = promoted(a, b)
    quotient = a // b
    if quotient.dtype == "int32":
        return quotient, a % b
    rest, divisor = a, ops.where(is_nan(a), a, b)  # a constant would be split beforehand, and in float64
    for x, y in product(_halves(quotient), _halves(divisor)):
        rest = rest - x * y
    rest = ops.with_gradient(ops.where(ops.equal(quotient, 0), a, rest), [a % b], lambda g: [g])
    is_over = ops.where(b < 0, rest > 0, rest < 0)
    return quotient - is_over, ops.where(is_over, rest + b, rest)


def _halves(x: Blob) -> tuple[Blob, Blob]:
    """Its first 12 bits and the others, so that products of such halves are exact in float32."""
    high = x * (2**12 + 1) - x * 2**12
    return high, x - high


def truncated_divmod(a: Any, b: Any) -> tuple[Blob, Blob]:
    """As C's, whose quotient rounds toward 0."""
    a, b = promoted(a, b)
    quotient, rest = floor_divmod(abs(a), abs(b))
    return ops.where(ops.equal(a < 0, b < 0), quotient, -quotient), ops.where(a < 0, -rest, rest)


def is_nan(x: Blob) -> Blob:
    return 1 - ops.equal(x, x)


# Near 0, the plain formulas of these three lose all their digits.


def log1p(x: Blob) -> Blob:
    return ops.where(abs(x) < 0.01, x * (1 - x * (1 / 2 - x * (1 / 3 - x / 4))), ops.log(1 + x))


def expm1(x: Blob) -> Blob:
    return ops.where(abs(x) < 0.01, x * (1 + x * (1 / 2 + x * (1 / 6 + x / 24))), ops.exp(x) - 1)


def sin(x: Blob) -> Blob:
    return ops.where(abs(x) < 0.1, x * (1 - x * x / 6 * (1 - x * x / 20)), ops.cos(x - math.pi / 2))


def celu(x: Blob, alpha: float) -> Blob:
    return ops.where(x > 0, x, alpha * expm1(ops.where(x > 0, 0, x) / alpha))


def mish(x: Blob) -> Blob:
    return x * ops.tanh(neurons.softplus(x))


def tanh_gelu(x: Blob) -> Blob:
    return x * ops.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
