"""The commands that need no net."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from minidl import files
from minidl.cli import shell
from minidl.cli.devices import devices as find_devices
from minidl.cli.shell import Datasets, Force, Json, app, argument, option, pairs, show, sizes
from minidl.errors import ConfigError
from minidl.files.inspecting import describe_data
from minidl.text import table

Resize = Annotated[str | None, option("Bring all images to this size, such as 64 or 48,64.", metavar="SIZES")]
Spacing = Annotated[str | None, option("Resample scans to voxels of this size: 1.5, 1,1,3 or median.", metavar="MM")]


def image_options(resize: str | None, spacing: str | None) -> dict[str, Any]:
    """As `files.pack` takes them."""
    options: dict[str, Any] = {"resize": resize, "spacing": spacing}
    for name, given in options.items():
        with suppress(ValueError):  # pack says what else it takes
            options[name] = given and [float(each) for each in re.split("[,x×]", given)]
    return options


@app.command()
def pack(
    sources: Annotated[list[Path], argument("One file or folder; or one of data, then one of labels or masks.")],
    output: Annotated[Path, argument("The .h5 file to write.")],
    label: Annotated[
        list[str] | None, option("The labels' column: its name, its number from 1, first or last.", metavar="COLUMN")
    ] = None,
    no_label: Annotated[bool, option("The table or folder has no labels.", "--no-label")] = False,
    drop: Annotated[list[str] | None, option("Leave out a column. Can be repeated.", metavar="COLUMN")] = None,
    keep: Annotated[list[str] | None, option("Keep an ID column in the data.", metavar="COLUMN")] = None,
    key: shell.Key = None,
    shape: Annotated[str | None, option("The shape of one row of data, such as 1,28,28.", metavar="SIZES")] = None,
    resize: Resize = None,
    spacing: Spacing = None,
    like: Annotated[Path | None, option("Read images as this model or packed file did.", metavar="FILE")] = None,
    dataset: Datasets = None,
    on_bad_row: Annotated[
        Literal["raise", "skip", "keep"], option("For a bad row or file: stop, leave it out, or store NaN.")
    ] = "raise",
    padded: shell.Padded = None,
    header: shell.Header = None,
    skip: shell.Skip = 0,
    delimiter: shell.Delimiter = None,
    decimal: shell.Decimal = None,
    encoding: shell.Encoding = None,
    text_labels: Annotated[
        bool | None,
        option(
            "Keep labels as text, even numbers and NA; or 1.1 and 1.10 as numbers.", "--text-labels/--no-text-labels"
        ),
    ] = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Turn tables, arrays, or folders of images, scans or sound into HDF5.

    It reads CSV, TSV, Excel, Parquet, .arff, .ts, .npy, .npz and IDX, and tables that pandas wrote to HDF5.
    A folder of PNG, JPEG, TIFF, NIfTI or WAV files has a subfolder for each class, or a folder of masks after it.
    What a table does not make clear is asked for, with the option that says it.
    """
    if label and no_label:
        raise ConfigError("Give either --label or --no-label.")
    options: dict[str, Any] = {"label": () if no_label else label or None, "drop": drop or (), "keep": keep or ()}
    options |= shell.layout(key, header, skip, delimiter, decimal, encoding)
    options |= {"text_labels": text_labels, "on_bad_row": on_bad_row, "padded": padded}
    options |= image_options(resize, spacing) | {"like": like}
    notes = files.pack(sources, output, datasets=pairs(dataset), shape=sizes(shape), force=force, **options)
    facts = describe_data(output, notes, progress=True)
    show(facts, facts, json)


@app.command()
def inspect(
    path: Annotated[
        Path, argument("Data (a file, a folder, or a list or quoted glob of HDF5 files), a model or a run.")
    ],
    json: Json = False,
) -> None:
    """Describe data, a model or a run.

    For data, it reads all rows and gives shapes, types, ranges, class balance and bad rows.
    """
    facts = files.inspect(path)
    show(facts, facts, json)


@app.command()
def devices(json: Json = False) -> None:
    """Say which backends can run here, and why not."""
    found = find_devices()
    rows = [[name, "yes" if each["available"] else "no", each["detail"]] for name, each in found.items()]
    show(table([["backend", "runs", ""], *rows], "<<<"), found, json)
