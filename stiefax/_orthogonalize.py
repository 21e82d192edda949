"""Differentiable maps from any vectors to orthonormal ones."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from stiefax._linalg import adjoint, identity_like, inner, matmul, widen

# A pivot of fewer units of rounding than this is noise, not a direction.
_NOISE_ULPS = 16


def gram_schmidt(vectors: ArrayLike) -> Array:
    """Makes the columns of each matrix orthonormal, in order.

    The result is the Q of the QR factorisation whose R has a positive diagonal,
    so column j depends on the first j vectors alone. A vector that is zero, or in
    the span of those before it, gets an arbitrary direction orthogonal to the rest,
    and the gradient stays finite.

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
    return _orthonormal_basis(widen(vectors)).astype(vectors.dtype)


def polar_factor(vectors: ArrayLike) -> Array:
    """The nearest matrices with orthonormal columns; no column is favoured."""
    vectors = _checked(vectors)
    widened = widen(vectors)
    basis = _orthonormal_basis(widened)
    return matmul(basis, _square_polar(inner(basis, widened))).astype(vectors.dtype)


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


def _is_noise(value: Array, scale: Array) -> Array:
    limits = jnp.finfo(scale.dtype)
    return value <= jnp.maximum(_NOISE_ULPS * limits.eps * scale, limits.tiny**0.5)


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
    scale = jnp.max(jnp.abs(triangle), axis=-2, keepdims=True)
    vanishing = (identity != 0) & _is_noise(jnp.abs(triangle), scale)
    pivot = jnp.where(_is_noise(scale, scale), 1, scale).astype(triangle.dtype)
    inverse = solve_triangular(jnp.where(vanishing, pivot, triangle), identity)

    within = matmul(matmul(adjoint(basis), change), inverse)
    lower = jnp.tril(within, -1)
    rotation = lower - adjoint(lower) + identity * (within - adjoint(within)) / 2
    return basis, matmul(change, inverse) + matmul(basis, rotation - within)


@jax.custom_jvp
def _square_polar(matrix: Array) -> Array:
    left, _, right = jnp.linalg.svd(matrix)
    return matmul(left, right)


@_square_polar.defjvp
def _square_polar_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """Divides by sums of singular values, where the SVD's rule takes differences."""
    (matrix,), (change,) = primals, tangents
    left, values, right = jnp.linalg.svd(matrix)
    sums = values[..., :, None] + values[..., None, :]
    largest = values[..., :1, None]
    fallback = jnp.where(_is_noise(largest, largest), 1, largest)
    sums = jnp.where(_is_noise(sums, largest), fallback, sums).astype(matrix.dtype)
    rotated = matmul(inner(left, change), adjoint(right))
    rotation = (rotated - adjoint(rotated)) / sums
    return matmul(left, right), matmul(matmul(left, rotation), right)
