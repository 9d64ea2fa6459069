from tests.backends.cpu.guarded import guarded  # noqa: F401
