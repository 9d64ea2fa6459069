"""Each layer with its twin in PyTorch, or its formula. A twin takes the bottoms, then the parameters by keyword."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pytest

import minidl as md

torch = pytest.importorskip("torch")
torch.set_num_threads(1)  # on arrays this small its threads only wait for each other
F = torch.nn.functional
random = np.random.default_rng(0)


@dataclass
class Case:
    layer: md.Layer
    inputs: tuple
    twin: Any
    training: bool = True


CASES = {}


def case(kind, inputs, twin, /, training=True, **arguments):
    shown = ",".join(f"{key}={value}" for key, value in arguments.items() if np.size(value) < 5)
    inputs = inputs if isinstance(inputs, list) else [inputs]
    shapes = "+".join("x".join(map(str, getattr(x, "shape", x))) for x in inputs)
    name = f"{kind.__name__}({shown})-{shapes}{'' if training else '-test'}".replace(" ", "")
    assert name not in CASES
    CASES[name] = Case(kind(name="layer", **arguments), tuple(inputs), twin, training)


def labels(count, *shape):
    return random.integers(count, size=shape)


def positive(*shape):
    return random.uniform(0.5, 2, shape)


def probabilities(*shape):
    values = random.uniform(0.1, 1, shape)
    return values / values.sum(1, keepdims=True)


def channel(values, like):
    return values.reshape(-1, *[1] * (like.ndim - 2))


def convolution_cases(rank, x):
    conv, deconv = getattr(F, f"conv{rank}d"), getattr(F, f"conv_transpose{rank}d")
    kernel, stride, pad, dilation = (3, 2, 3)[:rank], (2, 1, 3)[:rank], (1, 0, 2)[:rank], (2, 3, 1)[:rank]
    every = {"kernel": kernel, "stride": stride, "pad": pad, "dilation": dilation, "n_group": 2}
    case(md.Convolution, x, lambda x, **p: conv(x, **p).relu(), n_filter=5, kernel=kernel, neuron="relu")
    case(md.Convolution, x, partial(conv, stride=stride, padding=pad, dilation=dilation, groups=2), n_filter=6, **every)
    case(md.Convolution, x, partial(conv, groups=4), n_filter=4, kernel=kernel, n_group=4, bias=False)
    case(md.Convolution, x, partial(conv, padding="same"), n_filter=3, kernel=(4, 3, 2)[:rank], pad="same")
    case(
        md.Convolution,
        x,
        lambda x, **p: conv(F.pad(x, [4, 0] * rank), stride=stride, dilation=2, **p),
        n_filter=3,
        kernel=(3,) * rank,
        stride=stride,
        dilation=2,
        pad="causal",
    )
    twin = partial(deconv, stride=stride, padding=pad, dilation=dilation, groups=2)
    case(md.Deconvolution, x, twin, n_filter=6, **every)
    case(
        md.Deconvolution, x, partial(deconv, stride=2, padding=1), n_filter=3, kernel=(4,) * rank, stride=2, pad="same"
    )


def pooling_cases(rank, x):
    kernel, pad, space = (3, 2, 3)[:rank], (1, 0, 1)[:rank], tuple(range(2, 2 + rank))
    for mode, name in (("max", "max"), ("mean", "avg")):
        pool = partial(getattr(F, f"{name}_pool{rank}d"), kernel_size=kernel)
        case(md.Pooling, x, partial(pool, ceil_mode=True), kernel=kernel, mode=mode)
        twin = partial(pool, stride=2, padding=pad, ceil_mode=True)
        case(md.Pooling, x, twin, kernel=kernel, stride=2, pad=pad, mode=mode)
    case(md.Pooling, x, partial(pool, stride=2), kernel=kernel, stride=2, mode="mean", rounding="floor")
    case(
        md.Pooling,
        x,
        partial(pool, stride=1, kernel_size=3, padding=1),
        kernel=(3,) * rank,
        stride=1,
        pad="same",
        mode="mean",
    )
    case(md.GlobalPooling, x, lambda x: x.mean(space))
    case(md.GlobalPooling, x, lambda x: x.amax(space), mode="max")
    case(md.ChannelPooling, x, lambda x: torch.stack([x[:, :3].amax(1), x[:, 2:].amax(1)], 1), kernel=3, stride=2)
    factor, linear = (2, 3, 1)[:rank], ["linear", "bilinear", "trilinear"][rank - 1]
    case(md.Upsample, x, partial(F.interpolate, scale_factor=factor), factor=factor)
    case(md.Upsample, x, partial(F.interpolate, scale_factor=factor, mode=linear), factor=factor, mode="linear")


def border_cases(rank, x):
    before, after, size = (2, 0, 1)[:rank], (1, 3, 0)[:rank], (4, 3, 2)[:rank]
    sides = [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair]
    for mode, theirs in (("edge", "replicate"), ("reflect", "reflect")):
        case(md.Pad, x, partial(F.pad, pad=sides, mode=theirs), pad=before, pad_after=after, mode=mode)
    case(md.Pad, x, partial(F.pad, pad=sides, value=1.5), pad=before, pad_after=after, value=1.5)
    widest = tuple(n - 1 for n in x[2:])
    twin = partial(F.pad, pad=[n for n in widest[::-1] for _ in range(2)], mode="reflect")
    case(md.Pad, x, twin, pad=widest, mode="reflect")
    centre = (..., *(slice((n - k) // 2, (n - k) // 2 + k) for n, k in zip(x[2:], size, strict=True)))
    case(md.Crop, x, lambda x: x[centre], training=False, size=size, mirror=True)
    case(md.Crop, [x, (3, 1, *size)], lambda x, other: x[centre], like="other", bottoms="x")
    case(md.Crop, x, lambda x: x[(..., *(slice(1, 1 + k) for k in size))], size=size, offset=1)


def batch_norm(x, mean, variance, scale=None, bias=None, training=True):
    return F.batch_norm(x, mean, variance, scale, bias, training, momentum=0.2, eps=1e-3)


def normalization_cases(x):
    norm = {"momentum": 0.8, "eps": 1e-3}
    case(md.BatchNorm, x, lambda x, **p: batch_norm(x, **p).relu(), neuron="relu", **norm)
    case(md.BatchNorm, x, batch_norm, affine=False, **norm)
    case(md.BatchNorm, x, partial(batch_norm, training=False), training=False, **norm)
    case(md.LayerNorm, x, lambda x, scale, bias: F.group_norm(x, 1, scale, bias))
    case(md.Scale, x, lambda x, scale, bias: x * channel(scale, x) + channel(bias, x))
    case(md.InnerProduct, x, lambda x, **p: F.linear(x.flatten(1), **p), output_dim=5)
    case(md.Standardize, x, lambda x, mean, deviation: (x - channel(mean, x)) / channel(deviation, x))


for rank, shape in enumerate([(3, 4, 12), (3, 4, 8, 7), (3, 4, 6, 5, 7)], start=1):
    convolution_cases(rank, shape)
    pooling_cases(rank, shape)
    border_cases(rank, shape)
    normalization_cases(shape)
    case(
        md.LRN,
        shape,
        partial(F.local_response_norm, size=3, alpha=0.7, beta=0.6, k=2),
        size=3,
        alpha=0.7,
        beta=0.6,
        k=2,
    )
    mean_pool = partial(getattr(F, f"avg_pool{rank}d"), kernel_size=3, stride=1, padding=1)
    case(md.LRN, shape, lambda x, pool=mean_pool: x / (1 + pool(x * x)) ** 0.75, size=3, mode="within")

TABLE, IMAGE = (5, 4), (3, 4, 2, 5)
normalization_cases(TABLE)
case(md.BatchNorm, IMAGE, partial(batch_norm, training=False), use_global_stats=True, eps=1e-3)
case(
    md.LayerNorm,
    IMAGE,
    lambda x, scale, bias: F.layer_norm(x.movedim(1, -1), [4], scale, bias).movedim(-1, 1),
    over="channels",
)
case(
    md.Rescale, IMAGE, lambda x: x * torch.arange(4).reshape(4, 1, 1) - 2, scale=np.arange(4).reshape(4, 1, 1), shift=-2
)
case(md.Channels, IMAGE, lambda x: x.movedim(-1, 1), axis=-1)
case(md.Channels, IMAGE, lambda x: x[:, None], axis=None)
case(md.Dropout, TABLE, lambda x: x, training=False)
case(md.RandomMask, TABLE, lambda x: x, training=False)

NEURONS = {
    "relu": F.relu,
    "sigmoid": F.sigmoid,
    "tanh": F.tanh,
    "elu": F.elu,
    "gelu": F.gelu,
    "silu": F.silu,
    "softplus": F.softplus,
    "exp": torch.exp,
    "abs": torch.abs,
    "leaky_relu": F.leaky_relu,
    "prelu": lambda x, slope: F.prelu(x, slope),
}
for neuron, twin in NEURONS.items():
    case(md.Activation, IMAGE, twin, neuron=neuron)
case(md.Activation, TABLE, partial(F.leaky_relu, negative_slope=0.1), neuron=md.neurons.LeakyReLU(0.1))
case(md.Activation, TABLE, NEURONS["prelu"], neuron=md.neurons.PReLU(shared=True))
for neuron in ("sigmoid", "softplus", "silu", "elu"):
    case(md.Activation, np.array([[-400.0, -30, 0, 30, 400]]), NEURONS[neuron], neuron=neuron)

case(md.ElementWise, [IMAGE] * 3, lambda a, b, c: (a + b + c).relu(), neuron="relu")
case(md.ElementWise, [IMAGE] * 2, lambda a, b: 2 * a - b, coefficients=[2, -1], bottoms=["a", "b"])
case(md.ElementWise, [IMAGE] * 2, torch.sub, operation="subtract")
case(md.ElementWise, [IMAGE, (3, 4, 1, 1)], torch.mul, operation="multiply", broadcast=True)
case(md.ElementWise, [IMAGE, positive(*IMAGE)], torch.div, operation="divide")
case(md.ElementWise, [IMAGE] * 2, torch.maximum, operation="max")
case(md.Concat, [IMAGE, (3, 1, 2, 5), IMAGE], lambda *x: torch.cat(x, 1))
case(md.Concat, [IMAGE, (3, 4, 2, 3)], lambda *x: torch.cat(x, -1), axis=-1)
case(md.Concat, [TABLE, (5,)], lambda *x: torch.column_stack(x))
case(md.Slice, IMAGE, lambda x: x.chunk(2, 1), tops=["a", "b"])
case(md.Slice, IMAGE, lambda x: x.tensor_split([1, 3], -1), tops=["a", "b", "c"], axis=-1, points=[1, 3])
case(md.Slice, IMAGE, lambda x: x.tensor_split([1, -2], 3), tops=["a", "b", "c"], axis=3, points=[1, -2])
case(md.Reshape, IMAGE, lambda x: x.reshape(3, 5, 8), shape=(5, -1))
case(md.Reshape, IMAGE, lambda x: x.reshape(3, 4, 1, 2, 5), shape=(0, 1, -1), span=(1, 3))
case(md.Flatten, IMAGE, lambda x: x.flatten(2), span=(2, 4))
case(md.GlobalPooling, IMAGE, lambda x: x.mean((2, 3), keepdim=True), keepdims=True)
case(md.Scale, IMAGE, lambda x, scale, bias: x * scale + bias, axis=2, n_axes=-1)
case(md.Scale, IMAGE, lambda x, bias: x + channel(bias, x), scale=False)
case(md.Scale, [IMAGE, (3, 4)], lambda x, gate: x * gate[..., None, None], axis=0, bias=False)
case(md.Activation, TABLE, lambda x: (2 * x - 1).exp(), neuron=md.neurons.Exp(2, -1))
case(md.Activation, TABLE, lambda x: x * (3 * x).sigmoid(), neuron=md.neurons.SiLU(3))
case(md.Flatten, IMAGE, lambda x: x.flatten(1))
case(md.Permute, IMAGE, lambda x: x.permute(0, 2, 3, 1), axes=(0, 2, 3, 1))
case(md.Reduction, IMAGE, lambda x: x.sum((1, 2, 3)))
case(md.Reduction, IMAGE, lambda x: x.mean(1, keepdim=True), operation="mean", axes=1, keepdims=True)
case(md.Reduction, IMAGE, lambda x: x.amax((1, 3)), operation="max", axes=(1, -1))
case(md.Reduction, IMAGE, lambda x: x.abs().sum(2), operation="abs_sum", axes=2)
case(md.Reduction, IMAGE, lambda x: (x * x).sum(2), operation="square_sum", axes=2)
case(md.Power, IMAGE, lambda x: (2 * x - 1) ** 3, power=3, scale=2, shift=-1)
case(md.Power, positive(*IMAGE), lambda x: x**-1.5, power=-1.5)
case(md.Identity, IMAGE, lambda x: x)
case(md.Softmax, IMAGE, lambda x: x.softmax(1))
case(md.Softmax, IMAGE, lambda x: x.softmax(-1), axis=-1)
case(md.Argmax, labels(3, *IMAGE), lambda x: x.argmax(1))
case(md.OneHot, labels(4, 3, 5), lambda label: F.one_hot(label, 4).movedim(-1, 1), n_class=4)


def softmax_loss(scores, label, weights=None, **options):
    weights = weights and torch.tensor(weights, dtype=torch.float64)
    return scores.softmax(1), F.cross_entropy(scores, label, weights, **options)


def hinge(scores, label, norm):
    sign = 2 * (F.one_hot(label, 4) if scores.shape[1] > 1 else label[:, None]) - 1
    return scores, ((1 - sign * scores).relu() ** norm).sum(1).mean()


def binary(scores, label, **options):
    losses = F.binary_cross_entropy_with_logits(
        scores, label.reshape(scores.shape).double(), reduction="sum", **options
    )
    return scores.sigmoid(), losses / len(scores)


def dice(scores, label):
    one = scores.shape[1] == 1
    p, t = (scores.sigmoid(), label[:, None]) if one else (scores.softmax(1), F.one_hot(label, 4).movedim(-1, 1))
    return p, (1 - (2 * (p * t).sum((2, 3)) + 1) / ((p + t).sum((2, 3)) + 1)).mean()


def contrastive(a, b, similar):
    distance = (a - b).norm(dim=1)
    return distance, (torch.where(similar == 1, distance, (3 - distance).relu()) ** 2).mean() / 2


def gaussian_kl(mean, log_variance):
    normal = torch.distributions.Normal
    return mean, torch.distributions.kl_divergence(normal(mean, (log_variance / 2).exp()), normal(0, 1)).sum(1).mean()


COSTS = positive(4, 4) * (1 - np.eye(4))


def wasserstein(scores, target):
    """The Sinkhorn plan itself, scaled by rows and columns in turn."""
    source, costs = scores.softmax(1), torch.tensor(COSTS)
    plan = source[:, :, None] * (-2 * costs).exp()
    for _ in range(6):
        plan = plan * (target / plan.sum(1))[:, None, :]
        fitted, plan = plan, plan * (source / plan.sum(2))[:, :, None]
    return source, (fitted * costs).sum((1, 2)).mean()


GAPS = np.where([[0, 1, 0, 0], [1] * 4, [0] * 4, [1, 1, 1, 0], [0] * 4], np.nan, positive(*TABLE))


def square_loss_with_gaps(a, b):
    return a, F.mse_loss(a[~b.isnan()], b[~b.isnan()], reduction="sum") / 2 / 4  # one row of five has no target


WEIGHTS = [1, 2, 0.5, 3]
case(md.SoftmaxLoss, [TABLE, labels(4, 5)], softmax_loss)
case(md.SoftmaxLoss, [TABLE, labels(4, 5, 1)], lambda x, y: softmax_loss(x, y[:, 0], WEIGHTS), class_weights=WEIGHTS)
case(md.SoftmaxLoss, [TABLE, probabilities(5, 4)], softmax_loss)
case(md.SoftmaxLoss, [IMAGE, labels(4, 3, 2, 5)], softmax_loss)
case(md.SoftmaxLoss, [IMAGE, labels(5, 3, 2, 5)], partial(softmax_loss, ignore_index=4), ignore_label=4)
twin = partial(softmax_loss, weights=WEIGHTS, ignore_index=0, label_smoothing=0.2)
case(md.SoftmaxLoss, [IMAGE, labels(4, 3, 2, 5)], twin, class_weights=WEIGHTS, ignore_label=0, smoothing=0.2)
case(md.MultinomialLogisticLoss, [probabilities(5, 4), labels(4, 5)], lambda p, y: (p, F.nll_loss(p.log(), y)))
case(md.HingeLoss, [TABLE, labels(4, 5)], partial(hinge, norm=1))
case(md.HingeLoss, [(5, 1), labels(2, 5)], partial(hinge, norm=2), norm=2)
case(md.BinaryCrossEntropyLoss, [(5, 1), labels(2, 5)], binary)
case(
    md.BinaryCrossEntropyLoss, [TABLE, labels(2, 5, 4)], partial(binary, pos_weight=torch.tensor(3)), positive_weight=3
)
case(md.BinaryCrossEntropyLoss, [TABLE, probabilities(5, 4)], binary, soft_labels=True)
case(md.DiceLoss, [IMAGE, labels(4, 3, 2, 5)], dice)
case(md.DiceLoss, [(3, 1, 2, 5), labels(2, 3, 2, 5)], dice)
case(md.WassersteinLoss, [TABLE, probabilities(5, 4)], wasserstein, ground_metric=COSTS, sharpness=2, iterations=5)
case(md.SquareLoss, [IMAGE, IMAGE], lambda a, b: (a, F.mse_loss(a, b, reduction="sum") / 2 / 3))
case(md.SquareLoss, [(5, 1), (5,)], lambda a, b: (a, 3 * F.mse_loss(a[:, 0], b) / 2), weight=3)
case(md.AbsoluteLoss, [TABLE, TABLE], lambda a, b: (a, F.l1_loss(a, b, reduction="sum") / 5))
case(md.HuberLoss, [TABLE, TABLE], lambda a, b: (a, F.huber_loss(a, b, reduction="sum", delta=0.8) / 5), delta=0.8)
case(md.SquareLoss, [TABLE, GAPS], square_loss_with_gaps, skip_missing=True)
case(md.FillMissing, GAPS, lambda x, mean: torch.cat([torch.where(x.isnan(), mean, x), x.isnan()], 1), indicator=True)
case(md.GaussianKLLoss, [TABLE, TABLE], gaussian_kl)
case(md.ContrastiveLoss, [TABLE, TABLE, np.array([0, 1, 0, 1, 0])], contrastive, margin=3)


def focal(scores, label):
    p = scores.softmax(1)
    return p, ((1 - p.gather(1, label[:, None])[:, 0]) ** 1.5 * F.cross_entropy(scores, label, reduction="none")).mean()


def weighted_rows(scores, label, weights):
    losses = F.cross_entropy(scores, label, reduction="none").flatten(1).mean(1)
    return scores.softmax(1), (losses * weights).sum() / weights.sum()


def binary_mean(scores, label):
    weights = channel(torch.tensor(WEIGHTS), scores)
    return scores.sigmoid(), F.binary_cross_entropy_with_logits(scores, label.double(), pos_weight=weights)


def overlapping_dice(scores, masks):
    p = scores.sigmoid()
    return p, (1 - (2 * (p * masks).sum((2, 3)) + 1) / ((p + masks).sum((2, 3)) + 1))[:, 1:].mean()


def square_mean_with_gaps(a, b):
    return a, F.mse_loss(a[~b.isnan()], b[~b.isnan()]) / 2


case(md.SoftmaxLoss, [IMAGE, labels(4, 3, 2, 5)], focal, focal=1.5)
case(md.SoftmaxLoss, [IMAGE, labels(4, 3, 2, 5), positive(3)], weighted_rows)
case(md.BinaryCrossEntropyLoss, [IMAGE, labels(2, *IMAGE)], binary_mean, positive_weight=WEIGHTS, reduction="mean")
case(md.DiceLoss, [IMAGE, labels(2, *IMAGE)], overlapping_dice, multilabel=True, background=False)
case(md.AbsoluteLoss, [IMAGE, IMAGE], lambda a, b: (a, F.l1_loss(a, b)), reduction="mean")
case(md.SquareLoss, [TABLE, GAPS], square_mean_with_gaps, skip_missing=True, reduction="mean")
case(md.HingeLoss, [TABLE, labels(4, 5)], lambda x, y: (x, hinge(x, y, 1)[1] / 4), reduction="mean")
case(md.GaussianKLLoss, [TABLE, TABLE], lambda a, b: (a, gaussian_kl(a, b)[1] / 4), reduction="mean")

for rank, linear in enumerate(["linear", "bilinear", "trilinear"], start=1):
    shape, size = (3, 2, *(6, 5, 4)[:rank]), (11, 3, 1)[:rank]
    case(md.Resize, shape, partial(F.interpolate, size=size, mode=linear), size=size)
case(md.Resize, IMAGE, partial(F.interpolate, size=(3, 4), mode="nearest-exact"), size=(3, 4), mode="nearest")
case(md.Resize, [IMAGE, (3, 1, 7, 2)], lambda x, y: F.interpolate(x, (7, 2), mode="bilinear"), like="y", bottoms="x")
# What these draw in training is in test_augmentation.py.
case(md.RandomFlip, IMAGE, lambda x: x, training=False)
case(md.RandomAffine, [IMAGE, (3, 2, 5)], lambda *x: x, training=False, rotate=30, tops=["a", "b"])
case(md.RandomIntensity, IMAGE, lambda x: x, training=False, scale=0.5, noise=1)
case(md.RandomErase, IMAGE, lambda x: x, training=False, share=0.5)
