"""XᴴX − I, without the bias that equal entries give a plain product.

Equal terms round the same way in each addition, so their errors add up where those of
noise cancel. A repair then moves X to where the biased product says I.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stiefax._base import linalg
from stiefax._base.linalg import inner, sym

# A plain sum of this many float32 terms is right to 1e-6, whatever they are.
_SHORT_SUM = 32


def error(matrix: Array) -> Array:
    """XᴴX − I in one large product, right to a few roundings near the manifold."""
    rows, columns = matrix.shape[-2:]
    identity = linalg.identity_like(matrix)
    if rows <= _SHORT_SUM:
        return inner(matrix, matrix) - identity

    # Unequal weights give each entry its own bias, so that they do not line up.
    weights = _weights(columns).astype(linalg.real_dtype(matrix.dtype))
    weighted = matrix * _along_columns(weights, matrix)
    products = inner(weighted, weighted)

    # Squares rounded to a common grid add up exactly, and what is left over is small.
    squares = linalg.squared(weighted)
    coarse = _round(squares, 2 * linalg.epsilon(matrix))
    exact = jnp.sum(coarse, -2) - jax.lax.broadcast_to_rank(weights**2, matrix.ndim - 1)
    diagonal = (exact + jnp.sum(squares - coarse, -2)).astype(matrix.dtype)

    inverse = _along_columns(1 / weights, matrix)
    return (
        jnp.where(identity != 0, diagonal[..., None], products) * inverse * inverse.mT
    )


def exact_error(matrix: Array) -> Array:
    """XᴴX − I to well below one rounding near the manifold, in four large products.

    X is cut into pieces of so few digits that their products have no rounding.
    """
    grid = 2.0 ** -(jnp.finfo(matrix.dtype).nmant // 2)
    first = _round(matrix, grid)
    longest_rest = min(1, grid * 2 ** math.ceil(math.log2(matrix.shape[-2]) / 2))
    second = _round(matrix - first, grid * longest_rest)
    return (
        (inner(first, first) - linalg.identity_like(matrix))
        + 2 * sym(inner(first, second))
        + inner(second, second)
        + sym(inner(matrix + first + second, matrix - first - second))
    )


def _round(values: Array, grid: float) -> Array:
    return jnp.round(values / grid) * grid


def _weights(columns: int) -> np.ndarray:
    """Fixed numbers from ½ to 1, of 12 bits, so that their squares are exact."""
    # RandomState's stream is frozen, so results do not depend on NumPy's version.
    return np.random.RandomState(0).randint(2**11, 2**12, columns) / 2**12


def _along_columns(values: np.ndarray, matrix: Array) -> Array:
    return jax.lax.broadcast_to_rank(values.astype(matrix.dtype), matrix.ndim)
