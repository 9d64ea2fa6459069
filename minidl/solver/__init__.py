"""Training: the loop, methods, schedules and callbacks."""

from minidl.solver import schedules
from minidl.solver.callbacks import Callback, Every, KeepBest
from minidl.solver.history import History
from minidl.solver.logs import CSVLog, TensorBoard
from minidl.solver.methods import SGD, Adadelta, Adagrad, Adam, AdamW, Method, MethodScope, Nesterov, RMSProp
from minidl.solver.solver import Solver

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "CSVLog",
    "Callback",
    "Every",
    "History",
    "KeepBest",
    "Method",
    "MethodScope",
    "Nesterov",
    "RMSProp",
    "Solver",
    "TensorBoard",
    "schedules",
]
