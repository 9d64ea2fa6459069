"""Ctrl-C and SIGTERM, held back until a snapshot of a whole iteration is on disk."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_INSISTING_AFTER = 2.0  # seconds; launchers pass one signal on several times within less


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
            raise KeyboardInterrupt

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    # None stands for a handler from outside Python, which could not be put back.
    usual = {
        each: signal.signal(each, catch) for each in numbers if signal.getsignal(each) not in (None, signal.SIG_IGN)
    }
    try:
        yield caught
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
    if caught:
        signal.raise_signal(caught[0])
