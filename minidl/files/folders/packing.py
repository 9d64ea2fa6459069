"""A folder into an HDF5 file. All headers and masks are checked first, so a mistake shows before the long part."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from minidl.arguments import PathLike, as_path
from minidl.atomic import replacing
from minidl.data.storage import packed
from minidl.data.storage.files import find_files
from minidl.data.storage.opening import opened
from minidl.errors import ConfigError, DataError
from minidl.files.folders.form import Form, form_for, header_of, spacing_notes, values_of, voxel_range
from minidl.files.folders.legend import Contents, Legend, contents_of, legend_for
from minidl.files.folders.listing import Row, as_text, find_rows
from minidl.files.folders.media import Header, by
from minidl.files.folders.workers import BATCH_BYTES, Workers, workers
from minidl.files.output import bar, refuse_full_disk
from minidl.net import Net, core_of, load
from minidl.system import available_memory, enough_memory
from minidl.text import shown

MOST_NAMED = 5
_TO_SKIP = "To leave out such files, pack with --on-bad-row skip."

Like = Mapping[str, Mapping[str, Any]]  # the recorded `Form` under "data", and any `Legend` under "label"


def pack_for(net: Net, sources: Sequence[Path], path: Path, labelled: bool, progress: bool) -> list[str]:
    """Pack a folder, or one of images and one of masks, as the net's training images were. Gives notes."""
    notes = pack_folder(sources, path, labelled=labelled, progress=progress, like=net)
    with opened(path) as file:
        if labelled and "label" not in file:
            raise DataError(
                f"{shown(sources[0])} has no labels. Give it a subfolder for each class, or give --labels MASKS."
            )
    return notes


@enough_memory()
def pack_folder(
    sources: Sequence[Path],
    path: Path,
    *,
    labelled: bool = True,
    resize: Any = None,
    spacing: Any = None,
    like: Net | PathLike | None = None,
    skip: bool = False,
    progress: bool = True,
) -> list[str]:
    known = {} if like is None else recorded(like)
    if "kind" in known.get("data", {}) and (resize is not None or spacing is not None):
        raise ConfigError("--like sets the size and the spacing, so leave out --resize and --spacing.")
    survey = Survey(sources, known, labelled, skip, progress)
    with workers(len(survey.rows)) as pool, replacing(path, DataError) as temporary:
        form, legend = survey.check(pool, resize, spacing)
        rows, sizes = survey.rows, [form.size_for(header) for header in survey.headers]
        with temporary.open("w+b") as stream, h5py.File(stream, "w", libver=("v108", "v108")) as file:
            facts: dict[str, Any] = {"size": sizes[0] if len(set(sizes)) == 1 else None}
            facts |= {"voxels": voxel_range(survey.headers)} if form.kind == "scan" else {}
            outputs = [_Output(file, "data", (form.channels,), sizes, asdict(form) | facts)]
            if legend:
                channels = (legend.channels,) if legend.channels > 1 else ()
                outputs.append(_Output(file, "label", channels, sizes, asdict(legend)))
            elif rows[0].label is not None:
                file["label"] = _classes([row.label or "" for row in rows], known.get("label", {}).get("is_text"))
            file["file"] = _text([as_text(row.files[0].name) for row in rows])
            refuse_full_disk(path, temporary, sum(output.bytes for output in outputs))
            for arrays in survey.each(pool, partial(_read, form, legend), f"Writing {shown(path)}", form):
                for output, array in zip(outputs, arrays, strict=False):
                    output.append(array)
    return survey.notes


def is_packed_folder(source: Any) -> bool:
    """Whether an HDF5 source was packed from a folder, and so has each row's path in `file`."""
    with opened(find_files(source)[0]) as file:
        return "file" in file and "data" in file and packed.ATTRIBUTE in file["data"].attrs


def recorded(like: Net | PathLike) -> Like:
    """How a packed file's images were read, or a net's. Of a net that was trained on arrays, little is known."""
    if not isinstance(like, Net):
        if (path := as_path(like, "like")).is_file() and h5py.is_hdf5(path):
            with opened(path) as file:
                found = {
                    top: packed.parsed(file[top].attrs.get(packed.ATTRIBUTE)) for top in {"data", "label"} & {*file}
                }
                if "label" in file and isinstance(file["label"], h5py.Dataset) and file["label"].dtype == object:
                    found["label"]["is_text"] = True
            if found.get("data"):
                return found
            if found:
                raise ConfigError(f"--like takes a model or a packed folder, and {shown(path)} is neither.")
        like = load(path, "reference")
    core = core_of(like)
    found = {"data": {}, "label": {}}
    for record in (packed.parsed(text) for each in reversed(core.readings) for text in each.packed.values()):
        found["data" if "kind" in record else "label"] = record
    shape: Any = core.test.shapes.get("data") or next(iter(core.test.shapes.values()), ())
    if not found["data"] and len(shape) == 3 and shape[0] in (1, 3):
        found["data"] = {"channels": shape[0], "mixable": True}
    found["label"]["is_text"] = isinstance(like.classes, list) and isinstance(like.classes[0], str)
    return found


