"""Follows class labels from the data to the losses and metrics, so that the data layer can check and encode them.

Encoded labels are the indices of their classes, and -1 where ignored. A layer with `keeps_values` passes them on as
they are. One that picks among values or adds some, such as max pooling or padding, must know what they stand for. That
is known only once the losses are wired, so a net with such a layer is wired twice.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from minidl.data import IGNORED, Labels
from minidl.errors import ConfigError, ShapeError
from minidl.graph import Blob, Shape, ops
from minidl.layers.base import Layer
from minidl.layers.borders import Pad
from minidl.layers.data import DataLayer
from minidl.layers.pooling import GlobalPooling, Pooling, Upsample
from minidl.layers.scope import Scope
from minidl.layers.structure import Concat, Reduction, Slice

Classes = Sequence[Any] | Mapping[str, Sequence[Any]] | None


def merged(first: Labels, later: Labels, top: str) -> Labels:
    """What two layers together expect of one top of the data."""
    if (first.n_classes, first.soft) != (later.n_classes, later.soft):
        raise ShapeError(
            f"it reads {top!r} as labels of {later.n_classes} classes, and an earlier layer reads them "
            f"{'in another form' if first.n_classes == later.n_classes else f'as {first.n_classes} classes'}. "
            "Check its bottoms, and the number of scores."
        )
    if first.ignore is not None and later.ignore not in (None, first.ignore):
        raise ConfigError(f"it has ignore_label={later.ignore}, and an earlier layer has {first.ignore}.")
    return later if first.ignore is None else first


def as_stored(wanted: Labels, shape: Shape, is_direct: bool) -> Labels | None:
    """What a top of the data with this shape must hold, when layers may cut or reshape it on its way to a loss.

    None for one-hot or soft labels whose axis of classes cannot be told.
    """
    if not wanted.soft:
        return replace(wanted, positions=shape[1:])
    if is_direct:
        return wanted
    is_plain = shape[1:2] == (wanted.n_classes,) and wanted.n_classes not in shape[2:]
    return replace(wanted, positions=shape[2:]) if is_plain else None


def passed_on(layer: Layer, sources: Mapping[str, str]) -> list[tuple[str, str]]:
    """Each bottom whose values reach a top unchanged, with that top. `sources` has the data's top for each blob."""
    if not needs_encoding(layer):
        pairs = enumerate(zip(layer.bottoms, layer.tops, strict=False))
        return [pair for index, pair in pairs if layer.passes_on(index) and pair[0] in sources]
    tops = {sources.get(bottom) for bottom in layer.bottoms}
    return list(product(layer.bottoms, layer.tops)) if len(tops) == 1 and None not in tops else []


def needs_encoding(layer: Layer) -> bool:
    """Whether it passes labels on only through `forward_encoded`."""
    return not layer.keeps_values and (_takes_maximum(layer) or _copies(layer))


def layers_on_labels(
    layers: Sequence[Layer], read: Sequence[tuple[str, Labels]], classes: Classes
) -> dict[str, Labels]:
    """By name, the layers without `keeps_values` that carry the data's labels to the blobs `read` as labels.

    A top that seems to hold more than one kind of label is left as it is: its columns may be sliced apart.
    """
    sources = {top: top for layer in layers if isinstance(layer, DataLayer) for top in layer.tops}
    for layer in layers:
        sources |= {top: sources[bottom] for bottom, top in passed_on(layer, sources)}
    expected: dict[str, list[Labels]] = defaultdict(list)
    for blob, labels in read:
        expected[sources.get(blob, "")].append(labels)

    carrying, used = {blob for blob, _ in read}, {bottom for layer in layers for bottom in layer.bottoms}
    on_path: dict[str, list[Layer]] = defaultdict(list)
    for layer in reversed(layers):
        if bottoms := [bottom for bottom, top in passed_on(layer, sources) if top in carrying]:
            carrying.update(bottoms)
            on_path[sources[bottoms[0]]] += [layer] if needs_encoding(layer) else []

    found: dict[str, Labels] = {}
    for top, path in on_path.items():
        named = classes.get(top) if isinstance(classes, Mapping) else classes
        others = {each for layer in path for each in layer.tops} - carrying
        counts, ignored = {each.n_classes for each in expected[top]}, {each.ignore for each in expected[top]} - {None}
        alike = len(counts) == 1 and len(ignored) < 2 and not any(each.soft for each in expected[top])
        if path and alike and not (others if named is None else others & used):
            labels = Labels(min(counts), classes=named, ignore=min(ignored, default=None))
            found |= {layer.name: labels for layer in path}
    return found


def forward_encoded(layer: Layer, scope: Scope, bottoms: Sequence[Blob], labels: Labels) -> Any:
    """The layer's result on encoded labels: the encoding of its result on the stored ones."""
    if isinstance(layer, Pad) and layer.mode == "constant":
        (index,) = labels.indices(np.array([layer.value]))
        if index < IGNORED:
            raise ConfigError(f"it pads labels with {layer.value:g}, which is neither a class nor the ignore_label.")
        layer = replace(layer, value=float(index))
    stored = [-np.inf if labels.ignore is None else labels.ignore, *(labels.classes or range(labels.n_classes))]
    if isinstance(stored[-1], str):  # text has the order of its classes
        stored = list(range(len(stored)))
    order = np.array(sorted(range(len(stored)), key=stored.__getitem__))
    if not _takes_maximum(layer) or (np.diff(order) == 1).all():
        return layer.forward(scope, *bottoms)
    ranks = ops.constant(np.argsort(order))[bottoms[0] - IGNORED]
    return ops.stop_gradient(ops.constant(order + IGNORED)[layer.forward(scope, ranks)])


def _takes_maximum(layer: Layer) -> bool:
    match layer:
        case Pooling(mode="max") | GlobalPooling(mode="max") | Reduction(operation="max"):
            return True
    return False


def _copies(layer: Layer) -> bool:
    match layer:
        case Pooling(kernel=kernel):
            return np.max(kernel) == 1
        case Upsample(mode="nearest") | Pad() | Slice() | Concat():
            return True
    return False
