import numpy as np
import pytest

from minidl.backends import Reference
from minidl.backends.gpu import kernels, plan, tiling
from minidl.backends.gpu.plan import Plan
from minidl.graph import ROWS, Blob, Step, gradients, ops, primitives as p
from minidl.graph.fusion import fuse
from tests.backends.gpu import nvrtc
from tests.backends.gpu.stand_in import FakeCuPy, StandIn, gpu_under_test
from tests.backends.gpu.steps import assert_close, assert_matches, products, random_feeds, training
from tests.backends.graphs import CASES, check, feed, random_expression, random_step, variable, window
from tests.backends.integers import check_integers

PRODUCTS = {
    "signal": (window((41,), 5, pad=2), 3, 10),
    "image": (window((9, 7), 3, pad=1), 5, 18),
    "volume": (window((5, 6, 4), (3, 2, 3), (1, 2, 1), 1), 2, 6),
    "groups, stride and dilation": (window((11, 9), 3, (2, 3), (1, 2), (2, 2)), 6, 10, 2),
    "stride beyond the kernel": (window((13,), 2, 5), 3, 4),
    "kernel deeper than a tile": (window((50,), 37, pad=3), 2, 3),
    "depthwise": (window((9, 8), 3, 2, 1), 5, 5, 5),
    "depthwise with a multiplier": (window((12,), 3, pad=1), 3, 6, 3),
    "inner product": (window((3, 7), (3, 7)), 5, 37),
    "grouped inner product": (window((4,), 4), 6, 4, 2),
    "last inner product": (window((), ()), 500, 10),
    "one output": (window((), ()), 70, 1),
}
QUICK = list(CASES)[14::4]  # `test_products` has the convolutions


def only(*quick, slow):
    return [*quick, *(pytest.param(case, marks=pytest.mark.slow) for case in slow)]


@pytest.mark.parametrize("name", only(*QUICK, slow=[name for name in CASES if name not in QUICK]))
def test_each_primitive_matches_the_reference(name):
    check(gpu_under_test(), CASES[name](), rows=7, used_rows=4 + len(name) % 2 * 3)


