"""The layers where rows enter a net."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

import numpy as np

from minidl.arguments import is_whole
from minidl.data import Dataset, Reading, Transform, from_arrays, from_hdf5
from minidl.data.extras.patches import Patches
from minidl.data.sources import is_source
from minidl.data.storage.arrays import refuse_generator
from minidl.errors import ConfigError, did_you_mean
from minidl.layers.base import Layer, Phase
from minidl.layers.fields import Count, Fraction
from minidl.text import brief


@dataclass(frozen=True, kw_only=True)
class DataLayer(Layer):
    """A layer with no bottoms, whose tops are fed from outside the net."""

    name: str = "data"

    def check(self) -> None:
        self.require("bottoms", not self.bottoms, "left out: a data layer has no bottoms")
        self.require("tops", len(set(self.tops)) == len(self.tops), "names that all differ")


@dataclass(frozen=True, kw_only=True)
class Input(DataLayer):
    """Rows of the given `shape` that `predict` will be handed, for a net with no data of its own."""

    shape: Sequence[int]

    def check(self) -> None:
        super().check()
        shape: Any = (self.shape,) if isinstance(self.shape, Integral) else self.shape
        valid = (isinstance(shape, list | tuple) or np.ndim(shape) == 1) and all(map(is_whole, shape))
        self.require("shape", valid, "the shape of one row, without the row axis, such as (1, 28, 28)")
        self.settle("shape", tuple(map(int, shape)))
        self.require("tops", len(self.tops) == 1, "one name; use an Input for each blob")


@dataclass(frozen=True, kw_only=True)
class BatchedData(DataLayer):
    """What `HDF5Data` and `MemoryData` share."""

    batch_size: Count
    tops: Sequence[str] = ("data", "label")
    phase: Phase | None = "train"
    shuffle: bool = True
    rows: Any = None
    transform: Transform | None = None
    on_bad_row: Literal["raise", "skip"] = "raise"
    sizes: Mapping[str, Any] | None = field(default=None, repr=False)
    patch: Sequence[int] | None = None
    foreground: Fraction = 0

    def check(self) -> None:
        super().check()
        self.require("transform", self.transform is None or callable(self.transform), "a function f(batch, rng)")
        self.require("sizes", isinstance(self.sizes, Mapping | None), 'a dict by top, such as {"data": "n_samples"}')
        self._require_tops("sizes")
        if (patch := self.patch) is not None:
            valid = (
                (isinstance(patch, list | tuple) or np.ndim(patch) == 1) and len(patch) and all(map(is_whole, patch))
            )
            self.require("patch", valid, "a size for each spatial axis, such as (64, 64, 64), or (1000,) for signals")
            self.settle("patch", tuple(map(int, patch)))
        self.require("foreground", self.patch or not self.foreground, "left out unless there is a patch")
        self.settle("shuffle", bool(self.shuffle))
        if isinstance(self.rows, list | np.ndarray):
            self.settle("rows", self.rows.copy())  # a loop over folds may go on to change its own

    def dataset(self, tops: Sequence[str] | None = None, like: Sequence[Reading] = ()) -> Dataset:
        """Open and check the rows. Given `tops`, the others need not exist, unless `transform` needs them.

        Named columns are matched to those that the readings in `like` have.
        """
        for top in tops or ():
            if top not in self.tops:
                raise ConfigError(f"{self} has no top {top!r}, which the net needs. {did_you_mean(top, self.tops)}")
        return self._open(self.tops if tops is None or self.transform else tops, like=like, **self._options())

    def training_dataset(self, channels_last: Collection[str] = ()) -> Dataset:
        """The rows as training takes them: with `patch`, a box of each."""
        patches = Patches(tuple(self.patch), self.foreground, channels_last) if self.patch else None
        return self._open(self.tops, patches=patches, **self._options())

    def _options(self) -> dict[str, Any]:
        same = {name: getattr(self, name) for name in ("batch_size", "shuffle", "rows", "sizes", "transform")}
        return same | {"skip_bad_rows": self.on_bad_row == "skip"}

    def _open(self, tops: Sequence[str], **options: Any) -> Dataset:
        raise NotImplementedError

    def _require_tops(self, argument: str) -> None:
        for top in (given := dict(getattr(self, argument) or {})):
            if top not in self.tops:
                raise ConfigError(f"{self}: {top!r} in {argument} is no top. {did_you_mean(top, self.tops)}")
        self.settle(argument, given or None)


@dataclass(frozen=True, kw_only=True)
class HDF5Data(BatchedData):
    """Rows streamed from `source`: an HDF5 file, a text file that lists them, a glob, or a list of paths.

    Each top reads the dataset of its own name, or the one that `datasets` gives for it. `matlab=True` reverses the
    axes, giving the shape that MATLAB shows. `decode` applies netCDF's `scale_factor` and `add_offset`, and reads its
    fill values as NaN. `rows` is a slice, indices or a mask over the whole source.
    `transform(batch, rng)` gets and returns a dict of arrays; `rng` depends on the seed and the iteration alone.
    A row with NaN or infinity after that is an error, or with `on_bad_row="skip"` is counted and passed over.

    Rows of different sizes come from a variable-length dataset, or from a group with one dataset for each row, in the
    natural order of their names. For padded rows, `sizes={"data": "n_samples"}` names the dataset of their true sizes.

    `patch=(64, 64, 64)` trains on a random box of each row, cut alike from every top with those spatial sizes.
    `foreground` is the share of boxes that are centred on a label other than 0. Outside training, rows are whole.
    """

    source: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
    datasets: Mapping[str, str] | None = None
    matlab: bool = False
    decode: bool = True

    def check(self) -> None:
        super().check()
        if not is_source(self.source):
            found = "an empty list" if isinstance(self.source, list) and not self.source else type(self.source).__name__
            raise ConfigError(
                f"{self}: source must be a path or a list of paths, not {found}. Paths from a generator need an order, "
                "such as sorted(paths). Arrays go in MemoryData, and rows made on the fly come from a transform."
            )
        if isinstance(self.source, list):
            self.settle("source", tuple(self.source))
        for argument, example in (("datasets", "/train/images"), ("sizes", "n_samples")):
            paths = {} if getattr(self, argument) is None else getattr(self, argument)
            valid = isinstance(paths, Mapping) and all(isinstance(path, str) and path for path in paths.values())
            self.require(argument, valid, f'a dict from top to path in the file, such as {{"data": "{example}"}}')
        self._require_tops("datasets")

    def _open(self, tops: Sequence[str], **options: Any) -> Dataset:
        return from_hdf5(self.source, tops, self.datasets, bool(self.matlab), bool(self.decode), **options)


@dataclass(frozen=True, kw_only=True)
class MemoryData(BatchedData):
    """Rows from `data`: one array for each top, as a list or a dict. The other arguments are as in `HDF5Data`.

    Nothing is copied: a memory map, an h5py dataset or a strided view is read as its rows are needed.
    The columns of a DataFrame are remembered, and matched by name in other data.
    Rows of different sizes come as a list of arrays. For padded rows, `sizes` has an array, or a key of `data`.
    """

    data: Any = field(repr=False)

    def check(self) -> None:
        super().check()
        refuse_generator(self.data)
        if is_source(self.data):
            raise ConfigError(f"{self}: data must be arrays. To read {brief(self.data)}, use HDF5Data(source=…).")
        keys = self._keys()
        if isinstance(self.data, Mapping):
            for key in keys:
                if key not in self.data:
                    raise ConfigError(f"{self}: data has no key {key!r}. {did_you_mean(key, map(str, self.data))}")
            arrays = tuple(self.data[key] for key in keys)
        else:
            arrays = tuple(self.data) if isinstance(self.data, list | tuple) else (self.data,)
        if len(arrays) == len(self.tops) < len(keys):
            raise ConfigError(f"{self}: sizes names {keys[-1]!r}, so data must be a dict with that key.")
        if len(arrays) != len(keys):
            raise ConfigError(
                f"{self} has the tops {list(self.tops)}, so data must be a list of {len(self.tops)}, one array for "
                f'each, not of {len(arrays)}. For rows without labels, give data=[x] and tops=["data"].'
            )
        for array in arrays:
            refuse_generator(array)
        self.settle("data", arrays)

    def _open(self, tops: Sequence[str], **options: Any) -> Dataset:
        return from_arrays(dict(zip(self._keys(), self.data, strict=True)), str(self), tops=tops, **options)

    def _keys(self) -> list[str]:
        """Those of the arrays: the tops, and then the names in `sizes`."""
        return list(dict.fromkeys([*self.tops, *(key for key in (self.sizes or {}).values() if isinstance(key, str))]))
