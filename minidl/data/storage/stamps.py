"""Telling whether files have changed, without reading them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from minidl import system
from minidl.errors import DataError


class Stamp(NamedTuple):
    """It leaves out the device, on which the nodes of a cluster differ."""

    inode: int
    size: int
    modified: int
    changed: int  # this time cannot be set back, so it also tells of a rewrite that kept the other
    access: tuple[int, ...]  # mode, owner, group and number of links


Stamps = list[Stamp | None]  # None for a file that is missing


def stamps(files: Sequence[Path]) -> Stamps:
    return [_stamp(path) for path in files]


def unchanged(then: Stamps, files: Sequence[Path]) -> bool:
    """`chmod`, `chown` and `ln` move a file's time of change too. They do not count, and `then` is updated for them."""
    for index, (old, new) in enumerate(zip(then, stamps(files), strict=True)):
        if old != new and not (old and new and old[:3] == new[:3] and old.access != new.access):
            return False
        then[index] = new
    return True


def same_file(then: Stamp | None, path: Path) -> bool:
    """Whether the path still leads to that file, whatever it holds now."""
    return bool(then and (now := _stamp(path)) and now.inode == then.inode)


def changed_error(name: str) -> DataError:
    return DataError(
        f"{name} was replaced, rewritten or removed while it was in use, and none of its new rows were used. "
        "Leave the file alone, or use a copy of it, and run again."
    )


def _stamp(path: Path) -> Stamp | None:
    try:
        s, changed = system.status_and_change(path)
    except OSError:
        return None
    return Stamp(s.st_ino, s.st_size, s.st_mtime_ns, changed, (s.st_mode, s.st_uid, s.st_gid, s.st_nlink))
