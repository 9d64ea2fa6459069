"""How the rows of a batch are divided among threads."""

from dataclasses import dataclass

from minidl.graph.shapes import ceil_div

_TASKS_PER_THREAD = 4  # so that a thread that is held up delays a stage by only a part of its share
ROWS_FOR_A_WEIGHT = 96  # how often a task should use each weight, to make up for fetching it from far away


@dataclass(frozen=True)
class Partition:
    """Partial sums belong to blocks of rows, never to whichever thread ran them, so results repeat exactly."""

    rows: int
    threads: int

    @property
    def tasks(self) -> int:
        """How many a job should be cut into."""
        return 1 if self.threads == 1 else _TASKS_PER_THREAD * self.threads

    @property
    def block(self) -> int:
        """The rows in one block."""
        return ceil_div(self.rows, self.tasks)

    @property
    def blocks(self) -> int:
        return ceil_div(self.rows, self.block)

    @property
    def by_rows(self) -> bool:
        """Whether blocks of rows alone keep the threads evenly busy. If not, kernels are split within rows too."""
        longest = ceil_div(self.blocks, self.threads) * self.block
        return longest * self.threads <= 1.13 * self.rows and (self.threads <= 4 or self.blocks >= 2 * self.threads)
