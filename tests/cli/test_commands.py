import csv
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import minidl as md

X = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
NAMES = np.array(["=low", "high"])[(X[:, 0] > 0).astype(int)]
NET = """
layer { name: "rows" type: "Data" top: "x" top: "y" data_param { source: "rows_lmdb" batch_size: 12 } }
layer { name: "ip" type: "InnerProduct" bottom: "x" top: "ip" inner_product_param { num_output: 2 } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "ip" bottom: "y" top: "loss" }
layer { name: "accuracy" type: "Accuracy" bottom: "ip" bottom: "y" top: "accuracy" }
"""


@pytest.fixture
def minidl(command):
    Path("rows.csv").write_text(
        "a,b,c,label\n" + "".join(f"{a},{b},{c},{k}\n" for (a, b, c), k in zip(X, NAMES, strict=True))
    )

    command("pack rows.csv rows.h5")
    solver("run").solve(10)
    md.load("run").save("model.h5")
    return command


def solver(folder, **options):
    layers = [
        md.HDF5Data(name="train", source="rows.h5", batch_size=8),
        md.HDF5Data(name="test", source="rows.h5", batch_size=8, phase="test") if options else None,
        md.InnerProduct(name="ip", output_dim=2, bottoms="data"),
        md.Dropout(name="drop", ratio=0.1),
        md.SoftmaxLoss(name="loss", bottoms=["drop", "label"]),
        md.Accuracy(name="accuracy", bottoms=["drop", "label"]),
    ]
    net = md.Net(filter(None, layers), classes=["=low", "high"])
    return md.Solver(net, md.Adam(md.schedules.Inv(0.1, 0.1, 1)), folder, clip_norm=0.5, progress=False, **options)


def scores():
    parameters = md.load("model.h5").parameters
    return X @ parameters["ip/weight"].T + parameters["ip/bias"]


def test_pack_and_inspect(minidl):
    facts = minidl("pack rows.csv more.h5 --drop b --shape 1x2 --json")
    with h5py.File("more.h5") as file:
        assert np.array_equal(file["data"], X[:, None, ::2])
    assert facts == minidl("inspect more.h5 --json")
    assert facts["datasets"]["label"]["classes"] == {"=low": (X[:, 0] <= 0).sum(), "high": (X[:, 0] > 0).sum()}
    assert minidl("inspect model.h5 --json")["parameters"] == {"ip/weight": [2, 3], "ip/bias": [2]}
    facts = minidl("inspect run --json")
    assert (facts["kind"], facts["iteration"], facts["snapshots"]) == ("run", 10, ["iter_000010.h5"])
    assert "After 10 iterations" in minidl("inspect run")


def test_train_continues_a_run_bit_for_bit(minidl):
    assert minidl("train run --data rows.h5 --max-iter 100 --log log.csv --json")["iteration"] == 100
    unbroken = solver(None)
    loss = unbroken.solve(100).loss
    assert np.array_equal(md.load("run").parameters["ip/weight"], unbroken.net.parameters["ip/weight"])
    assert float(Path("log.csv").read_text().split()[1].split(",")[1]) == loss.mean()


@pytest.mark.filterwarnings("ignore:.*training rows too")
def test_train_keeps_the_best_weights_of_a_run_up_to_date(minidl):
    solver("best", validate_every=1, callbacks=[md.KeepBest("loss")]).solve(2)
    before = md.load("best").evaluate("rows.h5")["loss"]
    assert "--test-data" in minidl("train best --data rows.h5 --max-iter 50", code=1)
    minidl("train best --data rows.h5 --test-data rows.h5 --max-iter 50")
    assert md.load("best").evaluate("rows.h5")["loss"] < before / 2


def test_train_goes_on_from_a_model_and_resumes(minidl):
    line = "train model.h5 --data rows.h5 --method sgd --lr 0.1 --batch-size 20 --snapshots tuned --epochs"
    assert "from iteration 0 to 15" in minidl(f"{line} 5")
    assert "from iteration 15 to 30" in minidl(f"{line} 10")
    assert md.load("tuned").evaluate("rows.h5")["loss"] < md.load("model.h5").evaluate("rows.h5")["loss"]


