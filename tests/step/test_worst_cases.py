"""Inputs whose rounding errors agree, and so add up, in an accelerator's arithmetic."""

import jax
import numpy as np
import pytest

import stiefax
from benchmarks import worst_error as search
from benchmarks.common import imitation
from benchmarks.worst_error import Case
from tests import oracle
from tests.helpers import run

pytestmark = [pytest.mark.optimized, pytest.mark.slow]


def worst_error(tx, start, entry, steps):
    gradient = np.full_like(start, entry)
    path = jax.jit(lambda x: run(tx, x, lambda *_: gradient, steps, keep=True)[0])
    return oracle.error(path(start))


@pytest.mark.parametrize(
    ("unit", "width", "rate"), [("bfloat16", 512, 0.004), ("tf32", 256, 0.01)]
)
def test_a_hadamard_start_with_equal_gradients(unit, width, rate):
    start, tx = oracle.hadamard((width, width)), stiefax.cayley_sgd(rate, 0.9)
    with imitation.accelerator(unit):
        assert worst_error(tx, start, 1 / width, 20) <= 4e-6


def test_a_long_identity_in_a_gpus_order_of_summation():
    start, tx = np.eye(4096, 48, dtype="float32"), stiefax.cayley_sgd(0.008)
    with imitation.accelerator("float32", ordered_sums=True):
        assert worst_error(tx, start, start.size**-0.5, 8) <= 3e-6


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        (
            Case("tf32", "tall", "exponential", "butterfly", "signs", 0.0306),
            (4096, 256),
        ),
        (Case("tf32", "complex", "exponential", "hadamard", "signs", 0.0505), (64, 64)),
        (
            Case("tf32", "square", "exponential", "butterfly", "equal", 0.0725),
            (256, 256),
        ),
        (Case("float32", "tall", "polar", "butterfly", "signs", 0.04), (16384, 256)),
    ],
    ids=str,
)
def test_the_worst_cases_of_the_search(case, shape):
    start = search.start_of(case.start, shape, case.form == "complex")
    gradient = search.gradient_of(case.gradient, start)
    with imitation.accelerator(case.unit, ordered_sums=True):
        error = oracle.error(search.path(case.optimizer, start, gradient, case.length))
    assert error <= 4e-6


def test_the_imitated_sum_loses_what_follows_a_large_term():
    terms = np.float32([1] + [2**-25] * 4095)
    # The first of the 32 runs loses all of its 127 small terms.
    assert abs(imitation.column_sum(terms) - 1 - 2**-25 * (4095 - 127)) <= 2**-22
