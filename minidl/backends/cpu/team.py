"""Threads that run a program's tasks, in compiled code and without the GIL.

They claim tasks from one counter, and wait for a stage's tasks to be done, never for a particular thread. So a
thread that comes late, or not at all, holds no one up. The calling thread always works too.
"""

import os
import queue
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numba import carray, njit

from minidl import system
from minidl.backends.cpu import cache, intrinsics as machine


def _record(*names: str) -> np.dtype:
    return np.dtype([(name, np.int64) for name in names])


# A task runs `calls[first_call:end_call]` on some parts of some rows, once `after` tasks of its step are done.
TASK = _record("after", "first_call", "end_call", "first_row", "rows", "chunk", "first_part", "end_part", "block")
CALL = _record("address", "first_buffer", "end_buffer")
# A buffer lies at `start` from the base with the number `base`, plus the other fields times what they name.
BUFFER = _record("base", "start", "row", "thread", "block", "step", "step_row")
# A launch has the addresses and lengths of those tables. `times`, if not 0, is where each call's time is added up.
_LAUNCH = _record(
    "tasks", "task_count", "calls", "buffers", "buffer_count", "threads", "times", "steps", "rows", "iteration", "row"
)

# In memory, a launch follows its two counters, and its bases follow it. Each counter has a cache line of its own.
_CLAIMED, _FINISHED, _FIELDS = 0, 128, 256
_BASES = _FIELDS + _LAUNCH.itemsize
# A team's shared state: the current launch's address, the number of launches so far, the threads that the current one
# wants, and the workers that may be reading a launch.
_CURRENT, _SERIAL, _WANTED, _READERS = 0, 8, 16, 128

_SPIN = 300_000  # nanoseconds for which a worker polls for another launch: waking it would take a fifth of that
_ROOM_FOR_A_THREAD = 2**29  # bytes of address space. Its stack and malloc arena take 136 MB, and arrays need the rest.


@njit(error_model="numpy")
def _run_task(task: Any, address: int, step: int, thread: int, pointers: np.ndarray) -> None:
    launch = carray(machine.pointer(address + _FIELDS), 1, _LAUNCH)[0]
    calls = carray(machine.pointer(launch.calls), task.end_call, CALL)
    buffers = carray(machine.pointer(launch.buffers), launch.buffer_count, BUFFER)
    end = min(task.first_row + task.rows, launch.rows)
    # An empty block still runs once, to clear its partial sums.
    for row in range(task.first_row, max(end, task.first_row + 1), task.chunk):
        rows, fresh = max(0, min(task.chunk, end - row)), row == task.first_row
        for number in range(task.first_call, task.end_call):
            call = calls[number]
            for slot in range(call.first_buffer, call.end_buffer):
                at = buffers[slot]
                start = machine.atomic_load(address + _BASES + 8 * at.base) + at.start + thread * at.thread
                pointers[slot] = (
                    start + step * (at.step + launch.rows * at.step_row) + row * at.row + task.block * at.block
                )
            table, iteration = pointers[call.first_buffer :].ctypes.data, launch.iteration + step
            began = machine.nanoseconds() if launch.times else 0
            machine.call_kernel(
                call.address, table, rows, task.first_part, task.end_part, fresh, launch.row + row, iteration
            )
            if launch.times:
                machine.atomic_add(launch.times + 8 * number, machine.nanoseconds() - began)


@njit(error_model="numpy")
def _work(address: int, thread: int) -> None:
    """Thread 0 returns when all tasks are done, and the others when all are claimed."""
    launch = carray(machine.pointer(address + _FIELDS), 1, _LAUNCH)[0]
    tasks = carray(machine.pointer(launch.tasks), launch.task_count, TASK)
    total, waits, pointers = launch.steps * len(tasks), 0, np.empty(launch.buffer_count, np.int64)
    mode = machine.set_float_mode(machine.FLOAT_MODE)
    while thread < launch.threads and machine.atomic_load(address + (_CLAIMED if thread else _FINISHED)) < total:
        ticket = machine.atomic_load(address + _CLAIMED)
        step, number = divmod(ticket, len(tasks))
        if ticket == total or machine.atomic_load(address + _FINISHED) < step * len(tasks) + tasks[number].after:
            waits += 1
            if waits > 20_000:
                machine.sleep(50)
            elif waits > 2_000:
                machine.yield_thread()
        elif machine.compare_exchange(address + _CLAIMED, ticket, ticket + 1):
            _run_task(tasks[number], address, step, thread, pointers)
            machine.atomic_add(address + _FINISHED, 1)
            waits = 0
    machine.set_float_mode(mode)


