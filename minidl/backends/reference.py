"""Each primitive in plain NumPy and float64: slow, and short enough to check by eye."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np

from minidl.backends.base import Backend, Exchange, Program
from minidl.graph import Blob, Shape, Step, Window, hashing, primitives as p
from minidl.graph.rewrites import shared

_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "copy": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "erf": np.vectorize(math.erf, otypes=[float]),
}  # the others have NumPy's names


@dataclass(frozen=True)
class Reference(Backend):
    """The backend that the others are tested against."""

    def compile(self, step: Step, rows: int, exchange: Exchange | None = None) -> "ReferenceProgram":
        return ReferenceProgram(shared(step) if exchange else step, exchange)


class ReferenceProgram(Program):
    def __init__(self, step: Step, exchange: Exchange | None = None) -> None:
        self._exchange = exchange
        self._step = step
        self._blobs = step.blobs()
        self._variables = {name: np.zeros(shape) for name, shape in step.variables().items()}

    def write(self, name: str, value: np.ndarray) -> None:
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
            self._variables.update({name: values[blob] for name, blob in self._step.updates.items()})
        return {name: np.stack(values) for name, values in outputs.items()}

    def trace(
        self, batch: Mapping[str, np.ndarray], rows: int, iteration: int = 0, first_row: int = 0
    ) -> Iterator[tuple[Blob, np.ndarray]]:
        """Every blob of one step with its value, each after its inputs. No variable changes."""
        values: dict[Blob, np.ndarray] = {}
        for blob in self._blobs:
            shape = p.with_rows(blob.shape, rows)
            match blob.primitive:
                case p.Feed(_, name):
                    value = batch[name]
                case p.Variable(_, name):
                    value = self._variables[name]
                case p.Uniform(_, key):
                    row = np.arange(first_row, first_row + rows) if blob.has_rows else np.zeros(1)
                    value = _uniform(key, iteration, row, p.row_size(blob.shape))
                case p.Share(mode) if self._exchange:
                    value = np.array(values[blob.inputs[0]], order="C")
                    self._exchange(value, mode)
                case primitive:
                    with np.errstate(all="ignore"):
                        value = _compute(primitive, shape, [values[each] for each in blob.inputs])
            values[blob] = np.asarray(value, float).reshape(shape)
            yield blob, values[blob]


def _uniform(key: int, iteration: int, row: np.ndarray, size: int) -> np.ndarray:
    counters = np.array([iteration]), row[:, None], np.arange(size)
    return hashing.uniform_bits(key, *(each.astype(np.uint32) for each in counters)) / 2**hashing.UNIFORM_BITS


def _compute(primitive: p.Primitive, shape: Shape, inputs: list[np.ndarray]) -> np.ndarray:
    match primitive, inputs:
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
        case p.Shift(_, start, step), [x]:
            for axis, size in enumerate(shape):
                index = start[axis] + step[axis] * np.arange(size)
                x = _gather(x, index.reshape([-1 if each == axis else 1 for each in range(x.ndim)]), axis)
            return x
        case p.Gather(axis), [x, index]:
            return _gather(x, index, axis)
        case p.Convolution() as convolution, [a, b]:
            return _convolution(convolution, a, b)
        case p.Pool("sum", window), [x]:
            return reduce(np.add, _taps(x, window, 0))
        case p.Pool("max", window), [x]:
            return reduce(np.maximum, _taps(x, window, -np.inf))
        case p.Winner(window), [x, pooled]:
            return np.argmax([tap == pooled for tap in _taps(x, window, np.nan)], axis=0)
        case p.Unpool(window), [y]:
            return _add_taps([y for _ in window.taps()], window)
        case p.Unpool(window), [y, winner]:
            return _add_taps([np.where(winner == tap, y, 0) for tap in range(math.prod(window.kernel))], window)
    raise NotImplementedError(primitive)


def _gather(x: np.ndarray, index: np.ndarray, axis: int) -> np.ndarray:
    inside = (index >= 0) & (index < x.shape[axis])
    return np.where(inside, np.take_along_axis(x, np.where(inside, index, 0).astype(int), axis), 0)


def _convolution(product: p.Convolution, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Axes: t tap, r row, g group, c channel, f filter, o output position."""
    window, groups, rows, positions = product.window, product.groups, len(a), math.prod(product.window.out)
    taps = math.prod(window.kernel)

    def x(values: np.ndarray) -> np.ndarray:
        return np.reshape(_taps(values, window, 0), (taps, rows, groups, -1, positions))

    def w(values: np.ndarray) -> np.ndarray:
        return values.reshape(groups, product.filters // groups, -1, taps)

    def y(values: np.ndarray) -> np.ndarray:
        return values.reshape(rows, groups, -1, positions)

    if isinstance(product, p.Convolve):
        return np.einsum("trgco,gfct->rgfo", x(a), w(b), optimize=True)
    if isinstance(product, p.ConvolveWeight):
        return np.einsum("trgco,rgfo->gfct", x(a), y(b), optimize=True)
    by_tap = np.einsum("rgfo,gfct->trgco", y(a), w(b), optimize=True)
    return _add_taps(list(by_tap.reshape(taps, rows, -1, *window.out)), window)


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
