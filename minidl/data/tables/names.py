"""Matching named columns, so that a table may have them in any order, and others beside them."""

from collections import Counter
from collections.abc import Iterable

from minidl.errors import DataError, did_you_mean
from minidl.text import brief

Names = tuple[str, ...]  # a table's columns: one for each entry along axis 1, or for each value of a row


def as_names(given: Iterable[object]) -> Names:
    """Without the spaces around them, which one reader of a CSV file keeps and another does not."""
    return tuple((each.decode(errors="replace") if isinstance(each, bytes) else str(each)).strip() for each in given)


def places(found: Names | None, wanted: Names | None, owner: str) -> list[int] | None:
    """Where each wanted column is among those found, or None to take them as they are."""
    if found is None or wanted is None or found == wanted:
        return None
    where, counts = {name: place for place, name in enumerate(found)}, Counter(found) | Counter(wanted)
    if missing := [name for name in wanted if name not in where]:
        if _only_numbered(found) or _only_numbered(wanted) or len(found) == len(wanted) == 1:
            return None
        others = [name for name in found if name not in set(wanted)]
        hint = did_you_mean(missing[0], others) if others else ""
        raise DataError(
            f"{owner} lacks the column{'s' * (len(missing) > 1)} {brief(missing)[1:-1]}. Its columns are "
            f"{brief(list(found))}, and are matched by name. {hint + ' ' if hint.startswith('Did') else ''}"
            "An array with no names goes by position."
        )
    if repeated := [name for name in wanted if counts[name] > 1]:
        raise DataError(f"{owner} cannot be matched by name, since several columns are named {brief(repeated[0])}.")
    return [where[name] for name in wanted]


def _only_numbered(names: Names) -> bool:
    """As pandas numbers the columns of a table that has no names."""
    return names == as_names(range(len(names)))
