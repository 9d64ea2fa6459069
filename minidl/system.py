"""All that differs between Linux, macOS and Windows, and what the system allows this process: cores and memory."""

import ctypes
import functools
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any

from minidl.errors import BackendError

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_position_lock = threading.Lock()

ENDING_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.Signals["SIGBREAK" if sys.platform == "win32" else "SIGHUP"]
"""Those that ask a process to end. SIGBREAK is Ctrl-Break."""

compile_lock = threading.RLock()
"""Held while a compiler is imported or runs. A child that was forked meanwhile could never use that compiler."""

fork_locks: list[Any] = [compile_lock]
"""A fork waits for each of these in turn. Add to it only while holding `compile_lock`."""


def _acquire_fork_locks() -> None:
    for lock in fork_locks:
        lock.__enter__()


def _release_fork_locks() -> None:
    for lock in fork_locks[::-1]:
        lock.__exit__(None, None, None)


def at_fork(**hooks: Callable[[], None]) -> None:
    """`os.register_at_fork`, where processes fork."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


at_fork(before=_acquire_fork_locks, after_in_parent=_release_fork_locks, after_in_child=_release_fork_locks)


def yield_function() -> int:
    """The address of an `int f(void)` that lets another thread have this core."""
    return _address("SwitchToThread" if sys.platform == "win32" else "sched_yield")


def sleep_function() -> tuple[int, int]:
    """The address of an `f(unsigned)` that sleeps, and its argument for a brief sleep. On Windows that can be 16 ms."""
    return (_address("Sleep"), 1) if sys.platform == "win32" else (_address("usleep"), 50)


def _address(name: str) -> int:
    return ctypes.cast(_library()[name], ctypes.c_void_p).value or 0


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("kernel32" if sys.platform == "win32" else None)


def read_at(file: IO[bytes], room: memoryview, offset: int) -> int:
    """Reads into `room`, and gives the count of bytes. Other threads and forked processes may be reading `file` too."""
    if sys.platform == "win32":
        with _position_lock:
            file.seek(offset)
            return file.readinto(room)
    return os.preadv(file.fileno(), [room[: 2**30]], offset)  # macOS refuses 2 GiB or more


def sync(path: Path) -> None:
    """Waits until a file, or the list of a folder's files, would outlast a power cut."""
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # where fsync leaves the data in the drive's own cache
            import fcntl

            with suppress(OSError):  # network drives lack this
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def status_and_change(path: Path) -> tuple[os.stat_result, int]:
    """With the time of change, which programs do not set back. Windows' `st_ctime` is the time of creation."""
    if sys.platform == "win32":
        import msvcrt

        def changed() -> int:
            handle, basic_info = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), (ctypes.c_int64 * 5)()
            _library().GetFileInformationByHandleEx(handle, 0, basic_info, ctypes.sizeof(basic_info))
            return basic_info[3]  # ChangeTime

        with path.open("rb", buffering=0) as file:
            while True:  # until both are of one moment
                before, status = changed(), path.stat()
                if before == changed():
                    return status, before
    return (status := path.stat()), status.st_ctime_ns


@contextmanager
def unless_in_use() -> Iterator[None]:
    """Suppresses Windows' refusal to replace or remove a file that any program has open."""
    try:
        yield
    except OSError as error:
        if getattr(error, "winerror", None) not in (5, 32):  # ERROR_ACCESS_DENIED and ERROR_SHARING_VIOLATION
            raise


def default_threads() -> int:
    """One for each physical core that affinity, the cgroup's quota and OMP_NUM_THREADS allow."""
    import psutil

    allowed = _performance_cores() if sys.platform == "darwin" else len(psutil.Process().cpu_affinity())
    limits = [allowed, psutil.cpu_count(logical=False)]
    for group in _cgroups("cpu"):
        quota = _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdecimal():  # "max" and "-1" mean no limit
            limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    if (asked := os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()).isdecimal():
        limits.append(int(asked))
    return min(filter(None, limits), default=1)


def available_memory() -> int:
    """The bytes that this process can still take, within the limits of the machine, its cgroup and `ulimit`."""
    import psutil

    free = [psutil.virtual_memory().available, available_address_space()]
    for group in _cgroups("memory"):
        if (limit := "".join(_words(group, "memory.max", "memory.limit_in_bytes"))).isdecimal():
            stat = _words(group, "memory.stat")
            used = {name: int(size) for name, size in zip(stat[::2], stat[1::2], strict=True)}
            # Cached files do not count, since the kernel drops them to make room. The totals are cgroup v1's.
            names = ("total_rss", "total_shmem") if "total_rss" in used else ("anon", "shmem")
            free.append(int(limit) - sum(used.get(name, 0) for name in names))
    return max(0, min(free))


def available_address_space() -> int:
    """The bytes that `ulimit -v` and `ulimit -d` still allow. Libraries and threads' stacks count against them too."""
    if sys.platform != "linux":  # other systems do not enforce these limits
        return sys.maxsize
    import psutil

    process = psutil.Process()
    used = process.memory_info()
    limits = (process.rlimit(psutil.RLIMIT_AS)[0], used.vms), (process.rlimit(psutil.RLIMIT_DATA)[0], used.data)
    return min((max(0, limit - taken) for limit, taken in limits if limit >= 0), default=sys.maxsize)


@contextmanager
def enough_memory() -> Iterator[None]:
    """Turns an allocation that fails into minidl's own error."""
    try:
        yield
    except MemoryError as error:
        limit = ", or raise the limit that `ulimit -v` or `ulimit -d` sets" * (available_address_space() < sys.maxsize)
        raise BackendError(
            f"This process ran out of memory. {error}\nUse fewer rows at a time or a smaller net{limit}."
        ) from error


def _performance_cores() -> int:
    """A Mac's cores but for its efficiency cores, which would hold the others up. Before macOS 12 this gives 0."""

    def sysctl(name: str) -> bytes:
        value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
        failed = _library().sysctlbyname(name.encode(), value, ctypes.pointer(size), None, ctypes.c_size_t(0))
        return b"" if failed else value.raw[: size.value]

    levels = (f"hw.perflevel{number}" for number in range(int.from_bytes(sysctl("hw.nperflevels"), "little")))
    fast = (level for level in levels if not sysctl(f"{level}.name").startswith(b"Efficiency"))
    return sum(int.from_bytes(sysctl(f"{level}.physicalcpu"), "little") for level in fast)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors. A container may have only the outermost."""
    for line in _text(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # cgroup v2 lists none
            root, own = _CGROUP_ROOT / (controller if controllers else ""), PurePosixPath(path.lstrip("/"))
            yield from (root / each for each in (own, *own.parents))


def _words(folder: Path, *names: str) -> list[str]:
    return [word for name in names for word in _text(folder / name).split()]


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
