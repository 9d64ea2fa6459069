"""Which compiled programs a net keeps, and what becomes of them in a fork."""

import gc
import multiprocessing
import threading
import tracemalloc

import numpy as np
import pytest

import minidl as md
from tests.net.small import head, net, noise, rows


def segmenter(backend):
    conv = md.Convolution(name="conv", n_filter=16, kernel=(1, 1, 1), neuron="relu")
    scores = md.Convolution(name="scores", n_filter=2, kernel=(1, 1, 1))
    loss = md.SoftmaxLoss(name="loss", bottoms=["scores", "label"])
    return net(rows(noise(2, 1, 4, 4, 4), np.zeros((2, 4, 4, 4))), conv, scores, loss, backend=backend)


@pytest.fixture
def no_spare_room(monkeypatch):
    """Small volumes stand in for large ones."""
    monkeypatch.setattr("minidl.net.cache.SPARE_VALUES", 0)
    monkeypatch.setattr("minidl.net.runner.BLOCK_VALUES", 1)
    monkeypatch.setattr("minidl.net.plans.SPARE_ROOM", 0)


@pytest.mark.parametrize("call", ["predict", "evaluate", "gradients"])
def test_memory_is_bounded_by_the_largest_input(call, no_spare_room):
    built, held = segmenter(md.CPU(threads=1)), []

    def run(depth):
        getattr(built, call)({"data": noise(1, 1, depth, 64, 64), "label": np.zeros((1, depth, 64, 64))})

    run(1)
    gc.disable()  # a dropped program must go at once
    tracemalloc.start()
    try:
        for depth in (32, 31, 30, 29):
            run(depth)
            held.append(tracemalloc.get_traced_memory())
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held[-1][0] < held[0][0] + 0.2 * held[0][1]  # not by later peaks, which pruning the kernel cache may raise


def test_sizes_that_take_turns_are_not_compiled_again_and_again(no_spare_room):
    compiled = []

    class Counting(md.Reference):
        def compile(self, step, rows, exchange=None):
            compiled.append(rows)
            return super().compile(step, rows)

    built = segmenter(Counting())
    for depth in [9, 8, 2] * 10:
        built.predict(noise(1, 1, depth, 4, 4))
    assert len(compiled) <= 9


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_predicts_though_another_thread_was_predicting_at_the_fork():
    inside, forked = threading.Event(), threading.Event()

    class Pausing(md.Reference):
        def compile(self, step, rows, exchange=None):
            program = super().compile(step, rows)
            run = program.run

            def paused(*arguments):
                if not inside.is_set():
                    inside.set()
                    forked.wait()
                return run(*arguments)

            program.run = paused
            return program

    x = noise(5, 4)
    built = net(rows(x, np.arange(5) % 3), *head(), backend=Pausing())
    expected = net(*built.layers).predict(x)
    thread = threading.Thread(target=built.predict, args=[x])
    thread.start()
    inside.wait()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(built.predict(x), expected)
    )
    child.start()
    forked.set()
    thread.join()
    child.join(10)
    status = child.exitcode
    child.kill()
    assert status == 0
