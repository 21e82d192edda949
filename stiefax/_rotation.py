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
_LEFT_ULPS = 8


def _general_step(point: Array, step: Array, max_step: Array) -> Retracted:
    return cayley_step(point, step, max_step=max_step)


@jax.custom_jvp
def rotation_step(point: Array, step: Array, max_step: Array) -> Retracted:
    """What `cayley_step` gives by default, faster when the steps are short."""
    epsilon = _linalg.epsilon(point)
    ratio = _linalg.gram_error(point + step) / -4
    ratio_norm, defect = norm(ratio), _defect(step, ratio)
    # The first bound cannot resolve very short steps; the second can.
    size = jnp.minimum(jnp.sqrt(4 * ratio_norm + epsilon), norm(step))
    applies = (
        (size <= jnp.minimum(max_step, _LONGEST_STEP))
        & (defect <= _FOUND_ULPS * epsilon * point.shape[-1] ** 0.5)
        & (defect * size <= _LEFT_ULPS * epsilon)
    )
    tolerance = 2 * epsilon

    def shortcut(total: Array) -> Retracted:
        update = step + matmul(2 * point + step, total)
        return Retracted(update, size, defect, jnp.zeros_like(applies))

    branches = (
        lambda: shortcut(ratio),
        lambda: shortcut(_series.geometric_series(ratio, tolerance, "highest")),
        lambda: _general_step(point, step, max_step),
    )
    needs_series = jnp.any(ratio_norm**2 > tolerance).astype(jnp.int32)
    return jax.lax.switch(jnp.where(jnp.all(applies), needs_series, 2), branches)


# A derivative may point out of the tangent space, where the shortcut does not hold.
rotation_step.defjvp(functools.partial(jax.jvp, _general_step))


def _defect(step: Array, ratio: Array) -> Array:
    """‖G − DᴴD‖_F, estimated along a few fixed directions to save a product."""
    *batch, _, columns = step.shape
    if columns <= 4 * _PROBES:
        return norm(4 * ratio + inner(step, step))
    # RandomState's stream is frozen, so results do not depend on NumPy's version.
    rows = np.random.RandomState(0).standard_normal((_PROBES, columns))
    rows /= np.linalg.norm(rows, axis=0)
    probes = jnp.broadcast_to(jnp.asarray(rows, step.dtype), (*batch, *rows.shape))
    probed_gram = matmul(matmul(probes, _linalg.adjoint(step)), step)
    residual = 4 * matmul(probes, ratio) + probed_gram
    # Row by row, because XLA fuses products into a whole norm and then recomputes them.
    squares = sum(map(_linalg.squared, jnp.unstack(residual, axis=-2)))
    return jnp.sqrt(jnp.sum(squares, axis=-1))
