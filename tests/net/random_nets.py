"""Random nets, each with its twin in PyTorch."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
from hypothesis import strategies as st

import minidl as md
from tests.layers.cases import NEURONS, F, channel, torch

ROWS = 5


@dataclass
class Builder:
    """Each method adds layers to the chain, and the same to the twin."""

    draw: object = field(repr=False)
    shape: tuple
    layers: list = field(default_factory=list)
    steps: list = field(default_factory=list, repr=False)

    def __post_init__(self):
        self.rank, self.top = len(self.shape) - 1, "data"
        self.channels, *self.size = self.shape

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def each_axis(self, low, highs):
        return tuple(self.pick(*range(int(high), low - 1, -1)) for high in np.broadcast_to(highs, self.rank))

    def add(self, kind, twin, bottoms=None, **arguments):
        """`twin` takes the bottoms, and then by keyword the parameters and, in batch norm, `training`."""
        name, bottoms = f"layer{len(self.layers)}", bottoms or [self.top]
        self.layers.append(kind(name=name, bottoms=bottoms, **arguments))
        self.steps.append((name, bottoms, twin, arguments.get("neuron"), kind is md.BatchNorm))
        self.top = name

    def twin(self, x, parameters, training):
        """All the blobs, by name."""
        blobs = {"data": x}
        for name, bottoms, twin, neuron, has_phases in self.steps:
            own = {key.split("/")[1]: value for key, value in parameters.items() if key.startswith(f"{name}/")}
            slope = [own.pop("slope")] if neuron == "prelu" else []
            y = twin(*(blobs[bottom] for bottom in bottoms), **own, **({"training": training} if has_phases else {}))
            blobs[name] = NEURONS[neuron](y, *slope) if neuron else y.clone()
        return blobs

    def neuron(self):
        return self.pick("relu", None, None, *(name for name in NEURONS if name != "exp"))

    def filters(self):
        groups = self.pick(1, 1, *(n for n in range(2, self.channels + 1) if self.channels % n == 0))
        self.channels = groups * self.pick(*(n for n in (3, 1, 2, 5, 17) if n == 1 or n * groups <= 34))
        return {"n_filter": self.channels, "n_group": groups, "bias": self.pick(True, False), "neuron": self.neuron()}

    def convolution(self):
        pad, stride, dilation = self.each_axis(0, 2), self.each_axis(1, 2), self.each_axis(1, 2)
        room = np.add(self.size, np.multiply(pad, 2)) - 1
        kernel = self.each_axis(1, np.minimum(room // dilation + 1, 4))
        self.size = (room - np.subtract(kernel, 1) * dilation) // stride + 1
        filters, conv = self.filters(), getattr(F, f"conv{self.rank}d")
        twin = partial(conv, stride=stride, padding=pad, dilation=dilation, groups=filters["n_group"])
        self.add(md.Convolution, twin, kernel=kernel, stride=stride, pad=pad, dilation=dilation, **filters)

    def deconvolution(self):
        kernel, stride = self.each_axis(1, 3), self.each_axis(1, np.where(np.less(self.size, 8), 2, 1))
        pad = self.each_axis(0, np.subtract(kernel, 1) // 2)
        self.size = np.subtract(self.size, 1) * stride + kernel - np.multiply(pad, 2)
        filters = self.filters()
        twin = partial(getattr(F, f"conv_transpose{self.rank}d"), stride=stride, padding=pad, groups=filters["n_group"])
        self.add(md.Deconvolution, twin, kernel=kernel, stride=stride, pad=pad, **filters)

    def pooling(self):
        kernel, stride = self.each_axis(1, np.minimum(self.size, 3)), self.each_axis(1, 3)
        pad, mode = self.each_axis(0, np.floor_divide(kernel, 2)), self.pick("max", "mean")
        rounding, pool = self.pick("ceil", "floor"), getattr(F, f"{'max' if mode == 'max' else 'avg'}_pool{self.rank}d")
        twin = partial(pool, kernel_size=kernel, stride=stride, padding=pad, ceil_mode=rounding == "ceil")
        self.size = twin(torch.zeros(1, 1, *self.size)).shape[2:]
        self.add(md.Pooling, twin, kernel=kernel, stride=stride, pad=pad, mode=mode, rounding=rounding)

    def normalization(self):
        def batch_norm(x, mean, variance, scale, bias, training):
            return F.batch_norm(x, mean, variance, scale, bias, training, eps=0.01)

        kind, twin, arguments = self.pick(
            (md.BatchNorm, batch_norm, {"eps": 0.01, "neuron": "relu"}),
            (md.BatchNorm, batch_norm, {"eps": 0.01}),
            (md.LayerNorm, lambda x, scale, bias: F.group_norm(x, 1, scale, bias, 0.01), {"eps": 0.01}),
            (md.LRN, lambda x: F.local_response_norm(x.flatten(2), 3, alpha=1).reshape(x.shape), {"size": 3}),
            (md.Scale, lambda x, scale, bias: x * channel(scale, x) + channel(bias, x), {}),
        )
        self.add(kind, twin, **arguments)

    def branches(self):
        trunk, same = self.top, {"kernel": (3,) * self.rank, "pad": "same", "neuron": self.neuron()}
        self.add(md.Convolution, partial(getattr(F, f"conv{self.rank}d"), padding=1), n_filter=self.channels, **same)
        operation, twin = self.pick(("add", torch.add), ("multiply", torch.mul), ("subtract", torch.sub), (None, None))
        if operation:
            self.add(md.ElementWise, twin, [trunk, self.top], operation=operation, neuron=self.neuron())
        else:
            self.add(md.Concat, lambda *both: torch.cat(both, 1), [trunk, self.top])
            self.channels *= 2

    def resizing(self):
        kind = self.pick(md.Pad, md.Crop, md.Upsample)
        if kind is md.Pad:
            pad = self.each_axis(0, 2)
            self.add(kind, partial(F.pad, pad=np.repeat(pad[::-1], 2).tolist(), value=0.5), pad=pad, value=0.5)
            self.size = np.add(self.size, np.multiply(pad, 2))
        elif kind is md.Crop:
            self.size = size = self.each_axis(1, self.size)
            self.add(kind, lambda x: x[(..., *map(slice, size))], size=size, offset=0)
        else:
            factor = self.each_axis(1, np.where(np.less(self.size, 8), 2, 1))
            self.add(kind, partial(F.interpolate, scale_factor=factor), factor=factor)
            self.size = np.multiply(self.size, factor)

    def function(self):
        self.pick(
            partial(self.add, md.Softmax, lambda x: x.softmax(1)),
            partial(self.add, md.Power, lambda x: (0.5 * x + 0.2) ** 2, power=2, scale=0.5, shift=0.2),
            partial(self.add, md.Rescale, lambda x: x * 0.5 - 0.25, scale=0.5, shift=-0.25),
            partial(self.add, md.Activation, lambda x: x, neuron=self.neuron()),
        )()

    def inner_product(self, outputs, neuron=None):
        self.add(md.InnerProduct, lambda x, **p: F.linear(x.flatten(1), **p), output_dim=outputs, neuron=neuron)
        self.channels, self.size = outputs, ()

    def head(self):
        kind = self.pick("flat", "hidden", "global", "positions")
        if kind == "positions":
            self.add(md.Convolution, getattr(F, f"conv{self.rank}d"), n_filter=3, kernel=(1,) * self.rank)
            return
        if kind == "global":
            self.add(md.GlobalPooling, lambda x: x.flatten(2).mean(2))
        if kind == "hidden":
            self.inner_product(self.pick(1, 7, 33), self.neuron())
        self.inner_product(3)


@dataclass
class RandomNet:
    builder: Builder
    loss: md.Loss
    seed: int

    def data(self, zeros=False):
        """With `zeros`, each row is 0 over a span of its last axis, as the margins of images and signals are."""
        random, size = np.random.default_rng(self.seed), tuple(self.builder.size)
        x = random.standard_normal((ROWS, *self.builder.shape), np.float32)
        for row in x if zeros else ():
            start = random.integers(x.shape[-1] // 2)
            row[..., start : start + 1 + x.shape[-1] // 2] = 0
        if isinstance(self.loss, md.SoftmaxLoss):
            return x, random.integers(3, size=(ROWS, *size))
        return x, random.standard_normal((ROWS, 3, *size), np.float32)

    def twin(self, x, y, parameters, training):
        """The prediction, the loss and all the blobs."""
        blobs = self.builder.twin(torch.tensor(x, dtype=torch.float64, requires_grad=True), parameters, training)
        scores, y = blobs[self.builder.top], torch.tensor(y)
        if isinstance(self.loss, md.SoftmaxLoss):
            return scores.softmax(1), F.cross_entropy(scores, y), blobs
        return scores, F.huber_loss(scores, y.double(), reduction="sum") / len(x), blobs


@st.composite
def random_nets(draw, rank):
    sizes = [draw(st.integers(3, (40, 14, 7)[rank - 1])) for _ in range(rank)]
    builder = Builder(draw, (draw(st.integers(1, 4)), *sizes))
    builder.add(md.Channels, lambda x: x, axis=1)
    builder.convolution()
    blocks = ["pooling", "convolution"] * 2 + ["deconvolution", "normalization", "branches", "resizing", "function"]
    for block in draw(st.lists(st.sampled_from(blocks), min_size=2, max_size=5)):
        getattr(builder, block)()
    builder.head()
    loss = builder.pick(md.SoftmaxLoss, md.HuberLoss)(name="loss", bottoms=[builder.top, "label"])
    return RandomNet(builder, loss, draw(st.integers(0, 1000)))
