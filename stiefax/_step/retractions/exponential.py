"""The exponential map of the Euclidean metric (Edelman, Arias and Smith 1998, 2.2.2).

The geodesic ends at Y = (XM + DN)·exp(−A), where M and N are the first block column of
the exponential of the 2p×2p matrix [[A, −DᴴD], [I, A]].
"""

import jax.numpy as jnp
from jax import Array

from stiefax._base import linalg
from stiefax._base.linalg import matmul
from stiefax._base.matrix_units import Precision
from stiefax._step import series
from stiefax._step.tangent import Tangent

# At the cap the 2p×2p matrix has a norm of 2 at most, and 2²⁴/24! is 3e-17.
_MOST_TERMS = 24

_Blocks = tuple[Array, Array, Array]
_Carry = tuple[Array, Array, _Blocks, _Blocks]


def displacement(
    point: Array, step: Tangent, gram_error: Array, precision: Precision
) -> Array:
    """Sums the Taylor series of M, N and exp(−A) together, each without its I."""
    is_square = linalg.is_square(point)

    def rotated(skew: Array, matrix: Array) -> Array:
        # For square X, D = XA and DᴴD = −A², and setting A to zero gives the same Y.
        return jnp.zeros_like(matrix) if is_square else matmul(skew, matrix, precision)

    def add_term(index: Array, carry: _Carry) -> _Carry:
        skew, gram, (of_point, of_step, of_rotation), sums = carry
        unit = 1 / linalg.real_scalar(index + 2, gram)
        terms = (
            rotated(skew, of_point) - matmul(gram, of_step, precision),
            rotated(skew, of_step) + of_point,
            -rotated(skew, of_rotation),
        )
        first, second, third = (linalg.scale(unit, term) for term in terms)
        sums = sums[0] + first, sums[1] + second, sums[2] + third
        return skew, gram, (first, second, third), sums

    def unfinished(carry: _Carry) -> Array:
        # The next terms are these, multiplied by A or by D.
        _, gram, terms, _ = carry
        largest_term = jnp.max(jnp.stack([linalg.norm(term) for term in terms]), 0)
        return series.is_significant(largest_term * jnp.sqrt(linalg.norm(gram)))

    zeros = jnp.zeros_like(gram_error)
    skew = zeros if is_square else step.skew
    first_terms = skew, zeros + linalg.identity_like(zeros), -skew
    start = skew, gram_error, first_terms, (skew, zeros, -skew)
    sums = series.iterate(add_term, unfinished, _MOST_TERMS, start)[3]
    of_point, of_step, of_rotation = sums
    if not is_square:
        of_point += of_rotation + matmul(of_point, of_rotation, precision)
        of_step += of_rotation + matmul(of_step, of_rotation, precision)
    change = matmul(point, of_point, precision)
    return step.vector + change + matmul(step.vector, of_step, precision)
