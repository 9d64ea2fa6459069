"""From what a user hands over (arrays, paths, a data layer) to a dataset."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minidl.data.dataset import Dataset
from minidl.data.reading import Reading, column_names, is_format_1, size_names
from minidl.data.storage import packed
from minidl.data.storage.arrays import as_part, refuse_generator
from minidl.data.storage.column import Column, Conversion
from minidl.data.storage.files import files_and_lists, find_files, source_name
from minidl.data.storage.hdf5 import open_parts
from minidl.data.storage.parts import Part
from minidl.errors import ConfigError, DataError, did_you_mean
from minidl.text import shown


def from_arrays(
    arrays: Mapping[str, Any],
    name: str = "the arrays",
    like: Sequence[Reading] = (),
    tops: Sequence[str] | None = None,
    sizes: Mapping[str, Any] | None = None,
    **options: Any,
) -> Dataset:
    """A dataset over one array for each top, with the named columns of `like`. `options` are those of `Dataset`.

    `sizes` has an array, or a key of `arrays`, for each top that is padded.
    """
    names, tops = column_names(like, options.get("transform")), list(arrays) if tops is None else tops
    parts = {top: as_part(f"{name}, array {top!r}", arrays[top], names.get(top)) for top in tops}
    sizes = {top: given for top, given in (sizes or {}).items() if top in tops}
    keys = {top: given for top, given in sizes.items() if isinstance(given, str)}
    for top, given in sizes.items():
        if top in keys and given not in arrays:
            raise DataError(f"sizes= names {given!r}, which {name} lacks. {did_you_mean(given, map(str, arrays))}")
        title = f"{name}, array {given!r}" if top in keys else f"sizes[{top!r}]"
        parts[top].cut(as_part(title, arrays[given] if top in keys else given, None))
    _line_up(list(parts.values()), fix="Transpose it, with .T, so that its rows come first.")
    decode = all(each.decode for each in like)  # for open h5py datasets
    columns = {top: Column([part], Conversion(names.get(top), decode)) for top, part in parts.items()}
    return Dataset(columns, name, Reading(decode=decode, sizes=keys), **options)


def from_hdf5(
    source: Any,
    tops: Sequence[str],
    datasets: Mapping[str, str] | None = None,
    matlab: bool = False,
    decode: bool = True,
    like: Sequence[Reading] = (),
    sizes: Mapping[str, str] | None = None,
    **options: Any,
) -> Dataset:
    """A dataset over an HDF5 file, a list file, a glob or a list of paths. Each file's header is checked now."""
    paths = {top: (datasets or {}).get(top, top) for top in tops}
    (files, lists), names = files_and_lists(source), column_names(like, options.get("transform"))
    decode = decode and not is_format_1(like)
    sizes = {top: (datasets or {}).get(inner, inner) for top, inner in (sizes or {}).items() if top in tops}
    shards = [open_parts(file, paths, matlab, sizes) for file in files]
    for parts in shards:
        _line_up(list(parts.values()), "Leave out matlab=True." if matlab else "Give the data layer matlab=True.")
    columns = {top: Column([parts[top] for parts in shards], Conversion(names.get(top), decode)) for top in tops}
    split = () if options.get("rows") is None else tuple(file.resolve() for file in files)
    packing = packed.agreed(shards, [each.packed for each in like])
    reading = Reading(paths, matlab, decode, sizes=sizes, packed=packing, split=split)
    return Dataset(columns, source_name(source), reading, lists=lists, **options)


