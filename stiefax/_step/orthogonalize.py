"""Differentiable maps from any vectors to orthonormal ones."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from stiefax._base import gram, linalg
from stiefax._base.linalg import adjoint, identity_like, inner, matmul, scale, widen

# A pivot of fewer units of rounding than this is noise, not a direction.
_NOISE_ULPS = 16
_POLAR_DERIVATIVES = 3


def gram_schmidt(vectors: ArrayLike) -> Array:
    """Makes the columns of each matrix orthonormal, in order.

    The result is the Q of the QR factorisation whose R has a positive diagonal,
    so column j depends on the first j vectors alone. A vector that is zero, or in
    the span of those before it, gets an arbitrary direction orthogonal to the rest,
    and the gradient stays finite. So does that of vectors so nearly dependent that
    the true gradient would overflow.

    Args:
      vectors: real or complex, of shape `(..., d, k)` with `k <= d`.

    Returns:
      An array of the same shape and dtype with orthonormal columns.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> vectors = jnp.array([[3.0, 1.0], [4.0, 0.0]])
      >>> print(stiefax.gram_schmidt(vectors).round(3))
      [[ 0.6  0.8]
       [ 0.8 -0.6]]
    """
    vectors = _checked(vectors)
    # Q does not depend on the columns' lengths, so none need overflow or vanish.
    columns = widen(vectors).mT[..., None]
    unit = scale(1 / linalg.largest_entry(columns), columns)[..., 0].mT
    return _orthonormal_basis(unit).astype(vectors.dtype)


def polar_factor(vectors: ArrayLike) -> Array:
    """The nearest matrices with orthonormal columns; no column is favoured."""
    vectors = _checked(vectors)
    return _polar_factor(widen(vectors)).astype(vectors.dtype)


def polished(matrix: Array) -> Array:
    """One Newton–Schulz turn, which removes a factorisation's rounding."""
    return matrix - matmul(matrix, gram.error(matrix) / 2)


def polar_derivative(polar: Array, matrix: Array, change: Array) -> tuple[Array, Array]:
    """The JVP of the polar factor, whose value is known. It has two more derivatives.

    The SVD's derivative fails at equal singular values, and `scan` drops a custom rule
    from within another. So this differentiates corrections to the known value, each of
    which is zero itself and makes one more derivative right.
    """
    constant = jax.lax.stop_gradient
    polar = constant(polar)
    unit = 1 / linalg.largest_entry(matrix)
    values, basis = jnp.linalg.eigh(constant(inner(polar, scale(unit, matrix))))
    largest = values[..., -1:]
    fallback = jnp.where(_is_noise(largest, largest), 1, largest)
    sums = values[..., :, None] + values[..., None, :]
    sums = jnp.where(_is_noise(sums, largest[..., None]), fallback[..., None], sums)
    sums = sums.astype(matrix.dtype)

    def solve(right: Array) -> Array:
        """The Ω with PΩ + ΩP = right, where P is the other polar factor."""
        rotated = matmul(inner(basis, right), basis) / sums
        return matmul(matmul(basis, rotated), adjoint(basis))

    def moving(value: Array) -> Array:
        return value - constant(value)

    def follow(matrix: Array) -> Array:
        matrix = scale(unit, matrix)

        def correct(_: int, factor: Array) -> Array:
            factor -= matmul(factor, moving(inner(factor, factor))) / 2
            along = inner(factor, matrix)
            factor_turn = matmul(factor, solve(moving(along - adjoint(along))))
            if linalg.is_square(matrix):
                return factor + factor_turn
            outside = moving(matrix - matmul(factor, along))
            inverse = solve(2 * jnp.broadcast_to(identity_like(along), along.shape))
            return factor + factor_turn + matmul(outside, inverse)

        # From this start, a path on the manifold is right to every order.
        start = polar + scale(1 / fallback[..., 0], moving(matrix))
        return jax.lax.fori_loop(0, _POLAR_DERIVATIVES, correct, start)

    return jax.jvp(follow, (matrix,), (change,))


def _checked(vectors: ArrayLike) -> Array:
    vectors = jnp.asarray(vectors)
    if vectors.ndim < 2 or not 0 < vectors.shape[-1] <= vectors.shape[-2]:
        raise ValueError(
            f"Cannot orthonormalise vectors of shape {vectors.shape}: they must be "
            "the columns of (..., d, k), and d dimensions hold between 1 and d "
            "orthonormal vectors. Use fewer or longer vectors, or swap the last two "
            "axes if the vectors are rows."
        )
    if not jnp.issubdtype(vectors.dtype, jnp.inexact):
        raise ValueError(
            f"Cannot orthonormalise vectors of shape {vectors.shape} and dtype "
            f"{vectors.dtype}. Cast them to a floating or complex dtype."
        )
    return vectors


def _positive_qr(vectors: Array) -> tuple[Array, Array]:
    # Reflections give an orthonormal Q whatever the rank; subtracting projections
    # does not. They leave a real diagonal, for complex input too.
    basis, triangle = jnp.linalg.qr(vectors)
    diagonal = jnp.diagonal(triangle, axis1=-2, axis2=-1)
    signs = jnp.where(diagonal.real < 0, -1, 1).astype(vectors.dtype)
    return basis * signs[..., None, :], triangle * signs[..., :, None]


def _is_noise(value: Array, beside: Array) -> Array:
    return value <= _NOISE_ULPS * linalg.epsilon(beside) * beside


@jax.custom_jvp
def _orthonormal_basis(vectors: Array) -> Array:
    return _positive_qr(vectors)[0]


@_orthonormal_basis.defjvp
def _orthonormal_basis_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """QR's derivative, with each vanishing pivot replaced by its column's scale."""
    (vectors,), (change,) = primals, tangents
    basis, triangle = _positive_qr(vectors)
    identity = jnp.broadcast_to(identity_like(triangle), triangle.shape)
    largest = jnp.max(jnp.abs(triangle), axis=-2, keepdims=True)
    vanishing = (identity != 0) & _is_noise(jnp.abs(triangle), largest)
    pivot = jnp.where(_is_noise(largest, largest), 1, largest).astype(triangle.dtype)
    inverse = solve_triangular(jnp.where(vanishing, pivot, triangle), identity)
    # A column can all but depend on those before it with no small pivot to show it.
    limits = jnp.finfo(largest.dtype)
    in_range = jnp.abs(inverse) < limits.max * limits.eps
    inverse = jnp.where(jnp.all(in_range, axis=-2, keepdims=True), inverse, identity)

    along = matmul(adjoint(basis), change)
    within = matmul(along, inverse)
    lower = jnp.tril(within, -1)
    rotation = lower - adjoint(lower) + identity * (within - adjoint(within)) / 2
    turned = matmul(basis, rotation)
    if linalg.is_square(basis):
        return basis, turned
    return basis, turned + matmul(change - matmul(basis, along), inverse)


@jax.custom_jvp
def _polar_factor(matrix: Array) -> Array:
    basis, triangle = jnp.linalg.qr(scale(1 / linalg.largest_entry(matrix), matrix))
    left, _, right = jnp.linalg.svd(triangle)
    return matmul(basis, matmul(left, right))


@_polar_factor.defjvp
def _polar_factor_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    polar = _polar_factor(jax.lax.stop_gradient(*primals))
    return polar_derivative(polar, *primals, *tangents)
