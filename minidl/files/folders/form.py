"""The one form that all images of a folder are brought to. A model keeps it, so that new ones are read alike."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from minidl.arguments import is_number, is_whole, listed, require
from minidl.errors import ConfigError, DataError
from minidl.files.folders import resampling
from minidl.files.folders.listing import Row, Split, split_of
from minidl.files.folders.media import LUMA, MOST_VALUES, Header, as_type, by, full_scale
from minidl.files.folders.opening import imported, opened
from minidl.text import shown

_SAME_SPACING = 0.05  # headers of one protocol differ by less
_DIFFERENCES = {
    "kind": ("the kind {!r}", "Keep each kind in a folder of its own."),
    "rank": ("{} spatial axes", "Keep stacks and single images apart."),
    "rate": ("a sample rate of {} Hz", "Resample the sound files to one rate."),
    "channels": ("{} channel(s)", "All need the same channels."),
    "depth": ("values of {}", "Their scales differ, so save them all with one depth."),
}


@dataclass(frozen=True)
class Form:
    kind: str
    rank: int
    channels: int
    mixable: bool
    type: str
    depth: str | None  # what sets the scale of the values. A scan's are physical, whatever their type.
    rate: int | None
    split: Split
    resize: list[int] | None
    spacing: list[float] | None

    def size_for(self, header: Header) -> tuple[int, ...]:
        if self.spacing:
            extents = np.multiply(header.shape[1:], header.spacing or ())
            return tuple(max(1, round(each)) for each in (extents / self.spacing).tolist())
        return tuple(self.resize or header.shape[1:])

    def read(self, row: Row, header: Header) -> np.ndarray:
        values, dtype = values_of(row, header), np.dtype(self.type)
        if self.kind == "sound" and values.dtype != dtype:
            scales = [full_scale(each) + (each.kind == "i") for each in (dtype, values.dtype)]
            values = values * (scales[0] / scales[1])
        if len(values) > self.channels:
            weights = LUMA if self.kind == "image" else np.full(len(values), 1 / len(values))
            values = as_type(np.tensordot(np.array([weights], np.float32), values, 1), values.dtype)
        values = as_type(resampling.linear(values, self.size_for(header)), dtype)
        return values.repeat(self.channels, 0) if len(values) < self.channels else resampling.contiguous(values)


def values_of(row: Row, header: Header) -> np.ndarray:
    parts = []
    for file in row.files:
        with opened(file.path) as media:
            parts.append(media.values())
    values = np.concatenate(parts) if parts[1:] else parts[0]
    if values.shape != header.shape:
        raise DataError(f"{shown(row.files[0].path)} is cut short, or has changed while it was being read.")
    return values


def header_of(row: Row) -> Header:
    """With the row's files checked against each other."""
    headers = []
    for file in filter(None, (*row.files, row.mask)):
        with opened(file.path) as media:
            headers.append(media.header)
        if headers[1:] and (misfit := _misfit(headers[0], headers[-1])):
            raise DataError(f"{shown(file.path)} does not fit {shown(row.files[0].path)}: it {misfit}.")
    if len(parts := headers[: len(row.files)]) == 1:
        return parts[0]
    shape = (sum(each.shape[0] for each in parts), *parts[0].shape[1:])
    return parts[0]._replace(shape=shape, dtype=np.result_type(*(each.dtype for each in parts)), mixable=False)


def _misfit(image: Header, other: Header) -> str | None:
    if image.kind != other.kind:
        return f"is of another kind, {other.kind} against {image.kind}, so their axes cannot be matched"
    if image.kind == "scan" and (misfit := imported("scans.misfit")(image, other)):
        return f"{misfit}. Resample it onto the scan; or, if its voxels do match, save it with the scan's affine"
    if image.shape[1:] != other.shape[1:]:
        turned = ". One may be turned by its EXIF tag" * (image.shape[:0:-1] == other.shape[1:])
        return f"has another size, {by(other.shape[1:])} against {by(image.shape[1:])}{turned}"
    return None if image.rate == other.rate else f"has another rate, {other.rate} against {image.rate} Hz"


