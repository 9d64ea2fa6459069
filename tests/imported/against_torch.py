"""Compares an imported module with PyTorch's own: in prediction, and over three steps of training."""

import copy

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

import minidl as md

STEPS = 3


class Calls(nn.Module):
    """`function(self, *inputs)` as a module with these parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def results(module, inputs):
    found = [y for y in pytree.tree_leaves(module(*map(torch.clone, inputs))) if y is not None]
    return [y if len(y) == len(inputs[0]) else y.transpose(0, 1) for y in found]  # a recurrent layer's states


def assert_close(ours, theirs, tolerance=1e-4, what=""):
    theirs = theirs.detach().numpy().astype(float)
    assert ours.shape == theirs.shape, what
    assert np.abs(ours - theirs).max() <= tolerance * max(np.abs(theirs).max(), 1e-2), what


def predicting(layer, *inputs, backend="reference"):
    """A net of the layer alone."""
    names = list(layer.bottoms) or ["data"]
    data = {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
    return md.Net([md.MemoryData(data=data, tops=names, batch_size=2), layer], backend=backend)


def check(module, *inputs, backend="reference", rate=0.05, tolerance=1e-4):
    """The rows of `inputs` make three batches. PyTorch works in float64, so that all error is ours."""
    names, rows = [f"x{number}" for number in range(len(inputs))], len(inputs[0]) // STEPS
    layer = md.from_torch(module, tuple(x[:2] for x in inputs), bottoms=names)
    theirs = copy.deepcopy(module).double()
    exact = [x.double() if x.is_floating_point() else x for x in inputs]
    with torch.no_grad():
        expected = results(theirs.eval(), exact)
    target = torch.randn(expected[0].shape)
    data = {name: x.numpy() for name, x in zip([*names, "target"], [*inputs, target], strict=True)}
    weight = 1 / target[0].numel()
    layers = [
        md.MemoryData(data=data, tops=list(data), batch_size=rows, shuffle=False),
        layer,
        md.SquareLoss(name="loss", bottoms=[layer.tops[0], "target"], weight=weight),
    ]
    net = md.Net(layers, backend=backend)
    for top, y in zip(layer.tops, expected, strict=True):
        assert_close(net.predict({name: data[name] for name in names}, top=top), y, what=top)
    if not any(each.requires_grad for each in module.parameters()):
        return net

    losses, method = [], torch.optim.SGD(theirs.train().parameters(), rate, momentum=0.5)
    for *batch, wanted in zip(*(x.split(rows) for x in [*exact, target]), strict=True):
        method.zero_grad()
        losses.append(((results(theirs, batch)[0] - wanted) ** 2).mean() / 2)
        losses[-1].backward()
        method.step()
    history = md.Solver(net, md.SGD(rate, momentum=0.5)).solve(max_iter=STEPS)
    assert_close(np.asarray(history.loss), torch.stack(losses), tolerance, "losses")
    ours = md.to_torch(net, copy.deepcopy(module)).state_dict()
    for name, value in theirs.state_dict().items():
        if value.is_floating_point() and value.isfinite().all():
            assert_close(ours[name].numpy(), value, tolerance, name)
    return net
