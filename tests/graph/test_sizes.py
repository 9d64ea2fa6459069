"""Padding never changes a result: a batch of rows of different sizes against each row alone, at its own fixed size."""

from math import prod

import numpy as np
import pytest
from hypothesis import given, strategies as st

import minidl as md
from minidl.graph import ROWS, Blob, Step, Window, gradients, ops, primitives as p
from minidl.graph.padding import conditions
from minidl.graph.sizes import VariableSizeError, capacity, greater, lesser, varying
from tests.backends.graphs import feed
from tests.backends_under_test import on_each_backend


def window(x, kernel, stride=1, pad=0):
    size, rank = x.shape[2:], x.ndim - 2
    out = tuple((n + 2 * pad - kernel) // stride + 1 for n in size)
    return Window(size, out, *((each,) * rank for each in (kernel, stride, pad, 1)))


def convolved(x, weight, filters, kernel, **geometry):
    return ops.convolve(x, weight(filters, x.shape[1], *[kernel] * (x.ndim - 2)), window(x, kernel, **geometry)) + 0.3


def convolutions(x, weight):
    x = ops.tanh(convolved(x, weight, 32, 3, pad=1))
    x = ops.max_pool(ops.tanh(convolved(x, weight, 32, 3, pad=1) + x), window(x, 3, 2, 1))
    return ops.sum_pool(y := convolved(x, weight, 5, 2, stride=2), window(y, 3, 1, 1))


def wide_windows(x, weight):
    return convolved(ops.tanh(convolved(x, weight, 16, 1)), weight, 32, 5, pad=2)


def reductions(x, weight):
    axes = range(2, x.ndim)
    x = ops.log(abs(convolved(x, weight, 20, 1)))
    return ops.softmax(x - ops.mean(x, axes, keepdims=True), -1) * ops.max(x, axes, keepdims=True) / x.shape[-1]


def views(x, weight):
    x = convolved(x, weight, 4, 1)
    joined = ops.concatenate([x[..., 1:] - x[..., :-1], ops.flip(x, -1), x[..., -30::3], x[..., :9]], -1)
    return joined * x[..., -2, None] + ops.positions(joined, -1) * x[..., 2:3]


def reshapes(x, weight):
    flat = ops.reshape(convolved(x, weight, 4, 1), (ROWS, 2, 2 * prod(x.shape[2:])))
    return flat * ops.cos(ops.positions(flat, 2))


def attention(x, weight):
    x = ops.reshape(x, (ROWS, x.shape[1], prod(x.shape[2:])))
    queries, keys = (convolved(x, weight, 8, 1) for _ in range(2))
    return ops.einsum("rqk,rck->rcq", ops.softmax(ops.einsum("rcq,rck->rqk", queries, keys), 2), keys)


def recurrence(x, weight):
    x = ops.sum(x, range(2, x.ndim - 1))
    inputs, recurrent, bias = weight(3, 18), weight(18, 18), weight(18)

    def step(hidden, now):
        hidden = ops.tanh(ops.log(abs(now)) @ inputs + hidden @ recurrent + bias)
        return hidden, hidden

    last, ahead = ops.scan(step, ops.full((ROWS, 18), 0), x)
    first, back = ops.scan(step, last, x, reverse=True)
    return ahead * back + first[..., None]


def run(backend, net, shape, feeds, rows):
    """The result, and the gradients of a sum over all of it."""
    sources = [feed("x", *shape)]

    def weight(*shape):
        sources.append(Blob(p.Variable(shape, f"w{len(sources)}")))
        return sources[-1]

    y = net(sources[0], weight)
    step = Step({"y": y} | dict(zip(map(str, range(99)), gradients(ops.sum(ops.cos(y)), sources), strict=False)))
    program = backend.compile(step, 16)
    for number, (name, shape) in enumerate(sorted(step.variables().items())):
        program.write(name, np.random.default_rng(number).normal(size=shape) / np.sqrt(np.prod(shape[1:])))
    assert not any(each.fails(feeds).any() for each in conditions([y]))
    return [each[0] for each in program.run({name: x[None] for name, x in feeds.items()}, 1, rows).values()]


@pytest.mark.usefixtures("guarded")
@on_each_backend
@pytest.mark.parametrize("net", [convolutions, wide_windows, reductions, views, reshapes, attention, recurrence])
@pytest.mark.parametrize(
    "sizes", [[[70], [4], [33], [5], [69], [18], [47], [8]], [[9, 4], [4, 21], [7, 10]]], ids=["1", "2"]
)
def test_each_row_gets_what_it_would_alone(backend, net, sizes):
    random, most = np.random.default_rng(0), np.max(sizes, 0)
    rows = [np.float32(random.normal(size=(3, *each))) for each in sizes]
    x = np.full((len(rows), 3, *most), np.nan, np.float32)
    for padded, row in zip(x, rows, strict=True):
        padded[tuple(map(slice, row.shape))] = row
    feeds = {"x": x} | {f"size{axis}": np.int32(each) for axis, each in enumerate(np.transpose(sizes))}
    found = run(backend, net, (3, *(varying(f"size{axis}", n) for axis, n in enumerate(most))), feeds, len(rows))
    alone = [run(md.Reference(), net, row.shape, {"x": row[None]}, 1) for row in rows]
    for number, (ours, theirs) in enumerate(zip(found, zip(*alone, strict=True), strict=True)):
        if number >= 2:  # the result and the input's gradient have rows, and the weights' gradients add up
            pairs = [(ours, sum(theirs))]
        else:
            pairs = [(row[tuple(map(slice, each.shape[1:]))], each[0]) for row, each in zip(ours, theirs, strict=True)]
        for a, b in pairs:
            np.testing.assert_allclose(a, b, rtol=0, atol=3e-4 * max(1, abs(b).max()), equal_nan=False)


@given(st.lists(st.tuples(st.sampled_from("+*/%<>n"), st.integers(-5, 6)), max_size=6), st.integers(1, 50))
def test_a_formula_gives_what_integers_give(steps, n):
    def formula(n):
        size = n
        for kind, k in steps:
            by = abs(k) + 1
            results = size + k, size * k, size // by, size % by, lesser(size, k), greater(size, k), size + n * k
            size = results["+*/%<>n".index(kind)]
        return size

    size = formula(varying("n", 50))
    assert capacity(size) == formula(50)
    if not isinstance(size, int):
        assert size.bounds[0] <= size.evaluate(lambda _: n) == formula(n) <= size.bounds[1]


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x * np.arange(x.shape[2]),
        lambda x: x * (1 / x.shape[2]),
        lambda x: x * x.shape[2] ** 0.5,
        lambda x: x if x.shape[2] > 5 else -x,
        lambda x: sum(x[..., at] for at in range(x.shape[2])),
        lambda x: x if x.shape[2] % 2 == 0 else -x,
        lambda x: x if x.shape[1:] != (3, 9) else -x,
        lambda x: x + np.ones(9),
        lambda x: x - ops.mean(x, 0, keepdims=True),
        lambda x: x * ops.scan(lambda count, _: (count + 1, None), 0, x)[0],
    ],
)
def test_what_cannot_honour_sizes_is_refused(forward):
    with pytest.raises(VariableSizeError):
        conditions([forward(feed("x", 3, varying("n", 9)))])


@pytest.mark.parametrize(
    ("forward", "fitting"),
    [
        (lambda x: ops.max_pool(x, window(x, 5, 2)), [5, 6, 7, 8]),
        (lambda x: x[..., 5] + x[..., -7], [7, 8]),
        (lambda x: x + ops.spread(x[..., 1::2], window(feed("even", 3, x.shape[2] // 2 * 2), 2, 2)), [2, 4, 6, 8]),
    ],
)
def test_rows_that_the_graph_does_not_fit_are_known(forward, fitting):
    sizes = np.arange(1, 9)
    failing = [each.fails({"n": sizes}) for each in conditions([forward(feed("x", 3, varying("n", 8)))])]
    assert sizes[~np.any(failing, 0)].tolist() == fitting
