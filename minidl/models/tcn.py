"""Bai, Kolter and Koltun (2018), "An empirical evaluation of generic convolutional and recurrent networks"."""

from dataclasses import dataclass
from typing import Literal

from minidl.graph import Blob, Shape, ops
from minidl.layers import Block, Convolution, Dropout, ElementWise, InnerProduct, Layer, Scope
from minidl.layers.fields import Count, DropRatio
from minidl.models.base import Architecture


@dataclass(frozen=True, kw_only=True)
class TCN(Architecture):
    """For signals of any length: `depth` residual pairs of causal convolutions, whose dilation doubles each time.

    `output="last"` scores the last time, and `"sequence"` each time. A score sees the
    `2 * (kernel - 1) * (2**depth - 1)` positions before its own. `dropout` is of whole channels.
    """

    n_filter: Count = 32
    kernel: Count = 7
    depth: Count = 6
    dropout: DropRatio = 0.0
    output: Literal["last", "sequence"] = "last"

    def check(self) -> None:
        super().check()
        self.require_whole("depth", most=24)

    def parts(self) -> list[Layer]:
        blocks = [self._residual(dilation=2**level) for level in range(self.depth)]
        if self.output == "sequence":
            return [*blocks, Convolution(name="scores", n_filter=self.output_dim, kernel=1)]
        return [*blocks, LastTime(name="features"), InnerProduct(name="scores", output_dim=self.output_dim)]

    def _residual(self, dilation: int) -> Block:
        layers: list[Layer] = []
        for name in "conv1", "conv2":
            layers += [
                WeightNormed(
                    name=name,
                    n_filter=self.n_filter,
                    kernel=(self.kernel,),
                    dilation=dilation,
                    pad="causal",
                    neuron="relu",
                ),
                Dropout(ratio=self.dropout, over="channels"),
            ]
        shortcut = Shortcut(name="shortcut", bottoms="input", n_filter=self.n_filter, kernel=(1,))
        return Block(
            layers=[*layers, shortcut, ElementWise(name="sum", bottoms=["dropout2", "shortcut"], neuron="relu")]
        )


@dataclass(frozen=True, kw_only=True)
class WeightNormed(Convolution):
    """Each filter has the direction of its `weight`, and the length `gain`."""

    def weight(self, scope: Scope, shape: Shape, public_shape: Shape | None = None, name: str = "weight") -> Blob:
        direction, gain = super().weight(scope, shape), scope.parameter("gain", shape[:1], 1.0)
        return direction * (gain / ops.sqrt(ops.sum(direction**2, (1, 2))))[:, None, None]


@dataclass(frozen=True, kw_only=True)
class Shortcut(Convolution):
    """Leaves a bottom that has `n_filter` channels as it is."""

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return x if x.shape[1] == self.n_filter else super().forward(scope, x)


@dataclass(frozen=True, kw_only=True)
class LastTime(Layer):
    """The values at each row's own end."""

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return x[..., -1]
