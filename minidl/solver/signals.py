"""Ctrl-C, SIGTERM and SIGHUP, held back until a snapshot of a whole iteration is on disk."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from minidl.system import ENDING_SIGNALS, at_fork

_INSISTING_AFTER = 2.0  # seconds; launchers pass one signal on several times within less
_INSISTING = "a second Ctrl-C does not wait for a snapshot"

_replaced: list[dict[signal.Signals, Any]] = []  # the handlers before each `held_back` that is under way
_masks: dict[int, Any] = {}  # by thread, while it forks


@contextmanager
def held_back() -> Iterator[list[int]]:
    """Collects the signals that arrive inside, and hands the first to its usual handler on the way out.

    A second Ctrl-C does not wait. Python gives signals to the main thread alone, so elsewhere none is collected.
    """
    caught: list[int] = []
    first_at = 0.0

    def catch(number: int, frame: FrameType | None) -> None:
        nonlocal first_at
        if not caught:
            first_at = time.monotonic()
            caught.append(number)
        elif number == signal.SIGINT and time.monotonic() > first_at + _INSISTING_AFTER:
            raise KeyboardInterrupt(_INSISTING)

    if threading.current_thread() is not threading.main_thread():
        yield caught
        return
    # None stands for a handler from outside Python, which could not be put back.
    usual = {
        each: handler for each in ENDING_SIGNALS if (handler := signal.getsignal(each)) not in (None, signal.SIG_IGN)
    }
    _replaced.append(usual)
    try:
        for number in usual:
            signal.signal(number, catch)
        yield caught
    finally:
        _put_back()
    if caught:
        signal.raise_signal(caught[0])


def insists(error: BaseException) -> bool:
    return isinstance(error, KeyboardInterrupt) and error.args == (_INSISTING,)


def _put_back() -> None:
    if _replaced:  # a forked child has done so already
        for number, handler in _replaced[-1].items():
            signal.signal(number, handler)
        _replaced.pop()


def _before_fork() -> None:
    """A signal that reached the child before it has its usual handlers would be lost."""
    if _replaced:
        _masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)


def _after_fork() -> None:
    if (mask := _masks.pop(threading.get_ident(), None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _after_fork_in_child() -> None:
    while _replaced:
        _put_back()
    _after_fork()


at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
