import numpy as np
import pytest

from tests.rotate import llama_oracle


@pytest.fixture
def source(tmp_path):
    return llama_oracle.write(tmp_path / "model")


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """Forty windows of the tiny model's words."""
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(" ".join(np.random.default_rng(0).choice(llama_oracle.WORDS, 680)))
    return path
