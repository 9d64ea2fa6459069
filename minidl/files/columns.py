"""Which columns of a table are the data, the labels, or neither. What the table does not show is asked for."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from minidl.arguments import listed
from minidl.data import ragged
from minidl.data.tables.cells import folded, is_number, tidy
from minidl.data.tables.encoding import Input
from minidl.data.tables.features import ID_NAME
from minidl.errors import ConfigError, DataError
from minidl.files.table import LABEL_NAMES, Inputs, Options, Table
from minidl.text import brief

_TIME = re.compile(r"-?\d+\.?\d*")
_WHOLE = re.compile(r"[-+−]?\d+([.,]0*)?(e\+0+)?|[-+−]?\d\.\d0*e\+01")


class UnknownLabel(DataError):
    """A table that does not show which of its columns holds the labels."""


@dataclass(frozen=True)
class Roles:
    data: list[int]
    labels: list[int]
    ids: list[int]  # those of `data` that are IDs by the first rows, and numbers
    empty: list[int]  # left out, since they have no name and nothing in the first rows
    notes: list[str]
    names: Sequence[str] = ()  # a net's inputs, one for each of `data`, if they were found by name


def choose_columns(table: Table, options: Options, inputs: Inputs | None) -> Roles:
    label = table.label if options.label is None else options.label
    labels, dropped, kept = (list(map(table.column, listed(each))) for each in (label, options.drop, options.keep))
    names, named = _named(table, inputs) if inputs and inputs.names else ((), [])
    if named and inputs and not inputs.labelled:
        _check_readable(table, named)
        return Roles(named, [], [], [], [], names)

    taken = {*labels, *dropped, *named}
    if inputs and len(table.names) - len(taken) != math.prod(inputs.shape):  # or the net was trained with them
        taken |= {*map(table.column, inputs.carried)}
    rest = [k for k in range(len(table.names)) if k not in taken]
    empty = [k for k in rest if not table.names[k] and not any(row[k].strip() for row in table.head)]
    rest, notes = sorted({*rest} - {*empty}), []
    for k in rest[:-1] if any(table.names) else ():  # pandas names its old index so when it reads a table back
        if (
            (re.fullmatch(r"Unnamed: 0(\.\d+)*", table.names[k]) or not (k or table.names[k]))
            and k not in kept
            and _is_id(table, k)
        ):
            notes.append(
                f"Left out column {k + 1}, which has no name and only tells the rows apart. "
                f"To keep it, give --keep {k + 1}."
            )
            rest.remove(k)
    ids = [k for k in rest if k not in kept and ID_NAME.fullmatch(table.names[k]) and _is_id(table, k)]
    _check_readable(table, labels + (named or rest))  # first, since one that cannot be read may hold the labels
    if label is None:
        labels = _label_columns(table, [k for k in rest if k not in ids], inputs, bool(named), table.is_padded(options))
        if labels and table.names[labels[0]] != "label":
            notes.append(f"Took {table.title(labels[0])} for the labels. To choose, give --label.")
    words = [k for k in ids if table.holds_words(k) and not named]
    notes += [f"Left out {table.title(k)}, an ID." for k in words]
    data = named or [k for k in rest if k not in labels + words]
    if not data and not labels:
        raise ConfigError(f"No column of {table.origin} is left to pack.")
    if inputs and not named and len(data) == math.prod(inputs.shape):  # the net was trained with them
        kept, ids = kept + ids, []
    notes += [
        f"The data include {table.title(k)}. If it only tells the rows apart, give --drop {k + 1}."
        for k in data
        if k not in ids + kept and re.fullmatch("index|.*id", table.names[k].lower()) and _is_id(table, k)
    ]
    labels = [] if inputs and not inputs.labelled else labels
    _check_readable(table, labels)
    return Roles(data, labels, [k for k in ids if k in data], empty, notes, names)


def _named(table: Table, inputs: Inputs) -> tuple[Sequence[str], list[int]]:
    """The net's inputs and the column of each: as it is spelled, or else the only name that differs in case alone."""
    names, wanted = table.unique_names(), inputs.names
    if not any(table.names):
        if any(Input.named(name, ()).kind != "number" for name in wanted):
            raise DataError(
                f"{table.origin} needs a header, with the names of the columns that the net was trained on."
            )
        return (), []
    if ragged.varies({"data": inputs.shape}) and _is_series(wanted):  # it may be longer than any in training
        wanted = in_time_order([name for name in names if stem(name) == stem(wanted[0])]) or wanted
    exact, alike = {name: k for k, name in enumerate(names)}, {folded(name): k for k, name in enumerate(names)}
    sources = [Input.named(name, exact).column for name in wanted]
    loose = Counter(map(folded, names)) + Counter(map(folded, {*sources}))
    for name in sources:
        if tidy(name) not in exact and (folded(name) not in alike or loose[folded(name)] > 2):
            hint = table.hint(name, {*names} - {*sources} or names)
            raise DataError(f"{table.origin} has no column {brief(name)}, which the net was trained on. {hint}")
    return wanted, [exact.get(tidy(name), alike[folded(name)]) for name in sources]


