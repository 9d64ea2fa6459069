"""The benchmark's nets."""

import math
from dataclasses import replace

import numpy as np
from specs import (
    Conv,
    Dense,
    Embedding,
    GlobalPool,
    Join,
    Layer,
    Norm,
    Pool,
    Positions,
    Recurrent,
    Spec,
    Transformer,
    Upsample,
)

Layers = tuple[Layer, ...]


def _same(filters: int, kernel: int | tuple[int, ...], stride: int = 1, groups: int = 1) -> Conv:
    """Padded to keep the size, and with neither bias nor neuron."""
    pad = kernel // 2 if isinstance(kernel, int) else tuple(each // 2 for each in kernel)
    return Conv(filters, kernel, stride, pad, groups, bias=False, neuron=None)


def _normed(conv: Conv, neuron: str | None = "relu", kind: str = "batch") -> Layers:
    return replace(conv, bias=False, neuron=None), Norm(kind, neuron)


def _head(classes: int) -> Layers:
    return GlobalPool(), Dense(classes, None)


def _lenet(row: tuple[int, ...], classes: int) -> Spec:
    convolutions = Conv(20, 5, neuron=None), Pool(), Conv(50, 5, neuron=None), Pool()
    return Spec(row, 64, (*convolutions, Dense(500), Dense(classes, None)))


def _vgg_block(filters: int) -> Layers:
    return Conv(filters, 3, pad=1), Conv(filters, 3, pad=1), Pool()


def _residual(filters: int, stride: int = 1) -> Join:
    body = *_normed(_same(filters, 3, stride)), *_normed(_same(filters, 3), None)
    return Join("add", (body, _normed(_same(filters, 1, stride), None) if stride > 1 else ()), "relu")


def _resnet_stage(filters: int, stride: int) -> Layers:
    return *_normed(_same(filters, 3, stride)), _residual(filters)


def _inception_block(first: bool) -> Join:
    def module(bottleneck: bool) -> Layers:
        convolutions = Join("concat", tuple((_same(32, kernel),) for kernel in (39, 19, 9)))
        pooled = Pool(3, 1, pad=1), _same(32, 1)
        return Join("concat", ((*[_same(32, 1)] * bottleneck, convolutions), pooled)), Norm()

    return Join("add", ((*module(not first), *module(True), *module(True)), _normed(_same(128, 1), None)), "relu")


def _eegnet() -> Layers:
    spatial = *_normed(Conv(16, (22, 1), groups=8), "elu"), Pool((1, 4), (1, 4), "mean")
    separable = _same(16, (1, 15), groups=16), *_normed(_same(16, 1), "elu"), Pool((1, 8), (1, 8), "mean")
    return *_normed(_same(8, (1, 63)), None), *spatial, *separable, Dense(4, None)


def _mobile() -> Layers:
    layers, channels = _normed(_same(16, 3, 2), "silu"), 16
    for filters, kernel in (24, 3), (40, 5), (80, 3):
        for stride in 2, 1:
            wide = 4 * channels
            excitation = GlobalPool(keepdims=True), Conv(channels, 1, neuron="silu"), Conv(wide, 1, neuron="sigmoid")
            body = *_normed(_same(wide, 1), "silu"), *_normed(_same(wide, kernel, stride, wide), "silu")
            body += Join("multiply", ((), excitation)), *_normed(_same(filters, 1), None)
            layers, channels = layers + (body if stride > 1 else (Join("add", (body, ())),)), filters
    return *layers, *_head(10)


def _resnet18() -> Layers:
    stages = (_residual(filters, stride) for filters in (128, 256, 512) for stride in (2, 1))
    return *_normed(_same(64, 7, 2)), Pool(3, 2, pad=1), _residual(64), _residual(64), *stages, *_head(10)


def _unet(filters: int, *deeper: int) -> Layers:
    pair = _normed(_same(filters, 3), "leaky_relu", "instance") * 2
    return (*pair, Join("concat", ((), (Pool(), *_unet(*deeper), Upsample()))), *pair) if deeper else pair


def _encoder(width: int, heads: int, hidden: int, depth: int) -> Layers:
    return Conv(width, 1, neuron=None), Positions(), *[Transformer(heads, hidden)] * depth, Norm("layer", None)


