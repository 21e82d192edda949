"""Notices a point that is off the manifold, and takes it to its polar factor."""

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
    mended, drift = _polar_factor(point, disturbed, "highest")
    drift = jnp.where(disturbed, drift, estimate)
    # Huge entries overflow the Gram matrix, but the state must stay finite.
    limit = jnp.finfo(drift.dtype).max
    return mended, jnp.nan_to_num(drift, nan=limit, posinf=limit)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def polish(point: Array, chosen: Array, precision: Precision) -> Array:
    """Removes the rounding errors of the chosen points."""
    return _newton_schulz(point, chosen, precision)[0]


@polish.defjvp
def _polish_jvp(
    precision: Precision, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Rounding errors have no derivative."""
    point, chosen = primals
    constant = jax.lax.stop_gradient(point)
    return (point - constant) + polish(constant, chosen, precision), tangents[0]


def _estimate_drift(point: Array) -> Array:
    """‖XᴴX − I‖_F along a few fixed directions, without a large product."""
    *batch, _, columns = point.shape
    if columns <= 2 * _PROBES:
        return norm(inner(point, point) - linalg.identity_like(point))
    # RandomState's stream is frozen, so results do not depend on NumPy's version.
    directions = np.random.RandomState(0).standard_normal((columns, _PROBES))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    probes = jnp.asarray(directions, point.dtype)
    probes = jnp.broadcast_to(probes, (*batch, *probes.shape))
    return norm(inner(matmul(point, probes), point) - probes.mT)


def _newton_schulz(
    point: Array, chosen: Array, precision: Precision
) -> tuple[Array, Array]:
    """Turns X ← X − X(XᴴX − I)/2 until the chosen points are done; none, if none is.

    It also gives the drift that the first turn found.
    """
    epsilon = linalg.epsilon(point)
    # A turn multiplies small singular values by 1.5, and none starts far below ε².
    most_turns = 4 * jnp.finfo(point.dtype).nmant

    def unfinished(carry: _Carry) -> Array:
        count, _, active, _ = carry
        return jnp.any(active) & (count < most_turns)

    def turn(carry: _Carry) -> _Carry:
        count, point, active, first_drift = carry
        error = gram.error(point)
        drift = norm(error)
        turned = point - matmul(point, error / 2, precision)
        far = (count == 0) & ~(drift < 1)
        turned = jnp.where(far[..., None, None], _within_reach(point), turned)
        point = jnp.where(active[..., None, None], turned, point)
        # A turn leaves ¾ of the drift's square. NaN ends the loop too.
        active &= far | (drift**2 > epsilon)
        return count + 1, point, active, jnp.where(count == 0, drift, first_drift)

    start = 0, point, chosen, jnp.zeros_like(chosen, linalg.real_dtype(point.dtype))
    _, point, _, drift = jax.lax.while_loop(unfinished, turn, start)
    return point, drift


def _within_reach(point: Array) -> Array:
    """Scales the singular values to 1 at most, and gives zeros one to grow from."""
    rows, columns = point.shape[-2:]
    seed = linalg.epsilon(point) * jnp.eye(rows, columns, dtype=point.dtype)
    scaled = scale(1 / linalg.largest_entry(point), point)
    return (scaled + jax.lax.broadcast_to_rank(seed, point.ndim)) / (
        rows * columns
    ) ** 0.5


_polar_factor = jax.custom_jvp(_newton_schulz, nondiff_argnums=(2,))


@_polar_factor.defjvp
def _polar_factor_jvp(
    precision: Precision, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """The polar factor's, also where none was needed: any change off it would be."""
    point, chosen = primals
    polar, drift = _newton_schulz(jax.lax.stop_gradient(point), chosen, precision)
    polar, change = orthogonalize.polar_derivative(polar, point, tangents[0])
    return (polar, drift), (change, jnp.zeros_like(drift))
