"""Float32 copies that let half-precision leaves take steps below their rounding."""

import jax.numpy as jnp
from jax import Array

from stiefax._base import linalg, trees
from stiefax._base.trees import PyTree


def copies(params: PyTree) -> PyTree:
    """A float32 copy of each half-precision leaf, and `None` for the others."""
    if trees.is_probe(params):
        return trees.UNLIKE_PARAMS
    values = {
        path: linalg.widen(leaf)
        for path, leaf in trees.by_path(params).items()
        if linalg.is_half(leaf.dtype)
    }
    return trees.rebuild(params, values)


def precise(
    leaf: Array, copy: Array | None, last_size: Array, last_drift: Array
) -> Array:
    """The leaf's copy, unless it has none or someone has overwritten it."""
    if copy is None:
        return leaf
    # An entry differs from its copy by its own rounding, and by that of the last
    # update. That update was the move to the manifold, the step, and a rounding.
    # A layout's scale doubles each, to a whole epsilon.
    epsilon, limits = linalg.epsilon(leaf), jnp.finfo(leaf.dtype)
    own = epsilon * (jnp.abs(copy) + float(limits.tiny))
    columns = leaf.shape[-1]
    move = jnp.minimum(last_drift, linalg.safe_sqrt(last_drift) * columns**0.25)
    longest_update = move + last_size * columns**0.25 + epsilon * columns**0.5
    leaf = linalg.widen(leaf)
    unexplained = linalg.norm(jnp.maximum(jnp.abs(leaf - copy) - own, 0))
    untouched = unexplained <= epsilon * longest_update
    return jnp.where(untouched[..., None, None], copy, leaf)
