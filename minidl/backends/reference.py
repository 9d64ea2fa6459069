"""Each primitive in plain NumPy and float64: slow, and short enough to check by eye."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from minidl.backends.base import Backend, Copy, Exchange, Program
from minidl.graph import ROWS, Blob, Shape, Step, Window, hashing, primitives as p
from minidl.graph.index import Nest, Position, variables_in
from minidl.graph.padding import symbols
from minidl.graph.passes import data_parallel, optimized
from minidl.graph.scans import Loop, with_loops
from minidl.graph.shapes import row_size, with_rows

_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "copy": lambda x: x,
    "mask": np.where,
    "to_float": lambda x: x,
    "to_int": lambda x: np.where(abs(x) < 2**31, x, p.LEAST_INTEGER),
    "relu": lambda x: np.maximum(x, 0),
    "erf": np.vectorize(math.erf, otypes=[float]),
}  # the others have NumPy's names


@dataclass(frozen=True)
class Reference(Backend):
    """The backend that the others are tested against."""

    def compile(self, step: Step, rows: int, exchange: Exchange | None = None) -> "ReferenceProgram":
        return ReferenceProgram(data_parallel(step) if exchange else step, exchange)


class ReferenceProgram(Program):
    def __init__(self, step: Step, exchange: Exchange | None = None) -> None:
        self._exchange = exchange
        self._step = step = optimized(step) if symbols(step.blobs()) else step
        self._items = with_loops(step.blobs())
        self._variables = {name: np.zeros(shape) for name, shape in step.variables().items()}

    def write(self, name: str, value: np.ndarray | Copy) -> None:
        self._variables[name] = np.array(value, float).reshape(self._variables[name].shape)

    def read(self, name: str) -> np.ndarray:
        return self._variables[name].copy()

    def run(
        self, feeds: Mapping[str, np.ndarray], steps: int, rows: int, iteration: int = 0, first_row: int = 0
    ) -> dict[str, np.ndarray]:
        outputs: dict[str, list[np.ndarray]] = {name: [] for name in self._step.outputs}
        for step in range(steps):
            batch = {name: feed[step] for name, feed in feeds.items()}
            values = dict(self.trace(batch, rows, iteration + step, first_row))
            for name, blob in self._step.outputs.items():
                outputs[name].append(values[blob])
            self._variables.update({name: values[blob] * 1.0 for name, blob in self._step.updates.items()})
        return {name: np.stack(values) for name, values in outputs.items()}

    def trace(
        self, batch: Mapping[str, np.ndarray], rows: int, iteration: int = 0, first_row: int = 0
    ) -> Iterator[tuple[Blob, np.ndarray]]:
        """Every blob of one step, but for scans' bodies, with its value, each after its inputs. No variable changes."""
        values: dict[Blob, np.ndarray] = {}
        for item in self._items:
            if isinstance(item, Loop):
                _run_loop(item, values, rows)
                yield from ((blob, values[blob]) for blob in item.exits)
                continue
            match item.primitive:
                case p.Feed(_, name):
                    value = batch[name]
                case p.Variable(_, name):
                    value = self._variables[name]
                case p.Uniform(_, key):
                    row = np.arange(first_row, first_row + rows) if item.has_rows else np.zeros(1)
                    value = _uniform(key, iteration, row, row_size(item.shape))
                case p.AllReduce(mode) if self._exchange:
                    value = np.array(values[item.inputs[0]], order="C")
                    self._exchange(value, mode)
                case _:
                    value = _computed(item, values, rows)
            values[item] = _typed(value, item, rows)
            yield item, values[item]


def _typed(value: np.ndarray, blob: Blob, rows: int) -> np.ndarray:
    dtype = np.int32 if blob.dtype == "int32" else float
    return np.asarray(value).astype(dtype, copy=False).reshape(with_rows(blob.shape, rows))


def _run_loop(loop: Loop, values: dict[Blob, np.ndarray], rows: int) -> None:
    carried = {carry: values[carry.inputs[0]] for carry in loop.carries}
    stacks: dict[Blob, list[np.ndarray]] = {blob: [] for blob in loop.exits if isinstance(blob.primitive, p.Stack)}
    direction = -1 if loop.scan.reverse else 1
    for time in range(loop.scan.length)[::direction]:
        for blob in loop.body:
            if isinstance(blob.primitive, p.Current):
                values[blob] = values[blob.inputs[0]][..., time]
            else:
                values[blob] = carried[blob] if blob in carried else _typed(_computed(blob, values, rows), blob, rows)
        for blob, stack in stacks.items():
            stack.append(values[blob.inputs[0]])
        carried = {carry: values[following] for carry, following in loop.carries.items()}
    for blob in loop.exits:
        values[blob] = np.stack(stacks[blob][::direction], -1) if blob in stacks else carried[blob.inputs[0]]


def _uniform(key: int, iteration: int, row: np.ndarray, size: int) -> np.ndarray:
    counters = np.array([iteration]), row[:, None], np.arange(size)
    return hashing.uniform_bits(key, *(each.astype(np.uint32) for each in counters)) / 2**hashing.UNIFORM_BITS


