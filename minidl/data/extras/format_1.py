"""How snapshots of format 1 told whether the training data was the same."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from minidl.data import selection
from minidl.data.dataset import Dataset
from minidl.data.sampler import WINDOW_ROWS
from minidl.data.storage.column import READ_VALUES
from minidl.data.storage.parts import TEXT, rows_within


def began_in_format_1(fingerprint: Mapping[str, Any]) -> bool:
    """Such a run goes on with `Dataset.as_format_1`."""
    return bool(fingerprint.get("format 1", True))


def digests(dataset: Dataset, sample: np.ndarray, stored: Mapping[str, Any]) -> dict[str, str]:
    """To compare with the fingerprint `stored`. It had all the labels, and of the rest the rows `sample`."""
    result = {}
    for top, column in dataset.columns.items():
        if (key := f"values of {top}") in stored:
            pieces = selection.pieces(dataset.selected, min(WINDOW_ROWS, rows_within(READ_VALUES, column.size)))
        else:
            key, pieces = f"sample of {top}", iter([sample])
        digest = hashlib.sha256()
        for values in map(column.take, pieces):
            if values.dtype == TEXT:
                digest.update("".join(f"{text or ''}\0" for text in values.flat).encode(errors="replace"))
            else:
                digest.update(np.where(np.isnan(values), np.nan, values + 0).astype("<f4").tobytes())
        result[key] = digest.hexdigest()[:16]
    return result
