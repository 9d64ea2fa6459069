"""The net as users see it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from minidl.arguments import PathLike, as_path
from minidl.backends import Backend, Program, choose
from minidl.backends.base import Exchange
from minidl.data import Dataset
from minidl.errors import ConfigError, MinidlError, SnapshotError
from minidl.graph import Shape, Step
from minidl.interop.export import encoder
from minidl.layers import Layer, Neuron
from minidl.layers.data import BatchedData
from minidl.net.core import NetCore
from minidl.net.gradients import loss_gradients
from minidl.net.parameters import Parameters
from minidl.net.profile import Profile, profile
from minidl.net.report import Report
from minidl.net.runner import Arrays
from minidl.net.summary import summary
from minidl.pictures import Diagram, plot_filters
from minidl.snapshots import model as snapshots
from minidl.snapshots.file import write_whole
from minidl.text import printable
from minidl.wiring import Graph


class Net:
    """Layers wired by their bottoms and tops. Every name, shape and label is checked now; nothing is compiled yet.

    `backend` is `"cpu"`, `"gpu"`, `"reference"` or an object such as `md.CPU(threads=2)`; None reads
    `MINIDL_BACKEND`, else `"cpu"`. `seed` fixes the starting weights, the order of the rows and all noise. `classes`
    lists the label values if they are not 0 … K-1; with several label blobs it is a dict by blob.
    """

    def __init__(
        self, layers: Iterable[Layer], backend: Backend | str | None = None, seed: int = 0, classes: Any = None
    ) -> None:
        if not isinstance(seed, int | np.integer):
            raise ConfigError(f"seed={seed!r} must be a whole number.")
        self.layers = _checked_layers(layers)
        self.seed = int(seed)
        self.backend = choose(backend)
        self._core = core = NetCore(self.layers, self.backend, self.seed, classes)
        self._train, self._test, self.classes = core.train, core.test, core.classes
        self._parameters, self._inference = core.parameters, core.predictor

    @property
    def parameters(self) -> Parameters:
        """Read-only arrays by names such as `"conv1/weight"`. Assigning to a name sets it, after a shape check."""
        return self._parameters

    def predict(self, x: Any, top: str | None = None) -> Any:
        """The blob `top`, or what the loss named `top` predicts, for each row of `x`.

        The default is the net's one loss or last blob; with several losses the result is a dict by loss name. `x` is
        an array-like, a dict of them by blob name, a data layer, or anything that `HDF5Data` takes as its source.
        """
        return self._inference.predict(x, top)

    def classify(self, x: Any) -> Any:
        """The most likely class of each row or position, in the labels' own values; a dict for several heads."""
        return self._inference.classify(x)

    def evaluate(self, data: Any = None) -> Report:
        """Every loss and metric of the test phase, on its own data or on `data`, which is given as in `predict`."""
        return self._inference.evaluate(data)

    def gradients(self, data: Any, of: str | Iterable[str] | None = None, training: bool = False) -> dict[str, Any]:
        """The gradient of the total loss on the rows of `data`, taken as one batch. Nothing in the net changes.

        `of` names parameters or blobs, by default all learnt parameters and the inputs that are not labels. With
        `training=True` it runs the training phase, with the noise of iteration 0 and the batch's own statistics.
        """
        phase = self._train if training or not self._test.graph.losses else self._test
        return loss_gradients(phase, data, of, training, self.classes, self._inference.readings, self.compile)

    def summary(self) -> str:
        """Each layer's output shape, parameters, work and memory, as a table."""
        data = self._train.data or self._test.data
        return summary(self._train.layers, self._train.wire(training=False), data.batch_size if data else 1)

    def profile(self, rows: int | None = None, show: bool = True) -> Profile:
        """Time each layer, forward and backward, on `rows` rows (by default a batch), and print the table."""
        data = self._train.data or self._test.data
        rows = rows if rows is not None else data.batch_size if data else 1
        found = profile(self._train.graph, [layer.name for layer in self._train.layers], self.backend, rows)
        if show:
            print(found)
        return found

    def diagram(self, phase: str = "train") -> Diagram:
        """The layers of one phase with their shapes. It shows in a notebook, and has `save(path)`."""
        if phase not in ("train", "test"):
            raise ConfigError(f'phase={phase!r} must be "train" or "test".')
        chosen = self._train if phase == "train" else self._test
        return Diagram(chosen.layers, chosen.graph)

    def _repr_svg_(self) -> str:
        return self.diagram().svg

    def plot_filters(self, layer: str | None = None) -> Any:
        """The weights of `layer`, by default the first that has some, as a matplotlib figure."""
        return plot_filters(self._train.layers, self._train.graph, self.parameters, layer)

    def save(self, path: PathLike) -> None:
        """Write one HDF5 file that `md.load` needs nothing else to read. It holds no data rows and no paths."""
        snapshots.save(path, self.as_model())

    def export(self, path: PathLike, top: str | None = None, shapes: Mapping[str, Shape] | None = None) -> None:
        """Write what `predict(x, top)` computes as `.onnx`, or the parameters as `.npz` or `.mat`.

        `shapes` gives an input, by name, another row shape than the net was built for.
        """
        file = as_path(path)
        encode, step = encoder(file), self._inference.prediction_step(top, shapes)
        write_whole(file, encode(step, self._test.shapes, self.parameters, self.classes))

    def load_weights(self, path: PathLike, skip: str | Iterable[str] = ()) -> None:
        """Take the parameters of a model, snapshot or run folder by layer name, except for the layers in `skip`."""
        skipped = self.named_layers(skip, "skip")
        known = {name: each for name, each in self.parameters.known.items() if skipped.isdisjoint(each.layers)}
        known = {name: each for name, each in known.items() if name not in self.class_shares}
        values = snapshots.load_values(path)
        if misfits := _misfits({name: each.shape for name, each in known.items()}, values):
            layers = list(dict.fromkeys([*sorted(skipped), *(known[name].layers[0] for name in misfits)]))
            unused = sorted({name.rpartition("/")[0] for name in values.keys() - self.parameters.keys()})
            raise SnapshotError(
                "\n".join([f"{path} does not fit this net, so nothing was loaded.", *misfits.values()])
                + (
                    f"\nIt has weights for {', '.join(map(repr, unused))}, which this net does not use."
                    if unused
                    else ""
                )
                + f"\nTo load the rest, give skip={layers}."
            )
        self.parameters.update({name: values[name] for name in known})

    def __repr__(self) -> str:
        return f"<Net of {len(self.layers)} layers on {self.backend}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Compiled programs stay behind when a net is copied or sent to another process."""
        return Net, (self.layers, self.backend, self.seed, self.classes), dict(self.parameters)

    def __setstate__(self, values: Mapping[str, np.ndarray]) -> None:
        self.parameters.update(values)

    # What the solver and the exporters build on.

    @property
    def training_data(self) -> Dataset | None:
        return self._train.data

    @property
    def test_data(self) -> Dataset | None:
        return self._test.data

    @property
    def input_shapes(self) -> dict[str, Shape]:
        """The shape of one row of each of the training data's tops."""
        return dict(self._train.shapes)

    @property
    def training_layers(self) -> list[Layer]:
        return self._core.training_layers

    @property
    def class_shares(self) -> set[str]:
        return self._core.class_shares

    def training_graph(self, freeze: str | Iterable[str] = ()) -> Graph:
        return self._core.training_graph(freeze)

    def compile(self, step: Step, rows: int, exchange: Exchange | None = None) -> Program:
        return self.parameters.compile(step, rows, exchange)

    def predict_in_chunks(self, x: Any, top: str | None = None) -> tuple[int, Iterator[tuple[Arrays, Arrays]]]:
        return self._inference.in_chunks(x, top)

    def evaluate_together(self, rank: int, ranks: int, gather: Callable[[Any], Sequence[Any]]) -> Report:
        return self._core.evaluate(None, rank, ranks, gather)

    def higher_is_better(self, name: str) -> bool:
        return self._core.higher_is_better(name)

    def as_model(self) -> snapshots.Model:
        return self._core.as_model()

    def named_layers(self, given: str | Iterable[str], argument: str) -> set[str]:
        return self._core.named_layers(given, argument)


