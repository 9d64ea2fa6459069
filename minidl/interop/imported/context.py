"""What the operations know of the replay that they are in."""

from contextvars import ContextVar
from typing import NamedTuple

from minidl.layers.scope import Scope


class Context(NamedTuple):
    scope: Scope
    batch: int | None = None  # the number of rows, if the model's shapes spell it out


CONTEXT: ContextVar[Context] = ContextVar("context")
