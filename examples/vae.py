"""A variational autoencoder of handwritten digits, whose decoder then draws new ones in a net of its own."""

import argparse

import numpy as np

import minidl as md

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", help="cpu (the default), gpu or reference")
args = parser.parse_args()
(train, _), (test, _) = md.datasets.mnist_sample()
LATENT = 8

decoder = [
    md.InnerProduct(name="expand", output_dim=256, neuron="relu", bottoms=["code"]),
    md.InnerProduct(name="logits", output_dim=784),
]
layers = [
    md.MemoryData(name="train", data=[train], tops=["data"], batch_size=64),
    md.Rescale(name="pixels", scale=1 / 255),
    md.Flatten(name="flat"),
    md.InnerProduct(name="hidden", output_dim=256, neuron="relu"),
    md.InnerProduct(name="mean", output_dim=LATENT, bottoms=["hidden"]),
    md.InnerProduct(name="log_variance", output_dim=LATENT, bottoms=["hidden"]),
    # code = mean + exp(log_variance / 2) * noise. Outside training the noise is 0.
    md.Rescale(name="log_deviation", scale=0.5),
    md.Activation(name="deviation", neuron="exp"),
    md.RandomNormal(name="noise", shape=(LATENT,)),
    md.ElementWise(name="spread", operation="multiply", bottoms=["deviation", "noise"]),
    md.ElementWise(name="code", bottoms=["mean", "spread"]),
    *decoder,
    md.BinaryCrossEntropyLoss(name="reconstruction", bottoms=["logits", "flat"], soft_labels=True),
    md.GaussianKLLoss(name="divergence", bottoms=["mean", "log_variance"]),
]
net = md.Net(layers, backend=args.backend)
md.Solver(net, md.Adam(lr=2e-3)).solve(epochs=10)
report = net.evaluate(test)
print(report)

painter = md.Net(
    [md.Input(name="code", shape=(LATENT,)), *decoder, md.Activation(name="ink", neuron="sigmoid")],
    backend=args.backend,
)
for name in painter.parameters:
    painter.parameters[name] = net.parameters[name]
drawn = painter.predict(np.random.default_rng(0).normal(size=(4, LATENT))).reshape(4, 28, 28)
for line in np.hstack(drawn)[::2]:
    print("".join(" .+#"[int(3.99 * value)] for value in line))
