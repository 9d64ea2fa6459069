"""The threads that run plans. Each calling thread has workers of its own, and always works too."""

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np

from minidl import system
from minidl.backends.cpu import tables
from minidl.backends.cpu.compiler import Library
from minidl.backends.cpu.plan import Plan
from minidl.backends.cpu.processor import host
from minidl.backends.cpu.runtime import Runtime

_ROOM_FOR_A_THREAD = 2**29  # bytes of address space. Its stack and malloc arena take 136 MB, and arrays need the rest.
_ADDRESS = ctypes.c_void_p

# Python's own locks need no GIL, and are the same on every system.
_new_lock = ctypes.PYFUNCTYPE(_ADDRESS)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, _ADDRESS)(("PyThread_free_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(None, _ADDRESS, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_teams = threading.local()


@functools.cache
def compiled() -> Mapping[str, Callable[..., None]]:
    """The runtime's functions, which run without the GIL."""
    library = Library([Runtime(host())], host())
    counts = zip(Runtime.functions, (3, 2, 2, 1), strict=True)
    functions = {name: ctypes.CFUNCTYPE(None, *[_ADDRESS] * n)(library.address(f"minidl_{name}")) for name, n in counts}
    library.keep_for_good()  # workers are still in this code while Python ends
    return functions


def ticks() -> int:
    """The clock by which calls and tasks are timed."""
    compiled()["ticks"](ctypes.addressof(now := ctypes.c_int64()))
    return now.value


def run(plan: Plan, launch: bytes) -> None:
    """`launch` is a `tables.LAUNCH` with its arrays."""
    team = getattr(_teams, "team", None)
    if team is None or team.process != os.getpid():
        team = _teams.team = _Team()
    if plan is not team.last_plan():
        team.prepare(plan)
    team.launch(team.address, plan.address, launch)


class _Team:
    """Its workers end when the calling thread does."""

    def __init__(self) -> None:
        self.process, self.launch, self._wake = os.getpid(), compiled()["launch"], compiled()["wake"]
        self.last_plan: Callable[[], Plan | None] = lambda: None
        self._state, self._workers = np.zeros(1, tables.TEAM), np.zeros(tables.MOST_THREADS, tables.WORKER)
        self._readers = np.zeros((3, tables.LINE // 8), np.int64)[1]  # on a cache line of its own
        locks = (ctypes.cast(each, _ADDRESS).value for each in (_acquire, ctypes.pythonapi.PyThread_release_lock))
        functions = system.yield_function(), *system.sleep_function(), *locks
        self._state[0] = 0, 0, 0, *functions, self._readers.ctypes.data, self._workers.ctypes.data
        self.address = self._state.ctypes.data
        self._in_use: list[object] = []  # what a late worker may still read
        self._threads, self._most_wanted = 1, 1

    def prepare(self, plan: Plan) -> None:
        if plan.process != self.process:
            plan.reset()  # the fork may have come in the middle of a launch
        if not self._readers[0]:
            self._in_use.clear()
        self._in_use.append(plan.tables)
        if plan.threads > self._most_wanted:
            with suppress(RuntimeError):  # no thread starts past the system's limit, or once Python is ending
                while self._threads < plan.threads and system.available_address_space() > _ROOM_FOR_A_THREAD:
                    self._start_worker()
            self._most_wanted = plan.threads
        self.last_plan = weakref.ref(plan)

    def _start_worker(self) -> None:
        thread, self._threads = self._threads, self._threads + 1  # first, so that Ctrl-C cannot lead to two of a number
        self._workers["lock"][thread] = lock = _new_lock()
        weakref.finalize(self._workers, _free_lock, lock).atexit = False
        _acquire(lock, 1)
        held = self._state, self._workers, self._readers, self._in_use
        arguments = compiled()["serve"], self.address, thread, held
        threading.Thread(target=_serve, args=arguments, name="minidl-cpu", daemon=True).start()

    def __del__(self, process: Callable[[], int] = os.getpid) -> None:
        if process() == self.process:
            self._state["ending"] = 1
            self._state["launches"] += 1
            for thread in range(1, self._threads):
                self._wake(self.address, thread)


def _serve(serve: Callable[[int, int], None], team: int, thread: int, held: object) -> None:
    """Holds what the loop reads, for it may outlast the team."""
    serve(team, thread)
