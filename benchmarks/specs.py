"""A plain description of a net, with the data and starting weights that every engine uses."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

RATE, MOMENTUM, DECAY, ADAM_RATE = 0.002, 0.9, 5e-4, 1e-4

Shape = tuple[int, ...]  # of one row, channels first
Sizes = int | Shape  # one for all spatial axes, or one for each


def per_axis(shape: Shape, *sizes: Sizes) -> list[Shape]:
    return [each if isinstance(each, tuple) else (each,) * (len(shape) - 1) for each in sizes]


class Layer:
    neuron: str | None = None  # by minidl's name

    def after(self, shape: Shape) -> Shape:
        return shape

    def weights(self, shape: Shape) -> dict[str, Shape]:
        """Under minidl's names and in its layout."""
        return {}


@dataclass(frozen=True)
class Conv(Layer):
    filters: int
    kernel: Sizes
    stride: int = 1
    pad: Sizes = 0
    groups: int = 1
    bias: bool = True
    neuron: str | None = "relu"

    def after(self, shape):
        axes = zip(shape[1:], *per_axis(shape, self.kernel, self.pad), strict=True)
        return (self.filters, *((n + 2 * pad - kernel) // self.stride + 1 for n, kernel, pad in axes))

    def weights(self, shape):
        return {"weight": (self.filters, shape[0] // self.groups, *per_axis(shape, self.kernel)[0])}


@dataclass(frozen=True)
class Norm(Layer):
    kind: str = "batch"  # or "instance", or "group", or "layer" over the channels
    neuron: str | None = "relu"
    groups: int = 1


@dataclass(frozen=True)
class Pool(Layer):
    """Rounds up, unless it pads. A mean does not count the overhang."""

    kernel: Sizes = 2
    stride: Sizes = 2
    mode: str = "max"
    pad: int = 0

    def after(self, shape):
        axes = zip(shape[1:], *per_axis(shape, self.kernel, self.stride), strict=True)
        rounded = math.floor if self.pad else math.ceil
        return (shape[0], *(rounded((n + 2 * self.pad - kernel) / stride) + 1 for n, kernel, stride in axes))


@dataclass(frozen=True)
class GlobalPool(Layer):
    mode: str = "mean"
    keepdims: bool = False

    def after(self, shape):
        return (shape[0], *[1] * (len(shape) - 1) * self.keepdims)


@dataclass(frozen=True)
class Upsample(Layer):
    """Linear along each axis, by 2."""

    def after(self, shape):
        return (shape[0], *(2 * n for n in shape[1:]))


@dataclass(frozen=True)
class Dense(Layer):
    outputs: int
    neuron: str | None = "relu"

    def after(self, shape):
        return (self.outputs,)

    def weights(self, shape):
        return {"weight": (self.outputs, math.prod(shape))}


@dataclass(frozen=True)
class Join(Layer):
    """Gives its input to each branch. An empty branch leaves it as it is."""

    operation: str  # "add", "multiply" or "concat"
    branches: tuple[tuple[Layer, ...], ...]
    neuron: str | None = None

    def after(self, shape):
        ends = [shape_after(branch, shape) for branch in self.branches]
        return (sum(end[0] for end in ends), *ends[0][1:]) if self.operation == "concat" else ends[0]


@dataclass(frozen=True)
class Recurrent(Layer):
    cell: str  # "LSTM", "GRU" or "RNN"
    width: int
    bidirectional: bool = False
    last: bool = False

    def after(self, shape):
        return (self.width * (1 + self.bidirectional), *([] if self.last else shape[1:]))

    def weights(self, shape):
        gates = {"LSTM": 4, "GRU": 3, "RNN": 1}[self.cell] * self.width
        inputs, directions = {"ih": shape[0], "hh": self.width}, ["", "_reverse"][: 1 + self.bidirectional]
        return {f"weight_{of}{direction}": (gates, size) for direction in directions for of, size in inputs.items()}


@dataclass(frozen=True)
class Embedding(Layer):
    tokens: int
    width: int

    def after(self, shape):
        return (self.width, *shape)

    def weights(self, shape):
        return {"weight": (self.tokens, self.width)}


@dataclass(frozen=True)
class Positions(Layer):
    def weights(self, shape):
        return {"weight": shape[::-1]}


@dataclass(frozen=True)
class Transformer(Layer):
    """One block: norm first, GELU."""

    heads: int
    hidden: int

    def weights(self, shape):
        return {
            "block1/attention/in_weight": (3 * shape[0], shape[0]),
            "block1/attention/out_weight": (shape[0], shape[0]),
            "block1/hidden/weight": (self.hidden, shape[0], 1),
            "block1/output/weight": (shape[0], self.hidden, 1),
        }


def shape_after(layers: tuple[Layer, ...], shape: Shape) -> Shape:
    for layer in layers:
        shape = layer.after(shape)
    return shape


def chain(layers: tuple[Layer, ...], shape: Shape, prefix: str = "l") -> Iterator[tuple[str, Layer, Shape]]:
    """Each layer with its name and the shape before it."""
    for number, layer in enumerate(layers):
        yield f"{prefix}{number}", layer, shape
        shape = layer.after(shape)


def branches(name: str, join: Join, shape: Shape) -> list[list[tuple[str, Layer, Shape]]]:
    return [list(chain(branch, shape, f"{name}_{number}_")) for number, branch in enumerate(join.branches)]


@dataclass(frozen=True)
class Spec:
    """A softmax loss follows the last layer. With `shortest`, lengths are spread evenly from that share to all."""

    row: Shape
    batch: int
    layers: tuple[Layer, ...]
    adam: bool = False
    shortest: float = 1.0

    @property
    def rank(self) -> int:
        return len(self.row) - 1

    @property
    def result(self) -> Shape:
        return shape_after(self.layers, self.row)

    def weights(self) -> dict[str, np.ndarray]:
        """Biases start at 0 and scales at 1 in every engine."""
        random, weights, pending = np.random.default_rng(1), {}, list(chain(self.layers, self.row))
        for name, layer, before in pending:
            if isinstance(layer, Join):
                pending += [each for branch in branches(name, layer, before) for each in branch]
            for part, shape in layer.weights(before).items():
                limit = math.sqrt(3 / math.prod(shape[1:]))
                weights[f"{name}/{part}"] = random.uniform(-limit, limit, shape).astype(np.float32)
        return weights

    def data(self, rows: int | None = None) -> tuple[np.ndarray | list[np.ndarray], np.ndarray]:
        """Noise with a faint pattern for each class. A fifth of the labels are random, so learning never ends."""
        random, (classes, *positions) = np.random.default_rng(2), self.result
        rows = rows or self.batch * max(4, min(8192 // self.batch, 2**24 // (self.batch * math.prod(self.row))))
        labels = random.integers(classes, size=(rows, *positions))
        if isinstance(first := self.layers[0], Embedding):
            data = random.integers(first.tokens, size=(rows, *self.row))
            data[:, 0] = labels
        else:
            patterns = random.standard_normal((classes, *self.row), np.float32)
            pattern = np.float32(labels[:, None]) if positions else patterns[labels]
            data = random.standard_normal((rows, *self.row), np.float32) + np.float32(0.1) * pattern
        labels = np.where(random.random(labels.shape) < 0.2, random.integers(classes, size=labels.shape), labels)
        if self.shortest < 1:
            lengths = random.permutation(np.linspace(self.shortest, 1, rows)) * self.row[-1]
            return [row[..., : math.ceil(length)] for row, length in zip(data, lengths, strict=True)], labels
        return data, labels
