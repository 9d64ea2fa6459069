"""What `minidl fit` and the estimators choose."""

import numpy as np
import pytest

import minidl as md
from minidl.choices import MODELS, Task, as_code, choose

ROWS = 6


def built(shape, target="classes", model=None, rank=None, masks=False, varies=False):
    """The choices, and a net of them on random rows."""
    rng = np.random.default_rng(0)
    task = Task(rows=ROWS, shape=shape, target=target, outputs=3, rank=rank, masks=masks, varies=varies, missing=True)
    x = [rng.normal(size=(*shape[:-1], shape[-1] + row * varies)) for row in range(ROWS)]
    spaces = [each.shape[-len(task.space) :] if masks else () for each in x]
    y = [rng.integers(0, 3, each) if target == "classes" else rng.integers(0, 2, (3, *each)) for each in spaces]
    chosen = choose(task, model)
    return chosen, md.Net([md.MemoryData(data=[x, y], **chosen.data), *chosen.layers], "reference"), x


@pytest.mark.parametrize(
    ("model", "shape", "more"),
    [
        ("MLP", (5,), {"target": "values"}),
        ("MLP", (2, 4), {"target": "labels"}),
        ("MiniRocket", (12,), {"rank": 1}),
        ("MiniRocket", (2, 5), {"varies": True}),
        ("ResNet", (3, 10, 10), {"varies": True}),
        ("ResNet", (2, 3, 9), {"rank": 3}),
        ("UNet", (1, 40), {"masks": True, "target": "labels"}),
        ("UNet", (1, 9, 9), {"masks": True, "varies": True}),
        ("UNet", (2, 9, 9), {"masks": True, "target": "values"}),
    ],
)
def test_the_shape_of_a_row_gives_a_net_that_trains_and_prints(model, shape, more):
    chosen, net, x = built(shape, **more)
    assert chosen.model == model
    assert eval(as_code([*chosen.layers, chosen.method])) == [*chosen.layers, chosen.method]
    md.Solver(net, chosen.method, progress=False).solve(1)
    assert net.predict(x[:1])[0].shape == (3, *x[0].shape[1:] * more.get("masks", False))


@pytest.mark.parametrize("model", sorted({*MODELS} - {"UNet"}))
def test_a_model_can_be_named(model):
    assert model in [type(each).__name__ for each in built((2, 64), model=model.lower())[0].layers]


@pytest.mark.parametrize(
    ("shape", "more", "words"),
    [
        ((5,), {"model": "resnt"}, "Did you mean 'ResNet'"),
        ((5,), {"model": "fcn"}, "FCN needs signals.*MLP suits"),
        ((1, 9, 9), {"model": "unet"}, "a label for each position"),
        ((32, 32, 3), {}, "3 channels come last"),
    ],
)
def test_what_does_not_fit_is_refused(shape, more, words):
    with pytest.raises(md.ConfigError, match=words):
        built(shape, **more)


def test_a_method_whose_rate_ends_sets_the_length():
    x, y = np.ones((70, 2)), np.arange(70) % 2
    method = md.SGD(md.schedules.Cosine(0.1, iterations=25))
    chosen = choose(Task(rows=70, shape=(2,), target="classes", outputs=2), layers=[], method=method)
    net = md.Net([md.MemoryData(data=[x, y], **chosen.data), *chosen.layers], "reference")
    assert len(md.Solver(net, method, progress=False).solve(epochs=chosen.epochs).loss) == 25
