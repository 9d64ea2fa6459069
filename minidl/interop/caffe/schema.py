"""The part of Caffe's file formats that minidl understands, as protobuf classes built at run time.

A field is `name:type`, then `*` if it repeats, `=default`, and `@number` where binary files need it. An enum lists
its values, with the default first. A field that is not here is refused when a text file uses it.
"""

import re
from functools import cache
from typing import Any

from minidl.errors import import_extra

Message = Any

_ENGINE = "engine:DEFAULT|CAFFE|CUDNN"
_WINDOW = "pad_h:uint32 pad_w:uint32 kernel_h:uint32 kernel_w:uint32 stride_h:uint32 stride_w:uint32"
_LEARNT = "num_output:uint32 bias_term:bool=true weight_filler:Filler bias_filler:Filler axis:int32=1"
_SOURCE = "source:string batch_size:uint32 scale:double=1 mean_file:string crop_size:uint32 mirror:bool"
_LINE = "scale:double=1 shift:double"

# A layer's `<name>_param`
_OPTIONS = {
    "accuracy": "top_k:uint32=1 axis:int32=1 ignore_label:int32",
    "argmax": "out_max_val:bool top_k:uint32=1 axis:int32",
    "batch_norm": "use_global_stats:bool moving_average_fraction:double=0.999 eps:double=1e-5",
    "bias": "axis:int32=1 num_axes:int32=1 filler:Filler",
    "clip": "min:double max:double",
    "concat": "axis:int32=1 concat_dim:uint32=1",
    "contrastive_loss": "margin:double=1 legacy_version:bool",
    "convolution": f"{_LEARNT} {_WINDOW} {_ENGINE} pad:uint32* kernel_size:uint32* stride:uint32* dilation:uint32* "
    "group:uint32=1 force_nd_im2col:bool",
    "crop": "axis:int32=2 offset:uint32*",
    "data": f"{_SOURCE} rand_skip:uint32 backend:LEVELDB|LMDB force_encoded_color:bool prefetch:uint32",
    "dropout": "dropout_ratio:double=0.5",
    "dummy_data": "data_filler:Filler* shape:Shape* num:uint32* channels:uint32* height:uint32* width:uint32*",
    "eltwise": "operation:SUM#1|PROD#0|MAX#2 coeff:double* stable_prod_grad:bool",
    "elu": "alpha:double=1",
    "exp": f"base:double=-1 {_LINE}",
    "flatten": "axis:int32=1 end_axis:int32=-1",
    "hdf5_data": "source:string batch_size:uint32 shuffle:bool",
    "hinge_loss": "norm:L1#1|L2#2",
    "image_data": f"{_SOURCE} rand_skip:uint32 shuffle:bool new_height:uint32 new_width:uint32 is_color:bool "
    "root_folder:string",
    "inner_product": f"{_LEARNT} transpose:bool",
    "input": "shape:Shape*",
    "log": f"base:double=-1 {_LINE}",
    "loss": "ignore_label:int32 normalization:VALID#1|FULL#0|BATCH_SIZE#2|NONE#3 normalize:bool",
    "lrn": "local_size:uint32=5 alpha:double=1 beta:double=0.75 k:double=1 norm_region:ACROSS_CHANNELS|WITHIN_CHANNEL "
    f"{_ENGINE}",
    "memory_data": "batch_size:uint32 channels:uint32 height:uint32 width:uint32",
    "mvn": "normalize_variance:bool=true across_channels:bool eps:double=1e-9",
    "pooling": f"{_WINDOW} {_ENGINE} pool:MAX|AVE|STOCHASTIC pad:uint32 kernel_size:uint32 stride:uint32=1 "
    "global_pooling:bool round_mode:CEIL|FLOOR ceil_mode:bool=true",
    "power": f"power:double=1 {_LINE}",
    "prelu": "filler:Filler channel_shared:bool",
    "python": "module:string layer:string param_str:string share_in_parallel:bool",
    "reduction": "operation:SUM#1|ASUM#2|SUMSQ#3|MEAN#4 axis:int32 coeff:double=1",
    "relu": f"negative_slope:double {_ENGINE}",
    "reshape": "shape:Shape axis:int32 num_axes:int32=-1",
    "scale": "axis:int32=1 num_axes:int32=1 filler:Filler bias_term:bool bias_filler:Filler",
    "sigmoid": _ENGINE,
    "slice": "axis:int32=1 slice_point:uint32* slice_dim:uint32=1",
    "softmax": f"axis:int32=1 {_ENGINE}",
    "swish": "beta:double=1",
    "tanh": _ENGINE,
    "threshold": "threshold:double",
    "tile": "axis:int32=1 tiles:int32",
    "transform": "scale:double=1 mirror:bool crop_size:uint32 mean_file:string mean_value:double* force_color:bool "
    "force_gray:bool",
    "window_data": f"{_SOURCE} fg_threshold:double bg_threshold:double fg_fraction:double context_pad:uint32 "
    "crop_mode:string cache_images:bool root_folder:string",
}

