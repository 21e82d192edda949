"""Float32 copies, which let half-precision leaves take steps below their rounding."""

import jax.numpy as jnp
from jax import Array

from stiefax._base import linalg


def precise(
    leaf: Array, copy: Array | None, last_size: Array, last_drift: Array
) -> Array:
    """The leaf's float32 copy, unless it has none or the user has overwritten the leaf.

    A matrix counts as overwritten if rounding cannot explain its distance to the copy.
    """
    if copy is None:
        return leaf
    # Each rounding is half a machine epsilon. A layout's scale rounds once more, which
    # makes a whole one. The first error to allow for is that of the entry itself.
    epsilon, limits = linalg.epsilon(leaf), jnp.finfo(leaf.dtype)
    entry_rounding = epsilon * (jnp.abs(copy) + float(limits.tiny))
    # The second is that of the last update. Its Frobenius norm was at most that of the
    # move to the manifold, plus the step, plus the leaf's earlier rounding error.
    columns = leaf.shape[-1]
    move = jnp.minimum(last_drift, linalg.safe_sqrt(last_drift) * columns**0.25)
    longest_update = move + last_size * columns**0.25 + epsilon * columns**0.5
    leaf = linalg.widen(leaf)
    unexplained = linalg.norm(jnp.maximum(jnp.abs(leaf - copy) - entry_rounding, 0))
    untouched = unexplained <= epsilon * longest_update
    return jnp.where(untouched[..., None, None], copy, leaf)
