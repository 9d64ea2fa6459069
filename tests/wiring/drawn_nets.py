"""Seeded nets for rows of any size, each with a twin in PyTorch that never pads: it takes one row at a time."""

from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

import minidl as md
from minidl import ops
from tests.layers.cases import NEURONS, F, channel, torch
from tests.layers.sequence_cases import attention, recurrent, sinusoid


@dataclass(frozen=True, kw_only=True)
class Own(md.Layer):
    """A user's layer that takes no care of sizes."""

    def forward(self, scope, x):
        gain = ops.per_channel(scope.parameter("gain", x.shape[1:2], 0.5), x)
        centred = x - ops.mean(x, range(2, x.ndim), keepdims=True)
        return gain * centred + ops.softmax(ops.flip(x, -1), -1) + x[..., -1:] / x.shape[-1]


def own(x, gain):
    centred = x - x.mean(tuple(range(2, x.ndim)), keepdim=True)
    return channel(gain, x) * centred + x.flip(-1).softmax(-1) + x[..., -1:] / x.shape[-1]


def padded_as(pad, x, spans, strides, value=0.0):
    sides = []
    for n, span, stride in zip(x.shape[2:], spans, strides, strict=True):
        total = max(0, (-(-n // stride) - 1) * stride + span - n)
        sides = [*((span - 1, 0) if pad == "causal" else (total // 2, total - total // 2)), *sides]
    return F.pad(x, sides, value=value)


def batch_norm(rows, mean, variance, scale, bias):
    """Over the positions of all rows together."""
    joined = F.batch_norm(torch.cat([x.flatten(2) for x in rows], 2), mean, variance, scale, bias, True, eps=0.01)
    pieces = joined.split([prod(x.shape[2:]) for x in rows], 2)
    return [piece.reshape(x.shape) for piece, x in zip(pieces, rows, strict=True)]


class DrawnNet:
    def __init__(self, rank, seed):
        self.random, self.rank, self.top = np.random.default_rng([rank, seed]), rank, "data"
        self.layers, self._steps = [], []
        self.inputs = self.channels = self.pick(1, 2, 3)
        self.add(md.Channels, lambda x: x, axis=1)
        self.convolution()
        kinds = ["convolution", "pooling", "normalization", "borders"] * 2
        kinds += ["deconvolution", "upsample", "skip", "pieces", "folded", "sequence", "sequence", "own"]
        for _ in range(self.pick(2, 3, 4)):
            getattr(self, self.pick(*kinds))()
        self.head()

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def each_axis(self, low, high):
        return tuple(self.random.integers(low, np.add(high, 1), self.rank).tolist())

    def add(self, kind, twin, /, bottoms=None, **arguments):
        """`twin` takes one row of each bottom, and the parameters by keyword."""
        layer = kind(name=f"layer{len(self.layers)}", bottoms=bottoms or self.top, **arguments)
        self.layers.append(layer)
        self._steps.append((layer, twin, NEURONS.get(arguments.get("neuron"), lambda x: x)))
        self.top = layer.tops[0]

    def scores(self, rows, parameters):
        """In training."""
        blobs = {"data": [torch.tensor(x, dtype=torch.float64)[None] for x in rows]}
        for layer, twin, neuron in self._steps:
            prefix, bottoms = f"{layer.name}/", [blobs[name] for name in (*layer.bottoms, *layer.consults)]
            twin = partial(twin, **{key.removeprefix(prefix): x for key, x in parameters.items() if prefix in key})
            results = twin(*bottoms) if isinstance(layer, md.BatchNorm) else list(map(twin, *bottoms))
            for at, top in enumerate(layer.tops):
                blobs[top] = [neuron(y[at] if isinstance(y, tuple) else y) for y in results]
        return blobs[self.top]

    def filters(self):
        groups = self.pick(1, 1, *(n for n in (2, 3) if self.channels % n == 0))
        self.channels = groups * self.pick(1, 2, 3, 6, 17 // groups)
        return {"n_filter": self.channels, "n_group": groups, "neuron": self.pick(None, "tanh", "gelu", "softplus")}

    def convolution(self):
        kernel, stride, dilation = self.each_axis(1, 4), self.each_axis(1, self.pick(1, 2, 3)), self.each_axis(1, 2)
        pad, filters = self.pick("same", "causal", self.each_axis(0, 2)), self.filters()

        def twin(x, weight, bias):
            named = isinstance(pad, str)
            x = padded_as(pad, x, (np.subtract(kernel, 1) * dilation + 1).tolist(), stride) if named else x
            conv = getattr(F, f"conv{self.rank}d")
            return conv(x, weight, bias, stride, 0 if named else pad, dilation, filters["n_group"])

        self.add(md.Convolution, twin, kernel=kernel, stride=stride, pad=pad, dilation=dilation, **filters)

    def deconvolution(self):
        kernel, stride, filters = self.each_axis(2, 4), self.each_axis(1, 2), self.filters()
        pad = self.pick("same", "causal", self.each_axis(0, 1))

        def twin(x, weight, bias):
            deconv = partial(getattr(F, f"conv_transpose{self.rank}d"), x, weight, bias, groups=filters["n_group"])
            if not isinstance(pad, str):
                return deconv(stride, pad)
            starts = np.subtract(kernel, stride) // 2 * (pad == "same")
            return deconv(stride)[(..., *map(slice, starts, starts + np.multiply(x.shape[2:], stride)))]

        self.add(md.Deconvolution, twin, kernel=kernel, stride=stride, pad=pad, **filters)

    def pooling(self):
        kernel, stride, mode = self.each_axis(1, 4), self.each_axis(1, 3), self.pick("max", "mean")
        pad = self.pick("same", "causal", *[self.each_axis(0, np.floor_divide(kernel, 2))] * 3)
        rounding, pool = self.pick("ceil", "floor"), getattr(F, f"{'max' if mode == 'max' else 'avg'}_pool{self.rank}d")

        def twin(x):
            if isinstance(pad, str):
                return pool(padded_as(pad, x, kernel, stride, -np.inf if mode == "max" else 0), kernel, stride)
            if mode == "max":
                return pool(x, kernel, stride, pad, ceil_mode=rounding == "ceil")
            # PyTorch's mean in three dimensions refuses an input smaller than the kernel.
            sizes = F.max_pool3d(x[(..., *[None] * (3 - self.rank))], *cubic, ceil_mode=rounding == "ceil").shape
            x = F.pad(x, np.repeat(pad[::-1], 2).tolist())
            total, count = (pool(F.pad(each, [0, 4] * self.rank), kernel, stride) for each in (x, torch.ones_like(x)))
            box = tuple(map(slice, sizes[: x.ndim]))
            return total[box] / count[box]

        cubic = [(*each, *[rest] * (3 - self.rank)) for each, rest in ((kernel, 1), (stride, 1), (pad, 0))]
        self.add(md.Pooling, twin, kernel=kernel, stride=stride, pad=pad, mode=mode, rounding=rounding)

    def normalization(self):
        def within(x):
            ones = torch.ones(channels, 1, *[3] * self.rank, dtype=x.dtype) / 3**self.rank
            return x / (1 + getattr(F, f"conv{self.rank}d")(x * x, ones, padding=1, groups=channels)) ** 0.75

        def grouped(groups, x, scale, bias):
            return torch.group_norm(x, groups, scale, bias, 0.01)

        channels = self.channels
        kind, twin, arguments = self.pick(
            *[(md.BatchNorm, batch_norm, {"eps": 0.01})] * 4,
            (md.LayerNorm, partial(grouped, 1), {"eps": 0.01}),
            (md.GroupNorm, partial(grouped, 1), {"eps": 0.01, "n_group": 1}),
            (md.InstanceNorm, partial(grouped, self.channels), {"eps": 0.01}),
            (md.LRN, lambda x: F.local_response_norm(x.flatten(2), 3, alpha=1).reshape(x.shape), {"size": 3}),
            (md.LRN, within, {"size": 3, "mode": "within"}),
        )
        self.add(kind, twin, **arguments)

    def borders(self):
        before, after, size = self.each_axis(0, 2), self.each_axis(0, 2), self.each_axis(1, 3)
        sides = [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair]
        match self.pick("constant", "edge", "reflect", "crop"):
            case "crop":
                size = size[: self.pick(1, self.rank)]
                self.add(md.Crop, lambda x: x[(..., *(slice(1, 1 + n) for n in size))], size=size, offset=1)
            case mode:
                value = {"value": self.pick(0, 0.5)} if mode == "constant" else {}
                twin = partial(F.pad, pad=sides, mode=mode.replace("edge", "replicate"), **value)
                self.add(md.Pad, twin, pad=before, pad_after=after, mode=mode, **value)

    def upsample(self, factor=None):
        factor, mode = factor or self.each_axis(1, 3 if self.rank < 3 else 2), self.pick("nearest", "linear")
        theirs = mode if mode == "nearest" else ["linear", "bilinear", "trilinear"][self.rank - 1]
        self.add(md.Upsample, partial(F.interpolate, scale_factor=factor, mode=theirs), factor=factor, mode=mode)

    def skip(self):
        """Down, up and joined, as in a U-Net."""

        def centre(x, like):
            starts = np.subtract(x.shape[2:], like.shape[2:]) // 2
            return x[(..., *map(slice, starts, starts + like.shape[2:]))]

        trunk, factor = self.top, self.each_axis(1, 3)
        pool = partial(getattr(F, f"max_pool{self.rank}d"), kernel_size=factor, ceil_mode=True)
        self.add(md.Pooling, pool, kernel=factor)
        self.upsample(factor)
        if self.rank > 1 or self.pick(True, False):  # otherwise only some lengths fit
            self.add(md.Crop, centre, like=trunk)
        if self.pick(True, False):
            self.add(md.ElementWise, torch.mul, [self.top, trunk], operation="multiply")
        else:
            self.add(md.Concat, lambda *both: torch.cat(both, 1), [trunk, self.top])
            self.channels *= 2

    def pieces(self):
        """Cut along a spatial axis, and joined the other way round."""
        axis, points = self.pick(*range(2, 2 + self.rank)), self.pick(None, (1,), (-2,), (1, -1))
        tops = [f"piece{len(self.layers)}.{at}" for at in range(len(points or [0]) + 1)]
        self.add(md.Slice, lambda x: x.tensor_split(points or 2, axis), axis=axis, points=points, tops=tops)
        self.add(md.Concat, lambda *each: torch.cat(each, axis), tops[::-1], axis=axis)

    def folded(self):
        """All positions along the last axis."""
        ones, axes = (1,) * (self.rank - 1), (0, 1, *(2 + self.random.permutation(self.rank)).tolist())
        self.add(md.Permute, lambda x: x.permute(axes), axes=axes)
        self.add(md.Reshape, lambda x: x.reshape(*x.shape[:2], *ones, -1), shape=(self.channels, *ones, -1))
        self.add(md.Pad, partial(F.pad, pad=[2] * 2 * self.rank), pad=(2,) * self.rank)

    def sequence(self):
        kind = self.pick("Attention", *["LSTM", "GRU", "Positions"] * (self.rank == 1))
        if kind == "Attention":
            causal = self.pick(True, False)
            self.add(md.Attention, partial(attention, heads=1, causal=causal), n_head=1, causal=causal)
        elif kind == "Positions":
            self.add(md.Positions, sinusoid, kind="sinusoid")
        else:
            self.add(getattr(md, kind), partial(recurrent, getattr(torch.nn, kind)), output_dim=3, bidirectional=True)
            self.channels = 6

    def own(self):
        self.add(Own, own)

    def head(self):
        if (mode := self.pick("mean", "max", None, None)) is None:
            self.add(md.Convolution, getattr(F, f"conv{self.rank}d"), n_filter=3, kernel=(1,) * self.rank)
        else:
            self.add(md.GlobalPooling, lambda x: getattr(x.flatten(2), mode.replace("max", "amax"))(2), mode=mode)
            self.add(md.InnerProduct, F.linear, output_dim=3)
        self.loss = self.pick(md.SoftmaxLoss, md.SoftmaxLoss, md.HuberLoss)(name="loss", bottoms=[self.top, "label"])

    def row(self):
        return self.random.standard_normal((self.inputs, *self.each_axis(1, (40, 16, 9)[self.rank - 1])), np.float32)

    def target(self, scores):
        if isinstance(self.loss, md.SoftmaxLoss):
            return self.random.integers(3, size=scores.shape[1:])
        return self.random.standard_normal(scores.shape, np.float32)

    def twin_loss(self, rows, targets, parameters):
        scores = torch.cat([y.reshape(3, -1).T for y in self.scores(rows, parameters)])
        if isinstance(self.loss, md.SoftmaxLoss):
            return F.cross_entropy(scores, torch.tensor(np.concatenate([np.ravel(y) for y in targets])))
        wanted = torch.tensor(np.concatenate([y.reshape(3, -1).T for y in targets]), dtype=torch.float64)
        return F.huber_loss(scores, wanted, reduction="sum") / len(rows)
