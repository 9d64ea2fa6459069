"""A net as a file holds it. A snapshot is such a file with the solver's state added."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from minidl.arguments import PathLike, as_path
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

    def contents(self) -> Contents:
        arguments: dict[str, np.ndarray] = {}
        net = {name: describe(getattr(self, name), arguments) for name in ("layers", "seed", "classes")}
        return Contents({"net": net}, file.grouped("parameters", self.values) | file.grouped("arguments", arguments))


def save(path: PathLike, model: Model) -> None:
    file.write(as_path(path), model.contents())


def load(path: PathLike) -> Model:
    """From a model file, a snapshot, or a run's folder."""
    path, contents = _read(path)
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
    return Model(layers, seed, classes, contents.under("parameters"))


def load_values(path: PathLike) -> dict[str, np.ndarray]:
    """The parameters alone, for which no layer's class is needed."""
    return _read(path)[1].under("parameters")


def _read(given: PathLike) -> tuple[Path, Contents]:
    path = as_path(given)
    if not path.is_dir():
        return path, file.read(path)
    folder = Folder(path)
    if folder.best.exists():
        return folder.best, file.read(folder.best)
    if newest := folder.newest(warnings.warn):
        return newest
    raise SnapshotError(f"{path} holds no best.h5 and no snapshot iter_<n>.h5. Give a run's folder, or a file.")
