"""The layer that holds an imported model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from minidl.graph import Blob
from minidl.interop.imported.records import Array, Input, Operation
from minidl.layers.base import Layer
from minidl.layers.scope import Scope


@dataclass(frozen=True, kw_only=True, repr=False)
class ImportedModel(Layer):
    """What `from_torch` and `from_onnx` return: `operations` from `inputs` to `outputs`, with their arrays.

    `training` has the operations for training, if they differ. `batch` is the number of rows if the model's shapes
    spell it out; any number can still be given.
    """

    inputs: Sequence[Input]
    outputs: Sequence[str]
    operations: Sequence[Operation]
    training: Sequence[Operation] | None = None
    arrays: Sequence[Array] = ()
    constants: Sequence[tuple[str, np.ndarray]] = ()
    batch: int | None = None
    fills_missing: Sequence[int] = ()  # the numbers of the inputs that may hold NaN
    start: dict[str, np.ndarray] = field(default_factory=dict, metadata={"start": True})  # the values of `arrays`

    fixes_channels = True

    def check(self) -> None:
        self.settle("inputs", tuple(Input(name, kind, tuple(shape)) for name, kind, shape in self.inputs))
        self.settle("arrays", tuple(Array(name, kind, tuple(shape)) for name, kind, shape in self.arrays))
        self.settle("constants", tuple(map(tuple, self.constants)))
        self.settle("outputs", tuple(self.outputs))
        self.settle("fills_missing", tuple(self.fills_missing))

    def forward(self, scope: Scope, x: Blob, *more: Blob) -> list[Blob]:
        from minidl.interop.imported.replay import forward

        return forward(self, scope, [x, *more])

    def __repr__(self) -> str:
        return f"<{self}: {len(self.operations):,} operations, bottoms={self.bottoms}, tops={self.tops}>"
