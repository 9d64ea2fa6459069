"""`opset=` and `output_name=`."""

import numpy as np
import pytest

import minidl as md
from tests.export.runtime import check_export, opened, shaken
from tests.net.small import net, noise, rows

pytest.importorskip("onnx")


@pytest.mark.parametrize("opset", [11, 12, 13, 14, 15, 17, 21])
def test_a_net_with_a_free_axis_runs_and_comes_back_in_each_opset(opset, tmp_path):
    layers = [md.Embedding(n_token=5, output_dim=4), md.Pad(pad=(1,)), md.Pooling(kernel=(3,)), md.LayerNorm()]
    layers += [md.Upsample(), md.Attention(n_head=2, causal=True), md.GRU(output_dim=3), md.Softmax()]
    built = shaken(net(md.Input(shape=(12,)), *layers, md.GlobalPooling(mode="max")))
    tokens = np.arange(37 * 20).reshape(37, 20) ** 2 % 7 % 5
    model = check_export(built, {"data": tokens}, tmp_path, opset=opset, shapes={"data": (None,)})
    assert model.opset_import[0].version == opset
    np.testing.assert_allclose(
        md.load(tmp_path / "model.onnx", "reference").predict(tokens), built.predict(tokens), 1e-4
    )


def two_heads():
    layers = [md.InnerProduct(name="ip", output_dim=3), md.SoftmaxLoss(name="loss", bottoms=["ip", "label"])]
    return net(rows(noise(6, 3), np.arange(6) % 3), *layers, md.SquareLoss(name="copy", bottoms=["ip", "data"]))


@pytest.mark.parametrize(
    ("top", "given", "names"),
    [("loss", "p", ["p"]), (None, ["copy", "p"], ["copy", "p"]), (None, {"copy": "y"}, ["loss", "y"])],
)
def test_outputs_take_the_names_given(top, given, names, tmp_path):
    built, x = two_heads(), noise(2, 3)
    built.export(tmp_path / "model.onnx", top, output_name=given)
    found = opened((tmp_path / "model.onnx").read_bytes())[1].run(names, {"data": x})
    for y, own in zip(found, ["loss", "copy"], strict=False):
        np.testing.assert_allclose(y, built.predict(x, own), 1e-5)


@pytest.mark.parametrize(
    ("ending", "options", "message"),
    [
        *(
            ("onnx", {"output_name": bad}, "each of the outputs")
            for bad in ("p", ["p", "p"], ["p", "data"], {"los": "p"}, 3)
        ),
        *(("onnx", {"opset": bad}, "opset.*from 11") for bad in (10, 1000, "13")),
        ("npz", {"opset": 13}, "for .onnx"),
    ],
)
def test_what_cannot_be_written_is_refused(ending, options, message, tmp_path):
    with pytest.raises(md.ConfigError, match=message):
        two_heads().export(tmp_path / f"model.{ending}", **options)
    assert not list(tmp_path.iterdir())
