"""The forward pass, its rotations and its rounding, against NumPy's."""

import jax.numpy as jnp
import numpy as np
import pytest
from stiefax.rotate._quantizer import Bits, quantize
from stiefax.rotate._weights import Rotations

import stiefax
from benchmarks.rotations import HAAR, rotations_from
from stiefax.rotate import _config, _model, _tensors, _weights
from tests.helpers import assert_close
from tests.rotate import llama_oracle
from tests.rotate.llama_oracle import WINDOWS


@pytest.fixture
def model(source):
    return _tensors.read(source, _config.read(source))[0]


def loss(model, rotations=None, **bits):
    return float(_model.loss(model, rotations or Rotations(), WINDOWS, Bits(**bits)))


def expected(weights=None, **bits):
    found = llama_oracle.loss(weights or llama_oracle.tensors(), **bits)
    return pytest.approx(found, rel=1e-5)


@pytest.mark.parametrize("init", [HAAR, stiefax.initializers.hadamard("stack")])
def test_rotations_leave_the_full_precision_model_unchanged(model, init):
    folded = _weights.folded(model)
    assert loss(model) == expected()
    assert loss(folded, rotations_from(init, model)) == expected()
    assert (
        loss(_weights.rotated(folded, _weights.drawn(init, model), "float32"))
        == expected()
    )


def test_activations_and_values_are_rounded_token_by_token(model):
    assert loss(model, activations=4) == expected(activation_bits=4)
    assert loss(model, values=3) == expected(value_bits=3)


@pytest.mark.parametrize("size", [4, 7, 100])
def test_weights_are_rounded_in_groups_of_any_size(model, size):
    weights = llama_oracle.quantized(llama_oracle.tensors(), 3, size)
    assert loss(model, weights=3, group_size=size) == expected(weights)


def test_rotating_on_the_way_rounds_what_a_checkpoint_holds(source, model):
    folded, rotations = _weights.folded(model), _weights.drawn(HAAR, model)
    written = _tensors.named(
        _weights.rotated(folded, rotations, "float32"), _config.read(source)
    )
    assert loss(folded, rotations, activations=4) == expected(
        written, activation_bits=4
    )
    assert loss(folded, rotations, weights=4, group_size=5) == expected(
        llama_oracle.quantized(written, 4, 5)
    )


def test_rounding_keeps_a_constant():
    values = jnp.array([[0.0, 0.4, 1.8, 3.0], [5.0, 5.0, 5.0, 5.0]])
    assert_close(quantize(values, 2), np.array([[0, 0, 2, 3], [5, 5, 5, 5]]))
