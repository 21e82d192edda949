"""Muon's direction, against the nuclear norm and the SVD of the dense generator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stiefax
from tests import oracle
from tests.helpers import assert_close, noise, one_step, run, stepper


@jax.jit
def direction(point, gradient):
    tx = stiefax.scale_by_tangent_muon(steps=8, eps=0.0)
    return tx.update(gradient, tx.init(point), point)[0]


def generator(point, momentum):
    """skew(MXᴴ), for a tall point."""
    half = oracle.project(point, momentum) @ oracle.adjoint(oracle.wide(point))
    return (half - oracle.adjoint(half)) / 2


def dense_direction(point, momentum):
    left, values, right = np.linalg.svd(generator(point, momentum))
    return (left * (values > 1e-9)) @ right @ point


def gradients(point):
    """Spectra from flat to spiked, equal entries, a huge normal part, and extremes."""
    shape, dtype, columns = point.shape, point.dtype, point.shape[-1]
    left = oracle.point(shape, dtype, 1)
    right = oracle.point((*shape[:-2], columns, columns), dtype, 2)
    place = np.arange(1, columns + 1)
    spikes = [np.where(place == 1, 1, rest) for rest in (0, 1e-4, 1e-3, 1e-2, 1)]
    for values in (*spikes, place <= 3, 1 / place**2, np.geomspace(1, 1e-6, columns)):
        yield (left * values) @ right
    rank_one = left[..., :1] @ right[..., :1, :]
    yield from (np.ones(shape), rank_one + 100 * point, 1e-30 * left, 1e15 * rank_one)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((200, 16), "float32"),
        ((16, 200), "complex64"),
        ((33, 32), "float32"),
        ((2, 12, 20), "complex64"),
        ((21, 21), "float32"),
        ((8, 8), "complex64"),
        ((3, 9, 1), "float32"),
        ((40, 3, 3), "float32"),
        ((300, 128), "float32"),
    ],
    ids=str,
)
@pytest.mark.slow(keep=["(200, 16)-float32", "(300, 128)-float32"])
def test_it_reaches_the_best_descent(shape, dtype):
    wide = shape[-2] < shape[-1]
    point = oracle.point((*shape[:-2], *sorted(shape[-2:], reverse=True)), dtype)
    for gradient in gradients(point):
        gradient = gradient.astype(dtype)
        found = (
            direction(point.mT, gradient.mT).mT if wide else direction(point, gradient)
        )
        found, tangent = oracle.wide(found), oracle.project(point, gradient)
        spectral = np.linalg.svdvals(found)[..., 0]
        descent = (tangent.conj() * found).real.sum(axis=(-2, -1))
        best = np.linalg.svdvals(generator(point, gradient)).sum(axis=-1)
        assert (descent >= 0.95 * best * spectral).all()
        assert_close(spectral, np.ones_like(spectral), 0.05)
        assert_close(found, oracle.project(point, found), 1e-3)


@pytest.mark.parametrize("shape", [(12, 4), (6, 6)], ids=str)
@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.slow(keep=["False-(12, 4)", "True-(6, 6)"])
def test_a_run_follows_the_dense_formula(shape, nesterov, x64):
    point, momentum = oracle.point(shape, "complex128"), 0
    tx = stiefax.cayley_muon(0.1, 0.8, nesterov, steps=8)
    step, state = jax.jit(stepper(tx)), tx.init(point)
    for seed in range(5):
        gradient = oracle.normal(shape, "complex128", seed)
        momentum = oracle.project(point, 0.8 * momentum + gradient)
        ahead = gradient + 0.8 * momentum if nesterov else momentum
        expected = oracle.retract(point, -0.1 * dense_direction(point, ahead))
        point, state = step(point, state, gradient)
        # The last quintic leaves singular values within 0.002 of 1.
        assert_close(point, expected, 0.1 * 0.002)
        assert_close(state[0].momentum, momentum, 1e-12)


@pytest.mark.parametrize("shape", [(40, 6), (9, 6), (12, 12)], ids=str)
def test_the_default_is_three_quintics_of_the_generator(shape):
    point, gradient = oracle.point(shape), oracle.normal(shape)
    tx = stiefax.scale_by_tangent_muon()
    found, _ = tx.update(gradient, tx.init(point), point)
    assert_close(found, oracle.muon(point, gradient, 3), 2e-4)


@pytest.mark.parametrize("shape", [(40, 6), (12, 12)], ids=str)
def test_a_zero_or_normal_gradient_takes_no_step(shape):
    point, half = oracle.point(shape), oracle.normal((shape[1],) * 2)
    for size in (0, 1, 1e15):
        gradient = np.float32(size * point @ (half + half.T))
        assert_close(one_step(stiefax.cayley_muon(0.5), point, gradient)[0], point)


@pytest.mark.parametrize("steps", [1, 12, 30])
def test_any_number_of_steps_is_stable_at_rank_one(steps):
    point, tx = oracle.point((40, 6)), stiefax.scale_by_tangent_muon(steps=steps)
    gradient = oracle.normal((40, 1)) * oracle.normal((1, 6))
    found = tx.update(gradient, tx.init(point), point)[0]
    assert 0.5 < np.linalg.norm(found, 2) <= 1.05


@pytest.mark.parametrize("shape", [(8, 8), (12, 8), (40, 4)], ids=str)
@pytest.mark.slow
def test_it_comes_to_rest_when_the_gradients_stop(shape):
    @jax.jit
    def path(size, eps):
        first = size * oracle.normal(shape)
        tx = stiefax.cayley_muon(0.02, eps=eps)
        return run(tx, jnp.eye(*shape), lambda _, i: first * (i == 0), 2500, True)[0]

    for size, eps in ((1.0, 1e-8), (1e-35, 1e-8), (1.0, 0.0), (1e-35, 0.0)):
        points = path(size, eps)
        assert oracle.error(points) <= 5e-6
        assert_close(points[-1], points[1000 if eps else -100], 2e-6)
    assert np.abs(path(1.0, 1e-8)[100] - np.eye(*shape)).max() > 0.3


def test_a_nan_spoils_only_its_own_matrix():
    point, gradient = oracle.point((2, 12, 4)), oracle.normal((2, 12, 4))
    gradient[1, 0, 0] = np.nan
    moved, _ = one_step(stiefax.cayley_muon(0.1, steps=8), point, gradient)
    assert np.isnan(moved[1]).all()
    assert_close(
        moved[0],
        oracle.retract(point[0], -0.1 * dense_direction(point[0], gradient[0])),
        2e-4,
    )


@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
@pytest.mark.slow
def test_half_precision_follows_the_float32_run(half):
    start = oracle.point((32, 8)).astype(half)

    def gradient(point, index):
        return (
            noise(jnp.zeros((32, 8)), index) + 3 * noise(jnp.zeros((32, 8)), 0)
        ).astype(half)

    tx = stiefax.cayley_muon(1e-3)
    expected, _ = run(tx, np.float32(oracle.polar(start)), gradient, 300)
    found, _ = run(tx, start, gradient, 300)
    assert np.abs(expected - oracle.wide(start)).max() > 0.05
    assert_close(found, expected, float(jnp.finfo(half).eps) / 2)


def test_no_array_is_much_larger_than_the_leaf():
    leaf = jax.ShapeDtypeStruct((100_000, 16), jnp.float32)
    memory = direction.lower(leaf, leaf).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10 * 4 * leaf.size
