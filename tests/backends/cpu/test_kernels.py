import math
import os
import platform
import subprocess
import sys

import numpy as np
import pytest

from minidl.backends import CPU
from minidl.backends.cpu import OPTIONAL_PASSES, compiler, program
from minidl.backends.cpu.processor import Processor, host
from minidl.graph import Step, gradients, ops
from tests.backends.graphs import CASES, check, feed, random_expression, random_step, variable, window

pytestmark = pytest.mark.usefixtures("guarded")


@pytest.mark.parametrize("name", CASES)
def test_each_primitive_matches_the_reference(name):
    check(CPU(threads=2), CASES[name](), rows=24)
    check(CPU(threads=3, without=("reuse",)), CASES[name](), rows=7, used_rows=4)


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 60))])
def test_random_graphs_match_the_reference(seed):
    rows = [1, 2, 9, 16, 33][seed % 5]
    check(CPU(threads=1 + seed % 3), random_step(seed), rows, used_rows=rows - seed % 2 * (rows // 2), seed=seed)


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 120))])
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


def test_nan_and_infinity_pass_through_max_pooling_and_relu():
    x = [[np.nan, 1, 2, np.nan, -np.inf, -np.inf, np.inf, 0, -3]]
    pooled = ops.max_pool(feed("x", 1, 9), window((9,), 2, stride=2, ceil=True))
    np.testing.assert_array_equal(computed(pooled, x), [[np.nan, np.nan, -np.inf, np.inf, -3]])
    np.testing.assert_array_equal(computed(ops.relu(pooled), x), [[np.nan, np.nan, 0, np.inf, 0]])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "features"), [("haswell", "+avx,+avx2,+fma"), ("x86-64", "+sse2")])
def test_narrower_vectors(name, features):
    if platform.machine() != "x86_64" or not set(features.split(",")) <= set(host().features.split(",")):
        pytest.skip(f"this processor cannot run code for {name}")
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", __file__]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]


@pytest.mark.parametrize("name", ["wide 3 taps", "functions", "gather", "overlapping max pooling"])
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
