"""The one way to check arguments. A check returns the value in its usual form, or raises a `ConfigError`.

The functions take a value, and name its `owner`: an object, a text such as "predict", or None. `Checked` offers the
same checks on an object's attributes, by name.
"""

import functools
import inspect
import math
import os
from abc import ABCMeta
from collections.abc import Callable, Hashable, Iterable
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar, ParamSpec, TypeVar

import numpy as np

from minidl.errors import CallError, ConfigError, did_you_mean
from minidl.text import brief

PathLike = str | os.PathLike[str]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def require(owner: object, name: str, value: object, holds: object, expected: str) -> None:
    if not holds:
        raise ConfigError(f"{'' if owner is None else f'{_title(owner)}: '}{name}={brief(value)} must be {expected}.")


def is_number(value: Any) -> bool:
    try:
        return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    except OverflowError:  # an integer beyond the range of floats
        return False


def is_whole(value: Any, least: float = 1, most: float = math.inf) -> bool:
    """1e4 counts as whole."""
    return is_number(value) and value == int(value) and least <= value <= most


def whole(owner: object, name: str, value: Any, least: float = 1, most: float = math.inf) -> int:
    require(owner, name, value, is_whole(value, least, most), f"a whole number{_bounds(least, most)}")
    return int(value)


def number(
    owner: object,
    name: str,
    value: Any,
    least: float = -math.inf,
    most: float = math.inf,
    above: float = -math.inf,
    below: float = math.inf,
) -> float:
    valid = is_number(value) and least <= value <= most and above < value < below
    require(owner, name, value, valid, f"a finite number{_bounds(least, most, above, below)}")
    return float(value)


def one_of(owner: object, name: str, value: Any, *choices: object) -> None:
    require(owner, name, value, isinstance(value, Hashable) and value in choices, " or ".join(map(repr, choices)))


def as_path(path: PathLike, argument: str = "path") -> Path:
    valid = isinstance(path, str | os.PathLike) and os.fspath(path) and "\0" not in os.fsdecode(path)
    require(None, argument, path, valid, "the path of a file or folder")
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser fails on a name such as "~run"


