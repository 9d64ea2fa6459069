"""The HDF5 file of a model or a snapshot: a JSON header, named arrays, and one digest over both."""

import hashlib
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import h5py
import numpy as np

from minidl.arguments import PathLike
from minidl.atomic import refuse_input, replacing
from minidl.data.storage import kinds
from minidl.errors import SnapshotError
from minidl.snapshots import format_1
from minidl.text import printable, shortened

FORMAT_VERSION = 2
MAX_HEADER_BYTES = 2**26
MAX_DEPTH = 64
MAX_ENTRIES = 10**6

# These versions of HDF5's structures carry checksums, so damage to them is found before it is acted on.
_HDF5_VERSIONS = ("v110", "v110")
_LARGEST = float(np.finfo(np.float32).max)
_MALFORMED = (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, RuntimeError, ArithmeticError)

_DATA = "If it holds data, pack it with `minidl pack`, and give that to a data layer or to predict."
_WEIGHTS = "To use weights from it, build the net and call net.load_weights(path)."
_ADVICE = {
    kinds.TABLE: _DATA,
    kinds.PARQUET: _DATA,
    kinds.ZIP: _WEIGHTS,
    kinds.SAFETENSORS: _WEIGHTS,
    kinds.ONNX: "md.load(path) gives it as a net, and md.from_onnx(path) as a layer.",
    "a PyTorch file": "Read it with PyTorch, and give the module to md.from_torch or the dict to net.load_weights.",
    "a file of Caffe's weights": "Give it to md.from_caffe as weights=, with its prototxt.",
    kinds.GIT_LFS: "Fetch the file itself with `git lfs pull`.",
}


class UnusableError(SnapshotError):
    """A file that is not what its name says. Resuming passes over it."""


class DamagedError(UnusableError):
    """A file of minidl's that is not as it was written."""


@dataclass(frozen=True)
class Contents:
    header: dict[str, Any]
    arrays: Mapping[str, np.ndarray]

    def stored(self) -> dict[str, np.ndarray]:
        header = json.dumps(self.header, allow_nan=False).encode()
        return {**self.arrays, "header": np.frombuffer(header, np.uint8)}

    def under(self, group: str) -> dict[str, np.ndarray]:
        """The arrays of one group, by their names within it."""
        start = f"{group}/"
        return {name.removeprefix(start): array for name, array in self.arrays.items() if name.startswith(start)}


