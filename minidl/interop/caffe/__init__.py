"""Caffe's nets, weights and solver files, read with Caffe's meaning."""

from minidl.interop.caffe.net import from_caffe, own_data as own_data
from minidl.interop.caffe.solver import CaffeSolver, read_caffe_solver

__all__ = ["CaffeSolver", "from_caffe", "read_caffe_solver"]
