"""Functions of p×p matrices by products alone, which batch and shard well."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from stiefax._base import linalg
from stiefax._base.linalg import matmul, squared_norm
from stiefax._base.matrix_units import Precision
from stiefax._base.trees import PyTree

Carry = TypeVar("Carry")

# Eight doublings sum 511 terms, which reaches float64's precision for ‖R‖₂ ≤ 0.9.
# The cap keeps ‖R‖₂ at 0.75 or less.
_MOST_DOUBLINGS = 8
# The remainder that a sum may leave, in machine epsilons. It is bounded in the
# Frobenius norm, so the spectral norm that the promise speaks of is smaller still.
_REMAINDER_EPSILONS = 2


def is_significant(remainder: Array) -> Array:
    """Whether a bound on the remainder exceeds rounding in any matrix. NaN does not."""
    return jnp.any(remainder > _REMAINDER_EPSILONS * linalg.epsilon(remainder))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def iterate(
    advance: Callable[[Array, Carry], Carry],
    unfinished: Callable[[Carry], Array],
    most: int,
    start: Carry,
) -> Carry:
    """Repeats `advance(index, carry)` while it is `unfinished`, at most `most` times.

    Neither function may close over arrays. Further iterations must leave a finished
    result as it is, because a batch runs until its slowest matrix has finished.
    """

    def goes_on(state: tuple[Array, Carry]) -> Array:
        return (state[0] < most) & unfinished(state[1])

    def body(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        return state[0] + 1, advance(*state)

    with jax.named_scope("series"):
        return jax.lax.while_loop(goes_on, body, (jnp.int32(0), start))[1]


@iterate.defjvp
def _iterate_jvp(
    advance: Any, unfinished: Any, most: int, primals: PyTree, tangents: PyTree
) -> PyTree:
    """JAX cannot reverse a loop of unknown length, so derivatives run all of it."""
    whole_loop = functools.partial(jax.lax.fori_loop, 0, most, advance)
    return jax.jvp(whole_loop, primals, tangents)


def solve(ratio: Array) -> Array:
    """(I − R)⁻¹ − I, the limit of `geometric`, by a linear solve."""
    return jnp.linalg.solve(linalg.identity_like(ratio) - ratio, ratio)


def geometric(ratio: Array, precision: Precision) -> Array:
    """R + R² + R³ + …, to rounding.

    It multiplies out (I + R)(I + R²)(I + R⁴)…, so two products double the number of
    terms. The square of the last power bounds what remains.
    """

    def double(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        total, power = carry
        power = matmul(power, power, precision)
        return total + power + matmul(total, power, precision), power

    def unfinished(carry: tuple[Array, Array]) -> Array:
        return is_significant(squared_norm(carry[1]))

    return iterate(double, unfinished, _MOST_DOUBLINGS, (ratio, ratio))[0]
