"""Multi-head attention, and the layers that prepare its input."""

from dataclasses import dataclass
from math import log, nan, pi, prod
from typing import Literal

import numpy as np

from minidl.errors import ShapeError
from minidl.graph import ROWS, Blob, ops
from minidl.graph.sizes import capacity
from minidl.layers.base import Layer
from minidl.layers.dot_product import attend
from minidl.layers.fields import Count, DropRatio
from minidl.layers.initializers import Gaussian, Start, Xavier
from minidl.layers.scope import Scope
from minidl.layers.spatial import need_axes


@dataclass(frozen=True, kw_only=True)
class Attention(Layer):
    """Multi-head attention over all spatial positions. With two bottoms, the first asks and the second is its memory.

    With `causal`, a position sees only those up to itself, in C order. In training, `dropout` zeroes that fraction of
    the attention weights. The parameters are PyTorch's: `in_weight` is `(3 * channels, channels)`, for the queries,
    keys and values in turn, and there are `in_bias`, `out_weight` and `out_bias`.
    """

    n_head: Count
    causal: bool = False
    dropout: DropRatio = 0.0

    def forward(self, scope: Scope, x: Blob, memory: Blob | None = None) -> Blob:
        asking = _flat(x)
        memory, width = asking if memory is None else _flat(memory), x.shape[1]
        if width % self.n_head:
            raise ShapeError(f"n_head={self.n_head} does not divide its {width} channels.")
        if memory.shape[1] != width:
            raise ShapeError(f"its bottoms differ in channels. Bring the second to {width} with a 1×1 convolution.")
        weight = scope.parameter("in_weight", (3 * width, width), Xavier("mean"), decay_mult=1)
        bias = scope.parameter("in_bias", (3 * width,))

        def heads(source: Blob, at: int) -> Blob:
            y = _projected(source, weight[at : at + width], bias[at : at + width])
            return ops.rearrange(ops.reshape(y, (ROWS, self.n_head, width // self.n_head, y.shape[2])), [0, 1, 3, 2])

        parts = heads(asking, 0), heads(memory, width), heads(memory, 2 * width)
        y = attend(*parts, causal=self.causal, dropout=self.dropout * scope.noisy, uniform=scope.uniform)
        y = _projected(
            ops.reshape(ops.rearrange(y, [0, 1, 3, 2]), asking.shape),
            scope.parameter("out_weight", (width, width), Xavier(), decay_mult=1),
            scope.parameter("out_bias", (width,)),
        )
        return ops.reshape(y, x.shape)


def _flat(x: Blob) -> Blob:
    need_axes(x, 3)
    return ops.reshape(x, (ROWS, x.shape[1], prod(x.shape[2:])))


def _projected(x: Blob, weight: Blob, bias: Blob) -> Blob:
    return ops.einsum("fc,rct->rft", weight, x) + bias[:, None]


@dataclass(frozen=True, kw_only=True)
class Embedding(Layer):
    """A learnt vector for each token: `(rows, *positions)` gives `(rows, output_dim, *positions)`.

    Tokens are the whole numbers from 0 to `n_token` - 1, and any other value in the data is a `DataError`. One that
    the net itself has computed gives NaN. The weight is `(n_token, output_dim)`.
    """

    n_token: Count
    output_dim: Count
    weight_init: Start = Gaussian()  # noqa: RUF009 (immutable)

    def forward(self, scope: Scope, tokens: Blob) -> Blob:
        weight = scope.parameter("weight", (self.n_token, self.output_dim), self.weight_init, decay_mult=1)
        index = ops.to_int(tokens)
        vectors = ops.gather(weight[(None,) * tokens.ndim], index[..., None, None], -2)[..., 0, :]
        if not scope.expect_tokens(tokens, self.n_token):
            valid = ops.equal(index, tokens) * (index >= 0) * (index < self.n_token)
            vectors = ops.where(valid[..., None], vectors, nan)
        return ops.rearrange(vectors, [0, tokens.ndim, *range(1, tokens.ndim)])


@dataclass(frozen=True, kw_only=True)
class Positions(Layer):
    """Adds to each position a vector that tells it from the others. Several spatial axes are counted in C order.

    `kind="learnt"` has the weight `(max_length, channels)`, and refuses a longer row. `max_length` defaults to the
    longest training row. `"sinusoid"` fits any length: at position t, channels 2i and 2i + 1 get the sine and the
    cosine of `t / 10000 ** (2i / channels)`.
    """

    kind: Literal["learnt", "sinusoid"] = "learnt"
    max_length: Count | None = None

    def forward(self, scope: Scope, x: Blob) -> Blob:
        flat = _flat(x)
        _, width, length = flat.shape
        if self.kind == "sinusoid":
            channels = np.arange(width)[:, None]
            rates = np.exp(-log(10_000) * (channels // 2 * 2) / width)
            return ops.reshape(flat + ops.cos(ops.positions(flat, 2) * rates - (1 - channels % 2) * pi / 2), x.shape)
        most = self.max_length or (scope.known_shape("weight") or [capacity(length)])[0]
        scope.require_size(length, f"it is longer than the {most} positions that are learnt (max_length)", most=most)
        weight = scope.parameter("weight", (most, width), Gaussian(0.02), decay_mult=1)[: capacity(length)]
        table = ops.broadcast(ops.rearrange(weight, [1, 0]), (ROWS, *weight.shape[::-1]))
        return ops.reshape(flat + ops.crop(table, [0] * 3, flat.shape), x.shape)
