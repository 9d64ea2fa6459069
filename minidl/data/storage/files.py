"""From a `source` (an HDF5 file, a list file, a glob, or a list of these) to the HDF5 files that it names."""

import glob
import itertools
import os
import re
from pathlib import Path
from typing import Any

import h5py

from minidl.data.storage import kinds
from minidl.errors import DataError, did_you_mean
from minidl.text import shown

LIST_BYTES = 2**26  # room for half a million long paths

_WRITE = 'with h5py.File("data.h5", "w") as file: file["data"], file["label"] = x, y'
_CONVERT = f"and give the arrays to md.MemoryData, or convert it yourself: {_WRITE}"
_PACK = "Convert it with `minidl pack FILE data.h5`; or read it with"
_PREDICT = 'To predict, md.write_predictions(net, path, "out.csv") takes it as it is'
_ADVICE = {
    **dict.fromkeys([kinds.OFFICE, kinds.PARQUET], f"Convert a table with `minidl pack FILE data.h5`. {_PREDICT}"),
    **dict.fromkeys(
        [kinds.PNG, kinds.JPEG, kinds.TIFF, kinds.WAV], f'Pack its folder: md.pack(folder, "data.h5"). {_PREDICT}'
    ),
    kinds.MATLAB_5: f"In MATLAB, save it again with save(…, '-v7.3'); or read it with scipy.io.loadmat {_CONVERT}",
    kinds.ZIP: f"{_PACK} np.load {_CONVERT}",
    kinds.NPY: f'{_PACK} np.load(…, mmap_mode="r") {_CONVERT}',
    kinds.TABLE: f"{_PACK} np.loadtxt or pandas.read_csv {_CONVERT}",
    kinds.GZIP: "Decompress it first; if it holds IDX or a table, `minidl pack FILE data.h5` converts it as it is",
    kinds.NETCDF_3: "Convert it to netCDF-4, with `nccopy -k nc4 FILE data.nc`",
    kinds.GIT_LFS: "Fetch the data itself with `git lfs pull`",
}
_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".nc")


def find_files(source: Any) -> list[Path]:
    """The files in order, as absolute paths, so that the working folder may change."""
    return files_and_lists(source)[0]


def files_and_lists(source: Any) -> tuple[list[Path], list[Path]]:
    """As `find_files`, and the list files that named some of them."""
    files, lists = [], []
    for entry in source if isinstance(source, list | tuple) else [source]:
        for path in _matches(os.path.expanduser(entry)):  # noqa: PTH111 (Path.expanduser raises for an unknown user)
            try:
                if h5py.is_hdf5(path):
                    files.append(path)
                else:
                    files += _listed_in(path)
                    lists.append(path.absolute())
            except OSError as error:
                raise DataError(f"{shown(path)} cannot be read: {error}") from error
    return [path.absolute() for path in files], lists


def source_name(source: Any) -> str:
    if not isinstance(source, list | tuple):
        return shown(source)
    return shown(source[0]) + (f" and {len(source) - 1:,} more" if len(source) > 1 else "")


def _is_file(path: str | Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises for a name that is too long)


def _matches(name: str) -> list[Path]:
    if _is_file(name):
        return [Path(name)]
    if os.path.isdir(name):  # noqa: PTH112
        pattern = Path(name, "*.h5").as_posix()
        raise DataError(
            f"{shown(name)} is a folder. To read the HDF5 files in it, give a glob such as {pattern!r}. If it holds "
            f'images or sound, pack it first: md.pack(folder, "data.h5"). {_PREDICT}.'
        )
    if not glob.has_magic(name) or "\0" in name:
        raise DataError(f"{shown(name)} does not exist, or is not a file.{_hint(Path(name))}")
    if found := sorted(filter(_is_file, glob.glob(name, recursive=True))):  # noqa: PTH207
        return [Path(each) for each in found]
    raise DataError(f"No file matches {shown(name)}, from the working folder {shown(Path.cwd())}.")


def _hint(missing: Path) -> str:
    try:
        neighbours = [each.name for each in missing.parent.iterdir()]
    except (OSError, ValueError):
        return f" Neither does its folder, {shown(missing.parent.absolute())}."
    return f" {did_you_mean(missing.name, neighbours)}" if neighbours else ""


def _listed_in(path: Path) -> list[Path]:
    if kind := kinds.kind_of(path):
        raise DataError(f"{shown(path)} is {kind}, not HDF5. {_ADVICE.get(kind, f'Read it {_CONVERT}')}.")
    if path.suffix.lower() in _HDF5_SUFFIXES:
        raise DataError(f"{shown(path)} is not an HDF5 file: it is empty, cut short or of another format.")
    neither = f"{shown(path)} is neither an HDF5 file nor a list of them"
    if path.stat().st_size > LIST_BYTES:
        raise DataError(f"{neither}: a list may be at most {LIST_BYTES >> 20} MB long.")
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise DataError(f"{neither}: byte {error.start} is not UTF-8. If it is a list, save it as UTF-8.") from None
    # Names on disk are UTF-8 even where the locale, as in some batch jobs, says otherwise.
    entries = [(number, os.fsdecode(line.strip().encode())) for number, line in enumerate(lines, start=1)]
    files = [_entry(path, number, line) for number, line in entries if line and not line.startswith("#")]
    if not files:
        raise DataError(f"{shown(path)} lists no files. Give the path of one HDF5 file on each line.")
    return files


def _entry(list_file: Path, number: int, line: str) -> Path:
    """A path counts from the list's folder or, as in Caffe, from the working folder."""
    place = f"{shown(list_file)}, line {number}"
    comments = [match.start() for match in itertools.islice(re.finditer(r"\s#", line), 3)]
    for text in [line, *(line[:start].rstrip() for start in reversed(comments))]:  # a name may hold " #" too
        name = Path(os.path.expanduser(text) if text.startswith("~/") else text)  # noqa: PTH111
        found = [path.absolute() for path in (list_file.parent / name, name) if _is_file(path)]
        if len(found) == 2 and not found[0].samefile(found[1]):
            raise DataError(
                f"{place}: {shown(text)} could be {shown(found[0])}, beside the list, or {shown(found[1])}, in the "
                "working folder, and these are different files. Write the full path."
            )
        if found:
            return found[0]
    if re.search(r"\d[,;\t ]+[-+]?\.?\d[\d.eE+-]*$", line[-100:]):
        raise DataError(f"{place} holds numbers, not a path. This looks like {kinds.TABLE}. {_ADVICE[kinds.TABLE]}.")
    searched = "" if name.is_absolute() else f" beside the list or in the working folder {shown(Path.cwd())}"
    raise DataError(f"{place}: there is no file {shown(text)}{searched}. Each line must hold one path, unquoted.")
