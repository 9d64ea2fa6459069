"""Caffe's layers with parameters: their fillers, multipliers and sharing."""

from typing import Any

from minidl.errors import ConfigError, ShapeError, did_you_mean
from minidl.graph import Shape
from minidl.graph.shapes import describe
from minidl.interop.caffe import layers as own
from minidl.interop.caffe.builder import Builder
from minidl.interop.caffe.schema import Message
from minidl.layers import Activation, BatchNorm, Convolution, Deconvolution, InnerProduct, Layer, Scale, initializers
from minidl.layers.initializers import Initializer, Start
from minidl.layers.neurons import PReLU
from minidl.text import brief


def sizes(options: Message, field: str, rank: int, default: int | None) -> Shape:
    """From `kernel_size`, or from `kernel_h` and `kernel_w`; likewise for `stride` and `pad`."""
    stem, given = field.removesuffix("_size"), getattr(options, field)
    listed = list(given) if not isinstance(given, int) else [given] if options.HasField(field) else []
    pair = [f"{stem}_h", f"{stem}_w"] if field != "dilation" else []
    if any(map(options.HasField, pair)):
        if listed or rank != 2 or not (stem == "pad" or all(map(options.HasField, pair))):
            raise ConfigError(f"it needs either `{field}`, or for two spatial axes both `{stem}_h` and `{stem}_w`.")
        return tuple(getattr(options, name) for name in pair)
    if not listed and default is not None:
        listed = [default]
    if len(listed) not in (1, rank):
        raise ConfigError(f"it needs one `{field}`, or one for each of its {rank} spatial axes.")
    return tuple(listed * (rank // len(listed)))


def spatial_rank(b: Builder) -> int:
    if not 3 <= len(b.shape) <= 5:
        raise ShapeError(f"it needs rows, channels and 1 to 3 spatial axes, not {describe(b.shape)}.")
    return len(b.shape) - 2


def _start(b: Builder, filler: Message, transposed: bool = False) -> float | Initializer:
    fans: Any = ("out", "in", "mean") if transposed else ("in", "out", "mean")
    if transposed and (filler.sparse >= 0 or filler.type == "positive_unitball"):
        b.refuse(f"this {brief(filler.type)} filler with `transpose: true`")
    starts: dict[str, float | Initializer] = {
        "constant": filler.value,
        "uniform": initializers.Uniform(filler.min, filler.max),
        "gaussian": initializers.Gaussian(filler.std, filler.mean, None if filler.sparse < 0 else filler.sparse),
        "xavier": initializers.Xavier(fans[filler.variance_norm]),
        "msra": initializers.He(fans[filler.variance_norm]),
        "bilinear": own.Bilinear(),
        "positive_unitball": own.PositiveUnitBall(),
    }
    if filler.type not in starts:
        b.refuse(f"the filler {brief(filler.type)}", did_you_mean(filler.type, starts))
    return starts[filler.type]


def _learning(b: Builder, role: str, index: int, start: Start) -> dict[str, Any]:
    """Both multipliers default to 1, for a bias too."""
    return dict(zip((f"{role}_init", f"{role}_lr", f"{role}_decay_mult"), (start, *b.multipliers(index)), strict=True))


def _key(b: Builder, owner: str) -> str | None:
    return None if owner == b.name else owner


def _add_weighted(
    b: Builder,
    kind: type[Layer],
    start: Start,
    bias_filler: Message | None,
    role: str = "weight",
    transposed: bool = False,
    **arguments: Any,
) -> None:
    (owner, turned), *bias = b.parameters(role, *([] if bias_filler is None else ["bias"]), transposed=transposed)
    arguments |= _learning(b, "weight", 0, start)
    offset = _learning(b, "bias", 1, _start(b, bias_filler)) if bias else {}
    if turned != transposed:
        arguments["tied_to"], owner = owner, bias[0][0] if bias else b.name
    if not bias or bias[0][0] == owner:
        b.add(kind, bias=bool(bias), param_key=_key(b, owner), **arguments, **offset)
        return
    # One key shares both of a layer's parameters, so a bias that is shared in another way is a layer of its own.
    unbiased, axes = b.spare(f"{b.name}:unbiased"), {key: arguments.get(key, 1) for key in ("axis", "n_axes")}
    b.add(kind, tops=[unbiased], bias=False, param_key=_key(b, owner), **arguments)
    name = b.helper(f"{b.name}:bias")
    b.add(Scale, name=name, bottoms=[unbiased], scale=False, param_key=bias[0][0], **axes, **offset)


def on_channels(b: Builder, options: Message) -> None:
    if b.axis(options.axis) != 1:
        b.refuse(f"`axis: {options.axis}` here", "It must be 1.")


def convolution(b: Builder) -> None:
    b.takes([1], [1])
    options, rank = b.source.convolution_param, spatial_rank(b)
    on_channels(b, options)
    _add_weighted(
        b,
        Convolution if b.source.type == "Convolution" else Deconvolution,
        _start(b, options.weight_filler),
        options.bias_filler if options.bias_term else None,
        n_filter=options.num_output,
        n_group=options.group,
        kernel=sizes(options, "kernel_size", rank, None),
        stride=sizes(options, "stride", rank, 1),
        pad=sizes(options, "pad", rank, 0),
        dilation=sizes(options, "dilation", rank, 1),
    )


def inner_product(b: Builder) -> None:
    b.takes([1], [1])
    options = b.source.inner_product_param
    if len(b.shape) > 1:
        on_channels(b, options)
    start = _start(b, options.weight_filler, options.transpose)
    bias_filler = options.bias_filler if options.bias_term else None
    _add_weighted(b, InnerProduct, start, bias_filler, transposed=options.transpose, output_dim=options.num_output)


def batch_norm(b: Builder) -> None:
    options = b.source.batch_norm_param
    told = options.HasField("use_global_stats")
    if told and not options.use_global_stats and b.phase == "test" and not b.implied:
        b.refuse(
            "`use_global_stats: false` in the test phase, where a row's result would depend on the other rows",
            "Remove the field: training then still uses each batch's statistics, and testing the stored ones.",
        )
    owner, *others = {owner for owner, _ in b.parameters("mean", "variance", "factor")}
    if others:
        b.refuse("sharing only some of a BatchNorm's three `param` entries")
    b.add_one(
        BatchNorm,
        debias=True,
        affine=False,
        eps=options.eps,
        momentum=options.moving_average_fraction,
        use_global_stats=options.use_global_stats if told else b.own_phase() == "test",
        param_key=_key(b, owner),
    )


def scale(b: Builder) -> None:
    b.takes([1, 2], [1])
    multiply = b.source.type == "Scale"
    options = b.source.scale_param if multiply else b.source.bias_param
    axes = {"axis": b.axis(options.axis, least=0), "n_axes": options.num_axes}
    if multiply and len(b.bottoms) == 1:
        start = _start(b, options.filler) if options.HasField("filler") else 1.0
        _add_weighted(b, Scale, start, options.bias_filler if options.bias_term else None, "scale", **axes)
    elif options.bias_term if multiply else len(b.bottoms) == 1:
        ((owner, _),) = b.parameters("bias")
        offset = _learning(b, "bias", 0, _start(b, options.bias_filler if multiply else options.filler))
        b.add(Scale, scale=multiply, param_key=_key(b, owner), **axes, **offset)
    else:
        b.add(Scale, scale=multiply, bias=False, **axes)


def prelu(b: Builder) -> None:
    b.axis(1)
    options = b.source.prelu_param
    start = _start(b, options.filler) if options.HasField("filler") else 0.25
    ((owner, _),) = b.parameters("slope")
    b.add_one(Activation, neuron=PReLU(start, options.channel_shared, *b.multipliers(0)), param_key=_key(b, owner))
