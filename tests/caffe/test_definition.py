"""Names, old forms, phases and stages, and all that is refused."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import minidl as md
from tests.caffe.files import database, dense, dims, given, layer, load, memory, noise, opencv

OLD = """
name: "old" # a comment
input: "data" input_dim: 1 input_dim: 2 input_dim: 6 input_dim: 6
layers { name: "conv" type: CONVOLUTION bottom: "data" top: "conv" blobs_lr: 1 blobs_lr: 2 weight_decay: 1
         weight_decay: 0 convolution_param { num_output: 3 kernel_size: 3 } }
layers { name: "relu" type: RELU bottom: "conv" top: "conv" }
layers { name: "norm" type: LRN bottom: "conv" top: "norm" lrn_param { local_size: 3 alpha: 0.1f } }
layers { name: "pool" type: POOLING bottom: "norm" top: "pool" pooling_param { pool: AVE kernel_size: 3 stride: 2 } }
layers { name: "fc" type: INNER_PRODUCT bottom: "pool" top: "fc" inner_product_param { num_output: 5 } }
layers { name: "drop" type: DROPOUT bottom: "fc" top: "fc" }
layers { name: "prob" type: SOFTMAX bottom: "fc" top: "prob" }
"""
OLD_WEIGHTS = {"conv": [noise(3, 2, 3, 3), noise(3)], "fc": [noise(5, 12), noise(5)]}


def test_an_old_file_agrees_with_opencv():
    net, x = load(OLD, OLD_WEIGHTS, old=True), noise(3, 2, 6, 6)
    np.testing.assert_allclose(net.predict(x), opencv("net.prototxt", "net.caffemodel", x), atol=1e-5)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_a_file_as_windows_saves_it(encoding):
    Path("é.prototxt").write_bytes(OLD.replace("a comment", "café").replace("\n", "\r\n").encode(encoding))
    assert md.from_caffe("é.prototxt").layers == load(OLD).layers


@pytest.mark.parametrize(
    "head",
    [
        f'input: "a" input_shape {{ {dims(1, 3)} }} input: "b" input_shape {{ {dims(1, 3)} }}',
        layer("Input", "in", "", "a b", f"input_param {{ shape {{ {dims(5, 3)} }} }}"),
        given(1, 3, name="a") + given(1, 3, name="b"),
    ],
)
def test_several_inputs(head):
    a, b = noise(4, 3), noise(4, 3, seed=1)
    np.testing.assert_allclose(load(head + layer("Eltwise", "sum", "a b")).predict({"a": a, "b": b}), a + b, 1e-6)


def test_shapes_builds_for_another_size():
    assert load(OLD, shapes={"data": (2, 10, 10)}).parameters.shapes["fc/weight"] == (5, 48)
    with pytest.raises(md.ConfigError, match="Did you mean 'data'"):
        load(OLD, shapes={"date": (2, 10, 10)})


def times(name, bottom, top, factor, options=""):
    return layer("Power", name, bottom, top, f"power_param {{ scale: {factor} }} {options}")


def test_a_blob_written_in_place_means_its_last_value_and_readers_get_the_value_of_their_time():
    text = times("a", "data", "x", 2) + times("early", "x", "y", 1) + times("b", "x", "x", 3) + times("c", "x", "x", 5)
    net, one = load(given(1, 1) + text), np.ones((1, 1))
    assert {top: net.predict(one, top).item() for top in ("x", "y", "x:1", "x:2")} == {
        "x": 30,
        "y": 2,
        "x:1": 2,
        "x:2": 6,
    }
    assert net.predict(one).item() == 30


def test_an_input_can_be_written_in_place():
    net = load(given(1, 1) + times("a", "data", "data", 2) + times("b", "data", "out", 3))
    assert [net.predict({"data": np.ones((1, 1))}, top).item() for top in (None, "data")] == [6, 2]


def test_a_repeated_name_gives_way_to_the_first_top_and_keeps_its_own_weights():
    text = "".join(layer("Scale", "same", *ends) for ends in (("data", "a"), ("a", "b"), ("b", "b")))
    net = load(given(1, 1) + text, [("same", [np.float32([n])]) for n in (2, 3, 5)])
    assert [each.name for each in net.layers] == ["data", "a", "b", "b_2"]
    assert net.predict(np.ones((1, 1))).item() == 30


RULES = given(1, 1) + "".join(
    times(f"times{factor}", "data", "data", factor, rule)
    for factor, rule in {
        2: "include { phase: TRAIN }",
        3: "exclude { phase: TRAIN }",
        5: 'include { stage: "a" stage: "b" }',
        7: 'include { stage: "a" } include { stage: "c" }',
        11: 'include { not_stage: "a" }',
        13: "include { min_level: 1 max_level: 2 }",
    }.items()
)


@pytest.mark.parametrize(
    ("state", "options", "expected"),
    [
        ("", {}, 3 * 11),
        ("", {"stages": "a"}, 3 * 7),
        ("", {"stages": ["c"], "level": 2}, 3 * 7 * 11 * 13),
        ('state { stage: "b" level: 1 }', {"stages": ["a"]}, 3 * 5 * 7 * 13),
        ("state { level: 1 }", {"level": 3}, 3 * 11),
    ],
)
def test_rules_choose_the_layers(state, options, expected):
    net = load(state + RULES, **options)
    assert net.predict(np.ones((1, 1))).item() == expected
    assert {each.phase for each in net.layers if each.name == "times2"} == {"train"}


def test_a_mistyped_stage_is_refused():
    with pytest.raises(md.ConfigError, match=r"stage 'A'.*Did you mean 'a'"):
        load(RULES, stages=["A"])


def test_the_deployment_stage_of_an_all_in_one_file_needs_no_data():
    text = (
        database(options="include { phase: TRAIN }")
        + layer(
            "Input",
            "in",
            "",
            "data",
            f'include {{ phase: TEST stage: "deploy" }} input_param {{ shape {{ {dims(1, 3)} }} }}',
        )
        + dense("fc", "data", 2)
        + layer("SoftmaxWithLoss", "loss", "fc label", "loss", 'exclude { stage: "deploy" }')
    )
    assert load(text, stages=["deploy"]).predict(noise(5, 3)).shape == (5, 2)


@pytest.mark.parametrize(
    ("kind", "bottoms", "tops", "options", "named"),
    [
        ("LSTM", "data", "y", "recurrent_param { num_output: 3 }", "LSTM.*recurrent_param"),
        ("Python", "data", "y", 'python_param { module: "os" }', "type 'Python'"),
        ("SPP", "data", "y", "", "type 'SPP'"),
        ("Relu", "data", "y", "", "Did you mean 'ReLU'"),
        ("Dropout", "data", "y", "dropout_param { scale_train: false }", "scale_train"),
        ("Dropout", "data", "y", "phase: TRAIN", "phase"),
        ("Pooling", "data", "y", "pooling_param { kernel_size: 2 ceil_mode: false round_mode: CEIL }", "ceil_mode"),
        ("Pooling", "data", "y", "pooling_param { kernel_size: 2 pool: STOCHASTIC }", "STOCHASTIC"),
        ("Pooling", "data", "y mask", "pooling_param { kernel_size: 2 }", "2 `top`"),
        ("Pooling", "data", "y", "pooling_param { kernel_h: 2 }", "kernel_w"),
        ("Pooling", "data", "y", "pooling_param { kernel_size: 2 stride: 0 }", "stride"),
        ("Pooling", "data", "y", "pooling_param { kernel_size: 2 global_pooling: true }", "global_pooling"),
        ("Convolution", "data", "y", "convolution_param { num_output: 2 }", "kernel_size"),
        ("Convolution", "data", "y", "convolution_param { num_output: 2 kernal_size: 1 }", "mean 'kernel_size'"),
        ("Convolution", "data", "y", "convolution_param { num_output: 2 kernel_size: 1 axis: 2 }", "axis: 2"),
        ("InnerProduct", "data", "y", "inner_product_param { num_output: 2 axis: -1 }", "axis: -1"),
        ("InnerProduct", "data", "y", 'inner_product_param { num_output: 2 bias_filler { type: "x" } }', "filler 'x'"),
        ("BatchNorm", "data", "y", "batch_norm_param { use_global_stats: false }", "use_global_stats"),
        ("Concat", "data data", "y", "concat_param { axis: 0 }", "axis: 0"),
        ("Slice", "data", "y z", "slice_param { slice_dim: 0 }", "slice_dim: 0"),
        ("Reduction", "data", "y", "", "axis: 0"),
        ("Reshape", "data", "y", f"reshape_param {{ shape {{ {dims(-1, 4)} }} }}", "mixes the rows"),
        ("Tile", "data", "y", "tile_param { tiles: 2000000000 }", "tiles"),
        ("Eltwise", "data data", "y", "eltwise_param { coeff: 1 }", "coefficients"),
        ("ReLU", "data", "y", "loss_weight: 1", "loss_weight"),
        ("ReLU", "x", "y", "propagate_down: false", "propagate_down"),
        ("ReLU", "", "y", "", "no `bottom`"),
        ("SoftmaxWithLoss", "x data", "y", "loss_param { normalization: NONE }", "normalization: NONE"),
        ("SoftmaxWithLoss", "x data", "y", "softmax_param { axis: 2 }", "axis: 2"),
        ("SigmoidCrossEntropyLoss", "x data", "y", "loss_param { normalize: true }", "normalize: true"),
        ("ContrastiveLoss", "x x data", "y", "contrastive_loss_param { legacy_version: true }", "legacy_version"),
        ("HingeLoss", "x data", "y", "", "Flatten"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(kind, bottoms, tops, options, named):
    with pytest.raises(md.ConfigError, match=rf"net\.prototxt.*'odd'.*{named}"):
        load(given(2, 4, 4, 4) + layer("TanH", "x", "data") + layer(kind, "odd", bottoms, tops, options))


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("", md.ConfigError, "no layers"),
        ("layer { name: ", md.ConfigError, "line 1"),
        ("\n\n<html>", md.ConfigError, "line 3"),
        ("\0\1\2", md.ConfigError, "not a .prototxt"),
        ("base_lr: 0.1", md.ConfigError, "read_caffe_solver"),
        ('input: "data" input_dim: 1 ' + layer("ReLU", "r", "data"), md.ConfigError, "four `input_dim`"),
        (OLD + given(1, 1), md.ConfigError, "both `layer` and"),
        ('layers { name: "x" type: IM2COL bottom: "a" }', md.ConfigError, "Im2col"),
        ('layers { layer { name: "x" } }', md.ConfigError, "`layer`"),
        (given(1, 1) + layer("ReLU", "r", "dada"), md.WiringError, "'r'.*Did you mean 'data'"),
        (given(1, 3) + layer("Softmax", "s", "data", "s", "softmax_param { axis: 2 }"), md.ShapeError, "'s'.*axis: 2"),
        (database() + database(name="again"), md.WiringError, "several data layers make 'data'"),
        (database(options='include { stage: "a" }'), md.WiringError, r"stages are \['a'\]"),
        (database() + dense("fc", "data", 2), md.ConfigError, r"LMDB.*data=\[md.HDF5Data\("),
    ],
)
def test_a_wrong_file_gets_a_message(text, error, message):
    with pytest.raises(error, match=message):
        load(text)


def test_a_missing_file_or_wrong_data_gets_a_message():
    with pytest.raises(md.ConfigError, match=r"nowhere\.prototxt"):
        md.from_caffe("nowhere.prototxt")
    with pytest.raises(md.ConfigError, match="list of data layers"):
        load(OLD, data=[noise(2, 2, 6, 6)])
    with pytest.raises(md.WiringError, match=r"tops=\['pair', 'same'\]"):
        load(database("pair same") + dense("fc", "pair", 2), data=[memory(noise(4, 3), np.zeros(4))])


def test_a_saved_net_loads_without_protobuf_and_reading_says_how_to_install_it():
    load(OLD, OLD_WEIGHTS).save("model.h5")
    script = """
import sys
sys.modules["google"] = sys.modules["google.protobuf"] = None
import minidl as md
print(md.load("model.h5", "reference").parameters["fc/bias"].shape)
md.from_caffe("net.prototxt")
"""
    root = str(Path(md.__file__).parents[1])
    done = subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path.insert(0, {root!r})\n{script}"], capture_output=True, text=True
    )
    assert done.stdout == "(5,)\n"
    assert 'pip install "minidl[caffe]"' in done.stderr
