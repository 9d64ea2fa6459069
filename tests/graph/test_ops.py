"""Einsum, indexing, scatter, integers and scans, in value and gradient against PyTorch, on every backend."""

import numpy as np
import pytest

import minidl as md
from minidl.graph import ROWS, Blob, Step, gradients, ops, primitives as p
from tests.backends.integers import check_integers
from tests.backends_under_test import on_each_backend

torch = pytest.importorskip("torch")


def seeds(quick, in_all):
    return pytest.mark.parametrize(
        "seed", [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, in_all))]
    )


def compare(backend, ours, theirs, *shapes, rows=5, seed=0):
    """Operands with rows are feeds, and the others are variables."""
    random = np.random.default_rng(seed)
    values = [np.float32(random.normal(size=[rows if n == ROWS else n for n in shape])) for shape in shapes]
    tensors = [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in values]
    expected = theirs(*tensors)
    direction = np.float32(random.normal(size=expected.shape))
    slopes = torch.autograd.grad((expected * torch.tensor(direction)).sum(), tensors, materialize_grads=True)

    blobs = [Blob((p.Feed if ROWS in shape else p.Variable)(shape, str(n))) for n, shape in enumerate(shapes)]
    y = ours(*blobs)
    found = gradients(ops.sum(y * Blob(p.Feed(y.shape, "direction"))), blobs)
    step = Step({"y": y} | {str(n): ops.full(shapes[n], 0) if g is None else g for n, g in enumerate(found)})
    program = backend.compile(step, rows)
    for name in step.variables():
        program.write(name, values[int(name)])
    feeds = {str(n): value[None] for n, value in enumerate(values)} | {"direction": direction[None]}
    results = program.run(feeds, 1, rows)
    for (name, result), wanted in zip(results.items(), [expected, *slopes], strict=True):
        wanted = wanted.detach().numpy()
        assert result[0].shape == wanted.shape, name
        np.testing.assert_allclose(result[0], wanted, 0, 3e-5 * max(1, abs(wanted).max()), err_msg=name)


def random_einsum(seed):
    random = np.random.default_rng(seed)
    sizes = dict(
        zip("abcde", random.permutation([2, 5, *random.choice([1, 3, 9, 17, 35, 70], 3)]).tolist(), strict=True)
    )
    terms = ["".join(random.permutation(list(sizes))[: random.integers(1, 4)]) for _ in range(2 + (seed % 5 == 4))]
    if seed % 2:  # as most products are: with an axis in common
        terms[:2] = [term if "a" in term else "".join(random.permutation(list(term + "a"))) for term in terms[:2]]
    used = sorted(set("".join(terms)))
    kept = [letter for letter in used if random.random() < (0.25 if "".join(terms).count(letter) > 1 else 0.9)]
    with_rows = [[0], [1], [0, 1], [0, 1], [0], []][seed % 6]
    terms = ["r" * (number in with_rows) + term for number, term in enumerate(terms)]
    result = "r" * (bool(with_rows) and random.random() < 0.75) + "".join(random.permutation(kept))
    return f"{','.join(terms)}->{result}", [tuple(sizes.get(letter, ROWS) for letter in term) for term in terms]


@on_each_backend
@seeds(12, 30)
def test_random_einsums(backend, seed):
    subscripts, shapes = random_einsum(seed)
    ours, theirs = (lambda *x, each=each: each.einsum(subscripts, *x) for each in (ops, torch))
    compare(backend, ours, theirs, *shapes, rows=[1, 5, 18][seed % 3], seed=seed)


@on_each_backend
@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("...ij, ...jk", [(ROWS, 2, 3, 4), (2, 4, 5)]),
        ("...i,ji", [(ROWS, 3, 4), (6, 4)]),
        ("rii->ri", [(ROWS, 4, 4)]),
        ("rij,rjk->rik", [(ROWS, 3, 1), (ROWS, 4, 5)]),
        ("ri,ri->", [(ROWS, 30), (ROWS, 30)]),
        ("ij->ji", [(3, 4)]),
    ],
)
def test_the_forms_of_einsum(backend, subscripts, shapes):
    compare(backend, lambda *x: ops.einsum(subscripts, *x), lambda *x: torch.einsum(subscripts, *x), *shapes)


@on_each_backend
@pytest.mark.parametrize(
    "shapes",
    [
        [(ROWS, 7), (7, 20)],
        [(ROWS, 7), (7,)],
        [(6, 7), (ROWS, 7, 20)],
        [(7,), (ROWS, 2, 7, 3)],
        [(ROWS, 1, 33, 40), (ROWS, 3, 40, 70)],
        [(7,), (7,)],
        pytest.param([(ROWS, 201, 210), (ROWS, 210, 230)], marks=pytest.mark.slow),
    ],
)
def test_matrix_products(backend, shapes):
    compare(backend, lambda a, b: a @ b, lambda a, b: a @ b, *shapes)


@on_each_backend
@seeds(8, 16)
def test_random_indexing(backend, seed):
    random = np.random.default_rng(seed)
    shape, key = [7, 20, 3][: 1 + seed % 3], []
    for size in shape:
        step, (low, high) = int(random.choice([1, 1, 2, 3, -1, -2, 25])), sorted(random.permutation(size + 1)[:2])
        cut = slice(low - size, high + 1, step) if step > 0 else slice(high - 1, low - 1 if low else None, step)
        key += [None] * (random.random() < 0.2) + [cut if random.random() < 0.7 else int(random.integers(-size, size))]
    key = (..., *key[-1:]) if seed % 4 == 3 and key[-1] is not None else (slice(None), *key)
    numbers = np.arange(5 * np.prod(shape)).reshape(5, *shape)[key]  # PyTorch has no negative steps
    compare(backend, lambda x: x[key], lambda x: x.flatten()[numbers.copy()], (ROWS, *shape), seed=seed)


