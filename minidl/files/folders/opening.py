"""Which reader takes a file, and how its failures become messages."""

import functools
import math
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from minidl.errors import DataError, MinidlError, import_extra
from minidl.files.folders.media import MOST_VALUES, Media, UnreadableError, by
from minidl.text import brief, shown

_READERS = {
    **dict.fromkeys([".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".pgm", ".ppm"], "pictures.Picture"),
    **dict.fromkeys([".tif", ".tiff"], "pictures.Picture"),  # their first bytes decide
    **dict.fromkeys([".nii", ".nii.gz"], "scans.Scan"),
    **dict.fromkeys([".wav", ".flac"], "sounds.Sound"),
}
ENDINGS = tuple(_READERS)
_INSTALL = 'pip install "minidl[images]"'
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def ending_of(name: str) -> str:
    """In lower case."""
    name = name.lower()
    return ".nii.gz" if name.endswith(".nii.gz") else name[name.rfind(".") :] if "." in name else ""


@functools.cache
def imported(name: str) -> Any:
    """Something from a module of this package that needs one of the extra's libraries."""
    module, member = name.split(".")
    return getattr(import_extra(f"{__package__}.{module}", "images"), member)


@contextmanager
def opened(path: str) -> Iterator[Media]:
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of many small files takes a tenth of the time)
        if not stat.S_ISREG(status.st_mode) or not status.st_size:
            raise UnreadableError("is empty")
        with open(path, "rb") as stream:  # noqa: PTH123
            start = stream.peek(8)
            if start.startswith(b"version https://git-lfs"):
                raise UnreadableError("is only a pointer of Git LFS. Fetch the data with `git lfs pull`")
            media = imported("tiffs.Tiff" if start.startswith(_TIFF_STARTS) else _READERS[ending_of(path)])(stream)
            _check(media, status.st_size)
            yield media
    except UnreadableError as error:
        raise DataError(f"{shown(path)} {str(error).rstrip('.')}.") from None
    except (MinidlError, MemoryError):
        raise
    except Exception as error:  # the libraries raise all kinds for a damaged file
        if isinstance(error, OSError) and error.errno:
            raise DataError(f"{shown(path)} cannot be read: {error.strerror}.") from error
        cause = f"it needs {_INSTALL}" if "imagecodecs'" in str(error) else "it is cut short or damaged"
        raise DataError(f"{shown(path)} cannot be read: {cause} ({brief(str(error))}).") from error


def _check(media: Media, size: int) -> None:
    shape, dtype = media.header.shape, media.header.dtype
    if dtype.kind not in "iuf":
        raise UnreadableError(f"holds {dtype.name}, where real numbers are needed")
    if min(shape) < 1:
        raise UnreadableError(f"holds no values: its size is {by(shape)}")
    if math.prod(shape) > size * media.most_values_per_byte:
        raise UnreadableError(f"is cut short or damaged: it claims a size of {by(shape)}, and has only {size:,} bytes")
    if math.prod(shape) > MOST_VALUES:
        raise UnreadableError(f"claims a size of {by(shape)}, and a file may hold {MOST_VALUES:,} values. Cut it up")
