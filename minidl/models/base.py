"""What the models have in common."""

from dataclasses import dataclass

from minidl.layers import Block, GlobalPooling, InnerProduct, Layer, initializers
from minidl.layers.fields import Count

GLOROT = initializers.Xavier("mean")  # how weights start in Keras, which most of the papers used


@dataclass(frozen=True, kw_only=True)
class Architecture(Block):
    """A block whose last layer, `scores`, has `output_dim` outputs."""

    output_dim: Count

    def require_tuple(self, *arguments: str) -> None:
        """Of one or more whole numbers. A single number becomes a tuple of one."""
        self.require_sizes(*arguments)
        for argument in arguments:
            sizes = getattr(self, argument)
            self.require(argument, sizes, "one or more whole numbers")
            self.settle(argument, sizes if isinstance(sizes, tuple) else (sizes,))

    def pooled_scores(self) -> list[Layer]:
        return [
            GlobalPooling(name="features"),
            InnerProduct(name="scores", output_dim=self.output_dim, weight_init=GLOROT),
        ]
