"""Machine code on disk. Without a folder that can be written, everything still works.

Each file ends with a digest of its name and content, since running damaged code would crash the process.
"""

import functools
import hashlib
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path

import llvmlite
import platformdirs

from minidl.backends.cpu.processor import host

MAX_BYTES, MAX_UNUSED_DAYS = 2**28, 30
_DIGEST_BYTES = 32
_FOLDERS = "[0-9a-f]" * 16
_FILES = "kernel_*"  # all that is ever deleted, since MINIDL_CACHE may hold other things


def folder() -> Path:
    return Path(os.environ.get("MINIDL_CACHE") or platformdirs.user_cache_dir("minidl")) / _generator_digest()


def read(path: Path) -> bytes | None:
    """None if the file is missing or damaged."""
    with suppress(OSError):
        stored = path.read_bytes()
        content = stored[:-_DIGEST_BYTES]
        if stored[-_DIGEST_BYTES:] == _digest(path, content):
            with suppress(OSError):
                os.utime(path)  # for `prune`
            return content
    return None


def write(path: Path, content: bytes) -> None:
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}")
        partial.write_bytes(content + _digest(path, content))
        partial.replace(path)
    # At a new version, and at one kernel in 256, since their names are hashes.
    if path.name.endswith(("runtime", "00")):
        prune()


def prune() -> None:
    """Delete what has not been used lately, of any version, and the least recently used beyond `MAX_BYTES`."""
    root, files = folder().parent, []
    for path in root.glob(f"{_FOLDERS}/{_FILES}"):
        with suppress(OSError):  # another process may be pruning too
            status = path.stat()
            files.append((status.st_mtime, status.st_size, path))
    total, oldest = 0, time.time() - MAX_UNUSED_DAYS * 86400
    for used, size, path in sorted(files, reverse=True):
        total += size
        if total > MAX_BYTES or used < oldest:
            with suppress(OSError):
                path.unlink()
                path.parent.rmdir()  # fails unless it is empty


def _digest(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(os.fsencode(path.name) + content).digest()


@functools.cache
def _generator_digest() -> str:
    """Of everything that turns a routine into machine code."""
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), *sorted((here.parents[1] / "graph").glob("*.py"))]
    versions = repr((llvmlite.__version__, object.__basicsize__, host())).encode()
    return hashlib.sha256(b"".join([versions, *map(Path.read_bytes, sources)])).hexdigest()[:16]
