"""From folders to rows: which files count, and which class or mask each has."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

from minidl.arguments import PathLike, as_path
from minidl.errors import DataError
from minidl.files.folders.opening import ENDINGS, ending_of
from minidl.text import brief, printable, shown

_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "system volume information", "icon\r"}
_IMAGE_WORDS = {
    "image",
    "images",
    "imagestr",
    "imagests",
    "img",
    "imgs",
    "imaging",
    "volume",
    "volumes",
    "scan",
    "scans",
}
_MASK_WORDS = {"mask", "masks", "label", "labels", "labelstr", "labelsts", "seg", "segmentation", "segmentations", "gt"}
_MAYBE_MASK = re.compile("|".join(_MASK_WORDS), re.IGNORECASE)  # faster than splitting each name
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}
_SUFFIX = re.compile(r"[_. -]\d*[^\W\d_][^\W_]*$")  # such as _L or _1stHO, where all masks have it
_CHANNEL = re.compile(r"_\d{4}$")  # nnU-Net keeps each channel in a file of its own: case_0000, case_0001
_MODALITY = re.compile(r"[_-][^\W\d_][^\W_]*$")  # so does BraTS: case_flair, case_t1

Split = bool | list[str]  # whether channels are in numbered files of their own; or what their files' names end in


class File(NamedTuple):
    path: str
    name: str  # from the folder, with / between its parts

    @property
    def stem(self) -> str:
        return self.name[: -len(ending_of(self.name))]


class Row(NamedTuple):
    files: tuple[File, ...]  # whose channels are joined
    stem: str  # that of its name, without a channel's number
    label: str | None = None
    mask: File | None = None


def is_folder(path: PathLike) -> bool:
    """One image, scan or sound file counts as a folder that holds just that."""
    return os.path.isdir(path := as_path(path)) or path.name.lower().endswith(ENDINGS)  # noqa: PTH112


def find_rows(
    sources: Sequence[Path], labelled: bool, split: Split | None, refuse: Callable[[DataError], None], notes: list[str]
) -> list[Row]:
    """In the order of their names. `split` is None unless a model settles it.

    `refuse` is given the error for each row that is left out.
    """
    if len(sources) == 1 and (inner := _inner_folders(sources[0])):
        sources = inner
        notes.append(f"The images are in {shown(inner[0])}, and their masks in {shown(inner[1])}.")
    files, masks = _files(sources[0], notes), None
    first, last = sources[0].resolve(), sources[-1].resolve()
    if first != last:
        if last.is_relative_to(first):
            prefix = f"{last.relative_to(first).as_posix()}/"
            files = [file for file in files if not file.name.startswith(prefix)] or files
        masks = _files(sources[1], notes)
    elif named := [file for file in files if _is_named_mask(file)]:
        others = [file for file in files if not _is_named_mask(file)]
        cases = {_words(stem) for file in others for stem in (file.stem, _CHANNEL.sub("", file.stem), _case(file))}
        if others and (sources[1:] or any(_words(file.stem) in cases for file in named)):
            files, masks = others, named
            notes.append(f"By their names, {shown(named[0].name)} and its like are masks.")
        elif labelled and others and {_top(file.name) for file in named} == {_top(file.name) for file in others}:
            raise DataError(
                f"By its name, {shown(named[0].path)} is a mask, but no image has the rest of that name. Name them as "
                "a.png and a_mask.png, with any channels as a_0000, a_0001; or give --no-label."
            )
    if labelled and len(_SPLITS & (tops := {_top(file.name).lower() for file in files})) > 1:
        raise DataError(
            f"{shown(sources[0])} has the subfolders {brief(sorted(tops))}, which would be mixed. Pack each by itself."
        )
    if labelled and masks:
        return _paired(files, masks, split, refuse, notes)
    if labelled and sources[1:]:
        raise DataError(f"{shown(sources[0])} is given twice, and no names such as a_mask.png tell masks from images.")
    rows = _rows(files, sources[0].name.lower() in ("imagestr", "imagests") if split is None else split)
    return _classed(sources[0], rows, notes) if labelled else rows


def split_of(rows: Sequence[Row]) -> Split:
    """How new images are to be found, given those of training."""
    if any(row.stem != row.files[0].stem and _CHANNEL.search(row.files[0].stem) for row in rows):
        return True
    return len(rows[0].files) > 1 and list(map(_modality, rows[0].files))


def normal(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def as_text(name: str) -> str:
    """A name on disk may be any bytes."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _inner_folders(folder: Path) -> list[Path]:
    """A folder's own images/ and masks/, or else nothing."""
    names = {entry.name.lower(): Path(entry) for entry in _entries(folder) if entry.is_dir()} if folder.is_dir() else {}
    found = [
        [names[word] for word in words & names.keys() - {"imagests", "labelsts"}]
        for words in (_IMAGE_WORDS, _MASK_WORDS)
    ]
    return [*found[0], *found[1]] if len(found[0]) == len(found[1]) == 1 else []


