"""The benchmark of rotations, on a tiny checkpoint."""

import numpy as np
import pytest
import safetensors.numpy

from benchmarks import rotations
from stiefax.rotate._weights import Rotations
from tests import oracle
from tests.helpers import assert_close, run_quickly
from tests.rotate import llama_oracle


def test_saved_rotations_read_back(tmp_path):
    turns = Rotations(oracle.point((4, 4)).T, oracle.point((2, 3, 3)), 2 * np.eye(2))
    assert rotations.save(turns, tmp_path / "new" / "file") == pytest.approx(3)
    assert_close(
        safetensors.numpy.load_file(tmp_path / "new" / "file"), turns._asdict(), 0
    )


def test_the_benchmark_learns_rotations_that_stay_rotations(tmp_path, monkeypatch):
    flags = ["--model", llama_oracle.write(tmp_path)]
    results = run_quickly(rotations, flags, monkeypatch)
    for setting, run in results["runs"].items():
        assert run["error"] <= 5e-6 and run["change"] <= 1e-4
        (learned,) = results["perplexity"][f"learned for {setting}"]
        assert learned[setting] != results["perplexity"]["random"][0][setting]
