"""Each layer, neuron, loss and method in a small net of its own, on a small and a large input, beside PyTorch.

Every net starts with a convolution, so that the layer's gradient is needed. `python benchmarks/layers.py [name ...]`
"""

import json
import subprocess
import sys
from functools import partial

import numpy as np
from measure import milliseconds
from run import header, row

SIZES = {"small": (8, 8, 8), "large": (64, 32, 32)}  # rows, channels, side


def minidl_cases(md):
    """By name: layers between the convolution "x" and the mean over positions; a loss; or a method."""
    layer = {"name": "layer"}
    two = layer | {"bottoms": ["x", "x"]}
    frame = {"kernel": (3, 3), "pad": 1}
    cases = {
        "convolution": lambda c: [md.Convolution(**layer, **frame, n_filter=c)],
        "dilated convolution": lambda c: [md.Convolution(**layer, **frame, n_filter=c, dilation=2)],
        "grouped convolution": lambda c: [md.Convolution(**layer, **frame, n_filter=c, n_group=4)],
        "depthwise convolution": lambda c: [md.Convolution(**layer, **frame, n_filter=c, n_group=c)],
        "depthwise, twice the filters": lambda c: [md.Convolution(**layer, **frame, n_filter=2 * c, n_group=c)],
        "convolution to one channel": lambda c: [md.Convolution(**layer, **frame, n_filter=1)],
        "deconvolution": lambda c: [md.Deconvolution(**layer, n_filter=c, kernel=(2, 2), stride=2)],
        "max pooling": lambda c: [md.Pooling(**layer, **frame, stride=2)],
        "mean pooling": lambda c: [md.Pooling(**layer, **frame, stride=2, mode="mean")],
        "global max pooling": lambda c: [md.Reduction(**layer, operation="max", axes=(2, 3), keepdims=True)],
        "channel pooling": lambda c: [md.ChannelPooling(**layer, kernel=2)],
        "upsample": lambda c: [md.Upsample(**layer)],
        "linear upsample": lambda c: [md.Upsample(**layer, mode="linear")],
        "pad": lambda c: [md.Pad(**layer, pad=2)],
        "reflecting pad": lambda c: [md.Pad(**layer, pad=2, mode="reflect")],
        "crop": lambda c: [md.Crop(**layer, size=(6, 6))],
        "batch norm": lambda c: [md.BatchNorm(**layer)],
        "layer norm": lambda c: [md.LayerNorm(**layer)],
        "LRN": lambda c: [md.LRN(**layer)],
        "scale": lambda c: [md.Scale(**layer)],
        "dropout": lambda c: [md.Dropout(**layer)],
        "multiply": lambda c: [md.ElementWise(**two, operation="multiply")],
        "concat": lambda c: [md.Concat(**two)],
        "slice": lambda c: [md.Slice(**layer, tops=["first", "second"])],
        "reshape": lambda c: [md.Reshape(**layer, shape=(2 * c, 2, -1))],
        "permute": lambda c: [md.Permute(**layer, axes=(0, 3, 1, 2))],
        "power": lambda c: [md.Power(**layer, power=3)],
        "softmax": lambda c: [md.Softmax(**layer)],
    }
    for name in NEURONS:
        cases[name] = lambda c, name=name: [md.Activation(**layer, neuron=getattr(md.neurons, name)())]
    return cases


