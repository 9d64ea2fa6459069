"""ONNX's element-wise operators, reductions and products."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, Literal

import numpy as np

from minidl.errors import ShapeError
from minidl.graph import Blob, ops
from minidl.graph.sizes import Size, greater, lesser
from minidl.interop.imported import arithmetic, functions, networks, structure
from minidl.interop.imported.arithmetic import cast, gelu, neuron, where
from minidl.interop.imported.context import CONTEXT
from minidl.interop.imported.onnx_values import beside_rows, fixed, folding, listed, scalar
from minidl.interop.imported.tensor import Kind, Tensor, Unsupported, divided, each, spelled, tensor
from minidl.layers import neurons
from minidl.layers.spatial import along

NARROW = {"int8": (-(2**7), 2**8), "uint8": (0, 2**8), "int16": (-(2**15), 2**16), "uint16": (0, 2**16)}
"""The least value of each, and how many it has."""

Type = Literal["float32", "float64", "bool", "int32", "int64", "int8", "uint8", "int16", "uint16"]


def kind_of(dtype: str) -> Kind:
    return "bool" if dtype == "bool" else "int" if "int" in dtype else "float"


def _both(on_arrays: Callable[..., Any], on_blobs: Any = None, kind: Kind | None = None) -> Callable[..., Any]:
    return folding(on_arrays, partial(each, on_blobs or on_arrays, kind=kind))


def _of_floats(function: Callable[[Blob], Blob]) -> Callable[[Any], Tensor]:
    return lambda x: each(function, cast(x, "float"))


def _of_many(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: reduce(function, operands)


def cast_(x: Any, *, to: Type, saturate: int = 1, round_mode: str = "up") -> Any:
    """The last two concern only floats of 8 bits."""
    if isinstance(x, np.ndarray) and (x.dtype != object or to in ("int32", "int64")):
        with np.errstate(all="ignore"):
            return x if x.dtype == object else x.astype(to)
    if to not in NARROW:
        return cast(x, kind_of(to))
    least, count = NARROW[to]
    return each(lambda x: (x - least) % count + least, cast(x, "int"))


def cast_like(x: Any, like: Any, *, saturate: int = 1, round_mode: str = "up") -> Any:
    kind = like.kind if isinstance(like, Tensor) else "int" if like.dtype == object else kind_of(like.dtype.name)
    return cast_(x, to="bool" if kind == "bool" else "int64" if kind == "int" else "float32")


def _sign(x: Blob) -> Blob:
    sign = ops.stop_gradient(ops.where(x > 0, 1, ops.where(x < 0, -1, x * 0)))
    return ops.to_int(sign) if x.dtype == "int32" else sign


def _quotient(a: Any, b: Any) -> Any:
    """Integers round toward 0."""
    if isinstance(a, Size) or isinstance(b, Size):
        return exact if b != 0 and (exact := divided(a, b)) is not None else a // b if a >= 0 else -(-a // b)
    if isinstance(a, Blob):
        return a / b if a.dtype == "float32" else functions.truncated_divmod(a, b)[0]
    return np.divide(a, b) if np.result_type(a).kind == "f" else (a - np.fmod(a, b)) // b


def mod(a: Any, b: Any, *, fmod: Literal[0, 1]) -> Any:
    divided = functions.truncated_divmod if fmod else functions.floor_divmod
    return _both(lambda a, b: np.fmod(a, b) if fmod else a % b, lambda a, b: divided(a, b)[1])(a, b)


def power(x: Any, exponent: Any) -> Any:
    if isinstance(x, np.ndarray) and isinstance(exponent, np.ndarray) and object not in (x.dtype, exponent.dtype):
        return _both(lambda x, y: np.float_power(x, y).astype(x.dtype))(x, exponent)
    if isinstance(exponent, np.ndarray) and exponent.size == 1 and abs(number := float(exponent.item())) <= 64:
        return cast(arithmetic.power(tensor(x).with_rank(exponent.ndim), number), tensor(x).kind)
    if tensor(x).kind != "float":
        raise Unsupported("an integer's exponent must be one fixed number. Make the base a float.")
    return arithmetic.power(*beside_rows([x, exponent]))


def _extreme(on_sizes: Callable[..., Any], on_arrays: Any, on_blobs: Any) -> Callable[..., Any]:
    return _both(lambda a, b: (on_arrays if isinstance(a, np.ndarray) else on_sizes)(a, b), on_blobs)


def _equal(a: Any, b: Any) -> Any:
    """`Size`s refuse, unless all rows agree."""
    return not a - b if isinstance(a, Size) or isinstance(b, Size) else a == b


_ADD = _both(operator.add)
_MAXIMUM, _MINIMUM = _extreme(greater, np.maximum, ops.maximum), _extreme(lesser, np.minimum, ops.minimum)


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    low, high = (
        None if bound is None else np.float32(bound) if type(bound) is float else bound for bound in (min, max)
    )
    if isinstance(x, Tensor):
        return arithmetic.clip(x, low, high)
    x = x if low is None else _MAXIMUM(x, low)
    return x if high is None else _MINIMUM(x, high)


def _hard_sigmoid(x: Any, *, alpha: float, beta: float) -> Tensor:
    return arithmetic.clip(tensor(x) * alpha + beta, 0.0, 1.0)


def is_inf(x: Any, *, detect_negative: int, detect_positive: int) -> Tensor:
    signs = [sign for sign, wanted in [(-1, detect_negative), (1, detect_positive)] if wanted]
    return each(lambda x: sum((ops.equal(x, sign * math.inf) for sign in signs), x < x), x, kind="bool")


def _reduction(function: Callable[..., Blob], on_arrays: Any = None, keeps_kind: bool = True) -> Callable[..., Any]:
    def reduced(x: Any, axes: Any = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Any:
        axes = listed(axes, "axes") or ([] if noop_with_empty_axes else list(range(x.ndim)))
        if on_arrays and isinstance(x, np.ndarray):
            return fixed(on_arrays(x, tuple(axes), keepdims=bool(keepdims)))
        if (kind := tensor(x).kind) != "float" and not keeps_kind:
            raise Unsupported("it is supported only for floats.")
        return cast(arithmetic.reduce(function, x, axes, bool(keepdims)), kind)

    return reduced


def _product(x: Blob, axes: list[int], keepdims: bool) -> Blob:
    """By halves, which is exact for 0 and for its gradient."""
    for axis in axes:
        while (size := int(x.shape[axis])) > 1:
            x = ops.where(ops.positions(y := along(x, axis, 0, size + size % 2), axis) < size, y, 1)
            x = along(x, axis, 0, x.shape[axis] // 2) * along(x, axis, x.shape[axis] // 2, x.shape[axis] // 2)
    return x


def _arg(sign: int) -> Callable[..., Tensor]:
    def index(x: Any, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        return arithmetic.argmax(tensor(x) * sign, axis, bool(keepdims), bool(select_last_index))

    return index


def _along_axis(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def applied(x: Any, *, axis: int, flatten: bool = False) -> Tensor:
        """Before opset 13, it takes all axes from `axis` on as one."""
        x, axis = tensor(x), tensor(x).axis(axis)
        return function(structure.flatten(x, axis, -1) if flatten else x, axis).reshaped(x.shape)

    return applied


def _hardmax(x: Tensor, axis: int) -> Tensor:
    places = arithmetic.along(structure.arange(x.shape[axis]), axis, x)
    return each(ops.equal, arithmetic.argmax(x, axis, keepdims=True), places)


def cumulative_sum(x: Any, axis: Any, *, exclusive: int, reverse: int) -> Tensor:
    axis = tensor(x).axis(scalar(axis, "axis"))
    x = structure.flip(tensor(x), [axis]) if reverse else tensor(x)
    y = arithmetic.cumulative_sum(structure.pad(x, axis, 1, -1) if exclusive else x, axis)
    return structure.flip(y, [axis]) if reverse else y


def gemm(a: Any, b: Any, c: Any = None, *, alpha: float, beta: float, transA: int, transB: int) -> Tensor:
    a, b = tensor(a), tensor(b)
    if not a.ndim or b.ndim != 2:
        raise ShapeError(f"it cannot multiply {spelled(a.shape)} by {spelled(b.shape)}.")
    a = structure.move_axis(a, -1, -2) if transA and a.ndim > 1 else a
    y = arithmetic.linear(a, b) if transB else arithmetic.matmul(a, b)
    y = y if alpha == 1 else y * alpha
    return y if c is None or beta == 0 else _ADD(y, c if beta == 1 else tensor(c) * beta)


def require(zero: Any, size: Any, least: Any, most: Any, *, why: str) -> Any:
    """A check in one of minidl's own exports: of a free size, or of tokens."""
    least, most = scalar(least, "bound"), scalar(most, "bound")
    if isinstance(size, Tensor):
        networks.embedding(structure.full([most + 1], 0.0), size)
    else:
        CONTEXT.get().scope.require_size(scalar(size, "size"), why, least=least, most=most)
    return zero


ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "Celu": lambda x, *, alpha: each(functions.celu, x, alpha),
    "Elu": lambda x, *, alpha: neuron(neurons.ELU(alpha), x),
    "Gelu": gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: _hard_sigmoid(x, alpha=1 / 6, beta=0.5) * x,
    "LeakyRelu": lambda x, *, alpha: neuron(neurons.LeakyReLU(alpha), x),
    "Mish": _of_floats(functions.mish),
    "PRelu": lambda x, slope: networks.prelu(*beside_rows([x, slope])),
    "Relu": lambda x: each(ops.relu, x),
    "Selu": lambda x, *, alpha, gamma: neuron(neurons.ELU(alpha), x) * gamma,
    "Shrink": lambda x, *, bias, lambd: each(lambda x: ops.where(abs(x) > lambd, x - _sign(x) * bias, 0), x),
    "Sigmoid": _of_floats(ops.sigmoid),
    "Softplus": _of_floats(neurons.softplus),
    "Softsign": _of_floats(lambda x: x / (1 + abs(x))),
    "Swish": lambda x, *, alpha: neuron(neurons.SiLU(alpha), x),
    "Tanh": _of_floats(ops.tanh),
    "ThresholdedRelu": lambda x, *, alpha: each(lambda x: ops.where(x > alpha, x, 0), x),
}