class Survey:
    """The rows of a folder, and once they are checked their headers."""

    def __init__(self, sources: Sequence[Path], like: Like, labelled: bool, skip: bool, progress: bool) -> None:
        self._like, self._skip, self._progress, self._name = like, skip, progress, shown(sources[0])
        self._errors: list[DataError] = []
        self.notes: list[str] = []
        self.headers: list[Header] = []
        self.rows = find_rows(sources, labelled, like.get("data", {}).get("split"), self._errors.append, self.notes)
        self._refuse_errors()

    def check(self, pool: Workers, resize: Any = None, spacing: Any = None) -> tuple[Form, Legend | None]:
        self.headers = self._kept(pool, header_of, [(row,) for row in self.rows], [0] * len(self.rows))
        header, row = max(zip(self.headers, self.rows, strict=True), key=lambda pair: pair[0].bytes)
        if 3 * header.bytes > (free := available_memory()):
            size = f"{by(header.shape)} {header.dtype.name}"
            raise DataError(
                f"{shown(row.files[0].path)} claims {size}, too much for the {free:,} bytes of free memory."
            )
        masks = []
        if self._skip or self.rows[0].mask:
            items = [(row, header, self._skip) for row, header in zip(self.rows, self.headers, strict=True)]
            masks = self._kept(pool, _tried, items, [header.bytes for header in self.headers])
        form = form_for(self.rows, self.headers, self._like.get("data", {}), resize, spacing)
        legend = legend_for(masks, self._like.get("label", {})) if self.rows[0].mask else None
        self.notes += [f"Left out: {error}" for error in self._errors]
        self.notes += legend.notes() if legend and "values" not in self._like.get("label", {}) else []
        if form.kind == "scan" and not (form.spacing or form.resize):
            self.notes += spacing_notes(self.headers, self._like.get("data", {}).get("voxels"))
        return form, legend

    def each(self, pool: Workers, function: Callable[[Row, Header], Any], doing: str, form: Form) -> Iterator[Any]:
        sizes = [
            max(each.bytes, form.channels * math.prod(form.size_for(each)) * each.dtype.itemsize)
            for each in self.headers
        ]
        results = pool.map(function, list(zip(self.rows, self.headers, strict=True)), sizes)
        with bar(doing, self._progress) as advance:
            for done, result in enumerate(results, 1):
                if isinstance(result, DataError):
                    raise DataError(f"{result} {_TO_SKIP}")
                yield result
                advance(done / len(sizes))

    def _kept(
        self, pool: Workers, function: Callable[..., Any], items: Sequence[Any], sizes: Sequence[int]
    ) -> list[Any]:
        """The results for the rows that have one. The others are left out."""
        results, kept = [], []
        with bar(f"Checking {self._name}", self._progress) as advance:
            for number, result in enumerate(pool.map(function, items, sizes)):
                if isinstance(result, DataError):
                    self._errors.append(result)
                else:
                    results.append(result)
                    kept.append(number)
                advance((number + 1) / len(items))
        self.rows, self.headers = [self.rows[k] for k in kept], self.headers and [self.headers[k] for k in kept]
        self._refuse_errors()
        return results

    def _refuse_errors(self) -> None:
        if self._errors and not (self._skip and self.rows):
            more = [f"So it is with {len(self._errors) - MOST_NAMED:,} more."] * (len(self._errors) > MOST_NAMED)
            raise DataError("\n".join([*map(str, self._errors[:MOST_NAMED]), *more, *[_TO_SKIP] * bool(self.rows)]))


def _tried(row: Row, header: Header, with_images: bool) -> Contents | None:
    if with_images:
        values_of(row, header)
    return row.mask and contents_of(row.mask.path)


def _read(form: Form, legend: Legend | None, row: Row, header: Header) -> tuple[np.ndarray, ...]:
    values = form.read(row, header)
    return (values, legend.read(row.mask.path, values.shape[1:])) if legend and row.mask else (values,)


class _Output:
    """One dataset if the sizes are equal, or else a group with one for each row. Contiguous, so boxes read fast."""

    def __init__(
        self, file: h5py.File, name: str, channels: tuple[int, ...], sizes: Sequence[tuple[int, ...]], record: Any
    ) -> None:
        self._count, self._done, self._waiting = len(sizes), 0, list[np.ndarray]()
        self.bytes = math.prod(channels) * sum(map(math.prod, sizes)) * np.dtype(record["type"]).itemsize
        if len(set(sizes)) == 1:
            self._item = file.create_dataset(name, (len(sizes), *channels, *sizes[0]), record["type"])
        else:
            self._item = file.create_group(name)
        self._item.attrs[packed.ATTRIBUTE] = json.dumps(record)

    def append(self, row: np.ndarray) -> None:
        if isinstance(self._item, h5py.Group):
            self._item[f"{self._done:0{len(str(self._count - 1))}}"] = row
            self._done += 1
            return
        self._waiting.append(row)
        stop = self._done + len(self._waiting)
        if stop == self._count or len(self._waiting) * row.nbytes >= BATCH_BYTES:
            self._item[self._done : stop] = np.array(self._waiting) if self._waiting[1:] else row[None]
            self._done, self._waiting = stop, []


def _classes(names: list[str], is_text: bool | None) -> np.ndarray:
    if not is_text and all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in set(names)):
        return np.array(list(map(int, names)))
    return _text(names)


def _text(names: list[str]) -> np.ndarray:
    return np.array(names, h5py.string_dtype())
