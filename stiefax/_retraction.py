"""The Cayley step on batches of tall matrices, in p×p algebra.

The letters are those of docs/maths.md: X is the point, D the step, F = XᴴX − I,
S = XᴴD, A = skew(S), and C the Gram matrix of the part of D outside X's span.
"""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from stiefax import _linalg, _products, _series
from stiefax._linalg import Precision, inner, matmul, norm, scale

Method = Literal["iterative", "solve"]

# A step that is mostly normal is shortened to this, or its rounding would steer it.
_LONGEST_STEP = 2.0


class Retracted(NamedTuple):
    """Y − X, and for each matrix what `step_info` reports."""

    update: Array
    size: Array
    drift: Array
    capped: Array


def cayley_step(
    point: Array,
    step: Array,
    *,
    max_step: ArrayLike | None = 1.0,
    iterations: int | Array | None = None,
    method: Method = "iterative",
    repair: bool = True,
    precision: Precision = "highest",
) -> Retracted:
    """Retracts any step from any point: the path that every other one must match."""
    multiply = functools.partial(matmul, precision=precision)
    cap = None if max_step is None else _linalg.real_scalar(max_step, point)
    columns = point.shape[-1]
    products = _products.of(point, step, precision)
    drift = norm(products.error)
    products, shrunk = _products.rescue(products, cap, repair, precision)
    length = None
    if products.step_gram is not None:
        length = _linalg.safe_sqrt(norm(products.step_gram))
        products = _products.drop_normal_part(products, length, precision)
    factors, error, along, step_gram = products

    # The step starts from X(I − F/2), which is on the manifold to second order.
    if repair:
        along -= multiply(error / 2, along)
    turn = _linalg.skew(along)
    tangent_gram = inner(turn, turn, precision)
    outside = None
    if step_gram is not None:
        outside = step_gram - inner(along, along, precision)
        tangent_gram += outside

    size = _linalg.safe_sqrt(norm(tangent_gram))
    shortening = _shortening(size, length, cap)
    turn = scale(shortening, turn)
    if outside is not None:
        outside = scale(shortening**2, outside)
    of_point, of_step = _coefficients(turn, outside, iterations, method, precision)

    if outside is not None:
        of_step = scale(shortening, _linalg.identity_like(of_step) + of_step)
        of_point -= multiply(along, of_step)
    if repair:
        of_point -= error / 2 + multiply(error / 2, of_point)
    update = _products.combine(
        factors, of_point, None if outside is None else of_step, precision
    )
    if repair:
        update += factors[0][..., :columns] - point
    if repair and method == "solve":
        # A long step makes the solve ill-conditioned.
        end = point + update
        everywhere, largest = jnp.ones_like(shrunk), _linalg.largest_entry(end)
        update = _series.approach_manifold(end, columns, everywhere, largest) - point
    return Retracted(update, shortening * size, drift, (shortening < 1) | shrunk)


def _shortening(size: Array, length: Array | None, cap: Array | None) -> Array:
    """The factor, at most 1, that brings each step under the cap."""
    if cap is None:
        return jnp.ones_like(size)
    excess = size / cap
    if length is not None:
        excess = jnp.maximum(excess, length / (_LONGEST_STEP * jnp.maximum(cap, 1)))
    return 1 / jnp.maximum(excess, 1)


def _coefficients(
    turn: Array,
    outside: Array | None,
    iterations: int | Array | None,
    method: Method,
    precision: Precision,
) -> tuple[Array, Array]:
    """P − I and Q − I in Y = XP + BQ, from A and C."""
    if iterations is None:
        ratio = turn / 2 if outside is None else turn / 2 - outside / 4
        if method == "solve":
            total = jnp.linalg.solve(_linalg.identity_like(ratio) - ratio, ratio)
        else:
            total = _series.geometric_series(
                ratio, _linalg.epsilon(turn) / 8, precision
            )
        return 2 * total, total

    def iterate(_: int, old: tuple[Array, Array]) -> tuple[Array, Array]:
        of_point, of_step = old
        change = matmul(turn, of_point, precision)
        if outside is not None:
            change -= outside + matmul(outside, of_step, precision)
        return turn + change / 2, of_point / 2

    return jax.lax.fori_loop(0, iterations, iterate, (turn, jnp.zeros_like(turn)))
