"""Runs a step that treats each row by itself over any number of rows, compiling at most twice."""

import threading
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from minidl.backends import Program
from minidl.data import Chunk, Dataset
from minidl.graph import Step
from minidl.graph.primitives import row_size

BLOCK_ROWS = 64
BLOCK_VALUES = 2**25  # in all the blobs of a block
CHUNK_VALUES = 2**22  # in the feeds and outputs of one call

Arrays = dict[str, np.ndarray]


class Runner:
    def __init__(self, step: Step, compile: Callable[[Step, int], Program]) -> None:
        self.step, self._compile = step, compile
        self.shapes = {name: shape[1:] for name, shape in step.feeds().items()}
        inside = sum(row_size(blob.shape) for blob in step.blobs() if blob.has_rows)
        outside = sum(map(row_size, [*step.feeds().values(), *(blob.shape for blob in step.outputs.values())]))
        self.block_rows = min(BLOCK_ROWS, max(1, BLOCK_VALUES // inside))
        self.chunk_rows = self.block_rows * max(1, CHUNK_VALUES // (self.block_rows * outside))
        self._programs: dict[int, Program] = {}
        self._lock = threading.Lock()

    def run(self, arrays: Mapping[str, np.ndarray], rows: int) -> Arrays:
        """The outputs for `rows` rows of C-contiguous float32 feeds."""
        steps, left = divmod(rows, self.block_rows)
        if not steps or not left:
            return self._run(arrays, steps or 1, left or self.block_rows, 1 if rows == 1 else self.block_rows)
        whole = self._run({name: x[:-left] for name, x in arrays.items()}, steps, self.block_rows, self.block_rows)
        rest = self._run({name: x[-left:] for name, x in arrays.items()}, 1, left, self.block_rows)
        return {name: np.concatenate([whole[name], rest[name]]) for name in whole}

    def over(self, dataset: Dataset, seed: int) -> Iterator[tuple[Chunk, Arrays]]:
        for chunk in dataset.chunks(self.chunk_rows, seed):
            yield chunk, self.run(chunk.arrays, chunk.rows)

    def _run(self, arrays: Mapping[str, np.ndarray], steps: int, rows: int, most_rows: int) -> Arrays:
        feeds = {name: arrays[name].reshape((steps, rows, *shape)) for name, shape in self.shapes.items()}
        with self._lock:
            if most_rows not in self._programs:
                self._programs[most_rows] = self._compile(self.step, most_rows)
            outputs = self._programs[most_rows].run(feeds, steps, rows)
        return {name: y[0] if steps == 1 else y.reshape(-1, *y.shape[2:]) for name, y in outputs.items()}
