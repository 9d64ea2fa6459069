"""What an imported model is made of. A file holds each as a plain list."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from minidl.graph import Shape

OFFSET = " offset"
"""After an input's name: the array that is subtracted from it in float64, as the data is read."""


class Operation(NamedTuple):
    """One step of a model. Its `name` is a table's and an entry's, as in `"aten.conv2d"`.

    In `inputs` a string names a value, `""` is None, a list holds more inputs, `{"text": …}` is that string, and
    anything else is itself. `attributes` are keyword arguments.
    """

    name: str
    inputs: Sequence[Any]
    outputs: Sequence[str]
    attributes: Mapping[str, Any]
    where: str


class Input(NamedTuple):
    name: str
    kind: Literal["float", "int", "bool"]
    shape: Sequence[int | None]  # of one row; None where any size will do


class Array(NamedTuple):
    """A parameter, `"learnt"` or `"fixed"`; or `"state"`, such as a running statistic."""

    name: str
    kind: Literal["learnt", "fixed", "state"]
    shape: Shape


def names_in(inputs: Any) -> Iterator[str]:
    """Those of the values in `Operation.inputs`."""
    if isinstance(inputs, str):
        yield inputs
    elif isinstance(inputs, list | tuple):
        for each in inputs:
            yield from names_in(each)
