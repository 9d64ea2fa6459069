"""What is left of a data layer in a model file."""

from collections.abc import Mapping
from dataclasses import dataclass

from minidl.graph import Shape
from minidl.layers.base import Layer
from minidl.layers.data import DataLayer


@dataclass(frozen=True, kw_only=True)
class SavedData(DataLayer):
    """The shape of a row of each top, and how HDF5 files are to be read. It names no file and holds no rows."""

    shapes: tuple[Shape, ...]
    datasets: Mapping[str, str] | None = None  # None if the rows came from arrays
    matlab: bool = False

    def check(self) -> None:
        super().check()
        valid = len(self.shapes) == len(self.tops) and all(
            isinstance(size, int) and size > 0 for shape in self.shapes for size in shape
        )
        self.require("shapes", valid, "one shape for each top")


def type_name(layer: Layer) -> str:
    """For people, who never wrote `SavedData`."""
    return "Data" if isinstance(layer, SavedData) else type(layer).__name__
