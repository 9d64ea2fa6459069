"""What `from_torch` and `to_torch` promise, besides the arithmetic of each operation."""

import copy
import subprocess
import sys

import numpy as np
import pytest

import minidl as md
from minidl.graph import Step, gradients
from minidl.graph.passes import optimized
from minidl.snapshots import file
from minidl.wiring import arrange, wire

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from tests.imported.against_torch import Calls, assert_close, check, predicting  # noqa: E402

F = nn.functional


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def small():
    def block(inputs):
        return nn.Sequential(nn.Conv1d(inputs, 4, 3, padding=1), nn.BatchNorm1d(4), nn.ReLU(inplace=True))

    return Calls(lambda self, x: self.fc(self.two(self.one(x)).mean(2)), one=block(2), two=block(4), fc=nn.Linear(4, 3))


def classifier(layer, x, backend="reference"):
    data = md.MemoryData(data=(np.asarray(x) if torch.is_tensor(x) else x, np.arange(len(x)) % 3), batch_size=len(x))
    return md.Net([data, layer, md.SoftmaxLoss(name="loss", bottoms=["model", "label"])], backend=backend)


def changed(net, solver):
    before = {name: net.parameters[name].copy() for name in net.parameters}
    solver.solve(max_iter=2)
    return {name.removeprefix("model/") for name in before if not np.array_equal(before[name], net.parameters[name])}


@pytest.mark.parametrize("training", [True, False])
def test_the_module_is_not_changed_and_its_mode_does_not_matter(training):
    module = small().train(training)
    module.two.eval()
    state, modes = copy.deepcopy(module.state_dict()), [part.training for part in module.modules()]
    x = torch.randn(9, 2, 8)
    generator = torch.get_rng_state()
    md.from_torch(module, x)
    assert torch.equal(generator, torch.get_rng_state())
    net = check(module, x)
    assert modes == [part.training for part in module.modules()]
    assert all(torch.equal(value, module.state_dict()[name]) for name, value in state.items())
    shapes = {f"model/{name}": value.shape for name, value in state.items() if "num_batches" not in name}
    assert {name: net.parameters[name].shape for name in net.parameters} == shapes


def test_later_changes_to_the_module_do_not_reach_the_layer():
    module, x = small().eval(), torch.randn(3, 2, 8)
    layer, expected = md.from_torch(module, x), module(x)
    module.fc.bias.data += 1
    assert_close(predicting(layer, x).predict(x.numpy()), expected)


def stochastic_depth(self, x):
    return x * x.new_empty(x.shape[0], 1, 1).bernoulli_(0.75).div_(0.75) if self.training else x


@pytest.mark.parametrize(
    ("noise", "alike"), [(nn.Dropout(0.25), ()), (nn.Dropout1d(0.25), (2,)), (Calls(stochastic_depth), (1, 2))]
)
def test_noise_acts_in_training_alone(noise, alike):
    x = np.ones((400, 6, 5), np.float32)
    layer = md.from_torch(Calls(lambda m, x: m.noise(x * m.w), noise=noise, w=nn.Parameter(torch.ones(6, 5))).eval(), x)
    layers = [md.MemoryData(data=(x, 0 * x), batch_size=400), layer, md.SquareLoss(bottoms=["model", "label"])]
    net = md.Net(layers, backend="reference")
    assert (net.predict(x) == 1).all()
    history = md.Solver(net, md.SGD(1.0, momentum=0)).solve(max_iter=1)
    assert history.loss[0] == pytest.approx(30 / 2 / 0.75, rel=0.1)
    step = net.parameters["model/w"][None]
    assert [axis for axis in (1, 2) if np.ptp(step, axis).max() < 1e-5] == list(alike)


def test_tied_weights_stay_tied_and_tokens_are_checked():
    module = Calls(lambda m, x: m.head(m.table(x).tanh()), table=nn.Embedding(7, 4, 2), head=nn.Linear(4, 7, False))
    module.head.weight = module.table.weight
    net = check(module, torch.randint(7, (9, 5)))
    assert list(net.parameters) == ["model/table.weight"]
    with pytest.raises(md.DataError, match="7"):
        net.predict({"x0": np.full((2, 5), 7)})


