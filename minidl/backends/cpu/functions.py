"""The element-wise functions on vectors. LLVM's own `exp` and the like would call the C library for each lane."""

import math
from collections.abc import Callable, Sequence

from minidl.backends.cpu.code import Vector

_LOG2_HIGH = 355 / 512  # few bits, so that its product with a whole number is exact
_LOG2_LOW = math.log(2) - _LOG2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in the low bits


def maximum(a: Vector, b: Vector) -> Vector:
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
    x = _clamp(x, -104, 89)
    rounded = x.multiply_add(1 / math.log(2), _ROUNDER)
    twos = rounded - _ROUNDER
    rest = twos.multiply_add(-_LOG2_LOW, twos.multiply_add(-_LOG2_HIGH, x))
    result = _polynomial(rest, [1 / math.factorial(n) for n in range(8)])
    # Two factors, because 2**twos alone can lie outside float32 when the result does not.
    biased = rounded.words("bitcast") + (2 * 127 - 0x4B400000)
    for exponent in biased >> 1, (biased + 1) >> 1:
        result *= exponent.operate("shl", 23).floats("bitcast")
    return result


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


FUNCTIONS: dict[str, Callable[..., Vector]] = {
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
    "add": Vector.__add__,
    "subtract": Vector.__sub__,
    "multiply": Vector.__mul__,
    "divide": Vector.__truediv__,
    "maximum": maximum,
    "less": _comparison("olt"),
    "less_equal": _comparison("ole"),
    "equal": _comparison("oeq"),
    "where": lambda condition, a, b: a.code.select(condition.compare("une", 0), a, b),
}
