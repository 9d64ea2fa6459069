"""Layers: immutable descriptions, each with one method, `forward`, written over symbolic blobs."""

from minidl.layers import initializers, neurons
from minidl.layers.attention import Attention, Embedding, Positions
from minidl.layers.augmentation import RandomAffine, RandomErase, RandomFlip, RandomIntensity
from minidl.layers.base import Layer
from minidl.layers.block import Block
from minidl.layers.borders import Crop, Pad
from minidl.layers.class_losses import (
    BinaryCrossEntropyLoss,
    DiceLoss,
    HingeLoss,
    MultinomialLogisticLoss,
    SoftmaxLoss,
    WassersteinLoss,
)
from minidl.layers.convolution import Convolution, Deconvolution
from minidl.layers.data import HDF5Data, Input, MemoryData
from minidl.layers.group_norm import GroupNorm, InstanceNorm
from minidl.layers.losses import AbsoluteLoss, ContrastiveLoss, GaussianKLLoss, HuberLoss, SquareLoss
from minidl.layers.metrics import AUC, R2, RMSE, Accuracy, BinaryAccuracy, Confusion, Dice, IoU
from minidl.layers.neurons import Activation, Neuron
from minidl.layers.noise import Dropout, RandomMask, RandomNormal
from minidl.layers.normalization import LRN, BatchNorm, LayerNorm
from minidl.layers.pooling import ChannelPooling, GlobalPooling, Pooling, Upsample
from minidl.layers.preprocessing import Channels, FillMissing, Rescale, Standardize
from minidl.layers.recurrent import GRU, LSTM, RNN
from minidl.layers.resizing import Resize
from minidl.layers.scope import Scope
from minidl.layers.scores import Loss, Metric
from minidl.layers.structure import (
    Argmax,
    Concat,
    ElementWise,
    Flatten,
    Identity,
    OneHot,
    Permute,
    Power,
    Reduction,
    Reshape,
    Slice,
    Softmax,
)
from minidl.layers.transformer import Transformer
from minidl.layers.weighted import InnerProduct, Scale

__all__ = [
    "AUC",
    "GRU",
    "LRN",
    "LSTM",
    "R2",
    "RMSE",
    "RNN",
    "AbsoluteLoss",
    "Accuracy",
    "Activation",
    "Argmax",
    "Attention",
    "BatchNorm",
    "BinaryAccuracy",
    "BinaryCrossEntropyLoss",
    "Block",
    "ChannelPooling",
    "Channels",
    "Concat",
    "Confusion",
    "ContrastiveLoss",
    "Convolution",
    "Crop",
    "Deconvolution",
    "Dice",
    "DiceLoss",
    "Dropout",
    "ElementWise",
    "Embedding",
    "FillMissing",
    "Flatten",
    "GaussianKLLoss",
    "GlobalPooling",
    "GroupNorm",
    "HDF5Data",
    "HingeLoss",
    "HuberLoss",
    "Identity",
    "InnerProduct",
    "Input",
    "InstanceNorm",
    "IoU",
    "Layer",
    "LayerNorm",
    "Loss",
    "MemoryData",
    "Metric",
    "MultinomialLogisticLoss",
    "Neuron",
    "OneHot",
    "Pad",
    "Permute",
    "Pooling",
    "Positions",
    "Power",
    "RandomAffine",
    "RandomErase",
    "RandomFlip",
    "RandomIntensity",
    "RandomMask",
    "RandomNormal",
    "Reduction",
    "Rescale",
    "Reshape",
    "Resize",
    "Scale",
    "Scope",
    "Slice",
    "Softmax",
    "SoftmaxLoss",
    "SquareLoss",
    "Standardize",
    "Transformer",
    "Upsample",
    "WassersteinLoss",
    "initializers",
    "neurons",
]
