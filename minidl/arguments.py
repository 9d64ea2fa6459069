"""Kinds of argument that many functions take: paths, one item or several, and numbers."""

import math
import os
from collections.abc import Iterable
from dataclasses import fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from minidl.errors import ConfigError

PathLike = str | os.PathLike[str]


def as_path(path: PathLike, argument: str = "path") -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fsdecode(path):
        raise ConfigError(f"{argument}={path!r} must be the path of a file or folder.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser fails on a name such as "~run"


def listed(given: Any) -> list[Any]:
    """One item stands for a list of one, and None for an empty list."""
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def is_whole(value: object, least: float = 1) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def require_finite_floats(owner: Any) -> None:
    """For a dataclass: each field that is declared as a float."""
    for field in fields(owner):
        value = getattr(owner, field.name)
        if field.type is float and not (isinstance(value, Real) and math.isfinite(value)):
            raise ConfigError(f"{owner}: {field.name} must be a finite number.")
