import math
import os
import platform
import subprocess
import sys
from functools import reduce

import numpy as np
import pytest

from minidl.backends import CPU
from minidl.backends.cpu import OPTIONAL_PASSES, compiler, program, winograd
from minidl.backends.cpu.processor import Processor, host
from minidl.graph import ROWS, Step, gradients, ops
from tests.backends.graphs import CASES, check, dense, feed, random_expression, random_step, trained, variable, window

pytestmark = pytest.mark.usefixtures("guarded")


@pytest.mark.parametrize("name", CASES)
def test_each_primitive_matches_the_reference(name):
    check(CPU(threads=2), CASES[name](), rows=24)
    check(CPU(threads=3, without=("reuse",)), CASES[name](), rows=7, used_rows=4)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 30))])
def test_random_graphs_match_the_reference(seed):
    rows = [1, 2, 9, 16, 33][seed % 5]
    check(CPU(threads=1 + seed % 3), random_step(seed), rows, used_rows=rows - seed % 2 * (rows // 2), seed=seed)


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 72))])
def test_random_expressions_match_the_reference(seed):
    backend = CPU(threads=1 + seed % 3, without=("reuse",) * (seed % 2))
    check(backend, random_expression(seed), rows=[1, 4, 9, 16][seed % 4], seed=seed, tolerance=1e-4)


@pytest.mark.parametrize("without", OPTIONAL_PASSES)
@pytest.mark.parametrize("name", ["batch norm and a residual", "wide 3 taps", "updates that read each other"])
def test_each_optional_pass_can_be_off(name, without):
    check(CPU(threads=2, without=(without,)), CASES[name](), rows=8)


def computed(result, x):
    return CPU().compile(Step({"y": result}), 1).run({"x": np.float32(x)[None, None]}, 1, 1)["y"][0, 0]


@pytest.mark.parametrize(
    ("function", "expected"),
    [(ops.exp, np.exp), (ops.log, np.log), (ops.tanh, np.tanh), (ops.erf, np.vectorize(math.erf)), (ops.sqrt, np.sqrt)],
)
def test_functions_are_accurate_over_the_whole_range(function, expected):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 3000), np.linspace(0, 90, 3000), [np.inf, np.nan]])
    x = np.float32(np.concatenate([sizes, -sizes]))
    with np.errstate(all="ignore"):
        exact = np.float32(expected(np.float64(x)))
    np.testing.assert_allclose(computed(function(feed("x", len(x))), x), exact, rtol=1e-6, atol=2e-38)


def test_cosine_is_accurate():
    x = np.float32(np.linspace(-1000, 1000, 20_001))
    np.testing.assert_allclose(computed(ops.cos(feed("x", len(x))), x), np.cos(np.float64(x)), atol=5e-7)
    assert (abs(computed(ops.cos(feed("x", 100)), np.geomspace(1e6, 1e38, 100))) <= 1).all()


@pytest.mark.parametrize("shape", [(2**21 + 5,), (10**6, 3), (3, 1500, 1100)])
def test_a_long_sum_is_accurate(shape):
    x = np.random.default_rng(0).choice(np.float32([0.1, 0.3]), shape)
    axis = int(np.argmax(shape))
    np.testing.assert_allclose(computed(ops.sum(feed("x", *shape), 1 + axis), x), x.sum(axis, float), rtol=2e-5)


@pytest.mark.parametrize("rows", [7, 10**6 + 3])
def test_a_sum_over_many_rows_is_accurate(rows):
    x = np.random.default_rng(0).choice(np.float32([0.1, 0.3]), (1, rows, 3))
    program = CPU(threads=1).compile(Step({"y": ops.sum(feed("x", 3), 0)}), 2 * 10**6)
    np.testing.assert_allclose(program.run({"x": x}, 1, rows)["y"], x.sum(1, float), rtol=2e-5)


def test_the_weight_gradient_of_a_long_signal_is_accurate():
    x, weight = np.full((1, 10**6), 0.1, np.float32), variable("w", 1, 1, 1)
    (gradient,) = gradients(ops.sum(ops.convolve(feed("x", *x.shape), weight, window((10**6,), 1))), [weight])
    np.testing.assert_allclose(computed(gradient, x), x.sum(dtype=float), rtol=5e-5)


