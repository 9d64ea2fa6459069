"""Estimates of the speed-up on more cores than this machine has: `python benchmarks/cores.py [net ...]`.

The plan for each number of threads is run on one core, which times each task. The tasks are then dealt out as the
threads would claim them, each job after those that it depends on. That leaves out all that cores do to each other:
shared caches, the memory's bandwidth, lower clocks, and fetching what another core wrote.
"""

import heapq
import sys
import time
from functools import partial

import in_minidl
import nets
import numpy as np
import specs
from run import header, row

import minidl as md
from minidl.backends.cpu import team

THREADS = (1, 2, 4, 8, 12, 16, 32, 64)
ROUNDS = 11
HANDOVER = 1e-6  # seconds, assumed, from the end of a job until other threads have started on the next


def on_one_core(spec, threads):
    """The plan of a training step for so many threads, and a function that runs it on one."""
    calls = []

    class Recording(md.CPU):
        def compile(self, *arguments, **options):
            program = super().compile(*arguments, **options)
            program._segments[0].plan.header["threads"] = 1
            run = program.run
            program.run = lambda *given, **named: (
                calls.append((program, partial(run, *given, **named))) or run(*given, **named)
            )
            return program

    in_minidl.trainer(spec, backend=Recording(threads=threads))(1)
    program, step = calls[0]
    plan = program._segments[0].plan
    plan.header["timed"] = 1
    return plan, step


def task_times(plan, step):
    """The seconds of each job's tasks."""
    step()  # another plan has had the caches
    for tasks in plan.tasks:
        tasks["ticks"] = 0
    seconds, ticks = time.perf_counter(), team.ticks()
    step()
    scale = (time.perf_counter() - seconds) / (team.ticks() - ticks)
    return [tasks["ticks"] * scale for tasks in plan.tasks]


def estimates(spec):
    """The seconds of a step on each number of threads. The plans take turns, since a machine's speed drifts."""
    plans = [on_one_core(spec, threads) for threads in THREADS]
    rounds = [[task_times(*each) for each in plans] for _ in range(ROUNDS)]
    for (plan, _), *runs in zip(plans, *rounds, strict=True):
        yield replayed(plan, [np.median(each, 0) for each in zip(*runs, strict=True)])[-1]


def replayed(plan, times):
    """When each job ends. Every thread goes through the jobs in order, and the first that is free takes a task."""
    free, ends = [0.0] * plan.threads, []
    for waits, tasks in zip(plan.waits, times, strict=True):
        end = ready = max((ends[job] + HANDOVER * (plan.threads > 1) for job in waits), default=0)
        free = [max(each, ready) for each in free]
        for seconds in tasks:
            end = max(end, free[0] + seconds)
            heapq.heapreplace(free, free[0] + seconds)
        ends.append(end)
    return ends


if __name__ == "__main__":
    header("Estimated speed-up at batch 64, by threads", "net", "ms on one", *THREADS[1:])
    data = specs.Spec.data
    for name in sys.argv[1:] or ["vgg@64", "resnet@64", "unet@64", "transformer@64"]:
        spec = nets.named(name)
        specs.Spec.data = partial(data, spec, 2 * spec.batch)
        one, *many = estimates(spec)
        row(name, float(1e3 * one), *(float(one / each) for each in many))