def core_of(net: Net) -> NetCore:
    """What the rest of minidl needs of a net, and users do not."""
    return net._core


def load(path: PathLike, backend: Backend | str | None = None) -> Net:
    """The net in a model file or a snapshot; from a run's folder, its `best.h5` or else its newest snapshot."""
    backend, model = choose(backend), snapshots.load(path)
    if any(isinstance(layer, BatchedData) for layer in model.layers):
        raise SnapshotError(f"cannot load {path}: it names data of its own, which no file written by minidl does.")
    try:
        net = Net(model.layers, backend, model.seed, model.classes)
    except MinidlError as error:
        raise SnapshotError(f"cannot load {path}: {error}") from error
    if misfits := _misfits(net.parameters.shapes, model.values):
        raise SnapshotError(
            "\n".join([f"cannot load {path}: its parameters do not fit its layers.", *misfits.values()])
        )
    net.parameters.update({name: model.values[name] for name in net.parameters})
    return net


def _checked_layers(layers: Iterable[Layer]) -> Sequence[Layer]:
    if not isinstance(layers, Iterable):
        raise ConfigError(f"A net takes a list of layers, not {layers}.")
    layers = list(layers)
    for index, layer in enumerate(layers):
        if not isinstance(layer, Layer):
            fix = ""
            if isinstance(layer, list | tuple):
                fix = " To put a list of layers in its place, write a * before it."
            elif isinstance(layer, Neuron):
                fix = " Give it to a layer as neuron=, or to md.Activation."
            raise ConfigError(f"Item {index} of the layers is a {type(layer).__name__}, not a layer.{fix}")
    return layers


def _misfits(shapes: Mapping[str, Shape], values: Mapping[str, np.ndarray]) -> dict[str, str]:
    """A line for each parameter that `values` lacks or has in another shape."""
    found = {name: f"shape {values[name].shape}" if name in values else "missing" for name in shapes}
    return {
        name: f"  {printable(name)}   {found[name]} there, {shape} here"
        for name, shape in shapes.items()
        if found[name] != f"shape {shape}"
    }
