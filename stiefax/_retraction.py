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

from stiefax import _linalg, _series
from stiefax._linalg import Precision, inner, matmul, norm, scale

Method = Literal["iterative", "solve"]

# Up to this many columns, one product with [X D] beats separate ones with X and D.
_THIN = 32
# A step that is mostly normal is shortened to this, or cancellation would swamp C.
_LONGEST_STEP = 2.0
# Entries of this size are far above the cap, yet their fourth powers are finite.
_LARGE_ENTRY = 1e4
# Rounded products leave more drift than this only on very large, long steps.
_MIXED_DRIFT = 0.05


class Retracted(NamedTuple):
    """Y − X, and for each matrix what `step_info` reports."""

    update: Array
    size: Array
    drift: Array
    capped: Array


class _Products(NamedTuple):
    factors: tuple[Array, ...]  # (X,) if square, ([X D],) if thin, or else (X, D)
    error: Array  # F
    along: Array  # S
    step_gram: Array | None  # DᴴD, which square matrices do not need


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
    products = _products(point, step, precision)
    drift = norm(products.error)
    products, overflowed = _rescue(point, step, products, cap, repair, precision)
    factors, error, along, step_gram = products

    # The step starts from X(I − F/2), which is on the manifold to second order.
    if repair:
        along -= multiply(error / 2, along)
    turn = _linalg.skew(along)
    tangent_gram = -multiply(turn, turn)
    outside = None
    if step_gram is not None:
        outside = step_gram - inner(along, along, precision)
        tangent_gram += outside

    size = _linalg.safe_sqrt(norm(tangent_gram))
    shortening = _shortening(size, step_gram, cap)
    turn = scale(shortening, turn)
    if outside is not None:
        outside = scale(shortening**2, outside)
    of_point, of_step = _coefficients(turn, outside, iterations, method, precision)

    if outside is not None:
        of_step = scale(shortening, _linalg.identity_like(of_step) + of_step)
        of_point -= multiply(along, of_step)
    if repair:
        of_point -= error / 2 + multiply(error / 2, of_point)
    update = _combine(factors, of_point, of_step, precision)
    if repair:
        update += factors[0][..., : point.shape[-1]] - point
    if repair and method == "solve":
        # A long step makes the solve ill-conditioned.
        update = _series.approach_manifold(point + update) - point
    return Retracted(update, shortening * size, drift, (shortening < 1) | overflowed)


def _products(point: Array, step: Array, precision: Precision) -> _Products:
    columns = point.shape[-1]
    if _linalg.is_square(point):
        along = inner(point, step, precision)
        return _Products((point,), _linalg.gram_error(point), along, None)
    if columns > _THIN or precision == "mixed":
        along, step_gram = inner(point, step, precision), inner(step, step, precision)
        return _Products((point, step), _linalg.gram_error(point), along, step_gram)
    pair = jnp.concatenate([point, step], axis=-1)
    gram = inner(pair, pair)
    first, second = slice(columns), slice(columns, None)
    error = _linalg.gram_error(point, gram[..., first, first])
    return _Products(
        (pair,), error, gram[..., first, second], gram[..., second, second]
    )


def _combine(
    factors: tuple[Array, ...], of_point: Array, of_step: Array, precision: Precision
) -> Array:
    """X·of_point + D·of_step, or the first term alone for square X."""
    if len(factors) == 2:
        point, step = factors
        return matmul(point, of_point, precision) + matmul(step, of_step, precision)
    if factors[0].shape[-1] > of_point.shape[-1]:
        of_point = jnp.concatenate([of_point, of_step], axis=-2)
    return matmul(factors[0], of_point, precision)


def _rescue(
    point: Array,
    step: Array,
    products: _Products,
    cap: Array | None,
    repair: bool,
    precision: Precision,
) -> tuple[_Products, Array]:
    """Redoes the products if a point is far off the manifold or a step overflows."""
    # The first-order repair leaves ¾‖F‖².
    limit = (
        2 * _linalg.epsilon(point) ** 0.5 if precision == "highest" else _MIXED_DRIFT
    )
    far = ~(norm(products.error) <= limit) & repair
    if products.step_gram is None:
        fourth_power = _linalg.squared_norm(products.along) ** 2
    else:
        fourth_power = _linalg.squared_norm(products.step_gram)
    overflowed = ~(fourth_power < jnp.finfo(point.dtype).max / 16) & (cap is not None)

    def redo() -> _Products:
        start, shorter = point, step
        if repair:
            start = jnp.where(
                far[..., None, None], _series.approach_manifold(point), point
            )
        if cap is not None:
            large = _LARGE_ENTRY * jnp.maximum(cap, 1)
            largest = _linalg.largest_entry(jax.lax.stop_gradient(step))
            factor = jnp.where(far | overflowed, large / jnp.maximum(largest, large), 1)
            shorter = scale(factor, step)
        return _products(start, shorter, precision)

    products = jax.lax.cond(jnp.any(far | overflowed), redo, lambda: products)
    return products, overflowed & ~far & jnp.isfinite(norm(products.along))


def _shortening(size: Array, step_gram: Array | None, cap: Array | None) -> Array:
    """The factor, at most 1, that brings each step under the cap."""
    if cap is None:
        return jnp.ones_like(size)
    excess = size / cap
    if step_gram is not None:
        length = _linalg.safe_sqrt(norm(step_gram))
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
