"""Runs a step that treats each row by itself over any number of rows, with at most two programs."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import isnan, prod
from typing import Any

import numpy as np

from minidl.data import Chunk
from minidl.data.ragged import Arrays
from minidl.errors import DataError
from minidl.graph import Shape, Step
from minidl.graph.padding import symbols
from minidl.graph.primitives import LEAST_INTEGER
from minidl.graph.shapes import capacities, row_size
from minidl.graph.sizes import Condition, Size, sizes_in
from minidl.net.cache import SPARE_VALUES, ProgramCache
from minidl.net.parameters import BoundProgram, Weights
from minidl.system import at_fork

BLOCK_ROWS = 64
BLOCK_VALUES = 2**25  # in all the blobs of a block
CHUNK_VALUES = 2**22  # in the feeds and outputs of one call

_runners: "weakref.WeakSet[Runner]" = weakref.WeakSet()


@dataclass
class Draw:
    """One draw of a net's noise, as if in that `iteration`. It counts the `rows` so far, so that each gets its own."""

    iteration: int
    rows: int = 0


class Runner:
    """`conditions` are for the caller to check."""

    def __init__(
        self,
        step: Step,
        compile: Callable[[Step, int], BoundProgram],
        programs: ProgramCache | None = None,
        conditions: Sequence[Condition] = (),
    ) -> None:
        self.step, self._compile, self.conditions = step, compile, conditions
        blobs, self.variables = step.blobs(), step.variables()
        self._sizes = [symbol.name for symbol in symbols(blobs)]
        self._shapes = {name: capacities(shape[1:]) for name, shape in step.feeds().items()}
        self._shapes |= dict.fromkeys(self._sizes, ())
        self.row_values = sum(row_size(blob.shape) for blob in blobs if blob.has_rows)
        outside = sum(map(row_size, [*step.feeds().values(), *(blob.shape for blob in step.outputs.values())]))
        self.block_rows = min(BLOCK_ROWS, max(1, BLOCK_VALUES // self.row_values))
        self.chunk_rows = self.block_rows * max(1, CHUNK_VALUES // (self.block_rows * outside))
        self._programs = ProgramCache() if programs is None else programs
        self.token_counts: Mapping[Any, int] = {}  # of the layers that give NaN for any other token
        self._compiled_for: set[int] = set()
        self._lock, self._key = threading.Lock(), object()
        _runners.add(self)

    def run(
        self,
        arrays: Mapping[str, np.ndarray],
        rows: int,
        weights: Weights | None = None,
        alone: bool = True,
        draw: Draw | None = None,
    ) -> Arrays:
        """The outputs, at their capacities, for `rows` rows of feeds. Several blocks need `weights`.

        A single row gets a program of its own if it is `alone`, and not one of a larger set.
        """
        block = self.block_rows
        if self._sizes:
            arrays = {name: _padded(arrays[name], shape) for name, shape in self._shapes.items()}
        if rows <= block:
            return self._run(arrays, 1, rows, 1 if rows == 1 and alone else block, weights, draw)
        steps, left = divmod(rows, block)
        whole = self._run({name: x[: rows - left] for name, x in arrays.items()}, steps, block, block, weights, draw)
        if not left:
            return whole
        rest = self._run({name: x[-left:] for name, x in arrays.items()}, 1, left, block, weights, draw)
        return {name: np.concatenate([whole[name], rest[name]]) for name in whole}

    def run_steps(
        self,
        feeds: Mapping[str, np.ndarray],
        steps: int,
        rows: int,
        most_rows: int,
        weights: Weights | None,
        iteration: int = 0,
        first_row: int = 0,
    ) -> Arrays:
        """As `Program.run`, in the program for `most_rows`."""
        with self._lock:
            program, _ = self._programs.get((self._key, most_rows)) or self._new_program(most_rows)
            return program.run(feeds, steps, rows, iteration, first_row, weights)

    def result_shapes(self, sizes: Mapping[str, int]) -> dict[str, Shape]:
        """Of a row of each output, given the value of each symbol."""
        return {
            name: tuple(
                int(n.evaluate(lambda each: sizes[each.name])) if isinstance(n, Size) else n for n in y.shape[1:]
            )
            for name, y in self.step.outputs.items()
        }

    def by_size(self, outputs: Arrays, feeds: Mapping[str, np.ndarray]) -> Iterator[tuple[Any, Arrays]]:
        """For each set of rows whose outputs have the same shapes: its index, and those outputs without padding."""
        blobs = self.step.outputs
        if not (free := list({size: None for blob in blobs.values() for _, size in sizes_in(blob.shape)})):
            yield slice(None), outputs
            return
        table = np.stack([size.evaluate(lambda symbol: feeds[symbol.name].astype(np.int64)) for size in free], 1)
        groups: dict[tuple[int, ...], list[int]] = {}
        for row, sizes in enumerate(table.tolist()):
            groups.setdefault(tuple(sizes), []).append(row)
        for sizes, rows in groups.items():
            true: dict[Any, int] = dict(zip(free, sizes, strict=True))
            boxes: Any = {name: [slice(true.get(n)) for n in blob.shape[1:]] for name, blob in blobs.items()}
            yield rows, {name: y[rows, *boxes[name]] for name, y in outputs.items()}

    def refuse_nan(self, results: Arrays, chunk: Chunk, index: Any, weights: Weights) -> None:
        """Raise if `results`, for the chunk's rows at `index`, hold NaN: it would pass for the first class."""
        for name, y in results.items():
            if has_nan(y):
                row = int(np.arange(chunk.rows)[index][first_nan_row(y)])
                cause = self._cause(name, {top: x[row : row + 1] for top, x in chunk.arrays.items()}, weights)
                raise DataError(f"{chunk.where(row)} is finite, but its result is NaN. {cause}")

    def _cause(self, output: str, row: Arrays, weights: Weights) -> str:
        """Run one row again, with what each layer hands to the next as an output."""
        result = self.step.outputs[output]
        blobs = Step({output: result}).blobs()
        handed_on = {result} | {x for y in blobs for x in y.inputs if x.origin.layer != y.origin.layer and x.has_rows}
        step = Step({str(index): blob for index, blob in enumerate(blobs) if blob in handed_on and not blob.scan})
        runner = Runner(step, self._compile)
        ((_, values),) = runner.by_size(runner.run(row, 1, weights), row)
        nan, infinite = (
            next((blob.origin.layer for name, blob in step.outputs.items() if test(values[name]).any()), None)
            for test in (_is_nan, lambda y: _is_nan(y) | np.isinf(y))
        )
        after = f", after the layer {infinite!r} gives infinity" if infinite != nan else ""
        if nan in self.token_counts:
            return (
                f"The layer {nan!r} was given a token that is no whole number from 0 to {self.token_counts[nan] - 1}."
            )
        return (
            f"NaN first appears in the layer {nan or result.origin.layer!r}{after}. Check the row for huge values, "
            "and the layer for a logarithm, root, division or index out of range."
        )

    def _run(
        self,
        arrays: Mapping[str, np.ndarray],
        steps: int,
        rows: int,
        most_rows: int,
        weights: Weights | None,
        draw: Draw | None,
    ) -> Arrays:
        feeds = {name: arrays[name].reshape((steps, rows, *shape)) for name, shape in self._shapes.items()}
        iteration, first_row = (draw.iteration, draw.rows) if draw else (0, 0)
        if draw:
            draw.rows += steps * rows
        outputs = self.run_steps(feeds, steps, rows, most_rows, weights, iteration, first_row)
        return {name: y.reshape(-1, *y.shape[2:]) for name, y in outputs.items()}

    def _new_program(self, rows: int) -> tuple[BoundProgram, int]:
        values = rows * self.row_values + sum(map(prod, self.variables.values()))
        takes_turns = rows in self._compiled_for or (bool(self._sizes) and values < SPARE_VALUES)
        self._programs.make_room(values, takes_turns * (4 if self._sizes else 2))
        self._compiled_for.add(rows)
        return self._programs.get_or_make((self._key, rows), lambda: (self._compile(self.step, rows), values))


def has_nan(y: np.ndarray) -> bool:
    """With no array of y's size."""
    return bool(y.min(initial=0) == LEAST_INTEGER) if y.dtype.kind == "i" else isnan(y.max(initial=0))


def first_nan_row(y: np.ndarray) -> int:
    return int(_is_nan(y).reshape(len(y), -1).any(1).argmax())


def _is_nan(y: np.ndarray) -> np.ndarray:
    return y == LEAST_INTEGER if y.dtype.kind == "i" else np.isnan(y)


def _padded(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if x.size == len(x) * prod(shape):
        return x
    room = np.zeros((len(x), *shape), x.dtype)
    room[*map(slice, x.shape)] = x
    return room


def _after_fork() -> None:
    """A thread that was running a program is gone in the child. Leave its lock and that program behind."""
    for runner in _runners:
        if runner._lock.locked():
            runner._lock, runner._key = threading.Lock(), object()


at_fork(after_in_child=_after_fork)
