"""PNG, JPEG and the other everyday formats, through Pillow."""

from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image

from minidl.files.folders.media import BLACK_AND_WHITE, Header, Media, UnreadableError, upright, upright_shape

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "WEBP")
_TYPES = {"I;16": np.uint16, "I": np.uint16, "F": np.float32}  # of these formats, only a 16-bit PGM has the mode I

# Pillow keeps only the high bytes of a 16-bit PNG with several channels. These raw modes reach the low ones.
_LOW_BYTES = {"RGB;16B": "RGB;16L", "RGBA;16B": "RGBA;16L", "LA;16B": "RGBA"}


class Picture(Media):
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        try:
            self._image = image = Image.open(stream, formats=_FORMATS)
        except Image.UnidentifiedImageError:
            raise UnreadableError("is not an image: it is damaged, or of another format than its name says") from None
        except Image.DecompressionBombError as error:
            raise UnreadableError(
                f"claims too many pixels for its format. If they are real, use TIFF. {error}"
            ) from None
        self.is_lossy = image.format in ("JPEG", "MPO")
        if image.format != "MPO" and getattr(image, "is_animated", False):  # a camera's MPO adds only previews
            raise UnreadableError("is an animation. Save one frame, or all of them as a TIFF stack")
        decoder: Any = image.tile[0] if image.format == "PPM" and image.mode == "RGB" else None
        if decoder and decoder.codec_name != "raw" and decoder.args[1] > 255:
            raise UnreadableError("is a PPM of more than 8 bits, which would be lost. Save it as PNG or TIFF")
        # PNG's own getexif would decode the image.
        self._orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation) if image.info else None
        self._raw_mode = image.tile[0][3] if image.format == "PNG" and image.tile else None
        channels = 1 if image.mode in ("L", "LA", *_TYPES) or self._raw_mode == "LA;16B" else 3
        if image.mode in ("1", "P"):
            colours = BLACK_AND_WHITE if image.mode == "1" else np.reshape(image.getpalette() or (), (-1, 3))
            channels = self.take_palette(colours)
        dtype = np.dtype(np.uint16 if self._raw_mode in _LOW_BYTES else _TYPES.get(image.mode, np.uint8))
        shape = upright_shape((channels, image.height, image.width), self._orientation)
        self.header = Header("image", shape, dtype, mixable=True)

    def stored(self) -> tuple[np.ndarray, np.ndarray | None]:
        image = self._image.convert("RGB") if self._image.mode == "CMYK" else self._image
        values = np.asarray(image).astype(self.header.dtype, copy=False)
        if self._raw_mode in _LOW_BYTES:
            again = Image.open(self._stream, formats=["PNG"])
            again.tile = [again.tile[0]._replace(args=_LOW_BYTES[self._raw_mode])]
            low = np.asarray(again)
            values = values[..., 2:] << 8 | low[..., 1::2] if self._raw_mode == "LA;16B" else values << 8 | low
        values = upright(values[None] if values.ndim == 2 else values.transpose(2, 0, 1), self._orientation)
        return (values[:-1], values[-1]) if image.mode in ("LA", "RGBA") else (values, None)


def write(path: Path, values: np.ndarray, palette: Any, is_colour: bool, form: str) -> None:
    image = Image.fromarray(values.transpose(1, 2, 0) if is_colour else values[0])
    if palette is not None:
        image.putpalette(palette.tobytes())
    image.save(path, form)
