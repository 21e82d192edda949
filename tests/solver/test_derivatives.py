"""Derivatives of a solution, against `eigh`, `svd` and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stiefax
from tests import oracle
from tests.helpers import assert_close, is_double

slow = pytest.mark.slow


def hermitian(dtype, seed):
    half = oracle.normal((6, 6), dtype, seed)
    return half + half.conj().T


@pytest.mark.parametrize("dtype", ["complex128", "float32"])
@pytest.mark.slow
def test_a_subspace_whose_loss_has_a_symmetry(dtype):
    weights, change = hermitian(dtype, 1), hermitian(dtype, 2)

    def outcome(basis, value):
        return jnp.vdot(basis, weights @ basis).real + value

    def ours(matrix):
        def loss(x):
            return jnp.vdot(x, matrix @ x).real

        found = stiefax.minimize(loss, oracle.normal((6, 2), dtype))
        return outcome(found.params, found.value)

    def theirs(matrix):
        values, vectors = jnp.linalg.eigh(matrix)
        return outcome(vectors[:, :2], values[:2].sum())

    def both_modes(function):
        forward = jax.jvp(function, (hermitian(dtype, 0),), (change,))[1]
        return forward, jax.grad(function)(hermitian(dtype, 0))

    with jax.enable_x64(is_double(dtype)):
        found, expected = jax.jit(lambda: (both_modes(ours), both_modes(theirs)))()
    assert_close(found, expected, 1e-8 if is_double(dtype) else 2e-3)


@slow
def test_a_batch_of_low_rank_fits_with_a_free_leaf(x64):
    weights = oracle.normal((5, 4), "float64", 1)
    start = {
        "u": oracle.normal((5, 2), "float64"),
        "v": oracle.normal((2, 4), "float64"),
    }

    def loss(params, matrix):
        fitted = params["u"] @ params["v"]
        return jnp.sum((fitted - matrix) ** 2), fitted

    def ours(matrix):
        return stiefax.minimize(loss, start, "u", args=(matrix,), has_aux=True).aux

    def theirs(matrix):
        left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
        return (left[:, :2] * values[:2]) @ right[:2]

    def gradients(function):
        gradient = jax.grad(lambda matrix: jnp.vdot(function(matrix), weights))
        return jax.jit(jax.vmap(gradient))(1e3 * oracle.normal((3, 5, 4), "float64", 2))

    assert_close(gradients(ours), gradients(theirs), 1e-7)


def angle(tilt, start, steps=100):
    """The minimum of −cos θ − tilt·sin θ is at θ = arctan(tilt)."""
    found = stiefax.minimize(
        lambda x: -x[0] - tilt * x[1], start, "sphere", max_steps=steps
    )
    return jnp.arctan2(found.params[1], found.params[0]), found.value


def test_the_start_does_not_matter_and_a_failed_solve_gives_nan():
    slopes = jax.jit(jax.jacrev(angle))
    for start in ([1.0, 0.5], [1.0, 0.501], [0.0, 1.0]):
        assert_close(slopes(0.5, jnp.array(start), 100), (0.8, -0.5 / 1.25**0.5), 1e-5)
    assert np.isnan(slopes(0.5, jnp.array([0.0, 1.0]), 1)).all()


@slow
def test_a_second_derivative(x64):
    curvature = jax.jit(jax.hessian(angle))(0.5, jnp.array([0.0, 1.0]))
    assert_close(curvature, (-1 / 1.25**2, -(1.25**-1.5)), 1e-9)


@slow
def test_under_a_symmetry_both_modes_follow_the_nearest_solution(x64):
    matrix, change = hermitian("float64", 0), hermitian("float64", 1)
    weights = oracle.normal((6, 2), "float64", 2)

    def solve(size):
        moved, start = matrix + size * change, oracle.normal((6, 2), "float64")
        return stiefax.minimize(lambda x: jnp.vdot(x, moved @ x), start).params

    @jax.jit
    def both_modes():
        reverse = jax.grad(lambda size: jnp.vdot(weights, solve(size)))(0.0)
        return *jax.jvp(solve, (0.0,), (1.0,)), reverse

    def nearest(size):
        basis = np.linalg.eigh(matrix + size * change)[1][:, :2]
        return basis @ oracle.polar(basis.T @ point)

    point, forward, reverse = both_modes()
    expected = (nearest(1e-5) - nearest(-1e-5)) / 2e-5
    assert_close((forward, reverse), (expected, np.vdot(weights, expected)), 1e-7)


@slow
def test_the_gradient_of_the_loss_itself_through_aux_is_never_nan():
    def loss(x, matrix):
        return (-jnp.vdot(x, matrix @ x),) * 2

    def trace(matrix, start):
        return -stiefax.minimize(loss, start, args=(matrix,), has_aux=True).aux

    matrices = oracle.normal((40, 8, 8))
    matrices += matrices.mT.copy()
    found = jax.jit(jax.vmap(jax.grad(trace)))(
        matrices, oracle.normal((40, 8, 3), seed=1)
    )
    top = np.linalg.eigh(oracle.wide(matrices))[1][..., -3:]
    assert_close(found, top @ top.mT, 1e-3)


@slow
def test_with_a_preconditioner_against_finite_differences(x64):
    matrix = np.diag(np.geomspace(1, 1e4, 12)) + 0.1
    pull = oracle.normal((12, 2), "float64")

    @jax.jit
    def solve(strength):
        return stiefax.minimize(
            lambda x: jnp.vdot(x, matrix @ x) - strength * jnp.vdot(pull, x),
            pull,
            preconditioner=lambda _, gradient: gradient / np.diag(matrix)[:, None],
        ).params

    expected = (solve(2.0001) - solve(1.9999)) / 2e-4
    assert_close(jax.jacfwd(solve)(2.0), expected, 1e-6)


@slow
def test_many_leaves_of_one_shape():
    """They are solved as one stack, which a CPU takes apart in its own way."""
    targets, change = (oracle.normal((6, 4, 2), "float32", seed) for seed in (1, 2))

    def ours(targets):
        def loss(leaves):
            pairs = zip(leaves, targets, strict=True)
            return sum(jnp.sum((leaf - target) ** 2) for leaf, target in pairs)

        return jnp.stack(stiefax.minimize(loss, list(oracle.normal((6, 4, 2)))).params)

    def theirs(targets):
        left, _, right = jnp.linalg.svd(targets, full_matrices=False)
        return left @ right

    found, expected = (jax.jvp(each, (targets,), (change,)) for each in (ours, theirs))
    assert_close(found, expected, 2e-3)
