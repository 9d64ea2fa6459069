"""LeNet on handwritten digits: 97% on the sample of MNIST that ships with minidl, and 99% on all of it.

MNIST is by Yann LeCun and Corinna Cortes, under CC BY-SA 3.0.
"""

import argparse

import minidl as md

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", help="cpu (the default), gpu or reference")
parser.add_argument("--full", nargs="?", const="", metavar="FOLDER", help="all of MNIST, downloaded or from FOLDER")
parser.add_argument("--snapshots", metavar="FOLDER", help="keep snapshots here, and resume from them")
args = parser.parse_args()

train, test = md.datasets.mnist_sample() if args.full is None else md.datasets.mnist(args.full or None)

layers = [
    md.MemoryData(name="train", data=train, batch_size=64),
    md.MemoryData(name="test", data=test, batch_size=100, phase="test"),
    md.Rescale(name="pixels", scale=1 / 256, bottoms=["data"]),
    md.Convolution(name="conv1", n_filter=20, kernel=(5, 5)),
    md.Pooling(name="pool1", kernel=(2, 2)),
    md.Convolution(name="conv2", n_filter=50, kernel=(5, 5)),
    md.Pooling(name="pool2", kernel=(2, 2)),
    md.InnerProduct(name="ip1", output_dim=500, neuron="relu"),
    md.InnerProduct(name="ip2", output_dim=10),
    md.SoftmaxLoss(name="loss", bottoms=["ip2", "label"]),
    md.Accuracy(name="accuracy", bottoms=["ip2", "label"]),
]
net = md.Net(layers, backend=args.backend)
print(net.summary())

method = md.SGD(lr=md.schedules.Inv(0.01, gamma=1e-4, power=0.75), momentum=0.9, weight_decay=5e-4)
solver = md.Solver(net, method, snapshots=args.snapshots, validate_every=500)
solver.solve(max_iter=2000 if args.full is None else 10_000)

report = net.evaluate()
print(report)
images, labels = test
print("The first test images are read as", net.classify(images[:10]), "and are", labels[:10])
