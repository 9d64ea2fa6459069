"""The transformer's encoder, as a block of other layers."""

from dataclasses import dataclass

from minidl.graph import Blob, Window, ops
from minidl.layers.attention import Attention
from minidl.layers.base import Layer
from minidl.layers.block import Block
from minidl.layers.fields import Count, DropRatio
from minidl.layers.noise import Dropout
from minidl.layers.normalization import LayerNorm
from minidl.layers.scope import Scope
from minidl.layers.structure import ElementWise
from minidl.layers.weighted import Weighted


@dataclass(frozen=True, kw_only=True)
class Transformer(Block):
    """`depth` times `x += attention(norm1(x))` and `x += output(gelu(hidden(norm2(x))))`, in `block1` and so on.

    Each is PyTorch's `TransformerEncoderLayer` with `norm_first=True` and GELU, and has `dropout` in the same four
    places. It keeps the shape of its bottom. Put `Positions` before it, and `LayerNorm(over="channels")` after it.
    """

    n_head: Count
    hidden_dim: Count
    depth: Count = 1
    causal: bool = False
    dropout: DropRatio = 0.0

    def parts(self) -> list[Layer]:
        def dropped(layer: Layer) -> list[Layer]:
            return [layer, Dropout(name=f"{layer.name}_dropout", ratio=self.dropout)] if self.dropout else [layer]

        attention = dropped(Attention(name="attention", n_head=self.n_head, causal=self.causal, dropout=self.dropout))
        output = dropped(Pointwise(name="output", like="mixed"))
        layers = [
            LayerNorm(name="norm1", over="channels"),
            *attention,
            ElementWise(name="mixed", bottoms=["input", *attention[-1].tops]),
            LayerNorm(name="norm2", over="channels"),
            *dropped(Pointwise(name="hidden", n_filter=self.hidden_dim, neuron="gelu")),
            *output,
            ElementWise(name="sum", bottoms=["mixed", *output[-1].tops]),
        ]
        return [Block(layers=layers)] * self.depth


@dataclass(frozen=True, kw_only=True)
class Pointwise(Weighted):
    """A convolution with a kernel of 1 in any rank, to `n_filter` channels or to as many as the blob `like` has."""

    n_filter: Count | None = None
    like: str | None = None

    blob_arguments = ("like",)

    def forward(self, scope: Scope, x: Blob) -> Blob:
        size, ones = x.shape[2:], (1,) * (x.ndim - 2)
        weight = self.weight(scope, (self.n_filter or scope.consulted[0][1], x.shape[1], *ones))
        return self.finish(scope, ops.convolve(x, weight, Window(size, size, ones, ones, (0,) * len(size), ones)))
