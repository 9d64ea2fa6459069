import numpy as np
import pytest

from minidl.backends import Reference
from minidl.graph import ROWS, Blob, Step, gradients, ops, primitives as p
from tests.backends.graphs import RESULTS, feed, variable


@pytest.mark.parametrize("name", RESULTS)
def test_gradients_match_finite_differences(name):
    y, random = RESULTS[name](), np.random.default_rng(0)
    loss = ops.sum(y * Blob(p.Feed(y.shape, "direction")))
    sources = [blob for blob in Step({"loss": loss}).blobs() if isinstance(blob.primitive, p.Feed | p.Variable)]
    found = {x.primitive.name: g for x, g in zip(sources, gradients(loss, sources), strict=True) if g is not None}
    program = Reference().compile(Step({"loss": loss} | found), 2)
    values = {x.primitive.name: random.normal(size=[2 if n == ROWS else n for n in x.shape]) / 3 for x in sources}

    def run(values):
        for x in sources:
            if isinstance(x.primitive, p.Variable):
                program.write(x.primitive.name, values[x.primitive.name])
        return program.run({name: value[None] for name, value in values.items()}, 1, 2)

    exact = run(values)
    for source in found:
        change = 1e-7 * random.normal(size=values[source].shape)
        ahead, behind = (run(values | {source: values[source] + sign * change})["loss"][0] for sign in (1, -1))
        assert (exact[source][0] * change).sum() == pytest.approx((ahead - behind) / 2, rel=1e-4, abs=1e-12), source


def test_a_stopped_or_unrelated_blob_has_no_gradient():
    stopped, unrelated = variable("stopped", 3), variable("unrelated", 3)
    assert gradients(ops.sum(feed("x", 3) * ops.stop_gradient(stopped)), [stopped, unrelated]) == [None, None]


def test_a_fractional_power_has_a_slope_at_zero():
    x = feed("x", 2)
    program = Reference().compile(Step({"slope": gradients(ops.sum(abs(x) ** 1.5), [x])[0]}), 1)
    np.testing.assert_allclose(program.run({"x": np.array([[[0.0, 4.0]]])}, 1, 1)["slope"], [[[0, 3]]])
