"""Models imported from PyTorch: `python benchmarks/imported.py [section …] [--models NAME …]`.

| section | compares |
|---|---|
| train | a step of each model in `zoo.py` with PyTorch's, eager and channels-last; with `--compiled`, compiled too |
| declared | a step of an imported net with that of the same net declared in minidl (`--nets`) |
| start | the time from `from_torch` to the end of ResNet-18's first step with `torch.compile`'s, with cold caches |
| frozen | the time and memory of a step with ResNet-18 frozen, with those of its prediction and of a full step |

`profile` prints `net.profile()` for each model. Each measurement has a process of its own.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings

import in_minidl
import in_torch
import nets
import numpy as np
import torch
import zoo
from measure import TORCH_MODES, peak
from specs import DECAY, MOMENTUM

import minidl as md

RATE = 1e-3
BATCHES = 4


def example(name):
    """The module, and random rows with a class for each, or for each position."""
    torch.manual_seed(0)
    entry = zoo.MODELS[name]
    module, x = entry.make(), torch.randn(BATCHES * entry.batch, *entry.row)
    _, classes, *positions = module.eval()(x[:2]).shape
    return module.train(), x, torch.randint(classes, (len(x), *positions))


def steps_of(solver):
    return lambda steps: float(solver.solve(max_iter=solver.iteration + steps).loss[-1])


def imported(module, x, y, head=()):
    data = md.MemoryData(data=(x.numpy(), y.numpy()), batch_size=len(x) // BATCHES, shuffle=False)
    layers = [data, md.from_torch(module, x[:2]), *head]
    return md.Net([*layers, md.SoftmaxLoss(name="loss", bottoms=[layers[-1].name, "label"])])


def trainer(engine, module, x, y):
    """A function that trains for some more steps and gives the last loss."""
    if engine == "minidl":
        return steps_of(md.Solver(imported(module, x, y), md.SGD(RATE, momentum=MOMENTUM, weight_decay=DECAY)))
    mode, layout = TORCH_MODES[engine], torch.preserve_format
    if mode.get("channels_last"):
        layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim, layout)
    module = module.to(memory_format=layout)
    batches = itertools.cycle(
        zip([part.to(memory_format=layout) for part in x.chunk(BATCHES)], y.chunk(BATCHES), strict=True)
    )
    weights, others = ([p for p in module.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    method = torch.optim.SGD(
        [{"params": weights, "weight_decay": DECAY}, {"params": others}], RATE, MOMENTUM, fused=True
    )

    def loss_of(x, y):
        return torch.nn.functional.cross_entropy(module(x), y)

    loss_of = torch.compile(loss_of) if mode.get("compiled") else loss_of

    def train(steps):
        for batch in itertools.islice(batches, steps):
            method.zero_grad()
            loss = loss_of(*batch)
            loss.backward()
            method.step()
        return loss.item()

    return train


def milliseconds(run, seconds=0.6):
    """The median of three blocks of about that length, after a warm-up."""

    def timed(steps):
        began = time.perf_counter()
        run(steps)
        return (time.perf_counter() - began) / steps

    steps = max(3, round(seconds / min(timed(1), timed(2))))
    return 1e3 * statistics.median(timed(steps) for _ in range(3))


def measure_step(engine, name):
    run = trainer(engine, *example(name))
    return run(1), milliseconds(run)


def measure_declared(_, name):
    spec = nets.named(name)
    x, y = spec.data()
    layer = md.from_torch(in_torch.Model(spec), x[:2])
    data = md.MemoryData(data=(x, y), batch_size=spec.batch)
    net = md.Net([data, layer, md.SoftmaxLoss(name="loss", bottoms=["model", "label"])])
    runs = in_minidl.trainer(spec), steps_of(md.Solver(net, in_minidl.method(spec)))
    return np.min([[milliseconds(run, 0.2) for run in runs] for _ in range(3)], 0).tolist()


def measure_start(engine, name):
    given, began = example(name), time.perf_counter()
    trainer(engine, *given)(1)
    return time.perf_counter() - began


def measure_frozen(way, name):
    module, x, y = example(name)
    module.fc = torch.nn.Identity()
    net = imported(module, x, y, [md.InnerProduct(name="head", output_dim=zoo.CLASSES)])
    before, rows = peak(), x.chunk(BATCHES)[0].numpy()
    if way == "predict":
        return milliseconds(lambda steps: [net.predict(rows) for _ in range(steps)]), peak() - before
    solver = md.Solver(net, md.Adam(RATE), freeze=["model"] * (way == "frozen"))
    return milliseconds(steps_of(solver)), peak() - before


def measured(kind, engine, name, **environment):
    command = [sys.executable, __file__, "--measure", kind, engine, name]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        sys.exit(f"{kind} of {name} with {engine} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def train(options):
    modes, ratios = list(TORCH_MODES)[: 4 if options.compiled else 2], []
    print(f"| ms for a step | minidl | {' | '.join(modes)} | speed-up |\n{'|---' * (len(modes) + 3)}|")
    for name in options.models:
        has_layouts = len(zoo.MODELS[name].row) > 2
        tried = [mode for mode in modes if has_layouts or not TORCH_MODES[mode].get("channels_last")]
        (loss, ours), theirs = measured("step", "minidl", name), {mode: measured("step", mode, name) for mode in tried}
        assert np.isclose(loss, theirs["eager"][0], rtol=1e-3), f"{name}: the first losses differ"
        ratios.append(min(ms for _, ms in theirs.values()) / ours)
        cells = " | ".join(f"{theirs[mode][1]:.1f}" if mode in theirs else "" for mode in modes)
        print(f"| {name} | {ours:.1f} | {cells} | {ratios[-1]:.2f} |", flush=True)
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}\n")


def declared(options):
    print("| ms for a step | declared | imported | ratio |\n|---|---|---|---|")
    for name in options.nets:
        ours, theirs = measured("declared", "minidl", name)
        print(f"| {name} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f} |", flush=True)


def start(options):
    for engine in ("minidl", "compiled"):
        with tempfile.TemporaryDirectory() as cold:
            seconds = measured("start", engine, "resnet18", MINIDL_CACHE=cold, TORCHINDUCTOR_CACHE_DIR=cold)
        print(f"{engine}: {seconds:.1f} s to the end of the first step", flush=True)


def frozen(options):
    for way in ("predict", "frozen", "learnt"):
        print("{}: {:.1f} ms, and {:.0f} MB more at the peak".format(way, *measured("frozen", way, "resnet18")))


def profile(options):
    for name in options.models:
        print(name, imported(*example(name)).profile(), sep="\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", default=["train", "declared", "start", "frozen"])
    parser.add_argument("--models", nargs="+", choices=zoo.MODELS, default=list(zoo.MODELS))
    parser.add_argument("--nets", nargs="+", default=list(nets.SECOND_SUITE))
    parser.add_argument("--compiled", action="store_true", help="adds minutes for each model")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        kind, engine, name = options.measure
        print("\n" + json.dumps(globals()[f"measure_{kind}"](engine, name)))
    else:
        for section in options.sections:
            {each.__name__: each for each in (train, declared, start, frozen, profile)}[section](options)
