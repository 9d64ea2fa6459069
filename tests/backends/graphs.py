"""Graphs that cover every primitive, and a check of any backend against the reference on them."""

import math

import numpy as np

from minidl.backends import Reference
from minidl.graph import ROWS, Blob, Step, Window, gradients, ops, primitives as p


def feed(name, *shape):
    return Blob(p.Feed((ROWS, *shape), name))


def variable(name, *shape):
    return Blob(p.Variable(shape, name))


def window(size, kernel, stride=1, pad=0, dilation=1, ceil=False):
    kernel, stride, pad, dilation = (
        tuple(np.broadcast_to(x, len(size)).tolist()) for x in (kernel, stride, pad, dilation)
    )
    out = []
    for n, k, s, before, d in zip(size, kernel, stride, pad, dilation, strict=True):
        count = (math.ceil if ceil else math.floor)((n + 2 * before - (k - 1) * d - 1) / s) + 1
        out.append(count - ((count - 1) * s >= n + before and ceil))
    return Window(tuple(size), tuple(out), kernel, stride, pad, dilation)


def convolved(x, name, filters, kernel, groups=1, **geometry):
    frame = window(x.shape[2:], kernel, **geometry)
    y = ops.convolve(x, variable(name, filters, x.shape[1] // groups, *frame.kernel), frame, groups)
    return y + ops.per_channel(variable(name + "/bias", filters), y)


def dense(x, name, outputs):
    return ops.inner_product(x, variable(name, outputs, *x.shape[1:])) + variable(name + "/bias", outputs)


def normalised(x):
    axes = [0, *range(2, x.ndim)]
    centred = x - ops.mean(x, axes, keepdims=True)
    return centred / ops.sqrt(ops.mean(centred * centred, axes, keepdims=True) + 0.1)


def trained(y):
    """A step that gives `y` and the gradient of each feed, and moves each variable by a momentum rule."""
    loss = ops.sum(y * Blob(p.Feed(y.shape, "direction")))
    sources = [blob for blob in Step({"y": y}).blobs() if isinstance(blob.primitive, p.Feed | p.Variable)]
    outputs, updates = {"y": y}, {}
    for source, gradient in zip(sources, gradients(loss, sources), strict=True):
        name = source.primitive.name
        if gradient is not None and isinstance(source.primitive, p.Feed):
            outputs[name] = gradient
        elif gradient is not None:
            updates[name + "/velocity"] = 0.5 * variable(name + "/velocity", *source.shape) - gradient
            updates[name] = source + 1e-3 * updates[name + "/velocity"]
    return Step(outputs, updates)


def check(backend, step, rows=5, used_rows=None, steps=2, seed=0, tolerance=2e-5):
    """Runs several steps in one call. Each must match a reference step, and one call for each must give the same."""
    random, used_rows = np.random.default_rng(seed), used_rows or rows
    program, reference = backend.compile(step, rows), Reference().compile(step, rows)
    start = {
        name: np.float32(random.normal(size=shape) / math.sqrt(math.prod(shape[1:])))
        for name, shape in step.variables().items()
    }
    feeds = {
        name: random.normal(size=(steps, *(used_rows if size == ROWS else size for size in shape))).astype(np.float32)
        for name, shape in step.feeds().items()
    }
    for name, value in start.items():
        program.write(name, value)
    together = program.run(feeds, steps, used_rows, iteration=7, first_row=3)
    end = {name: program.read(name) for name in start}

    for name, value in start.items():
        program.write(name, value)
    for number in range(steps):
        for name in start:
            reference.write(name, program.read(name))
        batch = {name: values[number : number + 1] for name, values in feeds.items()}
        found, expected = (each.run(batch, 1, used_rows, 7 + number, 3) for each in (program, reference))
        for name in found:
            np.testing.assert_array_equal(together[name][number], found[name][0], err_msg=name)
        for name in start:
            found["next " + name], expected["next " + name] = program.read(name), reference.read(name)
        for name, values in expected.items():
            assert np.isfinite(values).all(), name
            np.testing.assert_allclose(found[name], values, 0, tolerance * max(np.abs(values).max(), 1), err_msg=name)
    for name in start:
        np.testing.assert_array_equal(end[name], program.read(name), err_msg=name)


def _deconvolved(groups):
    frame = window((9, 8), 3, stride=2, pad=1)
    return ops.deconvolve(feed("x", 6, *frame.out), variable("w", 6, 5, 3, 3), frame, groups)


def _pooled(pool, size, channels=20, **geometry):
    return pool(convolved(feed("x", 2, *size), "w", channels, 1), window(size, ceil=True, **geometry))


def _softmax(x):
    raised = ops.exp(x - ops.max(x, 1, keepdims=True))
    return raised / ops.sum(raised, 1, keepdims=True)


def _tied():
    weight = variable("w", 70, 3, 4)
    return ops.inner_product_back(ops.tanh(ops.inner_product(feed("x", 3, 4), weight)), weight)


def _residual():
    x = convolved(feed("x", 3, 6, 6), "first", 18, 3, pad=1)
    return ops.mean(ops.relu(normalised(convolved(ops.relu(normalised(x)), "second", 18, 3, pad=1)) + x), [2, 3])


def _joined():
    x = convolved(feed("x", 2, 7), "w", 9, 3)
    return ops.flip(ops.concatenate([x, feed("other", 12, 5), x], 1), [1, 2])


def _picked():
    x = convolved(feed("x", 2, 9), "w", 5, 1)
    index = ops.floor(feed("start", 1, 1) * 3) + np.arange(6)
    return ops.gather(x, index, 2) + ops.gather(ops.crop(x, (0, 0, 0), (ROWS, 5, 6)), ops.floor(feed("class", 1, 6)), 1)


def _functions():
    x, y = feed("x", 37), variable("v", 37)
    positive = abs(x) + 0.1
    return ops.erf(x) * ops.cos(x * 5) + ops.log(positive) * ops.exp(y) - ops.minimum(x, y) / positive**1.5 + (x >= y)


def _reshaped_beside_a_convolution():
    x = convolved(feed("x", 2, 6, 4), "first", 18, 1)
    weight = ops.reshape(variable("w", 18, 162), (18, 18, 3, 3))
    y = ops.convolve(x, weight, window((6, 4), 3, pad=2, dilation=2))
    return ops.reshape(y, (ROWS, 18, 8, 3)) * ops.reshape(x, (ROWS, 18, 8, 3)) + ops.sum(ops.reshape(weight, (54, 54)))


def _viewed_weight():
    x, weight = feed("x", 5), variable("w", 80, 5)
    return ops.inner_product(x, weight) + ops.sum(ops.crop(ops.flip(weight, 0), (3, 0), (80, 5)), 1)


def _attention():
    x = convolved(feed("x", 3, 19), "w", 36, 1)
    queries, keys, values = (ops.reshape(x[:, at : at + 12], (ROWS, 2, 6, 19)) for at in (0, 12, 24))
    weights = ops.softmax(ops.einsum("rhdq,rhdk->rhqk", queries, keys), -1)
    return ops.einsum("rhqk,rhdk->rhdq", weights, values)


def _integers():
    x = feed("x", 21)
    large = ops.to_int(x * 9) * 1_000_003 + 2**24 + 1
    exact = ops.maximum(abs(large) // 7, ops.relu(large)) % 11 - ops.where(
        large < 2**24 + 1, large // -5 % 3, large // 0
    )
    return x * exact + ops.sum(large, 1, keepdims=True) % 5 + ops.max(-abs(large), 0) % 3 + ops.equal(large % 2, 1)


def _lstm(**options):
    inputs, recurrent, bias = variable("inputs", 80, 3), variable("recurrent", 80, 20), variable("bias", 80)

    def step(state, x):
        gates = ops.inner_product(x, inputs) + ops.inner_product(state[0], recurrent) + bias
        write, keep, new, show = (gates[:, at : at + 20] for at in range(0, 80, 20))
        cell = ops.sigmoid(keep) * state[1] + ops.sigmoid(write) * ops.tanh(new)
        hidden = ops.sigmoid(show) * ops.tanh(cell)
        return (hidden, cell), hidden

    (_, cell), sequence = ops.scan(step, (feed("start", 20), ops.full((ROWS, 20), 0)), feed("x", 3, 6), **options)
    return sequence + cell[..., None]


def _convolutional_recurrence():
    def step(state, x):
        seen = ops.max_pool(ops.relu(convolved(x, "inputs", 18, 3, pad=1)), window((12,), 2, stride=2))
        state = ops.tanh(seen + convolved(state, "recurrent", 18, 3, pad=1))
        return state, convolved(state, "outputs", 2, 3, stride=2)

    return ops.scan(step, ops.full((ROWS, 18, 6), 0), feed("x", 4, 2, 12), axis=1)[1]


def _decoder():
    """It looks up its own last choice, counts in int32, swaps two carries, and attends to a blob from outside."""
    table, memory = variable("table", 7, 5), feed("memory", 9, 5)

    def step(state, _):
        a, b, count = state
        looked = ops.einsum("rt,rtd->rd", ops.softmax(ops.einsum("rtd,rd->rt", memory, a)), memory)
        return (b, ops.tanh(looked + table[count % 7] + a), count + 3), a

    start = feed("a", 5), feed("b", 5), ops.to_int(abs(feed("count")) * 5)
    return ops.scan(step, start, length=4)[1]


def _rows_mixed_in_a_scan():
    def step(state, x):
        hidden, scale = state
        return (ops.tanh(normalised(dense(hidden, "w", 6)) * scale + x), scale * 0.9), ops.sum(hidden, 0)

    (last, _), totals = ops.scan(step, (feed("start", 6), variable("scale")), feed("x", 6, 3))
    return last[..., None] + totals


def _scan_without_rows():
    matrix = variable("matrix", 18, 18)

    def step(vector, time):
        return ops.tanh(matrix @ vector + ops.cos(time)), None

    return feed("x", 18) * ops.scan(step, variable("start", 18), variable("times", 5))[0]


def _nested_scans():
    weight = variable("w")

    def outer(total, line):
        last, sums = ops.scan(lambda s, x: (ops.tanh(s * weight + x),) * 2, total, line, reverse=True)
        return last, sums

    return ops.scan(outer, feed("start"), feed("x", 3, 4))[1]


RESULTS = {
    "convolution 1-D": lambda: ops.relu(convolved(feed("x", 3, 23), "w", 20, 4, stride=2, pad=2)),
    "convolution 2-D": lambda: convolved(feed("x", 5, 9, 7), "w", 70, (3, 2), pad=(1, 0), dilation=(1, 2)),
    "convolution 3-D": lambda: convolved(feed("x", 2, 5, 6, 4), "w", 3, 3, stride=(1, 2, 3), pad=1),
    "stride past the kernel": lambda: convolved(feed("x", 4, 11), "w", 9, 2, stride=4, dilation=2),
    "wide 3 taps": lambda: convolved(feed("x", 24, 10, 7), "w", 40, 3, pad=1),
    "long strides": lambda: convolved(feed("x", 3, 23, 20), "w", 5, (9, 3), stride=(6, 7), pad=(2, 0)),
    "wide 5 taps": lambda: convolved(feed("x", 40, 30), "w", 33, 5),
    "wide 7 taps": lambda: convolved(feed("x", 64, 41), "w", 32, 7, pad=3),
    "one channel, many taps": lambda: convolved(feed("x", 1, 12, 6, 5), "w", 16, 5, pad=2),
    "groups": lambda: convolved(feed("x", 6, 7, 5), "w", 27, 3, groups=3, pad=1),
    "depthwise": lambda: convolved(feed("x", 21, 7, 6), "w", 21, 3, groups=21, stride=2, pad=1),
    "deconvolution": lambda: _deconvolved(1),
    "grouped deconvolution": lambda: _deconvolved(2),
    "inner products": lambda: dense(ops.relu(dense(feed("x", 7, 3, 2), "first", 75)), "second", 3),
    "long inner product": lambda: ops.tanh(dense(feed("x", 1500), "w", 64)),
    "tied weights": _tied,
    "max pooling": lambda: _pooled(ops.max_pool, (7, 6), kernel=2, stride=2),
    "overlapping max pooling": lambda: _pooled(ops.max_pool, (7, 6), kernel=3, stride=2, pad=1),
    "max pooling 3-D": lambda: _pooled(ops.max_pool, (4, 5, 3), channels=3, kernel=2, stride=2),
    "sum pooling": lambda: _pooled(ops.sum_pool, (11,), kernel=3, stride=2, pad=1),
    "pooling with long strides": lambda: _pooled(ops.max_pool, (11, 10), kernel=4, stride=5),
    "pooling large windows": lambda: _pooled(ops.max_pool, (45, 9), channels=5, kernel=(40, 7), stride=1, pad=2),
    "pooling large windows apart": lambda: _pooled(ops.sum_pool, (100,), kernel=41, stride=37),
    "pooling raw rows": lambda: ops.max_pool(feed("x", 1, 40), window((40,), 3, pad=1)),
    "softmax": lambda: _softmax(dense(feed("x", 4), "w", 21)),
    "softmax at each position": lambda: _softmax(convolved(feed("x", 2, 6), "w", 3, 1)),
    "batch norm and a residual": _residual,
    "maximum over rows": lambda: ops.max(feed("x", 3, 19), [0, 2]),
    "join and mirror": _joined,
    "sizes from NumPy": lambda: ops.crop(
        convolved(feed("x", 4, 9), "w", np.int64(6), 3, np.int64(2)), np.array([0, 1, 1]), np.array([ROWS, 2, 5])
    ),
    "reshape and permute": lambda: ops.reshape(
        ops.rearrange(convolved(feed("x", 2, 5, 4), "w", 10, 1), [0, 3, 1, 2]), (ROWS, 8, 25)
    ),
    "reshape within positions": lambda: ops.reshape(
        ops.tanh(ops.reshape(convolved(feed("x", 2, 6, 4), "w", 18, 1), (ROWS, 18, 24))), (ROWS, 2, 9, 3, 8)
    ),
    "reshape a padded input": _reshaped_beside_a_convolution,
    "gather": _picked,
    "functions": _functions,
    "random": lambda: feed("x", 3, 19) * Blob(p.Uniform((ROWS, 3, 19), 5)) + Blob(p.Uniform((19,), 6)),
    "a weight through views": _viewed_weight,
    "strided slices": lambda: convolved(feed("x", 2, 11, 9), "w", 40, 1)[:, 1::2, ::-3, None, 7],
    "matrix products": lambda: (
        variable("left", 5, 18) @ (feed("a", 2, 18, 7) @ feed("b", 1, 7, 70)) @ variable("v", 70)
    ),
    "a product of weights": lambda: feed("x", 9) @ (variable("down", 9, 3) @ variable("up", 3, 66)),
    "a product over rows": lambda: (lambda x: ops.einsum("rct,rdt->cd", x, x))(feed("x", 19, 50)),
    "attention": _attention,
    "integers": _integers,
    "embedding": lambda: variable("table", 30, 20)[ops.to_int(feed("tokens", 3, 4) * 15)],
    "scatter": lambda: ops.scatter_add(feed("x", 3, 40), feed("index", 1, 40) * 9, 2, (ROWS, 3, 12)),
    "histogram": lambda: ops.scatter_add(feed("x", 50), feed("index", 50) * 99, 1, (1, 150)),
    "scan": _lstm,
    "scan backwards": lambda: _lstm(reverse=True),
    "scan of convolutions": _convolutional_recurrence,
    "scan without a sequence": _decoder,
    "scan that mixes rows": _rows_mixed_in_a_scan,
    "scan without rows": _scan_without_rows,
    "scan within a scan": _nested_scans,
}


def _swapped():
    a, b = variable("a", 20, 20), variable("b", 20, 20)
    return Step({"sum": ops.sum(a * b)}, {"a": ops.rearrange(a, [1, 0]) + b, "b": a * ops.sum(feed("x", 1))})


CASES = {name: lambda result=result: trained(result()) for name, result in RESULTS.items()}
CASES["updates that read each other"] = _swapped


def _counted():
    count, x = variable("count", 3), feed("x", 3)
    following = ops.exp(count * 0.1)
    return Step(
        {"y": ops.tanh(x * following), "z": ops.sum(ops.sum(ops.exp(x), 0) * x * count, 0)}, {"count": following}
    )


CASES["an update that rows read"] = _counted


def random_step(seed):
    """A few random layers in a random rank."""
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    rank = pick(1, 2, 3)
    x = feed("x", pick(1, 3, 8, 17), *random.integers(3, [40, 14, 7][rank - 1], rank).tolist())
    for layer in range(pick(2, 3)):
        size, name = x.shape[2:], f"layer{layer}"
        kernel = [int(random.integers(1, min(n, 5 if rank < 3 else 3) + 1)) for n in size]
        geometry = {"stride": [pick(1, 1, 2, 3) for _ in size], "pad": [pick(0, k // 2) for k in kernel]}
        match pick("convolution", "convolution", "groups", "pooling", "branch", "norm"):
            case "convolution":
                x = convolved(x, name, pick(1, 4, 10, 16, 35, 68), kernel, **geometry)
            case "groups":
                x = convolved(x, name, x.shape[1] * pick(1, 2), kernel, groups=x.shape[1], **geometry)
            case "pooling":
                x = pick(ops.max_pool, ops.sum_pool)(x, window(size, kernel, ceil=True, **geometry))
            case "branch":
                side = convolved(x, name, x.shape[1], 3, pad=2, dilation=2)
                x = x * side if pick(0, 1) else ops.concatenate([x, side], 1)
            case "norm":
                x = normalised(x)
        x = pick(lambda x: x, ops.relu, lambda x: ops.tanh(x * 0.2))(x)
    return trained(dense(x, "last", pick(2, 10, 70)) if pick(0, 1) else x)


def random_expression(seed):
    """Views, reductions and maps in any order, as a user's own layer might have them."""
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    x = feed("x", *(pick(1, 2, 5, 12, 18) for _ in range(pick(1, 2, 3))))
    for number in range(pick(3, 5, 7)):
        name, axis, row = f"part{number}", int(random.integers(1, x.ndim)), x.shape[1:]
        match pick("product", "permute", "reshape", "shift", "reduce", "weight", "gather", "pool", "repeat", "noise"):
            case "product" if x.ndim > 2 and pick(0, 1, 1):
                x = convolved(x, name, pick(1, 6, 20, 66), 3, pad=1)
            case "product":
                x = dense(x, name, pick(1, 12, 80))
            case "permute":
                x = ops.rearrange(x, [0, *(1 + random.permutation(len(row))).tolist()])
            case "reshape":
                sizes = [math.prod(row)]
                for _ in range(pick(0, 1, 2)):
                    factor = pick(*(n for n in range(1, sizes[-1] + 1) if sizes[-1] % n == 0))
                    sizes[-1:] = factor, sizes[-1] // factor
                x = ops.reshape(x, (ROWS, *sizes))
            case "shift":
                start, shape = [0, *(pick(-2, 0, 1) for _ in row)], [ROWS, *(max(1, n + pick(-1, 0, 3)) for n in row)]
                x = ops.crop(pick(x, ops.flip(x, axis)), start, shape)
            case "reduce":
                reduced = pick(ops.mean, ops.max)(x, pick([axis], [0], [0, axis], range(1, x.ndim)), keepdims=True)
                x = pick(x * 0.7 - reduced, reduced) if reduced.has_rows else x * 0.7 - reduced
            case "weight":
                x = ops.tanh(x * variable(name, *(pick(1, n) for n in row[pick(0, len(row) - 1) :])))
            case "gather":
                x = ops.gather(x, ops.floor(feed(name, *(pick(1, n) for n in row)) * 2), axis)
            case "pool" if x.ndim > 2:
                x = ops.sum_pool(x, window(x.shape[2:], 3, stride=pick(1, 2), pad=1)) * 0.2
            case "repeat" if x.ndim < 5:
                x = ops.rearrange(x, [*range(axis), None, *range(axis, x.ndim)])
                x = ops.broadcast(x, (*x.shape[:axis], pick(1, 3), *x.shape[axis + 1 :]))
            case _:
                x = x * Blob(p.Uniform(pick(x.shape, row), number))
    return trained(x)
