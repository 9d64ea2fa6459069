"""Pictures of rows: signals, images, volumes or a table's columns, with masks or an explanation over them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.pictures.plots import BLUE, MOST_POINTS, MOST_TILES, new_figure, plain

MOST_COLUMNS = 15  # of a table
MOST_CLASSES_NAMED = 20
RED = "#c53030"

Paint = Callable[[np.ndarray], np.ndarray]  # from values to colours with alpha, on a new last axis


class Row(NamedTuple):
    title: str
    values: np.ndarray  # (channels, *spatial)
    over: np.ndarray | None = None  # likewise, with as many channels or one


def plot_batch(rows: Sequence[Row], title: str, masks: Sequence[Any]) -> Any:
    """`over` has the number of each position's mask among `masks`, from 1; or 0 for none, or -1 where it is ignored."""

    def paint(numbers: np.ndarray) -> np.ndarray:
        from matplotlib import colormaps

        few = len(masks) <= 10
        colours = colormaps["tab10"](numbers.astype(int) - 1) if few else colormaps["hsv"](numbers * 0.618 % 1)
        colours[numbers < 0] = 0.5
        colours[..., 3] = 0.5 * (numbers != 0)
        return colours

    figure = _panels(rows, title, paint)
    from matplotlib.patches import Patch

    if drawn := [row.over for row in rows if row.over is not None]:
        numbers = np.setdiff1d(np.concatenate([np.unique(each) for each in drawn]), 0)[:MOST_CLASSES_NAMED]
        names = [plain(masks[int(number) - 1]) if number > 0 else "ignored" for number in numbers]
        handles = [Patch(color=colour) for colour in paint(numbers)]
        legend = figure.legend(handles, names, loc="outside lower center", ncols=5, frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


def plot_explanation(rows: Sequence[Row], title: str) -> Any:
    """Each row has its own scale, which leaves out the most extreme values: they would make all others pale."""

    def scaled(row: Row) -> Row:
        assert row.over is not None
        over = row.over if _is_lines(row) else row.over.sum(0, keepdims=True)
        return row._replace(over=over / (np.quantile(abs(over[over != 0]), 0.99) if over.any() else 1))

    def paint(shares: np.ndarray) -> np.ndarray:
        colours = np.where(shares[..., None] > 0, [0.9, 0.1, 0.1, 0], [0.1, 0.4, 0.95, 0])
        colours[..., 3] = 0.7 * np.minimum(abs(shares), 1)
        return colours

    return _panels(list(map(scaled, rows)), f"{title}: red raises the score, blue lowers it", paint)


def plot_columns(rows: Sequence[Row], title: str, names: Sequence[str]) -> Any:
    """For each row of a table, a bar for each of the columns that count most."""
    count = min(len(names), MOST_COLUMNS)
    figure, panels = _grid(len(rows), 2, 5.0, 0.8 + 0.22 * count, title)
    for axes, row in zip(panels, rows, strict=True):
        values, owed = row.values.ravel(), np.ravel(row.over)  # type: ignore[arg-type]
        order = np.argsort(-abs(owed), kind="stable")[:count][::-1]
        axes.barh(range(count), owed[order], color=np.where(owed[order] > 0, RED, BLUE))
        axes.set_yticks(range(count), [f"{plain(names[k])} = {values[k]:.4g}" for k in order], parse_math=False, size=9)
        axes.axvline(0, color="black", linewidth=0.6)
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.set_title(row.title, parse_math=False, loc="left", fontsize=10)
    return figure


def _grid(count: int, columns: int, width: float, height: float, title: str) -> tuple[Any, list[Any]]:
    lines, columns = math.ceil(count / columns), min(count, columns)
    figure = new_figure(max(6, width * columns), 0.6 + height * lines)
    figure.suptitle(title, parse_math=False, fontsize=10)
    return figure, [figure.add_subplot(lines, columns, number + 1) for number in range(count)]


def _is_lines(row: Row) -> bool:
    return row.values.ndim == 2 and len(row.values) <= MOST_TILES


def _panels(rows: Sequence[Row], title: str, paint: Paint) -> Any:
    (channels, *space), is_lines = rows[0].values.shape, _is_lines(rows[0])
    if len(space) == 3:
        rows = [view for row in rows for view in _slices(row)]
    if len(space) == 1:
        figure, panels = _grid(len(rows), 2, 5.5, 1.1 + 0.3 * min(channels, 8), title)
    else:
        title += f" (the first of {channels} channels)" * (channels not in (1, 3))
        figure, panels = _grid(len(rows), 6 if len(space) == 3 else 4, 2.2, 2.4, title)
        rows = [row._replace(values=row.values[: 3 if channels == 3 else 1]) for row in rows]
    peers = np.concatenate([row.values for row in rows], axis=1 if is_lines else None)  # all share one scale
    limits = (np.fmin.reduce(peers, 1), np.fmax.reduce(peers, 1)) if is_lines else np.nanquantile(peers, [0.001, 0.999])
    for axes, row in zip(panels, rows, strict=True):
        axes.set_title(row.title, parse_math=False, loc="left", fontsize=9)
        (_lines if is_lines else _image)(axes, row, paint, *limits)
    return figure


def _slices(row: Row) -> list[Row]:
    """One across each axis of a volume: where most lies over it, or else in the middle."""
    weight, views = None if row.over is None or not row.over.any() else abs(row.over[0]), []
    for axis, size in enumerate(row.values.shape[1:]):
        at = size // 2 if weight is None else int(weight.sum(tuple({0, 1, 2} - {axis})).argmax())
        place = ", ".join(str(at) if each == axis else ":" for each in range(3))
        over = None if row.over is None else row.over.take(at, axis + 1)
        views.append(Row(f"{row.title * (axis == 0)}\n[{place}]", row.values.take(at, axis + 1), over))
    return views


def _image(axes: Any, row: Row, paint: Paint, low: Any, high: Any) -> None:
    """A signal of many channels is an image too, with a line of pixels for each."""
    values = row.values if row.values.ndim == 3 else row.values[None]
    shades = np.clip((np.moveaxis(values, 0, -1) - low) / (high - low or 1), 0, 1)
    height, width = values.shape[1:]
    options = {"aspect": "equal" if row.values.ndim == 3 and width < 4 * height < 16 * width else "auto"}
    axes.imshow(shades if len(values) == 3 else shades[..., 0], cmap="gray", vmin=0, vmax=1, **options)
    if row.over is not None:
        over = np.broadcast_to(row.over[0], (height, width))
        axes.imshow(paint(over), interpolation="nearest", **options)
    axes.set(xticks=[], yticks=[])


def _lines(axes: Any, row: Row, paint: Paint, low: Any, high: Any) -> None:
    """Each channel has a band of its own, from the top down."""
    channels, length = row.values.shape
    heights = 0.9 * (row.values - low[:, None]) / np.where(high > low, high - low, 1)[:, None]
    axes.plot((np.arange(channels)[:, None] + 0.45 - heights).T, color="black", linewidth=0.8)
    box = -0.5, length - 0.5, channels - 0.5, -0.5
    if row.over is not None:
        smooth = "antialiased" if length > MOST_POINTS // 4 else "nearest"
        axes.imshow(paint(row.over), extent=box, aspect="auto", interpolation=smooth)
    axes.set(xlim=box[:2], ylim=box[2:], yticks=range(channels * (channels > 1)))
    axes.tick_params(labelsize=8)
