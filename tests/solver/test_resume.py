import shutil
from dataclasses import dataclass, replace

import h5py
import numpy as np
import pytest

import minidl as md
from tests.solver.nets import (
    assert_same_bits,
    classifier,
    listing,
    momentum,
    regression,
    saved_iterations,
    signals,
    solver,
    table,
)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    solver(classifier(), snapshots=folder, snapshot_every=5).solve(max_iter=10)
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    """A moved copy of a run with snapshots at 5 and 10."""
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture(scope="module")
def unbroken():
    return solver(classifier()).solve(max_iter=20).loss


def jitter(batch, rng):
    return {**batch, "data": batch["data"] + rng.normal(0, 0.1, batch["data"].shape)}


def test_a_resumed_run_has_the_bits_of_an_unbroken_one(backend, tmp_path, capsys):
    whole = solver(classifier(backend, transform=jitter), validate_every=4)
    expected = whole.solve(max_iter=30)
    for total in (8, 20, 30, 30):
        broken = solver(classifier(backend, transform=jitter), validate_every=4, snapshots=tmp_path)
        history = broken.solve(max_iter=total)
    assert capsys.readouterr().err.count("Resuming from") == 3
    assert_same_bits(history.arrays(), expected.arrays())
    assert_same_bits(broken.net, whole.net)


def test_a_loop_over_epochs_can_be_run_again(folder):
    for expected in ([1, 2], []):
        training = solver(classifier(), snapshots=folder)
        assert [epoch for epoch in range(training.epoch, 3) if training.solve(epochs=epoch + 1)] == expected
        assert_same_bits(training.net, md.load(folder, backend="reference"))
    with pytest.raises(md.ConfigError, match="at iteration 20"):
        solver(classifier(), snapshots=folder).solve(max_iter=10)


def test_a_changed_kernel_is_explained(folder):
    with pytest.raises(md.SnapshotError) as caught:
        solver(classifier(pool=3), snapshots=folder).solve(max_iter=20)
    lines = [" ".join(line.split()) for line in str(caught.value).splitlines()]
    assert lines[0] == f"{folder / 'iter_000010.h5'} comes from a different net."
    assert "pool1 kernel (2,) there, (3,) here" in lines
    assert "ip1/weight shape (2, 36) there, (2, 24) here" in lines
    assert "another snapshots folder" in lines[-2] and "skip=['ip1']" in lines[-1]


def changed(row=None, label=None):
    data = signals()
    if row is not None:
        data[0][row, 0, 0] += 1
    if label is not None:
        data[1][label] ^= 1
    return data


@pytest.mark.parametrize(
    ("net", "settings", "named"),
    [
        ({"neuron": "tanh"}, {}, "neuron"),
        ({"extra": [md.Dropout(name="more")]}, {}, "Dropout layer here only"),
        ({"seed": 1}, {}, "seed"),
        ({"batch_size": 5}, {}, "batch_size"),
        ({"shuffle": False}, {}, "shuffle"),
        ({"rows": slice(0, 30)}, {}, "row count"),
        ({"data": changed(row=39)}, {}, "training data .*data"),
        ({"data": changed(label=17)}, {}, "label"),
        ({"transform": jitter}, {}, "transform"),
        ({}, {"method": momentum(0.01)}, "lr.lr 0.05 there, 0.01 here"),
        ({}, {"method": md.Adam()}, "Adam"),
        ({}, {"clip_norm": 1}, "clip_norm"),
        ({}, {"freeze": ["conv1"]}, "freeze"),
        ({}, {"accumulate": 2}, "accumulate"),
    ],
)
def test_another_experiment_is_refused_and_left_untouched(folder, net, settings, named):
    before, training = listing(folder), solver(classifier(**net), snapshots=folder, **settings)
    weights = dict(training.net.parameters)
    for attempt in (lambda: training.solve(max_iter=20), lambda: training.iteration):
        with pytest.raises(md.SnapshotError, match=f"\n  .*{named}"):
            attempt()
    assert listing(folder) == before
    assert_same_bits(weights, training.net)


