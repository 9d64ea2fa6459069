"""How the rows of a batch are divided: into groups for sums, by the shapes alone, and into blocks for threads.

So the order of every sum, and with it every bit of the result, is the same for any number of threads.
"""

from dataclasses import dataclass
from functools import cached_property

from minidl.graph.shapes import ceil_div

# In multiply-adds, of which a core does about 100,000 in a microsecond.
WORTH_A_TASK = 200_000
WORTH_THREADS = 3_000_000

ROWS_FOR_A_WEIGHT = 96  # how often a task should use each weight, to make up for fetching it from far away
FEWEST_GROUPS, MOST_GROUPS = 8, 16
_BUSY, _BUSY_IF_MANY = 0.88, 0.5  # of the threads' time. Among many threads, splitting each kernel costs more.
_TASKS_PER_THREAD = 4  # so that a thread that is held up delays a job by only a part of its share


@dataclass(frozen=True)
class Partition:
    """A step that `is_small` runs on one thread, and has one group."""

    rows: int
    threads: int
    is_small: bool = False

    @cached_property
    def sizes(self) -> list[int]:
        """The rows that a group or a block may have, most first."""
        if self.is_small:
            return [self.rows]
        most = ceil_div(self.rows, FEWEST_GROUPS)
        return [most // count for count in range(1, min(most, 1024) + 1) if most % count == 0]

    def group(self, fewest_rows: int) -> int:
        """The rows that share a partial sum."""
        allowed = [size for size in self.sizes if size >= fewest_rows and ceil_div(self.rows, size) <= MOST_GROUPS]
        return min(allowed, default=self.sizes[0])

    @property
    def tasks(self) -> int:
        """How many a job should be cut into."""
        return 1 if self.threads == 1 else _TASKS_PER_THREAD * self.threads

    @cached_property
    def block(self) -> int:
        """The rows of one task. Few blocks keep more sums within a chain, since a group belongs to one task."""
        if self.threads == 1:
            return self.rows
        enough = min(self.tasks, max(MOST_GROUPS, self.threads))
        balanced = (size for size in self.sizes if ceil_div(self.rows, size) >= enough and self._busy(size) >= _BUSY)
        return next(balanced, max(self.sizes, key=self._busy))

    @property
    def by_rows(self) -> bool:
        """Whether blocks of rows alone keep the threads busy. If not, kernels are split within rows too."""
        return self._busy(self.block) >= (_BUSY_IF_MANY if self.rows >= MOST_GROUPS * self.block else _BUSY)

    def _busy(self, block: int) -> float:
        """The share of the threads' time that blocks of this size fill."""
        return self.rows / (ceil_div(ceil_div(self.rows, block), self.threads) * block * self.threads)
