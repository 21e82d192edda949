"""The quantisation loss that the rotations and scales learn from."""

import jax
import numpy as np
import pytest

from stiefax.rotate import _config, _folding, _loss, _statistics, _training
from stiefax.rotate._checkpoint import Checkpoint
from stiefax.rotate._formats import FORMATS
from tests import oracle
from tests.helpers import assert_close
from tests.rotate import llama_oracle

TOKENS = np.random.default_rng(1).integers(0, 16, (16, 16))
ROUNDING = FORMATS["int-symmetric"]._replace(bits=8, group_size=12)


def measured(folder, weights):
    source = llama_oracle.write(folder, weights)
    model = Checkpoint(source, _config.read(source))
    return model, _statistics.measure(model, TOKENS, True)


def estimate(model, moments, transformation, rounding=ROUNDING):
    shared, rotations, scales = transformation
    return sum(
        _loss.of_layer(
            model.layer(i), moments[i], shared | rotations[i], scales[i], rounding
        )
        for i in range(2)
    )


def unchanged(model):
    return _training.unrotated(model)._replace(shared={"residual": np.eye(12)})


@pytest.mark.slow
def test_it_estimates_the_divergence_of_the_rounded_model(tmp_path):
    weights = llama_oracle.tensors()
    model, moments = measured(tmp_path, weights)
    exact, rounded = (
        llama_oracle.log_chances(each, TOKENS)
        for each in (weights, llama_oracle.quantized(weights, ROUNDING))
    )
    divergence = (np.exp(exact) * (exact - rounded)).sum(-1).mean()
    assert 0.5 < estimate(model, moments, unchanged(model)) / divergence < 2


@pytest.mark.slow
def test_transforming_the_estimate_is_measuring_the_folded_model(tmp_path, monkeypatch):
    # The damping is not of the model, and a scale changes what it adds.
    monkeypatch.setattr(_loss, "_DAMPING", 0.0)
    rounding = ROUNDING._replace(group_size=6)
    model, moments = measured(tmp_path / "source", llama_oracle.tensors())
    none = unchanged(model)
    # Scales between two projections also change how the tokens are weighted.
    uneven = {"ATTENTION": oracle.normal(12), "MLP": oracle.normal(12, seed=1)}
    changed = _folding.Transformation(
        {"residual": oracle.point((12, 12))},
        [{"values": oracle.point((4, 4))}] * 2,
        [each | uneven for each in none.log_scales],
    )
    weights = dict(_folding.fold(model, changed, False, {}))
    folded, new_moments = measured(
        tmp_path / "folded", jax.tree.map(np.ascontiguousarray, weights)
    )
    expected = estimate(folded, new_moments, unchanged(folded), rounding)
    assert_close(estimate(model, moments, changed, rounding), expected, 0, 1e-3)
    assert estimate(model, moments, none, rounding) < 0.8 * expected


@pytest.mark.slow
@pytest.mark.parametrize("zeroed", ["down_proj", "proj"])
def test_matrices_of_zeros_leave_training_finite(tmp_path, zeroed):
    weights = {
        name: each * (zeroed not in name)
        for name, each in llama_oracle.tensors().items()
    }
    model, moments = measured(tmp_path, weights)
    recipe = _training.Recipe(ROUNDING._replace(activation_bits=8), 3, True)
    learned = _training.learn(model, moments, recipe)
    assert max(map(oracle.error, jax.tree.leaves(learned[:2]))) <= 5e-6
    assert all(np.isfinite(each).all() for each in jax.tree.leaves(learned.log_scales))
