"""Stop a run and resume it: the result has the very bits of an unbroken run. A changed net is refused."""

import argparse
import tempfile

import numpy as np

import minidl as md

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", help="cpu (the default), gpu or reference")
args = parser.parse_args()
digits, _ = md.datasets.mnist_sample()


def train(iterations, snapshots=None, pool=2):
    """A whole experiment, from nothing, as if its script had just been started."""
    layers = [
        md.MemoryData(name="train", data=digits, batch_size=32),
        md.Rescale(name="pixels", scale=1 / 256),
        md.Convolution(name="conv1", n_filter=8, kernel=(5, 5), neuron="relu"),
        md.Pooling(name="pool1", kernel=(pool, pool)),
        md.Dropout(name="drop", ratio=0.3),
        md.InnerProduct(name="ip1", output_dim=10),
        md.SoftmaxLoss(name="loss", bottoms=["ip1", "label"]),
    ]
    net = md.Net(layers, backend=args.backend)
    method = md.SGD(lr=md.schedules.Inv(0.02, gamma=1e-3, power=0.75), momentum=0.9)
    history = md.Solver(net, method, snapshots=snapshots).solve(max_iter=iterations)
    return {"losses": history.loss, **net.parameters}


print("An unbroken run of 300 iterations:")
unbroken = train(300)

with tempfile.TemporaryDirectory() as folder:
    print("\nA run that stops at 110, and is then started again:")
    train(110, folder)
    resumed = train(300, folder)
    same = all(np.array_equal(resumed[name], unbroken[name]) for name in unbroken)
    print("\nEvery loss and every weight is the same:", same)

    print("\nThe same folder, with a pooling kernel of 3:")
    try:
        train(400, folder, pool=3)
    except md.SnapshotError as error:
        print(f"SnapshotError: {error}")
