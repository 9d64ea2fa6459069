"""What the team needs of the processor and the system, as functions for numba. Addresses are plain integers."""

import functools
import platform
import time
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_X86 = platform.machine().lower() in ("x86_64", "amd64")
_I32, _I64, _VOID = ir.IntType(32), ir.IntType(64), ir.VoidType()

# Round to nearest, trap nothing, and treat denormal numbers as 0, since they can slow a long run many times over.
FLOAT_MODE = 0x9FC0 if _X86 else 1 << 24


def _of_integers(write: Callable[..., Any]) -> Any:
    """Makes `write(builder, *values)` callable from compiled code, with 64-bit integers in and out."""

    @functools.wraps(write)  # numba reads the number of arguments from it
    def typed(_: Any, *kinds: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            given = zip(values, kinds, strict=True)
            return write(builder, *(context.cast(builder, *each, types.int64) for each in given)) or _I64(0)

        return types.int64(*kinds), generate

    return intrinsic(typed)


def _external(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _pointer(_: Any, address: Any) -> Any:
    return types.voidptr(types.int64), lambda context, builder, _, given: builder.inttoptr(given[0], cgutils.voidptr_t)


pointer: Any = intrinsic(_pointer)


@_of_integers
def atomic_load(builder: Any, counter: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(counter, _I64.as_pointer()), "seq_cst", 8)


@_of_integers
def atomic_add(builder: Any, counter: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", builder.inttoptr(counter, _I64.as_pointer()), amount, "seq_cst")


@_of_integers
def compare_exchange(builder: Any, counter: Any, old: Any, new: Any) -> Any:
    """Whether the counter held `old`, and so now holds `new`."""
    outcome = builder.cmpxchg(builder.inttoptr(counter, _I64.as_pointer()), old, new, "seq_cst")
    return builder.zext(builder.extract_value(outcome, 1), _I64)


@_of_integers
def call_kernel(
    builder: Any, address: Any, table: Any, rows: Any, first: Any, end: Any, fresh: Any, row: Any, iteration: Any
) -> None:
    """See `code.ARGUMENTS`."""
    arguments = [table, rows, first, end, fresh, row, iteration]
    builder.call(builder.inttoptr(address, ir.FunctionType(_VOID, [_I64] * len(arguments)).as_pointer()), arguments)


@_of_integers
def nanoseconds(builder: Any) -> Any:
    slot = cgutils.alloca_once(builder, _I64, 2)
    _external(builder, "clock_gettime", _I32, _I32(time.CLOCK_MONOTONIC), slot)
    return builder.add(builder.mul(builder.load(slot), _I64(10**9)), builder.load(builder.gep(slot, [_I64(1)])))


@_of_integers
def yield_thread(builder: Any) -> None:
    _external(builder, "sched_yield", _I32)


@_of_integers
def sleep(builder: Any, microseconds: Any) -> None:
    _external(builder, "usleep", _I32, builder.trunc(microseconds, _I32))


@_of_integers
def set_float_mode(builder: Any, mode: Any) -> Any:
    """Sets this thread's floating-point control register, and gives its old value."""
    if not _X86:
        old = _external(builder, "llvm.aarch64.get.fpcr", _I64)
        _external(builder, "llvm.aarch64.set.fpcr", _VOID, mode)
        return old
    slot = cgutils.alloca_once(builder, _I32)
    _external(builder, "llvm.x86.sse.stmxcsr", _VOID, slot)
    old = builder.zext(builder.load(slot), _I64)
    builder.store(builder.trunc(mode, _I32), slot)
    _external(builder, "llvm.x86.sse.ldmxcsr", _VOID, slot)
    return old
