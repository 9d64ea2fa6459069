"""Today's form of the classes that files of format 1 name. Caffe's layers were classes of their own there."""

from typing import Any

Arguments = dict[str, Any]


def renamed(name: str, arguments: Arguments) -> tuple[str, Arguments]:
    """Takes and gives a class's name and its arguments as JSON. The result is what `from_caffe` builds today."""
    new = dict(arguments)
    match name:
        case "CaffePooling":
            return "Pooling", new | {"rounding": "caffe" if new["rounding"] == "ceil" else "floor"}
        case "CaffeGlobalPooling":
            return "GlobalPooling", new | {"keepdims": True}
        case "CaffeBatchNorm":
            return "BatchNorm", new | {"debias": True}
        case "CaffeScale":
            new["scale"] = new.pop("multiply")
            if not new["scale"] or len(new["bottoms"]) > 1:  # it learns no scale, and these had other defaults
                new = {key: value for key, value in new.items() if key not in ("weight_init", "weight_decay_mult")}
            return "Scale", new
        case "CaffePReLU":
            moved = {"weight_init": "init", "shared": "shared", "weight_lr": "lr", "weight_decay_mult": "decay_mult"}
            options = {moved[key]: value for key, value in new.items() if key in moved}
            kept = {key: new[key] for key in ("name", "bottoms", "tops", "phase", "param_key") if key in new}
            neuron = {"class": "PReLU", "module": "minidl", "arguments": options, "defaults": []}
            return "Activation", kept | {"neuron": neuron}
        case "CaffeReshape":
            new["span"] = [new.pop("axis"), new.pop("stop")]
            return "Reshape", new
        case "CaffeCrop":
            return "Crop", new | {"bottoms": new["bottoms"][:1], "like": new["bottoms"][1]}
    return {"CaffeExp": "Exp", "CaffeSwish": "SiLU"}.get(name, name), new
