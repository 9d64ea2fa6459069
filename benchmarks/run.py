"""The CPU figures for nets, as Markdown tables: `python benchmarks/run.py [section ...]`.

Each engine runs in a process of its own, in turn. Leave the machine otherwise idle.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from nets import NETS, SECOND_SUITE, SEQUENCES, named
from specs import Conv, Recurrent

HERE = Path(__file__).parent
TORCH = ["eager", "channels-last", "compiled"]
SEQUENCE_PEERS = ["eager", "compiled", "jax"]
LEFT_OUT = []
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def measure(kind, engine, net, **environment):
    command = [sys.executable, HERE / "measure.py", kind, engine, net]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{engine} failed on {net}:\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])


def row(*cells):
    print("|", " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def header(title, *columns):
    print(f"\n{title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def race(title, names, peers, **environment):
    peers = [peer for peer in peers if peer not in LEFT_OUT]
    header(f"{title}: ms for a step", "net", "minidl", *peers, "fastest peer ÷ minidl", "last loss", "zero gradients")
    times = {}
    for name in names:
        results = {engine: measure("train", engine, name, **environment) for engine in ["minidl", *peers]}
        for engine in peers:
            np.testing.assert_allclose(
                results[engine]["losses"], results["minidl"]["losses"], 2e-3, 1e-4, err_msg=engine
            )
        times[name] = {engine: result["ms"] for engine, result in results.items()}
        learning = results["minidl"]["last loss"], f"{results['eager']['zeros']:.0%}"
        row(name, *times[name].values(), lead(times[name]), *learning)
    print(f"\nGeometric mean: {geometric_mean(map(lead, times.values())):.2f}")
    return times


def lead(times):
    return min(time for engine, time in times.items() if engine != "minidl") / times["minidl"]


def train(options):
    times = race("Training", options.nets, [*TORCH, "both", "jax"])
    if options.chart:
        import chart

        chart.draw(times, options.chart)


def second(options):
    race("The second suite", SECOND_SUITE, [*TORCH, "jax"])


def drawn_sequences(options):
    """Compiling gains nothing on PyTorch's recurrent layers, and takes most of the time."""
    for kind, peers in (Recurrent, ["eager", "jax"]), (Conv, SEQUENCE_PEERS):
        drawn = (f"sequence{options.seed + n}" for n in range(options.count))
        if names := [name for name in drawn if isinstance(named(name).layers[0], kind)]:
            race(f"{'Recurrent nets' if kind is Recurrent else 'Transformers'} not tuned to", names, peers)


def lengths(options):
    header("Lengths spread evenly from 10% to 100%: ms for a step", "net", "all at full length", "spread", "share")
    for name in [*SEQUENCES, "fcn", "inception"]:
        full, spread = (measure("step", "minidl", net) for net in (name, f"{name}~"))
        row(name, full, spread, f"{spread / full:.0%}")


def many_lengths(options):
    columns = "compilations", "seconds", "MB gained in the second hundred"
    header("`predict` on one row of each of 200 lengths up to 2,000, with a cold cache", "net", *columns)
    with tempfile.TemporaryDirectory() as cache:
        for name in "lstm", "fcn", "transformer:2000@1":
            row(name, *measure("many_lengths", "minidl", name, MINIDL_CACHE=cache))


def long_start(options):
    header("From starting Python to the end of the first step, with a cold cache", "net", "seconds")
    for name in "lstm:10000@1", "lstm:10000@8":
        with tempfile.TemporaryDirectory() as cache:
            began = time.time()
            row(name, measure("first_step", "minidl", name, MINIDL_CACHE=cache) - began)


def long_rows(options):
    columns = "ms", "times the time", "MB more than at length 10", "times the memory"
    header("Ten times the length", "net", "lengths", *columns)
    for name, batch, length in ("lstm", 8, 500), ("gru", 8, 500), ("transformer", 2, 400):
        nets = [f"{name}:{each}@{batch}" for each in (10, length, 10 * length)]
        _, short, long = (measure("step", "minidl", net) for net in nets)  # also fills the cache
        least, less, more = (measure("memory", "minidl", net) for net in nets)
        cells = f"{short:.0f} → {long:.0f}", long / short, f"{less - least:.0f} → {more - least:.0f}"
        row(f"{name}@{batch}", f"{length} → {10 * length}", *cells, (more - least) / (less - least))