def test_requires_grad_fixes_that_parameter_alone_and_freeze_fixes_statistics_too():
    module, x = small(), torch.randn(9, 2, 8)
    module.one.requires_grad_(False)
    check(module, x)
    net = classifier(md.from_torch(module, x), x)
    moved = changed(net, md.Solver(net, md.AdamW(0.1, weight_decay=0.1)))
    assert {name for name in moved if name.startswith("one")} == {"one.1.running_mean", "one.1.running_var"}

    module.requires_grad_(True)
    net = classifier(md.from_torch(module, x), x)
    solver = md.Solver(net, md.SGD(0.1), freeze=["model/one*"])
    assert {name.partition(".")[0] for name in changed(net, solver)} == {"two", "fc"}
    module.train().one.eval()
    expected = F.cross_entropy(module(x), torch.arange(9) % 3).item()
    assert solver.history.loss[0] == pytest.approx(expected, rel=1e-5)


def test_decay_is_for_parameters_of_two_or_more_axes():
    x = torch.randn(6, 2, 8)
    net = classifier(md.from_torch(Calls(lambda m, x: 0 * m.inner(x), inner=small()), x), x)
    moved = changed(net, md.Solver(net, md.SGD(0.1, weight_decay=0.1)))
    assert {name for name in moved if "running" not in name} == {f"inner.{n}.weight" for n in ("one.0", "two.0", "fc")}


def test_output_cuts_the_model():
    module, x = small().eval(), torch.randn(3, 2, 8)
    module.fc = Calls(lambda self, x: x if x.sum() > 0 else x.sort()[0])  # after the cut, so it does not matter
    net = predicting(md.from_torch(module, x, output="one.1"), x)
    assert_close(net.predict(x.numpy()), module.one[:2](x))  # before the ReLU that overwrites it
    assert all(name.startswith("model/one.") for name in net.parameters)
    net = predicting(md.from_torch(module, x, name="body", output=["one", "two"]), x)
    assert_close(net.predict(x.numpy(), top="body/two"), module.two(module.one(x)))
    with pytest.raises(md.ConfigError, match=r"no submodule 'twoo'.*'two'"):
        md.from_torch(module, x, output="twoo")
    with pytest.raises(md.ConfigError, match="2 times"):
        md.from_torch(Calls(lambda m, x: m.act(m.act(x)), act=nn.Tanh()), x, output="act")


def test_several_inputs_and_outputs():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.mix = nn.Embedding(5, 3), nn.Linear(2, 3)

        def forward(self, signal, tokens, mask):
            y = self.mix(signal) + self.table(tokens).masked_fill(~mask[..., None], 0).sum(1)
            return {"scores": y, "absent": None, "length": mask.sum(1, keepdim=True)}

    inputs = torch.randn(9, 2), torch.randint(5, (9, 4)), torch.rand(9, 4) > 0.5
    layer = md.from_torch(Model(), inputs)
    assert (layer.bottoms, layer.tops) == (("signal", "tokens", "mask"), ("model/scores", "model/length"))
    check(Model(), *inputs)


def test_auxiliary_results_of_training_are_left_out():
    check(Calls(lambda m, x: (m.fc(x), x.sort()[0]) if m.training else m.fc(x), fc=nn.Linear(3, 2)), torch.randn(9, 3))


def test_a_buffer_may_be_replaced_but_other_state_may_not():
    def averaging(self, x):
        if self.training:
            self.average = 0.5 * self.average + self.fc.weight.detach().mean()
        return self.fc(x) + self.average

    x = torch.randn(9, 3)
    check(Calls(averaging, fc=nn.Linear(3, 2), average=nn.Buffer(torch.zeros(()))), x)
    with pytest.raises(md.ConfigError, match="average, which is no buffer"):
        md.from_torch(Calls(averaging, fc=nn.Linear(3, 2), average=torch.zeros(())), x)


