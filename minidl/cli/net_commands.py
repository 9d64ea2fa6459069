"""The commands that run or show a net."""

import time
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from minidl import files, solver as methods
from minidl.arguments import as_path
from minidl.atomic import refuse_input
from minidl.cli import nets, shell, solvers
from minidl.cli.shell import Backend, Datasets, Force, Json, Matlab, Sizes, app, argument, option, pairs, show
from minidl.errors import ConfigError
from minidl.files import predicting
from minidl.files.feeding import packed_for
from minidl.files.folders import is_folder
from minidl.files.output import HDF5_SUFFIXES, bar, free_path
from minidl.files.table import kept_datasets
from minidl.interop.export import FORMATS
from minidl.net import Report, core_of
from minidl.pictures.plots import FORMATS as PICTURES, save_figure
from minidl.solver import CSVLog, KeepBest, Solver, TensorBoard
from minidl.text import shown

Model = Annotated[Path, argument("A model, a snapshot, a run's folder, ONNX, or a Caffe net (.prototxt).")]
Weights = Annotated[Path | None, option("For a Caffe net: its .caffemodel or .caffemodel.h5.", metavar="FILE")]
Classes = Annotated[
    list[str] | None, option("For Caffe or ONNX: each label in order, if not 0, 1, ….", "--class", metavar="NAME")
]
Shapes = Annotated[str | None, option("For a Caffe net that reads LMDB: HDF5 rows in its place.", metavar="SOURCE")]
Label = Annotated[list[str] | None, option("For a table: the labels' column.", metavar="COLUMN")]
Labels = Annotated[Path | None, option("A file of labels, or a folder of masks, for the data.", metavar="PATH")]
Tile = Annotated[str | None, option("Take large rows in tiles, such as 64,64,64; or none.", metavar="SIZES")]
Overlap = Annotated[float | None, option("The share of a tile that the next one has too, not 0.5.", metavar="SHARE")]
ROWS = "A file or folder that pack takes; or HDF5, a list of such files or a quoted glob."
REPORTED = ("data", "rows", "skipped", "scores", "each", "recall", "precision", "f1", "confusion")
METHODS: dict[str, Any] = {"sgd": lambda lr: methods.SGD(lr, momentum=0.9), "adam": methods.Adam}


