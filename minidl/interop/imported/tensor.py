"""An array as the model sees it, held in a blob whose rows are first and whole.

In a model the rows may lie on any axis, or share one with heads or time. So each axis of a `Tensor` is a list of the
blob's axes. Transposing and merging only change those lists, and the blob keeps the order that the kernels like.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from itertools import accumulate, chain
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np

from minidl.errors import ConfigError, ShapeError
from minidl.graph import ROWS, Blob, Shape, ops, sizes
from minidl.graph.blob import length
from minidl.graph.sizes import Size, capacity

Kind = Literal["float", "int", "bool"]

BATCH = sizes.varying("", 2**20)
"""The number of rows, in a model's shapes: `(BATCH * 12, 128, 32)`."""

CLIPPED = 2**31 - 1
"""Stands for every integer constant of this size or more. It can be compared, and arithmetic on it is refused."""


class Unsupported(ConfigError):
    """What an operation cannot do. The replay adds its name and place."""


def has_batch(size: Any) -> bool:
    return isinstance(size, Size) and BATCH.symbols <= size.symbols


def spelled(shape: Shape) -> str:
    """A model's shape as users read it: `(rows × 12, 128)`."""
    named = (
        f"rows × {divided(n, BATCH)}".replace("None", "…").removesuffix(" × 1") if has_batch(n) else str(n)
        for n in shape
    )
    return f"({', '.join(named)}{',' * (len(shape) == 1)})"


