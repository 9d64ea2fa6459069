"""Plots, as matplotlib figures. They use no pyplot, so they need no display and leave nothing open."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from minidl.atomic import replacing
from minidl.errors import ConfigError, did_you_mean, import_extra
from minidl.layers import InnerProduct, Layer
from minidl.layers.counting import SparseMatrix
from minidl.text import escaped, shortened
from minidl.wiring import Graph

FORMATS = (".svg", ".png", ".pdf")
MOST_POINTS = 2000
MOST_CLASSES_DRAWN = 500  # beyond that, neighbouring classes share a pixel
MOST_CLASSES_NAMED = 50
MOST_CLASSES_COUNTED = 20
MOST_FILTERS = 64
MOST_TILES = 12  # of one filter's channels or slices, or of the labels in a row
BLUE, ORANGE = "#2b6cb0", "#dd6b20"


def plain(name: object) -> str:
    """A user's name, short enough for a picture and with its control characters spelled out."""
    return shortened(escaped(str(name)), 48)


def new_figure(width: float, height: float, layout: Any = "constrained") -> Any:
    import_extra("matplotlib", "plots")
    from minidl.pictures.figure import Figure

    return Figure(figsize=(width, height), layout=layout)


def save_figure(figure: Any, path: Path, dpi: float = 120, reads: Sequence[Path] = ()) -> None:
    with replacing(path, ConfigError, reads=reads) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=dpi)


def plot_history(
    loss: np.ndarray, iterations: np.ndarray, validation: Mapping[str, np.ndarray], loss_name: str = "loss"
) -> Any:
    """The validation score called `loss_name` shares the training loss's panel; each other gets its own."""
    if not len(loss) and not validation:
        raise ConfigError("The history is empty. Call solve first.")
    others = [name for name in validation if name != loss_name]
    columns = min(3, 1 + len(others))
    rows = math.ceil((1 + len(others)) / columns)
    figure = new_figure(4.6 * columns, 3.2 * rows)
    panels = {name: figure.add_subplot(rows, columns, k + 1) for k, name in enumerate([loss_name, *others])}
    if len(loss):
        starts = np.arange(0, len(loss), math.ceil(len(loss) / MOST_POINTS))
        band = np.minimum.reduceat(loss, starts), np.maximum.reduceat(loss, starts)  # so that no spike is lost
        panels[loss_name].plot(starts.repeat(2), np.column_stack(band).ravel(), color=BLUE, alpha=0.2, linewidth=0.7)
        starts = np.arange(0, len(loss), math.ceil(len(loss) / 100))
        sizes = np.diff(starts, append=len(loss))
        means = np.add.reduceat(loss, starts) / sizes
        panels[loss_name].plot(starts + (sizes - 1) / 2, means, color=BLUE, label="training")
        if loss.min() > 0 and means.max() > 10 * means.min():
            panels[loss_name].set_yscale("log")
    for name, scores in validation.items():
        marker = "o" if len(scores) <= 50 else ""
        panels[name].plot(iterations, scores, marker=marker, markersize=4, color=ORANGE, label="validation")
    for name, axes in panels.items():
        last = f": {validation[name][-1]:.4g} at the last validation" if name in validation else ""
        axes.set_title(plain(name) + last, parse_math=False, loc="left", fontsize=11)
        axes.set_xlabel("iteration")
        axes.locator_params("x", integer=True, nbins=6)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    panels[loss_name].legend(frameon=False, loc="upper right")
    return figure


def plot_confusion(matrices: Mapping[str, Any], classes: Mapping[str, Sequence[Any]]) -> Any:
    """A panel for each label blob; for one with several labels in a row, for each of its first labels."""
    if not matrices:
        raise ConfigError("The report has no confusion matrix: the net scores no classes.")
    panels = []
    for blob, matrix in matrices.items():
        title = f"{plain(blob)}: " * (len(matrices) > 1)
        if matrix.ndim == 2:
            panels.append((title, matrix, classes[blob]))
        else:
            labels = zip(classes[blob], matrix[:MOST_TILES], strict=False)
            panels += [(f"{title}label {plain(name)}: ", each, ("no", "yes")) for name, each in labels]
    side = min(9.0, max(3.6, 1.2 + 0.42 * max(len(names) for _, _, names in panels)))
    rows, columns = math.ceil(len(panels) / 4), min(4, len(panels))
    figure = new_figure((side + 0.9) * columns, side * rows)
    for number, panel in enumerate(panels, 1):
        _confusion(figure.add_subplot(rows, columns, number), *panel)
    return figure


