"""Memory planning: buffers whose lifetimes do not overlap share their room."""

import bisect
import heapq
import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

from minidl.errors import BackendError
from minidl.graph.blob import Blob
from minidl.graph.shapes import describe

Key = TypeVar("Key", bound=Hashable)


class Lifetime(NamedTuple):
    """A buffer of `size` that is in use from time `first` to time `last`, both included."""

    size: int
    first: int
    last: int


def place(buffers: Mapping[Key, Lifetime], reuse: bool = True) -> tuple[dict[Key, int], int]:
    """An offset for each buffer, and the room that they need in all. Offsets are sums of sizes, so stay aligned."""
    offsets: dict[Key, int] = {}
    free: list[tuple[int, float]] = [(0, math.inf)]  # start and end, in order
    live: list[tuple[int, int, int]] = []  # a heap of last use, start and end
    for key, (size, first, last) in sorted(buffers.items(), key=lambda item: (item[1].first, -item[1].size)):
        while live and live[0][0] < first:
            _release(free, *heapq.heappop(live)[1:])
        at, (start, end) = next((at, gap) for at, gap in enumerate(free) if gap[0] + size <= gap[1])
        free[at : at + 1] = [(start + size, end)] * (start + size < end)
        offsets[key] = start
        if reuse and size:
            heapq.heappush(live, (last, start, start + size))
    return offsets, max((offsets[key] + each.size for key, each in buffers.items()), default=0)


def _release(free: list[tuple[int, float]], start: int, end: float) -> None:
    """Merges the range with the free ones that it touches."""
    low = high = bisect.bisect(free, (start, end))
    if low and free[low - 1][1] == start:
        low, start = low - 1, free[low - 1][0]
    if free[high][0] == end:
        high, end = high + 1, free[high][1]
    free[low:high] = [(start, end)]


def too_large(needed: int, available: int, bytes_by_blob: Mapping[Blob, int], where: str) -> BackendError:
    """The error for a program that does not fit in `where`, with its largest blobs."""
    largest = sorted(bytes_by_blob.items(), key=lambda item: -item[1])[:5]
    lines = [
        f"  {size / 1e9:8.2f} GB  {describe(blob.shape)} in {blob.origin.layer!r} ({blob.origin.part})"
        for blob, size in largest
    ]
    return BackendError(
        f"This net needs {needed / 1e9:.2f} GB of {where}, and {available / 1e9:.2f} GB is available. "
        "Its largest blobs:\n" + "\n".join(lines) + "\nUse a smaller batch_size, fewer filters, or pool earlier."
    )
