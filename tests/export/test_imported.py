"""Models from PyTorch, exported, against PyTorch itself; and those files imported again."""

import numpy as np
import pytest

import minidl as md
from tests.export.runtime import opened, operators

torch = pytest.importorskip("torch")
pytest.importorskip("onnx")
nn = torch.nn


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(2, 4, 3, 2, 1), nn.BatchNorm1d(4), nn.Hardswish())
        self.lstm = nn.LSTM(4, 3, batch_first=True, bidirectional=True)
        self.encoder = nn.TransformerEncoderLayer(6, 2, 5, batch_first=True)

    def forward(self, x):
        return self.encoder(self.lstm(self.stem(x).transpose(1, 2))[0]).mean(1)


def images():
    down = nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 4), nn.MaxPool2d(2, ceil_mode=True)
    return nn.Sequential(*down, nn.ConvTranspose2d(4, 2, 3, 2, 1, 1), nn.GELU(), nn.Upsample(scale_factor=2))


@pytest.mark.parametrize(
    ("make", "built", "other", "operator"),
    [(Sequence, (11,), (40,), "LSTM"), (images, (6, 7), (13, 4), "InstanceNormalization")],
)
@pytest.mark.parametrize("free", [False, True])
def test_an_imported_model(make, built, other, operator, free, tmp_path):
    torch.manual_seed(0)
    module, path = make().eval(), tmp_path / "model.onnx"
    net = md.Net([md.Input(shape=(2, *built)), md.from_torch(module, torch.randn(2, 2, *built))], "reference")
    net.export(path, shapes={"data": (2, *[None] * len(built))} if free else None)
    model, session = opened(path.read_bytes())
    x = torch.randn(3, 2, *(other if free else built))
    expected = module(x).detach().numpy()
    np.testing.assert_allclose(session.run(None, {"data": x.numpy()})[0], expected, atol=1e-4)
    assert operator in operators(model)
    again = md.Net([md.Input(shape=x.shape[1:]), md.from_onnx(path)], "reference")
    np.testing.assert_allclose(again.predict(x.numpy()), expected, atol=1e-4)


def test_a_choice_by_one_fixed_number(tmp_path):
    class Floored(torch.nn.Module):
        def forward(self, x):
            return x // 0.1

    x = torch.tensor([[1.0], [-1], [0.55]])
    md.Net([md.Input(shape=(1,)), md.from_torch(Floored(), x)], "reference").export(tmp_path / "model.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    assert session.run(None, {"data": x.numpy()})[0].tolist() == (x // 0.1).tolist()
