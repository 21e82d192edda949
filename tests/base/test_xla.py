"""The routes that a CPU takes for large batches of tiny matrices."""

import jax
import numpy as np
import pytest

from stiefax._base import linalg
from tests import oracle
from tests.helpers import assert_close


@pytest.mark.parametrize("shape", [(2, 2), (4, 3), (7, 7), (8, 8), (16, 5)], ids=str)
def test_they_agree_with_numpy(shape):
    tall = oracle.normal((40, *shape), "complex64")
    square = oracle.normal((40, shape[1], shape[1]), "complex64", 1)

    @jax.jit
    def results(tall, square):
        products = linalg.matmul(tall, square), linalg.inner(tall, 2j * tall)
        return *products, linalg.norm(tall), linalg.largest_entry(tall)

    wide = oracle.wide(tall)
    expected = (
        wide @ square,
        2j * oracle.adjoint(wide) @ wide,
        np.linalg.norm(wide, axis=(1, 2)),
        np.abs(wide).max(axis=(1, 2)),
    )
    for found, right in zip(results(tall, square), expected, strict=True):
        assert_close(found, right, 1e-6 * np.abs(right).max())
