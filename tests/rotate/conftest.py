import pytest

from tests.rotate import llama_oracle


@pytest.fixture
def source(tmp_path):
    return llama_oracle.write(tmp_path / "model")
