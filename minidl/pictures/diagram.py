"""A net as boxes and arrows. The SVG is written here, so it needs no other package or program."""

import html
import unicodedata
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from minidl.arguments import PathLike, as_path, checked
from minidl.atomic import replacing
from minidl.errors import ConfigError
from minidl.graph import ROWS
from minidl.layers import Layer
from minidl.layers.data import DataLayer
from minidl.layers.scores import Loss, Score
from minidl.pictures.placing import Node, place
from minidl.pictures.plots import FORMATS, new_figure, plain, save_figure
from minidl.wiring import Graph
from minidl.wiring.folding import folded, kind_of, shown_names

FONT, LINE, PADDING, NARROWEST, ROW_GAP, MARGIN = 12, 15, 6, 150, 24, 10
INK, FAINT, EDGE = "#1b2430", "#4a5568", "#7b8794"
DATA, LEARNS, FIXED, LOSS, METRIC = "#fdf0d0", "#d6e6fb", "#eef1f4", "#fbdcd7", "#d9f0dc"

Point = tuple[float, float]
Curve = tuple[Point, Point, Point, Point]  # cubic Bézier


class Text(NamedTuple):
    x: float  # of its middle
    y: float  # of its baseline
    text: str
    bold: bool


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    colour: str


class Diagram:
    """Shows itself in a notebook. Each box has a layer's name, its type, and the shape of one row of each top."""

    def __init__(self, layers: Sequence[Layer], graph: Graph, reads: Sequence[Path] = (), depth: int = 0) -> None:
        self._reads = reads  # the net's data files, which `save` must not replace
        shown, layers = shown_names(layers, depth), folded(layers, depth)
        lines = {layer.name: _lines(layer, graph) for layer in layers}
        nodes = {name: Node(max(NARROWEST, *map(_width, each)) + 2 * PADDING) for name, each in lines.items()}
        # Each blob has a trail: its maker's box, then a node in each row that it passes on the way to a reader.
        trails = {top: [nodes[layer.name]] for layer in layers for top in layer.tops}
        for layer in layers:
            nodes[layer.name].row = max((trails[bottom][0].row + 1 for bottom in layer.bottoms), default=0)
        rows: list[list[Node]] = [[] for _ in range(1 + max(node.row for node in nodes.values()))]
        for node in nodes.values():
            rows[node.row].append(node)
        for layer in layers:
            node = nodes[layer.name]
            for trail in (trails[bottom] for bottom in dict.fromkeys(layer.bottoms)):
                while trail[-1].row < node.row - 1:
                    trail.append(Node(0, trail[-1].row + 1))
                    trail[-1].follow(trail[-2])
                    rows[trail[-1].row].append(trail[-1])
                node.follow(trail[node.row - 1 - trail[0].row])
        self.width = place(rows) + 2 * MARGIN

        heights = {nodes[name]: LINE * len(each) + 2 * PADDING for name, each in lines.items()}
        spans, y = [], float(MARGIN - ROW_GAP)
        for row in rows:
            reach = max((abs(node.x - each.x) for node in row for each in node.above), default=0)
            top = y + ROW_GAP + min(reach / 12, 2 * ROW_GAP)  # more room for edges that run far sideways
            y = top + max(heights.get(node, 0) for node in row)
            spans.append((top, y))
        self.height = y + MARGIN

        self.boxes: list[Box] = []
        self.texts: list[Text] = []
        learning = {shown[name] for each in graph.parameters.values() if each.kind == "learnt" for name in each.layers}
        for layer in layers:
            node, colour = nodes[layer.name], _colour(layer, layer.name in learning)
            x, (top, bottom) = MARGIN + node.x, spans[node.row]
            self.boxes.append(Box(x - node.width / 2, top, node.width, bottom - top, colour))
            first = (top + bottom - heights[node]) / 2 + PADDING + FONT - 1
            self.texts += [Text(x, first + LINE * k, text, k == 0) for k, text in enumerate(lines[layer.name])]

        self.curves: list[Curve] = []
        self.arrows: list[list[Point]] = []
        for row, ((_, start), (top, bottom)) in zip(rows[1:], pairwise(spans), strict=True):
            for node in row:
                for source in node.above:
                    x0, x1 = MARGIN + _port(source, node, source.below), MARGIN + _port(node, source, node.above)
                    end = top - 6 if node.width else top
                    self.curves.append(((x0, start), (x0, (start + end) / 2), (x1, (start + end) / 2), (x1, end)))
                    if node.width:
                        self.arrows.append([(x1 - 3.5, end), (x1 + 3.5, end), (x1, top)])
                    else:
                        self.curves.append(((x1, top), (x1, top), (x1, bottom), (x1, bottom)))

    @property
    def svg(self) -> str:
        def points(each: Sequence[Point]) -> str:
            return " ".join(f"{x:.1f},{y:.1f}" for x, y in each)

        size = f'width="{self.width:.0f}" height="{self.height:.0f}"'
        edges = " ".join(f"M{points(curve[:1])} C{points(curve[1:])}" for curve in self.curves)
        return "\n".join(
            [
                f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {self.width:.0f} {self.height:.0f}" '
                f'font-family="DejaVu Sans, Verdana, sans-serif" font-size="{FONT}" text-anchor="middle">',
                f'<rect {size} fill="white"/><path d="{edges}" fill="none" stroke="{EDGE}" stroke-width="1.3"/>',
                *(f'<polygon points="{points(arrow)}" fill="{EDGE}"/>' for arrow in self.arrows),
                *(
                    f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" rx="6" fill="{colour}" '
                    f'stroke="{EDGE}"/>'
                    for x, y, width, height, colour in self.boxes
                ),
                *(
                    f'<text x="{x:.1f}" y="{y:.1f}" fill="{INK if bold else FAINT}" '
                    f'font-weight="{"bold" if bold else "normal"}">{html.escape(text)}</text>'
                    for x, y, text, bold in self.texts
                ),
                "</svg>\n",
            ]
        )

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        return f"<Diagram of {len(self.boxes)} layers: show it in a notebook, or call save(path)>"

    @checked
    def save(self, path: PathLike) -> None:
        """Write .svg, or with matplotlib .png or .pdf."""
        path = as_path(path)
        if (suffix := path.suffix.lower()) not in FORMATS:
            raise ConfigError(f"A diagram is saved as {' or '.join(FORMATS)}, not as {path.name!r}.")
        if suffix == ".svg":
            with replacing(path, ConfigError, reads=self._reads) as partial:
                partial.write_text(self.svg, encoding="utf-8")
        else:
            scale = min(2, 2**14 / max(self.width, self.height))  # so that a deep net's PNG fits in memory
            save_figure(self._figure(), path, dpi=72 * scale, reads=self._reads)

    def _figure(self) -> Any:
        figure = new_figure(self.width / 72, self.height / 72, layout=None)
        from matplotlib.patches import FancyBboxPatch, PathPatch, Polygon
        from matplotlib.path import Path as Outline

        axes = figure.add_axes((0, 0, 1, 1), xlim=(0, self.width), ylim=(self.height, 0))
        axes.axis("off")
        if self.curves:
            codes = [Outline.MOVETO, *[Outline.CURVE4] * 3] * len(self.curves)
            edges = Outline([point for curve in self.curves for point in curve], codes)
            axes.add_artist(PathPatch(edges, fill=False, edgecolor=EDGE, linewidth=1.3))
        for arrow in self.arrows:
            axes.add_artist(Polygon(arrow, facecolor=EDGE))
        for x, y, width, height, colour in self.boxes:
            axes.add_artist(FancyBboxPatch((x, y), width, height, "round,pad=0,rounding_size=6", fc=colour, ec=EDGE))
        for x, y, text, bold in self.texts:
            weight, colour = ("bold", INK) if bold else ("normal", FAINT)
            axes.text(x, y, text, ha="center", size=FONT, weight=weight, color=colour, parse_math=False)
        return figure


