"""`CONVERGED` is a minimum: from stationary starts, of either sign, however stiff."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import sklearn.datasets

import stiefax
from benchmarks import solver_problems
from stiefax import Layout
from tests import oracle
from tests.helpers import assert_close
from tests.solver.test_lbfgs import stepper

ROTATION = Layout(determinant=1)


def negative_trace(x, matrix):
    return -jnp.vdot(x, matrix @ x).real


def distance(x, target):
    return jnp.sum((x - target) ** 2)


@pytest.mark.parametrize("tolerance", [None, 1e-3])
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.slow
def test_a_start_at_the_maximum(dtype, tolerance):
    args = (np.diag(np.arange(1, 21)).astype(dtype),)
    found, again = (
        stiefax.minimize(
            negative_trace, jnp.eye(20, 3, dtype=dtype), args=args, tolerance=tolerance
        )
        for _ in range(2)
    )
    assert found.converged
    assert_close(found.value, -57, 1e-4)
    assert_close(again, found, 0)


@pytest.mark.slow
def test_the_top_component_of_digits_from_a_pixel_that_is_always_blank():
    args = (np.float32(np.cov(sklearn.datasets.load_digits().data.T)),)
    found = stiefax.minimize(negative_trace, jnp.eye(64, 1), args=args)
    assert found.converged
    assert_close(found.value, -179.007, 1e-3)


@pytest.mark.slow
def test_a_correlation_matrix_is_diagonalised_from_the_identity():
    args = (np.float32(np.corrcoef(sklearn.datasets.load_iris().data.T))[None],)
    found = stiefax.minimize(solver_problems.off_diagonal, [jnp.eye(4)], args=args)
    assert found.converged and found.value < 1e-10


@pytest.mark.slow
def test_a_symmetric_start_in_both_interfaces():
    def height(x):
        return x[2] ** 2 - x[0] ** 2

    point = jnp.array([0.0, 0.6, 0.8])
    assert_close(stiefax.minimize(height, point, "sphere").value, -1)
    tx = stiefax.cayley_lbfgs("sphere")
    step, state = stepper(tx, height), tx.init(point)
    for _ in range(40):
        point, state = step(point, state)
    assert state.converged
    assert_close(height(point), -1)


PAULI = np.array(
    [[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]], "complex64"
)


@pytest.mark.parametrize("tolerance", [None, 1e-4])
@pytest.mark.slow
def test_a_maximum_where_the_hessian_of_a_modulus_is_zero_or_nan(tolerance):
    def infidelity(unitary, gate):
        return 1 - jnp.abs(jnp.vdot(gate, unitary)) ** 2 / 4

    for gate in PAULI:
        start = jnp.eye(2, dtype="complex64")
        found = stiefax.minimize(infidelity, start, args=(gate,), tolerance=tolerance)
        assert found.converged and abs(found.value) < 1e-6


@pytest.mark.parametrize("power", [3, 4])
@pytest.mark.slow(keep=["4"])
def test_an_axis_on_which_the_data_are_zero(power):
    data = oracle.normal((50, 4)) * np.float32([0, 1, 2, 3])

    def loss(weights):
        return -jnp.mean((data @ weights) ** power)

    found = stiefax.minimize(loss, jnp.eye(4)[0], "sphere")
    assert found.converged and found.value < -1


@pytest.mark.slow
def test_stiff_principal_components(x64):
    values = np.array([1e4, *np.linspace(2, 1, 29)])
    cancer = np.cov(sklearn.datasets.load_breast_cancer().data.T)
    for seed in range(5):
        basis = oracle.point((30, 30), "float64", seed)
        for matrix in ((basis * values) @ basis.T, cancer):
            start = oracle.normal((30, 4), "float64", seed + 10)
            found = stiefax.minimize(negative_trace, start, args=(matrix,))
            assert found.converged
            assert_close(found.value, -np.linalg.eigvalsh(matrix)[-4:].sum(), 0, 1e-13)


@pytest.mark.parametrize("mask", [None, ROTATION], ids=["orthogonal", "rotation"])
@pytest.mark.slow
def test_procrustes_from_the_identity(mask):
    targets = oracle.normal((20, 5, 5))
    left, _, right = np.linalg.svd(oracle.wide(targets))
    signs = np.linalg.det(left @ right)
    assert 5 < (signs < 0).sum() < 15
    if mask is ROTATION:
        left[..., -1] *= signs[:, None]
        stack = Layout(batch=0, determinant=1)
        assert_close(stiefax.orthonormalize(targets, stack), left @ right, 1e-4)
    start = jnp.diag(jnp.array([1.0, 1, 1, 1, -0.5]))
    solve = jax.vmap(lambda x: stiefax.minimize(distance, start, mask, args=(x,)))
    found = solve(targets)
    assert found.converged.all()
    assert_close(found.params, left @ right, 1e-3)


@pytest.mark.parametrize("count", [8, 9, 200])
@pytest.mark.slow
def test_each_of_many_matrices_gets_its_own_sign(count):
    targets = oracle.point((count, 3, 3))
    assert 0 < (np.linalg.det(targets) < 0).sum() < count
    start = jnp.broadcast_to(jnp.eye(3), targets.shape)
    found = stiefax.minimize(distance, start, args=(targets,), history=True)
    assert found.converged and found.history.value[found.steps - 1] == found.value
    assert_close(found.params, targets, 1e-5)


@pytest.mark.slow
def test_a_solve_that_could_not_try_the_other_sign_has_not_converged():
    target = np.diag(np.float32([3, 2, 1])) + oracle.normal((3, 3)) / 10
    start = np.float32(oracle.polar(target))
    found = stiefax.minimize(distance, start, args=(target,), max_steps=3)
    assert found.status == stiefax.Status.MAX_STEPS
    assert_close(found.params, start, 1e-5)


@pytest.mark.parametrize("name", ["orthogonal", "hadamard", "identity"])
def test_the_initialisers_give_rotations(name):
    init = getattr(stiefax.initializers, name)(Layout(batch=0, determinant=1))
    assert_close(np.linalg.det(init(jax.random.key(0), (16, 2, 2))), np.ones(16))


def test_a_rotation_is_kept_and_a_reflection_is_refused():
    reflection = {"w": jnp.diag(jnp.array([1.0, -1.0]))}
    for tx in (
        stiefax.constrain(stiefax.cayley_sgd(0.1), optax.sgd(0.1), ROTATION),
        stiefax.on_manifold(optax.sgd(0.1), mask=ROTATION),
        stiefax.cayley_lbfgs(ROTATION),
    ):
        tx.init({"w": -jnp.eye(2)})
        with pytest.raises(
            ValueError, match="'w'.*negative determinant.*orthonormalize"
        ):
            tx.init(reflection)
    assert "2x2 rotation" in str(stiefax.summary({"w": jnp.eye(2)}, ROTATION))
    for leaf in (jnp.eye(3, 2), jnp.eye(2, dtype="complex64")):
        with pytest.raises(ValueError, match="real square"):
            stiefax.orthonormalize(leaf, ROTATION)


@pytest.mark.slow
def test_unit_rows_are_an_embeddings_vectors():
    table, gradient = oracle.normal((5, 3)), oracle.normal((5, 3), seed=1)
    unit = stiefax.orthonormalize(table, "unit_rows")
    assert_close(unit, table / np.linalg.norm(table, axis=1, keepdims=True))
    tx = stiefax.constrain(stiefax.cayley_sgd(0.1), optax.sgd(0.1), "unit_rows")
    moved = unit + tx.update(gradient, tx.init(unit), unit)[0]
    assert_close(
        moved, oracle.retract(unit[..., None], -0.1 * gradient[..., None])[..., 0]
    )
    drawn = stiefax.initializers.orthogonal("unit_rows")(jax.random.key(0), (5, 3))
    assert_close(np.linalg.norm(drawn, axis=1), np.ones(5))
    assert stiefax.orthogonality_error(drawn, "unit_rows") < 1e-6
