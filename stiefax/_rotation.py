"""A shortcut for square matrices: the Cayley step in two large products.

For a tangent step D from a square X on the manifold, G = (X + D)ᴴ(X + D) − I equals
DᴴD, and Y − X = D + (2X + D)E with E = (I + G/4)⁻¹ − I. Rounding errors in X end up
in G too, and the same formula removes them. Anything else takes the general path.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stiefax import _linalg, _series
from stiefax._linalg import inner, matmul, norm
from stiefax._retraction import Retracted, cayley_step

_PROBES = 4
# Beyond this size, one step removes too little of the error that it finds.
_LONGEST_STEP = 0.5
# In units of rounding: the most error that may be found, per column, and be left.
_FOUND_ULPS = 16
_LEFT_ULPS = 16


def _general_step(point: Array, step: Array, max_step: Array) -> Retracted:
    return cayley_step(point, step, max_step=max_step)


@jax.custom_jvp
def rotation_step(point: Array, step: Array, max_step: Array) -> Retracted:
    """What `cayley_step` gives by default, faster when the steps are short."""
    epsilon = _linalg.epsilon(point)
    gram = _linalg.gram_error(point + step)
    defect = _distance_from_gram_of(step, gram)
    # The first bound cannot resolve very short steps; the second can.
    size = jnp.minimum(jnp.sqrt(norm(gram) + epsilon), norm(step))
    applies = (
        (size <= jnp.minimum(max_step, _LONGEST_STEP))
        & (defect <= _FOUND_ULPS * epsilon * point.shape[-1] ** 0.5)
        & (defect * size <= _LEFT_ULPS * epsilon)
    )

    def shortcut() -> Retracted:
        total = _series.geometric_series(-gram / 4, 2 * epsilon, "highest")
        update = step + matmul(2 * point + step, total)
        return Retracted(update, size, defect, jnp.zeros_like(applies))

    general = functools.partial(_general_step, point, step, max_step)
    return jax.lax.cond(jnp.all(applies), shortcut, general)


# A derivative may point out of the tangent space, where the shortcut does not hold.
rotation_step.defjvp(functools.partial(jax.jvp, _general_step))


def _distance_from_gram_of(step: Array, gram: Array) -> Array:
    """‖gram − DᴴD‖_F, estimated along a few fixed directions to save a product."""
    columns = step.shape[-1]
    if columns <= 4 * _PROBES:
        return norm(gram - inner(step, step))
    # RandomState's stream is frozen, so results do not depend on NumPy's version.
    probes = np.random.RandomState(0).standard_normal((columns, _PROBES))
    probes = jnp.asarray(
        probes / np.linalg.norm(probes, axis=1, keepdims=True), step.dtype
    )
    return norm(matmul(gram, probes) - inner(step, matmul(step, probes)))
