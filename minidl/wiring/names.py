"""The layers of one phase, with blocks opened and bottoms filled in, in an order in which they can run."""

import inspect
from collections.abc import Iterable, Mapping, Sequence

from minidl.errors import WiringError, did_you_mean
from minidl.layers.base import Layer, Phase
from minidl.layers.block import Block, BlockEnd, changed, named, with_blobs
from minidl.layers.data import DataLayer
from minidl.layers.scores import Loss, Metric, Score
from minidl.text import brief


def arrange(layers: Sequence[Layer], phase: Phase) -> list[Layer]:
    """A phase without data of its own borrows the other's data layer, for its names and shapes."""
    layers = named(layers)
    has_data = any(isinstance(layer, DataLayer) and layer.phase in (phase, None) for layer in layers)
    chosen = [
        layer for layer in layers if layer.phase in (phase, None) or (isinstance(layer, DataLayer) and not has_data)
    ]
    if not any(isinstance(layer, DataLayer) for layer in chosen):
        raise WiringError("The net has no data. Start it with md.HDF5Data, md.MemoryData or md.Input.")
    chosen = _opened(chosen, phase)
    _refuse_duplicates(chosen, phase)
    makers = {top: layer for layer in chosen for top in layer.tops}
    for layer in chosen:
        for blob in _reads(layer):
            if blob not in makers:
                raise WiringError(f"{layer} reads the blob {brief(blob)}, {_why_missing(blob, layers, makers, phase)}")
            if isinstance(makers[blob], Metric):
                raise WiringError(f"{layer} reads {brief(blob)}, but {makers[blob]} is a metric and gives no blob.")
    chosen = [changed(each, is_idle=phase == "train") if isinstance(each, Metric) else each for each in chosen]
    # Metrics come last, so that they can read what a loss predicts.
    return _sorted(sorted(chosen, key=lambda layer: isinstance(layer, Metric)), makers)


def needed_for(blobs: Iterable[str], arranged: Sequence[Layer], predicting: bool = False) -> list[Layer]:
    """The layers that these blobs come from. In `predicting`, a loss does not read its target."""
    wanted, needed = set(blobs), []
    for layer in reversed(arranged):
        if not wanted.isdisjoint(layer.tops):
            needed.append(layer)
            wanted.update(
                layer.bottoms[:-1] or layer.bottoms if predicting and isinstance(layer, Score) else _reads(layer)
            )
    return needed[::-1]


def _reads(layer: Layer) -> tuple[str, ...]:
    return (*layer.bottoms, *layer.consults)


def _refuse_duplicates(layers: list[Layer], phase: Phase) -> None:
    names: set[str] = set()
    makers: dict[str, Layer] = {}
    for layer in layers:
        if layer.name in names:
            fix = ', or give the test data phase="test"' if isinstance(layer, DataLayer) else ""
            raise WiringError(f"Two layers of the {phase} phase are named {layer.name!r}. Rename one{fix}.")
        names.add(layer.name)
        for top in layer.tops:
            if top in makers:
                fix = "Give each its own top; no layer works in place."
                if isinstance(layer, DataLayer) and isinstance(makers[top], DataLayer):
                    fix = 'If one is the test data, give it phase="test".'
                raise WiringError(f"{makers[top]} and {layer} both make the blob {top!r} in the {phase} phase. {fix}")
            makers[top] = layer


def _opened(layers: list[Layer], phase: Phase, start: Layer | None = None) -> list[Layer]:
    """With each block replaced by its parts. `start` stands before the first layer."""
    _refuse_duplicates(layers, phase)
    opened = []
    for before, layer in zip([start, *layers], layers, strict=False):
        layer = layer if isinstance(layer, DataLayer) else _with_bottoms(layer, before)
        opened += _parts(layer, phase) if isinstance(layer, Block) else [layer]
    return opened


