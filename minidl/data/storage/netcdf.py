"""netCDF's conventions for packed and missing values, which are attributes of an HDF5 dataset."""

from dataclasses import dataclass, replace
from typing import Any

import h5py
import numpy as np

# What netCDF puts where nothing was written, if there is no _FillValue. For bytes and uint16 it is a value.
DEFAULT_FILLS = {"f4": 1.875 * 2.0**122, "f8": 1.875 * 2.0**122, "i2": 1 - 2**15, "i4": 1 - 2**31, "i8": 2 - 2**63}
DEFAULT_FILLS |= {"u4": 2**32 - 1, "u8": 2**64 - 2}
_ATTRIBUTES = frozenset(["_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned"])


@dataclass(frozen=True)
class Coding:
    """Values stored as `stored` mean `value * scale + offset` as `dtype`, or are missing if among the `fills`."""

    stored: np.dtype
    dtype: np.dtype
    fills: tuple[Any, ...]
    scale: float | None = 1  # None if the attribute is not one number
    offset: float | None = 0

    def decode(self, values: np.ndarray) -> np.ndarray:
        values = values.astype(self.stored, copy=False)
        result = values.astype(self.dtype)
        if (self.scale, self.offset) != (1, 0):
            result = result * self.scale + self.offset
        for fill in self.fills:
            result[values == fill] = np.nan
        return result

    def keeping(self, label: Any) -> "Coding":
        """A loss's `ignore_label` stays a label."""
        return replace(self, fills=tuple(fill for fill in self.fills if fill != label))


def coding_of(dataset: h5py.Dataset, dtype: np.dtype) -> Coding | None:
    """None if the stored values mean themselves."""
    attributes = {key: np.ravel(dataset.attrs[key]) for key in _ATTRIBUTES.intersection(dataset.attrs)}
    fills = [fill for key in ("_FillValue", "missing_value") for fill in attributes.get(key, ())]
    if dtype.kind not in "iuf":
        words = tuple(_text(fill) for fill in fills if isinstance(fill, str | bytes))
        return Coding(np.dtype(object), np.dtype(object), words) if words and dtype.kind != "b" else None
    if "_FillValue" not in attributes and (default := DEFAULT_FILLS.get(dtype.str[1:])) and _is_netcdf(dataset):
        fills.append(default)
    unsigned = dtype.kind == "i" and [_text(each).lower() for each in attributes.get("_Unsigned", ())] == ["true"]
    stored = np.dtype(dtype.str.replace("i", "u")) if unsigned else dtype
    with np.errstate(all="ignore"):  # a fill is cast as the values were: a float64 -999.9 marks float32's nearest
        numbers = [
            np.array(float(fill) if isinstance(fill, str | bytes) else fill) for fill in filter(is_numeral, fills)
        ]
        held = (each for each in numbers if dtype.kind == "f" or each in (each.astype(dtype), each.astype(stored)))
        fills = [each.astype(stored)[()] for each in held if np.isfinite(each)]
    packing = [attributes.get(key, [default]) for key, default in (("scale_factor", 1), ("add_offset", 0))]
    scale, offset = (float(each[0]) if len(each) == 1 and is_numeral(each[0]) else None for each in packing)
    if not (fills or unsigned or (scale, offset) != (1, 0)):
        return None
    in_double = any(getattr(each, "dtype", None) == np.float64 for each in packing)
    return Coding(stored, np.result_type(stored, np.float64 if in_double else np.float32), tuple(fills), scale, offset)


def _is_netcdf(dataset: h5py.Dataset) -> bool:
    """Files from before netCDF 4.4.1 lack the first mark, and have the second on their dimensions."""
    if "_NCProperties" in dataset.file.attrs:
        return True
    return "DIMENSION_LIST" in dataset.attrs and any(
        b"netCDF dimension" in np.bytes_(scale.attrs.get("NAME", b"")) or "_Netcdf4Dimid" in scale.attrs
        for scale in dataset.dims[0].values()
    )


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def is_numeral(value: Any) -> bool:
    """A number, or text that spells one."""
    try:
        float(value)
    except (TypeError, ValueError):
        return False
    return True
