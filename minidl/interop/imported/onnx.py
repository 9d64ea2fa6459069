"""The way in for ONNX files. The reader and its operators load when first used."""

from collections.abc import Sequence

from minidl.arguments import PathLike, as_path, checked
from minidl.interop.imported.layer import ImportedModel


@checked
def from_onnx(
    path: PathLike,
    name: str = "model",
    output: str | Sequence[str] | None = None,
    *,
    bottoms: Sequence[str] = (),
    tops: Sequence[str] = (),
) -> ImportedModel:
    """The model in an ONNX file, as a layer that starts with its weights.

    `output` names a value in the graph, or several, to give in place of the model's own outputs. With several inputs,
    `bottoms` defaults to their names; with several outputs, `tops` defaults to `<name>/<output>`.
    """
    from minidl.interop.imported import onnx_reader

    return onnx_reader.layer(as_path(path), output, name=name, bottoms=bottoms, tops=tops)
