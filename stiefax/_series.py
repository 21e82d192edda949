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


def approach_manifold(point: Array) -> Array:
    """The polar factor of tall matrices of any scale, by Newton–Schulz iterations.

    Derivatives pass through as if the correction were constant.
    """
    fixed = jax.lax.stop_gradient(point)
    epsilon = _linalg.epsilon(point)
    # Singular values must start at or below 1. Each turn multiplies the small ones
    # by 1.5, and the trace of identity gives zero columns one to grow from.
    largest = _linalg.largest_entry(fixed)
    start = scale(1 / jnp.where(largest > 0, largest, 1), fixed)
    start = scale(1 / jnp.maximum(_linalg.norm(start), 1), start)
    identity = jnp.eye(*point.shape[-2:], dtype=point.dtype)
    start += epsilon**2 * jax.lax.broadcast_to_rank(identity, point.ndim)
    most_turns = 4 * jnp.finfo(point.dtype).nmant

    def unfinished(carry: tuple[int, Array, Array]) -> Array:
        count, _, squared_error = carry
        return jnp.any(squared_error > epsilon) & (count < most_turns)

    def turn(carry: tuple[int, Array, Array]) -> tuple[int, Array, Array]:
        count, estimate, _ = carry
        error = _linalg.gram_error(estimate)
        return count + 1, estimate - matmul(estimate, error / 2), squared_norm(error)

    polar = jax.lax.while_loop(unfinished, turn, (0, start, jnp.ones_like(largest)))[1]
    return polar + (point - fixed)
