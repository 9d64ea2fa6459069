import pytest

from minidl.solver import trainer


@pytest.fixture(params=["reference", "cpu"])
def backend(request):
    return request.param


@pytest.fixture
def one_step_per_call(monkeypatch):
    return lambda: monkeypatch.setattr(trainer, "CALL_SECONDS", 0)
