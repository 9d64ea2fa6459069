"""Whole nets train to the same bits on any number of threads."""

import numpy as np
import pytest

import minidl as md
from tests.net.small import head, net, noise, rows


def images():
    return noise(40, 3, 19, 17), [
        md.Convolution(n_filter=24, kernel=(3, 3), pad=1),
        md.BatchNorm(neuron="relu"),
        md.Convolution(n_filter=40, kernel=(3, 3), pad=1, neuron="relu"),
        md.Pooling(kernel=(2, 2)),
        md.Dropout(ratio=0.3),
    ]


def mixed_sizes():
    return [noise(4, 40 + 7 * row % 90, seed=row) for row in range(40)], [
        md.Convolution(n_filter=32, kernel=(5,), pad=2),
        md.BatchNorm(neuron="relu"),
        md.LSTM(output_dim=24, bidirectional=True),
        md.GlobalPooling(),
    ]


def attention():
    return noise(40, 32, 37), [md.Transformer(n_head=4, hidden_dim=48, dropout=0.1), md.GlobalPooling()]


def table():
    return noise(300, 777), [md.InnerProduct(output_dim=500), md.BatchNorm(neuron="relu"), md.Dropout(ratio=0.5)]


def volumes():
    return noise(6, 1, 20, 22, 18), [md.models.UNet(output_dim=3, rank=3, depth=2, n_filter=16), md.GlobalPooling()]


def trained(kind, batch_size, threads, total, folder=None):
    x, body = kind()
    data = rows(x, np.arange(len(x)) % 3, batch_size=batch_size)
    built = net(data, *body, *head(), backend=md.CPU(threads=threads))
    history = md.Solver(built, md.Adam(0.01), clip_norm=1, snapshots=folder, progress=False).solve(total)
    found = {"loss": history.loss, "predictions": built.predict(x[:5]), "one": built.predict(x[:1]), **built.parameters}
    return {name: each.tobytes() for name, each in found.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "batch_size"), [(images, 13), (mixed_sizes, 21), (attention, 7), (table, 131), (volumes, 3)]
)
def test_the_bits_are_the_same_and_a_run_resumes_on_another_count(kind, batch_size, tmp_path):
    expected = trained(kind, batch_size, 1, 4)
    trained(kind, batch_size, 5, 2, tmp_path)
    for threads, folder in (2, tmp_path), (5, None), (16, None), (64, None):
        found = trained(kind, batch_size, threads, 4, folder)
        assert [name for name in expected if found[name] != expected[name]] == [], threads
