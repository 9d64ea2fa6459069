"""A benchmark net in PyTorch. Its batches are cut and laid out beforehand, which only helps it."""

import itertools

import torch
from nets import ADAM_RATE, DECAY, MOMENTUM, RATE, Conv, Dense, GlobalMean, Pool, Spec
from torch import nn


class Model(nn.Module):
    def __init__(self, spec: Spec):
        super().__init__()
        self.spec, self.steps = spec, nn.ModuleList()
        weights = spec.weights()
        for number, (layer, before) in enumerate(zip(spec.layers, spec.shapes(), strict=False)):
            weight = weights.get(f"l{number}/weight")
            match layer:
                case Conv(filters, kernel, stride, pad, groups, norm):
                    learnt = self._ranked("Conv")(before[0], filters, kernel, stride, pad, 1, groups, not norm)
                    step = nn.Sequential(learnt, self._ranked("BatchNorm")(filters)) if norm else learnt
                case Pool(kernel, stride, mode):
                    step = self._ranked("MaxPool" if mode == "max" else "AvgPool")(kernel, stride, ceil_mode=True)
                case GlobalMean():
                    step = nn.Sequential(self._ranked("AdaptiveAvgPool")(1), nn.Flatten())
                case Dense(outputs):
                    learnt = nn.Linear(weight.shape[1], outputs)
                    step = nn.Sequential(nn.Flatten(), learnt)
            if weight is not None:
                learnt.weight.data = torch.from_numpy(weight)
                if learnt.bias is not None:
                    learnt.bias.data.zero_()
            self.steps.append(step)

    def _ranked(self, name):
        return getattr(nn, f"{name}{self.spec.rank}d")

    def forward(self, x):
        earlier = None
        for layer, step in zip(self.spec.layers, self.steps, strict=True):
            y = step(x) + earlier if getattr(layer, "skip", False) else step(x)
            earlier, x = x, torch.relu_(y) if getattr(layer, "relu", False) else y
        return x


def memory_format(spec: Spec, channels_last: bool):
    formats = {2: torch.channels_last, 3: torch.channels_last_3d} if channels_last else {}
    return formats.get(spec.rank, torch.contiguous_format)


def optimizer(spec: Spec, model: Model, **options):
    if spec.adam:
        return torch.optim.Adam(model.parameters(), ADAM_RATE, fused=True, **options)
    weights, others = ([each for each in model.parameters() if (each.ndim > 1) == wanted] for wanted in (True, False))
    return torch.optim.SGD([{"params": weights, "weight_decay": DECAY}, {"params": others}], RATE, MOMENTUM, fused=True)


def trainer(spec: Spec, channels_last: bool = False, compiled: bool = False, device: str = "cpu"):
    """A function that trains for some more steps and gives the last loss. `.model` is what it trains."""
    layout = memory_format(spec, channels_last)
    model = Model(spec).to(device, memory_format=layout)
    data, labels = (torch.from_numpy(array).to(device).split(spec.batch) for array in spec.data())
    batches = itertools.cycle([(x.to(memory_format=layout), y) for x, y in zip(data, labels, strict=True)])
    method = optimizer(spec, model)

    def loss_of(x, y):
        return nn.functional.cross_entropy(model(x), y)

    loss_of = torch.compile(loss_of) if compiled else loss_of

    def train(steps):
        for x, y in itertools.islice(batches, steps):
            method.zero_grad()
            loss = loss_of(x, y)
            loss.backward()
            method.step()
        return loss.item()

    train.model = model
    return train
