"""The graph of primitives that layers and methods are written in, and the passes over it."""

from minidl.graph.blob import Blob, Origin, made_by, ordered
from minidl.graph.gradients import gradients
from minidl.graph.shapes import ROWS, Shape
from minidl.graph.step import Step
from minidl.graph.window import Window

__all__ = ["ROWS", "Blob", "Origin", "Shape", "Step", "Window", "gradients", "made_by", "ordered"]