def test_train_takes_method_batch_size_and_tops_from_caffes_files(minidl):
    pytest.importorskip("google.protobuf")
    Path("net.prototxt").write_text(NET)
    Path("solver.prototxt").write_text(
        'net: "net.prototxt" base_lr: 1 lr_policy: "fixed" max_iter: 1 snapshot_prefix: "out"'
    )
    y = (X[:, 0] > 0).astype(int)
    with h5py.File("numbers.h5", "w") as file:
        file["x"], file["kind"] = X[:12], 2 * y[:12] - 1
    assert "--data" in minidl("train solver.prototxt", code=1)
    line = "train solver.prototxt --data numbers.h5 --dataset y=kind"
    assert "--class" in minidl(line, code=1)
    assert minidl(f"{line} --class -1 --class 1 --json")["loss"] == pytest.approx(np.log(2))
    step = (np.eye(2)[y[:12]] - 0.5).T @ X[:12] / 12  # from zero weights, at the rate 1
    np.testing.assert_allclose(md.load("out").parameters["ip/weight"], step, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:.*training rows too")
def test_train_prunes_and_validates_as_the_run_did(minidl):
    solver("all", keep=100, snapshot_every=2, validate_every=3).solve(10)
    minidl("train all --data rows.h5 --test-data rows.h5 --max-iter 14")
    assert minidl("inspect all --json")["snapshots"] == [f"iter_{n:06}.h5" for n in range(14, 0, -2)]
    with h5py.File("all/iter_000014.h5") as file:
        assert file["history/validation_iterations"][()].tolist() == [0, 3, 6, 9, 10, 12, 14]


def test_train_balances_a_model_by_the_new_labels(minidl):
    layers = [
        md.MemoryData(data=[X, np.arange(60) < 6], batch_size=60),
        md.InnerProduct(name="ip", output_dim=2, weight_init=0),
        md.SoftmaxLoss(name="loss", bottoms=["ip", "label"], class_weights="balanced"),
    ]
    md.Net(layers).save("balanced.h5")
    with h5py.File("other.h5", "w") as file:
        file["data"], file["label"] = X, np.arange(60) < 45
    line = "train balanced.h5 --data other.h5 --method sgd --lr 1 --batch-size 60 --snapshots b --max-iter"
    minidl(f"{line} 1")
    np.testing.assert_allclose(md.load("b").parameters["ip/bias"], 0, atol=1e-7)  # equal classes pull equally
    assert "from iteration 1 to 2" in minidl(f"{line} 2")
    assert "from iteration 2 to 3" in minidl("train b --data other.h5 --max-iter 3")


def test_train_fine_tunes_a_caffe_net_with_a_new_last_layer(minidl):
    pytest.importorskip("google.protobuf")
    head = 'layer { name: "new" type: "InnerProduct" bottom: "ip" top: "ip" inner_product_param { num_output: 2 } }\n'
    Path("net.prototxt").write_text(NET.replace('layer { name: "loss"', head + 'layer { name: "loss"'))
    Path("solver.prototxt").write_text('net: "net.prototxt" base_lr: 1 lr_policy: "fixed" max_iter: 1')
    with h5py.File("old.caffemodel.h5", "w") as old, h5py.File("numbers.h5", "w") as rows:
        old["data/ip/0"], old["data/ip/1"], rows["x"], rows["y"] = X[:2], X[2, :2], X, X[:, 0] > 0
    line = "train solver.prototxt --data numbers.h5 --weights old.caffemodel.h5 --snapshots out"
    assert "--skip" in minidl(line, code=1)
    minidl(f"{line} --skip new")
    parameters = md.load("out").parameters
    assert np.array_equal(parameters["ip/weight"], X[:2])  # no gradient passes the new layer's zeros
    assert parameters["new/weight"].any()
    assert "--skip" in minidl("train run --data rows.h5 --max-iter 20 --skip ip", code=1)


def test_a_layer_of_ones_own_is_found_by_import(minidl):
    Path("mine.py").write_text(
        "import minidl as md\nclass Doubled(md.Layer):\n    def forward(self, scope, x):\n        return 2 * x\n"
    )
    save = "import minidl as md, mine; md.Net([md.Input(shape=3), mine.Doubled(name='d')]).save('mine.h5')"
    subprocess.run([sys.executable, "-c", save], check=True)
    assert "--import" in minidl("predict mine.h5 rows.h5 out.npy", code=1)
    assert "mien.py" in minidl("--import mien.py predict mine.h5 rows.h5 out.npy", code=1)
    minidl("--import mine.py predict mine.h5 rows.h5 out.npy")
    assert np.array_equal(np.load("out.npy"), 2 * X)


def test_test_and_predict(minidl):
    guesses = np.array(["=low", "high"])[scores().argmax(1)]
    facts = minidl("test model.h5 rows.h5 --json")
    assert (facts["rows"], facts["classes"]) == (60, ["=low", "high"])
    assert facts["scores"]["accuracy"] == pytest.approx((guesses == NAMES).mean())
    assert "commonest class" in minidl("test run rows.h5")
    assert minidl("predict model.h5 rows.h5 out.csv --json") == {"output": "out.csv", "rows": 60}
    written = [row["class"] for row in csv.DictReader(Path("out.csv").read_text().splitlines())]
    assert written == [each.replace("=", "'=") for each in guesses]
    with h5py.File("matlab.h5", "w") as file:
        file["x"] = X.T
    minidl("predict run matlab.h5 out.npy --top ip --matlab --dataset data=x")
    np.testing.assert_allclose(np.load("out.npy"), scores(), rtol=1e-5)


def test_test_predict_and_train_match_columns_by_name(minidl):
    lines = "".join(f"{k},{c},{n},{a},{b}\n" for n, ((a, b, c), k) in enumerate(zip(X, NAMES, strict=True)))
    Path("mixed.csv").write_text("truth,c,Id,a,b\n" + lines)
    facts = minidl("test model.h5 mixed.csv --json")
    assert (facts["data"], facts["scores"]) == ("mixed.csv", minidl("test model.h5 rows.h5 --json")["scores"])
    minidl("predict model.h5 mixed.csv out.npy --top ip")
    np.testing.assert_allclose(np.load("out.npy"), scores(), rtol=1e-5)
    minidl("pack mixed.csv mixed.h5")
    line = "train model.h5 --method sgd --lr 0.1 --max-iter 3 --json"
    assert (
        minidl(f"{line} --data mixed.h5 --snapshots m")["loss"]
        == minidl(f"{line} --data rows.h5 --snapshots r")["loss"]
    )
    assert minidl("test m rows.csv --json")["scores"] == minidl("test r mixed.csv --json")["scores"]
    Path("odd.csv").write_text("a,b,c,label\n1,2,3,unheard\n")
    assert "Error: odd.csv" in minidl("test model.h5 odd.csv", code=1)


def test_time(minidl):
    facts = minidl("time model.h5 --rows 5 --backend cpu --json")
    assert facts["rows"] == 5
    assert sum(each["share"] for each in facts["timings"]) == pytest.approx(1)
    assert "ip" in {each["layer"] for each in facts["timings"]}


def test_draw(minidl):
    minidl("draw run net.svg")
    assert ">InnerProduct<" in Path("net.svg").read_text(encoding="utf-8")
    pytest.importorskip("matplotlib")
    for line in ("draw run a.png --what history", "draw run b.png --what filters", "test run rows.h5 --plot c.png"):
        minidl(line)
    assert [Path(f"{name}.png").read_bytes()[1:4] for name in "abc"] == [b"PNG"] * 3


def test_convert(minidl):
    minidl("convert run copy.h5")
    minidl("convert copy.h5 weights.npz")
    with np.load("weights.npz") as saved:
        np.testing.assert_allclose(saved["ip/weight"], md.load("run").parameters["ip/weight"], rtol=1e-6)
    runtime = pytest.importorskip("onnxruntime")
    minidl("convert copy.h5 net.onnx")
    (found,) = runtime.InferenceSession("net.onnx").run(None, {"data": X})
    np.testing.assert_allclose(found, np.exp(scores()) / np.exp(scores()).sum(1)[:, None], rtol=1e-4)


def test_data_in_place_of_a_model_is_not_taken_for_a_caffe_net(minidl):
    assert "not a minidl model" in minidl("test rows.csv model.h5", code=1)
    assert "such as one of data" in minidl("test rows.h5 model.h5", code=1)


def test_version(minidl):
    assert minidl("--version").startswith("minidl ")


def test_devices(minidl, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    found = minidl("devices --json")
    assert {name: each["available"] for name, each in found.items()} == {"cpu": True, "gpu": False, "reference": True}
    assert "pip install" in found["gpu"]["detail"]


def test_demo(minidl):
    facts = minidl("demo --max-iter 100 --backend cpu --save lenet.h5 --json")
    assert facts["test"]["scores"]["accuracy"] > 0.88
    assert sum(value.size for value in md.load("lenet.h5").parameters.values()) == 431_080


@pytest.mark.slow
def test_caffes_lenet_from_the_files_that_it_was_published_in(minidl, public_data):
    Path("public").symlink_to(public_data)
    minidl("pack public/mnist/t10k-images-idx3-ubyte.gz public/mnist/t10k-labels-idx1-ubyte.gz mnist.h5")
    with h5py.File("mnist.h5") as whole, h5py.File("half.h5", "w") as half:
        half["data"], half["label"] = whole["data"][:5000], whole["label"][:5000]
    assert "431,080" in minidl("inspect public/caffe/lenet/lenet.prototxt")
    net = "public/caffe/lenet/lenet_train_test.prototxt --weights public/caffe/lenet/lenet_iter_10000.caffemodel"
    minidl(f"convert {net} lenet.h5 --data half.h5")
    for model in (net, "lenet.h5"):
        found = minidl(f"test {model} half.h5 --backend cpu --json")["scores"]
        assert found == pytest.approx({"accuracy": 4930 / 5000, "loss": 0.0444183}, abs=1e-6)


@pytest.mark.parametrize(
    "line",
    [
        "pack rows.csv old.h5",
        "predict run rows.h5 old.csv",
        "draw run old.svg",
        "convert run old.npz",
        "convert run old.h5",
        "demo --max-iter 1 --backend cpu --save old.h5",
    ],
)
def test_nothing_is_overwritten_without_force(minidl, line):
    output = Path(line.split()[-1])
    output.write_bytes(b"old")
    assert "--force" in minidl(line, code=1)
    assert output.read_bytes() == b"old"
    minidl(f"{line} --force")
    assert output.stat().st_size > 100


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict run rows.h5 rows.h5 --force", "is read from that file"),
        ("convert model.h5 model.h5 --force", "is read from that file"),
        ("predict run rows.csv rows.csv --force", "is read from that file"),
        ("predict run rows.h5 run/iter_000010.h5 --force", "is read from that file"),
        ("convert run run/iter_000010.h5 --force", "is read from that file"),
        ("pack rows.csv rows.csv --force", "must end in .h5"),
        ("pack rows.csv model.h5/x.h5", "cannot write"),
        ("pack rows.csv x.h5 --shape big", "such as 1,28,28"),
        ("demo --save model.h5", "--force"),
        ("inspect [red]\x1b[2J.h5", "\\x1b"),
        ("inspect .", "give a glob"),
        ("test model.h5", "no test data"),
        ("test rows.h5 model.h5", "not a minidl model"),
        ("test model.h5 rows.h5 --backend cuda", "not a backend"),
        ("test net.caffemodel rows.h5", "--weights"),
        ("convert net.prototxt x.onnx", "--weights"),
        ("predict run rows.h5 x.csv --top ipp", "Did you mean 'ip'"),
        ("train run --max-iter 20", "--data"),
        ("train run --data rows.h5", "--max-iter"),
        ("train run --data rows.h5 --max-iter 20 --batch-size 9", "batch_size"),
        ("train model.h5 --data rows.h5 --max-iter 20", "--method"),
        ("train model.h5 --data rows.h5 --max-iter 20 --method adam --lr 1", "--snapshots"),
    ],
)
def test_a_mistake_is_one_message_and_changes_nothing(minidl, line, message):
    before = {path: path.stat().st_mtime_ns for path in Path().iterdir()}
    found = minidl(line, code=1)
    assert message in found
    assert "\x1b" not in found
    assert {path: path.stat().st_mtime_ns for path in Path().iterdir()} == before