@pytest.mark.parametrize("in_a_file", [False, True])
def test_a_change_to_any_row_is_another_experiment(tmp_path, in_a_file):
    def training(data):
        net = classifier(data=data)
        if in_a_file:
            with h5py.File(tmp_path / "rows.h5", "w") as file:
                file["data"], file["label"] = data
            net = md.Net([md.HDF5Data(source=tmp_path / "rows.h5", batch_size=6), *net.layers[1:]], "reference")
        return solver(net, snapshots=tmp_path / "run")

    data = signals(1000)
    training(data).solve(max_iter=2)
    assert training(data).iteration == 2
    data[0][501, 0, 7] += 0.001
    with pytest.raises(md.SnapshotError, match="training data"):
        training(data).solve(max_iter=2)


def test_a_change_between_two_solves_is_noticed_only_where_the_run_is_saved(tmp_path):
    data = signals()
    saved, unsaved = (solver(classifier(data=data), snapshots=each) for each in (tmp_path, None))
    saved.solve(max_iter=2), unsaved.solve(max_iter=2)
    data[0][20] += 1
    with pytest.raises(md.SnapshotError, match=r"training data has changed.*resume_from"):
        saved.solve(max_iter=4)
    continued = solver(classifier(data=data), snapshots=tmp_path, resume_from=tmp_path)
    assert np.array_equal(continued.solve(max_iter=9).loss, unsaved.solve(max_iter=9).loss)


def test_repairing_a_skipped_row_is_the_same_experiment(tmp_path):
    def training(data):
        rows = md.MemoryData(data=data, batch_size=6, on_bad_row="skip", transform=jitter)
        layers = [rows, md.Standardize(name="in"), md.InnerProduct(name="ip", output_dim=2)]
        loss = md.SoftmaxLoss(name="loss", bottoms=["ip", "label"], class_weights="balanced")
        return solver(md.Net([*layers, loss], "reference"), snapshots=tmp_path)

    data = signals()
    data[0][[0, 17]] = np.nan
    (first := training(data)).solve(max_iter=10)
    data = signals()
    data[0][17] = np.nan
    for total, rows in [(12, data), (14, signals())]:
        assert len((again := training(rows)).solve(max_iter=total).loss) == total
    assert np.array_equal(again.net.parameters["in/mean"], first.net.parameters["in/mean"])
    with pytest.raises(md.SnapshotError, match="training data"):  # by now that row has touched the weights
        training(changed(row=0)).solve(max_iter=16)


def test_folds_of_equal_size_are_told_apart(tmp_path):
    solver(classifier(rows=np.arange(40) % 5 != 0), snapshots=tmp_path).solve(max_iter=2)
    with pytest.raises(md.SnapshotError, match="training data  rows"):
        solver(classifier(rows=np.arange(40) % 5 != 1), snapshots=tmp_path).solve(max_iter=2)


def test_other_starting_weights_are_refused_but_for_the_folders_own(folder, unbroken):
    training = solver(classifier(), snapshots=folder)
    training.net.parameters["ip1/bias"] = [0, 1e-6]
    with pytest.raises(md.SnapshotError, match="starting weights"):
        training.solve(max_iter=20)
    training.net.load_weights(folder / "iter_000005.h5")
    assert np.array_equal(training.solve(max_iter=15).loss, unbroken[:15])
    assert np.array_equal(solver(training.net, snapshots=folder).solve(max_iter=20).loss, unbroken)


def test_assigned_standardize_figures_are_starting_weights(tmp_path):
    def net(backend):
        train, test, first, *rest = regression().layers
        return md.Net([train, test, md.Standardize(name="in"), replace(first, bottoms="in"), *rest], backend=backend)

    solver(net("reference"), snapshots=tmp_path).solve(max_iter=2)
    solver(net("cpu"), snapshots=tmp_path).solve(max_iter=4)
    (other := net("cpu")).parameters["in/mean"] = np.ones(5)
    with pytest.raises(md.SnapshotError, match="in/mean differs"):
        solver(other, snapshots=tmp_path).solve(max_iter=6)


def test_what_may_differ(folder, unbroken, tmp_path):
    with h5py.File(tmp_path / "moved.h5", "w") as file:
        file["data"], file["label"] = signals()
    _, _, *layers, _ = classifier().layers
    layers = [
        md.HDF5Data(name="file", source=tmp_path / "moved.h5", batch_size=6, on_bad_row="skip"),
        md.MemoryData(name="other", data=signals(7, seed=5), batch_size=3, phase="test"),
        *layers,
        md.BatchNorm(name="for the metric", bottoms="ip1", affine=False),
        md.Accuracy(name="balanced", bottoms=["for the metric", "label"], balanced=True),
    ]
    training = solver(md.Net(layers, backend="reference"), snapshots=folder, snapshot_every=3, keep=1, validate_every=6)
    history = training.solve(max_iter=20)
    assert np.array_equal(history.loss, unbroken)
    assert history.validation_iterations.tolist() == [10, 12, 18, 20]


