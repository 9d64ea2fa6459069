"""What all commands share: options, output, and how they end."""

import importlib
import io
import json
import math
import signal
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from minidl.errors import ConfigError, MinidlError
from minidl.layers.counting import SparseMatrix
from minidl.text import brief, say, shown

app = typer.Typer(
    help="Fit a model to a file; or pack data, and train, test, draw and convert nets.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # plain help starts sooner
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_IN_PLACE_OF = {  # the library's messages offer fixes in Python
    "data=[": "give an HDF5 file as --data, or to test and predict as DATA",
    "datasets=": "that is --dataset TOP=PATH",
    "sizes=": "that is --sizes TOP=PATH",
    "matlab=": "that is --matlab",
    "classes=[": "a Caffe or ONNX net takes each class in order as --class NAME, and a model keeps its own",
    "fillers, give skip=": "give train each of those layers as --skip LAYER",
    "Read such a file with": "train takes the solver file, and the other commands take the net's",
    "import the class": "put --import FILE.py before the command",
    "resume_from": "to go on with changes, give train the run, and another folder as --snapshots",
}


def option(help: str, *names: str, metavar: str | None = None, **settings: Any) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False, **settings)


def argument(help: str, metavar: str | None = None) -> Any:
    return typer.Argument(help=help, metavar=metavar, show_default=False)


Json = Annotated[bool, option("Print the result as one JSON object.", "--json")]
Force = Annotated[bool, option("Replace the output if it exists.", "--force")]
Datasets = Annotated[list[str] | None, option("Read NAME from the array KEY. Can be repeated.", metavar="NAME=KEY")]
Backend = Annotated[str | None, option("cpu, gpu or reference. By default MINIDL_BACKEND, else cpu.", metavar="NAME")]
Matlab = Annotated[bool, option("Reverse the axes of the data, giving the shape that MATLAB shows.", "--matlab")]
Sizes = Annotated[list[str] | None, option("TOP is padded, and PATH has its rows' true sizes.", metavar="TOP=PATH")]
Group = Annotated[
    str | None,
    option("Rows that are held out together: a column, a dataset, or a pattern in file names.", metavar="NAME"),
]
Key = Annotated[str | None, option("Which table of an HDF5 file, or sheet of a workbook, to read.", metavar="PATH")]
Header = Annotated[bool | None, option("Whether the first row names the columns.", "--header/--no-header")]
Padded = Annotated[bool | None, option("Whether missing values at a row's end only pad it.", "--padded/--no-padded")]
Skip = Annotated[int, option("Pass over this many lines at the top.", metavar="LINES")]
Delimiter = Annotated[str | None, option("The character between cells, or tab.", metavar="CHARACTER")]
Decimal = Annotated[str | None, option("The decimal mark: a point or a comma.", metavar="MARK")]
Encoding = Annotated[str | None, option("Such as cp1252, if it is not UTF-8 or UTF-16.", metavar="NAME")]


def layout(
    key: str | None, header: bool | None, skip: int, delimiter: str | None, decimal: str | None, encoding: str | None
) -> dict[str, Any]:
    """Those that are given of the options for a table's form, as `files.pack` takes them."""
    given = {"key": key, "header": header, "skip": skip or None, "decimal": decimal, "encoding": encoding}
    given["delimiter"] = "\t" if delimiter in ("tab", "\\t") else delimiter
    return {name: value for name, value in given.items() if value is not None}


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata  # slow to import

        versions = [each.version for each in metadata.distributions(name="minidl")]
        print("minidl", versions[0] if versions else "(from a checkout that is not installed)")
        raise typer.Exit


@app.callback()
def before_the_command(
    files: Annotated[
        list[Path] | None, option("Run this file first, for your own layers.", "--import", metavar="FILE.py")
    ] = None,
    version: Annotated[bool, option("Print the version.", "--version", callback=_print_version)] = False,
) -> None:
    for path in files or ():
        if path.suffixes != [".py"] or not path.is_file():
            raise ConfigError(f"--import takes a file such as layers.py, and {shown(path)} is not one.")
        sys.path.insert(0, str(path.absolute().parent))  # as for a script, so that it finds its neighbours
        importlib.import_module(path.stem)


def pairs(given: list[str] | None, option: str = "--dataset") -> dict[str, str]:
    for each in given or ():
        if "=" not in each:
            raise ConfigError(f"{option} {brief(each)} must have the form NAME=KEY, such as data=train_images.")
    return dict(each.split("=", 1) for each in given or ())


def sizes(given: str | None, option: str = "--shape") -> tuple[int, ...] | None:
    try:
        return None if given is None else tuple(map(int, given.replace("x", ",").split(",")))
    except ValueError:
        raise ConfigError(f"{option} {brief(given)} must list sizes, such as 1,28,28.") from None


def show(text: object, facts: Mapping[str, Any], as_json: bool) -> None:
    print(json.dumps(_plain(facts), allow_nan=False) if as_json else text, flush=True)


def _plain(value: Any) -> Any:
    """JSON has no arrays of NumPy's, and no NaN."""
    if isinstance(value, SparseMatrix):
        return {"cells": _plain(value.cells)}
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0; with 1 after an error; with 2 after a mistake in the command line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # An orderly exit removes the file that was being written.
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *where, **more: say(f"Warning: {message}")
            app(arguments, prog_name="minidl")
    except (MinidlError, OSError, MemoryError) as error:
        message = str(error) or "there is not enough memory."
        hints = [f"\nOn the command line, {hint}." for python, hint in _IN_PLACE_OF.items() if python in message]
        say(f"Error: {message}{''.join(hints)}")
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, previous)
