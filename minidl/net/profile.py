"""Where the time of a step goes."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minidl.backends import Backend
from minidl.graph import Blob, Origin, Step, gradients
from minidl.graph.padding import symbols
from minidl.graph.passes import simplified
from minidl.graph.primitives import Feed, multiply_adds
from minidl.graph.shapes import with_rows
from minidl.net.summary import Outline
from minidl.text import table

_SECONDS = 0.5


class Timing(NamedTuple):
    """One layer's forward or backward `part`. `gflops` counts the plain method's arithmetic, whatever was saved."""

    layer: str
    part: str
    milliseconds: float
    share: float
    gflops: float


@dataclass(frozen=True, repr=False)
class Profile:
    rows: int
    timings: list[Timing]
    is_printed: bool = False

    @property
    def milliseconds(self) -> float:
        return sum(timing.milliseconds for timing in self.timings)

    def __repr__(self) -> str:
        return f"<Profile: {self.milliseconds:.3g} ms for {self.rows:,} rows>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """A notebook shows the table, but not twice."""
        printer.text(repr(self) if self.is_printed else str(self))

    def __str__(self) -> str:
        cells: dict[str, dict[str, list[str]]] = defaultdict(lambda: {"forward": [""] * 3, "backward": [""] * 3})
        for layer, part, milliseconds, share, gflops in self.timings:
            cells[layer][part] = [f"{milliseconds:.3f}", f"{share:.1%}", f"{gflops:,.0f}" if gflops else ""]
        heading = ["layer", "forward ms", "share", "GFLOP/s", "backward ms", "share", "GFLOP/s"]
        rows = [[layer, *parts["forward"], *parts["backward"]] for layer, parts in cells.items()]
        return (
            f"{table([heading, *rows], '<>>>>>>')}\n{self.milliseconds:.3g} ms for {self.rows:,} rows, without the "
            "update. Work that is fused across layers counts toward the first."
        )


def profile(outline: Outline, backend: Backend, rows: int, show: bool) -> Profile:
    """Runs on zeros, in a program of its own: the time does not depend on the values, and the net stays as it is."""
    graph, lines, shown, _ = outline

    def place(blob: Blob) -> Origin:
        return Origin(shown.get(blob.origin.layer, ""), "forward" if blob.origin.part == "forward" else "backward")

    if graph.loss is None:
        step = Step({"last": list(graph.blobs.values())[-1]})
    else:
        pairs = zip(graph.learnt, gradients(graph.loss, [each.blob for each in graph.learnt]), strict=True)
        step = Step({"loss": graph.loss}, {f"{each.name}:gradient": g for each, g in pairs if g is not None})
    program = backend.compile(step, rows)
    types = {blob.primitive.name: blob.dtype for blob in step.blobs() if isinstance(blob.primitive, Feed)}
    feeds = {name: np.zeros((1, *with_rows(shape, rows)), types[name]) for name, shape in step.feeds().items()}
    feeds |= {name: np.full((1, rows), longest, np.int32) for name, longest in symbols(step.blobs())}
    program.run(feeds, 1, rows)
    runs, end = [program.profile(feeds, 1, rows)], time.perf_counter() + _SECONDS
    while len(runs) < 3 or time.perf_counter() < end:
        runs.append(program.profile(feeds, 1, rows))

    seconds: dict[Origin, float] = defaultdict(float)
    medians = np.median([[spent for _, spent in run] for run in runs], axis=0)
    for (blob, _), median in zip(runs[0], medians.tolist(), strict=True):
        seconds[place(blob)] += median
    operations: Counter[Origin] = Counter()
    for blob in simplified(step).blobs():
        operations[place(blob)] += 2 * multiply_adds(blob.primitive, rows) * blob.repeats

    origins = [Origin(layer, part) for layer in lines for part in ("forward", "backward")]
    spent = {origin: seconds[origin] for origin in origins if seconds[origin]}
    total = sum(spent.values())
    timings = [Timing(*origin, 1e3 * s, s / total, operations[origin] / s / 1e9) for origin, s in spent.items()]
    found = Profile(rows, timings, is_printed=show)
    if show:
        print(found)
    return found
