"""Which snapshot a solver goes on from, or why it may not."""

from collections.abc import Callable
from pathlib import Path

from minidl.errors import SnapshotError
from minidl.snapshots import file
from minidl.snapshots.folder import Folder, read_snapshot
from minidl.solver.experiment import Difference, Experiment, as_lines
from minidl.solver.state import Snapshot

Say = Callable[[str], None]


def resume(folder: Folder | None, experiment: Experiment, start: int, source: Path | None, say: Say) -> Snapshot | None:
    """The snapshot to go on from, or None for a fresh start. Nothing is written.

    `start` is the digest of the starting weights, and `source` is the solver's `resume_from`.
    """
    newest = _newest(folder, say)
    if source is not None:
        return _continuation(experiment, source, newest, say)
    if folder is not None and newest is not None:
        _refuse(experiment, newest, experiment.differences(newest))
        if start not in newest.state.lineage and not is_best(folder, experiment, start):
            what = "are neither those that the run there started from, nor any that it saved"
            _refuse(experiment, newest, [("starting weights", what)])
        _refuse(experiment, newest, experiment.figure_differences(newest))
    return newest


def is_best(folder: Folder, experiment: Experiment, digest: int) -> bool:
    """Whether those are the weights in the folder's best.h5."""
    return folder.best.exists() and experiment.digest(file.read(folder.best).under("parameters")) == digest


def _newest(folder: Folder | None, say: Say) -> Snapshot | None:
    found = None if folder is None else folder.newest(say)
    return None if found is None else Snapshot(*found)


def _continuation(experiment: Experiment, path: Path, newest: Snapshot | None, say: Say) -> Snapshot:
    """The snapshot at `path`, unless the folder's `newest` continues it already."""
    if newest is not None and newest.state.continues.get("name") == path.name and not path.exists():  # since pruned
        _refuse(experiment, newest, experiment.differences(newest))
        return newest
    source = _newest(Folder(path), say) if path.is_dir() else Snapshot(path, read_snapshot(path))
    if source is None:
        raise SnapshotError(f"resume_from: {path} holds no snapshot iter_<n>.h5. Check the path.")
    state = source.state
    with file.understood(source.path):
        _refuse(experiment, source, experiment.layer_differences(source.experiment))
    if newest is not None and (newest.digest, newest.state.iteration) != (source.digest, state.iteration):
        # A folder may have gained snapshots since it was continued.
        if newest.state.continues.get("key") not in (state.lineage if path.is_dir() else [source.digest]):
            raise SnapshotError(
                f"{newest.path} is in the way: that folder holds a run that does not continue from {source.path}. "
                "To go back to an older snapshot or branch off, choose another snapshots folder. "
                "To go on from the newest, leave out resume_from, or name that folder in it."
            )
        _refuse(experiment, newest, experiment.differences(newest))
        return newest
    if experiment.differences(source):
        state.changed_at = state.iteration
        with file.understood(source.path):
            if source.experiment["settings"]["method"]["class"] != type(experiment.recipe.method).__name__:
                state.method, state.since = {}, {}
    if newest is None or not path.is_dir():
        state.continues = {"name": path.name, "key": source.digest}
    return source


def _refuse(experiment: Experiment, snapshot: Snapshot, differences: list[Difference]) -> None:
    if not differences:
        return
    path, kind = str(snapshot.path), "experiment"
    way_out = f"To continue from it with these changes on purpose, give the Solver resume_from={path!r}."
    if experiment.layer_differences(snapshot.experiment):
        parameters, kind = experiment.recipe.graph.parameters, "net"
        skip = list(dict.fromkeys(parameters[name].layers[0] for name in experiment.misfits(snapshot)))
        call = f"net.load_weights({path!r}, skip={skip})" if skip else f"net.load_weights({path!r})"
        way_out = f"To keep the weights that still fit, call {call} and choose another folder."
    afresh = "To start afresh, choose another snapshots folder."
    raise SnapshotError(f"{path} comes from a different {kind}.\n{as_lines(differences)}\n{afresh}\n{way_out}")
