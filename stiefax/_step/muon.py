"""Steepest descent in the spectral norm: D = sign(K)X, where K = skew(MXᴴ).

K is n×n. But with M = XA + B and B = QR, it acts on the columns of X and Q as the
2p×2p matrix [[A, −Rᴴ/2], [R/2, 0]], whose sign a polynomial iteration finds.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from stiefax._base import linalg
from stiefax._base.linalg import Precision, adjoint, inner, matmul, scale
from stiefax._step.tangent import NORMAL_ULPS, Tangent

# Each is the ax + bx³ + cx⁵ that takes [least, 1.05] highest without passing 1, by a
# linear program. The margin above 1 absorbs rounding. Further steps repeat the first.
_QUINTICS = np.array(
    [
        (4.03277, -10.75501, 7.22087),  # from 0.006
        (3.96666, -10.26283, 6.82883),  # from 0.024
        (3.70509, -8.46347, 5.41196),  # from 0.096
        (2.89769, -4.25398, 2.25807),  # from 0.35
        (1.99622, -1.49691, 0.49898),  # from 0.84, to 0.998
    ]
)
# Several times the rounding of a Gram matrix of equal entries.
_SHIFT_ULPS = 1024


def steepest(
    point: Array, tangent: Tangent, steps: int, precision: Precision
) -> Tangent:
    """The tangent of spectral norm 1 that has most in common with this one."""
    # ‖K‖_F is at most this length. What rounding left of a normal part is no direction.
    length = linalg.norm_at_any_scale(tangent.vector)
    dropped = linalg.norm_at_any_scale(tangent.normal)
    is_noise = length <= NORMAL_ULPS * linalg.epsilon(length) * dropped
    unit = jnp.where(is_noise, 0, 1 / jnp.where(is_noise, 1, length))
    turn = scale(unit, tangent.turn)
    if tangent.outside is None:
        turn = _sign(turn, steps, precision)
        return Tangent(matmul(point, turn, precision), turn, None, linalg.sym(turn))

    # Two passes resolve B's small singular values, which one Gram matrix would lose.
    outside = scale(unit, tangent.outside)
    first, inverse = _triangle(outside)
    outside = matmul(outside, inverse)
    outside -= matmul(point, inner(point, outside))
    second, inverse = _triangle(outside)

    half = matmul(second, first) / 2
    generator = jnp.block([[turn, -adjoint(half)], [half, jnp.zeros_like(turn)]])
    columns = point.shape[-1]
    turn, across = jnp.split(_sign(generator, steps, precision)[..., :columns], 2, -2)
    # At a low rank this factor is large. It then leaves rounding along X, as a normal
    # part of its size would, and the step must know.
    across = matmul(inverse, across)
    outside = matmul(outside, across)
    return Tangent(matmul(point, turn, precision) + outside, turn, outside, across)


def _triangle(matrix: Array) -> tuple[Array, Array]:
    """The R of QR and its inverse, as if tiny rows had been added to give full rank."""
    gram = inner(matrix, matrix)
    identity = jnp.broadcast_to(linalg.identity_like(gram), gram.shape)
    shift = _SHIFT_ULPS * linalg.epsilon(gram)
    triangle = adjoint(jnp.linalg.cholesky(gram + shift * identity))
    return triangle, solve_triangular(triangle, identity)


def _sign(generator: Array, steps: int, precision: Precision) -> Array:
    """Takes a skew matrix's singular values from (0, 1] towards 1."""

    def step(matrix: Array, quintic: Array) -> tuple[Array, None]:
        square = matmul(matrix, matrix, precision)
        factor = scale(quintic[2], matmul(square, square, precision))
        factor -= scale(quintic[1], square)
        # Rounding would otherwise add real eigenvalues, and those grow without bound.
        grown = scale(quintic[0], matrix) + matmul(matrix, factor, precision)
        return linalg.skew(grown), None

    rows = np.maximum(np.arange(-steps, 0) + len(_QUINTICS), 0)
    quintics = jnp.asarray(_QUINTICS[rows], linalg.real_dtype(generator.dtype))
    return jax.lax.scan(step, generator, quintics)[0]
