"""What every layer is: an immutable description with one method, `forward`."""

from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from minidl.errors import ConfigError, did_you_mean
from minidl.graph import Blob, Shape

Phase = Literal["train", "test"]


class _KeywordsChecked(type):
    """Answers a mistyped or missing argument with the fix, before the dataclass raises a bare TypeError."""

    def __call__(cls, *positional: Any, **given: Any) -> Any:
        known = {field.name: field for field in fields(cls) if field.init}  # type: ignore[arg-type]
        layer = f"{cls.__name__} {given['name']!r}" if "name" in given else cls.__name__
        if positional:
            raise ConfigError(f"{layer} takes keyword arguments only, as in {cls.__name__}(name=…).")
        for argument in given:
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

    def __post_init__(self) -> None:
        self.require("name", isinstance(self.name, str) and self.name != "", "a string that is not empty")
        self.require("phase", self.phase in ("train", "test", None), '"train", "test" or None')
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

    def channel_axis(self, shape: Shape) -> int | None | Literal["unknown"]:
        """Where this layer takes the channels of raw data to be; None if it reads all of it as one channel."""
        return "unknown"

    def require(self, argument: str, holds: object, expected: str) -> None:
        if not holds:
            raise ConfigError(f"{self}: {argument}={getattr(self, argument)!r} must be {expected}.")

    def settle(self, argument: str, value: object) -> None:
        """Replace an argument by its usual form. Only for `check`: a layer never changes afterwards."""
        object.__setattr__(self, argument, value)

    def __str__(self) -> str:
        return f"{type(self).__name__} {self.name!r}"
