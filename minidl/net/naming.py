"""Which layers and parameters the names in `freeze`, `train_only`, `lr_mult` and `skip` stand for."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from minidl.arguments import listed, number, require
from minidl.errors import ConfigError, did_you_mean
from minidl.layers import Layer
from minidl.layers.scope import Parameter
from minidl.text import brief


class Names:
    """A name is that of a layer, a block, a parameter or a part of an imported model; or else it is a pattern."""

    def __init__(self, layers: Sequence[Layer], parameters: Mapping[str, Parameter]) -> None:
        self._parameters = parameters
        self._meanings: dict[str, set[str]] = {}  # the layers and parameters that each name stands for
        for layer in layers:
            for name in (*layer.within, layer.name):
                self._meanings.setdefault(name, set()).add(layer.name)
        self._layers = set(self._meanings)
        for name in parameters:
            owner, _, local = name.rpartition("/")
            parts = local.split(".")
            for count in range(1, len(parts) + 1):
                self._meanings.setdefault(f"{owner}/{'.'.join(parts[:count])}", set()).add(name)

    def found(self, given: str | Iterable[str], argument: str) -> set[str]:
        """The layers and parameters that are named. Some names may have no parameters, but not all."""
        names = listed(given)
        found = {each for name in names for each in self._meaning(name, argument)}
        if names and not self._held_by(found):
            owners = dict.fromkeys(layer for each in self._parameters.values() for layer in each.layers)
            inside = [owner for owner in owners if owner.startswith(tuple(names))]
            fix = f"Did you mean {argument}={inside[:20]}?" if inside else did_you_mean(names[0], owners)
            verb = {"train_only": "train", "lr_mult": "scale"}.get(argument, argument)
            raise ConfigError(
                f"{argument}={names[:20]} would {verb} nothing: it names no layer that has parameters to {verb}. "
                f"A name stands for one layer or block, not for the layers before it. {fix}"
            )
        return found

    def parameters(self, given: str | Iterable[str], argument: str) -> set[str]:
        return self._held_by(self.found(given, argument))

    def frozen(self, freeze: Sequence[str], train_only: Sequence[str] | None) -> set[str]:
        """Layers and parameters. A layer whose parameters are all named is frozen too, as a batch norm must be."""
        frozen = self.found(freeze, "freeze")
        if train_only is not None:
            require(None, "train_only", train_only, bool(train_only), "one or more names, or None to train all")
            frozen |= self._parameters.keys() - self.parameters(train_only, "train_only")
        owners = {layer for each in self._parameters.values() for layer in each.layers}
        free = {layer for name, each in self._parameters.items() if name not in frozen for layer in each.layers}
        return frozen | (owners - free)

    def held_still(self, freeze: Sequence[str], train_only: Sequence[str] | None) -> set[str]:
        """The parameters that these would freeze. They are a snapshot's, so some may name nothing."""
        held = [
            self._held_by({each for name in names or () for each in self._matches(name)})
            for names in (freeze, train_only)
        ]
        return held[0] | (self._parameters.keys() - held[1] if train_only else set())

    def multipliers(self, lr_mult: Any) -> dict[str, float]:
        """By parameter. Of several names that have it, the one with the fewest parameters decides."""
        require(None, "lr_mult", lr_mult, isinstance(lr_mult, Mapping), 'a dict by name, such as {"model": 0.1}')
        held = {name: self.parameters([name], "lr_mult") for name in lr_mult}
        widest_first = sorted(held, key=lambda name: (-len(held[name]), name))
        return {
            each: number(None, f"lr_mult[{name!r}]", lr_mult[name], least=0)
            for name in widest_first
            for each in held[name]
        }

    def _matches(self, name: str) -> set[str]:
        matches = [name] if name in self._meanings else [each for each in self._meanings if fnmatchcase(each, name)]
        return set().union(*(self._meanings[each] for each in matches))

    def _meaning(self, name: Any, argument: str) -> set[str]:
        if isinstance(name, str) and (matches := self._matches(name)):
            return matches
        known = self._meanings if "/" in str(name) else self._layers
        raise ConfigError(
            f"{argument} names {brief(name)}, which is no layer of the net, nor a block or parameter. "
            f"{did_you_mean(name, known)}"
        )

    def _held_by(self, found: set[str]) -> set[str]:
        return {name for name, each in self._parameters.items() if not found.isdisjoint([name, *each.layers])}
