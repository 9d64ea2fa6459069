"""What is left of a data layer in a model file."""

from collections.abc import Mapping
from dataclasses import dataclass

from minidl.arguments import is_whole
from minidl.data import Reading, ragged
from minidl.graph.shapes import Shape, capacities
from minidl.graph.sizes import Size, varying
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
    sizes: Mapping[str, str] | None = None
    packed: Mapping[str, str] | None = None
    patch: tuple[int, ...] | None = None
    symbols: Mapping[str, tuple[str | None, ...]] | None = None  # by top, the feed of each axis that varies

    @classmethod
    def of(cls, layer: DataLayer, shapes: Mapping[str, Shape], reading: Reading) -> "SavedData":
        """`shapes` are by top, and may have those of other layers."""
        return cls(
            name=layer.name,
            tops=layer.tops,
            phase=layer.phase,
            shapes=tuple(capacities(shapes[top]) for top in layer.tops),
            datasets=reading.datasets and dict(reading.datasets),
            matlab=reading.matlab,
            decode=reading.decode,
            columns={top: names for top, names in reading.columns.items() if top in layer.tops} or None,
            sizes=dict(reading.sizes) or None,
            packed=dict(reading.packed) or None,
            patch=getattr(layer, "patch", None),
            symbols={
                top: tuple(ragged.name_of(size) if isinstance(size, Size) else None for size in shapes[top])
                for top in layer.tops
                if ragged.free_axes(shapes[top])
            }
            or None,
        )

    @property
    def reading(self) -> Reading:
        return Reading(self.datasets, self.matlab, self.decode, self.columns or {}, self.sizes or {}, self.packed or {})

    @property
    def row_shapes(self) -> dict[str, Shape]:
        """By top. An axis that varies has the capacity of the longest training row."""
        shapes = dict(zip(self.tops, self.shapes, strict=True))
        for top, names in (self.symbols or {}).items():
            shapes[top] = tuple(varying(name, n) if name else n for name, n in zip(names, shapes[top], strict=True))
        return shapes

    def check(self) -> None:
        super().check()
        valid = len(self.shapes) == len(self.tops) and all(
            isinstance(size, int) and size > 0 for shape in self.shapes for size in shape
        )
        self.require("shapes", valid, "one shape for each top")
        named = all(isinstance(name, str) for names in (self.columns or {}).values() for name in names)
        self.require("columns", named, "names by top")
        self.require("packed", all(isinstance(text, str) for text in (self.packed or {}).values()), "text by top")
        self.require("patch", all(map(is_whole, self.patch or ())), "a size for each spatial axis")
        ranks = dict(zip(self.tops, map(len, self.shapes), strict=True))
        valid = all(len(names) == ranks.get(top) for top, names in (self.symbols or {}).items())
        self.require("symbols", valid, "an entry for each axis, by top")


def type_name(layer: Layer) -> str:
    """For people, who never wrote `SavedData`."""
    return "Data" if isinstance(layer, SavedData) else type(layer).__name__
