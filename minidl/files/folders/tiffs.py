"""TIFF images and stacks, through tifffile."""

import math
from pathlib import Path
from typing import IO, Any

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from minidl.files.folders import media
from minidl.files.folders.media import Header, Media, UnreadableError

_JPEG = (tifffile.COMPRESSION.JPEG, tifffile.COMPRESSION.OJPEG)


class Tiff(Media):
    def __init__(self, stream: IO[bytes]) -> None:
        file = tifffile.TiffFile(stream, _multifile=False)
        self._series = _series(file)
        first, page = self._series[0], self._series[0].keyframe
        sizes = [(n, axis) for n, axis in zip((len(self._series), *first.shape), f"I{first.axes}", strict=True)]
        self._shape, axes = zip(*[(n, axis) for n, axis in sizes if n != 1 or axis in "YX"], strict=True)
        channel_axes = "CS" if sum(axis not in "CS" for axis in axes) <= 3 else "CST"
        self._order = sorted(range(len(axes)), key=lambda k: (axes[k] not in channel_axes, axes[k] != "S"))
        self._spatial = tuple(n for n, axis in zip(self._shape, axes, strict=True) if axis not in channel_axes)
        if len(self._spatial) > 3:
            raise UnreadableError(
                f"has the axes {media.by(self._shape)}, and does not say which holds channels. Save it from ImageJ, or "
                'with tifffile.imwrite(…, metadata={"axes": "CZYX"})'
            )
        channels, dtype = math.prod(self._shape) // max(1, math.prod(self._spatial)), np.dtype(first.dtype)
        self._orientation, self.is_lossy = page.tags.valueof("Orientation"), page.compression in _JPEG
        self._photometric = (
            PHOTOMETRIC.RGB if self.is_lossy and page.photometric == PHOTOMETRIC.YCBCR else page.photometric
        )
        if self._photometric > PHOTOMETRIC.SEPARATED:
            name = getattr(self._photometric, "name", self._photometric)
            raise UnreadableError(f"has its colours as {name}. Save it as RGB or grey")
        is_plain = "C" not in axes and channels == page.samplesperpixel
        # Writers mark any fourth band as alpha by default, so only an everyday picture's is believed.
        is_everyday = is_plain and dtype == np.uint8 and page.planarconfig == tifffile.PLANARCONFIG.CONTIG
        self._has_alpha = is_everyday and [*page.extrasamples] in ([EXTRASAMPLE.ASSOCALPHA], [EXTRASAMPLE.UNASSALPHA])
        channels -= self._has_alpha
        self._is_cmyk = self._photometric == PHOTOMETRIC.SEPARATED and channels == 4
        if self._is_cmyk:
            channels = 3
        elif dtype.kind == "b" and channels == 1:
            channels = self.take_palette(media.BLACK_AND_WHITE)
        elif self._photometric == PHOTOMETRIC.PALETTE and not file.is_imagej:  # ImageJ's only tints measured values
            colours = np.asarray(page.colormap).T
            channels, dtype = self.take_palette(colours >> 8 if colours.max() > 255 else colours), np.dtype(np.uint8)
        if page.compression == tifffile.COMPRESSION.NONE:
            self.most_values_per_byte = 8 * 3
        self._white = 2**page.bitspersample - 1 if dtype.kind == "u" else None
        mixable = is_plain and (channels == 1 or (channels == 3 and self._photometric >= PHOTOMETRIC.RGB))
        shape = media.upright_shape((channels, *self._spatial), self._orientation)
        self.header = Header("image", shape, np.dtype(np.uint8) if dtype.kind == "b" else dtype, mixable)

    def stored(self) -> tuple[np.ndarray, np.ndarray | None]:
        arrays = [series.asarray(maxworkers=1) for series in self._series]
        values = (np.stack(arrays) if arrays[1:] else arrays[0]).reshape(self._shape).transpose(self._order)
        values = values.astype(np.uint8) if values.dtype == bool else values
        values = media.upright(values.reshape(-1, *self._spatial), self._orientation)
        values, alpha = (values[:-1], values[-1]) if self._has_alpha else (values, None)
        if self._is_cmyk:
            full = media.full_scale(values.dtype)
            values = media.as_type((full - values[:3]) * (1 - values[3] / np.float32(full)), values.dtype)
        return values, alpha

    def values(self) -> np.ndarray:
        values = super().values()
        if self._photometric != PHOTOMETRIC.MINISWHITE:
            return values
        if self._white is None and self.palette is None:
            raise UnreadableError("shows 0 as white, and does not say which value is black. Save it with 0 as black")
        return (self._white or 255) - values


def write(path: Path, values: np.ndarray, palette: Any, is_colour: bool) -> None:
    axes = "ZYX"[4 - values.ndim :]
    options: dict[str, Any] = {"photometric": "minisblack"}
    if is_colour:
        values, axes, options = np.moveaxis(values, 0, -1), f"{axes}S", {"photometric": "rgb"}
    elif len(values) > 1:
        axes = f"C{axes}"
    else:
        values = values[0]
        if palette is not None:
            options = {"photometric": "palette", "colormap": palette.T.astype(np.uint16) * 257}
    tifffile.imwrite(path, values, compression="zlib", metadata={"axes": axes}, **options)


def _series(file: tifffile.TiffFile) -> list[Any]:
    """Those of full size. Where pages are missing, tifffile only logs it, and goes on with fewer or with zeros."""
    found = [each for each in file.series if not each.keyframe.is_reduced] or file.series
    file.filehandle.seek(file.pages.next_page_offset or 0)
    is_cut = not found or file.filehandle.read(file.tiff.offsetsize).strip(b"\0")
    if is_cut or (file.imagej_metadata or {}).get("images", 1) * found[0].keyframe.size > found[0].size:
        raise UnreadableError("is cut short: some of its pages are missing")
    if file.is_ome and any(page is None for each in found for page in each):
        raise UnreadableError("has some of its pages in other files. Save each stack as one file")
    if len(shapes := {(each.shape, each.dtype) for each in found}) > 1 or (found[1:] and file.is_ome):
        sizes = " and ".join(sorted(f"{media.by(shape)} {dtype}" for shape, dtype in shapes)[:3])
        raise UnreadableError(f"holds {len(found)} separate images, of {sizes}. Save each as a file of its own")
    return found
