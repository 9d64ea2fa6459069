"""A table as people keep it, packed for training. It is held in memory while its columns are looked at."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from minidl.arguments import listed
from minidl.data import features
from minidl.data.cells import folded
from minidl.data.encoding import Cells, bare_number, read_words
from minidl.data.features import FEW, titles
from minidl.errors import ConfigError, DataError
from minidl.files.columns import choose_columns, in_time_order, stem
from minidl.files.inputs import UNSEEN, frame_of, has_label, rows_of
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
        dropped += [k for k, holds in table.unreadable.items() if holds.startswith("dates")]
        own = replace(options, drop=[k + 1 for k in dropped + grouping], **{"label": ()} if sources[1:] else {})
        roles = choose_columns(table, own, None)
        self.notes += [note for note in roles.notes if note.startswith("Took")]
        if self.notes and 0 < (k := roles.labels[0]) < len(names) - 1 and folded(names[k]) not in LABEL_NAMES:
            raise DataError(f"{table.origin} does not show which column holds the labels. Give --label with its name.")
        if {*grouping} & {*roles.labels}:
            raise ConfigError("--group and --label name the same column, so no class could be both learnt and tested.")
        self._labels = [names[k] for k in roles.labels]
        self._verbatim = None if options.text_labels else ()
        if options.text_labels is None and any(len({*table.cells(k)}) > FEW for k in roles.labels):
            options = replace(options, text_labels=False)  # as quantities, 1.1 and 1.10 are the same

        rest = sorted({*range(len(names))} - {*roles.labels, *roles.empty, *dropped, *grouping})
        as_text = [
            k for k in rest if k in declared or features.may_be_id(names[k]) or table.holds_words(k, bare_number)
        ]
        self._cells = self._read(table, names, roles.labels, sorted({*rest} - {*as_text}), as_text + grouping)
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
        if (codes := read_words(self._cells[self.group])[0]).min() < 0:
            found = self._cells.holds(int(codes.argmin()), self.group)
            raise DataError(f"{found}, so the row has no group. Fill it in, or delete the row.")
        return codes

    def inputs(self, rows: np.ndarray | None = None) -> tuple[Sequence[str], list[str]]:
        """The names of those that these rows can teach, and notes."""
        cells = (
            self._cells if rows is None else Cells(self._cells.frame.iloc[rows], self._cells.owner, self._cells.parser)
        )
        names, notes = features.inputs_for(cells, self._kinds) if self._times is None else (self._times, [])
        if not names:
            raise DataError(" ".join([f"No column of {cells.owner} is left to learn from.", *self.notes, *notes]))
        words = [name for name, kind in self._kinds.items() if kind == "word" and self._times is None]
        return names, [f"Each word is an input of its own, in {titles(words)}."] * bool(words) + notes

    def pack(self, names: Sequence[str], path: Path, shape: Sequence[int] | None, progress: bool) -> list[str]:
        """Through the code that `predict` reads a table with."""
        inputs = Inputs((len(names),), names, len(self._sources) == 1, self._labels, self._verbatim)
        options = replace(self._options, on_bad_row="keep")
        return [
            note
            for note in write_packed(self._sources, path, options, progress, None, shape, inputs)
            if UNSEEN not in note
        ]

    def _read(self, table: Table, names: list[str], labels: list[int], numeric: list[int], text: list[int]) -> Cells:
        import pandas

        frames = []
        for block in table.blocks(numeric, labels + text):
            if len((block := rows_of(block, has_label(block.text[:, : len(labels)], self._verbatim))).places):
                frames.append(pandas.DataFrame(frame_of(table, block, numeric), block.places))
        if not frames:
            raise DataError(f"No row of {table.origin} has a label, in {titles(self._labels)}.")
        frame = pandas.concat(frames).set_axis([names[k] for k in numeric + labels + text], axis=1)
        for name, cell in frame.iloc[-1].items():
            if _TOTAL.fullmatch(str(cell).strip()) and (frame[name] == cell).sum() == 1:
                place = f"{table.origin}, {table.unit} {frame.index[-1]}"
                raise DataError(f"{place} holds {brief(cell)}, so it sums up the rows above. Delete it.")
        return Cells(frame.rename_axis(table.unit), table.origin, table.numbers)

    def _repeated_id(self) -> str | None:
        """Rows of one patient are alike, so a score is too good unless they stay together."""
        for name in (name for name, kind in self._kinds.items() if kind == features.ID):
            codes, words = read_words(self._cells[name])
            if len(words) < len(codes) and codes.min() >= 0:
                self.notes.append(
                    f"Took column {brief(name)} for the groups, since it is an ID that repeats. To choose, give "
                    "--group, --drop or --keep."
                )
                return name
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
