"""What `sequence_cases` cannot show: masks, dropout, blocks of queries, and whole nets on rows of different sizes."""

import math

import numpy as np
import pytest

import minidl as md
from minidl.graph import ROWS, Blob, Step, gradients, ops
from minidl.graph.passes import optimized
from minidl.graph.primitives import Feed, Uniform
from minidl.layers import dot_product
from minidl.testing import Trial
from tests.backends_under_test import on_each_backend
from tests.export.runtime import opened
from tests.solver.nets import assert_same_bits
from tests.solver.processes import finish
from tests.solver.test_ranks import job, needs_mpi, reports

random = np.random.default_rng(0)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(dot_product, "MOST_SCORES", 0)
    monkeypatch.setattr(dot_product, "QUERY_BLOCK", 4)


def attended(backend, arrays, **options):
    """The result, and the gradients of the sum of its squares. A mask of two axes is the same for all rows."""
    rows, uniform = len(arrays[0]), lambda shape: Blob(Uniform(tuple(shape), int(shape[2])))
    blobs = [Blob(Feed((ROWS, *x.shape[1:]), str(n))) if x.ndim == 4 else ops.constant(x) for n, x in enumerate(arrays)]
    y = dot_product.attend(*blobs[:3], mask=(*blobs[3:], None)[0], uniform=uniform, **options)
    step = Step({str(n): each for n, each in enumerate([y, *gradients(ops.sum(y * y), blobs)])})
    found = backend.compile(step, rows).run(
        {name: np.float32(arrays[int(name)][None]) for name in step.feeds()}, 1, rows
    )
    return [found[name][0] for name in step.outputs]


@on_each_backend
@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize("mask_shape", [(10, 7), (2, 1, 1, 7)])
def test_a_mask_acts_as_pytorchs_and_gets_its_gradient(backend, in_blocks, mask_shape, request):
    torch = pytest.importorskip("torch")
    if in_blocks:
        request.getfixturevalue("small_blocks")
    arrays = [random.normal(size=shape) for shape in [(2, 3, 10, 5), (2, 3, 7, 5), (2, 3, 7, 6), mask_shape]]
    arrays[3][1] = arrays[3][..., 2] = -math.inf  # the first leaves some queries no key
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    y = torch.nn.functional.scaled_dot_product_attention(*tensors, scale=0.7)
    expected = [y.detach(), *torch.autograd.grad((y * y).sum(), tensors)]
    for ours, theirs in zip(attended(backend, arrays, scale=0.7), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4, equal_nan=False)


@on_each_backend
def test_dropout_is_the_same_in_blocks_and_on_each_backend(backend, request):
    arrays = [random.normal(size=(2, 2, n, 3)) for n in (10, 9, 9)]
    expected = attended(md.Reference(), arrays, dropout=0.4, causal=True)
    request.getfixturevalue("small_blocks")
    for ours, theirs in zip(attended(backend, arrays, dropout=0.4, causal=True), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_dropout_drops_each_weight_by_itself_and_has_its_gradient():
    arrays = [np.zeros((4, 2, 101, 1)), np.zeros((4, 2, 100, 1)), np.broadcast_to(np.eye(100), (4, 2, 100, 100))]
    weights = attended(md.Reference(), arrays, dropout=0.3)[0] * 100
    np.testing.assert_allclose(np.unique(weights), [0, 1 / 0.7], rtol=1e-6)
    dropped = weights == 0
    assert dropped.mean() == pytest.approx(0.3, abs=0.01)
    for axis in range(4):
        assert (dropped & np.roll(dropped, 1, axis)).mean() == pytest.approx(0.3**2, abs=0.01)
    squares = dropped & np.roll(dropped, 1, 2)
    assert (squares & np.roll(squares, 1, 3)).mean() == pytest.approx(0.3**4, abs=0.003)
    md.testing.check_layer(md.Attention(name="a", n_head=2, dropout=0.3), (2, 4, 6), backends=[])


def test_long_attention_never_holds_all_scores():
    x = Blob(Feed((ROWS, 1, 4000, 8), "x"))
    y = dot_product.attend(x, x, x, causal=True, dropout=0.1, uniform=lambda shape: Blob(Uniform(tuple(shape), 0)))
    step = optimized(Step({"y": y, "gradient": gradients(ops.sum(y * y), [x])[0]}))
    assert max(math.prod(abs(size) for size in blob.shape) for blob in step.blobs()) < 4000**2 / 20


@on_each_backend
@pytest.mark.parametrize("layer", [md.InstanceNorm(name="n"), md.GroupNorm(name="n", n_group=2)], ids=str)
def test_a_large_offset_does_not_change_a_norm(layer, backend):
    x = random.integers(-8, 8, (2, 4, 300)) / 4
    near, far = (Trial(layer, [x + offset], True).run(backend) for offset in (0, 2**20))
    for name in near:
        np.testing.assert_allclose(far[name], near[name], atol=1e-4, err_msg=name)


def test_sinusoids_stay_accurate_in_a_long_row():
    net = md.Net([md.Input(shape=(2, 20_000)), md.Positions(kind="sinusoid")], backend="cpu")
    times = np.arange(20_000)
    np.testing.assert_allclose(net.predict(np.zeros((1, 2, 20_000)))[0], [np.sin(times), np.cos(times)], atol=2e-3)


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (md.LSTM(output_dim=2), (30,), "md.Channels"),
        (md.GRU(output_dim=2), (2, 5, 6), r"needs \(rows, channels, time\)"),
        (md.Attention(n_head=4), (6, 5), "n_head=4 does not divide its 6 channels"),
        (md.GroupNorm(n_group=4), (6, 5), "n_group=4 does not divide its 6 channels"),
    ],
)
def test_a_shape_that_does_not_fit_is_explained(layer, shape, message):
    with pytest.raises(md.ShapeError, match=message):
        md.Net([md.Input(shape=shape), layer])


