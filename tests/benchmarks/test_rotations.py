"""The rotation command's benchmarks measure what they say, on tiny models."""

import importlib
import json

import numpy as np
import pytest
import scipy.special

from benchmarks import rotation_memory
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


def test_the_memory_benchmark_counts_the_parameters_of_its_model(tmp_path, monkeypatch):
    monkeypatch.setattr(rotation_memory, "TOKENIZER", llama_oracle.write(tmp_path))
    settings = json.loads((tmp_path / "config.json").read_text())
    settings |= {"hidden_size": 32, "intermediate_size": 64, "head_dim": 8}
    row = rotation_memory.measure(settings | {"tie_word_embeddings": True}, steps=1)
    attention, mlp, norms = 2 * 32 * (32 + 16), 3 * 32 * 64, 2 * 32
    assert row["parameters"] == 2 * (attention + mlp + norms) + 16 * 32 + 32
    # Importing JAX alone takes more than a tenth of a gigabyte.
    assert row["peak_gigabytes"] > 0.1
