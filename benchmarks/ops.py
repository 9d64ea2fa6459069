"""Times the graph's general operations on the CPU: batched products, scans and scatter-add.

python benchmarks/ops.py
"""

import os
import tempfile
import time

import numpy as np

import minidl as md
from minidl import ROWS, ops
from minidl.graph import Blob, Step, gradients
from minidl.graph.primitives import Feed, Variable, multiply_adds
from minidl.graph.shapes import with_rows


def seconds(step, rows, **given):
    """The best time of one step, kernels and copies together."""
    random, program = np.random.default_rng(0), md.CPU().compile(step, rows)
    for name, shape in step.variables().items():
        program.write(name, random.normal(size=shape) / shape[-1] ** 0.5)
    feeds = {name: random.standard_normal((1, *with_rows(x, rows)), np.float32) for name, x in step.feeds().items()}
    times, end = [], time.perf_counter() + 0.5
    while len(times) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        program.run(feeds | given, 1, rows)
        times.append(time.perf_counter() - start)
    return min(times)


def rate(y, rows):
    """In GFLOP/s."""
    return 2e-9 * multiply_adds(y.primitive, rows) / seconds(Step({"y": y}), rows)


def products():
    dense = rate(ops.inner_product(Blob(Feed((ROWS, 512), "x")), Blob(Variable((512, 512), "w"))), 512)
    print(
        f"An inner product of 512 rows, inputs and outputs: {dense:.0f} GFLOP/s. Batched products as a share of that:"
    )
    for size, rows in (64, 128), (100, 64), (128, 64), (256, 16), (512, 4), (1024, 2):
        a, b = (Blob(Feed((ROWS, size, size), name)) for name in "ab")
        forms = "rij,rjk->rik", "rij,rkj->rik", "rji,rjk->rik"
        shares = (f"{form} {rate(ops.einsum(form, a, b), rows) / dense:4.0%}" for form in forms)
        print(f"  {rows:3} of {size:4}²  ", "   ".join(shares))


def scans():
    print("A recurrent layer of 128 on 64 rows, forward and backward:")
    for length in 10, 100, 1000, 10_000:
        inputs, recurrent = Blob(Variable((8, 128), "inputs")), Blob(Variable((128, 128), "recurrent"))

        def cell(hidden, x, inputs=inputs, recurrent=recurrent):
            return ops.tanh(x @ inputs + hidden @ recurrent), None

        with tempfile.TemporaryDirectory() as os.environ["MINIDL_CACHE"]:
            start = time.perf_counter()
            last, _ = ops.scan(cell, ops.full((ROWS, 128), 0), Blob(Feed((ROWS, 8, length), "x")))
            step = Step(dict(zip("ab", gradients(ops.sum(last), [inputs, recurrent]), strict=True)))
            md.CPU().compile(step, 64)
            compiling = time.perf_counter() - start
            each = 1e6 * seconds(step, 64) / length
        print(f"  {length:6,} steps: compiled in {compiling:.2f} s with a cold cache, {each:.0f} µs for each")


def scatters():
    print("Scatter-add of vectors of 64:")
    for count, size in (10**4, 10**4), (10**5, 10**4), (10**4, 10**5), (10**5, 10**5):
        values, index = Blob(Feed((ROWS, 100, 64), "values")), Blob(Feed((ROWS, 100, 1), "index", dtype="int32"))
        step = Step({}, {"table": ops.scatter_add(values, index, 1, (1, size, 64))})
        picks = np.random.default_rng(0).integers(size, size=(1, count // 100, 100, 1), dtype=np.int32)
        print(f"  {count:7,} into {size:7,}: {1e3 * seconds(step, count // 100, index=picks):.2f} ms")


if __name__ == "__main__":
    products()
    scans()
    scatters()
