import ctypes
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minidl as md
from minidl.backends.cpu import team
from minidl.backends.cpu.jobs import work
from minidl.backends.cpu.primitives import Total
from minidl.graph import Step, ops
from minidl.graph.access import output_nests
from minidl.graph.shapes import with_rows
from tests.backends.graphs import CASES, check, convolved, dense, feed, normalised, trained, variable, window


def test_a_net_too_large_for_memory_is_refused_with_its_size():
    step = trained(convolved(feed("x", 1, 2000, 2000), "w", 512, 3))
    with pytest.raises(md.BackendError, match=r"needs [\d.]+ GB of memory(.|\n)*\(rows, 512, 1998, 1998\)"):
        md.CPU().compile(step, 100_000)


def test_weights_too_large_for_memory_are_refused_before_any_is_allocated():
    with pytest.raises(md.BackendError, match="GB of memory"):
        md.CPU().compile(trained(dense(feed("x", 10**6), "w", 10**6)), 4)


def _deep():
    x = ops.relu(normalised(convolved(feed("x", 3, 32, 32), "first", 32, 3, pad=1)))
    x = ops.max_pool(ops.relu(convolved(x, "second", 64, 3, pad=1)), window((32, 32), 2, stride=2))
    return trained(ops.sum(dense(x, "last", 256) ** 2))


def _long():
    return trained(ops.sum(convolved(ops.tanh(convolved(feed("x", 2, 3000), "a", 32, 3)), "b", 40, 1), 2))


@pytest.mark.usefixtures("guarded")
@pytest.mark.parametrize("rows", [37, 64])
@pytest.mark.parametrize("name", ["batch norm and a residual", "wide 3 taps", "scan", "deep", "long"])
def test_any_number_of_threads_gives_the_same_bits(name, rows):
    step = (CASES | {"deep": _deep, "long": _long})[name]()
    random, used = np.random.default_rng(0), rows - 3 * (rows == 37)
    start = {name: 0.01 * random.normal(size=shape) for name, shape in step.variables().items()}
    feeds = {name: random.normal(size=(2, *with_rows(shape, used))) for name, shape in step.feeds().items()}
    results = set()
    for backend in [*(md.CPU(threads=n) for n in (1, 2, 3, 16, 64)), md.CPU(threads=2, without=("chains",))]:
        program = backend.compile(step, rows)
        for _ in range(2):
            for each, value in start.items():
                program.write(each, value)
            found = [*program.run(feeds, 2, used).values(), *map(program.read, start)]
            assert all(np.isfinite(each).all() for each in found)
            results.add(b"".join(each.tobytes() for each in found))
    assert len(results) == 1


def test_partial_sums_do_not_grow_with_the_threads():
    def copies(threads):
        kernels = md.CPU(threads=threads).compile(_deep(), 64)._routines
        return sorted(each.results[0].primitive.copies for each in kernels if type(each.results[0].primitive) is Total)

    assert copies(1) == copies(64) and max(copies(1)) == 16


def test_a_late_worker_stays_out_of_the_launch_of_another_thread():
    """It is held up while it wakes others. Both callers have a worker of its number, with the same scratch memory."""
    y = feed("x", 8, 128, 128)
    for name in "abc":
        y = ops.tanh(convolved(y, name, 16, 3, pad=1))
    step, random = Step({"y": ops.sum(y, (2, 3))}), np.random.default_rng(0)
    program, feeds = (
        md.CPU(threads=4).compile(step, 64),
        {"x": random.standard_normal((1, 64, 8, 128, 128), np.float32)},
    )
    for name, shape in step.variables().items():
        program.write(name, random.normal(size=shape) / 10)
    second_begins, release = threading.Event(), ctypes.pythonapi["PyThread_release_lock"]

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def slow_release(lock):
        release(ctypes.c_void_p(lock))
        if threading.current_thread().name == "minidl-cpu":
            second_begins.wait(5)
            time.sleep(0.002)

    def first():
        while not team._teams.team._workers["asleep"][1:4].all():
            time.sleep(0.01)
        second_begins.clear()
        team._teams.team._state["release"] = ctypes.cast(slow_release, ctypes.c_void_p).value
        return program.run(feeds, 1, 64)["y"]

    def second():
        second_begins.set()
        return program.run(feeds, 1, 64)["y"]

    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        expected = one.submit(second).result()
        for pool, call in [(one, first), (other, second)] * 8:
            np.testing.assert_array_equal(pool.submit(call).result(), expected)


