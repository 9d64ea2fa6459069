"""From a list of layers to a graph of primitives: `arrange` checks the names, and `wire` the shapes."""

from minidl.layers.block import named
from minidl.wiring.graph import Graph, Scoring, own_node, wire
from minidl.wiring.names import arrange, needed_for

__all__ = ["Graph", "Scoring", "arrange", "named", "needed_for", "own_node", "wire"]
