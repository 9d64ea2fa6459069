import pytest

from minidl.solver import trainer
from tests.backends_under_test import BACKENDS


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def one_step_per_call(monkeypatch):
    return lambda: monkeypatch.setattr(trainer, "CALL_SECONDS", 0)