NETS = {
    "lenet": _lenet((1, 28, 28), 10),
    "signal": _lenet((1, 360), 2),
    "vgg": Spec((3, 32, 32), 64, (*_vgg_block(32), *_vgg_block(64), Dense(256), Dense(10, None))),
    "volume": Spec(
        (1, 32, 36, 11), 16, (Conv(16, 5, pad=2), Pool(), Conv(32, 3, pad=1), Pool(), Dense(64), Dense(2, None))
    ),
    "mlp": Spec((784,), 128, (Dense(512), Dense(512), Dense(10, None))),
    "fcn": Spec((1, 500), 16, (*_normed(_same(128, 9)), *_normed(_same(256, 5)), *_normed(_same(128, 3)), *_head(2))),
    "resnet": Spec((3, 32, 32), 64, (*_resnet_stage(16, 1), *_resnet_stage(32, 2), *_resnet_stage(64, 2), *_head(10))),
}
SEQUENCES = {
    "lstm": Spec((9, 128), 64, (Recurrent("LSTM", 128), Recurrent("LSTM", 128, last=True), Dense(6, None))),
    "gru": Spec((12, 250), 32, (Recurrent("GRU", 64, bidirectional=True), *_head(5))),
    "transformer": Spec((9, 128), 32, (*_encoder(64, 4, 128, 3), *_head(6))),
    "text": Spec((200,), 64, (Embedding(20_000, 64), Conv(128, 5), GlobalPool("max"), Dense(2, None))),
}
SECOND_SUITE = SEQUENCES | {
    "inception": Spec((1, 256), 32, (_inception_block(True), _inception_block(False), *_head(5))),
    "eegnet": Spec((1, 22, 512), 32, _eegnet()),
    "mobile": Spec((3, 64, 64), 32, _mobile()),
    "resnet18": Spec((3, 96, 96), 16, _resnet18()),
    "unet": Spec((1, 96, 96), 4, (*_unet(16, 32, 64), Conv(3, 1, neuron=None))),
}


def _picker(seed: int):
    random = np.random.default_rng(seed)
    return random, lambda *choices: choices[random.integers(len(choices))]


