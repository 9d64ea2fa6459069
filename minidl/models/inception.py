"""Ismail Fawaz and others (2020), "InceptionTime: finding AlexNet for time series classification"."""

from dataclasses import dataclass
from functools import partial

from minidl.graph import Blob
from minidl.layers import BatchNorm, Block, Concat, Convolution, ElementWise, Layer, Pooling, Scope
from minidl.layers.fields import Count
from minidl.models.base import GLOROT, Architecture


@dataclass(frozen=True, kw_only=True)
class InceptionTime(Architecture):
    """For signals of any length: `depth` modules with a shortcut around each three, and the mean over time.

    A module has `n_filter` filters for each of `kernels`, and as many on a running maximum. This is one net; the
    paper averages the probabilities of five with different seeds.
    """

    n_filter: Count = 32
    kernels: tuple[int, ...] = (40, 20, 10)
    depth: Count = 6

    def check(self) -> None:
        super().check()
        self.require_tuple("kernels")

    def parts(self) -> list[Layer]:
        same = partial(Convolution, n_filter=self.n_filter, pad="same", bias=False, weight_init=GLOROT)
        branches = [same(name=f"branch{n}", bottoms="bottleneck", kernel=(k,)) for n, k in enumerate(self.kernels, 1)]
        module = [
            Bottleneck(name="bottleneck", n_filter=self.n_filter, kernel=(1,), bias=False, weight_init=GLOROT),
            *branches,
            Pooling(name="maximum", bottoms="input", kernel=(3,), stride=1, pad=1),
            same(name="pooled", kernel=(1,)),
            Concat(name="joined", bottoms=[*(branch.name for branch in branches), "pooled"]),
            BatchNorm(name="norm", neuron="relu"),
        ]
        layers: list[Layer] = []
        start, width = "input", self.n_filter * (len(branches) + 1)
        for n in range(1, self.depth + 1):
            layers.append(Block(name=f"module{n}", layers=module))
            if n % 3 == 0:
                layers += [
                    same(name=f"shortcut{n}", bottoms=start, n_filter=width, kernel=(1,)),
                    BatchNorm(name=f"norm{n}"),
                    ElementWise(name=(start := f"sum{n}"), bottoms=[f"module{n}", f"norm{n}"], neuron="relu"),
                ]
        return layers + self.pooled_scores()


@dataclass(frozen=True, kw_only=True)
class Bottleneck(Convolution):
    """Leaves a single channel as it is."""

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return x if x.ndim == 3 and x.shape[1] == 1 else super().forward(scope, x)
