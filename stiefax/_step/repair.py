"""Returns points to the manifold, by the Newton–Schulz iteration X ← X − X(XᴴX − I)/2.

The iteration converges to the polar factor. `reorthonormalize` runs it before a step,
and `add_and_correct` after one. Each is a loop that takes no iteration at all unless
some matrix of the batch needs one. Where products round, every matrix does.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stiefax._base import gram, linalg
from stiefax._base.linalg import adjoint, inner, matmul, norm, scale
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

# Computes XᴴX − I: one of the functions in `gram`.
Measure = Callable[[Array], Array]
# The iteration's number, which matrices are still active, the points, and one more
# array that each loop uses in its own way.
_Carry = tuple[int, Array, Array, Any]


def tolerance(leaf: Array) -> float:
    """The largest drift that rounding explains, for a leaf of this shape and dtype."""
    # A half-precision leaf is an accurate point that was rounded once.
    epsilons = 1 if linalg.is_half(leaf.dtype) else _DISTURBED_EPSILONS
    return epsilons * linalg.epsilon(leaf) * leaf.shape[-1] ** 0.5


def needs_correction(factor: Array, size: Array, normal: Array) -> Array:
    """Whether a step of exact products may have kept too much of the drift.

    Args:
      factor: by which the step was shortened after H had been measured.
      size: of the step.
      normal: the size of the normal component that its projection removed.
    """
    # Three things keep a share of the drift: shortening the step, which scaled H as
    # well; the higher-order terms of a long step; and a large normal component, whose
    # projection was inexact in proportion to the drift. If that share is a half at
    # most, the drift stays below twice the rounding of one step.
    return jnp.maximum(1 - factor**2, size * jnp.maximum(1, normal / 2)) > 0.5


def reorthonormalize(
    point: Array, tolerance: float, measure: Measure = gram.error
) -> tuple[Array, Array]:
    """Replaces each matrix whose drift exceeds the tolerance by its polar factor.

    Returns:
      The matrices, and the drift ‖XᴴX − I‖_F that each one had.
    """
    squared = linalg.squared_norm(_probed_error(jax.lax.stop_gradient(point)))
    disturbed = ~(squared <= tolerance**2)
    restored, drift = land(point, disturbed, measure)
    # Huge entries overflow the Gram matrix, but the state must stay finite.
    drift = jnp.where(disturbed, drift, jnp.sqrt(squared))
    return restored, jnp.fmin(drift, jnp.finfo(drift.dtype).max)


def _with_derivative_of_sum(function: Callable[..., Array]) -> Callable[..., Array]:
    """A correction only removes rounding errors, so its derivative is the sum's."""
    corrected = jax.custom_jvp(function)

    @corrected.defjvp
    def jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
        point, change, *others = jax.lax.stop_gradient(primals)
        # This is zero, but it gives the result the sum's higher derivatives too.
        zero = (primals[0] - point) + (primals[1] - change)
        return corrected(point, change, *others) + zero, tangents[0] + tangents[1]

    return corrected


@_with_derivative_of_sum
def add_and_correct(point: Array, change: Array, chosen: Array) -> Array:
    """point + change, with the orthogonality error removed from the chosen matrices.

    The loop carries the two terms apart. When no matrix is chosen, the compiler can
    then fuse their sum with whatever follows, which saves a pass over memory.
    """

    def iterate(carry: _Carry) -> _Carry:
        count, active, point, change = carry
        point += change
        half = jnp.where(active[..., None, None], gram.error(point) / -2, 0)
        return count + 1, _is_unfinished(2 * norm(half)), point, matmul(point, half)

    *_, point, change = jax.lax.while_loop(
        _goes_on, iterate, (0, chosen, point, change)
    )
    return point + change


