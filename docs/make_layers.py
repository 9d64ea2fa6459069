"""Writes layers.md from the layers' docstrings: `python docs/make_layers.py`."""

import dataclasses
import inspect
from pathlib import Path

import minidl as md
from minidl.layers.class_losses import ClassLoss
from minidl.layers.losses import RegressionLoss
from minidl.layers.metrics import ClassMetric
from minidl.layers.normalization import Normalization
from minidl.layers.weighted import Weighted
from minidl.other_names import CAFFE, MOCHA

INTRODUCTION = """# Layers

`python docs/make_layers.py` makes this page from the docstrings. To write a layer of your own, see
[custom-layers.md](custom-layers.md).

A layer is an immutable description with keyword arguments, and can go into any number of nets. Every layer takes:

| argument | meaning |
|---|---|
| `name` | Unique within a phase. Parameters are named `<name>/weight` and so on. |
| `bottoms` | The blobs that it reads. With one input, the default is the first top of the layer before it. |
| `tops` | The blobs that it makes; by default `[name]`. A bare string is a list of one. |
| `phase` | `"train"`, `"test"`, or None for both. `HDF5Data` and `MemoryData` default to `"train"`. |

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
the kernel slides along that axis.

## Labels

Class labels may pass through layers on their way to a loss or metric. They are checked, and `classes=` and
`ignore_label` apply, as long as those layers keep their values:

- `Identity`, `Reshape`, `Flatten`, `Permute`, `Channels`, `Crop`, and your own layer if its class sets
  `keeps_values = True`;
- `Pooling`, `ChannelPooling`, `GlobalPooling` and `Reduction` by the maximum, which is that of the stored values, and
  `Pooling` with a kernel of 1;
- `Upsample(mode="nearest")`, and `Pad`, whose `value` must be a class or the `ignore_label`;
- `Slice`, if every piece is read as labels of the same classes, and `Concat` of such pieces. With `classes=`, pieces
  may also go unread.

After any other layer, labels must be 0 … K−1 or the `ignore_label`. Another value stops training with an error."""

FAMILIES = {
    "Data": ["data"],
    "Preprocessing": ["preprocessing"],
    "Weights": ["weighted", "convolution"],
    "Pooling and resizing": ["pooling", "borders"],
    "Normalisation and noise": ["normalization", "noise"],
    "Structure": ["structure", "neurons"],
    "Losses": ["class_losses", "losses"],
    "Metrics": ["metrics"],
}
SHARED = {
    Weighted: "Weight options",
    Normalization: "Normalisation options",
    md.Loss: "Loss options",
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
    arguments = [f"`{listed}`"] if (listed := signature(kind, [md.Layer, *bases])) else []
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
