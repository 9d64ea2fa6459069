"""Where a Caffe net's rows come from, and the `transform_param` that prepares them."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from minidl.errors import ConfigError, DataError, ShapeError, WiringError
from minidl.graph import ROWS, Shape
from minidl.graph.shapes import describe
from minidl.graph.sizes import Size, capacity
from minidl.interop.caffe.builder import Builder
from minidl.interop.caffe.definition import Definition, located
from minidl.interop.caffe.layers import MeanImage
from minidl.interop.caffe.schema import Message, new
from minidl.interop.caffe.weights import read_mean
from minidl.layers import Channels, Crop, HDF5Data, Input, Layer, Rescale, Reshape
from minidl.layers.scores import same_rows
from minidl.net.phases import Phase, checked_shapes
from minidl.wiring import arrange

_READABLE = ("Input", "MemoryData", "HDF5Data")
_OF_IMAGES = ("Data", "ImageData", "WindowData")  # these always give (rows, channels, height, width)


def sources(definition: Definition) -> dict[int, Message]:
    def is_data(layer: Message) -> bool:
        return layer.type in (*_READABLE, *_OF_IMAGES, "DummyData") or (layer.type == "Python" and not layer.bottom)

    return {position: layer for position, layer in definition.layers.items() if is_data(layer)}


def is_readable(definition: Definition) -> bool:
    return all(source.type in _READABLE for source in sources(definition).values())


def tops_and_batch_size(phase: Definition, other: Definition) -> tuple[list[str], int]:
    """Of the data layers of `phase`, or else of the `other`."""
    found = list((sources(phase) or sources(other)).values())
    return [top for source in found for top in source.top] or ["data", "label"], _batch_size(found[0]) if found else 64


@dataclass
class DataOptions:
    """What the caller has said about the data: `given` replaces the file's layers, and `shapes` its input shapes."""

    given: Sequence[Layer] | None
    shapes: Mapping[str, Shape] | None
    may_measure: bool  # there are no trained weights, which would depend on the very mean that they were trained with
    _phase: Phase | None = None  # the last one made of `given`, whose open files the next one can use

    def add_data(self, b: Builder, found: Mapping[int, Message]) -> None:
        """Add the data layers `found` to a phase; if they are the other phase's, only their tops and transforms."""
        tops = Counter(top for source in found.values() for top in source.top)
        if repeated := [top for top, count in tops.items() if count > 1]:
            raise WiringError(
                f"{b.definition.path}: several data layers make {repeated[0]!r} in the {b.phase} phase. "
                "Choose one with stages=, or with `include { phase: … }`."
            )
        if self.given is not None:
            phase: Any = b.phase
            self._phase = Phase(phase, arrange(self.given, phase), 0, None, self._phase)
            for name, blob in self._phase.graph.blobs.items():
                b.feed(name, blob.shape)
        for position, source in found.items():
            with b.at(position, source, named=False):
                b.takes([0], None)
                declared, b.batch_size = _declared(source), _batch_size(source)
                if self.given is None:
                    _add_own(b, declared | checked_shapes(self.shapes, tops if declared else ()))
                elif missing := [top for top in source.top if top not in b.inputs and b.is_read(top)]:
                    raise WiringError(
                        f"it makes {missing[0]!r}, and data= does not. Give your data layers tops={list(source.top)}; "
                        "in HDF5Data, datasets={top: path} says where each is in the file."
                    )
                for top in source.top if self.given is None or declared else source.top[:1]:
                    if top in b.inputs:
                        self._lay_out(b, top, declared.get(top))
                if source.type != "Input" and source.top[0] in b.inputs:
                    self._transform(b, source.top[0])

    def _lay_out(self, b: Builder, top: str, declared: Shape | None) -> None:
        """Caffe's channels are axis 1. Rows that the caller gives may lack it, and minidl's checks apply to them."""
        row = b.shapes[top][1:]
        if self.given is None or row == declared:
            if len(row) > 1 and (capacity(row[0]) > 4 or 1 in row[1:]):  # those checks might take these for a mistake
                _add_step(b, top, "channels", Channels, axis=1)
        elif declared and (same_rows(row, declared) or row == (prod(declared),)):
            _add_step(b, top, "shape", Reshape, shape=declared)
        elif len(row) == 2 and (b.source.type in _OF_IMAGES or (declared and declared[:-2] == (1,))):
            _add_step(b, top, "channels", Channels, axis=None)

    def _transform(self, b: Builder, top: str) -> None:
        """In Caffe's order: subtract the mean, scale, crop and mirror."""
        options, shape = _transform_of(b.source), b.shapes[b.read(top)]
        mean = self._mean(b, options, shape)
        if mean is None:
            _add_step(b, top, "mean", MeanImage)
            mean = np.zeros(())
        if options.scale != 1 or mean.any():
            _add_step(b, top, "scale", Rescale, scale=options.scale, shift=-mean * options.scale if mean.any() else 0)
        mirror = options.mirror and b.phase == "train"
        if mirror and not options.crop_size and isinstance(shape[-1], Size):
            _add_step(b, top, "crop", Crop, like=b.read(top), offset=(0,), mirror=True)
        elif options.crop_size or mirror:
            size = (options.crop_size,) * 2 if options.crop_size else shape[-1:]
            _add_step(b, top, "crop", Crop, size=size, mirror=mirror)
        if options.mirror and b.phase == "test" and not b.implied:
            warnings.warn(
                f"{b.definition.path}: `mirror: true` in {b.source.name!r} flips rows at random in training only. "
                "Caffe flips test rows too.",
                stacklevel=2,
            )

    def _mean(self, b: Builder, options: Message, shape: Shape) -> np.ndarray | None:
        """None if it is to be measured."""
        if options.mean_value and options.mean_file:
            raise ConfigError("it has both `mean_file` and `mean_value`. Keep one of them.")
        if not options.mean_file:
            if len(options.mean_value) not in (0, 1, *shape[1:2]):
                raise ShapeError(f"it has {len(options.mean_value)} `mean_value` entries for {describe(shape)}.")
            return np.reshape(list(options.mean_value) or 0.0, [-1] + [1] * (len(shape) - 2))
        path = located(options.mean_file, b.definition.path)
        if not path.exists() and self.may_measure:
            if b.phase == "train":
                message = f"The mean_file {options.mean_file!r} is missing, so the training rows' mean is measured."
                warnings.warn(message, stacklevel=2)
            return None
        mean = read_mean(path)
        if b.source.type == "WindowData" and mean.ndim > 1 and np.greater(mean.shape[-2:], shape[-2:]).all():
            corner = (mean.shape[-1] - shape[-1]) // 2  # a window has the crop's size, and gets the mean's centre
            mean = mean[..., corner : corner + shape[-2], corner : corner + shape[-1]]
        if not same_rows(mean.shape, shape[1:]):
            raise ShapeError(f"the mean_file {path} has the shape {mean.shape}, and the rows are {describe(shape)}.")
        return mean.reshape(shape[1:])


