"""The Cayley curve t ↦ cay(tW/2)X, for a line search. It has no cap."""

import jax
import jax.numpy as jnp
from jax import Array

from stiefax._base import linalg
from stiefax._step import orthogonalize
from stiefax._step.retractions import cayley
from stiefax._step.tangent import decompose


def at(point: Array, direction: Array, distance: Array) -> tuple[Array, Array]:
    """The point at this distance along a direction's curve, and the velocity there."""
    tangent = decompose(point, direction)

    def follow(distance: Array) -> Array:
        return point + cayley.bare_displacement(point, tangent.scaled(distance))

    distance = linalg.real_scalar(distance, point)
    moved, velocity = jax.jvp(follow, (distance,), (jnp.ones_like(distance),))
    return orthogonalize.newton_schulz_step(moved), velocity