@np.errstate(all="ignore")
def _computed(blob: Blob, values: Mapping[Blob, np.ndarray], rows: int) -> np.ndarray:
    shape, inputs = with_rows(blob.shape, rows), [values[x] for x in blob.inputs]
    match blob.primitive, inputs:
        case p.Constant(_, value), _:
            return np.full(shape, value)
        case p.Table() as table, _:
            return table.values
        case p.Map(function), _:
            return (_FUNCTIONS.get(function) or getattr(np, function))(*inputs)
        case p.Reduce(mode, axes), [x]:
            return getattr(np, mode)(x, axes)
        case p.Rearrange(_, axes), [x]:
            kept = [axis for axis in axes if axis is not None]
            x = x.transpose(kept + [axis for axis in range(x.ndim) if axis not in kept])
            sizes = [1 if axis is None else size for axis, size in zip(axes, shape, strict=True)]
            return np.broadcast_to(x.reshape(sizes), shape)
        case p.Reshape() | p.Override(), [x, *_]:
            return x
        case p.Slice(_, start, step), [x]:
            grid = np.indices(shape, sparse=True)
            return _take(x, [first + by * index for first, by, index in zip(start, step, grid, strict=True)])
        case p.Gather(axis), [x, index]:
            return _take(x, _pointed_at(x.shape, axis, index))
        case p.ScatterAdd(axis), [x, index]:
            return _add_at(shape, _pointed_at(shape, axis, index), x)
        case p.Contraction(_, nest), [a, b]:
            return _contraction(nest, a, b, shape, rows)
        case p.Pool("sum", window), [x]:
            return reduce(np.add, _taps(x, window, 0))
        case p.Pool("max", window), [x]:
            return reduce(np.maximum, _taps(x, window, -np.inf))
        case p.Argmax(window), [x, pooled]:
            return np.argmax([tap == pooled for tap in _taps(x, window, np.nan)], axis=0)
        case p.Unpool(window), [y]:
            return _add_taps([y for _ in window.taps()], window)
        case p.Unpool(window), [y, argmax]:
            return _add_taps([np.where(argmax == tap, y, 0) for tap in range(math.prod(window.kernel))], window)
    raise NotImplementedError(blob)


def _pointed_at(shape: Shape, axis: int, index: np.ndarray) -> list[np.ndarray]:
    return [index if each == axis else grid for each, grid in enumerate(np.indices(shape, sparse=True))]


def _numbers(shape: Shape, indices: Sequence[np.ndarray]) -> np.ndarray:
    """Each position's number in C order. Those outside `shape` all get the number after the last."""
    number, outside = np.zeros((), np.intp), math.prod(shape)
    for axis, (index, size) in enumerate(zip(indices, shape, strict=True)):
        stride = np.intp(math.prod(shape[axis + 1 :]))
        number = number + np.where((index >= 0) & (index < size), index * stride, outside)
    return np.minimum(number, outside)


def _take(x: np.ndarray, indices: Sequence[np.ndarray]) -> np.ndarray:
    """0 outside `x`."""
    return np.append(x, 0)[_numbers(x.shape, indices)]


def _add_at(shape: Shape, indices: Sequence[np.ndarray], terms: np.ndarray) -> np.ndarray:
    """The transpose of `_take`."""
    numbers, terms = np.broadcast_arrays(_numbers(shape, indices), terms)
    return np.bincount(numbers.ravel(), terms.ravel(), math.prod(shape) + 1)[:-1]


def _contraction(nest: Nest, a: np.ndarray, b: np.ndarray, shape: Shape, rows: int) -> np.ndarray:
    sizes = {name: rows if size == ROWS else size for name, size in nest.loops}

    def spelled_out(position: Position) -> tuple[list[np.ndarray], list[int]]:
        """Its indices, with one axis for each loop that they use, and the numbers of those loops."""
        used = [name for name in sizes if name in variables_in(position)]
        grid = dict(zip(used, np.indices([sizes[name] for name in used], sparse=True), strict=True))
        indices = [np.asarray(sum(grid[name] * by for name, by in each.terms) + each.constant) for each in position]
        return indices, [list(sizes).index(name) for name in used]

    (at_a, a_loops), (at_b, b_loops), (at_out, out_loops) = map(spelled_out, [nest.a, nest.b, nest.out])
    fed = [loop for loop in out_loops if loop in a_loops + b_loops]
    terms = np.einsum(_take(a, at_a), a_loops, _take(b, at_b), b_loops, fed, optimize=True)
    return _add_at(shape, at_out, terms[tuple(slice(None) if loop in fed else None for loop in out_loops)])


def _padded(x: np.ndarray, window: Window, fill: float) -> np.ndarray:
    return np.pad(x, [(0, 0), (0, 0), *zip(window.pad, window.pad_after, strict=True)], constant_values=fill)


def _views(padded: np.ndarray, window: Window) -> Iterator[np.ndarray]:
    for tap in window.taps():
        axes = zip(tap, window.dilation, window.out, window.stride, strict=True)
        yield padded[:, :, *(slice(t * d, t * d + (out - 1) * s + 1, s) for t, d, out, s in axes)]


def _taps(x: np.ndarray, window: Window, fill: float) -> list[np.ndarray]:
    """For each tap, what it sees from every output position."""
    return list(_views(_padded(x, window, fill), window))


def _add_taps(by_tap: list[np.ndarray], window: Window) -> np.ndarray:
    """The transpose of `_taps`."""
    padded = _padded(np.zeros(by_tap[0].shape[:2] + window.size), window, 0)
    for view, values in zip(_views(padded, window), by_tap, strict=True):
        view += values
    return padded[:, :, *(slice(pad, pad + size) for pad, size in zip(window.pad, window.size, strict=True))]
