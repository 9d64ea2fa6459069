import threading

import numpy as np
import pytest

from minidl.backends import Reference
from minidl.backends.gpu import plan, program as program_module
from minidl.backends.gpu.plan import Plan
from minidl.graph import Origin, Step, made_by, ops
from tests.backends.gpu import stand_in
from tests.backends.gpu.stand_in import StandIn, gpu_under_test
from tests.backends.gpu.steps import assert_close, assert_matches, products, random_feeds, results, started, training
from tests.backends.graphs import feed, trained, variable, window


def assert_same_bits(found, expected):
    for name, value in expected.items():
        np.testing.assert_array_equal(found[name], value, err_msg=name)


def test_many_steps_go_round_both_banks():
    assert_matches(training(), rows=6, steps=35)


def test_results_do_not_depend_on_where_a_run_stops():
    step = training()
    feeds = random_feeds(step, 21, 6)
    whole = results(started(gpu_under_test(), step, 6), step, feeds, 21, 6)
    first, second = started(gpu_under_test(), step, 6), gpu_under_test().compile(step, 6)
    early = first.run(feeds, 10, 6)
    for name in step.variables():
        second.write(name, first.read(name))
    late = results(second, step, {name: values[10:] for name, values in feeds.items()}, 11, 6, 10)
    assert_same_bits(late | {name: np.concatenate([early[name], late[name]]) for name in early}, whole)


def test_one_arena_gives_the_same_bits_in_less_room(monkeypatch):
    step, spread, packed = training(), StandIn(), StandIn()
    feeds, apart = random_feeds(step, 3, 6), started(spread, step, 6)
    monkeypatch.setattr(program_module, "ARENA_FROM", 0)
    together = started(packed, step, 6)
    assert packed.cupy.used_bytes() < spread.cupy.used_bytes()
    expected = results(apart, step, feeds, 3, 6)
    assert_same_bits(results(together, step, feeds, 3, 6), expected)
    assert_close(results(started(gpu_under_test(), step, 6), step, feeds, 3, 6), expected)


def test_any_number_of_rows_needs_one_compilation():
    backend = StandIn()
    assert_matches(training(), rows=6, backend=backend, fewer=[1, 2, 3, 4, 5, 6, 1])
    assert len(backend.cupy.sources) == 1


@pytest.mark.parametrize("rows", [0, 7])
def test_rows_that_the_kernels_have_no_room_for_are_refused(rows):
    with pytest.raises(ValueError, match="1 to 6 rows"):
        StandIn().compile(training(), 6).run(random_feeds(training(), 1, rows), 1, rows)


def test_a_step_is_one_graph_and_the_host_waits_once_a_bank(monkeypatch):
    launched, launch = [], stand_in.Graph.launch
    monkeypatch.setattr(stand_in.Graph, "launch", lambda *arguments: launched.append(launch(*arguments)))
    backend = StandIn()
    program = started(backend, training(), 6)
    before = backend.cupy.waits
    program.run(random_feeds(training(), 40, 6), 40, 6)
    assert (len(launched), len(backend.cupy.graphs), backend.cupy.waits - before) == (40, 16, 5 + 2)


def test_independent_kernels_are_branches_of_the_graph():
    backend = StandIn()
    assert_matches(training(), rows=6, backend=backend)
    depth = {}
    for task in backend.cupy.graphs[0].tasks:
        depth[task] = 1 + max((depth[each] for each in task.after), default=0)
    assert max(depth.values()) < 0.8 * len(depth)


def test_the_stand_in_finds_a_missing_edge(monkeypatch):
    monkeypatch.setattr(program_module, "dependencies", lambda launches: [set() for _ in launches])
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_matches(training(), rows=6, backend=StandIn())


@pytest.mark.parametrize("by_main_stream", [True, False])
def test_the_stand_in_finds_a_missing_wait_between_copies_and_steps(by_main_stream, monkeypatch):
    step = training()
    program, feeds = started(StandIn(), step, 6), random_feeds(step, 2, 6)
    for stream in [program._stream] if by_main_stream else [bank.stream for bank in program._banks]:
        monkeypatch.setattr(stream, "wait_event", lambda event: None)
    assert np.isnan(program.run(feeds, 2, 6)["loss"]).all()


def test_variables_start_at_zero_and_may_swap():
    a, b = variable("a", 3, 3), variable("b", 3, 3)
    step = Step({}, {"a": b + 1, "b": ops.rearrange(a, [1, 0]) * 2, "unread": a})
    program = gpu_under_test().compile(step, 1)
    assert not program.read("unread").any()
    assert_matches(step, rows=1, steps=3)


def test_two_programs_that_exchange_equal_one():
    step, barrier, slots, found = training(), threading.Barrier(2, timeout=60), [None, None], [None, None]
    feeds = random_feeds(step, 3, 6)

    def rank(number):
        def exchange(values, mode):
            slots[number] = values.copy()
            barrier.wait()
            values[...] = getattr(np, mode)(slots, axis=0)
            barrier.wait()

        rows = slice(3 * number, 3 * number + 3)
        own = {name: values if name == "rate" else values[:, rows] for name, values in feeds.items()}
        found[number] = results(started(gpu_under_test(), step, 3, exchange), step, own, 3, 3, 0, rows.start)

    started(gpu_under_test(), step, 3, print)  # a skip must come from this thread
    threads = [threading.Thread(target=rank, args=[number]) for number in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    joined = found[1] | {"y": np.concatenate([found[0]["y"], found[1]["y"]], axis=1)}
    assert_close(joined, results(started(Reference(), step, 6), step, feeds, 3, 6))


def recurrence(length, reverse=False):
    weight = variable("w", 4, 4) * 0.3

    def step(state, x):
        hidden = ops.tanh(state[0] @ weight + x)
        return (hidden, state[1] * 0.5 + ops.sum(hidden, 1)), hidden

    (_, total), ys = ops.scan(step, (feed("start", 4), feed("total")), feed("x", 4, length), reverse=reverse)
    return trained(ys + total[:, None, None])


@pytest.mark.parametrize(("length", "reverse", "arena_from"), [(101, False, 0), (96, True, 2**31)])
def test_a_long_scan_replays_one_graph(length, reverse, arena_from, monkeypatch):
    monkeypatch.setattr(program_module, "ARENA_FROM", arena_from)
    program = assert_matches(recurrence(length, reverse), rows=3, steps=2, fewer=[2])
    assert sum(segment.repeats > 1 for segment in program.plan.segments) == 2


def test_neither_the_source_nor_the_graphs_grow_with_a_scan():
    short, long = (Plan(recurrence(length), 3) for length in (1000, 100_000))
    assert len(long.source) < 1.1 * len(short.source)
    assert len(long.launches) < 5 * plan.UNROLLED_LAUNCHES


def test_the_phases_of_a_strided_gradient_run_side_by_side():
    back = products(window((8, 8), 3, 2, 1), 3, 4)["back"]
    launches = Plan(Step({"y": ops.sum(back)}), 2).launches
    assert plan.dependencies(launches)[:5] == [set(), set(), set(), set(), {0, 1, 2, 3}]


def test_names_never_enter_the_source():
    def source(name):
        with made_by(Origin(name)):
            return Plan(Step({name: feed(name, 3) * variable(name, 3)}, {name: variable(name, 3) + 1}), 2).source

    assert source('*/ "); #error \n') == source("plain")
