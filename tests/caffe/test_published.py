"""Models that Caffe itself trained, and the nets that it ships."""

import gzip
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import minidl as md
from tests.caffe.files import blob, caffemodel, memory, noise, opencv
from tests.export.runtime import check_export


@pytest.fixture
def caffe(public_data):
    return public_data / "caffe"


@pytest.fixture
def mnist(public_data):
    def read(name, header):
        return np.frombuffer(gzip.decompress((public_data / "mnist" / name).read_bytes()), np.uint8, offset=header)

    images, labels = read("t10k-images-idx3-ubyte.gz", 16), read("t10k-labels-idx1-ubyte.gz", 8)
    return images.reshape(-1, 1, 28, 28)[:5000], labels[:5000]


def test_lenet_scores_what_it_did_in_caffe(caffe, mnist, tmp_path):
    data = [memory(*mnist, phase="test", batch_size=100)]
    net = md.from_caffe(caffe / "lenet/lenet_train_test.prototxt", caffe / "lenet/lenet_iter_10000.caffemodel", data)
    report = net.evaluate()
    assert report["accuracy"] * 5000 == pytest.approx(4930)
    assert report["loss"] == pytest.approx(0.0444183, abs=2e-7)
    assert (net.classify(mnist[0]) == mnist[1]).sum() == 4930
    check_export(net, {"data": mnist[0]}, tmp_path)


def test_lenet_agrees_with_opencv(caffe, mnist):
    files, x = (caffe / "lenet/lenet.prototxt", caffe / "lenet/lenet_iter_10000.caffemodel"), mnist[0][:100] / 256
    net = md.from_caffe(*files)
    assert " ".join(layer.name for layer in net.layers) == "data conv1 pool1 conv2 pool2 ip1 relu1 ip2 prob"
    np.testing.assert_allclose(net.predict(x), opencv(*files, x.astype(np.float32)), atol=1e-4)
    np.testing.assert_allclose(net.predict(x, "ip1"), opencv(*files, x.astype(np.float32), "relu1"), atol=1e-4)


def test_cifar10_quick_agrees_with_opencv_from_either_format(caffe):
    folder, x = caffe / "cifar10_quick", 50 * noise(8, 3, 32, 32)
    prototxt, binary = folder / "cifar10_quick.prototxt", folder / "cifar10_quick_iter_4000.caffemodel"
    np.testing.assert_allclose(md.from_caffe(prototxt, binary).predict(x), opencv(prototxt, binary, x), atol=1e-4)

    hdf5 = folder / "cifar10_quick_iter_5000.caffemodel.h5"
    with h5py.File(hdf5) as file:  # OpenCV reads the binary format alone
        weights = {name: [each[()] for each in group.values()] for name, group in file["data"].items()}
    Path("copy.caffemodel").write_bytes(caffemodel(weights))
    expected = opencv(prototxt, "copy.caffemodel", x)
    np.testing.assert_allclose(md.from_caffe(prototxt, hdf5).predict(x), expected, atol=1e-4)


@pytest.mark.parametrize(("name", "count"), [("alexnet", 60_965_224), ("googlenet", 6_998_552)])
def test_the_imagenet_nets_have_their_known_sizes(caffe, name, count):
    net = md.from_caffe(caffe / f"nets/{name}.prototxt")
    assert sum(map(np.prod, net.parameters.shapes.values())) == count


@pytest.mark.slow
def test_googlenet_agrees_with_opencv_and_onnx_runtime(caffe, tmp_path):
    prototxt, weights = caffe / "nets/googlenet.prototxt", {}
    for seed, (name, shape) in enumerate(md.from_caffe(prototxt).parameters.shapes.items()):
        spread = np.float32(np.sqrt(2 / np.prod(shape[1:])) if shape[1:] else 0.1)
        weights.setdefault(name.rpartition("/")[0], []).append(noise(*shape, seed=seed) * spread)
    Path("random.caffemodel").write_bytes(caffemodel(weights))
    net, x = md.from_caffe(prototxt, "random.caffemodel"), noise(37, 3, 224, 224)
    np.testing.assert_allclose(net.predict(x[:2]), opencv(prototxt, "random.caffemodel", x[:2]), atol=1e-4)
    check_export(net, {"data": x}, tmp_path)


LABELS = np.arange(8) % 2
TRAINING_NETS = {
    "autoencoder": (memory(abs(noise(8, 1, 28, 28)).clip(0, 1) * 255), {"cross_entropy_loss", "l2_error"}),
    "cifar10_batchnorm": (memory(50 * noise(8, 3, 32, 32), LABELS), {"loss", "accuracy"}),
    "hdf5_classification": (memory(noise(8, 4), LABELS), {"loss", "accuracy"}),
    "siamese": (memory(50 * noise(8, 2, 28, 28), LABELS, tops=("pair_data", "sim")), {"loss"}),
}


@pytest.mark.parametrize("name", TRAINING_NETS)
def test_the_training_nets_learn(caffe, name):
    Path("examples/cifar10").mkdir(parents=True)
    Path("examples/cifar10/mean.binaryproto").write_bytes(blob(noise(3, 32, 32), old=True))
    data, scores = TRAINING_NETS[name]
    net = md.from_caffe(caffe / f"nets/{name}_train_test.prototxt", data=[data], backend="reference")
    history = md.Solver(net, md.SGD(0.001), progress=False).solve(max_iter=3)
    assert history.loss[-1] < history.loss[0]
    assert set(net.evaluate(data)) == scores


def test_lenets_solver_file_trains_it(caffe, mnist):
    plan = md.read_caffe_solver(Path(shutil.copytree(caffe / "lenet", "elsewhere")) / "lenet_solver.prototxt")
    assert plan.method == md.SGD(md.schedules.Inv(0.01, 1e-4, 0.75), momentum=0.9, weight_decay=5e-4)
    train = memory(*mnist, name="train", rows=slice(4000), batch_size=64, shuffle=True)
    net = plan.net(data=[train, memory(*mnist, name="test", rows=slice(4000, None), phase="test")])
    assert plan.solver(net, progress=False).solve(max_iter=200).validation["accuracy"][-1] > 0.9