def grouped(group: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {f"{group}/{name}": array for name, array in arrays.items()}


def digest(arrays: Mapping[str, np.ndarray]) -> str:
    """SHA-256 over names, types, shapes and values."""
    total = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        array = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
        total.update(json.dumps([name, array.dtype.str, array.shape]).encode())
        total.update(array.reshape(-1).view(np.uint8).data)
    return total.hexdigest()


def is_finite(values: Any) -> bool:
    """As float32, so that every backend diverges alike and can load the others' files. Takes a program's copy too."""
    if hasattr(values, "is_finite"):
        return bool(values.is_finite())
    return bool(float(np.min(values, initial=0)) >= -_LARGEST and float(np.max(values, initial=0)) <= _LARGEST)


def write(path: Path, contents: Contents, reads: Iterable[Path] = ()) -> None:
    arrays = contents.stored()
    # HDF5 does not recover from a failed write, so it writes to memory and never meets a full disk.
    image = io.BytesIO()
    with h5py.File(image, "w", libver=_HDF5_VERSIONS) as file:
        file.attrs["format"] = np.bytes_("minidl")
        file.attrs["format_version"] = FORMAT_VERSION
        file.attrs["digest"] = np.bytes_(digest(arrays))
        for name, array in arrays.items():
            file.create_dataset(_escaped(name), data=array)
    write_whole(path, image.getbuffer(), reads)


def refuse_replacing(path: Path, reads: Iterable[Path], force: bool, is_own: Callable[[Path], bool], own: str) -> None:
    """Only an empty file or one that `is_own` may be replaced unless forced, and never one of `reads`."""
    refuse_input(path, reads, SnapshotError)
    if not force and os.path.isfile(path) and path.stat().st_size and not is_own(path):  # noqa: PTH113
        raise SnapshotError(
            f"{path} exists, and is not {own}: it may hold data, or the state of a run. "
            "Choose another name, or give force=True to replace it."
        )


def write_whole(path: Path, content: bytes | memoryview, reads: Iterable[Path] = ()) -> None:
    """Afterwards `path` holds all of `content`, or whatever it held before. It may not be one of `reads`."""
    with replacing(path, SnapshotError, reads) as partial:
        partial.write_bytes(content)


def _escaped(name: str) -> str:
    """A path in which HDF5 gives no part a meaning of its own, whatever a layer is called."""
    group, *rest = name.split("/", 1)
    parts = [group, *rest[0].rsplit("/", 1)] if rest else [group]
    special = {"": "%", ".": "%2E"}
    return "/".join(special.get(part) or quote(part, safe=" ", errors="surrogatepass") for part in parts)


def _unescaped(path: str) -> str:
    return "/".join("" if part == "%" else unquote(part, errors="surrogatepass") for part in path.split("/"))


def read(path: Path) -> Contents:
    """Reads no other file, and takes no more memory than the file is long."""
    with _opened(path) as file:
        version = file.attrs.get("format_version")
        if version > FORMAT_VERSION:
            raise SnapshotError(
                f"{path} has format {version}, from a newer minidl; this one reads up to {FORMAT_VERSION}. "
                "To read it, upgrade minidl."
            )
        arrays = {_unescaped(name): dataset[...] for name, dataset in _datasets(file).items()}
        if digest(arrays).encode() != file.attrs["digest"]:
            raise ValueError("its contents do not match their digest")
        header = _parsed(arrays.pop("header"))
        return Contents(format_1.upgraded(header, arrays) if version == 1 else header, arrays)


def is_model(path: Path) -> bool:
    """Whether it is a file of minidl's that holds no run. It need not be whole."""
    with suppress(SnapshotError), _opened(path) as file:
        return "lineage" not in file
    return False


def holds(path: Path, contents: Contents) -> bool:
    with suppress(SnapshotError):
        return digest(read(path).stored()) == digest(contents.stored())
    return False


@contextmanager
def understood(path: PathLike, *more: type[Exception]) -> Iterator[None]:
    """For code that takes a file apart: a part that is missing or of the wrong kind is the file's fault."""
    caught: tuple[type[Exception], ...] = (*_MALFORMED, *more)
    try:
        yield
    except caught as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise DamagedError(f"{path} is damaged: {printable(shortened(reason, 300))}.") from error


def kind_of(path: Path) -> str | None:
    try:
        if not path.is_file():
            raise SnapshotError(f"there is no file {path}. Check the path; the working folder is {Path.cwd()}.")
        return kinds.kind_of(path)
    except OSError as error:
        raise SnapshotError(f"cannot read {path}: {error.strerror}.") from error


@contextmanager
def _opened(path: Path) -> Iterator[h5py.File]:
    try:
        kind, stream = kind_of(path), path.open("rb")
    except OSError as error:
        raise SnapshotError(f"cannot read {path}: {error.strerror}.") from error
    with stream, understood(path):
        if kind != kinds.HDF5:
            what = kind or ("not an HDF5 file" if path.stat().st_size else "empty")
            advice = _ADVICE.get(kind or "", "Give a file that net.save or a solver wrote.")
            raise UnusableError(f"{path} is not a minidl model or snapshot: it is {what}. {advice}")
        with h5py.File(stream, "r") as file:
            if not (isinstance(mark := file.attrs.get("format"), bytes) and mark == b"minidl"):
                raise UnusableError(
                    f"{path} is not a minidl model or snapshot: it is some other HDF5 file, such as one of data. "
                    "Give a file that net.save or a solver wrote."
                )
            yield file


def _datasets(file: h5py.File) -> dict[str, h5py.Dataset]:
    found: dict[str, h5py.Dataset] = {}
    seen: set[h5py.HLObject] = set()
    pending, room = [("", file["/"])], file.id.get_filesize()
    while pending:
        prefix, group = pending.pop()
        for name in group:
            where = prefix + name
            if group.id.links.get_info(name.encode()).type != h5py.h5l.TYPE_HARD:
                raise ValueError(f"{where!r} is a link, and loading reads no other file")
            entry = group[name]
            if entry in seen or len(seen) >= MAX_ENTRIES or where.count("/") > 2:
                raise ValueError(f"{where!r} is linked twice, nested too deeply, or past {MAX_ENTRIES:,} entries")
            seen.add(entry)
            if isinstance(entry, h5py.Group):
                pending.append((f"{where}/", entry))
                continue
            _check_plain(where, entry)
            room -= entry.nbytes
            if room < 0:
                raise ValueError(f"{where!r} claims {entry.nbytes:,} bytes, more than the file has room for")
            found[where] = entry
    return found


def _check_plain(name: str, entry: Any) -> None:
    if not isinstance(entry, h5py.Dataset):
        raise ValueError(f"{name!r} is not an array")
    if entry.is_virtual or entry.external:
        raise ValueError(f"{name!r} is a virtual dataset or has external storage, and loading reads no other file")
    if entry.chunks or entry.shape is None or entry.dtype.kind not in "biuf":  # a filter could load a plugin
        raise ValueError(f"{name!r} is not a plain, uncompressed array of numbers")


def _parsed(text: np.ndarray) -> dict[str, Any]:
    if text.nbytes > MAX_HEADER_BYTES:
        raise ValueError(f"its header is longer than {MAX_HEADER_BYTES:,} bytes")
    too_deep = ValueError(f"its description is nested more than {MAX_DEPTH} deep")
    try:
        header = json.loads(text.tobytes())
    except RecursionError:
        raise too_deep from None
    if not isinstance(header, dict):
        raise ValueError("its header is not a JSON object")
    level: list[Any] = [header]
    for _ in range(MAX_DEPTH):
        inside = (item for node in level for item in (node.values() if isinstance(node, dict) else node))
        level = [item for item in inside if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return header