def _lines(layer: Layer, graph: Graph) -> list[str]:
    kind = kind_of(layer)
    kernel, neuron = getattr(layer, "kernel", None), getattr(layer, "neuron", None)
    mode = getattr(layer, "mode", getattr(layer, "operation", ""))
    neuron = neuron if isinstance(neuron, str | None) else type(neuron).__name__
    details = [kind, "×".join(map(str, kernel)) if isinstance(kernel, tuple) else kernel, mode, neuron]
    lines = [plain(layer.name), plain(" ".join(str(each) for each in details if isinstance(each, str | int) and each))]
    for top in () if isinstance(layer, Score) else layer.tops:
        shape = " × ".join(str(size) for size in graph.blobs[top].shape if size != ROWS) or "1"
        lines.append(shape if len(layer.tops) == 1 else f"{plain(top)}: {shape}")
    return lines


def _width(text: str) -> float:
    """Fonts differ, so this is a generous guess."""
    wide = (unicodedata.east_asian_width(each) in "WF" or each in "MWmw@%" for each in text)
    return FONT * sum(1.05 if each else 0.66 for each in wide)


def _colour(layer: Layer, learns: bool) -> str:
    if isinstance(layer, Score):
        return LOSS if isinstance(layer, Loss) else METRIC
    return DATA if isinstance(layer, DataLayer) else LEARNS if learns else FIXED


def _port(node: Node, other: Node, neighbours: list[Node]) -> float:
    """Where the edge to `other` meets a box: several edges fan out toward where they go."""
    reach = 0.35 * node.width if len(neighbours) > 1 else 0
    return node.x + max(-reach, min(reach, (other.x - node.x) / 3))
