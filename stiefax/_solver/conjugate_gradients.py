"""The truncated conjugate gradients of Steihaug and Toint.

They maximise the gain bᵀu − ½uᵀHu within a radius, and stop at its boundary or at a
direction without positive curvature (Absil, Baker and Gallivan 2007, algorithm 2).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from stiefax._solver import vectors
from stiefax._solver.model import Model
from stiefax._solver.vectors import Vector

# In exact arithmetic they end after as many products as there are unknowns. SciPy
# allows ten times that for rounding. And this many resolve a condition number of about
# 1e6 in float64, at any size.
_PRODUCTS_PER_UNKNOWN, _PRODUCTS = 10, 10_000


class Iterate(NamedTuple):
    """The state of the iteration.

    Attributes:
      step: u.
      gain: of the step.
      is_at_boundary: whether the step has ended there. The iteration may still go on,
        to see what lies beyond.
      whole_gain: the gain without the boundary.
      residual: b − Hu.
      residual_norm: its length.
      direction: the last one that was searched, of length 1.
      curvature: along it.
      weight: the residual's product with its preconditioned self, over the length that
        the direction had.
      products: with H, so far.
    """

    step: Vector
    gain: Array
    is_at_boundary: Array
    whole_gain: Array
    residual: Vector
    residual_norm: Array
    direction: Vector
    curvature: Array
    weight: Array
    products: Array


def solve(
    model: Model, right: Vector, radius: Array, is_enough: Callable[[Iterate], Array]
) -> Iterate:
    """Iterates for the right-hand side b, until `is_enough` or a curvature ≤ 0.

    A step within a finite radius may be rough, so it gets the lower of the two limits.
    """
    unknowns = sum(stack.size * (1 + jnp.iscomplexobj(stack)) for stack in right)
    lower, higher = sorted(map(float, (_PRODUCTS_PER_UNKNOWN * unknowns, _PRODUCTS)))
    most = jnp.where(jnp.isfinite(radius), lower, higher)

    def advance(state: Iterate) -> Iterate:
        # Vectors of length 1 keep all products in range.
        preconditioned = model.precondition(
            vectors.divided(state.residual, state.residual_norm)
        )
        product = vectors.dot(state.residual, preconditioned)
        search = vectors.add(preconditioned, product / state.weight, state.direction)
        length = vectors.norm(search)
        direction = vectors.divided(search, length)
        image = model.multiply(direction)
        curvature, slope = vectors.dot(direction, image), product / length

        along = vectors.dot(state.step, direction)
        room = jnp.maximum(radius**2 - vectors.dot(state.step, state.step), 0)
        to_boundary = jnp.sqrt(along**2 + room) - along
        to_minimum = slope / curvature
        crosses = ~(curvature > 0) | (to_minimum > to_boundary)
        taken = jnp.where(
            state.is_at_boundary, 0, jnp.where(crosses, to_boundary, to_minimum)
        )
        whole_gain = state.whole_gain + slope * to_minimum / 2
        residual = vectors.add(state.residual, -to_minimum, image)
        return Iterate(
            vectors.add(state.step, taken, direction),
            state.gain + taken * (slope - taken * curvature / 2),
            state.is_at_boundary | crosses,
            jnp.where(curvature > 0, whole_gain, jnp.inf),
            residual,
            vectors.norm(residual),
            direction,
            curvature,
            slope,
            state.products + 1,
        )

    def goes_on(state: Iterate) -> Array:
        return (state.curvature > 0) & ~is_enough(state) & (state.products < most)

    zeros, norm = vectors.times(0, right), vectors.norm(right)
    zero, one = jnp.zeros_like(norm), jnp.ones_like(norm)
    start = Iterate(
        zeros, zero, jnp.array(False), zero, right, norm, zeros, one, one, jnp.int32(0)
    )
    return jax.lax.while_loop(goes_on, advance, start)