def _take_part(state: int, thread: int, address: int) -> None:
    """Thread 0 publishes the launch at `address` and sees it through. A worker joins launches until none comes."""
    if thread == 0:
        machine.compare_exchange(state + _CURRENT, 0, address)
        machine.atomic_add(state + _SERIAL, 1)
        _work(address, thread)
        machine.compare_exchange(state + _CURRENT, address, 0)
        return
    seen, idle_since = 0, machine.nanoseconds()
    while machine.nanoseconds() - idle_since < _SPIN:
        serial = machine.atomic_load(state + _SERIAL)
        if serial == seen:
            machine.yield_thread()
            continue
        machine.atomic_add(state + _READERS, 1)
        current = machine.atomic_load(state + _CURRENT)
        if current:
            _work(current, thread)
        machine.atomic_add(state + _READERS, -1)
        seen, idle_since = serial, machine.nanoseconds()


_join = cache.jit(_take_part, "void(int64, int64, int64)")
_teams = threading.local()


class Plan:
    """The tables of one step, for up to `threads` threads."""

    def __init__(self, tasks: np.ndarray, calls: np.ndarray, buffers: np.ndarray, threads: int) -> None:
        self.tasks, self._tables, self._threads = tasks, (calls, buffers), threads
        self._fields = tasks.ctypes.data, len(tasks), calls.ctypes.data, buffers.ctypes.data, len(buffers), threads

    def run(self, bases: Sequence[int], times: int, steps: int, rows: int, iteration: int, first_row: int) -> None:
        if not len(self.tasks):
            return
        launch = np.zeros(_BASES // 8 + len(bases), np.int64)  # never used again, since a late worker may still read it
        launch[_FIELDS // 8 :] = *self._fields, times, steps, rows, iteration, first_row, *bases
        if getattr(_teams, "process", None) != os.getpid():
            _teams.process, _teams.team = os.getpid(), _Team()
        _teams.team.run(launch, self, self._threads)


class _Team:
    """The workers of one calling thread. They end when it does."""

    def __init__(self) -> None:
        self._state = np.zeros(_READERS // 4, np.int64)
        self._address = self._state.ctypes.data
        self._in_use: list[object] = []
        self._wakeups: list[queue.SimpleQueue[bool]] = []
        self._awake: set[int] = set()
        self._most_threads = 1  # that any launch has wanted

    def run(self, launch: np.ndarray, plan: Plan, threads: int) -> None:
        if not self._state[_READERS // 8]:
            self._in_use.clear()
        self._in_use += launch, plan
        if threads > self._most_threads:
            self._start_workers(threads - 1)
            self._most_threads = threads
        try:
            self._state[_WANTED // 8] = threads
            for thread, wakeup in enumerate(self._wakeups[: threads - 1], 1):
                if thread not in self._awake:
                    wakeup.put(True)
            _join(self._address, 0, launch.ctypes.data)
        finally:
            self._state[_WANTED // 8] = 0

    def _start_workers(self, count: int) -> None:
        with suppress(RuntimeError):  # no thread starts past the system's limit, or once Python is ending
            while len(self._wakeups) < count and system.available_address_space() > _ROOM_FOR_A_THREAD:
                wakeup = queue.SimpleQueue[bool]()
                arguments = len(self._wakeups) + 1, wakeup, self._awake, self._state, self._in_use
                threading.Thread(target=_serve, args=arguments, name="minidl-cpu", daemon=True).start()
                self._wakeups.append(wakeup)

    def __del__(self) -> None:
        for wakeup in self._wakeups:
            wakeup.put(False)


def _serve(thread: int, wakeup: "queue.SimpleQueue[bool]", awake: set[int], state: np.ndarray, in_use: object) -> None:
    """A worker's loop. Holding `in_use` keeps the last launch alive even if the team is gone."""
    while wakeup.get():
        if wakeup.empty():
            awake.add(thread)
            _join(state.ctypes.data, thread, 0)
            awake.discard(thread)
            if thread < state[_WANTED // 8]:  # a launch came while this thread waited for the GIL, seemingly awake
                wakeup.put(True)
