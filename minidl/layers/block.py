"""A layer made of layers, and the names that layers get when they are given none."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from minidl.graph import Blob
from minidl.layers.base import Layer
from minidl.layers.data import DataLayer
from minidl.layers.fields import require_names
from minidl.layers.scope import Scope


@dataclass(frozen=True, kw_only=True)
class Block(Layer):
    """A layer made of `layers`, which may be blocks. They see its bottoms as `inputs`, and its top is the last one's.

    Names inside are local: from outside, the layer or blob `body` of the block `stage1` is `stage1/body`. A `param_key`
    holds in the whole net, so blocks can share weights. A subclass with arguments of its own overrides `parts()`,
    which gives its layers.
    """

    layers: Sequence[Layer] = ()
    inputs: Sequence[str] = ("input",)

    def check(self) -> None:
        require_names(self, "inputs")
        self.require("inputs", len(set(self.inputs)) == len(self.inputs), "names that all differ")
        self.require("layers", isinstance(self.layers, Iterable), "a list of layers")
        self.settle("layers", tuple(self.layers))
        if type(self).parts is Block.parts:
            valid = self.layers and all(isinstance(each, Layer) for each in self.layers)
            self.require("layers", valid, "a list of one or more layers")
            self.require("layers", not any(isinstance(each, DataLayer) for each in self.layers), "free of data layers")
        else:
            self.require("layers", not self.layers, "left out: this block makes its own")

    def parts(self) -> Sequence[Layer]:
        return self.layers

    def saved(self) -> "Block":
        """With users' subclasses as plain blocks, so that a file neither needs their code nor changes with it."""
        if type(self) is not Block and type(self).__module__.startswith("minidl."):
            return self
        parts = [each.saved() if isinstance(each, Block) else each for each in self.parts()]
        names = {name: getattr(self, name) for name in ("name", "bottoms", "tops", "phase", "inputs")}
        return Block(layers=parts, **names)


@dataclass(frozen=True, kw_only=True)
class BlockEnd(Layer):
    """Follows the parts of a block once it is opened. It has the block's name, and gives the block's tops."""

    kind: ClassVar[str] = "Block"  # the block's class, for people

    keeps_values = True

    def forward(self, scope: Scope, *results: Blob) -> Sequence[Blob]:
        return results

    def __str__(self) -> str:
        return super().__str__().replace("BlockEnd", self.kind, 1)


def named(layers: Sequence[Layer]) -> list[Layer]:
    """Each layer without a name gets its class in lower case and a count from 1, passing over names that are taken."""
    taken = {name for layer in layers for name in (layer.name, *layer.tops)}
    counts: Counter[str] = Counter()

    def with_name(layer: Layer) -> Layer:
        kind = type(layer).__name__.lower()
        counts[kind] += 1
        while (name := f"{kind}{counts[kind]}") in taken:
            counts[kind] += 1
        taken.add(name)
        return changed(layer, name=name, tops=layer.tops or (name,))

    return [with_name(layer) if layer.name is None else layer for layer in layers]


def with_blobs(layer: Layer, rename: Callable[[str], str]) -> Layer:
    """With new names for its bottoms, its tops and the blobs that it consults."""
    consulted = {key: rename(name) for key in layer.blob_arguments if (name := getattr(layer, key))}
    return changed(layer, bottoms=tuple(map(rename, layer.bottoms)), tops=tuple(map(rename, layer.tops)), **consulted)


def changed(layer: Layer, **values: object) -> Layer:
    """As `dataclasses.replace`, without running the layer's checks again."""
    layer = copy.copy(layer)
    for name, value in values.items():
        layer.settle(name, value)
    return layer
