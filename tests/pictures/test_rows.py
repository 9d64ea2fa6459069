"""`plot_batch` and `plot_explanation`."""

import io

import numpy as np
import pytest

import minidl as md
from tests.net.small import head, net, noise, rows

pytest.importorskip("matplotlib")


def segmenter(x, masks, *augmentation, label="label", rank=2, **options):
    scores = md.Convolution(name="scores", n_filter=2, kernel=(1,) * rank)
    losses = [kind(name=kind.__name__, bottoms=["scores", label]) for kind in (md.SoftmaxLoss, md.DiceLoss)]
    return net(rows(x, masks, **options), *augmentation, scores, *losses)


@pytest.mark.parametrize("space", [(9, 12), (6, 9, 12), None])
def test_a_mask_is_drawn_over_what_it_marks(space):
    masks = [noise(*space or (8 + k, 9), seed=k) > 0 for k in range(4)]
    flip = md.RandomFlip(bottoms=["data", "label"], tops=["x", "y"])
    figure = segmenter([m[None] * 1.0 for m in masks], masks, flip, label="y", rank=masks[0].ndim).plot_batch(2)
    assert len(figure.axes) == 4 * (3 if masks[0].ndim == 3 else 1)
    for axes in figure.axes:
        image, mask = (each.get_array() for each in axes.images)
        assert image.any() and np.array_equal(image > 0.5, mask[..., 3] > 0)
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["class 1"]


def test_the_batch_is_the_one_that_training_sees():
    x = noise(12, 1, 10, 10)
    layers = md.RandomAffine(rotate=30), md.Convolution(name="y", n_filter=1, kernel=(10, 10), weight_init=0.0)
    built = net(rows(x, np.ones(12), batch_size=1), *layers, md.SquareLoss(bottoms=["y", "label"]))
    drawn = built.plot_batch(2).axes[0].images[0].get_array()
    solver = md.Solver(built, md.SGD(lr=1e-6, momentum=0), progress=False)
    solver.solve(max_iter=2)
    before = built.parameters["y/weight"]
    solver.solve(max_iter=3)  # whose step of the weights is a multiple of its one row
    assert np.corrcoef((built.parameters["y/weight"] - before).ravel(), drawn.ravel())[0, 1] > 0.999


def test_signals_are_titled_by_their_class():
    labels = np.array(["$a$", "b\x1b"])[np.arange(4) % 2]
    built = net(
        rows(noise(4, 2, 30), labels, shuffle=False),
        md.LSTM(output_dim=2, output="last"),
        *head(2),
        classes=["$a$", "b\x1b"],
    )
    figure = built.plot_batch(rows=2)
    assert [(axes.get_title("left"), len(axes.lines)) for axes in figure.axes] == [
        ("class $a$", 2),
        ("class b\\x1b", 2),
    ]
    figure.savefig(io.BytesIO(), dpi=20)
    with pytest.raises(md.ConfigError, match="no training data"):
        net(md.Input(shape=(3,)), md.Flatten()).plot_batch()


@pytest.mark.parametrize("space", [(20,), (9, 12), (6, 9, 12)])
def test_an_explanation_is_red_where_it_is_positive(space):
    x = noise(5, *space, 2)
    built = segmenter(x, noise(5, *space) > 0, md.Channels(axis=-1), rank=len(space))
    owed = built.explain(x, "integrated", 1, steps=1)[0]
    figure = built.plot_explanation(x, "integrated", [1] * 5, rows=2, steps=1)
    owed = owed.T if len(space) == 1 else owed.sum(-1)
    owed = owed[abs(owed).sum((1, 2)).argmax()] if len(space) == 3 else owed
    colours = figure.axes[0].images[-1].get_array()
    assert np.array_equal(colours[..., 0] > colours[..., 2], owed > 0) and len(figure.axes) == (
        6 if len(space) == 3 else 2
    )


def test_a_table_has_a_bar_for_each_column():
    frame = pytest.importorskip("pandas").DataFrame(np.ones((4, 3)), columns=["age", "dose", "weight"])
    built = net(rows(frame, np.arange(4) % 2), *head(2))
    built.parameters["ip/weight"] = [[0, 0, 0], [1, -3, 2]]
    (axes,) = built.plot_explanation(frame[["weight", "age", "dose"]], target=1, rows=1).axes
    bars = [(text.get_text(), bar.get_width()) for text, bar in zip(axes.get_yticklabels(), axes.patches, strict=True)]
    assert bars == [("age = 1", 1), ("weight = 1", 2), ("dose = 1", -3)]
