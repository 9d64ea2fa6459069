"""Threads that run a program's tasks, in compiled code and without the GIL.

They claim tasks from one counter, and wait for a stage's tasks to be done, never for a particular thread. So a
thread that comes late, or not at all, holds no one up. The calling thread always works too.
"""

import os
import platform
import queue
import threading
from collections.abc import Callable
from time import CLOCK_MONOTONIC
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, njit, types
from numba.core import cgutils
from numba.extending import intrinsic

# A task runs `calls[first_call:end_call]` on some parts of some rows, once `after` tasks of its step are done.
_TASK_FIELDS = ["after", "first_call", "end_call", "first_row", "rows", "chunk", "first_part", "end_part", "block"]
TASK = np.dtype([(name, "i8") for name in _TASK_FIELDS])
CALL = np.dtype([(name, "i8") for name in ["address", "first_buffer", "end_buffer"]])
# A buffer lies at `start` from the base with the number `base`, plus the other fields times what they name.
BUFFER = np.dtype([(name, "i8") for name in ["base", "start", "row", "thread", "block", "step", "step_row"]])

# The places in a run's state. Each counter has a cache line of its own. TIMES, if not 0, is the address
# of the nanoseconds spent in each call.
_CLAIMED, _FINISHED, STEPS, ROWS, ITERATION, FIRST_ROW, TIMES, BASES = 0, 16, 32, 33, 34, 35, 36, 37

_X86 = platform.machine().lower() in ("x86_64", "amd64")
_I32, _I64, _VOID = ir.IntType(32), ir.IntType(64), ir.VoidType()
_give_way = types.ExternalFunction("sched_yield", types.int32())
_sleep = types.ExternalFunction("usleep", types.int32(types.int32))


