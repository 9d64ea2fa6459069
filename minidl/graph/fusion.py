"""Fusion: which blobs are kept in memory, and which are computed together in one kernel.

A kernel has at most one *anchor*, a primitive that is not element-wise, and computes element-wise work on its
result before that leaves the registers. Constants, views and cheap maps are computed wherever they are read.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from minidl.graph import primitives as p
from minidl.graph.blob import Blob, made_by, ordered
from minidl.graph.recomputing import RECOMPUTE
from minidl.graph.scans import Loop, with_loops
from minidl.graph.shapes import Shape, row_size
from minidl.graph.sizes import Extent
from minidl.graph.step import Step

_CHEAP = {
    "copy",
    "relu",
    "abs",
    "add",
    "subtract",
    "multiply",
    "maximum",
    "less",
    "less_equal",
    "equal",
    "where",
    "mask",
}
_RECOMPUTE_UP_TO = 4  # cheap maps: fewer cycles than a trip to memory
_INLINE_UP_TO = 64  # bounds the depth to which a code generator recurses
_JOIN_UP_TO = 56  # bounds a kernel's code, which a tile repeats for each of its vectors
_RESULTS_UP_TO = 16  # bounds its arguments

COPIES = p.Carry | p.Final | p.Stack
"""To a kernel, each of these is a copy of its first input. A `Stack` is stored at the present time of its last axis."""

Key = TypeVar("Key", bound=Hashable)


@dataclass(eq=False)
class Kernel:
    """Computes `results`, all of one shape, element by element and in this order, and stores those in `writes`.

    To find a value, follow `inputs` until a blob in `reads` or an earlier result. Only the first result can be
    an anchor. `reads` has the input of a Reshape, the first input of an Argmax, and the inputs of an anchor, except
    that a Reduce may compute its own. A ScatterAdd or an AllReduce is alone in its kernel.
    """

    results: list[Blob]
    reads: list[Blob] = field(default_factory=list)
    writes: list[Blob] = field(default_factory=list)
    level: int = 1

    @property
    def shape(self) -> Shape:
        first = self.results[0]
        return first.shape[:-1] if isinstance(first.primitive, p.Stack) else first.shape

    @property
    def anchor(self) -> Blob | None:
        return self.results[0] if is_anchor(self.results[0]) else None

    @property
    def is_late(self) -> bool:
        return self.results[0].origin.part == RECOMPUTE


@dataclass(eq=False, kw_only=True)
class ScanKernel(Kernel):
    """Runs `before`, then `body` at each time, then `after`. Its one result is the `Recurrence`.

    `carries` has the blob that gives each carry its next value: that one is written into the carry's memory. `reads`
    has what the kernels read from outside, and `writes` all else that they write.
    """

    scan: p.Scan
    before: list[Kernel]
    body: list[Kernel]
    after: list[Kernel]
    carries: dict[Blob, Blob]

    @property
    def kernels(self) -> list[Kernel]:
        return [*self.before, *self.body, *self.after]

    @property
    def by_rows(self) -> bool:
        """Whether each row can go through all of time on its own."""
        return all(kernel.results[0].has_rows for kernel in self.kernels)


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
    return not isinstance(blob.primitive, p.Source | p.Map | p.View | p.Argmax | COPIES)


def is_given(blob: Blob) -> bool:
    """Whether the blob is in memory before the step starts."""
    return isinstance(blob.primitive, p.Feed | p.Variable | p.Table)


def fuse(step: Step, enabled: bool = True, keep: Collection[Blob] = ()) -> Fused:
    """Group an optimized step into kernels. The blobs in `keep` are stored, and start a kernel of their own."""
    outputs = {name: _copy(blob) for name, blob in step.outputs.items()}
    updates = {name: _copy(blob) for name, blob in step.updates.items()}
    ends = [*outputs.values(), *updates.values()]
    hints = list(dict.fromkeys(x for blob in ordered(ends) for x in row_sizes(blob)))
    order = ordered([*hints, *ends])
    stored = _choose_stored(order, {*ends, *keep, *hints}) if enabled else set(order)
    grouping = _Grouping(stored, lambda blob: enabled and blob not in keep)
    grouping.add(with_loops(order), set(ends))
    kernels = grouping.with_safe_updates(updates, lambda x: x.primitive.name if type(x.primitive) is p.Variable else "")
    return Fused(kernels, outputs, updates)


def _copy(blob: Blob) -> Blob:
    with made_by(blob.origin):
        return Blob(p.Map("copy"), blob)


def operands(blob: Blob) -> Sequence[Blob]:
    return blob.inputs[:1] if isinstance(blob.primitive, COPIES) else blob.inputs


def row_sizes(blob: Blob) -> list[Blob]:
    """The blobs that say where each row of this one ends, and of those that it is computed from."""
    shapes = [blob.shape, *(x.shape for x in blob.inputs if is_anchor(blob)), (blob.scan.length,) if blob.scan else ()]
    return list(dict.fromkeys(size.sizes for shape in shapes for size in shape if isinstance(size, Extent)))


def _slight(blob: Blob) -> int:
    """The cost up to which each reader computes the blob for itself. What is recomputed is so to save memory."""
    return 3 * _RECOMPUTE_UP_TO if blob.origin.part == RECOMPUTE else _RECOMPUTE_UP_TO


def _cost(blob: Blob) -> int:
    """Of computing one element from its inputs, in cheap maps."""
    if isinstance(blob.primitive, p.Map):
        return 1 if blob.primitive.function in _CHEAP else _slight(blob) + 1
    return _slight(blob) + 1 if isinstance(blob.primitive, p.Uniform) else int(isinstance(blob.primitive, p.View))


def _choose_stored(order: list[Blob], required: set[Blob]) -> set[Blob]:
    readers: dict[Blob, set[Blob]] = defaultdict(set)
    stored = set(required)
    for blob in order:
        for x in blob.inputs:
            readers[x].add(blob)
            if blob.scan and not x.scan and not isinstance(x.primitive, p.Constant | p.View):
                stored.add(x)  # or it would be computed at each time
        if is_anchor(blob) or is_given(blob) or isinstance(blob.primitive, p.Argmax | COPIES):
            stored.add(blob)
        match blob.primitive:
            case p.Rearrange() | p.Slice() | p.Current() if isinstance(blob.inputs[0].primitive, p.View):
                pass
            case p.Slice() if blob.origin.part == RECOMPUTE:
                pass
            case p.Map() | p.Reduce() | p.Recurrence() | p.Carry() | p.Stack():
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
        total = _cost(blob) + sum(cost[x] for x in set(blob.inputs))
        leaves = {leaf for x in blob.inputs if x.shape == blob.shape for leaf in large_leaves[x]}
        if is_view and row_size(blob.inputs[0].shape) >= row_size(blob.shape):
            leaves = {blob}
        reader, *others = readers[blob]
        reads_once = reader.shape == blob.shape or isinstance(reader.primitive, p.Reduce | p.Recurrence | p.Stack)
        is_slight = is_view or (total <= _slight(blob) and len(leaves) <= 1)
        if total > _INLINE_UP_TO or not (is_slight or (reads_once and not others)):
            stored.add(blob)
        else:
            cost[blob], large_leaves[blob] = total, leaves
    return stored


class _Grouping:
    """The kernels of a step, or of a scan's body."""

    def __init__(self, stored: set[Blob], may_join: Callable[[Blob], bool]) -> None:
        self.kernels: list[Kernel] = []
        self._stored, self._may_join = stored, may_join
        self._maker: dict[Blob, Kernel] = {}
        self._scattered: dict[Kernel, set[Blob]] = defaultdict(set)  # read at other indices than the one being written
        self._cost: dict[Kernel, int] = defaultdict(int)
        self._read: set[Blob] = set()

    def add(self, items: Sequence[Blob | Loop], ends: Collection[Blob]) -> None:
        for item in items:
            if isinstance(item, Loop):
                self._add_loop(item)
            elif item in ends or (item in self._stored and not is_given(item)):
                self._add_blob(item)
        written = self._read.union(ends)
        for kernel in self.kernels:
            kernel.writes = kernel.writes or [blob for blob in kernel.results if blob in written]

    def _add_blob(self, blob: Blob) -> None:
        reached = list(self._reached(blob))
        leaves = [(x, aligned) for x, aligned in reached if x in self._stored]
        leaves += [(x, False) for x in row_sizes(blob)]
        cost = _cost(blob) + sum(_cost(x) for x, _ in reached if x not in self._stored and x.shape == blob.shape)
        elsewhere = {leaf for leaf, aligned in leaves if not aligned}
        makers = dict.fromkeys(self._maker[leaf] for leaf, _ in leaves if leaf in self._maker)
        level = max((kernel.level for kernel in makers), default=0)
        latest = [kernel for kernel in makers if kernel.level == level]
        # Joining the latest of its inputs' kernels cannot close a cycle. Of several, one that nothing reads can wait.
        hosts = [
            kernel
            for kernel in latest
            if (len(latest) == 1 or (blob.has_rows and self._read.isdisjoint(kernel.results)))
            and len(kernel.results) < _RESULTS_UP_TO
            and self._cost[kernel] + cost <= _JOIN_UP_TO
            and kernel.is_late == (blob.origin.part == RECOMPUTE)
            and elsewhere.isdisjoint(kernel.results)
            and not isinstance(kernel.results[0].primitive, p.AllReduce | p.ScatterAdd | p.Recurrence)
        ]
        if hosts and self._may_join(blob) and not is_anchor(blob):
            kernel = hosts[-1]
            kernel.results.append(blob)
            kernel.level += len(latest) > 1
        else:
            kernel = Kernel([blob], level=level + 1)
            self.kernels.append(kernel)
        self._maker[blob] = kernel
        self._cost[kernel] += cost
        kernel.reads = list(dict.fromkeys(kernel.reads + [x for x, _ in leaves if self._maker.get(x) is not kernel]))
        self._read.update(kernel.reads)
        self._scattered[kernel] |= elsewhere

    def _add_loop(self, loop: Loop) -> None:
        before, body, after = (_Grouping(self._stored, self._may_join) for _ in range(3))
        carries = {carry: _copy(following) for carry, following in loop.carries.items()}
        finals = [blob for blob in loop.exits if isinstance(blob.primitive, p.Final)]
        ends = [*(blob for blob in loop.exits if blob not in finals), *carries.values()]
        before.add(list(carries), carries)
        body.add([*(blob for blob in loop.body if blob not in carries), *ends], set(ends))
        after.add(finals, finals)
        steps = body.with_safe_updates(carries, lambda blob: blob)
        kernel = ScanKernel(
            [loop.recurrence], scan=loop.scan, before=before.kernels, body=steps, after=after.kernels, carries=carries
        )
        written = dict.fromkeys(blob for each in kernel.kernels for blob in each.writes)
        kernel.reads = list(dict.fromkeys(x for each in kernel.kernels for x in each.reads if x not in written))
        kernel.writes = [blob for blob in written if blob not in carries.values()]
        kernel.level = 1 + max((self._maker[x].level for x in kernel.reads if x in self._maker), default=0)
        self.kernels.append(kernel)
        self._read.update(kernel.reads)
        self._maker |= dict.fromkeys(loop.exits, kernel)

    def _reached(self, root: Blob) -> Iterator[tuple[Blob, bool]]:
        """The blobs that `root` is computed from, up to stored ones, and whether each is at the index being written."""
        pending = [(root, True)]
        seen = set()
        while pending:
            blob, aligned = pending.pop()
            for position, x in enumerate(operands(blob)):
                follows = isinstance(blob.primitive, p.Map) or (isinstance(blob.primitive, p.Argmax) and position == 1)
                visit = (x, aligned and (isinstance(blob.primitive, COPIES) or (follows and x.shape == blob.shape)))
                if visit not in seen:
                    seen.add(visit)
                    yield visit
                    if x not in self._stored:
                        pending.append(visit)

    def with_safe_updates(self, updates: dict[Key, Blob], key_of: Callable[[Blob], Key]) -> list[Kernel]:
        """The kernels, ordered so that updates can be in place. One that cannot goes through a copy at the end.

        `key_of` gives, for a blob that is read, the key of the update that overwrites it.
        """
        readers: dict[Key, list[tuple[Kernel, Blob]]] = defaultdict(list)
        for kernel in self.kernels:
            for blob in kernel.reads:
                readers[key_of(blob)].append((kernel, blob))
        for key, update in updates.items():
            kernel = self._maker[update]
            if self._read.isdisjoint(kernel.writes):
                kernel.level = max([kernel.level, *(each.level + 1 for each, _ in readers[key] if each is not kernel)])

        order = sorted(self.kernels, key=lambda kernel: kernel.level)
        place = {kernel: position for position, kernel in enumerate(order)}
        for key, update in updates.items():
            kernel = self._maker[update]
            if any(
                old in self._scattered[kernel] if other is kernel else place[other] > place[kernel]
                for other, old in readers[key]
            ):
                updates[key] = _copy(update)
                order.append(Kernel([updates[key]], reads=[update], writes=[updates[key]]))
        return order
