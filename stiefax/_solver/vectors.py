"""Linear algebra on the solver's vectors.

A vector is a list of stacks, and each stack holds the leaves of one shape and dtype
along its first axis. So the compiled program grows with the number of shapes, and not
with the number of leaves. A complex entry counts as two real ones.
"""

import functools
import itertools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from stiefax._base import linalg

Vector = list[Array]
Tree = TypeVar("Tree")


def _leaf_axes(stack: Array) -> tuple[int, ...]:
    return tuple(range(1, stack.ndim))


def dot(left: Vector, right: Vector) -> Array:
    pairs = zip(left, right, strict=True)
    terms = (jnp.sum(jnp.real(jnp.conj(one) * other)) for one, other in pairs)
    return functools.reduce(jnp.add, terms)


def leaf_norms(vector: Vector) -> Array:
    """The norm of each leaf, even if the squares of its entries overflow."""

    def of_stack(stack: Array) -> Array:
        axes = _leaf_axes(stack)
        largest = jnp.max(jnp.abs(stack), axes, keepdims=True, initial=0)
        unit = stack / jnp.where(largest == 0, 1, largest)
        return largest.ravel() * jnp.sqrt(jnp.sum(linalg.squared(unit), axes))

    return jnp.concatenate([of_stack(stack) for stack in vector])


def norm(vector: Vector) -> Array:
    """The norm of the whole, even if the squares of its entries overflow."""
    largest = functools.reduce(
        jnp.maximum, (jnp.max(jnp.abs(stack), initial=0) for stack in vector)
    )
    unit = divided(vector, jnp.where(largest == 0, 1, largest))
    return largest * jnp.sqrt(dot(unit, unit))


def conjugate(vector: Vector) -> Vector:
    return [jnp.conj(stack) for stack in vector]


def spread(numbers: Array, like: Vector) -> Vector:
    """One number for each leaf, shaped to broadcast against a vector."""
    ends = list(itertools.accumulate(len(stack) for stack in like))
    parts = zip(jnp.split(numbers, ends[:-1]), like, strict=True)
    return [jnp.expand_dims(part, _leaf_axes(stack)) for part, stack in parts]


def times(factor: Any, vector: Vector) -> Vector:
    """Multiplies by a number, or entry by entry by a vector, and keeps the dtypes."""
    factors = factor if isinstance(factor, list) else [factor] * len(vector)
    pairs = zip(factors, vector, strict=True)
    return [(each * stack).astype(stack.dtype) for each, stack in pairs]


def divided(vector: Vector, divisor: ArrayLike | Vector) -> Vector:
    divisors = divisor if isinstance(divisor, list) else [divisor] * len(vector)
    pairs = zip(vector, divisors, strict=True)
    return [(stack / each).astype(stack.dtype) for stack, each in pairs]


def add(vector: Vector, factor: ArrayLike | Vector, other: Vector) -> Vector:
    """vector + factor·other."""
    return jax.tree.map(jnp.add, vector, times(factor, other))


def where(condition: Array, yes: Tree, no: Tree) -> Tree:
    return optax.tree.where(condition, yes, no)  # type: ignore[arg-type, return-value]


def pattern(like: Vector, seed: ArrayLike) -> Vector:
    """A fixed vector with entries of order 1, which has no structure to speak of.

    The entries are the cosines of quadratic phases. They serve as random ones, and
    compile much faster.
    """

    def of_stack(stack: Array, before: int) -> Array:
        index = jnp.arange(stack.size, dtype=jnp.uint32).reshape(stack.shape) + before
        index += jnp.asarray(seed, jnp.uint32) * 7919 + 1
        # The multiplier is 2³² over the golden ratio, as in Fibonacci hashing.
        phase = (index * index * np.uint32(2654435769)) * (2 * np.pi / 2**32)
        is_complex = jnp.iscomplexobj(stack)
        values = jnp.exp(1j * phase) if is_complex else 2**0.5 * jnp.cos(phase)
        return jnp.zeros_like(stack) + values.astype(stack.dtype)

    starts = itertools.accumulate((stack.size for stack in like), initial=0)
    return list(map(of_stack, like, starts))
