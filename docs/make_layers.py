"""Writes layers.md from the layers' docstrings: `python docs/make_layers.py`."""

import dataclasses
import inspect
from pathlib import Path

import minidl as md
from minidl.layers.class_losses import ClassLoss
from minidl.layers.losses import RegressionLoss
from minidl.layers.metrics import ClassMetric
from minidl.layers.normalization import Normalization
from minidl.layers.recurrent import Recurrent
from minidl.layers.scores import SummedLoss
from minidl.layers.weighted import Weighted
from minidl.other_names import CAFFE, MOCHA

INTRODUCTION = """# Layers

`python docs/make_layers.py` makes this page from the docstrings. To write a layer of your own, see
[custom-layers.md](custom-layers.md).

A layer is an immutable description with keyword arguments, and can go into any number of nets. Every layer takes:

| argument | meaning |
|---|---|
| `name` | Unique within a phase; by default as in `convolution2`. Parameters are named `<name>/weight` and so on. |
| `bottoms` | The blobs that it reads. With one input, the default is the first top of the layer before it. |
| `tops` | The blobs that it makes; by default `[name]`. A bare string is a list of one. |
| `phase` | `"train"`, `"test"`, or None for both. `HDF5Data` and `MemoryData` default to `"train"`. |

A default name is the class in lower case and a count from 1, among the layers of that list that have no name.
Data layers are named `data`.

## Blocks

A `Block` is a layer made of layers. Names inside are local, so one function can make many blocks:

```python
import minidl as md


def residual(name, n_filter):
    layers = [
        md.Convolution(n_filter=n_filter, kernel=(3, 3), pad=1),
        md.BatchNorm(neuron="relu"),
        md.Convolution(n_filter=n_filter, kernel=(3, 3), pad=1),
        md.BatchNorm(name="body"),
        md.ElementWise(bottoms=["input", "body"], neuron="relu"),
    ]
    return md.Block(name=name, layers=layers)


net = md.Net([md.Input(shape=(8, 32, 32)), residual("stage1", 8), residual("stage2", 8)])
assert net.parameters["stage1/body/scale"].shape == (8,)
```

Inside, a layer reads only the block's own blobs and its `inputs`. From outside, any layer can read `stage1/body`, and
`predict` can ask for it. `tied_to` looks in the block first, and then in those around it. For a block with arguments of
its own, write a subclass as a frozen, keyword-only dataclass, with a method `parts()` that returns its layers. It is
saved as those layers, so loading it needs none of your code.

## Axes

Blobs are `(rows, channels, *spatial)`, with one, two or three spatial axes. `kernel`, `stride`, `pad` and `dilation`
are tuples in the order of those axes, or one number for all. Raw data does not say where its channels are. So until a
convolution, an inner product or `Channels` has fixed them, a shape with two readings is a `ShapeError`:

| data | `kernel` | reading |
|---|---|---|
| `(N, 3, 32, 32)` | `(5, 5)` | 3 channels |
| `(N, 28, 28)` | `(5, 5)` | one channel |
| `(N, 360)`, `(N, 1, 360)` | `(5,)` or `5` | one channel |
| `(N, 12, 360)` | `(5,)` | 12 channels |
| `(N, 28, 28)`, `(N, 3, 32, 32)` | `5` | refused: one number does not give the rank |
| `(N, 32, 32, 3)`; `(N, 360, 12)` | `(3, 3)`; `(5,)` | refused: the channels seem to come last, so add `Channels` |
| `(N, 1, 1, 360)` | `(5, 1)` | refused: that is Mocha's order, width first. Write `(1, 5)`. |

The channels seem to come last when there would be more than 4 of them, at least 4 times the size of the last axis, and
the kernel slides along that axis. Recurrent layers refuse more than 32 that are at least 10 times the length, such as
`(N, 128, 9)`, which is how PyTorch and Keras lay out 9 channels. Axis 1 is also refused if its size varies.

## Rows of different sizes

Every layer gives a row what it would give that row alone, and in training batch norm and losses count only real
positions. Shapes show such an axis by its largest size, as in `(rows, 3, ≤500)`. These need one size for all rows, and
are otherwise a `ShapeError`:

| layer | when | instead |
|---|---|---|
| `InnerProduct` | an axis of its input varies | `GlobalPooling`, `Crop` or `Resize` first; `Convolution(kernel=1)` |
| `Reshape` | `shape` has no -1 for what varies | a -1 |
| `Scale`, `Rescale` | it has a value for each position | one for each channel |

A row that is too short for a window, `Crop`, `Slice` or a reflecting `Pad` is a `DataError` that names the row and the
layer. So is a row for which two blobs that must match would differ in size, such as an odd length that is pooled,
upsampled and joined to itself; `Crop(like=…)` makes those match. See [sequences.md](sequences.md).

## Labels

Class labels may pass through layers on their way to a loss or metric. They are checked, and `classes=` and
`ignore_label` apply, as long as those layers keep their values:

- `Identity`, `Reshape`, `Flatten`, `Permute`, `Channels`, `Crop`, `RandomFlip`, `Resize(mode="nearest")`, and your own
  layer if its class sets `keeps_values = True`;
- `RandomAffine` and `Resize`, as any bottom but the first;
- `Pooling`, `ChannelPooling`, `GlobalPooling` and `Reduction` by the maximum, which is that of the stored values, and
  `Pooling` with a kernel of 1;
- `Upsample(mode="nearest")`, and `Pad`, whose `value` must be a class or the `ignore_label`;
- `Slice`, if every piece is read as labels of the same classes, and `Concat` of such pieces. With `classes=`, pieces
  may also go unread.

After any other layer, labels must be 0 … K−1 or the `ignore_label`. Another value stops training with an error.

## Augmenting an image with its mask

The augmentation layers run inside the training step. What they draw for a row follows from the seed and the iteration,
so a run resumes exactly. In `predict`, `evaluate` and exports they do nothing, also with `samples=`. A layer that moves
positions takes the mask as one more bottom, and the loss reads the moved mask:

```python
import numpy as np

images = np.random.default_rng(0).normal(size=(8, 1, 21, 30))
net = md.Net([
    md.MemoryData(data=[images, images[:, 0] > 0], batch_size=4),
    md.RandomFlip(bottoms=["data", "label"], tops=["flipped", "flipped_mask"], axes=-1),
    md.RandomAffine(bottoms=["flipped", "flipped_mask"], tops=["moved", "mask"], rotate=15, scale=0.1),
    md.RandomIntensity(scale=0.1, noise=0.05),
    md.models.UNet(name="unet", output_dim=2, depth=2, n_filter=8),
    md.SoftmaxLoss(bottoms=["unet", "mask"]),
    md.DiceLoss(bottoms=["unet", "mask"]),
])
```

Labels for each position must go through the same `RandomFlip`, `RandomAffine` or random `Crop` as their input, or the
net is a `WiringError`. It is only a warning where that may be meant: for a target that is no label or is the input
itself, and for labels of another size than the input. Distances count in positions, so turn volumes with thick slices
only within the slices."""

