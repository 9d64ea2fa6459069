"""Our name for each layer type of Mocha and of Caffe."""

from collections.abc import Iterable

from minidl.errors import ConfigError, did_you_mean

MOCHA = {
    "AccuracyLayer": "Accuracy",
    "ArgmaxLayer": "Argmax",
    "AsyncHDF5DataLayer": "HDF5Data",
    "BinaryAccuracyLayer": "BinaryAccuracy",
    "BinaryCrossEntropyLossLayer": "BinaryCrossEntropyLoss",
    "ChannelPoolingLayer": "ChannelPooling",
    "ConcatLayer": "Concat",
    "ConvolutionLayer": "Convolution",
    "CropLayer": "Crop",
    "DropoutLayer": "Dropout",
    "ElementWiseLayer": "ElementWise",
    "GaussianKLLossLayer": "GaussianKLLoss",
    "HDF5DataLayer": "HDF5Data",
    "HDF5OutputLayer": "Net.predict(x, top=…)",
    "HingeLossLayer": "HingeLoss",
    "IdentityLayer": "Identity",
    "Index2OnehotLayer": "OneHot",
    "InnerProductLayer": "InnerProduct",
    "LRNLayer": "LRN",
    "MemoryDataLayer": "MemoryData",
    "MemoryOutputLayer": "Net.predict(x, top=…)",
    "MultinomialLogisticLossLayer": "MultinomialLogisticLoss",
    "PoolingLayer": "Pooling",
    "PowerLayer": "Power",
    "RandomMaskLayer": "RandomMask",
    "RandomNormalLayer": "RandomNormal",
    "ReshapeLayer": "Reshape",
    "SoftlabelSoftmaxLossLayer": "SoftmaxLoss",
    "SoftmaxLayer": "Softmax",
    "SoftmaxLossLayer": "SoftmaxLoss",
    "SplitLayer": "Identity",
    "SquareLossLayer": "SquareLoss",
    "TiedInnerProductLayer": "InnerProduct(tied_to=…)",
    "WassersteinLossLayer": "WassersteinLoss",
}

CAFFE = {
    "AbsVal": 'Activation(neuron="abs")',
    "Accuracy": "Accuracy",
    "ArgMax": "Argmax",
    "BatchNorm": "BatchNorm(affine=False, debias=True)",
    "Bias": "Scale(scale=False)",
    "BNLL": 'Activation(neuron="softplus")',
    "Concat": "Concat",
    "ContrastiveLoss": "ContrastiveLoss",
    "Convolution": "Convolution",
    "Crop": "Crop(like=…, offset=…)",
    "Data": "HDF5Data",
    "Deconvolution": "Deconvolution",
    "Dropout": "Dropout",
    "ELU": 'Activation(neuron="elu")',
    "Eltwise": "ElementWise",
    "EuclideanLoss": "SquareLoss",
    "Exp": 'Activation(neuron="exp")',
    "Flatten": "Flatten",
    "HDF5Data": "HDF5Data",
    "HingeLoss": "HingeLoss",
    "InnerProduct": "InnerProduct",
    "Input": "Input",
    "LRN": "LRN",
    "Pooling": "Pooling",
    "Power": "Power",
    "PReLU": 'Activation(neuron="prelu")',
    "Reduction": "Reduction",
    "ReLU": 'Activation(neuron="relu")',
    "Reshape": "Reshape",
    "Scale": "Scale(bias=False)",
    "Sigmoid": 'Activation(neuron="sigmoid")',
    "SigmoidCrossEntropyLoss": "BinaryCrossEntropyLoss(soft_labels=True)",
    "Slice": "Slice",
    "Softmax": "Softmax",
    "SoftmaxWithLoss": "SoftmaxLoss",
    "Swish": 'Activation(neuron="silu")',
    "TanH": 'Activation(neuron="tanh")',
}

_MOCHA_MODULES = {"Neurons": "neurons", "LRPolicy": "schedules", "CPUBackend": "CPU", "GPUBackend": "GPU"}


class MissingName(ConfigError, AttributeError):
    """A name that minidl lacks."""


def missing_name(name: str, known: Iterable[str]) -> MissingName:
    for framework, names in (("Mocha", MOCHA | _MOCHA_MODULES), ("Caffe", CAFFE)):
        if name in names:
            return MissingName(f"{name} is {framework}'s name. In minidl, use md.{names[name]}.")
    hint = did_you_mean(name, [each for each in known if not each.startswith("_")])
    return MissingName(f"module 'minidl' has no attribute {name!r}. {hint if hint.endswith('?') else ''}".rstrip())