def test_a_snapshot_moves_between_backends(folder, unbroken):
    solver(classifier("cpu"), snapshots=folder).solve(max_iter=15)
    np.testing.assert_allclose(solver(classifier(), snapshots=folder).solve(max_iter=20).loss, unbroken, rtol=1e-3)


def own_layer(function):
    @dataclass(frozen=True, kw_only=True)
    class Own(md.Layer):
        def forward(self, scope, x):
            return function(x, scope.parameter("w", (1,)))

    return [classifier(extra=[Own(name="own")])]


def own_gradient(rule):
    def function(x, w):
        return md.ops.with_gradient(x * w, [x, w], lambda g: [g * w, md.ops.sum(rule(g, x))])

    return own_layer(function)


def own_loop(slope):
    def step(last, x):
        y = last / 2 + x
        return (y := md.ops.with_gradient(md.ops.tanh(y), [y], lambda g, y=y: [g * slope(y)])), y

    return own_layer(lambda x, w: md.ops.scan(step, x[..., 0], x)[1] + w)


def own_lookup(index):
    @dataclass(frozen=True, kw_only=True)
    class Whole(md.Layer):
        def forward(self, scope, x):
            return md.ops.to_int(x)

    @dataclass(frozen=True, kw_only=True)
    class Own(md.Layer):
        def forward(self, scope, x):
            return scope.parameter("table", (9,), 0.1)[index(x)]

    layers = [*regression().layers[:2], Whole(name="whole", bottoms="data"), Own(name="own")]
    return [md.Net([*layers, *regression().layers[3:]], "reference")]


def own_loss(function):
    @dataclass(frozen=True, kw_only=True)
    class Own(md.Loss):
        def forward(self, scope, prediction, target):
            return function(prediction - target)

    return [md.Net([*regression().layers[:-1], Own(name="own", bottoms=["ip2", "label"])], backend="reference")]


def own_method(factor):
    @dataclass(frozen=True)
    class Own(md.Method):
        def step(self, scope, w, g):
            return w - scope.lr * factor * g

    return [classifier(), Own(0.01)]


def own_transform(function):
    return [classifier(transform=lambda batch, rng: {**batch, "data": function(batch["data"])})]


@pytest.mark.parametrize(
    ("make", "first", "same", "other"),
    [
        (own_layer, lambda x, w: x * 0.3 + w, lambda x, w: w + x * 3 / 10, lambda x, w: x * 0.3 - w),
        (own_gradient, lambda g, x: g * x, lambda g, x: x * g * 2 / 2, lambda g, x: g * abs(x)),
        (own_loop, lambda y: 1 / (1 + y * y), lambda y: (y**2 + 1) ** -1, lambda y: 1 / (1 + abs(y))),
        (own_lookup, lambda x: x + x, lambda x: 2 * x, lambda x: 3 * x),
        (own_loss, lambda error: error**2, lambda error: abs(error) * abs(error), abs),
        (own_transform, lambda x: x * 0.1, lambda x: x / 10, lambda x: x[..., ::-1] / 10),
        (own_method, 1, 1 + 1e-9, 1.01),
    ],
)
def test_a_users_code_is_compared_by_what_it_computes(tmp_path, make, first, same, other):
    solver(*make(first), snapshots=tmp_path).solve(max_iter=2)
    solver(*make(same), snapshots=tmp_path).solve(max_iter=4)
    assert saved_iterations(tmp_path) == [2, 4]
    with pytest.raises(md.SnapshotError, match=r"(layer 'own'|transform|method).* computes something else"):
        solver(*make(other), snapshots=tmp_path).solve(max_iter=6)
    assert len(solver(*make(other), snapshots=tmp_path, resume_from=tmp_path).solve(max_iter=6).loss) == 6


