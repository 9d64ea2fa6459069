"""A table as people keep it, packed for training. It is held in memory while its columns are looked at."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from minidl.arguments import listed
from minidl.data.tables import features
from minidl.data.tables.cells import folded, tidy
from minidl.data.tables.encoding import Cells, bare_number, read_words
from minidl.data.tables.features import FEW, titles
from minidl.errors import ConfigError, DataError
from minidl.files.columns import Roles, UnknownLabel, choose_columns, in_time_order, stem
from minidl.files.inputs import UNSEEN, class_key, frame_of, has_label, rows_of
from minidl.files.packing import write_packed
from minidl.files.table import LABEL_NAMES, Columns, Inputs, Options, Table
from minidl.files.tables import names_by_place
from minidl.text import brief

_TOTAL = re.compile(r"(?i)((grand |sub)?totals?|sum|summe|gesamt|mean|average):?")


class Survey:
    """Says what each column is for. With two `sources`, the labels are in the second."""

    def __init__(
        self,
        sources: list[Path],
        table: Table,
        options: Options,
        group: str | int | None,
        words: Columns,
        is_signal: bool,
    ) -> None:
        self._sources, self.notes = sources, list[str]()
        self.is_signal = is_signal or table.is_padded(options)
        self._has_header = any(table.names)
        names = table.unique_names() if self._has_header else names_by_place(len(table.names))
        grouping, kept, declared, dropped = (
            [*map(table.column, listed(each))] for each in (group, options.keep, words, options.drop)
        )
        if dates := [k for k, holds in table.unreadable.items() if holds.startswith("dates")]:
            self.notes.append(f"Left out the dates, in {titles([names[k] for k in dates])}.")
            dropped += dates
        roles = self._roles(table, replace(options, label=()) if sources[1:] else options, dropped + grouping)
        if {*grouping} & {*roles.labels}:
            raise ConfigError("--group and --label name the same column, so no class could be both learnt and tested.")
        self._labels = [names[k] for k in roles.labels]
        self._classes: Collection[str] | None = None if options.text_labels else ()
        if options.text_labels is None and any(len({*table.cells(k)}) > FEW for k in roles.labels):
            options = replace(options, text_labels=False)  # as quantities, 1.1 and 1.10 are the same

        rest = sorted({*range(len(names))} - {*roles.labels, *roles.empty, *dropped, *grouping})
        as_text = [
            k for k in rest if k in declared or features.may_be_id(names[k]) or table.holds_words(k, bare_number)
        ]
        self._cells = self._read(table, names, roles.labels, sorted({*rest} - {*as_text}), as_text + grouping)
        if self._classes is not None and len(roles.labels) == 1 and table.holds_words(roles.labels[0], bare_number):
            self._classes = self._spellings(self._cells[self._labels[0]])
        fix = ", or give --drop COLUMN to leave the column out, or --words COLUMN if it holds categories"
        keep, as_words = ([names[k] for k in each] for each in (kept, declared))
        self._kinds = features.column_kinds(self._cells, [names[k] for k in rest], keep, as_words, fix)
        self.group = names[grouping[0]] if grouping else self._repeated_id()
        for name in features.left_out(self._kinds):
            if name != self.group:
                self.notes.append(f"Left out column {brief(name)}, {self._kinds[name]}. To learn from it, give --keep.")

        self._times = self._signal(keep) if self.is_signal else None
        is_padded = table.is_padded(options) or (is_signal and options.padded is None and self._is_padded())
        self._options = replace(
            options, label=options.label if sources[1:] else self._labels, drop=(), keep=(), padded=is_padded
        )

    def groups(self) -> np.ndarray | None:
        if self.group is None:
            return None
        if (codes := read_words(self._cells[self.group])[0]).min() < 0 and self.group not in self._kinds:
            found = self._cells.holds(int(codes.argmin()), self.group)
            raise DataError(f"{found}, so the row has no group. Fill it in, or delete the row.")
        return np.where(codes < 0, -1 - np.arange(len(codes)), codes)  # a row with no ID stands alone

    def inputs(self, rows: np.ndarray | None = None) -> tuple[Sequence[str], list[str]]:
        """The names of those that these rows can teach, and notes."""
        cells = self._cells
        if rows is not None and self._times is None:
            cells = Cells(cells.frame.iloc[rows], cells.owner, cells.parser)
        names, notes = features.inputs_for(cells, self._kinds) if self._times is None else (self._times, [])
        if not names:
            raise DataError(" ".join([f"No column of {cells.owner} is left to learn from.", *self.notes, *notes]))
        words = [name for name, kind in self._kinds.items() if kind == "word" and self._times is None]
        return names, [f"Each word is an input of its own, in {titles(words)}."] * bool(words) + notes

    def pack(self, names: Sequence[str], path: Path, shape: Sequence[int] | None, progress: bool) -> list[str]:
        """Through the code that `predict` reads a table with."""
        inputs = Inputs((len(names),), names, len(self._sources) == 1, self._labels, self._classes)
        options = replace(self._options, on_bad_row="keep")
        notes = write_packed(self._sources, path, options, progress, None, shape, inputs)
        return [note for note in notes if not note.startswith(UNSEEN)]

    def _roles(self, table: Table, options: Options, others: list[int]) -> Roles:
        """The labels are found as `pack` finds them. But words amid the columns are more likely a feature."""
        names = table.unique_names()
        try:
            roles = choose_columns(table, replace(options, drop=[names[k] for k in others]), None)
        except UnknownLabel as error:
            raise DataError(str(error).replace("; or --no-label", "")) from None
        if guessed := [note for note in roles.notes if note.startswith("Took")]:
            if 0 < (k := roles.labels[0]) < len(names) - 1 and folded(names[k]) not in LABEL_NAMES:
                raise DataError(f"{table.origin} does not show which column holds the labels. Name it with --label.")
            self.notes += guessed
        return roles

    def _read(self, table: Table, names: list[str], labels: list[int], numeric: list[int], text: list[int]) -> Cells:
        import pandas

        frames = []
        for block in table.blocks(numeric, labels + text):
            if len((block := rows_of(block, has_label(block.text[:, : len(labels)], self._classes))).places):
                frames.append(pandas.DataFrame(frame_of(table, block, numeric), block.places))
        if not frames:
            raise DataError(f"No row of {table.origin} has a label, in {titles(self._labels)}.")
        frame = pandas.concat(frames).set_axis([names[k] for k in numeric + labels + text], axis=1)
        for name, cell in frame.iloc[-1].items():
            if _TOTAL.fullmatch(str(cell).strip()) and (frame[name] == cell).sum() == 1:
                place = f"{table.origin}, {table.unit} {frame.index[-1]}"
                raise DataError(f"{place} holds {brief(cell)}, so it sums up the rows above. Delete it.")
        return Cells(frame.rename_axis(table.unit), table.origin, table.numbers)

    def _spellings(self, labels: np.ndarray) -> list[str]:
        """The commonest of each class."""
        usual: dict[str, str] = {}
        for label, _ in Counter(map(tidy, labels)).most_common():
            if (first := usual.setdefault(class_key(label), label)) != label and len(self.notes) < 5:
                self.notes.append(
                    f"Took the label {brief(label)} for {brief(first)}. If it is not, give --text-labels."
                )
        return [*usual.values()]

    def _repeated_id(self) -> str | None:
        """Rows of one patient are alike, so a score is too good unless they stay together."""
        individuals = [name for name in self._kinds if features.INDIVIDUAL.fullmatch(name)]
        for name in (name for name in [*individuals, *self._kinds] if self._kinds[name] == features.ID):
            codes, words = read_words(self._cells[name])
            if len(words) < (codes >= 0).sum():
                self.notes.append(
                    f"Took column {brief(name)} for the groups, since it is an ID that repeats. To choose, give "
                    "--group, --drop or --keep."
                )
                return name
            if name in individuals and codes[0] >= 0 and (codes < 0).mean() > 1 / 3:
                found = self._cells.holds(int(codes.argmin()), name)
                raise DataError(
                    f"{found}, as many rows do. If they belong to the one above, fill it in. Or give --drop."
                )
        for name in (name for name in individuals if self._kinds[name] == "word"):
            self.notes.append(f"To score on new values of column {brief(name)}, and not known ones, give --group.")
        return None

    def _signal(self, keep: list[str]) -> list[str]:
        """The columns of numbers, but for a few whose names stand out, such as age beside t1 to t500."""
        numbers = [name for name, kind in self._kinds.items() if kind == "number"]
        usual, count = (Counter(map(stem, numbers)).most_common(1) or [("", 0)])[0]
        is_series = count >= 0.8 * len(numbers) and count > 1
        times = [name for name in numbers if not is_series or stem(name) == usual or name in keep]
        if others := sorted(self._kinds.keys() - {*times, *features.left_out(self._kinds)}):
            self.notes.append(f"Left out what is no part of the signal: {titles(others)}.")
        times = in_time_order(times) if self._has_header else times
        while times and np.isnan(self._cells.numbers(times[-1])).all():
            times.pop()
        return times

    def _is_padded(self) -> bool:
        """One missing value at the end may be a gap."""
        return bool(np.isnan([self._cells.numbers(name) for name in (self._times or [])[-3:]]).all(axis=0).any())
