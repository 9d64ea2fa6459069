"""Opening an HDF5 file, with errors that name the cause. "Damaged" is said only when nothing else explains it."""

import importlib
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py

from minidl.data.storage.kinds import HDF5, kind_of
from minidl.errors import DataError, MinidlError
from minidl.text import shown

HDF5_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError)  # h5py maps the library's faults to all of these


@contextmanager
def opened(path: Path, error: type[MinidlError] = DataError) -> Iterator[h5py.File]:
    """The file, to read from. Whatever goes wrong with it inside the block is raised as `error`."""
    with reading(shown(path), error):
        try:
            file = _open(path)
        except OSError as fault:
            if (cause := _cause(path, fault)) is None:
                raise
            raise error(f"{shown(path)} {cause}.") from fault
        with file:
            yield file


@contextmanager
def reading(what: str, error: type[MinidlError] = DataError) -> Iterator[None]:
    try:
        yield
    except (*HDF5_ERRORS, zlib.error) as fault:
        if isinstance(fault, MinidlError):
            raise
        raise error(f"{what} cannot be read, so the file may be truncated or damaged: {fault}") from fault


def _open(path: Path) -> h5py.File:
    """HDF5 tells only in its message that a file must be opened in another way."""
    try:
        return h5py.File(path, "r")
    except OSError as fault:
        if "already open for write" in str(fault):  # by a single-writer, multiple-reader (SWMR) writer, or by any other
            return h5py.File(path, "r", swmr=True)
        if "locking flag values don't match" in str(fault):  # this process has it open without a lock
            return h5py.File(path, "r", locking=False)
        raise


def _cause(path: Path, fault: OSError) -> str | None:
    if isinstance(fault, BlockingIOError) or "GetLastError() = 33" in str(fault):  # Windows' ERROR_LOCK_VIOLATION
        return (
            "is locked: another process has it open for writing, or another library in this one has. Close it there. "
            "If nothing is being written to it, set HDF5_USE_FILE_LOCKING=FALSE before Python starts"
        )
    if "unable to lock file" in str(fault):
        return "is on a file system that cannot lock files. Set HDF5_USE_FILE_LOCKING=FALSE before Python starts"
    if "already open for write" in str(fault) or "not already open for SWMR" in str(fault):
        return "is marked as open for writing. Close it in the program that writes it; if that crashed, run h5clear -s"
    if fault.errno:
        return f"cannot be opened: {os.strerror(fault.errno)}"
    if (kind := kind_of(path)) == HDF5:
        return None
    if kind is None:
        return "is not an HDF5 file" if path.stat().st_size else "is not an HDF5 file: it is empty"
    return f"is {kind}, not an HDF5 file"


def load_filters(name: str, dataset: h5py.Dataset) -> bool:
    """Make the dataset's filters available, and say whether it has any."""
    creation = dataset.id.get_create_plist()
    filters = [creation.get_filter(index) for index in range(creation.get_nfilters())]
    for code, _, _, title in filters:
        if h5py.h5z.filter_avail(code):
            continue
        cause = f"{name} is compressed with the filter {code} ({title.decode(errors='replace')[:40]!r})"
        try:
            importlib.import_module("hdf5plugin")  # importing it registers its filters
        except ImportError:
            raise DataError(f'{cause}, which needs hdf5plugin: pip install "minidl[filters]"') from None
        if not h5py.h5z.filter_avail(code):
            raise DataError(f"{cause}, which neither HDF5 nor hdf5plugin has. Set HDF5_PLUGIN_PATH to its plugin.")
    return bool(filters)
