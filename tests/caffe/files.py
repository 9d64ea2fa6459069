"""Caffe's files, written without minidl's schema: text by hand, and protobuf's binary form byte by byte."""

from pathlib import Path

import numpy as np
import pytest

import minidl as md

pytest.importorskip("google.protobuf")


def layer(kind, name, bottoms, tops=None, options=""):
    tops = name if tops is None else tops
    ends = [f'bottom: "{each}"' for each in bottoms.split()] + [f'top: "{each}"' for each in tops.split()]
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(ends)} {options} }}\n'


def dims(*shape):
    return " ".join(f"dim: {size}" for size in shape)


def given(*shape, name="data"):
    return layer("Input", name, "", name, f"input_param {{ shape {{ {dims(*shape)} }} }}")


def dense(name, bottom, outputs, options="", extra=""):
    fillers = 'weight_filler { type: "xavier" } bias_filler { type: "uniform" }'
    return layer(
        "InnerProduct",
        name,
        bottom,
        name,
        f"{extra} inner_product_param {{ num_output: {outputs} {fillers} {options} }}",
    )


def database(tops="data label", options="", name="rows"):
    return layer("Data", name, "", tops, f'data_param {{ source: "lmdb" batch_size: 4 backend: LMDB }} {options}')


def memory(*arrays, tops=("data", "label"), **options):
    options = {"batch_size": len(arrays[0]), "shuffle": False} | options
    return md.MemoryData(data=list(arrays), tops=tops[: len(arrays)], **options)


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, content):
    if isinstance(content, int):
        return _varint(number << 3) + _varint(content)
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def blob(array, old=False):
    array = np.asarray(array)
    values = _field(8, array.tobytes()) if array.dtype == np.float64 else _field(5, array.astype("<f4").tobytes())
    if old:
        return b"".join(_field(*pair) for pair in enumerate((1, 1, 1, 1, *array.shape)[-4:], start=1)) + values
    return _field(7, _field(1, b"".join(map(_varint, array.shape)))) + values


def caffemodel(weights, old=False):
    outer, name, blobs = (2, 4, 6) if old else (100, 1, 7)
    pairs = weights.items() if isinstance(weights, dict) else weights
    return b"".join(
        _field(outer, _field(name, key.encode()) + b"".join(_field(blobs, blob(each, old)) for each in arrays))
        for key, arrays in pairs
    )


def load(text, weights=None, old=False, backend="reference", **options):
    """Writes `net.prototxt` and `net.caffemodel` in the working folder, and reads them."""
    Path("net.prototxt").write_text(text)
    if weights:
        Path("net.caffemodel").write_bytes(caffemodel(weights, old))
    return md.from_caffe("net.prototxt", "net.caffemodel" if weights else None, backend=backend, **options)


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def opencv(prototxt, weights, x, top=""):
    cv2 = pytest.importorskip("cv2")
    if not hasattr(cv2.dnn, "readNetFromCaffe"):
        pytest.skip("needs OpenCV 4, the last to read Caffe's models")
    net = cv2.dnn.readNetFromCaffe(str(prototxt), str(weights or ""))
    net.enableWinograd(False)
    net.setInput(x)
    return net.forward(top)
