"""Published recipes on public data reach what other frameworks reach. All of MNIST is in test_examples.py."""

import numpy as np
import pytest

import minidl as md

pytestmark = pytest.mark.slow


def data_layers(path, rows, batch_size):
    with np.load(path) as saved:
        return [
            md.MemoryData(
                name=phase,
                data=[saved[f"{phase}_{rows}"], saved[f"{phase}_labels"]],
                batch_size=batch_size,
                phase=phase,
            )
            for phase in ("train", "test")
        ]


def head(n_classes, metric=md.Accuracy, **loss):
    return [
        md.InnerProduct(name="scores", output_dim=n_classes),
        md.SoftmaxLoss(name="loss", bottoms=["scores", "label"], **loss),
        metric(name="metric", bottoms=["scores", "label"]),
    ]


def score(layers, method, iterations, classes=None):
    net = md.Net(layers, backend="cpu", classes=classes)
    md.Solver(net, method, progress=False).solve(max_iter=iterations)
    report = net.evaluate()
    print(report)
    return report["metric"]


def test_ecg5000_with_a_1d_lenet(public_data):
    layers = [
        *data_layers(public_data / "ucr" / "ECG5000.npz", "signals", 64),
        md.Convolution(name="conv1", n_filter=20, kernel=5),
        md.Pooling(name="pool1", kernel=2),
        md.Convolution(name="conv2", n_filter=50, kernel=5),
        md.Pooling(name="pool2", kernel=2),
        md.InnerProduct(name="ip1", output_dim=500, neuron="relu"),
        *head(5),
    ]
    method = md.SGD(md.schedules.Inv(0.01, gamma=1e-4, power=0.75), momentum=0.9, weight_decay=5e-4)
    assert score(layers, method, 600, classes=[1, 2, 3, 4, 5]) >= 0.93


def test_ford_a_with_a_fully_convolutional_net(public_data):
    layers = data_layers(public_data / "ucr" / "FordA.npz", "signals", 16)
    for index, (n_filter, kernel) in enumerate([(128, 8), (256, 5), (128, 3)]):
        layers += [
            md.Convolution(name=f"conv{index}", n_filter=n_filter, kernel=kernel, pad="same", bias=False),
            md.BatchNorm(name=f"norm{index}", neuron="relu"),
        ]
    layers += [md.GlobalPooling(name="mean"), *head(2)]
    assert score(layers, md.Adam(md.schedules.Cosine(1e-3, 2250)), 2250, classes=[-1, 1]) >= 0.895


def test_vessel_mnist_3d(public_data):
    layers = data_layers(public_data / "medmnist" / "vesselmnist3d.npz", "images", 16)
    layers += [md.Rescale(name="voxels", scale=1 / 255)]
    for n_filter in (16, 32, 64):
        layers += [
            md.Convolution(name=f"conv{n_filter}", n_filter=n_filter, kernel=(3, 3, 3), pad=1, neuron="relu"),
            md.Pooling(name=f"pool{n_filter}", kernel=2),
        ]
    layers += [md.Dropout(name="drop", ratio=0.5), *head(2, md.AUC, class_weights=[1, 8])]
    assert score(layers, md.Adam(1e-3), 800) >= 0.87
