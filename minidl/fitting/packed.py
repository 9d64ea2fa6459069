"""Any source as HDF5 with data and labels: where it lies, or packed into the temporary folder."""

import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from minidl.arguments import PathLike, as_path, listed
from minidl.data import ragged
from minidl.data.storage import kinds
from minidl.data.storage.column import Column
from minidl.data.storage.files import find_files
from minidl.data.storage.opening import opened
from minidl.errors import ConfigError, DataError
from minidl.files import arrays, frames
from minidl.files.feeding import is_packable, needs_packing
from minidl.files.folders import is_folder, is_packed_folder
from minidl.files.packing import pack, table_options
from minidl.files.table import Columns
from minidl.files.tables import open_table
from minidl.fitting.rows import read_groups
from minidl.fitting.tables import Survey
from minidl.layers import HDF5Data
from minidl.text import brief, shown

_USUAL_NAMES = {"data": ("data", "x", "images", "features"), "label": ("label", "labels", "y", "target", "masks")}

Channels = Literal["first", "last", "none"]


class Packed:
    """After `read`, `layer` reads all rows, and `groups` has a code for each if there are groups."""

    def __init__(self, source: PathLike | Sequence[PathLike], progress: bool) -> None:
        self.sources, self._progress = [as_path(each, "source") for each in listed(source)], progress
        if len(self.sources) not in (1, 2):
            raise ConfigError(f"Give one file or folder, or one of data and one of labels, not {len(self.sources)}.")
        self.path = Path(tempfile.mkdtemp(), "packed.h5")
        weakref.finalize(self, shutil.rmtree, self.path.parent, ignore_errors=True)
        self.layer, self.notes = HDF5Data(source=self.path, batch_size=64), list[str]()
        self.groups: np.ndarray | None = None
        self._survey: Survey | None = None
        self._inputs: Sequence[str] = ()
        self._shape: Sequence[int] | None = None
        self.is_folder = any(map(is_folder, self.sources))

    def read(
        self, label: Columns | None, group: str | int | None, words: Columns, signal: bool, options: dict[str, Any]
    ) -> None:
        """`options` are those of `pack`, with `matlab` and `sizes` for HDF5."""
        own = {name: options.pop(name) for name in ("matlab", "sizes") if name in options}
        self.layer, self._shape = replace(self.layer, **own), options.get("shape")
        for name in () if self.is_folder else options.keys() & {"resize", "spacing", "like"}:
            raise ConfigError(f"--{name} is for a folder of images, and {shown(self.sources[0])} is not one.")
        if self.is_folder:
            self.notes += pack(self.sources, self.path, progress=self._progress, label=label, **options)
        elif not self._read_table(label, group, words, signal, options):
            self._read_arrays(label, options)
            self.is_folder = is_packed_folder(self.layer.source)
        if not self._survey:
            self.groups = read_groups(self.layer.source, None if group is None else str(group), self.notes)
        if words and not self._survey:
            raise ConfigError(f"--words is for a table's columns, and {shown(self.sources[0])} has none.")
        if self.groups is not None and len(self.groups) != len(data := self.columns[0]):
            raise DataError(
                f"{data.parts[0].name} has {len(data):,} rows, but there are groups for {len(self.groups):,}."
            )

    @cached_property
    def columns(self) -> tuple[Column, Column]:
        """The data and the labels."""
        found = self.layer.dataset().columns
        return found["data"].widened(), found["label"].widened()

    def learn_from(self, rows: np.ndarray) -> None:
        """Drop a table's inputs that only other rows have, so that the held-out rows are read as new ones will be."""
        if self._survey:
            names, notes = self._survey.inputs(rows)
            self.notes += notes
            if names != self._inputs:
                self._survey.pack(names, self.path, self._shape, self._progress)
                del self.columns
            self._survey = None  # it holds the whole table

    def may_have_gaps(self) -> bool:
        """A table's new rows may, even if these have none."""
        if self._inputs or (data := self.columns[0]).dtype.kind != "f":
            return bool(self._inputs)
        return any(ragged.rows_with(block, np.isnan).any() for block in arrays.column_blocks(data))

    def channels(self, signal: bool) -> Channels:
        """An array does not say which of its axes they are, if any."""
        data = self.columns[0]
        shape, are_bytes = data.shape, data.parts[0].dtype == np.uint8
        if len(shape) < 2:
            return "none" if shape and (signal or data.free or (self._survey and self._survey.is_signal)) else "first"
        if 0 in data.free:  # channels never differ in number
            return "none" if len(shape) - 1 in data.free else "last"
        if self.is_folder or self._shape or data.free:
            return "first"
        found: Channels = "first"
        if not signal and (min(shape) >= 16 if are_bytes else min(shape) == max(shape) >= 8):
            found = "none"
        elif shape[-1] <= (16 if len(shape) == 2 else 4) and shape[0] >= 4 * shape[-1]:
            found = "last"
        has = "no channels" if found == "none" else f"their channels {found}"
        self.notes.append(f"Took rows of the shape {shape} to have {has}. To choose, give --channels.")
        return found

    def _read_table(
        self, label: Columns | None, group: str | int | None, words: Columns, signal: bool, options: dict[str, Any]
    ) -> bool:
        """False if it is no table, or one of nothing but series, which needs no survey."""
        path = self.sources[0]
        if options.get("datasets") or not (options.get("key") or needs_packing(replace(self.layer, source=path))):
            return False
        with ExitStack() as stack:
            stream, _ = arrays.opened(path, stack)
            if arrays.arrays_in(stream, shown(path), tempfile.TemporaryFile) is not None:
                return False
            given = table_options({"label": label} | {k: v for k, v in options.items() if k != "shape"})
            table = open_table(path, stream, stack, given)
            if not any(table.names) and (table.label is not None or (table.is_padded(given) and group is None)):
                options |= {"label": label, "on_bad_row": "keep"}
                return False
            self._survey = survey = Survey(self.sources, table, given, group, words, signal)
        self.groups, self._inputs = survey.groups(), survey.inputs()[0]
        self.notes += [*survey.notes, *survey.pack(self._inputs, self.path, self._shape, self._progress)]
        return True

    def _read_arrays(self, label: Columns | None, options: dict[str, Any]) -> None:
        """Datasets keep their names where they can, so that the model finds them in files of the same form."""
        first, datasets = self.sources[0], dict(options.pop("datasets", None) or {})
        if len(self.sources) > 1:
            options["label"] = label
        elif label is not None and "label" not in options:
            datasets["label"] = str(listed(label)[0])
        if is_packable(first) or len(self.sources) > 1:
            is_archive = first.is_file() and kinds.kind_of(first) == kinds.ZIP
            if is_archive and self._shape:
                with np.load(first) as archive:
                    options["datasets"], datasets = _named(archive.files, datasets, first), {}
        else:
            with opened(find_files(first)[0]) as file:
                datasets = _named(frames.contents(file)[0], datasets, first)
                if not options and not frames.categories(file, datasets["label"]):
                    self.layer = replace(self.layer, source=first, datasets=datasets)
                    return
            options["datasets"], datasets = datasets, {}
        self.notes += pack(self.sources, self.path, progress=self._progress, **options)
        with opened(self.path) as file:
            self.layer = replace(self.layer, datasets=_named(frames.contents(file)[0], datasets, first))


def _named(names: Sequence[str], given: Mapping[str, str], path: Path) -> dict[str, str]:
    """The datasets of the data and the labels: as given, or else by their usual names."""
    by_lower_case = {name.lower(): name for name in names}
    found = {
        top: [by_lower_case[each] for each in usual if each in by_lower_case] for top, usual in _USUAL_NAMES.items()
    }
    for top in found.keys() - given.keys():
        if not found[top]:
            fix = "--dataset data=NAME --dataset label=NAME" if len(names) > 1 else "a second file, of labels"
            raise DataError(f"{shown(path)} does not show its data and labels: it holds {brief(names)}. Give {fix}.")
    return {top: each[0] for top, each in found.items() if each} | dict(given)
