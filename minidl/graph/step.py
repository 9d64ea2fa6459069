"""What a backend compiles: one step of training or prediction."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from minidl.errors import ConfigError
from minidl.graph.blob import Blob, made_by, ordered
from minidl.graph.primitives import Feed, Variable
from minidl.graph.shapes import Shape


@dataclass(frozen=True)
class Step:
    """Named results, and the next value of some variables by name. All are computed from the old values."""

    outputs: Mapping[str, Blob]
    updates: Mapping[str, Blob] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for blob in (*self.outputs.values(), *self.updates.values()):
            if blob.scan:
                raise ConfigError(
                    f"The layer {blob.origin.layer!r} uses a blob from inside a scan outside it. Return that blob from "
                    "the scan's step, as a carry or an output."
                )

    def blobs(self) -> list[Blob]:
        """All that the step needs, each after its inputs."""
        return ordered([*self.outputs.values(), *self.updates.values()])

    def feeds(self) -> dict[str, Shape]:
        return {blob.primitive.name: blob.shape for blob in self.blobs() if isinstance(blob.primitive, Feed)}

    def variables(self) -> dict[str, Shape]:
        read = {blob.primitive.name: blob.shape for blob in self.blobs() if isinstance(blob.primitive, Variable)}
        return read | {name: blob.shape for name, blob in self.updates.items()}

    def rewritten(self, rule: Callable[[Blob], Blob]) -> "Step":
        """The step with each blob replaced by `rule(blob)`, which sees inputs that are already replaced."""
        new: dict[Blob, Blob] = {}
        for blob in self.blobs():
            inputs = tuple(new[each] for each in blob.inputs)
            with made_by(blob.origin):
                new[blob] = rule(blob if inputs == blob.inputs else Blob(blob.primitive, *inputs))
        return Step(
            {name: new[blob] for name, blob in self.outputs.items()},
            {name: new[blob] for name, blob in self.updates.items()},
        )
