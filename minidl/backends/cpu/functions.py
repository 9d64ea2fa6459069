"""The element-wise functions on vectors. LLVM's own `exp` and the like would call the C library for each lane."""

import math
from collections.abc import Callable, Sequence

from minidl.backends.cpu.code import Code, Vector, Words
from minidl.graph.primitives import LEAST_INTEGER, DType

_LOG2_HIGH = 355 / 512  # few bits, so that its product with a whole number is exact
_LOG2_LOW = math.log(2) - _LOG2_HIGH
_EXP = 1, 1, 0.49999142573, 0.16666886383, 0.04189857794, 0.00833383795  # fitted within ±log(2)/2, to 1.2e-7
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in the low bits


def constant(code: Code, value: float, dtype: DType) -> Vector:
    if dtype == "float32":
        return code.number(value)
    return Words(code, f"splat (i32 {int(max(value, LEAST_INTEGER))})").floats("bitcast")


def _maximum(a: Vector, b: Vector) -> Vector:
    """NaN if either is."""
    return a.code.select(a.compare("uno", 0), a, a.code.select(a.compare("ogt", b), a, b))


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    total = x.code.number(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def _clamp(x: Vector, low: float, high: float) -> Vector:
    x = x.code.select(x.compare("olt", low), low, x)
    return x.code.select(x.compare("ogt", high), high, x)


def _exp(x: Vector) -> Vector:
    """2**twos can lie outside float32 when the result does not, so half of it multiplies twice the polynomial."""
    x = _clamp(x, -87.3, 89)  # at the lower end that half is 0
    rounded = x.multiply_add(1 / math.log(2), _ROUNDER + 126)
    twos = rounded - (_ROUNDER + 126)
    rest = twos.multiply_add(-_LOG2_LOW, twos.multiply_add(-_LOG2_HIGH, x))
    return _polynomial(rest, [2 * each for each in _EXP]) * rounded.words("bitcast").operate("shl", 23).floats(
        "bitcast"
    )


def _log(x: Vector) -> Vector:
    code, bits = x.code, x.words("bitcast")
    exponent = (bits + -0x3F3504F3).operate("ashr", 23)  # leaves a mantissa between √½ and √2
    mantissa = bits.operate("sub", exponent.operate("shl", 23)).floats("bitcast")
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / n for n in range(1, 11, 2)])
    result = exponent.floats("sitofp").multiply_add(math.log(2), series)
    result = code.select(x.compare("oeq", math.inf), x, result)
    return code.select(x.compare("ogt", 0), result, code.select(x.compare("oeq", 0), -math.inf, math.nan))


def _odd(x: Vector, limit: float, series: Sequence[float], far: Callable[[Vector], Vector]) -> Vector:
    """An odd function: its power series below `limit`, where `far` would lose digits."""
    size = x.apply("fabs")
    return x.code.select(size.compare("olt", limit), x * _polynomial(x * x, series), far(size).apply("copysign", x))


def _tanh(x: Vector) -> Vector:
    series = [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835]
    return _odd(x, 0.3, series, lambda size: x.code.number(-2) / (_exp(size * 2) + 1) + 1)


def _erf(x: Vector) -> Vector:
    def far(size: Vector) -> Vector:  # Abramowitz and Stegun, formula 7.1.26
        t = x.code.number(1) / size.multiply_add(0.3275911, 1)
        tail = t * _polynomial(t, [-0.254829592, 0.284496736, -1.421413741, 1.453152027, -1.061405429])
        return tail.multiply_add(_exp(size * size * -1), 1)

    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(8)]
    return _odd(x, 0.7, series, far)


def _cos(x: Vector) -> Vector:
    rounded = x.multiply_add(1 / math.pi, _ROUNDER)
    for piece in 201 / 64, 2029 / 2**21, math.pi - 201 / 64 - 2029 / 2**21:
        x = (rounded - _ROUNDER).multiply_add(-piece, x)
    x = _clamp(x, -2, 2)  # past 10⁷ the steps above are inexact, and the series would run away
    result = _polynomial(x * x, [(-1) ** n / math.factorial(2 * n) for n in range(7)])
    return (result.words("bitcast") ^ rounded.words("bitcast").operate("shl", 31)).floats("bitcast")