def listed(given: Any) -> list[Any]:
    """One item stands for a list of one, and None for an empty list."""
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def checked(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes a function or method answer a mistyped or missing argument with the fix. It adds one stack frame."""

    @functools.wraps(function)
    def call(*positional: Arguments.args, **given: Arguments.kwargs) -> Result:
        try:
            return function(*positional, **given)
        except TypeError:
            _check_call(function.__qualname__, inspect.signature(function), positional, given)
            raise

    return call


class _CheckedType(ABCMeta):
    """As `checked`, for a class. Wrapping `__init__` would not do: @dataclass writes it after the class is made."""

    def __call__(cls, *positional: Any, **given: Any) -> Any:
        try:
            return super().__call__(*positional, **given)
        except TypeError:
            owner = f"{cls.__name__} {brief(given['name'])}" if "name" in given else cls.__name__
            undeclared = "__init__" not in vars(cls) and given.keys() & inspect.get_annotations(cls)
            if undeclared and hasattr(cls, "__dataclass_fields__"):
                raise CallError(
                    f"{owner} has no argument {min(undeclared)!r}. To make it a field, put "
                    "@dataclass(frozen=True, kw_only=True) above the class."
                ) from None
            _check_call(owner, cls.__signature__, positional, given)
            raise

    @property
    def __signature__(cls) -> inspect.Signature:
        """What `help` and editors show, in place of the signature of `__call__` above."""
        if cls.__init__ is object.__init__:  # type: ignore[misc]
            return inspect.Signature()
        return inspect.Signature(list(inspect.signature(cls.__init__).parameters.values())[1:])  # type: ignore[misc]


class Checked(metaclass=_CheckedType):
    """A class whose constructor is `checked`. Each `require_…` checks attributes and puts them in their usual form."""

    _bools_are_numbers: ClassVar[bool] = False  # as in `bias_lr=False`; but `weight_decay=True` is a mistake

    def require(self, argument: str, holds: object, expected: str) -> None:
        require(self, argument, getattr(self, argument), holds, expected)

    def require_one_of(self, argument: str, *choices: object) -> None:
        one_of(self, argument, getattr(self, argument), *choices)

    def require_number(self, *arguments: str, **bounds: float) -> None:
        """The bounds are `least`, `most`, `above` and `below`."""
        for argument in self._given(arguments):
            value = getattr(self, argument)
            value = int(value) if self._bools_are_numbers and isinstance(value, bool) else value
            self.settle(argument, number(self, argument, value, **bounds))

    def require_whole(self, *arguments: str, least: float = 1, most: float = math.inf) -> None:
        for argument in self._given(arguments):
            self.settle(argument, whole(self, argument, getattr(self, argument), least, most))

    def require_sizes(self, *arguments: str, least: float = 1) -> None:
        """Each is one whole number, or a tuple of them."""
        for argument in self._given(arguments):
            value = getattr(self, argument)
            several = isinstance(value, list | tuple) or np.ndim(value) == 1
            valid = all(is_whole(size, least) for size in value) if several else is_whole(value, least)
            self.require(argument, valid, f"a whole number{_bounds(least)}, or a tuple of such")
            self.settle(argument, tuple(map(int, value)) if several else int(value))

    def require_numbers(self, *arguments: str) -> None:
        """Each is a number, or an array of which the object keeps a copy."""
        for argument in self._given(arguments):
            try:
                array = np.array(getattr(self, argument), float)
            except (TypeError, ValueError, OverflowError):
                array = np.array(math.nan)
            self.require(argument, array.size and np.isfinite(array).all(), "a finite number, or an array of such")
            array.flags.writeable = False
            self.settle(argument, array if array.ndim else float(array))

    def _given(self, arguments: Iterable[str]) -> list[str]:
        """None needs no check where it is the class's default."""
        return [a for a in arguments if getattr(self, a) is not None or getattr(type(self), a, 0) is not None]

    def settle(self, argument: str, value: object) -> None:
        """Replace an argument by its usual form, even in a frozen dataclass. Only while the object is being made."""
        object.__setattr__(self, argument, value)


def _check_call(owner: str, signature: inspect.Signature, positional: tuple[Any, ...], given: dict[str, Any]) -> None:
    """Raises if the call does not fit the signature. Otherwise the `TypeError` at hand came from the body."""
    try:
        signature.bind(*positional, **given)
    except TypeError as error:
        known = {name: each for name, each in signature.parameters.items() if name != "self"}
        unknown = [name for name in given if name not in known]
        if unknown and not any(each.kind is each.VAR_KEYWORD for each in known.values()):
            problem = f" has no argument {brief(unknown[0])}. {did_you_mean(unknown[0], known)}"
        elif positional and known and all(each.kind is each.KEYWORD_ONLY for each in known.values()):
            problem = f" takes keyword arguments only, as in {next(iter(known))}=…."
        elif str(error).startswith("missing"):
            problem = f" needs the argument `{str(error).split()[-1][1:-1]}`."
        else:
            problem = f": {error}. Its arguments are {', '.join(known) or 'none'}."
        raise CallError(owner + problem) from None


def _title(owner: object) -> str:
    """A text or a layer speaks for itself; anything else is named by its class."""
    return type(owner).__name__ if type(owner).__str__ is object.__str__ else str(owner)


def _bounds(least: float, most: float = math.inf, above: float = -math.inf, below: float = math.inf) -> str:
    if math.isfinite(least) and math.isfinite(most):
        return f" from {least} to {most}"
    bounds = {"of at least": least, "above": above, "of at most": most, "below": below}
    return " and".join(f" {words} {bound}" for words, bound in bounds.items() if math.isfinite(bound))