def test_a_program_that_borrows_weights_does_not_keep_the_lenders_blobs_alive():
    y = dense(feed("x", 32), "w", 32)
    lender, borrower = md.CPU().compile(trained(y), 4), md.CPU().compile(Step({"y": y}), 4)
    lender.write("w", np.eye(32))
    borrower.borrow(lender, {"w": "w"})
    blobs = weakref.ref(lender._storage.memory.base)
    del lender
    gc.collect()
    assert blobs() is None
    assert (borrower.run({"x": np.full((1, 4, 32), 3)}, 1, 4)["y"] == 3).all()


def test_idle_workers_sleep_and_end_with_their_caller():
    def call():
        program = md.CPU(threads=5).compile(Step({"y": ops.sum(feed("x", 2**16), 1)}), 16)
        for _ in range(3):
            assert (program.run({"x": np.ones((1, 16, 2**16))}, 1, 16)["y"] == 2**16).all()
            while not team._teams.team._workers["asleep"][1:5].all():
                time.sleep(0.01)
        return [thread for thread in threading.enumerate() if thread not in before]

    before = threading.enumerate()
    with ThreadPoolExecutor(1) as pool:
        started = pool.submit(call).result(60)
    for thread in started:
        thread.join(30)
    assert len(started) == 5 and not any(thread.is_alive() for thread in started)


@pytest.mark.usefixtures("guarded")
def test_the_caller_does_the_work_of_workers_that_cannot_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(team, "_teams", threading.local())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    check(md.CPU(threads=3), CASES["softmax"]())


def test_each_large_job_has_work_for_many_threads_at_a_small_batch():
    program = md.CPU(threads=32).compile(_deep(), 16)
    plan = program._segments[0].plan
    loads = {kernel: work(kernel, 16) for kernel in plan.kernels}
    large = [
        len(tasks)
        for job, tasks in zip(plan.jobs, plan.tasks, strict=False)
        if loads[job.kernels[0]] > 0.05 * sum(loads.values())
    ]
    assert min(large) >= 32


def test_the_code_of_a_deconvolution_does_not_grow_with_its_stride():
    frame = window((128, 128), 64, stride=32, pad=16)
    assert len(output_nests(ops.deconvolve(feed("x", 2, 4, 4), variable("w", 2, 2, 64, 64), frame).primitive)) <= 4


@pytest.mark.parametrize("backend", [md.CPU(), md.Reference()])
def test_two_programs_that_exchange_sums_give_the_result_of_one(backend):
    step, random = CASES["batch norm and a residual"](), np.random.default_rng(0)
    start = {name: random.normal(size=shape) for name, shape in step.variables().items()}
    feeds = {name: random.normal(size=(2, 5, *shape[1:])) for name, shape in step.feeds().items()}
    offered, barrier = {}, threading.Barrier(2, timeout=60)

    def train(first, end, alone=False):
        def exchange(array, mode):
            offered[first] = array.copy()
            barrier.wait()
            array[...] = getattr(np, mode)([offered[0], offered[3]], axis=0)
            barrier.wait()

        program = backend.compile(step, 5, None if alone else exchange)
        for name, value in start.items():
            program.write(name, value)
        program.run({name: x[:, first:end] for name, x in feeds.items()}, 2, end - first, first_row=first)
        return np.concatenate([program.read(name).ravel() for name in start])

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(train, [0, 3], [3, 5])
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, train(0, 5, alone=True), atol=1e-4)


def test_kernels_flush_denormal_numbers_and_the_caller_does_not():
    program = md.CPU().compile(Step({"y": feed("x", 1) * 1e-10}), 1)
    assert program.run({"x": np.float32([[[1e-30]]])}, 1, 1)["y"] == 0
    assert np.float32(1e-30) * np.float32(1e-10) > 0


@pytest.mark.parametrize("arguments", [{"threads": 0}, {"threads": 1.5}, {"without": ("fusoin",)}])
def test_bad_settings_are_refused(arguments):
    with pytest.raises(md.ConfigError):
        md.CPU(**arguments)
