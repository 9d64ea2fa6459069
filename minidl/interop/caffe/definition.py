"""Reading a `.prototxt`: old forms become today's, and rules choose the layers of each phase."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from minidl.data.storage.kinds import kind_of
from minidl.errors import ConfigError, did_you_mean
from minidl.interop.caffe.schema import OLD_TYPES, Message, choice, new, protobuf
from minidl.text import brief, printable

MOST_BYTES = 2**26  # a ResNet of 1,000 layers takes 1 MB


def parse(path: Path, kind: str) -> Message:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from error
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    text = content.decode(encoding, errors="replace")
    if "\0" in text or len(content) > MOST_BYTES:
        raise ConfigError(
            f"{path} is {kind_of(path) or 'another kind of file'}, not a .prototxt, which is text of at most "
            f"{MOST_BYTES >> 20} MiB. Weights go with the net that they were trained in: from_caffe(prototxt, weights)."
        )
    message, text_format = new(kind), protobuf("text_format")
    try:
        return text_format.Parse(text, message)
    except text_format.ParseError as error:
        raise ConfigError(f"{path}, line {error.GetLine()}{_explained(str(error), message, kind)}") from None


def _explained(error: str, so_far: Message, kind: str) -> str:
    unknown = re.search(r'Message type "(\w+)" has no field named "(\w+)"', error)
    layers = [*so_far.layer, *so_far.layers] if kind == "Net" else []
    where = f", in {described(layers[-1])}" if layers and (not unknown or unknown[1] != "Net") else ""
    if not unknown:
        reason = re.sub(r"^\d+:\d+ : ('.*': )?", "", error)  # without its copy of the line
        return f"{where}: {printable(reason[:200])}"
    owner, field = unknown.groups()
    other, reader = ("Solver", "read_caffe_solver") if kind == "Net" else ("Net", "from_caffe")
    if owner == kind and field in new(other).DESCRIPTOR.fields_by_name:
        return f": `{field}` belongs in a {other.lower()} file. Read such a file with md.{reader}."
    hint = did_you_mean(field, new(owner).DESCRIPTOR.fields_by_name)
    if not hint.endswith("?") or field.endswith("_param"):
        hint = "If it is from a fork of Caffe, the result may depend on it. Remove it only if not."
    return f"{where}: minidl does not support the field `{field}`. {hint}"


def described(layer: Message) -> str:
    kind = layer.type if isinstance(layer.type, str) else OLD_TYPES[choice(layer, "type")]
    return f"the layer {brief(layer.name)}" + (f" of type {brief(kind)}" if layer.HasField("type") else "")


def located(name: str, beside: Path) -> Path:
    """Caffe reads paths from the working folder, usually its own root. So try there, by the file, and above it."""
    near = [folder / name for folder in beside.absolute().parents]
    return next((path for path in [Path(name), *near] if path.exists()), Path(name))


@dataclass(frozen=True)
class Definition:
    """The layers of one phase of the file at `path`, each with its position there."""

    path: Path
    layers: dict[int, Message]


def definition(net: Message, path: Path, phase: str, stages: Iterable[str], level: int | None) -> Definition:
    stages, level = {*stages, *net.state.stage}, net.state.level if level is None else level

    def holds(rule: Message) -> bool:
        return (
            (not rule.HasField("phase") or choice(rule, "phase") == phase.upper())
            and (not rule.HasField("min_level") or level >= rule.min_level)
            and (not rule.HasField("max_level") or level <= rule.max_level)
            and stages.issuperset(rule.stage)
            and stages.isdisjoint(rule.not_stage)
        )

    if net.layer and net.layers:
        raise ConfigError(f"{path} has both `layer` and the older `layers`, which Caffe refuses too. Use one of them.")
    if not net.layer and not net.layers:
        raise ConfigError(f"{path} has no layers.")
    layers = dict(enumerate([*_declared_inputs(net, path), *net.layer, *map(_upgraded, net.layers)]))
    for position, layer in list(layers.items()):
        if layer.include and layer.exclude:
            raise ConfigError(f"{path}: {described(layer)} has both `include` and `exclude`. Keep one of them.")
        if not (any(map(holds, layer.include)) if layer.include else not any(map(holds, layer.exclude))):
            del layers[position]
    return Definition(path, layers)


def stages_of(net: Message) -> set[str]:
    rules = [rule for layer in [*net.layer, *net.layers] for rule in [*layer.include, *layer.exclude]]
    return {stage for rule in rules for stage in [*rule.stage, *rule.not_stage]}


def _declared_inputs(net: Message, path: Path) -> Iterable[Message]:
    """`input` with `input_shape`, or with four `input_dim` for each, as Input layers."""
    shapes = [shape.dim for shape in net.input_shape] or [
        net.input_dim[first : first + 4] for first in range(0, len(net.input_dim), 4)
    ]
    if len(shapes) != len(net.input) or len(net.input_dim) % 4:
        raise ConfigError(f"{path}: each `input` needs one `input_shape`, or four `input_dim`.")
    for name, shape in zip(net.input, shapes, strict=True):
        layer = new("Net").layer.add(type="Input", top=[name])
        layer.input_param.shape.add(dim=shape)
        yield layer


def _upgraded(old: Message) -> Message:
    kept = {field.name: value for field, value in old.ListFields()}
    for name in ("type", "param", "blob_share_mode", "blobs_lr", "weight_decay"):
        kept.pop(name, None)
    layer = new("Net").layer.add(type=OLD_TYPES[choice(old, "type")], **kept)
    for field, values in (("name", old.param), ("lr_mult", old.blobs_lr), ("decay_mult", old.weight_decay)):
        for index, value in enumerate(values):
            setattr(layer.param[index] if index < len(layer.param) else layer.param.add(), field, value)
    return layer