def _entries(folder: PathLike) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            shown_ones = [each for each in entries if each.name[0] != "." and each.name.lower() not in _LITTER]
    except OSError as error:
        raise DataError(f"The folder {shown(folder)} cannot be read: {error.strerror}.") from error
    return sorted(shown_ones, key=lambda each: (normal(each.name), each.name))


def _files(folder: Path, notes: list[str]) -> list[File]:
    def walk(path: str, prefix: str, above: tuple[str, ...]) -> Iterator[File]:
        if (real := os.path.realpath(path)) in above:
            raise DataError(f"{shown(path)} is a link to a folder that holds it. Remove the link.")
        for entry in _entries(path):
            if entry.is_dir():
                yield from walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
            else:
                yield File(entry.path, prefix + entry.name)

    if not folder.is_dir() and ending_of(folder.name) in ENDINGS:
        return [File(str(folder), folder.name)]
    if folder.is_file():
        raise DataError(
            f"{shown(folder)} is neither a folder nor an image. Images take their labels from a subfolder for each "
            "class, or from a second folder of masks."
        )
    found = list(walk(str(folder), "", ()))
    files = [file for file in found if file.name.lower().endswith(ENDINGS)]
    others = Counter(ending_of(Path(f.name).name) for f in found if not f.name.lower().endswith(ENDINGS))
    listed = ", ".join(f"{count:,} {printable(ending) or 'with no ending'}" for ending, count in others.most_common(5))
    if not files:
        raise DataError(
            f"{shown(folder)} holds no PNG, JPEG, TIFF, NIfTI or WAV files{f', only {listed}' * bool(others)}."
            + " DICOM must be converted to NIfTI first, as dcm2niix does." * (".dcm" in others)
        )
    notes += [f"Passed over other files in {shown(folder)}: {listed}."] * bool(others)
    return files


def _rows(files: list[File], split: Split) -> list[Row]:
    if not split:
        return [Row((file,), file.stem) for file in files]
    pattern, cases = _CHANNEL if split is True else _MODALITY, defaultdict[tuple[str, str], list[File]](list)
    for file in files:
        cases[normal(pattern.sub("", file.stem)), ending_of(file.name)].append(file)
    rows = []
    for channels in cases.values():
        stem = pattern.sub("", channels[0].stem)
        found = {match[0].lower(): file for file in channels if (match := pattern.search(file.stem))}
        wanted = [f"_{number:04}" for number in range(len(channels))] if split is True else split
        if found and (lacking := [each for each in wanted if each not in found]):
            raise DataError(
                f"{shown(channels[0].path)} is one channel of an image, whose channel {lacking[0]} is missing."
            )
        rows.append(Row(tuple(found[each] for each in wanted) if found else tuple(channels), stem))
    return rows


def _case(file: File) -> str:
    """A scan's stem without the name of its modality."""
    return _MODALITY.sub("", file.stem) if ending_of(file.name).startswith(".nii") else file.stem


def _modality(file: File) -> str:
    return file.stem[len(_case(file)) :].lower()


