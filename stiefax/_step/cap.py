"""The cap on a step's size, ‖DᴴD‖_F^½ for the tangent step D = c·π(Z).

That size is known only after a large product, which must neither overflow nor lose a
short step in rounding. So a step that may be too long is measured at a trial rate.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from stiefax._base import linalg
from stiefax._base.linalg import norm_at_any_scale
from stiefax._step.tangent import NORMAL_ULPS, Tangent


class Trial(NamedTuple):
    """A rate for each matrix, and what is known of its step without a product."""

    rate: Array
    wanted: Array  # The rate that was asked for, in units of this one.
    cap: Array  # Out of reach where it cannot bind.
    least_size: Array
    greatest_size: Array
    normal_size: Array  # ‖c·sym(XᴴZ)‖_F, or 0 where it does no harm.


def trial(tangent: Tangent, rate: Array, cap: Array) -> Trial:
    tangent = jax.lax.stop_gradient(tangent)
    length = norm_at_any_scale(tangent.vector)
    is_square = tangent.outside is None
    normal = jnp.zeros_like(length) if is_square else norm_at_any_scale(tangent.normal)
    noise = NORMAL_ULPS * linalg.epsilon(length) * normal
    least = jnp.maximum(length / tangent.turn.shape[-1] ** 0.25, noise)
    greatest = jnp.maximum(length, noise)

    limit = jnp.finfo(rate.dtype).max
    rate = jnp.clip(rate, -limit, limit)
    may_bind = jnp.abs(rate) * greatest > cap
    # In units of the cap, but no longer than it takes to reach a size of 1.
    measurable = jnp.sign(rate) * jnp.minimum(jnp.abs(rate) / cap, 1 / least)
    measurable = jax.lax.stop_gradient(jnp.where(may_bind, measurable, 1))
    chosen = jnp.where(may_bind, measurable, rate)
    return Trial(
        chosen,
        jnp.where(may_bind, rate / measurable, 1),
        jnp.where(may_bind, cap, limit),
        *(jnp.abs(chosen) * bound for bound in (least, greatest, normal)),
    )


def apply(trial: Trial, squared_size: Array) -> tuple[Array, Array, Array]:
    """The factor from the trial step to the true one, its size, and if it is capped."""
    size = linalg.safe_sqrt(squared_size)
    # The bounds only mend rounding, so they have no say in the derivative.
    bounded = jnp.clip(size, trial.least_size, trial.greatest_size)
    size += jax.lax.stop_gradient(bounded - size)
    capped = trial.wanted * size > trial.cap
    allowed = jnp.where(capped, trial.cap, 1) / jnp.where(capped, size, 1)
    factor = jnp.where(capped, allowed, trial.wanted)
    return factor, factor * size, capped
