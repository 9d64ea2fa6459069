"""From what a user hands over (arrays, paths, a data layer) to a dataset."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from minidl.data.arrays import as_part, refuse_generator
from minidl.data.column import Column, Conversion
from minidl.data.dataset import Dataset
from minidl.data.files import find_files, source_name
from minidl.data.hdf5 import open_parts
from minidl.data.parts import Part
from minidl.data.reading import Reading, column_names, is_format_1
from minidl.errors import ConfigError, DataError, did_you_mean
from minidl.text import shown


def from_arrays(
    arrays: Mapping[str, Any], name: str = "the arrays", like: Sequence[Reading] = (), **options: Any
) -> Dataset:
    """A dataset over one array for each top, with the named columns of `like`. `options` are those of `Dataset`."""
    names = column_names(like)
    parts = {top: as_part(f"{name}, array {top!r}", array, names.get(top)) for top, array in arrays.items()}
    _line_up(list(parts.values()), fix="Transpose it, with .T, so that its rows come first.")
    decode = all(each.decode for each in like)  # for open h5py datasets
    columns = {top: Column([part], Conversion(names.get(top), decode)) for top, part in parts.items()}
    return Dataset(columns, name, Reading(decode=decode), **options)


def from_hdf5(
    source: Any,
    tops: Sequence[str],
    datasets: Mapping[str, str] | None = None,
    matlab: bool = False,
    decode: bool = True,
    like: Sequence[Reading] = (),
    **options: Any,
) -> Dataset:
    """A dataset over an HDF5 file, a list file, a glob or a list of paths. Each file's header is checked now."""
    paths = {top: (datasets or {}).get(top, top) for top in tops}
    files, names, decode = find_files(source), column_names(like), decode and not is_format_1(like)
    shards = [open_parts(file, paths, matlab) for file in files]
    for parts in shards:
        _line_up(list(parts.values()), "Leave out matlab=True." if matlab else "Give the data layer matlab=True.")
    columns = {top: Column([parts[top] for parts in shards], Conversion(names.get(top), decode)) for top in tops}
    split = () if options.get("rows") is None else tuple(file.resolve() for file in files)
    return Dataset(columns, source_name(source), Reading(paths, matlab, decode, split=split), **options)


def as_dataset(x: Any, tops: Sequence[str], readings: Sequence[Reading] = (), scoring: bool = False) -> Dataset:
    """The `x` of `predict`, or with `scoring` the `data` of `evaluate`, as a dataset with just `tops`.

    `x` is an array-like, a dict or tuple of them, a data layer, or a source. It is read as `readings`, those of
    the net's own data layers, say. Without `scoring`, a bad row is always an error, and a list holds rows.
    Row shapes are left for the net to check.
    """
    if isinstance(x, Dataset) or callable(getattr(x, "dataset", None)):
        dataset = (x if isinstance(x, Dataset) else x.dataset(tops, readings)).only(tops)
        return dataset if scoring else dataset.changed(skip_bad_rows=False)
    if is_source(x):
        return _bare_source(x, tops, readings, scoring)
    if (isinstance(x, tuple) or (scoring and isinstance(x, list))) and len(x) == len(tops) > 1:
        x = dict(zip(tops, x, strict=True))
    if not isinstance(x, Mapping):
        refuse_generator(x)
        if len(tops) > 1:
            example = ", ".join(f"{top!r}: …" for top in tops)
            raise ConfigError(f"One array was given, but {len(tops)} are needed. Give a dict: {{{example}}}.")
        x = {tops[0]: x}
    for top in tops:
        if top not in x:
            raise DataError(f"The net needs {top!r}, which the given dict lacks. {did_you_mean(top, map(str, x))}")
    return from_arrays({top: x[top] for top in tops}, "the given data", readings)


def is_source(x: Any) -> bool:
    paths = x if isinstance(x, list | tuple) and x else [x]
    return all(isinstance(path, str | os.PathLike) for path in paths)


def _bare_source(source: Any, tops: Sequence[str], readings: Sequence[Reading], scoring: bool) -> Dataset:
    ask = "Give a data layer that says what to read, such as md.HDF5Data(source=…, batch_size=100, {})."
    of_files = [(each.datasets, each) for each in readings if each.datasets is not None]
    paths = {top: sorted({datasets[top] for datasets, _ in of_files if top in datasets}) or [top] for top in tops}
    for top, choices in paths.items():
        if len(choices) > 1:
            raise ConfigError(f"The net's data layers read {top!r} from {choices}. {ask.format('datasets=…')}")
    options: dict[str, Any] = {}
    for option in ("matlab", "decode"):
        given = {bool(getattr(each, option)) for datasets, each in of_files if datasets.keys() & tops or not datasets}
        if len(given) > 1 and not (option == "decode" and is_format_1(readings)):
            raise ConfigError(f"Only some of the net's data layers have {option}=True. {ask.format(f'{option}=…')}")
        options |= {option: all(given)} if given else {}
    split = {file for each in readings for file in each.split} if scoring else set()
    for file in find_files(source) if split else ():
        if file.resolve() in split:
            raise ConfigError(
                f"The net's data layers split {shown(file)} by rows=, so scoring all of it would count training rows "
                f"as test rows. {ask.format('rows=…')}"
            )
    return from_hdf5(source, tops, {top: choices[0] for top, choices in paths.items()}, like=readings, **options)


def _line_up(parts: list[Part], fix: str) -> None:
    """Check that the tops of one file have the same rows. Labels saved as (1, N) are turned."""
    first = parts[0]
    rows = first.shape[0]
    for part in parts[1:]:
        if part.shape == (1, rows) and rows != 1:
            part.reverse = not part.reverse
        if part.shape[0] != rows:
            message = f"{first.name} has the shape {first.shape} and {part.name} has {part.shape}"
            if len(first.shape) > 1 and first.shape[-1] in (part.shape[0], part.shape[-1]):
                raise DataError(f"{message}: the first looks transposed, with its rows on the last axis. {fix}")
            raise DataError(f"{message}, but both need the same number of rows on the first axis.")
