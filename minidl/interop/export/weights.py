"""The parameters alone, each in the shape that `net.parameters` gives it."""

import io
import re
from collections.abc import Mapping

import numpy as np

from minidl.errors import ConfigError, import_extra

_LONGEST_NAME = 63  # of a variable in MATLAB


def npz_bytes(parameters: Mapping[str, np.ndarray]) -> bytes:
    file = io.BytesIO()
    np.savez(file, **parameters)  # type: ignore[arg-type]
    return file.getvalue()


def mat_bytes(parameters: Mapping[str, np.ndarray]) -> bytes:
    names: dict[str, str] = {}
    for name in parameters:
        if (other := names.setdefault(matlab_name(name), name)) != name:
            raise ConfigError(
                f"{other!r} and {name!r} would both be the MATLAB variable {matlab_name(name)}. "
                "Rename one of the layers, or export to .npz."
            )
    file = io.BytesIO()
    import_extra("scipy.io", "mat").savemat(file, {new: parameters[name] for new, name in names.items()})
    return file.getvalue()


def matlab_name(name: str) -> str:
    """`conv1/weight` as `conv1_weight`: letters, digits and underscores, with a letter first."""
    name = re.sub("[^A-Za-z0-9]", "_", name)[-_LONGEST_NAME:]
    return name if name[0].isalpha() else "x" + name[1 - _LONGEST_NAME :]
