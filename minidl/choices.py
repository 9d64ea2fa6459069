"""How to train on data that comes with no net: what `minidl fit` and the estimators choose.

The model follows from the shape of a row, and the rest from the size of the data. Nothing is timed or tried out, so the
same data gets the same choices on every machine, and a run resumes. The length of training is fixed beforehand, so no
rows are spent on deciding when to stop.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass
from fractions import Fraction
from typing import Any, Literal, NamedTuple

from minidl import layers as md, models
from minidl.arguments import listed, number, require, whole
from minidl.errors import ConfigError, did_you_mean
from minidl.layers import Layer
from minidl.solver import AdamW, Method, schedules
from minidl.solver.epochs import epochs_in

MODELS = tuple(models.__all__)

_SHORTEST_SIGNAL = 9  # a row with fewer times is read as a table
_FEW_SIGNALS = 10_000  # more are enough to learn the kernels from
_PATCH = {1: 2048, 2: 256, 3: 64}  # by rank: the longest side that a U-Net trains on
_SIDE = {1: 2**16, 2: 320, 3: 96}  # by rank: longer sides are pooled before a ResNet
_AUGMENTED_EPOCHS = 20  # in fewer, a net has no time to learn its rows by heart
_BATCH_POSITIONS = 2**19  # bounds the memory of a step
_SMOOTHING, _SHARPENING = 0.1, 1.5  # of MiniRocket's labels in training, and of its scores outside it


@dataclass(frozen=True, kw_only=True)
class Task:
    """What is known of the training data."""

    rows: int
    shape: tuple[int, ...]  # of a row, channels first; where sizes differ, the median
    target: Literal["classes", "labels", "values"]  # one class, several yes or no, or numbers
    outputs: int
    rank: int | None = None  # how many axes are spatial; by default all but the first
    varies: bool = False  # rows differ in size
    masks: bool = False  # there is a target for each position
    missing: bool = False
    missing_targets: bool = False

    @property
    def space(self) -> tuple[int, ...]:
        return tuple(map(int, self.shape[1 if self.rank is None else len(self.shape) - self.rank :]))


class Choices(NamedTuple):
    """For `Solver(Net([HDF5Data(…, **data), *layers]), method).solve(epochs=epochs)`.

    The layers read the tops "data" and "label". The one loss of the test phase is named "loss".
    """

    model: str
    layers: list[Layer]
    data: dict[str, Any]
    method: Method
    epochs: float

    @property
    def scores(self) -> str:
        """The blob that the loss reads."""
        return self.layers[-1].bottoms[0]


class _Training(NamedTuple):
    lr: float
    weight_decay: float
    batch_size: int
    epochs: float
    l1: float = 0


def choose(
    task: Task,
    model: str | None = None,
    layers: Sequence[Layer] | None = None,
    method: Method | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
) -> Choices:
    """What is not given is chosen. `model` is one of `MODELS`; `layers` is a body, which gets a last layer."""
    require(None, "method", method, isinstance(method, Method | None), "None, or one such as md.Adam(0.001)")
    if layers is None and model is None:
        _refuse_odd_shape(task)
    name = "layers" if layers is not None else _usual_model(task) if model is None else _named_model(model, task)
    data = {} if layers is not None else _patches(task)
    usual = _training(task, name, data.get("patch", task.space))
    batch_size = usual.batch_size if batch_size is None else whole(None, "batch_size", batch_size)
    data["batch_size"] = min(task.rows, batch_size)
    if epochs is None:
        epochs = _until_end(method, Fraction(task.rows, data["batch_size"])) or math.ceil(usual.epochs)
    number(None, "epochs", epochs, above=0)
    if method is None:
        rate = schedules.WarmUp(schedules.Cosine(usual.lr, epochs=epochs), epochs=epochs / 20)
        method = AdamW(rate, weight_decay=_rounded(usual.weight_decay), l1=_rounded(usual.l1))
    stack = _around_body(task, listed(layers)) if layers is not None else _around_model(task, name, epochs)
    return Choices(name, stack, data, method, epochs)


def _until_end(method: Method | None, per_epoch: Fraction) -> float | None:
    """The epochs after which the method's rate stays at 0, if it does."""
    end = method and schedules.as_schedule(method, method.lr).in_iterations(per_epoch).end
    return epochs_in(end, per_epoch) if end else None


