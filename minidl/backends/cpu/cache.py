"""Machine code on disk. Without a folder that can be written, everything still works.

Each file ends with a digest of its name and content, since running damaged code would crash the process.
"""

import functools
import hashlib
import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
import platformdirs
from numba.core.compiler_lock import global_compiler_lock

from minidl.backends.cpu.processor import host

MAX_BYTES, MAX_UNUSED_DAYS = 2**28, 30
_DIGEST_BYTES = 32
_FOLDERS = "[0-9a-f]" * 16
_FILES = "kernel_*", "*/team.*.nb[ci]*"  # all that is ever deleted, since MINIDL_CACHE may hold other things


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
    if path.name.endswith(("00", ".nbi")):  # at a new version, and at one kernel in 256, since their names are hashes
        prune()


def prune() -> None:
    """Delete what has not been used lately, of any version, and the least recently used beyond `MAX_BYTES`."""
    root, files = folder().parent, []
    for path in (path for pattern in _FILES for path in root.glob(f"{_FOLDERS}/{pattern}")):
        with suppress(OSError):  # another process may be pruning too
            status = path.stat()
            files.append((status.st_mtime, status.st_size, path))
    total, oldest = 0, time.time() - MAX_UNUSED_DAYS * 86400
    for used, size, path in sorted(files, reverse=True):
        total += size
        if total > MAX_BYTES or used < oldest:
            with suppress(OSError):
                path.unlink()
                for parent in path.relative_to(root).parents[:-1]:
                    (root / parent).rmdir()  # fails unless it is empty


def jit(function: Callable[..., None], signature: str) -> Callable[..., None]:
    """`function` as compiled by numba, to run without the GIL.

    Left to itself, numba caches inside the package, where its files outlast an uninstall, and loads them unchecked.
    They are pickles, and so can end with a digest too.
    """
    here = folder()
    config: Any = numba.config

    def unchecked() -> list[Path]:
        return [path for path in here.glob("*/*.nb[ci]") if read(path) is None]

    with global_compiler_lock:
        usual, config.CACHE_DIR = config.CACHE_DIR, str(here)
        try:
            here.mkdir(mode=0o700, parents=True, exist_ok=True)
            for path in unchecked():
                path.unlink(missing_ok=True)
            compiled = numba.njit(signature, nogil=True, cache=os.access(here, os.W_OK))(function)
        except OSError:
            return numba.njit(signature, nogil=True)(function)
        finally:
            config.CACHE_DIR = usual
    with suppress(OSError):
        for path in unchecked():
            write(path, path.read_bytes())
    return compiled


def _digest(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(os.fsencode(path.name) + content).digest()


@functools.cache
def _generator_digest() -> str:
    """Of everything that turns a routine into machine code."""
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), *sorted((here.parents[1] / "graph").glob("*.py"))]
    versions = repr((llvmlite.__version__, numba.__version__, host())).encode()
    return hashlib.sha256(b"".join([versions, *map(Path.read_bytes, sources)])).hexdigest()[:16]
