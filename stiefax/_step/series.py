"""(I − R)⁻¹ − I by matrix products, which shard and batch better than a solve."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from stiefax._base import linalg
from stiefax._base.linalg import Precision, matmul, squared_norm

# The order is then 512, which is enough in float64 for ‖R‖₂ ≤ 0.9.
_MOST_DOUBLINGS = 8
# The remainder that may be left, by a bound in the Frobenius norm.
_REMAINDER_ULPS = 2

_Carry = tuple[int, Array, Array, Array]


def solve(ratio: Array) -> Array:
    return jnp.linalg.solve(linalg.identity_like(ratio) - ratio, ratio)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def geometric(ratio: Array, precision: Precision) -> Array:
    """R + R² + …, to the order 1, 4, 8, 16, … that the batch needs.

    Each doubling takes two products. A matrix with NaN does not prolong the loop.
    """
    tolerance = _REMAINDER_ULPS * linalg.epsilon(ratio)

    def unfinished(carry: _Carry) -> Array:
        count, _, _, remainder = carry
        return jnp.any(remainder > tolerance) & (count < _MOST_DOUBLINGS)

    def double(carry: _Carry) -> _Carry:
        count, total, power, _ = carry
        power = matmul(power, power, precision)
        total = jnp.where(count == 0, total + power, total)
        added = matmul(total, power, precision)
        remainder = jnp.sqrt(squared_norm(added) * squared_norm(power))
        return count + 1, total + added, power, remainder

    start = 0, ratio, ratio, squared_norm(ratio)
    return jax.lax.while_loop(unfinished, double, start)[1]


# A loop of unknown length cannot be reversed. The solve can, to any order.
geometric.defjvp(lambda _, primals, tangents: jax.jvp(solve, primals, tangents))
