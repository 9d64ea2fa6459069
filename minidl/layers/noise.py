"""Layers that are random in training. What they draw follows from seed, name, iteration and position alone."""

from dataclasses import dataclass
from typing import Literal

from minidl.graph import ROWS, Blob, Shape, ops
from minidl.layers.base import Layer
from minidl.layers.fields import DropRatio, NonNegative, Number, Sizes
from minidl.layers.scope import Scope
from minidl.layers.spatial import per_axis


@dataclass(frozen=True, kw_only=True)
class RandomMask(Layer):
    """In training, zero the fraction `ratio` of the values, and leave the rest as they are."""

    ratio: DropRatio = 0.5

    def mask_shape(self, x: Blob) -> Shape:
        return x.shape

    def forward(self, scope: Scope, x: Blob) -> Blob:
        if not (scope.noisy and self.ratio):
            return x
        threshold = round(self.ratio * 2**24) / 2**24  # exact in float32, so that every backend drops the same values
        return x * (scope.uniform(self.mask_shape(x)) >= threshold)


@dataclass(frozen=True, kw_only=True)
class Dropout(RandomMask):
    """In training, zero the fraction `ratio` of the values and scale the rest by `1 / (1 - ratio)`.

    With `over="channels"`, each channel of a row is kept or dropped whole.
    """

    over: Literal["values", "channels"] = "values"

    def mask_shape(self, x: Blob) -> Shape:
        return x.shape if self.over == "values" else x.shape[:2] + (1,) * (x.ndim - 2)

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return super().forward(scope, x) * (1 / (1 - self.ratio)) if scope.noisy else x


@dataclass(frozen=True, kw_only=True)
class RandomNormal(Layer):
    """Normal noise, with `shape` for each row, and no bottoms. Outside training every value is `mean`."""

    shape: Sizes
    mean: Number = 0.0
    std: NonNegative = 1.0

    def forward(self, scope: Scope) -> Blob:
        shape = (ROWS, *per_axis(self.shape, 1))
        return scope.normal(shape) * self.std + self.mean if scope.noisy else ops.full(shape, self.mean)
