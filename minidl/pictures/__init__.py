"""The diagram of a net, and plots of a history, a confusion matrix and filters."""

from minidl.pictures.diagram import Diagram
from minidl.pictures.plots import plot_confusion, plot_filters, plot_history

__all__ = ["Diagram", "plot_confusion", "plot_filters", "plot_history"]