def test_resume_from_keeps_the_state_and_can_be_run_again(folder, tmp_path):
    staged = md.SGD(md.schedules.Staged({0: momentum().lr, 10: 0.002}), momentum=0.9, weight_decay=1e-3)
    expected = solver(classifier(), staged).solve(max_iter=30).loss
    slower = md.SGD(0.002, momentum=0.9, weight_decay=1e-3)
    newest = folder / "iter_000010.h5"
    for source, target in [(folder, tmp_path / "a"), (newest, tmp_path / "b"), (newest, folder)]:
        for start, total in [(10, 14), (14, 22), (22, 30)]:
            training = solver(classifier(), slower, resume_from=source, snapshots=target, keep=1)
            assert training.iteration == start
            history = training.solve(max_iter=total)
        assert np.array_equal(history.loss, expected)
    assert solver(classifier(), md.Adam(), resume_from=folder, snapshots=folder).solve(max_iter=31)
    with pytest.raises(md.SnapshotError, match="method"):
        solver(classifier(), md.SGD(0.1), resume_from=newest, snapshots=tmp_path / "b").solve(max_iter=40)


def test_a_continuation_wins_when_its_source_has_moved_on(folder, tmp_path):
    solver(classifier(), md.Adam(), resume_from=folder, snapshots=tmp_path / "b").solve(max_iter=12)
    solver(classifier(), snapshots=folder, keep=1).solve(max_iter=20)
    assert solver(classifier(), md.Adam(), resume_from=folder, snapshots=tmp_path / "b").iteration == 12


def test_a_new_method_starts_its_own_state_and_count(tmp_path):
    first = solver(regression(), md.RMSProp(), snapshots=tmp_path)
    first.solve(max_iter=9)  # three whole epochs, so the batches start again
    continued = solver(regression(), md.Adam(0.01), resume_from=tmp_path).solve(max_iter=15)
    assert np.array_equal(continued.loss[9:], solver(first.net, md.Adam(0.01)).solve(max_iter=6).loss)


def test_resume_from_takes_new_data_but_not_a_new_net(folder):
    assert solver(classifier(data=signals(50, seed=3), batch_size=4), resume_from=folder).solve(max_iter=12)
    with pytest.raises(md.SnapshotError, match="neuron"):
        solver(classifier(neuron="tanh"), resume_from=folder).solve(max_iter=12)


def test_going_back_needs_another_folder(folder, tmp_path, unbroken):
    older = folder / "iter_000005.h5"
    with pytest.raises(md.SnapshotError, match="another snapshots folder"):
        solver(classifier(), resume_from=older, snapshots=folder).solve(max_iter=20)
    assert np.array_equal(solver(classifier(), resume_from=older, snapshots=tmp_path / "b").solve(20).loss, unbroken)


def test_resume_from_must_be_a_snapshot(folder, tmp_path):
    classifier().save(tmp_path / "model.h5")
    for source, message in [("rnu", "no file"), (".", "holds no snapshot"), ("model.h5", "load_weights")]:
        for snapshots in (None, folder):
            with pytest.raises(md.SnapshotError, match=message):
                solver(classifier(), resume_from=tmp_path / source, snapshots=snapshots).solve(max_iter=20)


@pytest.mark.parametrize("damage", ["truncated", "flipped"])
def test_a_damaged_snapshot_is_passed_over_and_kept(folder, unbroken, damage, capsys):
    newest = folder / "iter_000010.h5"
    content = bytearray(newest.read_bytes())
    if damage == "flipped":
        with h5py.File(newest) as file:
            content[file["parameters/ip1/weight"].id.get_offset()] ^= 1
    else:
        del content[-100:]
    newest.write_bytes(content)
    with pytest.raises(md.SnapshotError, match="is damaged"):
        md.load(newest, backend="reference")
    with pytest.warns(UserWarning, match="iter_000005.h5 is used instead"):
        md.load(folder, backend="reference")
    history = solver(classifier(), snapshots=folder, snapshot_every=5, keep=1).solve(max_iter=20)
    assert "iter_000010.h5 is damaged" in capsys.readouterr().err
    assert np.array_equal(history.loss, unbroken)
    assert (folder / "iter_000010.h5.damaged").read_bytes() == content


def test_only_damaged_snapshots_are_no_fresh_start(folder):
    for path in folder.glob("*.h5"):
        path.write_bytes(b"")
    with pytest.raises(md.SnapshotError, match=r"No snapshot in .* is whole"):
        solver(classifier(), snapshots=folder).solve(max_iter=20)


