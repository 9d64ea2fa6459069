"""Work on many files, on all cores and in bounded memory."""

import signal
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from minidl.errors import DataError
from minidl.system import available_memory, default_threads

MANY_FILES = 4000  # from here on, processes repay their start
BATCH_FILES, BATCH_BYTES = 250, 2**22
_COPIES = 8  # of a file's values, at most, while it is decoded and resampled


class Workers:
    def __init__(self, pool: Executor, cores: int) -> None:
        self._pool, self._cores = pool, cores

    def map(
        self, function: Callable[..., Any], items: Sequence[tuple[Any, ...]], sizes: Sequence[int]
    ) -> Iterator[Any]:
        """`function(*item)` for each item in order, or the `DataError` that it raised. `sizes` are their bytes."""
        room, due = available_memory() // _COPIES, deque[tuple[Future[list[Any]], int]]()
        most, start, size = min(BATCH_FILES, 1 + len(items) // (4 * self._cores)), 0, 0
        for stop, each in enumerate(sizes, 1):
            size += each
            if size >= BATCH_BYTES or stop - start == most or stop == len(items):
                while due and (len(due) > self._cores + 1 or size + sum(held for _, held in due) > room):
                    yield from due.popleft()[0].result()
                due.append((self._pool.submit(_each, function, items[start:stop]), size))
                start, size = stop, 0
        while due:
            yield from due.popleft()[0].result()


@contextmanager
def workers(files: int) -> Iterator[Workers]:
    """The decoders release the GIL, but most of the time for a small file is spent in Python."""
    cores = default_threads()
    pool: Executor
    if files < MANY_FILES or cores == 1:
        pool = ThreadPoolExecutor(cores)
    else:  # unlike multiprocessing, loky does not run the user's script again in each process
        from joblib.externals.loky import ProcessPoolExecutor

        cores = min(cores, 4 * files // MANY_FILES)
        pool = ProcessPoolExecutor(cores, initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_IGN))
    with pool:
        yield Workers(pool, cores)


def _each(function: Callable[..., Any], items: Sequence[tuple[Any, ...]]) -> list[Any]:
    results = []
    for item in items:
        try:
            results.append(function(*item))
        except DataError as error:
            results.append(error.with_traceback(None))
    return results