def test_one_error_lists_all_that_is_unsupported():
    module = nn.Sequential()
    module.first = Calls(lambda self, x: x.sort(2)[0])
    module.lstm = nn.LSTM(6, 4, proj_size=2, batch_first=True)
    module.across = Calls(lambda self, x: x[0] - x[0].mean(0))
    module.half_of = Calls(lambda self, x: x.half().float())
    module.last = Calls(lambda self, x: torch.lgamma(x) if self.training else x)
    with pytest.raises(md.ConfigError) as raised:
        md.from_torch(module, torch.randn(2, 3, 6))
    for expected in ["sort, in first", "lstm (LSTM): proj_size", "mean, in across", "float16", "lgamma, in last"]:
        assert expected in str(raised.value)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, g: -g)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "branches on the values"),
        (lambda x: x @ x.T, "meet every other"),
        (lambda x: x.softmax(0), "mix rows"),
        (lambda x: x / len(x), "number of rows"),
        (lambda x: x * (1 / len(x)), "number of rows"),
        (lambda x: x * 2 if x.shape[0] > 4 else x, "number of rows"),
        (lambda x: torch.stack([row * n for n, row in enumerate(x)]), "number of rows"),
        (lambda x: x.T, "rows first"),
        (lambda x: x.view(3, -1).view(-1, 3).cumsum(1) + x.view(3, -1).cumsum(1).view(-1, 3), "mixing rows"),
        (lambda x: F.batch_norm(x, None, None, training=True), "depend on its batch"),
        (lambda x: x @ torch.ones(4, 4), "cannot trace"),
        (lambda x: None, "no tensor"),
        (lambda x: Reversed.apply(x), "gradient of Reversed"),
        (lambda x: x * np.random.rand(), "NumPy's random"),
    ],
)
def test_what_cannot_be_right_is_refused(function, message):
    with pytest.raises(md.ConfigError, match=message):
        md.from_torch(Calls(lambda self, x: function(x)), torch.randn(2, 3))


def test_a_count_of_steps_in_python_is_refused():
    def warming(self, x):
        self.steps += 1
        return x * min(1, self.steps / 100)

    with pytest.raises(md.ConfigError, match="changes the number 'steps'"):
        md.from_torch(Calls(warming, steps=0), torch.randn(2, 3))


def test_bad_arguments():
    x = torch.randn(2, 3)
    for module, example, message in [
        ("resnet18", x, "torch.nn.Module"),
        (nn.Tanh(), (2, 3), "a batch of input"),
        (nn.Bilinear(3, 3, 1), (x, torch.randn(4, 3)), "same rows"),
        (nn.LazyLinear(3), x, "lazy"),
    ]:
        with pytest.raises(md.ConfigError, match=message):
            md.from_torch(module, example)


def test_to_torch_changes_nothing_unless_all_fits():
    x = torch.randn(3, 2, 8)
    net, other = predicting(md.from_torch(small(), x), x), small()
    other.fc = nn.Linear(4, 5)
    before = other.one[0].weight.clone()
    with pytest.raises(md.ShapeError, match=r"fc.weight"):
        md.to_torch(net, other)
    assert torch.equal(before, other.one[0].weight)
    with pytest.raises(md.ConfigError, match="'model'"):
        md.to_torch(net, other, name="modle")


def test_a_batch_that_the_code_spells_out_takes_any_number_of_rows():
    module = Calls(lambda self, x: x.view(4, 2, 3).softmax(2).view(4, -1))
    x = torch.randn(4, 6)
    assert_close(predicting(md.from_torch(module, x), x).predict(x[:3].numpy()), module(x)[:3])


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolve = nn.Sequential(nn.Conv1d(2, 4, 3, 2), nn.BatchNorm1d(4), nn.AvgPool1d(3, 1, 1, False, False))
        self.gru = nn.GRU(4, 2, bidirectional=True)
        self.positions = nn.Parameter(torch.randn(20, 1, 4))
        self.encoder, self.head = nn.TransformerEncoderLayer(4, 2, 6, 0), nn.Linear(4, 3)

    def forward(self, x):
        y = self.gru(self.convolve(x).permute(2, 0, 1))[0]
        y = self.encoder(y + self.positions[: y.shape[0]])
        return self.head(y.mean(0) + y[-1])


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_rows_may_differ_in_size_from_the_example_and_from_each_other(backend):
    module, rows = Sequences().eval(), [torch.randn(2, length) for length in (30, 3, 16)]
    layer = md.from_torch(module, torch.randn(1, 2, 12))
    net = classifier(layer, [row.numpy() for row in rows], backend)
    expected = torch.cat([module(row[None]) for row in rows])
    assert_close(net.predict([row.numpy() for row in rows], top="model"), expected)
    assert np.isfinite(md.Solver(net, md.SGD(0.1)).solve(max_iter=2).loss).all()
    with pytest.raises(md.MinidlError):
        net.predict(np.zeros((1, 2, 60)))  # more than it has positions for