def _comparison(relation: str) -> Callable[[Vector, Vector], Vector]:
    return lambda a, b: a.code.select(a.compare(relation, b), 1, 0)


def _to_int(x: Vector) -> Vector:
    return x.code.select(x.apply("fabs").compare("olt", 2**31), x, LEAST_INTEGER).words("fptosi").floats("bitcast")


def _integer(instruction: str) -> Callable[[Vector, Vector], Vector]:
    return lambda a, b: a.words("bitcast").operate(instruction, b.words("bitcast")).floats("bitcast")


def _integer_test(relation: str, a: Vector, b: Vector) -> str:
    return a.words("bitcast").operate(f"icmp {relation}", b.words("bitcast")).name


def _integer_comparison(relation: str) -> Callable[[Vector, Vector], Vector]:
    return lambda a, b: a.code.select(_integer_test(relation, a, b), 1, 0)


def _integer_maximum(a: Vector, b: Vector) -> Vector:
    return a.code.select(_integer_test("sgt", a, b), a, b)


def _floor_divide(a: Vector, b: Vector) -> Vector:
    """In float64, which is exact for these. Processors divide no vectors of integers, and trap on a divisor of 0."""
    code = a.code
    wide, longs = (f"<{code.lanes} x {kind}>" for kind in ("double", "i64"))
    x, y = (code.value(f"sitofp {code.words} {each.words('bitcast').name} to {wide}") for each in (a, b))
    quotient = code.call(wide, f"floor.v{code.lanes}f64", (wide, code.value(f"fdiv {wide} {x}, {y}")))
    whole = code.value(f"trunc {longs} {code.value(f'fptosi {wide} {quotient} to {longs}')} to {code.words}")
    return code.select(_integer_test("eq", b, code.number(0)), 0, Words(code, whole).floats("bitcast"))


_OF_FLOATS: dict[str, Callable[..., Vector]] = {
    "copy": lambda x: x,
    "relu": lambda x: x.code.select(x.compare("olt", 0), 0, x),
    "abs": lambda x: x.apply("fabs"),
    "floor": lambda x: x.apply("floor"),
    "sqrt": lambda x: x.apply("sqrt"),
    "exp": _exp,
    "log": _log,
    "tanh": _tanh,
    "erf": _erf,
    "cos": _cos,
    "to_int": _to_int,
    "add": Vector.__add__,
    "subtract": Vector.__sub__,
    "multiply": Vector.__mul__,
    "divide": Vector.__truediv__,
    "maximum": _maximum,
    "less": _comparison("olt"),
    "less_equal": _comparison("ole"),
    "equal": _comparison("oeq"),
    "where": lambda condition, a, b: a.code.select(condition.compare("une", 0), a, b),
}
_OF_FLOATS["mask"] = _OF_FLOATS["where"]
_OF_INTEGERS: dict[str, Callable[..., Vector]] = {
    "copy": _OF_FLOATS["copy"],
    "to_float": lambda x: x.words("bitcast").floats("sitofp"),
    "relu": lambda x: _integer_maximum(x, x.code.number(0)),
    "abs": lambda x: _integer_maximum(x, _integer("sub")(x.code.number(0), x)),
    "add": _integer("add"),
    "subtract": _integer("sub"),
    "multiply": _integer("mul"),
    "floor_divide": _floor_divide,
    "maximum": _integer_maximum,
    "less": _integer_comparison("slt"),
    "less_equal": _integer_comparison("sle"),
    "equal": _integer_comparison("eq"),
    "where": _OF_FLOATS["where"],
    "mask": _OF_FLOATS["where"],
}
FUNCTIONS = {"float32": _OF_FLOATS, "int32": _OF_INTEGERS}
"""By the type of the last input, and by name."""
