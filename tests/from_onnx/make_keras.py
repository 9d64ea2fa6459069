"""Writes the Keras models that the tests read, with Keras's own results. It needs keras, tensorflow and tf2onnx."""

from pathlib import Path

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
tokens = layers.Input((6,), dtype="int32")
hidden = layers.Embedding(9, 8)(tokens)
hidden = layers.LayerNormalization()(hidden + layers.MultiHeadAttention(2, 4)(hidden, hidden))
MODELS = {
    "images": keras.Sequential(
        [
            layers.Input((12, 12, 3)),
            layers.Rescaling(0.5),
            layers.Conv2D(4, 3, strides=2, padding="same"),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.MaxPooling2D(),
            layers.SeparableConv2D(4, 3, padding="same", activation="gelu"),
            layers.UpSampling2D(),
            layers.Conv2DTranspose(2, 3, 2, padding="same"),
            layers.AveragePooling2D(3, 2, "same"),
            layers.Flatten(),
            layers.Dense(5),
        ]
    ),
    "signals": keras.Sequential(
        [
            layers.Input((12, 3)),
            layers.Conv1D(4, 3),
            layers.LSTM(4, return_sequences=True),
            layers.GRU(3),
            layers.Dense(5),
        ]
    ),
    "tokens": keras.Model(tokens, layers.Dense(5)(layers.GlobalAveragePooling1D()(hidden))),
}

results = {}
for name, model in MODELS.items():
    model.set_weights([w + rng.uniform(0, 0.2, w.shape) for w in model.get_weights()])
    shape = (4, *model.input_shape[1:])
    x = rng.integers(0, 9, shape, np.int32) if name == "tokens" else rng.normal(size=shape).astype(np.float32)
    results |= {f"{name} x": x, f"{name} y": model(x).numpy()}
    model.export(Path(__file__).with_name(f"keras_{name}.onnx"), format="onnx", verbose=False)
np.savez(Path(__file__).with_name("keras_results.npz"), **results)
