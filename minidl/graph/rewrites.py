from minidl.graph.passes import simplified  # noqa: F401
