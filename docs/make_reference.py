"""Writes reference.md from the docstrings: `python docs/make_reference.py`."""

import inspect
import runpy
from pathlib import Path

import minidl as md
from minidl.graph import Window

table = runpy.run_path(str(Path(__file__).with_name("make_layers.py")))["table"]

INTRODUCTION = """# Reference

`python docs/make_reference.py` makes this page from the docstrings. The layers are in [layers.md](layers.md), and the
methods, schedules and callbacks in [training.md](training.md). Arguments after a `*` are given by keyword."""

OPS = """These make the blobs of [your own layers](custom-layers.md). An operand is a blob, a number or an array, and
broadcasts as in NumPy. `axes` is one axis, several, or None for all. Axis 0 is `md.ROWS`. Blobs also take
`+ - * / // % ** @`, `abs`, comparisons and NumPy's basic indexing."""

FOR_USERS = {  # where a class also has members that only minidl needs
    md.Solver: ["solve", "evaluate", "stop", "iteration", "epoch", "history", "schedule", "memory", "say"],
    md.History: ["plot"],
    md.Loss: ["predict", "classify"],
    md.Metric: ["tally", "result"],
}


def call(name: str, function: object) -> str:
    """Without annotations, which the text explains better."""
    given = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    return f"`{name}{inspect.Signature(plain)}`"


def members(kind: type) -> list[str]:
    """The documented methods and properties, in the order of the source."""
    parts = []
    for name in FOR_USERS.get(kind) or (name for name in vars(kind) if not name.startswith("_")):
        member, shown = getattr(kind, name), f"{kind.__name__.lower()}.{name}"
        if (callable(member) or isinstance(member, property)) and (text := inspect.getdoc(member)):
            parts += [f"### {shown}", *([call(shown, member)] if callable(member) else []), text]
    return parts


def operations() -> list[str]:
    own = {name: each for name, each in vars(md.ops).items() if inspect.isfunction(each) and not name.startswith("_")}
    own = {name: each for name, each in own.items() if each.__module__ == md.ops.__name__ or name.startswith("to_")}
    texts = {call(name, each): inspect.getdoc(each) for name, each in sorted(own.items())}
    rows = [[name, " ".join(text.split())] for name, text in texts.items() if text]
    usual = ", ".join(name for name, text in texts.items() if not text)
    window = [call("minidl.graph.Window", Window), inspect.getdoc(Window)]
    return ["## md.ops", OPS, f"As in NumPy and PyTorch: {usual}.", table(["function", "gives"], rows), *window]


def page() -> str:
    parts = [INTRODUCTION]
    for kind in (md.Net, md.Solver):
        parts += [f"## {kind.__name__}", call(f"md.{kind.__name__}", kind), inspect.getdoc(kind), *members(kind)]
    parts += ["## Functions"]
    for name in ("load", "from_torch", "to_torch", "from_onnx", "from_caffe"):
        parts += [f"### md.{name}", call(name, getattr(md, name)), inspect.getdoc(getattr(md, name))]
    for kind in (md.Report, md.History, md.Loss, md.Metric, md.Scope):
        parts += [f"## {kind.__name__}", inspect.getdoc(kind), *members(kind)]
    return "\n\n".join(parts + operations()) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(page(), encoding="utf-8")