def test_a_solver_notices_what_another_did_to_its_folder(folder, unbroken):
    first = solver(classifier(), snapshots=folder)
    first.solve(max_iter=12)
    solver(classifier(), snapshots=folder).solve(max_iter=16)
    with pytest.raises(md.ConfigError, match="at iteration 16"):
        first.solve(max_iter=14)
    assert np.array_equal(first.solve(max_iter=20).loss, unbroken)


def test_skipped_rows_are_reported_and_resume_exactly(tmp_path, capsys):
    data = signals()
    data[0][[3, 30], 0, 0] = np.inf
    with h5py.File(tmp_path / "bad.h5", "w") as file:
        file["data"], file["label"] = data
    layers = [md.HDF5Data(name="train", source=tmp_path / "bad.h5", batch_size=8, on_bad_row="skip")]
    layers += classifier().layers[2:]
    expected = solver(md.Net(layers, backend="reference")).solve(epochs=3).loss
    assert "skipped 6 bad rows" in capsys.readouterr().err
    for total in (7, 15):
        history = solver(md.Net(layers, backend="reference"), snapshots=tmp_path / "run").solve(max_iter=total)
    assert np.array_equal(history.loss, expected)


def test_weights_set_after_asking_for_the_iteration_are_the_starting_weights(tmp_path):
    first = solver(classifier(), snapshots=tmp_path)
    assert first.iteration == 0
    first.net.parameters["ip1/bias"] = [1, -1]
    first.solve(max_iter=2)
    with pytest.raises(md.SnapshotError, match="starting weights"):
        solver(classifier(), snapshots=tmp_path).solve(max_iter=3)
    again = classifier()
    again.parameters["ip1/bias"] = [1, -1]
    assert solver(again, snapshots=tmp_path).iteration == 2


def test_a_continuation_on_other_data_balances_its_own_classes_and_resumes_plainly(tmp_path):
    def build(labels, shift):
        layers = [
            md.MemoryData(name="train", data=[signals()[0] + shift, labels], batch_size=8),
            md.Standardize(name="standard"),
            md.InnerProduct(name="ip", output_dim=2),
            md.SoftmaxLoss(name="loss", bottoms=["ip", "label"], class_weights="balanced"),
        ]
        return md.Net(layers, "reference")

    old, rare = build(np.arange(40) % 2, 0), np.arange(40) < 4
    solver(old, snapshots=tmp_path / "old").solve(max_iter=2)
    solver(build(rare, 1), snapshots=tmp_path / "new", resume_from=tmp_path / "old").solve(max_iter=4)
    plain = solver(build(rare, 1), snapshots=tmp_path / "new")
    assert plain.iteration == 4
    np.testing.assert_allclose(plain.net.parameters["loss/share"], [0.9, 0.1])
    np.testing.assert_array_equal(plain.net.parameters["standard/mean"], old.parameters["standard/mean"])


def test_a_setting_cannot_be_assigned_since_training_would_ignore_it():
    with pytest.raises(md.ConfigError, match=r"method cannot be changed.*resume_from"):
        solver(classifier()).method = md.SGD(0.001)


def test_going_on_without_keep_best_says_that_the_old_best_stays(tmp_path, capsys):
    solver(classifier(), snapshots=tmp_path, validate_every=2, callbacks=[md.KeepBest("loss")]).solve(max_iter=2)
    assert "best.h5 stays" not in capsys.readouterr().err
    solver(classifier(), snapshots=tmp_path).solve(max_iter=4)
    assert "best.h5 stays" in capsys.readouterr().err


def test_a_refused_resume_leaves_the_columns_in_their_order(tmp_path):
    pandas = pytest.importorskip("pandas")
    x, y = table()
    frame = pandas.DataFrame(x, columns=list("abcde"))

    def build(frame):
        data, loss = md.MemoryData(data=[frame, y], batch_size=8), md.SquareLoss(bottoms=["ip", "label"])
        return md.Net([data, md.InnerProduct(name="ip", output_dim=2), loss], "reference")

    solver(build(frame), snapshots=tmp_path).solve(max_iter=2)
    refused, untouched = build(frame[list("edcba")]), build(frame[list("edcba")])
    with pytest.raises(md.SnapshotError, match="different experiment"):
        solver(refused, momentum(0.01), snapshots=tmp_path).solve(max_iter=4)
    np.testing.assert_array_equal(refused.predict(frame), untouched.predict(frame))
    for net in (refused, untouched):
        solver(net).solve(max_iter=2)
    assert_same_bits(refused, untouched)
