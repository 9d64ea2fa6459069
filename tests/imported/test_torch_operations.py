"""Each module and function against PyTorch. A learnt scale comes first, so that training tests its gradient too."""

import numpy as np
import pytest

import minidl as md
from tests.backends_under_test import on_each_backend

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from tests.imported.against_torch import Calls, check, predicting  # noqa: E402

F = nn.functional
LINE, IMAGE, VOLUME, STEPS = (4, 9), (4, 7, 6), (4, 5, 4, 6), (5, 8)
ROWS = {1: LINE, 2: IMAGE, 3: VOLUME}
parametrized = nn.utils.parametrizations


def ranked(name, rank):
    return getattr(nn, f"{name}{rank}d")


def written_in_place(x):
    y = x * 2
    seen_before = y.transpose(1, 2)
    y[:, 0] = 1
    y[:, 1:, ::2] += x[:, :1, ::2]
    y.permute(2, 0, 1)[3].add_(x[:, :, 0])
    y.view(len(x) * 4, 9).add_(0.5)
    y[x > 1.5] = -3
    return seen_before + 1


def without_gradient(x):
    with torch.no_grad():
        scale = x.abs().mean(1, keepdim=True)
    return x * scale + x.detach()


MODULES = {}  # by name: how to make it, and the shape of a row
for rank, row in ROWS.items():
    for name, arguments, options in [
        *(("Conv", (4, 6, 3), {"padding": 2, "padding_mode": mode}) for mode in ("reflect", "replicate", "circular")),
        ("Conv", (4, 6, 3), {"stride": 2, "padding": 1, "groups": 2, "bias": False}),
        ("Conv", (4, 4, 2), {"padding": "same", "dilation": 3, "groups": 4}),
        ("ConvTranspose", (4, 6, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
        ("ConvTranspose", (4, 6, 2), {"stride": 3, "dilation": 2, "output_padding": 2, "groups": 2}),
        ("MaxPool", (3, 2, 1), {"ceil_mode": True}),
        ("MaxPool", (2, 3, 1), {"ceil_mode": True}),
        ("MaxPool", (2, 1, 1), {"dilation": 2}),
        ("AvgPool", (3, 2, 1), {"ceil_mode": True}),
        ("AvgPool", (3, 2, 1), {"count_include_pad": False}),
        ("LPPool", (2, 2), {}),
        *((f"Adaptive{mode}Pool", (size,), {}) for mode in ("Avg", "Max") for size in (1, 3)),
        ("BatchNorm", (4,), {"momentum": 0.3}),
        ("InstanceNorm", (4,), {"affine": True}),
        ("InstanceNorm", (4,), {"track_running_stats": True}),
        *((f"{mode}Pad", (2,), {}) for mode in ("Reflection", "Replication", "Circular", "Zero")),
        ("ConstantPad", ((-1, 2) * rank, 1.5), {}),
    ]:
        MODULES[f"{name}{rank}d{arguments}{options}"] = (ranked(name, rank), arguments, options, row)
    linear = ["linear", "bilinear", "trilinear"][rank - 1]
    for mode in ["nearest", "nearest-exact", "area", linear, *["bicubic"] * (rank == 2)]:
        for options in [{"scale_factor": 2}, {"scale_factor": 1.7}, {"scale_factor": 0.5}, {"size": 8}]:
            MODULES[f"Upsample{rank} {mode}{options}"] = (nn.Upsample, (), {"mode": mode, **options}, row)
        if mode.endswith(("linear", "cubic")):
            options = {"mode": mode, "scale_factor": 2, "align_corners": True}
            MODULES[f"Upsample{rank}{options}"] = (nn.Upsample, (), options, row)

ACTIVATIONS = (
    "ReLU ReLU6 LeakyReLU PReLU ELU SELU CELU GELU SiLU Mish Sigmoid Tanh Hardtanh Hardsigmoid Hardswish Softplus "
    "Softsign LogSigmoid Hardshrink Softshrink Tanhshrink Softmax2d Flatten"
)
for name in ACTIVATIONS.split():
    MODULES[name] = (getattr(nn, name), (), {}, IMAGE)
for kind, arguments, options, row in [
    (nn.GELU, ("tanh",), {}, LINE),
    (nn.PReLU, (4,), {}, IMAGE),
    (nn.ELU, (0.5,), {"inplace": True}, LINE),
    (nn.CELU, (2,), {}, LINE),
    (nn.Softplus, (2, 1), {}, LINE),
    (nn.Threshold, (0.3, -2), {}, LINE),
    (nn.RReLU, (0.2, 0.2), {}, LINE),
    (nn.GLU, (1,), {}, LINE),
    *((kind, (axis,), {}, IMAGE) for kind in (nn.Softmax, nn.LogSoftmax, nn.Softmin) for axis in (1, -1)),
    (nn.BatchNorm1d, (4,), {"affine": False}, (4,)),
    (nn.BatchNorm1d, (4,), {"momentum": None}, LINE),
    (nn.GroupNorm, (2, 4), {}, IMAGE),
    (nn.LayerNorm, ([7, 6],), {}, IMAGE),
    (nn.LayerNorm, (6,), {"bias": False}, IMAGE),
    (nn.RMSNorm, (6,), {"eps": 1e-3}, IMAGE),
    (nn.LocalResponseNorm, (3, 0.5), {}, IMAGE),
    (nn.AvgPool2d, (2,), {"divisor_override": 3}, IMAGE),
    (nn.AdaptiveAvgPool2d, ((None, 2),), {}, IMAGE),
    (nn.MaxPool1d, (2,), {}, (8,)),
    (nn.PixelShuffle, (2,), {}, IMAGE),
    (nn.PixelUnshuffle, (2,), {}, (3, 4, 6)),
    (nn.ChannelShuffle, (2,), {}, IMAGE),
    (nn.Unfold, (2, 2, 1, 2), {}, IMAGE),
    (nn.Unflatten, (2, (3, 3)), {}, LINE),
    (nn.Linear, (6, 3), {}, IMAGE),
    (nn.LSTM, (8, 3), {"batch_first": True, "num_layers": 2, "bidirectional": True}, STEPS),
    (nn.GRU, (8, 3), {"batch_first": True, "num_layers": 2, "bidirectional": True}, STEPS),
    (nn.RNN, (8, 3), {"batch_first": True, "nonlinearity": "relu", "bias": False}, STEPS),
    *((kind, (8, 3), {}, (8,)) for kind in (nn.LSTMCell, nn.GRUCell, nn.RNNCell)),
    (nn.TransformerEncoderLayer, (8, 2, 6, 0), {"batch_first": True, "norm_first": True}, STEPS),
]:
    MODULES[f"{kind.__name__}{arguments}{options}"] = (kind, arguments, options, row)

FUNCTIONS = {
    "arithmetic": lambda x: torch.add(2 - x, x**3, alpha=0.1) / (1 + x * x) + torch.addcmul(x, x, -x, value=2),
    "roots and logarithms": lambda x: (x.abs() + 1).rsqrt() + x.abs().log1p() + x.expm1() + (x.exp() + 1).log10(),
    "powers": lambda x: 2**x + (x.abs() + 1) ** x.tanh() + (x * x + 1) ** -1.5 + x.sin() * x.cos() + x.erf(),
    "rounding": lambda x: x * ((3 * x).round() + x.floor() + x.ceil() + x.trunc() + x.sign() + x.detach() // 0.3),
    "sine near 0": lambda x: (x * 1e-6).sin() * 1e6,
    "nearest by a factor that keeps or doubles the size": lambda x: torch.cat(
        [
            F.interpolate(y, scale_factor=factor, mode=mode).flatten(1)
            for y in (x, x[:, None])
            for factor in (1.1, 2.1)
            for mode in ("nearest", "nearest-exact")
        ],
        1,
    ),
    "remainders": lambda x: x % 0.7 + x.fmod(0.7) + torch.div(x, -0.3, rounding_mode="trunc"),
    "limits": lambda x: x.clamp(-0.5, 1) + x.clamp(min=0) + torch.maximum(x, x.flip(1)) + torch.min(x, x * x),
    "masks": lambda x: torch.where((x > 0) & ~(x >= 1) | (x < -1), x, 0.5).masked_fill(x.long() == 1, 3),
    "nan_to_num": lambda x: x * x.detach().log().nan_to_num(2.0),
    "sums": lambda x: x.sum((1, 2), keepdim=True) + x.mean(-1, keepdim=True) + x.cumsum(2) + x.logsumexp(1, True),
    "extremes": lambda x: x.amax(2) + x.amin(2) + x.relu().max(2).values + x.min(2)[1] + x.argmax(2),
    "any and all": lambda x: x.sum(2) * (x > 1).any(2) + (x > -1).all(2) + (x > 0).sum(2),
    "moments": lambda x: x.var(2) + x.std(2, unbiased=False) + torch.mul(*torch.var_mean(x, 2, correction=2)),
    "norms": lambda x: F.normalize(x, dim=2) + x.norm(1, 1, keepdim=True) + x.norm(dim=(1, 2), keepdim=True),
    "distances": lambda x: F.cosine_similarity(x, x.flip(2), 1) + F.pairwise_distance(x.mT, x.mT * x.mT),
    "products": lambda x: torch.baddbmm(x @ x.mT, x, x.mT, alpha=0.5) + torch.einsum("bij,bkj->bki", x, x.tanh()),
    "rows last": lambda x: (x.permute(1, 2, 0).softmax(0) * x.permute(1, 2, 0)[:1]).movedim(-1, 0),
    "rows within time": lambda x: x.permute(2, 0, 1).reshape(-1, 4).softmax(1).view(9, -1, 4).transpose(0, 1),
    "rows before heads": lambda x: (lambda h: (h @ h.mT @ h).view(-1, 4, 9))(x.reshape(len(x) * 2, 6, 3)),
    "uneven reshape": lambda x: x.mT.reshape(-1, 6, 6).cumsum(1).flatten(1) + x.flatten(1),
    "slices": lambda x: x[:, 1:3, -5::2] + x[:, -1:, 2].unsqueeze(2) + x.narrow(2, 1, 3)[:, :2],
    "splits": lambda x: torch.cat([*x.split([2, 7], 2)[::-1], x.chunk(2, 2)[1], torch.stack(x.unbind(1), 1)], 2),
    "repeats": lambda x: x.repeat(1, 2, 1) + x.repeat_interleave(2, 1) + x[:, :1].expand(-1, 8, -1),
    "repeated rows": lambda x: (
        x.repeat_interleave(2, 0).view(-1, 2, 4, 9) + x.repeat(2, 1, 1).view(2, -1, 4, 9)[1, :, None]
    ),
    "roll and unfold": lambda x: x.roll((1, -2), (1, 2)).unfold(2, 3, 2),
    "triangles": lambda x: x.triu(1) + x.tril(-1) + torch.ones(4, 9).triu(),
    "indices": lambda x: x[:, [3, 0, -1]] + x[:, torch.tensor([[0], [2], [1]]), torch.arange(9).flip(0)],
    "gather": lambda x: x.gather(2, x.argmax(2, keepdim=True)) + x.index_select(2, torch.tensor([4])),
    "one of each row": lambda x: x[torch.arange(x.shape[0]), x.sum(2).argmax(1)] + F.one_hot(x[:, 0].argmax(1), 9),
    "sizes as numbers": lambda x: x / x.shape[2] ** 0.5 + torch.arange(x.shape[2]) + x.new_ones(len(x), 1, 1),
    "causal attention": lambda x: F.scaled_dot_product_attention(x, x.flip(1), x * 2, is_causal=True, scale=0.2),
    "antialiased": lambda x: (
        F.interpolate(x[:, None], (7, 4), mode="bicubic", antialias=True)[..., :2, :]
        + F.interpolate(x[:, None], scale_factor=0.55, mode="bilinear", antialias=True)
    ),
    "in place": written_in_place,
    "no gradient": without_gradient,
}


def time_first(self, x):
    """With a learnt first state, and both kinds of result."""
    y, (h, c) = self.lstm(x.transpose(0, 1), [self.first.expand(-1, x.size(0), -1).contiguous()] * 2)
    return y[-1] + y.mean(0) + h[0] * c[0]


def masked_attention(self, x):
    t = x.transpose(0, 1)
    hidden = torch.ones(5, 5, dtype=torch.bool).triu(2)
    y, weights = self.attention(t, t, t * 2, attn_mask=hidden, key_padding_mask=x[:, :, 0] > x[:, :1, 0])
    return y.transpose(0, 1), weights


def frames(self, x):
    y = self.body(x.flatten(0, 1))
    return self.gru(y.flatten(2).mT)[1].view(-1, 3, 2)


COMPOSITES = {
    "time first": (lambda: Calls(time_first, lstm=nn.LSTM(8, 3), first=nn.Parameter(torch.randn(1, 1, 3))), STEPS),
    "masked attention": (lambda: Calls(masked_attention, attention=nn.MultiheadAttention(8, 2)), STEPS),
    "attention with its own keys": (
        lambda: Calls(
            lambda self, x: self.attention(x, x[..., :3], x[..., :5], need_weights=False)[0],
            attention=nn.MultiheadAttention(8, 2, add_bias_kv=True, kdim=3, vdim=5, batch_first=True),
        ),
        STEPS,
    ),
    "padded encoder": (
        lambda: Calls(
            lambda self, x: self.encoder(x, src_key_padding_mask=x[:, :, 0] > x[:, :1, 0]),
            encoder=nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 6, 0, batch_first=True), 2, None, False),
        ),
        STEPS,
    ),
    "transformer": (
        lambda: Calls(
            lambda self, x: self.net(
                x.transpose(0, 1), x.transpose(0, 1)[1:], tgt_mask=self.mask, tgt_is_causal=True
            ).transpose(0, 1),
            net=nn.Transformer(8, 2, 1, 1, 6, 0),
            mask=nn.Buffer(nn.Transformer.generate_square_subsequent_mask(4)),
        ),
        STEPS,
    ),
    "frames as a batch": (
        lambda: Calls(
            frames,
            body=nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.GroupNorm(2, 4)),
            gru=nn.GRU(4, 2, batch_first=True),
        ),
        (3, 2, 6, 6),
    ),
    "bilinear": (lambda: Calls(lambda self, x: self.mix(x, x[..., :3]), mix=nn.Bilinear(9, 3, 2)), LINE),
    "one norm twice": (lambda: Calls(lambda self, x: self.norm(self.norm(x) ** 2), norm=nn.BatchNorm1d(4)), LINE),
    "scalar parameter": (lambda: Calls(lambda self, x: x * self.t.exp(), t=nn.Parameter(torch.tensor(0.3))), LINE),
    "weight norm": (lambda: parametrized.weight_norm(nn.Conv1d(4, 3, 2)), LINE),
    "spectral norm": (lambda: parametrized.spectral_norm(nn.Linear(9, 3)), LINE),
    "flatten": (lambda: nn.Sequential(nn.Conv2d(4, 3, 3), nn.Flatten(), nn.Linear(60, 2)), IMAGE),
}


