"""Layers: immutable descriptions, each with one method, `forward`, written over symbolic blobs."""

from minidl.layers import initializers
from minidl.layers.base import Layer
from minidl.layers.scope import Scope

__all__ = ["Layer", "Scope", "initializers"]
