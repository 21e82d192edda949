"""Inputs whose rounding errors agree, and so add up, in an accelerator's arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stiefax
from benchmarks import worst_error as search
from benchmarks.common import imitation
from benchmarks.worst_error import Case
from stiefax._base import linalg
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
        assert worst_error(tx, start, 1 / width, 20) <= 3e-6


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
    assert error <= 3e-6


@pytest.mark.parametrize("unit", ["bfloat16", "tf32"])
def test_a_turn_towards_a_target_within_the_span(unit):
    starts, angles = oracle.point((100, 100, 2)), np.linspace(1, 3, 100)
    cosines, sines = np.cos(angles), np.sin(angles)
    turns = np.stack([cosines, -sines, sines, cosines], -1).reshape(-1, 2, 2)
    targets = np.float32(starts @ turns)
    tx = stiefax.on_manifold(optax.sgd(0.025), retraction="exponential")
    with imitation.accelerator(unit):
        path, _ = run(tx, starts, lambda x, _: 2 * (x - targets), 100, keep=True)
    assert oracle.error(path) <= 3e-6
    assert np.median(np.abs(path[-1] - targets)) < 0.01


@pytest.mark.parametrize("optimizer", ["sgd", "exponential"])
def test_an_endless_turn_of_two_columns(optimizer):
    starts, rates = oracle.point((300, 4, 2)), np.geomspace(0.005, 0.08, 300)
    with imitation.accelerator("bfloat16"):
        paths = search.runs_to_a_minimum(optimizer, starts, *np.float32([rates] * 2))
    assert oracle.error(paths) <= 3e-6


def test_muon_stays_finite_at_a_minimum():
    data = oracle.normal((50, 10))
    covariance, starts = data.T @ data / 50, oracle.point((40, 10, 2))
    tx = stiefax.cayley_muon(optax.cosine_decay_schedule(0.05, 400))
    with imitation.accelerator("bfloat16"):
        path, _ = run(
            tx,
            starts,
            lambda x, _: -2 * jnp.matmul(covariance, x, precision="highest"),
            400,
            keep=True,
        )
    assert oracle.error(path) <= 3e-6
    found = oracle.wide(path[-1])
    values = np.sum(found * (covariance @ found), (1, 2))
    assert values == pytest.approx(np.linalg.eigvalsh(covariance)[-2:].sum(), rel=1e-3)


def test_the_imitation_rounds_a_batch_of_tiny_matrices():
    matrices = np.full((64, 2, 2), 1 + 2**-10, "float32")
    with imitation.accelerator("bfloat16"):
        assert (linalg.matmul(matrices, matrices, "mixed") == 2).all()


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("unit", ["bfloat16", "tf32"])
def test_a_split_product_keeps_its_bound_when_all_roundings_agree(unit, dtype):
    phase = 1 + 1j if dtype == "complex64" else 1
    entries = (phase * np.linspace(1, 2, 4001)).astype(dtype)
    left = np.broadcast_to(entries[:, None, None], (len(entries), 1, 16))
    with imitation.accelerator(unit):
        found = linalg.split_matmul(left, left.mT)
    assert np.abs(found / (oracle.wide(left) @ left.mT) - 1).max() <= 3 * 2**-16


def test_the_imitated_sum_loses_what_follows_a_large_term():
    terms = np.float32([1] + [2**-25] * 4095)
    # The first of the 32 runs loses all of its 127 small terms.
    assert abs(imitation.column_sum(terms) - 1 - 2**-25 * (4095 - 127)) <= 2**-22
