"""Spatial axes, and where the windows of convolution and pooling lie along them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from minidl.errors import ShapeError
from minidl.graph import Blob, Shape, Window, ops
from minidl.graph.shapes import describe
from minidl.layers.base import Layer

Sizes = int | tuple[int, ...]
Rounding = Literal["ceil", "floor", "caffe"]
MAX_RANK = 3


def per_axis(sizes: Sizes, rank: int) -> tuple[int, ...]:
    return sizes if isinstance(sizes, tuple) else (sizes,) * rank


def along(x: Blob, axis: int, start: int, size: int) -> Blob:
    """As `ops.crop`, on one axis."""
    return ops.crop(x, [start * (each == axis) for each in range(x.ndim)], resized(x.shape, axis, size))


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def need_axes(x: Blob, least: int) -> None:
    if x.ndim < least:
        axes = "(rows, channels, *spatial)" if least > 2 else "(rows, channels, …)"
        raise ShapeError(f"it needs {axes}, not {describe(x.shape)}. md.Channels(axis=None) adds a channel axis.")


def last_axes(x: Blob, argument: str, sizes: Sizes) -> tuple[int, ...]:
    """One size for each of the last axes of `x`. One number is for all spatial axes."""
    rank = max(1, x.ndim - 2)
    if not 0 < len(per_axis(sizes, rank)) < x.ndim:
        raise ShapeError(f"{argument}={sizes} does not fit the axes within the rows of {describe(x.shape)}.")
    return per_axis(sizes, rank)


@dataclass(frozen=True, kw_only=True)
class Sliding(Layer):
    """A layer that slides `kernel` over one, two or three spatial axes."""

    kernel: Sizes
    stride: Sizes | None = 1  # None: the same as the kernel
    pad: Sizes | str = 0

    def check(self) -> None:
        super().check()
        self.require_sizes("kernel")
        if self.stride is not None:
            self.require_sizes("stride")
        if isinstance(self.pad, str):
            self.require("pad", self.pad in ("same", "causal"), '"same", "causal", a whole number or a tuple')
        else:
            self.require_sizes("pad", least=0)
        for argument, sizes in self._tuples().items():
            self.require(argument, 1 <= len(sizes) <= MAX_RANK, "one number, or a tuple for 1, 2 or 3 spatial axes")
            self.require(argument, len(sizes) == self.rank, f"one number, or {self.rank} like the other arguments")

    def _tuples(self) -> dict[str, tuple[int, ...]]:
        given = {name: getattr(self, name, 1) for name in ("kernel", "stride", "pad", "dilation")}
        return {name: sizes for name, sizes in given.items() if isinstance(sizes, tuple)}

    @property
    def rank(self) -> int | None:
        """The number of spatial axes, if the arguments give it."""
        return next(map(len, self._tuples().values()), None)

    def spatial_size(self, x: Blob) -> Shape:
        rank = self.rank or x.ndim - 2
        if x.ndim != rank + 2 or not 1 <= rank <= MAX_RANK:
            fix = " To read it as one channel, put md.Channels(axis=None) first." if x.ndim == rank + 1 else ""
            spatial = "1 to 3" if self.rank is None else rank
            raise ShapeError(
                f"kernel={self.kernel} needs rows, channels and {spatial} spatial axes, not {describe(x.shape)}.{fix}"
            )
        return x.shape[2:]

    def is_width_first(self, size: Shape) -> bool:
        def slides_on_nothing(kernel: Shape) -> bool:
            return any(n == 1 < k for n, k in zip(size, kernel, strict=True))

        kernel = per_axis(self.kernel, len(size))
        return slides_on_nothing(kernel) and not slides_on_nothing(kernel[::-1])

    def geometry(self, rank: int, dilation: Sizes) -> list[Shape]:
        return [per_axis(each, rank) for each in (self.kernel, self.stride or self.kernel, dilation)]

    def window(self, size: Shape, dilation: Sizes = 1, rounding: Rounding = "floor") -> Window:
        kernel, stride, dilation = self.geometry(len(size), dilation)
        outs, pads = [], []
        for axis, (n, k, s, d) in enumerate(zip(size, kernel, stride, dilation, strict=True)):
            span = (k - 1) * d + 1
            if isinstance(self.pad, str):
                out = -(-n // s)
                pad = span - 1 if self.pad == "causal" else max(0, (out - 1) * s + span - n) // 2
            else:
                pad = per_axis(self.pad, len(size))[axis]
                room = n + 2 * pad - span
                out = room // s + 1
                partial = rounding != "floor" and room % s > 0
                if partial and out * s < n + pad:  # no window is ever empty
                    out += 1
                elif partial and rounding == "caffe" and not np.any(self.pad):
                    raise ShapeError(
                        f"with the kernel {kernel} and the stride {stride}, Caffe's last window in the size {size} is "
                        "empty, and gives no usable value. Use `round_mode: FLOOR`, or another input size."
                    )
                # Rounding up lets even the first window hang over, but by more than half it is a mistake.
                unlikely = -room > span / 2 or (room < 0 and self.is_width_first(size))
                if out < 1 or (unlikely and rounding != "caffe"):
                    raise self.misfit(size, dilation)
            outs.append(out)
            pads.append(pad)
        return Window(size, tuple(outs), kernel, stride, tuple(pads), dilation)

    def misfit(self, size: Shape, dilation: Shape = ()) -> ShapeError:
        kernel = per_axis(self.kernel, len(size))
        dilated = f" with dilation {dilation}" if set(dilation) - {1} else ""
        if dilated:
            fix = "Use a smaller kernel or dilation, or more padding."
        elif all(k <= n for k, n in zip(kernel[::-1], size, strict=True)):
            fix = f"Sizes follow the array's axes, while Mocha lists width first: write kernel={kernel[::-1]}."
        else:
            fix = f"Use a smaller kernel, such as {tuple(map(min, kernel, size))}, more padding, or less pooling."
        return ShapeError(f"kernel={self.kernel}{dilated} does not fit in the spatial size {size}. {fix}")
