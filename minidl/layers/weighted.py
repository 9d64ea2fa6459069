"""The arguments that all layers with a weight and a bias have in common, and the two simplest such layers."""

from dataclasses import dataclass
from math import prod

from minidl.errors import ShapeError
from minidl.graph import ROWS, Blob, Shape, ops
from minidl.graph.shapes import describe
from minidl.graph.sizes import Size, VariableSizeError
from minidl.layers.fields import Count, NonNegative
from minidl.layers.initializers import Start, Xavier
from minidl.layers.neurons import WithNeuron
from minidl.layers.scope import Scope


@dataclass(frozen=True, kw_only=True)
class Weighted(WithNeuron):
    """A layer with a weight and, unless `bias=False`, a bias.

    `weight_init` and `bias_init` are numbers, arrays or `minidl.initializers`. `weight_lr` and `bias_lr` multiply
    the method's rate, and `weight_decay_mult` and `bias_decay_mult` its weight decay. `l1` and `l2` add
    `l1 * sign(w) + l2 * w` to the weight's gradient. `max_norm` caps the length of each slice of the weight along
    its first axis. Layers with the same `param_key` share `<param_key>/weight` and `<param_key>/bias`, with the
    options of the first; training refuses other ones on a later layer.
    """

    bias: bool = True
    weight_init: Start = Xavier()  # noqa: RUF009 (immutable)
    bias_init: Start = 0.0
    weight_lr: NonNegative = 1.0
    bias_lr: NonNegative = 1.0
    weight_decay_mult: NonNegative = 1.0
    bias_decay_mult: NonNegative = 0.0
    l1: NonNegative = 0.0
    l2: NonNegative = 0.0
    max_norm: NonNegative | None = None
    param_key: str | None = None

    def weight(self, scope: Scope, shape: Shape, public_shape: Shape | None = None, name: str = "weight") -> Blob:
        return scope.parameter(
            name,
            shape,
            self.weight_init,
            key=self.param_key,
            public_shape=public_shape,
            lr_mult=self.weight_lr,
            decay_mult=self.weight_decay_mult,
            l1=self.l1,
            l2=self.l2,
            max_norm=self.max_norm,
        )

    def offset(self, scope: Scope, shape: Shape) -> Blob:
        return scope.parameter(
            "bias", shape, self.bias_init, key=self.param_key, lr_mult=self.bias_lr, decay_mult=self.bias_decay_mult
        )

    def finish(self, scope: Scope, y: Blob) -> Blob:
        """Add a bias to each channel, and apply the neuron."""
        if self.bias:
            y = y + ops.per_channel(self.offset(scope, y.shape[1:2]), y)
        return self.activate(scope, y)


@dataclass(frozen=True, kw_only=True)
class InnerProduct(Weighted):
    """`x @ weight.T + bias`, with each row of `x` flattened in C order. The weight is `(output_dim, inputs)`.

    With `tied_to`, the name or `param_key` of an earlier inner product, it uses the transpose of that weight and
    has only a bias of its own.
    """

    output_dim: Count
    tied_to: str | None = None

    fixes_channels = True

    def forward(self, scope: Scope, x: Blob) -> Blob:
        inputs = prod(x.shape[1:])
        if isinstance(inputs, Size):
            raise VariableSizeError(
                "it needs a fixed number of inputs. For a result at each position, use md.Convolution with kernel=1."
            )
        if self.tied_to is None:
            x = x if 2 <= x.ndim <= 5 else ops.reshape(x, (ROWS, inputs))
            weight = self.weight(scope, (self.output_dim, *x.shape[1:]), (self.output_dim, inputs))
            return self.finish(scope, ops.inner_product(x, weight))
        weight = scope.borrow(f"{self.tied_to}/weight")
        if (theirs := (weight.shape[0], prod(weight.shape[1:]))) != (inputs, self.output_dim):
            raise ShapeError(
                f"it maps {inputs} values to {self.output_dim}, but the transpose of the weight of {self.tied_to!r} "
                f"maps {theirs[0]} to {theirs[1]}."
            )
        y = ops.inner_product_back(ops.reshape(x, (ROWS, inputs)), weight)
        return self.finish(scope, ops.reshape(y, (ROWS, self.output_dim)))


@dataclass(frozen=True, kw_only=True)
class Scale(Weighted):
    """`x * scale + bias`, both learnt for each channel. The `weight_…` arguments apply to the scale.

    They may instead span `n_axes` axes from `axis` on, or with -1 all from there. `scale=False` leaves the bias alone.
    A second bottom, whose axes begin at `axis`, takes the place of the scale, or with `scale=False` is added.
    """

    scale: bool = True
    axis: int = 1
    n_axes: int = 1
    weight_init: Start = 1.0
    weight_decay_mult: NonNegative = 0.0

    def check(self) -> None:
        super().check()
        self.require_whole("axis", least=0)
        self.require_whole("n_axes", least=-1)

    def forward(self, scope: Scope, x: Blob, other: Blob | None = None) -> Blob:
        n_axes = other.ndim if other is not None else x.ndim - self.axis if self.n_axes < 0 else self.n_axes
        shape = x.shape[self.axis : self.axis + n_axes]
        if other is not None and other.shape != shape:
            raise ShapeError(f"{describe(other.shape)} does not match {describe(x.shape)} from axis {self.axis} on.")
        if len(shape) != n_axes or (ROWS in shape and (other is None or self.bias)):
            raise ShapeError(
                f"the {n_axes} axes from axis {self.axis} on, for which it learns values, must lie within a row."
            )

        def aligned(values: Blob) -> Blob:
            return ops.reshape(values, (1,) * self.axis + shape + (1,) * (x.ndim - self.axis - n_axes))

        if self.scale:
            x = x * aligned(self.weight(scope, shape or (1,), name="scale") if other is None else other)
        elif other is not None:
            x = x + aligned(other)
        return self.activate(scope, x + aligned(self.offset(scope, shape or (1,))) if self.bias else x)
