"""A step as launches and buffers, worked out with no device."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from minidl.backends.gpu.kernels import Launch, Partial, advance, launches, module_source
from minidl.graph import Blob, Step, memory, primitives as p
from minidl.graph.fusion import Kernel, ScanKernel, fuse, is_given
from minidl.graph.passes import data_parallel, optimized
from minidl.graph.shapes import Shape, ceil_div, size_of

ALIGNMENT = 256
UNROLLED_LAUNCHES = 64  # of a scan in one CUDA graph: enough to hide the time that the host takes to launch the next


def aligned(size: int) -> int:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


class Segment(NamedTuple):
    """One CUDA graph, which runs `repeats` times. The host then computes `all_reduce` over all processes, if any."""

    launches: list[Launch]
    repeats: int = 1
    all_reduce: Blob | None = None


@dataclass(frozen=True)
class ReshapingReduce(p.Reduce):
    """A reduction that drops or adds axes of size 1 itself, so that the work after it can join its kernel."""

    shape: Shape

    def result(self, *shapes: Shape) -> Shape:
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
    """A buffer's key is its blob, a `Partial`, ("variable", name), ("feed", name), the clock, or a counter's scan."""

    def __init__(self, step: Step, rows: int, is_parallel: bool = False) -> None:
        step, self.variables = (data_parallel if is_parallel else optimized)(step), step.variables()
        fused = fuse(_with_reshaping_reductions(step))
        self.rows, self.outputs = rows, fused.outputs
        self.feeds = {blob.primitive.name: blob for blob in step.blobs() if isinstance(blob.primitive, p.Feed)}
        self.persistent: dict[Hashable, int] = {
            ("variable", name): 4 * size_of(shape, rows) for name, shape in self.variables.items()
        }
        self._in_place: dict[Hashable, Hashable] = {blob: ("variable", name) for name, blob in fused.updates.items()}
        self.segments = [Segment([])]
        for kernel in fused.kernels:
            self._add(kernel)
        self.launches = [launch for segment in self.segments for launch in segment.launches]
        self.source = module_source(self.launches)

        blobs = dict.fromkeys(blob for kernel in fused.kernels for blob in kernel.reads + kernel.writes)
        self.bytes_by_blob = {blob: 4 * size_of(blob.shape, rows) for blob in blobs}
        self.tables = {blob: blob.primitive.values for blob in blobs if isinstance(blob.primitive, p.Table)}
        self.persistent |= {blob: values.nbytes for blob, values in self.tables.items()}
        self.temporary = self._lifetimes()

    def arena(self) -> tuple[dict[Hashable, int], int]:
        """Offsets at which the temporary buffers can take turns in one piece of memory, and its size."""
        return memory.place({key: each._replace(size=aligned(each.size)) for key, each in self.temporary.items()})

    def _add(self, kernel: Kernel) -> None:
        if isinstance(kernel, ScanKernel):
            self._add_scan(kernel)
        elif isinstance(kernel.results[0].primitive, p.AllReduce):
            self.segments[-1:] = self.segments[-1]._replace(all_reduce=kernel.results[0]), Segment([])
        else:
            self.segments[-1].launches.extend(self._launches([kernel]))

    def _add_scan(self, kernel: ScanKernel) -> None:
        """A graph of a few steps is replayed, with the time in device memory. So it does not grow with the length."""
        scan = kernel.scan
        self.persistent[scan] = 4
        self._in_place |= {following: carry for carry, following in kernel.carries.items()}
        body = self._launches(kernel.body)

        def unrolled(steps: int) -> list[Launch]:
            return [launch._replace(step=step) for step in range(steps) for launch in body]

        self.segments[-1].launches.extend([*self._launches(kernel.before), advance(scan, 0)])
        left, steps = scan.length, ceil_div(UNROLLED_LAUNCHES, len(body))
        if left >= 2 * steps:
            repeats, left = divmod(left, steps)
            self.segments += Segment([*unrolled(steps), advance(scan, steps)], repeats), Segment([])
        self.segments[-1].launches.extend([*unrolled(left), *self._launches(kernel.after)])

    def _launches(self, kernels: Sequence[Kernel]) -> list[Launch]:
        return [launch for kernel in kernels for launch in launches(kernel, self.rows, self._home)]

    def _home(self, what: Hashable) -> Hashable:
        match getattr(what, "primitive", None):
            case p.Variable(_, name):
                return ("variable", name)
            case p.Feed(_, name):
                return ("feed", name)
        return self._in_place.get(what, what)

    def _lifetimes(self) -> dict[Hashable, memory.Lifetime]:
        uses: list[Sequence[Hashable]] = []  # the buffers that are in use at each time
        for segment in self.segments:
            used = [launch.buffers for launch in segment.launches]
            uses += used if segment.repeats == 1 else [[buffer for buffers in used for buffer in buffers]]
            if segment.all_reduce is not None:
                uses.append([segment.all_reduce.inputs[0], segment.all_reduce])
        outputs, lifetimes = set(self.outputs.values()), dict[Hashable, memory.Lifetime]()
        for time, buffers in enumerate(uses):
            for buffer in buffers:
                blob, copies = (buffer.blob, buffer.splits) if isinstance(buffer, Partial) else (buffer, 1)
                if isinstance(blob, Blob) and not is_given(blob) and buffer not in outputs:
                    first = lifetimes[buffer].first if buffer in lifetimes else time
                    lifetimes[buffer] = memory.Lifetime(4 * copies * size_of(blob.shape, self.rows), first, time)
        return lifetimes


def dependencies(sequence: Sequence[Launch]) -> list[set[int]]:
    """For each launch, the earlier ones that write a buffer that it uses, or read one that it writes."""
    writers: dict[Hashable, list[int]] = defaultdict(list)
    readers: dict[Hashable, list[int]] = defaultdict(list)
    found: list[set[int]] = []
    for number, launch in enumerate(sequence):
        if launch.is_sibling:
            found.append(found[-1])
        else:
            found.append({each for buffer in launch.buffers for each in writers[buffer]})
            for buffer in launch.writes:
                found[-1].update(readers.pop(buffer, ()))
                writers[buffer] = []
        for buffer in launch.buffers:
            (writers if buffer in launch.writes else readers)[buffer].append(number)
    return found