def torch_cases(torch):
    nn, f = torch.nn, torch.nn.functional
    cases = {
        "convolution": lambda c, _: nn.Conv2d(c, c, 3, padding=1),
        "dilated convolution": lambda c, _: nn.Conv2d(c, c, 3, padding=1, dilation=2),
        "grouped convolution": lambda c, _: nn.Conv2d(c, c, 3, padding=1, groups=4),
        "depthwise convolution": lambda c, _: nn.Conv2d(c, c, 3, padding=1, groups=c),
        "depthwise, twice the filters": lambda c, _: nn.Conv2d(c, 2 * c, 3, padding=1, groups=c),
        "convolution to one channel": lambda c, _: nn.Conv2d(c, 1, 3, padding=1),
        "deconvolution": lambda c, _: nn.ConvTranspose2d(c, c, 2, 2),
        "max pooling": lambda *_: nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        "mean pooling": lambda *_: nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        "global max pooling": lambda *_: nn.AdaptiveMaxPool2d(1),
        "channel pooling": lambda *_: lambda x: torch.maximum(x[:, ::2], x[:, 1::2]),
        "upsample": lambda *_: nn.Upsample(scale_factor=2),
        "linear upsample": lambda *_: nn.Upsample(scale_factor=2, mode="bilinear"),
        "pad": lambda *_: nn.ZeroPad2d(2),
        "reflecting pad": lambda *_: nn.ReflectionPad2d(2),
        "crop": lambda *_: lambda x: x[..., 1:7, 1:7],
        "batch norm": lambda c, _: nn.BatchNorm2d(c),
        "layer norm": lambda c, _: nn.GroupNorm(1, c),
        "LRN": lambda *_: nn.LocalResponseNorm(5, 1.0),
        "scale": lambda c, _: nn.Conv2d(c, c, 1, groups=c),
        "dropout": lambda *_: nn.Dropout(),
        "multiply": lambda *_: lambda x: x * x,
        "concat": lambda *_: lambda x: torch.cat([x, x], 1),
        "slice": lambda c, _: lambda x: x[:, : c // 2],
        "reshape": lambda c, _: lambda x: x.reshape(len(x), 2 * c, 2, -1),
        "permute": lambda *_: lambda x: x.permute(0, 3, 1, 2),
        "power": lambda *_: lambda x: x**3,
        "softmax": lambda *_: partial(f.softmax, dim=1),
        "Exp": lambda *_: torch.exp,
        "Abs": lambda *_: torch.abs,
    }
    return {name: lambda *_, name=name: getattr(nn, name)() for name in NEURONS} | cases


def torch_losses(torch):
    f = torch.nn.functional

    def dice(y, labels):
        p, t = y.softmax(1), f.one_hot(labels, y.shape[1]).movedim(-1, 1)
        return (1 - (2 * (p * t).sum((2, 3)) + 1) / ((p + t).sum((2, 3)) + 1)).mean()

    return {
        "SoftmaxLoss": f.cross_entropy,
        "DiceLoss": dice,
        "HingeLoss": lambda y, labels: f.relu(1 - (2 * f.one_hot(labels, y.shape[1]).movedim(-1, 1) - 1) * y).mean(),
        "BinaryCrossEntropyLoss": f.binary_cross_entropy_with_logits,
        "SquareLoss": f.mse_loss,
        "AbsoluteLoss": f.l1_loss,
        "HuberLoss": f.huber_loss,
        "GaussianKLLoss": lambda y, _: (y * y + y.exp() - y - 1).mean(),
    }


NEURONS = ["ReLU", "LeakyReLU", "PReLU", "ELU", "GELU", "SiLU", "Sigmoid", "Tanh", "Softplus", "Exp", "Abs"]
CLASS_LOSSES = ["SoftmaxLoss", "DiceLoss", "HingeLoss"]
LOSSES = [*CLASS_LOSSES, "BinaryCrossEntropyLoss", "SquareLoss", "AbsoluteLoss", "HuberLoss", "GaussianKLLoss"]
METHODS = ["SGD", "Nesterov", "Adam", "AdamW", "Adagrad", "Adadelta", "RMSProp"]
RATE = 1e-6  # the point is the time, so nothing should diverge


def data(name, rows, channels, side):
    random = np.random.default_rng(0)
    x = random.standard_normal((4 * rows, 3, side, side), np.float32)
    if name in CLASS_LOSSES:
        return x, random.integers(channels, size=(4 * rows, side, side))
    if name in LOSSES:
        return x, random.integers(2, size=(4 * rows, channels, side, side)).astype(np.float32)
    return x, random.integers(2, size=4 * rows)


def in_minidl(name, rows, channels, side):
    import minidl as md

    layers = [
        md.MemoryData(name="rows", data=data(name, rows, channels, side), batch_size=rows),
        md.Convolution(name="x", n_filter=channels, kernel=(1, 1)),
    ]
    if name in LOSSES:
        layers.append(getattr(md, name)(name="loss", bottoms=["x", "x" if name == "GaussianKLLoss" else "label"]))
    else:
        if name in METHODS:
            layers.append(md.InnerProduct(name="wide", output_dim=channels))
        else:
            layers += [*minidl_cases(md)[name](channels), md.GlobalPooling(name="mean")]
        layers += [md.InnerProduct(name="y", output_dim=2), md.SoftmaxLoss(name="loss", bottoms=["y", "label"])]
    solver = md.Solver(md.Net(layers), getattr(md, name if name in METHODS else "SGD")(lr=RATE), progress=False)
    return [lambda steps: solver.solve(max_iter=solver.iteration + steps)]


def in_torch(name, rows, channels, side):
    """In both layouts."""
    import torch
    from torch import nn

    def trainer(layout):
        x, labels = (torch.from_numpy(array[:rows]) for array in data(name, rows, channels, side))
        x, steps = x.to(memory_format=layout), [nn.Conv2d(3, channels, 1)]
        loss = torch_losses(torch)[name if name in LOSSES else "SoftmaxLoss"]
        if name in METHODS:
            steps += [nn.Flatten(), nn.Linear(channels * side**2, channels), nn.Linear(channels, 2)]
        elif name not in LOSSES:
            steps.append(torch_cases(torch)[name](channels, side))
            steps += [lambda y: y.mean((2, 3)), nn.Linear(steps[1](steps[0](x)).shape[1], 2)]
        learnt = nn.ModuleList(step for step in steps if isinstance(step, nn.Module)).to(memory_format=layout)
        kinds = {"Nesterov": partial(torch.optim.SGD, momentum=0.9, nesterov=True), "RMSProp": torch.optim.RMSprop}
        kind = kinds.get(name) or getattr(torch.optim, name if name in METHODS else "SGD")
        method = kind(learnt.parameters(), lr=RATE, **({} if name in ("Adadelta", "RMSProp") else {"fused": True}))

        def train(count):
            for _ in range(count):
                method.zero_grad()
                y = x
                for step in steps:
                    y = step(y)
                loss(y, labels).backward()
                method.step()

        return train

    return [trainer(layout) for layout in (torch.contiguous_format, torch.channels_last)]


def timed(engine, names):
    command = [sys.executable, __file__, "--engine", engine, *names]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--engine"]:
        build = {"minidl": in_minidl, "torch": in_torch}[sys.argv[2]]
        runs = (build(name, *size) for name in sys.argv[3:] for size in SIZES.values())
        print(json.dumps([min(milliseconds(run, 0.03) for run in each) for each in runs]))
    else:
        names = sys.argv[1:] or [*minidl_cases(None), *LOSSES, *METHODS]
        ours, theirs = (np.reshape(timed(engine, names), (-1, 2)) for engine in ("minidl", "torch"))
        header("Single layers: ms for minidl, and PyTorch ÷ minidl", "net with", *SIZES, *(f"{s} ratio" for s in SIZES))
        for name, mine, peer in zip(names, ours, theirs, strict=True):
            row(name, *mine.tolist(), *(peer / mine).tolist())
        row("least", "", "", *(theirs / ours).min(0).tolist())
        row("geometric mean", "", "", *np.exp(np.log(theirs / ours).mean(0)).tolist())
