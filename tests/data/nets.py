"""Small nets on the reference backend, through the public interface alone."""

import h5py
import numpy as np

import minidl as md


def rows(count=200, seed=0):
    """Three columns, of which the first gives the class."""
    x = np.random.default_rng(seed).normal(size=(count, 3)).astype(np.float32)
    return x, (x[:, 0] > 0).astype(int)


def saved(path, x, y, columns=None, **storage):
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=x, **storage)
        file["label"] = y
        if columns is not None:
            file["data"].attrs["columns"] = list(columns)
    return path


def source(data, **options):
    """A data layer for `(x, y)`, or for files."""
    options = {"name": options.get("phase") or "train", "batch_size": 20, **options}
    return md.MemoryData(data=data, **options) if isinstance(data, tuple) else md.HDF5Data(source=data, **options)


def classifier(*first, outputs=2, ignore_label=None, backend="reference", **options):
    scores = md.InnerProduct(name="scores", output_dim=outputs)
    loss = md.SoftmaxLoss(name="loss", bottoms=["scores", "label"], ignore_label=ignore_label)
    return md.Net([*first, scores, loss], backend=backend, **options)


def trained(net, iterations=10, **options):
    md.Solver(net, md.SGD(0.5), progress=False, **options).solve(max_iter=iterations)
    return net


def weights(net):
    return np.asarray(net.parameters["scores/weight"]).tolist()


def values(layer, top="data"):
    """What a net gets from a data layer."""
    return np.concatenate([chunk.arrays[top] for chunk in layer.dataset([top]).chunks(1000)])
