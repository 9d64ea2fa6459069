"""External weights, and files that are damaged or too large."""

import os
import random

import numpy as np
import pytest

import minidl as md
from tests.from_onnx.graphs import check, model, onnx, saved
from tests.from_onnx.test_operators import CASES, FREE


def external(folder, location="weights.bin", **entries):
    """A model in `folder / "model"`, with its weights both there and in `folder`."""
    found = model("y = MatMul(x, w)", "N, 4", w=(4, 3))
    (weight,) = found.graph.initializer
    (folder / "model").mkdir(exist_ok=True)
    for each in (folder, folder / "model"):
        (each / "weights.bin").write_bytes(bytes(8) + weight.raw_data + bytes(8))
    weight.ClearField("raw_data")
    weight.data_location = weight.EXTERNAL
    for key, value in ({"location": location, "offset": 8, "length": 48} | entries).items():
        weight.external_data.add(key=key, value=str(value))
    return saved(found, folder / "model")


def test_external_weights_are_read_and_never_replaced(tmp_path):
    net = check(path := external(tmp_path))
    with pytest.raises(md.MinidlError):
        net.save(path.with_name("weights.bin"), force=True)
    check(path)


def test_a_model_and_its_weights_may_both_be_links_into_one_store(tmp_path):
    path = external(tmp_path)
    (tmp_path / "view").mkdir()
    for name in (path.name, "weights.bin"):
        (tmp_path / "view" / name).symlink_to(path.with_name(name))
    assert md.from_onnx(tmp_path / "view" / path.name).start["w"].shape == (4, 3)