def _refuse_odd_shape(task: Task) -> None:
    if len(task.space) > 3:
        raise ConfigError(f"Rows of the shape {task.shape} have more than three spatial axes, and no model reads such.")
    if 0 < len(task.space) < len(task.shape) and task.shape[0] > 4 and task.shape[0] >= 4 * task.shape[-1]:
        raise ConfigError(
            f"Rows of the shape {task.shape} look as if their {task.shape[-1]} channels come last. Put them first, as "
            f"numpy.moveaxis(X, -1, 1) does. If there are {task.shape[0]} channels, name the model or give its layers."
        )


def _usual_model(task: Task) -> str:
    if task.masks:
        return "UNet"
    if not task.space or (max(task.space) < _SHORTEST_SIGNAL and not task.varies):
        return "MLP"
    if len(task.space) == 1:
        return "MiniRocket" if task.rows <= _FEW_SIGNALS else "InceptionTime"
    return "ResNet"


def _named_model(given: str, task: Task) -> str:
    if not (name := {each.lower(): each for each in MODELS}.get(str(given).lower())):
        raise ConfigError(f"There is no model {given!r}. {did_you_mean(given, MODELS)}")
    rank, is_fixed = len(task.space), not task.varies
    needs = {"MLP": (is_fixed, "rows of one size"), "EEGNet": (rank == 1 and is_fixed, "signals of one length")}
    needs |= dict.fromkeys(("ResNet", "UNet"), (rank > 0, "signals, images or volumes"))
    fits, what = needs.get(name, (rank == 1, "signals"))
    if task.masks != (name == "UNet"):
        fits, what = False, f"a label for each {'row' if task.masks else 'position'}"
    if not fits:
        raise ConfigError(f"{name} needs {what}, which this data does not have. {_usual_model(task)} suits it.")
    return name


def _patches(task: Task) -> dict[str, Any]:
    if not task.masks or not (task.varies or max(task.space) > _PATCH[len(task.space)]):
        return {}
    patch = tuple(min(size, _PATCH[len(task.space)]) for size in task.space)
    return {"patch": patch} | ({} if task.target == "values" else {"foreground": 0.33})


