"""What each of Caffe's layer types becomes."""

import math
from collections.abc import Callable

from minidl import layers as core
from minidl.errors import ConfigError, ShapeError, did_you_mean
from minidl.graph.shapes import describe, row_size
from minidl.interop.caffe import layers as own, scores, weighted
from minidl.interop.caffe.builder import Builder
from minidl.interop.caffe.schema import Message, choice
from minidl.layers import neurons
from minidl.text import brief

MOST_REPEATS = 4096  # of `tiles` and `top_k`, each of which adds to the graph


def translate(b: Builder) -> None:
    source = b.source
    if source.type not in TYPES:
        hint = did_you_mean(source.type, TYPES)
        b.refuse(
            f"the type {brief(source.type)}", hint if hint.endswith("?") else f"It has {', '.join(sorted(TYPES))}."
        )
    if not source.bottom:
        raise ConfigError("it has no `bottom`.")
    if any(source.loss_weight) and source.type not in scores.LOSSES:
        b.refuse("`loss_weight` on a layer that is no loss")
    for blob, passes in zip(source.bottom, source.propagate_down, strict=False):
        if not passes and blob not in b.inputs:
            b.refuse("`propagate_down: false` on a bottom that is computed", "Freeze layers with `lr_mult: 0`.")
    TYPES[source.type](b)


def _log_of_base(options: Message) -> float:
    if options.base != -1 and (options.base <= 0 or options.base == 1):
        raise ConfigError(f"`base: {options.base}` must be above 0 and not 1, or -1 for e.")
    return 1.0 if options.base == -1 else math.log(options.base)


_NEURONS: dict[str, Callable[[Message], neurons.Neuron]] = {
    "AbsVal": lambda s: neurons.Abs(),
    "BNLL": lambda s: neurons.Softplus(),
    "Clip": lambda s: own.CaffeClip(s.clip_param.min, s.clip_param.max),
    "ELU": lambda s: neurons.ELU(s.elu_param.alpha),
    "Exp": lambda s: neurons.Exp(*(_log_of_base(s.exp_param) * n for n in (s.exp_param.scale, s.exp_param.shift))),
    "Log": lambda s: own.CaffeLog(s.log_param.scale, s.log_param.shift, 1 / _log_of_base(s.log_param)),
    "ReLU": lambda s: neurons.LeakyReLU(slope) if (slope := s.relu_param.negative_slope) else neurons.ReLU(),
    "Sigmoid": lambda s: neurons.Sigmoid(),
    "Swish": lambda s: neurons.SiLU(s.swish_param.beta),
    "TanH": lambda s: neurons.Tanh(),
    "Threshold": lambda s: own.CaffeThreshold(s.threshold_param.threshold),
}


def _activation(b: Builder) -> None:
    b.add_one(core.Activation, neuron=_NEURONS[b.source.type](b.source))


def _power(b: Builder) -> None:
    options = b.source.power_param
    b.add_one(core.Power, power=options.power, scale=options.scale, shift=options.shift)


def _dropout(b: Builder) -> None:
    b.add_one(core.Dropout, ratio=0 if b.own_phase() == "test" else b.source.dropout_param.dropout_ratio)


def _pooling(b: Builder) -> None:
    options = b.source.pooling_param
    if choice(options, "pool") == "STOCHASTIC":
        b.refuse("`pool: STOCHASTIC`")
    rank, mode = weighted.spatial_rank(b), "max" if choice(options, "pool") == "MAX" else "mean"
    stride, pad = weighted.sizes(options, "stride", rank, 1), weighted.sizes(options, "pad", rank, 0)
    if not options.global_pooling:
        kernel, rounding = weighted.sizes(options, "kernel_size", rank, None), _rounding(options)
        b.add_one(core.Pooling, kernel=kernel, stride=stride, pad=pad, mode=mode, rounding=rounding)
    elif any(pad) or set(stride) != {1} or any(weighted.sizes(options, "kernel_size", rank, 0)):
        raise ConfigError("`global_pooling` takes no `kernel_size`, `pad` or `stride`.")
    else:
        b.add_one(core.GlobalPooling, mode=mode, keepdims=True)


def _rounding(options: Message) -> str:
    """Several forks have `ceil_mode` in place of `round_mode`."""
    floors = choice(options, "round_mode") == "FLOOR"
    if options.HasField("ceil_mode") and options.HasField("round_mode") and options.ceil_mode == floors:
        raise ConfigError("`ceil_mode` and `round_mode` disagree. Keep one of them.")
    return "floor" if floors or not options.ceil_mode else "caffe"


def _lrn(b: Builder) -> None:
    options = b.source.lrn_param
    across = choice(options, "norm_region") == "ACROSS_CHANNELS"
    mode, k = ("across", options.k) if across else ("within", 1)  # within a channel, Caffe does not read k
    b.add_one(core.LRN, size=options.local_size, alpha=options.alpha, beta=options.beta, k=k, mode=mode)


def _mvn(b: Builder) -> None:
    options = b.source.mvn_param
    axis = 1 if options.across_channels else 2
    b.add_one(own.CaffeMVN, axis=axis, variance=options.normalize_variance, eps=options.eps)


def _eltwise(b: Builder) -> None:
    options = b.source.eltwise_param
    b.takes(None, [1])
    if len(b.bottoms) < 2:
        raise ConfigError("it needs two or more bottoms.")
    operation = {"SUM": "add", "PROD": "multiply", "MAX": "max"}[choice(options, "operation")]
    if options.coeff and operation == "multiply":
        raise ConfigError("`coeff` goes with `operation: SUM` alone.")
    coefficients = tuple(options.coeff) if options.coeff and operation == "add" else None
    b.add(core.ElementWise, operation=operation, coefficients=coefficients)


