"""Convolutions, inner products and matrix products, each as the loops and indices of a `Contraction`.

A convolution's loops are "g" groups, "r" rows, "c" channels and "f" filters of a group, and on each spatial axis "o"
output positions and "t" taps.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from minidl.errors import ShapeError
from minidl.graph.index import ZERO, Index, Nest
from minidl.graph.primitives import Contraction, Convolution
from minidl.graph.shapes import ROWS, Shape, describe

Labels = Sequence[Hashable]


def convolution(geometry: Convolution, a: Shape, b: Shape) -> Contraction:
    window, groups = geometry.window, geometry.groups
    if geometry.channels % groups or geometry.filters % groups:
        raise ShapeError(f"{groups} groups do not divide {geometry.channels} channels and {geometry.filters} filters.")
    *expected, shape = (geometry.shapes[role] for role in geometry.roles)
    if [a, b] != expected:
        raise ShapeError(f"the convolution needs {_both(*expected)}, and got {_both(a, b)}.")

    channels, filters, axes = geometry.channels // groups, geometry.filters // groups, range(window.rank)
    g, r, c, f = map(Index.of, "grcf")
    outs, taps = ([Index.of(f"{letter}{axis}") for axis in axes] for letter in "ot")
    positions = {
        "x": (r, g * channels + c, *window.inputs(outs, taps)),
        "w": (g * filters + f, c, *taps),
        "y": (r, g * filters + f, *outs),
    }
    spatial = [loop for axis in axes for loop in [(f"o{axis}", window.out[axis]), (f"t{axis}", window.kernel[axis])]]
    loops = (("g", groups), ("r", ROWS), *spatial, ("c", channels), ("f", filters))
    return Contraction(shape, Nest(loops, *(positions[role] for role in geometry.roles)), geometry)


def inner_product(x: Shape, weight: Shape) -> Contraction:
    """`(rows, *inputs)` and `(outputs, *inputs)` give `(rows, outputs)`."""
    if len(weight) < 2 or ROWS in weight or x != (ROWS, *weight[1:]):
        raise ShapeError(f"an inner product needs (rows, *inputs) and (outputs, *inputs), and got {_both(x, weight)}.")
    spatial = [(f"t{axis}", size) for axis, size in enumerate(x[2:])]
    r, c, f, *taps = map(Index.of, ["r", "c", "f", *dict(spatial)])
    loops = (("r", ROWS), *spatial, ("c", x[1]), ("f", weight[0]))
    return Contraction((ROWS, weight[0]), Nest(loops, (r, c, *taps), (f, c, *taps), (r, f)))


def einsum(a: Shape, a_labels: Labels, b: Shape, b_labels: Labels, labels: Labels) -> Contraction:
    """Axes with the same label run together, unless one has size 1 and repeats. Those not in `labels` are summed."""
    sizes: dict[Hashable, int] = {}
    for label, size in zip([*a_labels, *b_labels], a + b, strict=True):
        if size != 1 and sizes.setdefault(label, size) != size:
            raise ShapeError(f"{_both(a, b)} cannot be multiplied so: axes that run together differ in size.")
    shape = tuple(sizes.get(label, 1) for label in labels)
    if ROWS in shape[1:] or list(sizes.values()).count(ROWS) > 1:
        raise ShapeError(f"{_both(a, b)} cannot be multiplied so: rows stay first, and never meet other rows.")

    def is_inner(label: Hashable) -> tuple[bool, bool]:
        return sizes[label] != ROWS, not (label in a_labels and label in b_labels and label in labels)

    names = {label: "r" if sizes[label] == ROWS else f"i{n}" for n, label in enumerate(sorted(sizes, key=is_inner))}
    positions = (
        tuple(ZERO if size == 1 else Index.of(names[label]) for label, size in zip(*axes, strict=True))
        for axes in [(a_labels, a), (b_labels, b), (labels, shape)]
    )
    return Contraction(shape, Nest(tuple((name, sizes[label]) for label, name in names.items()), *positions))


def matmul(a: Shape, b: Shape) -> Contraction:
    """As NumPy's `@`."""
    if not a or not b or a[-1] != b[-min(2, len(b))]:
        raise ShapeError(f"{describe(a)} @ {describe(b)} needs (…, m, k) and (…, k, n), with the same k.")
    m, n, batch = ["m"] * (len(a) > 1), ["n"] * (len(b) > 1), range(2 - max(len(a), len(b)), 0)
    return einsum(a, [*range(2 - len(a), 0), *m, "k"], b, [*range(2 - len(b), 0), "k", *n], [*batch, *m, *n])


def transposed(product: Contraction, side: int, shape: Shape) -> Contraction:
    """The result and input `side`, which has `shape`, change places. That is the gradient of this input."""
    order = (2, 1, 0) if side == 0 else (0, 2, 1)
    positions, geometry = (product.nest.a, product.nest.b, product.nest.out), product.convolution
    if geometry:
        geometry = replace(geometry, roles="".join(geometry.roles[each] for each in order))
    return Contraction(shape, Nest(product.nest.loops, *(positions[each] for each in order)), geometry)


def _both(a: Shape, b: Shape) -> str:
    return f"{describe(a)} and {describe(b)}"
