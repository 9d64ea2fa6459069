"""A net's result for each image of a folder, as a file that lies exactly over that image."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from minidl.atomic import refuse_input, replacing
from minidl.errors import ConfigError, DataError, MinidlError
from minidl.files.folders import resampling
from minidl.files.folders.legend import rgb
from minidl.files.folders.listing import Row, normal
from minidl.files.folders.media import by, narrowest
from minidl.files.folders.opening import ENDINGS, ending_of, imported, opened
from minidl.files.folders.packing import Survey, recorded
from minidl.files.folders.workers import workers
from minidl.net import Net, core_of
from minidl.text import say, shown

_KEPT_ENDINGS = (".tif", ".tiff", ".nii", ".nii.gz")  # these hold any values
_OTHER_OUTPUT = "Give an output that ends in .csv or .h5, in place of a folder."


def write_masks(
    net: Net, source: Path, output: Path, top: str | None, force: bool, progress: bool, **tiling: Any
) -> int:
    """Gives the number of files. Each has its image's name, size and geometry, and appears whole."""
    if os.path.lexists(output) and not output.is_dir() and not _names_a_file(output):
        raise ConfigError(f"The output, {shown(output)}, is not a folder. Choose another name.")
    if source.is_dir() and output.resolve().is_relative_to(source.resolve()):
        raise ConfigError(
            f"Masks in {shown(output)} would be among the images of {shown(source)}. Choose another folder."
        )
    like = recorded(net)
    survey = Survey([source], like, labelled=False, skip=False, progress=progress)
    with workers(len(survey.rows)) as pool:
        form, _ = survey.check(pool)
        if form.kind == "sound":
            raise ConfigError(f"{shown(source)} holds sound, which has no masks. {_OTHER_OUTPUT}")
        if survey.notes and progress:
            say("\n".join(survey.notes))
        paths, images = None, survey.each(pool, form.read, "Predicting", form)
        for row, header, image in zip(survey.rows, survey.headers, images, strict=True):
            values = _result(net, row, image, top, tiling)
            is_mask = values.dtype.kind != "f"
            values = (resampling.smooth_labels if is_mask else resampling.linear)(values, header.shape[1:])
            is_picture = is_mask and len(values) == 1 and values.dtype.kind == "u" and values.itemsize <= 2
            paths = paths or _free_paths(survey.rows, output, is_picture, force, core_of(net).files)
            _write(row, next(paths), values, like["label"] if is_picture else {})
    return len(survey.rows)


def _result(net: Net, row: Row, image: np.ndarray, top: str | None, tiling: dict[str, Any]) -> np.ndarray:
    """`(channels, *spatial)`: classes if the net has them, and otherwise what it predicts."""
    try:
        ((_, predictions, classes),) = core_of(net).predictor.in_chunks(image[None], top, scores=False, **tiling)[1]
    except MinidlError as error:
        error.args = (f"For {shown(row.files[0].path)}: {error}",)
        raise
    if len(results := classes or predictions) > 1:
        raise ConfigError(f"A file holds one result, and the net gives {list(results)}. Give --top.")
    values, size = next(iter(results.values()))[0], image.shape[1:]
    if np.shape(values)[-len(size) :] != size:
        raise ConfigError(
            f"The net's result for {shown(row.files[0].path)}, of the shape {np.shape(values)}, does not cover its "
            f"{by(size)} positions. {_OTHER_OUTPUT}"
        )
    values = values.reshape(-1, *size)
    if not classes:
        return values
    known = net.classes if isinstance(net.classes, list) else None
    if values.dtype.kind not in "biuf" or any(each != int(each) for each in known or ()):
        raise ConfigError(f"A mask holds whole numbers, and the net's classes are not. {_OTHER_OUTPUT}")
    return values.astype(narrowest(int(min(known or [values.min()])), int(max(known or [values.max()]))), copy=False)


def _free_paths(rows: list[Row], output: Path, is_picture: bool, force: bool, reads: list[Path]) -> Iterator[Path]:
    """All are checked before the first is written. JPEG would change the labels, so it gives way to PNG."""
    taken: dict[str, tuple[Path, str]] = {}
    for row in rows:
        source = row.files[0]
        ending = source.name[len(source.stem) :]
        if ending.lower() not in (*_KEPT_ENDINGS, *(".png", ".bmp") * is_picture):
            ending = ".png" if is_picture else ".tif"
        path = output / (row.stem + ending)
        if _names_a_file(output):
            if rows[1:]:
                raise ConfigError(f"{shown(output)} names one file, and there are {len(rows):,} images. Name a folder.")
            if ending_of((path := output).name)[:4] != ending.lower()[:4]:  # .nii.gz for .nii is fine, as is .tiff
                raise ConfigError(f"The result for {shown(source.path)} needs an output that ends in {ending}.")
        if (other := taken.setdefault(normal(str(path)).casefold(), (path, source.path))[1]) != source.path:
            raise DataError(
                f"The masks of {shown(other)} and {shown(source.path)} would both be {shown(path)}. Rename one."
            )
        if os.path.lexists(path):
            refuse_input(path, [*reads, *(file.path for file in row.files)], ConfigError)
            if not force:
                raise ConfigError(f"{shown(path)} exists. Choose another folder, or give --force to replace its masks.")
    return (path for path, _ in taken.values())


def _names_a_file(output: Path) -> bool:
    return ending_of(output.name) in ENDINGS and not output.is_dir()


def _write(row: Row, path: Path, values: np.ndarray, legend: Any) -> None:
    """With the colours or the palette that the training masks had."""
    ending, colours, palette = ending_of(path.name), legend.get("colours"), legend.get("palette")
    if ending.startswith(".nii"):
        with opened(row.files[0].path) as scan:
            write = partial(scan.write_mask, zipped=ending.endswith(".gz"))  # type: ignore[attr-defined]
    else:
        values = rgb(dict(enumerate(colours))).T[:, values[0]] if colours else values
        write = imported("tiffs.write") if ".tif" in ending else partial(imported("pictures.write"), form=ending[1:])
        write = partial(write, palette=palette and rgb(palette), is_colour=bool(colours))
    with replacing(path, DataError) as temporary:
        write(temporary, values)
