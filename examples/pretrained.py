"""Fine-tune timm's ImageNet ResNet-18 on 500 images of digits.

It needs PyTorch and timm, which fetches the weights from Hugging Face.
"""

import argparse

import timm
import torch

import minidl as md

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", help="cpu (the default), gpu or reference")
args = parser.parse_args()

train, test = ((images[:500].reshape(-1, 1, 28, 28), labels[:500]) for images, labels in md.datasets.mnist_sample())

backbone = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=0, in_chans=1)
net = md.Net(
    [
        md.MemoryData(name="train", data=train, batch_size=25),
        md.MemoryData(name="test", data=test, batch_size=100, phase="test"),
        md.Standardize(bottoms=["data"]),
        md.Upsample(factor=2, mode="linear"),
        md.from_torch(backbone, torch.zeros(1, 1, 56, 56)),
        md.InnerProduct(name="head", output_dim=10),
        md.SoftmaxLoss(name="loss", bottoms=["head", "label"]),
        md.Accuracy(name="accuracy", bottoms=["head", "label"]),
    ],
    backend=args.backend,
)
md.Solver(net, md.AdamW(3e-3), lr_mult={"model": 0.2}).solve(epochs=5)
report = net.evaluate()
print(report)

md.to_torch(net, backbone)  # the module now has the fine-tuned weights
