"""Returns points to the manifold, by the Newton–Schulz iteration X ← X − X(XᴴX − I)/2.

The iteration converges to the polar factor. `reorthonormalize` runs it before a step,
and `add_and_correct` after one. Each is a loop that takes no iteration at all unless
some matrix of the batch needs one.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stiefax._base import gram, linalg, matrix_units
from stiefax._base.dither import inner, matmul
from stiefax._base.linalg import adjoint, norm, scale
from stiefax._base.matrix_units import Precision
from stiefax._step import orthogonalize

# The drift is estimated along this many random directions. The estimate is then ten
# times too low with a probability of 2e-4, by the χ² distribution.
_PROBES = 4
# Steps leave a drift of about √p machine epsilons. A drift an order of magnitude above
# that means that something else has moved the point.
_DISTURBED_EPSILONS = 12
# The error that a step may leave beside that of its Gram matrix, in machine epsilons.
# In float32 it is 1.9e-6, and the Gram matrix's is up to 2.5e-6, of the promised 5e-6.
_ALLOWED_EPSILONS = 16

# The iteration's number, which matrices are still active, the points, and one more
# array that each loop uses in its own way.
_Carry = tuple[int, Array, Array, Array]


def tolerance(leaf: Array) -> float:
    """The largest drift that rounding explains, for a leaf of this shape and dtype."""
    # A half-precision leaf is an accurate point that was rounded once.
    epsilons = 1 if linalg.is_half(leaf.dtype) else _DISTURBED_EPSILONS
    return epsilons * linalg.epsilon(leaf) * leaf.shape[-1] ** 0.5


def needs_correction(
    factor: Array, length: Array, normal: Array, roundoff: float
) -> Array:
    """Whether a step may have left too much of the error in X + D.

    Args:
      factor: by which the step was shortened after H had been measured.
      length: a bound on the step's spectral norm.
      normal: the same for the normal component that its projection removed.
      roundoff: the u of its products.
    """
    # Three things keep a share of the error: shortening the step, which scaled H as
    # well; the higher-order terms of a long step; and a large normal component, whose
    # projection was inexact in proportion to the drift.
    kept = jnp.maximum(1 - factor**2, length * jnp.maximum(1, normal / 2))
    # The error is the drift of X, which this test holds to twice the allowance, and
    # what rounded operands put into D.
    allowed = _ALLOWED_EPSILONS * linalg.epsilon(kept)
    return kept * (2 * allowed + roundoff * (length + normal)) > allowed


def reorthonormalize(point: Array, tolerance: float) -> tuple[Array, Array]:
    """Replaces each matrix whose drift exceeds the tolerance by its polar factor.

    Returns:
      The matrices, and the drift ‖XᴴX − I‖_F that each one had.
    """
    estimate = _estimate_drift(jax.lax.stop_gradient(point))
    disturbed = ~(estimate <= tolerance)
    restored, drift = _polar_factor(point, disturbed)
    drift = jnp.where(disturbed, drift, estimate)
    # Huge entries overflow the Gram matrix, but the state must stay finite.
    largest_float = jnp.finfo(drift.dtype).max
    return restored, jnp.nan_to_num(drift, nan=largest_float, posinf=largest_float)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def add_and_correct(
    point: Array, change: Array, chosen: Array, precision: Precision
) -> Array:
    """point + change, with the orthogonality error removed from the chosen matrices.

    The loop carries the two terms apart. When no matrix is chosen, the compiler can
    then fuse their sum with whatever follows, which saves a pass over memory.
    """

    def iterate(carry: _Carry) -> _Carry:
        count, active, point, change = carry
        point += change
        error = jnp.where(active[..., None, None], gram.error(point), 0)
        change = matmul(point, error / -2, precision)
        return count + 1, _needs_another_iteration(error, precision), point, change

    _, _, point, change = jax.lax.while_loop(
        _unfinished, iterate, (0, chosen, point, change)
    )
    return point + change


@add_and_correct.defjvp
def _add_and_correct_jvp(
    precision: Precision, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """The correction only removes rounding errors, so the derivative is the sum's."""
    point, change, chosen = jax.lax.stop_gradient(primals)
    # This is zero, but it gives the result the sum's higher derivatives too.
    zero = (primals[0] - point) + (primals[1] - change)
    corrected = add_and_correct(point, change, chosen, precision)
    return corrected + zero, tangents[0] + tangents[1]


def _estimate_drift(point: Array) -> Array:
    """‖XᴴX − I‖_F along a few fixed directions, without an n·p² product."""
    columns = point.shape[-1]
    if columns <= 2 * _PROBES:
        # The two products of the estimate would cost as much as the Gram matrix.
        return norm(inner(point, point) - linalg.identity_like(point))
    probes = jnp.asarray(_probes(columns).T, point.dtype)
    # A CPU multiplies by the probes twice as fast when they are rows.
    rows = matmul(probes, adjoint(point))
    images = inner(adjoint(rows), point)
    return norm(images - jax.lax.broadcast_to_rank(probes, point.ndim))


def _probes(columns: int) -> np.ndarray:
    # RandomState's stream is frozen, so results do not depend on NumPy's version.
    directions = np.random.RandomState(0).standard_normal((columns, _PROBES))
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def _unfinished(carry: _Carry) -> Array:
    count, active, point, _ = carry
    # An iteration multiplies small singular values by 1.5, and none starts far below
    # ε². Four iterations for each bit of the mantissa take those to 1.
    return jnp.any(active) & (count < 4 * jnp.finfo(point.dtype).nmant)


def _needs_another_iteration(error: Array, precision: Precision = "highest") -> Array:
    """An iteration leaves ¾ of the error's square, and u of the error. NaN gives no."""
    roundoff = matrix_units.unit_roundoff(error.dtype, precision)
    size, epsilon = norm(error), linalg.epsilon(error)
    return size * (size + roundoff / (_ALLOWED_EPSILONS / 2)) > epsilon


@jax.custom_jvp
def _polar_factor(point: Array, chosen: Array) -> tuple[Array, Array]:
    """The polar factors of the chosen matrices, and their drift before the loop."""

    def iterate(carry: _Carry) -> _Carry:
        count, active, point, drift = carry
        error = gram.error(point)
        drift = jnp.where(count == 0, norm(error), drift)
        # A drift below 1 puts all singular values in (0, √2), where this converges.
        far = (count == 0) & ~(drift < 1)
        corrected = point - matmul(point, error / 2)
        corrected = jnp.where(far[..., None, None], _normalized(point), corrected)
        point = jnp.where(active[..., None, None], corrected, point)
        return count + 1, active & (far | _needs_another_iteration(error)), point, drift

    unknown = jnp.zeros_like(chosen, linalg.real_dtype(point.dtype))
    return jax.lax.while_loop(_unfinished, iterate, (0, chosen, point, unknown))[2:]


def _normalized(point: Array) -> Array:
    """Scales the singular values to at most 1, and makes those that are 0 tiny."""
    rows, columns = point.shape[-2:]
    shift = linalg.epsilon(point) * jnp.eye(rows, columns, dtype=point.dtype)
    scaled = scale(1 / linalg.largest_entry(point), point)
    shifted = scaled + jax.lax.broadcast_to_rank(shift, point.ndim)
    return shifted / (rows * columns) ** 0.5


@_polar_factor.defjvp
def _polar_factor_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Applies to every matrix, since one that was perturbed would then be chosen."""
    polar, drift = _polar_factor(*jax.lax.stop_gradient(primals))
    polar, change = orthogonalize.polar_derivative(polar, primals[0], tangents[0])
    return (polar, drift), (change, jnp.zeros_like(drift))
