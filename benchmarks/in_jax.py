"""A benchmark net in JAX: channels last, the whole step under `jit`, buffers donated, batches cut beforehand."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from nets import ADAM_RATE, DECAY, MOMENTUM, RATE, Conv, Dense, GlobalMean, Pool, Spec


def parameters(spec: Spec) -> dict:
    values = {}
    for name, weight in spec.weights().items():
        number = int(name[1:].split("/")[0])
        if isinstance(spec.layers[number], Dense):
            weight = np.moveaxis(weight.reshape(-1, *spec.shapes()[number]), 1, -1).reshape(len(weight), -1)
        values[name] = np.moveaxis(weight, (0, 1), (-1, -2))
        values[f"l{number}/bias"] = np.zeros(len(weight), np.float32)
        if getattr(spec.layers[number], "norm", False):
            values[f"l{number}/scale"] = np.ones(len(weight), np.float32)
    return jax.tree.map(jnp.asarray, values)


def scores(spec: Spec, values: dict, x):
    """Batch norm keeps no running figures here, which only helps JAX."""
    rank, earlier = spec.rank, None
    axes = "DHW"[3 - rank :]
    for number, (layer, after) in enumerate(zip(spec.layers, spec.shapes()[1:], strict=True)):
        weight, bias, scale = (values.get(f"l{number}/{name}") for name in ("weight", "bias", "scale"))
        match layer:
            case Conv(_, _, stride, pad, groups, norm, _, skip):
                order = f"N{axes}C", f"{axes}IO", f"N{axes}C"
                y = lax.conv_general_dilated(x, weight, [stride] * rank, [(pad, pad)] * rank, None, None, order, groups)
                if norm:
                    over = tuple(range(rank + 1))
                    y = (y - y.mean(over)) * lax.rsqrt(y.var(over) + 1e-5) * scale
                y = y + bias + earlier if skip else y + bias
            case Pool(kernel, stride, mode):
                ends = [(0, (out - 1) * stride + kernel - n) for out, n in zip(after[1:], x.shape[1:-1], strict=True)]
                frame = (1, *[kernel] * rank, 1), (1, *[stride] * rank, 1), [(0, 0), *ends, (0, 0)]
                if mode == "max":
                    y = lax.reduce_window(x, -jnp.inf, lax.max, *frame)
                else:
                    ones = jnp.ones((1, *x.shape[1:-1], 1))
                    y = lax.reduce_window(x, 0.0, lax.add, *frame) / lax.reduce_window(ones, 0.0, lax.add, *frame)
            case GlobalMean():
                y = x.mean(tuple(range(1, rank + 1)))
            case Dense():
                y = x.reshape(len(x), -1) @ weight + bias
        earlier, x = x, jax.nn.relu(y) if getattr(layer, "relu", False) else y
    return x


def trainer(spec: Spec):
    """A function that trains for some more steps and gives the last loss."""

    def loss_of(values, x, labels):
        return -jnp.take_along_axis(jax.nn.log_softmax(scores(spec, values, x)), labels[:, None], 1).mean()

    @partial(jax.jit, donate_argnums=0)
    def step(state, x, labels):
        values, first, second, count = state
        loss, gradients = jax.value_and_grad(loss_of)(values, x, labels)
        count += 1
        for name, gradient in gradients.items():
            if spec.adam:
                first[name] = 0.9 * first[name] + 0.1 * gradient
                second[name] = 0.999 * second[name] + 0.001 * gradient**2
                spread = jnp.sqrt(second[name] / (1 - 0.999**count)) + 1e-8
                values[name] -= ADAM_RATE / (1 - 0.9**count) * first[name] / spread
            else:
                gradient = gradient + DECAY * values[name] if name.endswith("weight") else gradient
                first[name] = MOMENTUM * first[name] - RATE * gradient
                values[name] += first[name]
        return (values, first, second, count), loss

    data, labels = spec.data()
    data = np.moveaxis(data, 1, -1)
    cuts = [slice(start, start + spec.batch) for start in range(0, len(data), spec.batch)]
    batches = itertools.cycle([(jnp.asarray(data[cut]), jnp.asarray(labels[cut])) for cut in cuts])
    values = parameters(spec)
    second = jax.tree.map(jnp.zeros_like, values) if spec.adam else {}
    state = values, jax.tree.map(jnp.zeros_like, values), second, jnp.zeros(())

    def train(steps):
        nonlocal state
        for x, y in itertools.islice(batches, steps):
            state, loss = step(state, x, y)
        return float(loss)

    return train
