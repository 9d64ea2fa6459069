"""The net as users see it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.arguments import Checked, PathLike, as_path, checked, one_of, whole
from minidl.backends import Backend, choose
from minidl.data.storage import kinds
from minidl.errors import ConfigError, MinidlError, SnapshotError
from minidl.interop.imported.layer import ImportedModel
from minidl.layers import Layer, Neuron
from minidl.layers.data import BatchedData
from minidl.net.core import NetCore
from minidl.net.gradients import loss_gradients
from minidl.net.loading import load_weights, misfits
from minidl.net.parameters import Parameters
from minidl.net.profile import Profile, profile
from minidl.net.report import Report
from minidl.net.summary import outline, summary
from minidl.net.tiling.tiles import OVERLAP
from minidl.snapshots import file, model as snapshots
from minidl.snapshots.probes import refuse_changed
from minidl.system import enough_memory
from minidl.text import brief
from minidl.wiring import named

if TYPE_CHECKING:  # pictures, exports and explanations load when first used
    from minidl.pictures import Diagram


class Net(Checked):
    """Layers wired by their bottoms and tops. Every name, shape and label is checked now; nothing is compiled yet.

    `backend` is `"cpu"`, `"gpu"`, `"reference"` or an object such as `md.CPU(threads=2)`; None reads
    `MINIDL_BACKEND`, else `"cpu"`. `seed` fixes the starting weights, the order of the rows and all noise. `classes`
    lists the label values if they are not 0 … K-1; with several label blobs it is a dict by blob.
    """

    def __init__(
        self, layers: Iterable[Layer], backend: Backend | str | None = None, seed: int = 0, classes: Any = None
    ) -> None:
        self.layers, self.seed = _checked_layers(layers), whole(None, "seed", seed, least=-np.inf)
        self._core = NetCore(self.layers, choose(backend), self.seed, classes)
        self.classes = self._core.classes

    @property
    def backend(self) -> Backend:
        """What the net runs on, such as `md.CPU()`."""
        return self.parameters.backend

    @property
    def parameters(self) -> Parameters:
        """Read-only arrays by names such as `"conv1/weight"`. Assigning to a name sets it, after a shape check."""
        return self._core.parameters

    @checked
    def predict(
        self,
        x: Any,
        top: str | None = None,
        sizes: Any = None,
        *,
        tile: Sequence[int] | int | None = None,
        overlap: Sequence[float] | float = OVERLAP,
        samples: int | None = None,
        seed: int = 0,
    ) -> Any:
        """The blob `top`, or what the loss named `top` predicts, for each row of `x`.

        The default is the net's one loss or last blob; with several losses the result is a dict by loss name. `x` is
        an array-like, a dict of them by blob name, a data layer, or anything that `HDF5Data` takes as its source.
        A dict may give any blob, and then needs only the inputs that the result still depends on.

        Rows of different sizes come as a list, or padded, with their true `sizes`. A result whose size follows theirs
        is then a list of arrays.

        With `tile`, a size for each spatial axis, larger rows go through the net in tiles that share the fraction
        `overlap` with the next. Their results are blended, or averaged if they have no spatial axes. A net trained on
        patches tiles by its patch, unless given another size, or `tile=False` for whole rows.

        With `samples`, that many draws are stacked on a new first axis. Dropout and noise are then on, and follow from
        `seed`; all else is as in testing.
        """
        if samples is None:
            return self._core.predictor.predict(x, top, sizes, tile, overlap)
        return self._core.predictor.sample(x, top, sizes, tile, overlap, samples, seed)

    @checked
    def classify(
        self,
        x: Any,
        top: str | None = None,
        sizes: Any = None,
        *,
        tile: Sequence[int] | int | None = None,
        overlap: Sequence[float] | float = OVERLAP,
    ) -> Any:
        """The most likely class of each row or position, in the labels' own values. The arguments are as in `predict`.

        `top` names a loss for classes, or a blob of scores. Without it, a net with several such losses gives a dict by
        loss name. With tiles, the classes of positions come in the smallest integer type that holds them.
        """
        return self._core.predictor.classify(x, top, sizes, tile, overlap)

    @checked
    def evaluate(
        self,
        data: Any = None,
        sizes: Any = None,
        *,
        tile: Sequence[int] | int | None = None,
        overlap: Sequence[float] | float = OVERLAP,
    ) -> Report:
        """A `Report` of every loss and metric of the test phase, on its own data or on `data`.

        `data` has the targets too, and like the other arguments is given as in `predict`. With tiles, the losses and
        metrics get the blended scores of whole rows.
        """
        return self._core.evaluator.evaluate(data, sizes, tile, overlap)

    @checked
    def gradients(
        self, data: Any, of: str | Iterable[str] | None = None, training: bool = False, sizes: Any = None
    ) -> dict[str, Any]:
        """The gradient of the total loss on the rows of `data`, taken as one batch. Nothing in the net changes.

        `of` names parameters or blobs, by default all learnt parameters and the inputs that are not labels. With
        `training=True` it runs the training phase, with the noise of iteration 0 and the batch's own statistics.
        """
        return loss_gradients(self._core, data, of, training, sizes)

    @checked
    def explain(
        self,
        x: Any,
        method: str = "gradient",
        target: Any = None,
        layer: str | None = None,
        *,
        top: str | None = None,
        sizes: Any = None,
        steps: int = 50,
        tile: Any = None,
        overlap: Any = OVERLAP,
    ) -> Any:
        """For each row of `x`, what the score of `target`, before any softmax or sigmoid, owes to each input value.

        `"gradient"` is the signed derivative. `"integrated"` is integrated gradients from zeros, at `steps` points.
        `"gradcam"` is a map of `layer`, by default the last with spatial axes, at the input's size, with one channel.
        `target` is a class or an output's number, or one for each row; by default it is the predicted one. The other
        arguments are as in `predict`. The result has the form of `x`, and is a dict if the net has several inputs.
        """
        from minidl.net.explaining import Explanation, explain

        run = Explanation(self._core, x, method, target, layer, top, sizes, steps, tile, overlap)
        return explain(self._core, run, x)

    @checked
    def plot_explanation(
        self,
        x: Any,
        method: str = "gradient",
        target: Any = None,
        layer: str | None = None,
        *,
        top: str | None = None,
        sizes: Any = None,
        steps: int = 50,
        tile: Any = None,
        overlap: Any = OVERLAP,
        rows: int = 8,
    ) -> Any:
        """`explain` for the first `rows` rows, over the signal, image, volume or columns, as a matplotlib figure."""
        from minidl.net.explaining import Explanation
        from minidl.net.viewing import plot_explanation

        rows = whole(None, "rows", rows, most=64)
        run = Explanation(self._core, x, method, target, layer, top, sizes, steps, tile, overlap, rows)
        return plot_explanation(self._core, run)

    @checked
    def plot_batch(self, iteration: int = 0, rows: int = 8, top: str | None = None) -> Any:
        """The first `rows` rows that training sees at that iteration, with their labels or masks, as a figure.

        It draws the blob `top`, by default what the first layer that learns is given: after patches and augmentation.
        """
        from minidl.net.viewing import plot_batch

        iteration, rows = whole(None, "iteration", iteration, 0, 2**31 - 1), whole(None, "rows", rows, most=64)
        return plot_batch(self._core, iteration, rows, top)

    @checked
    def summary(self, depth: int = 0) -> str:
        """Each layer's output shape, parameters, work and memory, as a table.

        `depth` levels of blocks, and of an imported model's submodules, are opened.
        """
        return summary(self._core.train, self._core.batch_size, _depth(depth))

    @checked
    def profile(self, rows: int | None = None, show: bool = True, depth: int = 0) -> Profile:
        """Time each layer, forward and backward, on `rows` rows (by default a batch), and print the table if `show`.

        `depth` is as in `summary`. The result has `timings` and their total, `milliseconds`.
        """
        rows = self._core.batch_size if rows is None else whole(None, "rows", rows)
        return profile(outline(self._core.train, _depth(depth), training=True), self.backend, rows, show)

    @checked
    def diagram(self, phase: str = "train", depth: int = 0) -> "Diagram":
        """The layers of one phase with their shapes. It shows in a notebook, and has `save(path)`."""
        from minidl.pictures import Diagram

        one_of(None, "phase", phase, "train", "test")
        chosen = self._core.train if phase == "train" else self._core.test
        return Diagram(chosen.layers, chosen.graph, self._core.files, _depth(depth))

    def _repr_svg_(self) -> str:
        return self.diagram().svg

    @checked
    def plot_filters(self, layer: str | None = None) -> Any:
        """The weights of `layer`, by default the first that has some, as a matplotlib figure."""
        from minidl.pictures import plot_filters

        return plot_filters(self._core.train.layers, self._core.train.graph, self.parameters, layer)

    @checked
    def save(self, path: PathLike, force: bool = False) -> None:
        """Write one HDF5 file that `md.load` needs nothing else to read. It holds no data rows and no paths.

        It replaces only a model, or with `force=True` any file but one that the net reads.
        """
        file.refuse_replacing(as_path(path), self._core.files, force, file.is_model, "a saved model")
        file.write(as_path(path), self._core.as_model().contents())

    @checked
    def export(
        self,
        path: PathLike,
        top: str | None = None,
        shapes: Mapping[str, Any] | None = None,
        force: bool = False,
        *,
        opset: int | None = None,
        output_name: str | Sequence[str] | Mapping[str, str] | None = None,
    ) -> None:
        """Write what `predict(x, top)` computes as `.onnx`, or the parameters as `.npz` or `.mat`.

        `shapes` gives an input, by name, another row shape than the net was built for. None in it leaves an axis free,
        as is each that differed among the rows that the net was built on. Without `force`, it replaces only an export.
        `opset` is 18 by default, and at least 11. Outputs are named after their loss or blob, unless `output_name`
        gives a name, a list of them, or a dict from old names to new.
        """
        from minidl.net.exporting import export

        export(self._core, as_path(path), top, shapes, force, opset, output_name)

    @checked
    @enough_memory()
    def load_weights(self, path: PathLike | Mapping[str, Any], skip: str | Iterable[str] = ()) -> None:
        """Take the parameters by name from a model, snapshot or run folder, a dict, `.npz` or `.safetensors`.

        `skip` names layers, blocks or parameters to leave as they are, or has patterns such as `"model/fc*"`.
        It loads all the others or none. A model that has this net's classes in another order is refused.
        """
        load_weights(self._core, path, skip)

    def __repr__(self) -> str:
        return f"<Net of {len(self.layers)} layers on {self.backend}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Compiled programs stay behind when a net is copied or sent to another process."""
        state = dict(self.parameters.items()), self._core.adopted
        return Net, (self.layers, self.backend, self.seed, self.classes), state

    def __setstate__(self, state: tuple[Any, Any]) -> None:
        for readings in state[1]:
            self._core.read_as(readings)
        self.parameters.update(state[0])


