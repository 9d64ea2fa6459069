import pytest

from minidl.data import sampler
from minidl.data.storage import column


@pytest.fixture
def small_memory(monkeypatch):
    """Windows of 4,096 values and no file held whole, so that small files go the way of very large ones."""
    monkeypatch.setattr(sampler, "WINDOW_VALUES", 4096)
    monkeypatch.setattr(column.Column, "keep", lambda self, limit=0: None)
