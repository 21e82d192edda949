"""Sums along one axis that stay accurate in whatever order a device adds."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from stiefax._base import linalg, xla

# A sum is folded until it has this many terms at most, as a product's block has.
_PLAIN_TERMS = 8192
# A fold adds this many parts entry by entry, which errs by 4e-7 at worst.
_PARTS = 8


def total(terms: Array, axis: int) -> Array:
    """A sum whose error does not grow beyond that of a few thousand terms."""
    return jnp.sum(_shortened(terms, axis), axis, keepdims=True)


def accurate_total(terms: Array, axis: int) -> Array:
    """A sum to a few machine epsilons, while its partial sums stay below 4."""
    found = in_any_order(_shortened(terms, axis), axis)
    return xla.kept_apart(jnp.expand_dims(found, axis))


def in_any_order(terms: Array, axis: int) -> Array:
    """A sum with one rounding, while its partial sums stay below 4.

    Multiples of the grid add up exactly, and what is left of each term is too small for
    its rounding to matter.
    """
    coarse = to_grid(terms, 2 * linalg.epsilon(terms))
    return jnp.sum(coarse, axis) + jnp.sum(terms - coarse, axis)


def to_grid(values: Array, grid: float) -> Array:
    return jnp.round(values / grid) * grid


def _shortened(terms: Array, axis: int) -> Array:
    terms = folded(terms, axis)
    while terms.shape[axis] > max(_PLAIN_TERMS, linalg.shards(terms, axis)):
        terms = folded(terms, axis)
    return terms


def folded(terms: Array, axis: int, combine: Any = jnp.add) -> Array:
    """Fewer terms with the same sum or maximum. No part reaches across two devices."""
    axis %= terms.ndim
    shard = terms.shape[axis] // linalg.shards(terms, axis)
    parts = linalg.in_blocks(terms, -(-shard // _PARTS), axis)
    fewer = functools.reduce(combine, jnp.unstack(parts, axis=axis + 1))
    shape = *terms.shape[:axis], -1, *terms.shape[axis + 1 :]
    return xla.kept_apart(fewer.reshape(shape))
