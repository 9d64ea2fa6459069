"""Small nets on the reference backend."""

import numpy as np

import minidl as md


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def rows(*arrays, name="rows", batch_size=4, **options):
    options.setdefault("tops", ["data", "label"][: len(arrays)])
    return md.MemoryData(name=name, data=list(arrays), batch_size=batch_size, **options)


def net(*layers, backend="reference", **options):
    return md.Net(layers, backend, **options)


def through(x, *layers, **options):
    """What the layers make of the rows `x`."""
    return net(md.Input(name="data", shape=np.shape(x)[1:]), *layers, **options).predict(np.asarray(x))


def head(classes=3, label="label"):
    return [
        md.InnerProduct(name="ip", output_dim=classes),
        md.SoftmaxLoss(name="loss", bottoms=["ip", label]),
        md.Accuracy(name="accuracy", bottoms=["ip", label]),
    ]


def score(layer, *arrays, **options):
    """The report of one loss or metric on these bottoms."""
    return net(rows(*arrays, tops=layer.bottoms, phase="test"), layer, **options).evaluate()
