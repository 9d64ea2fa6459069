"""Labels that reach a loss through layers that keep their values. NumPy does the same to the stored labels."""

import numpy as np
import pytest

import minidl as md
from tests.net.small import net, noise, rows

LABELS = np.random.default_rng(0).choice([0, 1, 2, 4], (6, 1, 8))


def by_pairs(y):
    return y.reshape(6, 1, 4, 2)


ROUTES = {
    "max pooling": ([md.Pooling(name="target", kernel=(2,))], lambda y: by_pairs(y).max(-1)),
    "subsampling": ([md.Pooling(name="target", kernel=(1,), stride=2, mode="mean")], lambda y: y[..., ::2]),
    "global pooling": ([md.GlobalPooling(name="target", mode="max", keepdims=True)], lambda y: y.max(-1)[..., None]),
    "reduction": ([md.Reduction(name="target", operation="max")], lambda y: y.max((1, 2))),
    "upsampling": ([md.Upsample(name="target")], lambda y: y.repeat(2, -1)),
    "padding": ([md.Pad(name="target", pad=1, value=4)], lambda y: np.pad(y, [(0,), (0,), (1,)], constant_values=4)),
    "slice": ([md.Slice(name="cut", axis=2, tops=["rest", "target"])], lambda y: y[..., 4:]),
    "several": (
        [
            md.Pooling(name="pool", kernel=(2,)),
            md.Slice(name="cut", axis=2, tops=["a", "b"]),
            md.Concat(name="both", axis=2, bottoms=["b", "a"]),
            md.Flatten(name="target"),
        ],
        lambda y: np.roll(by_pairs(y).max(-1), 2, -1),
    ),
}


def built(route, labels, ignored=None, **options):
    layers, twin = ROUTES[route]
    scores = noise(6, 4, *twin(LABELS).shape[2:])
    loss = md.SoftmaxLoss(name="loss", bottoms=["data", "target"], ignore_label=ignored)
    start = md.Identity(name="start", bottoms="label")
    return net(rows(scores, labels), start, *layers, loss, **options), scores


@pytest.mark.parametrize(("classes", "ignored"), [([0, 1, 2, 4], None), ([4, 0, 2, 1], None), ([2, 1, 0, 4], 255)])
@pytest.mark.parametrize(("route", "backend"), [*((route, "reference") for route in ROUTES), ("several", "cpu")])
def test_classes_apply_as_if_after_the_layers(route, classes, ignored, backend):
    labels = np.where(np.arange(48).reshape(6, 1, 8) % 19, LABELS, ignored or 0)
    model, scores = built(route, labels, ignored, classes=classes, backend=backend)
    logs = np.moveaxis(scores - np.logaddexp.reduce(scores, 1, keepdims=True), 1, -1).reshape(-1, 4)
    expected = [-each[classes.index(y)] for each, y in zip(logs, ROUTES[route][1](labels).flat, strict=True) if y < 9]
    assert model.evaluate((scores, labels))["loss"] == pytest.approx(np.mean(expected), rel=1e-5)
    assert set(model.classify(scores).flat) <= {0, 1, 2, 4}


@pytest.mark.parametrize("route", [route for route in ROUTES if route not in ("slice", "padding")])
def test_a_label_that_is_no_class_gets_the_usual_error(route):
    with pytest.raises(md.DataError, match=r"has the label 4.*classes=\[0, 1, 2, 4\]"):
        built(route, LABELS)


def test_padding_with_no_class_is_refused():
    with pytest.raises(md.ConfigError, match=r"Pad 'target'.*pads labels with 4"):
        built("padding", LABELS % 4)


@pytest.mark.parametrize("other", [[], [md.SquareLoss(name="other", bottoms=["size", "b"])]])
def test_a_column_beside_the_labels_may_hold_anything(other):
    table = np.column_stack([np.arange(6) % 3, noise(6)])
    layers = [
        md.InnerProduct(name="size", output_dim=1, weight_lr=0, bias_lr=0),
        md.Slice(name="cut", bottoms="label", tops=["a", "b"]),
        md.SoftmaxLoss(name="loss", bottoms=["data", "a"]),
    ]
    scores = np.zeros((6, 3))
    assert net(rows(scores, table), *layers, *other).evaluate((scores, table))["loss"] == pytest.approx(np.log(3))


def test_a_computed_label_that_is_no_class_is_named_in_training():
    layers = [
        md.Pooling(name="target", bottoms="label", kernel=(2,), mode="mean"),
        md.Scale(name="scores", bottoms="data"),
        md.SoftmaxLoss(name="loss", bottoms=["scores", "target"]),
    ]
    solver = md.Solver(net(rows(noise(6, 4, 4), np.full((6, 8), 4)), *layers), md.SGD(0.1), progress=False)
    with pytest.raises(md.MinidlError, match=r"'target' holds the label 4") as error:
        solver.solve(max_iter=1)
    assert "Lower the learning rate" not in str(error.value)
