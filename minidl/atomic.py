"""Files that appear whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from minidl.errors import MinidlError

PARTIAL = ".minidl-partial"


@contextmanager
def replacing(path: Path, error_type: type[MinidlError]) -> Iterator[Path]:
    """Gives a path to write to. Afterwards `path` holds that whole file, or whatever it held before."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        target = path.resolve()
        if target.exists() and not target.is_file():  # a rename would replace a device or a pipe too
            raise error_type(f"cannot write {path}: it exists and is not a plain file. Choose another name.")
        partial = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}{PARTIAL}")
        partial.touch(exist_ok=False)
        try:
            yield partial
            _sync(partial)
            with suppress(OSError):  # the file is new, or its disk has no permissions
                shutil.copymode(target, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise error_type(
            f"cannot write {path}: {error.strerror or error}. What was there before is unchanged. "
            "Make room, or choose a folder that can be written."
        ) from error
    with suppress(OSError):  # not every system can sync a folder
        _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