def _split_for(files: list[File], masks: list[File], notes: list[str]) -> Split:
    """Files are channels only if they pair with the masks in no other way."""
    stems = {_words(mask.stem) for mask in masks}
    if any(_words(file.stem) in stems for file in files):
        return False
    if any(file.stem.endswith("_0000") and _words(file.stem[:-5]) in stems for file in files):
        return True
    modalities = sorted({_modality(file) for file in files if _words(_case(file)) in stems})
    notes += [f"The files that end in {brief(modalities)} are the channels of one scan."] * (len(modalities) > 1)
    return modalities


def _classed(folder: Path, rows: list[Row], notes: list[str]) -> list[Row]:
    loose = [row for row in rows if "/" not in row.stem]
    if len(loose) == len(rows):
        notes.append(f"There are no labels, since {shown(folder)} has no subfolder for each class.")
        return rows
    if loose:
        raise DataError(
            f"{shown(loose[0].files[0].path)} has no class: it lies beside the classes' subfolders. Move it into one, "
            "or give --no-label."
        )
    tops = [_top(row.stem) for row in rows]
    classes = {top: as_text(normal(top)) for top in dict.fromkeys(tops)}
    if len(classes) == 1 and all(row.stem.count("/") > 1 for row in rows):  # as when an archive is unpacked
        raise DataError(f"All files would have one class. Pack {shown(folder / tops[0])}, or give --no-label.")
    if empty := [entry.name for entry in _entries(folder) if entry.is_dir() and entry.name not in classes]:
        notes.append(f"The subfolders {brief(empty)} hold nothing to pack, so they are not classes.")
    return [Row(row.files, row.stem, classes[top]) for row, top in zip(rows, tops, strict=True)]


def _top(name: str) -> str:
    """The first subfolder, if there is one."""
    return name[: name.find("/")] if "/" in name else ""


def _all_words(stem: str) -> list[str]:
    return re.findall(r"\d+|[^\d\s_./-]+", normal(stem).casefold())


def _words(stem: str) -> tuple[str, ...]:
    """Those that tell one case from another: `img_07` and `07_mask` have the same."""
    return tuple(word for word in _all_words(stem) if word not in _IMAGE_WORDS and word not in _MASK_WORDS)


def _is_named_mask(file: File) -> bool:
    """A subfolder such as `with_mask` is a class."""
    if not _MAYBE_MASK.search(file.name):
        return False
    *folders, name = file.stem.lower().split("/")
    return not _MASK_WORDS.isdisjoint([*folders, *_all_words(name)])


def _paired(
    files: list[File], masks: list[File], split: Split | None, refuse: Callable[[DataError], None], notes: list[str]
) -> list[Row]:
    """By the strictest rule that leaves the fewest files alone."""
    rows = _rows(files, split or _split_for(files, masks, notes))

    def by_keys(key: Callable[[str], Any], suffix: str) -> tuple[Callable[[str], Any], dict[Any, list[File]]]:
        found = defaultdict[Any, list[File]](list)
        for mask in masks:
            found[key(mask.stem.removesuffix(suffix))].append(mask)
        return key, found

    suffixes = {match and match[0] for match in (_SUFFIX.search(mask.stem) for mask in masks)}
    rules = [(normal, ""), (_words, ""), *((normal, each) for each in suffixes if each and len(suffixes) == 1)]
    key, by_key = max(starmap(by_keys, rules), key=lambda rule: sum(rule[0](row.stem) in rule[1] for row in rows))
    used: dict[File, Row] = {}
    for row in rows:
        image, found = shown(row.files[0].path), by_key[key(row.stem)]
        if not found:
            refuse(DataError(f"{image} has no mask of that name. The masks have names such as {shown(masks[0].name)}."))
        elif found[1:]:
            raise DataError(f"{image} has two masks, {shown(found[0].path)} and {shown(found[1].path)}. Keep one.")
        elif found[0] in used:
            other = shown(used[found[0]].files[0].path)
            raise DataError(f"{shown(found[0].path)} is the mask of both {other} and {image}. Keep one of them.")
        else:
            used[found[0]] = row._replace(mask=found[0])
    if spare := [mask for mask in masks if mask not in used]:
        notes.append(f"Left out masks with no image: {len(spare):,}, such as {shown(spare[0].path)}.")
    return list(used.values())
