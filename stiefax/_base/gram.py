"""The Gram error XᴴX − I, computed accurately in whatever order a device adds.

In a sum of random terms the rounding errors mostly cancel. Equal terms all round the
same way, and tiny terms vanish beside a large running sum, so a plain product is
biased. A correction based on it would move X to where the biased product equals I,
which is off the manifold.
"""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stiefax._base import linalg, sums
from stiefax._base.linalg import inner, sym

# A plain sum of this many float32 terms is accurate to 32·2⁻²⁴ = 2e-6 at worst, which
# is within the promised 5e-6.
_SHORT_SUM = 32
# The mean term that the dither adds to the product, in machine epsilons. Its terms
# then range over dozens of a running sum's roundings, so they round both ways.
_DITHER_EPSILONS = 24
# Taking the dither away errs by a third of a machine epsilon for each unit of its
# squared Frobenius norm. So in a matrix of millions of entries it has to be weaker.
_MOST_DITHER = 8
# Between two large entries of a column, a running sum stands at a half, and each term
# adds a rounding of 2e-8. This many add up to 8e-7, which is a sixth of the promise.
_LONGEST_RUN = 2048


def plain_error(matrix: Array) -> Array:
    """XᴴX − I with that bias, for a point that is going to be measured again."""
    return inner(matrix, matrix) - linalg.identity_like(matrix)


@jax.jit
def error(matrix: Array) -> Array:
    """XᴴX − I in one n·p² product, to a few machine epsilons near the manifold.

    It multiplies out Y = X + uvᴴ for fixed pseudo-random u and v, so that all terms of
    a sum differ. Then it takes away what they added, which is wvᴴ + vwᴴ with
    w = Yᴴu − v/2.
    """
    if matrix.shape[-2] <= _SHORT_SUM:
        return plain_error(matrix)
    dithered, added = matrix, []
    for down, across in _dithers(matrix):
        dithered += down * across
        along = sums.accurate_total(down * dithered, -2) - across / 2
        added.append(linalg.adjoint(along) * across + linalg.adjoint(across) * along)
    # On the diagonal a running sum nears 1, where each term would add a whole rounding.
    squares = sums.accurate_total(linalg.squared(dithered), -2).astype(matrix.dtype)
    # Two blocks can each hold half of such a run. A block's result has p×p entries, so
    # a very wide matrix needs longer ones.
    block = max(_LONGEST_RUN, matrix.shape[-1]) // 2
    product = inner(dithered, dithered, add=sums.in_any_order, longest=block)
    return jnp.where(linalg.identity_like(matrix) != 0, squares - 1, product) - sum(
        added
    )


def _dithers(matrix: Array) -> Iterator[list[Array]]:
    """Each real unit column u, with its row vᴴ, whose entries are about 1 at most.

    A complex matrix gets two. With one, the terms for two columns whose phases in v are
    at right angles would have no real part, and so leave that sum undithered.
    """
    (rows, columns), is_complex = matrix.shape[-2:], jnp.iscomplexobj(matrix)
    wanted = _DITHER_EPSILONS * linalg.epsilon(matrix) * rows * columns
    length = (min(wanted, _MOST_DITHER, columns) / (1 + is_complex)) ** 0.5
    for seed in range(1 + is_complex):
        down = _direction(rows, seed)[:, None]
        across = length * _direction(columns, seed, is_complex)[None, :]
        both = down.astype(matrix.dtype), across.astype(matrix.dtype)
        yield [jax.lax.broadcast_to_rank(each, matrix.ndim) for each in both]


def _direction(count: int, seed: int, is_complex: bool = False) -> np.ndarray:
    """A fixed pseudo-random unit vector, whose magnitudes lie within a factor of 2."""
    # RandomState's stream is frozen, so results do not depend on NumPy's version.
    magnitudes, turns = np.random.RandomState(seed).uniform(size=(count, 2)).T
    phases = np.exp(2j * np.pi * turns) if is_complex else np.sign(turns - 0.5)
    return (1 + magnitudes) * phases / np.linalg.norm(1 + magnitudes)


def fine_error(matrix: Array) -> Array:
    """XᴴX − I to well below machine epsilon near the manifold, in four n·p² products.

    X is split into a sum of three matrices. The first two have so few significant bits
    that their products are exact, and the third is too small for its error to matter.
    """
    grid = 2.0 ** -(jnp.finfo(matrix.dtype).nmant // 2)
    first = sums.to_grid(matrix, grid)
    longest_rest = min(1, grid * 2 ** math.ceil(math.log2(matrix.shape[-2]) / 2))
    second = sums.to_grid(matrix - first, grid * longest_rest)
    return (
        (inner(first, first) - linalg.identity_like(matrix))
        + 2 * sym(inner(first, second))
        + inner(second, second)
        + sym(inner(matrix + first + second, matrix - first - second))
    )