def _axis(b: Builder, options: Message, older: str) -> int:
    field = older if options.HasField(older) else "axis"
    return b.axis(getattr(options, field), field)


def _concat(b: Builder) -> None:
    b.takes(None, [1])
    b.add(core.Concat, axis=_axis(b, b.source.concat_param, "concat_dim"))


def _slice(b: Builder) -> None:
    b.takes([1], None)
    options = b.source.slice_param
    b.add(core.Slice, axis=_axis(b, options, "slice_dim"), points=tuple(options.slice_point) or None)


def _split(b: Builder) -> None:
    b.takes([1], None)
    bottoms = b.bottoms
    for index, top in enumerate(b.source.top):
        b.add(core.Identity, name=b.helper(b.name) if index else b.name, bottoms=bottoms, tops=[b.written(top)])


def _repeats(b: Builder, options: Message, field: str) -> int:
    if not 1 <= (count := getattr(options, field)) <= MOST_REPEATS:
        b.refuse(f"`{field}: {count}`", f"It must be from 1 to {MOST_REPEATS}.")
    return count


def _tile(b: Builder) -> None:
    options = b.source.tile_param
    b.add_one(core.Concat, bottoms=b.bottoms * _repeats(b, options, "tiles"), axis=b.axis(options.axis))


def _crop(b: Builder) -> None:
    b.takes([2], [1])
    options, rank = b.source.crop_param, len(b.shape)
    count = rank - b.axis(options.axis, least=0)
    offset = tuple(options.offset) if len(options.offset) > 1 else tuple(options.offset or [0]) * count
    if len(offset) != count:
        raise ConfigError(f"it needs one `offset`, or one for each of the {count} axes from `axis` on.")
    if count == rank and offset[0]:
        b.refuse("an `offset` along the rows")
    x, like = b.bottoms
    if len(b.shapes[like]) != rank:
        raise ShapeError(f"{describe(b.shape)} and {describe(b.shapes[like])} must have the same number of axes.")
    b.add(core.Crop, bottoms=[x], like=like, offset=offset[count == rank :])


def _flatten(b: Builder) -> None:
    options = b.source.flatten_param
    if len(b.shape) == 1 or (b.axis(options.axis), b.axis(options.end_axis, "end_axis")) == (1, len(b.shape) - 1):
        b.add_one(core.Flatten)
    else:
        b.add_one(core.Reshape, shape=(-1,), span=(b.axis(options.axis), b.axis(options.end_axis) + 1))


def _reshape(b: Builder) -> None:
    options, rank = b.source.reshape_param, len(b.shape)
    shape, axis = tuple(options.shape.dim), options.axis + (rank + 1) * (options.axis < 0)
    stop = rank if options.num_axes < 0 else axis + options.num_axes
    if not 0 <= axis <= stop <= rank or shape.count(-1) > 1 or min(shape, default=0) < -1:
        raise ShapeError(f"the shape {shape}, `axis` and `num_axes` do not fit {describe(b.shape)}.")
    if axis == 0:
        # The first size is the rows: kept, worked out, or the batch size that the file was written for.
        rest = math.prod(size or kept for size, kept in zip(shape[1:], b.shape[1:] + shape, strict=False))
        whole_rows = shape[:1] == (-1,) and rest == row_size(b.shape[:stop])
        if not stop or not (whole_rows or shape[:1] in ((0,), (b.batch_size,))):
            b.refuse(f"the `shape` {shape}, which mixes the rows of {describe(b.shape)}", "Begin it with `dim: 0`.")
        shape, axis = shape[1:], 1
    b.add_one(core.Reshape, shape=shape, span=(axis, stop))


def _reduction(b: Builder) -> None:
    b.takes([1], [1])
    options = b.source.reduction_param
    operation = {"SUM": "sum", "ASUM": "abs_sum", "SUMSQ": "square_sum", "MEAN": "mean"}[choice(options, "operation")]
    axes = tuple(range(b.axis(options.axis), len(b.shape)))
    if options.coeff == 1:
        b.add(core.Reduction, operation=operation, axes=axes)
    else:
        b.add(core.Reduction, operation=operation, axes=axes, tops=[unscaled := b.spare(f"{b.name}:unscaled")])
        b.add(core.Rescale, name=b.helper(f"{b.name}:coeff"), bottoms=[unscaled], scale=options.coeff)


def _argmax(b: Builder) -> None:
    options = b.source.argmax_param
    axis = b.axis(options.axis) if options.HasField("axis") else None
    b.add_one(own.CaffeArgMax, axis=axis, top_k=_repeats(b, options, "top_k"), values=options.out_max_val)


TYPES: dict[str, Callable[[Builder], None]] = {
    **scores.LOSSES,
    **dict.fromkeys(_NEURONS, _activation),
    "Accuracy": scores.accuracy,
    "ArgMax": _argmax,
    "BatchNorm": weighted.batch_norm,
    "Bias": weighted.scale,
    "Concat": _concat,
    "Convolution": weighted.convolution,
    "Crop": _crop,
    "Deconvolution": weighted.convolution,
    "Dropout": _dropout,
    "Eltwise": _eltwise,
    "Flatten": _flatten,
    "InnerProduct": weighted.inner_product,
    "LRN": _lrn,
    "MVN": _mvn,
    "Pooling": _pooling,
    "Power": _power,
    "PReLU": weighted.prelu,
    "Reduction": _reduction,
    "Reshape": _reshape,
    "Scale": weighted.scale,
    "Silence": lambda b: None,
    "Slice": _slice,
    "Softmax": lambda b: b.add_one(core.Softmax, axis=b.axis(b.source.softmax_param.axis)),
    "Split": _split,
    "Tile": _tile,
}
