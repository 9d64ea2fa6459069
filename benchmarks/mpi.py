"""Two ranks of one thread against one, in minidl (MPI) and in PyTorch (DistributedDataParallel over gloo).

Usage: python benchmarks/mpi.py [net]. The batch is the same on one rank and on two. Everything stays on the loopback.
"""

import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nets

BLOCKS, STEPS = 7, 20
TORCH_LAYOUTS = {"PyTorch DDP": False, "PyTorch DDP, channels-last": True}


def minidl_trainer(spec, world):
    import in_minidl

    import minidl as md

    net = in_minidl.build(spec, shuffle=False, backend=md.CPU(threads=1))
    solver = md.Solver(net, in_minidl.method(spec), communicator=world, progress=False)
    return lambda steps: float(solver.solve(max_iter=solver.iteration + steps).loss[-1])


def torch_trainer(spec, world, channels_last, meeting_place):
    """On one rank it is plain PyTorch. Its batches are cut beforehand, which only helps it."""
    import in_torch
    import torch

    torch.set_num_threads(1)
    layout = in_torch.memory_format(spec, channels_last)
    model = in_torch.Model(spec).to(memory_format=layout)
    method = in_torch.optimizer(spec, model)
    if world.size > 1:
        torch.distributed.init_process_group("gloo", meeting_place, rank=world.rank, world_size=world.size)
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    data, labels = (
        [batch.chunk(world.size)[world.rank] for batch in torch.from_numpy(array).split(spec.batch)]
        for array in spec.data()
    )
    batches = itertools.cycle([(x.to(memory_format=layout), y) for x, y in zip(data, labels, strict=True)])

    def train(steps):
        for x, y in itertools.islice(batches, steps):
            method.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(x), y)
            loss.backward()
            method.step()
        return world.allreduce(loss.item()) / world.size

    return train


def measure(name, engine, meeting_place):
    """On every rank of a job."""
    from mpi4py import MPI

    spec, world = nets.named(name), MPI.COMM_WORLD
    if engine == "minidl":
        train = minidl_trainer(spec, world)
    else:
        train = torch_trainer(spec, world, TORCH_LAYOUTS[engine], meeting_place)
    loss, times = train(5), []
    for _ in range(BLOCKS):
        began = time.perf_counter()
        train(STEPS)
        times.append(1e3 * (time.perf_counter() - began) / STEPS)
    if world.rank == 0:
        print(json.dumps({"ms": statistics.median(times), "loss": loss}), flush=True)


def job(name, engine, ranks):
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent)
    if mpiexec is None:
        sys.exit("This needs mpi4py and the mpich wheel: pip install mpi4py mpich")
    launcher = [mpiexec, "-launcher", "fork", "-iface", "lo", "-hosts", "127.0.0.1", "-n", str(ranks)]
    with tempfile.TemporaryDirectory() as folder:
        command = [*launcher, sys.executable, __file__, name, engine, Path(folder, "meeting").as_uri()]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(printed.splitlines()[-1])


def main(name="vgg"):
    print(f"| `{name}` | 1 rank, ms | 2 ranks, ms | speed-up | fifth loss on 1 and 2 ranks |\n|---|---|---|---|---|")
    for engine in ["minidl", *TORCH_LAYOUTS]:
        one, two = job(name, engine, 1), job(name, engine, 2)
        speeds = f"{one['ms']:.1f} | {two['ms']:.1f} | {one['ms'] / two['ms']:.2f}x"
        print(f"| {engine} | {speeds} | {one['loss']:.5f}, {two['loss']:.5f} |", flush=True)


if __name__ == "__main__":
    (measure if len(sys.argv) > 2 else main)(*sys.argv[1:])
