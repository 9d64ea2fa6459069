"""`load_weights`: which stored array each parameter gets, and what is said when some do not fit."""

import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from minidl.arguments import PathLike, listed
from minidl.errors import SnapshotError
from minidl.graph import Shape, Step
from minidl.net.classes import Classes, as_classes, classes_of
from minidl.net.core import NetCore
from minidl.snapshots import weights
from minidl.text import brief, printable


def load_weights(core: NetCore, source: PathLike | Mapping[str, Any], skip: str | Iterable[str]) -> None:
    parameters = core.parameters
    left_out = core.names.parameters(skip, "skip") | core.class_shares
    shapes = {name: shape for name, shape in parameters.shapes.items() if name not in left_out}
    values, readings, classes = weights.read(source, shapes)
    if prefix := _bare_model(values, parameters):
        values = {prefix + name: value for name, value in values.items()}
        shapes = {name: shape for name, shape in shapes.items() if name.startswith(prefix)}
    if found := misfits(shapes, values):
        where = "The given dict" if isinstance(source, Mapping) else source
        lines = [f"{where} does not fit this net, so nothing was loaded.", *found.values()]
        if unused := sorted({_part(name) for name in values.keys() - parameters.keys()}):
            lines.append(f"It has weights for {', '.join(map(brief, unused[:20]))}, which this net does not use.")
        parts = [*listed(skip), *(_part(name, parameters.known[name].layers[0]) for name in found)]
        raise SnapshotError("\n".join([*lines, f"To load the rest, give skip={list(dict.fromkeys(parts))}."]))
    _compare_classes(core, as_classes(classes), shapes, source)
    with core.reading_kept_on_error():
        if readings and next(iter(parameters), None) in shapes:  # the first parameters meet the columns
            core.read_as(readings)
        parameters.update({name: values[name] for name in shapes})


def _compare_classes(core: NetCore, stored: Classes, loaded: Collection[str], source: Any) -> None:
    """The last learnt parameter before some scores has an entry for each class, in the order that it was trained in."""
    graph = core.train.graph
    scored = {graph.label_sources.get(each.bottoms[-1]): each.bottoms[0] for each, _ in graph.scores.values()}
    for label, scores in (scored or {None: core.train.layers[-1].tops[0]}).items():
        theirs, ours = classes_of(label, stored), classes_of(label, core.classes)
        if not (theirs and ours) or theirs == ours or (scored and label not in graph.labels):
            continue
        used = Step({scores: graph.blobs[scores]}).variables()
        for last in [each for each in graph.learnt if each.name in used][-1:]:
            if last.name not in loaded:
                continue
            found = f"{source} has the classes {brief(theirs)}, and this net has {brief(ours)}"
            skip = f"skip={[_part(last.name, last.layers[0])]}"
            places = {name: place for place, name in enumerate(theirs)}
            if any(places.get(name, place) != place for place, name in enumerate(ours)):
                raise SnapshotError(
                    f"{found}, so they would be mixed up. Nothing was loaded. Give this net the same classes=, or "
                    f"leave the scores to be learnt anew with {skip}."
                )
            warnings.warn(f"{found}. They are matched by place; to learn them anew, give {skip}.", stacklevel=6)


def misfits(shapes: Mapping[str, Shape], values: Mapping[str, Any]) -> dict[str, str]:
    """A line for each parameter that `values` lacks or has in another shape."""
    found = {name: f"shape {_shape(values[name])}" if name in values else "missing" for name in shapes}
    return {
        name: f"  {printable(name)}   {found[name]} there, {shape} here"
        for name, shape in shapes.items()
        if found[name] != f"shape {shape}"
    }


def _shape(value: Any) -> Shape:
    return tuple(value.shape if hasattr(value, "shape") else np.array(value, object).shape)


def _bare_model(values: Mapping[str, Any], parameters: Collection[str]) -> str | None:
    """Such as `"model/"`, if the names are PyTorch's own and one layer alone has them."""
    if any("/" in name for name in values):
        return None
    split = (name.rpartition("/") for name in parameters)
    owners = {owner for owner, _, local in split if local in values}
    return f"{owners.pop()}/" if len(owners) == 1 else None


def _part(name: str, layer: str | None = None) -> str:
    """What `skip` would call a parameter: by its part of an imported model, or else by its layer."""
    owner, _, local = name.rpartition("/")
    return name.rpartition(".")[0] if "." in local else layer or owner or name
