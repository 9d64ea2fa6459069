"""Each primitive in ONNX Runtime, against the reference."""

import numpy as np
import pytest

from minidl.backends import Reference
from minidl.graph import ROWS, Blob, Step, gradients, ops, primitives as p
from minidl.graph.shapes import with_rows
from minidl.interop.export.onnx_model import onnx_bytes
from tests.backends.graphs import RESULTS, feed, random_expression, variable
from tests.backends.integers import check_integers
from tests.export.runtime import opened, operators


def check(outputs):
    """Returns the model."""
    pytest.importorskip("onnx")
    step, random = Step(outputs), np.random.default_rng(0)
    values = {name: np.float32(random.normal(size=shape) / 3) for name, shape in step.variables().items()}
    model, session = opened(onnx_bytes(step, step.feeds(), None, {}, values))
    reference = Reference().compile(step, 5)
    for name, value in values.items():
        reference.write(name, value)
    for rows in (1, 5):
        feeds = {
            name: random.standard_normal(with_rows(shape, rows), np.float32) for name, shape in step.feeds().items()
        }
        expected = reference.run({name: x[None] for name, x in feeds.items()}, 1, rows)
        found = session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})
        for (name, (wanted,)), got in zip(expected.items(), found, strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, outputs[name].dtype), name
            scale = 0 if got.dtype == np.int32 else max(1, np.abs(wanted).max())
            np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4 * scale, err_msg=name)
    return model


@pytest.mark.parametrize("name", [name for name in RESULTS if name != "random"])
def test_each_primitive(name):
    check({"y": RESULTS[name]()})


@pytest.mark.parametrize("seed", range(20))
def test_random_expressions(seed):
    def without_noise(blob):
        return ops.full(blob.shape, 0.5) if isinstance(blob.primitive, p.Uniform) else blob

    check(Step({"y": random_expression(seed).outputs["y"]}).rewritten(without_noise).outputs)


@pytest.mark.parametrize(
    ("subscripts", "a", "b"),
    [
        ("rik,rjk->rij", (ROWS, 3, 4), (ROWS, 5, 4)),
        ("kj,rijk->ri", (4, 5), (ROWS, 3, 5, 4)),
        ("rik,rk->rik", (ROWS, 3, 4), (ROWS, 4)),
        ("rik,jk->rji", (ROWS, 3, 1), (5, 4)),
        ("ri,rj->ji", (ROWS, 3), (ROWS, 5)),
        ("ri,ri->", (ROWS, 3), (ROWS, 3)),
    ],
)
def test_products_and_their_gradients(subscripts, a, b):
    x, w = Blob(p.Feed(a, "x")), Blob((p.Feed if ROWS in b else p.Variable)(b, "w")) * 2
    y = ops.einsum(subscripts, x, w)
    check({"y": y, **dict(zip("ab", gradients(ops.sum(y * y), [x, w]), strict=True))})


def test_slices_with_any_step_and_padding():
    x = feed("x", 7)
    views = [(size, start, step) for size in (1, 3, 9) for start in (-4, 0, 2, 6, 9) for step in (-3, -1, 1, 2)]
    check({str(each): Blob(p.Slice((ROWS, each[0]), (0, each[1]), (1, each[2])), x) for each in views})


def test_integers_are_exact_from_input_to_output():
    def run(step, feeds):
        _, session = opened(onnx_bytes(step, feeds, None, {}, {}))
        found = session.run(None, {name: x[0] for name, x in feeds.items()})
        return {name: x[None] for name, x in zip(step.outputs, found, strict=True)}

    pytest.importorskip("onnx")
    check_integers(run)


def test_a_lookup_and_a_loop_stay_small():
    table, weight = variable("table", 50, 4), variable("w", 4, 4)

    def exported(length):
        words = table[ops.to_int(feed("tokens", length) * 30)]
        last, _ = ops.scan(lambda s, x: (ops.tanh(s @ weight + x), None), feed("start", 4), words, axis=1)
        return operators(check({"y": last}))

    assert exported(3) == (found := exported(300))
    assert {"Gather", "Scan"} <= set(found) and "Expand" not in found
