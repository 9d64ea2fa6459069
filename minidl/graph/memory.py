"""Memory planning: buffers whose lifetimes do not overlap share their room."""

import bisect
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
    live: list[tuple[int, int, int]] = []  # start, end, last use; by start
    total = 0
    for key, (size, first, last) in sorted(buffers.items(), key=lambda item: (item[1].first, -item[1].size)):
        start = total
        if reuse:
            live = [entry for entry in live if entry[2] >= first]
            start = 0
            for taken, end, _ in live:
                if start + size <= taken:
                    break
                start = end
            bisect.insort(live, (start, start + size, last))
        offsets[key] = start
        total = max(total, start + size)
    return offsets, total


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
