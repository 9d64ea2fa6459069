"""Reads a PyTorch module, by tracing a copy of it once in each mode."""

import copy
import inspect
import pickle
import random
import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as shapes_config
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from minidl.errors import ConfigError, MinidlError, did_you_mean
from minidl.graph import ROWS, Blob
from minidl.graph.blob import ordered
from minidl.graph.primitives import Feed
from minidl.interop.imported.aten_structure import filled
from minidl.interop.imported.layer import ImportedModel
from minidl.interop.imported.records import Array, Input, Operation, names_in
from minidl.interop.imported.replay import forward, refusal
from minidl.interop.imported.tensor import BATCH
from minidl.interop.imported.torch_graph import Translation, kind_of, mark_rows
from minidl.layers.scope import Registry, Scope
from minidl.text import brief, shortened

_AVERAGE = -1.0  # stands for a batch norm's `momentum=None`, which cannot be traced

# PyTorch traces its recurrent layers step by step, which is slow and fixes the length. This takes their place.
_CELLS = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}
torch.library.define(
    "minidl::recur",
    "(str cell, Tensor x, Tensor[] start, Tensor[] weights, bool biased, int layers, float dropout, bool training, "
    "bool bidirectional, bool batch_first) -> Tensor[]",
)


@torch.library.register_fake("minidl::recur")
def _recur(cell: str, x: torch.Tensor, start: list[torch.Tensor], *options: Any) -> list[torch.Tensor]:
    return [x.new_empty(*x.shape[:2], start[0].shape[2] * (1 + options[-2])), *map(torch.empty_like, start)]


