"""A denoising autoencoder with tied weights: it learns to fill in digits of which half the pixels are missing."""

import argparse

import numpy as np

import minidl as md

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", help="cpu (the default), gpu or reference")
args = parser.parse_args()
(train, _), (test, _) = md.datasets.mnist_sample()

layers = [
    md.MemoryData(name="train", data=[train], tops=["data"], batch_size=64),
    md.Rescale(name="pixels", scale=1 / 255),
    md.Flatten(name="clean"),
    md.RandomMask(name="damaged", ratio=0.5),  # in training only
    md.InnerProduct(name="code", output_dim=256, neuron="relu"),
    md.InnerProduct(name="restored", output_dim=784, tied_to="code", neuron="sigmoid"),
    md.SquareLoss(name="loss", bottoms=["restored", "clean"]),
]
net = md.Net(layers, backend=args.backend)
md.Solver(net, md.Adam(lr=3e-3)).solve(epochs=8)
print("The decoder has only a bias of its own:", list(net.parameters))

damaged = test * (np.random.default_rng(0).random(test.shape) < 0.5)
restored = 255 * net.predict(damaged).reshape(test.shape)
before, after = (np.sqrt(np.mean((images - test.astype(float)) ** 2)) for images in (damaged, restored))
print(f"On unseen digits, the RMS error falls from {before:.1f} to {after:.1f} grey levels.")

for lines in zip(test[0, 0, ::2], damaged[0, 0, ::2], restored[0, 0, ::2], strict=True):
    print(*("".join(" .+#"[int(value) // 64] for value in line) for line in lines), sep="|")
