import json

import h5py
import numpy as np

from minidl.data import TrainingData, from_arrays, from_hdf5

TOPS = ["data", "label"]


def numbered(count, first=0, width=3):
    """Rows that hold their own number, and labels that are that number modulo 3."""
    numbers = np.arange(first, first + count)
    return np.repeat(numbers[:, None], width, axis=1).astype(np.float32), numbers % 3


def write(path, data, label, **storage):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=data, **storage)
        file["label"] = label
    return path


def in_memory(data, label, **options):
    return from_arrays({"data": data, "label": label}, **options)


def on_disk(source, **options):
    return from_hdf5(source, TOPS, **options)


def whole(dataset, top="data"):
    return np.concatenate([chunk.arrays[top] for chunk in dataset.chunks(7)])


def streamed(dataset, seed=0, *more):
    return TrainingData(dataset).stream(seed, *more)


def differences(first, second):
    return TrainingData(second).differences(json.loads(json.dumps(TrainingData(first).fingerprint())))


def batches(dataset, count, top="data", seed=0, start=0, most=1000, part=None):
    taken = []
    with streamed(dataset, seed, start, part) as stream:
        while stream.iteration < start + count:
            taken.append(stream.take(min(stream.ready(), most, start + count - stream.iteration))[top].copy())
    return np.concatenate(taken)


def row_numbers(dataset, count, **options):
    """Which of the `numbered` rows each batch holds."""
    return batches(dataset, count, **options)[:, :, 0].astype(int)
