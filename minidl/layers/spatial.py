"""Spatial axes, and where the windows of convolution and pooling lie along them."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from minidl.errors import ShapeError, TooShort, WiringError
from minidl.graph import ROWS, Blob, Shape, Window, ops
from minidl.graph.blob import length
from minidl.graph.primitives import Slice
from minidl.graph.shapes import capacities, ceil_div, describe
from minidl.graph.sizes import Size, capacity, greater, sizes_in
from minidl.layers.base import Layer
from minidl.layers.fields import Sizes
from minidl.layers.scope import Scope

Rounding = Literal["ceil", "floor", "caffe"]
MAX_RANK = 3


def per_axis(sizes: Any, rank: int) -> tuple[Any, ...]:
    return sizes if isinstance(sizes, tuple) else (sizes,) * rank


def along(x: Blob, axis: int, start: Any, size: Any, step: int = 1) -> Blob:
    """As `ops.crop`, on one axis."""
    corner, shape = resized((0,) * x.ndim, axis, start), resized(x.shape, axis, size)
    return (
        ops.crop(x, corner, shape) if step == 1 else Blob(Slice(shape, corner, resized((1,) * x.ndim, axis, step)), x)
    )


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def framed(x: Blob, corner: Shape, shape: Shape, value: float) -> Blob:
    """A blob of `shape` that holds `x` at `corner`, and `value` around it."""
    y = ops.crop(x, start := [-at for at in corner], shape)
    if value and any(sizes_in(shape)):
        return ops.where(ops.crop(ops.full(x.shape, 1), start, shape), y, value)
    if value and shape != x.shape:
        first = min(axis for axis, size in enumerate(shape) if size != x.shape[axis])
        sides = [(at, new - old - at) for at, new, old in zip(corner, shape, x.shape, strict=True)]
        return y + np.pad(np.zeros(x.shape[first:]), sides[first:], constant_values=value)
    return y


def padded(scope: Scope, x: Blob, axis: int, before: int, after: int, mode: str) -> Blob:
    """As `numpy.pad` on one axis, in the mode "edge" or "reflect"."""
    size = x.shape[axis]
    if mode == "reflect":
        if (width := max(before, after)) >= capacity(size):
            raise TooShort(f"axis {axis} of {describe(x.shape)} is too short to reflect {width} values.")
        scope.require_size(size, f"it is too short to reflect {width} values", least=width + 1)

    def border(width: int, edge: int, mirrored: int) -> Blob:
        if mode == "edge":
            return ops.broadcast(along(x, axis, edge, 1), resized(x.shape, axis, width))
        return along(x, axis, mirrored, width, step=-1)

    start = [border(before, 0, before)] if before else []
    end = [border(after, size - 1, size - 2)] if after else []
    return ops.concatenate([*start, x, *end], axis)


def places(x: Blob, axis: int) -> Any:
    """As `ops.positions`; but an array if the axis is fixed, so that arithmetic on it costs nothing in a step."""
    if isinstance(x.shape[axis], Size):
        return ops.positions(x, axis)
    return np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - axis - 1))


def cells(x: Blob, axis: int) -> Any:
    """The size of an axis, for any arithmetic: a number, or if it varies a blob with each row's own."""
    return length(size, x.ndim) if isinstance(size := x.shape[axis], Size) else size


def per_row(values: Blob, like: Blob) -> Blob:
    return ops.reshape(values, (ROWS, *[1] * (like.ndim - 1)))


def require_top_each(layer: Layer, *bottoms: Blob) -> None:
    if len(layer.tops) != len(bottoms):
        raise WiringError(f"it has {len(bottoms)} bottoms, and needs a name in `tops` for each.")


def alike(scope: Scope, mask: Blob, x: Blob, rank: int) -> Blob:
    """`mask`, whose last `rank` axes must be those of `x`."""
    mask = with_sizes(scope, mask, mask.shape[:-rank] + x.shape[-rank:])
    if mask.shape[-rank:] != x.shape[-rank:]:
        raise ShapeError(
            f"{describe(x.shape)} and {describe(mask.shape)} cannot be moved alike, since their last axes differ. "
            "A label for the whole row needs no moving: leave it out of the bottoms."
        )
    return mask