def tokens(count=14):
    random = np.random.default_rng(1)
    return [random.integers(9, size=length) for length in 1 + np.arange(count) * 5 % 11], np.arange(count) % 2


def everything(backend="cpu", data=None, dropout=0.2):
    layers = [
        md.MemoryData(data=data or tokens(), batch_size=7),
        md.Embedding(n_token=9, output_dim=6),
        md.Positions(),
        md.Transformer(n_head=2, hidden_dim=5, causal=True, dropout=dropout),
        md.GroupNorm(n_group=2),
        md.LSTM(output_dim=3, bidirectional=True),
        md.Positions(kind="sinusoid"),
        md.GRU(name="each", output_dim=4, bidirectional=True),
        md.InstanceNorm(eps=0.01),
        md.Attention(bottoms=["each", "instancenorm1"], n_head=1),
        md.RNN(name="scores", output_dim=1, bidirectional=True, output="last"),
        md.SoftmaxLoss(bottoms=["scores", "label"]),
    ]
    return md.Net(layers, backend=backend)


def solver(**options):
    return md.Solver(everything(), md.SGD(0.1, momentum=0.9), progress=False, **options)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.slow
@on_each_backend
def test_a_step_on_mixed_lengths_is_the_mean_of_the_steps_on_each_row(backend):
    def stepped(backend, data, start=None):
        net = everything(backend, data, dropout=0)
        if start is not None:
            net.load_weights(start | {"positions1/weight": start["positions1/weight"][: len(data[0][0])]})
        before = {name: value.copy() for name, value in net.parameters.items()}
        md.Solver(net, md.SGD(1, momentum=0), progress=False).solve(max_iter=1)
        return before, {name: value - before[name] for name, value in net.parameters.items()}

    rows, labels = tokens(7)
    start, found = stepped(backend, (rows, labels))
    for row, label in zip(rows, labels, strict=True):
        for name, step in stepped("reference", (np.stack([row] * 7), [label] * 7), start)[1].items():
            found[name][: len(step)] -= step / 7
    assert max(abs(left).max() for left in found.values()) < 2e-5


@pytest.mark.slow
def test_a_run_resumes_exactly_and_exports_with_a_free_length(tmp_path):
    whole = solver()
    whole.solve(max_iter=6)
    for total in 3, 6:
        (resumed := solver(snapshots=tmp_path / "run")).solve(max_iter=total)
    assert_same_bits(dict(resumed.net.parameters), dict(whole.net.parameters))

    rows, net = tokens()[0], md.load(tmp_path / "run")
    pytest.importorskip("onnx")
    net.export(tmp_path / "m.onnx", shapes={"data": (None,)})
    _, session = opened((tmp_path / "m.onnx").read_bytes())
    dtype = {"tensor(float)": np.float32, "tensor(int32)": np.int32, "tensor(int64)": np.int64}
    for row, expected in zip(rows, net.predict(rows), strict=True):
        (found,) = session.run(None, {"data": row[None].astype(dtype[session.get_inputs()[0].type])})
        np.testing.assert_allclose(found[0], expected, atol=1e-5)


@needs_mpi
@pytest.mark.slow
def test_ranks_give_the_result_of_one_process(tmp_path):
    script = """
        from tests.layers.test_sequences import solver
        (ranks := solver(communicator=world)).solve(max_iter=4)
        report(dict(ranks.net.parameters))
    """
    finish(job(2, script, tmp_path))
    (alone := solver()).solve(max_iter=4)
    for name, value in reports(tmp_path, 2)[0].items():
        np.testing.assert_allclose(value, alone.net.parameters[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("wrong", [9, -1, 2.5])
def test_a_value_that_is_no_token_is_refused_with_its_row(wrong):
    rows, labels = tokens()
    rows[3] = np.array([1, wrong, 2])
    with pytest.raises(md.DataError, match="row 3"):
        everything("reference").predict(rows)
    with pytest.raises(md.DataError, match="row 3"):
        md.Solver(everything("reference", (rows, labels)), md.SGD(0.1), progress=False).solve(max_iter=2)


@pytest.mark.parametrize("wrong", [3, 6, -2])
def test_a_computed_value_that_is_no_token_gives_no_result(wrong):
    net = md.Net([md.Input(shape=(1,)), md.Power(scale=0.5), md.Embedding(n_token=3, output_dim=1, weight_init=7)])
    assert net.predict(np.array([[4]])) == 7
    with pytest.raises(md.DataError, match=r"row 1.*embedding1"):
        net.predict(np.array([[4], [wrong]]))


def test_a_computed_value_that_is_no_class_has_no_one_hot_row():
    net = md.Net([md.Input(shape=(1,)), md.Power(scale=0.5), md.OneHot(n_class=3)], "reference")
    assert net.predict(np.array([[4]])).tolist() == [[0, 0, 1]]
    with pytest.raises(md.DataError, match=r"row 1.*onehot1"):
        net.predict(np.array([[4], [6]]))


def test_learnt_positions_reach_to_the_longest_training_row(tmp_path):
    everything("reference").save(tmp_path / "m.h5")
    for net in everything("reference"), md.load(tmp_path / "m.h5", backend="reference"):
        assert net.parameters["positions1/weight"].shape == (11, 6)
        assert net.predict([np.ones(11), np.ones(2)]).shape == (2, 2)
        with pytest.raises(md.DataError, match=r"row 1.*11 positions"):
            net.predict([np.ones(2), np.ones(12)])
        with pytest.raises(md.DataError, match="11 positions"):
            net.predict(np.ones((2, 12)))