def _parts(block: Block, phase: Phase) -> list[Layer]:
    """Under the names that they have outside the block, and then a `BlockEnd`."""
    outside = dict(zip(block.inputs, block.bottoms, strict=True))
    given = named(Block(name=block.name, layers=block.parts()).layers)
    try:
        start = Layer(name=block.inputs[0]) if block.inputs else None
        parts = _opened([each for each in given if each.phase in (phase, None)], phase, start)
        makers = {top: part for part in parts for top in part.tops}
        for part in parts:
            if hidden := outside.keys() & part.tops:
                raise WiringError(f"{part} makes the blob {min(hidden)!r}, which is one of the `inputs`. Rename it.")
            for blob in (blob for blob in _reads(part) if blob not in makers and blob not in outside):
                why = _why_missing(blob, given, dict.fromkeys(outside, block) | makers, phase)
                fix = "A blob from outside comes in through the block's `bottoms` and `inputs`."
                raise WiringError(f"{part} reads the blob {brief(blob)}, {why} {fix}")
        results = next((part.tops for part in reversed(parts) if not isinstance(part, Metric)), block.inputs[:1])
        if len(results) != len(block.tops):
            raise WiringError(f"its last layer gives {list(results)}, so the block needs a name in `tops` for each.")
    except WiringError as error:
        raise WiringError(f"In {block}: {error}") from None

    def full(blob: str) -> str:
        return outside.get(blob, f"{block.name}/{blob}")

    def moved(part: Layer) -> Layer:
        name, *within = (f"{block.name}/{name}" for name in (part.name, *part.within))
        return changed(with_blobs(part, full), name=name, phase=part.phase or block.phase, within=(block.name, *within))

    end = BlockEnd(name=block.name, bottoms=list(map(full, results)), tops=block.tops, phase=block.phase)
    return [*map(moved, parts), changed(end, kind=type(block).__name__)]


def _with_bottoms(layer: Layer, before: Layer | None) -> Layer:
    inputs = list(inspect.signature(layer.forward).parameters.values())[1:]
    positional = [each for each in inputs if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    any_more = any(each.kind == each.VAR_POSITIONAL for each in inputs)
    names, most, fix = [each.name for each in positional if each.default is each.empty], len(positional), ""
    if isinstance(layer, Block):
        names, most, any_more = list(layer.inputs), len(layer.inputs), False
        fix = " A block has one bottom for each of its `inputs`."
    if not layer.bottoms and len(names) == 1:
        if before is None or isinstance(before, Score):
            reason = f"{before} before it gives a score" if before else "no layer comes before it"
            raise WiringError(f"{layer} has no `bottoms`, and {reason}. Name its input: bottoms=[…].")
        layer = changed(layer, bottoms=tuple(before.tops[:1]))
    if isinstance(layer, Loss) and layer.row_weights is None and not any_more:
        fix = " One more may follow, with a weight for each row."
        if len(layer.bottoms) == most + 1:  # from here on, a loss's last bottom is its target
            layer = changed(layer, bottoms=layer.bottoms[:-1], row_weights=layer.bottoms[-1])
    count = len(layer.bottoms)
    if count < max(len(names), any_more) or (count > most and not any_more):
        wanted = ", ".join(names + ["…"] * any_more)
        raise WiringError(
            f"{layer} takes bottoms=[{wanted}], and was given {brief(list(layer.bottoms)) if count else 'none'}.{fix}"
        )
    return layer


def _why_missing(blob: str, layers: Sequence[Layer], makers: Mapping[str, Layer], phase: Phase) -> str:
    for layer in layers:
        if blob in layer.tops:
            return (
                f"which the {phase} phase lacks: {layer} makes it with phase={layer.phase!r} only. "
                "Make it in both phases, or give the reader that phase too."
            )
    for layer in makers.values():
        if layer.name == blob:
            return f"but that is the name of a layer. Did you mean its top {layer.tops[0]!r}?"
    return f"which no layer makes. {did_you_mean(blob, makers)}"


def _sorted(layers: list[Layer], makers: Mapping[str, Layer]) -> list[Layer]:
    """As listed, but each after those that it reads from."""
    done: dict[str, Layer] = {}
    for first in layers:
        stack, path = [(first, iter(_reads(first)))], {first.name}
        while stack:
            layer, reads = stack[-1]
            maker = next((makers[blob] for blob in reads if makers[blob].name not in done), None)
            if maker is None:
                done[layer.name] = stack.pop()[0]
            elif maker.name in path:
                names = [each.name for each, _ in stack]
                cycle = " → ".join(map(repr, [maker.name, *reversed(names[names.index(maker.name) :])]))
                raise WiringError(f"The layers form a cycle: {cycle}. Check their bottoms.")
            else:
                stack.append((maker, iter(_reads(maker))))
                path.add(maker.name)
    return list(done.values())
