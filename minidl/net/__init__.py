"""A net: checked layers with their data, parameters and backend."""

from minidl.net.net import Net, core_of as core_of, load, without_data as without_data
from minidl.net.report import Report

__all__ = ["Net", "Report", "load"]
