"""What every layer is: an immutable description with one method, `forward`."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import MISSING, dataclass, fields
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from minidl.arguments import is_whole
from minidl.errors import ConfigError, did_you_mean
from minidl.graph import Blob, Shape

Phase = Literal["train", "test"]
ChannelAxis = int | Literal["unknown"] | None  # None: all of a row is one channel
Downstream = Callable[[Shape], ChannelAxis]


class _KeywordsChecked(type):
    """Answers a mistyped or missing argument with the fix, before the dataclass raises a bare TypeError."""

    def __call__(cls, *positional: Any, **given: Any) -> Any:
        known = {field.name: field for field in fields(cls) if field.init}  # type: ignore[arg-type]
        layer = f"{cls.__name__} {given['name']!r}" if "name" in given else cls.__name__
        if positional:
            raise ConfigError(f"{layer} takes keyword arguments only, as in {cls.__name__}(name=…).")
        for argument in given:
            if argument not in known and "__dataclass_fields__" not in vars(cls):
                raise ConfigError(
                    f"{layer} has no argument {argument!r}. Declare it as a field, `{argument}: …`, and put "
                    "@dataclass(frozen=True, kw_only=True) above the class."
                )
            if argument not in known:
                raise ConfigError(f"{layer} has no argument {argument!r}. {did_you_mean(argument, known)}")
        for name, field in known.items():
            if name not in given and field.default is MISSING and field.default_factory is MISSING:
                raise ConfigError(f"{layer} needs the argument `{name}`.")
        return super().__call__(**given)


@dataclass(frozen=True, kw_only=True)
class Layer(metaclass=_KeywordsChecked):
    """A step from the blobs named in `bottoms` to those named in `tops`.

    `tops` defaults to `[name]`. In a layer with one input, `bottoms` defaults to the first top of the layer
    before it in the same phase. A bare string is a list of one. `phase` is `"train"`, `"test"`, or None for both.
    """

    name: str
    bottoms: Sequence[str] = ()
    tops: Sequence[str] = ()
    phase: Phase | None = None

    fixes_channels: ClassVar[bool] = False
    """Whether axis 1 of the tops is known to be the channels, even if the bottoms are raw data."""

    keeps_values: ClassVar[bool] = False
    """Whether each top only rearranges the matching bottom, so that labels are still labels after it."""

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
        self.require("name", isinstance(self.name, str) and self.name != "", "a string that is not empty")
        self.require_one_of("phase", "train", "test", None)
        for argument in ("bottoms", "tops"):
            given = getattr(self, argument)
            names = () if given is None else (given,) if isinstance(given, str) else given
            valid = isinstance(names, list | tuple) and all(isinstance(name, str) and name for name in names)
            self.require(argument, valid, "a blob's name or a list of names")
            self.settle(argument, tuple(names))
        self.settle("tops", self.tops or (self.name,))
        self.check()

    def check(self) -> None:
        """Refuse arguments that cannot be right, with `require`, and put the others in one form, with `settle`."""

    if TYPE_CHECKING:  # each layer has its own number of bottoms
        forward: ClassVar[Callable[..., Any]]
    else:

        def forward(self, scope, *bottoms: Blob) -> Blob | Sequence[Blob]:
            """The tops, given a `Scope` and one blob for each bottom."""
            raise ConfigError("it has no method `forward(self, scope, x)`.")

    @property
    def consults(self) -> tuple[str, ...]:
        """Blobs besides the bottoms whose shapes the layer needs."""
        return ()

    def channel_axis(self, shape: Shape, downstream: Downstream) -> ChannelAxis:
        """Which axis of raw data this layer, or else the layers after it, will take for the channels."""
        return "unknown" if self.fixes_channels else downstream(shape)

    def require(self, argument: str, holds: object, expected: str) -> None:
        if not holds:
            raise ConfigError(f"{self}: {argument}={getattr(self, argument)!r} must be {expected}.")

    def require_one_of(self, argument: str, *choices: object) -> None:
        value = getattr(self, argument)
        self.require(argument, isinstance(value, Hashable) and value in choices, " or ".join(map(repr, choices)))

    def require_number(self, *arguments: str, least: float = -math.inf, most: float = math.inf) -> None:
        for argument in arguments:
            value = getattr(self, argument)
            valid = isinstance(value, Real) and math.isfinite(value) and least <= float(value) <= most
            self.require(argument, valid, f"a finite number{_bounds(least, most)}")
            self.settle(argument, float(value))

    def require_whole(self, *arguments: str, least: float = 1) -> None:
        for argument in arguments:
            value = getattr(self, argument)
            self.require(argument, is_whole(value, least), f"a whole number{_bounds(least)}")
            self.settle(argument, int(value))

    def require_sizes(self, *arguments: str, least: float = 1) -> None:
        """Each is one whole number, or a tuple of them."""
        for argument in arguments:
            value = getattr(self, argument)
            several = isinstance(value, list | tuple) or np.ndim(value) == 1
            valid = all(is_whole(size, least) for size in value) if several else is_whole(value, least)
            self.require(argument, valid, f"a whole number{_bounds(least)}, or a tuple of such")
            self.settle(argument, tuple(map(int, value)) if several else int(value))

    def require_numbers(self, *arguments: str) -> None:
        """Each is a number, or an array of which the layer keeps a copy."""
        for argument in arguments:
            value = getattr(self, argument)
            try:
                array = np.array(value, float)
            except (TypeError, ValueError):
                array = np.array(math.nan)
            self.require(argument, array.size and np.isfinite(array).all(), "a finite number, or an array of such")
            array.flags.writeable = False
            self.settle(argument, array if array.ndim else float(array))

    def settle(self, argument: str, value: object) -> None:
        """Replace an argument by its usual form. Only for `check`: a layer never changes afterwards."""
        object.__setattr__(self, argument, value)

    def __str__(self) -> str:
        return f"{type(self).__name__} {self.name!r}"


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    return a is b or bool(np.array_equal(a, b) if isinstance(a, np.ndarray) or isinstance(b, np.ndarray) else a == b)


def _bounds(least: float, most: float = math.inf) -> str:
    if most < math.inf:
        return f" from {least} to {most}"
    return f" of at least {least}" if least > -math.inf else ""
