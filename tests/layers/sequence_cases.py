"""More of `cases`: the recurrent layers, attention and the norms over groups."""

import re
from functools import partial

import minidl as md
from tests.layers.cases import F, case, labels, torch

SIGNAL, IMAGE = (3, 6, 7), (2, 6, 3, 4)


def recurrent(kind, x, output="sequence", **parameters):
    options = {"nonlinearity": parameters.pop("neuron")} if "neuron" in parameters else {}
    module = kind(x.shape[1], parameters["weight_hh"].shape[1], bidirectional=len(parameters) > 4, **options)
    named = {re.sub("(_ih|_hh)", r"\1_l0", name): value for name, value in parameters.items()}
    sequence, state = torch.func.functional_call(module.double(), named, x.permute(2, 0, 1))
    last = state[0] if isinstance(state, tuple) else state
    return sequence.permute(1, 2, 0) if output == "sequence" else torch.cat(list(last), 1)


for name in "LSTM", "GRU", "RNN":
    twin = partial(recurrent, getattr(torch.nn, name))
    case(getattr(md, name), SIGNAL, twin, output_dim=5, bidirectional=True)
    case(
        getattr(md, name),
        SIGNAL,
        partial(twin, output="last"),
        output_dim=18,
        bidirectional=name == "LSTM",
        output="last",
    )
case(md.RNN, SIGNAL, partial(recurrent, torch.nn.RNN, neuron="relu"), output_dim=4, neuron="relu")
case(md.LSTM, (2, 1, 1), partial(recurrent, torch.nn.LSTM), output_dim=1)


def attention(x, memory=None, *, in_weight, in_bias, out_weight, out_bias, heads, causal=False):
    asking, memory = (each.flatten(2).permute(2, 0, 1) for each in (x, x if memory is None else memory))
    hidden = torch.ones(len(asking), len(memory), dtype=torch.bool).triu(1) if causal else None
    weights = in_weight, in_bias, None, None, False, 0.0, out_weight, out_bias
    y, _ = F.multi_head_attention_forward(asking, memory, memory, x.shape[1], heads, *weights, attn_mask=hidden)
    return y.permute(1, 2, 0).reshape(x.shape)


case(md.Attention, SIGNAL, partial(attention, heads=2), n_head=2)
case(md.Attention, IMAGE, partial(attention, heads=3, causal=True), n_head=3, causal=True)
case(md.Attention, [SIGNAL, (3, 6, 2, 5)], partial(attention, heads=1), training=False, n_head=1, dropout=0.5)
case(md.Attention, (2, 4, 530), partial(attention, heads=2, causal=True), n_head=2, causal=True)  # in blocks


def sinusoid(x):
    angles = torch.arange(x.shape[2]) / 10_000 ** (torch.arange(0, x.shape[1], 2).double()[:, None] / x.shape[1])
    return x + torch.stack([angles.sin(), angles.cos()], 1).flatten(0, 1)[: x.shape[1]]


for tokens in labels(9, 4), labels(9, 3, 7), labels(9, 2, 3, 4):
    case(md.Embedding, tokens, lambda x, weight: F.embedding(x, weight).movedim(-1, 1), n_token=9, output_dim=5)
case(md.Positions, SIGNAL, lambda x, weight: x + weight[:7].T, max_length=9)
case(md.Positions, IMAGE, lambda x, weight: x + weight.T.reshape(x.shape[1:]))
case(md.Positions, (2, 5, 7), sinusoid, kind="sinusoid")

for shape in (4, 6), SIGNAL, IMAGE:
    case(md.GroupNorm, shape, lambda x, scale, bias: F.group_norm(x, 2, scale, bias).relu(), n_group=2, neuron="relu")
case(md.GroupNorm, SIGNAL, lambda x: F.group_norm(x, 1, eps=0.1), n_group=1, affine=False, eps=0.1)
case(md.InstanceNorm, IMAGE, lambda x, scale, bias: F.instance_norm(x, weight=scale, bias=bias))


def transformer(x, causal=False, **parameters):
    names = {
        "attention/in_": "self_attn.in_proj_",
        "attention/out_": "self_attn.out_proj.",
        "hidden/": "linear1.",
        "output/": "linear2.",
        "/scale": ".weight",
        "/bias": ".bias",
    }
    module = torch.nn.TransformerEncoderLayer(6, 2, 5, 0, "gelu", batch_first=True, norm_first=True).double()
    y = x.flatten(2).mT
    hidden = torch.ones(y.shape[1], y.shape[1], dtype=torch.bool).triu(1) if causal else None
    for block in sorted({name[:7] for name in parameters}):
        named = {
            re.sub("|".join(names), lambda found: names[found[0]], name[7:]): value.squeeze()
            for name, value in parameters.items()
            if name.startswith(block)
        }
        y = torch.func.functional_call(module, named, (y, hidden), strict=True)
    return y.mT.reshape(x.shape)


case(md.Transformer, SIGNAL, partial(transformer, causal=True), n_head=2, hidden_dim=5, depth=2, causal=True)
case(md.Transformer, IMAGE, transformer, training=False, n_head=2, hidden_dim=5, dropout=0.3)
