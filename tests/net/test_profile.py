import io
import sys

import numpy as np
import pytest

import minidl as md


def small_net(backend):
    rows = np.ones((8, 2, 30)), np.arange(8) % 3
    layers = [
        md.MemoryData(name="rows", data=rows, batch_size=4),
        md.Convolution(name="conv", n_filter=6, kernel=(5,)),
        md.BatchNorm(name="norm"),
        md.InnerProduct(name="scores", output_dim=3),
        md.SoftmaxLoss(name="loss", bottoms=["scores", "label"]),
    ]
    return md.Net(layers, backend=backend)


def test_a_profile_covers_each_layer_and_changes_nothing(capsys):
    net = small_net("cpu")
    before = dict(net.parameters)
    found = net.profile()
    timings = {(each.layer, each.part): each for each in found.timings}
    assert set(timings) >= {(name, part) for name in ["conv", "norm", "scores"] for part in ["forward", "backward"]}
    assert sum(each.share for each in found.timings) == pytest.approx(1)
    forward = timings["conv", "forward"]
    assert forward.gflops * forward.milliseconds * 1e6 == pytest.approx(2 * 4 * 26 * 6 * 2 * 5)
    assert "GFLOP/s" in capsys.readouterr().out
    assert all(np.array_equal(net.parameters[name], value) for name, value in before.items())


def test_another_backend_says_which_one_can_profile():
    with pytest.raises(md.BackendError, match='backend="cpu"'):
        small_net("reference").profile()


def test_tables_show_as_tables_in_a_notebook():
    pretty, net = pytest.importorskip("IPython.lib.pretty").pretty, small_net("cpu")
    for table in (net.summary(), net.profile(show=False), net.evaluate((np.ones((2, 2, 30)), [0, 1]))):
        assert pretty(table) == str(table) and "\n" in str(table)
    assert "\n" not in pretty(net.profile())  # which has printed its table


def test_a_summary_is_still_text_and_can_be_printed_in_any_code_page(monkeypatch):
    net = md.Net([md.MemoryData(data=[[np.ones((1, 3)), np.ones((1, 5))]], tops=["data"], batch_size=2), md.Identity()])
    assert isinstance(net.summary(), str) and repr(net.summary()) == net.summary() and "≤5" in net.summary()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1250"))
    assert b"<=5" in net.summary().encode("cp1250")
