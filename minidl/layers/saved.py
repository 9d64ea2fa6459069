"""What is left of a data layer in a model file."""

from collections.abc import Mapping
from dataclasses import dataclass

from minidl.data import Reading
from minidl.graph import Shape
from minidl.layers.base import Layer
from minidl.layers.data import DataLayer


@dataclass(frozen=True, kw_only=True)
class SavedData(DataLayer):
    """The shape of a row of each top, and how data is to be read. It names no file and holds no rows."""

    shapes: tuple[Shape, ...]
    datasets: Mapping[str, str] | None = None  # None if the rows came from arrays
    matlab: bool = False
    decode: bool | None = None  # None in format 1, which read stored values as they were
    columns: Mapping[str, tuple[str, ...]] | None = None  # their names, by top

    @classmethod
    def of(cls, layer: DataLayer, shapes: Mapping[str, Shape], reading: Reading) -> "SavedData":
        """`shapes` are by top, and may have those of other layers."""
        return cls(
            name=layer.name,
            tops=layer.tops,
            phase=layer.phase,
            shapes=tuple(shapes[top] for top in layer.tops),
            datasets=reading.datasets and dict(reading.datasets),
            matlab=reading.matlab,
            decode=reading.decode,
            columns={top: names for top, names in reading.columns.items() if top in layer.tops} or None,
        )

    @property
    def reading(self) -> Reading:
        return Reading(self.datasets, self.matlab, self.decode, self.columns or {})

    def check(self) -> None:
        super().check()
        valid = len(self.shapes) == len(self.tops) and all(
            isinstance(size, int) and size > 0 for shape in self.shapes for size in shape
        )
        self.require("shapes", valid, "one shape for each top")
        named = all(isinstance(name, str) for names in (self.columns or {}).values() for name in names)
        self.require("columns", named, "names by top")


def type_name(layer: Layer) -> str:
    """For people, who never wrote `SavedData`."""
    return "Data" if isinstance(layer, SavedData) else type(layer).__name__
