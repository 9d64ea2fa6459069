"""Element-wise work, printed from the graph."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from minidl.backends.gpu.code import Index, Position, Scope, offset
from minidl.graph import Blob, Window, hashing, primitives as p

CLOCK = "clock"
"""The buffer with the step's iteration and first row, as two unsigned integers."""

_FUNCTIONS = {
    "copy": "{}",
    "relu": "maximum({}, 0.0f)",
    "abs": "fabsf({})",
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "maximum": "maximum({}, {})",
    "less": "{} < {} ? 1.0f : 0.0f",
    "less_equal": "{} <= {} ? 1.0f : 0.0f",
    "equal": "{} == {} ? 1.0f : 0.0f",
    "where": "{} != 0.0f ? {} : {}",
} | {name: name + "f({})" for name in ("floor", "sqrt", "exp", "log", "tanh", "erf", "cos")}


def literal(value: float) -> str:
    with np.errstate(over="ignore"):
        number = np.float32(value)
    return f"{float(number)!r}f" if np.isfinite(number) else f"__uint_as_float({number.view(np.uint32):#x}u)"


def tap_position(window: Window, out: Sequence[Index], tap: Sequence[Index]) -> Position:
    """Where in the input a tap of an output lies."""
    axes = zip(out, tap, window.stride, window.dilation, window.pad, strict=True)
    return tuple(o * stride + t * dilation + -pad for o, t, stride, dilation, pad in axes)


class Values(Scope):
    """A scope that computes blobs from those in `stored`, which are in the memory that `pointer` names."""

    def __init__(
        self, stored: Collection[Blob], pointer: Callable[[Hashable], str], numbers: Iterator[int] | None = None
    ) -> None:
        super().__init__(numbers)
        self.stored, self.pointer = stored, pointer
        self.known: dict[tuple[Blob, Position], str] = {}
        self._offsets: dict[Index, str] = {}

    def element(self, shape: p.Shape) -> Position:
        """The position of the element `at`."""
        position = self.position("at", shape)
        self._offsets[offset(position, shape)] = "at"
        return position

    def value(self, blob: Blob, position: Sequence[Index]) -> str:
        """The variable that holds `blob` at `position`, with broadcasting."""
        own = tuple(Index() if size == 1 else index for size, index in zip(blob.shape, position, strict=False))
        if (blob, own) not in self.known:
            self.known[blob, own] = self.let("float", self._expression(blob, own))
        return self.known[blob, own]

    def padded(self, blob: Blob, position: Sequence[Index], fill: float) -> str:
        """`blob` at `position`, or `fill` outside it."""
        safe, inside = self.clamped(position, blob.shape)
        value = self.value(blob, safe)
        return value if inside == "true" else self.let("float", f"{inside} ? {value} : {literal(fill)}")

    def tap(self, x: Blob, window: Window, position: Position, number: str, fill: float) -> str:
        """What the tap with this `number` sees from the output `position`."""
        spatial = tap_position(window, position[2:], self.position(number, window.kernel))
        return self.padded(x, position[:2] + spatial, fill)

    def _load(self, blob: Blob, where: Index) -> str:
        return f"{self.pointer(blob)}[{self._offsets.get(where, where)}]"

    def _expression(self, blob: Blob, position: Position) -> str:
        if blob in self.stored:
            return self._load(blob, offset(position, blob.shape))
        match blob.primitive, blob.inputs:
            case p.Constant(_, value), _:
                return literal(value)
            case p.Uniform(_, key), _:
                return self._uniform(key, blob, position)
            case p.Map(function), inputs:
                return _FUNCTIONS[function].format(*(self.value(x, position) for x in inputs))
            case p.Rearrange(_, axes), [x]:
                return self.value(x, [position[axes.index(a)] if a in axes else Index() for a in range(x.ndim)])
            case p.Reshape(), [x]:
                return self._load(x, offset(position, blob.shape))
            case p.Shift(_, start, step), [x]:
                return self.padded(x, [i * b + a for i, a, b in zip(position, start, step, strict=True)], 0)
            case p.Gather(axis), [x, index]:
                wanted = self.value(index, position)
                inside = self.let("bool", f"{wanted} >= 0.0f && {wanted} < {literal(x.shape[axis])}")
                picked = Index.named(self.let("I", f"{inside} ? (I){wanted} : 0"), x.shape[axis])
                return f"{inside} ? {self.value(x, [*position[:axis], picked, *position[axis + 1 :]])} : 0.0f"
            case p.Winner(window), [x, pooled]:
                best, inner = self.value(pooled, position), Values(self.stored, self.pointer, self.numbers)
                wins = inner.function("int tap", f"{inner.tap(x, window, position, 'tap', np.nan)} == {best}")
                return f"first_tap<{prod(window.kernel)}>({wins})"
        raise NotImplementedError(blob.primitive)

    def _uniform(self, key: int, blob: Blob, position: Position) -> str:
        clock, skipped = f"((const unsigned*){self.pointer(CLOCK)})", int(blob.has_rows)
        row = f"{clock}[1] + {position[0]}" if blob.has_rows else "0"
        counters = f"{clock}[0]", row, str(offset(position[skipped:], blob.shape[skipped:]))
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
