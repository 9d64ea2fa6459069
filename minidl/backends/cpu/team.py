"""Threads that run a program's tasks, in compiled code and without the GIL.

They claim tasks from one counter, and wait for a stage's tasks to be done, never for a particular thread. So a
thread that comes late, or not at all, holds no one up. The calling thread always works too.
"""

import os
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numba
import numpy as np
from numba import carray, njit
from numba.core.compiler_lock import global_compiler_lock

from minidl.backends.cpu import intrinsics as machine
from minidl.backends.cpu.compiler import cache_folder


def _record(*names: str) -> np.dtype:
    return np.dtype([(name, np.int64) for name in names])


# A task runs `calls[first_call:end_call]` on some parts of some rows, once `after` tasks of its step are done.
TASK = _record("after", "first_call", "end_call", "first_row", "rows", "chunk", "first_part", "end_part", "block")
CALL = _record("address", "first_buffer", "end_buffer")
# A buffer lies at `start` from the base with the number `base`, plus the other fields times what they name.
BUFFER = _record("base", "start", "row", "thread", "block", "step", "step_row")
# An order has the addresses and lengths of those tables. `times`, if not 0, is where each call's time is added up.
_ORDER = _record(
    "tasks", "task_count", "calls", "buffers", "buffer_count", "threads", "times", "steps", "rows", "iteration", "row"
)

# In memory, an order follows its two counters, and its bases follow it. Each counter has a cache line of its own.
_CLAIMED, _FINISHED, _FIELDS = 0, 128, 256
_BASES = _FIELDS + _ORDER.itemsize
# A team's board has the present order's address, how many orders it has had, how many threads the present one wants,
# and how many helpers may be reading an order.
_POSTED, _SERIAL, _WANTED, _READERS = 0, 8, 16, 128

_LINGER = 300_000  # nanoseconds for which a helper looks out for another order: waking it would take a fifth of that


@njit(error_model="numpy")
def _run_task(task: Any, address: int, step: int, thread: int, pointers: np.ndarray) -> None:
    order = carray(machine.pointer(address + _FIELDS), 1, _ORDER)[0]
    calls = carray(machine.pointer(order.calls), task.end_call, CALL)
    buffers = carray(machine.pointer(order.buffers), order.buffer_count, BUFFER)
    end = min(task.first_row + task.rows, order.rows)
    # An empty block still runs once, to clear its partial sums.
    for row in range(task.first_row, max(end, task.first_row + 1), task.chunk):
        rows, fresh = max(0, min(task.chunk, end - row)), row == task.first_row
        for number in range(task.first_call, task.end_call):
            call = calls[number]
            for slot in range(call.first_buffer, call.end_buffer):
                at = buffers[slot]
                start = machine.read(address + _BASES + 8 * at.base) + at.start + thread * at.thread
                pointers[slot] = (
                    start + step * (at.step + order.rows * at.step_row) + row * at.row + task.block * at.block
                )
            table, parts = pointers[call.first_buffer :].ctypes.data, (task.first_part, task.end_part)
            began = machine.nanoseconds() if order.times else 0
            machine.call(call.address, table, rows, parts[0], parts[1], fresh, order.row + row, order.iteration + step)
            if order.times:
                machine.add(order.times + 8 * number, machine.nanoseconds() - began)


@njit(error_model="numpy")
def _work(address: int, thread: int) -> None:
    """Thread 0 returns when all tasks are done, and the others when all are claimed."""
    order = carray(machine.pointer(address + _FIELDS), 1, _ORDER)[0]
    tasks = carray(machine.pointer(order.tasks), order.task_count, TASK)
    total, waits, pointers = order.steps * len(tasks), 0, np.empty(order.buffer_count, np.int64)
    mode = machine.set_float_mode(machine.FLOAT_MODE)
    while thread < order.threads and machine.read(address + (_CLAIMED if thread else _FINISHED)) < total:
        ticket = machine.read(address + _CLAIMED)
        step, number = divmod(ticket, len(tasks))
        if ticket == total or machine.read(address + _FINISHED) < step * len(tasks) + tasks[number].after:
            waits += 1
            if waits > 20_000:
                machine.sleep(50)
            elif waits > 2_000:
                machine.give_way()
        elif machine.swap(address + _CLAIMED, ticket, ticket + 1):
            _run_task(tasks[number], address, step, thread, pointers)
            machine.add(address + _FINISHED, 1)
            waits = 0
    machine.set_float_mode(mode)


