"""The rotation command's benchmarks measure what they say, on tiny models."""

import importlib

import numpy as np
import pytest
import scipy.special

from stiefax.rotate._formats import FORMATS
from tests.rotate import llama_oracle

pytestmark = pytest.mark.slow


def test_the_score_in_transformers_is_the_divergence_of_the_rounded_model(tmp_path):
    pytest.importorskip("bitsandbytes")
    scoring = importlib.import_module("benchmarks.quantisation.scoring")
    llama_oracle.write(tmp_path)
    scorer, weights = scoring.Scorer(tmp_path, 2), llama_oracle.tensors()
    rounded = {
        name: FORMATS["nf4"].round(weight) if "_proj" in name else weight
        for name, weight in weights.items()
    }
    expected, found = (
        scipy.special.log_softmax(
            [llama_oracle.logits(each, window) for window in scorer._windows.numpy()],
            -1,
        )
        for each in (weights, rounded)
    )
    divergence = np.sum(np.exp(expected) * (expected - found), -1).mean()
    assert scorer.divergence(tmp_path, "NF4") == pytest.approx(divergence, rel=1e-3)