class _WholeRecurrence(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _CELLS and isinstance(args[3], bool):  # not the form for packed sequences
            start = list(args[1]) if function is torch.lstm else [args[1]]
            return tuple(torch.ops.minidl.recur(_CELLS[function], args[0], start, *args[2:]))
        return function(*args, **kwargs or {})


class _Cut(nn.Module):
    """The model, giving a dict of its own results or of those of some submodules."""

    def __init__(self, model: nn.Module, cuts: Sequence[str]) -> None:
        super().__init__()
        self.model, self.cuts = model, cuts
        replaced: set[str] = set()  # out of the reach of `export`, which restores attributes
        self.note_replaced, self.is_replaced = lambda name: replaced.add(name), lambda name: name in replaced

    def forward(self, inputs: tuple[torch.Tensor, ...]) -> dict[str, torch.Tensor]:
        calls: dict[str, list[Any]] = {cut: [] for cut in self.cuts}

        def keep(results: list[Any]) -> Any:  # copies, since what follows may work in place
            return lambda module, args, y: results.append(pytree.tree_map_only(torch.Tensor, torch.clone, y))

        hooks = [self.model.get_submodule(cut).register_forward_hook(keep(calls[cut])) for cut in calls]
        entered = get_proxy_mode().tracer.module_stack  # type: ignore[union-attr]
        depth, before, numbers = len(entered), _held(self), _numbers(self.model)
        try:
            with _WholeRecurrence():
                result = self.model(*map(torch.clone, inputs))
        except Exception:
            if not (calls and all(calls.values())):  # what comes after the cut does not matter
                raise
            while len(entered) > depth:
                entered.popitem()
        finally:
            for hook in hooks:
                hook.remove()
        if counters := [name for name, value in _numbers(self.model).items() if numbers.get(name, value) != value]:
            raise ConfigError(
                f"from_torch: `forward` changes the number {counters[0]!r}, and a trace would keep one value for ever. "
                "Hold it in a tensor, with register_buffer."
            )
        for name, x in _held(self).items():
            if (old := before.get(name, x)) is not x:  # as in `self.average = …`, which a trace would miss
                self.note_replaced(name)
                if name in dict(self.named_buffers()):
                    old.copy_(x.detach())
        for cut, results in calls.items():
            if len(results) != 1:
                raise ConfigError(f"from_torch: the model calls output={cut!r} {len(results)} times. Name another.")
        leaves, _ = pytree.tree_flatten_with_path({cut: y for cut, (y,) in calls.items()} or result)
        found = {"_".join(str(key).strip("[].'") for key in path): y for path, y in leaves if torch.is_tensor(y)}
        _refuse_own_gradients(found.values())
        return found


def _held(model: nn.Module) -> dict[str, torch.Tensor]:
    """Buffers and other tensors, by full name."""
    parts = ((path, vars(part) | part._buffers) for path, part in model.named_modules())
    return {f"{path}.{name}": x for path, held in parts for name, x in held.items() if torch.is_tensor(x)}


def _numbers(model: nn.Module) -> dict[str, str]:
    """Attributes that are plain numbers, by full name. As text, so that NaN equals itself."""
    found = ((f"{path}.{name}", x) for path, part in model.named_modules() for name, x in vars(part).items())
    return {name.removeprefix("."): repr(x) for name, x in found if type(x) in (int, float)}


def _refuse_own_gradients(results: Iterable[torch.Tensor]) -> None:
    """A trace has only the forward pass of a `torch.autograd.Function`."""
    steps = ordered(
        [y.grad_fn for y in results if y.grad_fn], lambda step: [each for each, _ in step.next_functions if each]
    )
    if own := sorted({step.name().removesuffix("Backward") for step in steps if isinstance(step, BackwardCFunction)}):
        raise ConfigError(
            f"from_torch cannot import the gradient of {', '.join(own)}, which is code of its own. Write it with "
            "detach(), as in `x + (x.round() - x).detach()`, and remove any backward hooks."
        )


class _Trace(NamedTuple):
    translation: Translation
    operations: list[Operation]
    outputs: list[str]
    shapes: list[list[int | None]]  # of a row of each input; None where any size will do
    batch: int | None  # if the model's code spells it out


def read(module: Any, example: Any, output: str | Sequence[str] | None, **layer: Any) -> ImportedModel:
    examples, model = _examples(example), _copy(module)
    cuts = [output] if isinstance(output, str) else list(output or [])
    for cut in cuts:
        if cut not in (known := dict(model.named_modules(remove_duplicate=False))):
            raise ConfigError(f"from_torch: the model has no submodule {brief(cut)}. {did_you_mean(cut, known)}")
    stored, names = _stored(model), _input_names(model, len(examples))
    given = dict(zip(names, examples, strict=True))
    testing = _trace(_Cut(model, cuts).eval(), given, stored)
    training = _trace(_Cut(model, cuts).train(), given, stored, testing.outputs)

    traces = (testing, training)
    read = {name for trace in traces for operation in trace.operations for name in names_in(operation.inputs)}
    start = {name: x.detach().float().numpy() for name, x in stored.items() if name in read}
    if broken := [name for name, values in start.items() if not np.isfinite(values).all()]:
        raise ConfigError(f"from_torch: the model's {broken[0]!r} holds NaN or infinity.")
    constants = {t.translation.prefix + name: x for t in traces for name, x in t.translation.constants.items()}
    shapes = [list(map(_either, *pair)) for pair in zip(testing.shapes, training.shapes, strict=True)]
    several = [f"{layer['name']}/{key[1:]}" for key in testing.outputs] if len(testing.outputs) > 1 else ()
    imported = ImportedModel(
        name=layer["name"],
        bottoms=layer["bottoms"] or (names if len(names) > 1 else ()),
        tops=layer["tops"] or several,
        inputs=[Input(name, kind_of(given[name].dtype), shape) for name, shape in zip(names, shapes, strict=True)],
        outputs=testing.outputs,
        operations=tuple(testing.operations),
        training=None if training.operations == testing.operations else tuple(training.operations),
        arrays=[Array(name, _kind(stored[name]), values.shape) for name, values in start.items()],
        constants=[(name, _array(x)) for name, x in constants.items() if name in read],
        batch=testing.batch or training.batch,
        start=start,
    )
    _refuse_unsupported(imported, type(module).__name__, examples, traces)
    return imported


def _either(a: int | None, b: int | None) -> int | None:
    return a or b


def _array(x: torch.Tensor) -> np.ndarray:
    return (x.float() if x.is_floating_point() else x).detach().numpy()


def _kind(x: torch.Tensor) -> Any:
    return "state" if not isinstance(x, nn.Parameter) else "learnt" if x.requires_grad else "fixed"


def _examples(example: Any) -> list[torch.Tensor]:
    """With at least two rows, or PyTorch would take their number as fixed."""
    examples = []
    for x in example if isinstance(example, tuple | list) else [example]:
        if isinstance(x, np.ndarray) and x.dtype.kind in "biuf":
            x = torch.from_numpy(x.astype({"b": bool, "f": np.float32}.get(x.dtype.kind, np.int64)))
        if not torch.is_tensor(x) or not x.ndim or not x.numel() or x.is_complex():
            raise ConfigError(f"from_torch: `example` must be a batch of input, or a tuple of them, not {brief(x)}.")
        x = x.detach().cpu()
        x = x.float() if x.is_floating_point() else x if x.dtype == torch.bool else x.long()
        examples.append(torch.cat([x] * (1 + (len(x) == 1))).contiguous().requires_grad_(x.is_floating_point()))
    if len({len(x) for x in examples}) != 1:
        shapes = " and ".join(str(tuple(x.shape)) for x in examples) or "none"
        raise ConfigError(f"from_torch: the examples must have the same rows on their first axis, and are {shapes}.")
    return examples


def _copy(module: nn.Module) -> nn.Module:
    # `weight_norm` and the like leave computed tensors on a module, which deepcopy refuses.
    held = (x for part in module.modules() for x in vars(part).values())
    computed = {id(x): x.detach().clone() for x in held if torch.is_tensor(x) and not x.is_leaf}
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise ConfigError("from_torch: the model has lazy layers with no weights yet. Call it once on the example.")
    if hooked := [name for name, x in module.named_parameters() if x._backward_hooks]:
        raise ConfigError(f"from_torch cannot import the hook on the gradient of {hooked[0]!r}. Remove it.")
    try:
        model = copy.deepcopy(module, computed).to("cpu").float()
    except Exception as error:
        raise ConfigError(f"from_torch cannot copy the model: {shortened(str(error), 300)}") from error
    for part in model.modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm) and part.momentum is None:
            part.momentum = _AVERAGE
    return model


