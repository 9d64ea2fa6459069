"""How convolution and pooling read their input: which axes are spatial, and where the windows lie."""

from dataclasses import dataclass

from minidl.errors import ShapeError
from minidl.graph import ROWS, Blob, Shape, Window, ops
from minidl.graph.primitives import describe
from minidl.layers.base import Layer
from minidl.layers.scope import Scope

Sizes = int | tuple[int, ...]
MAX_RANK = 3


def per_axis(sizes: Sizes, rank: int) -> tuple[int, ...]:
    return sizes if isinstance(sizes, tuple) else (sizes,) * rank


def last_axes(scope: Scope, x: Blob, argument: str, sizes: Sizes) -> tuple[int, ...]:
    """One size for each of the last axes of `x`. One number is for all spatial axes, if it is clear which they are."""
    rank = max(1, x.ndim - 2)
    if isinstance(sizes, int) and not scope.channels_known and 2 < x.ndim < 2 + MAX_RANK and x.shape[1] > 1:
        raise ShapeError(
            f"{argument}={sizes} does not say how many axes of {describe(x.shape)} are spatial. Write "
            f"{argument}={(sizes,) * rank} for {x.shape[1]} channels, or {argument}={(sizes,) * (rank + 1)} for one."
        )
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
            self.require("pad", self.pad == "same", '"same", a whole number or a tuple')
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

    def reads_one_channel(self, shape: Shape) -> bool:
        return len(shape) == 1 + (self.rank or 1)

    def channels_first(self, scope: Scope, x: Blob) -> Blob:
        """`x` as `(rows, channels, *spatial)`. Raw data that could be read in two ways is refused."""
        rank, raw = self.rank or x.ndim - 2, not scope.channels_known
        if self.reads_one_channel(x.shape) and (raw or x.ndim == 2):
            x = ops.reshape(x, (ROWS, 1, *x.shape[1:]))
        elif x.ndim != rank + 2 or not 1 <= rank <= MAX_RANK:
            fix = " To read it as one channel, put md.Channels(axis=None) first." if x.ndim == rank + 1 else ""
            spatial = "1 to 3" if self.rank is None else rank
            raise ShapeError(
                f"kernel={self.kernel} needs rows, channels and {spatial} spatial axes, not {describe(x.shape)}.{fix}"
            )
        elif raw:
            last_axes(scope, x, "kernel", per_axis(self.kernel, rank) if self.rank else self.kernel)
            self._refuse_channels_last(x.shape)
        if raw and self._is_width_first(x.shape[2:]):
            raise self._misfit(x.shape[2:])
        return x

    def _refuse_channels_last(self, shape: Shape) -> None:
        channels, last = shape[1], shape[-1]
        if channels > 4 and channels >= 4 * last and per_axis(self.kernel, 1)[-1] > 1:
            raise ShapeError(
                f"{describe(shape)} looks as if its {last} channels come last, and would be read as {channels} "
                "channels. If they do, put md.Channels(name=…, axis=-1) before this layer; if not, "
                "md.Channels(name=…, axis=1)."
            )

    def _is_width_first(self, size: Shape) -> bool:
        def slides_on_nothing(kernel: Shape) -> bool:
            return any(n == 1 < k for n, k in zip(size, kernel, strict=True))

        kernel = per_axis(self.kernel, len(size))
        return slides_on_nothing(kernel) and not slides_on_nothing(kernel[::-1])

    def geometry(self, rank: int, dilation: Sizes) -> list[Shape]:
        return [per_axis(each, rank) for each in (self.kernel, self.stride or self.kernel, dilation)]

    def window(self, size: Shape, dilation: Sizes = 1, round_up: bool = False) -> Window:
        kernel, stride, dilation = self.geometry(len(size), dilation)
        outs, pads = [], []
        for axis, (n, k, s, d) in enumerate(zip(size, kernel, stride, dilation, strict=True)):
            span = (k - 1) * d + 1
            if isinstance(self.pad, str):
                out = -(-n // s)
                pad = max(0, (out - 1) * s + span - n) // 2
            else:
                pad = per_axis(self.pad, len(size))[axis]
                room = n + 2 * pad - span
                out = room // s + 1
                out += round_up and room % s > 0 and out * s < n + pad  # unless that window would be empty
                # Rounding up lets even the first window hang over, but by more than half it is a mistake.
                if out < 1 or -room > span / 2 or (room < 0 and self._is_width_first(size)):
                    raise self._misfit(size, dilation)
            outs.append(out)
            pads.append(pad)
        return Window(size, tuple(outs), kernel, stride, tuple(pads), dilation)

    def _misfit(self, size: Shape, dilation: Shape = ()) -> ShapeError:
        kernel = per_axis(self.kernel, len(size))
        dilated = f" with dilation {dilation}" if set(dilation) - {1} else ""
        if dilated:
            fix = "Use a smaller kernel or dilation, or more padding."
        elif all(k <= n for k, n in zip(kernel[::-1], size, strict=True)):
            fix = f"Sizes follow the array's axes, while Mocha lists width first: write kernel={kernel[::-1]}."
        else:
            fix = f"Use a smaller kernel, such as {tuple(map(min, kernel, size))}, more padding, or less pooling."
        return ShapeError(f"kernel={self.kernel}{dilated} does not fit in the spatial size {size}. {fix}")
