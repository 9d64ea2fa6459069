"""ONNX's own cases for each operator in the table. Each gives the expected values or is refused by name."""

import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import minidl as md
from minidl.interop.imported.onnx_operators import OPERATIONS

onnx = pytest.importorskip("onnx")
from onnx import helper, numpy_helper  # noqa: E402

pytestmark = pytest.mark.slow


def is_numeric(value):
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"


@pytest.fixture(scope="module")
def cases():
    """Those of one supported operator, on arrays of numbers of which the first has an axis, with no empty result."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        everything = collect_testcases()
    found = []
    for case in everything:
        inputs, outputs = case.data_sets[0]
        inputs, outputs = (
            [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in each]
            for each in (inputs, outputs)
        )
        nodes = case.model.graph.node
        fits = len(nodes) == 1 and nodes[0].op_type in OPERATIONS and all(map(is_numeric, [*inputs, *outputs]))
        if fits and inputs and inputs[0].ndim and all(x.size for x in (inputs[0], *outputs)):
            found.append((case, inputs, outputs))
    return found


def rewritten(case, inputs, mode):
    """The model, and what it is given. Inputs that are not like the first become constants.

    With `"one row"`, the whole case is one row of a model whose batch is fixed at 1, so that any axis can be worked on.
    """
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    graph, node, fed = model.graph, model.graph.node[0], {}
    weighted = node.op_type.startswith(("Conv", "BatchNorm", "Gather", "Reduce", "Gemm")) or node.op_type in (
        "LSTM",
        "GRU",
        "RNN",
    )
    for number, (value, x) in enumerate(zip(list(graph.input), inputs, strict=True)):
        alike = x.ndim == inputs[0].ndim and x.shape[:1] == inputs[0].shape[:1] and x.dtype == inputs[0].dtype
        if number and (weighted or not alike or not np.isfinite(x).all()):
            graph.initializer.append(numpy_helper.from_array(np.asarray(x), value.name))
            graph.input.remove(value)
        else:
            fed[value.name] = x
    if mode == "free":
        for value in graph.input:
            value.type.tensor_type.shape.dim[0].dim_param = "rows"
    if mode == "one row":
        nodes = [node]
        for value in graph.input:
            shape = [1, *fed[value.name].shape]
            graph.initializer.append(numpy_helper.from_array(np.array(shape[1:]), f"{value.name} shape"))
            nodes.insert(0, helper.make_node("Reshape", [f"{value.name} row", f"{value.name} shape"], [value.name]))
            fed[f"{value.name} row"] = np.stack([fed.pop(value.name)] * 2)
            value.CopyFrom(helper.make_tensor_value_info(f"{value.name} row", value.type.tensor_type.elem_type, shape))
        for value, y in zip(graph.output, case.data_sets[0][1], strict=True):
            shape = y.dims if isinstance(y, onnx.TensorProto) else y.shape
            graph.initializer.append(numpy_helper.from_array(np.array([1, *shape]), f"{value.name} shape"))
            nodes.append(helper.make_node("Reshape", [value.name, f"{value.name} shape"], [f"{value.name} row"]))
            value.name += " row"
        graph.CopyFrom(helper.make_graph(nodes, "row", graph.input, graph.output, graph.initializer))
    return model, fed


def outcome(case, inputs, outputs, mode, path):
    model, fed = rewritten(case, inputs, mode)
    onnx.save(model, path)
    operator = case.model.graph.node[0].op_type
    try:
        layer = md.from_onnx(path, bottoms=list(fed))
        sources = [md.Input(name=name, shape=x.shape[1:]) for name, x in fed.items()]
        net = md.Net([*sources, layer], "reference")
        found = [net.predict(fed, top=top) for top in layer.tops]
    except md.DataError:
        assert not all((abs(x.astype(float)) <= np.finfo(np.float32).max).all() for x in fed.values())
        return "bad rows"
    except md.ConfigError as error:
        assert operator in str(error) or "its input" in str(error) or mode == "one row", str(error)
        return "refused"
    for y, expected in zip(found, outputs, strict=True):
        expected = np.stack([expected] * 2) if mode == "one row" else expected
        rtol = 2e-3 if expected.dtype == np.float16 else case.rtol  # some expected values have four digits
        np.testing.assert_allclose(
            y,
            expected.astype(float),
            rtol,
            rtol * 0.01 * abs(expected[np.isfinite(expected)].astype(float)).max(initial=0),
            err_msg=case.name,
        )
        assert y.shape == expected.shape
    return "passed"


@pytest.mark.parametrize("mode", ["fixed", "free", "one row"])
def test_each_case_passes_or_is_refused_as_the_manual_counts(cases, mode, tmp_path):
    found = {case.name: outcome(case, *arrays, mode, tmp_path / "case.onnx") for case, *arrays in cases}
    counts, page = Counter(found.values()), (Path(__file__).parents[2] / "docs" / "from-onnx.md").read_text("utf-8")
    assert counts["passed"] > 0.55 * len(cases)
    if f"onnx {onnx.__version__}" in page:
        assert f"| {counts['passed']} | {counts['refused']} | {counts['bad rows']} | 0 |" in page