OPERATIONS: dict[str, Callable[..., Any]] = ACTIVATIONS | {
    "Abs": _both(abs),
    "Add": _ADD,
    "And": _both(operator.and_, operator.mul, "bool"),
    "ArgMax": _arg(1),
    "ArgMin": _arg(-1),
    "Atanh": _of_floats(lambda x: (functions.log1p(x) - functions.log1p(-x)) / 2),
    "Cast": cast_,
    "CastLike": cast_like,
    "Ceil": _both(np.ceil, functions.ceil),
    "Clip": clip,
    "Cos": _of_floats(ops.cos),
    "Cosh": _of_floats(lambda x: (ops.exp(x) + ops.exp(-x)) / 2),
    "CumSum": cumulative_sum,
    "Div": _both(_quotient),
    "Einsum": lambda *operands, equation: arithmetic.einsum(equation.replace(" ", ""), *operands),
    "Equal": _both(_equal, ops.equal, "bool"),
    "Erf": _of_floats(ops.erf),
    "Erfc": _of_floats(lambda x: 1 - ops.erf(x)),  # not ONNX's, but Keras writes it for a GELU
    "Exp": _of_floats(ops.exp),
    "Expm1": _of_floats(functions.expm1),
    "Floor": _both(np.floor, ops.floor),
    "GeGLU": lambda a, b, *, approximate: gelu(a, approximate=approximate) * b,
    "Gemm": gemm,
    "Greater": _both(operator.gt, kind="bool"),
    "GreaterOrEqual": _both(operator.ge, kind="bool"),
    "Hardmax": _along_axis(_hardmax),
    "IsInf": is_inf,
    "IsNaN": lambda x: each(functions.is_nan, x, kind="bool"),
    "Less": _both(operator.lt, kind="bool"),
    "LessOrEqual": _both(operator.le, kind="bool"),
    "Log": _of_floats(ops.log),
    "Log1p": _of_floats(functions.log1p),
    "LogSoftmax": _along_axis(arithmetic.log_softmax),
    "MatMul": arithmetic.matmul,
    "Max": _of_many(_MAXIMUM),
    "Mean": lambda *operands: tensor(reduce(_ADD, operands)) / len(operands),
    "Min": _of_many(_MINIMUM),
    "Mod": mod,
    "Mul": _both(operator.mul),
    "Neg": _both(operator.neg),
    "Not": _both(np.logical_not, lambda x: 1 - x, "bool"),
    "Or": _both(operator.or_, ops.maximum, "bool"),
    "Pow": power,
    "Reciprocal": _both(lambda x: 1 / x),
    "ReduceL1": _reduction(lambda x, axes, keepdims: ops.sum(abs(x), axes, keepdims)),
    "ReduceL2": _reduction(lambda x, axes, keepdims: neurons.safe_sqrt(ops.sum(x * x, axes, keepdims)), None, False),
    "ReduceLogSum": _reduction(lambda x, axes, keepdims: ops.log(ops.sum(x, axes, keepdims)), None, False),
    "ReduceLogSumExp": _reduction(arithmetic.log_sum_exp, None, False),
    "ReduceMax": _reduction(ops.max, np.max),
    "ReduceMean": _reduction(ops.mean, None, False),
    "ReduceMin": _reduction(arithmetic.smallest, np.min),
    "ReduceProd": _reduction(_product, np.prod),
    "ReduceSum": _reduction(ops.sum, np.sum),
    "ReduceSumSquare": _reduction(lambda x, axes, keepdims: ops.sum(x * x, axes, keepdims)),
    "Require": require,
    "Round": _both(np.round, functions.rounded),
    "Sign": _both(np.sign, _sign),
    "Sin": _of_floats(functions.sin),
    "Sinh": _of_floats(lambda x: (functions.expm1(x) - functions.expm1(-x)) / 2),
    "Softmax": _along_axis(arithmetic.softmax),
    "Sqrt": _both(np.sqrt, ops.sqrt),
    "Sub": _both(operator.sub),
    "Sum": _of_many(_ADD),
    "SwiGLU": lambda a, b, *, alpha: neuron(neurons.SiLU(alpha), a) * b,
    "Tan": _of_floats(lambda x: functions.sin(x) / ops.cos(x)),
    "Where": folding(lambda c, a, b: np.where(c, a, b) if isinstance(c, np.ndarray) else a if c else b, where),
    "Xor": _both(operator.xor, lambda a, b: abs(a - b), "bool"),
}