def _stored(model: nn.Module) -> dict[str, torch.Tensor]:
    """What the net keeps, under the first of its names. Other buffers, such as masks and indices, are constants."""
    saved = model.state_dict().keys()
    buffers = {
        name: x
        for name, x in model.named_buffers()
        if name in saved and (x.isfinite().all() if x.is_floating_point() else name.endswith("num_batches_tracked"))
    }
    return dict(model.named_parameters()) | buffers


def _input_names(model: nn.Module, count: int) -> list[str]:
    arguments = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in arguments if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return (names + [f"input{number}" for number in range(len(names), count)])[:count]


def _export(model: _Cut, examples: Sequence[torch.Tensor]) -> ExportedProgram:
    """With every size free that the model leaves free, or else with the rows alone, or with none."""
    for free in (max(x.ndim for x in examples), 1, 0):
        sizes = tuple(dict.fromkeys(range(min(free, x.ndim)), Dim.AUTO) for x in examples)
        try:
            # Without that setting, PyTorch assumes that what is not 1 in the example never is.
            with shapes_config.patch(backed_size_oblivious=True), torch.enable_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return torch.export.export(model, (tuple(examples),), dynamic_shapes=(sizes,), strict=False)
        except MinidlError:
            raise
        except Exception as error:
            failure = error
    why = f"{type(failure).__name__}: {shortened(str(failure).strip().partition(chr(10))[0], 400)}"
    if "DataDependent" in type(failure).__name__:
        why = "its code branches on the values of a tensor, or takes a size from them. Use torch.where."
    elif "fake tensor in the exported program constant" in str(failure):
        why = "it changes a parameter through `.data`. Use torch.nn.utils.parametrize for such a constraint."
    mode = "train" if model.training else "eval"
    raise ConfigError(f"from_torch cannot trace the model in {mode} mode on this example: {why}") from failure