def test_a_size_that_takes_another_path_through_the_code_is_refused():
    module = Calls(lambda self, x: F.pad(x, (0, 1)) if x.shape[2] % 2 else x * 2)
    x = torch.randn(2, 3, 6)
    net = predicting(md.from_torch(module, x), x)
    assert (net.predict(np.ones((2, 3, 10))) == 2).all()
    with pytest.raises(md.MinidlError, match=r"test_torch\.py"):
        net.predict(np.ones((2, 3, 7)))


def test_a_saved_net_needs_no_pytorch_and_holds_its_weights_once(tmp_path):
    module, x = Calls(lambda m, x: m.fc(x * torch.arange(500)), fc=nn.Linear(500, 500)), torch.randn(3, 500)
    predicting(md.from_torch(module, x), x).save(tmp_path / "net.h5")
    assert sum(array.size for array in file.read(tmp_path / "net.h5").arrays.values()) == 500 * 502
    np.save(tmp_path / "x.npy", x.numpy())
    script = (
        "import sys; sys.modules['torch'] = sys.modules['onnx'] = None; import minidl as md, numpy as np; "
        f"net = md.load(r'{tmp_path}/net.h5', 'reference'); "
        f"np.save(r'{tmp_path}/y.npy', net.predict(np.load(r'{tmp_path}/x.npy')))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert_close(np.load(tmp_path / "y.npy"), module(x))


def test_a_run_resumes_exactly_from_a_fresh_import(tmp_path):
    module, x = nn.Sequential(small(), nn.Dropout()), torch.randn(6, 2, 8)

    def trained(steps, folder):
        net = classifier(md.from_torch(module, x), x)
        md.Solver(net, md.Adam(0.01), snapshots=tmp_path / folder).solve(max_iter=steps)
        return net.parameters

    trained(2, "broken")
    resumed, whole = trained(4, "broken"), trained(4, "whole")
    assert all(np.array_equal(resumed[name], whole[name]) for name in whole)
    assert md.from_torch(module, x) == md.from_torch(module, x) != md.from_torch(small(), x)


def test_an_imported_net_has_the_graph_of_the_declared_one():
    def work(*layers):
        layers = [md.Input(shape=(3, 12, 12)), *layers]
        graph = wire(arrange(layers, "train"), {"data": (3, 12, 12)}, training=True)
        found = gradients(md.ops.sum(graph.blobs["model"] ** 2), [each.blob for each in graph.learnt])
        step = optimized(Step(dict(zip(map(str, range(len(found))), found, strict=True)), graph.updates))
        return sorted(repr(blob.primitive) for blob in step.blobs() if blob.inputs)

    module = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(100, 2)
    )
    assert work(md.from_torch(module, torch.randn(2, 3, 12, 12))) == work(
        md.Convolution(n_filter=4, kernel=(3, 3)),
        md.BatchNorm(neuron="relu"),
        md.Pooling(kernel=2),
        md.InnerProduct(name="model", output_dim=2),
    )


def test_summary_and_profile_open_the_submodules():
    x = torch.randn(4, 2, 8)
    net = classifier(md.from_torch(small(), x), x, "cpu")
    lines = [{line.split()[0]: line.split()[1:] for line in net.summary(depth).splitlines()} for depth in range(3)]
    assert lines[0]["total"] == lines[1]["total"] == lines[2]["total"]
    assert list(lines[1])[2:6] == ["model/one", "model/two", "model/fc", "model"]
    assert lines[2]["model/two.0"][:6] == ["Conv1d", "(rows,", "4,", "8)", str(4 * 4 * 3 + 4), str(4 * 4 * 3 * 8)]
    timed = {timing[:2] for timing in net.profile(show=False, depth=1).timings}
    assert {("model/one", "forward"), ("model/two", "backward")} <= timed


@pytest.mark.parametrize("ends_in_softmax", [False, True])
def test_samples_have_dropout_and_the_statistics_of_testing(ends_in_softmax):
    def forward(self, x):
        y = self.drop(self.norm(x))
        return y.softmax(1) if ends_in_softmax and not self.training else y

    x = torch.rand(4, 8) + 1
    net = predicting(md.from_torch(Calls(forward, norm=nn.BatchNorm1d(8), drop=nn.Dropout(0.5)), x), x)
    draws = net.predict(x.numpy(), samples=3)
    assert not np.allclose(draws[0], draws[1])
    np.testing.assert_allclose(draws.sum(2) if ends_in_softmax else np.where(draws, draws / 2 / x.numpy(), 1), 1, 1e-3)
