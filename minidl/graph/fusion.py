"""Fusion: which blobs are kept in memory, and which are computed together in one kernel.

A kernel has at most one *anchor*, a primitive that is not element-wise, and computes element-wise work on its
result before that leaves the registers. Constants, views and cheap maps are computed wherever they are read.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from minidl.graph import primitives as p
from minidl.graph.blob import Blob, made_by, ordered
from minidl.graph.step import Step

_CHEAP = {"copy", "relu", "abs", "add", "subtract", "multiply", "maximum", "less", "less_equal", "equal", "where"}
_RECOMPUTE_UP_TO = 4  # cheap maps: fewer cycles than a trip to memory
_INLINE_UP_TO = 64  # bounds the depth to which a code generator recurses
_RESULTS_UP_TO = 16  # bounds a kernel's code and arguments, however long a layer's unrolled loop is


@dataclass(eq=False)
class Kernel:
    """Computes `results`, all of one shape, element by element and in this order, and stores those in `writes`.

    To find a value, follow `inputs` until a blob in `reads` or an earlier result. Only the first result can be
    an anchor. `reads` has the input of a Reshape, the first input of a Winner, and the inputs of an anchor, except
    that a Reduce may compute its own.
    """

    results: list[Blob]
    reads: list[Blob] = field(default_factory=list)
    writes: list[Blob] = field(default_factory=list)
    level: int = 1

    @property
    def shape(self) -> p.Shape:
        return self.results[0].shape

    @property
    def anchor(self) -> Blob | None:
        return self.results[0] if is_anchor(self.results[0]) else None


@dataclass
class Fused:
    """Kernels in an order in which they can run.

    The blobs in `outputs` and `updates` are written once and never read. That of an update goes straight into
    its variable's memory: every other kernel that reads the old value comes earlier.
    """

    kernels: list[Kernel]
    outputs: dict[str, Blob]
    updates: dict[str, Blob]


def is_anchor(blob: Blob) -> bool:
    return not isinstance(blob.primitive, p.Source | p.Map | p.View | p.Winner)


def is_given(blob: Blob) -> bool:
    """Whether the blob is in memory before the step starts."""
    return isinstance(blob.primitive, p.Feed | p.Variable | p.Table)


def fuse(step: Step, enabled: bool = True, keep: Collection[Blob] = ()) -> Fused:
    """Group a simplified step into kernels. The blobs in `keep` are stored, and start a kernel of their own."""
    outputs = {name: _copy(blob) for name, blob in step.outputs.items()}
    updates = {name: _copy(blob) for name, blob in step.updates.items()}
    ends = [*outputs.values(), *updates.values()]
    order = ordered(ends)
    stored = _choose_stored(order, {*ends, *keep}) if enabled else set(order)

    kernels: list[Kernel] = []
    maker: dict[Blob, Kernel] = {}
    scattered: dict[Kernel, set[Blob]] = defaultdict(set)  # read at other indices than the one being written
    for blob in order:
        if blob not in stored or is_given(blob):
            continue
        leaves = list(_leaves(blob, stored))
        elsewhere = {leaf for leaf, aligned in leaves if not aligned}
        makers = {maker[leaf] for leaf, _ in leaves if leaf in maker}
        level = max((kernel.level for kernel in makers), default=0)
        latest = [kernel for kernel in makers if kernel.level == level]
        # Joining the one kernel that is later than all the other inputs cannot close a cycle.
        joins = len(latest) == 1 and enabled and not is_anchor(blob) and blob not in keep
        if (
            joins
            and len(latest[0].results) < _RESULTS_UP_TO
            and elsewhere.isdisjoint(latest[0].results)
            and not isinstance(latest[0].results[0].primitive, p.Share)
        ):
            kernel = latest[0]
            kernel.results.append(blob)
        else:
            kernel = Kernel([blob], level=level + 1)
            kernels.append(kernel)
        maker[blob] = kernel
        kernel.reads = list(dict.fromkeys(kernel.reads + [x for x, _ in leaves if maker.get(x) is not kernel]))
        scattered[kernel] |= elsewhere

    read = {blob for kernel in kernels for blob in kernel.reads}
    written = read.union(ends)
    for kernel in kernels:
        kernel.writes = [blob for blob in kernel.results if blob in written]
    return Fused(_with_safe_updates(kernels, updates, maker, scattered, read), outputs, updates)


def _copy(blob: Blob) -> Blob:
    with made_by(blob.origin):
        return Blob(p.Map("copy"), blob)


def _choose_stored(order: list[Blob], required: set[Blob]) -> set[Blob]:
    readers: dict[Blob, set[Blob]] = defaultdict(set)
    stored = set(required)
    for blob in order:
        for x in blob.inputs:
            readers[x].add(blob)
        if is_anchor(blob) or is_given(blob) or isinstance(blob.primitive, p.Winner):
            stored.add(blob)
        match blob.primitive:
            case p.Rearrange() | p.Shift() if isinstance(blob.inputs[0].primitive, p.View):
                pass
            case p.Map() | p.Reduce():
                pass
            case _:
                stored.update(blob.inputs)

    cost: dict[Blob, int] = {}
    large_leaves: dict[Blob, set[Blob]] = {}
    for blob in order:
        cost[blob], large_leaves[blob] = 0, set() if isinstance(blob.primitive, p.Constant) else {blob}
        if blob in stored or isinstance(blob.primitive, p.Constant):
            continue
        is_view = isinstance(blob.primitive, p.View)
        is_cheap = is_view or getattr(blob.primitive, "function", None) in _CHEAP
        total = (1 if is_cheap else _RECOMPUTE_UP_TO + 1) + sum(cost[x] for x in set(blob.inputs))
        leaves = {leaf for x in blob.inputs if x.shape == blob.shape for leaf in large_leaves[x]}
        if is_view and p.row_size(blob.inputs[0].shape) >= p.row_size(blob.shape):
            leaves = {blob}
        reader, *others = readers[blob]
        computed_once = not others and (reader.shape == blob.shape or isinstance(reader.primitive, p.Reduce))
        if total > _INLINE_UP_TO or not (is_view or computed_once or (total <= _RECOMPUTE_UP_TO and len(leaves) <= 1)):
            stored.add(blob)
        else:
            cost[blob], large_leaves[blob] = total, leaves
    return stored


def _leaves(root: Blob, stored: set[Blob]) -> Iterator[tuple[Blob, bool]]:
    """The stored blobs that `root` is computed from, and whether each is read at the index being written."""
    pending = [(root, True)]
    seen = set()
    while pending:
        blob, aligned = pending.pop()
        for position, x in enumerate(blob.inputs):
            same_index = isinstance(blob.primitive, p.Map) or (isinstance(blob.primitive, p.Winner) and position == 1)
            visit = (x, aligned and same_index and x.shape == blob.shape)
            if visit not in seen:
                seen.add(visit)
                if x in stored:
                    yield visit
                else:
                    pending.append(visit)


def _with_safe_updates(
    kernels: list[Kernel],
    updates: dict[str, Blob],
    maker: dict[Blob, Kernel],
    scattered: dict[Kernel, set[Blob]],
    read: set[Blob],
) -> list[Kernel]:
    """Order the kernels so that updates can be in place. One that cannot goes through a copy at the end."""
    readers: dict[str, list[tuple[Kernel, Blob]]] = defaultdict(list)
    for kernel in kernels:
        for blob in kernel.reads:
            if isinstance(blob.primitive, p.Variable):
                readers[blob.primitive.name].append((kernel, blob))
    for name, update in updates.items():
        kernel = maker[update]
        if read.isdisjoint(kernel.writes):
            kernel.level = max([kernel.level, *(other.level + 1 for other, _ in readers[name] if other is not kernel)])

    order = sorted(kernels, key=lambda kernel: kernel.level)
    place = {kernel: position for position, kernel in enumerate(order)}
    for name, update in updates.items():
        kernel = maker[update]
        if any(
            variable in scattered[kernel] if other is kernel else place[other] > place[kernel]
            for other, variable in readers[name]
        ):
            updates[name] = _copy(update)
            order.append(Kernel([updates[name]], reads=[update], writes=[updates[name]]))
    return order
