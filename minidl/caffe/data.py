"""Where a Caffe net's rows come from, and the `transform_param` that prepares them."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minidl.caffe.builder import Builder
from minidl.caffe.definition import Definition, located
from minidl.caffe.layers import MeanImage
from minidl.caffe.schema import Message, new
from minidl.caffe.weights import read_mean
from minidl.data import Dataset
from minidl.errors import ConfigError, DataError, ShapeError, WiringError, did_you_mean
from minidl.graph import ROWS, Shape
from minidl.graph.primitives import describe
from minidl.layers import Channels, Crop, HDF5Data, Input, Layer, Rescale, Reshape
from minidl.layers.scores import same_rows
from minidl.net.phases import Phase
from minidl.wiring import arrange

_READABLE = ("Input", "MemoryData", "HDF5Data")
_OF_IMAGES = ("Data", "ImageData", "WindowData")  # these always give (rows, channels, height, width)


def sources(definition: Definition) -> dict[int, Message]:
    def is_data(layer: Message) -> bool:
        return layer.type in (*_READABLE, *_OF_IMAGES, "DummyData") or (layer.type == "Python" and not layer.bottom)

    return {position: layer for position, layer in definition.layers.items() if is_data(layer)}


def is_readable(definition: Definition) -> bool:
    return all(source.type in _READABLE for source in sources(definition).values())


@dataclass
class Entrance:
    """What the caller has said about the data: `given` replaces the file's layers, and `shapes` its input shapes."""

    given: Sequence[Layer] | None
    shapes: Mapping[str, Shape]
    may_measure: bool  # there are no trained weights, which would depend on the very mean that they were trained with
    _opened: dict[int, Dataset] = field(default_factory=dict)

    def enter(self, b: Builder, found: Mapping[int, Message], borrowed: bool) -> None:
        """Add the data layers `found` to a phase. If they are `borrowed` from the other, only their tops are."""
        if self.given is not None:
            phase: Any = b.phase
            blobs = Phase(phase, arrange(self.given, phase), self._opened, 0).graph.blobs
            for name, blob in blobs.items():
                b.feed(name, blob.shape)
        for name in self.shapes:
            if name not in (tops := [top for each in found.values() for top in each.top if _declared(each)]):
                raise ConfigError(f"shapes names {name!r}, which is no Input of the net. {did_you_mean(name, tops)}")
        for position, source in found.items():
            with b.at(position, source, named=False):
                b.takes([0], None)
                declared = _declared(source)
                b.batch_size = declared[0][0] if declared else max(_options(source).batch_size, 1)
                if self.given is None:
                    self._add_own(b, declared, borrowed)
                elif missing := [top for top in source.top if top not in b.inputs and b.is_read(top)]:
                    raise WiringError(
                        f"it makes {missing[0]!r}, and data= does not. Give your data layers tops={list(source.top)}; "
                        "in HDF5Data, datasets={top: path} says where each is in the file."
                    )
                for index, top in enumerate(source.top):
                    if top in b.inputs:
                        steps = self._layout(b, b.shapes[top], declared[index][1:] if declared else None, index)
                        self._prepare(b, top, steps, transform=not index and source.type != "Input", own=not borrowed)

    def _add_own(self, b: Builder, declared: list[Shape], borrowed: bool) -> None:
        source, tops = b.source, list(b.source.top)
        if source.type == "HDF5Data":
            options = source.hdf5_data_param
            layer = HDF5Data(
                name=source.name or "data",
                tops=tops,
                source=located(options.source, b.definition.path),
                batch_size=options.batch_size,
                shuffle=options.shuffle,
            )
            try:
                layers, shapes = [layer], layer.dataset().shapes
            except DataError as error:
                raise DataError(f"{error} To read other rows, give {_example(source)}.") from None
        elif declared:
            shapes = {top: self.shapes.get(top, shape[1:]) for top, shape in zip(tops, declared, strict=True)}
            names = [b.helper(top) if index or not source.name else source.name for index, top in enumerate(tops)]
            layers = [Input(name=name, tops=[top], shape=shapes[top]) for name, top in zip(names, tops, strict=True)]  # type: ignore[misc]
            shapes = {layer.tops[0]: layer.shape for layer in layers}  # type: ignore[attr-defined]
        else:
            kind = "LMDB or LevelDB" if source.type == "Data" else "this kind of data"
            raise ConfigError(f"minidl does not read {kind}. Give the raw rows instead: {_example(source)}.")
        if not borrowed:
            b.layers += [(b.position, layer) for layer in layers]
        for top in tops:
            b.feed(top, (ROWS, *shapes[top]))

    def _layout(self, b: Builder, shape: Shape, declared: Shape | None, index: int) -> list[tuple[str, Any, Any]]:
        """Caffe's channels are axis 1. Rows that the caller gives may lack it, and minidl's checks apply to them."""
        if self.given is not None and declared and len(shape) <= len(declared) and same_rows(shape[1:], declared):
            return [("shape", Reshape, {"shape": declared})]
        images = not index and (b.source.type in _OF_IMAGES or (declared and len(declared) == 3 and declared[0] == 1))
        if len(shape) == 3 and images:
            return [("channels", Channels, {"axis": None})]
        trusted = self.given is None or shape[1:] == declared
        doubtful = len(shape) > 2 and (shape[1] > 4 or 1 in shape[2:])
        return [("channels", Channels, {"axis": 1})] if trusted and doubtful else []

    def _prepare(self, b: Builder, top: str, layout: list[tuple[str, Any, Any]], transform: bool, own: bool) -> None:
        """In Caffe's order: subtract the mean, scale, crop and mirror."""

        def add(step: str, kind: type[Layer], arguments: dict[str, Any]) -> None:
            b.add(kind, name=b.helper(f"{top}:{step}"), bottoms=[b.read(top)], tops=[b.written(top)], **arguments)

        for step in layout:
            add(*step)
        if not transform:
            return
        options, shape = _transform(b.source), b.shapes[b.read(top)]
        mean = self._mean(b, options, shape)
        if mean is None:
            add("mean", MeanImage, {})
            mean = np.zeros(())
        if options.scale != 1 or mean.any():
            add("scale", Rescale, {"scale": options.scale, "shift": 0 - mean * options.scale})
        mirror = options.mirror and b.phase == "train"
        if options.crop_size or mirror:
            add("crop", Crop, {"size": (options.crop_size,) * 2 if options.crop_size else shape[-2:], "mirror": mirror})
        if options.mirror and b.phase == "test" and own:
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
        if not same_rows(mean.shape, shape[1:]):
            raise ShapeError(f"the mean_file {path} has the shape {mean.shape}, and the rows are {describe(shape)}.")
        return mean.reshape(shape[1:])


