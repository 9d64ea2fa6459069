"""A convolution's three products as nests of loops, in any rank.

Variables: "r" rows; "n" the lanes; "k" summed channels; "m" channels that are neither; "g" groups; "s" slices
of a sum; and on each spatial axis "o" output positions, "t" taps, "q" phases of a stride, and "p" the points of a
Winograd tile.
"""

import itertools
from collections.abc import Iterator, Sequence
from math import gcd
from typing import NamedTuple

from minidl.backends.cpu.index import ZERO, Index
from minidl.backends.cpu.primitives import Nest
from minidl.graph import ROWS, Window, primitives as p

_R, _N, _G, _S = map(Index.of, "rngs")
_PHASES_WRITTEN_OUT = 4  # each mix of phases is more code, so those of a longer stride are a loop
_CHANNEL_AND_FILTER = {p.Convolve: ("k", "n"), p.ConvolveBack: ("n", "k"), p.ConvolveWeight: ("m", "n")}


class Axis(NamedTuple):
    """The loops of one spatial axis, and the index that they give into the input, the weight and the output."""

    sizes: dict[str, int]
    x: Index
    w: Index
    y: Index


def is_depthwise(convolution: p.Convolution) -> bool:
    return 1 < convolution.groups == convolution.channels == convolution.filters


def sliding(window: Window, axis: int) -> Axis:
    o, t = Index.of(f"o{axis}"), Index.of(f"t{axis}")
    x = o * window.stride[axis] + t * window.dilation[axis] - window.pad[axis]
    return Axis({f"o{axis}": window.out[axis], f"t{axis}": window.kernel[axis]}, x, t, o)


def sliding_back(window: Window, axis: int) -> Iterator[Axis]:
    """The same, running over inputs. Those a stride apart meet the same taps, and no other tap is visited."""
    stride, dilation, pad = window.stride[axis], window.dilation[axis], window.pad[axis]
    (o, t, q), common = (Index.of(f"{letter}{axis}") for letter in "otq"), gcd(stride, dilation)

    def form(phase: int) -> tuple[int, int, int, int]:
        """How many inputs and taps it has, its last tap less the phase, and the output that this tap meets first."""
        taps = [tap for tap in range(window.kernel[axis]) if (phase + pad - tap * dilation) % stride == 0]
        last = taps[-1] if taps else phase
        inputs = len(range(phase, window.size[axis], stride))
        return inputs, len(taps), last - phase, (phase + pad - last * dilation) // stride

    for (inputs, taps, ahead, first), run in itertools.groupby(range(min(stride, window.size[axis])), form):
        alike = list(run)
        for phases in [alike] if stride > _PHASES_WRITTEN_OUT else [[phase] for phase in alike]:
            yield Axis(
                {f"q{axis}": len(phases), f"o{axis}": inputs, f"t{axis}": taps},
                x=o * stride + q + phases[0],
                w=t * -(stride // common) + q + phases[0] + ahead,
                y=o + t * (dilation // common) + first,
            )


def covering(window: Window, axis: int) -> Axis:
    t = Index.of(f"t{axis}")
    return Axis({f"t{axis}": window.size[axis]}, t, t, ZERO)


def pointwise(axis: int, tiles: int, points: int) -> Axis:
    """After Winograd's transforms, each point of a tile meets the same point of the weight and no other."""
    o, point = Index.of(f"o{axis}"), Index.of(f"p{axis}")
    return Axis({f"p{axis}": points, f"o{axis}": tiles}, o * points + point, point, o * points + point)


def nests(convolution: p.Convolution, instead: tuple[int, Axis] | None = None) -> tuple[Nest, ...]:
    """`instead` gives the loops of one spatial axis."""
    window, choices = convolution.window, []
    for axis in range(window.rank):
        if instead and axis == instead[0]:
            choices.append([instead[1]])
        elif convolution.flat:
            choices.append([covering(window, axis)])
        elif isinstance(convolution, p.ConvolveBack):
            choices.append(list(sliding_back(window, axis)))
        else:
            choices.append([sliding(window, axis)])
    return tuple(_nest(convolution, axes) for axes in itertools.product(*choices))


def in_slices(nest: Nest, variable: str, slices: int) -> Nest:
    """The sum over `variable` cut into equal slices, whose totals lie along one more axis of the result."""
    sizes = dict(nest.sizes)
    sizes[variable] //= slices
    values = {name: Index.of(name) for name in sizes}
    values[variable] += _S * sizes[variable]
    a, b = (tuple(index.at(values) for index in position) for position in (nest.a, nest.b))
    return Nest((("s", slices), *sizes.items()), (*nest.out, _S), a, b)


def _nest(convolution: p.Convolution, axes: Sequence[Axis]) -> Nest:
    groups = convolution.groups
    channels, filters = convolution.channels // groups, convolution.filters // groups
    if is_depthwise(convolution):
        sizes, x_channel, w_channel, y_channel = {"n": groups}, _N, ZERO, _N
    else:
        channel, filter_ = _CHANNEL_AND_FILTER[type(convolution)]
        sizes, w_channel = {channel: channels, filter_: filters}, Index.of(channel)
        group = _G if groups > 1 else ZERO
        x_channel, y_channel = group * channels + w_channel, group * filters + Index.of(filter_)

    x = (_R, x_channel, *(axis.x for axis in axes))
    w = (y_channel, w_channel, *(axis.w for axis in axes))
    y = (_R, y_channel, *(axis.y for axis in axes if not convolution.flat))
    spatial = [size for axis in axes for size in axis.sizes.items()]
    loops = (("g", 1 if is_depthwise(convolution) else groups), ("r", ROWS), *spatial, *sizes.items())
    out, a, b = {p.Convolve: (y, x, w), p.ConvolveBack: (x, y, w), p.ConvolveWeight: (w, x, y)}[type(convolution)]
    return Nest(loops, out, a, b)