@pytest.mark.parametrize("seed", only(1, slow=[0, 2, 3, 5, 6, 7]))
def test_random_graphs_match_the_reference(seed):
    rows = [2, 9, 1, 16, 33][seed % 5]
    check(gpu_under_test(), random_step(seed), rows, used_rows=rows - seed % 2 * (rows // 2), seed=seed)


@pytest.mark.parametrize("seed", only(0, slow=range(1, 10)))
def test_random_expressions_match_the_reference(seed):
    check(gpu_under_test(), random_expression(seed), rows=5, used_rows=3 + seed % 3, seed=seed)


@pytest.mark.parametrize(
    "name", ["batch norm and a residual", "gather", "random", "scan", "updates that read each other"]
)
def test_fusion_can_be_off(name, monkeypatch):
    monkeypatch.setattr(plan, "fuse", lambda step: fuse(step, enabled=False))
    check(StandIn(), CASES[name]())


@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name):
    assert_matches(Step(products(*PRODUCTS[name])), rows=7, fewer=[3, 1])


def test_one_row_through_an_inner_product():
    assert_matches(Step(products(window((), ()), 300, 70)), rows=1)


EINSUMS = [
    ("rhik,rhkj->rhij", (ROWS, 2, 19, 35), (ROWS, 2, 35, 21)),
    ("kj,rikt->rjit", (20, 9), (ROWS, 3, 20, 5)),
    ("rik,rjk->ji", (ROWS, 17, 300), (ROWS, 9, 300)),
    ("rik,jk->rji", (ROWS, 18, 1), (20, 6)),
    ("ri,rj->rij", (ROWS, 18), (ROWS, 20)),
]


@pytest.mark.parametrize(("subscripts", "a", "b"), EINSUMS)
def test_products_with_rows_in_either_operand_are_tiled(subscripts, a, b):
    inputs = [Blob((p.Feed if ROWS in shape else p.Variable)(shape, name)) for name, shape in [("a", a), ("b", b)]]
    y = ops.einsum(subscripts, *inputs)
    assert Plan(Step({"y": y}), 64).launches[0].name.startswith("gemm")
    back = gradients(ops.sum(y * Blob(p.Feed(y.shape, "direction"))), inputs)
    assert_matches(Step({"y": y, "a": back[0], "b": back[1]}), rows=7, fewer=[2])


def random_window(rng, dilations):
    rank = rng.integers(1, 4)
    kernel, stride, dilation, pad = (rng.integers(1, top + 1, rank) for top in (4, 4, dilations, 3))
    size = np.maximum((kernel - 1) * dilation + 1 - 2 * (pad - 1), 1) + rng.integers(0, 18 // rank, rank)
    return window(size, kernel, stride, pad - 1, dilation)


@pytest.mark.parametrize("seed", only(slow=range(5)))
def test_random_products(seed):
    rng, outputs = np.random.default_rng(seed), {}
    for name in range(4):
        groups, channels, filters = (int(rng.choice(each)) for each in ([1, 1, 2, 3], [1, 2, 5, 9], [1, 3, 4, 17]))
        outputs |= products(random_window(rng, 3), groups * channels, groups * filters, groups, name)
    assert_matches(Step(outputs), rows=int(rng.integers(2, 7)), fewer=[1])


TILINGS = tiling.tilings((2, 3, 3))


@pytest.mark.parametrize("number", only(len(TILINGS) - 1, slow=range(len(TILINGS) - 1)))
def test_every_tiling(number, monkeypatch):
    """The rule gives small tiles to small sizes, so the large ones are forced here, with and without splits."""

    def forced(batch, m, n, k, may_split):
        return TILINGS[number]._replace(box=(*[1] * (len(k) - 3), 2, 3, 3), splits=1 + number % 2 * 2)

    monkeypatch.setattr(tiling, "tiling", forced)
    assert_matches(Step(products(window((10, 11), 3, pad=1), 31, 131)), rows=3)


def test_reductions_of_every_shape():
    x, long = feed("x", 19, 6, 45), feed("long", 3, 9001)
    axes = [0, 1, 3, (0, 2), (1, 3), (0, 2, 3), (1, 2, 3), None]
    outputs = {f"sum {each}": ops.sum(x * x, each) for each in axes} | {
        f"max {each}": ops.max(x, each) for each in axes
    }
    outputs |= {"split": ops.sum(long, (0, 2)), "split rows": ops.max(long, (1, 2)), "count": ops.count(x)}
    program = assert_matches(Step(outputs), rows=37, fewer=[2])
    assert any(isinstance(buffer, kernels.Partial) for buffer in program.plan.temporary)


@pytest.mark.parametrize("seed", only(0, slow=range(1, 4)))
def test_pooling_and_its_gradients(seed):
    rng, outputs = np.random.default_rng(seed), {}
    for name, geometry in enumerate(
        [random_window(rng, 1), random_window(rng, 1), window((9, 40), (7, 9), (2, 9), 1, ceil=True)]
    ):
        x = feed(f"x{name}", 3, *geometry.size)
        for pool in (ops.max_pool, ops.sum_pool):
            y = pool(ops.floor(x * 2) + 0 * x, geometry)  # with ties
            rounded = y.inputs[0]
            (back,) = gradients(ops.sum(y * feed(f"y{name}", *y.shape[1:])), [rounded])
            outputs |= {f"{pool.__name__} {name}": y, f"{pool.__name__} {name} back": back}
    assert_matches(Step(outputs), rows=3)


def test_scatters_of_every_shape():
    def scattered(name, values, index, axis, shape):
        wide = ops.to_int(feed(f"index {name}", *index) * shape[axis])  # a third of them are in range
        return ops.scatter_add(feed(name, *values), wide, axis, shape)

    outputs = {
        "split": scattered("a", (700, 3), (700, 1), 1, (1, 9, 3)),
        "a long table": scattered("b", (5, 2), (5, 1), 1, (1, 1000, 2)),
        "each row's own": scattered("c", (2, 600), (2, 600), 2, (ROWS, 2, 7)),
        "one place": ops.scatter_add(feed("d", 4, 3), np.zeros((1, 4, 1), int), 1, (ROWS, 1, 3)),
    }
    program = assert_matches(Step(outputs), rows=5, fewer=[1])
    assert sum(isinstance(buffer, kernels.Partial) for buffer in program.plan.temporary) == 2


def test_a_scatter_keeps_a_long_sum_accurate():
    step = Step({"y": ops.scatter_add(ops.full((ROWS, 20_000), 0.1), feed("index", 1), 1, (1, 20_000))})
    found = gpu_under_test().compile(step, 1).run({"index": np.zeros((1, 1, 1))}, 1, 1)["y"]
    assert found[0, 0, 0] == pytest.approx(2000, rel=1e-6)


def test_the_work_of_a_scatter_follows_the_indices_plus_the_table():
    def work(count, length):
        owners, splits = tiling.scattering(64, count, length)
        return owners * count + splits * length

    assert all(work(count, length) <= 260 * (count + length) for count in (10, 10**4, 10**7) for length in (10, 10**7))


@pytest.mark.parametrize(("lines", "count", "length"), [(64, 12_800, 20_000), (1, 10**6, 10**6)])
def test_no_thread_reads_all_the_indices_of_a_large_scatter(lines, count, length):
    splits = tiling.scattering(lines, count, length)[1]
    assert splits >= 5 and splits * lines * length < 2**26


def test_integers_are_exact_from_feed_to_output():
    check_integers(lambda step, feeds: gpu_under_test().compile(step, 1).run(feeds, 1, 1))


def test_nan_and_infinity_pass_as_in_the_reference():
    x = feed("x", 2, 40)
    pooled = ops.max_pool(x, window((40,), 3, 2, 1))
    outputs = {"relu": ops.relu(x), "max": ops.max(x, 2), "pooled": pooled, "floor": ops.maximum(-np.inf, x)}
    step = Step(outputs | {"argmax": Blob(p.Argmax(pooled.primitive.window), x, pooled), "huge": x + np.inf})
    feeds = random_feeds(step, 1, 3)
    feeds["x"][0, 0, 0, [0, 7]], feeds["x"][0, 1, 1], feeds["x"][0, 2, 0, 39] = np.nan, -np.inf, np.inf
    assert_close(*(each.compile(step, 3).run(feeds, 1, 3) for each in (gpu_under_test(), Reference())))


def test_random_numbers_are_the_references_exactly():
    step = Step({"rows": Blob(p.Uniform((ROWS, 3, 5), 2**32 - 5)), "none": Blob(p.Uniform((4, 2), 9))})
    found, expected = (each.compile(step, 4).run({}, 19, 3, 2**31 - 4, 60) for each in (gpu_under_test(), Reference()))
    for name in step.outputs:
        np.testing.assert_array_equal(found[name], expected[name])


def test_large_element_wise_work_takes_several_elements_a_thread():
    x = feed("x", 3, 70_001)
    program = assert_matches(Step({"y": ops.relu(x + ops.per_channel(variable("bias", 3), x))}), rows=3, fewer=[1])
    assert program.plan.launches[0].grid(3)[0] * 256 < 3 * 3 * 70_001 / 2


def test_wide_indices_give_the_same_results(monkeypatch):
    monkeypatch.setattr(kernels, "WIDE_FROM", 0)
    step = training()
    step = Step({**step.outputs, **products(*PRODUCTS["groups, stride and dilation"], name=2)}, step.updates)
    assert "I = int;" not in assert_matches(step, rows=5).plan.source


def far_corner():
    """Only the last values of blobs with over 2³² of them."""
    length, x = 2**30 + 64, feed("x", 2, 1)
    y = ops.convolve(ops.broadcast(x, (ROWS, 2, length)), variable("w", 2, 2, 1), window((length,), 1))
    return Step({"y": ops.crop(ops.max_pool(y, window((length,), 2, 2)), (0, 0, length // 2 - 4), (ROWS, 2, 4))})


def test_indices_past_32_bits():
    """Only the last blocks of each grid run. They reach the last row's last channel, and the rest is 0."""
    try:
        program = StandIn(cupy=FakeCuPy(total_bytes=2**40, last_blocks=8)).compile(far_corner(), 3)
    except OSError:
        pytest.skip("needs 64 GiB of address space")
    program.write("w", np.array([[0, 0], [0, 3]]))
    assert program.run({"x": np.arange(6.0).reshape(1, 3, 2, 1)}, 1, 3)["y"][0, 2, 1].tolist() == [15] * 4


PLANTED = {
    "a wrong index in the multiply": ("B::read(tiles + A::SIZE + k *", "B::read(tiles + A::SIZE + k / 2 *"),
    "a wrong index in a tile": ("slab, top + down)", "slab, top)"),
    "a store past the end": ("first + i * THREADS < size ?", "first + i * THREADS <= size ?"),
    "no barrier between slabs": ("__syncthreads();  // this slab's", "//"),
    "no barrier after the last slab": ("__syncthreads();  // the tiles are free", "//"),
    "no barrier before the stores": ("__syncthreads();  // the sums are there", "//"),
    "no barrier in a reduction": ("__syncthreads();  // the upper half's", "//"),
    "too short a wait for copies": ("await_groups<STAGES - 2>", "await_groups<STAGES - 1>"),
}


def sound_step():
    y = products(window((12, 12), 3, pad=1), 2, 16)["forward"]
    return Step({"sum": ops.sum(ops.sum_pool(y, window((12, 12), 2, 2)), (0, 2, 3))})


def test_the_step_for_planted_faults_is_sound():
    assert_matches(sound_step(), rows=3, backend=StandIn())


@pytest.mark.parametrize("fault", PLANTED)
def test_the_stand_in_finds_a_planted_fault(fault):
    cupy = FakeCuPy(edit=lambda source: source.replace(*PLANTED[fault]))
    assert Plan(sound_step(), 3).source.count(PLANTED[fault][0]) == 1
    with pytest.raises(AssertionError, match=r"Not equal to tolerance|wrote outside|never awaited"):
        assert_matches(sound_step(), rows=3, backend=StandIn(cupy=cupy))


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90", "sm_120"])
def test_kernels_compile_for_each_generation(architecture):
    nvrtc.assert_no_spills(Plan(training(), 64).source, architecture)


def test_wide_kernels_do_not_spill():
    source = Plan(Step(products(window((128, 128, 128), 3, pad=1), 64, 64)), 32).source
    assert "I = long long;" in source
    nvrtc.assert_no_spills(source)


def test_the_check_for_spills_can_fail():
    source = Plan(Step(products(window((32, 32), 3, pad=1), 64, 64)), 512).source
    with pytest.raises(AssertionError, match="local_bytes"):
        nvrtc.assert_no_spills(source.replace("__launch_bounds__(128, 1)", "__launch_bounds__(128, 16)"))
