"""What the operations know of the replay that they are in."""

from contextvars import ContextVar
from typing import NamedTuple

from minidl.graph import Blob
from minidl.layers.scope import Scope


class Context(NamedTuple):
    scope: Scope
    batch: int | None  # the number of rows, if the model's shapes spell it out
    casts: list[Blob]  # the integers made from floats
    magnitudes: list[Blob]  # one number for each row, or for all: see faults.py


CONTEXT: ContextVar[Context] = ContextVar("context")
