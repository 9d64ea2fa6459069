"""A Caffe net, with its weights, as a `Net`."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from minidl.arguments import PathLike, as_path, checked, listed
from minidl.backends import Backend, choose
from minidl.errors import ConfigError, WiringError, did_you_mean
from minidl.graph import Shape
from minidl.interop.caffe import weights as stored_weights
from minidl.interop.caffe.builder import Builder, SharedParameters
from minidl.interop.caffe.data import DataOptions, is_readable, sources, tops_and_batch_size
from minidl.interop.caffe.definition import Definition, definition, parse, stages_of
from minidl.interop.caffe.translate import translate
from minidl.layers import Layer
from minidl.layers.data import BatchedData
from minidl.net import Net, core_of
from minidl.snapshots.description import describe
from minidl.text import brief


@checked
def from_caffe(
    prototxt: PathLike,
    weights: PathLike | None = None,
    data: Sequence[Layer] | None = None,
    stages: Iterable[str] = (),
    backend: Backend | str | None = None,
    *,
    level: int | None = None,
    skip: Iterable[str] = (),
    shapes: Mapping[str, Shape] | None = None,
    seed: int = 0,
    classes: Any = None,
) -> Net:
    """The net in `prototxt`, with Caffe's names and meaning, and the `weights` of a `.caffemodel` or `.caffemodel.h5`.

    `data` is a list of data layers that replace the file's own. They give raw rows, since the file's `transform_param`
    stays, as layers. `stages` and `level` choose among the file's layers. The layers in `skip` start from their
    fillers; any other that the weights do not fit is an error. `shapes` gives an input, by name, another row shape.
    """
    path = as_path(prototxt, "prototxt")
    net, stages = parse(path, "Net"), listed(stages)
    for stage in stages:
        if stage not in stages_of(net):
            raise ConfigError(
                f"No layer in {path} names the stage {brief(stage)}. {did_you_mean(stage, stages_of(net))}"
            )
    train, test = (definition(net, path, phase, stages, level) for phase in ("train", "test"))
    if not sources(train) and not sources(test) and stages_of(net):
        raise WiringError(f"{path} has no data with stages={stages}. Its stages are {sorted(stages_of(net))}.")
    files = [] if weights is None else [weights]
    return build(train, test, files, data, backend, skip, shapes, seed, classes)


def own_data(prototxt: PathLike, phase: str = "test") -> tuple[list[str], int]:
    """The tops and the batch size of the file's own data, for data layers that are to replace it."""
    path = as_path(prototxt, "prototxt")
    net, order = parse(path, "Net"), (phase, "train" if phase == "test" else "test")
    return tops_and_batch_size(*(definition(net, path, each, (), None) for each in order))


def build(
    train: Definition,
    test: Definition,
    weights: Sequence[PathLike],
    data: Sequence[Layer] | None,
    backend: Backend | str | None,
    skip: Iterable[str],
    shapes: Mapping[str, Shape] | None,
    seed: int,
    classes: Any,
) -> Net:
    """Of several files of `weights`, later ones win."""
    given, backend = _checked_data(data), choose(backend)
    if given is not None and shapes:
        raise ConfigError("Give shapes= or data=, not both: data layers have shapes of their own.")
    if given is None and not is_readable(train) and sources(test) and is_readable(test):
        train = test  # a file that holds the net for deployment too
    trains = any(isinstance(layer, BatchedData) and layer.phase != "test" for layer in given or ())
    options = DataOptions(given, shapes, may_measure=trains and not weights)
    shared = SharedParameters(train)
    phases = Builder(train, "train", shared), Builder(test, "test", shared)
    for builder, other in zip(phases, (test, train), strict=True):
        own = sources(builder.definition)
        builder.implied = not own
        options.add_data(builder, own or sources(other))
        for position, source in builder.definition.layers.items():
            if position not in own:
                with builder.at(position, source):
                    translate(builder)
    net = Net([*(given or ()), *_merged(*phases)], backend, seed, classes)

    skip = sorted(core_of(net).named_layers(skip, "skip"))
    paths = [as_path(each, "weights") for each in weights]
    found = _inline_weights(train) | _inline_weights(test)
    for path in paths:
        found |= stored_weights.read_weights(path)
    if found:
        stored = [each for builder in phases for each in builder.stored]
        stored_weights.load(net, stored, found, skip, ", ".join(map(str, paths or [train.path])))
    return net


def _checked_data(data: Any) -> list[Layer] | None:
    layers = [data] if isinstance(data, Layer) else data
    if data is not None and not (isinstance(layers, list | tuple) and all(isinstance(x, Layer) for x in layers)):
        raise ConfigError(
            'data must be a list of data layers, such as [md.HDF5Data(source="train.h5", batch_size=64)].'
        )
    return list(layers) if layers else None


def _inline_weights(phase: Definition) -> stored_weights.Weights:
    try:
        return stored_weights.blobs_of(phase.layers.values())
    except ValueError as error:
        raise ConfigError(f"{phase.path}: {error}.") from None


def _merged(train: Builder, test: Builder) -> list[Layer]:
    """In the file's order. A layer that is the same in both phases is listed once."""
    merged: dict[str, tuple[int, Layer]] = {}
    for builder in (train, test):
        for position, layer in builder.finished():
            key = json.dumps(describe(layer, {}) if not isinstance(layer, BatchedData) else [position, repr(layer)])
            phase: Any = None if key in merged else builder.phase
            merged[key] = position, replace(layer, phase=phase)
    return [layer for _, layer in sorted(merged.values(), key=lambda pair: pair[0])]
