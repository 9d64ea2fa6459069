"""The device tests and the GPU benchmark, within ten minutes: `python benchmarks/gpu.py results/`.

It runs on the first device in CUDA_VISIBLE_DEVICES. Each engine has a process of its own, in turn, in plain float32.
The peers' batches are on the device beforehand, which only helps them. minidl's kernels are compiled first, several
nets at a time, into CuPy's cache.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import psutil
from measure import milliseconds
from nets import NETS, SECOND_SUITE, named

ROOT = Path(__file__).parents[1]
ENGINES = {"minidl": "minidl", "eager": "PyTorch eager", "graphs": "PyTorch, CUDA graphs", "jax": "JAX"}
# Seconds from the start, at the latest. Timing the 23 nets takes each engine about 25 s; the rest is for compiling.
ENDS = {"tests": 160, "compiling": 240, "minidl": 300, "eager": 355, "graphs": 410, "jax": 580}
WORKERS, BLOCK_SECONDS = min(8, os.cpu_count()), 0.1
WARM_UP_STEPS = 3
DEVICE_TESTS = "gpu and not full_size and not planted"  # those two kinds never use the device


def graphed_trainer(spec):
    """PyTorch with its whole step in one CUDA graph. The first steps run eagerly on a side stream, as capture needs."""
    import in_torch
    import torch

    model = in_torch.Model(spec).cuda()
    method = in_torch.optimizer(spec, model, capturable=True)
    data, labels = (torch.from_numpy(array).cuda().split(spec.batch) for array in spec.data())
    batches = enumerate(itertools.cycle(zip(data, labels, strict=True)))
    x, y, graph, side, loss = data[0].clone(), labels[0].clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream(), None

    def step():
        found = torch.nn.functional.cross_entropy(model(x), y)
        found.backward()
        method.step()
        return found.detach()

    def train(steps):
        nonlocal loss
        for number, (rows, classes) in itertools.islice(batches, steps):
            x.copy_(rows)
            y.copy_(classes)
            if number < WARM_UP_STEPS:
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    method.zero_grad()
                    loss = step()
                torch.cuda.current_stream().wait_stream(side)
                continue
            if number == WARM_UP_STEPS:
                method.zero_grad()
                with torch.cuda.graph(graph):
                    loss = step()
            graph.replay()
        return loss.item()

    return train


def trainer(engine, spec, on_cpu, shuffle=True):
    if engine == "minidl":
        import in_minidl

        return in_minidl.trainer(spec, shuffle, "cpu" if on_cpu else "gpu")
    if engine == "jax":
        import jax

        jax.config.update("jax_platforms", "cpu" if on_cpu else "cuda")
        jax.config.update("jax_default_matmul_precision", "highest")
        import in_jax

        return in_jax.trainer(spec)
    import in_torch
    import torch

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    return graphed_trainer(spec) if engine == "graphs" else in_torch.trainer(spec, device="cpu" if on_cpu else "cuda")


def measure(options):
    """Saves after each net, so a stage that runs out of time keeps what it has."""
    engine, results = options.engine, {}
    for name in options.nets:
        try:
            run = trainer(engine, named(name), options.rehearse)
            in_order = trainer(engine, named(name), options.rehearse, False) if engine == "minidl" else run
            losses = [in_order(1) for _ in range(WARM_UP_STEPS + 2)]
            results[name] = {"losses": losses, "ms": milliseconds(run, BLOCK_SECONDS), "last loss": run(1)}
        except Exception:
            traceback.print_exc()
        (options.folder / f"{engine}.json").write_text(json.dumps(results, indent=1))


def compile_all(options):
    with multiprocessing.get_context("spawn").Pool(WORKERS) as pool:
        pool.starmap(first_step, [(name, options.rehearse) for name in options.nets], chunksize=1)


def first_step(name, on_cpu):
    trainer("minidl", named(name), on_cpu)(1)


def stage(name, command, folder, began, **environment):
    """Whether `command` succeeded in the time that is left to it."""
    print(f"{time.monotonic() - began:3.0f} s  {name}", flush=True)
    with (folder / f"{name}.log").open("w") as log:
        try:
            process = psutil.Popen(command, env=os.environ | environment, stdout=log, stderr=subprocess.STDOUT)
            return not process.wait(max(0, began + ENDS[name] - time.monotonic()))
        except psutil.TimeoutExpired:
            for each in [*process.children(recursive=True), process]:  # a worker left running would spoil the timings
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            print("Stopped: out of time.", file=log)
            return False


def table(results, names):
    """Markdown, and what is missing or wrong."""
    lines = [["net", *ENGINES.values(), "eager ÷ minidl", "faster of graphs and JAX ÷ minidl"], ["---"] * 7]
    faults, leads = [], []
    for name in names:
        found = {engine: results[engine][name] for engine in ENGINES if name in results[engine]}
        faults += [f"{name}: no figure for {ENGINES[each]}; see {each}.log." for each in ENGINES if each not in found]
        for engine, result in found.items():
            if "minidl" in found and not np.allclose(result["losses"], found["minidl"]["losses"], 5e-3, 1e-4):
                faults.append(f"{name}: the first losses of {ENGINES[engine]} are not minidl's; see {engine}.json.")
        ms = {engine: found.get(engine, {}).get("ms", np.nan) for engine in ENGINES}
        leads.append([ms["eager"] / ms["minidl"], np.minimum(ms["graphs"], ms["jax"]) / ms["minidl"]])
        lines.append([name, *(f"{figure:.3g}" for figure in [*ms.values(), *leads[-1]])])
    lines.append(["geometric mean", *[""] * 4, *(f"{geometric_mean(each):.3g}" for each in zip(*leads, strict=True))])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines).replace("| nan", "| –"), faults


def main(options):
    import minidl as md

    began, folder, faults, results = time.monotonic(), options.folder, [], {}
    if not options.rehearse:
        try:
            md.GPU().open()
        except md.BackendError as error:
            sys.exit(str(error))
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "machine.txt").open("w") as machine:
        for command in ["nvidia-smi"], [sys.executable, "-m", "pip", "list"]:
            if shutil.which(command[0]):
                subprocess.run(command, stdout=machine, stderr=subprocess.STDOUT)
    if not options.rehearse:
        tests = [sys.executable, "-m", "pytest", ROOT / "tests", "-k", DEVICE_TESTS, "-m", "slow or not slow"]
        if not stage("tests", [*tests, "-n", str(WORKERS)], folder, began, MINIDL_TEST_GPU="0", OMP_NUM_THREADS="1"):
            faults.append("The device tests did not pass; see tests.log.")
    command = [sys.executable, __file__, *sys.argv[1:], "--engine"]
    stage("compiling", [*command, "compiling"], folder, began)
    for engine in ENGINES:
        saved = folder / f"{engine}.json"
        saved.write_text("{}")
        stage(engine, [*command, engine], folder, began, NVIDIA_TF32_OVERRIDE="0")
        results[engine] = json.loads(saved.read_text())
    figures, wrong = table(results, options.nets)
    title = "A rehearsal on the CPU, with no GPU figure" if options.rehearse else "Training on a GPU"
    report = "\n\n".join([f"# {title}: ms for a step", figures, *faults, *wrong])
    (folder / "results.md").write_text(report + "\n", encoding="utf-8")
    print(report)
    sys.exit(bool(faults or wrong))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the results go")
    parser.add_argument("--nets", nargs="+", default=[*NETS, *SECOND_SUITE, *(f"{name}@512" for name in NETS)])
    parser.add_argument("--rehearse", action="store_true", help="try this script on the CPU, without the tests")
    parser.add_argument("--engine", choices=[*ENGINES, "compiling"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    {None: main, "compiling": compile_all}.get(arguments.engine, measure)(arguments)