def as_dataset(
    x: Any, tops: Sequence[str], readings: Sequence[Reading] = (), scoring: bool = False, sizes: Any = None
) -> Dataset:
    """The `x` of `predict`, or with `scoring` the `data` of `evaluate`, as a dataset with just `tops`.

    `x` is an array-like, a dict or tuple of them, a data layer, or a source. It is read as `readings`, those of
    the net's own data layers, say. Without `scoring`, a bad row is always an error, and a list holds rows.
    `sizes` are those of padded rows: of the first top, or a dict by top. Row shapes are left for the net to check.
    """
    sizes = sizes if sizes is None or isinstance(sizes, Mapping) else {tops[0]: sizes}
    if sizes and sizes.keys().isdisjoint(tops):
        raise ConfigError(f"sizes= names {list(sizes)}, but the net needs {list(tops)}.")
    if isinstance(x, Dataset) or callable(getattr(x, "dataset", None)):
        if sizes:
            raise ConfigError("The rows come from a data layer, so give sizes= to that layer.")
        dataset = (x if isinstance(x, Dataset) else x.dataset(tops, readings)).only(tops)
        return dataset if scoring else dataset.changed(skip_bad_rows=False)
    if is_source(x):
        return _bare_source(x, tops, readings, scoring, sizes)
    if (isinstance(x, tuple) or (scoring and isinstance(x, list))) and len(x) == len(tops) > 1:
        x = dict(zip(tops, x, strict=True))
    if scoring and isinstance(x, list) and len(x) == len(tops) == 1 and _is_list_of_rows(x[0]):
        x = x[0]
    if not isinstance(x, Mapping):
        refuse_generator(x)
        if len(tops) > 1:
            example = ", ".join(f"{top!r}: …" for top in tops)
            is_several = len(x) != 1 if isinstance(x, tuple) or (scoring and isinstance(x, list)) else False
            given = f"A {type(x).__name__} of {len(x):,} was given" if is_several else "One array was given"
            raise ConfigError(f"{given}, but {len(tops)} arrays are needed. Give a dict: {{{example}}}.")
        x = {tops[0]: x}
    for top in tops:
        if top not in x:
            raise DataError(f"The net needs {top!r}, which the given dict lacks. {did_you_mean(top, map(str, x))}")
    remembered = {top: key for top, key in size_names(readings).items() if key in x}
    return from_arrays(x, "the given data", readings, tops, remembered | dict(sizes or {}))


def _is_list_of_rows(x: Any) -> bool:
    """As opposed to one row, written as nested lists."""
    return isinstance(x, list) and (len(set(map(np.shape, x))) > 1 or any(isinstance(row, np.ndarray) for row in x))


def is_source(x: Any) -> bool:
    paths = x if isinstance(x, list | tuple) and x else [x]
    return all(isinstance(path, str | os.PathLike) for path in paths)


def _bare_source(source: Any, tops: Sequence[str], readings: Sequence[Reading], scoring: bool, sizes: Any) -> Dataset:
    ask = "Give a data layer that says what to read, such as md.HDF5Data(source=…, batch_size=100, {})."
    of_files = [(each.datasets, each) for each in readings if each.datasets is not None]
    paths = {top: sorted({datasets[top] for datasets, _ in of_files if top in datasets}) or [top] for top in tops}
    for top, choices in paths.items():
        if len(choices) > 1:
            raise ConfigError(f"The net's data layers read {top!r} from {choices}. {ask.format('datasets=…')}")
    if not all(isinstance(each, str) for each in (sizes or {}).values()):
        raise ConfigError('For rows from a file, sizes= names datasets in it, as in sizes={"data": "n_samples"}.')
    options: dict[str, Any] = {"sizes": size_names(readings) if sizes is None else sizes}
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
        if first.members and part.members and first.members != part.members:
            odd = min(set(first.members) ^ set(part.members))
            raise DataError(f"{first.name} and {part.name} must name their rows alike, but only one has {odd!r}.")
        if part.shape == (1, rows) and rows != 1 and part.sizes is None:
            part.reverse = not part.reverse
        if part.shape[0] != rows:
            message = f"{first.name} has the shape {first.shape} and {part.name} has {part.shape}"
            if len(first.shape) > 1 and not first.members and first.shape[-1] in (part.shape[0], part.shape[-1]):
                raise DataError(f"{message}: the first looks transposed, with its rows on the last axis. {fix}")
            hint = " In a group, each dataset counts as a row." if first.members or part.members else ""
            raise DataError(f"{message}, but both need the same number of rows on the first axis.{hint}")
