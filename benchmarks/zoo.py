"""Models from PyTorch's libraries, for `imported.py` and the tests. Dropout and stochastic depth are at 0."""

import importlib
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple
from unittest.mock import MagicMock

import torch
from torch import nn

CLASSES = 10


def library(name: str):
    """PyPI's torchvision and torchaudio are compiled for CUDA builds of PyTorch, and no model here needs that part."""
    if "torchvision" not in sys.modules and torch.version.cuda is None:
        for operator in ("nms", "qnms"):
            with suppress(RuntimeError):  # declared already
                torch.library.define(f"torchvision::{operator}", "(Tensor boxes, Tensor scores, float iou) -> Tensor")
    if name.startswith("braindecode") and "torchaudio" not in sys.modules:
        sys.modules.update(dict.fromkeys(["torchaudio", "torchaudio.functional", "torchaudio.transforms"], MagicMock()))
    return importlib.import_module(name)


class Entry(NamedTuple):
    make: Callable[[], nn.Module]
    row: tuple[int, ...]
    batch: int = 32


def torchvision(name: str, **options) -> Callable[[], nn.Module]:
    return lambda: library("torchvision.models").get_model(name, num_classes=CLASSES, **options)


def timm(name: str, **options) -> Callable[[], nn.Module]:
    return lambda: library("timm").create_model(name, num_classes=CLASSES, **options)


def unet() -> nn.Module:
    return library("monai.networks.nets").UNet(3, 1, 3, channels=(16, 32, 64), strides=(2, 2), num_res_units=2)


def eegnet() -> nn.Module:
    return library("braindecode.models").EEGNet(n_chans=22, n_outputs=CLASSES, n_times=500, drop_prob=0)


def inception_time() -> nn.Module:
    return library("tsai.models.InceptionTime").InceptionTime(3, CLASSES)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers, self.head = kind(8, 64, num_layers=2, batch_first=True), nn.Linear(64, CLASSES)

    def forward(self, x):
        return self.head(self.layers(x)[0][:, -1])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.inward, self.head = nn.Linear(8, 64), nn.Linear(64, CLASSES)
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True), 2)

    def forward(self, x):
        return self.head(self.layers(self.inward(x)).mean(1))


IMAGE = (3, 64, 64)
MODELS = {
    "resnet18": Entry(torchvision("resnet18"), IMAGE),
    "densenet121": Entry(torchvision("densenet121"), IMAGE),
    "mobilenet_v2": Entry(torchvision("mobilenet_v2", dropout=0), IMAGE),
    "mobilenet_v3": Entry(torchvision("mobilenet_v3_small", dropout=0), IMAGE),
    "efficientnet": Entry(timm("efficientnet_b0"), IMAGE),
    "convnext": Entry(timm("convnext_atto"), IMAGE),
    "regnet": Entry(torchvision("regnet_y_400mf"), IMAGE),
    "vit": Entry(timm("vit_tiny_patch16_224", img_size=64, patch_size=8, depth=6), IMAGE),
    "unet": Entry(unet, (1, 32, 32, 32), 4),
    "eegnet": Entry(eegnet, (22, 500)),
    "inception_time": Entry(inception_time, (3, 128)),
    "lstm": Entry(lambda: Recurrent(nn.LSTM), (100, 8)),
    "gru": Entry(lambda: Recurrent(nn.GRU), (100, 8)),
    "transformer": Entry(Encoder, (100, 8)),
}