def drawn(seed: int) -> Spec:
    """A convolutional net that nothing was tuned to."""
    random, pick = _picker(seed)
    rank = pick(1, 2, 3)
    size = random.integers(*[(100, 1200), (20, 56), (10, 24)][rank - 1], rank).tolist()
    spec = Spec((pick(1, 2, 3, 5, 12), *size), pick(1, 3, 8, 20, 32, 50, 128, 256), (), adam=pick(False, True))
    norm = pick(False, True) and spec.batch > 1
    for depth in range(pick(2, 3, 4)):
        channels, *size = spec.result
        kernel = min(pick(*[(3, 4, 5, 7, 9), (1, 3, 3, 5), (3,)][rank - 1]), *size)
        conv = Conv(int(random.integers(6, 24 * (depth + 1))), kernel, pick(1, 1, 1, 2), pick(0, kernel // 2))
        separable = depth and pick(0, 0, 1)
        for each in [replace(conv, filters=channels, groups=channels), Conv(conv.filters, 1)] if separable else [conv]:
            spec = replace(spec, layers=spec.layers + (_normed(each) if norm else (each,)))
        if min(spec.result[1:]) >= 5 and pick(0, 1, 1):
            spec = replace(spec, layers=(*spec.layers, Pool(pick(2, 3), 2, pick("max", "max", "mean"))))
    head = Dense(int(random.integers(20, 200))) if math.prod(spec.result) < 20_000 and pick(0, 1) else GlobalPool()
    return replace(spec, layers=(*spec.layers, head, Dense(pick(2, 7, 10), None)))


def drawn_blocks(seed: int) -> Spec:
    """A net of today's blocks that nothing was tuned to."""
    random, pick = _picker(seed)
    rank = pick(1, 1, 2, 2, 3)
    size = random.integers(*[(100, 600), (20, 56), (10, 24)][rank - 1], rank).tolist()
    spec = Spec((pick(1, 3, 12), *size), pick(4, 8, 20, 32, 64), (), adam=pick(False, True))
    norm, neuron = pick("batch", "batch", "group"), pick("relu", "relu", "silu", "leaky_relu")

    def unit(conv: Conv) -> Layers:
        return conv, Norm(norm, neuron, 4 if norm == "group" else 1)

    for depth in range(pick(2, 3)):
        groups = pick(2, 4, 8, 16)
        width, kernel = (
            groups * 2 * int(random.integers(1, 2 + (24 + 16 * depth) // groups)),
            pick(3, 3, 5 - rank // 3 * 2),
        )
        excitation = GlobalPool(keepdims=True), Conv(width // 4, 1), Conv(width, 1, neuron="sigmoid")
        blocks = [
            (Join("add", (unit(_same(width, kernel, groups=groups)) + unit(_same(width, 1)), ())),),
            (*unit(_same(width, kernel, groups=width)), Join("multiply", ((), excitation))),
            tuple(Join("concat", ((), unit(_same(growth, kernel)))) for growth in [4 * pick(3, 4, 8)] * 2),
        ]
        if rank == 1 and depth:
            blocks += [(Transformer(pick(1, 2, 4), 2 * width),), (Recurrent(pick("LSTM", "GRU"), width),)]
        stem = unit(_same(width, kernel, 1 + (depth > 0)))
        spec = replace(spec, layers=(*spec.layers, *stem, *pick(*blocks)))
    return replace(spec, layers=(*spec.layers, *_head(pick(2, 7, 10))))


def drawn_sequence(seed: int) -> Spec:
    """A recurrent net or a transformer that nothing was tuned to. Long rows get small batches, to keep a step short."""
    random, pick = _picker(seed)
    kind, depth, length = pick("LSTM", "GRU", "RNN", "attention"), pick(1, 2, 3), round(10 * 200 ** random.random())
    batch = pick(*(size for size in (1, 3, 8, 20, 32, 50, 128) if size * length <= 10_000))
    if kind == "attention":
        heads = pick(1, 2, 3, 5)
        layers = (
            *_encoder(heads * int(random.integers(7, 30)), heads, int(random.integers(20, 200)), depth),
            GlobalPool(),
        )
    else:
        both_ways = pick(False, True)
        layers = tuple(Recurrent(kind, int(random.integers(4, 80)) * 2 + 1, both_ways) for _ in range(depth))
        layers = (*layers[:-1], replace(layers[-1], last=True)) if pick(0, 1) else (*layers, GlobalPool())
    return Spec((pick(1, 3, 9, 12, 40), length), batch, (*layers, Dense(pick(2, 7, 10), None)), adam=pick(False, True))


_FAMILIES = {
    "drawn": drawn,
    "blocks": drawn_blocks,
    "sequence": drawn_sequence,
    "volumes": lambda side: Spec((1, side, side, side), 2, (*_unet(16, 32, 64), Conv(3, 1, neuron=None))),
    "deep": lambda n: Spec((3, 16, 16), 32, (*_normed(_same(32, 3)), *[_residual(32)] * (n // 2 - 1), *_head(10))),
    "long": lambda length: replace(NETS["fcn"], row=(1, length)),
    "image": lambda side: Spec((3, side, side), 4, (*_vgg_block(16), *_vgg_block(32), *_head(10))),
    "table": lambda width: Spec((50,), 200, (Dense(width), Dense(width), Dense(5, None)), adam=True),
    "tiny": lambda _: Spec((8,), 16, (Dense(16), Dense(2, None))),
}


def named(name: str) -> Spec:
    """A net of either suite, or of a family by its number: `drawn12`, `sequence3`, `deep50`.

    A length and a batch size may follow, as in `lstm:2000@8`. A last `~` spreads the lengths from 10% to 100%.
    """
    shortest = 0.1 if name.endswith("~") else 1.0
    name, _, batch = name.removesuffix("~").partition("@")
    name, _, length = name.partition(":")
    family = name.rstrip("0123456789")
    spec = (NETS | SECOND_SUITE).get(name) or _FAMILIES[family](int(name.removeprefix(family) or 0))
    row = (*spec.row[:-1], int(length or spec.row[-1]))
    return replace(spec, row=row, batch=int(batch or spec.batch), shortest=shortest)
