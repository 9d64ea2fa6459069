"""What every layer is: an immutable description with one method, `forward`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from minidl.arguments import Checked, is_number
from minidl.errors import ConfigError
from minidl.graph import Blob
from minidl.layers.fields import check_fields, require_names
from minidl.text import brief

Phase = Literal["train", "test"]


@dataclass(frozen=True, kw_only=True)
class Layer(Checked):
    """A step from the blobs named in `bottoms` to those named in `tops`.

    `name` defaults to the class in lower case and a count within the list, as in `convolution2`. `tops` defaults to
    `[name]`. In a layer with one input, `bottoms` defaults to the first top of the layer before it in the same phase.
    A bare string is a list of one. `phase` is `"train"`, `"test"`, or None for both.
    """

    name: str = None  # type: ignore[assignment]  # until the layer is in a net
    bottoms: Sequence[str] = ()
    tops: Sequence[str] = ()
    phase: Phase | None = None

    keeps_values: ClassVar[bool] = False
    """Whether each top only rearranges the matching bottom, so that labels are still labels after it."""

    fixes_channels: ClassVar[bool] = False
    """Whether axis 1 of its tops is known to hold the channels, even if its bottoms are raw data."""

    blob_arguments: ClassVar[tuple[str, ...]] = ()
    """The fields that may name a blob which the layer needs besides its bottoms, such as for its shape."""

    within: ClassVar[tuple[str, ...]] = ()
    """For a part of an opened block: the full names of the blocks around it, the outermost first."""

    _bools_are_numbers = True

    def __init_subclass__(cls) -> None:
        """Keep @dataclass from writing its own `==` and hash, which fail on arrays."""
        cls.__eq__, cls.__hash__ = cls.__eq__, cls.__hash__  # type: ignore[method-assign]

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and all(
            _equal(getattr(self, field.name), getattr(other, field.name)) for field in fields(self)
        )

    def __hash__(self) -> int:
        return hash((type(self), self.name))

    def __post_init__(self) -> None:
        self.require("name", isinstance(self.name, str | None) and self.name != "", "a string that is not empty")
        require_names(self, "bottoms")
        require_names(self, "tops")
        self.settle("tops", self.tops or ((self.name,) if self.name else ()))
        check_fields(self)
        self.check()

    def check(self) -> None:
        """Refuse arguments that cannot be right, with `require`, and put the others in one form, with `settle`."""

    if TYPE_CHECKING:  # each layer has its own number of bottoms
        forward: ClassVar[Callable[..., Any]]
    else:

        def forward(self, scope, *bottoms: Blob) -> Blob | Sequence[Blob]:
            """The tops, given a `Scope` and one blob for each bottom."""
            raise ConfigError("it has no method `forward(self, scope, x)`.")

    def passes_on(self, bottom: int) -> bool:
        """As `keeps_values`, for the bottom at this index alone."""
        return self.keeps_values

    @property
    def consults(self) -> tuple[str, ...]:
        """The blobs that its `blob_arguments` name."""
        return tuple(filter(None, (getattr(self, argument) for argument in self.blob_arguments)))

    def __str__(self) -> str:
        return type(self).__name__ + ("" if self.name is None else f" {brief(self.name)}")


@dataclass(frozen=True)
class Option(Checked):
    """What a layer takes as an argument, such as a neuron. Each field that is declared as a float must be finite."""

    _bools_are_numbers = True

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self) if field.type is float):
            self.require(name, isinstance(value := getattr(self, name), bool) or is_number(value), "a finite number")
        check_fields(self)


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    return a is b or bool(np.array_equal(a, b) if isinstance(a, np.ndarray) or isinstance(b, np.ndarray) else a == b)
