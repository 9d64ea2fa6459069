"""Lawhern and others (2018), "EEGNet: a compact convolutional network for EEG-based brain-computer interfaces"."""

from dataclasses import dataclass, replace
from functools import partial

from minidl.graph import Blob
from minidl.layers import BatchNorm, Convolution, Dropout, InnerProduct, Layer, Pooling, Scope
from minidl.layers.fields import Count, DropRatio
from minidl.models.base import GLOROT, Architecture


@dataclass(frozen=True, kw_only=True)
class EEGNet(Architecture):
    """For trials `(rows, electrodes, time)` or `(rows, 1, electrodes, time)` of one length, at least 32.

    It has `n_filter` filters in time, and `n_spatial` across the electrodes for each; the defaults are EEGNet-8,2.
    The paper makes `kernel` half the sampling rate, and lowers `dropout` to 0.25 for training across subjects.
    """

    n_filter: Count = 8
    n_spatial: Count = 2
    kernel: Count = 64
    dropout: DropRatio = 0.5

    def parts(self) -> list[Layer]:
        width = self.n_filter * self.n_spatial
        same = partial(Convolution, pad="same", bias=False, weight_init=GLOROT)

        def pooled(size: int) -> list[Layer]:
            mean = Pooling(kernel=(1, size), mode="mean", rounding="floor")
            return [BatchNorm(neuron="elu"), mean, Dropout(ratio=self.dropout)]

        return [
            same(name="temporal", n_filter=self.n_filter, kernel=(1, self.kernel)),
            BatchNorm(),
            AcrossElectrodes(name="spatial", n_filter=width, n_group=self.n_filter, bias=False, max_norm=1),
            *pooled(4),
            same(name="depthwise", n_filter=width, kernel=(1, 16), n_group=width),
            same(name="pointwise", n_filter=width, kernel=(1, 1)),
            *pooled(8),
            InnerProduct(name="scores", output_dim=self.output_dim, max_norm=0.25, weight_init=GLOROT),
        ]


@dataclass(frozen=True, kw_only=True)
class AcrossElectrodes(Convolution):
    """Its kernel spans the first spatial axis, whatever the size."""

    kernel: tuple[int, ...] = (1, 1)

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return Convolution.forward(replace(self, kernel=(int(x.shape[2]), 1)), scope, x)
