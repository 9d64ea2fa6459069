"""He, Zhang, Ren and Sun (2016), "Deep residual learning for image recognition"."""

from dataclasses import dataclass
from typing import Literal

from minidl.layers import BatchNorm, Block, Convolution, ElementWise, Layer, Pooling, initializers
from minidl.layers.fields import Count
from minidl.models.base import Architecture

_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


@dataclass(frozen=True, kw_only=True)
class ResNet(Architecture):
    """For signals, images or volumes (`rank` 1, 2 or 3) of any size: four stages of residual blocks, and the mean.

    The stages have 1, 2, 4 and 8 times `n_filter` filters. From `depth=50` on the blocks are bottlenecks, with the
    stride in their middle, as in torchvision. The stem quarters each axis. For images of up to about 64 pixels a side,
    `small=True` takes the paper's stem for CIFAR instead, which keeps their size.
    """

    rank: Literal[1, 2, 3] = 2
    depth: Literal[18, 34, 50, 101, 152] = 18
    n_filter: Count = 64
    small: bool = False

    def check(self) -> None:
        super().check()
        self.require_whole("rank", "depth")

    def parts(self) -> list[Layer]:
        if self.small:
            layers = self._normed("stem", self.n_filter, 3)
        else:
            layers = self._normed("stem", self.n_filter, 7, stride=2)
            layers.append(Pooling(name="pool", kernel=(3,) * self.rank, stride=2, pad=1, rounding="floor"))
        for stage, count in enumerate(_BLOCKS[self.depth]):
            width = self.n_filter * 2**stage
            first = self._residual(width, stride=2 if stage else 1, projected=stage > 0 or self.depth >= 50)
            layers.append(Block(name=f"stage{stage + 1}", layers=[first, *[self._residual(width)] * (count - 1)]))
        return layers + self.pooled_scores()

    def _residual(self, width: int, stride: int = 1, projected: bool = False) -> Block:
        if self.depth < 50:
            layers = self._normed("first", width, 3, stride) + self._normed("last", width, 3, neuron=None)
        else:
            layers = self._normed("first", width, 1) + self._normed("middle", width, 3, stride)
            layers += self._normed("last", width := 4 * width, 1, neuron=None)
        if projected:
            layers += self._normed("shortcut", width, 1, stride, neuron=None, bottoms=("input",))
        bottoms = ["last_norm", "shortcut_norm" if projected else "input"]
        return Block(layers=[*layers, ElementWise(name="sum", bottoms=bottoms, neuron="relu")])

    def _normed(
        self,
        name: str,
        width: int,
        kernel: int,
        stride: int = 1,
        neuron: str | None = "relu",
        bottoms: tuple[str, ...] = (),
    ) -> list[Layer]:
        convolution = Convolution(
            name=name,
            bottoms=bottoms,
            n_filter=width,
            kernel=(kernel,) * self.rank,
            stride=stride,
            pad=kernel // 2,
            bias=False,
            weight_init=initializers.He("out"),
        )
        return [convolution, BatchNorm(name=f"{name}_norm", neuron=neuron)]
