"""One measurement of one engine, in a process of its own. `run.py` calls this and reads its last line."""

import io
import json
import math
import resource
import statistics
import sys
import time
from functools import partial

import nets
import numpy as np
import specs

BLOCKS = 7
TORCH_MODES = {"eager": {}, "channels-last": {"channels_last": True}, "compiled": {"compiled": True}}
TORCH_MODES["both"] = TORCH_MODES["channels-last"] | TORCH_MODES["compiled"]


def trainer(engine, spec, **options):
    if engine == "minidl":
        import in_minidl

        return in_minidl.trainer(spec, **options)
    if engine == "jax":
        import in_jax

        return in_jax.trainer(spec)
    import in_torch

    return in_torch.trainer(spec, **TORCH_MODES[engine])


def milliseconds(run, seconds_per_block):
    """For each repetition of `run(repetitions)`: the median of several blocks, after a warm-up."""

    def timed(repetitions):
        began = time.perf_counter()
        run(repetitions)
        return (time.perf_counter() - began) / repetitions

    run(2)
    repetitions = 2
    while (each := timed(repetitions)) * repetitions < seconds_per_block / 4:
        repetitions *= 4
    return 1e3 * statistics.median(timed(max(2, round(seconds_per_block / each))) for _ in range(BLOCKS))


def train(engine, spec):
    """Also gives the first losses, on rows in their own order, to show that the engines do the same work."""
    run = trainer(engine, spec)
    in_order = trainer(engine, spec, shuffle=False) if engine == "minidl" else run
    result = {"losses": [in_order(1) for _ in range(3)], "ms": milliseconds(run, 0.4), "last loss": run(1)}
    if engine == "eager":
        gradients = [each.grad for each in run.model.parameters()]
        result["zeros"] = sum(int((each == 0).sum()) for each in gradients) / sum(each.numel() for each in gradients)
    return result


def step(engine, spec):
    return milliseconds(trainer(engine, spec), 0.25)


def peak():
    """In MB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory(engine, spec):
    """With 512 rows of data whatever the batch; large rows and sequences, which may be long, get two batches."""
    is_sequence = any(isinstance(layer, specs.Recurrent | specs.Transformer) for layer in spec.layers)
    is_large = math.prod(spec.row) > 2**16
    specs.Spec.data = partial(specs.Spec.data, spec, 2 * spec.batch if is_sequence or is_large else 512)
    trainer(engine, spec)(2 if is_large else 8)
    return peak()


def many_lengths(engine, spec):
    """How many programs were compiled, the seconds in all, and what the peak gained in the second half."""
    import in_minidl

    import minidl as md

    class Counting(md.CPU):
        programs = 0

        def compile(self, *arguments, **options):
            Counting.programs += 1
            return super().compile(*arguments, **options)

    specs.Spec.data = partial(specs.Spec.data, spec, spec.batch)
    net, random, peaks = in_minidl.build(spec, backend=Counting()), np.random.default_rng(0), []
    began = time.perf_counter()
    for length in random.permutation(np.arange(10, 2001, 10)):
        net.predict(random.standard_normal((1, spec.row[0], length), np.float32))
        peaks.append(peak())
    return Counting.programs, time.perf_counter() - began, peaks[-1] - peaks[99]


def first_step(engine, spec):
    specs.Spec.data = partial(specs.Spec.data, spec, 4 * spec.batch)
    trainer(engine, spec)(1)
    return time.time()


def predictor(engine, spec):
    if engine == "minidl":
        import in_minidl

        return in_minidl.build(spec).predict
    import in_torch
    import torch

    model = torch.nn.Sequential(in_torch.Model(spec), torch.nn.Softmax(1)).eval()
    if engine == "onnxruntime":
        import onnxruntime

        file, options = io.BytesIO(), onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        example = (torch.from_numpy(spec.data(1)[0]),)
        torch.onnx.export(model, example, file, input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False)
        session = onnxruntime.InferenceSession(file.getvalue(), options)
        return lambda x: session.run(None, {"x": x})[0]
    layout = in_torch.memory_format(spec, engine == "channels-last")
    model = model.to(memory_format=layout)
    return torch.inference_mode()(lambda x: model(torch.from_numpy(x).to(memory_format=layout)).numpy())


def predict(engine, spec):
    """`evaluate` is 1,024 rows, which the peers take 64 at a time and score with NumPy."""
    data, labels = spec.data(1024)
    run = predictor(engine, spec)

    def evaluate():
        if engine == "minidl":
            return run.__self__.evaluate({"data": data, "label": labels})
        found = np.concatenate([run(rows) for rows in np.split(data, 16)])
        return -np.log(found[np.arange(1024), labels]).mean(), (found.argmax(1) == labels).mean()

    calls = {"1": partial(run, data[:1]), "256": partial(run, data[:256]), "evaluate": evaluate}
    times = {name: milliseconds(lambda n, call=call: [call() for _ in range(n)], 0.1) for name, call in calls.items()}
    return times | {"first": run(data[:1])[0].tolist()}


if __name__ == "__main__":
    kind, engine, name = sys.argv[1:]
    measurement = {each.__name__: each for each in [train, step, memory, many_lengths, first_step, predict]}[kind]
    print("\n" + json.dumps(measurement(engine, nets.named(name))))
