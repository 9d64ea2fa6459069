from dataclasses import dataclass

import h5py
import numpy as np
import pytest

import minidl as md
from minidl.graph import ops
from tests.solver.nets import assert_same_bits, regression, saved_iterations, solver, table


def diverged(training, total=2000):
    with pytest.raises(md.DivergenceError) as caught:
        training.solve(max_iter=total)
    assert all(np.isfinite(each.astype(np.float32)).all() for each in training.net.parameters.values())
    assert training.iteration == caught.value.iteration == len(training.history.loss)
    return caught.value


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_high_rate_is_named_wherever_calls_end(backend, accumulate, one_step_per_call):
    def training():
        return solver(regression(backend), md.SGD(3.0), accumulate=accumulate)

    first, until_then = training(), training()
    error = diverged(first)
    assert error.iteration > 5 and error.layer in ("ip1", "ip2", "loss")
    for part in (f"iteration {error.iteration}", repr(error.layer), "ranges from", "recent losses", "rate is too high"):
        assert part in str(error)
    until_then.solve(max_iter=error.iteration)
    assert_same_bits(first.net, until_then.net)
    one_step_per_call()
    assert str(diverged(until_then)) == str(error)


def test_unscaled_signals_through_convolutions_without_neurons(backend):
    rng = np.random.default_rng(0)
    layers = [
        md.MemoryData(name="train", data=[rng.normal(900, 300, (32, 1, 40)), np.arange(32) % 2], batch_size=8),
        md.Convolution(name="conv1", n_filter=4, kernel=5),
        md.Pooling(name="pool1", kernel=2),
        md.Convolution(name="conv2", n_filter=4, kernel=5),
        md.Pooling(name="pool2", kernel=2),
        md.InnerProduct(name="ip", output_dim=2),
        md.SoftmaxLoss(name="loss", bottoms=["ip", "label"]),
    ]
    error = diverged(solver(md.Net(layers, backend=backend), md.SGD(0.01, momentum=0.9)))
    assert error.layer in ("conv1", "conv2", "ip")
    assert "unscaled input" in str(error) and "md.Standardize" in str(error)


def test_unscaled_targets():
    data, target = table()
    error = diverged(solver(regression(data=[data, target * 1e4], neuron=None), md.SGD(0.01)))
    assert "standardize=True" in str(error)


@dataclass(frozen=True, kw_only=True)
class Risky(md.Layer):
    fault: str

    def forward(self, scope, x):
        if self.fault == "state":  # 10²⁰ times larger at each step, and the loss never reads it
            count = scope.state("count", (1,), 1.0)
            scope.update(count, count * 1e20)
        return {"forward": ops.log(x), "backward": ops.sqrt(x - x) + x, "state": x}[self.fault]


@dataclass(frozen=True, kw_only=True)
class Masked(md.Layer):
    def forward(self, scope, x):
        return x + ops.stop_gradient(ops.where(x > 0, ops.log(x), 0))


@pytest.mark.parametrize(
    ("fault", "iteration", "words"),
    [("forward", 0, ["forward pass", "logarithm"]), ("backward", 0, ["backward pass", "zero"]), ("state", 1, [])],
)
def test_the_first_layer_to_blame_is_named(backend, fault, iteration, words):
    data, _, first, *rest = regression().layers
    layers = [data, first, Masked(name="harmless"), Risky(name="risky", fault=fault), *rest]
    error = diverged(solver(md.Net(layers, backend=backend)), total=50)
    assert (error.iteration, error.layer) == (iteration, "risky")
    assert all(word in str(error) for word in words)


def test_an_overflow_in_the_very_last_update_is_found():
    error = diverged(solver(regression(data=table(scale=1e3), neuron=None), md.SGD(1e36)), total=1)
    assert error.iteration == 0 and "update of layer" in str(error)


@pytest.mark.parametrize("keep", [1, 3])
def test_a_bad_run_writes_nothing_infinite_and_prunes_nothing_good(tmp_path, keep):
    method = md.SGD(md.schedules.Staged({0: 0.05, 10: 100.0}))
    error = diverged(solver(regression(), method, snapshots=tmp_path, snapshot_every=1, keep=keep))
    assert error.iteration > 11 + keep
    assert set(range(11 - keep, 11)) <= set(saved_iterations(tmp_path))
    assert str(tmp_path / "iter_000010.h5") in str(error)
    for path in tmp_path.glob("*.h5"):
        with h5py.File(path) as file:
            names = []
            file.visit(names.append)
            assert all(np.isfinite(file[name]).all() for name in names if isinstance(file[name], h5py.Dataset))


def test_clipping_prevents_it():
    assert solver(regression(), md.SGD(3.0), clip_norm=0.1).solve(max_iter=200).loss.max() < 5


def test_a_run_that_soars_from_the_start_has_no_good_snapshot(tmp_path):
    unscaled = regression(data=table(scale=1000), neuron=None)
    message = str(diverged(solver(unscaled, md.SGD(0.1), snapshots=tmp_path, snapshot_every=1)))
    assert "last good snapshot" not in message and "had soared" in message


@pytest.mark.parametrize("last", [[0, 1, 2], [0, 1, 2, 1, 0]])
def test_a_bad_token_that_the_net_has_sliced_is_named_with_its_row(last):
    rows = [np.array(row) for row in ([0, 1, 2], [2, 2, 2], [1, 7, 2], last)]
    layers = [
        md.MemoryData(data=[rows], tops="data", batch_size=4),
        md.Slice(axis=1, points=[-1], tops=["before", "last"]),
        md.Embedding(name="vectors", n_token=3, output_dim=3),
        md.GlobalPooling(name="scores"),
        md.SoftmaxLoss(bottoms=["scores", "last"]),
    ]
    with pytest.raises(md.DivergenceError, match=r"row 2, the blob 'before' holds 7, but a token must be .* 0 to 2"):
        solver(md.Net(layers, "reference")).solve(max_iter=1)