def _add_step(b: Builder, top: str, step: str, kind: type[Layer], **arguments: Any) -> None:
    b.add(kind, name=b.helper(f"{top}:{step}"), bottoms=[b.read(top)], tops=[b.written(top)], **arguments)


def _add_own(b: Builder, shapes: Mapping[str, Shape]) -> None:
    """The file's data layer as it is. `shapes` has the rows of those that declare them."""
    source, tops = b.source, list(b.source.top)
    layers: list[Layer] = []
    if source.type == "HDF5Data":
        options = source.hdf5_data_param
        path, name = located(options.source, b.definition.path), source.name or "data"
        layers.append(
            data := HDF5Data(name=name, tops=tops, source=path, batch_size=options.batch_size, shuffle=options.shuffle)
        )
        try:
            shapes = data.dataset().shapes
        except DataError as error:
            raise DataError(f"{error} To read other rows, give {_example(source)}.") from None
    elif source.type in _READABLE:
        for top in tops:
            name = b.helper(top) if layers or not source.name else source.name
            layers.append(Input(name=name, tops=[top], shape=shapes[top]))
    else:
        kind = "LMDB or LevelDB" if source.type == "Data" else "this kind of data"
        raise ConfigError(f"minidl does not read {kind}. Give the raw rows instead: {_example(source)}.")
    if not b.implied:
        b.layers += [(b.position, layer) for layer in layers]
    for top in tops:
        b.feed(top, (ROWS, *shapes[top]))


def _declared(source: Message) -> dict[str, Shape]:
    """The shape of a row of each top, if the file gives it."""
    memory = source.memory_data_param
    if source.type == "MemoryData":
        shapes = [(memory.batch_size, memory.channels, memory.height, memory.width), (1,)][: len(source.top)]
    elif source.type == "Input":
        shapes = [tuple(shape.dim) for shape in source.input_param.shape]
        shapes *= len(source.top) if len(shapes) == 1 else 1
    else:
        return {}
    if len(shapes) != len(source.top) or not all(shapes):
        raise ConfigError("it needs one `shape`, or one for each of its tops.")
    return {top: shape[1:] for top, shape in zip(source.top, shapes, strict=True)}


def _batch_size(source: Message) -> int:
    given = [size for shape in source.input_param.shape for size in shape.dim]
    return next(filter(None, [*given[:1], source.memory_data_param.batch_size, _options(source).batch_size]), 64)


def _options(source: Message) -> Message:
    by_type = {"HDF5Data": "hdf5_data_param", "ImageData": "image_data_param", "WindowData": "window_data_param"}
    return getattr(source, by_type.get(source.type, "data_param"))


def _transform_of(source: Message) -> Message:
    """Old files keep these fields in the data layer's own options."""
    options = new("transform_param")
    options.CopyFrom(source.transform_param)
    for described, value in _options(source).ListFields():
        if described.name in ("scale", "mean_file", "crop_size", "mirror"):
            setattr(options, described.name, value)
    return options


def _example(source: Message) -> str:
    arguments = f"batch_size={_batch_size(source)}, tops={list(source.top)}"
    return (
        f'data=[md.HDF5Data(name="train", source="train.h5", {arguments}), '
        f'md.HDF5Data(name="test", source="test.h5", {arguments}, phase="test")]'
    )
