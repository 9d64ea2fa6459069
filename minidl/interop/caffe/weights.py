"""Arrays from `.caffemodel`, `.caffemodel.h5` and `.binaryproto` files, and their way into a net."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import dropwhile
from pathlib import Path

import h5py
import numpy as np

from minidl.data.storage.kinds import kind_of
from minidl.errors import DataError, SnapshotError
from minidl.graph import Shape
from minidl.interop.caffe.builder import Stored
from minidl.interop.caffe.schema import Message, new, protobuf
from minidl.net import Net
from minidl.text import printable

Weights = dict[tuple[str, int], dict[int, np.ndarray]]
"""Each layer's blobs by index, under its name and how many layers with blobs had that name before it."""


def read_weights(path: Path) -> Weights:
    try:
        if h5py.is_hdf5(path):
            weights = _from_hdf5(path)
        else:
            stored = _decoded(path, "Weights")
            weights = blobs_of([*stored.layer, *stored.layers])
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise SnapshotError(f"cannot read the weights {path}: {_reason(error)}.") from error
    if not weights:
        raise SnapshotError(
            f"{path}: {_other_kind(path) or 'it is empty or of another kind'}, and holds no Caffe weights. Give a "
            ".caffemodel or .caffemodel.h5, not a .solverstate; for one of minidl's own files, call net.load_weights."
        )
    return weights


def read_mean(path: Path) -> np.ndarray:
    try:
        return _array(_decoded(path, "Blob"))
    except (OSError, ValueError) as error:
        raise DataError(
            f"cannot read the mean_file {path}: {_reason(error)}. It is sought in the working folder, and in the "
            "prototxt's folder and those above it."
        ) from error


def blobs_of(layers: Iterable[Message]) -> Weights:
    weights: Weights = {}
    repeats: Counter[str] = Counter()
    for layer in layers:
        if layer.blobs:
            weights[layer.name, repeats[layer.name]] = dict(enumerate(map(_array, layer.blobs)))
            repeats[layer.name] += 1
    return weights


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _decoded(path: Path, kind: str) -> Message:
    try:
        return new(kind).FromString(path.read_bytes())
    except protobuf("message").DecodeError:
        raise ValueError(_other_kind(path) or "it is cut short, damaged, or not one of Caffe's binary files") from None


def _other_kind(path: Path) -> str | None:
    kind = kind_of(path)
    return f"it is {kind}" if kind and "Caffe" not in kind else None


def _array(blob: Message) -> np.ndarray:
    old = [blob.num, blob.channels, blob.height, blob.width]
    shape, values = tuple(old if any(old) else blob.shape.dim), np.array(blob.double_data or blob.data, np.float32)
    if min(shape, default=0) < 0 or np.prod(shape, dtype=object) != values.size:
        raise ValueError(f"a blob of the shape {shape} has {values.size:,} values")
    return values.reshape(shape)


def _from_hdf5(path: Path) -> Weights:
    weights: Weights = {}

    def read(name: str, node: h5py.HLObject) -> None:
        layer, _, index = name.removeprefix("data/").rpartition("/")
        if isinstance(node, h5py.Dataset) and name.startswith("data/") and layer and index.isdecimal():
            if node.is_virtual or node.external or (node.size and not node.id.get_storage_size()):
                raise ValueError(f"the values of {name!r} are not in the file")
            weights.setdefault((layer, 0), {})[int(index)] = np.asarray(node[()], np.float32)

    with h5py.File(path, "r", locking=False) as file:
        file.visititems(read)  # which follows no links to other files
    return weights


def load(net: Net, stored: Sequence[tuple[str, Stored]], weights: Weights, skip: Collection[str], path: str) -> None:
    """Set every parameter, except those of the layers in `skip`; or else change nothing, and list what misfits."""
    values: dict[str, np.ndarray] = {}
    misfits: dict[str, str] = {}
    known, counts = net.parameters.known, {where[:2]: where.slot + 1 for _, where in stored}
    wanted = [(name, where) for name, where in stored if set(skip).isdisjoint(known[name].layers)]
    for name, where in wanted:
        blobs, shape = weights.get(where[:2], {}), known[name].shape[:: -1 if where.transposed else 1]
        if max(blobs, default=0) >= counts[where[:2]]:
            misfits[name] = f"its layer has {max(blobs) + 1} blobs there, {counts[where[:2]]} here"
        elif where.slot in blobs and _stripped(blobs[where.slot].shape) != _stripped(shape):
            misfits[name] = f"shape {blobs[where.slot].shape} there, {shape} here"
        elif where.slot in blobs:
            value = blobs[where.slot].reshape(shape) * _factor(blobs, where)
            values.setdefault(name, value.T if where.transposed else value)
            if not np.isfinite(value).all():
                misfits[name] = "holds NaN or infinity"
    for name, _ in wanted:  # a file may hold a shared parameter under any one of its layers
        if name not in values:
            misfits.setdefault(name, "missing")
    if misfits:
        layers = list(dict.fromkeys([*skip, *(known[name].layers[0] for name in misfits)]))
        unused = [repr(name) for name, repeat in weights if (name, repeat) not in counts]
        lines = [f"{path} does not fit this net.", *(f"  {printable(name)}   {why}" for name, why in misfits.items())]
        lines += [f"It has weights for {', '.join(unused)}, which this net does not use."] * bool(unused)
        raise SnapshotError("\n".join([*lines, f"To start those layers from their fillers, give skip={layers}."]))
    net.parameters.update(values)


def _stripped(shape: Shape) -> Shape:
    """Old files give every blob four axes."""
    return tuple(dropwhile(lambda size: size == 1, shape))


def _factor(blobs: Mapping[int, np.ndarray], where: Stored) -> float:
    """BatchNorm stores sums, and their total weight."""
    if where.divided_by is None or where.divided_by not in blobs:
        return 1.0
    total = float(blobs[where.divided_by].sum())
    return 1 / total if total else 0.0
