"""A net: checked layers with their data, parameters and backend.

The core, in the order in which to read:

    net, core                what users call, and what the solver builds on
    phases, parameters       each phase's data and graph; the weights that they share
    runner, plans, cache     running a step over any number of rows, of any size
    prediction, evaluation   `predict` and `evaluate`

Each other file is one feature, and can be left until it matters: large rows (`tiling`), the quick way for one array
(`shortcut`), classes, names and checks, loading and exporting, reports, explanations and pictures.
"""

from minidl.net.net import Net, core_of as core_of, load, without_data as without_data
from minidl.net.report import Report

__all__ = ["Net", "Report", "load"]
