"""How `pack` read a folder of images or sound. It is JSON in an attribute, and a model keeps it for new files."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from minidl.errors import DataError
from minidl.text import brief

ATTRIBUTE = "packed"
_MUST_AGREE = ("channels", "depth", "rate", "spacing", "colours")


def parsed(text: str | None) -> dict[str, Any]:
    """Empty for another program's attribute of the same name."""
    try:
        found = json.loads(text or "")
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}


def agreed(shards: Sequence[Mapping[str, Any]], like: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """By top, what the parts in `shards` record. They must agree with each other, and with a net's own, in `like`."""
    own: dict[str, str] = {}
    for top, part in (each for parts in shards for each in parts.items() if parsed(each[1].packed)):
        own.setdefault(top, part.packed)
        first, found = parsed(next(each[top] for each in (*like, own) if top in each)), parsed(part.packed)
        pairs = {key: (first[key], found[key]) for key in _MUST_AGREE if key in first and key in found}
        if first.get("resize"):
            pairs["size"] = first["resize"], found.get("size")
        for key, (expected, given) in pairs.items():
            if given != expected:
                raise DataError(
                    f"{part.name} was packed otherwise than the net's other rows, with {key} {brief(given)} against "
                    f"{brief(expected)}. Pack it again with --like, naming the training file or the model."
                )
    return own
