"""Named columns are matched by name, wherever they come from."""

import pickle

import numpy as np
import pytest

import minidl as md
from tests.data.nets import classifier, rows, saved, source, trained, values, weights

pd = pytest.importorskip("pandas")

X, Y = rows()
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
TURNED = FRAME[["c", "a", "b"]]


@pytest.mark.parametrize("origin", ["frame", "file"])
def test_a_net_and_its_file_remember_the_names(tmp_path, origin):
    net = trained(classifier(source((FRAME, Y) if origin == "frame" else saved(tmp_path / "a.h5", X, Y, "abc"))))
    expected, loss = net.predict(X), net.evaluate((X, Y))["loss"]
    net.save(tmp_path / "model.h5")
    path = saved(tmp_path / "b.h5", TURNED.to_numpy(), Y, "cab")
    wider = TURNED.assign(note="text", label=Y).rename(columns={"b": " b"})
    for each in (net, md.load(tmp_path / "model.h5", "reference"), pickle.loads(pickle.dumps(net))):
        for x in (TURNED, wider, {"data": TURNED}, path, source(path), source((wider, Y))):
            assert np.array_equal(each.predict(x), expected)
        assert each.evaluate((TURNED, Y))["loss"] == each.evaluate(path)["loss"] == loss
    assert np.array_equal(net.gradients((TURNED, Y))["data"], net.gradients((X, Y))["data"])


def test_arrow_tables_have_names_too():
    table = pytest.importorskip("pyarrow").Table.from_pandas(TURNED.assign(note="text"))
    net = classifier(source((FRAME, Y)))
    assert np.array_equal(net.predict(table), net.predict(X))


def test_shards_and_test_data_follow_the_first_training_file(tmp_path):
    first, second = saved(tmp_path / "a.h5", X, Y, "abc"), saved(tmp_path / "b.h5", TURNED.to_numpy(), Y, "cab")
    assert np.array_equal(values(source([first, second])), np.concatenate([X, X]))
    assert weights(trained(classifier(source([first, second])))) == weights(trained(classifier(source([first] * 2))))
    for test in (second, (TURNED.assign(note="text"), Y)):
        net = classifier(source(test, phase="test"), source(first))
        assert net.evaluate()["loss"] == net.evaluate((X, Y))["loss"]


def test_names_for_each_value_of_a_row(tmp_path):
    x = np.arange(8.0).reshape(2, 2, 2)
    paths = [saved(tmp_path / "a.h5", x, [0, 1], "abcd"), saved(tmp_path / "b.h5", x[:, ::-1], [0, 1], "cdab")]
    assert np.array_equal(values(source(paths))[2:], x)


def test_named_targets_are_matched():
    targets = pd.DataFrame(X[:, :2], columns=["u", "v"])
    layers = [md.InnerProduct(name="ip", output_dim=2), md.SquareLoss(name="loss", bottoms=["ip", "label"])]
    net = md.Net([source((X, targets)), *layers], backend="reference")
    assert net.evaluate((X, targets[["v", "u"]]))["loss"] == net.evaluate((X, X[:, :2]))["loss"]


def test_a_missing_or_ambiguous_column_is_an_error(tmp_path):
    net = classifier(source((FRAME, Y)))
    other = saved(tmp_path / "b.h5", X, Y, ["a", "B", "c"])
    for use in (
        lambda: net.predict(FRAME.rename(columns={"b": "B"})),
        lambda: net.predict(other),
        lambda: classifier(source([saved(tmp_path / "a.h5", X, Y, "abc"), other])),
        lambda: classifier(source((FRAME, Y)), source(other, phase="test")),
    ):
        with pytest.raises(md.DataError, match=r"lacks the column 'b'.*Did you mean 'B'"):
            use()
    with pytest.raises(md.DataError, match="several columns are named 'a'"):
        net.predict(FRAME[["a", "b", "c", "a"]])


def test_a_column_of_words_is_named():
    with pytest.raises(md.DataError, match="holds the text 'x' in the column 'b'"):
        values(source((FRAME.assign(b="x"), Y)))


def test_columns_without_names_go_by_position():
    named, numbered = classifier(source((FRAME, Y))), classifier(source((pd.DataFrame(X), Y)))
    expected = named.predict(X)
    assert np.array_equal(named.predict(pd.DataFrame(X)), expected)
    assert np.array_equal(numbered.predict(FRAME), expected)
    assert np.array_equal(numbered.predict(pd.DataFrame(X)[[2, 0, 1]]), expected)


def test_loaded_weights_bring_their_order_of_columns(tmp_path):
    first = trained(classifier(source((FRAME, Y))))
    first.save(tmp_path / "model.h5")
    bare = md.Net([md.Input(shape=(3,)), md.InnerProduct(name="scores", output_dim=2)], backend="reference")
    for net in (classifier(source((TURNED, Y))), bare):
        net.load_weights(tmp_path / "model.h5")
        for each in (net, pickle.loads(pickle.dumps(net))):
            assert np.array_equal(each.predict(TURNED, "scores"), first.predict(X, "scores"))


def test_a_run_continued_on_another_order_of_columns_keeps_its_own(tmp_path):
    trained(classifier(source((FRAME, Y))), 5, snapshots=tmp_path / "run")
    continued = trained(classifier(source((TURNED, Y))), resume_from=tmp_path / "run")
    assert weights(continued) == weights(trained(classifier(source((FRAME, Y)))))


def test_a_transform_that_drops_columns_leaves_predict_its_own():
    x, y = rows()
    table, options = pd.DataFrame(x, columns=[*"abc"]), {"transform": lambda batch, rng: {"data": batch["data"][:, :2]}}
    with pytest.warns(UserWarning, match="transform of the test data"):
        net = classifier(source((table, y), **options), source((table[[*"cba"]].copy(), y), phase="test", **options))
    assert np.array_equal(net.predict(table[["a", "b"]]), net.predict(x[:, :2]))
    assert net.evaluate()["loss"] == pytest.approx(net.evaluate((x[:, :2], y))["loss"])


def test_one_column_goes_by_position_and_xarray_by_name():
    xarray, (x, y) = pytest.importorskip("xarray"), rows()
    table = pd.DataFrame(x, columns=[*"abc"])
    net = classifier(source((table, pd.DataFrame({"y": y}))))
    given = xarray.DataArray(table[[*"cab"]]), pd.DataFrame({"truth": y})
    assert net.evaluate(given)["loss"] == pytest.approx(net.evaluate((x, y))["loss"])