def _training(task: Task, model: str, trained: tuple[int, ...]) -> _Training:
    """`trained` is the spatial size of a row in training. Small data gets more epochs, and large data more steps."""
    rows, positions = task.rows, math.prod(trained)
    batch_size = _within(2, _BATCH_POSITIONS // positions, 32)
    if model == "MLP" or not trained:
        batch_size = _within(32, 2 ** round(math.log2(rows / 200)), 512)
        # Decay is strong with few rows for each feature. One of many classes tells more than a yes or no.
        bits = math.log2(max(2, task.outputs)) if task.target == "classes" else 1
        decay = min(150 * math.prod(task.shape), 2000) / max(rows, 100) / bits
        epochs = _within(100, 10_000 / rows, 300) if rows < 10_000 else max(10, 10_000 / math.sqrt(rows))
        return _Training(3e-3, decay, batch_size, epochs)
    if model == "MiniRocket":
        l1 = 0.3 / math.sqrt(rows) if task.target == "values" else 0  # or its many features would fit the noise
        return _Training(2e-4, 0, batch_size, _within(10, 4e7 / (rows * positions), 300), l1)
    if task.masks:
        steps = _within(500, 100 * math.sqrt(rows * math.prod(task.space) / positions), 5000)
        batch_size = min(batch_size, 8, rows)
        return _Training(3e-3, 0.01, batch_size, max(10, steps * batch_size / rows))
    epochs = 4000 / math.sqrt(rows * max(1, positions / 4096))
    return _Training(3e-3, 0.05, batch_size * (2 if rows > 20_000 else 1), _within(5, epochs, 200))


def _rounded(value: float) -> float:
    """For a script that people read."""
    return float(f"{value:.2g}")


def _within(least: int, value: Any, most: int) -> Any:
    return max(least, min(value, most))


# The layers


def _around_model(task: Task, name: str, epochs: float) -> list[Layer]:
    layers = _standardized(task)
    if task.space and name != "EEGNet":  # which takes its electrodes for a spatial axis
        layers.append(md.Channels(name="channels", axis=None if len(task.space) == len(task.shape) else 1))
    factors = tuple(math.ceil(size / _SIDE.get(len(task.space), size)) for size in task.space)
    if name == "ResNet" and max(factors) > 1:
        layers.append(md.Pooling(kernel=factors, mode="mean"))
    label = "label"
    # No flips, since left and right may be the very question; and a number to predict may be a size or a place.
    if name in ("ResNet", "UNet") and len(task.space) > 1 and task.target != "values" and epochs >= _AUGMENTED_EPOCHS:
        label = "moved_label" if task.masks else label
        blobs: dict[str, Any] = {"bottoms": [layers[-1].name, "label"], "tops": ["moved", label]} if task.masks else {}
        turn = (10, 0, 0) if len(task.space) == 3 else 10  # within the slices, which may be thick
        layers.append(md.RandomAffine(rotate=turn, scale=0.1, shift=0.1, **blobs))
        layers.append(md.RandomIntensity(scale=0.1, shift=0.1))
    layers.append(_model(task, name))
    if name != "MiniRocket" or task.target != "classes":
        return [*layers, *_losses(task, "model", label)]
    # Smoothed labels keep it from overfitting, but leave its probabilities far less sure than it is right.
    return [
        *layers,
        md.SoftmaxLoss(name="smoothed", bottoms=["model", label], smoothing=_SMOOTHING, phase="train"),
        md.Rescale(name="sharpened", bottoms="model", scale=_SHARPENING, phase="test"),
        md.SoftmaxLoss(name="loss", bottoms=["sharpened", label], phase="test"),
    ]


def _around_body(task: Task, body: list[Layer]) -> list[Layer]:
    require(None, "layers", body, all(isinstance(each, Layer) for each in body), "a list of layers")
    if any(isinstance(each, md.Loss | md.MemoryData | md.HDF5Data | md.Input) for each in body):
        raise ConfigError("layers is only the body of the net: leave out the data, the last layer and the loss.")
    name = "last" if any("scores" in (each.name, *each.tops) for each in body) else "scores"
    last = md.InnerProduct(name=name, output_dim=task.outputs)
    reads_tokens = any(isinstance(each, md.Embedding) for each in body[:1])
    return [*([] if reads_tokens else _standardized(task)), *body, last, *_losses(task, name)]


def _standardized(task: Task) -> list[Layer]:
    """NaN passes through `Standardize`, after which 0 is the mean."""
    return [md.Standardize(name="standardized", bottoms="data"), *[md.FillMissing(value=0)] * task.missing]


def _model(task: Task, name: str) -> Layer:
    rank, side = len(task.space), max(task.space, default=1)
    is_small = math.prod(task.space) <= 64 * 64
    depth = _within(2, round(math.log2(min(side, _PATCH.get(rank, 1)))) - 2, 6)  # down to about 8 positions a side
    arguments: dict[str, dict[str, Any]] = {
        "MLP": {"hidden_dims": (256, 256), "dropout": 0.1},
        "MiniRocket": {"length": side},
        "InceptionTime": {"n_filter": 16},
        "ResNet": {"rank": rank, "n_filter": 16 if is_small or rank == 3 else 32, "small": is_small},
        "UNet": {"rank": rank, "n_filter": 16, "depth": depth},
    }
    return getattr(models, name)(name="model", output_dim=task.outputs, **arguments.get(name, {}))


def _losses(task: Task, scores: str, label: str = "label") -> list[Layer]:
    bottoms = [scores, label]
    if task.target == "values":
        return [md.SquareLoss(name="loss", bottoms=bottoms, standardize=True, skip_missing=task.missing_targets)]
    # Cross-entropy alone would neglect a small structure.
    overlap = [md.DiceLoss(name="overlap", bottoms=bottoms, phase="train", multilabel=task.target == "labels")]
    if task.target == "labels":
        loss: Layer = md.BinaryCrossEntropyLoss(name="loss", bottoms=bottoms, reduction="mean")
    else:
        loss = md.SoftmaxLoss(name="loss", bottoms=bottoms)
    return [loss, *overlap * task.masks]


def as_code(value: Any) -> str:
    """Python for one of minidl's layers, methods or schedules, or a plain value, given `import minidl as md`."""
    if is_dataclass(value):
        home = "models." if isinstance(value, models.base.Architecture) else ""
        home = "schedules." if isinstance(value, schedules.Schedule) else home
        usual = {each.name: each.default for each in sorted(fields(value), key=lambda each: bool(each.kw_only))}
        given = {name: getattr(value, name) for name in usual}
        if isinstance(value, Layer):
            usual["tops"] = (value.name,) if value.name else ()
        arguments = (f"{name}={as_code(each)}" for name, each in given.items() if each != usual[name])
        return f"md.{home}{type(value).__name__}({', '.join(arguments)})"
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int):
        return f"[{', '.join(map(as_code, value))}]"
    return repr(value)