def check_scaled(module, row, **options):
    scaled = Calls(lambda self, x: self.inner(x * self.scale), inner=module, scale=nn.Parameter(1 + torch.rand(row)))
    check(scaled, torch.randn(9, *row), **options)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def sampled(names, every):
    return [pytest.param(name, marks=[pytest.mark.slow] * bool(at % every)) for at, name in enumerate(names)]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", sampled(MODULES, 7))
def test_modules(name):
    kind, arguments, options, row = MODULES[name]
    check_scaled(kind(*arguments, **options), row)


@pytest.mark.parametrize("name", sampled(FUNCTIONS, 3))
def test_functions(name):
    check_scaled(Calls(lambda self, x: FUNCTIONS[name](x)), LINE, rate=1e-3)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("name", sampled(COMPOSITES, 3))
def test_composites(name):
    make, row = COMPOSITES[name]
    check_scaled(make(), row)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["time first", "masked attention", "frames as a batch"])
def test_composites_compiled(name):
    make, row = COMPOSITES[name]
    check_scaled(make(), row, backend="cpu")


@on_each_backend
def test_a_quotient_that_rounds_up_to_a_whole_number_is_still_floored(backend):
    def divided(self, x, y):
        return torch.stack([x // y, x % y, x.fmod(y), x // 0.1], 1)

    divisors = torch.tensor([0.1, -0.1, 0.3, 1 / 3, 0.007, 2, 1e30])
    x, y = torch.cartesian_prod(torch.tensor([1.0, -1, 0, 0.5, 6, 777, -35]), divisors).T[..., None]
    net = predicting(md.from_torch(Calls(divided), (x, y), bottoms=["x", "y"]), x, y, backend=backend)
    np.testing.assert_allclose(net.predict({"x": x.numpy(), "y": y.numpy()}), divided(None, x, y), 1e-5, 1e-7)
