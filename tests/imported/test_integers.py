"""A model's integers are exact, or else the model or the row is refused."""

import numpy as np
import pytest

import minidl as md

torch = pytest.importorskip("torch")

from tests.imported.against_torch import Calls, predicting  # noqa: E402

F = torch.nn.functional
W = torch.tensor([[3, 1], [7, -5], [11, 2], [1, 9]])
ODD = 2**25 + 1  # float32 cannot hold it
EXAMPLE = torch.arange(12).reshape(3, 4) % 4


def imported(function, backend="reference"):
    return predicting(md.from_torch(Calls(lambda self, x: function(x)), EXAMPLE), EXAMPLE, backend=backend)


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
