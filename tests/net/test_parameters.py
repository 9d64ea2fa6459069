import copy
import pickle
import weakref

import h5py
import numpy as np
import pytest

import minidl as md
from minidl.net import runner
from tests.backends_under_test import on_each_backend
from tests.net.small import head, net, noise, rows

X, Y = noise(40, 2, 9) * 3 + 1, np.arange(40) % 3


def model(x=X, classes=3, **options):
    conv = md.Convolution(name="conv", n_filter=4, kernel=(3,), neuron=md.neurons.LeakyReLU(0.2))
    return net(rows(x, Y), md.Standardize(name="std"), conv, md.BatchNorm(name="bn"), *head(classes), **options)


def test_names_shapes_and_starting_values():
    parameters = model().parameters
    assert {name: value.shape for name, value in parameters.items()} == {
        **{"std/mean": (2,), "std/deviation": (2,), "conv/weight": (4, 2, 3), "conv/bias": (4,)},
        **{
            "bn/scale": (4,),
            "bn/bias": (4,),
            "bn/mean": (4,),
            "bn/variance": (4,),
            "ip/weight": (3, 28),
            "ip/bias": (3,),
        },
    }
    assert all((parameters[name] == 0).all() for name in ("conv/bias", "bn/bias", "bn/mean"))
    assert all((parameters[name] == 1).all() for name in ("bn/scale", "bn/variance"))
    assert 0.9 < np.abs(parameters["ip/weight"]).max() / np.sqrt(3 / 28) <= 1


def test_values_are_read_only_copies_and_assignment_is_checked():
    parameters, mine = model().parameters, np.ones(3)
    before = parameters["ip/bias"]
    parameters["ip/bias"] = mine
    mine[0] = 5
    assert before.tolist() == [0, 0, 0] and parameters["ip/bias"].tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="read-only"):
        before[0] = 1
    with pytest.raises(md.ShapeError, match=r"'ip/weight' has the shape \(3, 28\).*\(28, 3\). Transpose"):
        parameters["ip/weight"] = np.zeros((28, 3))
    with pytest.raises(KeyError, match="Did you mean 'ip/weight'"):
        parameters["ip/weights"] = np.zeros((3, 28))


@pytest.mark.parametrize("bad", [[0, np.nan, 0], [np.inf, 0, 0], [0, 0, -1e39], np.ma.masked_equal([1, 2, 3], 2)])
def test_a_weight_that_is_not_finite_is_refused_and_nothing_is_assigned(bad):
    parameters = model().parameters
    with pytest.raises(md.ConfigError, match="'ip/bias' was given NaN"):
        parameters.update({"conv/bias": np.ones(4), "ip/bias": bad})
    assert not parameters["conv/bias"].any() and not parameters["ip/bias"].any()


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_of_the_parameters_stays_as_it_was(copier):
    built = model(backend="cpu")
    kept, other = [], model(backend="cpu")
    keep = md.Every(3, lambda solver: kept.append(copier(solver.net.parameters)))
    md.Solver(built, md.SGD(0.1), callbacks=[keep], progress=False).solve(max_iter=5)
    md.Solver(other, md.SGD(0.1), progress=False).solve(max_iter=3)
    expected = other.predict(X)
    assert not np.array_equal(built.predict(X), expected)
    built.parameters.update(kept[0])
    assert np.array_equal(built.predict(X), expected)


def test_starting_weights_depend_on_the_seed_and_the_name_alone():
    def weight(*before, name="ip", seed=0):
        layers = md.Input(name="data", shape=4), *before, md.InnerProduct(name=name, output_dim=4)
        return net(*layers, seed=seed).parameters[f"{name}/weight"].tolist()

    assert weight() == weight(md.InnerProduct(name="other", output_dim=4))
    assert weight(name="other") != weight() != weight(seed=1)


