"""Our name for each layer type of Mocha and of Caffe."""

from collections.abc import Iterable

from minidl.errors import ConfigError, did_you_mean

_AS_IN_MOCHA = """Accuracy Argmax BinaryAccuracy BinaryCrossEntropyLoss ChannelPooling Concat Convolution Crop Dropout
    ElementWise GaussianKLLoss HDF5Data HingeLoss Identity InnerProduct LRN MemoryData MultinomialLogisticLoss Pooling
    Power RandomMask RandomNormal Reshape Softmax SoftmaxLoss SquareLoss WassersteinLoss"""
MOCHA = {f"{name}Layer": name for name in _AS_IN_MOCHA.split()} | {
    "AsyncHDF5DataLayer": "HDF5Data",
    "HDF5OutputLayer": "Net.predict(x, top=…)",
    "Index2OnehotLayer": "OneHot",
    "MemoryOutputLayer": "Net.predict(x, top=…)",
    "SoftlabelSoftmaxLossLayer": "SoftmaxLoss",
    "SplitLayer": "Identity",
    "TiedInnerProductLayer": "InnerProduct(tied_to=…)",
}

_AS_IN_CAFFE = """Accuracy Concat ContrastiveLoss Convolution Deconvolution Dropout Flatten HDF5Data HingeLoss
    InnerProduct Input LRN Pooling Power Reduction Reshape Slice Softmax"""
_CAFFE_NEURONS = {"AbsVal": "abs", "BNLL": "softplus", "Swish": "silu"}
_CAFFE_NEURONS |= {name: name.lower() for name in ("ELU", "Exp", "PReLU", "ReLU", "Sigmoid", "TanH")}
CAFFE = {
    **{name: name for name in _AS_IN_CAFFE.split()},
    **{name: f'Activation(neuron="{neuron}")' for name, neuron in _CAFFE_NEURONS.items()},
    "ArgMax": "Argmax",
    "BatchNorm": "BatchNorm(affine=False, debias=True)",
    "Bias": "Scale(scale=False)",
    "Crop": "Crop(like=…, offset=…)",
    "Data": "HDF5Data",
    "Eltwise": "ElementWise",
    "EuclideanLoss": "SquareLoss",
    "Scale": "Scale(bias=False)",
    "SigmoidCrossEntropyLoss": "BinaryCrossEntropyLoss(soft_labels=True)",
    "SoftmaxWithLoss": "SoftmaxLoss",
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
