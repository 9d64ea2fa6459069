"""Symbolic blobs: the nodes of the graph."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from minidl.errors import ConfigError
from minidl.graph.primitives import ROWS, Constant, Map, Primitive, Rearrange, Shape, Table, describe


class Origin(NamedTuple):
    """The layer that a blob was made for, and in which part of the step."""

    layer: str = ""
    part: Literal["forward", "backward", "update"] = "forward"


_NOWHERE = Origin()
_origin: ContextVar[Origin] = ContextVar("origin", default=_NOWHERE)


@contextmanager
def made_by(origin: Origin) -> Iterator[None]:
    """Mark the blobs made inside, so that errors and profiles can name their layer."""
    token = _origin.set(origin)
    try:
        yield
    finally:
        _origin.reset(token)


class Blob:
    """The result of one primitive. It has a shape but no values; arithmetic on it extends the graph.

    Operators broadcast as NumPy's do, and comparisons give 1 or 0. `==` compares blobs, not values: for
    values there is `ops.equal`.
    """

    __slots__ = ("inputs", "origin", "primitive", "shape")
    __array_ufunc__ = None  # so that `array * blob` comes to __rmul__

    def __init__(self, primitive: Primitive, *inputs: "Blob") -> None:
        self.primitive = primitive
        self.inputs = inputs
        self.shape: Shape = primitive.result(*(each.shape for each in inputs))
        self.origin = _origin.get()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def has_rows(self) -> bool:
        return ROWS in self.shape

    def __repr__(self) -> str:
        return f"<{type(self.primitive).__name__} {describe(self.shape)} of {self.origin.layer!r}>"

    def __bool__(self) -> bool:
        raise ConfigError("a blob has no values yet, so `if` cannot test it. Use ops.where(condition, a, b).")

    def __add__(self, other: "Operand") -> "Blob":
        return apply("add", self, other)

    def __radd__(self, other: "Operand") -> "Blob":
        return apply("add", other, self)

    def __sub__(self, other: "Operand") -> "Blob":
        return apply("subtract", self, other)

    def __rsub__(self, other: "Operand") -> "Blob":
        return apply("subtract", other, self)

    def __mul__(self, other: "Operand") -> "Blob":
        return apply("multiply", self, other)

    def __rmul__(self, other: "Operand") -> "Blob":
        return apply("multiply", other, self)

    def __truediv__(self, other: "Operand") -> "Blob":
        return apply("divide", self, other)

    def __rtruediv__(self, other: "Operand") -> "Blob":
        return apply("divide", other, self)

    def __neg__(self) -> "Blob":
        return self * -1

    def __abs__(self) -> "Blob":
        return apply("abs", self)

    def __pow__(self, exponent: float) -> "Blob":
        if exponent == 0:
            return Blob(Constant(self.shape, 1.0))
        if exponent == 1:
            return self
        if exponent < 0:
            return 1 / self**-exponent
        if exponent == 0.5:
            return apply("sqrt", self)
        if exponent != int(exponent):
            return apply("exp", apply("log", self) * exponent)
        half = self ** (exponent // 2)
        return half * half * self if exponent % 2 else half * half

    def __lt__(self, other: "Operand") -> "Blob":  # type: ignore[misc]
        return apply("less", self, other)

    def __le__(self, other: "Operand") -> "Blob":  # type: ignore[misc]
        return apply("less_equal", self, other)

    def __gt__(self, other: "Operand") -> "Blob":  # type: ignore[misc]
        return apply("less", other, self)

    def __ge__(self, other: "Operand") -> "Blob":  # type: ignore[misc]
        return apply("less_equal", other, self)


Operand: TypeAlias = Blob | float | np.ndarray


def as_blob(value: Operand) -> Blob:
    """A blob as it is; a number or an array as a fixed blob."""
    if isinstance(value, Blob):
        return value
    if np.ndim(value) == 0:
        return Blob(Constant((), float(value)))
    array = np.asarray(value, np.float32)
    return Blob(Table(array.shape, array.tobytes()))


def apply(function: str, *operands: Operand) -> Blob:
    """`function` of each element. Operands of lower rank get leading axes, as in NumPy."""
    blobs = [as_blob(operand) for operand in operands]
    rank = max(blob.ndim for blob in blobs)
    return Blob(Map(function), *(with_rank(blob, rank) if blob.shape else blob for blob in blobs))


def with_rank(blob: Blob, rank: int) -> Blob:
    missing = rank - blob.ndim
    if missing <= 0:
        return blob
    return Blob(Rearrange((1,) * missing + blob.shape, (None,) * missing + tuple(range(blob.ndim))), blob)


def ordered(results: Iterable[Blob]) -> list[Blob]:
    """The results and all that they depend on, each after its inputs."""
    order: list[Blob] = []
    seen: set[Blob] = set()
    pending = [(blob, False) for blob in reversed(list(results))]
    while pending:
        blob, inputs_done = pending.pop()
        if inputs_done:
            order.append(blob)
        elif blob not in seen:
            seen.add(blob)
            pending.append((blob, True))
            pending.extend((each, False) for each in reversed(blob.inputs))
    return order
