"""A model's integers are exact, or else the model or the row is refused."""

import numpy as np
import pytest

import minidl as md
from tests.backends_under_test import on_each_backend

torch = pytest.importorskip("torch")

from tests.imported.against_torch import Calls, predicting  # noqa: E402

F = torch.nn.functional
W = torch.tensor([[3, 1], [7, -5], [11, 2], [1, 9]])
ODD = 2**25 + 1  # float32 cannot hold it
EXAMPLE = torch.arange(12).reshape(3, 4) % 4


def imported(function, backend="reference", example=EXAMPLE):
    return predicting(md.from_torch(Calls(lambda self, x: function(x)), example), example, backend=backend)


def test_integers_are_exact_or_refused():
    x = torch.tensor([[2**24 + 1, -(2**27) - 3], [5, 2**26 + 7]])
    net = predicting(md.from_torch(Calls(lambda self, x: (x + 1) // 3 + x % 2), x), x)
    assert net.predict(x.numpy()).tolist() == ((x + 1) // 3 + x % 2).tolist()
    hashing = predicting(md.from_torch(Calls(lambda self, x: x * 1_000_003 % 97), x), x % 100)
    assert hashing.predict([[-400, 500]]).tolist() == [[-400 * 1_000_003 % 97, 500 * 1_000_003 % 97]]
    for built, bad in [(net, 2**31), (net, 0.5), (hashing, 5000)]:
        with pytest.raises(md.DataError, match=r"row 0.*exact within"):
            built.predict([[1, bad]])


EXACT = {
    "matmul": (lambda x: x @ W, 2**24),
    "with a vector": (lambda x: x @ W[:, 0], 2**24),
    "linear": (lambda x: F.linear(x, W.T, W[0]), 2**23),
    "a row with itself": (lambda x: torch.einsum("ri,ri->r", x, x), 2**14),
    "a trace": (lambda x: torch.einsum("rii->r", x.reshape(-1, 2, 2)), 2**27),
    "three operands": (lambda x: torch.einsum("ri,ij,kj->rk", x, W, W), 2**20),
    "large weights": (lambda x: x @ (W * 1_000_001), 16),
    "maximum": (lambda x: torch.minimum(torch.maximum(x, x.flip(1)), x + 3), 2**29),
    "truth times a number": (lambda x: (x > 0) * ODD, 9),
    "truth plus an integer": (lambda x: x + (x > 0), 2**29),
    "truth or a number": (lambda x: torch.where(x > 0, x > 5, ODD), 9),
    "a huge bound": (lambda x: x.clamp(max=2**63 - 1) * (x < 2**40), 2**29),
    "a huge filler": (lambda x: torch.where(x >= x[:, :1], x, 2**63 - 1).amin(1), 2**29),
}


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", EXACT)
def test_no_integer_is_rounded_on_the_way(name, backend):
    function, bound = EXACT[name]
    x = np.random.default_rng(0).integers(1 - bound, bound, (50, 4))
    assert imported(function, backend).predict(x).tolist() == function(torch.tensor(x)).tolist()


def test_a_row_whose_product_would_overflow_is_refused():
    with pytest.raises(md.DataError, match=r"row 0.*exact within"):
        imported(lambda x: x @ W).predict([[2**28] * 4])


def test_a_true_quotient_keeps_a_huge_divisor():
    np.testing.assert_allclose(imported(lambda x: x / 2**40).predict(EXAMPLE.numpy()), EXAMPLE.numpy() / 2**40, 1e-6)


REFUSED = {
    "a computed exponent": (lambda x: 3**x, "exponent must be one fixed number"),
    "a convolution": (lambda x: F.conv1d(x[:, None], W.T[:, None]), "conv1d of integers"),
    "an average": (lambda x: F.avg_pool2d(x.reshape(-1, 1, 2, 2), 2), "avg_pool2d of integers"),
    "a hash": (lambda x: x * 2_654_435_761 % 1000, "integer constant of 2,147,483,647 or more"),
    "a hash of a position": (lambda x: (x.float().argmax(1) + 2**40) % 7, "integer constant"),
    "a huge constant as a float": (lambda x: x.float() / torch.tensor(2**32), "integer constant"),
    "factors that are huge together": (lambda x: x * 2_000_000 * 2000 % 7, "even for inputs of 1"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_model_that_cannot_be_exact_is_refused(name):
    function, message = REFUSED[name]
    with pytest.raises(md.ConfigError, match=message):
        imported(function)


TABLE = torch.arange(1.0, 17).reshape(4, 4)
LOOKUPS = {
    "a table": lambda at: TABLE[at],
    "its second axis": lambda at: TABLE[:, at].transpose(0, 1),
    "two axes": lambda at: TABLE[at[:, :1], at[:, 1:]],
    "gather": lambda at: (at * 0.5 + 1).gather(1, at),
    "one for each row": lambda at: (at * 0.5 + 1)[torch.arange(at.shape[0]), at[:, 1]],
    "a table of integers": lambda at: W[at],
    "integers that become floats": lambda at: W[at] * 0.5,
    "gather among integers": lambda at: (at + 1).gather(1, at),
    "before a comparison": lambda at: (TABLE[at] > 5).float(),
    "before an argmax": lambda at: TABLE[at].argmax(1),
    "one-hot": lambda at: F.one_hot(at, 4).float(),
}


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_out_of_range_is_refused_with_its_row(name, backend):
    at = np.array([[0, 3, 1, 2], [0, 4, 1, 2], [3, -5, 1, 2], [3, 0, 0, 3]])
    net = imported(LOOKUPS[name], backend)
    np.testing.assert_array_equal(net.predict(at[::3]), LOOKUPS[name](torch.tensor(at[::3])))
    for wrong in (1, 2):
        with pytest.raises(md.DataError, match=r"row 1.*index out of range"):
            net.predict(at[[0, wrong, 3]])


@on_each_backend
def test_one_row_alone_is_refused_too(backend):
    net = imported(LOOKUPS["a table of integers"], backend)
    for _ in range(2):  # the second call takes the quick way
        assert net.predict(np.array([[3, 0, 0, 3]])).tolist() == [W[[3, 0, 0, 3]].tolist()]
        with pytest.raises(md.DataError, match=r"row 0.*index out of range"):
            net.predict(np.array([[3, 0, 4, 3]]))


FROM_FLOATS = {
    "a cast": (lambda x: x.long(), 2.0**30, 2.0**31),
    "a cast and back": (lambda x: (x * 1000).long() * 0.5, 2.0**20, 2.0**22),
    "a hash": (lambda x: x.long() * 1_000_003 % 97, 500.5, 5000),
    "a sum": (lambda x: x.long().sum(1), 2.0**28, 2.0**29),
}


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", FROM_FLOATS)
def test_integers_made_from_floats_are_exact_or_refused(name, backend):
    function, fits, too_large = FROM_FLOATS[name]
    net, x = imported(function, backend, EXAMPLE / 2), np.float32([[fits] * 4, [-fits] * 4, [too_large] * 4])
    assert net.predict(x[:2]).tolist() == function(torch.tensor(x[:2])).tolist()
    with pytest.raises(md.DataError, match=r"row 2.*huge values"):
        net.predict(x)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_infinity_may_be_made_an_integer_and_discarded(backend):
    def bucket(x):
        return torch.where(x < 2, x.long(), 2 + x.log().long())

    x = np.float32([[0, 1, 9, 500]])
    assert imported(bucket, backend, EXAMPLE / 2).predict(x).tolist() == bucket(torch.tensor(x)).tolist()


def test_a_hash_of_a_cast_leaves_the_inputs_their_range():
    def function(x):
        return x + (x % 5 * 0.5).long() * 1_000_003 % 97

    x = np.array([[2**21 + 1, 4, -7, 0]])
    assert imported(function).predict(x).tolist() == function(torch.tensor(x)).tolist()


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_training_stops_at_an_index_out_of_range_and_names_its_row(backend):
    module = Calls(lambda self, x: self.linear(F.one_hot(x[:, 0], 4).float()), linear=torch.nn.Linear(4, 1))
    x = np.ones((16, 4), int)
    x[11, 0] = 4
    data = md.MemoryData(data=[x, np.ones((16, 1))], batch_size=4, shuffle=False)
    net = md.Net([data, md.from_torch(module, EXAMPLE), md.SquareLoss(bottoms=["model", "label"])], backend)
    with pytest.raises(md.DivergenceError, match=r"(?s)iteration 2.*row 11, that layer met an index out of range"):
        md.Solver(net, md.SGD(0.01)).solve(max_iter=4)


@on_each_backend
def test_the_padding_of_a_short_row_is_no_index(backend):
    module = Calls(lambda self, x: W[x - 5].sum(1))  # the zeros of padding would be out of range
    rows = [np.array([5, 8, 6, 7, 5]), np.array([7, 6])]
    net = md.Net([md.MemoryData(data=[rows], tops=["data"], batch_size=2), md.from_torch(module, EXAMPLE + 5)], backend)
    assert net.predict(rows).tolist() == [module(torch.tensor(x[None]))[0].tolist() for x in rows]
    with pytest.raises(md.DataError, match=r"row 1.*index out of range"):
        net.predict([rows[0], np.array([7, 0])])


def test_an_export_marks_the_row_too(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    imported(function := LOOKUPS["integers that become floats"]).export(tmp_path / "net.onnx")
    session, at = runtime.InferenceSession(tmp_path / "net.onnx"), np.int32([[0, 3, 1, 2], [0, 4, 1, 2]])
    (y,) = session.run(None, {"data": at})
    np.testing.assert_array_equal(y[0], function(torch.tensor(at[:1]))[0])
    assert np.isnan(y[1]).all()
