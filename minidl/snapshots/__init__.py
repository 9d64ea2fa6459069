"""Files of models and snapshots, a run's folder, and the comparison of two experiments."""

from minidl.snapshots.model import Model, load, save

__all__ = ["Model", "load", "save"]
