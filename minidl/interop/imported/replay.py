"""Runs a model's operations on blobs."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any

from minidl.errors import ConfigError, MinidlError, ShapeError, WiringError
from minidl.graph import ROWS, Blob, Origin, Shape, made_by, ops
from minidl.graph.shapes import describe
from minidl.interop.imported import faults, integers
from minidl.interop.imported.arithmetic import cast
from minidl.interop.imported.context import CONTEXT, Context
from minidl.interop.imported.parts import RECORDED, Part
from minidl.interop.imported.records import Array, Input, Operation
from minidl.interop.imported.tensor import BATCH, Stored, Tensor, Unsupported, spelled, tensor
from minidl.layers.scope import Scope
from minidl.text import brief

TABLES = {"aten": "minidl.interop.imported.aten", "onnx": "minidl.interop.imported.onnx_operators"}
"""The modules whose `OPERATIONS` a file can name. It can reach nothing else."""

OnError = Callable[[Operation, MinidlError], Sequence[Any] | None]
"""Notes a failure, and may give stand-ins for the outputs. Without them, what depends on those is passed over."""

_signature = cache(inspect.signature)
_FAILED = object()


def function_of(operation: Operation) -> Callable[..., Any]:
    """Refuses an operation that no table has, or with an argument that its function does not take."""
    table, _, name = operation.name.partition(".")
    function = import_module(TABLES[table]).OPERATIONS.get(name) if table in TABLES else None
    if function is None:
        raise Unsupported("minidl lacks this operation.")
    try:
        _signature(function).bind(*operation.inputs, **operation.attributes)
    except TypeError as error:
        raise Unsupported(f"its arguments are not supported: {error}.") from None
    return function


def _called(function: Callable[..., Any], inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
    """Arguments come from a file or a trace, and may be of a kind that the function never expected."""
    try:
        return function(*inputs, **attributes)
    except MinidlError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise Unsupported(f"its arguments are not supported: {brief(list(inputs))}.") from error


def replay(operations: Iterable[Sequence[Any]], values: dict[str, Any], on_error: OnError | None = None) -> None:
    """Adds the outputs of each operation to `values`: tensors, arrays, numbers and `Size`s."""

    def resolved(given: Any) -> Any:
        if isinstance(given, str):
            if given and given not in values:
                raise ConfigError(f"it reads {brief(given)}, which nothing before it makes.")
            read.append(values.get(given))
            return read[-1]
        if isinstance(given, list | tuple):
            return list(map(resolved, given))
        return given["text"] if isinstance(given, Mapping) else given

    for operation in map(Operation._make, operations):
        read: list[Any] = []
        results: Any = None
        try:
            function, inputs = function_of(operation), resolved(operation.inputs)
            if not any(each is _FAILED for each in read):
                results = _called(function, inputs, operation.attributes)
                results = results if isinstance(results, list | tuple) else [results]
                if any(operation.outputs[len(results) :]):
                    raise Unsupported(f"only its first {len(results)} outputs are supported.")
        except MinidlError as error:
            if on_error is None:
                error.args = (f"{operation.name.partition('.')[2]} in {operation.where}: {error}",)
                raise
            results = on_error(operation, error)
        results = [_FAILED] * len(operation.outputs) if results is None else results
        values.update((name, value) for name, value in zip(operation.outputs, results, strict=False) if name)


def forward(model: Any, scope: Scope, bottoms: Sequence[Blob], on_error: OnError | None = None) -> list[Blob]:
    """The tops of an `ImportedModel`."""
    if len(bottoms) != len(model.inputs):
        names = ", ".join(each.name for each in model.inputs)
        raise WiringError(f"it takes bottoms=[{names}], and was given {len(bottoms)}.")
    values: dict[str, Any] = dict(model.constants)
    for array in model.arrays:
        make = partial(_stored, model, scope, array)
        values[array.name] = Stored(array.name, array.shape, array.kind != "state", make)
    pairs = list(zip(model.inputs, bottoms, strict=True))
    pairs = [(each, integers.exact(x, scope) if each.kind == "int" else x) for each, x in pairs]
    token = CONTEXT.set(context := Context(scope, model.batch, [], []))
    try:
        values |= {each.name: _entering(each, x, model.batch) for each, x in pairs}
        operations = _chosen(model, scope)
        if (recorded := RECORDED.get()) is None:
            replay(operations, values, on_error)
        else:
            recorded[model.name] = [_recorded(model.name, Operation._make(each), values) for each in operations]
    finally:
        CONTEXT.reset(token)
    tops = [_leaving(name, values.get(name)) for name in model.outputs if values.get(name) is not _FAILED]
    integers.check_constants(tops)
    bound = integers.limit(scope, [x for each, x in pairs if each.kind == "int"], context.casts, tops)
    return faults.marked(tops, context.magnitudes, bound)


def _chosen(model: Any, scope: Scope) -> Sequence[Any]:
    """Samples have the noise of training, unless the model does more outside it, such as a last softmax."""
    if model.training is None or not scope.noisy:
        return model.operations
    testing, training = (
        Counter((name, where) for name, *_, where in each) for each in (model.operations, model.training)
    )
    return model.training if scope.training or testing <= training else model.operations


def _recorded(layer: str, operation: Operation, values: dict[str, Any]) -> Part:
    part = Part.of(layer, operation)
    with made_by(Origin(part.name)):
        replay([operation], values)
    y = next((values[name] for name in operation.outputs if name), None)
    if type(y) is Tensor and y.has_rows:
        part.blob, part.shape = y.blob, spelled(y.shape)
    return part


def _stored(model: Any, scope: Scope, array: Array, shape: Shape) -> Blob:
    start = model.start.get(array.name, 0.0)
    if array.kind == "state":
        return ops.reshape(scope.state(array.name, shape, start), shape)
    options: Any = {"lr_mult": int(array.kind == "learnt"), "decay_mult": int(len(array.shape) > 1)}
    known = scope.registry.outside.get(f"{model.name}/{array.name}")  # for rows of another size, it may be split anew
    kept = shape if known is None else known.blob.shape
    return ops.reshape(scope.parameter(array.name, kept, start, public_shape=array.shape, **options), shape)


def _entering(expected: Input, x: Blob, batch: int | None) -> Tensor:
    shape = expected.shape
    if len(shape) != x.ndim - 1 or any(n not in (None, size) for n, size in zip(shape, x.shape[1:], strict=False)):
        wanted = describe((ROWS, *("any" if size is None else size for size in shape)))  # type: ignore[arg-type]
        raise ShapeError(f"the model's input {expected.name!r} is {wanted}, not {describe(x.shape)}.")
    return cast(Tensor(x, [() if batch == 1 else (0,), *((axis,) for axis in range(1, x.ndim))]), expected.kind)


def _leaving(name: str, value: Any) -> Blob:
    if value is None:
        raise ConfigError(f"no operation makes its output {brief(name)}.")
    y = tensor(value)
    if y.shape[:1] == (1,) and y.has_rows and y.rows_axis is None:
        y = y.reshaped(y.shape[1:])
    elif y.shape[:1] != (BATCH,):
        raise Unsupported(f"its output {brief(name)} is {spelled(y.shape)}, and must have the rows first.")
    return y.plain()


def refusal(source: str, problems: Iterable[tuple[Operation, MinidlError]]) -> ConfigError:
    """One error that lists each unsupported operation, with its places."""
    places: dict[tuple[str, str], dict[str, None]] = {}
    for operation, error in problems:
        places.setdefault((operation.name.partition(".")[2], str(error)), {})[operation.where] = None
    lines = [
        f"  {name}, in {', '.join(list(where)[:5])}{f' and {len(where) - 5} more' * (len(where) > 5)}: {why}"
        for (name, why), where in places.items()
    ]
    return ConfigError("\n".join([f"{source} cannot be imported. These operations are not supported:", *lines]))
