"""The tables through which Python and the threads' compiled loop talk. Each field is a 64-bit integer.

`first_x` and `end_x` are the addresses between which some records lie.
"""

import numpy as np

MOST_THREADS = 1024
LINE = 128  # bytes between counters that different threads write. Some processors fetch cache lines in pairs.


def record(fields: str) -> np.dtype:
    return np.dtype([(name, np.int64) for name in fields.split()])


PLAN = record("first_job end_job threads pointers pointers_step memory team launch start end timed")
"""Steps are counted over all launches, and so are the jobs' counters, which thus need no reset. The present launch is
by `team`, and has the steps from `start` to `end`. Each thread has room for a call's `pointers`.
"""

JOB = record("first_wait end_wait first_call end_call tasks task_count homes chunk counters")
"""At `counters` lies the number of tasks done, and on each following `LINE` the number claimed from one home range."""

WAIT = record("counter task_count")
TASK = record("first_row end_row first_part end_part ticks")
CALL = record("address first_buffer end_buffer ticks")

BUFFER = record("array start row thread step step_row")
"""Lies at `start` plus the later fields times what they name, from the plan's `memory` or an `array` counted from 1."""

LAUNCH = record("steps rows iteration first_row")
"""After it come the `id` of each of the caller's arrays."""

TEAM = record("plan launches ending yield sleep sleep_time acquire release readers workers")
"""All but `launches`, `ending` and `sleep_time` are addresses. `readers` counts workers that may be reading a plan."""

WORKER = record("asleep lock")
