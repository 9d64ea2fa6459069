"""A large convolution goes through Winograd's transforms and its product a band of tiles at a time.

The transformed blobs are up to 2.25 times the size of the plain ones. This way they never exist whole, and each band
is still in the cache when the next kernel reads it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from minidl.backends.cpu.code import Loop
from minidl.backends.cpu.partition import MOST_GROUPS
from minidl.backends.cpu.processor import PRIVATE_CACHE
from minidl.backends.cpu.winograd import Winograd
from minidl.graph import Blob, Shape
from minidl.graph.fusion import Fused, Kernel
from minidl.graph.primitives import Convolution
from minidl.graph.shapes import ceil_div, row_size

_IN_A_ROW = 8
_POSITIONS, _IN_A_TILE = 48, 8  # in a band, to make up for fetching the weight; and to fill a product's tile


class Band(NamedTuple):
    """The loop over the tiles along one axis of the blobs, whose step is the tiles of a band."""

    axis: int
    tiles: Loop

    def per_tile(self, transformed: Blob) -> int:
        return transformed.shape[self.axis] // self.tiles.size


@dataclass(eq=False, kw_only=True)
class BandKernel(Kernel):
    """Runs `body` on each band. Its one result is the product. Only a band of each of `temporaries` is stored."""

    body: list[Kernel]
    bands: tuple[Band, ...]
    temporaries: dict[Blob, Shape]


def temporaries(kernel: Kernel) -> dict[Blob, Shape]:
    return kernel.temporaries if isinstance(kernel, BandKernel) else {}


def choose_bands(way: Winograd, convolution: Convolution, rows: int) -> tuple[Band, ...]:
    """Nothing if a whole row does well, or if a weight gradient's partial sums would outweigh what bands save."""
    sizes = [row_size(way.to(role).result(convolution.shapes[role])) for role in "xwy"]
    if convolution.roles[2] == "w" and 2 * MOST_GROUPS * sizes[1] > rows * (sizes[0] + sizes[2]):
        return ()
    counts = [int(way.tiles(each)) for each in way.filters]
    positions = sizes[2] // (
        convolution.filters * prod(counts) * prod(each.points for each in way.filters)
    )  # for each tile
    fitting = PRIVATE_CACHE * prod(counts) // (sizes[0] + sizes[2])
    tiles = max(fitting, ceil_div(_POSITIONS * (1 + (sizes[1] > PRIVATE_CACHE)), positions))
    if convolution.roles[2] == "y" and rows == 1 and sizes[1] <= PRIVATE_CACHE // 2:
        # Threads share the row. With bands, only their edges pass between threads.
        tiles = min(tiles, max(prod(counts) // _IN_A_ROW, ceil_div(_IN_A_TILE, positions)))
    if way.is_cut or 3 * tiles > 2 * prod(counts):
        return ()
    bands = []
    for each, count in reversed(list(zip(way.filters, counts, strict=True))):
        bands.append(Band(2 + each.axis, Loop(f"o{each.axis}", count, _even(count, max(1, tiles)))))
        tiles //= count
    return tuple(reversed(bands))


def _even(count: int, about: int) -> int:
    """A shorter last band is more code."""
    near = (step for step in range(about, about * 2 // 3, -1) if count % step == 0)
    return next(near, ceil_div(count, ceil_div(count, about)))


def _one_band(x: Blob, bands: tuple[Band, ...]) -> Shape:
    sizes = {band.axis: band.per_tile(x) * band.tiles.step for band in bands}
    return tuple(sizes.get(axis, size) for axis, size in enumerate(x.shape))


def banded(fused: Fused, products: Mapping[Blob, tuple[Band, ...]]) -> Fused:
    """With each of `products` in one kernel with the transforms of rows around it."""
    maker = {blob: kernel for kernel in fused.kernels for blob in kernel.writes}
    reader = {blob: kernel for kernel in fused.kernels for blob in kernel.reads}
    replaced: dict[Kernel, BandKernel | None] = {}
    for product, bands in products.items():
        temporaries = [x for x in (*product.inputs, product) if x.has_rows]
        body = [
            *(maker[x] for x in product.inputs if x.has_rows),
            maker[product],
            *[reader[product]] * product.has_rows,
        ]
        replaced |= dict.fromkeys(body)
        replaced[body[-1]] = BandKernel(
            [product],
            list(dict.fromkeys(x for kernel in body for x in kernel.reads if x not in temporaries)),
            body[-1].writes,
            body=body,
            bands=bands,
            temporaries={x: _one_band(x, bands) for x in temporaries},
        )
    return Fused(
        [new for kernel in fused.kernels if (new := replaced.get(kernel, kernel))], fused.outputs, fused.updates
    )
