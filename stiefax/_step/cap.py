"""The cap on the size of a step D = c·π(Z), which is ‖DᴴD‖_F^½.

The size is known only once the Gram matrix of the step has been formed. At the rate c
that the user asked for, that product could overflow. So a step that may exceed the cap
is first scaled to a size of about 1 (`prescale`). After the product, `limit` gives the
factor from that prescaled step to the one that is taken.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from stiefax._base import linalg, matrix_units
from stiefax._base.matrix_units import Precision
from stiefax._step.tangent import NORMAL_EPSILONS, Tangent

# Matrix units round the four operands of a projection. This is twice their sum.
_NORMAL_ROUNDOFFS = 8


class Prescaling(NamedTuple):
    """For each matrix, a rate at which its step can be measured safely.

    Attributes:
      rate: the prescaled step is this times π(Z).
      requested: the rate that the user asked for.
      cap: the largest size allowed.
      may_exceed: whether the step can be that long. If not, the two rates are equal.
      least_size: a lower bound on the prescaled step's size, from its Frobenius norm.
      greatest_size: the upper bound.
      normal_size: ‖rate·sym(XᴴZ)‖_F, or 0 for a square matrix, whose tangent vector
        holds no rounding error of the normal component.
    """

    rate: Array
    requested: Array
    cap: Array
    may_exceed: Array
    least_size: Array
    greatest_size: Array
    normal_size: Array


def prescale(
    tangent: Tangent, rate: Array, cap: Array, precision: Precision
) -> Prescaling:
    tangent = jax.lax.stop_gradient(tangent)
    if linalg.is_square(tangent.vector):
        (length,) = linalg.norms_at_any_scale(tangent.skew)
        normal = jnp.zeros_like(length)
    else:
        length, normal = linalg.norms_at_any_scale(tangent.vector, tangent.normal)
    # A tangent vector below its own rounding error is treated as that long. Otherwise
    # the prescaling would magnify the error into a step.
    roundoff = matrix_units.unit_roundoff(tangent.vector.dtype, precision)
    share = NORMAL_EPSILONS * linalg.epsilon(length) + _NORMAL_ROUNDOFFS * roundoff
    rounding = share * normal
    # With p singular values, the size lies between ‖D‖_F/p^¼ and ‖D‖_F.
    least = jnp.maximum(length / tangent.skew.shape[-1] ** 0.25, rounding)
    greatest = jnp.maximum(length, rounding)

    largest_float = jnp.finfo(rate.dtype).max
    rate = jnp.clip(rate, -largest_float, largest_float)
    may_exceed = jnp.abs(rate) * greatest > cap
    # Dividing by the cap lifts a tiny cap's step above the Gram matrix's rounding.
    target = jnp.sign(rate) * jnp.minimum(jnp.abs(rate) / cap * least, 1)
    chosen = _ratio(may_exceed, jax.lax.stop_gradient(target), least, otherwise=rate)
    sizes = (jnp.abs(chosen) * bound for bound in (least, greatest, normal))
    return Prescaling(chosen, rate, cap, may_exceed, *sizes)


def limit(prescaling: Prescaling, squared_size: Array) -> tuple[Array, Array, Array]:
    """Applies the cap, given the squared size of the prescaled step.

    Returns:
      The factor k from the prescaled step to the final one, the final step's size,
      and whether the cap shortened it.
    """
    size = linalg.safe_sqrt(squared_size)
    # The bounds only correct rounding errors, so they stay out of the derivative.
    bounded = jnp.clip(size, prescaling.least_size, prescaling.greatest_size)
    size += jax.lax.stop_gradient(bounded - size)
    rate, requested, cap, may_exceed = prescaling[:4]
    capped = may_exceed & (jnp.abs(requested) * size > cap * jnp.abs(rate))
    top, bottom = jnp.where(capped, cap, requested), jnp.where(capped, size, rate)
    factor = _ratio(may_exceed, top, bottom, otherwise=1)
    return factor, factor * size, capped


def _ratio(chosen: Array, top: Array, bottom: Array, otherwise: ArrayLike) -> Array:
    """top/bottom where chosen. Dividing last keeps NaN out of the derivative.

    It also saves time: XLA computes a quotient once, but repeats a choice for every
    entry of the matrix that it scales.
    """
    return jnp.where(chosen, top, otherwise) / jnp.where(chosen, bottom, 1)
