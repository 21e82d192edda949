"""The QR retraction: Y = (X + D)R⁻¹, where R has a positive diagonal."""

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from stiefax._base.linalg import adjoint, identity_like, matmul
from stiefax._base.matrix_units import Precision
from stiefax._step.tangent import Tangent


def displacement(
    point: Array, step: Tangent, gram_error: Array, precision: Precision
) -> Array:
    """Takes R from the Cholesky factorisation RᴴR = I + H.

    That is as accurate as Householder's QR here, because the cap keeps the condition
    number of X + D at √2 or less.
    """
    identity = identity_like(gram_error)
    triangle = adjoint(jnp.linalg.cholesky(identity + gram_error))
    # R⁻¹ − I = R⁻¹(I − R), which is small and so is rounded less than R⁻¹.
    correction = solve_triangular(triangle, identity - triangle)
    return step.vector + matmul(point + step.vector, correction, precision)
