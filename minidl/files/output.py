"""Where results go: files that are never overwritten by accident, and a progress bar."""

import os
import shutil
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from minidl.arguments import PathLike, as_path
from minidl.atomic import refuse_input
from minidl.errors import ConfigError, DataError
from minidl.text import shown

HDF5_SUFFIXES = (".h5", ".hdf5")
_LINE_SECONDS = 10.0

Advance = Callable[[float], None]  # takes the share that is done


def free_path(given: PathLike, suffixes: Collection[str], force: bool, reads: Iterable[PathLike] = ()) -> Path:
    """The path of a result, checked before any work is done for it."""
    path = as_path(given, "output")
    if path.suffix.lower() not in suffixes:
        raise ConfigError(f"The output, {shown(path)}, must end in {' or '.join(suffixes)}.")
    if os.path.lexists(path):
        if not path.is_file():
            raise ConfigError(f"The output, {shown(path)}, exists and is not a plain file. Choose another name.")
        refuse_input(path, map(as_path, reads), ConfigError)
        if not force:
            raise ConfigError(f"{shown(path)} exists. Choose another name, or give --force to replace it.")
    return path


def refuse_full_disk(path: Path, partial: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(partial.parent).free):
        raise DataError(f"{shown(path)} needs {size:,} bytes, by its source's header, and {free:,} are free.")


@contextmanager
def bar(doing: str, show: bool = True, measured: bool = True) -> Iterator[Advance]:
    """A bar on standard error if that is a terminal, and otherwise a line now and then."""
    if show and sys.stderr.isatty():
        from rich import console, progress  # slow to import

        time_column = progress.TimeRemainingColumn() if measured else progress.TimeElapsedColumn()
        columns = progress.TextColumn("{task.description}", markup=False), progress.BarColumn(), time_column
        with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as display:
            task = display.add_task(doing, total=1 if measured else None)
            yield lambda share: display.update(task, completed=share)
        return
    last = time.monotonic()

    def advance(share: float) -> None:
        nonlocal last
        if show and time.monotonic() > last + _LINE_SECONDS:
            last = time.monotonic()
            print(f"{doing}: {share:.0%}", file=sys.stderr, flush=True)

    yield advance