def test_help_loads_no_compiler_and_no_extra():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "minidl", "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0
    commands = ["demo", "inspect", "pack", "train", "test", "predict", "time", "draw", "convert", "devices"]
    assert all(f"\n  {name} " in done.stdout for name in commands)
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert not loaded & {
        "llvmlite",
        "matplotlib",
        "onnx",
        "google.protobuf",
        "scipy",
        "tensorboardX",
        "rich",
        "pandas",
    }


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_command_that_is_stopped_leaves_no_file(tmp_path, number):
    os.mkfifo(tmp_path / "rows.csv")
    command = [sys.executable, "-m", "minidl", "pack", tmp_path / "rows.csv", tmp_path / "out.h5"]
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's children would ignore it
    child = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, usual)
    with child, (tmp_path / "rows.csv").open("w"):
        assert len(list(tmp_path.iterdir())) == 2  # it has begun to write, and waits for rows
        child.send_signal(number)
        assert child.wait(30) == 128 + number
        assert "Traceback" not in child.stderr.read()
    assert [each.name for each in tmp_path.iterdir()] == ["rows.csv"]


def test_the_commands_in_the_manual_run(minidl):
    page = (Path(__file__).parents[2] / "docs" / "command-line.md").read_text(encoding="utf-8")
    script, commands = re.findall(r"^```\w+\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    exec(script, {})
    for line in commands.splitlines():
        minidl(line.removeprefix("minidl "))
    assert md.load("fruit-model.h5").evaluate("fruit.h5")["accuracy"] > 0.95
