"""Layers: immutable descriptions, each with one `forward` over symbolic blobs."""