def drawn(options):
    race("Nets not tuned to", [f"drawn{options.seed + n}" for n in range(options.count)], [*TORCH, "jax"])


def blocks(options):
    race("Nets of today's blocks", [f"blocks{options.seed + n}" for n in range(options.count)], [*TORCH, "jax"])


def avx2(options):
    race("AVX2 only", options.nets, TORCH[:2], **AVX2)


def predict(options):
    jobs, leads = {"1": "1 row", "256": "256 rows", "evaluate": "evaluate"}, []
    header("Prediction: ms for minidl / the fastest of ONNX Runtime and PyTorch", "net", *jobs.values())
    for name in options.nets:
        ours, *peers = (measure("predict", engine, name) for engine in ["minidl", "onnxruntime", *TORCH[:2]])
        for peer in peers:
            np.testing.assert_allclose(peer["first"], ours["first"], atol=1e-4)
        best = {job: min(peer[job] for peer in peers) for job in jobs}
        leads.append([best[job] / ours[job] for job in jobs])
        row(name, *(f"{ours[job]:.3g} / {best[job]:.3g}" for job in jobs))
    row("peer ÷ minidl, geometric mean", *map(geometric_mean, zip(*leads, strict=True)))


def start(options):
    header("From starting Python to the end of the first step", "net", "cache", "seconds")
    runs = [("lenet", "cold"), ("lenet", "warm"), ("lenet@48", "warm, new batch size"), ("deep50", "cold")]
    with tempfile.TemporaryDirectory() as folder:
        for name, state in runs:
            cache, began = f"{folder}/{name.partition('@')[0]}", time.time()
            row(name, state, measure("first_step", "minidl", name, MINIDL_CACHE=cache) - began)


def memory(options):
    header("Peak memory in MB", "net", "minidl", "PyTorch", "share")
    for name in [*options.nets, *SECOND_SUITE, "volumes96@1", "volumes96@2"]:
        _, ours, theirs = (measure("memory", engine, name) for engine in ["minidl", "minidl", "eager"])  # warm cache
        row(name, round(ours), round(theirs), ours / theirs)


def scaling(options):
    header("Ten times as much", "of", "net", "times the time", "times the memory")
    pairs = [("batch", "vgg", "vgg@640"), ("input", "long500", "long5000"), ("depth", "deep8", "deep62")]
    for what, *names in pairs:
        small, large = ([measure("step", "minidl", net), measure("memory", "minidl", net)] for net in names)
        row(what, " → ".join(names), *np.divide(large, small).tolist())


def threads(options):
    header("Threads: ms for a step", "net", "one thread", "all", "one ÷ all", "two trainings at once ÷ alone")
    for name in "vgg", "lenet", "tiny":
        one, every = (measure("train", "minidl", name, **limit)["ms"] for limit in ({"OMP_NUM_THREADS": "1"}, {}))
        with ThreadPoolExecutor() as pool:
            both = [pool.submit(measure, "train", "minidl", name) for _ in range(2)]
        row(name, one, every, one / every, max(each.result()["ms"] for each in both) / every)


def script(name):
    return lambda options: subprocess.run([sys.executable, HERE / name], check=True)


SECTIONS = {section.__name__: section for section in [train, drawn, predict, start, memory, scaling, threads, avx2]}
SECTIONS |= {section.__name__: section for section in [second, blocks, drawn_sequences]}
SECTIONS |= {section.__name__: section for section in [lengths, many_lengths, long_start, long_rows]}
SECTIONS |= {name: script(f"{name}.py") for name in ["layers", "data", "cores", "calls"]}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"some of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--nets", nargs="+", default=list(NETS), help="such as lenet, vgg@256, lstm:500@8 or drawn7")
    parser.add_argument("--seed", type=int, default=int(time.time()) % 100_000, help="of the first net drawn")
    parser.add_argument("--count", type=int, default=10, help="how many nets to draw")
    parser.add_argument("--without", nargs="+", default=[], help="peers to leave out, such as compiled or jax")
    parser.add_argument("--chart", help="where to save a chart of the training figures")
    options = parser.parse_args()
    LEFT_OUT += options.without
    for name in options.nets:
        named(name)
    for section in [SECTIONS[name] for name in options.sections or SECTIONS]:
        section(options)
