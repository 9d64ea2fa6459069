"""The solver as users see it: its arguments, its totals, and what a callback can ask of it."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import fields
from types import MappingProxyType
from typing import Any

import numpy as np

from minidl.arguments import Checked, PathLike, as_path, checked, listed, number, require, whole
from minidl.errors import ConfigError
from minidl.net import Net, core_of
from minidl.snapshots.folder import Folder
from minidl.solver import signals
from minidl.solver.averaging import AVERAGE, Substitution, averages, substituted
from minidl.solver.callbacks import Callback, KeepBest
from minidl.solver.epochs import Interval, checked_interval, epochs_in, iterations_in
from minidl.solver.experiment import Experiment, as_lines
from minidl.solver.history import History
from minidl.solver.loop import Loop
from minidl.solver.methods import Method
from minidl.solver.ranks import Ranks
from minidl.solver.resuming import resume
from minidl.solver.saving import Saver
from minidl.solver.schedules import Schedule
from minidl.solver.state import State
from minidl.solver.step import Recipe
from minidl.solver.trainer import Trainer
from minidl.system import enough_memory
from minidl.text import say

# The compiled step and the record of the experiment are made from these.
_FIXED = {"net", "snapshots", "resume_from", *(field.name for field in fields(Recipe))}


class Solver(Checked):
    """Trains `net` by `method`, such as `md.Adam()`.

    With the folder `snapshots`, it saves the run every `snapshot_every` (by default every three minutes), keeps the
    newest `keep`, and resumes the same experiment from there. `resume_from` continues a snapshot with changed settings
    or data. `validate_every` runs the test phase. Both intervals are a number of iterations, `"epoch"`, or a text such
    as `"5 epochs"`.

    What `freeze` names does not change, and with `train_only` nothing else does; `lr_mult` scales the rate by name.
    Those are layers, blocks, parameters, or patterns such as `"model/layer1*"`. `clip_norm` limits the joint norm of
    the gradients. An iteration takes the mean gradient of `accumulate` batches. With `average`, such as 0.999, a moving
    average of the weights is what it validates, saves as the model and leaves in the net.

    `callbacks` are `md.Callback` objects. `progress=False` hides the bar. With an MPI `communicator`, each batch is
    split across its ranks.
    """

    def __init__(
        self,
        net: Net,
        method: Method,
        snapshots: PathLike | None = None,
        snapshot_every: Interval | None = None,
        keep: int = 3,
        resume_from: PathLike | None = None,
        validate_every: Interval | None = None,
        clip_norm: float | None = None,
        freeze: Iterable[str] = (),
        callbacks: Sequence[Callback] = (),
        progress: bool = True,
        *,
        train_only: Iterable[str] | None = None,
        lr_mult: Mapping[str, float] | None = None,
        accumulate: int = 1,
        average: float | None = None,
        communicator: Any = None,
    ) -> None:
        self._ranks = Ranks(communicator)
        with self._ranks.together():
            require(self, "net", net, isinstance(net, Net), "an md.Net")
            require(self, "method", method, isinstance(method, Method), "one such as md.SGD(lr=0.01) or md.Adam()")
            self.net, self.method, self.progress = net, method, progress
            self.clip_norm = None if clip_norm is None else number(self, "clip_norm", clip_norm, above=0)
            self.average = None if average is None else number(self, "average", average, above=0, below=1)
            self.snapshots = None if snapshots is None else as_path(snapshots, "snapshots").absolute()
            self.resume_from = None if resume_from is None else as_path(resume_from, "resume_from").absolute()
            self.snapshot_every = self._interval("snapshot_every", snapshot_every)
            self.validate_every = self._interval("validate_every", validate_every)
            self.keep, self.accumulate = whole(self, "keep", keep), whole(self, "accumulate", accumulate)
            self.freeze = tuple(dict.fromkeys(listed(freeze)))
            self.train_only = None if train_only is None else tuple(listed(train_only))
            self.callbacks: tuple[Callback, ...] = tuple(listed(callbacks))
            self.rank, self.stopped = self._ranks.rank, False
            self._core = core_of(net)
            graph = self._core.training_graph(self.freeze, self.train_only, lr_mult)
            self.lr_mult = MappingProxyType(dict(lr_mult)) if lr_mult else None
            recipe = Recipe(
                graph, method, self.clip_norm, self.accumulate, self.freeze, self.train_only, self.lr_mult, self.average
            )
            self._experiment = Experiment(self._core, recipe, recorded=bool(snapshots) and self.rank == 0)
            self._saver: Saver | None = None
            if self.snapshots and self.rank == 0:
                self._saver = Saver(Folder(self.snapshots, self._core.files), self._experiment)
            self._state = State()
            self._trainer: Trainer | None = None  # compiled for that state
            self._has_looked = False  # for a snapshot to resume
            self._watched: set[str] = set()  # the metrics that callbacks and schedules follow
            self._version_left = -1  # of the weights, when the last `solve` ended
            self._left: Substitution | None = None  # what the net holds in place of the last weights
            self._check()
            self._join_ranks()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and name in vars(self):
            raise ConfigError(
                f"A solver's {name} cannot be changed. Make a new Solver, with resume_from= to continue this run; "
                "or, for a rate that changes, use one of md.schedules."
            )
        super().__setattr__(name, value)

    def _interval(self, name: str, every: Interval | None) -> Interval | None:
        return None if every is None else checked_interval(self, name, every)

    def _check(self) -> None:
        if self.validate_every and self._core.test.data is None:
            raise ConfigError('validate_every needs test data. Give the net a data layer with phase="test".')
        if self.snapshot_every and self.snapshots is None:
            warnings.warn('Nothing is saved: snapshot_every needs a folder, as in snapshots="runs/a".', stacklevel=4)
        for callback in self.callbacks:
            expected = "md.Callback objects; for a function of the solver, use md.Every(iterations, function)"
            require(self, "callbacks", callback, isinstance(callback, Callback), expected)
            if callback.every is not None:
                checked_interval(callback, "every", callback.every)
            callback.check(self)
        self._schedule(self._state)

    def _join_ranks(self) -> None:
        if self._ranks.count == 1:
            return
        if (rows := self._experiment.dataset.batch_size) < self._ranks.count:
            raise ConfigError(
                f"batch_size={rows} cannot be split across {self._ranks.count} ranks: it is the size of the whole "
                "batch, and each rank needs a row. Raise it, or start fewer ranks."
            )
        if found := self._experiment.recorded_differences(self._ranks.broadcast(self._experiment.record())):
            raise ConfigError(
                f"Rank {self.rank} (here) has another experiment than rank 0 (there). Give every rank the same net, "
                f"seed and whole data: minidl splits each batch itself.\n{as_lines(found)}"
            )
        self.net.parameters.backend = self._ranks.divided(self.net.parameters.backend)

    # What a script or a callback can ask

    @property
    def iteration(self) -> int:
        """How many iterations are done. Before the first `solve`, asking loads the snapshot that it would resume."""
        return self._resumed.iteration

    @property
    def epoch(self) -> int:
        """How many whole passes over the training rows are done."""
        return math.floor(self.iteration / self._experiment.iterations_per_epoch)

    @property
    def history(self) -> History:
        """The losses and validations so far, from the first iteration of the run on."""
        return self._resumed.history.until(self.iteration)

    @property
    def schedule(self) -> Schedule:
        """`solver.schedule(i)` is the rate of iteration `i`, given the validations so far."""
        return self._schedule(self._resumed)

    @property
    def changed_at(self) -> int:
        """The iteration at which `resume_from` last changed the settings or data, or 0."""
        return self._state.changed_at

    @property
    def best_until(self) -> int:
        """The iteration up to which KeepBest had watched the run at its last snapshot, or -1."""
        return self._state.best_until

    @property
    def memories(self) -> Mapping[str, Mapping[str, Any]]:
        """The `memory` of each callback that the run has ever had."""
        return self._state.memories

    def trained(self, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Those of `values` that fit the training phase: layers that only feed metrics may have come or gone."""
        known = self._experiment.recipe.graph.parameters
        return {name: values[name] for name in known if name in values and known[name].shape == values[name].shape}

    def memory(self, callback: Callback) -> dict[str, Any]:
        """A dict of numbers and numeric arrays for this callback, which snapshots hold."""
        alike = [each for each in self.callbacks if each.key == callback.key]
        index = next(index for index, each in enumerate(alike) if each is callback)
        return self._state.memories.setdefault(f"{callback.key} {index}", {})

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
        ranks, weights = self._ranks, self._trainer.weights() if self._trainer else None
        report = self._core.evaluator.evaluate(
            weights=weights, shard=(self.rank, ranks.count), all_gather=ranks.all_gather_large, nan_scores=True
        )
        for metric in sorted(self._watched):
            if np.ndim(report[metric]):
                raise ConfigError(
                    f"{metric!r} gives an array, which has no best. Watch a loss, or a metric such as Accuracy."
                )
        return report

    def higher_is_better(self, metric: str, asked_by: object) -> bool:
        """The direction of a loss or metric that the callback or schedule `asked_by` will watch."""
        if not self.validate_every:
            raise ConfigError(f"{type(asked_by).__name__} watches validations. Give the Solver validate_every.")
        higher = self._core.higher_is_better(metric)
        self._watched.add(metric)
        return higher

    def save_best(self, values: dict[str, np.ndarray]) -> None:
        """Make `best.h5` in the `snapshots` folder hold these weights."""
        if self._saver:
            self._saver.write_best(self._state, values)

    # Training

    @checked
    @enough_memory()
    def solve(self, max_iter: int | None = None, *, epochs: float | None = None) -> History:
        """Train until `max_iter` iterations, or `epochs` passes over the training rows, are done in total.

        Call it again with a higher total to go on. It returns the history of the whole run.
        """
        with self._ranks.together():
            total, finished = self._total(max_iter, epochs), False
            self._agree(total)
            self._resume()  # before the lock, so that a folder which is refused is also left untouched
        while not finished:  # twice only if the program's own handler of a signal lets it go on
            lock = self._saver.folder.locked() if self._saver else nullcontext()
            # The ranks meet before a signal is handed on, and again for the exception that it may become.
            with self._ranks.together(), signals.held_back() as caught, self._ranks.together(), lock:
                self._resume()
                self._refuse_passed(total, epochs)
                with self._started() as assigned:
                    if self._trainer is None:
                        self._trainer = Trainer(self._experiment, self._state, self._schedule, self._ranks)
                    self._trainer.restart_average(assigned)
                    finished = Loop(self, self._trainer, self._saver, total).train(caught)
        return self.history

    def _agree(self, total: int) -> None:
        intervals = [self.validate_every, self.snapshot_every, *(each.every for each in self.callbacks)]
        plan = total, intervals, bool(self.snapshots), bool(self.resume_from)
        if self._ranks.all_gather(plan)[0] != plan:
            raise ConfigError(
                f"Rank {self.rank} differs from rank 0 in its total, intervals, callbacks, snapshots or resume_from. "
                "Give every rank the same. Only rank 0 writes, and a callback can ask for solver.rank."
            )

    @contextmanager
    def _started(self) -> Iterator[list[str]]:
        """The weights to train on are in the net, and the callbacks have been told.

        It gives the parameters that the user has assigned in place of what the last `solve` left.
        """
        parameters, self.stopped = self.net.parameters, False
        shared = self._ranks.count > 1  # only then is it worth a copy of the weights to know their version
        assigned = shared and any(self._ranks.all_gather(parameters.snapshot().version != self._version_left))
        replaced, self._left = self._left.undo() if self._left else [], None
        replaced += self._trainer.show_last() if self._trainer else []
        with ExitStack() as stack:
            stack.callback(self._leave_weights)
            if self._saver:
                self._saver.begin(self._state, any(isinstance(each, KeepBest) for each in self.callbacks))
            if assigned:  # all start from rank 0's weights
                values, replaced = self._ranks.broadcast(({} if self.rank else dict(parameters.items()), replaced))
                parameters.update(values)
            with self._ranks.together():
                self._experiment.begin(has_trained=self._state.iteration > 0)
            for callback in self.callbacks:
                callback.on_start(self)
                stack.callback(callback.on_end, self)
            yield replaced
        if shared:
            self._version_left = parameters.snapshot().version

    def _leave_weights(self) -> None:
        """Put the average into the net, or what a callback wants left there, and set the last weights aside."""
        if self._trainer:
            self._trainer.show_average()
        left = {} if self._trainer else averages(self._state.method, self.net.parameters)
        left |= {name: value for each in self.callbacks for name, value in each.weights_to_leave(self).items()}
        self._left = Substitution(self.net.parameters, left) if left else None

    @property
    def _resumed(self) -> State:
        if not self._has_looked:  # not before it is needed, since the user may yet set the starting weights
            self._resume()
        return self._state

    def _resume(self) -> None:
        """Load the snapshot to go on from: at first, and whenever another run has written to the folder."""
        if not (self.snapshots or self.resume_from):
            return
        saver, snapshot = self._saver, None
        with self._ranks.together():
            if self.rank == 0 and not (self._has_looked and (saver is None or saver.is_as_left())):
                folder, listing = (saver.folder, saver.folder.snapshots()) if saver else (None, [])
                lineage = self._state.lineage or [self._experiment.digest(self.net.parameters)]
                with self._core.reading_kept_on_error(self._experiment):
                    snapshot = resume(folder, self._experiment, lineage[0], self.resume_from, self.say)
                self._state.lineage = lineage
                if saver:
                    saver.resumed(listing, snapshot.state if snapshot else self._state)
            snapshot = self._ranks.broadcast(snapshot)
        self._has_looked = True
        if snapshot is not None:
            self._state = state = snapshot.state
            if self.rank:  # rank 0 has done so, to compare the data
                self._experiment.read_data_as(snapshot)
            stale = self._core.class_shares if state.changed_at == state.iteration else ()
            self.net.parameters.update({k: v for k, v in self.trained(snapshot.values).items() if k not in stale})
            self._trainer = None
            self.say(f"Resuming from {snapshot.path} at iteration {state.iteration}.")
            if self.average is None:  # the run that it continues may have had one
                state.method = {name: each for name, each in state.method.items() if not name.endswith(AVERAGE)}
            with substituted(self.net.parameters, averages(state.method, self.net.parameters)):
                for callback in self.callbacks:
                    callback.on_resume(self)
            self._leave_weights()

    # Totals and rates

    def _total(self, max_iter: int | None, epochs: float | None) -> int:
        if (max_iter is None) == (epochs is None):
            raise ConfigError("solve needs one total: either max_iter or epochs.")
        per_epoch = self._experiment.iterations_per_epoch
        if epochs is None:
            total = whole(self, "max_iter", max_iter, least=0)
        else:
            number(self, "epochs", epochs, least=0)
            total = iterations_in(epochs, per_epoch)
        end = self._experiment.schedule.end
        if end is not None and total > end:
            most = f"max_iter={end}" if epochs is None else f"epochs={epochs_in(end, per_epoch):.12g}"
            raise ConfigError(
                f"The rate of {self.method.lr} stays at 0 from iteration {end} on, so training up to {total} would "
                f"change nothing more. Use {most}, or a longer schedule."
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

    def _schedule(self, state: State) -> Schedule:
        schedule = self._experiment.schedule

        def stalls(metric: str, start: int, min_delta: float) -> tuple[np.ndarray, np.ndarray]:
            return state.history.stalls(metric, self.higher_is_better(metric, schedule), start, min_delta)

        return schedule.given(stalls)
