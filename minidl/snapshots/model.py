"""A net as a file holds it. A snapshot is such a file with the solver's state added."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from minidl.arguments import PathLike, as_path
from minidl.data import Reading
from minidl.errors import MinidlError, SnapshotError
from minidl.layers.base import Layer
from minidl.layers.initializers import Initializer
from minidl.layers.neurons import Neuron
from minidl.snapshots import file
from minidl.snapshots.description import describe, rebuild
from minidl.snapshots.file import Contents
from minidl.snapshots.folder import Folder


@dataclass(frozen=True)
class Model:
    """All that a net needs to predict. Its layers name no file and hold no rows of data."""

    layers: Sequence[Layer]
    seed: int
    classes: Any
    values: Mapping[str, np.ndarray]
    probes: dict[str, list[float]] = field(default_factory=dict)  # of the layers with users' code

    def contents(self) -> Contents:
        arguments: dict[str, np.ndarray] = {}
        net = {name: describe(getattr(self, name), arguments) for name in ("layers", "seed", "classes")}
        arrays = file.grouped("parameters", self.values) | file.grouped("arguments", arguments)
        return Contents({"net": net | {"probes": self.probes}}, arrays)


def load(path: PathLike) -> Model:
    """From a model file, a snapshot, or a run's folder."""
    path, contents = read(as_path(path))
    with file.understood(path):
        try:
            layers, seed, classes = (
                rebuild(contents.header["net"][name], contents.under("arguments"), [Layer, Neuron, Initializer])
                for name in ("layers", "seed", "classes")
            )
        except MinidlError as error:
            raise SnapshotError(f"cannot load {path}: {error}") from error
        if not all(isinstance(layer, Layer) for layer in layers):
            raise ValueError("its list of layers holds something else")
        return Model(layers, seed, classes, values(path, contents), dict(contents.header["net"]["probes"]))


def readings(path: Path, contents: Contents) -> list[Reading]:
    """How the net read its data, the training data first."""
    with file.understood(path):
        saved = [each for each in contents.header["net"]["layers"] if each["class"] == "SavedData"]
        return [layer.reading for layer in sorted(rebuild(saved, {}, [Layer]), key=lambda each: each.phase == "test")]


def values(path: Path, contents: Contents, needed: Collection[str] | None = None) -> dict[str, np.ndarray]:
    found = contents.under("parameters")
    for name in found:
        if (needed is None or name in needed) and not file.is_finite(found[name]):
            raise SnapshotError(
                f"cannot load {path}: its parameter {name!r} holds NaN or infinity. To use the others, "
                f"build the net and call net.load_weights(path, skip=[{name.rpartition('/')[0]!r}])."
            )
    return found


def read(path: Path) -> tuple[Path, Contents]:
    return Folder(path).model(warnings.warn) if path.is_dir() else (path, file.read(path))
