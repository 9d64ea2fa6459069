"""What a net remembers of its data layers, so that it reads new data as it read the training data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from minidl.data.tables.names import Names


@dataclass(frozen=True)
class Reading:
    """How one data layer reads. A model file keeps all but `reshaped`, and `split`, which alone names files."""

    datasets: Mapping[str, str] | None = None  # by top; None if the rows came from arrays
    matlab: bool = False
    decode: bool | None = True  # None for a model of format 1, which reads stored values whatever a layer says
    columns: Mapping[str, Names] = field(default_factory=dict)  # by top
    sizes: Mapping[str, str] = field(default_factory=dict)  # by top, the dataset or key with the sizes of padded rows
    packed: Mapping[str, str] = field(default_factory=dict)  # by top, how `pack` read its raw files
    reshaped: Mapping[str, Names] = field(default_factory=dict)  # the columns of tops that a transform reshapes
    split: tuple[Path, ...] = ()  # the files of which the layer uses only some rows


def column_names(readings: Iterable[Reading], transform: object = None) -> dict[str, Names]:
    """By top, from the first reading that has them. Rows that pass no `transform` are as those that came out of one."""
    found = ({**each.columns, **(each.reshaped if transform else {})} for each in reversed(list(readings)))
    return {top: names for columns in found for top, names in columns.items()}


def size_names(readings: Iterable[Reading]) -> dict[str, str]:
    return {top: name for reading in reversed(list(readings)) for top, name in reading.sizes.items()}


def is_format_1(readings: Iterable[Reading]) -> bool:
    return any(reading.decode is None for reading in readings)
