"""Notices that users' code has changed, by what it computes on fixed inputs. How it is written plays no part."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod

import numpy as np

from minidl.arguments import PathLike
from minidl.backends.reference import ReferenceProgram
from minidl.data import ragged
from minidl.errors import SnapshotError
from minidl.graph import Blob, Shape, Step, gradients, ops
from minidl.graph.hashing import key_of
from minidl.graph.padding import symbols
from minidl.graph.primitives import Feed
from minidl.graph.shapes import row_size, with_rows
from minidl.layers.base import Layer
from minidl.layers.data import DataLayer
from minidl.layers.initializers import Draws
from minidl.layers.scores import Metric
from minidl.snapshots.description import Json, describe, has_own_code, without_initializers
from minidl.snapshots.file import understood
from minidl.text import printable
from minidl.wiring import Graph

ROUNDING = 2e-5
PROBED_VALUES = 2**14  # of input, go through the reference backend at a time
_LARGE_ROW = 2**18  # values, from which a layer gets one row and one trial

# No one kind of input suits all layers: a logarithm, a threshold far from 0 and a one-hot code each need their own.
_TRIALS = ("normal", "positive", "wide", "whole")

Probes = dict[str, list[float]]


def has_code(layer: Layer) -> bool:
    return not isinstance(layer, DataLayer | Metric) and has_own_code(without_initializers(describe(layer, {})))


def of_layers(layers: Iterable[Layer], graph: Graph, backward: bool = False) -> Probes:
    """Numbers for each layer with users' code, taken by itself. They depend on neither the weights nor the data.

    Of the layers that a deep net repeats, only the first is probed.
    """
    found: Probes = {}
    kinds = []
    for layer in filter(has_code, layers):
        bottoms = {graph.blobs[name]: name for name in layer.bottoms}
        arguments = describe(layer, {})["arguments"] | dict.fromkeys(["name", "bottoms", "tops"])
        kind = type(layer), repr(arguments), [(blob.shape, blob.dtype) for blob in bottoms]
        if kind in kinds and "'opaque'" not in kind[1]:  # two functions may have one name
            continue
        kinds.append(kind)
        feeds = {blob: Blob(Feed(blob.shape, name, dtype=blob.dtype)) for blob, name in bottoms.items()}
        loss = [graph.losses[layer.name]] if layer.name in graph.losses else []
        results = [*(graph.blobs[top] for top in layer.tops), *loss]
        size = max(row_size(blob.shape) for blob in [*bottoms, *results])
        labels = layer.bottoms[1:][-1:] if loss else []
        found[f"layer {layer.name!r}"] = _sketches(_detached(results, feeds), size, labels, _TRIALS)
        if backward:
            terms = (ops.sum(y * Blob(Feed(y.shape, f"{layer.name}:{number}"))) for number, y in enumerate(results))
            learnt = [each.blob for each in graph.learnt if layer.name in each.layers]
            slopes = [g for g in gradients(sum(terms, ops.constant(0)), [*bottoms, *learnt]) if g is not None]
            # Not on whole numbers: at ties, equal formulas have unequal gradients.
            sketches = _sketches(_detached(slopes, feeds), size, labels, _TRIALS[:-1])
            found[f"the gradient of layer {layer.name!r}"] = sketches
    return found


def sketch(values: np.ndarray) -> list[float]:
    """The root mean square and four random projections, from which no row can be recovered."""
    values = np.clip(np.nan_to_num(values.astype(float).ravel()), -1e100, 1e100)
    values = values / np.sqrt(max(1, len(values)))
    projections = (np.sum(values * (2 * Draws(key).uniform(values.shape) - 1)) for key in range(4))
    return [float(np.sqrt(np.sum(values**2))), *map(float, projections)]


def real_values(values: np.ndarray, blob: Blob, feeds: Mapping[str, np.ndarray]) -> np.ndarray:
    """A blob's values for one batch; flat and without the padding, if it has any."""
    if not (blob.has_rows and ragged.free_axes(blob.shape)):
        return values
    return np.concatenate(ragged.cut(values, blob.shape[1:], feeds), axis=None)


def changed(there: Json, here: Probes) -> Iterator[str]:
    """The names whose sketches differ by more than rounding."""
    for name in sorted(there.keys() & here.keys()):
        old, new = (np.reshape(each[name], (-1, 5)) for each in (there, here))
        if old.shape != new.shape or (abs(old - new) > ROUNDING * new[:, :1]).any():
            yield name


def refuse_changed(path: PathLike, there: Json, here: Probes) -> None:
    with understood(path):
        names = list(changed(there, here))
    if names:
        raise SnapshotError(
            f"cannot load {path}: the code of {printable(', '.join(names[:10]))} computes something else than when the "
            "file was saved, so the net would predict otherwise. Go back to the earlier code; or, if the change is "
            "meant, give md.load check_code=False and save the net again."
        )


def _detached(results: Sequence[Blob], feeds: Mapping[Blob, Blob]) -> list[Blob]:
    """`results`, computed from `feeds` in place of the layers before."""
    new, pending = dict(feeds), list(results)
    while pending:
        blob = pending.pop()
        if blob in new:
            continue
        if missing := [each for each in blob.inputs if each not in new]:
            pending += [blob, *missing]
        else:
            new[blob] = Blob(blob.primitive, *(new[each] for each in blob.inputs))
    return [new[blob] for blob in results]


def _sketches(results: Sequence[Blob], size: int, labels: Sequence[str], trials: Sequence[str]) -> list[float]:
    """`size` is that of the layer's largest row. `labels` get whole numbers in the trial that is all positive."""
    step = Step({str(number): blob for number, blob in enumerate(results)})
    rows, trials = (1, trials[:1]) if size > _LARGE_ROW else (min(64, max(2, PROBED_VALUES // size)), trials)
    program, found = ReferenceProgram(step), []
    for trial in trials:
        for name, shape in step.variables().items():  # mostly positive along one axis, since that may be a variance
            kind = "normal" if len(shape) > 1 or trial == "wide" else "positive"
            program.write(name, _drawn(name, shape, kind) / np.sqrt(prod(shape[1:])))
        feeds = {
            name: _drawn(
                name, (1, *with_rows(shape, rows)), "whole" if name in labels and trial == "positive" else trial
            )
            for name, shape in step.feeds().items()
        }
        feeds |= {name: np.full((1, rows), longest) for name, longest in symbols(step.blobs())}  # so no padding
        with np.errstate(all="ignore"):
            for y in program.run(feeds, 1, rows).values():
                # Neither a few huge values nor the rounding noise around an exact 0 may decide the comparison.
                found += sketch(np.arcsinh(np.where(np.isfinite(y) & (abs(y) > 1e-9), y, 0)))
    return found


def _drawn(name: str, shape: Shape, kind: str) -> np.ndarray:
    draws = Draws(key_of(name, kind))
    if kind == "normal":
        return draws.normal(shape)
    u = draws.uniform(shape)
    if kind == "wide":  # of either sign, from 0.01 to 300
        return np.sign(u - 0.5) * 10 ** (9 * abs(u - 0.5) - 2)
    return u if kind == "positive" else np.floor(3 * u)
