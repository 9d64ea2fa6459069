"""Small models written as text, and ONNX Runtime's results for them."""

import numpy as np
import pytest

import minidl as md

onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def model(nodes, shape="N, 4, 7, 6", opset=20, more="", **arrays):
    """From `x` to `y`. In `arrays`, a tuple is the shape of random weights."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "own" : 1]>'
    found = onnx.parser.parse_model(f"{header} model (float[{shape}] x) => (float[] y) {{ {nodes} }} {more}")
    random = np.random.default_rng(0)
    for name, value in arrays.items():
        value = np.asarray(random.normal(size=value) / 2 if isinstance(value, tuple) else value)
        value = value.astype(np.float32) if value.dtype == float else value
        found.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    return found


def saved(found, folder):
    (folder / "model.onnx").write_bytes(found.SerializeToString())
    return folder / "model.onnx"


def expected(path, *inputs):
    """The first output. If the file fixes its batch, the rows go in batches of that many."""
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    settings.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = runtime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    names, batch = [each.name for each in session.get_inputs()], session.get_inputs()[0].shape[0]
    batch = batch if isinstance(batch, int) else len(inputs[0])
    feeds = [
        {n: x[at : at + batch] for n, x in zip(names, inputs, strict=True)} for at in range(0, len(inputs[0]), batch)
    ]
    return np.concatenate([session.run(None, each)[0] for each in feeds])


def assert_close(found, wanted, tolerance=1e-4):
    assert np.shape(found) == np.shape(wanted)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


def rows(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def check(path, x=None, backend="reference"):
    net = md.load(path, backend)
    x = rows(6, *net.layers[0].shape) if x is None else x
    assert_close(net.predict(x), expected(path, x))
    return net


def learner(path, x, target, backend="reference", **options):
    data = md.MemoryData(data=[x, target], batch_size=len(x), shuffle=False)
    weight = 1 / target[0].size
    return md.Net(
        [data, md.from_onnx(path, **options), md.SquareLoss(bottoms=["model", "label"], weight=weight)], backend
    )


def check_learning(path, x, backend="reference"):
    """A small step lowers the loss by as much as the gradients say."""
    y = md.load(path, backend).predict(x)
    net = learner(path, x, target := y + rows(*y.shape, seed=1), backend)
    gradients = net.gradients({"data": x, "label": target}, training=True)
    slope = sum((gradients[name] ** 2).sum() for name in net.parameters if name in gradients)
    losses = md.Solver(net, md.SGD(1e-4 / slope, momentum=0)).solve(max_iter=2).loss
    assert losses[0] - losses[1] == pytest.approx(1e-4, rel=0.3)
    return net