@pytest.mark.parametrize(
    "location",
    [
        "../weights.bin",
        "..\\weights.bin",
        "../model/weights.bin",
        "{}/weights.bin",
        "{}/model/weights.bin",
        "link",
        "up/weights.bin",
        "hard",
    ],
)
def test_weights_from_outside_the_folder_are_refused(location, tmp_path):
    path = external(tmp_path, location.format(tmp_path))
    path.with_name("link").symlink_to(tmp_path / "weights.bin")
    path.with_name("up").symlink_to(tmp_path)
    path.with_name("hard").hardlink_to(tmp_path / "weights.bin")
    with pytest.raises(md.ConfigError, match=r"out of (its|the) folder"):
        md.from_onnx(path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        *(({"location": name}, "Put that file beside it") for name in ("missing.bin", "pipe", "")),
        *(({"location": name}, "damaged|cannot read|beside") for name in ("a\0b", "loop", "x" * 5000)),
        *((each, "damaged") for each in [{"offset": 40}, {"offset": -1}, {"offset": "x"}, {"offset": 10**30}]),
        *(({"length": length}, "damaged") for length in (44, 56, -1, 10**30)),
    ],
)
def test_weights_that_cannot_be_read(entries, message, tmp_path):
    path = external(tmp_path, **entries)
    os.mkfifo(path.with_name("pipe"))
    path.with_name("loop").symlink_to("loop")
    with pytest.raises(md.ConfigError, match=message):
        md.from_onnx(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged"),
        (b"a,b\n1,2\n", "damaged"),
        (FREE.SerializeToString()[:-300], "damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (model("y = Relu(a) a = Relu(y)").SerializeToString(), "'a' is used before"),
    ],
    ids=["empty", "text", "cut short", "pointer", "cycle"],
)
def test_what_is_no_model(content, message, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(md.ConfigError, match=message):
        md.from_onnx(tmp_path / "model.onnx")


def test_what_is_no_file(tmp_path):
    for path, message in [(tmp_path, "not a file"), (tmp_path / "none.onnx", "No such file"), (None, "path")]:
        with pytest.raises(md.ConfigError, match=message):
            md.from_onnx(path)


def test_an_oversized_file_is_not_read(tmp_path):
    os.truncate(path := saved(FREE, tmp_path), 2**32)
    with pytest.raises(md.ConfigError, match="less than 2 GiB"):
        md.load(path)


def doubling(node, count=60, last="y = Identity({})"):
    return " ".join(node.format(new=f"a{n + 1}", old=f"a{n}") for n in range(count)) + " " + last.format(f"a{count}")


def calls(depth, times):
    header, body = (
        '<domain: "own", opset_import: ["" : 20, "own" : 1]>',
        "y = own.F{0}(x)" if times == 1 else "a = own.F{0}(x) y = own.F{0}(a)",
    )
    functions = [
        f"{header} F{n}(x) => (y) {{ {body.format((n + 1) % depth if times == 1 else n + 1)} }}" for n in range(depth)
    ]
    return model("y = own.F0(x)", more=" ".join(functions))


HUGE = [10**6, 10**6]
BOMBS = {
    "filled weights": model("w = ConstantOfShape(s) y = MatMul(x, w)", "N, 1000000", s=HUGE),
    "input": model("y = Relu(x)", "N, 1000000, 1000000"),
    "expand": model("y = Expand(x, s)", "N, 1, 1", s=HUGE),
    "tile": model("w = Tile(a, s) y = Add(x, w)", "N, 1, 1", a=[[1]], s=HUGE),
    "range": model("w = Range(a, b, c) y = Gather<axis = 1>(x, w)", a=0, b=10**12, c=1),
    "pad": model("y = Pad(x, p)", "N, 4", p=[0, 0, 0, 10**12]),
    "resize": model('y = Resize(x, "", f)', f=[1, 1, 1e6 + 0.5, 1e6]),
    "pool": model("y = AveragePool<kernel_shape = [1000000000], pads = [999999999, 999999999]>(x)", "N, 1, 4"),
    "concatenation": model(
        doubling("{new} = Concat<axis = 0>({old}, {old})", last="y = Gather<axis = 1>(x, {})"), a0=[0]
    ),
    "size": model("a0 = Shape<end = 1>(x) " + doubling("{new} = Mul({old}, {old})", last="y = Reshape(x, {})")),
    "recursion": calls(2, 1),
    "calls": calls(30, 2),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_small_file_cannot_ask_for_endless_work(name, tmp_path):
    with pytest.raises(md.ConfigError, match=r"too l(arge|ong)|more arithmetic|cannot be resized"):
        md.from_onnx(saved(BOMBS[name], tmp_path))


WINDOWS = model(
    """a = Conv<pads = [1, 1, 1, 1], strides = [1, 1], group = 2>(x, w, b) c = BatchNormalization(a, b, b, b, v)
    d = MaxPool<kernel_shape = [2, 2], dilations = [1, 2]>(c) e = ConvTranspose<strides = [1, 1], group = 2>(d, w)
    f = AveragePool<kernel_shape = [2, 2], pads = [1, 0, 1, 0]>(e) g = LRN<size = 3>(f) h = Pad<mode = "reflect">(g, p)
    i = Flatten(h) j = Slice(i, s, t, s) y = Gemm<transB = 1>(j, m, b)""",
    w=(4, 2, 3, 3),
    b=(4,),
    v=np.ones(4),
    p=[0, 0, 1, 0, 0, 0, 0, 1],
    s=[1],
    t=[6],
    m=(4, 5),
)
ODD = [-(2**62), -7, -1, 0, 1, 2, 3, 5, 2**20, 2**31, 2**62]


def damaged(found, chance):
    """With bytes changed; or, to get past the parser, with one part changed."""
    content = bytearray(found.SerializeToString())
    if chance.random() < 0.3:
        for _ in range(chance.randint(1, 3)):
            content[chance.randrange(len(content))] = chance.randrange(256)
        return bytes(content)
    graph = (found := onnx.load_from_string(bytes(content))).graph
    node, other = chance.choices(graph.node, k=2)
    attribute = chance.choice(node.attribute or [onnx.AttributeProto()])
    match chance.randrange(6):
        case 0:
            node.op_type = chance.choice([each.op_type for case in CASES.values() for each in case.graph.node])
        case 1:
            node.input[chance.randrange(len(node.input))] = chance.choice([*other.input, *other.output, ""])
        case 2 if graph.initializer:
            array = onnx.numpy_helper.to_array(tensor := chance.choice(graph.initializer)).copy()
            array.flat[: chance.randint(0, 1) or None] = chance.choice(ODD[1:-2] if array.itemsize < 8 else ODD)
            array = chance.choice([array, array, array.ravel(), array[None], array.ravel()[1:], array.astype(bool)])
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
        case 3:
            chance.choice(graph.input[0].type.tensor_type.shape.dim).dim_value = chance.choice(ODD)
        case _ if attribute.ints:
            attribute.ints[chance.randrange(len(attribute.ints))] = chance.choice(ODD)
        case _:
            attribute.i, attribute.f = chance.choice(ODD), chance.choice([np.nan, np.inf, 0, -1])
    return found.SerializeToString()


@pytest.mark.parametrize("seeds", [range(300), pytest.param(range(300, 1200), marks=pytest.mark.slow)], ids=str)
def test_a_damaged_file_gives_a_net_or_a_minidl_error(seeds, tmp_path):
    models, path, refused = [*CASES.values(), *[FREE, WINDOWS] * 8], tmp_path / "model.onnx", 0
    for seed in seeds:
        chance = random.Random(seed)
        path.write_bytes(damaged(chance.choice(models), chance))
        try:
            md.load(path, "reference")
        except md.MinidlError as error:
            assert str(error).replace("\n", "").isprintable() and len(str(error)) < 3000, seed
            refused += 1
    assert 0.2 < refused / len(seeds) < 0.9
