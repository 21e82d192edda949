"""A valley that is too narrow for the dtype is told from a symmetry of the loss."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sklearn.datasets

import stiefax
from benchmarks import solver_grid, solver_problems
from stiefax import Status
from tests import oracle
from tests.helpers import assert_close
from tests.solver.test_lbfgs import stepper

pytestmark = pytest.mark.slow
MASK = {"turn": stiefax.Layout(determinant=1)}
START = {"turn": np.eye(3, dtype="float32"), "shift": np.zeros(3, "float32")}


def misfit(params, points, moved):
    return jnp.mean(
        jnp.sum((points @ params["turn"] + params["shift"] - moved) ** 2, 1)
    )


def clouds(seed, offset):
    turn, points = (
        oracle.point((3, 3), seed=seed),
        oracle.normal((200, 3), seed=seed + 1),
    )
    moved = points @ turn * np.linalg.det(turn) + 0.006 * oracle.normal(
        (200, 3), seed=seed + 2
    )
    return points + np.float32(offset), moved + np.float32(offset)


def test_uncentred_points_are_aligned_or_stall():
    for seed in range(20):
        far = stiefax.minimize(misfit, START, MASK, args=clouds(seed, 1e5))
        assert far.value < 1e-3 if far.converged else far.status == Status.STALLED, seed
        near = stiefax.minimize(misfit, START, MASK, args=clouds(seed, 10))
        assert near.converged and near.value < 1.3e-4


def test_the_transformation_does_not_converge_in_a_narrow_valley():
    tx = stiefax.cayley_lbfgs(MASK)
    step = jax.jit(lambda args, *carry: stepper(tx, lambda x: misfit(x, *args))(*carry))
    for seed in range(5):
        carry, args = (START, tx.init(START)), clouds(seed, 1e5)
        for _ in range(200):
            carry = step(args, *carry)
            assert not carry[1].converged or carry[1].value < 1e-3


def test_a_regression_on_raw_coordinates_is_right_or_stalls():
    def loss(params, places, outputs):
        return jnp.mean(
            (places @ params["slopes"] + params["intercept"] - outputs) ** 2
        )

    for seed in range(20):
        changes = 0.001 * oracle.normal((300, 2), seed=seed)
        outputs = changes @ np.float32([240, -180]) + 0.1 * oracle.normal(
            (300,), seed=99
        )
        args = changes + np.float32([48.85, 122.35]), outputs
        found = stiefax.minimize(
            loss, {"slopes": jnp.zeros(2), "intercept": 0.0}, False, args=args
        )
        assert (
            found.value < 0.012 if found.converged else found.status == Status.STALLED
        ), seed


def product(leaves, matrix):
    return jnp.sum((leaves[0] @ leaves[1] - matrix) ** 2)


def charges(points, _):
    first, second = np.triu_indices(len(points), 1)
    return jnp.sum(1 / jnp.linalg.norm(points[first] - points[second], axis=-1))


def network(leaves, matrix):
    return jnp.mean(
        (jnp.tanh(matrix @ leaves[0]) @ leaves[1] - jnp.sin(matrix[:, :1])) ** 2
    )


@pytest.mark.parametrize(
    ("loss", "shapes", "mask", "rank"),
    [
        (product, [(6, 2), (2, 5)], False, 2),
        (product, [(6, 2), (2, 5)], False, 5),
        (lambda x, data: charges(x[0], data), [(16, 3)], "unit_rows", 1),
        (network, [(5, 8), (8, 1)], False, 5),
    ],
    ids=["exact product", "product", "charges", "network"],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_true_symmetry_converges(loss, shapes, mask, rank, dtype):
    for seed in range(10):
        start = [
            oracle.normal(shape, dtype, seed + i) for i, shape in enumerate(shapes)
        ]
        matrix = oracle.normal((6, rank), dtype, 50) @ oracle.normal(
            (rank, 5), dtype, 51
        )
        with jax.enable_x64(dtype == "float64"):
            found = stiefax.minimize(loss, start, mask, args=(matrix / rank,))
        assert found.converged, (seed, found)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_loss_of_the_span_needs_no_long_search_for_a_saddle(dtype):
    problem = dict(solver_problems.spans())["10 components, digits"]
    found = solver_grid.ours(problem, [oracle.normal((64, 10))], dtype)
    assert found["status"] == "CONVERGED" and found["right"]
    assert found["evaluations"] <= 500


def test_matrices_with_their_own_shifts_get_their_own_signs():
    problem = dict(solver_problems.stacks(0))["9 matrices and shifts"]
    start = solver_grid.starts(problem, np.random.default_rng(0))["eye"]
    found = solver_grid.ours(problem, start, "float32")
    assert found["status"] == "CONVERGED" and found["right"]


def test_a_search_for_a_saddle_that_ends_at_its_cap_proves_nothing(monkeypatch):
    for limit in ("_PRODUCTS", "_PRODUCTS_PER_UNKNOWN"):
        monkeypatch.setattr(f"stiefax._solver.conjugate_gradients.{limit}", 0)
    found = stiefax.minimize(lambda x: x[1] ** 2 - x[2] ** 2, jnp.eye(7)[0], "sphere")
    assert found.status == Status.STALLED


@pytest.mark.parametrize(("components", "is_resolved"), [(2, True), (6, False)])
def test_a_stiff_derivative_is_right_or_nan(components, is_resolved):
    covariance = np.float32(np.cov(sklearn.datasets.load_wine().data.T))

    def ours(matrix):
        start = oracle.normal((13, components))
        basis = stiefax.minimize(lambda x: -jnp.vdot(x, matrix @ x), start).params
        return basis @ basis.T

    def exact(change):
        """The derivative is a symmetric map, so it is its own transpose."""
        values, vectors = np.linalg.eigh(oracle.wide(covariance))
        rest, top = np.split(vectors, [-components], axis=1)
        gaps = values[-components:] - values[:-components, None]
        half = rest @ (rest.T @ change @ top / gaps) @ top.T
        return half + half.T

    @jax.jit
    def both_modes(change):
        _, derivative = jax.linearize(ours, covariance)
        (reverse,) = jax.linear_transpose(derivative, covariance)(change)
        return derivative(change), (reverse + reverse.T) / 2

    for half in oracle.normal((10, 13, 13)):
        expected = exact(half + half.T)
        for found in both_modes(half + half.T):
            error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
            assert error <= 0.01 or (np.isnan(found).all() and not is_resolved)


def test_a_curvature_far_below_the_dtypes_reach_gives_nan():
    def solve(pull):
        def loss(x):
            return 1 + (x[0] + x[1]) ** 2 + 1e-9 * (x[0] - x[1]) ** 2 - pull @ x

        return stiefax.minimize(loss, jnp.zeros(2), False).params

    for mode in (jax.jacfwd, jax.jacrev):
        assert np.isnan(mode(solve)(jnp.zeros(2))).all()
    assert_close(jax.jvp(solve, (jnp.zeros(2),), (jnp.ones(2),))[1], np.full(2, 0.25))
