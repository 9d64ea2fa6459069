import numpy as np
import pytest

import minidl as md
from tests.net.small import head, net, noise, rows

X, Y = noise(6, 4), np.arange(6) % 3


@pytest.mark.parametrize("alias", [md.Identity, md.Dropout, md.Flatten])
def test_a_layer_that_changes_nothing_has_a_gradient_of_its_own(alias):
    target = noise(6, 4, seed=1)
    both = md.ElementWise(name="both", bottoms=["data", "same"], operation="add")
    built = net(rows(X, target), alias(name="same"), both, md.SquareLoss(name="loss", bottoms=["both", "label"]))
    found, expected = built.gradients((X, target), of=["data", "same"]), (2 * X.astype(float) - target) / 6
    np.testing.assert_allclose([found["same"], found["data"]], [expected, 2 * expected])


def test_what_a_loss_predicts_has_no_gradient_of_zero():
    with pytest.raises(md.ConfigError, match="Ask for its input, 'ip'"):
        net(rows(X, Y), *head()).gradients((X, Y), of="loss")