def _declared(source: Message) -> list[Shape]:
    """The whole shape of each top, if the file gives it."""
    if source.type == "MemoryData":
        memory = source.memory_data_param
        shapes = [(memory.batch_size, memory.channels, memory.height, memory.width), (memory.batch_size,)]
        shapes = shapes[: len(source.top)]
    elif source.type == "Input":
        shapes = [tuple(shape.dim) for shape in source.input_param.shape]
        shapes *= len(source.top) if len(shapes) == 1 else 1
    else:
        return []
    if len(shapes) != len(source.top) or not all(shapes):
        raise ConfigError(f"the layer {source.name!r} needs one `shape`, or one for each of its tops.")
    return shapes


def _options(source: Message) -> Message:
    by_type = {"HDF5Data": source.hdf5_data_param, "ImageData": source.image_data_param}
    return by_type.get(source.type, source.data_param)


def _transform(source: Message) -> Message:
    """Old files keep these fields in the data layer's own options."""
    options = new("transform_param")
    options.CopyFrom(source.transform_param)
    for described, value in _options(source).ListFields():
        if described.name in ("scale", "mean_file", "crop_size", "mirror"):
            setattr(options, described.name, value)
    return options


def _example(source: Message) -> str:
    arguments = f"batch_size={_options(source).batch_size or 64}, tops={list(source.top)}"
    return (
        f'data=[md.HDF5Data(name="train", source="train.h5", {arguments}), '
        f'md.HDF5Data(name="test", source="test.h5", {arguments}, phase="test")]'
    )