def _trace(
    model: _Cut, examples: Mapping[str, torch.Tensor], stored: Mapping[str, torch.Tensor], wanted: Sequence[str] = ()
) -> _Trace:
    generators = _generators()
    program = _export(model, list(examples.values()))
    if generators != _generators():
        raise ConfigError(
            "from_torch: the model draws from Python's or NumPy's random numbers, and a trace would repeat one draw "
            "for ever. Use torch.rand and torch.where."
        )
    translation = Translation("train" if model.training else "eval")
    by_id = {id(x): name for name, x in stored.items()}
    held = dict(chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)))
    placeholders, users, given, fakes = program.graph.find_nodes(op="placeholder"), iter(examples), [], {}
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.target is None:
            fakes[name := next(users)] = node.meta["val"]
        elif node.users and spec.target not in held and model.is_replaced(spec.target):
            name = translation.add(f"state kept in {spec.target.removeprefix('model.')}, which is no buffer")
        else:
            x = held[spec.target] if spec.target in held else program.constants[spec.target]
            name = by_id.get(id(x)) or translation.constant(x)
        given.append(name)
    sure = translation.require(fakes)
    any_rows = not translation.fixes_rows or _marked_rows(model, program, list(examples.values()))
    results = translation.run(program.graph_module, given)
    translation.separate_projections()
    for node, name in zip(placeholders, given, strict=True):
        if translation.names[node] != name and name not in examples and not name.endswith("num_batches_tracked"):
            translation.where = name if name in stored else "a buffer that is not saved"
            is_state = name in stored and _kind(stored[name]) == "state"
            translation.add("update" if is_state else "a write in place", name, translation.names[node], outputs=0)

    keys = [f">{key}" for key in program.call_spec.out_spec.context]
    if not keys:
        raise ConfigError("from_torch: the model returns no tensor.")
    # In training, some models add auxiliary results after their own.
    found = dict(zip(keys if set(wanted) <= set(keys) else wanted, results, strict=False))
    outputs = list(wanted or keys)
    for number, key in enumerate(outputs):  # the states of a recurrent layer have their rows second
        name = "aten.rows_first" if number else "aten.alias"
        translation.operations.append(Operation(name, (found[key],), (key,), {}, "the model's results"))
    shapes = [[None if sure and _is_free(n) else _size(n) for n in x.shape[1:]] for x in fakes.values()]
    batch = None if any_rows else len(next(iter(examples.values())))
    return _Trace(translation, list(map(_with_count, translation.needed(outputs))), outputs, shapes, batch)


def _generators() -> bytes:
    return pickle.dumps([random.getstate(), np.random.get_state()])


def _is_free(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_Integer


def _size(size: Any) -> int:
    """In the example. `int(size)` would fix it."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def _marked_rows(model: _Cut, program: ExportedProgram, examples: Sequence[torch.Tensor]) -> bool:
    """For a trace that holds for its number of rows alone. False if the model takes no other."""
    try:
        longer = _export(model, _examples([torch.cat([x, x[:1]]) for x in examples]))
    except ConfigError:
        return False
    constants = [list(each.constants.values()) for each in (program, longer)]
    if not (
        all(map(torch.equal, *constants)) and mark_rows(program.graph_module, longer.graph_module, len(examples[0]))
    ):
        raise ConfigError(
            "from_torch: what the model computes depends on the number of rows, as in a loop over them. "
            "Write it for the whole batch at once."
        )
    return True


def _with_count(operation: Operation) -> Operation:
    if operation.name != "aten.batch_norm" or (inputs := operation.inputs)[6] != _AVERAGE:
        return operation
    count = inputs[3].replace("running_mean", "num_batches_tracked") if inputs[3] and inputs[5] else 0.0
    return operation._replace(inputs=(*inputs[:6], count, *inputs[7:]))


def _refuse_unsupported(
    model: ImportedModel, source: str, examples: Sequence[torch.Tensor], traces: Sequence[_Trace]
) -> None:
    """Wires the model in both modes. Where an operation fails, PyTorch's shapes let it go on to the others."""
    problems: list[tuple[Operation, MinidlError]] = []
    rows = len(examples[0])

    def stand_in(x: Any) -> Any:
        varies = [_is_free(n) and n.node.expr.free_symbols & trace.translation.rows for n in x.shape]
        shape = [_size(n) // rows * BATCH if free else _size(n) for n, free in zip(x.shape, varies, strict=True)]
        return filled(shape, 0, kind_of(x.dtype))

    def note(operation: Operation, error: MinidlError) -> list[Any] | None:
        problems.append((operation, error))
        if trace.translation.fixes_rows:
            return None
        try:
            return [stand_in(trace.translation.examples[name]) if name else None for name in operation.outputs]
        except (AttributeError, KeyError, TypeError, MinidlError):
            return None

    feeds = [Blob(Feed((ROWS, *x.shape[1:]), each.name)) for x, each in zip(examples, model.inputs, strict=True)]
    for trace in traces:
        try:
            forward(model, Scope(model, Registry(), training=trace is traces[1]), feeds, note)
        except MinidlError as error:
            if not problems:
                raise ConfigError(f"{source} cannot be imported: {error}") from None
    if problems:
        raise refusal(source, problems)
