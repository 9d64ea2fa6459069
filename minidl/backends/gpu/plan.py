"""A step as launches and buffers, worked out with no device."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from minidl.backends.gpu.kernels import Launch, Partial, launches, module_source
from minidl.graph import Blob, Step, memory, primitives as p
from minidl.graph.fusion import fuse, is_given
from minidl.graph.primitives import ceil_div, size_of
from minidl.graph.passes import data_parallel as shared, optimized as simplified

ALIGNMENT = 256


def aligned(size: int) -> int:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


class Pause(NamedTuple):
    """The host combines the first buffer over all processes, and writes the second."""

    buffers: tuple[Blob, Blob]
    mode: str


@dataclass(frozen=True)
class ReshapingReduce(p.Reduce):
    """A reduction that drops or adds axes of size 1 itself, so that the work after it can join its kernel."""

    shape: p.Shape

    def result(self, *shapes: p.Shape) -> p.Shape:
        return self.shape


def _with_reshaping_reductions(step: Step) -> Step:
    """A bias's gradient and its update are then one launch."""
    blobs = step.blobs()
    readers = Counter([*step.outputs.values(), *step.updates.values(), *(x for blob in blobs for x in blob.inputs)])
    is_only_reader = (all(readers[x] == 1 for x in blob.inputs) for blob in blobs)  # in the order that `rule` sees

    def rule(blob: Blob) -> Blob:
        match next(is_only_reader), blob.primitive, [x.primitive for x in blob.inputs]:
            case True, p.Rearrange(shape, axes), [p.Reduce(mode, reduced)]:
                longer = [axis for axis, size in enumerate(blob.inputs[0].shape) if size != 1]
                if longer == [axis for axis, size in zip(axes, shape, strict=True) if size != 1]:
                    return Blob(ReshapingReduce(mode, reduced, shape), *blob.inputs[0].inputs)
        return blob

    return step.rewritten(rule)


class Plan:
    """A buffer is known by its blob, by a `Partial`, as ("variable", name), as ("feed", name), or as the clock."""

    def __init__(self, step: Step, rows: int, is_shared: bool = False) -> None:
        step, self.variables = (shared if is_shared else simplified)(step), step.variables()
        fused = fuse(_with_reshaping_reductions(step))
        self.rows, self.feeds, self.outputs = rows, step.feeds(), fused.outputs
        self._updated: dict[Hashable, str] = {blob: name for name, blob in fused.updates.items()}
        self.actions: list[Launch | Pause] = []
        for kernel in fused.kernels:
            first = kernel.results[0]
            if isinstance(first.primitive, p.Share):
                self.actions.append(Pause((first.inputs[0], first), first.primitive.mode))
            else:
                self.actions += launches(kernel, rows, self._home)
        self.launches = [action for action in self.actions if isinstance(action, Launch)]
        self.source = module_source(self.launches)

        blobs = dict.fromkeys(blob for kernel in fused.kernels for blob in kernel.reads + kernel.writes)
        self.bytes_by_blob = {blob: 4 * size_of(blob.shape, rows) for blob in blobs}
        self.tables = {blob: blob.primitive.values for blob in blobs if isinstance(blob.primitive, p.Table)}
        self.lasting: dict[Hashable, int] = {blob: values.nbytes for blob, values in self.tables.items()}
        self.lasting |= {("variable", name): 4 * size_of(shape, rows) for name, shape in self.variables.items()}

        outputs = set(self.outputs.values())
        self.passing: dict[Hashable, memory.Lifetime] = {}
        for time, action in enumerate(self.actions):
            for buffer in action.buffers:
                if isinstance(buffer, Partial):
                    size = buffer.splits * 4 * size_of(buffer.blob.shape, rows)
                elif isinstance(buffer, Blob) and not is_given(buffer) and buffer not in outputs:
                    size = self.bytes_by_blob[buffer]
                else:
                    continue
                first_use = self.passing[buffer].first if buffer in self.passing else time
                self.passing[buffer] = memory.Lifetime(size, first_use, time)

    def arena(self) -> tuple[dict[Hashable, int], int]:
        """Offsets at which the passing buffers can take turns in one piece of memory, and its size."""
        return memory.place({key: each._replace(size=aligned(each.size)) for key, each in self.passing.items()})

    def _home(self, what: Hashable) -> Hashable:
        match getattr(what, "primitive", None):
            case p.Variable(_, name):
                return ("variable", name)
            case p.Feed(_, name):
                return ("feed", name)
        return ("variable", self._updated[what]) if what in self._updated else what


def waits(sequence: Sequence[Launch]) -> list[set[int]]:
    """For each launch, the earlier ones that write a buffer that it uses, or read one that it writes."""
    writer: dict[Hashable, int] = {}
    readers: dict[Hashable, list[int]] = defaultdict(list)
    found = []
    for number, launch in enumerate(sequence):
        after = {writer[buffer] for buffer in launch.buffers if buffer in writer}
        for buffer in launch.buffers:
            if buffer in launch.writes:
                after.update(readers.pop(buffer, ()))
                writer[buffer] = number
            else:
                readers[buffer].append(number)
        found.append(after)
    return found
