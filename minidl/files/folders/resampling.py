"""Rows, `(channels, *spatial)`, at another size. The outer edges of their pixels stay where they are."""

from collections.abc import Sequence

import numpy as np

from minidl.files.folders.media import as_type


def linear(values: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Pillow's bilinear filter, which averages where it shrinks, along one axis after another."""
    if values.shape[1:] == tuple(size):
        return values
    from PIL import Image

    result = values if values.dtype == np.uint8 else values.astype(np.float32)
    for axis, length in reversed(list(enumerate(size, 1))):
        if result.shape[axis] != length:
            lines = np.moveaxis(result, axis, -1)
            image = Image.fromarray(np.ascontiguousarray(lines).reshape(-1, lines.shape[-1]))
            resized = np.asarray(image.resize((length, image.height), Image.Resampling.BILINEAR))
            result = np.moveaxis(resized.reshape(*lines.shape[:-1], length), -1, axis)
    return as_type(result, values.dtype)


def nearest(values: np.ndarray, size: Sequence[int]) -> np.ndarray:
    for axis, length in enumerate(size, 1):
        if values.shape[axis] != length:
            values = values.take((2 * np.arange(length) + 1) * values.shape[axis] // (2 * length), axis)
    return values


def smooth_labels(labels: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Each position gets the label with the most weight around it, so enlarged outlines have no steps."""
    if labels.shape[1:] == tuple(size):
        return labels
    result, most = np.zeros((len(labels), *size), labels.dtype), np.zeros((len(labels), *size), np.uint8)
    for label in np.unique(labels):
        weight = linear((labels == label) * np.uint8(255), size)
        result[weight > most] = label
        np.maximum(most, weight, out=most)
    return result
