"""The moving average of the weights, and how the net comes to hold other weights than those that training goes on from.

The step updates the average as it does the method's state, and so checkpoints, replays and snapshots cover it too.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from minidl.net.parameters import Parameters

# After a parameter's name, in the method's state. A method's own names have no spaces.
AVERAGE, LAST = ":weight average", ":last weight"


def averages(method: Mapping[str, Any], parameters: Parameters) -> dict[str, np.ndarray]:
    """By parameter, from the method's state."""
    known = (each for each in parameters.known.values() if each.name + AVERAGE in method)
    return {each.name: np.asarray(method[each.name + AVERAGE]).reshape(each.shape) for each in known}


def exchanged(
    values: Mapping[str, np.ndarray], method: Mapping[str, Any], old: str, new: str
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """A snapshot's parameters are the average, since they are its model. So the last weights trade places with it."""
    values, state = dict(values), {name: np.asarray(each) for name, each in method.items()}
    for name in [name for name in values if name + old in state]:
        state[name + new], values[name] = values[name], state.pop(name + old).reshape(values[name].shape)
    return values, state


class Substitution:
    """Puts `values` into the net, and sets aside the weights that they replace."""

    def __init__(self, parameters: Parameters, values: Mapping[str, np.ndarray]) -> None:
        self._parameters, self._aside = parameters, parameters.snapshot()
        parameters.update(values)
        self._given = {name: parameters[name] for name in values}

    def undo(self) -> list[str]:
        """The weights that have been assigned meanwhile stay. Returns their names."""
        now = self._parameters
        same = {name for name, each in self._given.items() if now[name] is each or np.array_equal(now[name], each)}
        now.restore(self._aside, same)
        return [name for name in self._given if name not in same]


@contextmanager
def substituted(parameters: Parameters, values: Mapping[str, np.ndarray]) -> Iterator[None]:
    """Inside, the net holds `values`. With none, not even a copy of the weights is made."""
    substitution = Substitution(parameters, values) if values else None
    try:
        yield
    finally:
        if substitution:
            substitution.undo()
