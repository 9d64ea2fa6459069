"""Training on boxes of large rows: which tops are cut, and where each box lies."""

from collections.abc import Collection, Sequence

from minidl.data.ragged import Shapes
from minidl.graph.shapes import Shape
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