def stem(name: str) -> str:
    """The same for names that differ only in their numbers."""
    return _TIME.sub("\0", folded(name))


def in_time_order(names: list[str]) -> list[str]:
    """By their numbers, if they are such as t1 to t500."""
    if not _is_series(names):
        return names
    times = [float(_TIME.findall(folded(name))[0]) for name in names]
    sign = -1 if max(times) <= 0 else 1  # the dash of t-1 is no minus
    return [name for _, name in sorted(zip((sign * time for time in times), names, strict=True))]


def _is_series(names: Sequence[str]) -> bool:
    return len({*map(stem, names)}) == 1 and stem(names[0]).count("\0") == 1


def _check_readable(table: Table, columns: list[int]) -> None:
    for k in sorted(table.unreadable.keys() & {*columns}):
        raise DataError(f"{table.origin}, {table.title(k)} holds {table.unreadable[k]}, or give --drop {k + 1}.")


def _is_id(table: Table, column: int) -> bool:
    cells = table.cells(column)
    return len(set(cells)) == len(cells) and all(_WHOLE.fullmatch(cell) or not is_number(cell) for cell in cells)


def _label_columns(
    table: Table, columns: list[int], inputs: Inputs | None, only_labels: bool, padded: bool
) -> list[int]:
    """With `only_labels`, the data are not among the `columns`."""

    def is_classes(k: int, whole: bool) -> bool:
        cells = table.cells(k)
        # A word is not a date, nor a number with a unit.
        fits = (_WHOLE.fullmatch(cell) if whole else not (is_number(cell) or cell[0].isdigit()) for cell in cells)
        return all(fits) and 0 < len(set(cells)) <= max(5, 0.9 * len(cells))

    if only_labels and len(columns) < 2:
        return columns
    found = [k for k in columns if folded(table.names[k]) in LABEL_NAMES]
    if len(columns) < 2:
        return [k for k in columns if table.names[k] == "label"]
    if not found and inputs and not only_labels and len(columns) == math.prod(inputs.shape):
        return []
    if not found and table.usual_label in columns and table.usual_label:
        return [table.usual_label]
    found, is_doubtful = found or [k for k in columns if is_classes(k, whole=False)], False
    if not found and (table.usual_label == 0 or (padded and not any(table.names))):
        full = (k for k in columns if not padded or len(table.cells(k)) == len(table.head))
        whole = [k for k in full if is_classes(k, whole=True)]
        found = [0] if whole == [0] else []
        # A net for rows of any length would take a label for one more value, so then a doubt must be asked about.
        is_doubtful = padded and whole[:1] == [0]
    if len(found) == 1 or (inputs and not inputs.labelled and not is_doubtful):
        return found
    titles = ", ".join(table.title(k) for k in found[:5] or [columns[0], columns[-1]])
    raise UnknownLabel(
        f"{table.origin} does not show which of its {len(columns):,} columns holds the labels ({titles}, or another). "
        "Give --label with its name, its number, first or last; or --no-label."
    )
