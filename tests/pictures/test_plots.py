import sys

import numpy as np
import pytest

import minidl as md
from tests.net.small import score

pytest.importorskip("matplotlib")


def test_the_history_keeps_a_single_spike_among_many_iterations():
    history, loss = md.History(), np.ones(100_000)
    loss[54_321] = 50
    history.add_validation({"loss": 2, "$\\a{$": 0.5}, on_interval=True)
    history.add_losses(loss)
    history.add_validation({"loss": 1, "$\\a{$": 0.75}, on_interval=True)
    figure = history.plot()
    band, _, validation = figure.axes[0].lines
    assert band.get_ydata().max() == 50
    assert len(band.get_ydata()) < 5000
    assert validation.get_xydata().tolist() == [[0, 2], [100_000, 1]]
    assert figure.axes[1].lines[0].get_ydata().tolist() == [0.5, 0.75]
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_the_confusion_matrix_has_true_classes_down_and_shares_as_colour():
    classes, scores = ["normal", "$\\x{$"], np.eye(2).repeat([90, 12], 0)
    accuracy = md.Accuracy(name="accuracy", bottoms=["scores", "label"])
    figure = score(accuracy, scores, np.repeat(classes, [100, 2]), classes=classes).plot()
    axes = figure.axes[0]
    assert axes.images[0].get_array().tolist() == [[90, 10], [0, 100]]
    assert {text.get_position(): text.get_text() for text in axes.texts} == {(0, 0): "90", (1, 0): "10", (1, 1): "2"}
    assert [each.get_text() for each in axes.get_yticklabels()] == classes
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_several_labels_in_a_row_get_a_matrix_each():
    accuracy = md.BinaryAccuracy(name="accuracy", bottoms=["scores", "label"])
    figure = score(accuracy, np.array([[1, -1]] * 3), np.ones((3, 2))).plot()
    assert [axes.get_title("left") for axes in figure.axes[::2]] == ["label 0: 3 of 3 right", "label 1: 0 of 3 right"]


@pytest.mark.parametrize(
    ("shape", "kernel", "drawn"),
    [
        ((2, 9), (4,), lambda w: w),
        ((9, 9), (3, 4), lambda w: w[0]),
        ((2, 9, 9), (3, 4), lambda w: np.hstack([w[0], np.full((3, 1), np.nan), w[1]])),
        ((1, 9, 9, 9), (2, 3, 4), lambda w: np.hstack([w[0, 0], np.full((3, 1), np.nan), w[0, 1]])),
        ((3, 9, 9), (3, 4), lambda w: (w.transpose(1, 2, 0) + 1) / 2),
        ((9, 7), None, lambda w: w.reshape(9, 7)),
    ],
)
def test_each_filter_gets_a_panel_with_its_own_values(shape, kernel, drawn):
    first = md.Convolution(name="a", n_filter=2, kernel=kernel) if kernel else md.InnerProduct(name="a", output_dim=2)
    net = md.Net([md.Input(shape=shape), first, md.InnerProduct(name="b", output_dim=1)], "reference")
    weight = net.parameters["a/weight"] / np.abs(net.parameters["a/weight"]).max()
    net.parameters["a/weight"] = weight
    _, axes = net.plot_filters().axes
    found = axes.images[0].get_array().filled(np.nan) if axes.images else [each.get_ydata() for each in axes.lines[1:]]
    np.testing.assert_allclose(found, drawn(weight[1]))


def test_mistakes_are_named(monkeypatch):
    net = md.Net([md.Input(shape=(3,)), md.InnerProduct(name="dense", output_dim=1)], "reference")
    with pytest.raises(md.ConfigError, match="Did you mean 'dense'"):
        net.plot_filters("dens")
    with pytest.raises(md.ConfigError, match="empty"):
        md.History().plot()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(md.ConfigError, match=r"minidl\[plots\]"):
        net.plot_filters()
