"""Threads for reading, inflating and preparing rows. Each ends with its job, so none is left to a forked child."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from minidl.errors import BackendError
from minidl.system import default_threads

Result = TypeVar("Result")

_local = threading.local()  # `cores`: how many this thread may give work to, if not all


class Task(Generic[Result]):
    """A call that may use `cores` cores, or with 0 all, in a new thread or, with `here`, at once in this one."""

    def __init__(self, call: Callable[[], Result], cores: int = 1, here: bool = False) -> None:
        self._error: BaseException | None = None
        self._thread = None if here else threading.Thread(target=self._run, args=(call, cores), name="minidl-data")
        if self._thread is None:
            self._run(call, cores)
            return
        self._thread.daemon = True
        try:
            self._thread.start()
        except RuntimeError as error:
            raise BackendError(
                f"A thread for reading data cannot start ({error}). Raise the limit on memory or threads: see ulimit."
            ) from error

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def result(self) -> Result:
        self.wait()
        if self._error is not None:
            raise self._error
        return self._value

    def _run(self, call: Callable[[], Result], cores: int) -> None:
        before, _local.cores = getattr(_local, "cores", 0), cores
        try:
            self._value = call()
        except BaseException as error:
            self._error = error
        _local.cores = before


def in_parallel(function: Callable[[Any], object], items: Sequence[Any], most: int = 64) -> None:
    """Call `function` on each item, on at most `most` cores. It pays for calls that take long without the GIL."""
    cores = 1 if min(most, len(items)) < 2 else getattr(_local, "cores", 0) or default_threads()
    left, errors = list(enumerate(items))[::-1], dict[int, BaseException]()

    def work() -> None:
        while not errors:
            try:
                index, item = left.pop()
            except IndexError:
                return
            try:
                function(item)
            except BaseException as error:
                errors[index] = error

    if (count := min(cores, most, len(items))) < 2:
        work()
    else:
        tasks = [Task(work, cores // count, here=index == count - 1) for index in range(count)]
        for task in tasks:
            task.result()
    if errors:
        raise errors[min(errors)]  # the one that a plain loop would have met