FAMILIES = {
    "Data": ["data"],
    "Preprocessing": ["preprocessing"],
    "Weights": ["weighted", "convolution"],
    "Sequences": ["recurrent", "attention", "transformer"],
    "Pooling and resizing": ["pooling", "resizing", "borders"],
    "Augmentation": ["augmentation"],
    "Normalisation and noise": ["normalization", "group_norm", "noise"],
    "Structure": ["block", "structure", "neurons"],
    "Losses": ["class_losses", "losses"],
    "Metrics": ["metrics"],
}
SHARED = {
    Weighted: "Weight options",
    Normalization: "Normalisation options",
    Recurrent: "Recurrent options",
    md.Loss: "Loss options",
    SummedLoss: "Reduction options",
    ClassLoss: "Class loss options",
    RegressionLoss: "Regression options",
    ClassMetric: "Class metric options",
}


def signature(kind: type, left_out: list[type]) -> str:
    inherited = {field for base in left_out for field in dataclasses.fields(base)}
    own = [field for field in dataclasses.fields(kind) if field.init and field not in inherited]
    required = [field.name for field in own if field.default is dataclasses.MISSING]
    optional = [f"{field.name}={field.default!r}" for field in own if field.name not in required]
    return ", ".join(required + optional)


def entry(kind: type, title: str) -> str:
    bases = [base for base in SHARED if issubclass(kind, base) and base is not kind]
    arguments = (
        [f"`{listed}`"]
        if (listed := signature(kind, [md.Layer, *bases, *[md.Block] * (md.Block in kind.__mro__[1:])]))
        else []
    )
    arguments += [f"[{SHARED[base].lower()}](#{SHARED[base].lower().replace(' ', '-')})" for base in bases]
    return "\n\n".join(filter(None, [f"### {title}", ", ".join(arguments), inspect.getdoc(kind)]))


def table(heading: list[str], rows: list[list[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *([cell.replace("|", r"\|") for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def described(kind: type) -> list[str]:
    return [f"`{kind.__name__}({signature(kind, [])})`", inspect.getdoc(kind)]


def page() -> str:
    exported = [getattr(md, name) for name in md.layers.__all__]
    layers = [each for each in exported if isinstance(each, type) and issubclass(each, md.Layer)]
    parts = [INTRODUCTION]
    for family, files in FAMILIES.items():
        members = [kind for kind in layers if kind.__module__.rpartition(".")[2] in files]
        parts += [f"## {family}", *(entry(kind, kind.__name__) for kind in members)]
    parts += ["## Models", "In `md.models`. " + md.models.__doc__]
    parts += [entry(getattr(md.models, name), name) for name in md.models.__all__]
    parts += ["## Shared options", *(entry(base, title) for base, title in SHARED.items())]

    neurons = [[f'`"{name}"`', *described(kind)] for name, kind in md.neurons.BY_NAME.items()]
    parts += ["## Neurons", table(["name", "object in `md.neurons`", "function"], neurons)]
    starts = [described(getattr(md.initializers, name)) for name in md.initializers.__all__ if name != "Initializer"]
    parts += ["## Initializers", md.initializers.__doc__, table(["object in `md.initializers`", "values"], starts)]
    for framework, names in (("Mocha", MOCHA), ("Caffe", CAFFE)):
        rows = [[f"`{theirs}`", f"`{ours}`"] for theirs, ours in sorted(names.items(), key=lambda n: n[0].lower())]
        parts += [f"## {framework}'s names", table([framework, "minidl"], rows)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("layers.md").write_text(page(), encoding="utf-8")
