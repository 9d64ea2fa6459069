"""Each layer type against OpenCV, or against its formula where OpenCV lacks it or departs from Caffe."""

import itertools

import numpy as np
import pytest

import minidl as md
from tests.caffe.files import dense, dims, given, layer, load, noise, opencv
from tests.export.runtime import check_export

IMAGE = (2, 4, 9, 7)
CASES = {}


def case(name, text, weights=None, shape=IMAGE, formula=None):
    assert name not in CASES
    CASES[name] = given(*shape) + text, weights, shape, formula


def single(kind, options="", *blobs, block=None, **rest):
    block = f"{block or kind.lower()}_param {{ {options} }}" if options else ""
    weights = {"it": blobs} if blobs else None
    case(f"{kind} {options} {rest.get('shape', '')}", layer(kind, "it", "data", "it", block), weights, **rest)


def convolution(options, *kernel, groups=1, **rest):
    options = f"num_output: 6 group: {groups} {options}"
    single("Convolution", options, noise(6, 4 // groups, *kernel), noise(6), **rest)
    if len(kernel) == 2 and "dilation" not in options:
        single("Deconvolution", options, noise(4, 6 // groups, *kernel), noise(6), block="convolution", **rest)


convolution("kernel_size: 3", 3, 3)
convolution("kernel_size: 4 stride: 2 pad: 1", 4, 4, groups=2)
convolution("kernel_h: 1 kernel_w: 5 pad_h: 0 pad_w: 2 stride_h: 2 stride_w: 1", 1, 5)
convolution("kernel_size: [3, 2] stride: [1, 2] pad: [2, 0]", 3, 2)
convolution("kernel_size: 3 dilation: 2 pad: 2 engine: CAFFE", 3, 3)
convolution("kernel_size: [3, 3, 3] pad: [1, 1, 1] stride: [1, 1, 1]", 3, 3, 3, shape=(2, 4, 5, 4, 3))
convolution("kernel_h: 3 kernel_w: 1 pad_h: 1 pad_w: 0", 3, 1, shape=(2, 4, 1, 9))
single("Convolution", "num_output: 2 kernel_size: 2 bias_term: false", noise(2, 16, 2, 2), shape=(1, 16, 9, 3))
single("InnerProduct", "num_output: 5", noise(5, 252), noise(5), block="inner_product")
W = noise(252, 5)
options = "num_output: 5 transpose: true bias_term: false"
single("InnerProduct", options, W, block="inner_product", formula=lambda x: x.reshape(-1, 252) @ W)

for pool in ("MAX", "AVE"):
    single("Pooling", f"pool: {pool} kernel_size: 3")
    single("Pooling", f"pool: {pool} kernel_size: 2 stride: 2")
    single("Pooling", f"pool: {pool} kernel_size: 3 stride: 2 pad: 1", shape=(2, 4, 8, 7))
    single("Pooling", f"pool: {pool} kernel_size: 2 stride: 2 pad: 1")
    single("Pooling", f"pool: {pool} kernel_h: 4 kernel_w: 2 stride_h: 3 stride_w: 1 pad_h: 2 pad_w: 0")
    single("Pooling", f"pool: {pool} kernel_size: 4 stride: 2 ceil_mode: true")
    single("Pooling", f"pool: {pool} global_pooling: true")
    whole = {"MAX": np.max, "AVE": np.mean}[pool]
    options = f"pool: {pool} kernel_size: 3 stride: 2"
    single("Pooling", options, shape=(2, 4, 2, 2), formula=lambda x, f=whole: f(x, (2, 3), keepdims=True))
    for floor in ("round_mode: FLOOR", "ceil_mode: false"):
        options = f"pool: {pool} kernel_size: 2 stride: 2 {floor}"
        single("Pooling", options, formula=lambda x, f=whole: f(x[..., :8, :6].reshape(2, 4, 4, 2, 3, 2), (3, 5)))

for kind in ("ReLU", "Sigmoid", "TanH", "AbsVal", "BNLL", "ELU", "Dropout", "Softmax", "Flatten", "Exp"):
    single(kind)
single("ReLU", "negative_slope: 0.1")
single("ELU", "alpha: 0.3", formula=lambda x: np.where(x > 0, x, 0.3 * np.expm1(x)))
single("Power", "power: 2 scale: 0.5 shift: -1")
single("Exp", "base: 2 scale: 0.5 shift: -1")
single("Log", "base: 10 scale: 0.5 shift: 9", formula=lambda x: np.log10(0.5 * x + 9))
single("Clip", "min: -0.5 max: 1", formula=lambda x: x.clip(-0.5, 1))
single("Swish", "beta: 2", formula=lambda x: x / (1 + np.exp(-2 * x)))
single("Threshold", "threshold: 0.25", formula=lambda x: x > 0.25)
single("PReLU", "", noise(4))
single("PReLU", "channel_shared: true", np.float32(0.3), formula=lambda x: np.where(x > 0, x, 0.3 * x))
single("LRN", "local_size: 3 alpha: 0.7 beta: 0.6")
single("LRN", "local_size: 3 alpha: 0.7 norm_region: WITHIN_CHANNEL k: 5")
single("LRN", "local_size: 1 k: 2", formula=lambda x: x / (2 + x * x) ** 0.75)
single("LRN", "alpha: 1")  # without it, OpenCV takes another default than Caffe
single("MVN")
single("MVN", "across_channels: true normalize_variance: false")
single("Softmax", "axis: -1")
single("Flatten", "axis: 2")
single("Flatten", "end_axis: 2")
single("Reshape", f"shape {{ {dims(0, 2, -1, 0)} }}")
single("Reshape", f"shape {{ {dims(-1, 36, 7)} }}")
single("Reshape", f"shape {{ {dims(2, -1)} }}", formula=lambda x: x.reshape(2, -1))
single("Reshape", f"shape {{ {dims(3, 3)} }} axis: 2 num_axes: 1")
single("Reshape", f"shape {{ {dims(1)} }} axis: -1 num_axes: 0", formula=lambda x: x[..., None])
single("Tile", "axis: 2 tiles: 3", formula=lambda x: np.tile(x, (1, 1, 3, 1)))
single("Reduction", "axis: 2 operation: SUMSQ coeff: 0.5", formula=lambda x: (x * x).sum((2, 3)) / 2)
single("Reduction", "axis: 1 operation: MEAN", formula=lambda x: x.mean((1, 2, 3)))
single("ArgMax", "axis: 1", formula=lambda x: x.argmax(1)[:, None])
single("ArgMax", "axis: -1 top_k: 2 out_max_val: true", formula=lambda x: -np.sort(-x)[..., :2])
single(
    "ArgMax",
    "top_k: 3 out_max_val: true",
    shape=(2, 9),
    formula=lambda x: np.stack([np.argsort(-x), -np.sort(-x)], 1)[..., :3],
)

MEAN, VARIANCE = noise(4), noise(4, seed=1) ** 2 + 0.1
single("BatchNorm", "eps: 0.01", 7 * MEAN, 7 * VARIANCE, np.float32([7]), block="batch_norm")
single("BatchNorm", "eps: 4", MEAN, VARIANCE, np.float32([0]), block="batch_norm", formula=lambda x: x / 2)
single("Scale", "", noise(4))
single("Scale", "bias_term: true", noise(4), noise(4, seed=1))
single("Scale", "axis: 2 num_axes: -1", noise(9, 7), formula=lambda x: x * noise(9, 7))
single("Scale", "num_axes: 0", np.float32(3), formula=lambda x: x * 3)
single("Bias", "", MEAN, formula=lambda x: x + MEAN[:, None, None])

OTHER = layer("TanH", "other", "data")
for options in ("", "operation: PROD", "operation: MAX", "coeff: 2 coeff: -0.5"):
    case(f"Eltwise {options}", OTHER + layer("Eltwise", "it", "data other", "it", f"eltwise_param {{ {options} }}"))
for options in ("", "axis: -1", "concat_dim: 2"):
    formula = (lambda x: np.concatenate([x, np.tanh(x)], 2)) if "dim" in options else None
    text = OTHER + layer("Concat", "it", "data other", "it", f"concat_param {{ {options} }}")
    case(f"Concat {options}", text, formula=formula)
for options, axis in (("", 1), ("axis: 3 slice_point: 2", 3)):
    cut = layer("Slice", "cut", "data", "a b", f"slice_param {{ {options} }}")
    case(f"Slice {options}", cut + layer("Concat", "it", "b a", "it", f"concat_param {{ axis: {axis} }}"))
SMALLER = layer("Convolution", "small", "data", "small", "convolution_param { num_output: 2 kernel_size: 4 }")
for options in ("", "offset: 2", "offset: 1 offset: 3", "axis: 1 offset: 1", "axis: 3 offset: 2"):
    text = SMALLER + layer("Crop", "it", "data small", "it", f"crop_param {{ {options} }}")
    case(f"Crop {options}", text, {"small": [noise(2, 4, 4, 4), noise(2)]})
case("Split", layer("Split", "two", "data", "a b") + layer("Eltwise", "it", "a b"))
case("Silence", OTHER + layer("Silence", "hush", "data", ""), formula=np.tanh)
case(
    "squeeze and excite",
    layer("Pooling", "mean", "data", "mean", "pooling_param { pool: AVE global_pooling: true }")
    + dense("gate", "mean", 4)
    + layer("Scale", "it", "data gate", "it", "scale_param { axis: 0 }"),
    {"gate": [noise(4, 4), noise(4)]},
)

RESIDUAL = (
    layer("Convolution", "a/conv", "data", "x", "convolution_param { num_output: 4 kernel_size: 3 pad: 1 }")
    + layer("BatchNorm", "bn", "x", "x", "batch_norm_param { use_global_stats: true }")
    + layer("Scale", "scale", "x", "x", "scale_param { bias_term: true }")
    + layer("PReLU", "prelu", "x", "x")
    + layer("Eltwise", "sum", "data x")
    + layer("Pooling", "pool", "sum", "pool", "pooling_param { kernel_size: 3 stride: 2 }")
    + layer("Deconvolution", "up", "pool", "up", "convolution_param { num_output: 3 kernel_size: 5 stride: 2 }")
    + layer("Crop", "cut", "up data")
    + layer("Softmax", "it", "cut")
)
RESIDUAL_WEIGHTS = {
    "a/conv": [noise(4, 4, 3, 3) / 6, noise(4)],
    "bn": [3 * MEAN, 3 * VARIANCE, np.float32([3])],
    "scale": [noise(4, seed=2), noise(4, seed=3)],
    "prelu": [noise(4, seed=4)],
    "up": [noise(4, 3, 5, 5) / 10, noise(3)],
}
case("residual", RESIDUAL, RESIDUAL_WEIGHTS)


def close(found, expected):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_each_layer_computes_what_caffe_does(name, backend):
    text, weights, shape, formula = CASES[name]
    x, net = noise(*shape, seed=9), load(text, weights, backend=backend)
    close(net.predict(x), formula(x) if formula else opencv("net.prototxt", weights and "net.caffemodel", x))


@pytest.mark.parametrize("name", CASES)
def test_each_layer_is_saved_and_exported(name, tmp_path):
    text, weights, shape, _ = CASES[name]
    x, net = noise(*shape), load(text, weights)
    net.save("model.h5")
    np.testing.assert_array_equal(md.load("model.h5", "reference").predict(x), net.predict(x))
    check_export(net, {"data": noise(37, *shape[1:])}, tmp_path)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_net_without_inner_products_takes_other_sizes(backend):
    net = load(given(*IMAGE) + RESIDUAL, RESIDUAL_WEIGHTS, backend=backend)
    for x in (noise(3, 4, 12, 17), noise(1, 4, 6, 3)):
        close(net.predict(x), opencv("net.prototxt", "net.caffemodel", x))


def test_global_pooling_frees_the_size_before_an_inner_product():
    text, weights, _, _ = CASES["squeeze and excite"]
    net, x = load(text, weights), noise(3, 4, 5, 11)
    close(net.predict(x), opencv("net.prototxt", "net.caffemodel", x))


def caffe_pooling(x, kernel, stride, pad, reduce):
    """Along the last axis, by the rule in Caffe's pooling_layer.cpp. None where that gives no windows or empty ones."""
    size = x.shape[-1]
    count = int(np.ceil((size + 2 * pad - kernel) / stride)) + 1
    count -= pad > 0 and (count - 1) * stride >= size + pad
    starts = np.arange(count) * stride - pad
    if count < 1 or starts[-1] >= size:
        return None
    return np.stack([reduce(x[..., max(s, 0) : s + kernel], min(s + kernel, size + pad) - s) for s in starts], -1)


@pytest.mark.parametrize("pool", ["MAX", "AVE"])
def test_every_small_pooling_is_caffes_or_is_refused(pool):
    reduce = (lambda x, count: x.max(-1)) if pool == "MAX" else (lambda x, count: x.sum(-1) / count)
    refused = 0
    for size, kernel, stride, pad in itertools.product([1, 2, 5, 6], [1, 2, 3], [1, 2, 3], [0, 1]):
        if pad >= kernel:
            continue
        options = f"pool: {pool} kernel_h: 1 kernel_w: {kernel} stride_h: 1 stride_w: {stride} pad_h: 0 pad_w: {pad}"
        text = given(1, 2, 1, size) + layer("Pooling", "pool", "data", "pool", f"pooling_param {{ {options} }}")
        x = noise(2, 2, 1, size)
        if (expected := caffe_pooling(x, kernel, stride, pad, reduce)) is None:
            refused += 1
            with pytest.raises(md.ShapeError, match=r"'pool'.*(empty|does not fit)"):
                load(text)
        else:
            close(load(text).predict(x), expected)
    assert refused > 5


def test_an_empty_window_is_refused_at_other_sizes_too():
    net = load(given(1, 1, 5, 5) + layer("Pooling", "p", "data", "p", "pooling_param { kernel_size: 1 stride: 2 }"))
    with pytest.raises(md.ShapeError, match=r"'p'.*empty"):
        net.predict(noise(1, 1, 6, 6))
