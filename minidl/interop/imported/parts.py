"""The inside of imported models, for `summary`, `profile` and `explain`. To all else a model is one layer."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from minidl.graph import Blob
from minidl.interop.imported.records import Operation

_SUBMODULE = re.compile(r"(.*) \((\w*)\)")  # as in `layer1.0.conv1 (Conv2d)`


@dataclass
class Part:
    """One operation of the imported `layer`, in the submodule or ONNX node at `path`. Its blobs have its `name`."""

    layer: str
    path: list[str]
    separator: str
    kind: str
    outputs: tuple[str, ...]
    blob: Blob | None = None  # its first result, if that has rows; in the kernels' order of axes
    shape: str = ""  # of that result, in the model's order

    @classmethod
    def of(cls, layer: str, operation: Operation) -> "Part":
        (table, _, kind), outputs = operation.name.partition("."), tuple(operation.outputs)
        if table == "onnx":
            return cls(layer, operation.where.strip("/").split("/"), "/", kind, outputs)
        found = _SUBMODULE.fullmatch(operation.where)
        return cls(layer, found[1].split(".") if found else [], ".", found[2] if found else "", outputs)

    @property
    def name(self) -> str:
        return self.name_at(len(self.path))

    def name_at(self, depth: int) -> str:
        """That of what it lies in, `depth` levels inside the layer."""
        return f"{self.layer}/{self.separator.join(self.path[:depth])}" if depth > 0 and self.path else self.layer

    def is_named(self, name: str) -> bool:
        own = (self.name_at(depth) for depth in range(len(self.path) + 1))
        return name in own or name.removeprefix(f"{self.layer}/") in self.outputs


Parts = dict[str, list[Part]]  # by layer, in running order

RECORDED: ContextVar[Parts | None] = ContextVar("recorded", default=None)


@contextmanager
def recording() -> Iterator[Parts]:
    """Gets the parts of each model that is wired inside."""
    parts: Parts = {}
    token = RECORDED.set(parts)
    try:
        yield parts
    finally:
        RECORDED.reset(token)