def _confusion(axes: Any, title: str, matrix: Any, classes: Sequence[Any]) -> None:
    """Colour is the share of the true class, so a rare class shows as clearly as a common one."""
    count, side = len(classes), min(len(classes), MOST_CLASSES_DRAWN)
    cells = matrix.cells if isinstance(matrix, SparseMatrix) else np.c_[np.argwhere(matrix), matrix[matrix != 0]]
    pixels = np.zeros((side, side))
    np.add.at(pixels, tuple(cells[:, :2].T * side // count), cells[:, 2])
    shares = pixels / np.maximum(pixels.sum(1, keepdims=True), 1)
    image = axes.imshow(100 * shares, cmap="Blues", vmin=0, vmax=100, extent=(-0.5, count - 0.5, count - 0.5, -0.5))
    axes.figure.colorbar(image, label="% of the true class", shrink=0.8)
    if count <= MOST_CLASSES_NAMED:
        names = [plain(each) for each in classes]
        slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if max(map(len, names)) > 3 else {}
        axes.set_xticks(range(count), names, parse_math=False, **slant)
        axes.set_yticks(range(count), names, parse_math=False)
    for true, predicted, cases in cells if count <= MOST_CLASSES_COUNTED else ():
        colour = "white" if shares[true, predicted] > 0.55 else "black"
        axes.text(predicted, true, str(cases), ha="center", va="center", c=colour, size=8)
    right = f"{matrix.diagonal().sum():,} of {matrix.sum():,} right"
    axes.set_title(title + right, parse_math=False, loc="left", fontsize=11)
    axes.set(xlabel="predicted class", ylabel="true class")


def plot_filters(layers: Sequence[Layer], graph: Graph, values: Mapping[str, np.ndarray], name: str | None) -> Any:
    weights = {user: each for key, each in graph.parameters.items() if key.endswith("/weight") for user in each.layers}
    layer = next((each for each in layers if each.name in weights and name in (each.name, None)), None)
    if layer is None:
        raise ConfigError(f"No layer{f' named {name!r}' if name else ''} has weights. {did_you_mean(name, weights)}")
    weight = values[weights[layer.name].name].reshape(weights[layer.name].blob.shape)
    if isinstance(layer, InnerProduct) and weight.ndim < 5 and (weight.ndim == 2 or weight.shape[1] > 4):
        weight = weight[:, None]  # its input has no channel axis
    return _filters(weight, layer.name)


def _filters(weight: np.ndarray, layer: str) -> Any:
    """`weight` is `(filters, channels, *kernel)`. All filters share one scale, with zero in its middle."""
    total, limit = len(weight), float(np.abs(weight).max()) or 1.0
    cut = weight[:MOST_FILTERS, :MOST_TILES]
    in_colour = cut.ndim == 4 and cut.shape[1] == 3
    if cut.ndim == 3:
        shape, note = (1.0, 1.5), "a line for each channel" * (cut.shape[1] > 1)
    elif in_colour:
        cut = np.moveaxis(0.5 + cut / (2 * limit), 1, -1)
        shape, note = cut.shape[1:3], "channels as red, green and blue"
    else:
        note = "slices side by side" if cut.ndim == 5 else "channels side by side" * (cut.shape[1] > 1)
        tiles = cut[:, :, :MOST_TILES] if cut.ndim == 5 else cut[:, None]
        tiles = np.pad(tiles, [(0, 0)] * 3 + [(0, 1)] * 2, constant_values=np.nan).transpose(0, 1, 3, 2, 4)
        cut = tiles.reshape(len(tiles), -1, tiles.shape[3] * tiles.shape[4])[:, :-1, :-1]
        shape = cut.shape[1:]
    aspect = min(8.0, max(0.25, shape[1] / shape[0]))
    columns = min(len(cut), max(1, round(math.sqrt(2.5 * len(cut) / aspect))))
    columns = next((each for each in (columns, columns + 1, columns - 1) if each and len(cut) % each == 0), columns)
    rows, width = math.ceil(len(cut) / columns), min(8.0, max(5.5, 0.9 * aspect * columns))
    figure = new_figure(width, min(12, 0.4 + rows * (0.15 + min(1.5, width / columns / aspect))))
    figure.get_layout_engine().set(w_pad=0.12 if "side" in note else 0.04)  # wider than the gaps within a filter
    for number, values in enumerate(cut, 1):
        axes = figure.add_subplot(rows, columns, number, xticks=[], yticks=[])
        axes.set_title(str(number - 1), fontsize=7, pad=2, color="#4a5568")
        axes.spines[:].set_color("#cbd2d9")
        if weight.ndim == 3:
            axes.axhline(0, color="#cbd2d9", linewidth=0.8)
            axes.plot(values.T, marker="." * (values.shape[1] < 16))
            axes.set_ylim(-1.1 * limit, 1.1 * limit)
        else:
            axes.imshow(values, **({} if in_colour else {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}))
    counted = f"{total} filters" if len(cut) == total else f"the first {len(cut)} of {total} filters"
    note += f" (the first {MOST_TILES})" * (max(weight.shape[1 : max(2, weight.ndim - 2)]) > MOST_TILES)
    title = ", ".join(filter(None, [f"{plain(layer)}: {counted}", f"within ±{limit:.2g}", note]))
    figure.suptitle(title, parse_math=False, fontsize=10)
    return figure
