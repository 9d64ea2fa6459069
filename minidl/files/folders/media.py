"""What all readers of images, scans and sound have in common."""

import math
from typing import IO, Any, NamedTuple

import numpy as np

MOST_VALUES = 2**32  # in one file
BLACK_AND_WHITE = np.array([[0, 0, 0], [255, 255, 255]], np.uint8)
LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow

# By the Orientation tag of EXIF and TIFF: whether rows and columns change places, and the axes to flip after that.
_TURNS: dict[int, Any]
_TURNS = {2: (0, -1), 3: (0, (-2, -1)), 4: (0, -2), 5: (1, ()), 6: (1, -1), 7: (1, (-2, -1)), 8: (1, -2)}


class UnreadableError(Exception):
    """Its text is the rest of a sentence that starts with the file's name."""


class Header(NamedTuple):
    """What is known of a file before its values are read."""

    kind: str  # "image", "scan" or "sound"
    shape: tuple[int, ...]  # (channels, *spatial), as a row
    dtype: np.dtype
    mixable: bool = False  # the channels are colours or loudspeakers, so one can stand for all
    rate: int | None = None
    spacing: tuple[float, ...] | None = None  # in mm, along the row's axes
    affine: np.ndarray | None = None  # from the stored indices to mm

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Media:
    """An open file. A subclass reads the `header` when it is made."""

    header: Header
    palette: np.ndarray | None = None  # (colours, 3), if the stored values are its indices
    is_lossy = False
    most_values_per_byte: float = 2**16  # beyond what any compression of real images reaches

    def __init__(self, stream: IO[bytes]) -> None:
        raise NotImplementedError

    def stored(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The values as `(channels, *spatial)`, and any alpha."""
        raise NotImplementedError

    def values(self) -> np.ndarray:
        """As they are shown, without alpha."""
        values, alpha = self.stored()
        if self.palette is not None:
            values = self.palette.T[: self.header.shape[0], values[0]]
        if alpha is not None and np.ptp(alpha) and not np.ptp(values.reshape(len(values), -1), axis=1).any():
            raise UnreadableError("is all one colour, and shows only through its transparency. Save it on a background")
        return values

    def take_palette(self, colours: Any, count: int = 256) -> int:
        """Gives the number of channels that it needs. Indices beyond the `colours` are black."""
        self.palette = np.zeros((max(count, len(colours)), 3), np.uint8)
        self.palette[: len(colours)] = colours
        return 3 if np.ptp(self.palette, axis=1).any() else 1


def upright(values: np.ndarray, orientation: Any) -> np.ndarray:
    swapped, flipped = _TURNS.get(orientation, (0, None))
    return values if flipped is None else np.flip(values.swapaxes(-2, -1) if swapped else values, flipped)


def upright_shape(shape: tuple[int, ...], orientation: Any) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2]) if _TURNS.get(orientation, (0,))[0] else shape


def full_scale(dtype: np.dtype) -> int:
    return int(np.iinfo(dtype).max) if dtype.kind in "iu" else 1


def as_type(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rounded to the nearest that the type holds."""
    if dtype.kind in "iu" and values.dtype.kind == "f":
        top = np.nextafter(values.dtype.type(full_scale(dtype) + 1), 0)  # float32 rounds the largest int32 up
        values = np.clip(np.rint(values), np.iinfo(dtype).min, top)
    return values.astype(dtype, copy=False)


def narrowest(least: int, most: int) -> np.dtype:
    """The integer type that holds both."""
    return np.min_scalar_type(most if least >= 0 else min(least, -most - 1))


def by(sizes: Any) -> str:
    return "×".join(f"{size:.4g}" if isinstance(size, float) else str(size) for size in sizes)
