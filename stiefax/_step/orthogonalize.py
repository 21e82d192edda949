"""Differentiable maps from any vectors to orthonormal ones."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from stiefax._base import gram, linalg
from stiefax._base.linalg import adjoint, identity_like, inner, matmul, scale, widen

# A factorisation's own error is a few machine epsilons of the largest entry. A pivot
# or an eigenvalue below this many is taken for zero.
_NOISE_EPSILONS = 16
# How many derivatives of the polar factor are exact. Second derivatives of an update
# are promised, and one more costs only another iteration of a loop.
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
    # Q does not depend on the columns' lengths. Normalising each one keeps its squares
    # from overflowing or underflowing.
    columns = widen(vectors).mT[..., None]
    unit = scale(1 / linalg.largest_entry(columns), columns)[..., 0].mT
    return _orthonormal_basis(unit).astype(vectors.dtype)


def polar_factor(vectors: ArrayLike) -> Array:
    """The nearest matrices with orthonormal columns; no column is favoured."""
    vectors = _checked(vectors)
    return _polar_factor(widen(vectors), False).astype(vectors.dtype)


def nearest(matrices: Array, rotation: bool = False) -> Array:
    """The polar factors, or the nearest rotations, accurate enough to start from."""
    return newton_schulz_step(_polar_factor(widen(_checked(matrices)), rotation))


def newton_schulz_step(matrix: Array) -> Array:
    """X − X(XᴴX − I)/2, which removes the rounding errors of a factorisation."""
    return matrix - matmul(matrix, gram.error(matrix) / 2)


def polar_derivative(polar: Array, matrix: Array, change: Array) -> tuple[Array, Array]:
    """The JVP of the polar factor U of a matrix UP, given U. It is differentiable too.

    The SVD's own derivative is NaN at equal singular values. A custom rule that calls
    itself would give the higher derivatives, but `scan` drops the inner rule. So this
    differentiates Newton corrections to the known U. Each correction has the value
    zero, and makes one more order of derivatives exact.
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
        """Solves the Sylvester equation PΩ + ΩP = right, in the eigenbasis of P."""
        rotated = matmul(inner(basis, right), basis) / sums
        return matmul(matmul(basis, rotated), adjoint(basis))

    def perturbation(value: Array) -> Array:
        """Zero, with the derivatives of the value."""
        return value - constant(value)

    def follow(matrix: Array) -> Array:
        matrix = scale(unit, matrix)

        def correct(_: int, factor: Array) -> Array:
            factor -= matmul(factor, perturbation(inner(factor, factor))) / 2
            along = inner(factor, matrix)
            rotation = matmul(factor, solve(perturbation(along - adjoint(along))))
            if linalg.is_square(matrix):
                return factor + rotation
            complement = perturbation(matrix - matmul(factor, along))
            inverse = solve(2 * jnp.broadcast_to(identity_like(along), along.shape))
            return factor + rotation + matmul(complement, inverse)

        # With this start, a perturbation along the manifold is exact to every order.
        start = polar + scale(1 / fallback[..., 0], perturbation(matrix))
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
    # Householder reflections give an orthonormal Q at any rank, which the classical
    # Gram–Schmidt process does not. They leave R's diagonal real for complex input too.
    basis, triangle = jnp.linalg.qr(vectors)
    diagonal = jnp.diagonal(triangle, axis1=-2, axis2=-1)
    signs = jnp.where(diagonal.real < 0, -1, 1).astype(vectors.dtype)
    return basis * signs[..., None, :], triangle * signs[..., :, None]


def _is_noise(value: Array, beside: Array) -> Array:
    return value <= _NOISE_EPSILONS * linalg.epsilon(beside) * beside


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
    # R can be nearly singular with no small pivot, as Kahan's matrix is. Columns of
    # the inverse that would overflow the derivative are replaced by the identity's.
    limits = jnp.finfo(largest.dtype)
    in_range = jnp.abs(inverse) < limits.max * limits.eps
    inverse = jnp.where(jnp.all(in_range, axis=-2, keepdims=True), inverse, identity)

    along = matmul(adjoint(basis), change)
    within = matmul(along, inverse)
    lower = jnp.tril(within, -1)
    rotation = lower - adjoint(lower) + identity * (within - adjoint(within)) / 2
    rotated = matmul(basis, rotation)
    if linalg.is_square(basis):
        return basis, rotated
    return basis, rotated + matmul(change - matmul(basis, along), inverse)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _polar_factor(matrix: Array, rotation: bool) -> Array:
    basis, triangle = jnp.linalg.qr(scale(1 / linalg.largest_entry(matrix), matrix))
    left, _, right = jnp.linalg.svd(triangle)
    if rotation:
        # Reversing the least singular direction costs least (Kabsch 1976).
        sign = jnp.linalg.slogdet(matmul(basis, matmul(left, right))).sign
        left = left.at[..., -1].multiply(sign[..., None])
    return matmul(basis, matmul(left, right))


@_polar_factor.defjvp
def _polar_factor_jvp(
    rotation: bool, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    polar = _polar_factor(jax.lax.stop_gradient(*primals), rotation)
    return polar_derivative(polar, *primals, *tangents)
