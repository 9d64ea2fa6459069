import itertools

import numpy as np
import pytest
from hypothesis import given, strategies as st

import minidl as md
from minidl.graph import ROWS, Step, ops, primitives as p
from minidl.graph.fusion import fuse
from minidl.graph.memory import Lifetime, place
from minidl.graph.rewrites import simplified
from tests.backends.graphs import check, convolved, dense, feed, trained, variable, window


def test_bias_and_neuron_join_their_convolution():
    (kernel,) = fuse(simplified(Step({"y": ops.relu(convolved(feed("x", 2, 9), "w", 4, 3))}))).kernels
    assert isinstance(kernel.anchor.primitive, p.Convolve)
    assert len(kernel.writes) == 1


def test_an_update_joins_its_gradient_and_waits_for_the_old_weights_readers():
    fused = fuse(simplified(trained(dense(feed("x", 5), "w", 4))))
    kinds = [type(kernel.results[0].primitive) for kernel in fused.kernels]
    assert fused.updates["w"] in fused.kernels[kinds.index(p.ConvolveWeight)].writes
    assert kinds.index(p.ConvolveWeight) > kinds.index(p.ConvolveBack)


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
    assert sum(p.row_size(blob.shape) for blob in step.blobs()) < 300**2 / 4
