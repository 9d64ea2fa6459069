"""Checks of the numbers that solvers, methods, schedules and callbacks take."""

import math
from numbers import Real
from typing import Any

from minidl.errors import ConfigError


def require(owner: object, name: str, value: object, holds: object, expected: str) -> None:
    if not holds:
        raise ConfigError(f"{type(owner).__name__}: {name}={value!r} must be {expected}.")


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def whole(owner: object, name: str, value: Any, least: int = 1) -> int:
    """1e4 counts as whole."""
    holds = is_number(value) and value == int(value) and value >= least
    require(owner, name, value, holds, f"a whole number, at least {least}")
    return int(value)


def at_least_zero(owner: object, *names: str) -> None:
    for name in names:
        value = getattr(owner, name)
        require(owner, name, value, is_number(value) and value >= 0, "a number, at least 0")


def above_zero(owner: object, *names: str) -> None:
    for name in names:
        value = getattr(owner, name)
        require(owner, name, value, is_number(value) and value > 0, "a number above 0")


def share(owner: object, name: str, value: Any) -> None:
    require(owner, name, value, is_number(value) and 0 <= value < 1, "at least 0 and below 1")