def with_sizes(scope: Scope, x: Blob, shape: Shape, apart: int | None = None, fix: str = "") -> Blob:
    """`x` with the sizes that vary in `shape`, but for the axis `apart`. Rows in which they differ are refused."""
    for axis, size in sizes_in(shape if x.ndim == len(shape) else ()):
        if axis != apart and (isinstance(x.shape[axis], Size) or x.shape[axis] == size.capacity):
            if not isinstance(gap := x.shape[axis] - size, Size) and gap:
                raise ShapeError(
                    f"{describe(x.shape)} and {describe(shape)} differ in every row. md.Crop(like=…) joins them."
                )
            scope.require_size(gap, f"two blobs that must match would differ in size{fix}", least=0, most=0)
            x = along(x, axis, 0, size)
    return x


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

    def window(
        self, scope: Scope, x: Blob, dilation: Sizes = 1, rounding: Rounding = "floor", fill: float = 0
    ) -> tuple[Blob, Window]:
        """A window has one padding for all rows. Where theirs differ, `x` comes back with it, made of `fill`."""
        size = self.spatial_size(x)
        kernel, stride, dilation = self.geometry(len(size), dilation)
        outs, pads = [], []
        for axis, (n, k, s, d) in enumerate(zip(size, kernel, stride, dilation, strict=True)):
            span = (k - 1) * d + 1
            if isinstance(self.pad, str):
                out, pad = ceil_div(n, s), span - 1 if self.pad == "causal" else _same_padding(n, span, s)
            else:
                pad = per_axis(self.pad, len(size))[axis]
                room = n + 2 * pad - span
                # Rounding up makes no empty window. Even the first may hang over, but by more than half is a mistake.
                overhang = 0 if rounding == "floor" else min(s - 1, span - pad - 1)
                out, least = (room + overhang) // s + 1, -overhang if rounding == "caffe" else -min(overhang, span // 2)
                if capacity(room) < least or (capacity(room) < 0 and rounding == "ceil" and self.is_width_first(size)):
                    raise self.misfit(size, dilation)
                scope.require_size(room, "it is too short", least=least)
                if rounding == "caffe" and not np.any(self.pad):
                    _refuse_empty_window(scope, ceil_div(room, s) + 1 - out)
            if isinstance(pad, Size):
                corner, shape = resized((0,) * x.ndim, axis + 2, pad), resized(x.shape, axis + 2, n + pad)
                x, pad = framed(x, corner, shape, fill), 0
            outs.append(out)
            pads.append(pad)
        return x, Window(x.shape[2:], tuple(outs), kernel, stride, tuple(pads), dilation)

    def misfit(self, size: Shape, dilation: Shape = ()) -> ShapeError:
        kernel, most = per_axis(self.kernel, len(size)), capacities(size)
        dilated = f" with dilation {dilation}" if set(dilation) - {1} else ""
        if dilated:
            fix = "Use a smaller kernel or dilation, or more padding."
        elif all(k <= n for k, n in zip(kernel[::-1], most, strict=True)):
            fix = f"Sizes follow the array's axes, while Mocha lists width first: write kernel={kernel[::-1]}."
        else:
            fix = f"Use a smaller kernel, such as {tuple(map(min, kernel, most))}, more padding, or less pooling."
        return TooShort(f"kernel={self.kernel}{dilated} does not fit in the spatial size {describe(size)}. {fix}")


def _same_padding(size: int, span: int, stride: int) -> int:
    """At the start. With a stride it may depend on the size."""
    if (most := (span - 1) // 2) == max(0, span - stride) // 2:
        return most
    return greater(span - 1 - (size - 1) % stride, 0) // 2


def _refuse_empty_window(scope: Scope, empty: int) -> None:
    why = "Caffe's last window is empty at this size, and gives no usable value"
    if empty == 1:
        raise ShapeError(f"{why}. Use `round_mode: FLOOR`, or another input size.")
    scope.require_size(empty, why, most=0)
