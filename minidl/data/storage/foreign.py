"""What other programs keep in HDF5 files beside plain arrays of rows, and what to do about it."""

from typing import Any

import h5py

_MATLAB_ARRAYS = {"double", "single", "logical", "char"} | {f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)}
_AS_MATRIX = {
    "table": "table2array(x)",
    "timetable": "x.Variables",
    "categorical": "double(x)",
    "string": "double(categorical(x))",
    "datetime": "posixtime(x)",
    "duration": "seconds(x)",
    "cell": "cell2mat(x)",
}


def objection(item: h5py.HLObject) -> str | None:
    """The rest of a sentence that starts with the item's name, if its values are not what it stands for."""
    if kind := _attribute(item, "MATLAB_class"):
        if item.attrs.get("MATLAB_empty"):
            return f"is an empty MATLAB array ({kind}). In MATLAB, save a matrix that holds the rows"
        if kind == "struct":
            return 'is a MATLAB struct. Name a field that is a matrix, as in datasets={"data": "s/field"}'
        if (sparse := "MATLAB_sparse" in item.attrs) or kind not in _MATLAB_ARRAYS:
            call = "full(x)" if sparse else _AS_MATRIX.get(kind, "double(x)")
            return (
                f"is a MATLAB {'sparse matrix' if sparse else kind}, which only MATLAB can read. There, save it as a "
                f"matrix: m = {call}; save('data.mat', 'm', '-v7.3')"
            )
    if _attribute(item, "PSEUDOATOM") == "object":
        return "holds pickled Python objects, which minidl never unpickles. Save them as numbers or text"
    if isinstance(item, h5py.Group) and _attribute(item, "encoding-type") in ("csr_matrix", "csc_matrix"):
        return "is a sparse matrix of AnnData. Make it dense before saving: adata.X = adata.X.toarray()"
    if isinstance(item, h5py.Group) and _attribute(item, "encoding-type") == "categorical":
        return (
            'is a categorical column of AnnData. Its class numbers are in its dataset "codes": name that in datasets='
        )
    return None


def column_names(dataset: h5py.Dataset) -> Any:
    """Where `minidl pack` writes them, or else beside a block of `DataFrame.to_hdf`."""
    if "transposed" in dataset.attrs and dataset.name.endswith("_values"):
        items = dataset.file.get(dataset.name.removesuffix("values") + "items")
        return items[()] if isinstance(items, h5py.Dataset) and items.dtype.kind in "Si" else None
    return dataset.attrs.get("columns")


def advice(file: h5py.File) -> str:
    """For a file that lacks the dataset asked for."""
    if _attribute(file, "encoding-type") == "anndata":
        return "It was written by AnnData, and `minidl pack` reads such files. "
    if any(_attribute(each, "pandas_type") for each in [file, *(file.get(name) for name in list(file)[:20])] if each):
        return "It was written by DataFrame.to_hdf: convert it with `minidl pack FILE data.h5`. "
    return ""


def _attribute(item: h5py.HLObject, name: str) -> str:
    value = item.attrs.get(name)
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    return text[:40] if isinstance(text, str) and text.isprintable() else ""
