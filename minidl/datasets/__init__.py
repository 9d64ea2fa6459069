"""Data to try minidl on. README.md in this folder gives its credit and terms."""

import gzip
import hashlib
import os
import zlib
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from minidl.errors import DataError

__all__ = ["mnist", "mnist_sample"]

Split = tuple[np.ndarray, np.ndarray]

MNIST_MIRRORS = (
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
)
MNIST_SHA256 = {  # of the decompressed bytes: copies differ in how they are compressed
    "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
}
LARGEST_FILE = 2**26


def mnist_sample() -> tuple[Split, Split]:
    """MNIST's first 8,000 training and 2,000 test rows, as `(images, labels), (images, labels)`.

    Images are uint8 from 0 to 255, of shape (rows, 1, 28, 28). They ship with minidl, so nothing is downloaded.
    """
    with resources.files(__name__).joinpath("mnist_sample.npz").open("rb") as file, np.load(file) as saved:
        return (saved["train_images"], saved["train_labels"]), (saved["test_images"], saved["test_labels"])


def mnist(folder: str | os.PathLike[str] | None = None) -> tuple[Split, Split]:
    """All of MNIST, in the form of `mnist_sample`, checked against its SHA-256 sums.

    It is read from the four IDX files in `folder`, gzipped or not. Without a folder they are downloaded, once.
    """
    images, labels, test_images, test_labels = (
        _checked(_download(name) if folder is None else _find(Path(folder).expanduser(), name), name)
        for name in MNIST_SHA256
    )
    return _split(images, labels), _split(test_images, test_labels)


def _split(images: bytes, labels: bytes) -> Split:
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 1, 28, 28)
    return pixels.copy(), np.frombuffer(labels, np.uint8, offset=8).copy()


def _find(folder: Path, name: str) -> Path:
    for path in (folder / f"{name}.gz", folder / name):
        if path.is_file():
            return path
    raise DataError(f"{folder} holds neither {name}.gz nor {name}. It is at {MNIST_MIRRORS[0]}{name}.gz")


def _checked(path: Path, name: str, compressed: bool = False) -> bytes:
    try:
        with (gzip.open if compressed or path.suffix == ".gz" else open)(path, "rb") as file:
            content = file.read(LARGEST_FILE)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} cannot be read ({error}). Delete it and fetch it again.") from error
    if hashlib.sha256(content).hexdigest() != MNIST_SHA256[name]:
        raise DataError(f"{path} is not MNIST's {name}: its checksum differs. Delete it and fetch it again.")
    return content


def _download(name: str) -> Path:
    import platformdirs
    import pooch

    def download_and_check(url: str, temporary: str, registry: Any) -> None:
        pooch.HTTPDownloader()(url, temporary, registry)
        _checked(Path(temporary), name, compressed=True)  # before pooch gives it its final name

    folder = Path(os.environ.get("MINIDL_CACHE") or platformdirs.user_cache_dir("minidl"), "mnist")
    faults = []
    for mirror in MNIST_MIRRORS:
        try:
            return Path(pooch.retrieve(f"{mirror}{name}.gz", None, f"{name}.gz", folder, downloader=download_and_check))
        except OSError as error:
            faults.append(f"  {mirror}: {error}")
        except DataError:
            faults.append(f"  {mirror}: what it sent has the wrong checksum")
    raise DataError(
        "\n".join([f"{name}.gz could not be downloaded.", *faults, "Fetch MNIST another way, and give its folder."])
    )