def test_standardize_measures_the_training_rows_once(monkeypatch):
    monkeypatch.setattr(runner, "CHUNK_VALUES", 1)
    x = np.column_stack([noise(300) + 1e6, np.full(300, 0.1), np.arange(300)]).astype(np.float32)
    test = rows(x, name="test", phase="test", rows=slice(200, None))
    built = net(rows(x, rows=slice(200)), test, md.Rescale(name="third", scale=1 / 3), md.Standardize(name="std"))
    seen = x[:200].astype(float) / 3
    np.testing.assert_allclose(built.parameters["std/deviation"], [seen[:, 0].std(), 1, seen[:, 2].std()])
    x[:] = 0
    np.testing.assert_allclose(built.parameters["std/mean"], seen.mean(0))


def test_standardize_without_training_data_asks_for_its_figures():
    built = net(md.Input(name="data", shape=1), md.Standardize(name="std"))
    with pytest.raises(md.ConfigError, match="load_weights"):
        built.predict([[5]])
    built.parameters.update({"std/mean": [1], "std/deviation": [2]})
    assert built.predict([[5]]).tolist() == [[2]]


@on_each_backend
def test_training_predicting_and_assigning_see_each_other(backend):
    built = net(rows(X, Y), *head(), backend=backend)
    solver, untrained = md.Solver(built, md.SGD(0.01), progress=False), built.predict(X, top="ip")
    solver.solve(max_iter=3)
    expected = X.reshape(40, -1) @ built.parameters["ip/weight"].T + built.parameters["ip/bias"]
    np.testing.assert_allclose(built.predict(X, top="ip"), expected, atol=1e-5)
    assert np.abs(expected - untrained).max() > 0.01
    built.parameters.update({"ip/weight": np.zeros((3, 18)), "ip/bias": np.zeros(3)})
    assert solver.solve(max_iter=4).loss[-1] == pytest.approx(np.log(3))


def test_a_saved_net_needs_neither_its_script_nor_its_data(tmp_path):
    with h5py.File(tmp_path / "secret.h5", "w") as file:
        file["signals"], file["label"] = X.T, Y[None].T.T + 1
    data = md.HDF5Data(
        name="train", source=tmp_path / "secret.h5", batch_size=4, datasets={"data": "signals"}, matlab=True
    )
    built = net(data, md.Rescale(name="r", scale=np.arange(9)), *model().layers[1:], classes=[1, 2, 3])
    built.save(tmp_path / "model.h5")
    (tmp_path / "secret.h5").rename(tmp_path / "moved.h5")
    assert b"secret" not in (tmp_path / "model.h5").read_bytes()

    loaded = md.load(tmp_path / "model.h5", "reference")
    assert loaded.classes == [1, 2, 3]
    np.testing.assert_array_equal(loaded.predict(tmp_path / "moved.h5"), built.predict(X))
    assert dict(loaded.evaluate(tmp_path / "moved.h5")) == dict(built.evaluate((X, Y + 1)))
    loaded.save(tmp_path / "again.h5")
    np.testing.assert_array_equal(md.load(tmp_path / "again.h5", "reference").classify(X), built.classify(X))


def test_fine_tuning_lists_what_does_not_fit_unless_it_is_skipped(tmp_path):
    old, new = model(seed=1), model(X * 2, classes=5)
    old.save(tmp_path / "old.h5")
    fresh = dict(new.parameters)
    with pytest.raises(md.SnapshotError, match=r"(?s)ip/weight +shape \(3, 28\) there, \(5, 28\) here.*skip=\['ip'\]"):
        new.load_weights(tmp_path / "old.h5")
    assert new.parameters["conv/weight"] is fresh["conv/weight"]
    with pytest.raises(md.ConfigError, match="Did you mean 'ip'"):
        new.load_weights(tmp_path / "old.h5", skip=["ipp"])
    with pytest.raises(md.SnapshotError):
        new.load_weights(tmp_path / "mistyped.h5")

    new = model(X * 2, classes=5)
    new.load_weights(tmp_path / "old.h5", skip="ip")
    for name, value in new.parameters.items():
        np.testing.assert_array_equal(value, (fresh if name.startswith("ip/") else old.parameters)[name])

    renamed = net(rows(X, Y), md.Convolution(name="filters", n_filter=4, kernel=(3,)), *head())
    with pytest.raises(md.SnapshotError, match=r"(?s)filters/weight +missing.*'conv'"):
        renamed.load_weights(tmp_path / "old.h5")