@pytest.mark.parametrize("taps", [3, 4, 5])
@pytest.mark.parametrize("outlier", [1.0, 1e4, 1e8, np.inf, np.nan])
def test_a_convolution_sees_nothing_beyond_its_window(taps, outlier):
    """Winograd's tiles mix neighbours. Zeros must stay exactly 0, or a ReLU would open on rounding errors."""
    random = np.random.default_rng(0)
    x, weight = random.normal(size=(32, 200)), np.float32(random.normal(size=(40, 32, taps)) / np.sqrt(32 * taps))
    for start in range(11, 100, 21):
        x[:, start : start + 9] = 0
    x[5, 110:190:17] = outlier
    step = Step({"y": ops.convolve(feed("x", 32, 200), ops.constant(weight), window((200,), taps, pad=taps // 2))})
    assert winograd.choose(step.outputs["y"], host(), 1, False)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(np.float32(x), [(0, 0), (taps // 2,) * 2]), taps, 1)
    found, expected = computed(step.outputs["y"], x), np.einsum("cot,fct->fo", np.float64(windows), weight)
    reach = abs(windows).max(axis=(0, 2))
    np.testing.assert_allclose(found[:, reach < 9], expected[:, reach < 9], rtol=0, atol=2e-4)
    assert (reach == 0).sum() >= 15
    assert not found[:, reach == 0].any()


def test_nan_and_infinity_pass_through_max_pooling_and_relu():
    x = [[np.nan, 1, 2, np.nan, -np.inf, -np.inf, np.inf, 0, -3]]
    pooled = ops.max_pool(feed("x", 1, 9), window((9,), 2, stride=2, ceil=True))
    np.testing.assert_array_equal(computed(pooled, x), [[np.nan, np.nan, -np.inf, np.inf, -3]])
    np.testing.assert_array_equal(computed(ops.relu(pooled), x), [[np.nan, np.nan, 0, np.inf, 0]])


def lines_of_code(step, monkeypatch):
    """In the distinct kernels, which is what takes time to compile."""
    sources = {}

    def note(routines, processor):
        sources.update((each.name, each.source()) for each in routines)
        raise StopIteration

    monkeypatch.setattr(program, "Library", note)
    with pytest.raises(StopIteration):
        CPU().compile(step, 61)
    return sum(source.count("\n") for source in sources.values())


def test_a_long_run_of_maps_is_not_repeated_for_each_vector_of_a_tile(monkeypatch):
    def lines(count):
        y = reduce(lambda y, _: ops.tanh(y), range(count), dense(feed("x", 32), "w", 200))
        return lines_of_code(Step({"y": y}), monkeypatch)

    assert lines(100) < 2 * lines(10)


def test_the_code_of_a_scan_does_not_grow_with_its_length(monkeypatch):
    def lines(length):
        start, weight = ops.full((ROWS, 16), 0), variable("w", 16, 16)
        _, y = ops.scan(lambda h, x: (ops.tanh(h @ weight + x),) * 2, start, feed("x", 16, length))
        return lines_of_code(trained(y), monkeypatch)

    assert lines(16_000) < 1.5 * lines(160)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "features", "tests"),
    [("haswell", "+avx,+avx2,+fma", "not aarch64 and not optional"), ("x86-64", "+sse2", "random or accurate or nan")],
    ids=["haswell", "x86-64"],
)
def test_narrower_vectors(name, features, tests):
    if platform.machine() != "x86_64" or not set(features.split(",")) <= set(host().features.split(",")):
        pytest.skip(f"this processor cannot run code for {name}")
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "-k", tests, __file__]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]


@pytest.mark.parametrize("name", ["wide 3 taps", "functions", "gather", "overlapping max pooling", "integers", "scan"])
def test_kernels_build_for_aarch64(name, monkeypatch):
    arm, built = Processor("aarch64-unknown-linux-gnu", "generic", "+neon"), []

    class Stop(Exception):
        pass

    def build(routines, processor):
        built.extend(compiler.machine_code(each.source(), compiler.target_machine(processor)) for each in routines)
        raise Stop

    monkeypatch.setattr(program, "host", lambda: arm)
    monkeypatch.setattr(program, "Library", build)
    with pytest.raises(Stop):
        CPU().compile(CASES[name](), 4)
    assert {code[18] for code in built} == {183}  # the ELF header's number for AArch64
