"""From PyTorch and back. PyTorch loads when one of these is called."""

from collections.abc import Sequence
from typing import Any

from minidl.arguments import checked
from minidl.errors import ConfigError, ShapeError, did_you_mean
from minidl.interop.imported.layer import ImportedModel
from minidl.text import brief


@checked
def from_torch(
    module: Any,
    example: Any,
    name: str = "model",
    output: str | Sequence[str] | None = None,
    *,
    bottoms: Sequence[str] = (),
    tops: Sequence[str] = (),
) -> ImportedModel:
    """A layer that computes what `module` does, starting from its weights. The module is not changed.

    `example` is a batch of input, or a tuple with one for each argument of `forward`. `output` names a submodule, or
    several, whose result the layer gives in place of the module's. With several inputs, `bottoms` defaults to the
    names of those arguments; with several results, `tops` defaults to `<name>/0`, `<name>/1`, … or `<name>/<key>`.
    """
    if not any(kind.__module__.startswith("torch.nn.") for kind in type(module).__mro__):
        raise ConfigError(f"from_torch needs a torch.nn.Module, not {brief(module)}.")
    from minidl.interop.imported.torch_reader import read

    return read(module, example, output, name=name, bottoms=bottoms, tops=tops)


@checked
def to_torch(net: Any, module: Any, name: str = "model") -> Any:
    """Copies the parameters and running statistics of the layer `name` into `module`, and returns that.

    What the layer lacks, such as all that follows an `output`, stays as it is. After an error nothing has changed.
    """
    if not hasattr(net, "layers") or not hasattr(module, "state_dict"):
        raise ConfigError(f"to_torch needs a net and a torch.nn.Module, not {brief(net)} and {brief(module)}.")
    import torch

    ours = {full.removeprefix(f"{name}/"): full for full in net.parameters if full.startswith(f"{name}/")}
    if not ours:
        layers = {full.rpartition("/")[0] for full in net.parameters}
        raise ConfigError(f"to_torch: the net has no layer {brief(name)} with parameters. {did_you_mean(name, layers)}")
    theirs = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))
    values = {key: net.parameters[full] for key, full in ours.items()}
    for key, value in values.items():
        if key not in theirs:
            raise ConfigError(f"to_torch: the module has no {key!r}. {did_you_mean(key, theirs)}")
        if value.shape != (shape := tuple(theirs[key].shape)):
            raise ShapeError(f"to_torch: {key!r} is {value.shape} in the net, and {shape} in the module.")
    with torch.no_grad():
        for key, value in values.items():
            theirs[key].copy_(torch.tensor(value))
    return module
