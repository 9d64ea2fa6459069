"""A benchmark net in JAX: channels last, the whole step under `jit`, buffers donated, batches cut beforehand."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import specs
from jax import lax
from specs import ADAM_RATE, DECAY, MOMENTUM, RATE, Spec, per_axis

JOINS = {"add": jnp.add, "multiply": jnp.multiply, "concat": lambda *parts: jnp.concatenate(parts, -1)}


class Model:
    """Makes each parameter when `scores` first asks for it. Batch norm keeps no running figures, which only helps."""

    def __init__(self, values: dict, weights: dict | None = None):
        self.values, self.weights = values, weights

    def weight(self, name, laid_out=lambda weight: np.moveaxis(weight, (0, 1), (-1, -2))):
        if name not in self.values:
            self.values[name] = laid_out(self.weights[name])
        return self.values[name]

    def shifted(self, x, name):
        return x + self.values.setdefault(name, np.zeros(x.shape[-1], np.float32))

    def linear(self, x, name):
        weight = self.weight(name, lambda weight: weight.reshape(len(weight), -1).T)
        return self.shifted(x @ weight, name.replace("weight", "bias"))

    def normed(self, x, name, axes, groups=None):
        y = x.reshape(len(x), -1, groups, x.shape[-1] // groups) if groups else x
        y = ((y - y.mean(axes, keepdims=True)) * lax.rsqrt(y.var(axes, keepdims=True) + 1e-5)).reshape(x.shape)
        scale = self.values.setdefault(f"{name}/scale", np.ones(x.shape[-1], np.float32))
        return self.shifted(y * scale, f"{name}/bias")

    def scores(self, chain, x):
        for name, layer, shape in chain:
            x = self.layer(name, layer, shape, x)
            x = getattr(jax.nn, layer.neuron)(x) if layer.neuron else x
        return x

    def layer(self, name, layer, shape, x):
        spatial = tuple(range(1, len(shape)))
        match layer:
            case specs.Conv(_, _, stride, pad, groups, bias):
                axes, (stride, pad) = "DHW"[-len(spatial) :], per_axis(shape, stride, pad)
                frame = stride, [(n, n) for n in pad], None, None, (f"N{axes}C", f"{axes}IO", f"N{axes}C"), groups
                y = lax.conv_general_dilated(x, self.weight(f"{name}/weight"), *frame)
                return self.shifted(y, f"{name}/bias") if bias else y
            case specs.Norm("group", _, groups):
                return self.normed(x, name, (1, 3), groups)
            case specs.Norm(kind):
                return self.normed(x, name, {"batch": (0, *spatial), "instance": spatial, "layer": -1}[kind])
            case specs.Pool():
                return pooled(layer, shape, x)
            case specs.GlobalPool(mode, keepdims):
                return getattr(x, mode)(spatial, keepdims=keepdims)
            case specs.Upsample():
                return jax.image.resize(x, (len(x), *layer.after(shape)[1:], shape[0]), "linear")
            case specs.Dense(outputs):
                self.weight(
                    f"{name}/weight", lambda w: np.moveaxis(w.reshape(-1, *shape), 1, -1).reshape(outputs, -1).T
                )
                return self.linear(x.reshape(len(x), -1), f"{name}/weight")
            case specs.Join(operation):
                return JOINS[operation](*(self.scores(branch, x) for branch in specs.branches(name, layer, shape)))
            case specs.Recurrent(bidirectional=both_ways):
                return JOINS["concat"](
                    *(self.recurrent(name, layer, x, way) for way in ["", "_reverse"][: 1 + both_ways])
                )
            case specs.Embedding():
                return jnp.take(self.weight(f"{name}/weight", np.asarray), x, 0, mode="clip")
            case specs.Positions():
                return x + self.weight(f"{name}/weight", np.asarray)
            case specs.Transformer(heads):
                return self.transformer(f"{name}/block1", heads, x)

    def recurrent(self, name, layer, x, way):
        def step(state, driven):
            hidden, memory = state
            recurrent = self.linear(hidden, f"{name}/weight_hh{way}")
            if layer.cell == "LSTM":
                write, keep, new, show = jnp.split(driven + recurrent, 4, 1)
                memory = jax.nn.sigmoid(keep) * memory + jax.nn.sigmoid(write) * jnp.tanh(new)
                hidden = jax.nn.sigmoid(show) * jnp.tanh(memory)
            elif layer.cell == "GRU":
                a, b = jnp.split(driven, 3, 1), jnp.split(recurrent, 3, 1)
                new = jnp.tanh(a[2] + jax.nn.sigmoid(a[0] + b[0]) * b[2])
                hidden = new + jax.nn.sigmoid(a[1] + b[1]) * (hidden - new)
            else:
                hidden = jnp.tanh(driven + recurrent)
            return (hidden, memory), hidden

        driven, zeros = self.linear(x.swapaxes(0, 1), f"{name}/weight_ih{way}"), jnp.zeros((len(x), layer.width))
        (last, _), sequence = lax.scan(step, (zeros, zeros), driven, reverse=bool(way))
        return last if layer.last else sequence.swapaxes(0, 1)

    def transformer(self, name, heads, x):
        projected = self.linear(self.normed(x, f"{name}/norm1", -1), f"{name}/attention/in_weight")
        parts = (part.reshape(*x.shape[:2], heads, -1) for part in jnp.split(projected, 3, -1))
        x += self.linear(jax.nn.dot_product_attention(*parts).reshape(x.shape), f"{name}/attention/out_weight")
        hidden = self.linear(self.normed(x, f"{name}/norm2", -1), f"{name}/hidden/weight")
        return x + self.linear(jax.nn.gelu(hidden, approximate=False), f"{name}/output/weight")


def pooled(layer: specs.Pool, shape, x):
    kernel, stride = per_axis(shape, layer.kernel, layer.stride)
    axes = zip(shape[1:], layer.after(shape)[1:], kernel, stride, strict=True)
    ends = [(layer.pad, max(0, (out - 1) * s + k - n - layer.pad)) for n, out, k, s in axes]
    frame = (1, *kernel, 1), (1, *stride, 1), [(0, 0), *ends, (0, 0)]
    if layer.mode == "max":
        return lax.reduce_window(x, -jnp.inf, lax.max, *frame)
    ones = jnp.ones((1, *x.shape[1:-1], 1))
    return lax.reduce_window(x, 0.0, lax.add, *frame) / lax.reduce_window(ones, 0.0, lax.add, *frame)


def trainer(spec: Spec):
    """A function that trains for some more steps and gives the last loss."""

    chain = list(specs.chain(spec.layers, spec.row))

    def loss_of(values, x, labels):
        return -jnp.take_along_axis(jax.nn.log_softmax(Model(values).scores(chain, x)), labels[..., None], -1).mean()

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
                gradient = gradient + DECAY * values[name] if "weight" in name else gradient
                first[name] = MOMENTUM * first[name] - RATE * gradient
                values[name] += first[name]
        return (values, first, second, count), loss

    data, labels = spec.data()
    data = np.moveaxis(data, 1, -1)
    cuts = [slice(start, start + spec.batch) for start in range(0, len(data), spec.batch)]
    batches = itertools.cycle([(jnp.asarray(data[cut]), jnp.asarray(labels[cut])) for cut in cuts])
    model = Model({}, spec.weights())
    jax.eval_shape(partial(model.scores, chain), data[: spec.batch])
    values = jax.tree.map(jnp.asarray, model.values)
    second = jax.tree.map(jnp.zeros_like, values) if spec.adam else {}
    state = values, jax.tree.map(jnp.zeros_like, values), second, jnp.zeros(())

    def train(steps):
        nonlocal state
        for x, y in itertools.islice(batches, steps):
            state, loss = step(state, x, y)
        return float(loss)

    return train
