"""The Gram error XᴴX − I, computed accurately for matrices with equal entries too.

In a sum of random terms the rounding errors mostly cancel. Equal terms all round the
same way, so a plain product is biased. A correction based on it would move X to where
the biased product equals I, which is off the manifold.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stiefax._base import linalg
from stiefax._base.linalg import inner, sym

# A plain sum of this many float32 terms is accurate to 32·2⁻²⁴ = 2e-6 at worst, which
# is within the promised 5e-6.
_SHORT_SUM = 32

# Many pairs of integers (c, s) have this sum of squares, and float32 holds it exactly.
# Each pair gives a plane rotation, times a common gain, whose entries have no rounding
# error. So an exactly orthonormal matrix, such as the identity, keeps an error of 0.
_SQUARED_RADIUS = 5**2 * 13 * 17 * 29 * 37
_UNIT = 2.0**-11
_GAIN = _SQUARED_RADIUS * _UNIT**2
_ROTATIONS = _UNIT * np.array(
    [
        [[cosine, cosine], [sine, -sine]]
        for sine in range(math.isqrt(_SQUARED_RADIUS))
        if (cosine := math.isqrt(_SQUARED_RADIUS - sine**2)) ** 2 + sine**2
        == _SQUARED_RADIUS
    ]
)


def error(matrix: Array) -> Array:
    """XᴴX − I in one n·p² product, to a few machine epsilons near the manifold."""
    identity = linalg.identity_like(matrix)
    if matrix.shape[-2] <= _SHORT_SUM:
        return inner(matrix, matrix) - identity
    mixed = _mix_rows(matrix)
    # On the diagonal, a product's running sum would lose tiny terms that follow one
    # near 1. `jnp.sum` adds pairwise, and keeps them.
    squares = jnp.sum(linalg.squared(mixed), axis=-2, keepdims=True)
    gram = jnp.where(identity != 0, squares.astype(matrix.dtype), inner(mixed, mixed))
    return (gram - _GAIN * identity) / _GAIN


def _mix_rows(matrix: Array) -> Array:
    """Rotates each pair of rows by its own angle. XᴴX stays, but its terms differ."""
    pairs = linalg.in_blocks(matrix, 2)
    rotations = jnp.resize(_ROTATIONS.astype(matrix.dtype), (pairs.shape[-3], 2, 2, 1))
    cosines, sines = (
        jax.lax.broadcast_to_rank(rotations[:, i], pairs.ndim) for i in (0, 1)
    )
    mixed = cosines * pairs + sines * jnp.flip(pairs, axis=-2)
    return mixed.reshape(*matrix.shape[:-2], -1, matrix.shape[-1])


def exact_error(matrix: Array) -> Array:
    """XᴴX − I to well below machine epsilon near the manifold, in four n·p² products.

    X is split into a sum of three matrices. The first two have so few significant bits
    that their products are exact, and the third is too small for its error to matter.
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
