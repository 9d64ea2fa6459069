import itertools

import numpy as np
import pytest
from hypothesis import given, strategies as st

import minidl as md
from minidl.graph import ROWS, Step, ops, primitives as p
from minidl.graph.fusion import fuse
from minidl.graph.memory import Lifetime, place
from minidl.graph.rewrites import simplified
from tests.backends.graphs import check, convolved, dense, feed, trained, variable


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
