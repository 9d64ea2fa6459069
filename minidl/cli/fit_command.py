"""From a file to a trained model, with no Python."""

import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np

from minidl.arguments import as_path
from minidl.atomic import refuse_input, replacing
from minidl.cli import shell
from minidl.cli.data_commands import Resize, Spacing, image_options
from minidl.cli.shell import Backend, Datasets, Json, Matlab, Sizes, app, argument, option, pairs, show
from minidl.errors import ConfigError, DataError, SnapshotError
from minidl.files.output import HDF5_SUFFIXES, free_path
from minidl.net import Net, core_of
from minidl.snapshots import file
from minidl.snapshots.folder import Folder
from minidl.solver import Solver
from minidl.text import say, shown

if TYPE_CHECKING:
    from minidl.fitting.script import Plan


def columns(help: str) -> Any:
    return option(f"{help} Can be repeated.", metavar="COLUMN")


@app.command()
def fit(
    sources: Annotated[list[str], argument("A table, arrays, HDF5 or a folder; then any file of labels or masks.")],
    output: Annotated[Path, argument("The model to write, an .h5 file. The run is kept beside it, as NAME.run.")],
    label: Annotated[list[str] | None, columns("What to predict: a name, a number from 1, first or last.")] = None,
    group: shell.Group = None,
    signal: Annotated[bool, option("The columns are the times of one signal, in order.", "--signal")] = False,
    classification: Annotated[
        bool | None, option("Whether the labels are classes or quantities.", "--classification/--regression")
    ] = None,
    model: Annotated[str | None, option("One of md.models, such as MLP, TCN or ResNet.", metavar="NAME")] = None,
    holdout: Annotated[float | None, option("The share of rows to score on, not 0.2.", metavar="SHARE")] = None,
    epochs: Annotated[float | None, option("By default chosen by the size of the data.", metavar="N")] = None,
    batch_size: Annotated[int | None, option("Likewise.", metavar="ROWS")] = None,
    seed: Annotated[int, option("For the split, the starting weights and all noise.", metavar="N")] = 0,
    script: Annotated[Path | None, option("Also write the Python that does the same.", metavar="FILE.py")] = None,
    drop: Annotated[list[str] | None, columns("Leave out a column.")] = None,
    keep: Annotated[list[str] | None, columns("Learn from a column that looks like an ID, a date or text.")] = None,
    words: Annotated[list[str] | None, columns("Its numbers stand for categories.")] = None,
    shape: Annotated[str | None, option("The shape of one row, such as 3,-1 or 1,28,28.", metavar="SIZES")] = None,
    channels: Annotated[Literal["first", "last", "none"] | None, option("Where an array has its channels.")] = None,
    padded: shell.Padded = None,
    text_labels: Annotated[bool, option("Keep labels as text, even numbers and NA.", "--text-labels")] = False,
    key: shell.Key = None,
    header: shell.Header = None,
    skip: shell.Skip = 0,
    delimiter: shell.Delimiter = None,
    decimal: shell.Decimal = None,
    encoding: shell.Encoding = None,
    dataset: Datasets = None,
    sizes: Sizes = None,
    matlab: Matlab = False,
    resize: Resize = None,
    spacing: Spacing = None,
    on_bad_row: Annotated[Literal["skip"] | None, option("Leave out a folder's files that cannot be read.")] = None,
    backend: Backend = None,
    force: Annotated[bool, option("Replace the outputs, and a run on other data or settings.", "--force")] = False,
    json: Json = False,
) -> None:
    """Train a model on a file or folder, and score it on held-out rows.

    The net and its training are chosen to suit the data. The same command again resumes.
    """
    from minidl.fitting import hold_out  # not for --help
    from minidl.fitting.script import Plan, choices_for

    folder = as_path(output).with_suffix(".run") if output.name else output
    path = free_path(output, HDF5_SUFFIXES, force or folder.is_dir(), sources)
    code_path = script and free_path(script, [".py"], True, sources)
    given = {"label": _one(label), "group": group, "signal": signal, "drop": _one(drop), "keep": _one(keep)}
    given |= {"words": _one(words), "shape": shell.sizes(shape), "channels": channels, "seed": seed}
    given |= {"task": None if classification is None else "classification" if classification else "regression"}
    given |= {"text_labels": text_labels, "datasets": pairs(dataset), "sizes": pairs(sizes, "--sizes")}
    given |= {"matlab": matlab, "on_bad_row": on_bad_row, **image_options(resize, spacing)}
    reading = {name: value for name, value in given.items() if value}
    reading |= {name: value for name, value in (("share", holdout), ("padded", padded)) if value is not None}
    reading |= shell.layout(key, header, skip, delimiter, decimal, encoding)

    split = hold_out(sources, **reading)
    plan = Plan(split, choices_for(split, model=model, epochs=epochs, batch_size=batch_size), seed, backend, folder)
    code = plan.script(sources, reading, output).encode()
    if code_path and code_path.exists() and not force and code_path.read_bytes() != code:
        free_path(code_path, [".py"], force)
    solver = _resumed(plan, force)
    refuse_input(path, core_of(solver.net).files, ConfigError)
    if path.exists() and not _holds(path, solver.net):
        free_path(path, HDF5_SUFFIXES, force)
    if code_path:
        with replacing(code_path, DataError) as partial:
            partial.write_bytes(code)

    choices, started = plan.choices, time.perf_counter()
    rows = f"{len(split.train):,} rows for {choices.epochs:g} epochs"
    say(f"Training {choices.model} on {rows}. If it is stopped, the same command resumes.")
    solver.solve(epochs=choices.epochs)
    solver.net.save(path, force=force)
    seconds, report = time.perf_counter() - started, split.report(solver.net)
    facts = {"output": str(output), "model": choices.model, "epochs": choices.epochs, "seconds": seconds}
    facts |= {"classes": split.classes, "training_rows": len(split.train), "rows": report.rows, "groups": report.groups}
    facts |= {"scores": {name: score._asdict() for name, score in report.scores.items()}}
    wrote = " and ".join(shown(each) for each in (output, script) if each)
    show(f"{report}\nWrote {wrote}.", facts | {"notes": [*split.notes, *report.remarks]}, json)


def _one(given: list[str] | None) -> Any:
    return given[0] if given and len(given) == 1 else given


def _resumed(plan: "Plan", force: bool) -> Solver:
    """With `force`, the snapshots of another run are removed, and nothing else in their folder."""
    solver = plan.solver()
    try:
        _ = solver.iteration
    except SnapshotError as error:
        if "comes from a different" not in str(error):
            raise
        if not force:
            differences = [line for line in str(error).split("\n") if line.startswith(" ")][:6]
            cause = f"{shown(plan.snapshots)} holds a run on other data or settings."
            fix = "To start afresh, give the model another name, or give --force to replace that run and its model."
            raise SnapshotError("\n".join([cause, *differences, fix])) from None
        with (folder := Folder(plan.snapshots, core_of(solver.net).files)).locked():
            folder.prune(0)
        return plan.solver()
    return solver


def _holds(path: Path, net: Net) -> bool:
    """Whether the file is the model that a finished run wrote, so that writing it again loses nothing."""
    with suppress(SnapshotError):
        saved = file.read(path).under("parameters")
        return saved.keys() == net.parameters.keys() and all(np.array_equal(saved[k], net.parameters[k]) for k in saved)
    return False
