"""Runs an exported net in ONNX Runtime and compares it with `predict`."""

import numpy as np
import pytest

TYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(int32)": np.int32}


def opened(content):
    """The checked model, and a session that runs it."""
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model = onnx.load_from_string(content)
    onnx.checker.check_model(model, full_check=True)
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = 1
    return model, runtime.InferenceSession(content, settings, providers=["CPUExecutionProvider"])


def shaken(net):
    """Parameters of 0 and 1 would hide mistakes."""
    random = np.random.default_rng(0)
    for name, value in net.parameters.items():
        net.parameters[name] = value + random.uniform(0.01, 0.2, value.shape)
    return net


def check_export(net, inputs, folder, tolerance=1e-4, **options):
    """`inputs` holds arrays of at least 37 rows by blob name. Returns the model."""
    pytest.importorskip("onnx")
    net.export(folder / "model.onnx", **options)
    model, session = opened((folder / "model.onnx").read_bytes())
    for rows in (1, 37):
        feeds = {each.name: np.asarray(inputs[each.name][:rows], TYPES[each.type]) for each in session.get_inputs()}
        expected = net.predict(feeds, options.get("top"))
        if isinstance(expected, dict):
            assert [each.name for each in session.get_outputs()] == list(expected)
        expected = list(expected.values()) if isinstance(expected, dict) else [expected]
        for found, wanted in zip(session.run(None, feeds), expected, strict=True):
            assert found.shape == wanted.shape and len(found) == rows
            np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * max(1, np.abs(wanted).max()))
    return model


def operators(model):
    return [node.op_type for node in model.graph.node]