def divided(a: Any, b: Any) -> Any:
    """`a / b` for integers and `Size`s, or None if that is not whole for every size."""

    def leading(size: Any) -> tuple[Counter, int]:
        terms = size.terms if isinstance(size, Size) else [((), int(size))]
        atoms, factor = max(terms, key=lambda term: (len(term[0]), list(map(repr, term[0]))))
        return Counter(atoms), factor

    quotient, (theirs, divisor) = 0, leading(b)
    while a != 0:
        ours, factor = leading(a)
        if theirs - ours or not divisor or factor % divisor:
            return None
        term = Size(((tuple((ours - theirs).elements()), factor // divisor),)) + 0
        quotient, a = quotient + term, a - term * b
    return quotient


class Tensor:
    """`axes` has, for each of the model's axes, the axes of `blob` that it is made of, from slowest to fastest.

    Each axis of the blob is there once, but its rows may be *hidden*: then each row has this whole tensor to itself.
    That is so in a model whose batch is fixed at 1, and for what depends on a row's own size. Truth is 1.0 or 0.0.
    """

    def __init__(self, blob: Blob, axes: Sequence[Sequence[int]] | None = None, kind: Kind | None = None) -> None:
        self.blob = blob
        self.axes = tuple((axis,) for axis in range(blob.ndim)) if axes is None else tuple(map(tuple, axes))
        self.kind: Kind = kind or ("int" if blob.dtype == "int32" else "float")

    def __repr__(self) -> str:
        return f"<{self.kind} {spelled(self.shape)}>"

    @cached_property
    def shape(self) -> Shape:
        return tuple(prod(self.factors(axis)) for axis in range(self.ndim))

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def has_rows(self) -> bool:
        return self.blob.has_rows

    @property
    def rows_axis(self) -> int | None:
        """None if there are no rows, or they are hidden."""
        return next((axis for axis, size in enumerate(self.shape) if has_batch(size)), None)

    def factors(self, axis: int) -> list[Any]:
        return [BATCH if self.blob.shape[each] == ROWS else self.blob.shape[each] for each in self.axes[axis]]

    def axis(self, axis: int) -> int:
        if not -self.ndim <= axis < self.ndim:
            raise ShapeError(f"{spelled(self.shape)} has no axis {axis}.")
        return int(axis) % self.ndim

    def like(self, blob: Blob) -> "Tensor":
        """Another blob with the same order of axes. It holds truth if this does."""
        return Tensor(blob, self.axes, "bool" if self.kind == "bool" else None)

    def with_rows(self) -> "Tensor":
        """With hidden rows, if it has none."""
        if self.has_rows:
            return self
        blob = ops.broadcast(self.blob, (ROWS, *self.blob.shape))
        return Tensor(blob, [[each + 1 for each in group] for group in self.axes], self.kind)

    def with_rank(self, rank: int) -> "Tensor":
        return self if rank <= self.ndim else Tensor(self.blob, ((),) * (rank - self.ndim) + self.axes, self.kind)

    def transposed(self, order: Sequence[int]) -> "Tensor":
        if sorted(map(self.axis, order)) != list(range(self.ndim)):
            raise ShapeError(f"{tuple(order)} does not name each axis of {spelled(self.shape)} once.")
        return Tensor(self.blob, [self.axes[axis] for axis in order], self.kind)

    def within_rows(self, axes: Sequence[int]) -> list[int]:
        """The blob's axes that these are made of. An operation along them must not mix rows."""
        if self.rows_axis in [self.axis(axis) for axis in axes]:
            raise Unsupported(f"it works along axis {self.rows_axis} of {spelled(self.shape)}, and so would mix rows.")
        return [each for axis in axes for each in self.axes[axis]]

    def single(self, axis: int) -> tuple["Tensor", int]:
        """The same, with `axis` as one axis of the blob; and which that is."""
        if len(group := self.within_rows([axis])) == 1:
            return self, group[0]
        others = [each for each in range(self.blob.ndim) if each not in group]
        at = min(group, default=len(others))
        shape = [self.blob.shape[each] for each in others]
        blob = ops.rearrange(self.blob, [*others[:at], *group, *others[at:]])
        blob = ops.reshape(blob, [*shape[:at], self.shape[axis], *shape[at:]])
        moved = {old: new + (new >= at) for new, old in enumerate(others)}
        axes = [[at] if n == self.axis(axis) else [moved[each] for each in old] for n, old in enumerate(self.axes)]
        return Tensor(blob, axes, self.kind), at

    def plain(self) -> Blob:
        """A blob with the model's own axes. The rows are its first, or come before them all if they are hidden."""
        hidden = self.has_rows and self.rows_axis is None
        if self.rows_axis is not None and self.shape[0] != BATCH:
            raise Unsupported(f"it needs the rows alone on the first axis, not {spelled(self.shape)}.")
        order = sorted(chain([0] * hidden, *self.axes), key=lambda each: self.blob.shape[each] != ROWS)
        shape = [ROWS] * hidden + [ROWS if size == BATCH else size for size in self.shape]
        return ops.reshape(ops.rearrange(self.blob, order), shape)

    def reshaped(self, shape: Sequence[Any]) -> "Tensor":
        """The same values in C order. Where it can, it only splits the blob's axes."""
        if (shape := tuple(shape)) == self.shape:
            return self
        pending = [
            (at, n) for axis in range(self.ndim) for at, n in zip(self.axes[axis], self.factors(axis), strict=True)
        ]
        pending = [(at, size) for at, size in pending if size != 1]
        pieces: list[list[Any]] = [[] for _ in self.blob.shape]
        groups: list[list[tuple[int, int]]] = [[] for _ in shape]
        for group, wanted in zip(groups, shape, strict=True):
            while wanted != 1:
                if not pending or wanted == 0:
                    return self._flat_to(shape)
                at, size = pending.pop(0)
                if (rest := divided(wanted, size)) is not None:
                    wanted = rest
                elif size != BATCH and (rest := divided(size, wanted)) is not None:
                    pending.insert(0, (at, rest))
                    size, wanted = wanted, 1
                else:
                    return self._flat_to(shape)
                group.append((at, len(pieces[at])))
                pieces[at].append(size)
        if pending:
            return self._flat_to(shape)
        pieces[:1] = [[ROWS]] if self.has_rows else pieces[:1]
        first = [0, *accumulate(map(len, pieces))]
        axes = [[first[at] + piece for at, piece in group] for group in groups]
        return Tensor(ops.reshape(self.blob, list(chain(*pieces))), axes, self.kind)

    def _flat_to(self, shape: Shape) -> "Tensor":
        order, rows = list(chain(*self.axes)), int(self.has_rows)
        flat = ops.rearrange(self.blob, [0] * rows + [each for each in order if each >= rows])
        axes, split = [[rows + axis] for axis in range(len(shape))], list(shape)
        if self.rows_axis is not None or any(map(has_batch, shape)):
            at = next((axis for axis, size in enumerate(shape) if has_batch(size)), None)
            outer: Any = None
            inner: Any = None
            if at is not None and self.rows_axis is not None:
                outer = divided(prod(self.blob.shape[each] for each in order[: order.index(0)]), prod(shape[:at]))
                inner = None if outer is None else divided(shape[at], outer * BATCH)
            if at is None or inner is None or any(map(has_batch, [inner, *shape[at + 1 :]])):
                raise Unsupported(f"{spelled(self.shape)} cannot become {spelled(shape)} without mixing rows.")
            split[at : at + 1] = outer, inner
            axes[at:] = [[at + 1, 0, at + 2], *([axis + 2] for axis in range(at + 1, len(shape)))]
        return Tensor(ops.reshape(flat, [ROWS] * rows + split), axes, self.kind)

    def __add__(self, other: Any) -> "Tensor":
        return each(lambda a, b: a + b, self, other)

    def __sub__(self, other: Any) -> "Tensor":
        return each(lambda a, b: a - b, self, other)

    def __rsub__(self, other: Any) -> "Tensor":
        return each(lambda a, b: b - a, self, other)

    def __mul__(self, other: Any) -> "Tensor":
        return each(lambda a, b: a * b, self, other)

    def __truediv__(self, other: Any) -> "Tensor":
        return each(lambda a, b: a / b, self, other)

    def __rtruediv__(self, other: Any) -> "Tensor":
        return each(lambda a, b: b / a, self, other)

    __radd__, __rmul__ = __add__, __mul__
    __array_ufunc__ = None  # so that `array * tensor` comes to __rmul__


class Stored(Tensor):
    """A parameter or a running statistic. It is made when first used, so that it can take the shape of that use."""

    def __init__(self, name: str, shape: Shape, learnt: bool, make: Callable[[Shape], Blob]) -> None:
        self.name, self.shape, self.learnt, self.make = name, tuple(shape), learnt, make
        self.axes, self.kind = tuple((axis,) for axis in range(len(shape))), "float"

    @cached_property
    def blob(self) -> Blob:  # type: ignore[override]
        return self.make(self.shape)


def tensor(value: Any) -> Tensor:
    """A tensor as it is. Anything else as a fixed one: a number, an array, or a `Size` or an array of them."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Size):
        if has_batch(value):
            raise Unsupported("it computes with the number of rows, so a row's result would depend on its batch.")
        return Tensor(length(value), ())
    if (array := np.asarray(value)).dtype == object:
        marks = np.eye(array.size, dtype=int).reshape(-1, *array.shape)
        return sum((tensor(mark) * size for mark, size in zip(marks, array.flat, strict=True)), tensor(0))
    if not array.size:
        raise Unsupported("it computes with an empty array.")
    if array.dtype.kind in "iu":
        return Tensor(ops.to_int(np.clip(array.astype(np.int64), -CLIPPED, CLIPPED)))
    return Tensor(ops.constant(array), kind="bool" if array.dtype == bool else "float")


class Factored(NamedTuple):
    """Operands whose axes with the same label are split alike. A key is `ROWS`, or a label and which of its factors."""

    blobs: list[Blob]
    keys: list[list[Any]]  # of each blob's axes; None for one that only repeats
    parts: dict[Hashable, list[Any]]  # the keys that each label is made of

    def result(self, blob: Blob, keys: Sequence[Any], labels: Sequence[Hashable], kind: Kind | None = None) -> Tensor:
        return Tensor(blob, [[keys.index(key) for key in self.parts[label]] for label in labels], kind)


def factored(tensors: Sequence[Tensor], labels: Sequence[Sequence[Hashable]]) -> Factored:
    """Each label is split as in the first operand that has it, or in the one whose rows are in it."""
    factors: dict[Hashable, list[Any]] = {}
    offered = [
        (label, x.factors(axis)) for x, own in zip(tensors, labels, strict=True) for axis, label in enumerate(own)
    ]
    for label, found in sorted(offered, key=lambda pair: (BATCH not in pair[1], prod(pair[1]) == 1)):
        factors.setdefault(label, found)
    shapes = " and ".join(spelled(x.shape) for x in tensors)
    if sum(BATCH in found for found in factors.values()) > 1:
        raise Unsupported(f"in {shapes}, each row would meet every other.")
    parts = {label: [ROWS if n == BATCH else (label, at) for at, n in enumerate(ns)] for label, ns in factors.items()}
    blobs, keys = [], []
    for x, own in zip(tensors, labels, strict=True):
        pairs: list[tuple[Any, Any]] = []
        for label, size in zip(own, x.shape, strict=True):
            whole = prod(factors[label])
            if size != 1 and (capacity(size), type(size) is Size) != (capacity(whole), type(whole) is Size):
                error = sizes.VariableSizeError if isinstance(whole + size, Size) else ShapeError
                raise (Unsupported if has_batch(whole) else error)(f"the shapes {shapes} do not fit together.")
            fits = parts[label] and (size != 1 or whole == 1)
            pairs += zip(parts[label], factors[label], strict=True) if fits else [(None, 1)]
        x = x.reshaped([size for _, size in pairs])
        for axis, (key, _) in enumerate(pairs):
            x = x.single(axis)[0] if len(x.axes[axis]) > 1 and key != ROWS else x
        named = {at: key for group, (key, _) in zip(x.axes, pairs, strict=True) for at in group if key != ROWS}
        blobs.append(x.blob)
        keys.append([ROWS if size == ROWS else named.get(at) for at, size in enumerate(x.blob.shape)])
    return Factored(blobs, keys, parts)


def aligned(*operands: Any) -> list[Tensor]:
    """The operands with the same `axes`, so that their blobs broadcast as they do. The largest keeps its order."""
    tensors = list(map(tensor, operands))
    rank = max(x.ndim for x in tensors)
    order = sorted(range(len(tensors)), key=lambda n: (not tensors[n].has_rows, -sum(k != 1 for k in tensors[n].shape)))
    found = factored([tensors[n].with_rank(rank) for n in order], [range(rank)] * len(order))
    keys = [key for key in dict.fromkeys(chain(*found.keys, *found.parts.values())) if key is not None]
    for n, blob, own in zip(order, found.blobs, found.keys, strict=True):
        blob = ops.rearrange(blob, [own.index(key) if key in own else None for key in keys])
        tensors[n] = found.result(blob, keys, range(rank), tensors[n].kind)
    return tensors


def _as_integers(operands: Sequence[Any]) -> Sequence[Any]:
    """Beside an integer, truth and numbers past int32 become int32 too. Else all would be rounded to float32."""
    kinds = {type(x).__name__ if type(x) in (bool, int, float) else tensor(x).kind for x in operands}
    if "float" in kinds or "int" not in kinds:
        return operands

    def integer(x: Any) -> Any:
        if isinstance(x, int):
            return max(-CLIPPED, min(x, CLIPPED))
        return Tensor(ops.to_int((x := tensor(x)).blob), x.axes)

    return list(map(integer, operands))


def each(function: Callable[..., Blob], *operands: Any, kind: Kind | None = None) -> Tensor:
    """`function` of blobs, element by element, with NumPy's broadcasting. Python's numbers reach it as numbers."""
    conditions = int(function is ops.where)
    operands = (*operands[:conditions], *_as_integers(operands[conditions:]))
    arrays = [n for n, x in enumerate(operands) if not isinstance(x, int | float)] or [0]
    tensors = aligned(*(operands[n] for n in arrays)) if len(arrays) > 1 else [tensor(operands[arrays[0]])]
    blobs = {n: x.blob for n, x in zip(arrays, tensors, strict=True)}
    return Tensor(function(*(blobs.get(n, x) for n, x in enumerate(operands))), tensors[0].axes, kind)


def by_rows(function: Callable[[Blob], Blob], x: Tensor) -> Tensor:
    """`function` of a plain blob, for an operation that takes the first axis as its batch, whatever lies on that."""
    x = x.with_rows()
    x.within_rows(range(1, x.ndim))
    if x.shape[0] in (1, BATCH):
        y = function((x if x.shape[0] == BATCH else x.reshaped(x.shape[1:])).plain())
        return Tensor(y, [(0,) if x.shape[0] == BATCH else (), *((axis,) for axis in range(1, y.ndim))])
    # Each row has several entries of the batch, such as the frames of a film.
    factors = x.factors(0)
    others, rest = [axis for axis, size in enumerate(factors) if size != BATCH], x.shape[1:]
    first = [axis for axis in range(len(factors)) if axis not in others]
    order = [*first, *range(len(factors), len(factors) + len(rest)), *others]
    frames = x.reshaped([*factors, *rest]).transposed(order)
    frames = frames.reshaped([*[BATCH] * len(first), *rest, prod(factors[axis] for axis in others)])
    _, y = ops.scan(lambda _, frame: (None, function(frame)), None, frames.plain())
    rank, extra = y.ndim - 1, iter(range(y.ndim - 1, y.ndim + len(others)))
    y = ops.reshape(y, [*y.shape[:-1], *(factors[axis] for axis in others)])
    return Tensor(y, [[0 if size == BATCH else next(extra) for size in factors], *([n] for n in range(1, rank))])
