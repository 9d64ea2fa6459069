"""Activation functions, for a layer's `neuron` or for `Activation`."""

import math
from dataclasses import dataclass

from minidl.errors import ConfigError, did_you_mean
from minidl.graph import Blob, ops
from minidl.layers.base import Layer, Option
from minidl.layers.initializers import Initializer
from minidl.layers.scope import Scope
from minidl.text import brief

__all__ = ["ELU", "GELU", "Abs", "Exp", "LeakyReLU", "Neuron", "PReLU", "ReLU", "SiLU", "Sigmoid", "Softplus", "Tanh"]


@dataclass(frozen=True)
class Neuron(Option):
    """The base of the neurons: one function of each value."""

    def forward(self, scope: Scope, x: Blob) -> Blob:
        raise NotImplementedError


@dataclass(frozen=True)
class ReLU(Neuron):
    """`max(x, 0)`."""

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return ops.relu(x)


@dataclass(frozen=True)
class LeakyReLU(Neuron):
    """`x` where it is positive, else `slope * x`."""

    slope: float = 0.01

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return ops.where(x > 0, x, x * self.slope)


@dataclass(frozen=True)
class PReLU(Neuron):
    """A leaky ReLU that learns `<layer>/slope`: one for each channel, or with `shared` one for all."""

    init: float | Initializer = 0.25
    shared: bool = False
    lr: float = 1.0
    decay_mult: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.init, Initializer):
            self.require_number("init")

    def forward(self, scope: Scope, x: Blob) -> Blob:
        shape, key = (1,) if self.shared else x.shape[1:2] or (1,), getattr(scope.layer, "param_key", None)
        slope = scope.parameter("slope", shape, self.init, key=key, lr_mult=self.lr, decay_mult=self.decay_mult)
        return ops.where(x > 0, x, x * (ops.per_channel(slope, x) if x.ndim > 1 else slope))


@dataclass(frozen=True)
class ELU(Neuron):
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""

    alpha: float = 1.0

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return ops.where(x > 0, x, self.alpha * (ops.exp(ops.where(x > 0, 0, x)) - 1))


@dataclass(frozen=True)
class GELU(Neuron):
    """`x` times the normal distribution function of `x`."""

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return x * (0.5 + 0.5 * ops.erf(x * math.sqrt(0.5)))


@dataclass(frozen=True)
class SiLU(Neuron):
    """`x * sigmoid(beta * x)`."""

    beta: float = 1.0

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return x * ops.sigmoid(x * self.beta)


@dataclass(frozen=True)
class Sigmoid(Neuron):
    """`1 / (1 + exp(-x))`."""

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return ops.sigmoid(x)


@dataclass(frozen=True)
class Tanh(Neuron):
    """`tanh(x)`."""

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return ops.tanh(x)


@dataclass(frozen=True)
class Softplus(Neuron):
    """`log(1 + exp(x))`."""

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return softplus(x)


@dataclass(frozen=True)
class Exp(Neuron):
    """`exp(scale * x + shift)`."""

    scale: float = 1.0
    shift: float = 0.0

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return ops.exp(x * self.scale + self.shift)


@dataclass(frozen=True)
class Abs(Neuron):
    """`|x|`."""

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return abs(x)


def softplus(x: Blob) -> Blob:
    return ops.with_gradient(ops.relu(x) + ops.log(1 + ops.exp(-abs(x))), [x], lambda g: [g * ops.sigmoid(x)])


def safe_sqrt(x: Blob) -> Blob:
    """With a finite gradient at 0, for the length of a vector."""
    root = ops.sqrt(x)
    return ops.with_gradient(root, [x], lambda g: [0.5 * g / ops.where(root > 0, root, 1)])


BY_NAME: dict[str, type[Neuron]] = {
    kind.__name__.lower(): kind for kind in Neuron.__subclasses__() if kind is not LeakyReLU
} | {"leaky_relu": LeakyReLU}


@dataclass(frozen=True, kw_only=True)
class WithNeuron(Layer):
    """A layer whose result goes through `neuron`: None, a name such as `"relu"`, or one of `minidl.neurons`."""

    neuron: Neuron | str | None = None

    def check(self) -> None:
        if isinstance(self.neuron, str):
            if self.neuron not in BY_NAME:
                raise ConfigError(
                    f"{self}: there is no neuron {brief(self.neuron)}. {did_you_mean(self.neuron, BY_NAME)}"
                )
            self.settle("neuron", BY_NAME[self.neuron]())
        expected = 'None, a name such as "relu", or an object such as md.neurons.LeakyReLU(0.1)'
        self.require("neuron", isinstance(self.neuron, Neuron | None), expected)

    def activate(self, scope: Scope, x: Blob) -> Blob:
        return self.neuron.forward(scope, x) if isinstance(self.neuron, Neuron) else x


@dataclass(frozen=True, kw_only=True)
class Activation(WithNeuron):
    """A neuron on its own. Layers with the same `param_key` share a `PReLU`'s slope."""

    neuron: Neuron | str | None = "relu"
    param_key: str | None = None

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return self.activate(scope, x)