def core_of(net: Net) -> NetCore:
    """What the rest of minidl needs of a net, and users do not."""
    return net._core


def without_data(net: Net) -> Net:
    """A net with the same weights, as `save` and `load` would give it. Its pickle holds no rows and no paths."""
    core = core_of(net)
    bare = Net(core.saved_layers, net.backend, net.seed, net.classes)
    bare.parameters.update(net.parameters)
    return bare


@checked
def load(path: PathLike, backend: Backend | str | None = None, check_code: bool = True) -> Net:
    """The net in a model file or a snapshot; from a run's folder, its `best.h5` or else its newest snapshot.

    An ONNX file gives a net that predicts. It refuses a layer of your own that now computes something else than
    when it was saved, unless `check_code=False`.
    """
    backend = choose(backend)
    if os.path.isfile(as_path(path)) and file.kind_of(as_path(path)) == kinds.ONNX:  # noqa: PTH113
        from minidl.interop.imported import onnx_reader  # slow to import

        layers, classes, files = onnx_reader.load(path)
        net = Net(layers, backend, classes=classes)
        core_of(net).model_files = files
        return net
    model = snapshots.load(path)
    if any(isinstance(layer, BatchedData) for layer in model.layers):
        raise SnapshotError(f"cannot load {path}: it names data of its own, which no file written by minidl does.")
    try:
        net = Net(model.layers, backend, model.seed, model.classes)
    except MinidlError as error:
        raise SnapshotError(f"cannot load {path}: {error}") from error
    if found := misfits(net.parameters.shapes, model.values):
        raise SnapshotError("\n".join([f"cannot load {path}: its parameters do not fit its layers.", *found.values()]))
    if check_code and model.probes:
        refuse_changed(path, model.probes, core_of(net).probes)
    net.parameters.update({name: model.values[name] for name in net.parameters})
    for layer in (*core_of(net).train.layers, *core_of(net).test.layers):
        if isinstance(layer, ImportedModel):  # so that it starts from these weights in another net too
            own = {name: each for name, each in net.parameters.items() if name.startswith(f"{layer.name}/")}
            layer.start.update({name.removeprefix(f"{layer.name}/"): each for name, each in own.items()})
    return net


def _depth(depth: int) -> int:
    return whole(None, "depth", depth, least=0)


def _checked_layers(layers: Iterable[Layer]) -> Sequence[Layer]:
    if not isinstance(layers, Iterable):
        raise ConfigError(f"A net takes a list of layers, not {brief(layers)}.")
    layers = list(layers)
    for index, layer in enumerate(layers):
        if not isinstance(layer, Layer):
            fix = ""
            if isinstance(layer, list | tuple):
                fix = " To put a list of layers in its place, write a * before it."
            elif isinstance(layer, Neuron):
                fix = " Give it to a layer as neuron=, or to md.Activation."
            raise ConfigError(f"Item {index} of the layers is a {type(layer).__name__}, not a layer.{fix}")
    return named(layers)
