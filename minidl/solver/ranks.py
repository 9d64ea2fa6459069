"""The processes that train together, over an mpi4py communicator. Without one there is a single rank, 0.

Outside a compiled step, ranks only ever meet in `all_gather`. So a rank that fails can pass its error on there, in
place of whatever the others wait for, and nothing hangs.
"""

import os
import pickle
import socket
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from minidl.backends import CPU, GPU, Backend
from minidl.backends.gpu.device import import_cupy
from minidl.errors import ConfigError, MinidlError
from minidl.system import default_threads
from minidl.text import brief

Value = TypeVar("Value")

_KNOWN_TO_ALL = "_minidl_known_to_all_ranks"
_MOST_VALUES = 2**27  # in one sum: some MPI libraries count bytes in 32 bits
_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")  # as the launchers announce them


class Ranks:
    def __init__(self, communicator: Any) -> None:
        if communicator is not None and not hasattr(communicator, "Allreduce"):
            raise ConfigError(
                f"communicator={brief(communicator)} must be one of mpi4py's, such as MPI.COMM_WORLD. "
                'Install it with: pip install "minidl[mpi]".'
            )
        self.rank: int = 0 if communicator is None else communicator.rank
        self.count: int = 1 if communicator is None else communicator.size
        self._communicator = communicator
        if communicator is not None and self.count == 1:
            _refuse_lone_tasks()
        if self.count > 1 and getattr(sys.excepthook, "func", None) is not _end_all_ranks:
            sys.excepthook = partial(_end_all_ranks, sys.excepthook)

    def part(self, rows: int, rank: int | None = None) -> slice:
        """A rank's rows of a batch: by default, this one's."""
        rank = self.rank if rank is None else rank
        return slice(rows * rank // self.count, rows * (rank + 1) // self.count)

    def all_gather(self, value: Value) -> list[Value]:
        """Every rank's value, in order of rank; or else the error with which one of them has failed."""
        if self.count == 1:
            return [value]
        errors, values = zip(*self._communicator.allgather((None, value)), strict=True)
        for error in filter(None, errors):
            raise self._known_to_all(pickle.loads(error))
        return list(values)

    def all_gather_large(self, value: Value) -> list[Value]:
        """Slower than `all_gather`, whose messages hold at most 2 GiB."""
        self.all_gather(None)
        if self.count == 1:
            return [value]
        from mpi4py.util import pkl5

        with self.aborting():
            return pkl5.Intracomm(self._communicator).allgather(value)

    def all_to_all(self, values: list[Value]) -> list[Value]:
        """Given a value for each rank, those that all ranks have for this one."""
        self.all_gather(None)
        with self.aborting():
            return self._communicator.alltoall(values)

    def broadcast(self, value: Value) -> Value:
        """Rank 0's value, of any size."""
        return self.all_gather_large(None if self.rank else value)[0]  # type: ignore[return-value]

    @contextmanager
    def together(self) -> Iterator[None]:
        """If one rank raises inside, all do."""
        try:
            yield
        except BaseException as error:
            if self.count > 1 and not hasattr(error, _KNOWN_TO_ALL):
                self._communicator.allgather((self._packed(error), None))
                self._known_to_all(error)
            raise
        self.all_gather(None)

    @contextmanager
    def aborting(self) -> Iterator[None]:
        """For code in which the others wait for a sum or a message and cannot be told: an error ends the job."""
        try:
            yield
        except BaseException:
            if self.count > 1:
                traceback.print_exc()
                _abort(self._communicator)
            raise

    def all_reduce(self, values: np.ndarray, mode: str) -> None:
        """Replace `values` by their sum or maximum over all ranks."""
        from mpi4py import MPI

        for start in range(0, values.size, _MOST_VALUES):
            piece = values.reshape(-1)[start : start + _MOST_VALUES]
            self._communicator.Allreduce(MPI.IN_PLACE, piece, MPI.SUM if mode == "sum" else MPI.MAX)

    def divided(self, backend: Backend) -> Backend:
        """`backend` with this rank's part of the cores or GPUs that other ranks on its machine would use too."""
        if self.count == 1:
            return backend
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        mine = socket.gethostname(), cores, (backend, os.environ.get("CUDA_VISIBLE_DEVICES"))
        neighbours = {rank: each for rank, each in enumerate(self.all_gather(mine)) if each[0] == mine[0]}
        if isinstance(backend, CPU) and backend.threads is None and not os.environ.get("OMP_NUM_THREADS"):
            rivals = sum(not cores.isdisjoint(each[1]) for each in neighbours.values())
            return replace(backend, threads=max(1, default_threads() // rivals))
        if isinstance(backend, GPU):
            before = sum(rank < self.rank and each[2] == mine[2] for rank, each in neighbours.items())
            return replace(backend, device=(backend.device + before) % import_cupy().cuda.runtime.getDeviceCount())
        return backend

    def _packed(self, error: BaseException) -> bytes:
        try:
            copy = pickle.loads(pickle.dumps(error))
        except Exception:
            copy = RuntimeError(f"{type(error).__name__}: {error}")
        trace = "" if isinstance(error, MinidlError) else "\n" + "".join(traceback.format_tb(error.__traceback__))
        copy.add_note(f"Raised on rank {self.rank}.{trace}")
        return pickle.dumps(copy)

    def _known_to_all(self, error: BaseException) -> BaseException:
        vars(error)[_KNOWN_TO_ALL] = self.rank
        return error


def _refuse_lone_tasks() -> None:
    """A launcher that cannot talk to this MPI library starts tasks of which each is rank 0 of 1."""
    from mpi4py import MPI

    for name in _TASK_COUNTS:
        if (tasks := os.environ.get(name, "")).isdecimal() and int(tasks) > 1 and MPI.COMM_WORLD.size == 1:
            raise ConfigError(
                f"{tasks} tasks were started ({name}), but MPI sees one rank, so each would train alone. Use srun "
                "--mpi=pmix or --mpi=pmi2 (srun --mpi=list shows which), or the mpiexec of the MPI that mpi4py uses. "
                "For runs that are meant to be independent, leave out communicator."
            )


def _end_all_ranks(usual: Any, kind: type[BaseException], error: BaseException, trace: Any) -> None:
    """For an error that nothing caught: one message, and no rank left waiting."""
    from mpi4py import MPI

    if getattr(error, _KNOWN_TO_ALL, 0):
        time.sleep(1)  # rank 0 prints it, and a launcher may end the job as soon as this rank is gone
        return
    usual(kind, error, trace)
    if not hasattr(error, _KNOWN_TO_ALL):
        _abort(MPI.COMM_WORLD)


def _abort(communicator: Any) -> None:
    sys.stderr.flush()
    time.sleep(1)  # the launcher drops whatever output it has not yet passed on
    communicator.Abort(1)
