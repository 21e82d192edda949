"""The Cayley step of real unit vectors, which needs no product and no loop.

For a tangent step d and q = ‖d‖²/4, it is ((1 − q)·x + d)/(1 + q). Dividing by the
measured length, in place of 1 + q, is the whole repair.

The time goes into passes over memory. So the vectors may lie along any one axis, and
every array here is formed from the two that were given, by numbers for each vector.
Those numbers keep the vectors' axis, with a size of 1.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from stiefax._base import linalg, sums


class Units(NamedTuple):
    """The unit vectors x that any vectors stand for. For zero, that is the first axis.

    Attributes:
      vectors: as they were given.
      factor: takes each to length 1, or is 0 for a vector of zeros.
      drift: |‖vector‖² − 1|.
      axis: along which they lie.
    """

    vectors: Array
    factor: Array
    drift: Array
    axis: int

    def times(self, lengths: ArrayLike) -> Array:
        """lengths·x."""
        shape = [1] * self.vectors.ndim
        shape[self.axis] = self.vectors.shape[self.axis]
        first_axis = np.eye(1, shape[self.axis], dtype=self.factor.dtype).reshape(shape)
        of_zeros = jnp.where(self.factor == 0, lengths, 0) * first_axis
        return _finite(self.factor * lengths) * self.vectors + of_zeros

    def along(self, direction: Array) -> Array:
        """xᵀ·direction."""
        along = self.factor * sums.total(self.vectors * direction, self.axis)
        # The sum overflows only for a vector too long for an update to bring it back.
        along = jnp.where(jnp.isfinite(along), along, 0)
        first = jax.lax.slice_in_dim(direction, 0, 1, axis=self.axis)
        return jnp.where(self.factor == 0, first, along)


def normalized(vectors: Array, axis: int) -> Units:
    largest = _largest(vectors, axis)
    squares = sums.total((vectors * (1 / largest)) ** 2, axis)
    inverse = jax.lax.rsqrt(jnp.where(squares == 0, 1, squares)) / largest
    drift = jax.lax.stop_gradient(jnp.abs(largest**2 * squares - 1))
    drift = jnp.fmin(drift, jnp.finfo(drift.dtype).max)
    return Units(vectors, jnp.where(squares == 0, 0, inverse), drift, axis)


def step(
    units: Units,
    direction: Array,
    along: ArrayLike,
    rounding: Array,
    rate: Array,
    cap: Array,
) -> tuple[Array, Array, Array]:
    """Takes the step d = rate·(direction − along·x), unless the cap shortens it.

    A tangent vector below its own `rounding` error is treated as that long.

    Returns:
      The new point, the step's size, and whether it was shortened.
    """
    largest = _largest(direction, units.axis)
    unit = 1 / largest
    squares = sums.total(
        (unit * direction - units.times(unit * along)) ** 2, units.axis
    )
    length = largest * linalg.safe_sqrt(squares)
    length = jnp.maximum(length, jax.lax.stop_gradient(rounding))
    rate = _finite(rate)
    capped = jnp.abs(rate) * length > cap
    rate = jnp.where(capped, jnp.sign(rate) * cap, rate) / jnp.where(capped, length, 1)
    # In this order, a huge rate on a zero tangent gives zero.
    quarter = (rate * largest) * ((rate * largest) * squares) / 4

    def moved(factor: ArrayLike) -> Array:
        of_point = 1 - quarter - rate * along
        return units.times(factor * of_point) + (factor * rate) * direction

    # The result's length is the one sum whose bias would leave the manifold.
    measured = sums.accurate_total(moved(1) ** 2, units.axis)
    return moved(1 / jnp.sqrt(measured)), jnp.abs(rate) * length, capped


def _largest(vectors: Array, axis: int) -> Array:
    magnitudes = sums.folded(jnp.abs(jax.lax.stop_gradient(vectors)), axis, jnp.maximum)
    return linalg.safe_divisor(jnp.max(magnitudes, axis, keepdims=True))


def _finite(values: Array) -> Array:
    largest = jnp.finfo(values.dtype).max
    return jnp.clip(values, -largest, largest)
