"""Small operations on batches of matrices; the one place that sets precision."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

Precision = Literal["highest", "mixed"]
_LAX_PRECISION = {
    "highest": jax.lax.Precision.HIGHEST,
    "mixed": jax.lax.Precision.DEFAULT,
}
# XLA's CPU code adds up narrower products term by term, which at 30,000×3 is wrong by
# 1e-5 and more. Zero columns send them to the kernel that sums in blocks.
_NARROWEST_BLOCKED = 4
_SHORT_SUM = 32
# On batches of matrices this small, a transposed copy beats the transposing kernel.
_SMALL = 16
# Beyond this many rows even the blocks' rounding can add up to 5e-6.
_LONG_SUM = 65_536


def is_half(dtype: DTypeLike) -> bool:
    return jnp.dtype(dtype) in (jnp.bfloat16, jnp.float16)


def working_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The dtype to compute in: half precision is widened to float32."""
    return jax.dtypes.canonicalize_dtype(jnp.float32 if is_half(dtype) else dtype)


def real_dtype(dtype: DTypeLike) -> jnp.dtype:
    return jnp.finfo(working_dtype(dtype)).dtype


def widen(values: ArrayLike) -> Array:
    values = jnp.asarray(values)
    return values.astype(working_dtype(values.dtype))


def epsilon(values: Array) -> float:
    return float(jnp.finfo(values.dtype).eps)


def real_scalar(value: ArrayLike, like: Array) -> Array:
    """A hyperparameter, which `optax.inject_hyperparams` may have made complex."""
    return jnp.real(value).astype(real_dtype(like.dtype))


def adjoint(matrix: Array) -> Array:
    return jnp.conj(matrix).mT


def sym(matrix: Array) -> Array:
    """The Hermitian part (M + Mᴴ)/2 of square matrices."""
    return (matrix + adjoint(matrix)) / 2


def skew(matrix: Array) -> Array:
    """The skew-Hermitian part (M − Mᴴ)/2 of square matrices."""
    return (matrix - adjoint(matrix)) / 2


def pad(matrix: Array, *, bottom: int = 0, left: int = 0, right: int = 0) -> Array:
    """Adds rows and columns of zeros."""
    return jnp.pad(matrix, [(0, 0)] * (matrix.ndim - 2) + [(0, bottom), (left, right)])


def _product(axes: str, left: Array, right: Array, precision: Precision) -> Array:
    return jnp.einsum(axes, left, right, precision=_LAX_PRECISION[precision])


def matmul(left: Array, right: Array, precision: Precision = "highest") -> Array:
    return _product("...ij,...jk->...ik", left, right, precision)


def inner(left: Array, right: Array, precision: Precision = "highest") -> Array:
    """leftᴴ·right, for matrices of the same rows."""
    (rows, height), width = left.shape[-2:], right.shape[-1]
    if left.ndim > 2 and _NARROWEST_BLOCKED <= rows <= _SMALL:
        return matmul(jax.lax.optimization_barrier(adjoint(left)), right, precision)
    if rows > _SHORT_SUM and max(height, width) < _NARROWEST_BLOCKED:
        left, right = (pad(x, right=_NARROWEST_BLOCKED - 1) for x in (left, right))
        return inner(left, right, precision)[..., :height, :width]
    return _product("...ji,...jk->...ik", jnp.conj(left), right, precision)


def identity_like(matrix: Array) -> Array:
    """The p×p identity, with as many axes as a batch of n×p matrices."""
    identity = jnp.eye(matrix.shape[-1], dtype=matrix.dtype)
    return jax.lax.broadcast_to_rank(identity, matrix.ndim)


def gram_error(matrix: Array, gram: Array | None = None) -> Array:
    """XᴴX − I at full precision. `gram` is XᴴX, if the caller has it."""
    identity = identity_like(matrix)
    error = (inner(matrix, matrix) if gram is None else gram) - identity
    if matrix.shape[-2] <= _LONG_SUM:
        return error
    # Squares rounded to a common grid add up exactly, and what is left over is small.
    squares, grid = squared(matrix), 2 * epsilon(matrix)
    coarse = jnp.round(squares / grid) * grid
    diagonal = (jnp.sum(coarse, -2) - 1) + jnp.sum(squares - coarse, -2)
    return jnp.where(identity != 0, diagonal[..., None].astype(error.dtype), error)


def polish(matrix: Array) -> Array:
    """One Newton–Schulz turn, which removes a factorisation's rounding."""
    return matrix - matmul(matrix, gram_error(matrix) / 2)


def is_square(matrix: Array) -> bool:
    return matrix.shape[-2] == matrix.shape[-1]


def scale(factor: ArrayLike, matrix: Array) -> Array:
    """Multiplies by one factor, or by one for each matrix."""
    factor = jnp.asarray(factor).astype(matrix.dtype)
    return (factor[..., None, None] if factor.ndim else factor) * matrix


def squared(values: Array) -> Array:
    return jnp.real(values * jnp.conj(values))


def squared_norm(matrix: Array) -> Array:
    return jnp.sum(squared(matrix), axis=(-2, -1))


def safe_sqrt(values: Array) -> Array:
    """The square root, with a derivative of zero at zero."""
    zero = values == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, values)))


def norm(matrix: Array) -> Array:
    """The Frobenius norm of each matrix, differentiable at zero."""
    return safe_sqrt(squared_norm(matrix))


def largest_entry(matrix: Array, columns: slice = slice(None)) -> Array:
    # Slicing after the first maximum spares a copy.
    return jnp.max(jnp.max(jnp.abs(matrix), axis=-2)[..., columns], axis=-1)
