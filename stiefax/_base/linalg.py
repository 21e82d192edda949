"""Small operations on batches of matrices."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from stiefax._base import matrix_units, xla
from stiefax._base.matrix_units import Precision

# The error of a running sum grows with its length, so a long sum is split into blocks.
# XLA's CPU kernels for up to three columns are no slower with short blocks. Wider
# products get long ones, since each block's result takes p×p entries of memory.
_NARROW = 3
_NARROW_BLOCK = 64
_WIDE_BLOCK = 4096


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
    """A hyperparameter as a real number. `inject_hyperparams` may make it complex."""
    return jnp.real(value).astype(real_dtype(like.dtype))


def adjoint(matrix: Array) -> Array:
    return jnp.conj(matrix).mT


def sym(matrix: Array) -> Array:
    """The Hermitian part (M + Mᴴ)/2 of square matrices."""
    return (matrix + adjoint(matrix)) / 2


def skew(matrix: Array) -> Array:
    """The skew-Hermitian part (M − Mᴴ)/2 of square matrices."""
    return (matrix - adjoint(matrix)) / 2


def _product(axes: str, left: Array, right: Array, precision: Precision) -> Array:
    asked = matrix_units.lax_precision(right.dtype, precision)
    return jnp.einsum(axes, left, right, precision=asked)


def matmul(left: Array, right: Array, precision: Precision = "highest") -> Array:
    def plain(left: Array, right: Array) -> Array:
        return _product("...ij,...jk->...ik", left, right, precision)

    return xla.maybe_entrywise(plain, left, right)


def split_matmul(left: Array, right: Array) -> Array:
    """left·right from three products on matrix units, to 3·2⁻¹⁶ of |left|·|right|.

    Each operand is split into a part that is never rounded, and a rest that is 2⁻⁸ of
    it at most. The product of the two rests is left out.
    """
    left_high, right_high = map(matrix_units.never_rounded, (left, right))
    rests = matmul(left_high, right - right_high, "mixed")
    rests += matmul(left - left_high, right_high, "mixed")
    return matmul(left_high, right_high, "mixed") + rests


def inner(
    left: Array,
    right: Array,
    precision: Precision = "highest",
    add: Callable[[Array, int], Array] | None = None,
    longest: int = _WIDE_BLOCK,
) -> Array:
    """leftᴴ·right, for matrices of the same rows.

    A sum of more than twice `longest` terms is taken in blocks of at most that many,
    which `add(blocks, axis)` or `jnp.sum` adds up.
    """

    def plain(left: Array, right: Array) -> Array:
        return _product("...ji,...jk->...ik", left, right, precision)

    left, rows = jnp.conj(left), left.shape[-2]
    narrow = max(left.shape[-1], right.shape[-1]) <= _NARROW
    longest = _NARROW_BLOCK if narrow else min(longest, _WIDE_BLOCK)
    if rows <= 2 * longest:
        return xla.maybe_transposed(
            plain, functools.partial(matmul, precision=precision), left, right
        )
    shard = rows // shards(left)
    fewest = math.ceil(shard / longest)
    # Blocks that divide the rows need no padded copy.
    count = next((x for x in range(fewest, 2 * fewest) if shard % x == 0), fewest)
    block = math.ceil(shard / count)
    blocks = plain(in_blocks(left, block), in_blocks(right, block))
    return jnp.sum((add or jnp.sum)(blocks, -3), axis=-3)


def shards(array: Array, axis: int = -2) -> int:
    """A multiple of any number of shards into which its mesh can split this axis."""
    return math.gcd(array.shape[axis], xla.device_count(array))


def in_blocks(array: Array, block: int, axis: int = -2) -> Array:
    """Splits an axis into (shards, blocks, block), so that no block spans two devices.

    Zeros fill each shard's last block.
    """
    axis, count = axis % array.ndim, shards(array, axis)
    before, after = array.shape[:axis], array.shape[axis + 1 :]
    padding = [(0, 0)] * (array.ndim + 1)
    padding[axis + 1] = 0, -(array.shape[axis] // count) % block
    padded = jnp.pad(array.reshape(*before, count, -1, *after), padding)
    return padded.reshape(*before, count, -1, block, *after)


def identity_like(matrix: Array) -> Array:
    """The p×p identity, with as many axes as a batch of n×p matrices."""
    identity = jnp.eye(matrix.shape[-1], dtype=matrix.dtype)
    return jax.lax.broadcast_to_rank(identity, matrix.ndim)


def is_square(matrix: Array) -> bool:
    return matrix.shape[-2] == matrix.shape[-1]


def scale(factor: ArrayLike, matrix: Array) -> Array:
    """Multiplies by one factor, or by one for each matrix."""
    factor = jnp.asarray(factor).astype(matrix.dtype)
    return (factor[..., None, None] if factor.ndim else factor) * matrix


def squared(values: Array) -> Array:
    return jnp.real(values * jnp.conj(values))


def squared_norm(matrix: Array) -> Array:
    """Of each matrix, or of one vector."""
    if matrix.ndim == 1:
        return jnp.sum(squared(matrix))
    return xla.reduce_entries(jnp.add, squared(matrix))


def safe_sqrt(values: Array) -> Array:
    """The square root, with a derivative of zero at zero."""
    zero = values == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, values)))


def norm(matrix: Array) -> Array:
    """The Frobenius norm of each matrix, differentiable at zero."""
    return safe_sqrt(squared_norm(matrix))


def largest_entry(*matrices: Array) -> Array:
    """The largest magnitude for each index of a batch, as a safe constant divisor."""
    magnitudes = map(jnp.abs, jax.lax.stop_gradient(matrices))
    largest = functools.reduce(
        jnp.maximum, (xla.reduce_entries(jnp.maximum, each) for each in magnitudes)
    )
    return safe_divisor(largest)


def safe_divisor(largest: Array) -> Array:
    tiny = jnp.finfo(largest.dtype).tiny
    return jnp.where(largest == 0, 1, jnp.clip(largest, tiny, 1 / tiny))


def norms_at_any_scale(*matrices: Array) -> list[Array]:
    """Frobenius norms, even if the squares of the entries overflow or underflow.

    They share one scale, so a norm that is below 1e-19 of another may come out as 0.
    """
    largest = largest_entry(*matrices)
    unit = 1 / largest
    return [largest * norm(scale(unit, matrix)) for matrix in matrices]
