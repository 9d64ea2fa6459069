"""PyTorch's operations, by their names in `torch.export`. Nothing here imports PyTorch."""

from minidl.interop.imported import arithmetic, networks, structure, windows

OPERATIONS = {
    "linear": arithmetic.linear,
    "reshape": structure.reshape,
    "convolve": windows.convolve,
    "attend": networks.attend,
}
