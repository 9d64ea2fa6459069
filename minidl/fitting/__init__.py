"""What `minidl fit` does around training: it reads the data, holds out rows, and scores the net on them."""

from minidl.fitting.split import hold_out

__all__ = ["hold_out"]
