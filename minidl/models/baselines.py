"""Wang, Yan and Oates (2017), "Time series classification from scratch with deep neural networks"."""

from dataclasses import dataclass

from minidl.layers import BatchNorm, Convolution, Dropout, InnerProduct, Layer
from minidl.layers.fields import DropRatio
from minidl.models.base import GLOROT, Architecture


@dataclass(frozen=True, kw_only=True)
class MLP(Architecture):
    """Inner products with ReLU, for rows of any one shape.

    `dropout` follows each hidden layer. None gives the paper's: 0.1 of the input, 0.2 between, and 0.3 at the end.
    """

    hidden_dims: tuple[int, ...] = (500, 500, 500)
    dropout: DropRatio | None = None

    def check(self) -> None:
        super().check()
        self.require_tuple("hidden_dims")

    def parts(self) -> list[Layer]:
        first, between, last = (0.1, 0.2, 0.3) if self.dropout is None else (0, self.dropout, self.dropout)
        layers: list[Layer] = []
        for number, width in enumerate(self.hidden_dims, 1):
            layers += [
                Dropout(ratio=first if number == 1 else between),
                InnerProduct(name=f"hidden{number}", output_dim=width, neuron="relu", weight_init=GLOROT),
            ]
        return [
            *layers,
            Dropout(ratio=last),
            InnerProduct(name="scores", output_dim=self.output_dim, weight_init=GLOROT),
        ]


@dataclass(frozen=True, kw_only=True)
class FCN(Architecture):
    """For signals of any length: convolutions with batch norm and ReLU, and the mean over time."""

    n_filters: tuple[int, ...] = (128, 256, 128)
    kernels: tuple[int, ...] = (8, 5, 3)

    def check(self) -> None:
        super().check()
        self.require_tuple("n_filters", "kernels")
        self.require("kernels", len(self.kernels) == len(self.n_filters), f"one for each of n_filters={self.n_filters}")

    def parts(self) -> list[Layer]:
        layers: list[Layer] = []
        for n_filter, kernel in zip(self.n_filters, self.kernels, strict=True):
            layers += [
                Convolution(n_filter=n_filter, kernel=(kernel,), pad="same", bias=False, weight_init=GLOROT),
                BatchNorm(neuron="relu"),
            ]
        return layers + self.pooled_scores()
