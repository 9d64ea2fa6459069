"""Blocks and patterns in `freeze`, `train_only`, `lr_mult` and `skip`; folded blocks; weights from other programs."""

import re
from dataclasses import dataclass

import numpy as np
import pytest

import minidl as md
from tests.net.small import head, net, noise, rows

X, Y = noise(8, 4), np.arange(8) % 3


@dataclass(frozen=True, kw_only=True)
class Imported(md.Layer):
    """Names its parameters as a model from PyTorch does."""

    def forward(self, scope, x):
        for part in ("layer1.0", "layer10", "fc"):
            x = x @ scope.parameter(f"{part}.weight", (4, 4), noise(4, 4))
        seen = scope.state("layer1.0.seen", (1,))
        scope.update(seen, seen + 1)
        return x


def nested(seed=0):
    inner = md.Block(name="inner", layers=[md.InnerProduct(name="ip", output_dim=4, bias=False), md.BatchNorm()])
    stage = md.Block(name="stage", layers=[inner, md.InnerProduct(name="out", output_dim=4)])
    return net(rows(X, Y), stage, Imported(name="model"), *head(), seed=seed)


def steps(**settings):
    built = nested()
    before = dict(built.parameters)
    md.Solver(built, md.SGD(0.01), progress=False, **settings).solve(max_iter=1)
    return {name: built.parameters[name] - before[name] for name in before}


@pytest.mark.parametrize(
    ("names", "meant"),
    [
        ("stage", "stage/"),
        ("stage/inner", "stage/inner/"),
        (["stage/*/batchnorm1", "ip"], "stage/inner/batchnorm1/|ip/"),
        ("model/layer1", r"model/layer1\."),
        ("model/layer1*", "model/layer1"),
        ("*/bias", ".*/bias"),
    ],
)
def test_freeze_and_train_only_are_opposites(names, meant):
    frozen, alone = steps(freeze=names), steps(train_only=names)
    for name in frozen:
        named = bool(re.match(meant, name))
        assert (frozen[name].any(), alone[name].any()) == (not named, named), name


def test_the_narrowest_name_scales_the_rate():
    plain, scaled = steps(), steps(lr_mult={"model/fc": 2, "model": 0.1, "stage/out": 0})
    for name, factor in {"model/fc.weight": 2, "model/layer10.weight": 0.1, "stage/out/bias": 0, "ip/bias": 1}.items():
        np.testing.assert_allclose(scaled[name], factor * plain[name], atol=1e-12)
        assert plain[name].any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"freeze": ["ip", "model/layer2*"]}, "freeze names 'model/layer2\\*'"),
        ({"train_only": []}, "train_only.*one or more"),
        ({"train_only": "loss"}, "would train nothing"),
        ({"lr_mult": 0.1}, "lr_mult.*a dict"),
        ({"lr_mult": {"modle": 0.1}}, "Did you mean 'model'"),
        ({"lr_mult": {"model": -1}}, r"lr_mult\['model'\]"),
    ],
)
def test_names_that_cannot_be_right(settings, message):
    with pytest.raises(md.ConfigError, match=message):
        steps(**settings)


@pytest.mark.parametrize(("name", "value"), [("train_only", ["ip"]), ("lr_mult", {"stage": 0.5})])
def test_they_are_part_of_the_experiment(name, value, tmp_path):
    def solver(**settings):
        return md.Solver(nested(), md.Adam(), snapshots=tmp_path, progress=False, **settings)

    solver(**{name: value}).solve(max_iter=2)
    with pytest.raises(md.SnapshotError, match=f"{name} .* there, None here"):
        solver().solve(max_iter=3)
    assert solver(**{name: value}).iteration == 2


def test_blocks_are_folded_and_opened_by_depth():
    built = nested()
    names = [
        ["stage"],
        ["stage/inner", "stage/out"],
        ["stage/inner/ip", "stage/inner/batchnorm1", "stage/out"],
    ]
    for depth, inside in enumerate(names):
        lines = [line.split() for line in built.summary(depth=depth).splitlines()[1:-1]]
        expected = ["rows", *inside, "model", "ip", "loss", "accuracy"]
        assert [line[0] for line in lines] == [*expected, "total"]
        assert lines[-1][1] == str(16 + 8 + 20 + 48 + 15)
        diagram = built.diagram(depth=depth)
        assert [text.text for text in diagram.texts if text.bold] == expected
        assert len(diagram.arrows) == len(expected) + 1
    assert re.search(r"stage +Block +\(rows, 4\) +44 +32 ", built.summary())
    fast = md.Net(built.layers, md.CPU(threads=1))
    assert {each.layer for each in fast.profile(show=False).timings} <= {"stage", "model", "ip", "loss"}
    assert "stage/out" in {each.layer for each in fast.profile(show=False, depth=1).timings}


@pytest.mark.parametrize("kind", ["dict", "npz", "safetensors", "h5"])
def test_weights_come_from_dicts_and_files(kind, tmp_path):
    old, new, source = nested(seed=1), nested(), tmp_path / f"weights.{kind}"
    old.parameters.update({name: value + 1 for name, value in old.parameters.items()})
    if kind == "dict":
        source = dict(old.parameters)
    elif kind == "safetensors":
        pytest.importorskip("safetensors.numpy").save_file(dict(old.parameters), source)
    else:
        (old.export if kind == "npz" else old.save)(source)
    new.load_weights(source, skip=["stage/inner", "model/f*"])
    for name, value in new.parameters.items():
        assert np.array_equal(value, old.parameters[name]) != name.startswith(("stage/inner/", "model/fc")), name
    if kind != "dict":
        source.write_bytes(source.read_bytes()[:-100])
        with pytest.raises(md.SnapshotError, match="damaged"):
            new.load_weights(source)


def test_a_state_dict_goes_to_the_model_that_has_its_names(tmp_path):
    torch, safetensors = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    built = nested()
    state = {name[6:]: torch.full(shape, 1.5) for name, shape in built.parameters.shapes.items() if "model/" in name}
    with pytest.raises(md.SnapshotError, match=r"(?s)shape \(9, 4\) there.*skip=\['model/fc'\]"):
        built.load_weights(state | {"fc.weight": torch.ones(9, 4)})
    safetensors.save_file({name: each.bfloat16() for name, each in state.items()}, tmp_path / "model.safetensors")
    built.load_weights(tmp_path / "model.safetensors")
    assert all((value == 1.5).all() == ("model/" in name) for name, value in built.parameters.items())


def test_freeze_is_compared_by_what_it_freezes(tmp_path):
    md.Solver(nested(), md.Adam(), tmp_path, freeze=["stage", "loss"], progress=False).solve(max_iter=2)
    assert md.Solver(nested(), md.Adam(), tmp_path, freeze="stage/*").iteration == 2