def _instructions(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turns `write(builder, *values)` into a function for compiled code. Addresses are plain integers."""

    def decorate(write: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return write(builder, *cgutils.unpack_tuple(builder, values[0])) or _I64(0)

        return intrinsic(lambda _, arguments: (types.int64(signature), generate))

    return decorate


def _llvm(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), arguments)


@_instructions(types.UniTuple(types.int64, 1))
def _read(builder: Any, counter: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(counter, _I64.as_pointer()), "acquire", 8)


@_instructions(types.UniTuple(types.int64, 2))
def _add(builder: Any, counter: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", builder.inttoptr(counter, _I64.as_pointer()), amount, "acq_rel")


@_instructions(types.UniTuple(types.int64, 2))
def _claim(builder: Any, counter: Any, ticket: Any) -> Any:
    swap = builder.cmpxchg(
        builder.inttoptr(counter, _I64.as_pointer()), ticket, builder.add(ticket, _I64(1)), "seq_cst"
    )
    return builder.zext(builder.extract_value(swap, 1), _I64)


@_instructions(types.UniTuple(types.int64, 8))
def _call(builder: Any, address: Any, *arguments: Any) -> None:
    builder.call(builder.inttoptr(address, ir.FunctionType(_VOID, [_I64] * 7).as_pointer()), arguments)


@_instructions(types.UniTuple(types.int64, 1))
def _nanoseconds(builder: Any, clock: Any) -> Any:
    slot = cgutils.alloca_once(builder, _I64, 2)
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_I32, [_I32, slot.type]), "clock_gettime")
    builder.call(function, [builder.trunc(clock, _I32), slot])
    return builder.add(builder.mul(builder.load(slot), _I64(10**9)), builder.load(builder.gep(slot, [_I64(1)])))


@_instructions(types.UniTuple(types.int64, 2))
def _set_float_mode(builder: Any, keep: Any, add: Any) -> Any:
    """Sets the thread's floating-point control register to `old & keep | add`, and gives the old value."""
    if not _X86:
        old = _llvm(builder, "aarch64.get.fpcr", _I64)
        _llvm(builder, "aarch64.set.fpcr", _VOID, builder.or_(builder.and_(old, keep), add))
        return old
    slot = cgutils.alloca_once(builder, _I32)
    _llvm(builder, "x86.sse.stmxcsr", _VOID, slot)
    old = builder.zext(builder.load(slot), _I64)
    builder.store(builder.trunc(builder.or_(builder.and_(old, keep), add), _I32), slot)
    _llvm(builder, "x86.sse.ldmxcsr", _VOID, slot)
    return old


# Round to nearest, trap nothing, and treat denormal numbers as 0, since they can slow a long run many times over.
_FLOAT_MODE = 0x9FC0 if _X86 else 1 << 24


def _work(tasks: np.ndarray, calls: np.ndarray, buffers: np.ndarray, state: np.ndarray, thread: int) -> None:
    claimed, finished = np.int64(state.ctypes.data) + 8 * _CLAIMED, np.int64(state.ctypes.data) + 8 * _FINISHED
    total, all_rows, waits = state[STEPS] * len(tasks), state[ROWS], 0
    pointers = np.empty(len(buffers), np.int64)
    mode = _set_float_mode((np.int64(0), np.int64(_FLOAT_MODE)))
    while True:
        ticket = _read((claimed,))
        if ticket == total and (thread or _read((finished,)) == total):
            break
        step, number = divmod(ticket, len(tasks))
        task = tasks[number]
        if _read((finished,)) < step * len(tasks) + task.after or ticket == total:
            waits += 1
            if waits > 20_000:
                _sleep(50)  # type: ignore[call-overload]
            elif waits > 2_000:
                _give_way()
            continue
        if not _claim((claimed, ticket)):
            continue
        waits, end = 0, min(task.first_row + task.rows, all_rows)
        # An empty block still runs once, to clear its partial sums.
        for row in range(task.first_row, max(end, task.first_row + 1), task.chunk):
            rows, fresh = max(0, min(task.chunk, end - row)), np.int64(row == task.first_row)
            for each in range(task.first_call, task.end_call):
                call = calls[each]
                for slot in range(call.first_buffer, call.end_buffer):
                    at = buffers[slot]
                    start = state[BASES + at.base] + at.start + step * (at.step + all_rows * at.step_row)
                    pointers[slot] = start + row * at.row + thread * at.thread + task.block * at.block
                table = np.int64(pointers.ctypes.data) + 8 * call.first_buffer
                seeds = state[FIRST_ROW] + row, state[ITERATION] + step
                began = _nanoseconds((np.int64(CLOCK_MONOTONIC),)) if state[TIMES] else 0
                _call((call.address, table, rows, task.first_part, task.end_part, fresh, seeds[0], seeds[1]))
                if state[TIMES]:
                    _add((state[TIMES] + 8 * each, _nanoseconds((np.int64(CLOCK_MONOTONIC),)) - began))
        _add((finished, np.int64(1)))
    _set_float_mode((np.int64(0), mode))
    pointers[0] = 0  # keeps the table alive until here


_SIGNATURE = types.void(*(from_dtype(kind)[::1] for kind in (TASK, CALL, BUFFER, np.dtype(np.int64))), types.int64)
try:
    _compiled_work = njit(_SIGNATURE, nogil=True, error_model="numpy", cache=True)(_work)
except (RuntimeError, OSError):  # numba has no folder that it can write
    _compiled_work = njit(_SIGNATURE, nogil=True, error_model="numpy")(_work)

_helpers = threading.local()


def run(tasks: np.ndarray, calls: np.ndarray, buffers: np.ndarray, state: np.ndarray, threads: int) -> None:
    """Run `tasks` for each step that `state` asks for. `state` must be new: a late helper may still read an old one."""
    try:
        if threads > 1:
            if getattr(_helpers, "process", None) != os.getpid():
                _helpers.process, _helpers.team = os.getpid(), _Team()
            _helpers.team.invite(threads - 1, (tasks, calls, buffers, state))
    finally:  # even after Ctrl-C, since no helper may be left writing to memory that is then freed
        _compiled_work(tasks, calls, buffers, state, 0)


class _Team:
    """The helpers of one calling thread. They end when it does."""

    def __init__(self) -> None:
        self._invitations: list[queue.SimpleQueue[tuple[np.ndarray, ...] | None]] = []

    def invite(self, helpers: int, tables: tuple[np.ndarray, ...]) -> None:
        while len(self._invitations) < helpers:
            self._invitations.append(queue.SimpleQueue())
            arguments = self._invitations[-1], len(self._invitations)
            threading.Thread(target=_help, args=arguments, name="minidl-cpu", daemon=True).start()
        for invitations in self._invitations[:helpers]:
            invitations.put(tables)

    def __del__(self) -> None:
        for invitations in self._invitations:
            invitations.put(None)


def _help(invitations: "queue.SimpleQueue[tuple[np.ndarray, ...] | None]", thread: int) -> None:
    for tasks, calls, buffers, state in iter(invitations.get, None):
        _compiled_work(tasks, calls, buffers, state, thread)
