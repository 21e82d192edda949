"""An inverse and a polar factor by matrix products alone.

Products shard and batch where factorisations gather and serialise. Each loop stops
when every matrix is done or NaN, and after a fixed number of turns at the latest.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from stiefax import _linalg
from stiefax._linalg import Precision, matmul, scale, squared_norm
from stiefax._orthogonalize import polar_factor

# Enough for ‖R‖₂ ≤ ¾ in float64.
_MOST_DOUBLINGS = 8


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def geometric_series(ratio: Array, tolerance: float, precision: Precision) -> Array:
    """R + R² + … = (I − R)⁻¹ − I, until the next term is below the tolerance.

    It multiplies out (I + R)(I + R²)(I + R⁴)…, so two products double the order.
    """

    def unfinished(carry: tuple[int, Array, Array]) -> Array:
        count, _, power = carry
        return jnp.any(squared_norm(power) > tolerance) & (count < _MOST_DOUBLINGS)

    def double(carry: tuple[int, Array, Array]) -> tuple[int, Array, Array]:
        count, total, power = carry
        power = matmul(power, power, precision)
        return count + 1, total + power + matmul(total, power, precision), power

    return jax.lax.while_loop(unfinished, double, (0, ratio, ratio))[1]


@geometric_series.defjvp
def _geometric_series_jvp(
    tolerance: float,
    precision: Precision,
    primals: tuple[Array],
    tangents: tuple[Array],
) -> tuple[Array, Array]:
    total = geometric_series(*primals, tolerance, precision)
    inverse = _linalg.identity_like(total) + total
    return total, matmul(matmul(inverse, *tangents, precision), inverse, precision)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def approach_manifold(
    matrix: Array, columns: int, chosen: Array, largest: Array
) -> Array:
    """Replaces leading columns by their polar factor, by Newton–Schulz iterations.

    It works in place, on the chosen matrices of a batch. `largest` is the largest
    magnitude in each one's leading columns.
    """
    epsilon = _linalg.epsilon(matrix)
    chosen = chosen[..., None, None]
    # Singular values must start at or below 1. Each turn multiplies the small ones by
    # 1.5, and the identity, at the level of rounding, gives zeros one to grow from.
    unit = (matrix.shape[-2] * columns) ** -0.5
    row, column = (
        jax.lax.broadcasted_iota(jnp.int32, matrix.shape, matrix.ndim - axis)
        for axis in (2, 1)
    )
    start = scale(unit / jnp.where(largest > 0, largest, 1), matrix)
    start += jnp.where(row == column, epsilon * unit, 0)
    matrix = jnp.where(chosen & (column < columns), start, matrix)
    extra = matrix.shape[-1] - columns

    def unfinished(carry: tuple[int, Array, Array]) -> Array:
        count, _, squared_error = carry
        most_turns = 4 * jnp.finfo(matrix.dtype).nmant
        return jnp.any(squared_error > epsilon) & (count < most_turns)

    def turn(carry: tuple[int, Array, Array]) -> tuple[int, Array, Array]:
        count, matrix, _ = carry
        # Multiplying the whole matrix spares a copy of its leading columns.
        point, gram = matrix[..., :columns], _linalg.inner(matrix, matrix)
        error = _linalg.gram_error(point, gram[..., :columns, :columns])
        error = jnp.where(chosen, error, 0)
        excess = matmul(matrix, _linalg.pad(error / 2, bottom=extra))
        matrix -= _linalg.pad(excess, right=extra)
        return count + 1, matrix, squared_norm(error)

    return jax.lax.while_loop(unfinished, turn, (0, matrix, jnp.ones_like(largest)))[1]


@approach_manifold.defjvp
def _approach_manifold_jvp(
    columns: int, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """The polar factor's derivative, since a loop of unknown length has no reverse."""
    matrix, chosen, largest = primals

    def by_factorisation(matrix: Array) -> Array:
        point = matrix[..., :columns]
        polar = polar_factor(scale(1 / jnp.where(largest > 0, largest, 1), point))
        point = jnp.where(chosen[..., None, None], polar, point)
        return jnp.concatenate([point, matrix[..., columns:]], axis=-1)

    _, change = jax.jvp(by_factorisation, (matrix,), tangents[:1])
    return approach_manifold(matrix, columns, chosen, largest), change
