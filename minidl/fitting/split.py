"""From whatever `pack` takes to training rows and held-out rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from minidl.arguments import PathLike, checked, number, one_of, whole
from minidl.choices import Task
from minidl.files.feeding import renamed
from minidl.files.output import bar
from minidl.files.table import Columns
from minidl.fitting.packed import Channels, Packed
from minidl.fitting.rows import SHARE, Rows, divided
from minidl.fitting.scoring import HeldOutReport, Pair, scores_of
from minidl.fitting.targets import Target, label_blocks, labelled_rows, target_of
from minidl.layers import HDF5Data
from minidl.net import Net
from minidl.text import brief, say

LEAST_ROWS, LEAST_MASKS, LEAST_GROUPS = 10, 3, 2  # to hold out
_MOST_POSITIONS = 2**24  # of the masks that are predicted at once
_NO_SCORE = (
    "No rows were held out, as asked or since there are too few {} for that, so there is no honest score. "
    "The model was trained on all rows."
)


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """What `md.hold_out` gives. `train` and `test` are row numbers, and `notes` say what was inferred or left out."""

    _packed: Packed
    _rows: Rows
    _target: Target
    task: Task
    channels: Channels
    notes: list[str]

    @property
    def train(self) -> np.ndarray:
        return self._rows.train

    @property
    def test(self) -> np.ndarray:
        return self._rows.test

    @property
    def classes(self) -> list[Any] | None:
        return list(self._target.names) if self._target.kind == "classes" and not self._target.one_hot else None

    def data(self, **options: Any) -> HDF5Data:
        """A data layer of the training rows, with the tops "data" and "label". `options` are those of `HDF5Data`."""
        return replace(replace(self._packed.layer, rows=self.train), **options)

    def report(self, net: Net) -> HeldOutReport:
        """The scores of a net that was trained on `data()`, on the held-out rows."""
        is_grouped = self._packed.groups is not None
        if not len(self.test):
            return HeldOutReport(0, None, remarks=[_NO_SCORE.format("groups or rows" if is_grouped else "rows")])
        groups = len(np.unique(self._rows.groups)) if is_grouped else None
        with bar("Testing", measured=False):
            scores, remarks = scores_of(self._target, self._pairs(net), self._rows.groups)
        remarks += ["The intervals allow for the rows of a group being alike."] * is_grouped
        if self._target.kind == "classes" and (unlearnt := np.flatnonzero(self._target.means == 0)).size:
            remarks.append(f"No training row has {brief([self._target.names[k] for k in unlearnt.tolist()])[1:-1]}.")
        if (groups or len(self.test)) < (5 if groups else 30):
            remarks.append(f"These are too few {'groups' if groups else 'rows'} for more than a rough score.")
        return HeldOutReport(len(self.test), groups, scores, remarks)

    def _pairs(self, net: Net) -> Iterator[Pair]:
        target, labels = self._target, self._packed.columns[1]
        at_once = max(1, _MOST_POSITIONS // labels.size) if target.masks else len(self.test)
        for rows in np.split(self.test, range(at_once, len(self.test), at_once)):
            has_classes = target.masks and target.kind == "classes"  # the shares of all classes may be too large
            found = (net.classify if has_classes else net.predict)(self.data(rows=rows, phase="test"))
            pieces = [row[None] for row in found] if target.masks else [found]
            for predicted, true in zip(pieces, label_blocks(labels, rows, target.masks), strict=True):
                yield target.truth(predicted) if has_classes and not target.one_hot else predicted, target.truth(true)

    def __repr__(self) -> str:
        return f"<Split of {len(self.train):,} training rows and {len(self.test):,} held out>"


@checked
def hold_out(
    source: PathLike | Sequence[PathLike],
    *,
    label: Columns | None = None,
    group: str | int | None = None,
    share: float | None = None,
    task: Literal["classification", "regression"] | None = None,
    signal: bool = False,
    channels: Channels | None = None,
    words: Columns = (),
    seed: int = 0,
    progress: bool = True,
    **reading: Any,
) -> Split:
    """Read whatever `md.pack` takes, or HDF5, as `minidl fit` does, and hold out a `share` of the rows, by default 0.2.

    They are drawn from each class alike, and all rows of a `group` stay together. That is a column or a dataset, or
    for a folder a regular expression that finds the group in each file's path. `signal` says that a table's columns
    are times, `words` names columns of numbers that stand for categories, and `channels` says where an array has its
    channels. The other arguments are those of `md.pack`. What is packed stays in the temporary folder while the
    result is in use.
    """
    one_of(None, "task", task, None, "classification", "regression")
    one_of(None, "channels", channels, None, "first", "last", "none")
    share = None if share is None else number(None, "share", share, least=0, below=1)
    packed, seed = Packed(source, progress), whole(None, "seed", seed, least=0)
    with renamed(packed.path, packed.sources[0]):
        packed.read(label, group, words, signal, reading)
        split = _split(packed, share, task, channels or packed.channels(signal), seed)
    if progress and split.notes:
        say("\n".join(split.notes))
    return split


def _split(packed: Packed, share: float | None, task: str | None, channels: Channels, seed: int) -> Split:
    data, labels = packed.columns
    space = {"first": data.shape[1:], "last": data.shape[:-1], "none": data.shape}[channels]
    masks = bool(space) and labels.shape[-len(space) :] == space and math.prod(space) > 1
    rows, notes = labelled_rows(labels, masks), list[str]()
    if len(rows) < len(labels):
        notes.append(f"Left out the rows with no label: {len(labels) - len(rows):,}.")
    task = task or ("classification" if packed.is_folder and not masks else None)
    target = target_of(labels, rows, len(space), masks, task)
    if task is None and not masks and not target.one_hot and target.kind != "labels":
        if target.kind == "values":
            notes.append("Took the labels for quantities. If they are classes, give --classification.")
        elif not isinstance(target.names[0], str) and len(target.names) > 2:
            notes.append(f"Took the labels for {len(target.names)} classes. If they are quantities, give --regression.")

    least, groups = LEAST_MASKS if masks else LEAST_ROWS, packed.groups
    if share is None:
        is_enough = len(rows) >= 3 * least and (groups is None or len(np.unique(groups[rows])) >= 2 * LEAST_GROUPS)
        share = max(SHARE, least / len(rows)) if is_enough else 0
    strata = target.truth(labels.take(rows)) if target.kind == "classes" and not masks else None
    parts = divided(data, rows, strata, groups, share, seed)
    if len(np.unique(parts.groups)) < LEAST_GROUPS:
        parts = Rows(rows, rows[:0], rows[:0], [])
    packed.learn_from(parts.train)

    data, labels = packed.columns
    shape = data.shape if data.sizes is None else tuple(np.median(data.sizes[parts.train], axis=0).astype(int).tolist())
    known = Task(
        rows=len(parts.train),
        shape=(shape[-1], *shape[:-1]) if channels == "last" else shape,
        target=target.kind,
        outputs=len(target.names),
        rank=len(space),
        varies=data.sizes is not None,
        masks=masks,
        missing=packed.may_have_gaps(),
        missing_targets=target.has_gaps,
    )
    target = replace(target, means=target.mean_of(labels, parts.train))
    notes = [*packed.notes, *notes, *parts.notes]
    return Split(packed, parts, target, known, channels, [each for each in notes if "md.Net(" not in each])
