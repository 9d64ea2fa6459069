"""The table of ONNX's operators. Each function takes a node's inputs, and its attributes as keywords.

An attribute that a function lacks is refused, and so is a value outside its `Literal`.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import Any, Literal, get_args, get_origin

from minidl.errors import MinidlError, ShapeError
from minidl.graph.shapes import row_size
from minidl.graph.sizes import sizes_in
from minidl.interop.imported import onnx_arithmetic, onnx_loops, onnx_networks, onnx_structure
from minidl.interop.imported.tensor import Tensor, Unsupported, spelled
from minidl.text import brief, escaped, shortened


@cache
def _choices(function: Callable[..., Any]) -> dict[str, tuple[Any, ...]]:
    kinds = {name: each.annotation for name, each in inspect.signature(function).parameters.items()}
    return {name: get_args(kind) for name, kind in kinds.items() if get_origin(kind) is Literal}


def check_choices(function: Callable[..., Any], attributes: Mapping[str, Any]) -> None:
    choices = _choices(function)
    if refused := [f"{k}={brief(value)}" for k, value in attributes.items() if value not in choices.get(k, [value])]:
        raise Unsupported(f"{' and '.join(refused)} is not supported.")


def _guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    """A file may give any operator any values. Those that ONNX does not allow make NumPy or Python raise."""

    @wraps(function)
    def guarded(*inputs: Any, **attributes: Any) -> Any:
        check_choices(function, attributes)
        try:
            results = function(*inputs, **attributes)
        except MinidlError:
            raise
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            shapes = ", ".join(spelled(x.shape) for x in inputs if hasattr(x, "shape"))
            why = shortened(escaped(str(error)), 200).rstrip(".")
            raise ShapeError(f"its inputs {shapes} do not fit each other or its attributes: {why}.") from error
        for y in results if isinstance(results, list) else [results]:
            if (
                isinstance(y, Tensor)
                and not any(sizes_in(y.blob.shape))
                and (y.ndim > 32 or row_size(y.blob.shape) >= 2**31)
            ):
                raise ShapeError(f"its result {spelled(y.shape)} is too large.")
        return results

    return guarded


OPERATIONS = {
    name: _guarded(function)
    for module in (onnx_arithmetic, onnx_loops, onnx_networks, onnx_structure)
    for name, function in module.OPERATIONS.items()
}
