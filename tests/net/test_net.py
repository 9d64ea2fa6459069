"""What `Net` shows, and what it refuses to do in silence."""

import copy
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


def test_weights_bring_their_order_of_columns_with_them(tmp_path):
    table = pytest.importorskip("pandas").DataFrame(X, columns=list("abcd"))
    other = table[list("dcab")]
    (first := net(rows(table, Y), *head())).save(tmp_path / "first.h5")
    for data in (rows(other, Y, phase="test"), md.Input(name="data", shape=4)):
        built = net(data, *head()[: 3 if data.phase else 1], seed=1)
        built.load_weights(tmp_path / "first.h5")
        built.save(tmp_path / "second.h5")
        for each in (built, copy.deepcopy(built), md.load(tmp_path / "second.h5", "reference")):
            np.testing.assert_allclose(each.predict(other, "ip"), first.predict(X, "ip"), atol=1e-6)
        assert not data.phase or built.evaluate()["loss"] == pytest.approx(first.evaluate((X, Y))["loss"])


def test_a_large_offset_changes_no_result_on_any_path():
    seconds = np.arange(24).reshape(12, 2) ** 2 % 60
    near, far = (net(rows(seconds + start, Y), md.Standardize(name="scaled"), *head()) for start in (0, 1_700_000_000))
    times = seconds + 1_700_000_000
    for _ in range(2):  # the second time, a plain array may take the fast path
        np.testing.assert_allclose(far.predict(times[:1]), near.predict(seconds[:1]), atol=1e-6)
    assert dict(far.evaluate((times, Y))) == pytest.approx(dict(near.evaluate((seconds, Y))))
    for name, gradient in far.gradients((times, Y)).items():
        np.testing.assert_allclose(gradient, near.gradients((seconds, Y))[name], atol=1e-6)


def test_the_report_names_labels_by_their_columns():
    labels = pytest.importorskip("pandas").DataFrame(X > 0, columns=["fever", "cough", "rash", "pain"])
    report = net(rows(X, labels, phase="test"), md.BinaryAccuracy(name="a", bottoms=["data", "label"])).evaluate()
    assert ["rash", str(labels.rash.sum()), *["100.0%"] * 3] in [line.split() for line in str(report).splitlines()]


@pytest.mark.parametrize("suffix", [".npz", ".mat", ".onnx"])
def test_export_replaces_only_an_export(tmp_path, suffix):
    pytest.importorskip("onnx")
    built, path = block(), tmp_path / f"iris{suffix}"
    with path.open("wb") as file:
        pytest.importorskip("scipy.io").savemat(file, {"x": X}) if suffix == ".mat" else np.savez(file, x=X)
    data = path.read_bytes()
    with pytest.raises(md.SnapshotError, match="force=True"):
        built.export(path)
    assert path.read_bytes() == data
    built.export(path, force=True)
    built.export(path)
    assert path.read_bytes() != data


def test_a_mistyped_blob_is_refused_and_other_keys_are_not():
    with pytest.raises(md.ConfigError, match=r"'block.ipp' is no blob.*Did you mean 'block.ip'"):
        block().predict({"data": X, "block.ipp": X})
    assert np.array_equal(block().predict({"data": X, "patient": X, "labels": Y}), block().predict(X))


def test_gradients_name_a_row_whose_loss_is_nan():
    with pytest.raises(md.DataError, match=r"row 1\b.*'root'"):
        net(rows(X, Y), md.Power(name="root", power=0.5), *head()).gradients((abs(X[:2]) * [[1], [-1]], Y[:2]))


def test_an_onnx_file_loads_as_a_net_that_predicts(tmp_path):
    pytest.importorskip("onnx")
    built, path = net(rows(X, np.array([*"abc"])[Y]), *head(), classes=[*"cab"]), tmp_path / "model.onnx"
    built.export(path)
    loaded = md.load(path, "reference")
    np.testing.assert_allclose(loaded.predict(X), built.predict(X), atol=1e-6)
    assert loaded.classify(X).tolist() == built.classify(X).tolist()
    with pytest.raises(md.SnapshotError, match="read from that file"):
        loaded.save(path, force=True)
    loaded.save(tmp_path / "model.h5")
    again = md.Net(md.load(tmp_path / "model.h5").layers, "reference")
    np.testing.assert_allclose(again.predict(X), built.predict(X), atol=1e-6)
