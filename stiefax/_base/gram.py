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

# A plain sum of this many float32 terms is right to 2e-6, whatever they are.
_SHORT_SUM = 32

# Many pairs of whole numbers have this sum of squares, and float32 holds it. So they
# make turns with no rounding of their own, and an exact identity stays one.
_SQUARED_RADIUS = 5**2 * 13 * 17 * 29 * 37
_UNIT = 2.0**-11
_GAIN = _SQUARED_RADIUS * _UNIT**2
_TURNS = _UNIT * np.array(
    [
        [[cosine, cosine], [sine, -sine]]
        for sine in range(math.isqrt(_SQUARED_RADIUS))
        if (cosine := math.isqrt(_SQUARED_RADIUS - sine**2)) ** 2 + sine**2
        == _SQUARED_RADIUS
    ]
)


def error(matrix: Array) -> Array:
    """XᴴX − I in one large product, right to a few roundings near the manifold."""
    identity = linalg.identity_like(matrix)
    if matrix.shape[-2] <= _SHORT_SUM:
        return inner(matrix, matrix) - identity
    mixed = _mix_rows(matrix)
    # After a term near 1 a product loses the tiny ones. A sum adds them as a tree.
    squares = jnp.sum(linalg.squared(mixed), axis=-2, keepdims=True)
    gram = jnp.where(identity != 0, squares.astype(matrix.dtype), inner(mixed, mixed))
    return (gram - _GAIN * identity) / _GAIN


def _mix_rows(matrix: Array) -> Array:
    """Turns each pair of rows by its own angle: the same sums, of unequal terms."""
    pairs = linalg.in_blocks(matrix, 2)
    turns = jnp.resize(_TURNS.astype(matrix.dtype), (pairs.shape[-3], 2, 2, 1))
    cosines, sines = (
        jax.lax.broadcast_to_rank(turns[:, i], pairs.ndim) for i in (0, 1)
    )
    mixed = cosines * pairs + sines * jnp.flip(pairs, axis=-2)
    return mixed.reshape(*matrix.shape[:-2], -1, matrix.shape[-1])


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
