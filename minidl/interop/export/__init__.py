"""Files for other programs: the predicting graph as ONNX, and the parameters as `.npz` or `.mat`."""

FORMATS = (".onnx", ".npz", ".mat")
