"""What a call costs beyond its work: one more iteration, a validation, and `predict` on one row.

python benchmarks/calls.py

The work is the time inside the compiled programs. The rest is Python, threads and any copying of weights.
"""

import statistics
import time

import numpy as np

import minidl as md

NETS = {"tiny": (16, 1), "4 layers of 2,048": (2048, 4), "100 layers of 128": (128, 100)}
CALLS = 40


class Timed(md.CPU):
    """Adds up the time that its programs run."""

    seconds = 0.0

    def compile(self, step, rows, exchange=None):
        program = super().compile(step, rows, exchange)
        run = program.run

        def timed(*arguments):
            start = time.perf_counter()
            outputs = run(*arguments)
            Timed.seconds += time.perf_counter() - start
            return outputs

        program.run = timed
        return program


def cost(call, calls=CALLS):
    """The median time of the work, and of the rest, in milliseconds."""
    work, rest = [], []
    for _ in range(calls):
        Timed.seconds, start = 0.0, time.perf_counter()
        call()
        rest.append(time.perf_counter() - start - Timed.seconds)
        work.append(Timed.seconds)
    return f"{1e3 * statistics.median(work):.3f} + {1e3 * statistics.median(rest):.3f}"


def measured(width, depth):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((1056, width), np.float32), rng.integers(4, size=1056)
    layers = [
        md.MemoryData(name="train", data=[x[32:], y[32:]], batch_size=32),
        md.MemoryData(name="test", data=[x[:32], y[:32]], batch_size=32, phase="test"),
        *(md.InnerProduct(output_dim=width, neuron="relu") for _ in range(depth)),
        md.InnerProduct(name="scores", output_dim=4),
        md.SoftmaxLoss(bottoms=["scores", "label"]),
    ]
    net = md.Net(layers, Timed())
    cells = [f"{sum(np.prod(shape) for shape in net.parameters.shapes.values()):,}"]
    for validate_every in (None, 1):
        solver = md.Solver(net, md.Adam(1e-5), validate_every=validate_every, progress=False)
        solver.solve(3)
        cells.append(cost(lambda: solver.solve(solver.iteration + 1)))  # noqa: B023
    return [*cells, cost(lambda: net.predict(x[:1]), 10 * CALLS)]


if __name__ == "__main__":
    print("Milliseconds, as the work + the rest\n")
    print("| net | parameters | `solve` for one more iteration | the same with a validation | `predict` on one row |")
    print("|---|---|---|---|---|")
    for name, size in NETS.items():
        print(f"| {name} | {' | '.join(measured(*size))} |", flush=True)
