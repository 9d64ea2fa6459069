"""The solver as users see it: its arguments, its totals, and what a callback can ask of it."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from minidl.arguments import PathLike, as_path, listed
from minidl.errors import ConfigError
from minidl.net import Net
from minidl.solver import experiment, signals
from minidl.solver.arguments import above_zero, is_number, require, whole
from minidl.solver.callbacks import Callback, KeepBest
from minidl.solver.history import History
from minidl.solver.loop import Loop
from minidl.solver.methods import Method
from minidl.solver.ranks import Ranks
from minidl.solver.run import Run, State
from minidl.solver.schedules import Schedule, as_schedule
from minidl.solver.step import Recipe, TrainingStep, training_data
from minidl.solver.trainer import Trainer
from minidl.text import say

# The compiled step and the record of the experiment are made from these.
_FIXED = {"net", "method", "clip_norm", "freeze", "accumulate", "snapshots", "resume_from"}


class Solver:
    """Trains `net` by `method`.

    With the folder `snapshots`, it saves the run every `snapshot_every` iterations (by default every three
    minutes), keeps the newest `keep`, and resumes the same experiment from there. `resume_from` continues a
    snapshot with changed settings or data. `validate_every` runs the test phase. `clip_norm` limits the joint norm
    of the gradients. The layers named in `freeze` do not change. An iteration takes the mean gradient of
    `accumulate` batches. With an MPI `communicator`, each batch is split across its ranks.
    """

    def __init__(
        self,
        net: Net,
        method: Method,
        snapshots: PathLike | None = None,
        snapshot_every: int | None = None,
        keep: int = 3,
        resume_from: PathLike | None = None,
        validate_every: int | None = None,
        clip_norm: float | None = None,
        freeze: Iterable[str] = (),
        callbacks: Sequence[Callback] = (),
        progress: bool = True,
        *,
        accumulate: int = 1,
        communicator: Any = None,
    ) -> None:
        self._ranks = Ranks(communicator)
        with self._ranks.together():
            require(self, "net", net, isinstance(net, Net), "an md.Net")
            require(self, "method", method, isinstance(method, Method), "one such as md.SGD(lr=0.01) or md.Adam()")
            self.net, self.method, self.clip_norm, self.progress = net, method, clip_norm, progress
            self.snapshots = None if snapshots is None else as_path(snapshots, "snapshots").absolute()
            self.resume_from = None if resume_from is None else as_path(resume_from, "resume_from").absolute()
            self.snapshot_every = None if snapshot_every is None else whole(self, "snapshot_every", snapshot_every)
            self.validate_every = None if validate_every is None else whole(self, "validate_every", validate_every)
            self.keep, self.accumulate = whole(self, "keep", keep), whole(self, "accumulate", accumulate)
            self.freeze = tuple(dict.fromkeys(listed(freeze)))
            self.callbacks: tuple[Callback, ...] = tuple(listed(callbacks))
            self.rank, self.stopped = self._ranks.rank, False
            self._recipe = Recipe(net.training_graph(self.freeze), method, clip_norm, self.accumulate, self.freeze)
            self._state = State()
            self._trainer: Trainer | None = None
            self._version_left = -1  # of the weights, when the last `solve` ended
            self._begun = False  # the folder has been looked at
            self._set_aside: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # last weights, and those left instead
            self._check()
            self._join_ranks()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and name in vars(self):
            raise ConfigError(
                f"A solver's {name} cannot be changed. Make a new Solver, with resume_from= to continue this run; "
                "or, for a rate that changes, use one of md.schedules."
            )
        super().__setattr__(name, value)

    def _check(self) -> None:
        if self.clip_norm is not None:
            above_zero(self, "clip_norm")
        training_data(self.net)
        if self._recipe.graph.loss is None:
            raise ConfigError("This net has no loss in its training phase. Add one, such as md.SoftmaxLoss.")
        if self.validate_every and self.net.test_data is None:
            raise ConfigError('validate_every needs test data. Give the net a data layer with phase="test".')
        if self.snapshot_every and self.snapshots is None:
            warnings.warn('Nothing is saved: snapshot_every needs a folder, as in snapshots="runs/a".', stacklevel=3)
        for callback in self.callbacks:
            expected = "md.Callback objects; for a function of the solver, use md.Every(iterations, function)"
            require(self, "callbacks", callback, isinstance(callback, Callback), expected)
            if callback.every is not None:
                whole(callback, "every", callback.every)
            callback.check(self)
        self._schedule(History())

    def _join_ranks(self) -> None:
        if self._ranks.count == 1:
            return
        if (rows := training_data(self.net).batch_size) < self._ranks.count:
            raise ConfigError(
                f"batch_size={rows} cannot be split across {self._ranks.count} ranks: it is the size of the whole "
                "batch, and each rank needs a row. Raise it, or start fewer ranks."
            )
        mine = experiment.record(self.net, self._recipe)
        if found := experiment.all_differences(self._ranks.first(mine), mine):
            raise ConfigError(
                f"Rank {self.rank} (here) has another experiment than rank 0 (there). Give every rank the same net, "
                "seed and whole data: minidl splits each batch itself."
                + "".join(f"\n  {where}  {what}" for where, what in found)
            )
        self.net.backend = self._ranks.own_share(self.net.backend)

    # What a script or a callback can ask

    @property
    def iteration(self) -> int:
        """How many iterations are done. Before the first `solve`, asking loads the snapshot that it would resume."""
        return len(self._history.loss)

    @property
    def epoch(self) -> int:
        """How many whole passes over the training rows are done."""
        return math.floor(self.iteration / self._iterations_per_epoch)

    @property
    def history(self) -> History:
        return self._history.until(self.iteration)

    @property
    def schedule(self) -> Schedule:
        """`solver.schedule(i)` is the rate of iteration `i`, given the validations so far."""
        return self._schedule(self._history)

    @property
    def changed_at(self) -> int:
        """The iteration at which `resume_from` last changed the settings or data, or 0."""
        return self._state.changed_at

    @property
    def parameter_names(self) -> list[str]:
        """The parameters that the training phase uses."""
        return list(self._recipe.graph.parameters)

    def fitting(self, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Those of `values` that fit this net: layers that only feed metrics may have come or gone since."""
        known = self._recipe.graph.parameters
        return {name: each for name, each in values.items() if name in known and known[name].shape == each.shape}

    def memory(self, callback: Callback) -> dict[str, Any]:
        """A dict of numbers and numeric arrays for this callback, which snapshots hold."""
        alike = [each for each in self.callbacks if each.key == callback.key]
        number = next(number for number, each in enumerate(alike) if each is callback)
        return self._state.memories.setdefault(f"{callback.key} {number}", {})

    def stop(self, reason: str = "a callback asked for it") -> None:
        """End this `solve` after the present iteration, with the usual validation and snapshot."""
        if not self.stopped:
            self.stopped = True
            self.say(f"Stopped at iteration {self.iteration}: {reason}.")

    def say(self, message: str) -> None:
        """Print a line on standard error, unless another rank does."""
        if self.rank == 0:
            say(message)

    def evaluate(self) -> Mapping[str, Any]:
        """The report of the test phase. The ranks split its rows, so all must call this."""
        return self.net.evaluate_together(self.rank, self._ranks.count, self._ranks.share)

    def higher_is_better(self, metric: str, asked_by: object) -> bool:
        if not self.validate_every:
            raise ConfigError(f"{type(asked_by).__name__} watches validations. Give the Solver validate_every.")
        return self.net.higher_is_better(metric)

    def save_best(self, values: dict[str, np.ndarray]) -> None:
        """Make `best.h5` hold these weights; with none, only check that it may be replaced."""
        if self._writes:
            self._run.write_best(values) if values else self._run.check_best()

    # Training

    def solve(self, max_iter: int | None = None, *, epochs: float | None = None) -> History:
        """Train until `max_iter` iterations, or `epochs` passes over the training rows, are done in total."""
        with self._ranks.together():
            total, finished = self._total(max_iter, epochs), False
            self._agree(total)
            self._catch_up()  # before the lock, so that a folder which is refused is also left untouched
        while not finished:  # twice only if the program's own handler of a signal lets it go on
            lock = self._run.locked() if self._writes else nullcontext()
            # The ranks meet before a signal is handed on, and again for the exception that it may become.
            with self._ranks.together(), signals.held_back() as caught, self._ranks.together(), lock:
                self._catch_up()
                self._refuse_passed(total, epochs)
                if self._writes:
                    self._begin_in_folder()
                with self._callbacks_started():
                    run = self._run if self._writes else None
                    finished = Loop(self, self._trainer or self._compile(), run, self._state, total).train(caught)
        return self.history

    def _agree(self, total: int) -> None:
        intervals = [self.validate_every, self.snapshot_every, *(each.every for each in self.callbacks)]
        plan = total, intervals, bool(self.snapshots), bool(self.resume_from)
        if self._ranks.first(plan) != plan:
            raise ConfigError(
                f"Rank {self.rank} differs from rank 0 in its total, intervals, callbacks, snapshots or resume_from. "
                "Give every rank the same. Only rank 0 writes, and a callback can ask for solver.rank."
            )

    @contextmanager
    def _callbacks_started(self) -> Iterator[None]:
        self.stopped = False
        self._take_back_weights()
        if self._ranks.count > 1 and any(self._ranks.share(self.net.parameters.version != self._version_left)):
            # All start from rank 0's weights.
            own = {} if self.rank else dict(self.net.parameters)
            self.net.parameters.update(self._ranks.first(own))
        with ExitStack() as stack:
            stack.callback(self._lend_weights)
            for callback in self.callbacks:
                callback.on_start(self)
                stack.callback(callback.on_end, self)
            yield
            self._version_left = self.net.parameters.version

    def _compile(self) -> Trainer:
        state = self._state
        since = {each.name: state.since.get(each.name, self.iteration) for each in self._recipe.graph.learnt}
        step = TrainingStep(self._recipe, since)
        state.since = {name: since[name] for name in step.learnt}
        self._trainer = Trainer(self.net, step, self.schedule, state.history, self._ranks)
        self._trainer.load(state.method)
        return self._trainer

    def _lend_weights(self) -> None:
        """Put the weights that the callbacks want left into the net, and set the last iteration's aside."""
        left = {name: value for each in self.callbacks for name, value in each.weights_to_leave(self).items()}
        last = {name: self.net.parameters[name] for name in left}
        self.net.parameters.update(left)
        self._set_aside = {name: (last[name], self.net.parameters[name]) for name in left}

    def _take_back_weights(self) -> None:
        """Those that the user has set meanwhile stay."""
        for name, (last, left) in self._set_aside.items():
            if np.array_equal(self.net.parameters[name], left):
                self.net.parameters[name] = last
        self._set_aside = {}

    # Resuming

    @property
    def _writes(self) -> bool:
        return self.snapshots is not None and self.rank == 0

    @cached_property
    def _run(self) -> Run:
        return Run(self.net, self._recipe, self.snapshots, self.say)

    @property
    def _history(self) -> History:
        if not self._begun:  # not before it is needed, since the user may yet set the starting weights
            self._catch_up()
        return self._state.history if self._trainer is None else self._trainer.history

    def _begin_in_folder(self) -> None:
        if not self.iteration:
            self._run.begin()
        best = self._run.folder and self._run.folder.best
        if best and best.exists() and not any(isinstance(each, KeepBest) for each in self.callbacks):
            self.say(f"Without KeepBest, {best} stays as it is, and md.load of its folder still prefers it.")

    def _catch_up(self) -> None:
        """Load the snapshot to go on from: at first, and whenever another run has written to the folder."""
        if not (self.snapshots or self.resume_from):
            return
        with self._ranks.together():
            looks = self.rank == 0 and not (self._begun and self._run.is_as_left())
            snapshot = self._ranks.first(self._run.find(self.resume_from) if looks else None)
        self._begun = True
        if snapshot is not None:
            stale = self.net.class_shares if snapshot.state.changed_at == snapshot.iteration else ()
            self.net.parameters.update({k: v for k, v in self.fitting(snapshot.values).items() if k not in stale})
            self._state, self._trainer = snapshot.state, None
            self.say(f"Resuming from {snapshot.path} at iteration {snapshot.iteration}.")
            for callback in self.callbacks:
                callback.on_resume(self)
            self._lend_weights()

    # Totals and rates

    @property
    def _iterations_per_epoch(self) -> Fraction:
        data = training_data(self.net)
        return Fraction(len(data), data.batch_size * self.accumulate)

    def _total(self, max_iter: int | None, epochs: float | None) -> int:
        if (max_iter is None) == (epochs is None):
            raise ConfigError("solve needs one total: either max_iter or epochs.")
        if epochs is None:
            total = whole(self, "max_iter", max_iter, least=0)
        else:
            require(self, "epochs", epochs, is_number(epochs) and epochs >= 0, "a number, at least 0")
            total = math.ceil(Fraction(str(epochs)) * self._iterations_per_epoch)
        end = as_schedule(self.method, self.method.lr).end
        if end is not None and total > end:
            raise ConfigError(
                f"The rate of {self.method.lr} stays at 0 from iteration {end} on, so training up to {total} would "
                f"change nothing more. Use max_iter={end}, or a longer schedule."
            )
        return total

    def _refuse_passed(self, total: int, epochs: float | None) -> None:
        if total < self.iteration:
            asked = f"max_iter={total}" if epochs is None else f"epochs={epochs} (iteration {total})"
            raise ConfigError(
                f"{asked} is a total, and this run has passed it: it is at iteration {self.iteration}, after "
                f"{self.epoch} whole epochs. Ask for more, as in solve(max_iter=solver.iteration + {max(total, 1)}), "
                "or start a loop from solver.iteration or solver.epoch."
            )

    def _schedule(self, history: History) -> Schedule:
        schedule = as_schedule(self.method, self.method.lr)

        def stalls(metric: str, start: int, min_delta: float) -> tuple[np.ndarray, np.ndarray]:
            return history.stalls(metric, self.higher_is_better(metric, schedule), start, min_delta)

        return schedule.given(stalls)
