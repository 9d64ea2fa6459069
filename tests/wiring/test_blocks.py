"""Blocks, and layers without names."""

from dataclasses import dataclass

import numpy as np
import pytest

import minidl as md
from minidl.wiring import arrange, named

X = np.random.default_rng(0).normal(size=(3, 2, 9)).astype(np.float32)


def net_of(*layers):
    return md.Net([md.Input(shape=X.shape[1:]), *layers], backend="reference")


def residual(name=None, **options):
    layers = [
        md.Convolution(n_filter=2, kernel=(3,), pad=1, neuron="tanh"),
        md.Convolution(n_filter=2, kernel=(3,), pad=1, **options),
        md.BatchNorm(name="body"),
        md.ElementWise(bottoms=["input", "body"], neuron="relu"),
    ]
    return md.Block(name=name, layers=layers)


@dataclass(frozen=True, kw_only=True)
class Stage(md.Block):
    depth: int

    def parts(self):
        return [residual() for _ in range(self.depth)]


def test_nested_blocks_equal_their_layers_written_out():
    def written_out(at, bottom):
        return [
            md.Convolution(name=f"{at}/convolution1", bottoms=bottom, n_filter=2, kernel=(3,), pad=1, neuron="tanh"),
            md.Convolution(name=f"{at}/convolution2", n_filter=2, kernel=(3,), pad=1),
            md.BatchNorm(name=f"{at}/body"),
            md.ElementWise(name=at, bottoms=[bottom, f"{at}/body"], neuron="relu"),
        ]

    net = net_of(Stage(depth=2), md.GlobalPooling())
    flat = [*written_out("stage1/block1", "data"), *written_out("stage1/block2", "stage1/block1")]
    flat = net_of(*flat, md.GlobalPooling())
    assert list(net.parameters) == list(flat.parameters)
    for ours, theirs in [(None, None), ("stage1", "stage1/block2"), ("stage1/block1/body",) * 2]:
        np.testing.assert_array_equal(net.predict(X, ours), flat.predict(X, theirs))


@pytest.mark.parametrize("block", [Stage(depth=1), Stage(depth=1).saved(), residual("a")])
def test_a_block_is_saved_and_loaded(tmp_path, block):
    net = net_of(block, md.InnerProduct(output_dim=2))
    net.save(tmp_path / "m.h5")
    np.testing.assert_array_equal(md.load(tmp_path / "m.h5", backend="reference").predict(X), net.predict(X))


def test_names_count_from_one_and_pass_over_those_taken():
    same = md.Dropout()
    layers = named([md.Input(shape=3), same, md.Identity(name="dropout2"), same, md.Dropout(tops="y"), md.Softmax()])
    assert [each.name for each in layers] == ["data", "dropout1", "dropout2", "dropout3", "dropout4", "softmax1"]
    assert (layers[3].tops, layers[4].tops, same.name) == (("dropout3",), ("y",), None)


def test_several_inputs_and_tops():
    layers = [md.ElementWise(bottoms=["b", "a"], operation="subtract"), md.Slice(tops=["low", "high"])]
    block = md.Block(inputs=["a", "b"], bottoms=["data", "power1"], tops=["x", "y"], layers=layers)
    np.testing.assert_allclose(net_of(md.Power(scale=3), block).predict(X, "y"), 2 * X[:, 1:], rtol=1e-6)


def test_ties_and_like_are_local_and_param_keys_are_not():
    layers = [
        md.Convolution(name="down", n_filter=4, kernel=(2,)),
        md.Deconvolution(n_filter=2, kernel=(2,), tied_to="down", bias=False),
        md.Crop(like="down"),
    ]
    outer = md.Convolution(name="down", n_filter=2, kernel=(5,))
    net = net_of(outer, md.Block(name="a", layers=layers), residual("b", param_key="k"), residual("c", param_key="k"))
    assert net.predict(X).shape == (3, 2, 4)
    assert net.parameters.known["a/down/weight"].layers == ["a/down", "a/deconvolution1"]
    assert net.parameters.known["k/weight"].layers == ["b/convolution2", "c/convolution2"]


def test_each_phase_has_its_own_parts_and_bottoms():
    block = md.Block(name="b", layers=[md.Power(name="p", phase="train")])
    layers = [md.Input(shape=3), md.Block(name="a", phase="test", layers=[md.Power()]), block]
    wired = {phase: [(each.name, *each.bottoms) for each in arrange(layers, phase)[1:]] for phase in ("train", "test")}
    assert wired["train"] == [("b/p", "data"), ("b", "b/p")]
    assert wired["test"] == [("a/power1", "data"), ("a", "a/power1"), ("b", "a")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": [md.Power(bottoms="data")]}, "In Block 'b': Power 'power1' reads the blob 'data'.*`inputs`"),
        ({"layers": [md.Power(name="input")]}, "one of the `inputs`"),
        ({"layers": [md.Power(name="p")] * 2}, "In Block 'b': Two layers"),
        ({"layers": [md.Slice(tops=["x", "y"])]}, "a name in `tops` for each"),
        ({"layers": [md.Power()], "bottoms": ["data", "data"]}, "one bottom for each of its `inputs`"),
        ({"layers": [md.Permute(axes=(0, 1))]}, "Permute 'b/permute1', reading 'data'"),
        ({"layers": []}, "one or more layers"),
        ({"layers": [[md.Power()]]}, "one or more layers"),
        ({"layers": [md.Input(shape=3)]}, "data layers"),
    ],
)
def test_mistakes_name_the_block(options, message):
    with pytest.raises(md.MinidlError, match=message):
        net_of(md.Block(name="b", **options))
