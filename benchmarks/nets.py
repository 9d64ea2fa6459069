"""The benchmark's nets as plain descriptions, with the data and starting weights that every engine uses."""

import math
from dataclasses import dataclass, replace

import numpy as np

RATE, MOMENTUM, DECAY, ADAM_RATE = 0.002, 0.9, 5e-4, 1e-4


@dataclass(frozen=True)
class Conv:
    """With `norm`, batch norm takes the place of the bias. `skip` adds the input of the layer before, ahead of ReLU."""

    filters: int
    kernel: int
    stride: int = 1
    pad: int = 0
    groups: int = 1
    norm: bool = False
    relu: bool = True
    skip: bool = False


@dataclass(frozen=True)
class Pool:
    """Rounds up. A mean does not count the overhang."""

    kernel: int = 2
    stride: int = 2
    mode: str = "max"


@dataclass(frozen=True)
class GlobalMean:
    pass


@dataclass(frozen=True)
class Dense:
    outputs: int
    relu: bool = True


@dataclass(frozen=True)
class Spec:
    """Layer number i is named `l<i>`, and its batch norm `n<i>`. A softmax loss follows the last."""

    row: tuple[int, ...]
    batch: int
    layers: tuple[Conv | Pool | GlobalMean | Dense, ...]
    adam: bool = False

    @property
    def rank(self) -> int:
        return len(self.row) - 1

    def shapes(self) -> list[tuple[int, ...]]:
        """Of one row, before each layer and after the last."""
        shapes = [self.row]
        for layer in self.layers:
            channels, *size = shapes[-1]
            match layer:
                case Conv(filters, kernel, stride, pad):
                    shapes.append((filters, *((n + 2 * pad - kernel) // stride + 1 for n in size)))
                case Pool(kernel, stride):
                    shapes.append((channels, *(math.ceil((n - kernel) / stride) + 1 for n in size)))
                case GlobalMean():
                    shapes.append((channels,))
                case Dense(outputs):
                    shapes.append((outputs,))
        return shapes

    def weights(self) -> dict[str, np.ndarray]:
        """Under minidl's names and in its layout. Biases start at 0 and scales at 1 in every engine."""
        random, weights = np.random.default_rng(1), {}
        for number, (layer, before) in enumerate(zip(self.layers, self.shapes(), strict=False)):
            if isinstance(layer, Conv):
                shape = (layer.filters, before[0] // layer.groups, *[layer.kernel] * self.rank)
            elif isinstance(layer, Dense):
                shape = (layer.outputs, math.prod(before))
            else:
                continue
            limit = math.sqrt(3 / math.prod(shape[1:]))
            weights[f"l{number}/weight"] = random.uniform(-limit, limit, shape).astype(np.float32)
        return weights

    def data(self, rows: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Noise with a faint pattern for each class. A fifth of the labels are random, so learning never ends."""
        random, (classes,) = np.random.default_rng(2), self.shapes()[-1]
        rows = rows or self.batch * max(4, min(8192 // self.batch, 2**24 // (self.batch * math.prod(self.row))))
        labels = random.integers(classes, size=rows)
        patterns = random.standard_normal((classes, *self.row), np.float32)
        data = random.standard_normal((rows, *self.row), np.float32) + np.float32(0.1) * patterns[labels]
        return data, np.where(random.random(rows) < 0.2, random.integers(classes, size=rows), labels)


def _lenet(row: tuple[int, ...], classes: int) -> Spec:
    convolutions = Conv(20, 5, relu=False), Pool(), Conv(50, 5, relu=False), Pool()
    return Spec(row, 64, (*convolutions, Dense(500), Dense(classes, relu=False)))


def _vgg_block(filters: int) -> tuple[Conv, Conv, Pool]:
    return Conv(filters, 3, pad=1), Conv(filters, 3, pad=1), Pool()


def residual_block(filters: int) -> tuple[Conv, Conv]:
    conv = Conv(filters, 3, pad=1, norm=True)
    return conv, replace(conv, skip=True)


def _resnet_stage(filters: int, stride: int) -> tuple[Conv, ...]:
    return Conv(filters, 3, stride, pad=1, norm=True), *residual_block(filters)


NETS = {
    "lenet": _lenet((1, 28, 28), 10),
    "signal": _lenet((1, 360), 2),
    "vgg": Spec((3, 32, 32), 64, (*_vgg_block(32), *_vgg_block(64), Dense(256), Dense(10, relu=False))),
    "volume": Spec(
        (1, 32, 36, 11), 16, (Conv(16, 5, pad=2), Pool(), Conv(32, 3, pad=1), Pool(), Dense(64), Dense(2, relu=False))
    ),
    "mlp": Spec((784,), 128, (Dense(512), Dense(512), Dense(10, relu=False))),
    "fcn": Spec(
        (1, 500),
        16,
        (
            *(Conv(filters, taps, pad=taps // 2, norm=True) for filters, taps in [(128, 9), (256, 5), (128, 3)]),
            GlobalMean(),
            Dense(2, relu=False),
        ),
    ),
    "resnet": Spec(
        (3, 32, 32),
        64,
        (*_resnet_stage(16, 1), *_resnet_stage(32, 2), *_resnet_stage(64, 2), GlobalMean(), Dense(10, relu=False)),
    ),
}


def drawn(seed: int) -> Spec:
    """A net that nothing was tuned to."""
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    rank = pick(1, 2, 3)
    size = random.integers(*[(100, 1200), (20, 56), (10, 24)][rank - 1], rank).tolist()
    spec = Spec((pick(1, 2, 3, 5, 12), *size), pick(1, 3, 8, 20, 32, 50, 128, 256), (), adam=pick(False, True))
    norm = pick(False, True) and spec.batch > 1
    for depth in range(pick(2, 3, 4)):
        channels, *size = spec.shapes()[-1]
        kernel = min(pick(*[(3, 4, 5, 7, 9), (1, 3, 3, 5), (3,)][rank - 1]), *size)
        conv = Conv(
            int(random.integers(6, 24 * (depth + 1))), kernel, pick(1, 1, 1, 2), pick(0, kernel // 2), norm=norm
        )
        layers = [conv]
        if depth and pick(0, 0, 1):
            layers = [replace(conv, filters=channels, groups=channels), Conv(conv.filters, 1, norm=norm)]
        spec = replace(spec, layers=(*spec.layers, *layers))
        if min(spec.shapes()[-1][1:]) >= 5 and pick(0, 1, 1):
            spec = replace(spec, layers=(*spec.layers, Pool(pick(2, 3), 2, pick("max", "max", "mean"))))
    small = math.prod(spec.shapes()[-1]) < 20_000
    head = Dense(int(random.integers(20, 200))) if small and pick(0, 1) else GlobalMean()
    return replace(spec, layers=(*spec.layers, head, Dense(pick(2, 7, 10), relu=False)))


def _deep(layers: int) -> Spec:
    blocks = residual_block(32) * (layers // 2 - 1)
    return Spec((3, 16, 16), 32, (Conv(32, 3, pad=1, norm=True), *blocks, GlobalMean(), Dense(10, relu=False)))


_FAMILIES = {
    "drawn": drawn,
    "deep": _deep,
    "long": lambda length: replace(NETS["fcn"], row=(1, length)),
    "image": lambda side: Spec(
        (3, side, side), 4, (*_vgg_block(16), *_vgg_block(32), GlobalMean(), Dense(10, relu=False))
    ),
    "tiny": lambda _: Spec((8,), 16, (Dense(16), Dense(2, relu=False))),
}


def named(name: str) -> Spec:
    """One of NETS, or of a family by its number (`drawn12`, `deep50`); perhaps with a batch size: `lenet@512`."""
    name, _, batch = name.partition("@")
    family = name.rstrip("0123456789")
    spec = NETS.get(name) or _FAMILIES[family](int(name.removeprefix(family) or 0))
    return replace(spec, batch=int(batch)) if batch else spec
