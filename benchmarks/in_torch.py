"""A benchmark net in PyTorch. Its batches are cut and laid out beforehand, which only helps it."""

import itertools

import specs
import torch
from specs import ADAM_RATE, DECAY, MOMENTUM, RATE, Spec
from torch import nn

F = nn.functional
NEURONS = {"relu": torch.relu_, "elu": F.elu, "silu": F.silu, "sigmoid": torch.sigmoid, "leaky_relu": F.leaky_relu_}
JOINS = {"add": torch.add, "multiply": torch.mul, "concat": lambda *parts: torch.cat(parts, 1)}
PARTS = {  # PyTorch's names for the weights
    "block1/attention/in_weight": "self_attn.in_proj_weight",
    "block1/attention/out_weight": "self_attn.out_proj.weight",
    "block1/hidden/weight": "linear1.weight",
    "block1/output/weight": "linear2.weight",
} | {f"weight_{of}{way}": f"weight_{of}_l0{way}" for of in ("ih", "hh") for way in ("", "_reverse")}


class Step(nn.Module):
    """One layer. Those for sequences get the layout that PyTorch prefers, and give a view with the channels first."""

    def __init__(self, name, layer, shape, weights):
        super().__init__()
        self.layer, self.inner = layer, self._module(name, layer, shape, weights)
        for part in layer.weights(shape):
            parameter = self.inner.get_parameter(PARTS.get(part, part))
            parameter.data = torch.from_numpy(weights[f"{name}/{part}"]).reshape(parameter.shape)

    @staticmethod
    def _module(name, layer, shape, weights):
        def ranked(kind):
            return getattr(nn, f"{kind}{len(shape) - 1}d")

        match layer:
            case specs.Conv(filters, kernel, stride, pad, groups, bias):
                return ranked("Conv")(shape[0], filters, kernel, stride, pad, 1, groups, bias)
            case specs.Norm("layer"):
                return nn.LayerNorm(shape[0])
            case specs.Norm("group", _, groups):
                return nn.GroupNorm(groups, shape[0])
            case specs.Norm(kind):
                return ranked(f"{kind.title()}Norm")(shape[0], affine=True)
            case specs.Pool(kernel, stride, mode, pad):
                return ranked("MaxPool" if mode == "max" else "AvgPool")(kernel, stride, pad, ceil_mode=not pad)
            case specs.GlobalPool(mode, keepdims):
                pool = ranked("AdaptiveMaxPool" if mode == "max" else "AdaptiveAvgPool")(1)
                return pool if keepdims else nn.Sequential(pool, nn.Flatten())
            case specs.Upsample():
                return nn.Upsample(scale_factor=2, mode=["linear", "bilinear", "trilinear"][len(shape) - 2])
            case specs.Dense():
                return nn.Linear(*layer.weights(shape)["weight"][::-1])
            case specs.Join():
                return nn.ModuleList(sequential(branch, weights) for branch in specs.branches(name, layer, shape))
            case specs.Recurrent(cell, width, bidirectional):
                return getattr(nn, cell)(shape[0], width, bidirectional=bidirectional)
            case specs.Embedding() | specs.Positions():
                return nn.Embedding(*layer.weights(shape)["weight"])
            case specs.Transformer(heads, hidden):
                return nn.TransformerEncoderLayer(shape[0], heads, hidden, 0, "gelu", batch_first=True, norm_first=True)

    def forward(self, x):
        match self.layer:
            case specs.Dense():
                y = self.inner(x.flatten(1))
            case specs.Join():
                y = JOINS[self.layer.operation](*[branch(x) for branch in self.inner])
            case specs.Recurrent():
                sequence, state = self.inner(x.permute(2, 0, 1))
                last = state[0] if self.layer.cell == "LSTM" else state
                y = last.transpose(0, 1).flatten(1) if self.layer.last else sequence.permute(1, 2, 0)
            case specs.Embedding():
                y = self.inner(x).mT
            case specs.Positions():
                y = (x.mT.contiguous() + self.inner.weight).mT
            case specs.Transformer() | specs.Norm(kind="layer"):
                y = self.inner(x.mT).mT
            case _:
                y = self.inner(x)
        return NEURONS[self.layer.neuron](y) if self.layer.neuron else y


def sequential(chain, weights) -> nn.Sequential:
    return nn.Sequential(*(Step(*each, weights) for each in chain))


class Model(nn.Sequential):
    def __init__(self, spec: Spec):
        super().__init__(*sequential(specs.chain(spec.layers, spec.row), spec.weights()))
        for name, parameter in self.named_parameters():
            if "bias" in name:
                parameter.data.zero_()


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
        return F.cross_entropy(model(x), y)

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
