"""Looks for a wrong class near each example, without any use of the bound."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def breaks(
    network: Callable[[Array], Array],
    inputs: Any,
    labels: Any,
    radii: Any,
    steps: int = 60,
) -> np.ndarray:
    """Which examples projected gradient descent on the lead ever misclassifies."""
    axes = tuple(range(1, inputs.ndim))
    radii = jnp.expand_dims(jnp.asarray(radii, inputs.dtype), axes)
    length = functools.partial(jnp.linalg.vector_norm, axis=axes, keepdims=True)

    def lead(change: Array) -> tuple[Array, Array]:
        logits = network(inputs + change)
        is_label = jax.nn.one_hot(labels, logits.shape[-1], dtype=bool)
        leads = jnp.sum(logits * is_label, -1) - jnp.where(
            is_label, -jnp.inf, logits
        ).max(-1)
        return leads.sum(), leads

    def step(change: Array, share: Array) -> tuple[Array, Array]:
        gradient, leads = jax.grad(lead, has_aux=True)(change)
        change -= share * radii * gradient / (length(gradient) + 1e-30)
        return change * jnp.minimum(1, radii / (length(change) + 1e-30)), leads < 0

    shares = jnp.linspace(0.5, 0.02, steps)
    return np.asarray(jax.lax.scan(step, jnp.zeros_like(inputs), shares)[1].any(axis=0))
