"""What ONNX's own cases leave out: older opsets, rows on other axes, loops, and rows of different sizes."""

import itertools

import numpy as np
import pytest

import minidl as md
from tests.from_onnx.graphs import assert_close, check, check_learning, expected, learner, model, onnx, rows, saved

LAST = 2**63 - 1
SIZES = "s = Shape(x) n = Slice(s, zero, one) "
INTEGERS = {"zero": [0], "one": [1], "two": [2], "rest": [-1]}
CASES = {
    "softmax of the later axes": model("y = Softmax<axis = 2>(x)", opset=11),
    "log softmax by default": model("y = LogSoftmax(x)", opset=9),
    "slice by attributes": model("y = Slice<starts = [1, -4], ends = [99, -1], axes = [1, 3]>(x)", opset=9),
    "pad by attributes": model("y = Pad<pads = [0, 1, 0, 2, 0, 0, 3, 1], value = 1.5>(x)", opset=10),
    "clip by attributes": model("y = Clip<max = 0.5>(x)", opset=10),
    "split by attributes": model("a, b = Split<axis = 2, split = [3, 4]>(x) y = Concat<axis = 2>(b, a)", opset=11),
    "axes by attributes": model(
        "a = Unsqueeze<axes = [-1, 1]>(x) b = ReduceSum<axes = [3]>(a) y = Squeeze<axes = [3]>(b)", opset=11
    ),
    "upsample": model("y = Upsample(x, f)", opset=9, f=[1, 1, 2.0, 1.5]),
    "linear upsample": model('y = Upsample<mode = "linear">(x, f)', opset=9, f=[1, 1, 2.0, 1.5]),
    "first resize": model("y = Resize(x, f)", opset=10, f=[1, 1, 0.6, 2.5]),
    "resize as TensorFlow": model(
        'y = Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn", nearest_mode = "floor">(x, r, f)',
        opset=11,
        r=np.zeros(0),
        f=[1, 1, 0.6, 2.5],
    ),
    "resize with channels last": model('y = Resize<mode = "linear">(x, "", f)', f=[1, 2.0, 3, 1]),
    "group norm by group": model("y = GroupNormalization<num_groups = 2>(x, a, b)", opset=18, a=(2,), b=(2,)),
    "integers": model(
        "a = Mul(x, k) b = Cast<to = 7>(a) c = Div(b, d) e = Mod(b, d) f = Add(c, e) y = Cast<to = 1>(f)", k=9.0, d=-4
    ),
    "bytes wrap around": model("a = Mul(x, k) b = Cast<to = 6>(a) c = Cast<to = 2>(b) y = Cast<to = 1>(c)", k=300.0),
    "tables of any rank": model(
        "i = ArgMax<axis = 2, keepdims = 0>(x) j = Gather(order, i) a = Gather(w, j) b = Gather(v, i) "
        "c = Unsqueeze(b, last) y = Add(a, c)",
        "1, 3, 3",
        order=[2, 0, 1],
        w=(3, 3, 2),
        v=(3,),
        last=[2, 3],
    ),
    "a product": model("y = ReduceProd(x, two)", two=[2]),
    "shape arithmetic": model(
        SIZES + "m = Mul(n, two) t = Concat<axis = 0>(m, rest) a = Reshape(x, t) b = Softmax(a) y = Reshape(b, s)",
        **INTEGERS,
    ),
    "rows in the middle": model(
        "a = Transpose<perm = [2, 0, 1, 3]>(x) b = Reshape(a, s) c = MatMul(b, w) "
        "d = Reshape(c, t) y = Transpose<perm = [1, 0, 2]>(d)",
        s=[-1, 6],
        t=[7, -1, 12],
        w=(6, 3),
    ),
    "frames as a batch": model(
        "a = Reshape(x, s) b = Conv(a, w) y = Reshape(b, t)", s=[-1, 2, 7, 6], t=[-1, 2, 60], w=(3, 2, 3, 3)
    ),
    "one row along its first axis": model(
        "a = Reshape(x, s) b = Softmax<axis = 0>(a) y = Reshape(b, t)", "1, 4, 6", s=[8, 3], t=[1, -1]
    ),
    "a batch of 3 spelled out": model(
        "a = Reshape(x, s) b = Add(a, z) c = Concat<axis = 1>(token, b) y = Reshape(c, t)",
        "3, 4, 6",
        s=[3, 8, 3],
        t=[3, -1],
        z=(3,),
        token=np.tile([[[1.0, 2, 3]]], (3, 1, 1)),
    ),
    "a branch by shape": model(
        "s = Shape<start = 1, end = 2>(x) c = Equal(s, four) "
        "y = If<then_branch = a () => (float[] p) { p = Mul(x, w) }, "
        "else_branch = b () => (float[] q) { q = Neg(x) }>(c)",
        four=[4],
        w=(6,),
    ),
    "functions": model(
        "a = own.Leaky<slope = 0.3>(x, w) y = own.Leaky<slope = 2.0>(a, w)",
        w=(6,),
        more='<domain: "own", opset_import: ["" : 20]> Leaky<slope>(x, w) => (y) '
        "{ a = Mul(x, w) y = LeakyRelu<alpha: float = @slope>(a) }",
    ),
    "scan both ways": model(
        "h = ReduceMean<keepdims = 0>(x, one) last, y = Scan<num_scan_inputs = 2, scan_input_axes = [1, 1], "
        "scan_input_directions = [1, 0], scan_output_axes = [2], body = step (float[] s, float[] a, float[] b) => "
        "(float[] t, float[] o) { m = MatMul(s, w) u = Add(m, a) t = Tanh(u) o = Mul(t, b) }>(h, x, x)",
        "N, 5, 3",
        one=[1],
        w=(3, 3),
    ),
    "a counted loop": model(
        "h = ReduceMean<keepdims = 0>(x, one) last, k, all = Loop<body = step (int64 i, bool c, float[] s, float j) => "
        "(bool d, float[] t, float l, float[] o) { a = Gather<axis = 1>(x, i) m = MatMul(s, w) b = Mul(a, j) "
        "u = Add(m, b) t = Tanh(u) l = Add(j, half) d = Less(l, end) o = Identity(t) }>(most, yes, h, half) "
        "z = Transpose<perm = [1, 0, 2]>(all) y = Mul(z, k)",
        "N, 5, 3",
        one=[1],
        w=(3, 3),
        half=0.5,
        end=2.2,
        most=9,
        yes=True,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_as_onnx_runtime(name, tmp_path):
    net = check(path := saved(CASES[name], tmp_path))
    if net.parameters:
        check_learning(path, rows(6, *net.layers[0].shape))


@pytest.mark.parametrize("name", ["a counted loop", "scan both ways", "a branch by shape", "a batch of 3 spelled out"])
def test_a_saved_net_predicts_alike_on_the_cpu(name, tmp_path):
    check(path := saved(CASES[name], tmp_path)).save(tmp_path / "model.h5")
    x = rows(6, *md.load(path).layers[0].shape)
    assert_close(md.load(tmp_path / "model.h5", "cpu").predict(x), expected(path, x))


def test_every_slice(tmp_path):
    ends = [-LAST, -7, -2, 0, 7, LAST]
    for start, end, step in itertools.product(ends, ends[:-1], [1, 2, -1, -3]):
        found = model(
            "a = Slice(x, s, e, one, p) y = Concat<axis = 1>(a, x)", "N, 7", s=[start], e=[end], p=[step], one=[1]
        )
        check(saved(found, tmp_path))


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"])
def test_random_windows(operator, tmp_path):
    random = np.random.default_rng(0)
    for _ in range(25):
        kernel, strides = random.integers(2, 5, 2), random.integers(1, 3, 2)
        given = {"kernel_shape": kernel, "strides": strides}
        if (padding := random.choice(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])) == "NOTSET":
            given |= {"pads": random.integers(0, 2, 4)}
            given |= (
                {"dilations": random.integers(1, 3, 2)}
                if random.random() < 0.5 or "Conv" in operator
                else {"ceil_mode": 1}
            )
        given |= {"count_include_pad": random.integers(2)} if operator == "AveragePool" else {}
        given |= {"group": 2} if "Conv" in operator else {}
        given |= {"output_padding": strides - 1} if operator == "ConvTranspose" else {}
        attributes = ", ".join(f"{name} = {np.asarray(value).tolist()}" for name, value in given.items())
        node = f'y = {operator}<auto_pad = "{padding}", {attributes}>(x{", w, b" * ("Conv" in operator)})'
        check(saved(model(node, "N, 4, 9, 8", w=(4, 2, *kernel), b=(4,)), tmp_path))


@pytest.mark.parametrize("batch", ["N", "1", "2"])
@pytest.mark.parametrize(
    ("operator", "gates", "attributes", "inputs"),
    [
        ("LSTM", 4, "", '"", h, h'),
        ("LSTM", 4, "", "lengths, h, h, p"),
        ("GRU", 3, ", linear_before_reset = 1", '""'),
        ("GRU", 3, "", "lengths, h"),
        ("RNN", 1, ', activations = ["Relu", "Softsign"]', '"", h'),
    ],
)
def test_recurrent_layers(operator, gates, attributes, inputs, batch, tmp_path):
    nodes = f"""
        t = Transpose<perm = [1, 0, 2]>(x) h = Slice(t, zero, two, zero)
        positive = Greater(x, nought) counts = Cast<to = 6>(positive) column = Gather<axis = 2>(counts, first)
        found = ReduceSum<keepdims = 0>(column, one) lengths = Max(found, least)
        all, last = {operator}<hidden_size = 3, direction = "bidirectional"{attributes}>(t, w, r, b, {inputs})
        both = Add(all, last) y = Transpose<perm = [2, 0, 1, 3]>(both)"""
    weights = {"w": (2, gates * 3, 3), "r": (2, gates * 3, 3), "b": (2, gates * 6), "p": (2, 9)}
    path = saved(
        model(nodes, f"{batch}, 5, 3", nought=0.0, first=0, least=np.int32(1), **weights, **INTEGERS), tmp_path
    )
    check(path)
    assert set(check_learning(path, rows(6, 5, 3)).parameters) == {
        f"model/{name}" for name in "wrb" + "p" * ("p" in inputs)
    }


FREE = model(
    """a = Conv<strides = [2], pads = [1, 1]>(x, w) b = Resize<mode = "linear">(a, "", f)
    n = Shape<start = 2>(x) c = Slice(b, zero, n, two) places = Slice(table, zero, n, one) d = Add(c, places)
    e = Transpose<perm = [0, 2, 1]>(d) g = MatMul(e, d) h = Softmax(g) i = MatMul(h, e)
    y = ReduceMean<keepdims = 0>(i, one)""",
    "N, 2, T",
    w=(3, 2, 3),
    f=[1, 1, 2.0],
    table=(3, 70),
    **INTEGERS,
)


def test_rows_of_different_sizes_predict_and_train(tmp_path):
    path, x = saved(FREE, tmp_path), [rows(2, size, seed=size) for size in (5, 12, 9, 20)]
    wanted = np.concatenate([expected(path, row[None]) for row in x])
    assert_close(md.load(path, "reference").predict(x), wanted)
    losses = md.Solver(learner(path, x, wanted + 1), md.SGD(0.01)).solve(max_iter=3).loss
    assert losses[0] == pytest.approx(0.5) and losses[2] < losses[0]


def test_one_error_lists_all_that_is_unsupported(tmp_path):
    nodes = """[first] a = Det(x) [second] b = own.Thing(a) [third] c, where = MaxPool<kernel_shape = [2]>(b)
        [fourth] d = ScatterElements<reduction = "mul">(c, where, c) [fifth] e = Relu<leak = 0.1>(d)
        [sixth] f = Softmax<axis = 0>(x) [seventh] g = Det(f) [unused] h = NonZero(x) y = Add(e, g)"""
    with pytest.raises(md.ConfigError) as error:
        md.from_onnx(saved(model(nodes), tmp_path))
    assert "unused" not in str(error.value)
    for part in [
        "Det, in first, seventh",
        "own.Thing, in second",
        "MaxPool, in third",
        "reduction='mul'",
        "'leak'",
        "Softmax, in sixth: it works along axis 0",
    ]:
        assert part in str(error.value)


@pytest.mark.parametrize(
    ("found", "message"),
    [
        (model("y = Add(x, w)", "3, 4", w=(3, 4)), "Add.*do not fit"),
        (model("y = Reshape(x, s)", "2, 6", s=[3, 4]), "Reshape.*mixing rows"),
        (model("y = Transpose(x)"), "Transpose.*rows first"),
        (model("s = Shape<end = 1>(x) n = Cast<to = 1>(s) y = Div(x, n)"), "number of rows"),
        (
            model("a = ReduceMax<keepdims = 0>(x, one) b = Cast<to = 7>(a) y = Tile(x, b)", "1, 4, 2", one=[1]),
            "Tile.*depend on the data",
        ),
        (model("a = Cast<to = 2>(x) b = Add(a, a) y = Cast<to = 1>(b)"), "Add.*uint8"),
        (model("a = Cast<to = 10>(x) y = Cast<to = 1>(a)"), "to='float16'"),
        (model("y = Add<broadcast = 1>(x, x)", opset=6), "older than opset 9"),
        (model("y = Relu(x)", opset=99), "opset 99"),
        (
            model(
                "y = Loop<body = b (int64 i, bool c, float[] s) => (bool d, float[] t) "
                '{ d = Identity(c) t = Neg(s) }>("", yes, x)',
                yes=True,
            ),
            "goes round more than",
        ),
    ],
)
def test_refusals(found, message, tmp_path):
    with pytest.raises(md.ConfigError, match=message):
        md.from_onnx(saved(found, tmp_path))


def test_output_cuts_the_model(tmp_path):
    path = saved(model("features = MatMul(x, w) a = Relu(features) y = Det(a)", "N, 4", w=np.eye(4) * 2), tmp_path)
    x, source = rows(3, 4), md.Input(shape=4)
    assert_close(md.Net([source, md.from_onnx(path, output="features")], "reference").predict(x), 2 * x)
    both = md.Net([source, md.from_onnx(path, "body", ["features", "a"])], "reference")
    assert_close(both.predict(x, top="body/a"), np.maximum(2 * x, 0))
    assert list(both.parameters) == ["body/w"]
    with pytest.raises(md.ConfigError, match="Did you mean 'features'"):
        md.from_onnx(path, output="feature")


def test_what_is_learnt(tmp_path):
    nodes = """a = Sub(x, mean) b = Div(a, deviation) c = Mul(b, half) t = Transpose(weight) d = MatMul(c, t)
        e = Add(d, mask) f = Relu(e) g = MatMul(f, weight) h = BatchNormalization(g, ones, zeros, zeros, ones)
        i = MatMul(h, last) y = Add(i, bias)"""
    arrays = {"mean": (4,), "deviation": (4,), "half": 0.5, "weight": (3, 4), "mask": [0, 0, -np.inf], "last": (4, 1)}
    path = saved(model(nodes, "N, 4", ones=np.ones(4), zeros=np.zeros(4), bias=[0.0], **arrays), tmp_path)
    net = check_learning(path, rows(6, 4))
    assert {name.partition("@")[0][6:] for name in net.parameters} == {"weight", "ones", "zeros", "last", "bias"}
    assert len({value.tobytes() for name, value in net.parameters.items() if value.shape == (4,)}) == 4


@pytest.mark.parametrize("batch", ["N", "1"])
@pytest.mark.parametrize(("opset", "node"), [(9, "Dropout<ratio = 0.25>(x)"), (20, "Dropout(x, ratio, on)")])
def test_dropout_acts_in_training_alone(opset, node, batch, tmp_path):
    path = saved(
        model(f"a = {node} y = Mul(a, w)", f"{batch}, 500", opset, ratio=0.25, on=True, w=np.ones(500)), tmp_path
    )
    x = np.ones((20, 500), np.float32)
    net = learner(path, x, x)
    assert (net.predict(x) == 1).all()
    assert md.Solver(net, md.SGD(0.01)).solve(max_iter=1).loss[0] == pytest.approx(1 / 6, rel=0.1)


@pytest.mark.parametrize(("step", "steps", "fits"), [("Add(s, x)", 1000, 2**20), ("Add(s, s)", 20, 2**9)])
def test_integers_that_a_loop_could_overflow_are_refused(step, steps, fits, tmp_path):
    body = f"b (int64 i, bool c, int64[] s) => (bool d, int64[] t) {{ d = Identity(c) t = {step} }}"
    found = model(f"y = Loop<body = {body}>(most, yes, x)", "N, 2", most=steps, yes=True)
    for each in (*found.graph.input, *found.graph.output):
        each.type.tensor_type.elem_type = onnx.TensorProto.INT64
    net, x = md.load(path := saved(found, tmp_path), "reference"), np.array([[fits, -3]])
    np.testing.assert_array_equal(net.predict(x), expected(path, x))
    with pytest.raises(md.DataError, match="row 0"):
        net.predict(4 * x)


@pytest.mark.parametrize(
    ("nodes", "fits", "too_large"),
    [
        ("y = MatMul(x, w)", 2**24 + 1, 2**29),
        ('i = Sub(x, x) y = ScatterElements<axis = 1, reduction = "add">(x, i, x)', 2**21 + 1, 2**24 - 1),
    ],
)
def test_sums_of_integers_are_exact_or_refused(nodes, fits, too_large, tmp_path):
    found = model(nodes, "N, 3", w=[[3], [5], [7]])
    for each in (*found.graph.input, *found.graph.output):
        each.type.tensor_type.elem_type = onnx.TensorProto.INT64
    net = md.load(path := saved(found, tmp_path))
    np.testing.assert_array_equal(net.predict(x := np.full((1, 3), fits)), expected(path, x))
    with pytest.raises(md.DataError, match="row 0"):
        net.predict(np.full((1, 3), too_large))


@pytest.mark.parametrize("node", ["Gather<axis = 1>(w, i)", "GatherElements<axis = 1>(x, i)", "GatherND(w, i)"])
def test_an_index_out_of_range_is_refused_with_its_row(node, tmp_path):
    last = "y = Transpose<perm = [1, 0, 2]>(a)" if node.startswith("Gather<") else "y = Identity(a)"
    path = saved(model(f"i = Cast<to = 7>(x) a = {node} {last}", "N, 2", w=(2, 2)), tmp_path)
    x = np.array([[1, -2], [0, 2], [-3, 1]], np.float32)
    assert_close((net := md.load(path)).predict(x[:1]), expected(path, x[:1]))
    for wrong in (1, 2):
        with pytest.raises(md.DataError, match=r"row 1.*index out of range"):
            net.predict(x[[0, wrong]])


LOOKS_UP = "b (float[] s, int64[] j) => (float[] t) { a = Gather(codes, j) f = Cast<to = 1>(a) t = Add(s, f) }"


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    "nodes",
    [
        "j = Max(i, i) a = Gather(codes, j) y = Cast<to = 1>(a)",
        'y = ScatterElements<axis = 1, reduction = "add">(x, i, x)',
        "first = ReduceSum<keepdims = 0>(x, one) "
        f"y = Scan<body = {LOOKS_UP}, num_scan_inputs = 1, scan_input_axes = [1]>(first, i)",
    ],
    ids=["integers", "scatter", "in a loop"],
)
def test_an_index_out_of_range_is_refused_where_no_float_is_looked_up(nodes, backend, tmp_path):
    path = saved(model(f"i = Cast<to = 7>(x) {nodes}", "N, 2", codes=[7, 9], one=[1]), tmp_path)
    x = np.array([[1, -2], [0, 2], [-3, 1]], np.float32)
    assert_close((net := md.load(path, backend)).predict(x[:1]), expected(path, x[:1]))
    for wrong in (1, 2):
        with pytest.raises(md.DataError, match=r"row 1.*index out of range"):
            net.predict(x[[0, wrong]])