_OLD_TYPES = (
    "Absent AbsVal Accuracy ArgMax BNLL Concat Contrastive_Loss Convolution Data Deconvolution Dropout Dummy_Data "
    "Eltwise Euclidean_Loss Exp Flatten HDF5_Data HDF5_Output Hinge_Loss Im2col Image_Data Infogain_Loss "
    "Inner_Product LRN Memory_Data Multinomial_Logistic_Loss MVN Pooling Power ReLU Sigmoid "
    "Sigmoid_Cross_Entropy_Loss Silence Slice Softmax Split TanH Threshold Window_Data"
)
OLD_TYPES = {name.upper(): name.replace("_", "") for name in _OLD_TYPES.split()} | {"SOFTMAX_LOSS": "SoftmaxWithLoss"}
"""Today's name for each `type` of the old `layers` entries."""

_ANY_LAYER = "name:string bottom:string* top:string* loss_weight:double* include:Rule* exclude:Rule* blobs:Blob* " + (
    " ".join(f"{name}_param:{name}_param" for name in _OPTIONS)
)

_MESSAGES = {f"{name}_param": fields for name, fields in _OPTIONS.items()} | {
    "Shape": "dim:int64*@1",
    "Blob": "num:int32@1 channels:int32@2 height:int32@3 width:int32@4 data:float*@5 shape:Shape@7 "
    "double_data:double*@8",
    "StoredLayer": "name:string@1 blobs:Blob*@7",
    "OldStoredLayer": "name:string@4 blobs:Blob*@6",
    "Weights": "layers:OldStoredLayer*@2 layer:StoredLayer*@100",
    "Filler": "type:string=constant value:double min:double max:double=1 mean:double std:double=1 sparse:int32=-1 "
    "variance_norm:FAN_IN|FAN_OUT|AVERAGE",
    "Param": "name:string share_mode:STRICT|PERMISSIVE lr_mult:double=1 decay_mult:double=1",
    "State": "phase:TRAIN|TEST level:int32 stage:string*",
    "Rule": "phase:TRAIN|TEST min_level:int32 max_level:int32 stage:string* not_stage:string*",
    "Layer": f"{_ANY_LAYER} type:string phase:TRAIN|TEST param:Param* propagate_down:bool*",
    "OldLayer": f"{_ANY_LAYER} type:{'|'.join(OLD_TYPES)} param:string* blob_share_mode:STRICT|PERMISSIVE* "
    "blobs_lr:double* weight_decay:double*",
    "Net": "name:string input:string* input_shape:Shape* input_dim:int32* force_backward:bool state:State "
    "debug_info:bool layer:Layer* layers:OldLayer*",
    "Solver": "net:string net_param:Net train_net:string train_net_param:Net test_net:string* test_net_param:Net* "
    "train_state:State test_state:State* test_iter:int32* test_interval:int32 test_compute_loss:bool "
    "test_initialization:bool base_lr:double display:int32 average_loss:int32 max_iter:int32 iter_size:int32=1 "
    "lr_policy:string gamma:double power:double momentum:double weight_decay:double regularization_type:string=L2 "
    "stepsize:int32 stepvalue:int32* clip_gradients:double=-1 snapshot:int32 snapshot_prefix:string "
    "snapshot_diff:bool snapshot_format:HDF5|BINARYPROTO solver_mode:CPU|GPU device_id:int32 random_seed:int64=-1 "
    "type:string=SGD delta:double=1e-8 momentum2:double=0.999 rms_decay:double=0.99 debug_info:bool "
    "snapshot_after_train:bool solver_type:SGD|NESTEROV|ADAGRAD|RMSPROP|ADADELTA|ADAM layer_wise_reduce:bool "
    "weights:string*",
}

_FIELD = re.compile(r"(\w+):([\w|#]+)(\*)?(?:=([^@]+))?(?:@(\d+))?")


def protobuf(module: str) -> Any:
    return import_extra(f"google.protobuf.{module}", "caffe")


def new(kind: str) -> Message:
    return protobuf("message_factory").GetMessageClass(_pool().FindMessageTypeByName(kind))()


def choice(message: Message, field: str) -> str:
    """The name of an enum's value."""
    return message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number[getattr(message, field)].name


@cache
def _pool() -> Any:
    file = protobuf("descriptor_pb2").FileDescriptorProto(name="minidl_caffe.proto", syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for position, text in enumerate(fields.split(), start=1):
            _add_field(message, position, *_FIELD.findall(text)[0])
    pool = protobuf("descriptor_pool").DescriptorPool()  # its own, so that it cannot clash with an installed Caffe
    pool.Add(file)
    return pool


def _add_field(message: Any, position: int, name: str, kind: str, repeats: str, default: str, number: str) -> None:
    field = message.field.add(name=name, number=int(number or position))
    field.label = field.LABEL_REPEATED if repeats else field.LABEL_OPTIONAL
    if default:
        field.default_value = default
    if "|" in kind:
        enum = message.enum_type.add(name=name.title())
        for index, value in enumerate(kind.split("|")):
            label, _, given = value.partition("#")  # text files may give Caffe's number instead of the name
            enum.value.add(name=label, number=int(given or index))
        field.type, field.type_name = field.TYPE_ENUM, f".{message.name}.{enum.name}"
    elif kind in _MESSAGES:
        field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
    else:
        field.type = getattr(field, f"TYPE_{kind.upper()}")
