"""Element-wise work, printed from the graph."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from math import prod

import numpy as np

from minidl.backends.gpu.code import C_TYPES, Scope, guards_code, index_code, may_fail
from minidl.graph import Blob, hashing, primitives as p
from minidl.graph.access import Access, broadcast, under_tap, viewed
from minidl.graph.fusion import COPIES
from minidl.graph.index import ZERO, Index, Position, offset, replaced
from minidl.graph.shapes import Shape

CLOCK = "clock"
"""The buffer with the step's iteration and first row, as two unsigned integers."""

_FUNCTIONS = {
    "copy": "{}",
    "to_float": "(float){}",
    "to_int": "to_int({})",
    "relu": "maximum({}, 0.0f)",
    "abs": "fabsf({})",
    "cos": "cosine({})",
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "maximum": "maximum({}, {})",
    "less": "{} < {} ? 1.0f : 0.0f",
    "less_equal": "{} <= {} ? 1.0f : 0.0f",
    "equal": "{} == {} ? 1.0f : 0.0f",
    "where": "{} != 0.0f ? {} : {}",
    "mask": "{} != 0.0f ? {} : {}",
} | {name: name + "f({})" for name in ("floor", "sqrt", "exp", "log", "tanh", "erf")}
# Signed overflow is undefined in C++, so these go through unsigned numbers, which wrap around.
_INTEGER_FUNCTIONS = _FUNCTIONS | {
    "relu": "maximum({}, 0)",
    "abs": "{0} < 0 ? negated({0}) : {0}",
    "add": "(unsigned){} + {}",
    "subtract": "(unsigned){} - {}",
    "multiply": "(unsigned){} * {}",
    "floor_divide": "floor_divide({}, {})",
}


def literal(value: float, dtype: p.DType = "float32") -> str:
    if dtype == "int32":
        return f"(int){int(value)}"
    with np.errstate(over="ignore"):
        number = np.float32(value)
    return f"{float(number)!r}f" if np.isfinite(number) else f"__uint_as_float({number.view(np.uint32):#x}u)"


class Values(Scope):
    """A scope that computes blobs from those in `stored`, which are in the memory that `pointer` names."""

    def __init__(
        self, stored: Collection[Blob], pointer: Callable[[Hashable], str], outer: Scope | None = None
    ) -> None:
        super().__init__(outer)
        self.stored, self.pointer = stored, pointer
        self.known: dict[tuple[Blob, Position], str] = {}
        self._offsets: dict[Index, str] = {}

    def element(self, shape: Shape, number: str = "at") -> Position:
        """The position of the element with this `number`. Loads from there need no divisions."""
        position = self.position(number, shape)
        self._offsets[offset(position, shape)] = number
        return position

    def time(self, scan: p.Scan) -> Index:
        done = self.index(f"*{self.pointer(scan)} + step", scan.length)
        return done * -1 + (scan.length - 1) if scan.reverse else done

    def value(self, blob: Blob, position: Position) -> str:
        """The variable that holds `blob` at `position`, with broadcasting."""
        own = broadcast(position, blob.shape)
        if (blob, own) not in self.known:
            self.known[blob, own] = self.let(C_TYPES[blob.dtype], self._expression(blob, own))
        return self.known[blob, own]

    def padded(self, blob: Blob, access: Access, fill: float) -> str:
        """`blob` at the position, or `fill` unless the guards hold. It is read either way, which avoids a branch."""
        guards = [guard for guard in access.guards if may_fail(guard, self.sizes)]
        safe = tuple(
            self.index(f"{guards_code([(index, size)])} ? {index_code(index)} : 0", size)
            if (index, size) in guards
            else index
            for index, size in zip(access.position, blob.shape, strict=True)
        )
        value = self.value(blob, safe)
        if not guards:
            return value
        return self.let(C_TYPES[blob.dtype], f"{guards_code(guards)} ? {value} : {literal(fill, blob.dtype)}")

    def _load(self, blob: Blob, where: Index) -> str:
        return f"{self.pointer(blob)}[{self._offsets.get(where) or index_code(where)}]"

    def _expression(self, blob: Blob, position: Position) -> str:
        if blob in self.stored:
            return self._load(blob, offset(position, blob.shape))
        match blob.primitive, blob.inputs:
            case p.Constant(_, value), _:
                return literal(value, blob.dtype)
            case p.Uniform(_, key), _:
                return self._uniform(key, blob, position)
            case p.Map(function), inputs:
                functions = _INTEGER_FUNCTIONS if blob.dtype == "int32" else _FUNCTIONS
                return functions[function].format(*(self.value(x, position) for x in inputs))
            case p.Reshape(), [x]:
                return self._load(x, offset(position, blob.shape))
            case p.View() as view, [x]:
                time = self.time(view.scan) if isinstance(view, p.Current) else ZERO
                return self.padded(x, viewed(view, x.shape, position, time), 0)
            case p.Gather(axis), [x, index]:
                wanted = Index.of(self.let("I", self.value(index, position)))
                return self.padded(x, Access(replaced(position, axis, wanted), ((wanted, x.shape[axis]),)), 0)
            case p.Argmax(window), [x, pooled]:
                best, inner = self.value(pooled, position), Values(self.stored, self.pointer, self)
                seen = inner.padded(x, under_tap(window, position, inner.position("tap", window.kernel)), np.nan)
                return f"first_tap<{prod(window.kernel)}>({inner.function('int tap', f'{seen} == {best}')})"
            case primitive, [x, *_] if isinstance(primitive, COPIES):
                return self.value(x, position)
        raise NotImplementedError(blob.primitive)

    def _uniform(self, key: int, blob: Blob, position: Position) -> str:
        clock, skipped = f"((const unsigned*){self.pointer(CLOCK)})", int(blob.has_rows)
        row = f"{clock}[1] + {index_code(position[0])}" if blob.has_rows else "0"
        counters = f"{clock}[0]", row, index_code(offset(position[skipped:], blob.shape[skipped:]))
        bits = hashing.uniform_bits(key, *(_Bits(self, self.let("unsigned", each)) for each in counters))
        return f"(float){bits.name} * {literal(2.0**-hashing.UNIFORM_BITS)}"


@dataclass
class _Bits:
    """An unsigned variable whose arithmetic is printed."""

    scope: Scope
    name: str

    def _apply(self, operator: str, other: "_Bits | int") -> "_Bits":
        right = other.name if isinstance(other, _Bits) else f"{other}u"
        return _Bits(self.scope, self.scope.let("unsigned", f"{self.name} {operator} {right}"))

    def __xor__(self, other: "_Bits | int") -> "_Bits":
        return self._apply("^", other)

    def __rshift__(self, other: "_Bits | int") -> "_Bits":
        return self._apply(">>", other)

    def __add__(self, other: "_Bits | int") -> "_Bits":
        return self._apply("+", other)

    def __mul__(self, other: "_Bits | int") -> "_Bits":
        return self._apply("*", other)
