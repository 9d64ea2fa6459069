"""Types for the fields of layers. A field that is declared with one is checked, and put in its usual form."""

from collections.abc import Callable
from dataclasses import fields
from math import inf
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

from minidl.arguments import Checked


class Rule:
    """In `Annotated`: the function that checks a field, given its owner, its name and the `bounds`."""

    def __init__(self, check: Callable[..., None], **bounds: float) -> None:
        self.check, self.bounds = check, bounds

    def __repr__(self) -> str:
        return f"{self.check.__name__}({', '.join(f'{name}={bound}' for name, bound in self.bounds.items())})"


def require_names(owner: Checked, argument: str) -> None:
    given = getattr(owner, argument)
    names = () if given is None else (given,) if isinstance(given, str) else given
    valid = isinstance(names, list | tuple) and all(isinstance(name, str) and name for name in names)
    owner.require(argument, valid, "a blob's name or a list of names")
    owner.settle(argument, tuple(names))


Count = Annotated[int, Rule(Checked.require_whole)]
Integer = Annotated[int, Rule(Checked.require_whole, least=-inf)]
Number = Annotated[float, Rule(Checked.require_number)]
NonNegative = Annotated[float, Rule(Checked.require_number, least=0)]
Positive = Annotated[float, Rule(Checked.require_number, least=1e-30)]  # in float32 too
Fraction = Annotated[float, Rule(Checked.require_number, least=0, most=1)]
DropRatio = Annotated[float, Rule(Checked.require_number, least=0, below=1)]
Sizes = Annotated[int | tuple[int, ...], Rule(Checked.require_sizes)]
Margins = Annotated[int | tuple[int, ...], Rule(Checked.require_sizes, least=0)]
Integers = Annotated[int | tuple[int, ...], Rule(Checked.require_sizes, least=-inf)]


def check_fields(owner: Any) -> None:
    """Those of minidl's own that have a `Rule`, or are `bool`, `Literal` or `str | None`. Any may allow None."""
    for field in fields(next(kind for kind in type(owner).__mro__ if kind.__module__.startswith("minidl."))):
        optional = get_args(field.type)[1:] == (NoneType,)
        kind = get_args(field.type)[0] if optional else field.type
        if optional and getattr(owner, field.name) is None:
            continue
        if get_origin(kind) is Annotated:
            rule = get_args(kind)[1]
            rule.check(owner, field.name, **rule.bounds)
        elif kind is bool or get_origin(kind) is Literal:
            owner.require_one_of(field.name, *get_args(kind) or (True, False), *[None] * optional)
        elif kind is str and optional:
            owner.require(field.name, isinstance(getattr(owner, field.name), str), "a string or None")
