"""One way to check arguments, for classes and for functions."""

import copy
import inspect
import pickle
from dataclasses import dataclass

import numpy as np
import pytest

import minidl as md
from minidl.arguments import Checked, as_path, checked, number, whole
from minidl.errors import ConfigError
from minidl.text import brief


@dataclass(frozen=True)
class Decay(Checked):
    rate: float
    steps: int = 1

    def __post_init__(self):
        self.require_number("rate", least=0, below=1)
        self.require_whole("steps")


@checked
def fit(data, *, epochs=1):
    return len(data) * epochs


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Decay(0.5, step=3), "Decay has no argument 'step'. Did you mean 'steps'?"),
        (lambda: Decay(rat=0.5), "Did you mean 'rate'?"),
        (lambda: Decay(), "Decay needs the argument `rate`."),
        (lambda: Decay(0.5, 1, 2), "Its arguments are rate, steps."),
        (lambda: Decay(1), "Decay: rate=1 must be a finite number of at least 0 and below 1."),
        (lambda: Decay(False), "rate=False must be"),
        (lambda: Decay(0.5, 2.5), "steps=2.5 must be a whole number of at least 1."),
        (lambda: fit([1], epoch=2), "fit has no argument 'epoch'. Did you mean 'epochs'?"),
        (lambda: md.neurons.LeakyReLU(slop=0.1), "Did you mean 'slope'?"),
        (lambda: md.initializers.Gaussian(sdt=0.1), "Did you mean 'std'?"),
        (lambda: whole("predict", "rows", True), "predict: rows=True must be a whole number"),
        (lambda: number(None, "lr", 10**400), "must be a finite number"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(ConfigError) as error:
        call()
    assert message in str(error.value)


def test_a_type_error_from_the_body_is_left_alone():
    with pytest.raises(TypeError, match="has no len") as error:
        fit(3)
    assert not isinstance(error.value, ConfigError)


def test_1e4_is_whole_everywhere():
    layer = md.Convolution(name="conv", n_filter=1e1, kernel=(3.0,))
    assert repr((Decay(0, 1e4).steps, layer.n_filter, layer.kernel)) == "(10000, 10, (3,))"


def test_a_checked_class_keeps_its_signature_and_can_be_copied():
    assert list(inspect.signature(Decay).parameters) == ["rate", "steps"]
    assert pickle.loads(pickle.dumps(Decay(0.5))) == copy.deepcopy(Decay(0.5)) == Decay(0.5)


@pytest.mark.parametrize(
    "value", [{f"w{k}": np.ones((30, 30)) for k in range(99)}, [[0.5] * 999] * 99, "\x1b\n" * 9999], ids=type
)
def test_no_message_quotes_much_of_a_value(value):
    assert len(brief(value)) <= 200
    for call in (lambda: as_path([value]), lambda: md.Dropout(name="drop", ratio=value)):
        with pytest.raises(ConfigError) as error:
            call()
        assert len(str(error.value)) < 300
        assert str(error.value).isprintable()
