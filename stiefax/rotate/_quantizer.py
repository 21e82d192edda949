"""Rounding to nearest, on a grid from each group's least entry to its greatest."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Bits(NamedTuple):
    """`None` is full precision. The embedding and the head always keep that."""

    weights: int | None = None
    # How many of an output's weights share a grid. `None` is all of them.
    group_size: int | None = None
    # Each projection's input, and attention's values, have a grid for each token.
    activations: int | None = None
    values: int | None = None


def groups(values: Array, size: int | None, mode: str) -> Array:
    """Cuts the last axis in groups, and pads a short last one as `jnp.pad` does."""
    *batch, width = values.shape
    size = min(size or width, width)
    padding = [(0, 0)] * len(batch) + [(0, -width % size)]
    return jnp.pad(values, padding, mode).reshape(*batch, -1, size)


def quantize(values: Array, bits: int | None, group_size: int | None = None) -> Array:
    """The gradient passes straight through the rounding, but does see the range."""
    if bits is None:
        return values
    grouped = groups(values, group_size, "edge")
    step = jnp.ptp(grouped, -1, keepdims=True) / (2**bits - 1)
    levels = (grouped - grouped.min(-1, keepdims=True)) / jnp.where(step > 0, step, 1)
    error = step * jax.lax.stop_gradient(jnp.round(levels) - levels)
    return values + error.reshape(*values.shape[:-1], -1)[..., : values.shape[-1]]
