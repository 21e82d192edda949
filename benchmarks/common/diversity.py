"""A measure of expert diversity that looks across inputs, not at one at a time."""

import jax.numpy as jnp
import numpy as np
from jax import Array


def alignment(outputs: Array) -> Array:
    """The mean linear CKA between experts, over a batch of outputs (batch, d, k).

    It is 1 when one expert is a rotated copy of another, which a cosine cannot see.
    """
    centred = outputs - outputs.mean(axis=0)
    overlap = jnp.sum(jnp.einsum("bik,bjl->klij", centred, centred) ** 2, axis=(2, 3))
    lengths = jnp.sqrt(jnp.diag(overlap))
    return jnp.mean(
        (overlap / jnp.outer(lengths, lengths))[np.triu_indices(len(lengths), 1)]
    )
