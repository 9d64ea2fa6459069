"""Runs the compiled step over the batches, and keeps the net's weights finite."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from minidl.data import Stream
from minidl.errors import DivergenceError
from minidl.net import Net
from minidl.solver.divergence import explain, in_range
from minidl.solver.history import History
from minidl.solver.ranks import Ranks
from minidl.solver.schedules import Schedule
from minidl.solver.step import TrainingStep, training_data

Arrays = dict[str, np.ndarray]

CALL_SECONDS = 0.05
CHECK_SECONDS = 1.0
CHECK_SHARE = 0.005  # of the time, at most, goes to checking and copying the state


@dataclass(frozen=True)
class Checkpoint:
    """All that training changes."""

    iteration: int
    parameters: Arrays
    state: Arrays


class Trainer:
    """Updates are in place. So now and then it keeps a finite copy, from which it can replay up to a bad step."""

    def __init__(self, net: Net, step: TrainingStep, schedule: Schedule, history: History, ranks: Ranks) -> None:
        self.schedule, self.history, self.ranks = schedule, history, ranks
        self._skipped, self._first_skipped = 0, ""
        self._net, self._step, self._data = net, step, training_data(net)
        self._part = ranks.part(self._data.batch_size)
        self._rows = self._part.stop - self._part.start
        self._program = net.compile(step.step, self._rows, ranks.exchange if ranks.count > 1 else None)
        self._stream: Stream | None = None
        self._taken: tuple[int, Arrays] = 0, {}  # batches out of the stream, and not yet used
        self._per_call = 1
        self._torn = False  # an iteration is half done
        self._check_at = 0.0
        self._good = Checkpoint(-1, {}, {})

    @property
    def iteration(self) -> int:
        return len(self.history.loss)

    def load(self, state: Mapping[str, np.ndarray]) -> None:
        """Set what there is of the method's state."""
        for name, shape in (self._step.state | self._step.sums).items():
            if name in state:
                self._program.write(name, state[name].reshape(shape))

    @contextmanager
    def running(self) -> Iterator[None]:
        # The user may have set weights since the last time, but not the method's state.
        self._good = self._copy(self._good.state if self._good.iteration == self.iteration else None)
        try:
            yield
        finally:
            self._close_stream()
            self._mend()

    def run(self, until: int) -> None:
        """Train for about 50 ms, and not past iteration `until`."""
        per_call, check = self.ranks.first((self._per_call, time.perf_counter() > self._check_at))
        if check:
            self.checkpoint()
        count, start = min(per_call, until - self.iteration), time.perf_counter()
        if not self._advance(count):
            raise self._diverged(self.iteration + 1)
        self._per_call = max(1, min(2 * per_call, int(CALL_SECONDS * count / (time.perf_counter() - start + 1e-9))))

    def checkpoint(self, fresh: bool = False) -> Checkpoint:
        """The present state, which is finite, or else a `DivergenceError`."""
        self._mend()
        if (fresh or self._good.iteration != self.iteration) and not self._keep_if_finite():
            raise self._diverged(self.iteration)
        return self._good

    def skipped_rows(self) -> str:
        """A sentence on the bad rows passed over since the last call, if there were any."""
        counts, firsts = zip(*self.ranks.share((self._skipped, self._first_skipped)), strict=True)
        self._skipped, self._first_skipped = 0, ""
        if not any(counts):
            return ""
        example = next(filter(None, firsts))
        return f"Training skipped {sum(counts):,} bad rows, counted each time they were due. For one, {example}."

    def _advance(self, iterations: int) -> bool:
        """Whether every loss was finite. If not, the history stops before the first that was not."""
        parts = self._step.accumulate
        step, end, unfinished = self.iteration * parts, (self.iteration + iterations) * parts, np.zeros(0)
        while step < end:
            count, batches = self._take(step, end - step)
            feeds = batches | self._step.tables(self.schedule, step, count)
            self._torn = True
            with self.ranks.exchanging():
                found = self._program.run(feeds, count, self._rows, step, self._part.start)["loss"]
            step += count
            found, unfinished = np.split(np.append(unfinished, found), [len(unfinished) + count - step % parts])
            with np.errstate(all="ignore"):
                losses = found.reshape(-1, parts).mean(axis=1)
            if not in_range(losses):
                self.history.add_losses(losses[: next(i for i, loss in enumerate(losses) if not in_range(loss))])
                return False
            self.history.add_losses(losses)
            self._torn = len(unfinished) > 0
        return True

    def _take(self, step: int, most: int) -> tuple[int, Arrays]:
        """As many batches as every rank has ready."""
        if self._stream is None:
            self._stream = self._data.stream(self._net.seed, step, self._part, self._net.backend.values_per_call)
        ready, batches = self._taken if self._taken[0] else self._stream.take(most)
        count = min(self.ranks.share(min(ready, most)))
        self._taken = ready - count, {top: each[count:] for top, each in batches.items()}
        return count, {top: each[:count] for top, each in batches.items()}

    def _close_stream(self) -> None:
        if self._stream is not None:
            self._skipped += self._stream.skipped
            self._first_skipped = self._first_skipped or self._stream.first_skipped or ""
            self._stream.close()
            self._stream, self._taken = None, (0, {})

    def _copy(self, state: dict[str, np.ndarray] | None = None) -> Checkpoint:
        start = time.perf_counter()
        copy = Checkpoint(
            self.iteration,
            {name: self._net.parameters[name] for name in self._step.changed},
            state or {name: self._program.read(name) for name in self._step.state},
        )
        now = time.perf_counter()
        self._check_at = now + max(CHECK_SECONDS, 2 * (now - start) / CHECK_SHARE)  # checking costs as much again
        return copy

    def _keep_if_finite(self) -> bool:
        copy = self._copy()
        if finite := all(self.ranks.share(all(map(in_range, [*copy.parameters.values(), *copy.state.values()])))):
            self._good = copy
        return finite

    def _mend(self) -> None:
        if self._torn:
            self._roll_back()

    def _roll_back(self) -> None:
        self._close_stream()
        self._net.parameters.update(self._good.parameters)
        self.load(self._good.state | {name: np.zeros(shape) for name, shape in self._step.sums.items()})
        self.history = self.history.until(self._good.iteration)
        self._torn = False

    def _diverged(self, bad: int) -> DivergenceError:
        """Something is not finite after `bad` iterations. Go back to just before the first of which that is so."""
        self._roll_back()
        back = 1
        while bad > self.iteration + 1:
            guess = max(bad - back, (self.iteration + bad) // 2)  # it is seldom far back
            if not (self._advance(guess - self.iteration) and self._keep_if_finite()):
                bad, back = min(guess, self.iteration + 1), 2 * back
                self._roll_back()
        self._close_stream()
        values = dict(self._net.parameters) | self._good.state
        return explain(self._net, self._step, self.schedule, self.history, values)
