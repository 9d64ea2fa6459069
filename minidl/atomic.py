"""Files that appear whole or not at all."""

import itertools
import os
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from minidl import system
from minidl.errors import MinidlError

PARTIAL = ".minidl-partial"
_TRIES = 250  # to replace a file that is open elsewhere, over five seconds


def refuse_input(path: Path, reads: Iterable[os.PathLike[str] | str], error_type: type[MinidlError]) -> None:
    """Raises if `path` is one of the files in `reads`, under any name."""
    for each in reads:
        with suppress(OSError):  # one of the two does not exist
            if path.samefile(each):
                raise error_type(f"cannot write {path}: data is read from that file. Choose another name.")


@contextmanager
def replacing(
    path: Path, error_type: type[MinidlError], reads: Iterable[os.PathLike[str] | str] = ()
) -> Iterator[Path]:
    """Gives a path to write to. Afterwards `path` holds that whole file, or whatever it held before.

    `reads` are the files that the job reads, which it must never replace.
    """
    refuse_input(path, reads, error_type)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        target = path.resolve()
        if target.exists() and not target.is_file():  # a rename would replace a device or a pipe too
            raise error_type(f"cannot write {path}: it exists and is not a plain file. Choose another name.")
        partial = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}{PARTIAL}")
        partial.touch(exist_ok=False)
        try:
            yield partial
            system.sync(partial)
            with suppress(OSError):  # the file is new, or its disk has no permissions
                shutil.copymode(target, partial)
            _replace(partial, target, error_type)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise error_type(
            f"cannot write {path}: {error.strerror or error}. What was there before is unchanged. "
            "Make room, or choose a folder that can be written."
        ) from error
    with suppress(OSError):  # not every system can sync a folder
        system.sync(target.parent)


def free_name(path: Path, pattern: str) -> Path:
    """A name beside `path` that is not taken. `pattern` may use its `stem`, `suffix` and `name`, and a `number`."""
    parts = {"stem": path.stem, "suffix": path.suffix, "name": path.name}
    names = (path.with_name(pattern.format(**parts, number=number)) for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def _replace(partial: Path, target: Path, error_type: type[MinidlError]) -> None:
    """On Windows, a virus scanner or a reader may hold either file for a moment, and a spreadsheet for good."""
    for _ in range(_TRIES):
        with system.unless_in_use():
            partial.replace(target)
            return
        time.sleep(0.02)
    kept = partial.rename(free_name(target, "{stem} ({number}){suffix}"))
    raise error_type(
        f"cannot replace {target}: a program has it open, or it is read-only. It is unchanged, and the new file is "
        f"beside it as {kept.name}. Close it there, or choose another name."
    )
