"""Training on boxes of large rows: which tops are cut, and where each box lies."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from minidl.data import ragged, selection
from minidl.data.extras.foreground import Foreground
from minidl.data.labels import Labels
from minidl.data.ragged import Arrays, Shapes
from minidl.data.storage.column import Column
from minidl.errors import ConfigError, DataError
from minidl.graph.hashing import UNIFORM_BITS, key_of, uniform_bits
from minidl.graph.shapes import Shape, describe
from minidl.graph.sizes import capacity


def cut_axes(shapes: Shapes, patch: Sequence[int], channels_last: Collection[str] = ()) -> dict[str, tuple[int, ...]]:
    """The axes of a row that `patch` applies to, for each top that it cuts.

    They are the last axes of the first top that is larger than the patch, or those before the last if it has its
    `channels_last`. Any other top is cut if it has the same sizes in one of those two places.
    """

    def axes(top: str, after: int) -> tuple[int, ...]:
        stop = len(shapes[top]) - after
        return tuple(range(stop - len(patch), stop)) if stop >= len(patch) else ()

    def sizes(top: str, after: int) -> Shape:
        return tuple(shapes[top][axis] for axis in axes(top, after))

    own = [each for top in shapes if (each := sizes(top, top in channels_last))]
    larger = [each for each in own if any(capacity(n) > most for n, most in zip(each, patch, strict=True))]
    places = [(top, after) for top in shapes for after in (True, top in channels_last)]  # the later one wins
    return {top: axes(top, after) for top, after in places if [sizes(top, after)] == (larger or own)[:1]}


def patched(shapes: Shapes, patch: Sequence[int], channels_last: Collection[str] = ()) -> dict[str, Shape]:
    """The shapes of a row that is cut to the size of `patch`."""
    sizes = {top: dict(zip(axes, patch, strict=True)) for top, axes in cut_axes(shapes, patch, channels_last).items()}
    return {top: tuple(sizes.get(top, {}).get(*each) for each in enumerate(shape)) for top, shape in shapes.items()}


@dataclass(frozen=True)
class Patches:
    """Boxes of `size`, of which the share `foreground` is centred on a label. `axes` are the `cut_axes`."""

    size: tuple[int, ...]
    foreground: float
    channels_last: Collection[str]
    axes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    def fitted(self, columns: Mapping[str, Column], rows: selection.Rows, shapes: Shapes, name: str) -> "Patches":
        """With the axes for these columns, whose whole `rows` have these `shapes`."""
        if not (axes := cut_axes(shapes, self.size, self.channels_last)):
            found = ", ".join(f"{top!r} has {describe(shape)}" for top, shape in shapes.items())
            raise ConfigError(f"{name}: patch={self.size} has more axes than a row of any top: {found}.")
        first = next(iter(axes))
        for top in (top for top in shapes if top not in axes and len(shapes[top]) >= len(self.size)):
            if columns[top].free or columns[first].free:
                numbers = selection.spelled_out(rows)
                ours = columns[first].sizes_of(numbers)[:, axes[first]]
                theirs = columns[top].sizes_of(numbers)[:, -len(self.size) :]
                if 0 < (differs := (ours != theirs).any(axis=1)).mean() <= 0.5:
                    index = differs.argmax()
                    raise DataError(
                        f"{columns[top].where(numbers[index])} has the size {tuple(theirs[index].tolist())}, but that "
                        f"row of {first!r} has {tuple(ours[index].tolist())}, so no patch can be cut alike from both. "
                        "Correct the row or leave it out with rows=."
                    )
        return replace(self, axes=axes)

    def centres(
        self, columns: Mapping[str, Column], rows: selection.Rows, labels: Mapping[str, Labels], name: str
    ) -> Foreground | None:
        """In the first top with class labels that is cut; or else in "label", or in the second that is cut."""
        if not self.foreground:
            return None
        first, *others = self.axes
        if not (found := [top for top in (*labels, "label") if top in self.axes] or others):
            raise ConfigError(
                f"{name} has foreground={self.foreground}, but no top with a label for each position of {first!r}. "
                "Leave it out, or add the masks as a top."
            )
        return Foreground(columns[found[0]], self.axes[found[0]], rows, labels.get(found[0]))

    def clipped(self, top: str, sizes: np.ndarray) -> np.ndarray:
        """The shape of a patch of each row, given that of the row."""
        sizes = sizes.copy()
        sizes[:, self.axes[top]] = np.minimum(sizes[:, self.axes[top]], self.size)
        return sizes

    def read(
        self,
        columns: Mapping[str, Column],
        numbers: np.ndarray,
        seed: int,
        positions: np.ndarray,
        foreground: Foreground | None,
        out: Arrays,
    ) -> None:
        """The patch at each of these `positions` in training's sequence of rows. A resumed run counts on it."""
        first, rank = next(iter(out)), len(self.size)
        sizes = columns[first].sizes_of(numbers)[:, self.axes[first]]
        draws, spare = _uniform(key_of(int(seed), "patches"), positions, rank + 2), np.maximum(sizes - self.size, 0)
        corners = (draws[:, :rank] * (spare + 1)).astype(np.int64)
        for index in np.flatnonzero(draws[:, rank] < self.foreground):
            if foreground and len(found := foreground.of(int(numbers[index]))):
                centre = np.unravel_index(found[int(draws[index, -1] * len(found))], sizes[index])
                corners[index] = np.clip(centre - np.array(self.size) // 2, 0, spare[index])
        for top, room in out.items():
            shapes = self.clipped(top, columns[top].sizes_of(numbers))
            starts = np.zeros_like(shapes)
            starts[:, self.axes[top]] = corners
            boxes = [tuple(map(slice, *each)) for each in zip(starts.tolist(), (starts + shapes).tolist(), strict=True)]
            if room.dtype == ragged.RAGGED:
                room[...] = ragged.of(np.empty(shape, columns[top].dtype) for shape in shapes.tolist())
            columns[top].take_boxes(numbers, boxes, ragged.rows_of(room))


def _uniform(key: int, positions: np.ndarray, count: int) -> np.ndarray:
    """`count` numbers in [0, 1) for each position, with 48 bits: an axis may be longer than 2**24."""
    high, low = (each.astype(np.uint32)[:, None] for each in np.divmod(positions, 2**32))
    bits = uniform_bits(key, high, low, np.arange(2 * count, dtype=np.uint32))
    return (bits[:, :count] + bits[:, count:] / 2**UNIFORM_BITS) / 2**UNIFORM_BITS
