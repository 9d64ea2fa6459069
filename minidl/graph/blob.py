"""Symbolic blobs: the nodes of the graph."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral
from operator import attrgetter
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from minidl.errors import ConfigError, ShapeError
from minidl.graph import contractions, primitives as p, slicing
from minidl.graph.shapes import ROWS, Shape, describe
from minidl.graph.sizes import Size, VariableSizeError, capacity, sizes_in


class Origin(NamedTuple):
    """The layer that a blob was made for, and in which part of the step."""

    layer: str = ""
    part: Literal["forward", "backward", "recompute", "update"] = "forward"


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

    Operators and indexing work as NumPy's do, and comparisons give 1 or 0. `==` compares blobs, not values: for
    values there is `ops.equal`. `scan` is the loop in whose body the blob lies, if any.
    """

    __slots__ = ("dtype", "inputs", "origin", "primitive", "scan", "shape")
    __array_ufunc__ = None  # so that `array * blob` comes to __rmul__
    __iter__ = None  # or Python would iterate by indexing

    def __init__(self, primitive: p.Primitive, *inputs: "Blob") -> None:
        self.primitive = primitive
        self.inputs = inputs
        self.shape: Shape = primitive.result(*(each.shape for each in inputs))
        self.dtype: p.DType = primitive.result_type(*(each.dtype for each in inputs))
        self.origin = _origin.get()
        self.scan: p.Scan | None = None
        if isinstance(primitive, p.Carry | p.Current | p.Recurrence):
            self.scan = primitive.scan
        elif not isinstance(primitive, p.Final | p.Stack):
            self.scan = next((each.scan for each in inputs if each.scan), None)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def has_rows(self) -> bool:
        return ROWS in self.shape

    @property
    def repeats(self) -> int:
        """How often it is computed in one step."""
        return capacity(self.scan.length) if self.scan else 1

    def __repr__(self) -> str:
        return f"<{type(self.primitive).__name__} {describe(self.shape)} of {self.origin.layer!r}>"

    def __bool__(self) -> bool:
        raise ConfigError("a blob has no values yet, so `if` cannot test it. Use ops.where(condition, a, b).")

    def __getitem__(self, key: Any) -> "Blob":
        entries, x = slicing.spelled_out(key, self.shape), self
        for view in slicing.views([each if slicing.is_basic(each) else slice(None) for each in entries], self.shape):
            x = Blob(view, x)
        kept = [each for each in entries if not isinstance(each, Integral) or isinstance(each, bool)]
        arrays = [(index, axis) for axis, index in enumerate(kept) if not slicing.is_basic(index)]
        if len(arrays) > 1:
            raise ShapeError("only one axis at a time can be indexed by an array or a blob.")
        return _taken(x, *arrays[0]) if arrays else x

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

    def __floordiv__(self, other: "Operand") -> "Blob":
        return apply("floor_divide", self, other)

    def __mod__(self, other: "Operand") -> "Blob":
        return self - self // other * other

    def __matmul__(self, other: "Operand") -> "Blob":
        return _matmul(self, other)

    def __rmatmul__(self, other: "Operand") -> "Blob":
        return _matmul(other, self)

    def __neg__(self) -> "Blob":
        return self * -1

    def __abs__(self) -> "Blob":
        return apply("abs", self)

    def __pow__(self, exponent: float) -> "Blob":
        if exponent == 0:
            return Blob(p.Constant(self.shape, 1.0))
        if exponent == 1:
            return self
        if exponent < 0:
            return 1 / self**-exponent
        if exponent == 0.5:
            return apply("sqrt", self)
        if exponent != int(exponent):  # the gradient of the logarithm would be NaN at 0
            value = apply("exp", apply("log", self) * exponent)
            return Blob(p.Override(lambda g: [g * exponent * self ** (exponent - 1)]), value, self)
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


def as_blob(value: Operand, dtype: p.DType = "float32") -> Blob:
    """A blob as it is; a number or an array as a fixed blob of `dtype`."""
    if isinstance(value, Blob):
        return value
    if isinstance(value, Size):
        return length(value)
    if np.ndim(value) == 0:
        return Blob(p.Constant((), float(value), dtype=dtype))
    array = np.asarray(value, dtype)
    return Blob(p.Table(array.shape, array.tobytes(), dtype=dtype))


def to_float(x: Operand) -> Blob:
    """As float32."""
    return x if (x := as_blob(x)).dtype == "float32" else Blob(p.Map("to_float"), x)


