"""A table's blocks as a net takes them: encoded as its training table was, and with chosen columns carried along."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import compress
from typing import IO

import numpy as np

from minidl.data.tables.cells import is_missing, is_number, tidy
from minidl.data.tables.encoding import Cells, Input, encoded, read_numbers, word_key
from minidl.errors import DataError
from minidl.files.arrays import Array
from minidl.files.columns import Roles
from minidl.files.labels import undecoded
from minidl.files.spill import Spill
from minidl.files.table import Block, Inputs, Options, Table, kept_datasets
from minidl.text import brief

UNSEEN = "Words that training did not see count as none, in"


class Feed:
    """Stands between a table and its conversion to arrays."""

    def __init__(
        self, table: Table, roles: Roles, options: Options, inputs: Inputs, scratch: Callable[[], IO[bytes]]
    ) -> None:
        self._table, self._roles, self._options, self._inputs = table, roles, options, inputs
        self._carried = list(map(table.column, inputs.carried))
        self._spills = [Spill(scratch()) for _ in self._carried]
        self._unlabelled, self._unseen = list[int](), Counter[tuple[str, str]]()
        self._sources = {Input.named(name, table.names): k for name, k in zip(roles.names, roles.data, strict=False)}
        self._columns = {k: each.column for each, k in self._sources.items()}
        self._words = sorted({k for each, k in self._sources.items() if each.kind in ("word", "days")})

    def blocks(self, as_numbers: list[int], as_text: list[int]) -> Iterator[Block]:
        """As `Table.blocks`, where the numbers begin with the data, and the text with the labels."""
        roles, count = self._roles, len(self._roles.data)
        numeric = [k for k in self._columns if k not in self._words] if roles.names else as_numbers[:count]
        for block in self._table.blocks(numeric + as_numbers[count:], as_text + self._words + self._carried):
            labelled = has_label(block.text[:, : len(roles.labels)], self._inputs.classes)
            self._unlabelled += block.places[~labelled].tolist()
            if not len((block := rows_of(block, labelled)).places):
                continue
            text, words, carried = np.split(block.text, np.cumsum([len(as_text), len(self._words)]), axis=1)
            self._refuse_undecoded(block.places, self._words + self._carried, block.text[:, len(as_text) :])
            for spill, cells in zip(self._spills, carried.T, strict=True):
                spill.add(np.strings.strip(cells.astype(str)))
            if roles.names and self._inputs.classes and len(roles.labels) == 1:
                text[:, 0] = self._respelled(text[:, 0])
            if roles.names:
                data, targets = np.split(block.numbers, [len(numeric)], axis=1)
                data = self._encoded(Block(block.places, data, words), numeric)
                block = block._replace(numbers=np.hstack([data, self._targets(block.places, targets, text)]))
            yield block._replace(text=text)

    def arrays(self, notes: list[str]) -> dict[str, Array]:
        """The carried columns, once all blocks are read."""
        if self._unlabelled:
            count, first = len(self._unlabelled), f"{self._table.unit} {self._unlabelled[0]}"
            notes.append(f"Left out the rows with no label: {count:,}, from {first} on.")
        for column in dict.fromkeys(column for column, _ in self._unseen):
            words = {word: count for (its, word), count in self._unseen.most_common() if its == column}
            notes.append(f"{UNSEEN} column {brief(column)}, in {sum(words.values()):,} rows: {brief([*words])[1:-1]}.")
        names, origin = kept_datasets(self._inputs.carried).values(), self._table.origin
        return {
            name: Array(origin, (spill.rows,), np.dtype("T"), spill.blocks())
            for name, spill in zip(names, self._spills, strict=True)
        }

    def _refuse_undecoded(self, places: np.ndarray, columns: list[int], text: np.ndarray) -> None:
        for k, cells in zip(columns, text.T, strict=True):
            for word in dict.fromkeys(cells) if self._options.encoding is None else ():
                if problem := undecoded(word):
                    raise DataError(f"{self._table.at(places[(cells == word).argmax()], k)} {problem}")

    def _encoded(self, block: Block, numeric: list[int]) -> np.ndarray:
        import pandas

        table = self._table
        if block.numbers.dtype != object and all(each.kind == "number" for each in self._sources):
            return block.numbers
        frame = pandas.DataFrame(frame_of(table, block, numeric), pandas.Index(block.places, name=table.unit))
        frame.columns = [self._columns[k] for k in numeric + self._words]
        return encoded(Cells(frame, table.origin, table.numbers), self._roles.names, self._unseen)

    def _respelled(self, labels: np.ndarray) -> list[str]:
        """As the net spells its classes."""
        classes = {*(self._inputs.classes or ())}
        alike = {class_key(name): name for name in sorted(classes)}
        found = {cell: cell if tidy(cell) in classes else alike.get(class_key(cell), cell) for cell in {*labels}}
        return [found[cell] for cell in labels]

    def _targets(self, places: np.ndarray, cells: np.ndarray, text: np.ndarray) -> np.ndarray:
        """Labels that are numbers. In `text`, one such as $5 is replaced by its plain number."""
        table, columns = self._table, self._roles.labels[: cells.shape[1]]
        values, are_words = numbers_of(table, Block(places, cells, text), columns)
        for row, k in np.argwhere(are_words)[:1]:
            found = f"{table.at(places[row], columns[k])} holds {brief(cells[row, k])}"
            raise DataError(f"{found}, which is not a number. Fix it, or if it is a class give --text-labels.")
        for row, k in np.ndindex(cells.shape) if cells.dtype == object else ():
            if not is_number(text[row, k]):
                text[row, k] = str(values[row, k]).replace(".", table.numbers.mark or ".")
        return values


def class_key(label: str) -> str:
    """The same for Yes and YES, but not for A and a, nor for 1.1 and 1.10."""
    return word_key(" ".join(label.split())) if sum(map(str.isalpha, label)) > 1 else tidy(label)


def has_label(cells: np.ndarray, classes: Collection[str] | None) -> np.ndarray:
    """For each row; all have if no column is given. NA and the like count if they are `classes`, or it is None."""

    def is_label(cell: str) -> bool:
        return bool(cell.strip()) if classes is None else tidy(cell) in classes or not is_missing(cell)

    found = {cell: is_label(cell) for cell in set(cells.flat)}
    return np.array([*map(found.get, cells.flat)], bool).reshape(cells.shape).sum(axis=1) >= min(1, cells.shape[1])


def rows_of(block: Block, mask: np.ndarray) -> Block:
    if mask.all():
        return block
    return Block(block.places[mask], block.numbers[mask], block.text[mask], [*compress(block.series, mask)])


def numbers_of(table: Table, block: Block, columns: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """As `read_numbers`, for the block's numbers, which are those of `columns`."""
    cells = block.numbers

    def holds(index: int) -> str:
        row, k = divmod(index, len(columns))
        return f"{table.at(block.places[row], columns[k])} holds {brief(cells[row, k])}"

    values, are_words = read_numbers(cells.ravel(), table.numbers, holds)
    return values.reshape(cells.shape), are_words.reshape(cells.shape)


def frame_of(table: Table, block: Block, numeric: Sequence[int]) -> dict[int, np.ndarray]:
    """The block's columns in order: the `numeric` ones, as floats unless one holds a word, and then the text."""
    values, are_words = numbers_of(table, block, numeric)
    columns = [*values.T, *block.text.T]
    for k in np.flatnonzero(are_words.any(axis=0)):
        columns[k] = np.where(are_words[:, k], block.numbers[:, k], values[:, k])
    return dict(enumerate(columns))
