"""What `Net` shows, and what it refuses to do in silence."""

from dataclasses import dataclass

import h5py
import numpy as np
import pytest

import minidl as md
from tests.net.small import head, net, noise, rows

X, Y = noise(12, 4), np.arange(12) % 3


def block():
    return net(rows(X, Y), md.InnerProduct(name="block.ip", output_dim=4), md.Activation(name="block"), *head())


def test_names_that_freeze_or_skip_nothing_are_refused(tmp_path):
    block().save(tmp_path / "model.h5")
    with pytest.raises(md.ConfigError, match=r"freeze nothing.*\['block.ip'\]"):
        md.Solver(block(), md.SGD(0.1), freeze=["block"])
    with pytest.raises(md.ConfigError, match=r"skip nothing.*\['block.ip'\]"):
        block().load_weights(tmp_path / "model.h5", skip="block")
    md.Solver(built := block(), md.SGD(0.1), freeze=["block", "block.ip"], progress=False).solve(max_iter=1)
    assert [np.array_equal(built.parameters[k], block().parameters[k]) for k in built.parameters] == [1, 1, 0, 0]


def write_rows(path):
    with h5py.File(path, "w") as file:
        file["data"], file["label"] = X, Y
    return path.read_bytes()


def test_save_replaces_only_a_model_unless_forced(tmp_path):
    before = write_rows(path := tmp_path / "other.h5")
    with pytest.raises(md.MinidlError, match="force=True"):
        block().save(path)
    assert path.read_bytes() == before
    block().save(path, force=True)
    net(rows(X, Y), *head()).save(path)
    assert len(md.load(path).parameters) == 2


@pytest.mark.parametrize("phase", ["train", "test"])
@pytest.mark.parametrize("suffix", [".h5", ".mat", ".svg", ".png"])
def test_no_writer_replaces_a_file_that_the_net_reads(tmp_path, phase, suffix):
    if suffix in (".mat", ".png"):
        pytest.importorskip("scipy" if suffix == ".mat" else "matplotlib")
    before = write_rows(path := tmp_path / "rows.h5")
    (link := tmp_path / f"link{suffix}").symlink_to(path)
    built = net(md.HDF5Data(source=path, batch_size=4, phase=phase), *head())
    write = {".h5": lambda path: built.save(path, force=True), ".mat": built.export}.get(suffix, built.diagram().save)
    with pytest.raises(md.MinidlError, match="is read"):
        write(link)
    assert path.read_bytes() == before


@pytest.mark.parametrize("phase", [None, "test"])
def test_load_notices_that_the_code_of_a_layer_has_changed(tmp_path, monkeypatch, phase):
    @dataclass(frozen=True, kw_only=True)
    class Multiplying(md.Layer):
        def forward(self, scope, x):
            return 2 * x

    net(md.Input(name="data", shape=4), Multiplying(name="mine", phase=phase)).save(tmp_path / "model.h5")
    np.testing.assert_allclose(md.load(tmp_path / "model.h5", "reference").predict(X), 2 * X)
    monkeypatch.setattr(Multiplying, "forward", lambda self, scope, x: 3 * x)
    with pytest.raises(md.SnapshotError, match=r"(?s)'mine'.*check_code=False"):
        md.load(tmp_path / "model.h5", "reference")
    np.testing.assert_allclose(md.load(tmp_path / "model.h5", "reference", check_code=False).predict(X), 3 * X, 1e-6)


def test_a_mistyped_keyword_gets_the_right_one():
    with pytest.raises(md.ConfigError, match="Did you mean 'top'"):
        block().predict(X, tops="ip")
    with pytest.raises(md.ConfigError, match="Did you mean 'classes'"):
        md.Net([], clases=[1, 2])
