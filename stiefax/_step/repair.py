"""Takes points to their polar factors, by turns of X ← X − X(XᴴX − I)/2.

`mend` is for before a step and `polish` for after it. Each is a loop that does not
turn at all unless some matrix needs it.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stiefax._base import gram, linalg
from stiefax._base.linalg import Precision, inner, matmul, norm, scale
from stiefax._step import orthogonalize

# Along this many directions, an estimate is rarely (2e-4) ten times too low.
_PROBES = 4
# Steps leave a drift of about one rounding times √p; this much is a disturbance.
_DISTURBED_ULPS = 12
# Rounded products leave more drift than this only on very large, long steps.
_MIXED_DRIFT = 0.05

_Carry = tuple[int, Array, Array, Array]


def tolerance(leaf: Array, precision: Precision) -> float:
    """The largest drift that rounding explains, for a leaf of this shape and dtype."""
    ulps = 1 if linalg.is_half(leaf.dtype) else _DISTURBED_ULPS
    rounding = ulps * linalg.epsilon(leaf) * leaf.shape[-1] ** 0.5
    return rounding if precision == "highest" else max(rounding, _MIXED_DRIFT)


def mend(point: Array, tolerance: float) -> tuple[Array, Array]:
    """Replaces the disturbed points. It also gives each one's drift ‖XᴴX − I‖_F."""
    estimate = _estimate_drift(jax.lax.stop_gradient(point))
    disturbed = ~(estimate <= tolerance)
    mended, drift = _polar_factor(point, disturbed)
    drift = jnp.where(disturbed, drift, estimate)
    # Huge entries overflow the Gram matrix, but the state must stay finite.
    limit = jnp.finfo(drift.dtype).max
    return mended, jnp.nan_to_num(drift, nan=limit, posinf=limit)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def polish(point: Array, change: Array, chosen: Array, precision: Precision) -> Array:
    """point + change, with its rounding errors removed from the chosen matrices.

    Keeping the two apart spares a pass over memory when none is chosen.
    """

    def turn(carry: _Carry) -> _Carry:
        count, active, point, change = carry
        point += change
        error = jnp.where(active[..., None, None], gram.error(point), 0)
        return count + 1, _is_large(error), point, matmul(point, error / -2, precision)

    _, _, point, change = jax.lax.while_loop(
        _unfinished, turn, (0, chosen, point, change)
    )
    return point + change


@polish.defjvp
def _polish_jvp(
    precision: Precision, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """Rounding errors have no derivative."""
    point, change, chosen = jax.lax.stop_gradient(primals)
    moving = (primals[0] - point) + (primals[1] - change)
    return polish(point, change, chosen, precision) + moving, tangents[0] + tangents[1]


def _estimate_drift(point: Array) -> Array:
    """‖XᴴX − I‖_F along a few fixed directions, without a large product."""
    columns = point.shape[-1]
    if columns <= 2 * _PROBES:
        return norm(inner(point, point) - linalg.identity_like(point))
    probes = jnp.asarray(_probes(columns), point.dtype)
    images = inner(point, matmul(point, probes))
    return norm(images - jax.lax.broadcast_to_rank(probes, point.ndim))


def _probes(columns: int) -> np.ndarray:
    # RandomState's stream is frozen, so results do not depend on NumPy's version.
    directions = np.random.RandomState(0).standard_normal((columns, _PROBES))
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def _unfinished(carry: _Carry) -> Array:
    count, active, point, _ = carry
    # A turn multiplies small singular values by 1.5, and none starts far below ε².
    return jnp.any(active) & (count < 4 * jnp.finfo(point.dtype).nmant)


def _is_large(error: Array) -> Array:
    """Whether a turn, which leaves ¾ of its square, is not enough. False for NaN."""
    return linalg.squared_norm(error) > linalg.epsilon(error)


@jax.custom_jvp
def _polar_factor(point: Array, chosen: Array) -> tuple[Array, Array]:
    """That of the chosen points, and the drift that the first turn found."""

    def turn(carry: _Carry) -> _Carry:
        count, active, point, drift = carry
        error = gram.error(point)
        drift = jnp.where(count == 0, norm(error), drift)
        far = (count == 0) & ~(drift < 1)
        turned = point - matmul(point, error / 2)
        turned = jnp.where(far[..., None, None], _within_reach(point), turned)
        point = jnp.where(active[..., None, None], turned, point)
        return count + 1, active & (far | _is_large(error)), point, drift

    unknown = jnp.zeros_like(chosen, linalg.real_dtype(point.dtype))
    return jax.lax.while_loop(_unfinished, turn, (0, chosen, point, unknown))[2:]


def _within_reach(point: Array) -> Array:
    """Scales the singular values to 1 at most, and gives zeros one to grow from."""
    rows, columns = point.shape[-2:]
    seed = linalg.epsilon(point) * jnp.eye(rows, columns, dtype=point.dtype)
    scaled = scale(1 / linalg.largest_entry(point), point)
    return (scaled + jax.lax.broadcast_to_rank(seed, point.ndim)) / (
        rows * columns
    ) ** 0.5


@_polar_factor.defjvp
def _polar_factor_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """For every point, since any that left the manifold would be chosen."""
    polar, drift = _polar_factor(*jax.lax.stop_gradient(primals))
    polar, change = orthogonalize.polar_derivative(polar, primals[0], tangents[0])
    return (polar, drift), (change, jnp.zeros_like(drift))