def form_for(
    rows: Sequence[Row], headers: Sequence[Header], like: Mapping[str, Any], resize: Any, spacing: Any
) -> Form:
    """`like` has what is settled already. Raises for a row that cannot be brought to the form."""
    sorts: dict[tuple[Any, ...], tuple[str, Header]] = {}  # the first row of each
    for row, header in zip(rows, headers, strict=True):
        sort = header.kind, len(header.shape), header.shape[0], header.dtype, header.mixable, header.rate
        sorts.setdefault(sort, (row.files[0].path, header))
    path, widest = max(sorts.values(), key=lambda each: each[1].shape[0])
    types = {header.dtype for _, header in sorts.values()}
    dtype = np.result_type(*types)
    if len(types) > 1 and (widest.kind == "sound" or (dtype not in types and dtype.kind == "f")):
        dtype = np.dtype(np.float32)
    own = {"kind": widest.kind, "rank": len(widest.shape) - 1, "channels": widest.shape[0], "mixable": widest.mixable}
    own |= {"type": dtype.name, "depth": _depth(widest._replace(dtype=dtype) if widest.rate else widest)}
    own |= {"rate": widest.rate, "split": split_of(rows)}
    own |= {"resize": resize, "spacing": spacing}
    given = {each.name: like[each.name] for each in fields(Form) if each.name in like}
    if widest.kind != "sound":  # only sound is scaled to another type
        given.pop("type", None)
    own |= given
    for other, header in sorts.values():
        _refuse_other(other, header, Form(**own), path, like)  # type: ignore[arg-type]
    form = Form(**own | _sizes(own, headers))  # type: ignore[arg-type]
    for row, header in zip(rows, headers, strict=True) if form.resize or form.spacing else ():
        size, voxels = form.size_for(header), by(header.spacing or ())
        cause = f" Its header gives voxels of {voxels} mm. If that is wrong, mend its units." * bool(form.spacing)
        if form.channels * math.prod(size) > MOST_VALUES:
            raise DataError(
                f"{shown(row.files[0].path)} would grow to {by(size)}, more than {MOST_VALUES:,} values.{cause}"
            )
        if form.spacing and max(size) == 1 < max(header.shape[1:]):
            raise DataError(f"{shown(row.files[0].path)} would shrink to one voxel.{cause}")
    return form


def voxel_range(headers: Sequence[Header]) -> list[list[float]]:
    """The least and the most spacing along each axis."""
    spacings = np.array([header.spacing for header in headers])
    return [spacings.min(axis=0).tolist(), spacings.max(axis=0).tolist()]


def spacing_notes(headers: Sequence[Header], trained_on: Any) -> list[str]:
    """For scans that are not resampled. `trained_on` is the `voxel_range` of a net's own."""
    least, most = voxel_range(headers)
    low, high = trained_on or (most, least)
    if (np.divide([low, most], [least, high]) <= 1 + _SAME_SPACING).all():
        return []
    note = f"The voxels measure from {by(least)} to {by(most)} mm"
    if trained_on:
        return [
            f"{note}, and the net's own from {by(low)} to {by(high)}. One trained with --spacing would resample them."
        ]
    return [f"{note}. To make them equal, give --spacing median."]


def _depth(header: Header) -> str | None:
    if header.kind != "image":
        return header.dtype.name if header.kind == "sound" else None
    return (
        "floating point" if header.dtype.kind == "f" else "8 bits" if header.dtype.itemsize == 1 else "16 bits or more"
    )


def _refuse_other(path: str, header: Header, form: Form, first: str, like: Mapping[str, Any]) -> None:
    """`first` is the file that set whatever `like` did not."""
    found = {"kind": header.kind, "rank": len(header.shape) - 1, "rate": header.rate}
    found |= {} if header.mixable and form.mixable else {"channels": header.shape[0]}
    found |= {"depth": _depth(header)} if header.kind == "image" else {}
    for key, value in found.items():
        if value != (expected := getattr(form, key)):
            words, fix = _DIFFERENCES[key]
            other = "the net's training data" if key in like else shown(first)
            raise DataError(f"{shown(path)} has {words.format(value)}, but {other} has {words.format(expected)}. {fix}")


def _sizes(form: Mapping[str, Any], headers: Sequence[Header]) -> dict[str, Any]:
    """`resize` and `spacing`, checked, with a number for each axis."""
    resize, spacing, rank = form["resize"], form["spacing"], form["rank"]
    if resize is not None and spacing is not None:
        raise ConfigError("Give either --resize or --spacing.")
    if resize is not None and form["kind"] == "sound":
        raise ConfigError("--resize would change the pitch of sound. Leave it out: rows may differ in length.")
    if spacing is not None and form["kind"] != "scan":
        raise ConfigError("--spacing is for NIfTI scans, whose headers give the size of a voxel. Use --resize.")
    if isinstance(spacing, str) and spacing == "median":
        spacing = np.median([header.spacing or () for header in headers], axis=0).round(6).tolist()

    def for_each_axis(name: str, given: Any, is_valid: Any, kind: type, what: str) -> list[Any] | None:
        values = listed(given) * (rank if len(listed(given)) == 1 else 1)
        valid = given is None or (len(values) == rank and all(map(is_valid, values)))
        require("pack", name, given, valid, f"{what}, or one for each of the {rank} spatial axes")
        return list(map(kind, values)) or None

    return {
        "resize": for_each_axis("resize", resize, is_whole, int, "a size"),
        "spacing": for_each_axis(
            "spacing", spacing, lambda mm: is_number(mm) and mm > 0, float, '"median", a size in mm'
        ),
    }
