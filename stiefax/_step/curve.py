"""The Cayley curve t ↦ cay(tW/2)X, for a line search. It has no cap."""

import jax
import jax.numpy as jnp
from jax import Array

from stiefax._base import linalg
from stiefax._base.linalg import inner, matmul, scale
from stiefax._step import series
from stiefax._step.orthogonalize import polished
from stiefax._step.tangent import split


def at(point: Array, direction: Array, distance: Array) -> tuple[Array, Array]:
    """The point at this distance along a direction's curve, and the velocity there."""
    _, turn, outside, _ = split(point, direction)

    def follow(distance: Array) -> Array:
        ratio = scale(distance / 2, turn)
        if outside is None:
            return point + matmul(point, 2 * series.solve(ratio))
        ratio -= scale(distance**2 / 4, inner(outside, outside))
        straight = point + scale(distance, outside)
        return straight + matmul(point + straight, series.solve(ratio))

    distance = linalg.real_scalar(distance, point)
    moved, velocity = jax.jvp(follow, (distance,), (jnp.ones_like(distance),))
    return polished(moved), velocity