@_with_derivative_of_sum
@jax.named_scope("correction")
def add_and_correct_rounded(point: Array, change: Array) -> Array:
    """The same for every matrix, by products that may round their operands."""

    def iterate(carry: _Carry) -> _Carry:
        count, active, point, _ = carry
        error = jnp.where(active[..., None, None], gram.error(point), 0)
        size = norm(error)
        # A step that is all rounding error may end far away. Divided by its norm, H
        # changes each singular value by a half at most, so the iteration converges.
        point += linalg.split_matmul(point, scale(-0.5 / jnp.maximum(size, 1), error))
        # docs/maths.md derives this bound on the error that is left.
        left = size * (0.75 * size + 2**-14 * point.shape[-1] ** 0.5)
        return count + 1, left > _ALLOWED_EPSILONS * linalg.epsilon(size), point, None

    every = jnp.ones_like(point[..., 0, 0] + change[..., 0, 0], bool)
    return jax.lax.while_loop(_goes_on, iterate, (0, every, point + change, None))[2]


def _probed_error(point: Array) -> Array:
    """XᴴX − I along a few fixed directions, which keeps its Frobenius norm roughly."""
    columns = point.shape[-1]
    if columns <= 2 * _PROBES:
        # The two products of the estimate would cost as much as the Gram matrix.
        return gram.plain_error(point)
    probes = jnp.asarray(_probes(columns).T, point.dtype)
    # A CPU multiplies by the probes twice as fast when they are rows.
    rows = matmul(probes, adjoint(point))
    images = inner(adjoint(rows), point)
    return images - jax.lax.broadcast_to_rank(probes, point.ndim)


def _probes(columns: int) -> np.ndarray:
    # RandomState's stream is frozen, so results do not depend on NumPy's version.
    directions = np.random.RandomState(0).standard_normal((columns, _PROBES))
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def _goes_on(carry: _Carry) -> Array:
    count, active, point, _ = carry
    # An iteration multiplies small singular values by 1.5, and none starts far below
    # ε². Four iterations for each bit of the mantissa take those to 1.
    return jnp.any(active) & (count < 4 * jnp.finfo(point.dtype).nmant)


def _is_unfinished(error: Array) -> Array:
    """An iteration leaves ¾ of the error's square. NaN counts as finished."""
    return error**2 > linalg.epsilon(error)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def land(point: Array, chosen: Array, measure: Measure) -> tuple[Array, Array]:
    """The polar factors of the chosen matrices, from anywhere, and their drift."""

    def iterate(carry: _Carry) -> _Carry:
        count, active, point, drift = carry
        error = measure(point)
        size = norm(error)
        # A drift below 1 puts all singular values in (0, √2), where this converges. The
        # margin is for a zero column, whose drift of 1 may be rounded down.
        far = (count == 0) & ~(size < 0.9)
        corrected = point - matmul(point, error) / 2
        corrected = jnp.where(far[..., None, None], _normalized(point, size), corrected)
        point = jnp.where(active[..., None, None], corrected, point)
        drift = jnp.where(count == 0, size, drift)
        return count + 1, active & (far | _is_unfinished(size)), point, drift

    unknown = jnp.zeros_like(chosen, linalg.real_dtype(point.dtype))
    return jax.lax.while_loop(_goes_on, iterate, (0, chosen, point, unknown))[2:]


def _normalized(point: Array, drift: Array) -> Array:
    """Scales the singular values to at most 1, and makes those that are 0 tiny."""
    rows, columns = point.shape[-2:]
    largest = linalg.largest_entry(point)
    shift = linalg.epsilon(point) * jnp.eye(rows, columns, dtype=point.dtype)
    shifted = scale(1 / largest, point) + jax.lax.broadcast_to_rank(shift, point.ndim)
    # The first bound on the spectral norm is the tighter one near the manifold.
    bound = jnp.fmin(jnp.sqrt(1 + drift) / largest, (rows * columns) ** 0.5)
    return scale(1 / bound, shifted)


@land.defjvp
def _land_jvp(
    measure: Measure, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Applies to every matrix, since one that was perturbed would then be chosen."""
    polar, drift = land(*jax.lax.stop_gradient(primals), measure)
    polar, change = orthogonalize.polar_derivative(polar, primals[0], tangents[0])
    return (polar, drift), (change, jnp.zeros_like(drift))
