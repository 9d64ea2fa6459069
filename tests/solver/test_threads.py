"""Other threads and forked children, while a net trains."""

import copy
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minidl as md
from minidl.snapshots import file
from tests.solver.nets import assert_same_bits, classifier, regression, saved_iterations, signals, solver, table
from tests.solver.processes import finish, start

X, Y = signals(25, seed=1)
TOTAL = 60


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 5))])
def test_a_run_keeps_its_bits_whatever_another_thread_asks(tmp_path, seed, one_step_per_call):
    draw = random.Random(seed)
    settings = {"accumulate": 1 + seed % 2, "validate_every": draw.choice([None, 7]), "snapshot_every": 25}
    many = np.resize(X, (draw.choice([25, 200]), 1, 20))  # several calls of the program
    questions = [
        lambda net: net.predict(X[:1]),
        lambda net: net.predict(many),
        lambda net: net.evaluate()["loss"],
        lambda net: net.gradients((X, Y), "ip1/weight")["ip1/weight"],
        lambda net: np.concatenate([each.ravel() for each in net.parameters.values()]),
        lambda net: np.concatenate([each.ravel() for each in copy.deepcopy(net.parameters).values()]),
        lambda net: pickle.loads(pickle.dumps(net)).parameters["conv1/weight"],
    ]
    quiet, answers = solver(classifier("cpu", seed), snapshots=tmp_path / "quiet", **settings), {}

    def note(solver):
        for number, ask in enumerate(questions):
            answers[number, np.asarray(ask(solver.net)).tobytes()] = solver.iteration

    noting = solver(classifier("cpu", seed), accumulate=settings["accumulate"], callbacks=[md.Every(1, note)])
    note(noting), noting.solve(TOTAL), quiet.solve(TOTAL)

    one_step_per_call()
    seen, answered, done = [], threading.Semaphore(0), threading.Event()
    keep_up = md.Every(5, lambda solver: answered.acquire(timeout=5))  # or training could end before the first answer
    busy = solver(classifier("cpu", seed), snapshots=tmp_path / "busy", callbacks=[keep_up], **settings)
    for ask in questions:
        ask(busy.net)

    def pester():
        while not done.is_set():
            number = draw.randrange(len(questions))
            seen.append(answers.get((number, np.asarray(questions[number](busy.net)).tobytes())))
            answered.acquire(blocking=False), answered.release()

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(pester)
        try:
            busy.solve(TOTAL)
        finally:
            done.set()
    asking.result()
    assert_same_bits(busy.net, quiet.net)
    saved = (file.read(tmp_path / each / f"iter_{TOTAL:06}.h5").arrays for each in ("busy", "quiet"))
    assert_same_bits(*saved)
    assert None not in seen and seen == sorted(seen) and len(set(seen)) > 3


def test_a_thread_may_predict_in_the_programs_that_validation_lends_the_average_to(monkeypatch):
    def training(*callbacks):
        layers = [
            md.MemoryData(data=[X[6:], X[6:, 0] > 0], patch=(8,), batch_size=3),
            md.MemoryData(name="test", data=[X[:6], X[:6, 0] > 0], batch_size=3, phase="test"),
            md.Convolution(name="scores", n_filter=2, kernel=(3,), pad=1),
            md.SoftmaxLoss(name="loss", bottoms=["scores", "label"]),
        ]
        return solver(md.Net(layers, "cpu"), average=0.7, validate_every=2, callbacks=callbacks)

    class Note(md.Callback):
        every = 1

        def on_interval(self, solver, report=None):
            answers.add(solver.net.predict(X[:2]).tobytes())

        on_start = on_validation = on_interval

    def pester():
        while not done.is_set():
            seen.add(busy.net.predict(X[:2]).tobytes())

    answers, seen, done = set(), set(), threading.Event()
    expected = (quiet := training(Note())).solve(40)
    monkeypatch.setattr("minidl.solver.trainer.FEW_VALUES", 0)
    busy = training()
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(pester)
        try:
            found = [busy.solve(total) for total in range(4, 41, 4)][-1]
        finally:
            done.set()
    asking.result()
    assert_same_bits(found.arrays(), expected.arrays())
    assert_same_bits(busy.net, quiet.net)
    assert seen <= answers and len(seen) > 1


def test_a_reader_in_the_middle_of_an_iteration_neither_waits_nor_sees_half_of_it(monkeypatch):
    net, seen = classifier(), []
    run = md.backends.reference.ReferenceProgram.run

    def run_and_read(program, *arguments):
        results = run(program, *arguments)
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(lambda: net.parameters["norm/mean"].tobytes()).result(timeout=5))
        return results

    stepwise = solver(classifier(), accumulate=3)
    whole = [stepwise.solve(total) and stepwise.net.parameters["norm/mean"].tobytes() for total in range(9)]
    monkeypatch.setattr(md.backends.reference.ReferenceProgram, "run", run_and_read)
    solver(net, accumulate=3).solve(max_iter=8)
    assert set(seen) <= set(whole) and len(set(seen)) > 1
    assert_same_bits(net, stepwise.net)


def test_a_long_prediction_keeps_the_weights_that_it_began_with():
    net = regression()
    training, x = solver(net), np.resize(table()[0], (100, 5))
    expected = net.predict(x)

    run = md.backends.reference.ReferenceProgram.run

    def run_then_train(program, *arguments):
        patch.undo()
        results = run(program, *arguments)
        training.solve(max_iter=1)
        return results

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(md.backends.reference.ReferenceProgram, "run", run_then_train)
        assert np.array_equal(net.predict(x), expected)
    assert not np.array_equal(net.predict(x), expected)


def test_children_forked_during_solve(tmp_path):
    script = """
        import multiprocessing, threading, time
        from minidl.net import parameters
        fork = multiprocessing.get_context("fork")

        def end_of(target, terminate=False):
            child = fork.Process(target=target, daemon=True)
            child.start()
            if terminate:
                child.terminate()
            child.join(20)
            child.kill()
            return child.exitcode

        def callback(training):
            print([end_of(lambda: time.sleep(30), terminate=True) for _ in range(5)], flush=True)
            held, release = threading.Event(), threading.Event()
            def hold():
                with getattr(parameters, "_lock", threading.Lock()):
                    held.set(), release.wait()
            threading.Thread(target=hold).start()
            held.wait()
            print(end_of(lambda: training.net.predict(signals()[0])), flush=True)
            release.set()
            if not (child := os.fork()):
                sys.exit()  # through solve, whose folder is the parent's
            os.waitpid(child, 0)
            print(saved_iterations(training.snapshots), flush=True)
            try:
                solver(classifier(), snapshots=sys.argv[1]).solve(max_iter=1)
            except md.SnapshotError as error:
                print("in use" in str(error), flush=True)

        solver(classifier(), snapshots=sys.argv[1], callbacks=[md.Every(3, callback)]).solve(max_iter=4)
    """
    assert finish(start(script, tmp_path))[0].splitlines() == [str([-15] * 5), "0", "[]", "True"]
    assert saved_iterations(tmp_path) == [4]
