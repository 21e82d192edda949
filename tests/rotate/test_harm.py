"""The estimate that the rotations learn from."""

import jax
import numpy as np
import pytest
import scipy.linalg
from stiefax.rotate._quantizer import Bits
from stiefax.rotate._weights import Layer

import stiefax
from stiefax.rotate import _config, _harm, _tensors, _training, _weights
from tests import oracle
from tests.rotate.llama_oracle import WINDOWS


@pytest.fixture
def model(source):
    return _weights.folded(_tensors.read(source, _config.read(source))[0])


def haar(model):
    return _weights.drawn(stiefax.initializers.orthogonal("stack"), model)


@pytest.mark.parametrize("bits", [Bits(4, 5), Bits(8, 5, 4)])
def test_rotating_the_estimate_is_measuring_the_rotated_model(model, bits):
    def harm(model, rotations):
        grams = _harm.sensitivity(model, rotations, WINDOWS, jax.random.key(0))
        return float(_training._layer_harm(rotations, (model.layers, grams), 1, bits))

    turns = haar(model)
    none = _weights.drawn(stiefax.initializers.identity("stack"), model)
    expected = harm(_weights.rotated(model, turns, "float32"), none)
    assert harm(model, turns) == pytest.approx(expected, rel=1e-4)
    assert harm(model, none) != pytest.approx(expected, rel=1e-4)


def test_a_known_answer():
    # Entries of ±3, in groups of 16, 16 and 8, with a Fisher information of 2/40 each.
    weight = 3.0 * np.sign(oracle.normal((7, 40)))
    grams = _harm.Grams(np.ones((40, 1, 1)), np.full((7, 1, 1), 2.0))
    spacings = 2 * 3 * np.array([16] * 32 + [8] * 8) ** (1 / 8) / 15
    found = _harm._of_matrix(weight, grams, (None, None), Bits(4, 16))
    assert found == pytest.approx(7 * np.sum(2 / 40 * spacings**2 / 12) / 2, rel=1e-5)


def test_an_outlier_channel_harms_rounded_activations():
    spread = scipy.linalg.hadamard(16) / 4
    grams = _harm.Grams(np.diag([1.0] + [0] * 15)[None], np.ones((3, 1, 1)))
    weight, bits = oracle.normal((3, 16)), Bits(16, None, 4)
    plain, turned = (
        _harm._of_matrix(weight, grams, (each, None), bits)
        for each in (np.eye(16), spread)
    )
    assert plain / turned == pytest.approx(16 ** (3 / 4), rel=1e-3)


@pytest.mark.parametrize("zeroed", [["down"], Layer._fields])
def test_matrices_of_zeros_leave_training_finite(model, zeroed):
    zeros = {name: 0 * getattr(model.layers, name) for name in zeroed}
    model = model._replace(layers=model.layers._replace(**zeros))
    learned = _training.learn(model, haar(model), WINDOWS, Bits(4, 5, 8), 3)
    assert max(map(oracle.error, learned[:2])) <= 5e-6
