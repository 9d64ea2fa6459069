"""Functions of each element that both PyTorch and ONNX have, and `ops` lacks."""

import math

from minidl.graph import Blob, ops
from minidl.layers import neurons


def ceil(x: Blob) -> Blob:
    return x if x.dtype == "int32" else -ops.floor(-x)


def rounded(x: Blob) -> Blob:
    """Halves go to the even neighbour."""
    low = ops.floor(x)
    return x if x.dtype == "int32" else low + ops.where(ops.equal(x - low, 0.5), low % 2, x - low > 0.5)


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
