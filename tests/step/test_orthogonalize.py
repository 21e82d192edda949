import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stiefax
from stiefax._step.orthogonalize import polar_factor
from tests import oracle
from tests.helpers import assert_close, promised_error


def textbook_gram_schmidt(vectors):
    basis = []
    for vector in np.moveaxis(oracle.wide(vectors), -1, 0):
        for earlier in basis:
            vector = vector - np.vecdot(earlier, vector)[..., None] * earlier
        basis.append(vector / np.linalg.norm(vector, axis=-1, keepdims=True))
    return np.stack(basis, axis=-1)


PAIRS = [(stiefax.gram_schmidt, textbook_gram_schmidt), (polar_factor, oracle.polar)]
both = pytest.mark.parametrize(
    ("function", "expected"), PAIRS, ids=["gram_schmidt", "polar"]
)


@both
@pytest.mark.parametrize("shape", [(5, 1), (4, 4), (2, 3, 16, 4)], ids=str)
def test_values(function, expected, shape, dtype):
    vectors = oracle.normal(shape, dtype)
    assert_close(jax.jit(function)(vectors), expected(vectors), promised_error(dtype))


@both
@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
def test_half_precision_in_and_out(function, expected, half):
    vectors = oracle.normal((3, 64, 4), half)
    found = function(vectors)
    assert found.dtype == half
    assert_close(found, expected(vectors), float(jnp.finfo(half).eps) / 2)


@both
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize(
    "make", [oracle.normal, oracle.point], ids=["any", "orthonormal"]
)
@pytest.mark.slow
def test_derivatives_match_finite_differences(function, expected, dtype, make, x64):
    vectors = make((2, 7, 3), dtype)
    change, weights = (oracle.normal((2, 7, 3), dtype, seed) for seed in (1, 2))
    slope = (
        expected(vectors + 1e-6 * change) - expected(vectors - 1e-6 * change)
    ) / 2e-6
    assert_close(jax.jvp(function, (vectors,), (change,))[1], slope, 1e-7)
    gradient = jax.grad(lambda x: jnp.sum(function(x) * weights).real)(vectors)
    assert_close(np.sum(gradient * change).real, np.sum(slope * weights).real, 1e-7)


@both
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.slow
def test_dependent_experts(function, expected, dtype):
    generic = oracle.normal((128, 4), dtype)
    equal = np.repeat(generic[:, :1], 4, axis=1)
    cases = [0 * generic, equal, np.ones_like(equal), equal + 1e-4 * generic]
    cases += [generic * np.float32([1, 0, 1, 1]), 1e-30 * generic, 1e15 * equal]
    vectors = np.stack(cases)
    assert oracle.error(function(vectors)) <= 5e-6
    assert np.isfinite(
        jax.grad(lambda x: jnp.sum(function(x) * generic).real)(vectors)
    ).all()
    sensitivity = np.finfo(dtype).eps * np.linalg.cond(vectors[3])
    assert_close(function(vectors)[3], expected(vectors[3]), sensitivity)


@pytest.mark.slow
def test_a_dead_expert_gets_a_gradient_to_leave_by():
    vectors, weights = (
        oracle.normal((8, 2)) * np.float32([1, 0]),
        oracle.normal((8, 2), seed=1),
    )
    gradient = jax.grad(lambda x: jnp.sum(stiefax.gram_schmidt(x) * weights))(vectors)
    assert 0.1 < np.linalg.norm(gradient[:, 1]) < 10


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        (np.ones((3, 5)), r"\(3, 5\).*fewer"),
        (np.ones(3), r"\(3,\)"),
        (np.eye(3, dtype=int), "Cast"),
    ],
)
def test_refusals(vectors, message):
    with pytest.raises(ValueError, match=message):
        stiefax.gram_schmidt(vectors)


def test_a_hessian_at_the_identity():
    hessian = jax.jit(jax.hessian(lambda x: stiefax.orthonormalize(x)[0, 0]))
    assert_close(hessian(jnp.eye(2))[0, 1, 0, 1], -0.25)


@pytest.mark.parametrize(
    ("function", "expected", "shape", "dtype"),
    [
        (stiefax.orthonormalize, oracle.polar, (6, 3), "float64"),
        (stiefax.orthonormalize, oracle.polar, (2, 3, 5), "complex128"),
        (stiefax.gram_schmidt, textbook_gram_schmidt, (6, 3), "complex128"),
    ],
    ids=["tall", "wide", "gram_schmidt"],
)
@pytest.mark.slow(keep=["tall"])
def test_second_derivatives_at_equal_singular_values(
    function, expected, shape, dtype, x64
):
    change, weights = (oracle.normal(shape, dtype, seed) for seed in (1, 2))

    def along(function, point, distance):
        return (function(point + distance * change) * weights).sum().real

    second = jax.jit(jax.grad(jax.grad(along, 2), 2), static_argnums=0)
    for point in (oracle.point(shape, dtype), oracle.normal(shape, dtype)):
        values = [along(expected, point, t) for t in 1e-3 * np.arange(-2, 3)]
        five_point = np.dot([-1, 16, -30, 16, -1], values) / 12e-6
        assert_close(second(function, point, 0.0), five_point, 1e-6)


@both
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.slow(keep=["float32-gram_schmidt"])
def test_gradients_at_any_scale(function, expected, dtype):
    vectors, change, weights = (oracle.normal((7, 3), dtype, seed) for seed in range(3))
    ahead, behind = (expected(vectors + t * oracle.wide(change)) for t in (1e-6, -1e-6))
    slope = np.sum((ahead - behind) * weights).real / 2e-6
    gradient = jax.jit(jax.grad(lambda x: jnp.sum(function(x) * weights).real))
    for size in (1e-33, 1e-20, 1e20, 1e30):
        found = size * oracle.wide(gradient(size * vectors))
        assert_close(np.sum(found * change).real, slope, 1e-5)


@pytest.mark.parametrize("function", [stiefax.gram_schmidt, polar_factor])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((32, 32), "float32"), ((40, 20), "complex64")]
)
@pytest.mark.slow(keep=["shape0-float32-gram_schmidt"])
def test_dependence_that_no_pivot_shows(function, shape, dtype):
    vectors = (1e-3 * np.eye(*shape) + np.triu(np.ones(shape), 1)).astype(dtype)
    weights = oracle.normal(shape, dtype)
    gradient = jax.jit(jax.grad(lambda x: jnp.sum(function(x) * weights).real))
    assert np.isfinite(gradient(vectors)).all()


@pytest.mark.slow
def test_a_huge_gradient_is_right_while_it_is_representable():
    vectors, weights = (
        1e-3 * np.eye(8) + np.triu(np.ones((8, 8)), 1),
        oracle.normal((8, 8)),
    )
    # Q is the identity here, and turns by the part of dA·A⁻¹ below the diagonal.
    expected = np.tril(weights - weights.T, -1) @ np.linalg.inv(vectors).T
    found = jax.grad(lambda x: jnp.sum(stiefax.gram_schmidt(x) * weights))(vectors)
    assert np.abs(expected).max() > 1e20
    np.testing.assert_allclose(found, expected, rtol=1e-4)
