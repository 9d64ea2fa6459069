"""Files of models and snapshots, a run's folder, and the comparison of two experiments."""

from minidl.snapshots.model import Model, load

__all__ = ["Model", "load"]
