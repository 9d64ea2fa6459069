"""Convolution and its transpose, in one, two or three dimensions."""

from dataclasses import dataclass

from minidl.errors import ShapeError, TooShort
from minidl.graph import Blob, Shape, Window, ops
from minidl.graph.shapes import capacities, describe
from minidl.layers.fields import Count, Sizes
from minidl.layers.scope import Scope
from minidl.layers.spatial import Sliding, per_axis
from minidl.layers.weighted import Weighted


@dataclass(frozen=True, kw_only=True)
class Convolution(Sliding, Weighted):
    """`n_filter` filters, slid without flipping. The weight is `(n_filter, channels / n_group, *kernel)`.

    `pad="same"` gives `ceil(size / stride)` outputs, with any odd padding at the end. `pad="causal"` gives as many,
    with all padding at the start, so that no output sees a later input. With `n_group`, each group of filters sees
    its own part of the channels; `n_group=channels` is a depthwise convolution.
    """

    n_filter: Count
    dilation: Sizes = 1
    n_group: Count = 1

    fixes_channels = True

    def check(self) -> None:
        super().check()
        self.require("n_filter", self.n_filter % self.n_group == 0, f"a multiple of n_group={self.n_group}")

    def spatial_size(self, x: Blob) -> Shape:
        size = super().spatial_size(x)
        if x.shape[1] % self.n_group:
            raise ShapeError(f"n_group={self.n_group} does not divide its {x.shape[1]} input channels.")
        return size

    def forward(self, scope: Scope, x: Blob) -> Blob:
        x, window = self.window(scope, x, self.dilation)
        weight = self.weight(scope, (self.n_filter, x.shape[1] // self.n_group, *window.kernel))
        return self.finish(scope, ops.convolve(x, weight, window, self.n_group))


@dataclass(frozen=True, kw_only=True)
class Deconvolution(Convolution):
    """The transpose of a convolution. The weight is `(channels, n_filter / n_group, *kernel)`.

    Each axis grows to `(size - 1) * stride + (kernel - 1) * dilation + 1 - 2 * pad`, or with `pad="same"` or
    `"causal"` to `size * stride`. With `tied_to`, the name or `param_key` of an earlier convolution, it uses that
    layer's weight and has only a bias of its own.
    """

    tied_to: str | None = None

    def forward(self, scope: Scope, x: Blob) -> Blob:
        window = self._grown(self.spatial_size(x))
        shape = (x.shape[1], self.n_filter // self.n_group, *window.kernel)
        weight = self.weight(scope, shape) if self.tied_to is None else scope.borrow(f"{self.tied_to}/weight")
        if weight.shape != shape:
            raise ShapeError(f"it needs a weight of shape {shape}, and that of {self.tied_to!r} is {weight.shape}.")
        return self.finish(scope, ops.deconvolve(x, weight, window, self.n_group))

    def _grown(self, out: Shape) -> Window:
        kernel, stride, dilation = self.geometry(len(out), self.dilation)
        whole = [(n - 1) * s + (k - 1) * d + 1 for n, k, s, d in zip(out, kernel, stride, dilation, strict=True)]
        if isinstance(self.pad, str):
            size = tuple(n * s for n, s in zip(out, stride, strict=True))
            pad = tuple(
                0 if self.pad == "causal" else max(0, reach - n) // 2 for reach, n in zip(whole, size, strict=True)
            )
        else:
            pad = per_axis(self.pad, len(out))
            size = tuple(reach - 2 * p for reach, p in zip(whole, pad, strict=True))
        if min(capacities(size)) < 1:
            raise TooShort(
                f"pad={self.pad} leaves nothing of an output of size {describe(tuple(whole))}. Use less padding."
            )
        return Window(size, out, kernel, stride, pad, dilation)
