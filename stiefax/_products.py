"""The products over a matrix's long axis that a Cayley step needs.

They are the step's whole cost for thin matrices, and all that is sharded. The rare
inputs that would spoil them are mended here, in branches that the rest never take.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from stiefax import _linalg, _series
from stiefax._linalg import Precision, inner, matmul, norm, scale

# Up to this many columns, one product with [X D] beats separate ones with X and D.
_THIN = 64
# Entries of this size are far above the cap, yet their fourth powers are finite.
_LARGE_ENTRY = 1e4
# Rounded products leave more drift than this only on very large, long steps.
_MIXED_DRIFT = 0.05


class Products(NamedTuple):
    factors: tuple[Array, ...]  # (X, D), or ([X D],)
    error: Array  # F = XᴴX − I
    along: Array  # S = XᴴD
    step_gram: Array | None  # DᴴD, which square matrices do not need


def of(point: Array, step: Array, precision: Precision) -> Products:
    columns = point.shape[-1]
    if _linalg.is_square(point) or columns > _THIN or precision == "mixed":
        return _products((point, step), columns, precision)
    return _products((jnp.concatenate([point, step], axis=-1),), columns, precision)


def _products(
    factors: tuple[Array, ...], columns: int, precision: Precision
) -> Products:
    if len(factors) == 2:
        point, step = factors
        error, along = _linalg.gram_error(point), inner(point, step, precision)
        step_gram = None if _linalg.is_square(point) else inner(step, step, precision)
        return Products(factors, error, along, step_gram)
    (pair,) = factors
    gram = inner(pair, pair)
    first, second = slice(columns), slice(columns, None)
    error = _linalg.gram_error(pair[..., first], gram[..., first, first])
    return Products(factors, error, gram[..., first, second], gram[..., second, second])


def combine(
    factors: tuple[Array, ...],
    of_point: Array,
    of_step: Array | None,
    precision: Precision,
) -> Array:
    """X·of_point + D·of_step."""
    if of_step is None:
        return matmul(factors[0], of_point, precision)
    if len(factors) == 1:
        return matmul(factors[0], jnp.concatenate([of_point, of_step], -2), precision)
    point, step = factors
    return matmul(point, of_point, precision) + matmul(step, of_step, precision)


def rescue(
    products: Products, cap: Array | None, repair: bool, precision: Precision
) -> tuple[Products, Array]:
    """Redoes the products if a point is far off the manifold or a step overflows.

    It also says which steps it shortened.
    """
    error, columns = products.error, products.error.shape[-1]
    # The first-order repair leaves ¾‖F‖².
    limit = (
        2 * _linalg.epsilon(error) ** 0.5 if precision == "highest" else _MIXED_DRIFT
    )
    far = ~(norm(error) <= limit) & repair
    if products.step_gram is None:
        fourth_power = _linalg.squared_norm(products.along) ** 2
    else:
        fourth_power = _linalg.squared_norm(products.step_gram)
    overflowed = ~(fourth_power < jnp.finfo(error.dtype).max / 16) & (cap is not None)

    def redo() -> tuple[Products, Array]:
        factors, shortened = list(products.factors), jnp.zeros_like(far)
        largest = _linalg.largest_entry(factors[0], slice(columns))
        if cap is not None:
            factors[-1], shortened = _shrink_last_columns(factors[-1], columns, cap)
        if repair:
            factors[0] = _series.approach_manifold(factors[0], columns, far, largest)
        return _products(tuple(factors), columns, precision), shortened

    usual = products, jnp.zeros_like(far)
    return jax.lax.cond(jnp.any(far | overflowed), redo, lambda: usual)


def _shrink_last_columns(
    matrix: Array, columns: int, cap: Array
) -> tuple[Array, Array]:
    large = _LARGE_ENTRY * jnp.maximum(cap, 1)
    largest = _linalg.largest_entry(
        jax.lax.stop_gradient(matrix), slice(-columns, None)
    )
    shrunk = scale(large / jnp.maximum(largest, large), matrix)
    column = jax.lax.broadcasted_iota(jnp.int32, matrix.shape, matrix.ndim - 1)
    return jnp.where(
        column >= matrix.shape[-1] - columns, shrunk, matrix
    ), largest > large


def drop_normal_part(
    products: Products, length: Array, precision: Precision
) -> Products:
    """Projects the steps first if C = DᴴD − SᴴS would lose digits to cancellation."""
    normal = _linalg.sym(products.along)
    columns = normal.shape[-1]

    def redo() -> Products:
        first, last = products.factors[0], products.factors[-1]
        extra = first.shape[-1] - columns
        part = matmul(first, _linalg.pad(normal, bottom=extra), precision)
        factors = *products.factors[:-1], last - _linalg.pad(part, left=extra)
        return _products(factors, columns, precision)

    cancels = norm(normal) > jnp.maximum(length, 1) / 2
    return jax.lax.cond(jnp.any(cancels), redo, lambda: products)
