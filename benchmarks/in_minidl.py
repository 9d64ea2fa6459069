"""A benchmark net in minidl, through its public interface and with default settings."""

from nets import ADAM_RATE, DECAY, MOMENTUM, RATE, Conv, Dense, GlobalMean, Pool, Spec

import minidl as md


def build(spec: Spec, shuffle: bool = True, backend=None) -> md.Net:
    layers = [md.MemoryData(name="rows", data=spec.data(), batch_size=spec.batch, shuffle=shuffle)]
    inputs = []
    for number, layer in enumerate(spec.layers):
        name, neuron = f"l{number}", "relu" if getattr(layer, "relu", False) else None
        inputs.append(layers[-1].name if number else "data")
        match layer:
            case Conv(filters, kernel, stride, pad, groups, norm, _, skip):
                shape = {"n_filter": filters, "kernel": (kernel,) * spec.rank, "stride": stride, "pad": pad}
                if not number:
                    layers.append(md.Channels(name="channels", axis=1))
                layers.append(
                    md.Convolution(name=name, **shape, n_group=groups, bias=not norm, neuron=None if norm else neuron)
                )
                if norm:
                    layers.append(md.BatchNorm(name=f"n{number}", neuron=None if skip else neuron))
                if skip:
                    layers.append(
                        md.ElementWise(name=f"s{number}", bottoms=[layers[-1].name, inputs[-2]], neuron=neuron)
                    )
            case Pool(kernel, stride, mode):
                layers.append(md.Pooling(name=name, kernel=(kernel,) * spec.rank, stride=stride, mode=mode))
            case GlobalMean():
                layers.append(md.GlobalPooling(name=name))
            case Dense(outputs):
                layers.append(md.InnerProduct(name=name, output_dim=outputs, neuron=neuron))
    net = md.Net([*layers, md.SoftmaxLoss(name="loss", bottoms=[layers[-1].name, "label"])], backend=backend)
    for name, value in spec.weights().items():
        net.parameters[name] = value
    return net


def method(spec: Spec):
    return md.Adam(lr=ADAM_RATE) if spec.adam else md.SGD(lr=RATE, momentum=MOMENTUM, weight_decay=DECAY)


def trainer(spec: Spec, shuffle: bool = True, backend=None):
    """A function that trains for some more steps and gives the last loss."""
    solver = md.Solver(build(spec, shuffle, backend), method(spec))
    return lambda steps: float(solver.solve(max_iter=solver.iteration + steps).loss[-1])
