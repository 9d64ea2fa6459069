"""Steps that stress the gpu backend's own choices, and the comparison with the reference."""

import numpy as np

from minidl.backends import Reference
from minidl.graph import ROWS, Blob, Step, contractions, gradients, ops, primitives as p
from tests.backends.gpu.stand_in import gpu_under_test
from tests.backends.graphs import feed, variable, window


def products(geometry, channels, filters, groups=1, name=""):
    """The outputs of a convolution and of both its gradients."""
    x, y = feed(f"x{name}", channels, *geometry.size), feed(f"y{name}", filters, *geometry.out)
    w = variable(f"w{name}", filters, channels // groups, *geometry.kernel)
    forward = ops.convolve(x, w, geometry, groups)
    back, weight = (contractions.transposed(forward.primitive, side, each.shape) for side, each in enumerate([x, w]))
    return {f"forward{name}": forward, f"back{name}": Blob(back, y, w), f"weight{name}": Blob(weight, x, y)}


def training():
    """A convolution, pooling, dropout and an inner product, under SGD with momentum."""
    filters, bias, weight = variable("filters", 6, 2, 3, 3), variable("bias", 6), variable("weight", 5, 6, 4, 4)
    y = ops.convolve(feed("x", 2, 8, 8), filters, window((8, 8), 3, pad=1))
    y = ops.max_pool(ops.relu(y + ops.per_channel(bias, y)), window((8, 8), 2, 2))
    y = ops.tanh(ops.inner_product(y * (Blob(p.Uniform(y.shape, 7)) >= 0.25), weight) / 40)
    loss, updates = ops.mean((y - feed("target", 5)) ** 2), {}
    for blob, gradient in zip([filters, bias, weight], gradients(loss, [filters, bias, weight]), strict=True):
        name, rate = blob.primitive.name, Blob(p.Feed((), "rate"))
        updates[f"{name}/speed"] = 0.5 * variable(f"{name}/speed", *blob.shape) - 0.05 * rate * gradient
        updates[name] = blob + updates[f"{name}/speed"]
    return Step({"loss": loss, "y": y}, updates)


def random_feeds(step, steps, rows):
    rng = np.random.default_rng(0)
    return {
        name: rng.standard_normal((steps, *(rows if size == ROWS else size for size in shape)), np.float32)
        for name, shape in step.feeds().items()
    }


def started(backend, step, rows, exchange=None):
    program, rng = backend.compile(step, rows, exchange), np.random.default_rng(1)
    for name, shape in step.variables().items():
        program.write(name, rng.standard_normal(shape, np.float32))
    return program


def results(program, step, feeds, *arguments):
    return program.run(feeds, *arguments) | {f"variable {name}": program.read(name) for name in step.variables()}


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        scale = np.abs(value[np.isfinite(value)]).max(initial=1e-3)
        np.testing.assert_allclose(found[name], value, rtol=0, atol=2e-5 * scale, err_msg=name, strict=False)
        assert found[name].shape == value.shape


def assert_matches(step, rows, steps=1, backend=None, fewer=()):
    """Compile for `rows`, then run with as many and with each of `fewer`."""
    programs = [started(each, step, rows) for each in (backend or gpu_under_test(), Reference())]
    for count in (rows, *fewer):
        feeds = random_feeds(step, steps, count)
        assert_close(*(results(program, step, feeds, steps, count, 11, 5) for program in programs))
    return programs[0]
