import functools
import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest

import minidl as md


def test_the_sample_ships_with_the_package():
    (images, labels), (test_images, test_labels) = md.datasets.mnist_sample()
    assert (images.shape, test_images.shape, images.dtype) == ((8000, 1, 28, 28), (2000, 1, 28, 28), np.uint8)
    assert (labels[:5].tolist(), test_labels[:5].tolist()) == ([5, 0, 4, 1, 9], [7, 2, 1, 0, 4])


def test_the_sample_is_the_start_of_mnist(public_data):
    for whole, sample in zip(md.datasets.mnist(public_data / "mnist"), md.datasets.mnist_sample(), strict=True):
        assert len(whole[0]) == len(whole[1]) in (60_000, 10_000)
        assert all((every[: len(some)] == some).all() for every, some in zip(whole, sample, strict=True))


@pytest.fixture
def tiny_mnist(tmp_path, monkeypatch):
    """Folders `good` and `wrong` of two-row files, where `good` has the expected checksums."""
    sums = {}
    for name in md.datasets.MNIST_SHA256:
        content = bytes(16) + bytes([7] * 2 * 784) if "images" in name else bytes(8) + bytes([3, 4])
        sums[name] = hashlib.sha256(content).hexdigest()
        for folder, served in [("good", content), ("wrong", content[:-1] + b"\0")]:
            (tmp_path / folder).mkdir(exist_ok=True)
            (tmp_path / folder / f"{name}.gz").write_bytes(gzip.compress(served))
    monkeypatch.setattr(md.datasets, "MNIST_SHA256", sums)
    return tmp_path


def test_a_folder_is_checked(tiny_mnist):
    packed = tiny_mnist / "good" / "t10k-labels-idx1-ubyte.gz"
    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    packed.write_bytes(packed.read_bytes()[:-9])
    for folder, message in [("good", "cannot be read"), ("wrong", "checksum differs"), ("none", "holds neither")]:
        with pytest.raises(md.DataError, match=message):
            md.datasets.mnist(tiny_mnist / folder)
    packed.unlink()
    assert md.datasets.mnist(tiny_mnist / "good")[1][1].tolist() == [3, 4]


def test_a_download_is_checked_falls_back_and_is_kept(tiny_mnist, monkeypatch):
    def use_mirrors(*folders):
        mirrors = [f"http://127.0.0.1:{server.server_port}/{folder}/" for folder in folders]
        monkeypatch.setattr(md.datasets, "MNIST_MIRRORS", mirrors)

    monkeypatch.setenv("MINIDL_CACHE", str(tiny_mnist / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tiny_mnist)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            use_mirrors("none", "wrong")
            with pytest.raises(md.DataError, match=r"(?s)404.*wrong checksum.*give its folder"):
                md.datasets.mnist()
            assert not list((tiny_mnist / "cache" / "mnist").iterdir())
            for folders in [("wrong", "good"), ("none",)]:
                use_mirrors(*folders)
                (images, labels), _ = md.datasets.mnist()
                assert images.shape == (2, 1, 28, 28) and (images == 7).all() and labels.tolist() == [3, 4]
        finally:
            server.shutdown()
