"""Collects minidl's layers for one phase, and gives them the names that Caffe's had."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple, NoReturn

from minidl.errors import ConfigError, MinidlError, ShapeError, WiringError, did_you_mean
from minidl.graph import Blob, Shape
from minidl.graph.primitives import Feed
from minidl.graph.shapes import describe
from minidl.interop.caffe.definition import Definition, described
from minidl.interop.caffe.schema import Message, choice, new
from minidl.interop.export.names import Names
from minidl.layers import Layer, Scope
from minidl.layers.block import with_blobs
from minidl.layers.scope import Registry
from minidl.layers.scores import Score
from minidl.text import brief


class SharedParameters:
    """The named `param` entries of a net."""

    def __init__(self, train: Definition) -> None:
        # By name: the first layer to use it, what it is there, and whether it is transposed.
        self.owners: dict[str, tuple[str, str, bool]] = {}
        # By name and field. Caffe takes a multiplier from whichever layer of the training net states it.
        self.multipliers: dict[tuple[str, str], float] = {}
        for source in train.layers.values():
            for spec, field in product(source.param, ("lr_mult", "decay_mult")):
                if spec.name and spec.HasField(field):
                    first = self.multipliers.setdefault((spec.name, field), value := getattr(spec, field))
                    if first != value:
                        raise ConfigError(
                            f"{train.path}, in {described(source)}: the shared param {spec.name!r} has "
                            f"`{field}: {value:g}` here and {first:g} in an earlier layer, which Caffe refuses too."
                        )


class Stored(NamedTuple):
    """Where Caffe keeps a parameter: the blob `slot` of `layer`, which is the `repeat`-th with blobs of that name."""

    layer: str
    repeat: int
    slot: int
    transposed: bool = False
    divided_by: int | None = None  # another blob of that layer


class Builder:
    """`source` is the Caffe layer at hand. Caffe overwrites blobs, so each value gets a name of its own here: the
    last keeps the blob's, and the n-th before it is `blob:n`.
    """

    def __init__(self, definition: Definition, phase: str, shared: SharedParameters) -> None:
        self.definition, self.phase = definition, phase
        self.layers: list[tuple[int, Layer]] = []  # each with the position of its source
        self.stored: list[tuple[str, Stored]] = []  # by minidl's name
        self.shapes: dict[str, Shape] = {}
        self.inputs: set[str] = set()
        self.implied = False  # the file has no data for this phase, so Caffe would never run it
        self.batch_size = 1  # as the file declares it
        self._shared = shared
        self._registry = Registry()
        self._values: dict[str, str] = {}  # by Caffe's name for the blob
        sources = definition.layers.values()
        self._writes_left = Counter(top for source in sources for top in source.top)
        self._versions: Counter[str] = Counter()
        self._blob_names = Names(self._writes_left)
        self._uses = Counter(source.name for source in sources)
        self._repeats: Counter[str] = Counter()
        self._layer_names = Names(name for name, uses in self._uses.items() if uses == 1)

    @contextmanager
    def at(self, position: int, source: Message, named: bool = True) -> Iterator[None]:
        """Translate `source` inside. Errors then name it."""
        self.position, self.source, self.name = position, source, source.name
        if named and (not source.name or self._uses[source.name] > 1):
            self.name = self._layer_names.new(source.top[0] if source.top else source.name or source.type)
        try:
            yield
        except MinidlError as error:
            error.args = (f"{self.definition.path}, in {described(source)}: {error}",)
            raise

    def own_phase(self) -> str | None:
        """The phase in which the source is told to behave, whichever it is in."""
        phase = choice(self.source, "phase").lower() if self.source.HasField("phase") else None
        if phase == "train" and self.phase == "test" and not self.implied:
            self.refuse("`phase: TRAIN` in the test phase", "Remove it, or write `include { phase: TRAIN }`.")
        return phase

    def refuse(self, what: str, fix: str = "") -> NoReturn:
        raise ConfigError(f"minidl does not support {what}. {fix}".rstrip())

    def takes(self, bottoms: Sequence[int] | None, tops: Sequence[int] | None) -> None:
        """How many there may be; None for any number from 1."""
        for side, allowed in (("bottom", bottoms), ("top", tops)):
            count = len(getattr(self.source, side))
            if count not in (allowed or range(1, count + 1)):
                expected = " or ".join(map(str, allowed)) if allowed else "at least 1"
                raise ConfigError(f"it has {count} `{side}` entries, and minidl supports {expected}.")

    # Blobs

    def feed(self, blob: str, shape: Shape) -> None:
        """An input keeps its name whatever overwrites it, since files and `predict` know it by that."""
        self.inputs.add(blob)
        self._values[blob], self.shapes[blob] = blob, shape
        self._versions[blob] += 1

    def is_read(self, blob: str) -> bool:
        return any(blob in each.bottom for each in self.definition.layers.values() if each.type != "Silence")

    def read(self, blob: str) -> str:
        if blob not in self._values:
            raise WiringError(
                f"no layer before it makes the blob {brief(blob)} in the {self.phase} phase. "
                f"{did_you_mean(blob, self._values)}"
            )
        if self._values[blob] not in self.shapes:
            self.refuse(f"reading {brief(blob)}, which is the value of a loss or metric")
        return self._values[blob]

    def written(self, blob: str) -> str:
        """The name of the blob's next value."""
        self._writes_left[blob] -= 1
        self._versions[blob] += 1
        keeps_name = self._writes_left[blob] <= 0 and blob not in self.inputs
        self._values[blob] = blob if keeps_name else self._blob_names.new(f"{blob}:{self._versions[blob]}")
        return self._values[blob]

    @property
    def bottoms(self) -> list[str]:
        return [self.read(blob) for blob in self.source.bottom]

    @property
    def shape(self) -> Shape:
        """Of the first bottom."""
        return self.shapes[self.bottoms[0]]

    def axis(self, given: int, field: str = "axis", least: int = 1) -> int:
        rank = len(self.shape)
        if not -rank <= given < rank:
            raise ShapeError(f"`{field}: {given}` names no axis of {describe(self.shape)}.")
        if given % rank < least:
            self.refuse(f"`{field}: {given}` here", "That axis is the rows, and each row is computed by itself.")
        return given % rank

    # Layers

    def add(self, kind: type[Layer], **arguments: Any) -> None:
        """The layer that stands for the source, with its name, bottoms and tops unless others are given."""
        arguments = {"name": self.name, "bottoms": self.bottoms} | arguments
        if "tops" not in arguments:
            arguments["tops"] = [self.written(top) for top in self.source.top or [self.name]]
        layer = kind(**arguments)
        self.layers.append((self.position, layer))
        if not isinstance(layer, Score):
            bottoms = [Blob(Feed(self.shapes[name], name)) for name in layer.bottoms]
            scope = Scope(layer, self._registry, consulted=[self.shapes[name] for name in layer.consults])
            try:
                tops = layer.forward(scope, *bottoms)
            except ShapeError as error:
                raise ShapeError(f"given {' and '.join(describe(x.shape) for x in bottoms[:4])}, {error}") from None
            tops = [tops] if isinstance(tops, Blob) else tops
            self.shapes |= {name: top.shape for name, top in zip(layer.tops, tops, strict=True)}

    def add_one(self, kind: type[Layer], **arguments: Any) -> None:
        """For a source with one bottom and one top."""
        self.takes([1], [1])
        self.add(kind, **arguments)

    def finished(self) -> list[tuple[int, Layer]]:
        """The layers, in which the last value of an input that was overwritten is `blob:last`, as `predict` expects."""
        last = {self._values[blob]: self.spare(f"{blob}:last") for blob in self.inputs if self._values[blob] != blob}
        return [(position, with_blobs(layer, lambda name: last.get(name, name))) for position, layer in self.layers]

    def helper(self, wanted: str) -> str:
        """A name for a layer that Caffe does not have."""
        return self._layer_names.new(wanted)

    def spare(self, wanted: str) -> str:
        """A name for a blob that Caffe does not have."""
        return self._blob_names.new(wanted)

    # Parameters

    def parameters(self, *names: str, transposed: bool = False) -> list[tuple[str, bool]]:
        """Note that the source's blobs are these parameters. Gives each one's owner, and whether that transposes it."""
        specs, owners = self.source.param, []
        if len(specs) > len(names) and any(spec.name for spec in specs[len(names) :]):
            raise ConfigError(f"it has {len(specs)} `param` entries for {len(names)} parameters.")
        for index, name in enumerate(names):
            own = self.name, name, transposed and not index
            shared = index < len(specs) and specs[index].name
            owner, role, turned = self._shared.owners.setdefault(shared, own) if shared else own
            if role != name:
                self.refuse(f"sharing {shared!r} between its {name} and the {role} of {owner!r}")
            factor = 2 if name in ("mean", "variance") else None
            where = Stored(self.source.name, self._repeats[self.source.name], index, turned, factor)
            self.stored.append((f"{owner}/{name}", where))
            owners.append((owner, turned))
        self._repeats[self.source.name] += bool(names)
        return owners

    def multipliers(self, index: int) -> list[float]:
        """The `lr_mult` and `decay_mult` of the source's parameter. Of a shared one, those of its owner count."""
        spec = self.source.param[index] if index < len(self.source.param) else new("Param")
        stated = self._shared.multipliers if spec.name and self._shared.owners[spec.name][0] == self.name else {}
        return [stated.get((spec.name, field), getattr(spec, field)) for field in ("lr_mult", "decay_mult")]
