"""Which columns of a table are worth learning from, and as what."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from minidl.data.tables.encoding import Cells, Input, read_words, word_key
from minidl.data.tables.names import Names
from minidl.text import brief

FEW = 20  # distinct values, up to which a column may always be categories
MOST_WORDS = 1000  # of one column
LEAST_GAPS = 5  # for an input that says where a column is empty

ID_NAME = re.compile(r"(.*[\W\d_])?(?i:id)|.*[^\W\d_A-Z]I[dD]|.*[A-Z]Id")  # id, patient_id, PassengerId; not lipid
INDIVIDUALS = "patient(?:en)?|pat(?=.)|subject|subj|participant|proband(?:en)?|person|donor|animal|mouse|speaker|mrn"
_NUMBERED = r"[\W_]*(id|no\.?|nr\.?|num|number|nummer|code|#)?"
INDIVIDUAL = re.compile(rf"(?i)({INDIVIDUALS})({_NUMBERED}|[\W_]*name)")
_CASE = re.compile(rf"(?i)(record|sample|case|specimen|fall){_NUMBERED}")  # may be measured several times
_ROW = re.compile(rf"(?i:(row|serial|index|key|unnamed: 0[.\d]*)?{_NUMBERED}|.*([\W_]nr\.?|nummer))|.*[\W_][Nn]o\.?")
_DATE_NAME = re.compile(r"(?i)(.*[\W_])?(date|timestamp|fecha)([\W_].*)?|.*datum|.*(?-i:[a-z]Date)")
_STEP_NAME = re.compile(r"(?i)(year|month|week|day|hour|minute|second|time|age|dose)s?\b.*")  # may rise by 1 a row
_MONTH = r"(jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*\.?"
_DAY = rf"\d{{4}}[-/]\d\d?|\d{{1,4}}[-/.] ?\d\d?[-/.] ?\d{{1,4}}|(\d\d?\.?[- ])?{_MONTH}[- ](\d\d?,? )?\d{{2,4}}"
_DATE = re.compile(rf"(?i)({_DAY})([T, ]+\d.*)?|\d\d?:\d\d.*")
_QUANTITY = re.compile(r"[<>≤≥~]?=? ?[-+−]?[\d.,]+ ?[^\d\s]*")  # as <0.5 or 12 kg

ID, DATES, TEXT = "an ID", "which holds dates or times", "whose words seldom repeat"  # the reasons to leave one out


def choose_inputs(frame: Any, keep: Collection[str] = ()) -> tuple[Names, list[str]]:
    """The names of the inputs for a DataFrame of training rows, and notes on what is left out."""
    cells = Cells(frame)
    kinds = column_kinds(cells, cells.names, keep)
    names, notes = inputs_for(cells, kinds)
    return names, [f"Left out column {brief(name)}, {kinds[name]}." for name in left_out(kinds)] + notes


def may_be_id(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (ID_NAME, INDIVIDUAL, _CASE, _ROW))


def column_kinds(
    cells: Cells, names: Sequence[str], keep: Collection[str] = (), words: Collection[str] = (), fix: str = ""
) -> dict[str, str]:
    """For each column the `kind` of its `Input`s, or else why it is left out. `fix` ends the error for a stray word."""
    kinds = {name: "word" if name in words else _kind(cells, name, name in keep, fix) for name in names}
    doubtful = [name for name in names if name not in keep and not _STEP_NAME.fullmatch(name)]
    counters = [name for name in doubtful if kinds[name] == "number" and _counts_rows(cells[name])]
    return kinds | dict.fromkeys(counters if len(counters) < len(names) else (), ID)


def left_out(kinds: Mapping[str, str]) -> list[str]:
    return [name for name, kind in kinds.items() if kind in (ID, DATES, TEXT)]


def inputs_for(cells: Cells, kinds: Mapping[str, str]) -> tuple[Names, list[str]]:
    """The names of those inputs that vary in these rows, since no weight can be learnt for the others; and notes."""
    inputs, notes, constant = list[Input](), list[str](), list[str]()
    for name, kind in kinds.items():
        count = len(inputs)
        if kind == "word":
            codes, words = read_words(cells[name])
            counts = np.bincount(codes[codes >= 0], minlength=len(words))
            common = [words[k] for k in np.argsort(-counts, kind="stable")[:MOST_WORDS] if counts[k] < len(codes)]
            inputs += [Input(name, kind, word) for word in sorted(common, key=word_key)]
            if len(words) > MOST_WORDS:
                notes.append(f"Column {brief(name)} has {len(words):,} words. The {MOST_WORDS:,} commonest count.")
        elif kind in ("number", "days"):
            values = cells.days(name) if kind == "days" else cells.numbers(name)
            gaps = np.isnan(values).sum()
            inputs += [Input(name, kind)] * bool(gaps < len(values) and np.nanmin(values) < np.nanmax(values))
            inputs += [Input(name, "isna")] * bool(kind == "number" and LEAST_GAPS <= gaps < len(values))
        else:
            continue
        constant += [name] * (len(inputs) == count)
    notes += [f"Left out what is the same in all training rows: {titles(constant)}."] * bool(constant)
    return tuple(dict.fromkeys(each.name for each in inputs)), notes


def titles(columns: Sequence[str]) -> str:
    return f"column{'s' * (len(columns) > 1)} {brief(list(columns))[1:-1]}"


def _counts_rows(values: np.ndarray) -> bool:
    if values.dtype.kind not in "iuf" or len(values) <= FEW:
        return False
    return bool(((steps := np.diff(values.astype(float))) >= 1).all() and np.median(steps) == 1)


def _kind(cells: Cells, name: str, is_kept: bool, fix: str) -> str:
    values, are_words = cells.mixed(name)
    numbers = values[~np.isnan(values)]
    are_whole = not (numbers % 1).any()
    if are_whole and may_be_id(name) and len((found := read_words(cells[name]))[1]) > 1:
        distinct, is_individual = len(found[1]), INDIVIDUAL.fullmatch(name)
        if distinct >= 0.9 * (found[0] >= 0).sum():
            return ("word" if are_words.any() else "number") if is_kept else ID
        # There are many rows of each patient, or few values of site_id.
        if is_individual or ID_NAME.fullmatch(name) or (distinct > FEW and _CASE.fullmatch(name)):
            is_numbered = is_individual and distinct > 2 and re.search(r"\d", found[1][0])
            return ID if (distinct > FEW or is_numbered) and not is_kept else "word"
    if not are_words.any():
        if len(numbers) and numbers.min() > 10_000 and _DATE_NAME.fullmatch(name) and not is_kept:
            return DATES  # as Excel's count of days, 20240131 or Unix time
        return "word" if cells.series(name).dtype == "category" else "number"

    _, words = read_words(cells[name][are_words])
    if len(numbers) < are_words.sum() and 2 * sum(bool(_DATE.fullmatch(word)) for word in words) > len(words):
        return "days" if is_kept else DATES
    distinct = len(np.unique(numbers))
    is_measured = distinct > FEW or (not are_whole and len(numbers) > are_words.sum())
    are_stray = is_measured and (len(words) <= 5 or are_words.sum() < 0.1 * len(numbers))
    quantities = sum(bool(_QUANTITY.fullmatch(word)) and not word.isalnum() for word in words)
    if are_stray or (len(words) > FEW and quantities > 0.9 * len(words)):
        cells.numbers(name, fix)  # raises
    is_text = distinct + len(words) > max(FEW, (len(numbers) + are_words.sum()) / 2)
    return TEXT if is_text and not is_kept else "word"
