"""One file with free axes, against the reference at each fixed size."""

import itertools

import numpy as np
import pytest

from minidl.backends import Reference
from minidl.graph import ROWS, Blob, Step, Window, gradients, ops, primitives as p
from minidl.graph.padding import conditions
from minidl.interop.export.onnx_model import free_size, onnx_bytes
from tests.backends.graphs import feed
from tests.export.runtime import opened, operators
from tests.graph import test_sizes as nets


def step_of(net, shape):
    names = map("w{}".format, itertools.count())
    return Step({"y": net(feed("x", 3, *shape), lambda *shape: Blob(p.Variable(shape, next(names))))})


def exported(net, rank):
    pytest.importorskip("onnx")
    step, random = step_of(net, [free_size(f"size{axis}", 8) for axis in range(rank)]), np.random.default_rng(0)
    values = {name: np.float32(random.normal(size=shape) / 3) for name, shape in step.variables().items()}
    return *opened(onnx_bytes(step, ["x"], None, {}, values, conditions(step.outputs.values()))), values


def check(net, *shapes):
    model, session, values = exported(net, len(shapes[0]))
    for rows, shape in zip(itertools.cycle([2, 1]), shapes):
        x = np.random.default_rng(0).standard_normal((rows, 3, *shape), np.float32)
        program = Reference().compile(step_of(net, shape), rows)
        for name, value in values.items():
            program.write(name, value)
        expected = program.run({"x": x[None]}, 1, rows)["y"][0]
        (found,) = session.run(None, {"x": x})
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, rtol=0, atol=2e-4 * max(1, abs(expected).max()), err_msg=str(shape))
    return model


def lookups(x, weight):
    index = ops.floor(x[:, :1, ..., 1:] * 4 + 2)
    return ops.scatter_add(ops.gather(x, index, -1), index + 1, -1, x.shape) + ops.gather(x, x[..., :1] * 0 + 9, -1)


def slopes(x, weight):
    y = nets.convolved(x[..., ::-2], weight, 4, 2, stride=3, pad=1)
    return gradients(ops.sum(ops.sum_pool(y * y, nets.window(y, 2, 2, 1)) ** 2), [x])[0]


def counted(x, weight):
    _, sums = ops.scan(lambda total, _: (total + 1, total), x[..., 0], length=x.shape[-1] // 2 + 1, reverse=True)
    return sums


NETS = [nets.convolutions, nets.reductions, nets.views, nets.reshapes, nets.attention, nets.recurrence]


@pytest.mark.parametrize("net", [*NETS, lookups, slopes, counted])
@pytest.mark.parametrize("shapes", [[[4], [5], [8], [31], [70]], [[9, 4], [4, 21], [7, 10]]], ids=["1", "2"])
def test_each_primitive(net, shapes):
    check(net, *shapes)


def test_windows_that_round_down_need_no_shape_arithmetic():
    assert not {"Pad", "Slice", "Concat"} & set(operators(check(nets.convolutions, [9])))


@pytest.mark.parametrize("seed", range(20))
def test_any_window(seed):
    kernel, stride, pad, extra = np.random.default_rng(seed).integers([1, 1, 0, 0], [6, 5, 4, 8]).tolist()

    def net(x, weight):
        out = (x.shape[2] + extra) // stride + 1
        window, w = Window(x.shape[2:], (out,), (kernel,), (stride,), (pad,), (1,)), weight(3, 3, kernel)
        y = ops.convolve(x, w, window) + ops.sum_pool(x, window) + ops.maximum(ops.max_pool(x, window), -9)
        return ops.concatenate([y, ops.deconvolve(y, w, window), ops.spread(y, window)], 2)

    check(net, *([size] for size in range(1, 14)))


@pytest.mark.parametrize("step", [-3, -1, 1, 2])
def test_any_slice(step):
    def net(x, weight):
        boxes = itertools.product([-4, 0, 6, x.shape[2] - 3, x.shape[2] // 2], [1, 5, x.shape[2] + 2])
        return ops.concatenate([Blob(p.Slice((ROWS, 3, n), (0, 0, at), (1, 1, step)), x) for at, n in boxes], 2)

    check(net, [1], [2], [7], [12])


@pytest.mark.parametrize(
    ("net", "size", "why"),
    [
        (lambda x, _: x[..., 5], 5, "too short"),
        (lambda x, _: x[..., 1::2] + x[..., ::2], 3, "differ in size"),
    ],
)
def test_a_size_that_minidl_refuses_is_an_error_in_the_runtime(net, size, why):
    check(net, [size + 1])
    with pytest.raises(Exception, match=f"cannot take this size: .*{why}"):
        exported(net, 1)[1].run(None, {"x": np.ones((1, 3, size), np.float32)})