def test_gradients_of_parameters_and_inputs():
    built = net(rows(X, Y), *head())
    error = (built.predict(X) - np.eye(3)[Y]) / 40
    found = built.gradients({"data": X, "label": Y})
    assert list(found) == ["ip/weight", "ip/bias", "data"]
    np.testing.assert_allclose(found["ip/weight"], error.T @ X.reshape(40, -1))
    np.testing.assert_allclose(found["data"], (error @ built.parameters["ip/weight"]).reshape(X.shape))
    np.testing.assert_allclose(built.gradients((X, Y), of="ip")["ip"], error)
    with pytest.raises(md.ConfigError, match="Did you mean 'ip/bias'"):
        built.gradients((X, Y), of="ip/bais")


def test_gradients_in_training_use_the_batch_and_change_nothing():
    built = model()
    assert (
        np.abs(
            built.gradients((X, Y), "bn/scale")["bn/scale"] - built.gradients((X, Y), "bn/scale", True)["bn/scale"]
        ).max()
        > 1e-3
    )
    assert not built.parameters["bn/mean"].any()


def test_a_net_too_large_for_memory_is_refused_before_anything_is_allocated():
    built = net(md.Input(name="data", shape=10**7), md.InnerProduct(name="huge", output_dim=10**7))
    with pytest.raises(md.BackendError, match=r"(?s)needs \d+\.\d+ GB.*\(10000000, 10000000\) in 'huge'"):
        built.parameters["huge/weight"]
    with pytest.raises(md.BackendError, match=r"'wide'.*40\.0 GB"):
        net(md.Input(name="data", shape=10**5), md.Convolution(name="wide", n_filter=10**5, kernel=1))


def test_a_dropped_net_is_freed_at_once():
    built = model()
    built.evaluate((X, Y)), built.predict(X)
    parameters = weakref.ref(built.parameters)
    del built
    assert parameters() is None


@pytest.mark.parametrize("saved_with", [None, "balanced"])
def test_balanced_class_weights_follow_the_labels_of_the_net_that_loads_the_weights(tmp_path, saved_with):
    def build(labels, weights):
        return net(
            rows(X, labels), head()[0], md.SoftmaxLoss(name="loss", bottoms=["ip", "label"], class_weights=weights)
        )

    build(Y, saved_with).save(tmp_path / "model.h5")
    tuned = build(np.repeat([0, 1, 2], [32, 4, 4]), "balanced")
    tuned.load_weights(tmp_path / "model.h5", skip=None)
    np.testing.assert_allclose(tuned.parameters["loss/share"], [0.8, 0.1, 0.1])


def test_a_value_that_is_no_array_names_its_parameter():
    with pytest.raises(md.ConfigError, match="'ip/bias' needs an array"):
        net(rows(X, Y), *head()).parameters["ip/bias"] = [[1], [2, 3]]


def test_load_weights_does_not_mix_up_classes(tmp_path):
    def built(*classes, seed=1):
        layers = [rows(noise(4, 3), np.array(classes * 2)), md.InnerProduct(name="body", output_dim=3), *head(2)]
        return net(*layers, classes=classes, seed=seed)

    (saved := built("cat", "dog", seed=0)).save(path := tmp_path / "pets.h5")
    with pytest.raises(md.SnapshotError, match=r"\['cat', 'dog'\].*\['dog', 'cat'\].*skip=\['ip'\]"):
        (swapped := built("dog", "cat")).load_weights(path)
    assert not np.array_equal(swapped.parameters["body/weight"], saved.parameters["body/weight"])
    swapped.load_weights(path, skip="ip")
    assert np.array_equal(swapped.parameters["body/weight"], saved.parameters["body/weight"])
    built("cat", "dog").load_weights(path)
    with pytest.warns(UserWarning, match="matched by place") as caught:
        built("ant", "bee").load_weights(path)
    assert caught[0].filename == __file__
