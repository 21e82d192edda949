"""Gram matrices whose terms are equal, and so all round the same way."""

import jax
import numpy as np
import pytest

from benchmarks import worst_error
from benchmarks.common import imitation
from stiefax._base import gram
from tests import oracle
from tests.helpers import assert_close


@pytest.mark.parametrize(
    "shape", [(30, 4), (1000, 3), (4097, 16), (200_000, 2)], ids=str
)
@pytest.mark.optimized
@pytest.mark.slow(keep=["(4097, 16)"])
def test_equal_entries_bias_neither_gram_matrix(shape):
    error, fine_error = jax.jit(gram.error), jax.jit(gram.fine_error)
    for weight in np.geomspace(1e-4, 10, 11):
        point = oracle.polar(np.eye(*shape) + weight).astype("float32")
        expected = oracle.wide(point).T @ oracle.wide(point) - np.eye(shape[1])
        assert np.linalg.norm(error(point) - expected, 2) <= 2.5e-6
        assert_close(fine_error(point), expected, np.finfo("float32").eps / 4)


@pytest.mark.parametrize("shape", [(4096, 48), (8192, 4), (100_000, 4)], ids=str)
@pytest.mark.optimized
@pytest.mark.slow(keep=["(4096, 48)"])
def test_a_running_sum_does_not_lose_the_small_terms(shape):
    with imitation.accelerator("float32", ordered_sums=True):
        error = jax.jit(gram.error)
        for weight in (0, *np.geomspace(1e-5, 1e-2, 13)):
            point = oracle.polar(np.eye(*shape) + weight).astype("float32")
            expected = oracle.wide(point).T @ oracle.wide(point) - np.eye(shape[1])
            assert np.linalg.norm(error(point) - expected, 2) <= 2.5e-6


@pytest.mark.parametrize("phase", [1, 1j])
@pytest.mark.optimized
@pytest.mark.slow
def test_both_parts_of_a_complex_sum_are_dithered(phase):
    start = worst_error.start_of("butterfly", (2048, 256), is_complex=True)
    start[:, 128:] *= phase
    with imitation.accelerator("float32", ordered_sums=True):
        for length in (0.005, 0.04, 0.2):
            point = start + length * worst_error.gradient_of("equal", start)
            point = oracle.wide(oracle.polar(point).astype("complex64"))
            expected = oracle.adjoint(point) @ point - np.eye(256)
            found = gram.error(point.astype("complex64"))
            assert np.linalg.norm(found - expected, 2) <= 2.5e-6