@app.command()
def demo(
    max_iter: Annotated[int, option("Train for this many iterations, not 2000.", metavar="N")] = 2000,
    save: Annotated[Path | None, option("Keep the trained model in this .h5 file.", metavar="FILE")] = None,
    backend: Backend = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Train LeNet on the sample of MNIST that ships with minidl."""
    path = save and free_path(save, HDF5_SUFFIXES, force)
    solver = solvers.demo_solver(backend)
    if not json:
        print(solver.net.summary(), flush=True)
    text, facts = _trained(solver, max_iter, None)
    if path:
        solver.net.save(path, force=force)
    show(text, facts, json)


@app.command()
def train(
    start: Annotated[
        Path, argument("A Caffe solver file; a model or ONNX to train on from; a run or snapshot to continue.")
    ],
    data: Annotated[str | None, option(f"The training rows. {ROWS}", metavar="SOURCE")] = None,
    test_data: Annotated[str | None, option("The rows to validate on.", metavar="SOURCE")] = None,
    label: Label = None,
    labels: Labels = None,
    holdout: Annotated[float | None, option("Validate on this share of --data instead.", metavar="SHARE")] = None,
    group: shell.Group = None,
    patience: Annotated[
        int | None, option("Keep the best weights, and stop after N validations with no lower loss.", metavar="N")
    ] = None,
    snapshots: Annotated[
        Path | None, option("The run's folder. By default START, or the file's snapshot_prefix.", metavar="FOLDER")
    ] = None,
    max_iter: Annotated[int | None, option("The total to reach. By default the solver file's.", metavar="N")] = None,
    epochs: Annotated[float | None, option("The total, in passes over the rows.", metavar="N")] = None,
    method: Annotated[Literal["sgd", "adam"] | None, option("With --lr. sgd has momentum 0.9.")] = None,
    lr: Annotated[float | None, option("The method's learning rate.", metavar="RATE")] = None,
    batch_size: Annotated[int | None, option("By default the file's or the run's, else 64.", metavar="ROWS")] = None,
    validate_every: Annotated[
        str | None, option("Iterations, or epoch. By default the file's or the run's, else 500.", metavar="N")
    ] = None,
    weights: Weights = None,
    skip: Annotated[
        list[str] | None, option("Start this layer afresh, not from --weights. Can be repeated.", metavar="LAYER")
    ] = None,
    classes: Classes = None,
    log: Annotated[Path | None, option("Log to a .csv file, or else to a folder for TensorBoard.")] = None,
    dataset: Datasets = None,
    sizes: Sizes = None,
    matlab: Matlab = False,
    key: shell.Key = None,
    delimiter: shell.Delimiter = None,
    decimal: shell.Decimal = None,
    encoding: shell.Encoding = None,
    backend: Backend = None,
    json: Json = False,
) -> None:
    """Train a net, or resume training.

    The same command again resumes from the newest snapshot.
    """
    if (method is None) != (lr is None):
        raise ConfigError("--method and --lr go together, as in --method adam --lr 0.001.")
    rows = nets.Rows(data, test_data, pairs(dataset), matlab, batch_size, _labels(classes), pairs(sizes, "--sizes"))
    table = shell.layout(key, None, 0, delimiter, decimal, encoding) | ({"label": label} if label else {})
    rows = replace(rows, labels=labels, table=table, holdout=holdout, group=group)
    every = int(validate_every) if validate_every and validate_every.isdecimal() else validate_every
    logs = [] if log is None else [(CSVLog if log.suffix.lower() == ".csv" else TensorBoard)(log)]
    chosen = None if method is None else METHODS[method](lr)
    with ExitStack() as stack:
        solver, total = solvers.open_solver(
            start, rows, weights, skip or (), backend, chosen, snapshots, every, patience, logs, stack
        )
        if max_iter is None and epochs is None and (max_iter := total) is None:
            raise ConfigError(
                f"Say how far to train with --max-iter or --epochs, a total. It is at {solver.iteration}."
            )
        text, facts = _trained(solver, max_iter, epochs, test_data or data)
    if any(isinstance(each, KeepBest) for each in solver.callbacks):
        text += "\nThese rows chose the best weights, so new rows may score lower."
    show(f"{text}\nThe run is in {shown(solver.snapshots)}.", facts | {"snapshots": str(solver.snapshots)}, json)


@app.command()
def test(
    model: Model,
    data: Annotated[str | None, argument(f"{ROWS} A Caffe net may name its own.")] = None,
    label: Label = None,
    labels: Labels = None,
    weights: Weights = None,
    classes: Classes = None,
    plot: Annotated[Path | None, option("Draw the confusion matrix: .png, .svg or .pdf.", metavar="FILE")] = None,
    dataset: Datasets = None,
    sizes: Sizes = None,
    matlab: Matlab = False,
    tile: Tile = None,
    overlap: Overlap = None,
    key: shell.Key = None,
    header: shell.Header = None,
    skip: shell.Skip = 0,
    delimiter: shell.Delimiter = None,
    decimal: shell.Decimal = None,
    encoding: shell.Encoding = None,
    backend: Backend = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Score a net on labelled rows."""
    path = plot and free_path(plot, PICTURES, force, [*nets.model_files(model, weights), data or model])
    rows = nets.Rows(None, data, pairs(dataset), matlab, None, _labels(classes), pairs(sizes, "--sizes"))
    table = shell.layout(key, header, skip, delimiter, decimal, encoding) | ({"label": label} if label else {})
    rows, tiles = replace(rows, labels=labels, table=table), _tiles(tile, overlap)
    net = nets.open_net(model, rows, weights, backend)
    if data is None and core_of(net).test.data is None:
        raise ConfigError(f"{shown(model)} has no test data of its own. Give it after the model, such as test.h5.")
    net = nets.with_scores(net, rows, "test") if data else net
    source = rows.packed(net, rows.layer(net)) if data else nullcontext()
    with source as layer, bar("Testing", measured=False):
        report = net.evaluate(layer, **tiles)
    report = replace(report, data=shown(data)) if data else report  # and not a temporary file
    if path:
        save_figure(report.plot(), path, reads=core_of(net).files)
    show(report, _report_facts(report), json)


@app.command()
def predict(
    model: Model,
    data: Annotated[str, argument(ROWS)],
    output: Annotated[Path, argument("A .csv, .npy or .h5 file with a row for each row; or a folder for masks.")],
    keep: Annotated[
        list[str] | None, option("Copy this column or dataset to the output. Can be repeated.", metavar="COLUMN")
    ] = None,
    top: Annotated[str | None, option("Write this blob, or what this loss predicts.", metavar="NAME")] = None,
    weights: Weights = None,
    classes: Classes = None,
    dataset: Datasets = None,
    sizes: Sizes = None,
    matlab: Matlab = False,
    tile: Tile = None,
    overlap: Overlap = None,
    key: shell.Key = None,
    header: shell.Header = None,
    skip: shell.Skip = 0,
    delimiter: shell.Delimiter = None,
    decimal: shell.Decimal = None,
    encoding: shell.Encoding = None,
    backend: Backend = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Write a net's predictions to a file."""
    refuse_input(as_path(output), nets.model_files(model, weights), ConfigError)
    rows = nets.Rows(None, data, pairs(dataset), matlab, None, _labels(classes), pairs(sizes, "--sizes"))
    options: dict[str, Any] = {"keep": keep or (), "force": force, **_tiles(tile, overlap)}
    if is_folder(as_path(data)):
        count = files.write_predictions(nets.open_net(model, rows, weights, backend), data, output, top, **options)
    else:
        predicting.free_file(output, force, [data])
        net = nets.open_net(model, rows, weights, backend)
        table = shell.layout(key, header, skip, delimiter, decimal, encoding)
        with packed_for(net, own := rows.layer(net), False, True, keep=keep or (), **table) as layer:
            options |= {} if layer is own else {"keep": kept_datasets(keep or ())}
            count = files.write_predictions(net, layer, output, top, **options)
    show(
        f"Wrote {count:,} {'result' if count == 1 else 'results'} to {shown(output)}.",
        {"output": str(output), "rows": count},
        json,
    )


@app.command("time")
def time_layers(
    model: Model,
    rows: Annotated[int, option("Time a batch of this many rows, not 64.", metavar="N")] = 64,
    data: Shapes = None,
    backend: Backend = None,
    json: Json = False,
) -> None:
    """Time each layer, forward and backward."""
    net = nets.open_net(model, nets.Rows(data), None, backend, trained=False)
    with bar("Timing", measured=False):
        profile = net.profile(rows, show=False)
    timings = [timing._asdict() for timing in profile.timings]
    show(profile, {"rows": rows, "milliseconds": profile.milliseconds, "timings": timings}, json)


@app.command()
def draw(
    model: Model,
    output: Annotated[Path, argument("An .svg file; with matplotlib, also .png or .pdf.")],
    what: Annotated[
        Literal["net", "filters", "history"], option("The net, its first filters, or a run's history.")
    ] = "net",
    phase: Annotated[Literal["train", "test"], option("Which phase of the net; by default train.")] = "train",
    weights: Weights = None,
    data: Shapes = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Draw a net with its shapes, its filters, or a run's history."""
    path = free_path(output, PICTURES, force, nets.model_files(model, weights))
    if what == "history":
        save_figure(nets.open_history(model).plot(), path)
    else:
        net = nets.open_net(model, nets.Rows(data), weights, "reference", trained=what == "filters")
        if what == "filters":
            save_figure(net.plot_filters(), path, reads=core_of(net).files)
        else:
            net.diagram(phase).save(path)
    show(f"Wrote {shown(output)}.", {"output": str(output)}, json)


@app.command()
def convert(
    model: Model,
    output: Annotated[Path, argument("A model (.h5), ONNX (.onnx), or the weights alone (.npz or .mat).")],
    weights: Weights = None,
    classes: Classes = None,
    data: Shapes = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Write a net in another format."""
    path = free_path(output, [*HDF5_SUFFIXES, *FORMATS], force, [*nets.model_files(model, weights), data or model])
    net = nets.open_net(model, nets.Rows(None, data, classes=_labels(classes)), weights, "cpu")
    net.save(path, force=force) if path.suffix.lower() in HDF5_SUFFIXES else net.export(path, force=force)
    show(f"Wrote {shown(output)}.", {"output": str(output)}, json)


def _tiles(tile: str | None, overlap: float | None) -> dict[str, Any]:
    sizes = () if tile == "none" else shell.sizes(tile, "--tile")
    given = {"tile": sizes if sizes is None or len(sizes) > 1 else bool(sizes) and sizes[0], "overlap": overlap}
    return {name: value for name, value in given.items() if value is not None}


def _labels(names: list[str] | None) -> list[Any] | None:
    try:
        return [int(name) for name in names or ()] or None
    except ValueError:
        return names


def _trained(
    solver: Solver, max_iter: int | None, epochs: float | None, source: str | None = None
) -> tuple[str, dict[str, Any]]:
    """`source` names the test rows, which may be read from a temporary file."""
    first, started = solver.iteration, time.perf_counter()
    loss = solver.solve(max_iter, epochs=epochs).loss
    seconds = time.perf_counter() - started
    report = None if core_of(solver.net).test.data is None else solver.evaluate()
    report = replace(report, data=shown(source)) if source and isinstance(report, Report) else report
    text = f"Trained from iteration {first:,} to {len(loss):,} in {seconds:.1f} s." + (f"\n{report}" if report else "")
    facts = {"iteration": len(loss), "seconds": seconds, "loss": loss[-100:].mean() if len(loss) else None}
    return text, facts | {"test": _report_facts(report) if isinstance(report, Report) else None}


def _report_facts(report: Report) -> dict[str, Any]:
    facts = {name: getattr(report, name) for name in REPORTED}
    return facts | {"classes": next(iter(report.classes.values()), None) if len(report.classes) < 2 else report.classes}
