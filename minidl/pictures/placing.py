"""Places the boxes of a graph in rows, so that edges run downwards, cross seldom, and pass through no box."""

from dataclasses import dataclass, field
from statistics import fmean, median

GAP = 14.0
_SWEEPS = 4


@dataclass(eq=False)
class Node:
    """A box, or the part of an edge that passes a row. `x` is its middle."""

    width: float
    row: int = 0
    x: float = 0.0
    above: list["Node"] = field(default_factory=list)
    below: list["Node"] = field(default_factory=list)

    def follow(self, other: "Node") -> None:
        self.above.append(other)
        other.below.append(self)


def place(rows: list[list[Node]]) -> float:
    """Order each row and set each `x`, from 0 on. Gives the whole width."""
    for row in rows:
        _spread(row, [0.0] * len(row))
    for sweep in range(2 * _SWEEPS + 1):
        for row in rows[::-1] if sweep % 2 else rows:
            wishes = {node: _wish(node, node.below if sweep % 2 else node.above) for node in row}
            row.sort(key=wishes.__getitem__)
            _spread(row, [wishes[node] for node in row])
    nodes = [node for row in rows for node in row]
    left = min(node.x - node.width / 2 for node in nodes)
    for node in nodes:
        node.x -= left
    return max(node.x + node.width / 2 for node in nodes)


def _wish(node: Node, neighbours: list[Node]) -> float:
    """Boxes line up with boxes, and passing edges keep straight."""
    alike = [each for each in neighbours if bool(each.width) == bool(node.width)] or neighbours
    return median(each.x for each in alike) if alike else node.x


def _spread(row: list[Node], wishes: list[float]) -> None:
    """As near to the wishes as order and widths allow: neighbours that collide move as one block."""
    blocks: list[list[tuple[Node, float, float]]] = []  # each node, its offset in a tight row, and its wish less that
    end = 0.0

    def shift(block: list[tuple[Node, float, float]]) -> float:
        return fmean([wish for node, _, wish in block if node.width] or [wish for _, _, wish in block])

    for node, wish in zip(row, wishes, strict=True):
        offset, end = end + node.width / 2, end + node.width + GAP
        blocks.append([(node, offset, wish - offset)])
        while len(blocks) > 1 and shift(blocks[-2]) > shift(blocks[-1]):
            blocks[-2:] = [blocks[-2] + blocks[-1]]
    for block in blocks:
        moved = shift(block)
        for node, offset, _ in block:
            node.x = moved + offset
