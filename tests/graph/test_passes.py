import itertools

import numpy as np
import pytest
from hypothesis import given, strategies as st

import minidl as md
from minidl.graph import ROWS, Step, ops, primitives as p
from minidl.graph.fusion import ScanKernel, fuse
from minidl.graph.memory import Lifetime, place
from minidl.graph.passes import optimized, simplified
from minidl.graph.shapes import row_size
from tests.backends.graphs import RESULTS, check, convolved, dense, feed, trained, variable, window


def test_bias_and_neuron_join_their_convolution():
    (kernel,) = fuse(simplified(Step({"y": ops.relu(convolved(feed("x", 2, 9), "w", 4, 3))}))).kernels
    assert isinstance(kernel.anchor.primitive, p.Contraction)
    assert len(kernel.writes) == 1


def test_an_update_joins_its_gradient_and_waits_for_the_old_weights_readers():
    fused = fuse(simplified(trained(dense(feed("x", 5), "w", 4))))
    shapes = [each.shape if isinstance(each.results[0].primitive, p.Contraction) else None for each in fused.kernels]
    assert fused.updates["w"] in fused.kernels[shapes.index((4, 5))].writes
    assert shapes.index((4, 5)) > shapes.index((ROWS, 5))


def test_pooling_goes_before_a_relu_and_a_bias():
    y = ops.max_pool(ops.relu(convolved(feed("x", 2, 10), "w", 4, 3)), window((8,), 2, stride=2))
    large = [blob for blob in simplified(trained(y)).blobs() if blob.shape == (ROWS, 4, 8)]
    assert [type(blob.primitive) for blob in large] == [p.Contraction, p.Unpool]


def test_only_the_recurrent_product_stays_in_a_scan():
    step = optimized(trained(RESULTS["scan"]()))
    loops = [kernel for kernel in fuse(step).kernels if isinstance(kernel, ScanKernel)]
    assert [sum(isinstance(each.results[0].primitive, p.Contraction) for each in loop.body) for loop in loops] == [1, 1]
    assert all(loop.by_rows for loop in loops)
    assert max(row_size(blob.shape) for blob in step.blobs()) == 80 * 20  # no weight's gradient is kept for each time


def test_a_blob_cannot_leave_a_scan_by_the_side():
    inside = []
    ops.scan(lambda carry, x: (inside.append(x), None), None, feed("x", 4))
    with pytest.raises(md.ConfigError, match="from inside a scan"):
        Step({"y": inside[0] + 1})


def test_equal_work_is_done_once():
    x = feed("x", 3)
    step = simplified(Step({"a": ops.exp(x * 1), "b": ops.exp(x + 0)}))
    assert step.outputs["a"] is step.outputs["b"]


def test_a_graph_far_deeper_than_the_recursion_limit_trains():
    y = feed("x", 3) * variable("w", 3)
    for _ in range(1500):
        y = y * 0.999 + 0.001
    check(md.CPU(), trained(y), steps=1, tolerance=1e-3)


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(0, 9), st.integers(0, 4)), min_size=1, max_size=25))
def test_buffers_that_live_together_never_overlap(entries):
    buffers = {n: Lifetime(size, first, first + length) for n, (size, first, length) in enumerate(entries)}
    offsets, total = place(buffers)
    for (a, x), (b, y) in itertools.combinations(buffers.items(), 2):
        if x.first <= y.last and y.first <= x.last:
            assert offsets[a] + x.size <= offsets[b] or offsets[b] + y.size <= offsets[a]
    assert total == max(offsets[n] + life.size for n, life in buffers.items())


def test_room_is_used_again():
    assert place({n: Lifetime(10, n, n + 1) for n in range(50)})[1] == 20


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: ops.rearrange(x, [1, 0]),
        lambda x: ops.flip(x, 0),
        lambda x: ops.reshape(x, (2, ROWS, 2)),
        lambda x: ops.gather(x, x, 0),
        lambda x: x + np.ones((5, 4)),
        lambda x: x[1:],
        lambda x: x[None],
        lambda x: ops.einsum("rk,sk->rs", x, x),
        lambda x: ops.scan(lambda carry, row: (carry, row), None, x, axis=0),
    ],
)
def test_only_a_reduction_may_mix_rows(mix):
    with pytest.raises(md.ShapeError):
        mix(feed("x", 4))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda x: ops.max_pool(x, window((90,), 3)), r"positions \(90,\)"),
        (lambda x: ops.spread(x, window((9,), 3)), r"positions \(7,\)"),
        (lambda x: ops.sum_pool(x, window((9,), 3, dilation=2)), "dilation of 1"),
        (lambda x: convolved(x, "w", 5, 3, groups=2), "2 groups do not divide"),
        (lambda x: ops.broadcast(x, (ROWS, 1, 9)), "only axes of size 1"),
        (lambda x: ops.broadcast(x, (4, 9)), "only axes of size 1"),
        (lambda x: ops.crop(x, (0, 0), (ROWS, 4, 5)), "for each axis"),
        (lambda x: ops.crop(x, (0, 0, 0), (ROWS, 4, 0)), "at least 1"),
        (lambda x: ops.gather(x, feed("index", 4, 9, 2), 1), "more axes"),
        (lambda x: ops.scatter_add(x, feed("index", 3, 9), 2, (ROWS, 3, 5)), "do not fit"),
        (lambda x: x[:, 4], "index 4 picks nothing from axis 1"),
        (lambda x: x[:, 3:1], "picks nothing"),
        (lambda x: x[:, 0, 0, 0], "at most 3 indices"),
        (lambda x: x[:, [0, 4]], "within its size"),
        (lambda x: x[:, [0], [1]], "one axis at a time"),
        (lambda x: x[:, feed("index")], "use ops.gather"),
        (lambda x: x @ variable("w", 4, 9), "the same k"),
        (lambda x: ops.einsum("ct,tf->cf", x, variable("w", 9, 2)), "the rows included"),
        (lambda x: ops.einsum("rct,tf->rcf", x, variable("w", 8, 2)), "differ in size"),
        (lambda x: ops.einsum("rct->rz", x), "in some operand"),
        (lambda x: ops.einsum("rct,t", x), "for 2 operands"),
        (lambda x: ops.einsum("rcc->r", x), "both 'c' differ"),
        (lambda x: ops.scan(lambda total, each: (total + each, None), 0, x), r"\(\) becomes float32 \(rows, 4\)"),
        (lambda x: ops.scan(lambda total, each: (total, None), 0, x, length=8), "one length"),
    ],
)
def test_shapes_that_would_lead_a_kernel_astray_are_refused(mistake, words):
    with pytest.raises(md.ShapeError, match=words):
        mistake(feed("x", 4, 9))


def test_kernels_do_not_grow_with_the_length_of_an_unrolled_loop():
    y = dense(feed("x", 8), "w", 64)
    for _ in range(1500):
        y = ops.tanh(y)
    buffers = max(len(kernel.reads + kernel.writes) for kernel in fuse(simplified(trained(y))).kernels)
    assert buffers < 512  # the pointers that fit in a CUDA kernel's 4 kB of arguments


def test_a_long_concatenation_keeps_its_order_and_is_not_quadratic():
    x = feed("x", 300)
    y = ops.concatenate([ops.crop(x, (0, at), (ROWS, 1)) for at in range(300)], 1)
    step, values = Step({"y": y}), np.arange(300.0).reshape(1, 1, 300)
    np.testing.assert_array_equal(md.Reference().compile(step, 1).run({"x": values}, 1, 1)["y"], values)
    assert sum(row_size(blob.shape) for blob in step.blobs()) < 300**2 / 4