def to_int(x: Operand) -> Blob:
    """As int32, rounded toward 0. NaN and what int32 cannot hold become its least value, which no index reaches."""
    return as_blob(x, "int32") if _is_integer(x) else Blob(p.Map("to_int"), as_blob(x))


def _is_integer(x: Operand) -> bool:
    if isinstance(x, Blob):
        return x.dtype == "int32"
    return (x := np.asarray(x)).dtype.kind in "biu" and bool((x.astype(np.int32) == x).all())


def promoted(*operands: Operand) -> list[Blob]:
    """Blobs of one type: int32 if some operand is such a blob and all are integers, or else float32."""
    exact = any(isinstance(x, Blob) for x in operands) and all(map(_is_integer, operands))
    return list(map(to_int if exact else to_float, operands))


def apply(function: str, *operands: Operand) -> Blob:
    """`function` of each element. Operands of lower rank get leading axes, as in NumPy."""
    rank = max((x.ndim for x in operands if isinstance(x, Blob)), default=1)
    operands = tuple(length(x, rank) if isinstance(x, Size) else x for x in operands)
    if function == "where":
        blobs = [to_float(operands[0]), *promoted(*operands[1:])]
    else:
        keeps_integers = function in p.INTEGER_FUNCTIONS or function in p.COMPARISONS
        blobs = promoted(*operands) if keeps_integers else list(map(to_float, operands))
    if function == "floor_divide" and blobs[0].dtype == "float32":
        return apply("floor", blobs[0] / blobs[1])
    rank = max(blob.ndim for blob in blobs)
    return Blob(p.Map(function), *with_same_sizes([with_rank(blob, rank) if blob.shape else blob for blob in blobs]))


def length(size: Size, rank: int = 1) -> Blob:
    """Each row's true size, shaped to broadcast against a blob of that rank."""
    return Blob(p.Length((ROWS,), size, dtype="int32"))[(..., *[None] * (rank - 1))]


def with_same_sizes(blobs: Sequence[Blob], apart: int | None = None) -> Sequence[Blob]:
    """Where formulas for an axis differ, as `n` and `n // 2 * 2` do, the first stands for all. Rows must meet that."""
    first = {(axis, n.capacity): n for x in reversed(blobs) for axis, n in sizes_in(x.shape) if axis != apart}

    def agreeing(x: Blob) -> Blob:
        sizes: dict[int, Any] = {axis: first.get((axis, n.capacity), n) for axis, n in sizes_in(x.shape)}
        shape = tuple(sizes.get(axis, size) for axis, size in enumerate(x.shape))
        return x if shape == x.shape else Blob(p.Reshape(shape), x)

    return list(map(agreeing, blobs)) if first else blobs


def with_rank(blob: Blob, rank: int) -> Blob:
    return blob if rank <= blob.ndim else blob[(None,) * (rank - blob.ndim)]


def _matmul(a: Operand, b: Operand) -> Blob:
    a, b = to_float(a), to_float(b)
    return Blob(contractions.matmul(a.shape, b.shape), a, b)


def _taken(x: Blob, index: Any, axis: int) -> Blob:
    """As `numpy.take`. A blob's values cannot be checked, and give 0 where they are out of range."""
    size = x.shape[axis]
    if isinstance(size, Size):
        raise VariableSizeError("an array cannot index an axis whose size varies. Use slices, or ops.gather.")
    if not isinstance(index, Blob):
        index = np.asarray(index)
        if index.dtype.kind not in "iu" or not index.size or not -size <= index.min() <= index.max() < size:
            raise ShapeError(f"an index into axis {axis} of {describe(x.shape)} must be whole numbers within its size.")
    index = to_int(index)
    if index.has_rows and axis:
        raise ShapeError("an index with rows picks from axis 0 of a blob without rows. Otherwise use ops.gather.")
    index = apply("where", index < 0, index + size, index)
    before, after = (slice(None),) * axis, x.ndim - axis - 1
    spread = index[(None,) * axis + (...,) + (None,) * (1 + after)]
    taken = Blob(p.Gather(axis + index.ndim), x[before + (None,) * index.ndim], spread)
    return taken[(..., 0) + (slice(None),) * after]


Node = TypeVar("Node", bound=Hashable)


def ordered(results: Iterable[Node], inputs_of: Callable[[Node], Sequence[Node]] = attrgetter("inputs")) -> list[Node]:
    """The results and all that they depend on, each after its inputs."""
    order: list[Node] = []
    seen: set[Node] = set()
    pending = [(node, False) for node in reversed(list(results))]
    while pending:
        node, inputs_done = pending.pop()
        if inputs_done:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            pending.extend((each, False) for each in reversed(inputs_of(node)))
    return order
