"""The errors that minidl raises. Each message names what is at fault and, where one is likely, the fix."""

import difflib
import importlib
from collections.abc import Iterable
from typing import Any

from minidl.text import brief


class MinidlError(Exception):
    """The base of all of minidl's errors."""


class ConfigError(MinidlError):
    """An argument that cannot be right."""


class CallError(ConfigError, TypeError):
    """A mistyped, missing or surplus argument."""


class UnknownKey(ConfigError, KeyError):
    """A name that a mapping, such as a report, lacks."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes


class WiringError(MinidlError):
    """An unknown blob, a duplicate name or a cycle."""


class ShapeError(MinidlError):
    """Shapes that do not fit."""


class DataError(MinidlError):
    """A file, row or label that cannot be used. Rows count from 0 within their file."""


class TooShort(ShapeError, DataError):
    """Rows that are smaller than a layer needs. The fault may lie with the net or with the data."""


class DivergenceError(MinidlError):
    """Training produced NaN or infinity at `iteration`, first in `layer`."""

    def __init__(self, message: str, iteration: int = 0, layer: str | None = None) -> None:
        super().__init__(message)
        self.iteration = iteration
        self.layer = layer


class SnapshotError(MinidlError):
    """A snapshot that does not fit, cannot be read or cannot be written."""


class BackendError(MinidlError):
    """A backend that cannot run: no CuPy, no device, too little memory."""


def did_you_mean(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `name`, or else lists the known names."""
    names = sorted(set(known))
    by_lower_case = {each.lower(): each for each in names}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean {brief(by_lower_case[nearest[0]])}?"
    listed = ", ".join(map(brief, names[:20])) + (", …" if len(names) > 20 else "")
    return f"The choices are {listed}." if names else "There is none to choose from."


def import_extra(module: str, extra: str) -> Any:
    """A module that only `minidl[extra]` installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(f'This needs an extra ({error}). Install it: pip install "minidl[{extra}]"') from error
