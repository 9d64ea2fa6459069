"""The geometry that convolution and pooling share, in any rank."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from minidl.graph.index import Index, Position


@dataclass(frozen=True)
class Geometry:
    """Holds sizes as Python's integers, in tuples. NumPy's would overflow, and print otherwise in generated code."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.integer):
                vars(self)[name] = int(value)
            elif isinstance(value, tuple | list):
                vars(self)[name] = tuple(int(each) if isinstance(each, np.integer) else each for each in value)


@dataclass(frozen=True)
class Window(Geometry):
    """Along each spatial axis, tap `t` of output `o` lies at input `o * stride + t * dilation - pad`.

    A tap that falls outside `size`, at either end, is padding. So `out` alone says how far the padding
    after the input goes.
    """

    size: tuple[int, ...]
    out: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    pad: tuple[int, ...]
    dilation: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        for size in (*self.kernel, *self.stride, *self.pad, *self.dilation):
            operator.index(size)  # only `size` and `out` may vary from row to row

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def pad_after(self) -> tuple[int, ...]:
        """How far the last window reaches past the end of the input."""
        axes = zip(self.size, self.out, self.kernel, self.stride, self.pad, self.dilation, strict=True)
        return tuple(max(0, (o - 1) * s + (k - 1) * d - p + 1 - n) for n, o, k, s, p, d in axes)

    def inputs(self, out: Sequence[Index], tap: Sequence[Index]) -> Position:
        """Where in the input a tap of an output lies."""
        axes = zip(out, tap, self.stride, self.dilation, self.pad, strict=True)
        return tuple(o * stride + t * dilation - pad for o, t, stride, dilation, pad in axes)

    def taps(self) -> Iterator[tuple[int, ...]]:
        """Every position in the kernel, in C order."""
        return itertools.product(*map(range, self.kernel))
