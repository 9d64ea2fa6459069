"""What `minidl fit` trains, as objects and as the Python script that makes the same."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from minidl import layers
from minidl.choices import Choices, as_code, choose
from minidl.fitting.split import Split
from minidl.layers import Layer
from minidl.net import Net
from minidl.solver import Solver

_WIDTH = 120


@dataclass(frozen=True)
class Plan:
    split: Split
    choices: Choices
    seed: int
    backend: str | None
    snapshots: Path

    def solver(self) -> Solver:
        choices = self.choices
        net = Net([self.split.data(**choices.data), *choices.layers], self.backend, self.seed, self.split.classes)
        return Solver(net, choices.method, snapshots=self.snapshots)

    def script(self, sources: list[str], reading: Mapping[str, Any], output: Path) -> str:
        """`reading` has the arguments of `hold_out`. Users' text appears only in string literals."""
        choices = self.choices
        source = repr(sources if len(sources) > 1 else sources[0])
        net = {"backend": self.backend, "seed": self.seed}
        lines = [
            '"""Trains a model as `minidl fit` did, and scores it on held-out rows."""',
            "",
            "import minidl as md",
            "",
            _call("split = md.hold_out", source, **reading),
            "layers = [",
            f"    {_call('split.data', **choices.data)},",
            *(f"    {as_code(layer)}," for layer in choices.layers),
            "]",
            _call("net = md.Net", "layers", "classes=split.classes", **{k: v for k, v in net.items() if v}),
            f"method = {as_code(choices.method)}",
            "",
            "# Run again, it resumes. After a change to the net or the method, choose another folder.",
            _call("solver = md.Solver", "net", "method", snapshots=self.snapshots.as_posix()),
            f"solver.solve(epochs={choices.epochs!r})",
            f"net.save({output.as_posix()!r})",
            "print(split.report(net))",
        ]
        return "\n".join(lines) + "\n"


def choices_for(split: Split, **given: Any) -> Choices:
    """The shared ones, with a metric for `minidl test`. A regression loss reports RMSE and R² by itself."""
    choices, task = choose(split.task, **given), split.task

    def fitted(layer: Layer) -> Layer:
        return replace(layer, axis=-1) if split.channels == "last" and isinstance(layer, layers.Channels) else layer

    metric = layers.Dice if task.masks else layers.Accuracy if task.target == "classes" else layers.BinaryAccuracy
    scored = [metric(name="dice" if task.masks else "accuracy", bottoms=["model", "label"], phase="test")]
    return choices._replace(layers=[*map(fitted, choices.layers), *scored * (task.target != "values")])


def _call(function: str, *code: str, **values: Any) -> str:
    arguments = [*code, *(f"{name}={value!r}" for name, value in values.items())]
    line = f"{function}({', '.join(arguments)})"
    return line if len(line) <= _WIDTH else "\n".join([f"{function}(", *(f"    {each}," for each in arguments), ")"])
