"""A benchmark net in minidl, through its public interface and with default settings."""

import itertools

import specs
from specs import ADAM_RATE, DECAY, MOMENTUM, RATE, Spec, per_axis

import minidl as md


def translated(chain, bottom: str) -> list[md.Layer]:
    layers = []
    for name, layer, shape in chain:
        wired = {"name": name, "bottoms": [bottom]} | ({"neuron": layer.neuron} if layer.neuron else {})
        match layer:
            case specs.Conv(filters, kernel, stride, pad, groups, bias):
                frame = {"kernel": per_axis(shape, kernel)[0], "stride": stride, "pad": pad}
                layers.append(md.Convolution(**wired, **frame, n_filter=filters, n_group=groups, bias=bias))
            case specs.Norm("layer"):
                layers.append(md.LayerNorm(**wired, over="channels"))
            case specs.Norm("group", _, groups):
                layers.append(md.GroupNorm(**wired, n_group=groups))
            case specs.Norm(kind):
                layers.append((md.BatchNorm if kind == "batch" else md.InstanceNorm)(**wired))
            case specs.Pool(kernel, stride, mode, pad):
                frame = {"kernel": per_axis(shape, kernel)[0], "stride": stride, "pad": pad}
                layers.append(md.Pooling(**wired, **frame, mode=mode, rounding="floor" if pad else "ceil"))
            case specs.GlobalPool(mode, keepdims):
                layers.append(md.GlobalPooling(**wired, mode=mode, keepdims=keepdims))
            case specs.Upsample():
                layers.append(md.Upsample(**wired, mode="linear"))
            case specs.Dense(outputs):
                layers.append(md.InnerProduct(**wired, output_dim=outputs))
            case specs.Join(operation):
                parts = [translated(branch, bottom) for branch in specs.branches(name, layer, shape)]
                wired["bottoms"] = [part[-1].name if part else bottom for part in parts]
                options = {} if operation == "concat" else {"operation": operation, "broadcast": True}
                layers += [*itertools.chain(*parts), (md.ElementWise if options else md.Concat)(**wired, **options)]
            case specs.Recurrent(cell, width, bidirectional, last):
                output = "last" if last else "sequence"
                layers.append(getattr(md, cell)(**wired, output_dim=width, bidirectional=bidirectional, output=output))
            case specs.Embedding(tokens, width):
                layers.append(md.Embedding(**wired, n_token=tokens, output_dim=width))
            case specs.Positions():
                layers.append(md.Positions(**wired))
            case specs.Transformer(heads, hidden):
                layers.append(md.Transformer(**wired, n_head=heads, hidden_dim=hidden))
        bottom = name
    return layers


def build(spec: Spec, shuffle: bool = True, backend=None) -> md.Net:
    layers = [md.MemoryData(name="rows", data=spec.data(), batch_size=spec.batch, shuffle=shuffle)]
    layers += [md.Channels(name="channels", axis=1)] if spec.rank else []
    layers += translated(specs.chain(spec.layers, spec.row), "channels" if spec.rank else "data")
    net = md.Net([*layers, md.SoftmaxLoss(name="loss", bottoms=[layers[-1].name, "label"])], backend=backend)
    recurrent_biases = {name: 0 * net.parameters[name] for name in net.parameters if "/bias_" in name}
    for name, value in (spec.weights() | recurrent_biases).items():
        net.parameters[name] = value
    return net


def method(spec: Spec):
    return md.Adam(lr=ADAM_RATE) if spec.adam else md.SGD(lr=RATE, momentum=MOMENTUM, weight_decay=DECAY)


def trainer(spec: Spec, shuffle: bool = True, backend=None):
    """A function that trains for some more steps and gives the last loss."""
    solver = md.Solver(build(spec, shuffle, backend), method(spec))
    return lambda steps: float(solver.solve(max_iter=solver.iteration + steps).loss[-1])
