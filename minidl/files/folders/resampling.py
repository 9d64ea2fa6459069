"""Rows, `(channels, *spatial)`, at another size. The outer edges of their pixels stay where they are."""

from collections.abc import Sequence

import numpy as np

from minidl.files.folders.media import as_type


def linear(values: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Pillow's bilinear filter, which averages where it shrinks. A volume goes by slices, and then across them."""
    if values.shape[1:] == tuple(size):
        return values
    if len(size) == 1:
        return linear(values[:, None], (1, *size))[:, 0]
    if len(size) == 2:
        return _planes(values, size, values.dtype)
    if abs(values.strides[1]) < abs(values.strides[3]):  # as NIfTI stores it
        return linear(values.swapaxes(1, 3), size[::-1]).swapaxes(1, 3)
    slices = _planes(values, size[1:], values.dtype if values.dtype == np.uint8 else np.dtype(np.float32))
    return _planes(slices.swapaxes(1, 2), size[::2], values.dtype).swapaxes(1, 2)


def _planes(values: np.ndarray, size: Sequence[int], dtype: np.dtype) -> np.ndarray:
    from PIL import Image

    result = np.empty((*values.shape[:-2], *size), dtype)
    for index in np.ndindex(values.shape[:-2]):
        image = Image.fromarray(np.ascontiguousarray(values[index], np.uint8 if dtype == np.uint8 else np.float32))
        result[index] = as_type(np.asarray(image.resize((size[1], size[0]), Image.Resampling.BILINEAR)), dtype)
    return result


def contiguous(values: np.ndarray) -> np.ndarray:
    """Turning a volume slice by slice keeps within the cache, and is several times as fast."""
    if values.ndim < 4 or values.flags.c_contiguous:
        return np.ascontiguousarray(values)
    result = np.empty(values.shape, values.dtype)
    for index in range(values.shape[2]):
        result[:, :, index] = values[:, :, index].copy("K")
    return result


def nearest(values: np.ndarray, size: Sequence[int]) -> np.ndarray:
    for axis, length in enumerate(size, 1):
        if values.shape[axis] != length:
            values = contiguous(values).take((2 * np.arange(length) + 1) * values.shape[axis] // (2 * length), axis)
    return values


def smooth_labels(labels: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Each position gets the label with the most weight around it, so enlarged outlines have no steps."""
    if labels.shape[1:] == tuple(size):
        return labels
    first, *others = np.unique(labels)
    most = linear((labels == first) * np.uint8(255), size)
    result = np.full_like(most, first, labels.dtype)
    for label in others:
        weight = linear((labels == label) * np.uint8(255), size)
        np.copyto(result, label, where=weight > most)
        np.maximum(most, weight, out=most)
    return result
