"""Isensee, Jaeger, Kohl, Petersen and Maier-Hein (2021), "nnU-Net"."""

from dataclasses import dataclass
from typing import Literal

from minidl.layers import Block, Concat, Convolution, Crop, Deconvolution, InstanceNorm, Layer, initializers
from minidl.layers.fields import Count, Sizes
from minidl.layers.spatial import per_axis
from minidl.models.base import Architecture

_HE = initializers.He()


@dataclass(frozen=True, kw_only=True)
class UNet(Architecture):
    """Scores for each position of signals, images or volumes (`rank` 1, 2 or 3) of any size, as nnU-Net builds it.

    Each of `depth` levels has two convolutions with instance norm and leaky ReLU, and on the way up two more. A strided
    convolution leads down and a transposed one up. The filters double from `n_filter` at each level, up to 512, or 320
    in a volume. For thick slices, `stride=(1, 2, 2)` leaves the first axis whole.
    """

    rank: Literal[1, 2, 3] = 2
    depth: Count = 5
    n_filter: Count = 32
    stride: Sizes = 2

    def check(self) -> None:
        super().check()
        self.require_whole("rank")
        self.require("stride", len(per_axis(self.stride, self.rank)) == self.rank, f"one number, or rank={self.rank}")

    def parts(self) -> list[Layer]:
        stride, most = per_axis(self.stride, self.rank), max(self.n_filter, 320 if self.rank == 3 else 512)
        widths = {level: min(self.n_filter * 2 ** (level - 1), most) for level in range(1, self.depth + 1)}
        layers: list[Layer] = [
            Block(name=f"down{level}", layers=self._pair(width, stride if level > 1 else 1))
            for level, width in widths.items()
        ]
        for level in range(self.depth - 1, 0, -1):
            joined = [
                Deconvolution(name="grown", n_filter=widths[level], kernel=stride, stride=stride, weight_init=_HE),
                Crop(name="fitted", like="skip", offset=0),  # the way down rounded an odd size up
                Concat(name="joined", bottoms=["fitted", "skip"]),
            ]
            bottoms, parts = [layers[-1].name, f"down{level}"], joined + self._pair(widths[level], 1)
            layers.append(Block(name=f"up{level}", inputs=["input", "skip"], bottoms=bottoms, layers=parts))
        return [*layers, Convolution(name="scores", n_filter=self.output_dim, kernel=(1,) * self.rank, weight_init=_HE)]

    def _pair(self, width: int, stride: Sizes) -> list[Layer]:
        layers: list[Layer] = []
        for name, step in ("first", stride), ("second", 1):
            kernel = (3,) * self.rank
            layers += [
                Convolution(name=name, n_filter=width, kernel=kernel, stride=step, pad=1, bias=False, weight_init=_HE),
                InstanceNorm(name=f"{name}_norm", neuron="leaky_relu"),
            ]
        return layers