def _take_part(board: int, thread: int, address: int) -> None:
    """Thread 0 posts the order at `address` and sees it through. A helper serves orders until none comes."""
    if thread == 0:
        machine.swap(board + _POSTED, 0, address)
        machine.add(board + _SERIAL, 1)
        _work(address, thread)
        machine.swap(board + _POSTED, address, 0)
        return
    seen, idle_since = 0, machine.nanoseconds()
    while machine.nanoseconds() - idle_since < _LINGER:
        serial = machine.read(board + _SERIAL)
        if serial == seen:
            machine.give_way()
            continue
        machine.add(board + _READERS, 1)
        posted = machine.read(board + _POSTED)
        if posted:
            _work(posted, thread)
        machine.add(board + _READERS, -1)
        seen, idle_since = serial, machine.nanoseconds()


def _compiled() -> Callable[[int, int, int], None]:
    """Cached with the kernels. Left to itself, numba writes into the package, where its files outlast an uninstall."""
    compile_now = partial(njit, "void(int64, int64, int64)", nogil=True)
    config: Any = numba.config
    with global_compiler_lock:
        usual, config.CACHE_DIR = config.CACHE_DIR, str(folder := cache_folder())
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            return compile_now(cache=os.access(folder, os.W_OK))(_take_part)
        except OSError:  # without a cache, everything still works
            return compile_now()(_take_part)
        finally:
            config.CACHE_DIR = usual


_join = _compiled()
_teams = threading.local()


class Plan:
    """The tables of one step, for up to `threads` threads."""

    def __init__(self, tasks: np.ndarray, calls: np.ndarray, buffers: np.ndarray, threads: int) -> None:
        self.tasks, self._tables, self._threads = tasks, (calls, buffers), threads
        self._fields = tasks.ctypes.data, len(tasks), calls.ctypes.data, buffers.ctypes.data, len(buffers), threads

    def run(self, bases: Sequence[int], times: int, steps: int, rows: int, iteration: int, first_row: int) -> None:
        if not len(self.tasks):
            return
        order = np.zeros(_BASES // 8 + len(bases), np.int64)  # never used again, since a late helper may still read it
        order[_FIELDS // 8 :] = *self._fields, times, steps, rows, iteration, first_row, *bases
        if getattr(_teams, "process", None) != os.getpid():
            _teams.process, _teams.team = os.getpid(), _Team()
        _teams.team.run(order, self, self._threads)


class _Team:
    """The helpers of one calling thread. They end when it does."""

    def __init__(self) -> None:
        self._board = np.zeros(_READERS // 4, np.int64)
        self._address = self._board.ctypes.data
        self._in_use: list[object] = []
        self._bells: list[queue.SimpleQueue[bool]] = []
        self._awake: set[int] = set()

    def run(self, order: np.ndarray, plan: Plan, threads: int) -> None:
        if not self._board[_READERS // 8]:
            self._in_use.clear()
        self._in_use += order, plan
        with suppress(RuntimeError):  # no thread starts past the system's limit, or once Python is ending
            while len(self._bells) < threads - 1:
                bell = queue.SimpleQueue[bool]()
                arguments = len(self._bells) + 1, bell, self._awake, self._board, self._in_use
                threading.Thread(target=_help, args=arguments, name="minidl-cpu", daemon=True).start()
                self._bells.append(bell)
        try:
            self._board[_WANTED // 8] = threads
            for thread, bell in enumerate(self._bells[: threads - 1], 1):
                if thread not in self._awake:
                    bell.put(True)
            _join(self._address, 0, order.ctypes.data)
        finally:
            self._board[_WANTED // 8] = 0

    def __del__(self) -> None:
        for bell in self._bells:
            bell.put(False)


def _help(thread: int, bell: "queue.SimpleQueue[bool]", awake: set[int], board: np.ndarray, in_use: object) -> None:
    """Holding `in_use` keeps the last order alive even if the team is gone."""
    while bell.get():
        if bell.empty():
            awake.add(thread)
            _join(board.ctypes.data, thread, 0)
            awake.discard(thread)
            if thread < board[_WANTED // 8]:  # an order came while this thread waited for the GIL, seemingly awake
                bell.put(True)
