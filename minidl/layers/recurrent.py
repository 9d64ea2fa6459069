"""Recurrent layers, with PyTorch's formulas, weight shapes and order of gates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from minidl.errors import ShapeError
from minidl.graph import ROWS, Blob, ops
from minidl.graph.shapes import describe
from minidl.layers.base import Layer
from minidl.layers.fields import Count
from minidl.layers.initializers import Uniform
from minidl.layers.scope import Scope

Cell = Literal["lstm", "gru", "tanh", "relu"]
State = tuple[Blob, ...]
"""The hidden values `(rows, width)`, and in an LSTM the cell's after them."""


def advanced(cell: Cell, state: State, driven: Blob, recurrent: Blob) -> State:
    """The next state. `driven` is from the input and `recurrent` from the state: both `(rows, gates * width)`."""
    width = state[0].shape[1]

    def gates(x: Blob) -> list[Blob]:
        return [x[:, at : at + width] for at in range(0, x.shape[1], width)]

    if cell == "lstm":
        write, keep, new, show = gates(driven + recurrent)
        memory = ops.sigmoid(keep) * state[1] + ops.sigmoid(write) * ops.tanh(new)
        return ops.sigmoid(show) * ops.tanh(memory), memory
    if cell == "gru":
        x, h = gates(driven), gates(recurrent)
        new = ops.tanh(x[2] + ops.sigmoid(x[0] + h[0]) * h[2])
        return (new + ops.sigmoid(x[1] + h[1]) * (state[0] - new),)
    return ((ops.tanh if cell == "tanh" else ops.relu)(driven + recurrent),)


def recur(
    cell: Cell,
    x: Blob,
    weight_ih: Blob,
    weight_hh: Blob,
    bias_ih: Blob | None = None,
    bias_hh: Blob | None = None,
    *,
    start: Sequence[Blob] | None = None,
    reverse: bool = False,
) -> tuple[Blob, State]:
    """One direction over `(rows, channels, time)`: the hidden values `(rows, width, time)`, and the final state."""
    if cell != "gru" and bias_hh is not None:  # a GRU's reset gate multiplies its bias
        bias_ih, bias_hh = bias_hh if bias_ih is None else bias_ih + bias_hh, None
    driven = ops.einsum("gc,rct->rgt", weight_ih, x)

    def step(state: State, now: Blob) -> tuple[State, Blob]:
        recurrent = ops.inner_product(state[0], weight_hh)
        state = advanced(cell, state, now, recurrent if bias_hh is None else recurrent + bias_hh)
        return state, state[0]

    firsts = start or [ops.full((), 0)] * (2 if cell == "lstm" else 1)
    state = tuple(ops.broadcast(first, (ROWS, weight_hh.shape[1])) for first in firsts)
    state, sequence = ops.scan(step, state, driven if bias_ih is None else driven + bias_ih[:, None], reverse=reverse)
    return sequence, state


@dataclass(frozen=True, kw_only=True)
class Recurrent(Layer):
    """A layer that reads `(rows, channels, time)` from a state of zeros, and keeps `output_dim` hidden values.

    `output="sequence"` gives them at each time, and `"last"` gives the final ones, `(rows, output_dim)`. With
    `bidirectional`, those of a pass from the row's end to its start follow along the channels. The parameters are
    PyTorch's: `weight_ih`, `weight_hh`, `bias_ih`, `bias_hh`, and the same with `_reverse`. They start uniform in
    ±1 / √output_dim.
    """

    output_dim: Count
    bidirectional: bool = False
    output: Literal["sequence", "last"] = "sequence"

    gates: ClassVar[int]

    @property
    def cell(self) -> Cell:
        raise NotImplementedError

    def forward(self, scope: Scope, x: Blob) -> Blob:
        if x.ndim != 3:
            fix = "md.Channels(axis=None) adds a channel axis" if x.ndim < 3 else "md.Reshape can merge the other axes"
            raise ShapeError(f"it needs (rows, channels, time), not {describe(x.shape)}. {fix}.")
        size, init = self.gates * self.output_dim, Uniform(-(self.output_dim**-0.5), self.output_dim**-0.5)
        results = []
        for suffix in ["", "_reverse"][: 1 + self.bidirectional]:
            sequence, state = recur(
                self.cell,
                x,
                scope.parameter(f"weight_ih{suffix}", (size, x.shape[1]), init, decay_mult=1),
                scope.parameter(f"weight_hh{suffix}", (size, self.output_dim), init, decay_mult=1),
                scope.parameter(f"bias_ih{suffix}", (size,), init),
                scope.parameter(f"bias_hh{suffix}", (size,), init),
                reverse=bool(suffix),
            )
            results.append(sequence if self.output == "sequence" else state[0])
        return ops.concatenate(results, 1)


@dataclass(frozen=True, kw_only=True)
class LSTM(Recurrent):
    """Long short-term memory. The gates are in the order input, forget, cell, output."""

    gates = 4
    cell = "lstm"


@dataclass(frozen=True, kw_only=True)
class GRU(Recurrent):
    """Gated recurrent units. The gates are in the order reset, update, new; the reset acts after the product."""

    gates = 3
    cell = "gru"


@dataclass(frozen=True, kw_only=True)
class RNN(Recurrent):
    """`h = neuron(weight_ih @ x + bias_ih + weight_hh @ h + bias_hh)` at each time."""

    neuron: Literal["tanh", "relu"] = "tanh"

    gates = 1

    @property
    def cell(self) -> Cell:
        return self.neuron
