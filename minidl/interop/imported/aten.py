"""The table of PyTorch's operations, by their names in `torch.export`. Nothing here imports PyTorch.

Each function takes all the positional arguments of its schema. A name without an overload stands for all the others.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from minidl.graph import sizes
from minidl.interop.imported import aten_arithmetic, aten_networks, aten_structure
from minidl.interop.imported.structure import move_axis
from minidl.interop.imported.tensor import BATCH, tensor

SIZES: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "neg", "pow")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_")},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc")},
    "sym_float": lambda size: float(size),
    "sym_int": lambda size: int(size),
    "_sym_sqrt": math.sqrt,
    "sym_max": lambda a, b: max(a, b) if isinstance(a + b, float) else sizes.greater(a, b),
    "sym_min": lambda a, b: min(a, b) if isinstance(a + b, float) else sizes.lesser(a, b),
    "sym_sum": lambda terms: sum(terms),
}

OPERATIONS: dict[str, Callable[..., Any]] = {
    **aten_arithmetic.OPERATIONS,
    **aten_structure.OPERATIONS,
    **aten_networks.OPERATIONS,
    # What the reader adds
    **{f"size.{name}": function for name, function in SIZES.items()},
    "constant": tensor,
    "cast": aten_arithmetic.cast,
    "rows": lambda: BATCH,
    "require": aten_structure.require,
    "update": aten_networks.update,
    "rows_first": lambda x: move_axis(x, x.rows_axis or 0, 0),
}
