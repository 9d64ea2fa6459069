"""From the values, palettes or colours of masks to labels, by one rule for a whole folder."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minidl.errors import DataError
from minidl.files.folders import resampling
from minidl.files.folders.media import Media, UnreadableError, full_scale, narrowest
from minidl.files.folders.opening import opened
from minidl.text import brief, shown

MOST_COLOURS = 256
_GREY = 0x010101  # a colour is the number 0xRRGGBB


class Contents(NamedTuple):
    """What one mask holds."""

    path: str
    style: str  # "plain", "palette" or "colour"
    channels: int
    dtype: np.dtype
    colours: dict[int, int] | None  # how each value looks; None for fractions. Of very many, only some.


@dataclass(frozen=True)
class Legend:
    type: str
    channels: int
    values: list[int] | None  # the labels; None if they are fractions, or very many
    colours: list[str] | None = None  # of the labels 0, 1, …, if masks are read by their colours
    palette: dict[str, str] | None = None  # the colour of each label, if a palette's indices are the labels

    def read(self, path: str, size: Sequence[int]) -> np.ndarray:
        with opened(path) as media:
            values, style = _values(media)
        if style == "palette" and not self.palette:
            values, style = _numbers(media.palette.T)[values], "colour"  # type: ignore[union-attr]
        if self.colours:
            known = [int(colour[1:], 16) for colour in self.colours]
            values = np.searchsorted(known, values if style == "colour" else values.astype(np.int32) * _GREY)
        elif style == "colour":
            values = values // _GREY
        values = values.astype(self.type, copy=False)
        values = (resampling.linear if values.dtype.kind == "f" else resampling.nearest)(values, size)
        return resampling.contiguous(values)[0 if self.channels == 1 else slice(None)]

    def notes(self) -> list[str]:
        if self.colours:
            return [f"The masks' colours are the labels {brief(dict(enumerate(self.colours)))}."]
        if self.values is None or self.values == list(range(len(self.values))):
            return [f"The masks hold the labels 0 to {self.values[-1]}."] if self.values else []
        return [f"As class labels, the masks' values need md.Net(layers, classes={brief(self.values)})."]


def contents_of(path: str) -> Contents:
    with opened(path) as media:
        values, style = _values(media)
    flat = values.ravel(order="K")
    found = np.unique(flat[np.concatenate([[True], flat[1:] != flat[:-1]])])  # a mask has few runs
    if found.dtype.kind == "f" and not ((found == np.rint(found)) & (abs(found) < 2**31)).all():
        return Contents(path, style, len(values), values.dtype, None)
    found = np.concatenate([found[:MOST_COLOURS], found[-1:]]).astype(np.int64)
    looks = found if style == "colour" else found * _GREY if media.palette is None else _numbers(media.palette[found].T)
    dtype = values.dtype if style != "colour" else np.dtype(np.uint8)
    return Contents(path, style, len(values), dtype, dict(zip(found.tolist(), looks.tolist(), strict=True)))


def legend_for(masks: Sequence[Contents], like: Mapping[str, Any]) -> Legend:
    """`like` is the legend of the training masks, if these are others."""
    first = masks[0]
    if other := next((mask for mask in masks if mask.channels != first.channels), None):
        raise DataError(
            f"{shown(other.path)} has {other.channels} channels, but {shown(first.path)} has {first.channels}."
        )
    types = {mask.dtype for mask in masks}
    if any(mask.colours is None for mask in masks):
        return Legend(np.result_type(np.float32, *types).name, first.channels, None)
    # For each style, the first file that has each value with each look.
    seen: dict[str, dict[tuple[int, int], str]] = {"plain": {}, "palette": {}, "colour": {}}
    for mask in reversed(masks):
        seen[mask.style] |= dict.fromkeys((mask.colours or {}).items(), mask.path)
    looks = {style: {look for _, look in pairs} for style, pairs in seen.items()}
    if like.get("colours") or not all(map(_is_grey, looks["colour"])):
        return _by_colour({look: path for pairs in seen.values() for (_, look), path in pairs.items()}, like)

    greys, palette = looks["plain"] | looks["colour"], dict(seen["palette"].keys())
    greys |= set() if like.get("palette") else {_GREY * each for each in like.get("values") or ()}
    is_mixed = len(palette) < len(seen["palette"])
    # A program that shrinks files may have given some grey masks a palette, or one bit.
    were_grey = greys and looks["palette"] - {0} <= greys and len(looks["palette"]) == len(palette)
    if all(map(_is_grey, looks["palette"])) and (is_mixed or were_grey):
        palette, greys = {}, greys | looks["palette"]
    elif is_mixed:
        index, look = next(pair for pair in seen["palette"] if palette[pair[0]] != pair[1])
        raise DataError(
            f"The masks' palettes differ: index {index} is {_name(look)} in {shown(seen['palette'][index, look])}, "
            f"and {_name(palette[index])} in {shown(seen['palette'][index, palette[index]])}. If the colours are the "
            "labels, save the masks as RGB. If the indices are, save them with one palette."
        )
    values = sorted({*palette, *(grey // _GREY for grey in greys)})
    if (
        values == [0, 1, 255]
        and not any({1, 255} <= {*(mask.colours or ())} for mask in masks)
        and not like.get("values")
    ):
        one, white = (
            next((shown(m.path) for m in masks if value in (m.colours or ())), "a mask") for value in (1, 255)
        )
        raise DataError(f"{one} marks with 1 and {white} with 255, and no mask has both. Save them all with one value.")
    types = {narrowest(values[0], values[-1]) if each.kind == "f" else each for each in types}
    dtype = np.result_type(*types)
    named = {str(index): _name(look) for index, look in sorted(palette.items())}
    return Legend(dtype.name, first.channels, values if len(values) <= MOST_COLOURS else None, palette=named or None)


def rgb(colours: Mapping[Any, str]) -> np.ndarray:
    """A palette, given the names of the colours by index."""
    palette = np.zeros((max(MOST_COLOURS, *(int(index) + 1 for index in colours)), 3), np.uint8)
    palette[list(map(int, colours))] = [list(bytes.fromhex(name[1:])) for name in colours.values()]
    return palette


def _by_colour(paths: Mapping[int, str], like: Mapping[str, Any]) -> Legend:
    """`paths` has a file for each colour."""
    colours = like.get("colours") or list(map(_name, sorted(paths)))
    if len(colours) > MOST_COLOURS:
        raise DataError(
            f"The masks, such as {shown(Counter(paths.values()).most_common(1)[0][0])}, have more than {MOST_COLOURS} "
            "colours. Are they the images, or were they resized with smoothing? Each class needs exactly one colour."
        )
    for look, path in paths.items():
        if _name(look) not in colours:
            raise DataError(f"{shown(path)} has the colour {_name(look)}, and the training masks had {brief(colours)}.")
    return Legend("uint8", 1, list(range(len(colours))), colours)


def _values(media: Media) -> tuple[np.ndarray, str]:
    """`(channels, *spatial)`, with a colour as one number; and the style."""
    values, alpha = media.stored()
    if media.palette is not None:
        return values, "palette"
    if media.is_lossy:
        return _black_and_white(values), "plain"
    if alpha is not None and np.ptp(alpha):  # painted on a clear sheet, perhaps in black
        painted = values * (alpha > 0)
        values = painted if painted.any() else alpha[None]
    if len(values) != 3 or not media.header.mixable:
        return values, "plain"
    if (values[0] == values[1:]).all():
        return values[:1], "plain"
    if values.dtype != np.uint8:
        values = np.rint(values * (255 / full_scale(values.dtype)))
    return _numbers(values)[None], "colour"


def _black_and_white(values: np.ndarray) -> np.ndarray:
    """JPEG blurs edges, but leaves no area between black and white unless there was one."""
    white = values.min(axis=0) > 127
    between = (values.max(axis=0) > 31) & (values.min(axis=0) < 224)
    for _ in range(3):
        between = between[..., 1:, 1:] & between[..., 1:, :-1] & between[..., :-1, 1:] & between[..., :-1, :-1]
    if between.any() or (values.any() and not white.any()):
        raise UnreadableError("is a JPEG that is not black and white, so compression has changed its labels. Use PNG")
    return (white * np.uint8(255))[None]


def _numbers(colours: np.ndarray) -> np.ndarray:
    red, green, blue = colours.astype(np.int32)
    return np.asarray(red << 16 | green << 8 | blue)


def _is_grey(colour: int) -> bool:
    return colour % _GREY == 0


def _name(colour: int) -> str:
    return f"#{colour:06x}"
