"""Models from PyTorch and ONNX, as data: a list of operations and arrays, which one layer replays through `ops`.

`tensor` tracks where the rows are. `structure`, `functions`, `arithmetic`, `windows` and `networks` are the operations,
and each reader has a table onto them. All of these load when a model is first wired.
"""
