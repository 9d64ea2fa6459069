"""Making the loop of a scan, and finding each loop's parts in a graph."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from minidl.errors import ConfigError
from minidl.graph import primitives as p
from minidl.graph.blob import Blob, ordered

Body = Callable[[list[Blob], list[Blob]], tuple[list[Blob], list[Blob]]]
"""From the carries and the sequences' present entries to the next carries and the outputs."""


def traced(scan: p.Scan, body: Body, firsts: list[Blob], sequences: list[Blob]) -> tuple[list[Blob], list[Blob]]:
    """The final carries and the stacked outputs."""
    carries = [Blob(p.Carry(scan, number), first) for number, first in enumerate(firsts)]
    following, outputs = body(carries, [current(x, scan) for x in sequences])
    used = ordered([*firsts, *sequences, *following, *outputs], lambda x: x.inputs if x.scan is scan else ())
    if any(x.scan not in (scan, None) for x in used):
        raise ConfigError("a scan uses a blob from inside another. Return it from that one's step instead.")
    recurrence = Blob(p.Recurrence(scan), *carries, *following)
    return [Blob(p.Final(scan), x, recurrence) for x in carries], [Blob(p.Stack(scan), y, recurrence) for y in outputs]


def current(sequence: Blob, scan: p.Scan) -> Blob:
    return Blob(p.Current(sequence.shape[:-1], scan), sequence)


@dataclass(eq=False)
class Loop:
    """`body` has the blobs of one step, each after its inputs, and `exits` each `Final` and `Stack`."""

    scan: p.Scan
    recurrence: Blob
    body: list[Blob] = field(default_factory=list)
    exits: list[Blob] = field(default_factory=list)

    @property
    def carries(self) -> dict[Blob, Blob]:
        """Each carry with its next value."""
        count = len(self.recurrence.inputs) // 2
        return dict(zip(self.recurrence.inputs[:count], self.recurrence.inputs[count:], strict=True))

    @property
    def inputs(self) -> list[Blob]:
        """What it reads from outside."""
        members = [*self.body, self.recurrence, *self.exits]
        return list(dict.fromkeys(x for blob in members for x in blob.inputs if x.scan is None))


def with_loops(order: Sequence[Blob]) -> Sequence[Blob | Loop]:
    """The ordered blobs with each scan as one item, after all that it reads."""
    members: dict[p.Scan, list[Blob]] = defaultdict(list)
    for blob in order:
        if scan := blob.primitive.scan if isinstance(blob.primitive, p.Final | p.Stack) else blob.scan:
            members[scan].append(blob)
    if not members:
        return order
    items: dict[Blob, Blob | Loop] = {blob: blob for blob in order}
    for scan, blobs in members.items():
        (recurrence,) = (blob for blob in blobs if isinstance(blob.primitive, p.Recurrence))
        body = [blob for blob in blobs if blob.scan and blob is not recurrence]
        items |= dict.fromkeys(blobs, Loop(scan, recurrence, body, [blob for blob in blobs if not blob.scan]))
    return ordered(items.values(), lambda item: [items[x] for x in item.inputs])