@on_each_backend
def test_indexing_by_arrays_and_blobs(backend):
    compare(backend, *[lambda x: x[:, 1:, [[2, -1], [2, 0]]]] * 2, (ROWS, 3, 4, 2))
    compare(
        backend,
        lambda table, x: table[ops.to_int(ops.tanh(x) * 9), 2:],
        lambda table, x: table[(x.tanh() * 9).long(), 2:],
        (10, 21),
        (ROWS, 4),
    )


@on_each_backend
def test_scatter_add(backend):
    compare(
        backend,
        lambda x, at: ops.scatter_add(x, (ops.tanh(at) + 1) * 3, 2, (ROWS, 3, 6)),
        lambda x, at: x.new_zeros(5, 3, 6).scatter_add(2, ((at.tanh() + 1) * 3).long().expand_as(x), x),
        (ROWS, 3, 40),
        (ROWS, 1, 40),
    )


@on_each_backend
def test_integers_are_exact_where_floats_are_not(backend):
    check_integers(lambda step, feeds: backend.compile(step, 1).run(feeds, 1, 1))


@on_each_backend
def test_an_index_that_is_not_a_number_picks_nothing(backend):
    index = np.float32([[[np.nan, np.inf, -np.inf, 1e20, -0.5, 2.9, 3]]])
    step = Step({"y": ops.gather(ops.constant(np.float32([[4, 5, 6]])), Blob(p.Feed((ROWS, 7), "index")), 1)})
    assert backend.compile(step, 1).run({"index": index}, 1, 1)["y"].tolist() == [[[0, 0, 0, 0, 0, 6, 0]]]


@on_each_backend
@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_is_pytorchs_gru(backend, reverse):
    def ours(x, start, inputs, recurrent, bias):
        def step(hidden, x):
            new, old = ops.inner_product(x, inputs) + bias, ops.einsum("rh,gh->rg", hidden, recurrent * 0.3)
            reset, keep = (ops.sigmoid(new[:, at : at + 19] + old[:, at : at + 19]) for at in (0, 19))
            hidden = keep * hidden + (1 - keep) * ops.tanh(new[:, 38:] + reset * old[:, 38:])
            return hidden, hidden

        last, sequence = ops.scan(step, start, x, axis=1, reverse=reverse)
        return sequence * last[:, None]

    def theirs(x, start, inputs, recurrent, bias):
        weights = {"weight_ih_l0": inputs, "weight_hh_l0": recurrent * 0.3, "bias_ih_l0": bias, "bias_hh_l0": bias * 0}
        turned = [1] * reverse
        gru = torch.nn.GRU(4, 19, batch_first=True)
        sequence, last = torch.func.functional_call(gru, weights, (x.flip(turned), start[None]))
        return sequence.flip(turned) * last[0, :, None]

    compare(backend, ours, theirs, (ROWS, 9, 4), (ROWS, 19), (57, 4), (57, 19), (57,))


@on_each_backend
@seeds(6, 16)
def test_random_scans_agree_with_the_unrolled_loop(backend, seed):
    width, length, reverse = [3, 16, 21][seed % 3], 1 + seed % 5, seed % 2 == 1
    picks = np.random.default_rng(seed).integers(1000, size=(7, 3))

    def step(lib, carries, x, time, weight, bias, context):
        """Both libraries spell all of this alike."""
        pool = [*carries, x]
        for kind, first, second in picks:
            a, b = pool[-1 - first % min(4, len(pool))], pool[second % len(pool)]
            choices = [
                lambda a=a: lib.tanh(a @ weight * 0.3 + bias),
                lambda a=a, b=b: lib.sigmoid(a) * b,
                lambda a=a, b=b: a * lib.cos(time) - b * 0.5,
                lambda a=a, b=b: lib.tanh(a + context * b[:, :1]),
                lambda a=a, b=b: a - lib.mean(b, [1], True),
                lambda a=a, b=b: lib.tanh(a * lib.mean(b, [0], True)) if seed % 4 == 3 else lib.relu(a) + b,
                lambda a=a: a,
            ]
            pool.append(choices[kind % len(choices)]())
        return (pool[-1], pool[picks[0, 0] % len(pool)]), pool[picks[1, 0] % len(pool)]

    def ours(x, times, a, b, *others):
        (a, b), ys = ops.scan(lambda state, now: step(ops, state, *now, *others), (a, b), (x, times), reverse=reverse)
        return ys + (a * b)[..., None]

    def theirs(x, times, a, b, *others):
        ys = {}
        for time in range(length)[:: -1 if reverse else 1]:
            (a, b), ys[time] = step(torch, (a, b), x[..., time], times[time], *others)
        return torch.stack([ys[time] for time in range(length)], -1) + (a * b)[..., None]

    row = ROWS, width
    compare(backend, ours, theirs, (*row, length), (length,), row, row, (width, width), (width,), row, seed=seed)


def test_the_gradient_of_a_scans_gradient():
    def ours(x, weight):
        last, _ = ops.scan(lambda h, x: (ops.tanh(h @ weight + x), None), ops.full((ROWS, 3), 0), x)
        return gradients(ops.sum(last * last), [x])[0]

    def theirs(x, weight):
        last = x.new_zeros(5, 3)
        for time in range(4):
            last = torch.tanh(last @ weight + x[..., time])
        return torch.autograd.grad((last * last).sum(), x, create_graph=True)[0]

    compare(md.CPU(), ours, theirs, (ROWS, 3, 4), (3, 3))
